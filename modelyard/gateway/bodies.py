"""What the routes' JSON bodies have in common."""

from pydantic import ConfigDict, model_validator

from modelyard.core.schema import Section


class Body(Section):
    # Any limit on strings also makes pydantic refuse lone surrogates, which JSON allows and UTF-8 does not.
    model_config = ConfigDict(defer_build=False, str_max_length=1 << 30)

    @model_validator(mode="before")
    @classmethod
    def _one_unknown_field_is_enough(cls, data: object) -> object:
        """Reporting each of a hundred thousand would hold up every chat for a second."""
        if not isinstance(data, dict) or len(data) <= len(known := cls.model_fields):
            return data
        first = next(name for name in data if name not in known)
        return {name: data[name] for name in (*known, first) if name in data}

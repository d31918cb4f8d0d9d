"""JSON schemas, as requests and specs give them, and the check of a text against one."""

from collections.abc import Mapping
from typing import Annotated, Any

import jsonschema_rs
from pydantic import AfterValidator
from pydantic_core import from_json, to_json

_LONGEST_SCHEMA = 100_000
_LONGEST_BLANK = 256


def check_schema(schema: dict[str, Any]) -> dict[str, Any]:
    if len(to_json(schema)) > _LONGEST_SCHEMA:
        raise ValueError(f"the schema is over the limit of {_LONGEST_SCHEMA:,} characters.")
    try:
        _validator(schema)
    except ValueError as error:
        raise ValueError(f"this is not a valid JSON schema: {_explained(error, 'schema')}") from None
    return schema


JsonSchema = Annotated[dict[str, Any], AfterValidator(check_schema)]


def violation(schema: Mapping[str, Any], text: str) -> str | None:
    """How the text fails to be JSON that fits the schema, or None."""
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        return f"it is not JSON ({error})."
    try:
        _validator(schema).validate(value)
    except ValueError as error:
        return _explained(error, "$")
    return None


def may_become_json(text: str) -> bool:
    """Whether the text is JSON, or the beginning of JSON, that has not run away into white space."""
    try:
        from_json(text, allow_inf_nan=False)
    except ValueError as error:
        return str(error).startswith("EOF") and len(text) - len(text.rstrip()) < _LONGEST_BLANK
    return True


def _validator(schema: Mapping[str, Any]) -> Any:
    return jsonschema_rs.validator_for(dict(schema), offline=True)  # a `$ref` must not fetch anything


def _explained(error: ValueError, root: str) -> str:
    place = ".".join(map(str, [root, *getattr(error, "instance_path", ())]))
    return f"at {place[:100]}, {getattr(error, 'message', str(error))[:300]}."

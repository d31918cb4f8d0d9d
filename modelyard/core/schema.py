"""The base class of the blocks in specs and settings, validation errors that say how to fix a mistake, and the
field types that several blocks share.
"""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from modelyard.core.errors import InputError

_ModelT = TypeVar("_ModelT", bound=BaseModel)
Place = tuple[str | int, ...]


class Section(BaseModel):
    """Immutable, with unknown fields refused. The docstring under a field is its description."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )


def parse(
    model: type[_ModelT], data: object, origin: str, lines: Mapping[Place, int] | None = None
) -> _ModelT:
    """Validate `data`, or raise one InputError that lists every mistake with its place in `origin`."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems: dict[Place, str] = {}
        for details in error.errors():
            place = _place_in(data, details)
            problems.setdefault(place, _explain(model, place, details))
        raise InputError(
            "\n".join(
                f"{_where(origin, place, lines or {})}: {problem}"
                for place, problem in problems.items()
                # A union reports each of its arms; the one that got deepest is what the user meant.
                if not any(other[: len(place)] == place != other for other in problems)
            )
        ) from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, or lists them all if none is close."""
    names = list(choices)
    nearest = difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.55)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(names)}."


def _sections_in(annotation: object) -> Iterator[type[BaseModel]]:
    """The blocks that a field's type can hold."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)


def _place_in(data: Any, details: ErrorDetails) -> Place:
    """The error's location, without the labels that pydantic adds for the arms of unions."""
    place: list[str | int] = []
    for part in details["loc"]:
        in_list = isinstance(data, list) and isinstance(part, int)
        if in_list or (isinstance(data, Mapping) and part in data):
            place.append(part)
            data = data[part]
    if details["type"] == "missing":
        place.append(details["loc"][-1])
    return tuple(place)


def _where(origin: str, place: Place, lines: Mapping[Place, int]) -> str:
    line = f", line {lines[place]}" if place in lines else ""
    return f"{origin}{line}: {'.'.join(map(str, place))}" if place else origin


def _explain(model: type[BaseModel], place: Place, details: ErrorDetails) -> str:
    given = repr(details["input"])[:80]
    match details["type"]:
        case "extra_forbidden":
            return f"no such field. {_suggest_field(model, place)}"
        case "missing":
            return f"this field is required.{details.get('ctx', {}).get('advice', '')}"
        case "literal_error":
            choices = [
                choice.strip(" '") for choice in details["ctx"]["expected"].replace(" or ", ",").split(",")
            ]
            return f"{given} is not allowed. {suggest(str(details['input']), choices)}"
        case "value_error":
            return str(details["ctx"]["error"])
        case "model_type":
            return f"expected a block of 'field: value' lines, got {given}."
    return f"{details['msg'].replace('Input should', 'must')}, got {given}."


def _suggest_field(root: type[BaseModel], place: Place) -> str:
    model = root
    for part in place[:-1]:
        if isinstance(part, str) and part in model.model_fields:
            model = next(_sections_in(model.model_fields[part].annotation), model)
    word = str(place[-1])
    if ours := getattr(root, "other_names", {}).get(word):
        block = ".".join(map(str, place[:-1])) + "."
        return f"Did you mean '{ours.removeprefix(block)}'?"
    for name, field in model.model_fields.items():
        if any(word in section.model_fields for section in _sections_in(field.annotation)):
            return f"Did you mean '{name}.{word}'?"
    known: Sequence[str] = [field.alias or name for name, field in model.model_fields.items()]
    by_initials = [name for name in known if "".join(part[0] for part in name.split("_")) == word]
    return suggest(by_initials[0] if by_initials else word, known)


# Field types that several blocks share


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        fixed = re.sub(r"[^A-Za-z0-9._]+", "-", name).strip("-._")[:64] or "my-model"
        raise ValueError(
            f"{name[:80]!r} must be 1 to 64 letters, digits, '-', '_' or '.', and start with a letter or digit. "
            f"Try '{fixed}'."
        )
    return name


Name = Annotated[str, AfterValidator(_check_name)]


# What a model's files are allowed to do. Only the settings can grant this, never a spec.
class Trust(Section):
    allow_pickle: bool = False
    """Load pickled weights (`.bin`, `.pt`), which can run code."""
    allow_remote_code: bool = False
    """Run Python code that comes with a model."""

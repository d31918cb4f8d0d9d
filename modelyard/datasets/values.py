"""Reads the values in a record, which a table holds as text and JSON as they are."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from modelyard.datasets.json_records import parse_json
from modelyard.datasets.record import BadRecordError, check_value

_MAX_PYTHON_LITERAL = 200_000
_OPENING = re.compile(r"\s*[\[{]")


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value != value


def looks_like_list(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def text_of(value: object, what: str) -> str:
    """Convert a value to text: a number stays as it was written, and a missing value is empty."""
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | dict | bytes):
        raise BadRecordError(f"{what} should be text, but is {str(value)[:60]}.")
    return str(value)


def with_input(prompt: str, extra: str) -> str:
    """Join an instruction and the text that it is about, as in Alpaca."""
    return "\n\n".join(text for text in (prompt, extra) if not is_blank(text))


def structured(value: Any, what: str) -> Any:
    """Parse a list or object that a table's cell holds as JSON, or in Python's notation if pandas wrote it."""
    if not isinstance(value, str):
        return value
    try:
        parsed = parse_json(value)
    except BadRecordError as fault:
        try:
            with warnings.catch_warnings(action="ignore"):
                literal = ast.literal_eval(value.strip() if len(value) < _MAX_PYTHON_LITERAL else "")
            parsed = json.loads(json.dumps(literal))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise BadRecordError(f"{what} should hold JSON, but {fault}") from None
    check_value(parsed)
    return parsed


def parsed(value: Any) -> Any:
    """The list or object that a text spells. Any other value comes back as it is."""
    if isinstance(value, str) and _OPENING.match(value):
        with suppress(BadRecordError):
            return structured(value, "it")
    return value


def as_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        raise BadRecordError(f"{str(value)[:60]} cannot be written as JSON.") from None

"""The assertions that a prompt's row makes about the reply, such as `contains` or `regex`."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, Literal, NoReturn, cast, get_args

import regex
from pydantic import Field

from modelyard.core.errors import InputError
from modelyard.core.schema import Section, suggest
from modelyard.datasets.values import LIST_IN_A_CELL, BadRecordError, as_json, is_blank, parsed, text_of
from modelyard.evaluation.agreement import agrees

_MAX_PATTERN_CHARACTERS = 10_000
_MAX_EXPANDED = 100_000
_MAX_SECONDS = 2
# Matches a `+`, or the minimum count in braces. In verbose mode that count may contain spaces and comments.
_REPEAT = re.compile(r"(?=\+|\{((?:[\d\s]|#.*)*))")

Kind = Literal["equals", "contains", "not_contains", "regex", "valid_json"]
KINDS: tuple[Kind, ...] = get_args(Kind)


# Users' regular expressions, which are limited in size and in running time.


def _compile_pattern(pattern: str) -> regex.Pattern[str]:
    if len(pattern) > _MAX_PATTERN_CHARACTERS:
        raise BadRecordError(
            f"'regex' is longer than the limit of {_MAX_PATTERN_CHARACTERS:,} characters. Shorten it."
        )
    if _expanded_size(pattern) > _MAX_EXPANDED:
        raise BadRecordError(
            f"the repeats in 'regex' may multiply to over the limit of {_MAX_EXPANDED:,} items. "
            "Use smaller counts, or split it into a list of patterns."
        )
    try:
        return regex.compile(pattern, cache_pattern=False)
    except Exception as error:  # for a malformed pattern, `regex` raises more than its own error
        raise BadRecordError(f"'regex' is not a regular expression: {error}.") from None


def _search(pattern: str, reply: str) -> bool:
    try:
        return _compile_pattern(pattern).search(reply, timeout=_MAX_SECONDS) is not None
    except (TimeoutError, MemoryError):
        raise InputError(
            f"The regex {pattern[:80]!r} ran past the limit of {_MAX_SECONDS} s, or out of memory, on one reply. "
            "Simplify it."
        ) from None


def _expanded_size(pattern: str) -> int:
    """An upper bound on a compiled pattern's size. `regex` copies a repeated item once for each required repeat.

    Only repeats of groups can nest. The pattern is not parsed, so each of those is assumed to enclose all of it.
    """
    of_groups: list[int] = []
    of_atoms = [1]
    for repeat in _REPEAT.finditer(pattern):
        least = 1 if repeat[1] is None else int(re.sub(r"#.*|\s", "", repeat[1]).lstrip("0")[:12] or 0)
        before = pattern[repeat.start() - 1]
        (of_groups if before == ")" or before.isspace() else of_atoms).append(least + 1)
    return len(pattern) * max(of_atoms) * math.prod(of_groups)


# Assertions, and how they are read from a row.


class Assertion(Section):
    kind: Kind
    value: str = ""
    alternatives: list[str] = Field(default_factory=list)
    """Other replies that `equals` accepts."""

    def __str__(self) -> str:
        return self.value if self.kind == "equals" else f"{self.kind} {self.value}".strip()

    def holds(self, reply: str) -> bool:
        match self.kind:
            case "equals":
                return any(agrees(right, reply) for right in (self.value, *self.alternatives))
            case "contains":
                return self.value in reply
            case "not_contains":
                return self.value not in reply
            case "valid_json":
                return _is_json(reply)
        return _search(self.value, reply)


def assertions_in(row: Mapping[str, Any]) -> list[Assertion]:
    """Read a row's assertions, from columns such as `contains`, or from an `assertions` object with those keys."""
    given = [(kind, row.get(kind)) for kind in KINDS]
    nested = row.get("assertions") or []
    for group in nested if isinstance(nested, list) else [nested]:
        if not isinstance(group, dict):
            raise BadRecordError('\'assertions\' should be an object, such as {"contains": "Paris"}.')
        for kind, value in group.items():
            if kind not in KINDS:
                raise BadRecordError(f"{kind[:40]!r} is no assertion. {suggest(kind, KINDS)}")
            given.append((cast(Kind, kind), value))
    return [
        assertion for kind, value in given if not is_blank(value) for assertion in _assertions(kind, value)
    ]


def right_answers(value: Any, what: str) -> list[str]:
    """Every reply that a cell allows. A list of plain values allows each of them, or that very list as JSON."""
    whole = as_json(value) if isinstance(value, dict | list) else text_of(value, what)
    if isinstance(value, str) and LIST_IN_A_CELL.match(value):
        value = parsed(value)
    if isinstance(value, list) and not any(isinstance(one, dict | list) for one in value):
        return [whole, *(text_of(one, what) for one in value if not is_blank(one))]
    return [whole]


def _assertions(kind: Kind, value: Any) -> list[Assertion]:
    if kind == "equals":
        first, *others = right_answers(value, "'equals'")
        return [Assertion(kind=kind, value=first, alternatives=others)]
    values = [one for one in (value if isinstance(value, list) else [value]) if not is_blank(one)]
    return [assertion for one in values if (assertion := _assertion(kind, text_of(one, f"'{kind}'")))]


def _assertion(kind: Kind, value: str) -> Assertion | None:
    if kind == "valid_json":
        if value.strip().lower() not in ("true", "yes", "1", "false", "no", "0"):
            raise BadRecordError(f"'valid_json' should be true or false, but is {value[:40]!r}.")
        return Assertion(kind=kind) if value.strip().lower() in ("true", "yes", "1") else None
    if kind == "regex":
        _compile_pattern(value)
    return Assertion(kind=kind, value=value)


def _is_json(reply: str) -> bool:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)  # Python takes NaN and Infinity, and JSON does not

    try:
        json.loads(reply, parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    return True

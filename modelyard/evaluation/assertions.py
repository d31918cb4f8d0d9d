"""What a prompt's row demands of the reply."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NoReturn, cast, get_args

from pydantic import Field

from modelyard.core.schema import Section, suggest
from modelyard.datasets.record import BadRecordError
from modelyard.datasets.values import as_json, is_blank, parsed, text_of
from modelyard.evaluation.agreement import agrees
from modelyard.evaluation.patterns import compile_pattern, is_found

Kind = Literal["equals", "contains", "not_contains", "regex", "valid_json"]
KINDS: tuple[Kind, ...] = get_args(Kind)
LIST_IN_A_CELL = re.compile(r"""\s*\[\s*["']""")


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
        return is_found(self.value, reply)


def assertions_in(row: Mapping[str, Any]) -> list[Assertion]:
    """From the columns named for a kind, or from an `assertions` object with those keys."""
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
        compile_pattern(value)
    return Assertion(kind=kind, value=value)


def _is_json(reply: str) -> bool:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)  # Python takes NaN and Infinity, and JSON does not

    try:
        json.loads(reply, parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    return True

"""Decides whether a reply agrees with its reference: the same text, JSON with the same fields, or the same calls."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from modelyard.chat.messages import message_text
from modelyard.evaluation.reports import Difference

_MISSING = object()


def same_reply(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Whether two assistant messages give the same answer. Text that looks like a call does not equal that call."""
    return bool(_calls_of(one)) == bool(_calls_of(other)) and agrees(as_text(one), as_text(other))


def as_text(message: Mapping[str, Any], *, had_tools: bool = False) -> str:
    """A reply's answer, without its reasoning. Calls are written as JSON, so that they are compared by their
    fields.

    With `had_tools`, plain text that looks like a call is marked as text, since no client would run it as a call.
    """
    if calls := _calls_of(message):
        return json.dumps(calls[0] if len(calls) == 1 else calls, ensure_ascii=False)
    text = message_text(message)
    if _starts_with_reasoning(text):
        text = text.partition("</think>")[2].lstrip()
    return f"Text, not a call: {text}" if had_tools and _as_calls(json_or_text(text)) else text


def agrees(expected: str, reply: str) -> bool:
    """Whether two results of `as_text` agree. Parallel calls may come in any order."""
    one, other = json_or_text(expected), json_or_text(reply)
    calls, unmatched = _as_calls(one), _as_calls(other)
    if not (calls and unmatched):
        return _same(one, other)
    for call in calls:
        place = next((at for at, given in enumerate(unmatched) if _same(call, given)), None)
        if place is None:
            return False
        del unmatched[place]
    return not unmatched


def fields_in(text: str) -> dict[str, Any]:
    """The values of a JSON object or a call, by dotted path. Any other text has none.

    Parallel calls have no order, so they are sorted before they are numbered.
    """
    value = json_or_text(text)
    calls = sorted(_as_calls(value), key=lambda call: (str(call["name"]), json.dumps(call, sort_keys=True)))
    if len(calls) > 1:
        return _fields({str(number): call for number, call in enumerate(calls, start=1)})
    return _fields(calls[0] if calls else value)


def fields_right(expected: str, reply: str) -> dict[str, bool]:
    """For each field that either text has, whether both have the same value there."""
    wanted, given = fields_in(expected), fields_in(reply)
    paths = wanted | given if wanted else {}
    return {
        path: _same(wanted.get(path, _MISSING), given.get(path, _MISSING))
        for path, value in paths.items()
        # Where one side's object is empty, the other side's fields already show the difference.
        if value != {} or not any(other.startswith(f"{path}.") for other in paths)
    }


def differences(expected: str, reply: str) -> list[Difference]:
    """The fields in which a reply differs from the one that was expected."""
    wanted, given = (
        {path: json.dumps(value, ensure_ascii=False) for path, value in fields_in(text).items()}
        for text in (expected, reply)
    )
    return [
        Difference(field=path, expected=wanted.get(path), reply=given.get(path))
        for path, is_same in fields_right(expected, reply).items()
        if not is_same
    ]


def tools_called(text: str) -> list[str]:
    return sorted(str(call["name"]) for call in _as_calls(json_or_text(text)))


def _starts_with_reasoning(text: str) -> bool:
    return text.lstrip().startswith("<think>")


def _calls_of(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    calls = [call.get("function") or call["custom"] for call in message.get("tool_calls") or ()]
    return [_call(call) for call in calls or [message.get("function_call")] if call]


def _call(function: Mapping[str, Any]) -> dict[str, Any]:
    """APIs write a call without arguments as "", null or {}. A custom tool has `input` in their place."""
    arguments = function.get("arguments", function.get("input"))
    parsed = json_or_text(arguments) if isinstance(arguments, str) else arguments
    return {"name": function["name"], "arguments": parsed or {}}


def _as_calls(value: Any) -> list[dict[str, Any]]:
    """The calls that a JSON value spells out, or none if it is anything else."""
    items = value if isinstance(value, list) else [value]
    functions = [item.get("function", item) if isinstance(item, dict) else None for item in items]
    are_calls = all(isinstance(each, dict) and each.keys() == {"name", "arguments"} for each in functions)
    return [_call(each) for each in functions if each] if are_calls else []


def json_or_text(text: str) -> Any:
    """The parsed JSON if the text is an object or a list, and otherwise the stripped text."""
    with suppress(ValueError):
        if isinstance(value := from_json(text, allow_inf_nan=False), dict | list):
            return value
    return text.strip()


def _same(one: Any, other: Any) -> bool:
    """Whether two JSON values are equal. 1 equals 1.0, but unlike in Python it does not equal true."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(value, other[name]) for name, value in one.items())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _fields(value: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, inner in value.items() if isinstance(value, dict) else ():
        found |= {f"{name}.{path}": leaf for path, leaf in _fields(inner).items()} or {name: inner}
    return found

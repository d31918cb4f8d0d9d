"""What a chat request demands of its reply: a format, a call to a tool, or arguments that fit a strict tool."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from modelyard.serving.json_schemas import check_schema, violation

INVALID_REPLY = "invalid_reply"
"""The code of the error that takes the place of a reply which fails these demands."""
ANY_OBJECT: Mapping[str, Any] = {"type": "object"}

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}

Schema = Mapping[str, Any]


def reply_problem(request: Mapping[str, Any], message: Mapping[str, Any]) -> str | None:
    """How a reply's message fails what the body of its chat request demands, or None."""
    return Demands.of(request).problem(message)


@dataclass(frozen=True)
class Demands:
    schema: Schema | None = None
    """What the answer must fit, unless the reply calls a tool."""
    parameters: Mapping[str, Schema] = field(default_factory=dict)
    """The schema of each tool's arguments."""
    strict: frozenset[str] = frozenset()
    must_call: tuple[str, ...] = ()
    """The tools of which the reply must call one."""

    @classmethod
    def of(cls, request: Mapping[str, Any]) -> "Demands":
        """Read a request's body. What is malformed in it demands nothing."""
        schema: Schema | None = None
        match request.get("response_format"):
            case {"type": "json_schema", "json_schema": {"schema": dict(given)}}:
                schema = given
            case {"type": "json_schema" | "json_object"}:
                schema = ANY_OBJECT
        parameters, strict = {}, set()
        for tool in tools if isinstance(tools := request.get("tools"), list) else ():
            match tool:
                case {"function": {"name": str(name)} as function}:
                    given = function.get("parameters")
                    parameters[name] = {**ANY_OBJECT, **(given if isinstance(given, dict) else _NO_ARGUMENTS)}
                    strict |= {name} if function.get("strict") else set()
        must_call: tuple[str, ...] = ()
        match request.get("tool_choice"):
            case "required":
                must_call = tuple(parameters)
            case {"function": {"name": str(name)}}:
                must_call = (name,)
        return cls(schema, parameters, frozenset(strict), must_call)

    def __bool__(self) -> bool:
        return self.schema is not None or bool(self.strict or self.must_call)

    def of_draft(self) -> "Demands":
        """What a draft must meet to be kept: a forced call also fits its parameters, if those are a valid schema."""
        forced = set()
        for name in self.must_call:
            with suppress(ValueError):
                check_schema(dict(self.parameters[name]))
                forced.add(name)
        return replace(self, strict=self.strict | forced)

    def problem(self, message: Mapping[str, Any]) -> str | None:
        if calls := message.get("tool_calls"):
            return next(filter(None, map(self.call_problem, calls)), None)
        if self.must_call:
            return "The reply calls no tool, though tool_choice asks for a call."
        if self.schema is not None and (wrong := violation(self.schema, str(message.get("content") or ""))):
            return f"The reply does not fit the response format: {wrong}"
        return None

    def call_problem(self, call: Mapping[str, Any]) -> str | None:
        match call:
            case {"function": {"name": str(name), "arguments": str(arguments)}}:
                if self.must_call and name not in self.must_call:
                    return f"The reply calls {name!r:.80}, which tool_choice does not allow."
                wrong = violation(self.parameters[name] if name in self.strict else ANY_OBJECT, arguments)
                return wrong and f"The arguments for {name!r:.80} do not fit its parameters: {wrong}"
        return "The reply calls a tool without a name or without arguments." if self.parameters else None

"""Reads tool definitions and calls, as each service writes them, into OpenAI's shape."""

import json
import re
from collections.abc import Iterator
from typing import Any

from modelyard.chat.messages import Tool, ToolCall
from modelyard.datasets.json_records import parse_json
from modelyard.datasets.record import BadRecordError, Extras, check_value
from modelyard.datasets.values import as_json, is_blank, parsed, structured, text_of

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_ID_KEYS = ("call_id", "id", "toolUseId")
_SCHEMA_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema")
_JSON_TYPES = {
    **{name: name for name in ("string", "integer", "number", "boolean", "array", "object")},
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "dict": "object",
    **dict.fromkeys(("list", "tuple", "set"), "array"),
}


def tools_of(value: Any, what: str) -> list[Tool]:
    functions = list(_functions_in(structured(value, what) or [], what))
    return [{"type": "function", "function": json.loads(as_json(function))} for function in functions]


def _functions_in(tools: Any, what: str) -> Iterator[dict[str, Any]]:
    for listed in tools if isinstance(tools, list) else [tools]:
        tool = structured(listed, what)
        if not isinstance(tool, dict):
            raise BadRecordError(f"{what} should be a list of functions, each with a name.")
        if group := tool.get("functionDeclarations") or tool.get("function_declarations"):
            yield from _functions_in(group, what)
            continue
        function = tool.get("function") or tool.get("toolSpec") or tool
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRecordError(f"{what} should be a list of functions, each with a name.")
        for key in _SCHEMA_KEYS:
            if isinstance(schema := function.get(key), dict) and not function.get("parameters"):
                function = {name: item for name, item in function.items() if name != key}
                function["parameters"] = schema.get("json", schema)
        if function is not tool and "parameters" in tool and "parameters" not in function:
            function = function | {"parameters": tool["parameters"]}
        yield (
            function | {"parameters": _schema(function["parameters"])}
            if "parameters" in function
            else function
        )


def _schema(parameters: Any) -> Any:
    """Make a JSON Schema of a function's parameters, which xLAM lists by name with their Python types."""
    parameters = parsed(parameters)
    if not isinstance(parameters, dict) or not parameters:
        return parameters
    if not all(isinstance(one, dict) and isinstance(one.get("type"), str) for one in parameters.values()):
        return parameters
    properties, required = {}, []
    for name, one in parameters.items():
        written = one["type"].lower()
        kind = _JSON_TYPES.get(re.split(r"\W", written.removeprefix("optional["))[0])
        properties[name] = {key: item for key, item in one.items() if key not in ("type", "required")}
        properties[name] |= {"type": kind} if kind else {}
        if one.get("required", "optional" not in written and "default" not in one):
            required.append(name)
    return {"type": "object", "properties": properties, "required": required}


def are_calls(value: Any, tools: list[Tool]) -> bool:
    """Whether a value is a call of one of these tools, or a list of such calls, and nothing else."""
    names = [tool["function"]["name"] for tool in tools]
    return bool(value) and all(
        isinstance(call, dict)
        and call.get("name") in names
        and call.keys() <= {"name", *_ARGUMENT_KEYS, *_ID_KEYS}
        for call in (value if isinstance(value, list) else [value])
    )


def tool_calls_of(value: Any, extras: Extras) -> list[ToolCall]:
    calls = structured(value, "its call")
    return [
        _tool_call(structured(call, "its call"), extras)
        for call in (calls if isinstance(calls, list) else [calls])
    ]


def _tool_call(call: Any, extras: Extras) -> ToolCall:
    fields = dict(call) if isinstance(call, dict) else {}
    if isinstance(fields.get("function"), dict):
        fields |= {key: item for key, item in fields.pop("function").items() if item is not None}
    name = fields.pop("name", None)
    if not isinstance(name, str) or not name:
        raise BadRecordError("its tool call has no function name.")
    arguments = next((fields.pop(key) for key in _ARGUMENT_KEYS if fields.get(key)), "{}")
    try:
        arguments = _object_text(arguments if isinstance(arguments, str) else as_json(arguments))
    except BadRecordError as fault:
        raise BadRecordError(f"the arguments for {name[:40]!r}: {fault}") from None
    id = next((fields.pop(key) for key in _ID_KEYS if fields.get(key)), None)
    extras.ignore(fields)
    tool_call: ToolCall = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return tool_call if is_blank(id) else {"id": text_of(id, "its id"), **tool_call}


def _object_text(arguments: str) -> str:
    """The JSON text of the object that `arguments` holds, however many times it was encoded."""
    while isinstance(value := parse_json(arguments) if arguments.strip() else None, str):
        arguments = value
    if value is None or value == []:
        return "{}"
    if not isinstance(value, dict):
        raise BadRecordError(f"they are {arguments[:40]}, but should be an object with a key for each.")
    check_value(value)
    return arguments

"""Converts a turn's content, tool definitions and tool calls from each service's format to OpenAI's."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from modelyard.chat.messages import Message, Part, Tool, ToolCall, join_parts
from modelyard.chat.pictures import (
    PictureError,
    check_file_size,
    data_url,
    is_data_url,
    picture_part,
    referenced_hash,
)
from modelyard.datasets.values import (
    BadRecordError,
    Extras,
    as_json,
    check_value,
    is_blank,
    parse_json,
    parsed,
    structured,
    text_of,
)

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

ONLY_PICTURES = "<images>"
"""Stands for the prompt of a record that has only pictures, until they are put in its place."""
PICTURE_COLUMNS = ("image", "images")
_PICTURE_TYPES = ("image", "image_url", "input_image")
_FILE_KEYS = ("inlineData", "inline_data", "fileData", "file_data")
# The keys that lead to a picture, in the parts of OpenAI, Anthropic, Bedrock, Vertex, LLaMA-Factory and the Hub.
_PICTURE_KEYS = (
    *("image_url", "image", "source", *_FILE_KEYS, "s3Location"),
    *("bytes", "data", "url", "uri", "fileUri", "file_uri", "path", "value"),
)
_PICTURE_SUFFIX = re.compile(r"\.(png|jpe?g|webp|gif|bmp|tiff?)$", re.IGNORECASE)
# How PNG, JPEG, WebP and GIF files begin in base64.
_BARE_BASE64 = re.compile(r"(?:iVBORw0KGg|/9j/|UklGR|R0lGOD)[A-Za-z0-9+/\s]{20}")

MEDIA_KEY = re.compile("(image|video|audio)s?")
_ON, _OFF = ("1", "1.0", "true", "yes"), ("0", "0.0", "false", "no")
_TRAINED_KEYS = (
    *("weight", "loss_weight", "loss", "loss_mask", "step_loss_mask", "loss_scale"),
    *("train", "training", "trainable", "train_on_turn", "label"),
)
_MASKED_KEYS = ("mask", "masked")
_LOSS_FLAGS = frozenset((*_TRAINED_KEYS, *_MASKED_KEYS))
# Bedrock and Vertex name a part by its key, and the others by its `type`.
_PART_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    **dict.fromkeys(("reasoning", "thinking", "reasoningContent"), "reasoning"),
    **dict.fromkeys(("tool_call", "tool_use", "toolUse", "functionCall", "function_call"), "call"),
    **dict.fromkeys(("tool_result", "toolResult", "functionResponse", "function_response"), "result"),
    "tools": "tools",
}


# Tool definitions and calls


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


# A turn's content: text, or a list of parts as OpenAI, Bedrock, Vertex and LLaMA-Factory write them


@dataclass
class Content:
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    """The tools' answers, which some services put in the user's turn."""
    trained: list[bool] = field(default_factory=list)
    """For each part that has a loss flag, such as `weight`, whether it is to be trained."""
    pictures: list[tuple[int, str]] = field(default_factory=list)
    """Each picture's address, with the number of texts that come before it."""

    def joined(self) -> str | list[Part]:
        """The content of a message, which is a list of parts only if it has a picture."""
        if not self.pictures:
            return join_parts(self.texts)
        parts: list[Part] = []
        start = 0
        for end, address in (*self.pictures, (len(self.texts), None)):
            if not is_blank(text := join_parts(self.texts[start:end])):
                parts.append({"type": "text", "text": text})
            parts += [] if address is None else [picture_part(address)]
            start = end
        return parts


def content_of(value: Any, extras: Extras) -> Content:
    if isinstance(value, dict) and "parts" in value:
        value = value["parts"]
    if not isinstance(value, list) or not all(isinstance(part, dict | str) for part in value):
        return Content([text_of(value, "its content")])
    content = Content()
    for part in value:
        _add_part(content, {"text": part} if isinstance(part, str) else dict(part), extras)
    return content


def result_of(value: Any, extras: Extras) -> str:
    """Read what a tool returned: text, parts of text, or any other JSON."""
    if isinstance(value, list) and all(isinstance(part, dict) and _is_typed_part(part) for part in value):
        if (content := content_of(value, extras)).pictures:
            raise media_error("image")
        return join_parts(content.texts)
    return as_json(value) if isinstance(value, dict | list) else text_of(value, "its content")


def take_loss_flags(fields: dict[str, Any]) -> list[bool]:
    """Remove keys such as `weight` and `mask` from a turn or a part, and return whether each says to train it."""
    flags = []
    for key in sorted(_LOSS_FLAGS.intersection(fields)):
        word = str(fields[key]).strip().lower()
        if word in _ON or word in _OFF:
            flags.append((word in _ON) != (key in _MASKED_KEYS))
            del fields[key]
        elif key != "label" and fields[key] is not None:  # a label may also be a topic
            raise BadRecordError(
                f"its {key!r} is {word[:40]}, but a turn is either trained or context only. Write 1 or 0."
            )
    return flags


def media_error(key: str) -> BadRecordError:
    if key in PICTURE_COLUMNS:
        return BadRecordError(f"it has {key!r}, but only the user's turns can have a picture. Move it there.")
    return BadRecordError(
        f"it has {key[:40]!r}, but video, audio and files are not supported. Only text and pictures can be trained."
    )


def is_picture_name(value: object) -> bool:
    """Whether a value ends like the name of a picture's file."""
    return isinstance(value, str) and _PICTURE_SUFFIX.search(value[-8:]) is not None


def is_picture_part(part: dict[str, Any]) -> bool:
    if "type" in part:
        return part["type"] in _PICTURE_TYPES
    file = next((part[key] for key in _FILE_KEYS if key in part), None)
    if isinstance(file, dict):  # Vertex has the same part for every kind of file
        return str(file.get("mimeType") or file.get("mime_type")).startswith("image/")
    return len(part) == 1 and "image" in part


def addresses_of(value: Any, *, embedded: bool = True) -> list[str]:
    """The addresses in a column of pictures: a path, a URL or a data URL for each.

    Without `embedded`, a picture whose bytes are in the record gives "", which saves encoding it.
    """
    value = parsed(value)
    listed = value if isinstance(value, list) else [value]
    return [_address(each, embedded) for each in listed if not is_blank(each)]


def _address(value: Any, embedded: bool = True, key: str = "") -> str:
    """The address of one picture. It is "" for a part that only marks the place of a picture from a column."""
    if isinstance(value, dict):
        if inner := next((name for name in _PICTURE_KEYS if value.get(name)), None):
            return _address(value[inner], embedded, inner)
        if value.get("type") == "image" and not key:
            return ""
    elif isinstance(value, bytes):
        try:
            check_file_size(len(value), "its picture")
        except PictureError as error:
            raise BadRecordError(str(error)) from None
        return data_url(value) if embedded else ""
    elif isinstance(value, str):
        is_bare = not (is_data_url(value) or referenced_hash(value)) and (
            key in ("bytes", "data") or _BARE_BASE64.match(value)
        )
        return f"data:;base64,{value}" if is_bare else value.strip()
    raise BadRecordError(f"its picture {str(value)[:60]} has no path, URL or bytes. Give one of these.")


def _is_typed_part(part: dict[str, Any]) -> bool:
    kind = str(part.get("type"))
    return _PART_KINDS.get(kind) == "text" or MEDIA_KEY.search(kind) is not None


def _add_part(content: Content, part: dict[str, Any], extras: Extras) -> None:
    part = {key: value for key, value in part.items() if value is not None}
    if is_picture_part(part):
        content.pictures.append((len(content.texts), _address(part)))
        return
    name = str(
        part.pop("type", None) or next((key for key in part if key in _PART_KINDS), next(iter(part), ""))
    )
    kind = "reasoning" if part.pop("thought", False) else _PART_KINDS.get(name)
    if kind is None:
        raise media_error(name)
    content.trained += take_loss_flags(part)
    key = next((key for key in (name, "value", "text") if key in part), None)
    if key is None and kind in ("call", "result"):  # its fields are in the part itself
        value, part = part, {}
    else:
        value = part.pop(key or "content", None)
    extras.ignore(part)
    match kind:
        case "text":
            content.texts.append(text_of(value, "its text"))
        case "reasoning":
            content.reasoning.append(reasoning_of(value))
        case "call":
            content.calls += tool_calls_of(value, extras)
        case "result":
            content.results.append(_tool_turn(value, extras))
        case _:
            extras.tools += tools_of(value, "its tools")


def reasoning_of(value: Any) -> str:
    if isinstance(value, dict) and (
        key := next((key for key in ("reasoningText", "text") if key in value), None)
    ):
        return reasoning_of(value[key])
    return (
        join_parts(map(reasoning_of, value)) if isinstance(value, list) else text_of(value, "its reasoning")
    )


def _tool_turn(result: Any, extras: Extras) -> Message:
    fields = dict(result) if isinstance(result, dict) else {"content": result}
    returned = next((fields.pop(key) for key in ("content", "response") if key in fields), None)
    if isinstance(returned, list) and all(isinstance(block, dict) and len(block) == 1 for block in returned):
        blocks = [next(iter(block.items())) for block in returned]
        if all(key in ("text", "json") for key, _ in blocks):  # Bedrock's blocks
            returned = join_parts(result_of(value, extras) for _, value in blocks)
        elif media := [key for key, _ in blocks if MEDIA_KEY.fullmatch(key)]:
            raise media_error(media[0])
    turn: Message = {"role": "tool", "content": result_of(returned, extras)}
    if name := fields.pop("name", None):
        turn["name"] = text_of(name, "its name")
    if id := next(
        (fields.pop(key) for key in ("toolUseId", "tool_use_id", "tool_call_id", "id") if key in fields), None
    ):
        turn["tool_call_id"] = text_of(id, "its id")
    extras.ignore(fields)
    return turn

"""Parses a reply's text into a message: its reasoning, its answer and its tool calls.

Tool calls are read in whichever form the model's chat template writes them.
"""

import ast
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.messages import Message, Tool, ToolCall
from modelyard.core.errors import InputError

_OBJECT_START = re.compile(r'\{\s*"(?:name|arguments|parameters|type)"')
_WRAPPING = re.compile(r"</?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>|```(?:json)?")
_PYTHON_CALL = re.compile(r"[\s,]*([\w.-]+)\(")
_PYTHON_KEY = re.compile(r"[\s,]*([\w.-]+)=")
_PYTHON_VALUE_END = re.compile(r",\s*[\w.-]+=|\)\s*(?:\Z|,?\s*[\w.-]+\()")

_Found = tuple[str, list[tuple[str, Any]]]
"""The text beside the calls, and each call's name and arguments."""

_PROMPT_END_TOKENS = 40  # enough for an opening tag that is spelt out in bytes


@dataclass(frozen=True)
class CallForm:
    """The syntax in which one family of models writes tool calls."""

    name: str
    field: Mapping[str, Any] | None = None
    """The call's syntax, as a field of a transformers response template. None means a JSON object anywhere."""
    tokens: Sequence[str] = ()
    """The control tokens that must be kept in the decoded text for calls to be parsed."""
    python_block: str | None = None
    """For calls that are written as in Python, a pattern whose one group holds them."""

    def read(self, text: str, tools: Sequence[Tool]) -> tuple[str, list[ToolCall]]:
        """Splits the text into its calls and the rest. Anything but complete calls to `tools` remains text."""
        names = [tool["function"]["name"] for tool in tools]
        try:
            if self.python_block:
                rest, found = _python_calls(text, self.python_block)
            elif self.field:
                rest, found = _template_calls(text, self.field, tools)
            else:
                rest, found = _json_calls(text, names)
            if found and all(name in names and isinstance(arguments, dict) for name, arguments in found):
                return rest, [new_call(name, _encoded(arguments)) for name, arguments in found]
        except (ValueError, KeyError, TypeError, RecursionError):  # malformed, or cut short
            pass
        return text, []


def _tagged(opening: str, argument: str) -> dict[str, Any]:
    """The syntax of a call whose arguments are plain text between tags.

    Only the tool's schema says which of the arguments are numbers.
    """
    return {
        "open_pattern": opening,
        "close_pattern": r"(?P<end></tool_call>)",
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument, "value_parser": {"name": "text", "args": {"strip": False}}},
        # Naming the closing tag makes a call that lacks it an error.
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}, "end": "{end}"},
    }


_CALL_FORMS = (
    CallForm("JSON"),
    CallForm(
        "XML",
        _tagged(
            r"<tool_call>\s*<function=(?P<name>[^<>]+)>",
            r"<parameter=(?P<key>[^<>]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
        ("<tool_call>", "</tool_call>"),
    ),
    CallForm(
        "GLM",
        _tagged(
            r"<tool_call>\s*(?P<name>[^<\s]+)",
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    CallForm(
        "Gemma",
        {
            "open_pattern": r"<\|tool_call>call:(?P<name>[^{<]+)",
            "close": "<tool_call|>",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        },
        ("<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
    CallForm(
        "Harmony",
        {
            # The template names the recipient before the channel, and the model itself mostly after it.
            "open_pattern": r"(?:<\|start\|>assistant)?(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[^<\s]+)"
            r".*?<\|message\|>",
            "close": "<|call|>",
        },
        ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"),
    ),
    CallForm(
        "Mistral",
        {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
        },
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    CallForm(
        "LFM",
        tokens=("<|tool_call_start|>", "<|tool_call_end|>"),
        python_block=r"<\|tool_call_start\|>\s*\[(.*?)\]\s*<\|tool_call_end\|>",
    ),
    CallForm(
        "OLMo",
        tokens=("<function_calls>", "</function_calls>"),
        python_block=r"<function_calls>(.*?)</function_calls>",
    ),
)


def _template_calls(text: str, field: Mapping[str, Any], tools: Sequence[Tool]) -> _Found:
    from transformers.utils.chat_parsing import parse_response

    call = {
        "content": "json",
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        **field,
    }
    fields = {"calls": call | {"repeats": True}, "text": {"repeats": True}}
    template = {"start_anchor_pattern": r"\A", "fields": fields}
    message = parse_response(text, template, prefix="", tools=[_with_plain_types(tool) for tool in tools])
    found = [(each["function"]["name"], each["function"]["arguments"]) for each in message.get("calls", ())]
    return "\n".join(filter(None, message.get("text", ()))), found


def _with_plain_types(tool: Tool) -> Any:
    """Gives each `$ref` argument a type. transformers does not follow `$ref`, and would leave it as text."""
    parameters = tool["function"].get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    typed = {
        name: {"type": ["object", "array"]} | schema if '"$ref"' in json.dumps(schema) else schema
        for name, schema in (properties.items() if isinstance(properties, dict) else ())
    }
    return {"name": tool["function"]["name"], "parameters": {"properties": typed}}


def _json_calls(text: str, names: Sequence[str]) -> _Found:
    found, between, done = [], [], 0
    for start in (match.start() for match in _OBJECT_START.finditer(text)):
        if start < done:
            continue
        try:
            call, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        arguments = call.get("arguments", call.get("parameters"))
        if isinstance(arguments, str):  # Granite sometimes writes them as JSON inside a string
            with suppress(ValueError):
                arguments = json.loads(arguments)
        if call.get("name") in names and isinstance(arguments, dict):
            found.append((call["name"], arguments))
            between.append(text[done:start])
            done = end
    remarks = (_WRAPPING.sub("", part).strip(" \n[],;") for part in (*between, text[done:]))
    return "\n".join(filter(None, remarks)), found


def _python_calls(text: str, block: str) -> _Found:
    """Reads calls such as `get-sky(city='Oslo', days=3)`. They are too far from real Python for its own parser."""
    pieces = re.split(block, text, flags=re.DOTALL)
    found = []
    for source in map(str.strip, pieces[1::2]):
        at = 0
        while at < len(source):
            if not (call := _PYTHON_CALL.match(source, at)):
                raise ValueError("not a call")
            arguments, at = {}, call.end()
            while key := _PYTHON_KEY.match(source, at):
                arguments[key[1]], at = _python_value(source, key.end())
            if not source.startswith(")", at):
                raise ValueError("not a named argument")
            found.append((call[1], arguments))
            at += 1
    return "\n".join(filter(None, map(str.strip, pieces[::2]))), found


def _python_value(source: str, start: int) -> tuple[Any, int]:
    """The shortest value that is followed by another argument or by the call's end, and where it stops."""
    for end in _PYTHON_VALUE_END.finditer(source, start):
        written = source[start : end.start()].strip()
        if (
            len(written) > 1 and written[0] == written[-1] == "'"
        ):  # LFM's template escapes nothing in a string
            return written[1:-1], end.start()
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, MemoryError):
                return parse(written), end.start()
    raise ValueError("not a value")


def _encoded(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False).encode(errors="replace").decode()


def new_call(name: str, arguments: str) -> ToolCall:
    # Nine letters and digits: Mistral's templates refuse any other id when the call is sent back.
    identifier = secrets.token_hex(5)[:9]
    return {"id": identifier, "type": "function", "function": {"name": name, "arguments": arguments}}


# Reading whole replies


class ReplyFormat:
    """How one model writes its replies."""

    def __init__(self, encoder: ChatEncoder) -> None:
        self._encoder = encoder
        self._tags = encoder.reasoning_tags
        self._template = None
        if self._tags:
            # This import takes a second, so it is done at startup, and only for a model that can reason.
            from transformers.utils.chat_parsing.response_templates import load_response_template

            fields = self._tags.response_fields()
            self._template = load_response_template({"start_anchor_pattern": r"\A", "fields": fields})

    @cached_property
    def call_form(self) -> CallForm | None:
        """The model's form of tool calls, or None if it is not a known one.

        It is found by writing a sample call as in training, and trying each form until one parses it back.
        """
        parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
        function = {"name": "get_weather", "description": "The weather.", "parameters": parameters}
        tools: list[Tool] = [{"type": "function", "function": function}]
        call: Any = {"type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
        question: Message = {"role": "user", "content": "Is it raining?"}
        try:
            example = self._encoder.reply(
                [question], [{"role": "assistant", "content": "", "tool_calls": [call]}], tools
            )
        except InputError:
            return None
        start = example.trained.index(True)
        for form in _CALL_FORMS:
            text = self._encoder.decode(example.ids[start:-1], self._shown(form))
            found = self._reader(example.ids[:start], tools, form).read(text, last=True).get("tool_calls", [])
            if [json.loads(each["function"]["arguments"]) for each in found] == [{"city": "Oslo"}]:
                return form
        return None

    def shown_tokens(self, tools: Sequence[Tool]) -> dict[int, str]:
        """The special tokens that an engine must keep in its text, because they delimit reasoning and calls."""
        return self._shown(self.call_form if tools else None)

    def reader(self, prompt: Sequence[int], tools: Sequence[Tool]) -> "ReplyReader":
        return self._reader(prompt, tools, self.call_form if tools else None)

    def _shown(self, form: CallForm | None) -> dict[int, str]:
        wanted = {*(self._tags.tokens if self._tags else ()), *(form.tokens if form else ())}
        return {id: token for id, token in self._encoder.special_tokens.items() if token in wanted}

    def _reader(self, prompt: Sequence[int], tools: Sequence[Tool], form: CallForm | None) -> "ReplyReader":
        parser, shown = None, self._shown(form)
        if self._tags and self._template:
            from transformers.utils.chat_parsing import ResponseParser

            end = self._encoder.decode(prompt[-_PROMPT_END_TOKENS:], shown)
            parser = ResponseParser(self._template, prefix=self._tags.left_by(end))
        return ReplyReader(parser, form, tools, list(shown.values()))


class ReplyReader:
    """Parses one reply as it arrives. An answer that may contain calls is buffered until it is complete."""

    def __init__(self, parser: Any, form: CallForm | None, tools: Sequence[Tool], shown: list[str]) -> None:
        self._parser = parser
        self._form = form
        self._tools = tools
        self._shown = shown
        self._held = ""

    def read(self, text: str, *, last: bool) -> dict[str, Any]:
        """What `text` adds to the message: any of `reasoning_content`, `content` and `tool_calls`."""
        reasoning, answer = self._split(text, last) if self._parser else ("", text)
        calls: list[Any] = []
        if self._form:
            self._held += answer
            answer, calls = self._form.read(self._held, self._tools) if last else ("", [])
        for token in self._shown:  # remove any that the model wrote out of place
            reasoning, answer = reasoning.replace(token, ""), answer.replace(token, "")
        added = {"reasoning_content": reasoning, "content": answer, "tool_calls": calls}
        return {name: value for name, value in added.items() if value}

    def _split(self, text: str, last: bool) -> tuple[str, str]:
        events = self._parser.feed(text) + (self._parser.finalize()[1] if last else [])
        chunks = [event for event in events if event["type"] == "region_chunk"]
        return (
            "".join(chunk["text"] for chunk in chunks if chunk["field"] == "reasoning_content"),
            "".join(chunk["text"] for chunk in chunks if chunk["field"] != "reasoning_content"),
        )

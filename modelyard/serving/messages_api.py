"""Anthropic's Messages API, translated to and from the chat API, for callers and for hosted models."""

import json
import re
import secrets
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import to_json

from modelyard.chat.messages import ended_by_itself, join_parts, message_text
from modelyard.chat.pictures import media_type, part_url
from modelyard.serving.api_errors import ApiError
from modelyard.serving.apis import (
    CHAT_API,
    Api,
    Json,
    OpaqueApi,
    Reader,
    Writer,
    as_object,
    as_objects,
    calls_of,
    completion_of,
    count_of,
    delta_choices,
    first_choice,
    invalid_field,
    list_field,
    message_of,
    named_events,
    parsed,
    reasoning_of,
    reply_header,
    signature_of,
    without_nulls,
)

_SAMPLING = ("temperature", "top_p", "top_k")
_SYSTEM_ROLES = ("system", "developer")
_ONLY_AT_ANTHROPIC = ("container", "mcp_servers")
_NO_EQUIVALENT = ("audio", "functions", "web_search_options")
_MAX_TOKENS = 16_384  # the API requires a limit, and this one leaves room for reasoning
_OWN_SIGNATURE = "modelyard"
_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "content_filter",
}


# Reading a request


def _chat_messages(turn: Any) -> list[Json]:
    """The chat messages for a turn. Each tool result in it is a message of its own."""
    match turn:
        case {"role": str(role), "content": str(text)}:
            return [{"role": role, "content": text}]
        case {"role": str(role), "content": list(blocks)}:
            results, others = [], []
            message: Json = {"role": role}
        case _:
            raise invalid_field(
                "messages", "each needs a role, and content that is text or a list of blocks."
            )
    for block in blocks:
        match block:
            case {"type": "tool_result", "tool_use_id": id}:
                content = _chat_content(block.get("content") or "")
                results.append({"role": "tool", "tool_call_id": id, "content": content})
            case {"type": "tool_use"}:
                message.setdefault("tool_calls", []).append(_chat_call(block))
            case {"type": "thinking", "thinking": str(thought)}:
                message["reasoning_content"] = message.get("reasoning_content", "") + thought
            case {"type": "redacted_thinking"}:
                pass
            case _:
                others.append(block)
    return results if results and not others else [*results, message | {"content": _chat_content(others)}]


def _chat_content(blocks: Any) -> str | list[Json]:
    if isinstance(blocks, str):
        return blocks
    parts: list[Json] = []
    for block in blocks if isinstance(blocks, list) else [blocks]:
        match block:
            case {"type": "text", "text": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "image", "source": {"type": "base64", "media_type": kind, "data": data}}:
                parts.append({"type": "image_url", "image_url": {"url": f"data:{kind};base64,{data}"}})
            case {"type": "image", "source": {"type": "url", "url": url}}:
                parts.append({"type": "image_url", "image_url": {"url": url}})
            case _:
                kind = as_object(block).get("type")
                raise invalid_field("messages", f"this model cannot read a block of the type {kind!r:.40}.")
    return join_parts(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _chat_call(block: Json) -> Json:
    function = {
        "name": block.get("name"),
        "arguments": json.dumps(block.get("input", {}), ensure_ascii=False),
    }
    return {"id": block.get("id"), "type": "function", "function": function, **signature_of(block)}


def _chat_tool(tool: Any) -> Json:
    match tool:
        case {"name": name, "input_schema": schema} if tool.get("type") in (None, "custom"):
            function = {"name": name, "description": tool.get("description"), "parameters": schema}
            return {"type": "function", "function": without_nulls(function | {"strict": tool.get("strict")})}
    raise invalid_field("tools", "each needs a name and an input_schema. This model has no built-in tools.")


def _chat_tool_choice(choice: Any) -> Any:
    match choice:
        case None:
            return None
        case {"type": "auto" | "none" | "any" as kind}:
            return "required" if kind == "any" else kind
        case {"type": "tool", "name": name}:
            return {"type": "function", "function": {"name": name}}
    raise invalid_field("tool_choice", "its type must be auto, any, none, or tool with a name.")


# Writing a request


def _blocks(message: Json) -> list[Json]:
    """A chat message's blocks. Its reasoning is left out, since Anthropic takes only thoughts that it has signed."""
    content = message.get("content")
    blocks: list[Json] = []
    for part in content if isinstance(content, list) else [{"type": "text", "text": message_text(message)}]:
        match part:
            case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
                if text.strip():  # a blank block is refused
                    blocks.append(
                        without_nulls(
                            {"type": "text", "text": text, "cache_control": part.get("cache_control")}
                        )
                    )
            case _ if (url := part_url(part)) is not None:
                blocks.append({"type": "image", "source": _picture_source(url)})
            case _:
                raise invalid_field("messages", "this model takes only text and pictures.")
    return blocks + [_tool_use(call) for call in as_objects(message.get("tool_calls"))]


def _picture_source(url: str) -> Json:
    """Anthropic refuses a type that is not the file's own, such as the common `image/jpg`, so the file decides."""
    if not (inline := re.fullmatch(r"data:([^;,]*+)[^,]*;base64,(.*)", url, re.DOTALL)):
        return {"type": "url", "url": url}
    kind = inline[1]
    with suppress(ValueError):
        if (found := media_type(b64decode(inline[2][:16]))).startswith("image/"):
            kind = found
    return {"type": "base64", "media_type": kind, "data": inline[2]}


def _turns(messages: list[Json]) -> list[Json]:
    """Roles must alternate, so the results of parallel calls share one turn of the user."""
    turns: list[Json] = []
    unanswered: list[str] = []
    for message in messages:
        role, blocks = "assistant" if message.get("role") == "assistant" else "user", _blocks(message)
        if role == "assistant":
            unanswered = [block["id"] for block in blocks if block["type"] == "tool_use"]
        elif message.get("role") == "tool":
            # The calls in a dataset often have no ids, and their results then follow in order.
            next_id = unanswered.pop(0) if unanswered else None
            id = _call_id(message.get("tool_call_id") or next_id)
            blocks = [{"type": "tool_result", "tool_use_id": id, "content": blocks}]
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return turns


def _without_own_thoughts(turn: Any) -> Any:
    if not isinstance(blocks := as_object(turn).get("content"), list):
        return turn
    return turn | {"content": [each for each in blocks if as_object(each).get("signature") != _OWN_SIGNATURE]}


def _tool_use(call: Json) -> Json:
    function = as_object(call.get("function"))
    arguments = function.get("arguments")
    given = as_object(parsed(arguments) if isinstance(arguments, str) else arguments)
    return {"type": "tool_use", "id": _call_id(call.get("id")), "name": function.get("name"), "input": given}


def _call_id(id: object) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", str(id)) if id else f"toolu_{secrets.token_hex(12)}"


def _tool(tool: Any) -> Json:
    match tool:
        case {"function": {"name": name} as function}:
            schema = {"type": "object"} | as_object(function.get("parameters"))
            described = {"name": name, "description": function.get("description"), "input_schema": schema}
            return without_nulls(described | {"strict": function.get("strict") or None})
    raise invalid_field("tools", "this model takes only functions.")


def _tool_choice(chat: Json) -> Json | None:
    one_call = {"disable_parallel_tool_use": True} if chat.get("parallel_tool_calls") is False else {}
    match chat.get("tool_choice"):
        case "none":
            return {"type": "none"}
        case "required":
            return {"type": "any", **one_call}
        case {"function": {"name": name}}:
            return {"type": "tool", "name": name, **one_call}
        case None | "auto":
            return {"type": "auto", **one_call} if one_call else None
    raise invalid_field("tool_choice", "this model takes auto, none, required or one function.")


# Replies


class _Reader(Reader):
    def __init__(self) -> None:
        self._head = reply_header("chat.completion.chunk")
        self._usage: Json = {}
        self._calls = 0
        self._open_call: Json | None = None
        """The block of the call whose arguments are arriving."""

    def read(self, event: Json) -> Json | None:
        match event:
            case {"type": "error"}:
                return {"error": event.get("error")}
            case {"content": list(blocks)}:
                return self._whole(event, as_objects(blocks))
            case {"type": "message_start", "message": dict(message)}:
                self._head |= without_nulls({"id": message.get("id")})
                self._usage = as_object(message.get("usage"))
                return self._chunk({"role": "assistant", "content": ""})
            case {"type": "content_block_start", "content_block": {"type": "tool_use"} as block}:
                self._open_call, self._calls = dict(block), self._calls + 1
                function = {"name": block.get("name"), "arguments": ""}
                return self._call({"id": block.get("id"), "type": "function", "function": function})
            case {"delta": {"type": "text_delta", "text": text}}:
                return self._chunk({"content": text})
            case {"delta": {"type": "thinking_delta", "thinking": text}}:
                return self._chunk({"reasoning_content": text})
            case {"delta": {"partial_json": text}} if text and self._open_call is not None:
                self._open_call["input"] = None
                return self._call({"function": {"arguments": text}})
            case {"type": "content_block_stop"} if self._open_call is not None:
                # A call without arguments has no pieces, and its `{}` is only in the block that opened it.
                given, self._open_call = self._open_call.get("input"), None
                return None if given is None else self._call({"function": {"arguments": json.dumps(given)}})
            case {"type": "message_delta", "delta": dict(delta)}:
                self._usage = self._usage | without_nulls(as_object(event.get("usage")))
                return self._head | delta_choices({}, _finish_reason(delta))
            case {"type": "message_stop"}:
                self.ended = True
                return self._head | {"choices": [], "usage": _chat_usage(self._usage)}
        return None

    def _whole(self, reply: Json, blocks: list[Json]) -> Json:
        def joined(kind: str) -> str | None:
            return "".join(str(block.get(kind, "")) for block in blocks if block.get("type") == kind) or None

        calls = [_chat_call(block) for block in blocks if block.get("type") == "tool_use"]
        message = {
            "content": joined("text"),
            "reasoning_content": joined("thinking"),
            "tool_calls": calls or None,
        }
        rest = {"id": reply.get("id"), "usage": reply.get("usage") and _chat_usage(reply["usage"])}
        return completion_of(without_nulls(message), _finish_reason(reply)) | without_nulls(rest)

    def _chunk(self, delta: Json) -> Json:
        return self._head | delta_choices(delta)

    def _call(self, piece: Json) -> Json:
        return self._chunk({"tool_calls": [{"index": self._calls - 1, **piece}]})


def _finish_reason(reply: Json) -> str | None:
    reason = reply.get("stop_reason")
    return _FINISH_REASONS.get(str(reason), reason)


def _chat_usage(usage: Json) -> Json:
    """Anthropic's `input_tokens` leaves out those that were read from its cache or written to it."""
    cached, written = count_of(usage, "cache_read_input_tokens"), count_of(usage, "output_tokens")
    stored = count_of(usage, "cache_creation_input_tokens")
    prompt = count_of(usage, "input_tokens") + stored + cached
    return {
        "prompt_tokens": prompt,
        "completion_tokens": written,
        "total_tokens": prompt + written,
        "prompt_tokens_details": {"cached_tokens": cached, "cache_write_tokens": stored},
    }


class _Writer(Writer):
    """Events refer to objects that keep changing, so each must be serialized before the next one is generated.

    Tool calls are written last and whole: blocks cannot overlap, and a chat stream may interleave its calls.
    """

    def __init__(self, request: Json) -> None:
        self._blocks: list[Json] = []
        self._message: Json = {
            "type": "message",
            "role": "assistant",
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }
        self._deltas: list[Json] = []
        self._finish: str | None = None

    def whole(self, completion: Json) -> bytes:
        list(self._events(completion))
        list(self._last_events())
        return to_json(self._message)

    def add(self, chunk: Json) -> bytes:
        return named_events(self._events(chunk))

    def end(self) -> bytes:
        return named_events(self._last_events())

    def fail(self, error: ApiError) -> bytes:
        return named_events([error.anthropic_body()])

    def _events(self, chunk: Json) -> Iterator[Json]:
        if "id" not in self._message:  # the chat's id is kept, since feedback refers to a reply by it
            self._message |= {"id": chunk.get("id"), "model": chunk.get("model")}
            self._message |= without_nulls({"dropped_messages": chunk.get("dropped_messages")})
            yield {"type": "message_start", "message": self._message}
        if usage := chunk.get("usage"):
            cached = count_of(as_object(usage).get("prompt_tokens_details"), "cached_tokens")
            self._message["usage"] = {
                "input_tokens": count_of(usage, "prompt_tokens") - cached,
                "cache_read_input_tokens": cached,
                "output_tokens": count_of(usage, "completion_tokens"),
            }
        self._deltas.append(delta := message_of(choice := first_choice(chunk)))
        self._finish = choice.get("finish_reason") or self._finish
        for kind, text in (("thinking", reasoning_of(delta)), ("text", message_text(delta))):
            if text:
                if not self._blocks or self._blocks[-1]["type"] != kind:
                    yield from self._open(
                        {"type": kind, kind: ""} | ({} if kind == "text" else {"signature": ""})
                    )
                self._blocks[-1][kind] += text
                yield self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _last_events(self) -> Iterator[Json]:
        for call in (calls := calls_of(self._deltas)):
            block = _tool_use(call) | signature_of(call)
            yield from self._open(block | {"input": {}})
            self._blocks[-1] = block
            arguments = json.dumps(block["input"], ensure_ascii=False)
            yield self._event("delta", delta={"type": "input_json_delta", "partial_json": arguments})
        yield from self._close()
        if self._finish == "length":
            reason = "max_tokens"
        elif not ended_by_itself(self._finish) or any(delta.get("refusal") for delta in self._deltas):
            reason = "refusal"
        else:
            reason = "tool_use" if calls else "end_turn"
        self._message["stop_reason"] = reason
        ending = {"stop_reason": reason, "stop_sequence": None}
        yield {"type": "message_delta", "delta": ending, "usage": self._message["usage"]}
        yield {"type": "message_stop"}

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._blocks.append(block)
        yield self._event("start", content_block=block)

    def _close(self) -> Iterator[Json]:
        for block in self._blocks[-1:]:
            if block["type"] == "thinking":
                block["signature"] = _OWN_SIGNATURE
                yield self._event("delta", delta={"type": "signature_delta", "signature": _OWN_SIGNATURE})
            yield self._event("stop")

    def _event(self, name: str, **fields: object) -> Json:
        return {"type": f"content_block_{name}", "index": len(self._blocks) - 1, **fields}


class _MessagesApi(Api):
    maker = "Anthropic"
    reader, writer = _Reader, _Writer

    def read_request(self, body: Json) -> Json:
        for name in filter(body.get, _ONLY_AT_ANTHROPIC):
            raise invalid_field(name, "only a model that Anthropic hosts can use this.")
        system = [{"role": "system", "content": _chat_content(body["system"])}] if body.get("system") else []
        messages = system + [each for turn in list_field(body, "messages") for each in _chat_messages(turn)]
        schema = as_object(
            as_object(body.get("output_config")).get("format") or body.get("output_format")
        ).get("schema")
        one_call = as_object(body.get("tool_choice")).get("disable_parallel_tool_use")
        chat = {
            **{name: body.get(name) for name in ("model", "max_tokens", "stream", *_SAMPLING)},
            "messages": messages,
            "tools": [_chat_tool(tool) for tool in list_field(body, "tools")] or None,
            "tool_choice": _chat_tool_choice(body.get("tool_choice")),
            "parallel_tool_calls": False if one_call else None,
            "response_format": schema
            and {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}},
            "stop": body.get("stop_sequences") or None,
            "continue_final_message": True if messages and messages[-1]["role"] == "assistant" else None,
            "stream_options": {"include_usage": True} if body.get("stream") else None,
        }
        return without_nulls(chat)

    def write_request(self, chat: Json) -> Json:
        for name in _NO_EQUIVALENT:
            if chat.get(name) is not None:
                raise invalid_field(name, "Anthropic's API has nothing like it. Leave it out.")
        if chat.get("n") not in (None, 1):
            raise invalid_field("n", "Anthropic's API gives one reply to a request.")
        messages = as_objects(chat.get("messages"))
        instructions = [each for each in messages if each.get("role") in _SYSTEM_ROLES]
        system = [block for each in instructions for block in _blocks(each)]
        if as_object(chat.get("response_format")).get("type") == "json_object":  # the API has no such mode
            system.append(
                {
                    "type": "text",
                    "text": "Reply with one JSON object and nothing else, not even a code fence.",
                }
            )
        tools, user = [_tool(tool) for tool in list_field(chat, "tools")], CHAT_API.user(chat)
        body = {
            "max_tokens": _MAX_TOKENS,
            "system": system or None,
            "messages": _turns([each for each in messages if each.get("role") not in _SYSTEM_ROLES]),
            "tools": tools or None,
            "tool_choice": _tool_choice(chat) if tools else None,
            "metadata": {"user_id": user} if user else None,
            "stream": chat.get("stream"),
        }
        return without_nulls(body) | self.write_settings(chat)

    def for_provider(self, body: Json) -> Json:
        """Anthropic refuses a thought that it has not signed."""
        if not isinstance(turns := body.get("messages"), list):
            return body
        return body | {"messages": list(map(_without_own_thoughts, turns))}

    def write_settings(self, chat: Json) -> Json:
        stop, schema = chat.get("stop"), as_object(as_object(chat.get("response_format")).get("json_schema"))
        settings = {
            **{name: chat.get(name) for name in _SAMPLING},
            "max_tokens": chat.get("max_completion_tokens") or chat.get("max_tokens"),
            "stop_sequences": [stop] if isinstance(stop, str) else stop or None,
            "output_config": {"format": {"type": "json_schema", "schema": schema.get("schema")}}
            if schema
            else None,
        }
        return without_nulls(settings)

    def user(self, body: Json) -> object:
        return as_object(body.get("metadata")).get("user_id")


MESSAGES_API = _MessagesApi("messages", translates_to=CHAT_API.path)
COUNT_TOKENS_API = OpaqueApi("messages/count_tokens")

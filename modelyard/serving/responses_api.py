"""OpenAI's Responses API, without stored state, as a translation to and from chat completions."""

import itertools
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import from_json, to_json
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelyard.chat.messages import join_parts
from modelyard.serving.api_errors import ApiError, as_api_error
from modelyard.serving.api_requests import json_object
from modelyard.serving.traffic import Json

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
_REWRITTEN = {
    *("input", "instructions", "tools", "tool_choice", "text", "include", "max_output_tokens"),
    *("stream_options", "reasoning", "truncation", "max_tool_calls", *_STATEFUL),
}

_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": None,
    "parallel_tool_calls": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}


# Translating a request into a chat request


def _as_chat(body: Json) -> Json:
    """The body of the equivalent chat request. Shared fields are passed on, for the chat route to validate."""
    for name in filter(body.get, _STATEFUL):
        message = f"'{name}' needs stored state, and none is kept. Send the whole conversation in 'input'."
        raise ApiError(400, message, param=name, code="unsupported_parameter")
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    chat = {
        "messages": system + _messages(body.get("input")),
        "tools": [_as_nested(tool, "function", "tools") for tool in _list_field(body, "tools")] or None,
        "tool_choice": _as_nested(body.get("tool_choice"), "function", "tool_choice"),
        "response_format": _response_format(body.get("text")),
        "max_tokens": body.get("max_output_tokens"),
        "logprobs": "message.output_text.logprobs" in _list_field(body, "include") or None,
        "stream_options": {"include_usage": True} if body.get("stream") else None,
    }
    shared = {name: value for name, value in body.items() if name not in _REWRITTEN}
    return shared | {name: value for name, value in chat.items() if value is not None}


def _messages(items: Any) -> list[Json]:
    messages: list[Json] = []

    def reply(lacking: str) -> Json:
        """The assistant's message to add the next item to. Its reasoning, text and calls are separate items.

        A new message is started if the last one already has the field `lacking`.
        """
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(lacking):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for place, item in enumerate(items if isinstance(items, list) else [{"role": "user", "content": items}]):
        match item:
            case {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}:
                call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                reply("").setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": id, "content": _text(output)})
            case {"type": "reasoning"}:
                reply("content")["reasoning_content"] = _text(
                    item.get("content") or item.get("summary") or ""
                )
            case {"role": "assistant", "content": content}:
                reply("content")["content"] = _text(content)
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": _text(content)})
            case _:
                raise _invalid_field(
                    "input", f"item {place} is no message, function call, output or reasoning."
                )
    return messages


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get("text", part.get("refusal")) for part in content]
        if all(isinstance(text, str) for text in texts):
            return join_parts(texts)
    raise _invalid_field("input", "must be text, or a list of items whose content is text.")


def _response_format(text: Any) -> Any:
    match text:
        case {"format": {"type": "json_schema"} as given}:
            return _as_nested(given, "json_schema", "text")
        case {"format": given}:
            return given
    return None


def _as_nested(value: Any, kind: str, field: str) -> Any:
    """Converts the Responses API's flat object to the chat API's `{"type": KIND, KIND: {...}}`."""
    if not isinstance(value, dict):
        return value
    if value.get("type") != kind:
        raise _invalid_field(field, f"only the type '{kind}' is supported, got {value.get('type')!r:.40}.")
    return {
        "type": kind,
        kind: {name: part for name, part in value.items() if name != "type" and part is not None},
    }


def _list_field(body: Json, field: str) -> list[Any]:
    if not isinstance(value := body.get(field) or [], list):
        raise _invalid_field(field, "must be a list.")
    return value


def _invalid_field(field: str, problem: str) -> ApiError:
    return ApiError(400, f"{field}: {problem}", param=field, code="invalid_parameter")


# Translating a chat's reply into a response


class _Output:
    """Builds a response, and the events of its stream, from the chunks of a chat. A whole reply is one chunk.

    Events refer to objects that keep changing, so each must be serialized before the next one is generated.
    """

    def __init__(self, request: Json) -> None:
        self.response: Json = {
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **{
                name: default if request.get(name) is None else request[name]
                for name, default in _ECHOED.items()
            },
        }
        self._items: list[Json] = self.response["output"]

    def add(self, chunk: Json) -> Iterator[Json]:
        if "id" not in self.response:  # the chat's id is kept, since feedback refers to a reply by it
            self.response |= {"id": chunk.get("id"), "model": chunk.get("model")}
            if "dropped_messages" in chunk:
                self.response["dropped_messages"] = chunk["dropped_messages"]
            for stage in ("created", "in_progress"):
                yield {"type": f"response.{stage}", "response": self.response}
        if chunk.get("usage"):
            self.response["usage"] = _usage(chunk["usage"])
        for choice in chunk.get("choices", [])[:1]:
            message_fields = choice.get("delta") or choice.get("message") or {}
            if message_fields.get("reasoning_content"):
                yield from self._write("reasoning", message_fields["reasoning_content"], [])
            if message_fields.get("content"):
                yield from self._write(
                    "message", message_fields["content"], (choice.get("logprobs") or {}).get("content") or []
                )
            for call in message_fields.get("tool_calls") or ():
                yield from self._call(call)
            if choice.get("finish_reason") == "length":
                self.response["incomplete_details"] = {"reason": "max_output_tokens"}

    def end(self, error: Json | None = None) -> Iterator[Json]:
        if not self._items and not error:
            yield from self._write("message", "", [])
        yield from self._close()
        status = "failed" if error else "incomplete" if self.response["incomplete_details"] else "completed"
        self.response |= {
            "status": status,
            "error": error and {"code": "server_error", "message": error["message"]},
        }
        yield {"type": f"response.{status}", "response": self.response}

    def _write(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[Json]:
        if not self._items or self._items[-1]["type"] != kind:
            is_message = kind == "message"
            yield from self._open(
                kind, {"content": [], **({"role": "assistant"} if is_message else {"summary": []})}
            )
            part = {
                "type": _PARTS[kind],
                "text": "",
                **({"annotations": [], "logprobs": []} if is_message else {}),
            }
            self._items[-1]["content"].append(part)
            yield self._event("content_part.added", content_index=0, part=part)
        [written] = self._items[-1]["content"]
        written["text"] += text
        written.get("logprobs", []).extend(logprobs)
        yield self._event(f"{_PARTS[kind]}.delta", content_index=0, delta=text, logprobs=logprobs)

    def _call(self, call: Json) -> Iterator[Json]:
        function = call.get("function") or {}
        if function.get("name"):  # later pieces of the same call have only more of its arguments
            fields = {"call_id": call.get("id"), "name": function["name"], "arguments": ""}
            yield from self._open("function_call", fields)
        if function.get("arguments") and self._items and "arguments" in self._items[-1]:
            self._items[-1]["arguments"] += function["arguments"]
            yield self._event("function_call_arguments.delta", delta=function["arguments"])

    def _open(self, kind: str, fields: Json) -> Iterator[Json]:
        yield from self._close()
        self._items.append(
            {"id": f"item_{secrets.token_hex(12)}", "type": kind, "status": "in_progress", **fields}
        )
        yield self._event("output_item.added", item=self._items[-1])

    def _close(self) -> Iterator[Json]:
        for item in self._items[-1:]:
            if item["type"] == "function_call":
                yield self._event(
                    "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
                )
            for part in item.get("content", ()):
                logprobs = part.get("logprobs", [])
                yield self._event(
                    f"{part['type']}.done", content_index=0, text=part["text"], logprobs=logprobs
                )
                yield self._event("content_part.done", content_index=0, part=part)
            item["status"] = "incomplete" if self.response["incomplete_details"] else "completed"
            yield self._event("output_item.done", item=item)

    def _event(self, name: str, /, **fields: object) -> Json:
        place = {"output_index": len(self._items) - 1, "item_id": self._items[-1]["id"]}
        return {"type": f"response.{name}", **place, **fields}


def _usage(usage: Json) -> Json:
    return {
        "input_tokens": usage.get("prompt_tokens", 0),
        "input_tokens_details": {"cached_tokens": 0} | (usage.get("prompt_tokens_details") or {}),
        "output_tokens": usage.get("completion_tokens", 0),
        "output_tokens_details": {"reasoning_tokens": 0} | (usage.get("completion_tokens_details") or {}),
        "total_tokens": usage.get("total_tokens", 0),
    }


# The middleware


class ResponsesAdapter:
    """ASGI middleware that answers `/v1/responses` through the chat route of the app behind it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (scope.get("method"), scope.get("path")) != ("POST", "/v1/responses"):
            return await self._app(scope, receive, send)
        try:
            request = json_object(await Request(scope, receive).body())
            unread: list[Message] = [{"type": "http.request", "body": to_json(_as_chat(request))}]
        except (ApiError, HTTPException, ClientDisconnect) as error:
            return await as_api_error(error).response()(scope, receive, send)

        async def receive_chat() -> Message:
            return unread.pop() if unread else await receive()

        return await self._app(
            {**scope, "path": "/v1/chat/completions"}, receive_chat, _Rewriter(request, send)
        )


class _Rewriter:
    """An ASGI `send` that translates the chat route's output.

    It relies on that route sending a whole reply in one message, and never splitting an event of a stream.
    """

    def __init__(self, request: Json, send: Send) -> None:
        self._output = _Output(request)
        self._streams = request.get("stream") is True
        self._send = send
        self._numbers = itertools.count()
        self._succeeded = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._succeeded = message["status"] == 200
            del MutableHeaders(scope=message)["content-length"]
        elif self._succeeded:
            message = {**message, "body": (self._events if self._streams else self._whole)(message["body"])}
        await self._send(message)

    def _whole(self, body: bytes) -> bytes:
        list(itertools.chain(self._output.add(from_json(body)), self._output.end()))
        return to_json(self._output.response)

    def _events(self, body: bytes) -> bytes:
        written = []
        for data in (event.removeprefix(b"data: ") for event in body.split(b"\n\n") if event):
            chunk = {} if data == b"[DONE]" else from_json(data)
            written += self._encoded(
                self._output.add(chunk) if "choices" in chunk else self._output.end(chunk.get("error"))
            )
        return b"".join(written)

    def _encoded(self, events: Iterable[Json]) -> list[bytes]:
        return [
            b"event: %b\ndata: %b\n\n"
            % (event["type"].encode(), to_json(event | {"sequence_number": next(self._numbers)}))
            for event in events
        ]

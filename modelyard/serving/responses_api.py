"""OpenAI's Responses API, translated to and from the chat API. Only a provider of this API keeps state for it."""

import itertools
import secrets
import time
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import to_json

from modelyard.chat.messages import ended_by_itself, join_parts, message_text
from modelyard.chat.pictures import part_url, picture_urls
from modelyard.serving.api_errors import ApiError
from modelyard.serving.apis import (
    CHAT_API,
    Api,
    Json,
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
    reasoning_of,
    signature_of,
    without_nulls,
)

_OWN_ITEM = "item_modelyard_"
_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
_REWRITTEN = {
    *("input", "instructions", "tools", "tool_choice", "text", "include", "max_output_tokens"),
    *("stream_options", "reasoning", "truncation", "max_tool_calls", "context_management", *_STATEFUL),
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
# For each kind of text in a reply: the type of the item that holds it, and its field in its part.
_PARTS = {
    "reasoning_text": ("reasoning", "text"),
    "output_text": ("message", "text"),
    "refusal": ("message", "refusal"),
}
_DELTAS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "refusal",
    "response.reasoning_text.delta": "reasoning_content",
    "response.reasoning_summary_text.delta": "reasoning_content",
}
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


# Reading a request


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
            case {"type": "function_call", "call_id": _, "name": _, "arguments": _}:
                reply("").setdefault("tool_calls", []).append(_chat_call(item))
            case {"type": "function_call_output", "call_id": id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": id, "content": _content(output)})
            case {"type": "reasoning"}:
                if thought := _content(item.get("content") or item.get("summary") or ""):
                    reply("content")["reasoning_content"] = thought
            case {"role": "assistant", "content": content}:
                reply("content")["content"] = _content(content)
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": _content(content)})
            case _:
                raise invalid_field(
                    "input", f"item {place} is no message, function call, output or reasoning."
                )
    return messages


def _content(content: Any) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts: list[Json] = []
    for part in content if isinstance(content, list) else [None]:
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "input_image", "image_url": str(url)}:
                picture = without_nulls({"url": url, "detail": as_object(part).get("detail")})
                parts.append({"type": "image_url", "image_url": picture})
            case _:
                raise invalid_field(
                    "input", "must be text, or a list of items whose content is text or pictures."
                )
    return join_parts(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _chat_call(item: Json) -> Json:
    function = {"name": item.get("name"), "arguments": item.get("arguments", item.get("input"))}
    return {"id": item.get("call_id"), "type": "function", "function": function, **signature_of(item)}


def continuing(body: Json, history: list[Json]) -> Json:
    """The request with a chat's messages before its own input, in place of its `previous_response_id`."""
    earlier = [item for message in history for item in _items(message)]
    given = body.get("input")
    own = given if isinstance(given, list) else [{"role": "user", "content": given}]
    return {name: value for name, value in body.items() if name != "previous_response_id"} | {
        "input": earlier + own
    }


def _items(message: Json) -> Iterator[Json]:
    content: str | list[Json] = message_text(message)
    if picture_urls([message]):  # the order is kept, since text may refer to the picture before it
        content = [
            {"type": "input_image", "image_url": url}
            if (url := part_url(part))
            else {"type": "input_text", "text": message_text({"content": [part]})}
            for part in message["content"]
        ]
    if message.get("role") == "tool":
        yield {"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": content}
    elif content:
        yield {"role": message.get("role"), "content": content}
    for call in as_objects(message.get("tool_calls")):
        yield {
            "type": "function_call",
            "call_id": call.get("id"),
            **as_object(call.get("function")),
            **signature_of(call),
        }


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
        raise invalid_field(field, f"only the type '{kind}' is supported, got {value.get('type')!r:.40}.")
    return {
        "type": kind,
        kind: {name: part for name, part in value.items() if name != "type" and part is not None},
    }


# Replies


class _Reader(Reader):
    """A stream's last event holds the whole response, so its deltas matter only if it breaks off."""

    def __init__(self) -> None:
        self._streamed: set[str] = set()

    def read(self, event: Json) -> Json | None:
        match event:
            case {"type": str(kind), "delta": str(text)} if kind in _DELTAS:
                self._streamed.add(_DELTAS[kind])
                return delta_choices({_DELTAS[kind]: text})
            case {"type": str(kind), "response": dict(response)}:
                self.ended = kind in _LAST_EVENTS
                return self._rest_of(response) if self.ended else {"id": response.get("id"), "choices": []}
            case {"type": "error"}:
                return {"error": event.get("error") or event}
            case {"output": list()} | {"error": dict()}:
                return self._rest_of(event)
        return None

    def _rest_of(self, response: Json) -> Json:
        if response.get("error") or response.get("status") == "failed":
            return {"error": response.get("error")}
        items = as_objects(response.get("output"))
        parts = [part for item in items for part in as_objects(item.get("content") or item.get("summary"))]

        def joined(field: str, *kinds: str) -> str:
            return "".join(str(part.get(field, "")) for part in parts if part.get("type") in kinds)

        said = {
            "content": joined("text", "output_text"),
            "refusal": joined("refusal", "refusal"),
            "reasoning_content": joined("text", "reasoning_text", "summary_text"),
            "tool_calls": [_chat_call(item) for item in items if "call_id" in item and "name" in item],
        }
        finish = None
        if (status := response.get("status")) not in (None, "completed"):
            reason = as_object(response.get("incomplete_details")).get("reason") or status
            finish = "length" if reason == "max_output_tokens" else str(reason)
        usage = as_object(response.get("usage"))
        counts = {
            "prompt_tokens": usage.get("input_tokens"),
            "prompt_tokens_details": usage.get("input_tokens_details"),
            "completion_tokens": usage.get("output_tokens"),
            "completion_tokens_details": usage.get("output_tokens_details"),
        }
        unseen = {name: value for name, value in said.items() if value and name not in self._streamed}
        return completion_of(unseen, finish) | {"id": response.get("id"), "usage": without_nulls(counts)}


class _Writer(Writer):
    """Events refer to objects that keep changing, so each must be serialized before the next one is generated.

    Tool calls are written last and whole, since a chat stream may interleave them.
    """

    def __init__(self, request: Json) -> None:
        self._items: list[Json] = []
        self._response: Json = {
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": None,
            **_ECHOED,
            **without_nulls({name: request.get(name) for name in _ECHOED}),
        }
        self._deltas: list[Json] = []
        self._numbers = itertools.count()

    def whole(self, completion: Json) -> bytes:
        list(itertools.chain(self._events(completion), self._last_events()))
        return to_json(self._response)

    def add(self, chunk: Json) -> bytes:
        return self._numbered(self._events(chunk))

    def end(self) -> bytes:
        return self._numbered(self._last_events())

    def fail(self, error: ApiError) -> bytes:
        if "id" not in self._response:  # the stream so far was the provider's own
            return self._numbered([{**error.body()["error"], **error.body(), "type": "error"}])
        self._response["error"] = {"code": "server_error", "message": str(error)}
        return self.end()

    def _numbered(self, events: Iterable[Json]) -> bytes:
        return named_events(event | {"sequence_number": next(self._numbers)} for event in events)

    def _events(self, chunk: Json) -> Iterator[Json]:
        response = self._response
        if "id" not in response:  # the chat's id is kept, since feedback refers to a reply by it
            response |= {"id": chunk.get("id"), "model": chunk.get("model")}
            response |= without_nulls({"dropped_messages": chunk.get("dropped_messages")})
            for stage in ("created", "in_progress"):
                yield {"type": f"response.{stage}", "response": response}
        if usage := as_object(chunk.get("usage")):
            response["usage"] = _usage(usage)
        self._deltas.append(delta := message_of(choice := first_choice(chunk)))
        if thought := reasoning_of(delta):
            yield from self._write("reasoning_text", thought, [])
        if text := message_text(delta):
            logprobs = as_objects(as_object(choice.get("logprobs")).get("content"))
            yield from self._write("output_text" if delta.get("content") else "refusal", text, logprobs)
        if (finish := choice.get("finish_reason")) == "error":
            response["error"] = {"code": "server_error", "message": "The model failed while it replied."}
        elif not ended_by_itself(finish):
            reason = "max_output_tokens" if finish == "length" else "content_filter"
            response["incomplete_details"] = {"reason": reason}

    def _last_events(self) -> Iterator[Json]:
        response = self._response
        if not response["error"]:
            for call in calls_of(self._deltas):
                function, id = call["function"], call["id"] or f"call_{secrets.token_hex(12)}"
                fields = {"call_id": id, "name": function["name"], "arguments": "", **signature_of(call)}
                yield from self._open("function_call", fields)
                self._items[-1]["arguments"] = function["arguments"]
                yield self._event("function_call_arguments.delta", delta=function["arguments"])
            if not self._items:
                yield from self._write("output_text", "", [])
        yield from self._close()
        status = (
            "failed" if response["error"] else "incomplete" if response["incomplete_details"] else "completed"
        )
        response["status"] = status
        yield {"type": f"response.{status}", "response": response}

    def _write(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[Json]:
        item, field = _PARTS[kind]
        if not self._items or self._items[-1]["content"][0]["type"] != kind:
            more: Json = {"role": "assistant"} if item == "message" else {"summary": []}
            yield from self._open(item, {"content": [], **more})
            part = {
                "type": kind,
                field: "",
                **({"annotations": [], "logprobs": []} if kind == "output_text" else {}),
            }
            self._items[-1]["content"].append(part)
            yield self._event("content_part.added", content_index=0, part=part)
        [written] = self._items[-1]["content"]
        written[field] += text
        written.get("logprobs", []).extend(logprobs)
        yield self._event(f"{kind}.delta", content_index=0, delta=text, logprobs=logprobs)

    def _open(self, kind: str, fields: Json) -> Iterator[Json]:
        yield from self._close()
        self._items.append(
            {"id": _OWN_ITEM + secrets.token_hex(12), "type": kind, "status": "in_progress", **fields}
        )
        yield self._event("output_item.added", item=self._items[-1])

    def _close(self) -> Iterator[Json]:
        for item in self._items[-1:]:
            if item["type"] == "function_call":
                yield self._event(
                    "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
                )
            for part in item.get("content", ()):
                field, logprobs = _PARTS[part["type"]][1], part.get("logprobs", [])
                yield self._event(
                    f"{part['type']}.done", content_index=0, logprobs=logprobs, **{field: part[field]}
                )
                yield self._event("content_part.done", content_index=0, part=part)
            is_cut = self._response["incomplete_details"] or self._response["error"]
            item["status"] = "incomplete" if is_cut else "completed"
            yield self._event("output_item.done", item=item)

    def _event(self, name: str, /, **fields: object) -> Json:
        place = {"output_index": len(self._items) - 1, "item_id": self._items[-1]["id"]}
        return {"type": f"response.{name}", **place, **fields}


def _usage(usage: Json) -> Json:
    read = {"cached_tokens": 0, "cache_write_tokens": 0} | as_object(usage.get("prompt_tokens_details"))
    return {
        "input_tokens": count_of(usage, "prompt_tokens"),
        "input_tokens_details": read,
        "output_tokens": count_of(usage, "completion_tokens"),
        "output_tokens_details": {"reasoning_tokens": 0} | as_object(usage.get("completion_tokens_details")),
        "total_tokens": count_of(usage, "total_tokens"),
    }


class _ResponsesApi(Api):
    reader, writer = _Reader, _Writer

    def read_request(self, body: Json) -> Json:
        """The fields that both APIs share are passed on, for the model to validate."""
        for name in filter(body.get, _STATEFUL):
            message = f"'{name}' needs stored state, and this model keeps none. Send the whole conversation in 'input'."
            raise ApiError(400, message, param=name, code="unsupported_parameter")
        system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        chat = {
            "messages": system + _messages(body.get("input")),
            "tools": [_as_nested(tool, "function", "tools") for tool in list_field(body, "tools")] or None,
            "tool_choice": _as_nested(body.get("tool_choice"), "function", "tool_choice"),
            "response_format": _response_format(body.get("text")),
            "verbosity": as_object(body.get("text")).get("verbosity"),
            "reasoning_effort": as_object(body.get("reasoning")).get("effort"),
            "max_tokens": body.get("max_output_tokens"),
            "logprobs": "message.output_text.logprobs" in list_field(body, "include") or None,
            "stream_options": {"include_usage": True} if body.get("stream") else None,
        }
        return {name: value for name, value in body.items() if name not in _REWRITTEN} | without_nulls(chat)

    def for_provider(self, body: Json) -> Json:
        """OpenAI refuses an item's id that is not its own. A message or a call needs none, but reasoning does."""
        if not isinstance(body.get("input"), list):
            return body
        items = []
        for item in body["input"]:
            if not str(as_object(item).get("id")).startswith(_OWN_ITEM):
                items.append(item)
            elif item.get("type") != "reasoning":
                items.append({name: value for name, value in item.items() if name != "id"})
        return body | {"input": items}

    def write_settings(self, chat: Json) -> Json:
        schema = as_object(chat.get("response_format")).get("json_schema")
        settings = {
            **{name: chat.get(name) for name in ("temperature", "top_p")},
            "max_output_tokens": chat.get("max_tokens"),
            "text": schema and {"format": {"type": "json_schema", **schema}},
        }
        return without_nulls(settings)


RESPONSES_API = _ResponsesApi("responses", translates_to=CHAT_API.path)

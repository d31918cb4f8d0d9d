"""The interface of an API that callers and hosted models speak, and OpenAI's chat API, which the others translate to.

Inside modelyard, a request is the body of a chat request, and a reply is a series of chat chunks. A whole reply is a
single chunk. An `Api` converts its own requests and replies to and from these, so any caller can ask any model.
"""

import json
import time
import uuid
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic_core import from_json, to_json

from modelyard.chat.messages import message_text
from modelyard.serving.api_errors import ApiError

Json = dict[str, Any]
Chunks = AsyncGenerator[Json, None]
"""A reply in the chat API's format: the chunks of a stream, or a whole completion as the only chunk."""


class Reader:
    """Converts one reply to chat chunks."""

    ended = False
    """Whether the last event of the stream has been read."""

    def read(self, event: Json) -> Json | None:
        """The chunk for a whole reply or for one event, `{"error": ...}` for a failure, or None for anything else."""
        if event.get("error"):
            return {"error": event["error"]}
        choices = event.get("choices")
        return (
            event if isinstance(choices, list) and all(isinstance(each, dict) for each in choices) else None
        )


class Writer:
    """Converts chat chunks to the bytes of the reply to `request`."""

    def __init__(self, request: Json) -> None:
        self._request = request

    def whole(self, completion: Json) -> bytes:
        return to_json(completion)

    def add(self, chunk: Json) -> bytes:
        """The server-sent events for a chunk. There may be none."""
        if "usage" in chunk and not as_object(self._request.get("stream_options")).get("include_usage"):
            if not chunk["choices"]:
                return b""
            chunk = {name: value for name, value in chunk.items() if name != "usage"}
        return b"data: %b\n\n" % to_json(chunk)

    def end(self) -> bytes:
        return b"data: [DONE]\n\n"

    def fail(self, error: ApiError) -> bytes:
        """The events that end a stream which broke off."""
        return b"data: %b\n\n" % to_json(error.body())


class Api:
    """OpenAI's API at `path`, below `/v1`. This class converts nothing, and its subclasses override what differs."""

    maker = "OpenAI"
    reader: type[Reader] = Reader
    writer: type[Writer] = Writer

    def __init__(self, path: str, translates_to: str | None = None) -> None:
        self.path = path
        self.route = translates_to or path
        """The route that takes the result of `read_request`."""

    def read_request(self, body: Json) -> Json:
        """The equivalent chat request. Raises a 400 if there is none, as for a tool that only a provider can run."""
        return body

    def write_request(self, chat: Json) -> Json:
        return chat

    def for_provider(self, body: Json) -> Json:
        """A caller's request, without what it quotes of our `writer`'s replies that a provider would refuse."""
        return body

    def write_settings(self, chat: Json) -> Json:
        """A chat request's sampling settings, token limit and format, as this API names them."""
        return chat

    def user(self, body: Json) -> object:
        return body.get("user") or body.get("safety_identifier")


class _OpaqueReader(Reader):
    def read(self, event: Json) -> Json | None:
        return {"choices": []}


class OpaqueApi(Api):
    """A route that generates no reply, such as embeddings. It can only be relayed."""

    reader = _OpaqueReader

    def read_request(self, body: Json) -> Json:
        message = (
            f"Only a hosted model whose provider has /v1/{self.path} can answer this. Name one in `model`."
        )
        raise ApiError(400, message, param="model", code="unsupported_route")

    def write_settings(self, chat: Json) -> Json:
        return {}


CHAT_API, COMPLETIONS_API, EMBEDDINGS_API = (
    Api("chat/completions"),
    Api("completions"),
    OpaqueApi("embeddings"),
)


@dataclass(frozen=True)
class ApiRequest:
    """A caller's request as it came, and what we read in it."""

    api: Api
    body: Json
    chat: Json
    """The equivalent request to `api.route`. It is empty if there is a `problem`."""
    problem: ApiError | None = None
    """Why only a provider of this very API can answer the request."""
    headers: Mapping[str, str] = field(default_factory=dict)
    query: str = ""

    @classmethod
    def read(cls, api: Api, body: Json, headers: Mapping[str, str], query: str) -> Self:
        try:
            return cls(api, body, api.read_request(body), None, headers, query)
        except ApiError as problem:
            return cls(api, body, {}, problem, headers, query)

    @property
    def streams(self) -> bool:
        return self.body.get("stream") is True

    @property
    def user(self) -> str | None:
        """The application's own name for the person who asks."""
        return user if isinstance(user := self.api.user(self.body), str) else None

    @property
    def is_text(self) -> bool:
        """Whether all that the reply depends on is text in the request, so that a text model can be held to it."""
        parts = [
            part for turn in as_objects(self.chat.get("messages")) for part in as_objects(turn.get("content"))
        ]
        return (
            self.problem is None
            and self.chat.get("web_search_options") is None
            and all(part.get("type") == "text" for part in parts)
            and all("function" in tool for tool in as_objects(self.chat.get("tools")))
        )


def invalid_field(name: str, problem: str) -> ApiError:
    return ApiError(400, f"{name}: {problem}", param=name, code="invalid_parameter")


def list_field(body: Json, name: str) -> list[Any]:
    if not isinstance(value := body.get(name) or [], list):
        raise invalid_field(name, "must be a list.")
    return value


def without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def named_events(events: Iterable[Json]) -> bytes:
    """Server-sent events that are named by their `type`."""
    return b"".join(b"event: %b\ndata: %b\n\n" % (each["type"].encode(), to_json(each)) for each in events)


# Reading chat chunks, in all the forms that providers send


def first_choice(chunk: Json) -> Json:
    return next((choice for choice in chunk["choices"] if choice.get("index", 0) == 0), {})


def message_of(choice: Json) -> Json:
    return as_object(choice.get("message") or choice.get("delta"))


def length_of(completion: Json) -> int:
    """How many characters the model wrote in all choices, with its reasoning and its tool calls."""
    length = 0
    for choice in completion["choices"]:
        length += len(str(choice.get("text") or ""))
        for name, value in message_of(choice).items():
            if value and name != "role":
                length += len(str(value))
    return length


def reasoning_of(message: Json) -> str:
    """APIs show reasoning under one of three names, or as a part of the content."""
    keyed = message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")
    shown = [keyed] if keyed else []
    for part in as_objects(message.get("content")):
        if part.get("type") in ("thinking", "reasoning"):
            shown.append(part.get(part["type"]) or part.get("text"))
    return "".join([message_text({"content": each}) or _as_text(each or None) for each in shown])


def calls_of(messages: Sequence[Json]) -> list[Json]:
    """The tool calls in a message, or in a stream's deltas, where each call comes in pieces."""
    pieces: list[list[Json]] = []
    latest: dict[str, list[Json]] = {}
    for message in messages:
        older_form = [{"function": message["function_call"]}] if message.get("function_call") else []
        for place, piece in enumerate(as_objects(message.get("tool_calls")) or older_form):
            # Some APIs give all calls the same index, or none. A name with a new id then begins the next call.
            call = latest.get(index := str(piece.get("index", place)), [])
            is_named = as_object(piece.get("function")).get("name")
            if not call or (is_named and piece.get("id") and piece["id"] != call[0].get("id")):
                pieces.append(call := [])
                latest[index] = call
            call.append(piece)
    calls = []
    for call in pieces:
        # A custom tool has `input` in place of arguments.
        functions = [as_object(piece.get("function") or piece.get("custom")) for piece in call]
        name = "".join(_as_text(each.get("name")) for each in functions)
        arguments = "".join(_as_text(each.get("arguments", each.get("input"))) for each in functions)
        function = {"name": name, "arguments": arguments or "{}"}
        calls.append(
            {"id": call[0].get("id"), "type": "function", "function": function, **signature_of(*call)}
        )
    return calls


def signature_of(*pieces: Json) -> Json:
    """Gemini signs its tool calls in `extra_content`, and refuses a next turn that does not send that back."""
    return next(
        ({"extra_content": each["extra_content"]} for each in pieces if each.get("extra_content")), {}
    )


def count_of(usage: object, name: str) -> int:
    return count if isinstance(count := as_object(usage).get(name), int) else 0


def cache_counts(usage: Json, prompt_tokens: int) -> tuple[int, int]:
    """How many of a prompt's tokens the provider read from its cache, and how many others it wrote to it."""
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = max(0, min(count_of(details, "cached_tokens"), prompt_tokens))
    return cached, max(0, min(count_of(details, "cache_write_tokens"), prompt_tokens - cached))


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def as_objects(value: Any) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def parsed(data: bytes | str) -> Any:
    try:
        return from_json(data)
    except ValueError:
        return None


def _as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


# Making chat chunks


def reply_header(kind: str) -> Json:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}


def delta_choices(delta: Json, finish: str | None = None) -> Json:
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def completion_of(message: Json, finish: str | None = None) -> Json:
    finish = finish or ("tool_calls" if message.get("tool_calls") else "stop")
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": None} | message,
        "finish_reason": finish,
    }
    return reply_header("chat.completion") | {"choices": [choice]}


async def chunks_of(completion: Json, streams: bool) -> Chunks:
    """Yield a finished completion, either whole or as the chunks of a stream."""
    if not streams:
        yield completion
        return
    head = reply_header("chat.completion.chunk")
    for index, choice in enumerate(completion["choices"]):
        delta = {"role": "assistant"} | choice["message"]
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{"index": place} | call for place, call in enumerate(calls)]
        tokens = without_nulls({"logprobs": choice.get("logprobs")})
        yield head | {"choices": [{"index": index, "delta": delta, "finish_reason": None, **tokens}]}
        finish = choice.get("finish_reason") or "stop"
        yield head | {"choices": [{"index": index, "delta": {}, "finish_reason": finish}]}
    if completion.get("usage"):
        yield head | {"choices": [], "usage": completion["usage"]}

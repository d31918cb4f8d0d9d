"""The client through which all models are called, our own endpoints and third-party APIs alike, whole or streamed.

It is asynchronous and built on aiohttp, because the gateway forwards every stream through it, and httpx costs five to
ten times the CPU for that. `Model.ask` and `Model.stream` are for code that has no event loop.
"""

import asyncio
import atexit
import json
import threading
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import aiohttp
import tenacity
from pydantic_core import from_json, to_json

from modelyard.chat.messages import Message, ended_by_itself, message_text
from modelyard.core.errors import InputError, ModelyardError, TransientError
from modelyard.core.redaction import redact
from modelyard.serving.api_errors import ApiError
from modelyard.serving.api_requests import reply_problem
from modelyard.serving.guards import is_loopback

T = TypeVar("T")
Json = dict[str, Any]
Chunks = AsyncGenerator[Json, None]
"""A reply in OpenAI's format: the chunks of a stream, or a whole completion as the only chunk."""

CHAT, COMPLETIONS = "chat/completions", "completions"

_BAD_REQUEST_STATUSES = (400, 413, 422)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504, 529)
_STOPPING = 503
_EXPONENTIAL_WAIT = tenacity.wait_exponential(0.5) + tenacity.wait_random(0, 0.5)
_LONGEST_WAIT_SECONDS = 30.0
# This is shorter than an endpoint's own keep-alive, so no request is sent on a connection that it is closing.
_KEEP_ALIVE_SECONDS = 4
# A grace period before timing out, since an endpoint that reports no open requests may just have sent its reply.
_IN_FLIGHT_SECONDS = 0.25


class Cause(Enum):
    """Why a model gave no reply."""

    GONE = auto()
    """Nothing is listening, or the connection dropped. Starting the endpoint may help."""
    SILENT = auto()
    BROKEN = auto()
    BUSY = auto()
    UNFIT = auto()
    """The model is healthy but cannot handle this request. Another model may be able to."""


class ModelError(ModelyardError):
    """A model failed to reply, so the request may be worth sending to another model.

    `problem` completes the sentence "The model ...", and may be shown to any caller. `detail` is the error text of
    the server or the function, which only the installation's owner may see.
    """

    def __init__(
        self, cause: Cause, name: str, problem: str, detail: str = "", status: int | None = None
    ) -> None:
        super().__init__(f"{name} {problem}: {detail}" if detail else f"{name} {problem}.")
        self.cause, self.problem, self.detail, self.status = cause, problem, detail, status
        self.retry_after: float | None = None
        self.reply_began = False


class TransientModelError(ModelError, TransientError):
    """The same model may answer if it is asked again."""


class RefusedError(ApiError, InputError):
    """The model will not take this request, however often it is sent."""


@dataclass(frozen=True)
class Reply:
    """The first choice of a completion."""

    message: Json
    """An assistant's message, with text for `content`, and any `reasoning_content` and `tool_calls`."""
    finished: bool = True
    """False if the limit on tokens cut it short."""
    reasoned: bool = False
    """Whether the model reasoned first, even if its API hides the reasoning."""
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    logprobs: list[Json] = field(default_factory=list)
    """Each token of a chat reply with its `logprob`, if the request asked for them."""
    ended_by_itself: bool = True
    """False if anything cut it short: the limit on tokens, a content filter or an error."""

    @property
    def text(self) -> str:
        return str(self.message["content"])

    def problem(self, request: Json) -> str | None:
        """Why the client that sent `request` could not use this reply, or None if it could."""
        has_calls = "tool_calls" in self.message
        if not self.text.strip() and not has_calls:
            return "it is empty"
        wants_json = _object(request.get("response_format")).get("type", "text") != "text"
        if not self.finished and (wants_json or has_calls):
            return "the limit on tokens cut it short"
        return reply_problem(request, self.message)

    @classmethod
    def of(cls, chunks: Sequence[Json]) -> Self:
        choices = [choice for chunk in chunks for choice in chunk["choices"] if choice.get("index", 0) == 0]
        parts = [_message_of(choice) or {"content": choice.get("text")} for choice in choices]
        message: Json = {"role": "assistant", "content": "".join(map(message_text, parts))}
        if reasoning := "".join(map(_reasoning_of, parts)):
            message["reasoning_content"] = reasoning
        if calls := _calls_of(parts):
            message["tool_calls"] = calls
        finished = all(choice.get("finish_reason") != "length" for choice in choices)
        usage = _object(next((chunk["usage"] for chunk in reversed(chunks) if chunk.get("usage")), None))
        # An API that hides its reasoning may still count those tokens. If not, the only sign of reasoning is an empty
        # reply that reached the token limit.
        counted = _object(usage.get("completion_tokens_details")).get("reasoning_tokens")
        is_hidden = bool(counted) or not (finished or message["content"] or calls)
        reasoned = bool(reasoning) or is_hidden or message["content"].lstrip().startswith("<think>")
        tokens = [
            each for choice in choices for each in _objects(_object(choice.get("logprobs")).get("content"))
        ]
        counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
        is_whole = all(ended_by_itself(choice.get("finish_reason")) for choice in choices)
        return cls(message, finished, reasoned, *counts, tokens, is_whole)


class Model(ABC):
    """Anything that answers OpenAI's requests. Safe to share between threads."""

    name: str

    @abstractmethod
    def chunks(self, route: str, request: Json, hops: int = 0) -> Chunks:
        """Send a request to `CHAT` or `COMPLETIONS`. `hops` counts the blends and functions that passed it on."""

    async def complete(self, route: str, request: Json, hops: int = 0) -> Json:
        """The whole completion, even if the request asked for a stream."""
        whole = {name: value for name, value in request.items() if name not in ("stream", "stream_options")}
        [completion] = [chunk async for chunk in self.chunks(route, whole, hops)]
        return completion

    def ask(
        self,
        messages: Sequence[Message],
        *,
        attempts: int = 1,
        timeout: float | None = None,
        **parameters: Any,
    ) -> Reply:
        """Send a chat and wait for the reply. Transient errors are retried with backoff, up to `attempts` in all."""
        given = {name: value for name, value in parameters.items() if value is not None}

        async def attempt() -> Json:
            try:
                return await asyncio.wait_for(self.complete(CHAT, {"messages": messages, **given}), timeout)
            except TimeoutError:
                raise TransientModelError(
                    Cause.SILENT, self.name, f"gave no answer in {timeout:g} s"
                ) from None

        retrying = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(attempts),
            retry=tenacity.retry_if_exception_type(TransientModelError),
            wait=_backoff,
            reraise=True,
        )
        completion = retrying(_wait_for, attempt)
        if not completion["choices"]:
            raise ModelError(Cause.BROKEN, self.name, "sent a completion with no reply in it")
        return Reply.of([completion])

    def stream(self, route: str, request: Json) -> Iterator[Json]:
        """Wait for each chunk of a stream in turn."""
        chunks = self.chunks(route, request | {"stream": True})
        try:
            while (chunk := _wait_for(lambda: anext(chunks, None))) is not None:
                yield chunk
        finally:
            # After Ctrl-C the generator may still be running, until its cancellation arrives.
            with suppress(RuntimeError):
                _wait_for(chunks.aclose)


class Server(Model):
    """A model behind an OpenAI-compatible API, whose base address, such as `https://host/v1`, is `url`."""

    def __init__(
        self,
        name: str,
        url: str,
        key: str | None = None,
        *,
        model: str | None = None,
        silence_seconds: float = 600,
        connect_seconds: float = 10,
    ) -> None:
        self.name, self._url, self._key, self._model = name, url, key, model or name
        self._silence_seconds, self._connect_seconds = silence_seconds, connect_seconds

    async def chunks(self, route: str, request: Json, hops: int = 0) -> Chunks:
        async with self._post(route, request | {"model": self._model}) as response:
            if request.get("stream") is not True:
                async with self._silence_timeout():
                    content = await response.read()
                yield self._completion(content)
                return
            is_whole = False
            # Keep reading after [DONE], since a connection is freed only once its response is read to the end.
            async with aclosing(sent_events(self._received(response))) as events:
                async for data in events:
                    if data == b"[DONE]":
                        is_whole = True
                    else:
                        yield (chunk := self._completion(data))
                        is_whole = is_whole or self._may_end_with(chunk)
        if not is_whole:
            raise TransientModelError(Cause.GONE, self.name, "ended its stream early")

    @asynccontextmanager
    async def _post(self, route: str, request: Json) -> AsyncIterator[aiohttp.ClientResponse]:
        authorization = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        try:
            async with self._silence_timeout():
                response = await _session().post(
                    f"{self._url}/{route}",
                    data=to_json(request),
                    headers={"Content-Type": "application/json", **authorization},
                    timeout=aiohttp.ClientTimeout(sock_connect=self._connect_seconds),
                    proxy=self._proxy(),
                    allow_redirects=False,
                )
                if response.status != 200:
                    raise self._failure(response, await response.read())
            async with response:
                yield response
        except TimeoutError as error:
            connecting = isinstance(error, aiohttp.ConnectionTimeoutError)
            detail = (
                f"It gave no answer in {self._connect_seconds if connecting else self._silence_seconds:g} s."
            )
            raise TransientModelError(Cause.SILENT, self.name, "timed out", detail) from None
        except aiohttp.ClientConnectorError as error:
            raise TransientModelError(
                Cause.GONE, self.name, "cannot be reached", self._redacted(error)
            ) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
            raise TransientModelError(Cause.GONE, self.name, "dropped the connection") from None

    async def _received(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        while not response.content.at_eof():
            async with self._silence_timeout():
                received = await response.content.readany()
            yield received

    @asynccontextmanager
    async def _silence_timeout(self) -> AsyncIterator[None]:
        """Time out if the server sends nothing for too long, unless it reports that it is still working."""

        async def watch() -> None:
            await asyncio.sleep(self._silence_seconds)
            while await self._is_working():
                await asyncio.sleep(self._silence_seconds)
            timeout.reschedule(asyncio.get_running_loop().time() + _IN_FLIGHT_SECONDS)

        async with asyncio.timeout(None) as timeout:
            watching = asyncio.create_task(watch())
            try:
                yield
            finally:
                watching.cancel()

    async def _is_working(self) -> bool:
        return False

    def _may_end_with(self, chunk: Json) -> bool:
        """Some APIs end a stream with its last chunk, and send no [DONE]."""
        return any(choice.get("finish_reason") for choice in chunk["choices"])

    def _proxy(self) -> str | None:
        """The proxy from the environment. aiohttp's `trust_env` is avoided because it also sends `.netrc` logins."""
        address = urlsplit(self._url)
        if is_loopback(address.hostname or "") or urllib.request.proxy_bypass(address.netloc):
            return None
        proxies = urllib.request.getproxies()
        return proxies.get(address.scheme) or proxies.get("all")

    def _completion(self, data: bytes) -> Json:
        match completion := _json(data):
            case {"choices": list(choices)} if all(isinstance(choice, dict) for choice in choices):
                return dict(completion)
            case {"error": error}:
                detail = self._redacted(_object(error).get("message", error))
                raise TransientModelError(Cause.BROKEN, self.name, "failed while it replied", detail)
        raise ModelError(Cause.BROKEN, self.name, "sent something that is not in OpenAI's format")

    def _failure(self, response: aiohttp.ClientResponse, body: bytes) -> ModelyardError:
        status, said = response.status, {}
        match _json(body):
            case {"error": dict(found)} | [{"error": dict(found)}] | dict(found):
                said = {name: self._redacted(value) for name, value in found.items() if value}
        detail = said.get("message") or said.get("error") or response.reason or ""
        if status in _BAD_REQUEST_STATUSES:
            return RefusedError(status, detail, param=said.get("param"), code=said.get("code"))
        if status in (401, 403):
            detail = self._auth_error_detail(detail)
        cause = {429: Cause.BUSY, _STOPPING: Cause.GONE}.get(status, Cause.BROKEN)
        kind = TransientModelError if status in _TRANSIENT_STATUSES else ModelError
        failure = kind(cause, self.name, "is busy" if status == 429 else f"answered {status}", detail, status)
        if (seconds := response.headers.get("retry-after", "")).isdecimal():
            failure.retry_after = float(seconds)
        return failure

    def _auth_error_detail(self, detail: str) -> str:
        """The detail to report for a 401 or 403.

        The server's own text is dropped, because it may quote part of the key, which redaction would not recognise.
        """
        return "It does not accept its key."

    def _redacted(self, said: object) -> str:
        return redact(str(said).replace(self._key, "[redacted]") if self._key else str(said))[:1000].strip()


class OwnServer(Server):
    """One of modelyard's own servers, an endpoint or a gateway, at its address without `/v1`."""

    def __init__(self, name: str, url: str, key: str | None = None, **timeouts: Any) -> None:
        super().__init__(name, f"{url}/v1", key, **timeouts)
        self._health_url = f"{url}/health"

    async def _is_working(self) -> bool:
        """Whether the server has requests running or queued. An endpoint whose engine hangs answers 503."""
        timeout = aiohttp.ClientTimeout(self._connect_seconds)
        with suppress(aiohttp.ClientError, TimeoutError):
            async with _session().get(self._health_url, timeout=timeout, allow_redirects=False) as response:
                match response.status, _json(await response.read()):
                    case 200, {"open_requests": int(open_requests)}:
                        return open_requests > 0
        return False

    def _may_end_with(self, chunk: Json) -> bool:
        return False

    def _proxy(self) -> str | None:
        """Only a gateway behind TLS counts as an outside address that needs the proxy. Endpoints never do."""
        return super()._proxy() if self._url.startswith("https://") else None

    def _auth_error_detail(self, detail: str) -> str:
        return detail


async def sent_events(received: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """Yields the data of each server-sent event.

    Lines are split only at line feeds, because a reply may contain Unicode's other line breaks.
    """
    unfinished = b""
    async for piece in received:
        *lines, unfinished = (unfinished + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield line[5:].strip()


def length_of(completion: Json) -> int:
    """How many characters the model wrote in all choices, with its reasoning and its tool calls."""
    length = 0
    for choice in completion["choices"]:
        message = _message_of(choice)
        written = choice.get("text"), *map(message.get, ("content", "reasoning_content", "tool_calls"))
        length += sum(len(str(part)) for part in written if part)
    return length


def _message_of(choice: Json) -> Json:
    return _object(choice.get("message") or choice.get("delta"))


def _reasoning_of(message: Json) -> str:
    """APIs show reasoning under one of three names, or as a part of the content."""
    parts = [
        part for part in _objects(message.get("content")) if part.get("type") in ("thinking", "reasoning")
    ]
    shown = [message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")]
    shown += [part.get(part["type"]) or part.get("text") for part in parts]
    return "".join(message_text({"content": each}) or _as_text(each or None) for each in shown)


def _calls_of(messages: Sequence[Json]) -> list[Json]:
    """The tool calls in a message, or in a stream's deltas, where each call comes in pieces."""
    pieces: list[list[Json]] = []
    latest: dict[str, list[Json]] = {}
    for message in messages:
        older_form = [{"function": message["function_call"]}] if message.get("function_call") else []
        for place, piece in enumerate(_objects(message.get("tool_calls")) or older_form):
            # Some APIs give all calls the same index, or none. A name with a new id then begins the next call.
            call = latest.get(index := str(piece.get("index", place)), [])
            is_named = _object(piece.get("function")).get("name")
            if not call or (is_named and piece.get("id") and piece["id"] != call[0].get("id")):
                pieces.append(call := [])
                latest[index] = call
            call.append(piece)
    calls = []
    for call in pieces:
        # A custom tool has `input` in place of arguments.
        functions = [_object(piece.get("function") or piece.get("custom")) for piece in call]
        name = "".join(_as_text(each.get("name")) for each in functions)
        arguments = "".join(_as_text(each.get("arguments", each.get("input"))) for each in functions)
        function = {"name": name, "arguments": arguments or "{}"}
        calls.append({"id": call[0].get("id"), "type": "function", "function": function})
    return calls


def _as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _objects(value: Any) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _json(data: bytes) -> Any:
    try:
        return from_json(data)
    except ValueError:
        return None


def _backoff(state: tenacity.RetryCallState) -> float:
    """The seconds to wait before a retry: the server's Retry-After, or else an exponential backoff."""
    asked = getattr(state.outcome and state.outcome.exception(), "retry_after", None)
    seconds = _EXPONENTIAL_WAIT(state) if asked is None else asked
    return min(seconds, _LONGEST_WAIT_SECONDS)


_sessions: dict[asyncio.AbstractEventLoop, aiohttp.ClientSession] = {}


def _session() -> aiohttp.ClientSession:
    """The pool of connections that all models share. A session belongs to one event loop."""
    if (loop := asyncio.get_running_loop()) not in _sessions:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
        _sessions[loop] = aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
    return _sessions[loop]


async def close_connections() -> None:
    """Call this before closing an event loop in which models were called."""
    if session := _sessions.pop(asyncio.get_running_loop(), None):
        await session.close()


_background: list[asyncio.AbstractEventLoop] = []
_starting = threading.Lock()


def _wait_for(work: Callable[[], Awaitable[T]]) -> T:
    """Run `work` on a background thread's event loop, and wait for its result.

    Callers therefore need no event loop, and may also have one running already, as a notebook does.
    """

    async def run() -> T:
        return await work()

    with _starting:
        if not _background:
            _background.append(asyncio.new_event_loop())
            threading.Thread(target=_background[0].run_forever, name="models", daemon=True).start()
            atexit.register(_wait_for, close_connections)
    future = asyncio.run_coroutine_threadsafe(run(), _background[0])
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, this disconnects, which stops the model's work

"""The client through which all models are called, our own endpoints and third-party APIs alike, whole or streamed.

It is asynchronous and built on aiohttp, because the gateway forwards every stream through it, and httpx costs five to
ten times the CPU for that. `Model.ask` and `Model.stream` are for code that has no event loop.
"""

import asyncio
import atexit
import threading
import time
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

import aiohttp
import tenacity
from pydantic_core import to_json

from modelyard.chat.messages import Message, ended_by_itself, message_text
from modelyard.core.errors import InputError, ModelyardError, TransientError
from modelyard.core.redaction import redact
from modelyard.serving.api_errors import ApiError
from modelyard.serving.api_requests import reply_problem
from modelyard.serving.apis import (
    CHAT_API,
    COMPLETIONS_API,
    EMBEDDINGS_API,
    Api,
    ApiRequest,
    Chunks,
    Json,
    Reader,
    as_object,
    as_objects,
    cache_counts,
    calls_of,
    first_choice,
    message_of,
    parsed,
    reasoning_of,
)
from modelyard.serving.guards import is_loopback
from modelyard.serving.messages_api import COUNT_TOKENS_API, MESSAGES_API
from modelyard.serving.responses_api import RESPONSES_API

T = TypeVar("T")

CHAT, COMPLETIONS = CHAT_API.path, COMPLETIONS_API.path

# The routes of each `api` in the settings. A request in any other API is translated to the first.
_PROVIDERS: dict[str, tuple[Api, ...]] = {
    "openai": (CHAT_API, COMPLETIONS_API, EMBEDDINGS_API, RESPONSES_API),
    "openai-chat": (CHAT_API, COMPLETIONS_API, EMBEDDINGS_API),
    "anthropic": (MESSAGES_API, COUNT_TOKENS_API),
}
# The headers that pass between a caller and a provider, by prefix. Any other may be a cookie or a proxy's credential.
_REQUEST_HEADERS = (
    *("anthropic-", "openai-", "x-stainless-", "user-agent", "idempotency-key"),
    *("x-client-request-id", "http-referer", "x-title"),
)
_REPLY_HEADERS = (
    *("retry-after", "x-should-retry", "x-request-id", "request-id", "apim-request-id"),
    *("x-ratelimit-", "anthropic-ratelimit-", "openai-processing-ms", "openai-version", "openai-model"),
)
_NO_SUCH_ROUTE_STATUSES = (404, 405, 501)
_TRANSLATE_SECONDS = 600  # how long a provider is taken to lack a route, before it is tried again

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
        self.shown: ApiError | None = None
        """The provider's own error, which the caller gets if no other model answers."""
        self.is_relayed = False
        """Whether the stream that was relayed ends with the provider's own event for this error."""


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
    refused: bool = False
    """Whether its text is a refusal, as OpenAI's API marks one."""
    cached_tokens: int = 0
    """How many of the prompt's tokens were read from the provider's cache."""
    cache_write_tokens: int = 0

    @property
    def tokens(self) -> tuple[int, int, int, int]:
        """The counts that `Price.of` takes."""
        counts = self.prompt_tokens or 0, self.completion_tokens or 0
        return *counts, self.cached_tokens, self.cache_write_tokens

    @property
    def text(self) -> str:
        return str(self.message["content"])

    def problem(self, request: Json) -> str | None:
        """Why the client that sent `request` could not use this reply, or None if it could."""
        has_calls = "tool_calls" in self.message
        if not self.text.strip() and not has_calls:
            return "it is empty"
        wants_json = as_object(request.get("response_format")).get("type", "text") != "text"
        if not self.finished and (wants_json or has_calls):
            return "the limit on tokens cut it short"
        return reply_problem(request, self.message)

    @classmethod
    def of(cls, chunks: Sequence[Json]) -> Self:
        choices = list(filter(None, map(first_choice, chunks)))
        parts = [message_of(choice) or {"content": choice.get("text")} for choice in choices]
        message: Json = {"role": "assistant", "content": "".join(map(message_text, parts))}
        if reasoning := "".join(map(reasoning_of, parts)):
            message["reasoning_content"] = reasoning
        if calls := calls_of(parts):
            message["tool_calls"] = calls
        finished = all(choice.get("finish_reason") != "length" for choice in choices)
        usage = as_object(next((chunk["usage"] for chunk in reversed(chunks) if chunk.get("usage")), None))
        # An API that hides its reasoning may still count those tokens. If not, the only sign of reasoning is an empty
        # reply that reached the token limit.
        counted = as_object(usage.get("completion_tokens_details")).get("reasoning_tokens")
        is_hidden = bool(counted) or not (finished or message["content"] or calls)
        reasoned = bool(reasoning) or is_hidden or message["content"].lstrip().startswith("<think>")
        tokens = [
            each
            for choice in choices
            for each in as_objects(as_object(choice.get("logprobs")).get("content"))
        ]
        read, written = (
            n if isinstance(n := usage.get(f"{kind}_tokens"), int) else None
            for kind in ("prompt", "completion")
        )
        refused = any(part.get("refusal") for part in parts)
        is_whole = all(ended_by_itself(choice.get("finish_reason")) for choice in choices)
        cache = cache_counts(usage, read or 0)
        return cls(message, finished, reasoned, read, written, tokens, is_whole, refused, *cache)


class Piece(NamedTuple):
    """A part of a reply: the bytes for its caller, and the chunks that they hold."""

    data: bytes
    chunks: list[Json]
    headers: Mapping[str, str] | None = None
    """The provider's headers, if these are its own bytes."""


Pieces = AsyncGenerator[Piece, None]


class Model(ABC):
    """Anything that answers OpenAI's requests. Safe to share between threads."""

    name: str
    is_own = False
    """Whether only our own endpoints answer. Hosted models refuse settings, such as a seed, that ours take."""

    @abstractmethod
    def chunks(self, route: str, request: Json, hops: int = 0) -> Chunks:
        """Send a request to `CHAT` or `COMPLETIONS`. `hops` counts the blends and functions that passed it on."""

    async def relay(self, request: ApiRequest) -> Pieces:
        """Send a caller's request as it came, and yield the reply as it comes.

        A model that is not hosted in the request's own API yields nothing, and must be asked through `chunks`.
        """
        return
        yield  # this makes it a generator

    async def follow_up(self, method: str, path: str, request: ApiRequest) -> Pieces:
        """Relay a request about a response that the provider stores. A model that is not hosted yields nothing."""
        return
        yield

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
    """A model behind a provider's API, whose base address, such as `https://host/v1`, is `url`."""

    def __init__(
        self,
        name: str,
        url: str,
        key: str | None = None,
        *,
        model: str | None = None,
        api: str = "openai",
        silence_seconds: float = 600,
        connect_seconds: float = 10,
    ) -> None:
        self.name, self._url, self._key, self._model = name, url, key, model or name
        self._apis = _PROVIDERS[api]
        self._silence_seconds, self._connect_seconds = silence_seconds, connect_seconds
        if MESSAGES_API in self._apis:
            self._url = url.removesuffix("/v1") + "/v1"  # Anthropic's own client takes the address without it
        self._has_responses = False
        self._translates_until = 0.0

    async def chunks(self, route: str, request: Json, hops: int = 0) -> Chunks:
        if (api := next((each for each in self._apis if each.route == route), None)) is None:
            raise RefusedError(400, f"{self.name} has no /v1/{route}. Send a chat.")
        try:
            body = api.write_request(request)
        except ApiError as error:
            raise RefusedError(error.status, str(error), param=error.param, code=error.code) from None
        async with aclosing(self._exchange(api, body)) as pieces:
            async for piece in pieces:
                for chunk in piece.chunks:
                    yield chunk

    async def relay(self, request: ApiRequest) -> Pieces:
        # Many OpenAI-compatible servers have only the chat API, which shows when they are first asked for a response.
        is_unproven = request.api is RESPONSES_API and not self._has_responses and request.problem is None
        if request.api not in self._apis or (is_unproven and time.monotonic() < self._translates_until):
            return
        body = request.api.for_provider(request.body)
        try:
            async with aclosing(self._exchange(request.api, body, request)) as pieces:
                async for piece in pieces:
                    self._has_responses |= request.api is RESPONSES_API
                    yield piece
        except ModelError as error:
            is_about_model = error.shown and "model" in f"{error.shown.code} {error.shown.param}"
            if not is_unproven or error.status not in _NO_SUCH_ROUTE_STATUSES or is_about_model:
                raise
            self._translates_until = time.monotonic() + _TRANSLATE_SECONDS

    async def follow_up(self, method: str, path: str, request: ApiRequest) -> Pieces:
        async with self._send(method, path, None, request) as response:
            headers = _with_prefix(response.headers, (*_REPLY_HEADERS, "content-type"))
            yield Piece(b"", [], headers)
            while data := await self._receive(response):
                yield Piece(self._without_key(data), [], headers)

    async def _exchange(self, api: Api, body: Json, relayed: ApiRequest | None = None) -> Pieces:
        reader = api.reader()
        async with self._send("POST", api.path, body, relayed) as response:
            if body.get("stream") is True:
                async with aclosing(self._stream(response, reader)) as pieces:
                    async for piece in pieces:
                        yield piece
                return
            async with self._silence_timeout():
                content = await response.read()
        if (chunk := reader.read(as_object(parsed(content)))) is None:
            raise ModelError(Cause.BROKEN, self.name, f"sent something that is not in {api.maker}'s format")
        if "choices" not in chunk:
            fault = self._broke_off(chunk)
            if relayed:
                fault.shown = ApiError(
                    200, fault.detail, headers=_with_prefix(response.headers, _REPLY_HEADERS)
                )
                fault.shown.verbatim = self._without_key(content)
            raise fault
        yield Piece(content, [chunk], _with_prefix(response.headers, _REPLY_HEADERS))

    async def _stream(self, response: aiohttp.ClientResponse, reader: Reader) -> Pieces:
        """Yield whole lines as they arrive, so that an event of ours can follow if the stream breaks off."""
        headers, unfinished, may_end = _with_prefix(response.headers, _REPLY_HEADERS), b"", False
        while not reader.ended and not response.content.at_eof():
            received = unfinished + await self._receive(response)
            end = len(received) if response.content.at_eof() else received.rfind(b"\n") + 1
            lines, unfinished, chunks = received[:end], received[end:], []
            for data in _data_in(lines):
                if data == b"[DONE]":
                    reader.ended = True
                elif (chunk := reader.read(as_object(parsed(data)))) is None:
                    continue
                elif "choices" in chunk:
                    chunks.append(chunk)
                    # Some APIs end a stream with its last chunk, and send no [DONE].
                    may_end = may_end or any(choice.get("finish_reason") for choice in chunk["choices"])
                else:
                    yield Piece(
                        self._without_key(lines + unfinished + await _rest_of(response)), chunks, headers
                    )
                    fault = self._broke_off(chunk)
                    fault.is_relayed = True
                    raise fault
            if reader.ended:
                lines += unfinished + await _rest_of(response)
            if lines:
                yield Piece(lines, chunks, headers)
        if not (reader.ended or may_end):
            raise TransientModelError(Cause.GONE, self.name, "ended its stream early")

    @asynccontextmanager
    async def _send(
        self, method: str, path: str, body: Json | None, relayed: ApiRequest | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._silence_timeout():
                response = await _session().request(
                    method,
                    f"{self._url}/{path}",
                    params=relayed.query if relayed else None,
                    data=None if body is None else to_json(body | {"model": self._model}),
                    headers=self._headers(relayed.headers if relayed else {}),
                    timeout=aiohttp.ClientTimeout(sock_connect=self._connect_seconds),
                    proxy=self._proxy,
                    allow_redirects=False,
                )
                if response.status != 200:
                    raise self._failure(response, await response.read(), is_relayed=relayed is not None)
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

    def _headers(self, callers: Mapping[str, str]) -> dict[str, str]:
        headers, is_anthropic = {"content-type": "application/json"}, MESSAGES_API in self._apis
        if is_anthropic:
            headers["anthropic-version"] = "2023-06-01"
        # Anthropic's newer clients send a bearer token, and the key goes where the caller had put its own.
        if self._key and is_anthropic and "authorization" not in callers:
            headers["x-api-key"] = self._key
        elif self._key:
            headers["authorization"] = f"Bearer {self._key}"
        return headers | _with_prefix(callers, _REQUEST_HEADERS)

    async def _receive(self, response: aiohttp.ClientResponse) -> bytes:
        """The next bytes of a stream. This runs for each token, so it avoids the task that `_silence_timeout` costs."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._silence_seconds):
                    return await response.content.readany()
            if not await self._is_working():
                async with asyncio.timeout(_IN_FLIGHT_SECONDS):
                    return await response.content.readany()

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

    @cached_property
    def _proxy(self) -> str | None:
        """The proxy from the environment. aiohttp's `trust_env` is avoided because it also sends `.netrc` logins."""
        address = urlsplit(self._url)
        if self.is_own and address.scheme == "http":  # an endpoint, and not a gateway behind TLS
            return None
        if is_loopback(address.hostname or "") or urllib.request.proxy_bypass(address.netloc):
            return None
        proxies = urllib.request.getproxies()
        return proxies.get(address.scheme) or proxies.get("all")

    def _broke_off(self, chunk: Json) -> ModelError:
        detail = self._redacted(as_object(chunk["error"]).get("message", chunk["error"]))
        return TransientModelError(Cause.BROKEN, self.name, "failed while it replied", detail)

    def _failure(self, response: aiohttp.ClientResponse, body: bytes, *, is_relayed: bool) -> ModelyardError:
        status, said = response.status, {}
        match parsed(body):
            case {"error": dict(found)} | [{"error": dict(found)}] | dict(found):
                said = {name: self._redacted(value) for name, value in found.items() if value}
        detail = said.get("message") or said.get("error") or response.reason or ""
        headers = _with_prefix(response.headers, _REPLY_HEADERS + (("content-type",) if is_relayed else ()))
        # A 404 that names another field than `model` is about the caller's own file or earlier response.
        is_refusal = status in _BAD_REQUEST_STATUSES or (
            status == 404 and said.get("param", "model") != "model"
        )
        error = (RefusedError if is_refusal else ApiError)(
            status, detail, param=said.get("param"), code=said.get("code"), headers=headers
        )
        error.verbatim = self._without_key(body) if is_relayed else None
        if is_refusal:
            return error
        # A provider's 401 is about our key and not the caller's. It may quote a part, which redaction would miss.
        if status == 401 and not self.is_own:
            detail = "It does not accept its key."
        cause = {429: Cause.BUSY, _STOPPING: Cause.GONE}.get(status, Cause.BROKEN)
        kind = TransientModelError if status in _TRANSIENT_STATUSES else ModelError
        failure = kind(cause, self.name, "is busy" if status == 429 else f"answered {status}", detail, status)
        if status > 401 and not self.is_own:
            failure.shown = error
        if (seconds := response.headers.get("retry-after", "")).isdecimal():
            failure.retry_after = float(seconds)
        return failure

    def _without_key(self, body: bytes) -> bytes:
        return body.replace(self._key.encode(), b"[redacted]") if self._key else body

    def _redacted(self, said: object) -> str:
        return redact(str(said).replace(self._key, "[redacted]") if self._key else str(said))[:1000].strip()


class OwnServer(Server):
    """One of modelyard's own servers, an endpoint or a gateway, at its address without `/v1`."""

    is_own = True

    def __init__(self, name: str, url: str, key: str | None = None, **timeouts: Any) -> None:
        super().__init__(name, f"{url}/v1", key, **timeouts)
        self._health_url = f"{url}/health"

    relay = Model.relay  # its replies get the gateway's id, so they are always written anew

    async def _is_working(self) -> bool:
        """Whether the server has requests running or queued. An endpoint whose engine hangs answers 503."""
        timeout = aiohttp.ClientTimeout(self._connect_seconds)
        with suppress(aiohttp.ClientError, TimeoutError):
            async with _session().get(self._health_url, timeout=timeout, allow_redirects=False) as response:
                match response.status, parsed(await response.read()):
                    case 200, {"open_requests": int(open_requests)}:
                        return open_requests > 0
        return False


async def sent_events(received: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """Yields the data of each server-sent event."""
    unfinished = b""
    async for piece in received:
        lines, _, unfinished = (unfinished + piece).rpartition(b"\n")
        for data in _data_in(lines):
            yield data


def _data_in(lines: bytes) -> list[bytes]:
    """Lines are split only at line feeds, because a reply may contain Unicode's other line breaks."""
    return [line[5:].strip() for line in lines.split(b"\n") if line.startswith(b"data:")]


async def _rest_of(response: aiohttp.ClientResponse) -> bytes:
    """What follows a stream's last event. A connection is reused only if its response was read to the end.

    It is read before that event is passed on, since a client may hang up as soon as it has it.
    """
    rest = b""
    with suppress(TimeoutError, aiohttp.ClientError):
        async with asyncio.timeout(_IN_FLIGHT_SECONDS):
            while not response.content.at_eof():
                rest += await response.content.readany()
    return rest


def _with_prefix(headers: Mapping[str, str], prefixes: tuple[str, ...]) -> dict[str, str]:
    return {
        name.lower(): value
        for name, value in headers.items()
        if name.lower().startswith(prefixes) and value.isascii()
    }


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

"""Finds the model behind a name: an endpoint, a hosted model, a blend or a function.

Only an endpoint has a process and a port. The other three run in whichever process asks them.
"""

import asyncio
import copy
import json
import logging
import random
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import aclosing, suppress
from functools import cached_property, partial
from typing import Any, TypeVar

from modelyard.core.errors import ConflictError, InputError, ModelyardError
from modelyard.core.redaction import describe, redact
from modelyard.core.reporting import SILENT, Reporter
from modelyard.evaluation.functions import load_function
from modelyard.installation.endpoints import ensure_running
from modelyard.installation.spec import BlendSpec, ExternalSpec, FunctionSpec, spec_of
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING, Submission
from modelyard.serving.client import (
    CHAT,
    Cause,
    Chunks,
    Json,
    Model,
    ModelError,
    OwnServer,
    RefusedError,
    Server,
    TransientModelError,
)
from modelyard.serving.config import GenerationConfig
from modelyard.serving.guards import OUTPUT_LIMITS, TokenLimit

T = TypeVar("T")

_KINDS_OF_NAME = ("model", "alias", "arena")
_MAX_HOPS = 8
_MAX_HUNG_CALLS = 64

_log = logging.getLogger(__name__)


def split_name(name: str) -> tuple[tuple[str, ...], str]:
    """Return the kinds of thing that a name may mean, in order of precedence, and the name without its prefix."""
    kind, colon, rest = name.partition(":")
    return ((kind,), rest) if colon and kind in _KINDS_OF_NAME else (_KINDS_OF_NAME, name)


def submission_behind(yard: Yard, name: str) -> Submission:
    """The submission that a name means: the one with that id, an alias's current version, or an arena's member.

    An arena's member is drawn at random, according to the members' shares of its traffic.
    """
    kinds, name = split_name(name)
    if "model" in kinds and (found := yard.submissions.find(id=name)):
        return found[0]
    if "alias" in kinds and (alias := yard.aliases.find(name)):
        return yard.submissions.get(alias.current)
    members = yard.submissions.find(arena=name, documents=False) if "arena" in kinds else []
    if live := [each.id for each in members if each.takes_traffic]:
        from modelyard.arena.ratings import standings, traffic_shares

        shares = traffic_shares(standings(yard.database, name), live, yard.settings.arena(name))
        return yard.submissions.get(random.choices(list(shares), list(shares.values()))[0])
    if members:
        raise ModelyardError(f"No model takes the traffic of arena:{name} now. See `modelyard status`.")
    return yard.submissions.get(name)  # its error suggests the nearest id


def model_named(yard: Yard, name: str, reporter: Reporter = SILENT) -> Model:
    """A deployed or inactive model, ready to be asked. An endpoint that is asleep or dead is started."""
    submission = submission_behind(yard, name)
    if submission.has_endpoint:
        return endpoint_at(yard, submission.id, ensure_running(yard, submission.id, reporter))
    if submission.status not in SERVING:
        raise ConflictError(f"{submission.id} is {submission.status}, so nothing serves it.")
    return Weightless(yard, submission).checked()


def endpoint_at(yard: Yard, id: str, url: str, **timeouts: float) -> Model:
    return OwnServer(id, url, yard.endpoint_key, **timeouts)


def in_daemon_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Run work that may take minutes or never end. A thread of a pool would keep the process from exiting."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    result.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)


class Weightless(Model):
    """An `external`, `blend` or `function` submission, which runs in the process that asks it.

    Addresses, keys and code come from the settings. The spec only refers to them by name.
    """

    def __init__(self, yard: Yard, submission: Submission) -> None:
        self.name = submission.id
        self._yard = yard
        self._spec = spec_of(submission)
        self._others: dict[tuple[str, int], Weightless] = {}
        self._loading = threading.Lock()
        self._function: Callable[..., Any] | None = None
        self._hung: set[asyncio.Future[Any]] = set()

    def checked(self) -> "Weightless":
        """Return this model, or raise if it cannot answer in this process, for example because a key is missing."""
        match self._spec:
            case ExternalSpec(external=api):
                self._hosted(api)
            case FunctionSpec(function=name):
                self._load_function(name)
        return self

    async def chunks(self, route: str, request: Json, hops: int = 0) -> Chunks:
        spec, at_least = self._spec, self._yard.settings.gateway.max_request_tokens or 0
        limit = TokenLimit.default(spec.generation, has_weights=False, at_least=at_least)
        request = limit.apply(_with_defaults(request | {"model": self.name}, spec.generation))
        try:
            async with aclosing(self._answer(route, request, hops)) as chunks:
                async for chunk in chunks:
                    yield chunk | {"model": self.name}
        except RefusedError:
            raise
        except InputError as error:  # a fault of the settings, which is neither the caller's nor the model's
            raise ModelError(Cause.UNFIT, self.name, "is not set up", describe(error)) from None

    def _answer(self, route: str, request: Json, hops: int) -> Chunks:
        match self._spec:
            case ExternalSpec(external=api):
                return self._from_api(api, route, request)
            case BlendSpec(blend=blend):
                return self._from_member(blend, route, request, hops)
            case FunctionSpec(function=name):
                return self._from_function(name, route, request, hops)
        raise TypeError(f"{self.name} has weights, so its endpoint answers.")

    def _hosted(self, api: str) -> Model:
        settings, name = self._yard.settings.external_api(api), f"The API '{api}'"
        key, seconds = settings.key(name), settings.timeout_seconds
        return Server(name, settings.url, key, model=settings.model, silence_seconds=seconds)

    def _from_api(self, api: str, route: str, request: Json) -> Chunks:
        limit_name = self._yard.settings.external_api(api).limit_name
        if route == CHAT and "max_tokens" in request:
            request = {limit_name if name == "max_tokens" else name: value for name, value in request.items()}
        return self._hosted(api).chunks(route, request)

    async def _from_member(self, blend: dict[str, float], route: str, request: Json, hops: int) -> Chunks:
        """Yield the reply of a member drawn at random, with its id in `member`. If it fails or is busy, draw
        another."""
        order = list(draw_order(blend, request))
        for member in order:
            began = False
            try:
                async with aclosing(self.pass_on(member, route, request, hops)) as chunks:
                    async for chunk in chunks:
                        began = True
                        yield chunk | {"member": member}
                return
            except ModelError as error:
                if began or member == order[-1]:
                    raise
                _log.warning("%s draws another member: %s", self.name, error)

    async def pass_on(self, name: str, route: str, request: Json, hops: int) -> Chunks:
        """Ask another model of the installation. One whose endpoint has stopped is started."""
        if hops >= _MAX_HOPS:
            detail = f"It was passed on {_MAX_HOPS} times, so a model asks itself."
            raise ModelError(Cause.BROKEN, self.name, "sent the request round in a loop", detail)
        for restart in (False, True):
            model, began = await in_daemon_thread(partial(self._resolve_other, name, restart=restart)), False
            try:
                async with aclosing(model.chunks(route, request, hops + 1)) as chunks:
                    async for chunk in chunks:
                        began = True
                        yield chunk
                return
            except ModelError as error:
                if restart or began or error.cause is not Cause.GONE or isinstance(model, Weightless):
                    raise

    def _resolve_other(self, name: str, *, restart: bool) -> Model:
        try:
            other = submission_behind(self._yard, name)
            if not other.may_answer:
                raise ConflictError(f"{other.id} is {other.status}, and may not answer just now.")
            if not other.has_endpoint:  # kept, so that a function's code is loaded once
                return self._others.setdefault((other.id, other.attempt), Weightless(self._yard, other))
            url = (None if restart else other.url) or ensure_running(self._yard, other.id)
        except ModelyardError as error:  # even an InputError here is not the caller's mistake
            raise ModelError(Cause.BROKEN, self.name, "could not pass the request on", str(error)) from None
        return endpoint_at(self._yard, other.id, url)

    def _load_function(self, name: str) -> Callable[..., Any]:
        with self._loading:
            if self._function is None:
                address = self._yard.settings.function(name).function
                self._function = load_function(f"functions.{name}", address, self._yard.home)
            return self._function

    async def _from_function(self, name: str, route: str, request: Json, hops: int) -> Chunks:
        """Call the user's function as `function(request, ask)`, and yield its reply.

        The function may return the result of `ask`, a string or a message, or it may yield strings.
        """
        if route != CHAT or not isinstance(request.get("messages"), list) or not request["messages"]:
            raise RefusedError(400, f"{self.name} answers chats, which need 'messages'.", param="messages")
        function = await in_daemon_thread(partial(self._load_function, name))
        seconds = self._yard.settings.function(name).timeout_seconds
        loop, streams = asyncio.get_running_loop(), request.get("stream") is True

        def ask(model: str, **changes: Any) -> Asked:
            changed = {name: value for name, value in (request | changes).items() if value is not None}
            return Asked(lambda body: self.pass_on(model, CHAT, body, hops), changed, loop)

        match result := await self._run(lambda: function(copy.deepcopy(request), ask), seconds):
            case Asked():
                chunks = result.forward(streams=streams)
            case Iterator() if streams:
                chunks = self._stream(result, seconds)
            case Iterator():
                chunks = _chunks_of(
                    _completion({"content": await self._run(lambda: "".join(result), seconds)}), streams
                )
            case str():
                chunks = _chunks_of(_completion({"content": result}), streams)
            case {"content": str()} | {"tool_calls": [dict(), *_]}:
                chunks = _chunks_of(_completion(dict(result)), streams)
            case _:
                detail = (
                    f"It gave a {type(result).__name__}. It must return a text, a message with 'content' or "
                    "'tool_calls', or what `ask` gave it, or else yield texts."
                )
                raise ModelError(Cause.BROKEN, self.name, "gave no reply", detail)
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    async def _stream(self, pieces: Iterator[Any], seconds: float) -> Chunks:
        head, opening = _reply_header("chat.completion.chunk"), {"role": "assistant"}
        texts = ("".join([piece]) for piece in pieces)  # join raises if a piece is not a string
        running = threading.Lock()

        def advance() -> str | None:
            with running:
                return next(texts, None)

        def close() -> None:
            with running, suppress(ModelyardError):
                if isinstance(pieces, Generator):
                    self._guarded(pieces.close)

        try:
            while (text := await self._run(advance, seconds)) is not None:
                delta, opening = opening | {"content": text}, {}
                yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
        finally:
            # A generator that is merely dropped would run the user's `finally` blocks on the event loop.
            threading.Thread(target=close, daemon=True).start()
        yield head | {"choices": [{"index": 0, "delta": opening, "finish_reason": "stop"}]}

    async def _run(self, work: Callable[[], T], seconds: float) -> T:
        # A thread cannot be stopped, so a function that hangs would otherwise take one more for each request.
        if len(self._hung) >= _MAX_HUNG_CALLS:
            detail = f"{len(self._hung)} earlier calls have not returned."
            raise TransientModelError(Cause.BROKEN, self.name, "is stuck", detail)
        call = in_daemon_thread(partial(self._guarded, work))
        call.add_done_callback(self._forget_call)
        try:
            # Python 3.11's `wait_for` loses a cancellation that arrives with the result, as a disconnect often does.
            async with asyncio.timeout(seconds):
                return await asyncio.shield(call)
        except TimeoutError:
            if not call.done():
                self._hung.add(call)
            raise TransientModelError(Cause.SILENT, self.name, f"gave nothing in {seconds:g} s") from None

    def _forget_call(self, call: asyncio.Future[Any]) -> None:
        self._hung.discard(call)
        call.exception()  # it is logged already, and asyncio would log it again if nobody asked

    def _guarded(self, work: Callable[[], T]) -> T:
        """Run the user's code, in a thread of its own. Its traceback goes to the log, and never to a caller."""
        try:
            return work()
        except (ModelError, RefusedError):
            raise
        except BaseException as error:  # such as SystemExit, or the cancellation of a task of its own
            _log.info("%s failed:\n%s", self.name, redact(traceback.format_exc()))
            raise TransientModelError(Cause.BROKEN, self.name, "failed", describe(error)) from None


class Asked:
    """The result of a function's call to `ask`.

    Reading it waits for the whole reply. A function that returns it unread streams the reply to its caller.
    """

    def __init__(
        self, send: Callable[[Json], Chunks], request: Json, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._send, self._request, self._loop = send, request, loop

    @cached_property
    def completion(self) -> Json:
        """The whole reply, in OpenAI's format."""

        async def whole() -> Json:
            [completion] = [chunk async for chunk in self._send(self._without_streaming())]
            return completion

        return asyncio.run_coroutine_threadsafe(whole(), self._loop).result()

    @property
    def message(self) -> Json:
        return dict(self.completion["choices"][0]["message"])

    @property
    def text(self) -> str:
        return self.message.get("content") or ""

    def forward(self, *, streams: bool) -> Chunks:
        if "completion" in vars(self):
            return _chunks_of(self.completion, streams)
        return self._send(self._request | {"stream": True} if streams else self._without_streaming())

    def _without_streaming(self) -> Json:
        return {name: value for name, value in self._request.items() if not name.startswith("stream")}


def draw_order(weights: Mapping[str, float], request: Json) -> Iterator[str]:
    """All members, drawn by weight without replacement. A request with a seed always gets the same order."""
    asked = [request.get(name) for name in ("seed", "messages", "prompt")]
    rng, left = random.Random(None if asked[0] is None else json.dumps(asked)), dict(weights)
    while left:
        [member] = rng.choices(list(left), list(left.values()))
        del left[member]
        yield member


def _with_defaults(request: Json, generation: GenerationConfig) -> Json:
    """Fill in the request's missing settings from the `generation` fields that the spec sets explicitly."""
    defaults = generation.model_dump(exclude_unset=True, exclude_none=True)
    limit, schema = defaults.pop("max_output_tokens", None), defaults.pop("json_schema", None)
    if limit and not any(map(request.get, OUTPUT_LIMITS)):
        defaults["max_tokens"] = limit
    if schema:
        wrapped = {"name": "reply", "schema": schema}
        defaults["response_format"] = {"type": "json_schema", "json_schema": wrapped}
    return request | {name: value for name, value in defaults.items() if request.get(name) is None}


def _reply_header(kind: str) -> Json:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time())}


def _completion(message: Json) -> Json:
    finish = "tool_calls" if message.get("tool_calls") else "stop"
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": None} | message,
        "finish_reason": finish,
    }
    return _reply_header("chat.completion") | {"choices": [choice]}


async def _chunks_of(completion: Json, streams: bool) -> Chunks:
    """Yield a finished completion, either whole or as the chunks of a stream."""
    if not streams:
        yield completion
        return
    head = _reply_header("chat.completion.chunk")
    for index, choice in enumerate(completion["choices"]):
        delta = {"role": "assistant"} | choice["message"]
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{"index": place} | call for place, call in enumerate(calls)]
        yield head | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
        finish = choice.get("finish_reason") or "stop"
        yield head | {"choices": [{"index": index, "delta": {}, "finish_reason": finish}]}

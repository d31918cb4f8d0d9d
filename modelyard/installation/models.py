"""Finds the model behind a name: an endpoint, a hosted model, a blend or a function.

Only an endpoint has a process and a port. The other three run in whichever process asks them.
"""

import asyncio
import copy
import json
import logging
import random
import threading
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

from modelyard.core.errors import ConflictError, InputError, ModelyardError
from modelyard.core.redaction import describe, redact
from modelyard.core.reporting import SILENT, Reporter
from modelyard.evaluation.functions import load_function
from modelyard.installation.endpoints import ensure_running
from modelyard.installation.settings import ExternalSettings
from modelyard.installation.spec import BlendSpec, ExternalSpec, FunctionSpec, spec_of
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING, Submission
from modelyard.serving.apis import (
    CHAT_API,
    ApiRequest,
    Chunks,
    Json,
    as_object,
    chunks_of,
    completion_of,
    delta_choices,
    reply_header,
)
from modelyard.serving.client import (
    CHAT,
    Cause,
    Model,
    ModelError,
    OwnServer,
    Pieces,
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


def hosted_model(yard: Yard, entry: str) -> Model:
    """The model under `external` in the settings, without the defaults of any spec."""
    api, name = yard.settings.external_api(entry), f"The API '{entry}'"
    return Server(
        name, api.url, api.key(name), model=api.model, api=api.api, silence_seconds=api.timeout_seconds
    )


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
        self._server: tuple[ExternalSettings, Model] | None = None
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

    @cached_property
    def is_own(self) -> bool:  # type: ignore[override]
        members = [self._yard.submissions.get(id) for id in self._spec.members]
        return bool(members) and all(member.has_endpoint for member in members)

    async def chunks(self, route: str, request: Json, hops: int = 0) -> Chunks:
        defaults = _defaults_for(request, self._spec.generation)
        request = self._token_limit().apply(_filled_in(request | {"model": self.name}, defaults))
        with self._blaming_settings():
            async with aclosing(self._answer(route, request, hops)) as chunks:
                async for chunk in chunks:
                    yield chunk | {"model": self.name}

    async def relay(self, request: ApiRequest) -> Pieces:
        """The request changes only as the spec's `generation` and the settings' `max_tokens_name` ask."""
        if not isinstance(self._spec, ExternalSpec):
            return
        defaults = _defaults_for(request.body, self._spec.generation)
        body = _filled_in(request.body, request.api.write_settings(defaults))
        self._token_limit().apply(
            body
        )  # it refuses many long replies, and leaves a single one to the provider
        with self._blaming_settings():
            settings = self._yard.settings.external_api(self._spec.external)
            if request.api is CHAT_API and (settings.max_tokens_name or "max_tokens" in defaults):
                body = _with_limit_as(settings.limit_name, body)
            async with aclosing(
                self._hosted(self._spec.external).relay(replace(request, body=body))
            ) as pieces:
                async for piece in pieces:
                    yield piece

    async def follow_up(self, method: str, path: str, request: ApiRequest) -> Pieces:
        if isinstance(self._spec, ExternalSpec):
            with self._blaming_settings():
                provider = self._hosted(self._spec.external)
                async with aclosing(provider.follow_up(method, path, request)) as pieces:
                    async for piece in pieces:
                        yield piece

    def _token_limit(self) -> TokenLimit:
        at_least = self._yard.settings.gateway.max_request_tokens or 0
        return TokenLimit.default(self._spec.generation, has_weights=False, at_least=at_least)

    @contextmanager
    def _blaming_settings(self) -> Iterator[None]:
        """A fault of the settings, such as a missing key, is neither the caller's nor the model's."""
        try:
            yield
        except RefusedError:
            raise
        except InputError as error:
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
        """The client is kept until the settings change, since it learns which routes its provider has."""
        settings = self._yard.settings.external_api(api)
        if self._server is None or self._server[0] is not settings:
            self._server = settings, hosted_model(self._yard, api)
        return self._server[1]

    def _from_api(self, api: str, route: str, request: Json) -> Chunks:
        if route == CHAT:
            request = _with_limit_as(self._yard.settings.external_api(api).limit_name, request)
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
                chunks = chunks_of(
                    completion_of({"content": await self._run(lambda: "".join(result), seconds)}), streams
                )
            case str():
                chunks = chunks_of(completion_of({"content": result}), streams)
            case {"content": str()} | {"tool_calls": [dict(), *_]}:
                chunks = chunks_of(completion_of(dict(result)), streams)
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
        head, opening = reply_header("chat.completion.chunk"), {"role": "assistant"}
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
                yield head | delta_choices(delta)
        finally:
            # A generator that is merely dropped would run the user's `finally` blocks on the event loop.
            threading.Thread(target=close, daemon=True).start()
        yield head | delta_choices(opening, "stop")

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
            return chunks_of(self.completion, streams)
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


def _defaults_for(request: Json, generation: GenerationConfig) -> Json:
    """The `generation` fields that the spec sets explicitly, as the chat API names them."""
    defaults = generation.model_dump(exclude_unset=True, exclude_none=True)
    limit, schema = defaults.pop("max_output_tokens", None), defaults.pop("json_schema", None)
    if limit and not any(map(request.get, OUTPUT_LIMITS)):
        defaults["max_tokens"] = limit
    if schema:
        wrapped = {"name": "reply", "schema": schema}
        defaults["response_format"] = {"type": "json_schema", "json_schema": wrapped}
    return defaults


def _filled_in(request: Json, defaults: Json) -> Json:
    missing = {name: value for name, value in defaults.items() if request.get(name) is None}
    for name in defaults.keys() & {
        "text",
        "output_config",
    }:  # these hold other settings beside the reply's format
        missing[name] = defaults[name] | as_object(request.get(name))
    return request | missing


def _with_limit_as(limit_name: str, request: Json) -> Json:
    return {limit_name if name == "max_tokens" else name: value for name, value in request.items()}

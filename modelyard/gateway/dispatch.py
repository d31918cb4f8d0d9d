"""Gets a request answered: tries its models in turn, records their faults, and starts those that are stopped.

Once the client has its reply, `Shadowing` sends the alias's shadow a copy of the request.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from cachetools import TTLCache
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from modelyard.arena.agreement import fingerprint
from modelyard.core.errors import InputError
from modelyard.core.redaction import describe
from modelyard.evaluation.agreement import as_text, same_reply
from modelyard.gateway.ledger import Ledger, chat_of
from modelyard.gateway.routing import Candidates, Directory, Target
from modelyard.installation.models import in_daemon_thread
from modelyard.installation.settings import GatewaySettings
from modelyard.installation.spec import spec_of
from modelyard.installation.yard import Yard
from modelyard.registry.request_log import Exchange
from modelyard.registry.traffic import Call, ShadowCall
from modelyard.serving.api_errors import ApiError
from modelyard.serving.client import Cause, Json, Model, ModelError, OwnServer, Reply

if TYPE_CHECKING:
    from modelyard.evaluation.scorers import Scorer

T = TypeVar("T")
Attempt = Callable[[Target, Model], Awaitable[tuple[T, int]]]
"""A function that asks a model, and returns the result with the length of the reply."""

_AVOID_SECONDS = 30.0
_RESTART_PAUSE_SECONDS = 5.0
_SHADOW_CONCURRENCY = 4
_SHADOW_QUEUE_SIZE = 500
_SCORER_SECONDS = 600  # how long a scorer is cached, so that an edit to its file takes effect

_log = logging.getLogger(__name__)


async def unless_disconnected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Run `work`, and cancel it if the client disconnects, which also frees the endpoint's slot.

    The request's body must have been read.
    """
    working, disconnect = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait((working, disconnect), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        disconnect.cancel()
        working.cancel()


class Starter:
    """Runs one start at a time for each model, however many requests wait for it."""

    def __init__(self, ensure_running: Callable[[str], str], directory: Directory) -> None:
        self._ensure_running = ensure_running
        self._directory = directory
        self._starts: dict[str, asyncio.Future[str]] = {}

    def start(self, id: str) -> asyncio.Future[str]:
        if id not in self._starts:
            self._starts[id] = in_daemon_thread(partial(self._ensure_running, id))
            self._starts[id].add_done_callback(lambda start: self._finish(id, start))
        return self._starts[id]

    def _finish(self, id: str, start: asyncio.Future[str]) -> None:
        self._directory.expire()
        if error := start.exception():
            _log.error("%s did not start: %s", id, describe(error))
            asyncio.get_running_loop().call_later(_RESTART_PAUSE_SECONDS, self._starts.pop, id)
        else:
            del self._starts[id]


class Dispatcher:
    def __init__(
        self, directory: Directory, starter: Starter, settings: GatewaySettings, endpoint_key: str
    ) -> None:
        self._directory = directory
        self._starter = starter
        self._settings = settings
        self._endpoint_key = endpoint_key
        self._avoid_until: dict[Target, float] = {}

    async def answer(self, candidates: Candidates, attempt: Attempt[T], calls: list[Call]) -> T:
        """Ask the models that can answer now, and then those that must be started or have just timed out.

        Each answer, and each fault that may be the model's own, is added to `calls`.
        """
        last_resorts: list[tuple[Target, str | None]] = []
        faults: dict[str, ModelError] = {}

        async def ask(target: Target, url: str | None) -> T:
            call = partial(Call, target.id, replayed=bool(faults))
            try:
                model = target.model or self._endpoint(target, url := url or await self._started(target))
                began = time.monotonic()
                result, length = await attempt(target, model)
            except ModelError as fault:
                faults[target.id] = fault
                if await self._is_to_blame(target, url, fault):
                    calls.append(call(time.time(), 0, failed=True))
                if fault.reply_began:
                    raise failure_of({target.id: fault}) from fault
                raise
            calls.append(call(time.time(), time.monotonic() - began, characters=length))
            return result

        for place, target in enumerate(candidates.targets):
            must_wait = candidates.wait_for_first and place == 0
            if not must_wait and (target.is_stopped or self._avoid_until.get(target, 0) > time.monotonic()):
                if target.is_stopped and place == 0:
                    self._starter.start(target.id)
                last_resorts.append((target, target.url))
                continue
            try:
                return await ask(target, target.url)
            except ModelError as fault:
                if fault.cause is Cause.GONE and not target.model:
                    last_resorts.append((target, None))
        for target, url in last_resorts:
            try:
                return await ask(target, url)
            except ModelError:
                continue
        raise failure_of(faults)

    async def _is_to_blame(self, target: Target, url: str | None, fault: ModelError) -> bool:
        """Whether the fault counts as the model's error. If it does, restart or avoid the model as the fault
        requires.
        """
        if url is None and not target.model:
            # It did not start. An InputError means that it should no longer serve.
            return fault.cause is Cause.BROKEN and not isinstance(fault.__cause__, InputError)
        if fault.cause in (Cause.BUSY, Cause.UNFIT):
            if fault.cause is Cause.UNFIT and fault.detail:  # the settings need a fix
                _log.error("%s", fault)
            return False
        if fault.cause is Cause.GONE and not target.model:
            now = (await self._directory.current(max_age=0)).models.get(target.id)
            if now is None or now.url != url:
                return False  # it was stopped on purpose, after this request was routed
            self._starter.start(target.id)
        if fault.cause is Cause.SILENT:
            self._avoid_until[target] = time.monotonic() + _AVOID_SECONDS
        _log.warning("No reply from %s. %s", target.id, fault)
        return True

    def _endpoint(self, target: Target, url: str) -> Model:
        silence, connect = self._settings.reply_timeout_seconds, self._settings.connect_timeout_seconds
        return OwnServer(target.id, url, self._endpoint_key, silence_seconds=silence, connect_seconds=connect)

    async def _started(self, target: Target) -> str:
        start = self._starter.start(target.id)
        await asyncio.wait([start], timeout=self._settings.start_timeout_seconds)
        if not start.done():
            raise ModelError(Cause.SILENT, target.id, "is still starting")
        if error := start.exception():
            raise ModelError(Cause.BROKEN, target.id, "could not be started") from error
        return start.result()


def failure_of(faults: dict[str, ModelError]) -> ApiError:
    """The error for a request that no model answered. If the last to fail was hosted, it is that provider's own."""
    # A refusal says least: another model would have taken the request, had it been able to answer.
    failures = [fault for fault in faults.values() if fault.cause is not Cause.UNFIT] or list(faults.values())
    if failures and failures[-1].shown:
        return failures[-1].shown
    causes = {fault.cause for fault in faults.values()}
    message = "; ".join(f"{id} {fault.problem}" for id, fault in faults.items())
    if Cause.BUSY in causes:
        return ApiError(429, f"{message}. Try again.", code="overloaded", headers={"Retry-After": "1"})
    status = 504 if causes == {Cause.SILENT} else 502
    return ApiError(status, f"{message}. `modelyard logs ID` may say why.", code="endpoint_failed")


class Shadowing:
    """Sends a shadow its copy of each request, after the client has its reply, so that no client waits for it.

    A shadow that cannot keep up gets a fair sample, since which copies are dropped does not depend on their content.
    Replies are compared and scored here, so that their text need not be stored for a later comparison.
    """

    def __init__(self, yard: Yard, directory: Directory, dispatcher: Dispatcher, ledger: Ledger) -> None:
        self._yard = yard
        self._directory = directory
        self._dispatcher = dispatcher
        self._ledger = ledger
        self._lanes: dict[str, tuple[asyncio.Semaphore, set[asyncio.Task[None]]]] = {}
        self._scorers: TTLCache[str, Scorer | None] = TTLCache(100, _SCORER_SECONDS)
        self._loading = asyncio.Lock()

    def copy(self, shadow: str, path: str, request: Json, exchange: Exchange) -> None:
        slots, waiting = self._lanes.setdefault(shadow, (asyncio.Semaphore(_SHADOW_CONCURRENCY), set()))

        async def in_turn() -> None:
            async with slots:
                snapshot = await self._directory.current()
                if shadow in snapshot.models and any(
                    each.shadow == shadow for each in snapshot.aliases.values()
                ):
                    await self._compare(snapshot.models[shadow], path, request, exchange)

        if len(waiting) < _SHADOW_QUEUE_SIZE:
            waiting.add(task := asyncio.create_task(in_turn()))
            task.add_done_callback(waiting.discard)

    async def aclose(self) -> None:
        unsent = [task for _, waiting in self._lanes.values() for task in waiting]
        for task in unsent:
            task.cancel()
        await asyncio.gather(*unsent, return_exceptions=True)

    async def _compare(self, shadow: Target, path: str, request: Json, exchange: Exchange) -> None:
        async def ask(target: Target, model: Model) -> tuple[tuple[Reply, float], int]:
            began = time.monotonic()
            reply = await model.complete(path, request)
            return (Reply.of([reply]), time.monotonic() - began), 0

        had_tools = bool(request.get("tools"))
        expected = as_text(exchange.reply, had_tools=had_tools)
        texts: Json = {"messages": chat_of(request), "incumbent": expected, "shadow": None}
        try:
            answer, seconds = await self._dispatcher.answer(
                Candidates([shadow], wait_for_first=True), ask, []
            )
        except ApiError as error:
            if error.status == 429:
                return
            texts["error"], seconds, agrees = str(error), None, False
        else:
            texts |= {
                "shadow": as_text(answer.message, had_tools=had_tools),
                "error": answer.problem(request),
            }
            agrees = not texts["error"] and (
                same_reply(exchange.reply, answer.message)
                or await self._is_accepted(shadow.id, exchange.id, texts)
            )
        outcome = (texts, exchange.seconds, seconds, agrees)
        self._ledger.compare(ShadowCall(shadow.id, exchange.id, fingerprint(request), *outcome, exchange.at))

    async def _is_accepted(self, shadow: str, reply_id: str, texts: Json) -> bool:
        """Whether the shadow's scorer finds its reply no worse than the incumbent's. If the scorer fails, it is not."""
        try:
            async with self._loading:
                if shadow not in self._scorers:
                    self._scorers[shadow] = await asyncio.to_thread(self._load_scorer, shadow)
                scorer = self._scorers[shadow]
            return scorer is not None and await asyncio.to_thread(_scores_no_lower, scorer, reply_id, texts)
        except Exception as error:
            texts["error"] = f"Its scorer failed: {describe(error)}"
            _log.warning("%s: %s", shadow, texts["error"])
            return False

    def _load_scorer(self, shadow: str) -> "Scorer | None":
        takeover, settings = spec_of(self._yard.submissions.get(shadow)).takeover, self._yard.settings
        if takeover is None or takeover.scorer is None:
            return None
        from modelyard.evaluation.scorers import load_scorer

        return load_scorer(
            takeover.scorer, [], judge=settings.judge, functions=settings.scorers, home=self._yard.home
        )


def _scores_no_lower(scorer: "Scorer", reply_id: str, texts: Json) -> bool:
    from modelyard.evaluation.prompts import Prompt

    incumbent = texts["incumbent"]
    prompt = Prompt(reply_id, texts["messages"], row={"reference": incumbent}, reference=incumbent)
    return scorer.lead(prompt, texts["shadow"], incumbent) >= 0

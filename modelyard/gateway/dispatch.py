"""Gets a request answered: tries its models in turn, records their faults, and starts those that are stopped."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from modelyard.core.errors import InputError
from modelyard.core.redaction import describe
from modelyard.gateway.routing import Candidates, Directory, Target
from modelyard.installation.models import in_daemon_thread
from modelyard.installation.settings import GatewaySettings
from modelyard.registry.traffic import Call
from modelyard.serving.api_errors import ApiError
from modelyard.serving.client import Cause, Model, ModelError, OwnServer

T = TypeVar("T")
Attempt = Callable[[Target, Model], Awaitable[tuple[T, int]]]
"""A function that asks a model, and returns the result with the length of the reply."""

_AVOID_SECONDS = 30.0
_RESTART_PAUSE_SECONDS = 5.0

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

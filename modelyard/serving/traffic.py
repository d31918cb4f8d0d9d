"""How requests are admitted to the engine, counted, and tied to their connections."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from modelyard.serving.api_errors import CLIENT_DISCONNECTED, ApiError, as_api_error
from modelyard.serving.api_requests import json_object
from modelyard.serving.apis import CHAT_API, Api, Json, Writer
from modelyard.serving.engines.interface import Capacity

_RETRY_AFTER_SECONDS = 2

_HISTOGRAM_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128)

Events = AsyncGenerator[Json, None]
Handler = Callable[[Request, Json], Awaitable[Json | Events]]

_STALL_SECONDS = 60  # a client that stops reading must not keep its slots
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Admission:
    """Decides when a request may use the engine: in order of arrival, and only when all that it needs is free."""

    def __init__(self, capacity: Capacity, max_waiting: int) -> None:
        self.capacity = capacity
        self._max_waiting = max_waiting
        self._queue: deque[tuple[Capacity, asyncio.Event]] = deque()
        self._busy_tokens = 0
        self.busy_slots = 0

    @property
    def waiting(self) -> int:
        return len(self._queue)

    @asynccontextmanager
    async def hold(self, need: Capacity) -> AsyncIterator[None]:
        """Waits for `need`, which must not exceed the capacity, and holds it. Raises a 429 if the queue is full."""
        granted = asyncio.Event()
        self._queue.append((need, granted))
        try:
            self._grant()
            if self.waiting > self._max_waiting:
                raise ApiError(
                    429,
                    "The endpoint is overloaded. Try again shortly.",
                    code="overloaded",
                    headers={"Retry-After": str(_RETRY_AFTER_SECONDS)},
                )
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self.busy_slots -= need.slots
                self._busy_tokens -= need.tokens
            else:
                self._queue.remove((need, granted))
            self._grant()

    def _grant(self) -> None:
        while self._queue and self._fits(self._queue[0][0]):
            need, granted = self._queue.popleft()
            self.busy_slots += need.slots
            self._busy_tokens += need.tokens
            granted.set()

    def _fits(self, need: Capacity) -> bool:
        return (
            self.busy_slots + need.slots <= self.capacity.slots
            and self._busy_tokens + need.tokens <= self.capacity.tokens
        )


class Metrics:
    """An endpoint's Prometheus metrics."""

    def __init__(self, model: str, engine: str, slots: int, admission: Admission) -> None:
        self.open_requests = 0
        self._last_ended = time.monotonic()
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        Info("modelyard_endpoint", "What this endpoint serves.", registry=self.registry).info(
            {"model": model, "engine": engine}
        )
        self._requests = self._counter("requests", "Generation requests that ended.", "route", "status")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.")
        self.cached_tokens = self._counter("cached_prompt_tokens", "Tokens of prompts found in the cache.")
        self.completion_tokens = self._counter("completion_tokens", "Tokens of finished replies.")
        self._request_seconds = self._histogram("request", "Duration of successful generation requests.")
        self.first_token_seconds = self._histogram("first_token", "Time to the engine's first token.")
        self.reward_seconds = self._histogram("reward", "Time to score one request's replies.")
        self._gauge("slots", "Replies that can be decoded at once.").set(slots)
        self._gauge("slots_busy", "Slots in use.").set_function(lambda: admission.busy_slots)
        self._gauge("requests_waiting", "Requests waiting for a slot.").set_function(
            lambda: admission.waiting
        )

    @property
    def idle_seconds(self) -> float:
        return 0 if self.open_requests else round(time.monotonic() - self._last_ended, 3)

    def request_began(self) -> float:
        self.open_requests += 1
        return time.monotonic()

    def request_ended(self, route: str, status: int, began: float) -> None:
        self.open_requests -= 1
        self._last_ended = time.monotonic()
        self._requests.labels(route, status).inc()
        if status == 200:
            self._request_seconds.observe(self._last_ended - began)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"modelyard_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            f"modelyard_{name}_seconds", meaning, buckets=_HISTOGRAM_BUCKETS, registry=self.registry
        )

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"modelyard_{name}", meaning, registry=self.registry)


class GenerationRoute:
    """Runs `handler` on a request, sends or streams its answer in the caller's API, and counts the outcome.

    The work is cancelled as soon as the client disconnects.
    """

    def __init__(self, name: str, handler: Handler, metrics: Metrics, api: Api = CHAT_API) -> None:
        self._api = api
        self._name = name
        self._handler = handler
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = self._metrics.request_began()
        request = Request(scope, receive)
        status = CLIENT_DISCONNECTED
        try:
            work = asyncio.create_task(self._answer(request, json_object(await request.body()), send))
            disconnect = asyncio.ensure_future(receive())
            try:
                await asyncio.wait((work, disconnect), return_when=asyncio.FIRST_COMPLETED)
            finally:
                disconnect.cancel()
                work.cancel()
                await asyncio.wait((work,))
            if not work.cancelled():
                status = work.result()
        except Exception as error:
            failure = as_api_error(error)
            status = failure.status
            await failure.response()(scope, receive, send)
        finally:
            self._metrics.request_ended(self._name, status, began)

    async def _answer(self, request: Request, body: Json, send: Send) -> int:
        answer, writer = await self._handler(request, self._api.read_request(body)), self._api.writer(body)
        if not isinstance(answer, dict):
            return await _stream(answer, writer, send)
        await Response(writer.whole(answer), media_type="application/json")(
            request.scope, request.receive, send
        )
        return 200


async def _stream(events: Events, writer: Writer, send: Send) -> int:
    async def write(data: bytes, *, more: bool = True) -> None:
        async with asyncio.timeout(_STALL_SECONDS):
            await send({"type": "http.response.body", "body": data, "more_body": more})

    async with aclosing(events):
        # The headers wait for the first event, so that an early failure still gets its own HTTP status.
        first = await anext(events)
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            await write(writer.add(first))
            async for event in events:
                await write(writer.add(event))
            await write(writer.end(), more=False)
        except TimeoutError:
            return CLIENT_DISCONNECTED
        except Exception as error:
            failure = as_api_error(error)
            with suppress(TimeoutError):
                await write(writer.fail(failure), more=False)
            return failure.status
    return 200

"""What the gateway records about each request: its calls, the model that answered, and its text if that is logged.

Records are written in batches, off the request's path. While the registry cannot be written, they wait in memory.
Those that do not fit are lost, which /health reports at once, and an alarm as soon as the registry can store one.

The gateway recognises a conversation by its text, so that clients need no session id. A first turn cannot be routed
by a hash of its text, or everyone who says "Hi" would meet one model. So each reply is recorded under a few hashes,
called marks, and the next turn, which quotes that reply, gives the same marks again.
"""

import asyncio
import hashlib
import logging
import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import prometheus_client as prometheus
from cachetools import LRUCache
from pydantic_core import from_json, to_json

from modelyard.chat.messages import Message, message_text
from modelyard.chat.pictures import is_data_url, part_url, picture_urls, replace_pictures, stored_url
from modelyard.core.errors import ConflictError, ModelyardError, NotFoundError, TransientError
from modelyard.core.redaction import describe
from modelyard.installation.models import in_daemon_thread
from modelyard.installation.settings import GatewaySettings
from modelyard.registry import successors, traffic
from modelyard.registry.database import Database
from modelyard.registry.pictures import left_out, urls_in
from modelyard.registry.records import Status
from modelyard.registry.request_log import Exchange, RequestLog
from modelyard.registry.statuses import raise_alarm
from modelyard.registry.submissions import Submissions
from modelyard.registry.successors import ShadowCall
from modelyard.registry.traffic import Call, Mark, Traffic

MAX_MESSAGES = 4096
_FLUSH_SECONDS = 0.5
_LATE_SECONDS = 3
_FORGET_SECONDS = 600
_MARKS_IN_MEMORY = 100_000
_UNWRITTEN_BYTES = 64 << 20
_UNWRITTEN_PICTURE_BYTES = 256 << 20
_BATCH = 1000  # so that catching up does not keep other writers waiting
_TEXT_BYTES = 64 << 20
_ENTRY_OVERHEAD_BYTES = 300
_SECONDS_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
_REPLY_ID = re.compile(
    r"(?![0-9a-f]{24}\Z)[\w.:-]{1,200}", re.ASCII
)  # 24 hexadecimal digits are a conversation's mark
# The fields in which OpenAI's and Anthropic's APIs take a picture, a sound or a file.
_INLINE_FIELDS = frozenset(("url", "image_url", "file_url", "data", "file_data", "result"))
_OWNER_DIGITS = 8
_UNIQUE_ID_LENGTH = 20  # a shorter id may come from a counter, which starts again with its server

_log = logging.getLogger(__name__)


def chat_of(request: Mapping[str, Any]) -> list[Message]:
    """The messages of a request. A prompt to complete counts as the user's."""
    if isinstance(request.get("prompt"), str):
        return [{"role": "user", "content": request["prompt"]}]
    return plain_messages(request.get("messages"))


def plain_messages(messages: object) -> list[Message]:
    """A request's messages, with only their text and pictures. Malformed ones, which will be refused, are skipped."""
    if not isinstance(messages, list) or len(messages) > MAX_MESSAGES:
        return []
    return [_plain(message) for message in messages if isinstance(message, dict)]


def marks_left(scope: str, messages: Sequence[Message], reply: str) -> list[str]:
    """The marks of a reply, most reliable first: hashes of the whole chat, its last exchange, and the chat before it.

    The second is for a client that trims history or changes its system prompt, and the third for one that edits or
    cuts the reply.
    """
    said = [
        (message["role"], message_text(message).strip(), *picture_urls([message])) for message in messages
    ]
    history, reply = _digest(scope, said), reply.strip()
    return [_digest(history, reply), _digest(scope, said[-1:], reply), history]


def marks_quoted(scope: str, messages: Sequence[Message]) -> list[str]:
    """The marks of the last reply in `messages`, as they were recorded if this gateway gave it. A first turn has
    none.
    """
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "assistant":
            return marks_left(scope, messages[:index], message_text(messages[index]))
    return []


def _plain(message: dict[str, Any]) -> Message:
    role: Any = message.get("role")
    content: Any = message_text(message)
    if picture_urls([message]):
        content = [part for part in message["content"] if part_url(part) or message_text({"content": [part]})]
    return {"role": "system" if role == "developer" else role, "content": content}


def _without_inline_data(value: Any, kept: Container[str] = (), name: str = "") -> Any:
    """A request with a placeholder for each large picture or file that is not `kept`."""
    if isinstance(value, dict):
        return {field: _without_inline_data(each, kept, field) for field, each in value.items()}
    if isinstance(value, list):
        return [_without_inline_data(each, kept) for each in value]
    is_inline = name in _INLINE_FIELDS and isinstance(value, str)
    return left_out(value) if is_inline and value not in kept else value


def _digest(*parts: object) -> str:
    return hashlib.blake2b(to_json(parts), digest_size=12).hexdigest()


@dataclass
class _Queue:
    """The unwritten records of one table, each with its model and its size."""

    name: str
    write: Callable[[list[Any]], None]
    waiting: list[tuple[Any, str, int]] = field(default_factory=list)


class Metrics:
    """The gateway's Prometheus metrics. Their labels are names from the registry, and never what a caller wrote."""

    def __init__(self, lost_records: Callable[[], float]) -> None:
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        ours: dict[str, Any] = {"namespace": "modelyard_gateway", "registry": self.registry}
        where = ("route", "model")
        self._requests = prometheus.Counter(
            "requests", "Requests that ended.", (*where, "outcome", "status"), **ours
        )
        self._tokens = prometheus.Counter("tokens", "Tokens that models reported.", (*where, "kind"), **ours)
        timed: dict[str, Any] = ours | {"labelnames": where, "buckets": _SECONDS_BUCKETS}
        self._seconds = prometheus.Histogram("request_seconds", "Duration of answered requests.", **timed)
        self.first_byte_seconds = prometheus.Histogram(
            "first_byte_seconds", "Time until a reply began to be sent.", **timed
        )
        self.open_requests = prometheus.Gauge(
            "open_requests", "Requests that wait for a model, or stream.", **ours
        )
        prometheus.Gauge("lost_records", "Records that the registry never got.", **ours).set_function(
            lost_records
        )

    def count(self, exchange: Exchange) -> None:
        where = exchange.route, exchange.model
        self._requests.labels(*where, exchange.outcome, exchange.status or "").inc()
        self._tokens.labels(*where, "prompt").inc(exchange.prompt_tokens or 0)
        self._tokens.labels(*where, "completion").inc(exchange.completion_tokens or 0)
        if exchange.outcome == "answered":
            self._seconds.labels(*where).observe(exchange.seconds)


class Ledger:
    def __init__(self, database: Database, settings: GatewaySettings) -> None:
        self._database = database
        self._traffic = Traffic(database)
        self._settings = settings
        self._requests = RequestLog(database)
        self._authors: LRUCache[str, str] = LRUCache(_MARKS_IN_MEMORY)
        log = partial(self._requests.add, days=settings.log_requests_days or 0)
        self._exchanges = _Queue("logged requests", log)
        self._usage = _Queue("usage figures", partial(traffic.record_usage, database))
        self._calls = _Queue("traffic figures", self._traffic.record)
        self._comparisons = _Queue("shadow replies", partial(successors.record, database))
        self._marks = _Queue("reply ids", self._traffic.mark)
        self._queues = (self._exchanges, self._usage, self._calls, self._comparisons, self._marks)
        self._unwritten_bytes = self._unwritten_picture_bytes = 0
        self._writing_since: float | None = None
        self._is_failing = False
        self._lost = 0
        self._unannounced: dict[str, Counter[str]] = {}
        """By model, how many records of each queue were lost and have no alarm yet."""
        self.metrics = Metrics(lambda: self._lost)
        self._forgot_at = 0.0
        self._forgetting: asyncio.Future[None] | None = None

    @contextmanager
    def request(self, route: str) -> Iterator[list[Call]]:
        """Collect the calls that one request leads to. They are recorded together, to see if every model failed."""
        calls: list[Call] = []
        try:
            with self.metrics.open_requests.track_inprogress():
                yield calls
        finally:
            failed = {call.submission for call in calls if call.failed}
            shared = len(failed) > 1 and all(call.submission in failed for call in calls)
            for call in calls:
                self._add(
                    self._calls, call._replace(route=route, shared=shared and call.failed), call.submission
                )

    def mark(self, marks: Sequence[str], model: str) -> None:
        for mark in marks:
            self._authors[mark] = model
            self._add(self._marks, Mark(mark, model, time.time()), model)

    def log(self, exchange: Exchange) -> None:
        """Count a request, however it ended, and store its text if it has any and the log is on."""
        # A provider may report anything as its tokens.
        prompt, completion = (
            count if type(count) is int and 0 <= count < 1 << 31 else None
            for count in (exchange.prompt_tokens, exchange.completion_tokens)
        )
        exchange = exchange._replace(prompt_tokens=prompt, completion_tokens=completion)
        if prompt is None:
            exchange = exchange._replace(cached_tokens=0, cache_write_tokens=0)
        self.metrics.count(exchange)
        self._add(self._usage, exchange._replace(request={}, reply={}, error=None, user=None), exchange.model)
        if self._settings.log_requests_days and exchange.request:
            self._add_request(exchange)

    def compare(self, call: ShadowCall) -> None:
        keeps_text = self._settings.log_requests_days and self._settings.keep_text and not call.agrees
        texts = call.texts if keeps_text else None
        if texts:  # the logged request keeps the pictures
            texts = _without_inline_data(
                texts | {"messages": replace_pictures(texts["messages"], stored_url)}
            )
        self._add(self._comparisons, call._replace(texts=texts), call.shadow)

    async def author(self, marks: Sequence[str]) -> str | None:
        """The model that wrote the reply with the first of these marks that is known."""
        if not marks:
            return None
        stored = {} if marks[0] in self._authors else await asyncio.to_thread(self._traffic.authors, marks)
        return next(filter(None, (self._authors.get(mark) or stored.get(mark) for mark in marks)), None)

    def health(self) -> dict[str, Any]:
        """The body of /health. It counts lost records until the gateway is restarted."""
        is_late = self._writing_since is not None and time.monotonic() - self._writing_since > _LATE_SECONDS
        lost = {"lost_records": self._lost} if self._lost else {}
        if not (self._is_failing or is_late or self._unannounced):
            return {"status": "ok", **lost}
        fate = "some are lost" if self._unannounced else "they wait in memory"
        return {
            "status": "degraded",
            "problem": f"The gateway's records cannot be written to the registry, and {fate}. Its log says why.",
            "unwritten_records": sum(len(queue.waiting) for queue in self._queues),
            **lost,
        }

    async def write_until(self, closing: asyncio.Event) -> None:
        waiting = asyncio.create_task(closing.wait())
        closed = False
        while not closed:
            await asyncio.wait([waiting], timeout=_FLUSH_SECONDS)
            closed = closing.is_set()
            if self._unwritten_bytes or self._unannounced:
                await self._flush()
            await self._forget_if_due()
        for queue in self._queues:
            if queue.waiting:
                _log.error("The gateway stops, so %d unwritten %s are lost.", len(queue.waiting), queue.name)

    def _add_request(self, exchange: Exchange) -> None:
        """Pictures have an allowance of their own, since a few of them would crowd out all other records."""
        logged = exchange._replace(request=_without_inline_data(exchange.request))
        size, kept = len(repr(logged)), set(filter(is_data_url, urls_in(exchange.request.get("messages"))))
        if kept and self._unwritten_picture_bytes < _UNWRITTEN_PICTURE_BYTES:
            logged = exchange._replace(request=_without_inline_data(exchange.request, kept))
            self._unwritten_picture_bytes += sum(map(len, kept))
        self._add(self._exchanges, logged, exchange.model, size)

    def _add(self, queue: _Queue, record: object, model: str, size: int | None = None) -> None:
        # The record's own size is not considered, or a shadow's disagreements, which carry text, would be lost first.
        if self._unwritten_bytes >= _UNWRITTEN_BYTES:
            self._lose(queue, model)
            return
        size = size or len(repr(record))
        queue.waiting.append((record, model, size))
        self._unwritten_bytes += size

    def _lose(self, queue: _Queue, model: str) -> None:
        if not self._unannounced:
            _log.error("Records that could not be written to the registry are being lost.")
        self._lost += 1
        self._unannounced.setdefault(model, Counter())[queue.name] += 1

    async def _flush(self) -> None:
        self._writing_since, picture_bytes = time.monotonic(), self._unwritten_picture_bytes
        try:
            for queue in self._queues:
                for _ in range(0, len(queue.waiting), _BATCH):
                    await self._write_batch(queue)
            self._unwritten_picture_bytes -= picture_bytes
            for model, lost in list(self._unannounced.items()):
                await asyncio.to_thread(self._announce, model, announced := lost.copy())
                lost -= announced
                if not lost:
                    del self._unannounced[model]
        except Exception as error:  # whatever went wrong, the next flush must still happen
            if not self._is_failing:
                _log.error("The gateway keeps its records, and tries again: %s", describe(error))
            self._is_failing = bool(self._unwritten_bytes)
        else:
            self._is_failing = False
        self._writing_since = None

    async def _write_batch(self, queue: _Queue) -> None:
        batch = queue.waiting[:_BATCH]
        try:
            await asyncio.to_thread(queue.write, [record for record, _, _ in batch])
        except ModelyardError:  # the registry is locked, full, unreachable or damaged
            raise
        except Exception as error:
            # These records are the problem, and retrying would block all others. The error's message is not logged,
            # since it may quote them.
            _log.error("The registry refused %d %s (%s).", len(batch), queue.name, type(error).__name__)
            for _, model, _ in batch:
                self._lose(queue, model)
        del queue.waiting[: len(batch)]
        self._unwritten_bytes -= sum(size for _, _, size in batch)

    def _announce(self, model: str, lost: Counter[str]) -> None:
        counts = ", ".join(f"{count:,} {name}" for name, count in lost.items())
        problem = f"the gateway could not write to the registry, and lost {counts} of this model."
        _log.error("%s: %s", model, problem)
        for submission in Submissions(self._database).find(Status.DEPLOYED, id=model):
            raise_alarm(self._database, submission, "gateway", problem, "lost_records")

    async def _forget_if_due(self) -> None:
        """Delete what has expired. If that takes long, it goes on beside the writing of new records."""
        is_running = self._forgetting and not self._forgetting.done()
        if not is_running and time.time() > self._forgot_at + _FORGET_SECONDS:
            self._forgot_at, self._forgetting = time.time(), in_daemon_thread(self._forget)
            await asyncio.wait([self._forgetting], timeout=_LATE_SECONDS)

    def _forget(self) -> None:
        before = time.time() - self._settings.history_days * 86_400
        try:
            self._requests.expire(self._settings.log_requests_days)
            self._traffic.forget(before)
            successors.expire(self._database, before)
        except Exception as error:
            _log.error("Expired records could not be deleted this time: %s", describe(error))


@dataclass(frozen=True)
class RecentReply:
    model: str
    exchange: Exchange | None
    """None if its text is not kept, or no longer known."""


def new_reply_id(*, chat: bool, stored_for: str | None = None) -> str:
    """A random id. It ends in a hash of `stored_for`, the name of the one key that may continue this reply."""
    start = f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}"
    return start + _digest(start, stored_for)[:_OWNER_DIGITS]


def is_stored_for(id: str, caller: str) -> bool:
    return id[-_OWNER_DIGITS:] == _digest(id[:-_OWNER_DIGITS], caller)[:_OWNER_DIGITS]


def owner_mark(id: str, caller: str) -> str:
    """The mark by which the key that asked for a provider's response, and no other, finds the model that made it."""
    return _digest("response", id, caller)


class Replies:
    """Finds a reply by its id, for a thumb. Its text stays in memory unless it gets a thumb or is logged."""

    def __init__(self, ledger: Ledger, keep_text: bool) -> None:
        self._ledger = ledger
        self._keep_text = keep_text
        self._texts: LRUCache[str, bytes] = LRUCache(_TEXT_BYTES, _cost)
        self._is_unique: LRUCache[str, bool] = LRUCache(_MARKS_IN_MEMORY)

    async def adopt(self, id: object) -> bool:
        """Whether a reply can be recorded under the id that its provider gave it. Some providers repeat their ids."""
        if not isinstance(id, str) or not _REPLY_ID.fullmatch(id) or id.startswith("battle-"):
            return False
        is_new = self._is_unique[id] = id not in self._is_unique
        if is_new and len(id) < _UNIQUE_ID_LENGTH:
            with suppress(TransientError):
                if await self._ledger.author([id]):
                    is_new = self._is_unique[id] = False
        return is_new

    def add(self, exchange: Exchange) -> None:
        self._ledger.mark([exchange.id], exchange.model)
        self._ledger.log(exchange)
        if self._keep_text and _cost(packed := to_json(list(exchange))) <= _TEXT_BYTES:
            self._texts[exchange.id] = packed

    async def get(self, id: str) -> RecentReply:
        if not self._is_unique.get(id, True):
            raise ConflictError(
                f"The provider gave several replies the id {id}. Use their header x-modelyard-reply-id."
            )
        model = await self._ledger.author([id]) if _REPLY_ID.fullmatch(id) else None
        if model is None:
            raise NotFoundError(f"There is no reply {id!r:.80}. Give the `id` of a recent completion.")
        return RecentReply(model, Exchange(*from_json(self._texts[id])) if id in self._texts else None)


def _cost(packed: bytes) -> int:
    return len(packed) + _ENTRY_OVERHEAD_BYTES

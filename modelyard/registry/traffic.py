"""The gateway's record of how each model answered, on which retirement and canaries are judged.

`Traffic` has each call to a model, and `usage` the sums of what clients got in the end.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from modelyard.registry.database import Database, add_to_sums
from modelyard.registry.records import Status
from modelyard.registry.request_log import CountedOutcome, Exchange
from modelyard.registry.tables import (
    authors,
    calls,
    submissions,
    thumbs,
    usage_sums,
)

Form = Literal["kept", "broken", "json", "text", "empty", "refused"]
"""How a reply turned out: `kept` or `broken` if its request had a format or tools, or else what it holds."""
_LATENCY_SAMPLE = 10_000
_SPANS = {"minute": 60, "day": 86_400}
_BUCKET_RATIO = 1.1  # so that a latency is within 5% of its bucket's middle


class Call(NamedTuple):
    """One request to one model. A full queue is not recorded, and a refusal only while the alias has a canary."""

    submission: str
    at: float
    """When it ended."""
    seconds: float
    """The time until the reply's last token, without any wait for the endpoint to start. 0 if it failed."""
    failed: bool = False
    route: str | None = None
    """What the client asked for, as in `arena:support`. A call that has none counts on every route."""
    characters: int | None = None
    """The length of the reply, with its reasoning and tool calls."""
    replayed: bool = False
    """Whether it retried a call that failed on another model, and so is not a random sample of the traffic."""
    shared: bool = False
    """Whether the request failed on every model that it reached, which is no evidence against this one."""
    reply_id: str | None = None
    """The id of the reply that the client got. It and `form` are recorded only while the alias has a canary."""
    form: Form | None = None


class Thumb(NamedTuple):
    """A thumb on the reply of a call."""

    submission: str
    up: bool
    replayed: bool = False


class Mark(NamedTuple):
    """Links a model to the id of its reply, or to a hash by which the next turn of the conversation finds it."""

    mark: str
    submission: str
    at: float


@dataclass(frozen=True)
class TrafficWindow:
    requests: int
    """All requests, the failed ones included."""
    errors: int
    slow: int
    """The answered requests that took longer than the limit that was asked about."""

    @property
    def error_rate(self) -> float:
        return self.errors / self.requests if self.requests else 0.0

    @property
    def p90_is_slow(self) -> bool:
        return 10 * self.slow > self.requests - self.errors

    def __sub__(self, other: "TrafficWindow") -> "TrafficWindow":
        return TrafficWindow(
            self.requests - other.requests, self.errors - other.errors, self.slow - other.slow
        )


@dataclass(frozen=True)
class Traffic:
    """The recorded calls. The gateway writes in batches, so the last second may be missing."""

    database: Database
    route: str | None = None
    """Read only the calls for this name."""
    shared: bool = True
    """Include the calls of requests that failed on every model that they reached."""

    def record(self, finished: Sequence[Call]) -> None:
        if finished:
            with self.database.write() as connection:
                connection.execute(calls.insert(), [call._asdict() for call in finished])

    def window(self, id: str, since: float, slow_seconds: float | None = None) -> TrafficWindow:
        slow = sa.false() if slow_seconds is None else ~calls.c.failed & (calls.c.seconds > slow_seconds)
        kinds = {"requests": sa.true(), "errors": calls.c.failed, "slow": slow}
        counts = (sa.func.count(sa.case((condition, 1))).label(name) for name, condition in kinds.items())
        query = sa.select(*counts).where(*self._of([id], since))
        with self.database.read() as connection:
            return TrafficWindow(**connection.execute(query).one()._asdict())

    def p90(self, id: str, since: float) -> float:
        """The 90th percentile latency of the latest answers. There must be at least one."""
        answers = sa.select(calls.c.seconds).where(*self._of([id], since), ~calls.c.failed)
        with self.database.read() as connection:
            seconds = sorted(connection.scalars(answers.order_by(calls.c.at.desc()).limit(_LATENCY_SAMPLE)))
        return float(seconds[math.ceil(0.9 * len(seconds)) - 1])

    def calls(self, ids: Sequence[str], since: float) -> list[Call]:
        """These models' calls in the order in which they were recorded, so that a later result extends an earlier
        one.
        """
        query = sa.select(*calls.c[Call._fields]).where(*self._of(ids, since)).order_by(calls.c.id)
        with self.database.read() as connection:
            return list(map(Call._make, connection.execute(query)))

    def last_calls(self) -> dict[str, float | None]:
        """When each deployed model last had a request, on any route."""
        last = sa.select(sa.func.max(calls.c.at)).where(calls.c.submission == submissions.c.id)
        query = sa.select(submissions.c.id, last.scalar_subquery()).filter_by(status=Status.DEPLOYED)
        with self.database.read() as connection:
            return dict(connection.execute(query).all())

    def thumbs(self, ids: Sequence[str], since: float) -> list[Thumb]:
        query = sa.select(calls.c.submission, thumbs.c.up, calls.c.replayed).join_from(
            calls, thumbs, thumbs.c.reply_id == calls.c.reply_id
        )
        with self.database.read() as connection:
            return list(map(Thumb._make, connection.execute(query.where(*self._of(ids, since)))))

    def mark(self, marks: Sequence[Mark]) -> None:
        with self.database.write() as connection:
            connection.execute(authors.insert(), [mark._asdict() for mark in marks])

    def authors(self, marks: Sequence[str]) -> dict[str, str]:
        """For each of these marks, the model that it was last recorded for."""
        latest = (
            sa.select(sa.func.max(authors.c.id)).where(authors.c.mark.in_(marks)).group_by(authors.c.mark)
        )
        query = sa.select(authors.c.mark, authors.c.submission).where(authors.c.id.in_(latest))
        with self.database.read() as connection:
            return {row.mark: row.submission for row in connection.execute(query)}

    def forget(self, before: float) -> None:
        """Delete the calls, the marks and the usage by minute from before then. The usage by day stays."""
        for table in (calls, authors):
            self.database.change_in_turns(table.delete(), table.c.at < before)
        minutes, start = usage_sums.c.span == _SPANS["minute"], usage_sums.c.start
        with self.database.read() as connection:
            old = connection.scalars(sa.select(start).where(minutes, start < before).distinct()).all()
        delete = usage_sums.delete().where(minutes)
        self.database.write_in_turns(
            old, lambda connection, batch: connection.execute(delete.where(start.in_(batch)))
        )

    def _of(self, ids: Sequence[str], since: float) -> Iterator[sa.ColumnElement[bool]]:
        yield calls.c.submission.in_(ids) & (calls.c.at >= since)
        if self.route:
            yield sa.func.coalesce(calls.c.route, self.route) == self.route
        if not self.shared:
            yield ~calls.c.shared


class Usage(NamedTuple):
    """The sums of the requests that ended alike in one minute, or in one day by UTC."""

    start: int
    route: str
    model: str
    outcome: CountedOutcome
    requests: int
    metered: int
    """How many of the requests have their tokens in the sums. A provider's stream need not report any."""
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    seconds: float
    latencies: Counter[float]
    """How many requests took about so many seconds."""

    @property
    def tokens(self) -> tuple[int, int, int, int]:
        return self.prompt_tokens, self.completion_tokens, self.cached_tokens, self.cache_write_tokens


def record_usage(database: Database, exchanges: Sequence[Exchange]) -> None:
    sums: dict[tuple[Any, ...], list[float]] = defaultdict(lambda: [0] * 7)
    for each in exchanges:
        latency = round(math.log(max(each.seconds, 0.001), _BUCKET_RATIO))
        is_metered = each.prompt_tokens is not None or each.completion_tokens is not None
        tokens = each.prompt_tokens or 0, each.completion_tokens or 0
        amounts = (1, is_metered, *tokens, each.cached_tokens, each.cache_write_tokens, each.seconds)
        for span in _SPANS.values():
            key = (span, int(each.at // span * span), each.route, each.model, each.outcome, latency)
            sums[key] = [total + amount for total, amount in zip(sums[key], amounts, strict=True)]
    with database.write() as connection:
        add_to_sums(connection, usage_sums, sums)


def usage(
    database: Database, route: str | None = None, since: float = 0, per: Literal["minute", "day"] = "day"
) -> list[Usage]:
    """The usage of one route or of all, oldest first, from the minute or the day that `since` falls in."""
    span = _SPANS[per]
    query = usage_sums.select().where(
        usage_sums.c.span == span, usage_sums.c.start >= int(since // span * span)
    )
    if route:
        query = query.filter_by(route=route)
    with database.read() as connection:
        rows = connection.execute(query.order_by(*usage_sums.primary_key)).all()
    found = []
    for key, group in groupby(rows, attrgetter(*Usage._fields[:4])):
        buckets = list(group)
        sums = (sum(map(attrgetter(name), buckets)) for name in Usage._fields[4:-1])
        latencies = Counter({_BUCKET_RATIO**row.latency: row.requests for row in buckets})
        found.append(Usage._make([*key, *sums, latencies]))
    return found


def percentile(latencies: Counter[float], share: float) -> float | None:
    """The seconds within which this share of the requests ended, or None if there were none."""
    seconds = sorted(latencies)
    ended = zip(seconds, accumulate(latencies[each] for each in seconds), strict=True)
    return next((each for each, count in ended if count >= share * latencies.total()), None)

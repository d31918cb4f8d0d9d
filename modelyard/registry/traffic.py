"""How each model has answered the gateway: what retirement and canaries are judged on."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import sqlalchemy as sa

from modelyard.registry.database import Database
from modelyard.registry.gateway_tables import authors, calls
from modelyard.registry.records import Status
from modelyard.registry.tables import submissions
from modelyard.registry.vote_tables import thumbs

Form = Literal["kept", "broken", "json", "text", "empty", "refused"]
"""Whether a reply kept or broke its request's format or tools, or else what it was without being asked."""


class Call(NamedTuple):
    """One request to one endpoint. A full queue is not recorded, nor is a refusal unless the alias has a canary."""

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
    """Whether it stood in for a call that went wrong, and so is no random sample of the traffic."""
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
    """A reply's id, or a digest that a later turn of its conversation will give again, with the reply's model."""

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
    """Also read the failures that other models shared."""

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
        """The 90th percentile latency of the latest 10,000 answers, of which there must be one."""
        answers = sa.select(calls.c.seconds).where(*self._of([id], since), ~calls.c.failed)
        with self.database.read() as connection:
            seconds = sorted(connection.scalars(answers.order_by(calls.c.at.desc()).limit(10_000)))
        return float(seconds[math.ceil(0.9 * len(seconds)) - 1])

    def calls(self, ids: Sequence[str], since: float) -> list[Call]:
        """These models' calls in the order in which they were recorded, so a later list only adds to it."""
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
        """The model that last left each of these marks."""
        latest = (
            sa.select(sa.func.max(authors.c.id)).where(authors.c.mark.in_(marks)).group_by(authors.c.mark)
        )
        query = sa.select(authors.c.mark, authors.c.submission).where(authors.c.id.in_(latest))
        with self.database.read() as connection:
            return {row.mark: row.submission for row in connection.execute(query)}

    def forget(self, before: float) -> None:
        with self.database.write() as connection:
            for table in (calls, authors):
                connection.execute(table.delete().where(table.c.at < before))

    def _of(self, ids: Sequence[str], since: float) -> Iterator[sa.ColumnElement[bool]]:
        yield calls.c.submission.in_(ids) & (calls.c.at >= since)
        if self.route:
            yield sa.func.coalesce(calls.c.route, self.route) == self.route
        if not self.shared:
            yield ~calls.c.shared

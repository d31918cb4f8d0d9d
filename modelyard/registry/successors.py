"""Each version's latest trial as a shadow, with the takeover that may follow, and its replies beside the incumbent's.

The gateway records a `ShadowCall` for each comparison. A review then adds the calls to the trial's evidence, so that
judging a takeover costs the same however long it has served.
"""

import statistics
import time
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from modelyard.core.errors import ConflictError
from modelyard.registry.database import Database
from modelyard.registry.records import Successor
from modelyard.registry.tables import aliases, promotions, requests, shadow_calls, submissions, successors

Novelty = Literal["new", "trained", "repeat"]
"""A request is new if the shadow was not trained on it, and has not been sent it before."""
_LATENCY_SAMPLE = 10_000
_IDS_IN_A_QUERY = 1000
_SUCCESSORS = sa.select(*successors.c[tuple(each.name for each in fields(Successor))])


class ShadowCall(NamedTuple):
    shadow: str
    reply_id: str
    """The id of the reply that the client got."""
    fingerprint: str
    texts: dict[str, Any] | None
    """For a logged disagreement: the `messages`, the `incumbent`'s and the `shadow`'s replies, and any `error`."""
    incumbent_seconds: float
    shadow_seconds: float | None
    """None if the shadow gave no reply."""
    agrees: bool
    at: float
    confidence: float | None = 1
    """None if a cascade would defer the request whatever its threshold. Without a cascade, it is 1."""
    weight: float = 1
    """Less than 1 if such requests are compared more often than others are, and 0 if it is no evidence.

    After a takeover, 0 marks an audit that failed if the reply was `local`, and otherwise an unproven `context`.
    """
    context: str | None = None
    """A hash of the request's system prompt and tools."""
    serving: bool = False
    """Whether the shadow had taken over."""
    local: bool = False
    """Whether the client got a successor's reply: this one's if it was `serving`, or else its predecessor's."""


def find(connection: sa.Connection, ids: Collection[str]) -> dict[str, Successor]:
    rows = connection.execute(_SUCCESSORS.where(successors.c.id.in_(ids))).mappings() if ids else ()
    return {row["id"]: Successor(**row) for row in rows}


def begin(connection: sa.Connection, id: str, terms: dict[str, Any]) -> None:
    """Start a version's trial, in place of any earlier one."""
    connection.execute(successors.delete().filter_by(id=id))
    connection.execute(successors.insert().values(asdict(Successor(id, time.time(), **terms))))


def change(connection: sa.Connection, id: str, **values: Any) -> None:
    connection.execute(successors.update().filter_by(id=id).values(values))


def of_alias(database: Database, name: str) -> dict[str, Successor]:
    """The versions of an alias that have been its shadow, the latest last."""
    versions = sa.select(submissions.c.id).filter_by(name=name)
    query = _SUCCESSORS.where(successors.c.id.in_(versions)).order_by(successors.c.since)
    with database.read() as connection:
        return {row["id"]: Successor(**row) for row in connection.execute(query).mappings()}


def record(database: Database, calls: Sequence[ShadowCall]) -> None:
    with database.write() as connection:
        connection.execute(shadow_calls.insert(), [call._asdict() for call in calls])


def version(database: Database) -> str:
    """A token that changes whenever calls are reviewed, accuracy is measured or an alias changes."""
    reviewed = sa.select(sa.func.max(shadow_calls.c.number)).where(shadow_calls.c.novelty.is_not(None))
    latest = sa.select(sa.func.max(promotions.c.id)), sa.select(sa.func.max(successors.c.measured_at))
    with database.read() as connection:
        return str([connection.scalar(query) for query in (reviewed, *latest)])


def expire(database: Database, before: float) -> None:
    """Delete old shadow calls, except those of a running shadow, which tell which of its requests are new.

    A call also loses its text once the request log no longer has its request.
    """
    running = sa.exists().where(aliases.c.shadow == shadow_calls.c.shadow)
    logged = sa.exists().where(requests.c.id == shadow_calls.c.reply_id)
    database.change_in_turns(shadow_calls.delete(), (shadow_calls.c.at < before) & ~running)
    database.change_in_turns(
        shadow_calls.update().values(texts=None), shadow_calls.c.texts.is_not(None) & ~logged
    )


def disagreements_on(database: Database, reply_ids: Sequence[str]) -> dict[str, ShadowCall]:
    """The latest disagreement on each of these replies, where its text is kept."""
    query = sa.select(*shadow_calls.c[ShadowCall._fields]).filter_by(agrees=False)
    query = query.where(shadow_calls.c.texts.is_not(None)).order_by(shadow_calls.c.number)
    with database.read() as connection:
        return {
            row.reply_id: ShadowCall._make(row)
            for start in range(0, len(reply_ids), _IDS_IN_A_QUERY)
            for row in connection.execute(
                query.where(shadow_calls.c.reply_id.in_(reply_ids[start : start + _IDS_IN_A_QUERY]))
            )
        }


def served_agreement(database: Database, ids: Collection[str], seconds: int) -> dict[int, float]:
    """How often the replies that clients got agreed while these successors served, for each span of `seconds`."""
    serving, local, agrees = shadow_calls.c["serving", "local", "agrees"]
    return _agreement(database, ids, seconds, serving, local & ~agrees)


def shadow_agreement(database: Database, ids: Collection[str], seconds: int) -> dict[int, float]:
    """How often these successors agreed while they were shadows, whatever their confidence, for each span."""
    return _agreement(database, ids, seconds, ~shadow_calls.c.serving, ~shadow_calls.c.agrees)


def _agreement(
    database: Database,
    ids: Collection[str],
    seconds: int,
    is_counted: sa.ColumnElement[bool],
    is_wrong: sa.ColumnElement[bool],
) -> dict[int, float]:
    weight, spans = shadow_calls.c.weight, shadow_calls.c.at / seconds
    with database.read() as connection:
        # Casting to an integer rounds in PostgreSQL, and not every build of SQLite has `floor`.
        span = sa.func.floor(spans) if connection.dialect.name == "postgresql" else sa.cast(spans, sa.Integer)
        wrong = sa.func.sum(sa.case((is_wrong, weight), else_=0))
        query = sa.select(span.label("span"), wrong, sa.func.sum(weight)).group_by("span")
        query = query.where(shadow_calls.c.shadow.in_(ids), is_counted, weight > 0)
        return {int(at) * seconds: 1 - part / total for at, part, total in connection.execute(query)}


@dataclass(frozen=True)
class ShadowCalls:
    """The calls of one trial, and what is stored of them."""

    database: Database
    shadow: str
    since: float

    def stored(self, column: Literal["evidence", "accuracy"]) -> Any:
        with self.database.read() as connection:
            return connection.scalar(sa.select(successors.c[column]).filter_by(id=self.shadow))

    def store(self, novelties: dict[int, Novelty], **values: Any) -> None:
        """Mark calls as reviewed and change the trial's row in one step, so that each call counts exactly once."""
        with self.database.write() as connection:
            trial = successors.update().filter_by(id=self.shadow, since=self.since)
            marked = connection.execute(trial.values(values)).rowcount
            for novelty in set(novelties.values()):
                numbers = [number for number, each in novelties.items() if each == novelty]
                mark = shadow_calls.update().filter_by(novelty=None).where(shadow_calls.c.number.in_(numbers))
                marked += connection.execute(mark.values(novelty=novelty)).rowcount
            if marked != 1 + len(novelties):
                raise ConflictError(f"The trial of {self.shadow} has just changed.")

    def unreviewed(self, limit: int) -> dict[int, ShadowCall]:
        query = self._select(shadow_calls.c.number, *shadow_calls.c[ShadowCall._fields])
        query = query.where(shadow_calls.c.novelty.is_(None)).order_by(shadow_calls.c.at).limit(limit)
        with self.database.read() as connection:
            return {number: ShadowCall(*call) for number, *call in connection.execute(query)}

    def counted_among(self, fingerprints: Collection[str]) -> set[str]:
        query = self._select(shadow_calls.c.fingerprint).where(
            shadow_calls.c.fingerprint.in_(fingerprints), shadow_calls.c.novelty == "new"
        )
        with self.database.read() as connection:
            return set(connection.scalars(query))

    def latencies(self) -> dict[str, dict[str, float]]:
        """The median and 90th percentile seconds of both models, on the latest requests that both answered."""
        query = self._select(*shadow_calls.c["incumbent_seconds", "shadow_seconds"])
        query = query.where(shadow_calls.c.shadow_seconds.is_not(None)).order_by(shadow_calls.c.number.desc())
        with self.database.read() as connection:
            pairs = connection.execute(query.limit(_LATENCY_SAMPLE)).all()
        return {
            model: {
                "median": statistics.median(seconds),
                "p90": sorted(seconds)[(9 * len(seconds) - 1) // 10],
            }
            for model, seconds in zip(("incumbent", "shadow"), zip(*pairs, strict=True), strict=False)
        }

    def disagreements(self, limit: int) -> list[ShadowCall]:
        """The latest, of this trial or an earlier one. After a takeover, only replies that a client got count."""
        query = sa.select(*shadow_calls.c[ShadowCall._fields]).filter_by(shadow=self.shadow, agrees=False)
        query = query.where(shadow_calls.c.local | ~shadow_calls.c.serving).order_by(
            shadow_calls.c.number.desc()
        )
        with self.database.read() as connection:
            return list(map(ShadowCall._make, connection.execute(query.limit(limit))))

    def _select(self, *columns: Any) -> sa.Select[*tuple[Any, ...]]:
        return sa.select(*columns).where(
            shadow_calls.c.shadow == self.shadow, shadow_calls.c.at >= self.since
        )

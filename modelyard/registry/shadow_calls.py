"""What a shadow answered to its copies of an alias's requests. The gateway records them, and a sensor reviews them."""

import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from modelyard.registry.database import Database
from modelyard.registry.gateway_tables import requests, shadow_calls
from modelyard.registry.tables import aliases, promotions

Novelty = Literal["new", "trained", "repeat"]
"""A request is new if the shadow was not trained on it, and has not been sent it before."""
_LATENCY_SAMPLE = 10_000


class ShadowCall(NamedTuple):
    shadow: str
    reply_id: str
    """The id of the reply that the client got."""
    fingerprint: str
    texts: dict[str, Any] | None
    """The `messages`, and the replies of the `incumbent` and the `shadow` or its `error`, in a logged disagreement."""
    incumbent_seconds: float
    shadow_seconds: float | None
    """None if the shadow failed."""
    agrees: bool
    at: float


class Tally(NamedTuple):
    agreed: int
    disagreed: int


class Tallies(NamedTuple):
    traffic: Tally
    """Every reviewed call, repeats included."""
    new: Tally
    trained: int
    failed: int
    unreviewed: int


def record(database: Database, calls: Sequence[ShadowCall]) -> None:
    with database.write() as connection:
        connection.execute(shadow_calls.insert(), [call._asdict() for call in calls])


def version(database: Database) -> str:
    """Changes with each review of a running shadow's calls, and with each move of an alias."""
    reviewed = sa.select(sa.func.max(shadow_calls.c.number)).where(shadow_calls.c.novelty.is_not(None))
    with database.read() as connection:
        return str((connection.scalar(reviewed), connection.scalar(sa.select(sa.func.max(promotions.c.id)))))


def expire(database: Database, before: float) -> None:
    """Delete older calls, but none of a running shadow, whose test must not forget an outcome.

    A call loses its text once the request log does not have that request.
    """
    running = sa.exists().where(aliases.c.shadow == shadow_calls.c.shadow)
    logged = sa.exists().where(requests.c.id == shadow_calls.c.reply_id)
    with database.write() as connection:
        connection.execute(shadow_calls.delete().where(shadow_calls.c.at < before, ~running))
        connection.execute(
            shadow_calls.update().where(shadow_calls.c.texts.is_not(None), ~logged).values(texts=None)
        )


@dataclass(frozen=True)
class ShadowCalls:
    """The calls of one shadow since it began."""

    database: Database
    shadow: str
    since: float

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

    def review(self, novelties: dict[int, Novelty]) -> None:
        with self.database.write() as connection:
            for number, novelty in novelties.items():
                change = shadow_calls.update().filter_by(number=number, novelty=None)
                connection.execute(change.values(novelty=novelty))

    def tallies(self) -> Tallies:
        novelty, agrees = shadow_calls.c["novelty", "agrees"]
        reviewed, new = novelty.is_not(None), novelty == "new"
        kinds = (
            *(reviewed & agrees, reviewed & ~agrees, new & agrees, new & ~agrees),
            *(novelty == "trained", reviewed & shadow_calls.c.shadow_seconds.is_(None), ~reviewed),
        )
        with self.database.read() as connection:
            counts = connection.execute(
                self._select(*(sa.func.count(sa.case((each, 1))) for each in kinds))
            ).one()
        return Tallies(Tally(*counts[:2]), Tally(*counts[2:4]), *counts[4:])

    def latencies(self) -> dict[str, dict[str, float]]:
        """The median and 90th percentile seconds of both models, on the latest requests that both answered."""
        query = self._select(*shadow_calls.c["incumbent_seconds", "shadow_seconds"])
        query = query.where(shadow_calls.c.shadow_seconds.is_not(None)).order_by(shadow_calls.c.at.desc())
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
        query = self._select(*shadow_calls.c[ShadowCall._fields]).where(~shadow_calls.c.agrees)
        with self.database.read() as connection:
            return list(
                map(
                    ShadowCall._make,
                    connection.execute(query.order_by(shadow_calls.c.at.desc()).limit(limit)),
                )
            )

    def _select(self, *columns: Any) -> sa.Select[*tuple[Any, ...]]:
        return sa.select(*columns).where(
            shadow_calls.c.shadow == self.shadow, shadow_calls.c.at >= self.since
        )

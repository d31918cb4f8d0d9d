"""The one way into the `votes` table: applies the voter cap and keeps the tallies true."""

import hashlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal, NamedTuple, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from modelyard.chat.messages import Message, message_text
from modelyard.registry.records import Source
from modelyard.registry.tables import submissions
from modelyard.registry.vote_tables import battles, tallies, votes

Winner = Literal["a", "b", "tie"]
_Pair = tuple[str, str, float]
_Item = TypeVar("_Item")
_BATCH = 10_000


@dataclass(frozen=True)
class Battle:
    """What a voter was shown. The text is None where it was not kept."""

    id: str
    messages: list[Message] | None
    reply_a: str | None
    reply_b: str | None

    @property
    def offers_a_choice(self) -> bool:
        replies = {(reply or "").strip() for reply in (self.reply_a, self.reply_b)}
        last = self.messages[-1] if self.messages else None
        asked = last and last["role"] in ("user", "tool") and message_text(last).strip()
        return bool(asked) and len(replies - {""}) == 2


class Ballot(NamedTuple):
    model_a: str
    model_b: str
    winner: Winner
    voter: str | None = None
    battle: Battle | None = None


@lru_cache(maxsize=4096)
def pseudonym(voter: str) -> str:
    """A hash that tells voters apart, so that their names need not be stored."""
    return hashlib.sha256(voter.encode(errors="backslashreplace")).hexdigest()[:20]


def store_battles(connection: sa.Connection, arena: str, shown: Sequence[tuple[str, str, Battle]]) -> None:
    for batch in _batches(shown):
        rows = [{"model_a": a, "model_b": b, **vars(battle)} for a, b, battle in batch]
        connection.execute(battles.insert().values(arena=arena, at=time.time()), rows)


def store_ballots(
    connection: sa.Connection, arena: str, source: Source, ballots: Sequence[Ballot], voter_cap: int | None
) -> int:
    """Store votes, and return how many counted. Their battles must be stored already."""
    changed_at = _changed_at(connection, {name for ballot in ballots for name in ballot[:2]})
    cast_by = cache(lambda voter: _cast_by(connection, arena, source, voter))
    sums: defaultdict[_Pair, list[int]] = defaultdict(lambda: [0, 0, 0])
    shared = {"arena": arena, "source": source, "at": time.time()}
    for batch in _batches(ballots):
        rows = []
        for a, b, winner, name, battle in batch:
            period = max(changed_at[a], changed_at[b])
            pair = (a, b, period) if a < b else (b, a, period)
            voter = None if name is None else pseudonym(name)
            counted = True
            if voter and voter_cap:
                cast_by(voter)[pair] += 1
                counted = cast_by(voter)[pair] <= voter_cap
            if counted:
                sums[pair][2 if winner == "tie" else (winner == "a") != (a < b)] += 1
            if not (voter or battle):
                continue  # the tally is all that there is to know of it
            rows.append(
                {
                    **shared,
                    "model_a": a,
                    "model_b": b,
                    "winner": winner,
                    "voter": voter,
                    "battle": battle and battle.id,
                    "counted": counted,
                    "is_preference": bool(counted and winner != "tie" and battle and battle.offers_a_choice),
                    "period": period,
                }
            )
        if rows:
            connection.execute(votes.insert(), rows)
    _add_to_tallies(connection, arena, source, sums)
    return sum(map(sum, sums.values()))


def _changed_at(connection: sa.Connection, names: set[str]) -> dict[str, float]:
    found = dict.fromkeys(names, 0.0)
    for batch in _batches(list(names)):
        query = sa.select(submissions.c.id, submissions.c.changed_at).where(submissions.c.id.in_(batch))
        found.update(connection.execute(query).all())
    return found


def _cast_by(connection: sa.Connection, arena: str, source: Source, voter: str) -> Counter[_Pair]:
    # The arena is checked here, not in SQL, so that the planner has only the voter's index to choose.
    columns = votes.c["arena", "source", "model_a", "model_b", "period"]
    rows = connection.execute(sa.select(*columns).where(votes.c.voter == voter, votes.c.counted))
    return Counter(
        (min(a, b), max(a, b), period) for *where, a, b, period in rows if where == [arena, source]
    )


def _add_to_tallies(
    connection: sa.Connection, arena: str, source: Source, sums: dict[_Pair, list[int]]
) -> None:
    counts = ("wins_a", "wins_b", "ties")
    insert = (postgresql.insert if connection.dialect.name == "postgresql" else sqlite.insert)(tallies)
    upsert = insert.on_conflict_do_update(
        index_elements=list(tallies.primary_key),
        set_={name: tallies.c[name] + insert.excluded[name] for name in counts},
    )
    names = tallies.c.keys()
    for batch in _batches(sorted(sums)):
        rows = [dict(zip(names, (arena, source, *pair, *sums[pair]), strict=True)) for pair in batch]
        connection.execute(upsert, rows)


def _batches(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))

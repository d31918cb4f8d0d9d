"""Battles, votes and thumbs, and the queries that ratings, retirement and preference datasets rest on.

Every vote is stored by `_store_ballots`, which applies the voter cap and updates the tallies in the same transaction.
What a method stores is on disk when it returns.
"""

import hashlib
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import sqlalchemy as sa

from modelyard.chat.messages import Message, message_text
from modelyard.core.errors import InputError, NotFoundError
from modelyard.registry import pictures
from modelyard.registry.database import Database, add_to_sums
from modelyard.registry.records import Source, Status, Submission
from modelyard.registry.tables import battles, submissions, tallies, thumbs, vote_imports, votes

Winner = Literal["a", "b", "tie"]
Tally = tuple[str, str, int, int, int]
"""Two models, the wins of each, and their ties."""
Wins = Counter[tuple[str, str]]
"""Decisive votes, by winner and loser."""
Voters = dict[str, tuple[int, int]]
"""A model's wins and losses in the votes of each named voter."""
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
        asked = (
            last
            and last["role"] in ("user", "tool")
            and (message_text(last).strip() or pictures.urls_in([last]))
        )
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


def _store_battles(connection: sa.Connection, arena: str, shown: Sequence[tuple[str, str, Battle]]) -> None:
    for batch in _batches(shown):
        rows = [
            {
                "model_a": a,
                "model_b": b,
                **vars(battle),
                "messages": pictures.store(connection, battle.messages),
            }
            for a, b, battle in batch
        ]
        connection.execute(battles.insert().values(arena=arena, at=time.time()), rows)
        for row in rows:
            pictures.link(connection, row["messages"], battle=row["id"])


def _store_ballots(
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
                continue  # with no voter and no text, the tally says everything about this vote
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
    for batch in _batches(sorted(sums)):
        add_to_sums(connection, tallies, {(arena, source, *pair): sums[pair] for pair in batch})


def _batches(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    return (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))


@dataclass(frozen=True)
class VoteReceipt:
    model_a: str
    model_b: str
    winner: Winner
    """The battle's first vote, which is the one that is kept."""
    counted: bool
    """Whether this vote is in the ratings. It is not if it is beyond the voter's cap, or another came first."""
    repeat: bool = False
    """Whether the battle had a vote already, so that nothing changed."""


class ImportedFile(NamedTuple):
    filename: str
    rows: int
    fingerprint: str
    identities: bytes | None


@dataclass(frozen=True)
class Import:
    """An import's transaction. Checking and storing in the same one stops two imports of a file from both adding it."""

    connection: sa.Connection
    arena: str
    source: Source
    voter_cap: int | None

    def models(self) -> set[str]:
        """The names that the arena knows already."""
        columns = (tallies.c.model_a, tallies.c.model_b, submissions.c.id)
        named = (sa.select(each).filter_by(arena=self.arena) for each in columns)
        return set(self.connection.scalars(sa.union(*named)))

    def earlier_files(self) -> Iterator[ImportedFile]:
        query = sa.select(*vote_imports.c[ImportedFile._fields]).filter_by(
            arena=self.arena, source=self.source
        )
        return map(ImportedFile._make, self.connection.execute(query))

    def add(self, ballots: Sequence[Ballot]) -> int:
        shown = [(a, b, battle) for a, b, _, _, battle in ballots if battle]
        _store_battles(self.connection, self.arena, shown)
        return _store_ballots(self.connection, self.arena, self.source, ballots, self.voter_cap)

    def remember(self, file: ImportedFile) -> None:
        where = {"arena": self.arena, "source": self.source, "at": time.time()}
        self.connection.execute(vote_imports.insert().values(where | file._asdict()))


class Votes:
    def __init__(self, database: Database, voter_cap: Callable[[str], int | None] = lambda _: None) -> None:
        self.database = database
        self._voter_cap = voter_cap

    def open_battle(
        self,
        arena: str,
        model_a: str,
        model_b: str,
        messages: list[Message] | None = None,
        reply_a: str | None = None,
        reply_b: str | None = None,
    ) -> str:
        """Store a battle and return its id. The id cannot be guessed, so anyone who has it may vote."""
        if model_a == model_b:
            raise InputError(f"A battle needs two different models, and both are {model_a}.")
        battle = Battle(secrets.token_hex(16), messages, reply_a, reply_b)
        with self.database.write() as connection:
            _store_battles(connection, arena, [(model_a, model_b, battle)])
        return battle.id

    def vote(self, battle_id: str, winner: Winner, voter: str, *, source: Source = "people") -> VoteReceipt:
        if winner not in get_args(Winner):
            raise InputError(f"The winner must be 'a', 'b' or 'tie', got {winner!r:.80}.")
        with self.database.write() as connection:
            query = battles.select().where(battles.c.id == battle_id)
            row = connection.execute(query).first() if battle_id.isalnum() else None
            if row is None:
                raise NotFoundError(f"There is no battle {battle_id!r:.80}. Start a new one.")
            if first := connection.execute(votes.select().where(votes.c.battle == row.id)).first():
                same = (first.winner, first.voter) == (winner, pseudonym(voter))
                return VoteReceipt(
                    row.model_a, row.model_b, first.winner, same and first.counted, repeat=True
                )
            battle = Battle(row.id, row.messages, row.reply_a, row.reply_b)
            ballot = Ballot(row.model_a, row.model_b, winner, voter, battle)
            cap = self._voter_cap(row.arena) if source == "people" else None
            counted = _store_ballots(connection, row.arena, source, [ballot], cap)
        return VoteReceipt(row.model_a, row.model_b, winner, bool(counted))

    def add(self, arena: str, ballots: Sequence[Ballot], *, source: Source = "people") -> int:
        """Store votes that were cast elsewhere: all of them, or none. Returns how many counted."""
        with self.importing(arena, source) as transaction:
            return transaction.add(ballots)

    @contextmanager
    def importing(self, arena: str, source: Source) -> Iterator["Import"]:
        cap = self._voter_cap(arena) if source == "people" else None
        with self.database.write() as connection:
            yield Import(connection, arena, source, cap)

    def thumb(
        self,
        reply_id: str,
        model: str,
        arena: str | None,
        up: bool,
        comment: str | None,
        voter: str,
        messages: list[Message] | None = None,
        reply: str | None = None,
    ) -> bool:
        """Store a reply's thumb in place of any earlier one, and return whether its chat is stored too.

        A chat or a proposed correction that came with the earlier thumb is kept. So is its comment, if this is the
        same thumb again and `comment` is None.
        """
        values: dict[str, Any] = {"model": model, "arena": arena, "up": up, "voter": pseudonym(voter)}
        replace = thumbs.delete().filter_by(reply_id=reply_id).returning(thumbs)
        with self.database.write() as connection:
            if earlier := connection.execute(replace).first():
                values["proposal"] = earlier.proposal
                if comment is None and earlier.up == up:
                    comment = earlier.comment
                if earlier.reply is not None:
                    messages, reply = earlier.messages, earlier.reply
            messages = pictures.store(connection, messages)
            text = {"comment": comment or None, "messages": messages, "reply": reply}
            connection.execute(thumbs.insert().values(reply_id=reply_id, at=time.time(), **values, **text))
            pictures.link(connection, messages, thumb=reply_id)
        return reply is not None

    def voted_battle(self, id: str) -> Battle | None:
        """A battle, if it has a vote."""
        query = (
            sa.select(*battles.c["id", "messages", "reply_a", "reply_b"])
            .join(votes)
            .where(battles.c.id == id)
        )
        with self.database.read() as connection:
            row = connection.execute(query).first()
        return Battle(*row) if row else None

    def thumbs_of(self, model: str, limit: int) -> list[dict[str, Any]]:
        query = thumbs.select().where(thumbs.c.model == model).order_by(thumbs.c.at.desc()).limit(limit)
        with self.database.read() as connection:
            return [row._asdict() for row in connection.execute(query)]

    def thumb_counts(self) -> dict[tuple[str, bool], int]:
        """How many thumbs there are, by model and by whether they are up."""
        query = sa.select(thumbs.c.model, thumbs.c.up, sa.func.count()).group_by(thumbs.c.model, thumbs.c.up)
        with self.database.read() as connection:
            return {(model, up): count for model, up, count in connection.execute(query)}

    def forget_unvoted(self, before: float) -> None:
        """Delete the battles, and so their text, that were opened before then and never got a vote."""
        voted = sa.exists().where(votes.c.battle == battles.c.id)
        self.database.change_in_turns(battles.delete(), (battles.c.at < before) & ~voted)
        pictures.delete_unused(self.database)


def arenas(database: Database) -> list[str]:
    """The arenas that have a submission or a vote."""
    with database.read() as connection:
        named = sa.union(sa.select(submissions.c.arena), sa.select(tallies.c.arena).distinct())
        return sorted(filter(None, connection.scalars(named)))


def vote_counts(database: Database) -> dict[str, int]:
    counted = sa.func.sum(tallies.c.wins_a + tallies.c.wins_b + tallies.c.ties)
    with database.read() as connection:
        votes = dict(
            connection.execute(sa.select(tallies.c.source, counted).group_by(tallies.c.source)).all()
        )
        ups = dict(connection.execute(sa.select(thumbs.c.up, sa.func.count()).group_by(thumbs.c.up)).all())
    return {
        "people": int(votes.get("people", 0)),
        "model_labelled": int(votes.get("model", 0)),
        "thumbs_up": ups.get(True, 0),
        "thumbs_down": ups.get(False, 0),
    }


def read_tallies(database: Database, arena: str, source: Source, *, deployed: bool = False) -> list[Tally]:
    """An arena's tallies. With `deployed`, only those of pairs that hold a deployed model."""
    columns = tallies.c["model_a", "model_b", "wins_a", "wins_b", "ties"]
    query = sa.select(*columns).filter_by(arena=arena, source=source)
    if deployed:
        query = query.where(tallies.c.model_a.in_(_deployed(arena)) | tallies.c.model_b.in_(_deployed(arena)))
    with database.read() as connection:
        # The garbage collector soon stops tracking plain tuples, unlike SQLAlchemy's rows.
        return list(map(tuple, connection.execute(query)))


def fresh_wins(database: Database, arena: str, source: Source, live: Sequence[Submission]) -> Wins:
    """The votes between these models that were cast since both were last deployed."""
    since = {submission.id: submission.changed_at for submission in live}
    columns = tallies.c["model_a", "model_b", "wins_a", "wins_b", "period"]
    query = sa.select(*columns).filter_by(arena=arena, source=source)
    wins: Wins = Counter()
    with database.read() as connection:
        rows = connection.execute(query.where(tallies.c.model_a.in_(_deployed(arena))))
        for a, b, wins_a, wins_b, period in rows:
            if a in since and b in since and period >= max(since[a], since[b]):
                wins[a, b] += wins_a
                wins[b, a] += wins_b
    return wins


def fresh_voters(
    database: Database, arena: str, source: Source, model: Submission, rivals: Sequence[Submission]
) -> Voters:
    """Who cast the votes that `fresh_wins` has between a model and these rivals."""
    since = {rival.id: max(rival.changed_at, model.changed_at) for rival in rivals}
    columns = (votes.c.model_a, votes.c.model_b, votes.c.winner, votes.c.period, votes.c.voter)
    query = (
        sa.select(*columns, sa.func.count())
        .filter_by(arena=arena, source=source, counted=True)
        .where((votes.c.model_a == model.id) | (votes.c.model_b == model.id), votes.c.winner != "tie")
        .group_by(*columns)
    )
    voters: Voters = {}
    with database.read() as connection:
        for a, b, winner, period, voter, count in connection.execute(query):
            side, rival = ("a", b) if a == model.id else ("b", a)
            if voter and rival in since and period >= since[rival]:
                wins, losses = voters.get(voter, (0, 0))
                voters[voter] = (wins + count, losses) if winner == side else (wins, losses + count)
    return voters


def voters_by_pair(
    database: Database, arena: str, source: Source, live: Sequence[Submission]
) -> Iterator[tuple[frozenset[str], str]]:
    """Each vote between these models since both were last deployed, as its pair and its voter."""
    since = {submission.id: submission.changed_at for submission in live}
    query = sa.select(*votes.c["model_a", "model_b", "voter", "period"]).filter_by(arena=arena, source=source)
    with database.read() as connection:
        for a, b, voter, period in connection.execute(query):
            if a in since and b in since and period >= max(since[a], since[b]):
                yield frozenset((a, b)), voter


def preferences(
    database: Database, arena: str, source: Source, up_to: int | None
) -> Iterator[tuple[Winner, list[Message], str, str]]:
    """The winner, the chat and both replies of each vote that can be trained on, oldest first."""
    columns = (votes.c.winner, battles.c.messages, battles.c.reply_a, battles.c.reply_b)
    query = sa.select(*columns).join_from(votes, battles).where(_usable(arena, source)).order_by(votes.c.id)
    if up_to is not None:
        query = query.where(votes.c.id <= up_to)
    with database.read() as connection:
        yield from connection.execute(query.execution_options(yield_per=1000))


def last_vote(database: Database, arena: str, source: Source) -> int:
    """The number of the latest vote in the dataset, or 0. It changes exactly when the dataset does."""
    with database.read() as connection:
        return connection.scalar(sa.select(sa.func.max(votes.c.id)).where(_usable(arena, source))) or 0


def count_preferences(database: Database, arena: str, source: Source, after: int = 0) -> int:
    query = sa.select(sa.func.count()).where(_usable(arena, source), votes.c.id > after)
    with database.read() as connection:
        return connection.scalar(query) or 0


def _usable(arena: str, source: Source) -> sa.ColumnElement[bool]:
    """Selects the counted, decisive votes between two different replies whose text was kept."""
    return sa.and_(votes.c.arena == arena, votes.c.source == source, votes.c.is_preference)


def _deployed(arena: str) -> sa.Select[str]:
    return sa.select(submissions.c.id).filter_by(arena=arena, status=Status.DEPLOYED)

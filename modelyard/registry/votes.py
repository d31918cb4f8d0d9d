"""Battles, votes and thumbs. What a method stores is on disk when it returns."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import sqlalchemy as sa

from modelyard.chat.messages import Message
from modelyard.core.errors import InputError, NotFoundError
from modelyard.registry.ballots import Ballot, Battle, Winner, pseudonym, store_ballots, store_battles
from modelyard.registry.database import Database
from modelyard.registry.records import Source
from modelyard.registry.vote_tables import battles, thumbs, votes


@dataclass(frozen=True)
class VoteReceipt:
    model_a: str
    model_b: str
    winner: Winner
    """The vote that stands, which is the first."""
    counted: bool
    """Whether this vote is in the ratings. It is not if it is beyond the voter's cap, or another came first."""
    repeat: bool = False
    """Whether the battle had a vote already, so that nothing changed."""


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
        """Store a battle and return its id. That cannot be guessed, so knowing it is the right to vote."""
        if model_a == model_b:
            raise InputError(f"A battle needs two different models, and both are {model_a}.")
        battle = Battle(secrets.token_hex(16), messages, reply_a, reply_b)
        with self.database.write() as connection:
            store_battles(connection, arena, [(model_a, model_b, battle)])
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
            counted = store_ballots(connection, row.arena, source, [ballot], cap)
        return VoteReceipt(row.model_a, row.model_b, winner, bool(counted))

    def add(self, arena: str, ballots: Sequence[Ballot], *, source: Source = "people") -> int:
        """Store votes that were cast elsewhere: all of them, or none. Returns how many counted."""
        with self.database.write() as connection:
            return self.add_within(connection, arena, ballots, source)

    def add_within(
        self, connection: sa.Connection, arena: str, ballots: Sequence[Ballot], source: Source
    ) -> int:
        """`add`, as part of the caller's transaction."""
        store_battles(connection, arena, [(a, b, battle) for a, b, _, _, battle in ballots if battle])
        cap = self._voter_cap(arena) if source == "people" else None
        return store_ballots(connection, arena, source, ballots, cap)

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
        """Store a reply's thumb in place of any that it had, and return whether its chat is stored too.

        A chat or a proposed correction that an earlier thumb stored stays.
        """
        values: dict[str, Any] = {"model": model, "arena": arena, "up": up, "voter": pseudonym(voter)}
        replace = thumbs.delete().filter_by(reply_id=reply_id).returning(thumbs)
        with self.database.write() as connection:
            if earlier := connection.execute(replace).first():
                values["proposal"] = earlier.proposal
                if earlier.reply is not None:
                    messages, reply = earlier.messages, earlier.reply
            text = {"comment": comment or None, "messages": messages, "reply": reply}
            connection.execute(thumbs.insert().values(reply_id=reply_id, at=time.time(), **values, **text))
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

    def forget_unvoted(self, before: float) -> int:
        """Delete the battles, and so their text, that were opened before then and never got a vote."""
        voted = sa.exists().where(votes.c.battle == battles.c.id)
        with self.database.write() as connection:
            return connection.execute(battles.delete().where(battles.c.at < before, ~voted)).rowcount

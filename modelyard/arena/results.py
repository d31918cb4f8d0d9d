"""Who has beaten whom, read from the tallies."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import sqlalchemy as sa
from numpy.typing import NDArray

from modelyard.registry.database import Database
from modelyard.registry.records import Source, Status, Submission
from modelyard.registry.tables import submissions
from modelyard.registry.vote_tables import tallies, votes

Floats = NDArray[np.float64]
Indexes = NDArray[np.intp]
Tally = tuple[str, str, int, int, int]
"""Two models, the wins of each, and their ties."""
Wins = Counter[tuple[str, str]]
"""Decisive votes, by winner and loser."""
Voters = dict[str, tuple[int, int]]
"""A model's wins and losses in the votes of each named voter."""


@dataclass(frozen=True)
class Results:
    """Votes as arrays. Each pair stands twice: `model` has these `wins` and `losses` against `rival`."""

    names: list[str]
    model: Indexes
    rival: Indexes
    wins: Floats
    losses: Floats
    ties: Floats

    @classmethod
    def of(cls, rows: Sequence[Tally], first: Iterable[str] = ()) -> "Results":
        """Gather tallies, which may repeat a pair. The names start with `first`, which need no votes."""
        places = {name: place for place, name in enumerate(dict.fromkeys(first))}
        a = np.array([places.setdefault(row[0], len(places)) for row in rows], np.intp)
        b = np.array([places.setdefault(row[1], len(places)) for row in rows], np.intp)
        wins_a, wins_b, ties = (np.array([row[column] for row in rows], float) for column in (2, 3, 4))
        sides = ((a, b), (b, a), (wins_a, wins_b), (wins_b, wins_a), (ties, ties))
        return cls(list(places), *map(np.concatenate, sides))

    def per_model(self, values: Floats) -> Floats:
        return np.bincount(self.model, values, len(self.names)).astype(float, copy=False)


def read_tallies(database: Database, arena: str, source: Source, *, deployed: bool = False) -> list[Tally]:
    """An arena's tallies. With `deployed`, only those of pairs that hold a deployed model."""
    columns = tallies.c["model_a", "model_b", "wins_a", "wins_b", "ties"]
    query = sa.select(*columns).filter_by(arena=arena, source=source)
    if deployed:
        query = query.where(tallies.c.model_a.in_(_deployed(arena)) | tallies.c.model_b.in_(_deployed(arena)))
    with database.read() as connection:
        # Plain tuples, unlike rows, soon drop out of the garbage collector's sight.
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


def describe_voters(voters: Voters, total: int) -> str:
    """How many voters cast these `total` votes."""
    if not voters:
        return "from voters who are not named"
    unnamed = total - sum(map(sum, voters.values()))
    return f"from {len(voters)} voter{'s' * (len(voters) != 1)}" + (
        f" ({unnamed} votes name none)" if unnamed > 0 else ""
    )


def _deployed(arena: str) -> sa.Select[str]:
    return sa.select(submissions.c.id).filter_by(arena=arena, status=Status.DEPLOYED)

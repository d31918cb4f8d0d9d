"""Who has beaten whom, as arrays for the ratings."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from modelyard.registry.votes import Tally, Voters

Floats = NDArray[np.float64]
Indexes = NDArray[np.intp]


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


def describe_voters(voters: Voters, total: int) -> str:
    """How many voters cast these `total` votes."""
    if not voters:
        return "from voters who are not named"
    unnamed = total - sum(map(sum, voters.values()))
    return f"from {len(voters)} voter{'s' * (len(voters) != 1)}" + (
        f" ({unnamed} votes name none)" if unnamed > 0 else ""
    )

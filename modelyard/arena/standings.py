"""How an arena's deployed models stand: what traffic shares and pairing need, and cheap to refresh."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from modelyard.arena.ratings import AVERAGE_RATING, POINTS_PER_LOG_ODDS, Likelihood, fit
from modelyard.arena.results import Results
from modelyard.registry.database import Database
from modelyard.registry.records import Source, Status
from modelyard.registry.submissions import Submissions
from modelyard.registry.votes import Tally, read_tallies

# Firmer than the leaderboard's prior, so that the first few votes do not swing the traffic.
_PRIOR_TIES = 2.0


@dataclass(frozen=True)
class Standing:
    rating: float = AVERAGE_RATING
    deviation: float = POINTS_PER_LOG_ODDS * (4 / _PRIOR_TIES) ** 0.5
    """The rating's standard error, were its rivals' ratings known."""
    battles: int = 0


@dataclass(frozen=True)
class Standings:
    models: Mapping[str, Standing] = field(default_factory=dict)
    """Each model's standing, the longest-serving first."""

    @classmethod
    def from_tallies(cls, tallies: Sequence[Tally], ids: Sequence[str]) -> "Standings":
        results = Results.of(tallies, ids)
        likelihood = Likelihood(results, _PRIOR_TIES)
        strengths = fit(likelihood)
        ratings = AVERAGE_RATING + POINTS_PER_LOG_ODDS * strengths
        deviations = POINTS_PER_LOG_ODDS / np.sqrt(likelihood.curvature(strengths)[0])
        battles = results.per_model(results.wins + results.losses + results.ties).astype(int)
        every_model = map(Standing, ratings.tolist(), deviations.tolist(), battles.tolist())
        return cls(dict(zip(ids, every_model, strict=False)))

    def of(self, id: str) -> Standing:
        """A model's standing. One that was deployed after these standings were taken is a newcomer."""
        return self.models.get(id) or Standing()

    def best(self, ids: Sequence[str]) -> str | None:
        """The model with the highest rating less its standard error, among those that have had a battle."""
        tried = [id for id in ids if self.of(id).battles]
        return max(tried, key=lambda id: self.of(id).rating - self.of(id).deviation, default=None)


def standings(database: Database, arena: str, *, source: Source = "people") -> Standings:
    deployed = sorted(
        Submissions(database).find(Status.DEPLOYED, arena=arena), key=lambda model: model.changed_at
    )
    tallies = read_tallies(database, arena, source, deployed=True)
    return Standings.from_tallies(tallies, [model.id for model in deployed])

"""From votes to Bradley-Terry ratings, and from ratings to traffic shares and the pairs for battles.

Strengths are fitted by Newton's method. A strength is in log-odds, a rating is a strength on the Elo scale, and a tie
counts as half a win.
"""

import math
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from modelyard.arena.config import ArenaSettings
from modelyard.core.errors import ConflictError
from modelyard.registry.database import Database
from modelyard.registry.records import Source, Status
from modelyard.registry.submissions import Submissions
from modelyard.registry.votes import Tally, Voters, read_tallies

Floats = NDArray[np.float64]
_Indexes = NDArray[np.intp]

AVERAGE_RATING = 1000.0
POINTS_PER_LOG_ODDS = 400 / math.log(10)
_LARGEST_DENSE_SYSTEM = 600
# The prior of the standings. It is firmer than the leaderboard's, so that a few votes do not swing the traffic.
_PRIOR_TIES = 2.0
_SPREAD_EVENLY = 0.05  # so that no model's errors and latency go unseen


@dataclass(frozen=True)
class Results:
    """Votes as arrays. `model` has these `wins` and `losses` against `rival`, and each pair appears both ways round."""

    names: list[str]
    model: _Indexes
    rival: _Indexes
    wins: Floats
    losses: Floats
    ties: Floats

    @classmethod
    def of(cls, rows: Sequence[Tally], first: Iterable[str] = ()) -> "Results":
        """Build the arrays from tallies, which may repeat a pair. The models in `first` lead, even without votes."""
        places = {name: place for place, name in enumerate(dict.fromkeys(first))}
        a = np.array([places.setdefault(row[0], len(places)) for row in rows], np.intp)
        b = np.array([places.setdefault(row[1], len(places)) for row in rows], np.intp)
        wins_a, wins_b, ties = (np.array([row[column] for row in rows], float) for column in (2, 3, 4))
        sides = ((a, b), (b, a), (wins_a, wins_b), (wins_b, wins_a), (ties, ties))
        return cls(list(places), *map(np.concatenate, sides))

    def per_model(self, values: Floats) -> Floats:
        return np.bincount(self.model, values, len(self.names)).astype(float, copy=False)


def describe_voters(voters: Voters, total: int) -> str:
    """Say how many voters cast these `total` votes."""
    if not voters:
        return "from voters who are not named"
    unnamed = total - sum(map(sum, voters.values()))
    return f"from {len(voters)} voter{'s' * (len(voters) != 1)}" + (
        f" ({unnamed} votes name none)" if unnamed > 0 else ""
    )


@dataclass(frozen=True)
class Likelihood:
    """The likelihood of the votes, and of `prior` ties between each model and an imaginary one of strength 0.

    Those ties keep the strength of an unbeaten, winless or never-compared model finite.
    """

    results: Results
    prior: float

    def loss(self, own: Floats, rivals: Floats) -> Floats:
        """Each model's negative log likelihood, were it at `own` while the others stay at `rivals`."""
        return self._vote_loss(own, rivals) + self._prior_loss(own)

    def total_loss(self, strengths: Floats) -> float:
        return float(self._vote_loss(strengths, strengths).sum() / 2 + self._prior_loss(strengths).sum())

    def slope(self, own: Floats, rivals: Floats) -> Floats:
        results = self.results
        expected = np.tanh(self._lead(own, rivals) / 2) * (results.wins + results.losses + results.ties)
        return (
            results.per_model(expected - results.wins + results.losses) + self.prior * np.tanh(own / 2)
        ) / 2

    def curvature(self, strengths: Floats) -> tuple[Floats, Floats]:
        """The Hessian: its diagonal, and for each pair the negated entry."""
        results = self.results
        pairs = _variance(self._lead(strengths, strengths)) * (results.wins + results.losses + results.ties)
        return results.per_model(pairs) + self.prior * _variance(strengths), pairs

    def _lead(self, own: Floats, rivals: Floats) -> Floats:
        return own[self.results.model] - rivals[self.results.rival]

    def _vote_loss(self, own: Floats, rivals: Floats) -> Floats:
        results, lead = self.results, self._lead(own, rivals)
        battles = results.wins + results.losses + results.ties
        return results.per_model(battles * _tie_loss(lead) - (results.wins - results.losses) * lead / 2)

    def _prior_loss(self, strengths: Floats) -> Floats:
        return self.prior * _tie_loss(strengths)


def fit(likelihood: Likelihood) -> Floats:
    strengths = np.zeros(len(likelihood.results.names))
    loss = likelihood.total_loss(strengths)
    for _ in range(200):
        slope = likelihood.slope(strengths, strengths)
        step = _solve(likelihood.results, *likelihood.curvature(strengths), slope)
        if slope @ step < 1e-7 + 1e-12 * loss:
            return strengths - step
        while (reached := likelihood.total_loss(strengths - step)) > loss:
            step /= 2
        strengths, loss = strengths - step, reached
    return strengths


def _solve(results: Results, diagonal: Floats, pairs: Floats, slope: Floats) -> Floats:
    size = len(diagonal)
    if size <= _LARGEST_DENSE_SYSTEM:
        between = np.bincount(results.model * size + results.rival, pairs, size * size).reshape(size, size)
        return np.asarray(np.linalg.solve(np.diag(diagonal) - between, slope), float)

    from scipy import sparse
    from scipy.sparse.linalg import cg

    links = sparse.csr_array((pairs, (results.model, results.rival)), shape=(size, size))
    step, _ = cg(sparse.diags_array(diagonal) - links, slope, rtol=1e-6, M=sparse.diags_array(1 / diagonal))
    return np.asarray(step)


def _tie_loss(lead: Floats) -> Floats:
    """log(2 cosh(lead / 2)), without overflow."""
    gap = np.abs(lead)
    return np.asarray(gap / 2 + np.log1p(np.exp(-gap)))


def _variance(lead: Floats) -> Floats:
    """p (1 - p), where p is the chance to win with this lead."""
    odds = np.exp(-np.abs(lead))
    return np.asarray(odds / (1 + odds) ** 2)


@dataclass(frozen=True)
class Standing:
    rating: float = AVERAGE_RATING
    deviation: float = POINTS_PER_LOG_ODDS * (4 / _PRIOR_TIES) ** 0.5
    """The rating's standard error, if its rivals' ratings are taken as exact."""
    battles: int = 0


@dataclass(frozen=True)
class Standings:
    """The ratings that traffic shares and pairing use. They are cheaper to refresh than the leaderboard's."""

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


def traffic_shares(standings: Standings, ids: Sequence[str], settings: ArenaSettings) -> dict[str, float]:
    """Each model's share of the traffic, out of 1.

    With fixed `weights`, a model that they do not name gets none. If they name none of the models, they are ignored.
    """
    fixed = _fixed_weights(ids, settings.weights)
    if not ids or any(fixed.values()):
        return _normalized(fixed)

    experience = {id: min(1.0, standings.of(id).battles / settings.newcomer_battles) for id in ids}
    # The longest-serving model is never a newcomer, even if it has served alone and so had no battles.
    experience[next((id for id in standings.models if id in experience), ids[0])] = 1.0
    start = min(settings.newcomer_share, 1 / len(ids))
    granted = {id: (1 - experience[id]) * start for id in ids}

    top = max(standings.of(id).rating for id in ids)
    strengths = _normalized({id: 10 ** ((standings.of(id).rating - top) / 400) for id in ids})
    earned = _normalized(
        {
            id: experience[id] * ((1 - _SPREAD_EVENLY) * strengths[id] + _SPREAD_EVENLY / len(ids))
            for id in ids
        }
    )
    rest = 1 - sum(granted.values())
    return {id: granted[id] + rest * earned[id] for id in ids}


def _fixed_weights(ids: Sequence[str], weights: Mapping[str, float]) -> dict[str, float]:
    """Each model's weight. The versions of a name split its weight, apart from those that have their own."""
    keys = {id: id if id in weights else id.rpartition("-v")[0] for id in ids}
    sharers = Counter(keys.values())
    return {id: weights.get(key, 0.0) / sharers[key] for id, key in keys.items()}


def _normalized(weights: Mapping[str, float]) -> dict[str, float]:
    total = sum(weights.values())
    return {id: weight / total for id, weight in weights.items()}


def choose_pairs(
    standings: Standings, ids: Sequence[str], rng: random.Random, count: int
) -> list[tuple[str, str]]:
    """Draw pairs of different models, each in proportion to the information that a vote on it should give.

    Always taking the best pair would send every voter to it until the standings are next refreshed,
    and would let voters guess who is in the battle.
    """
    if len(ids) < 2:
        raise ConflictError(f"A battle needs two deployed models, and this arena has {len(ids)}.")
    strength = np.array([standings.of(id).rating for id in ids]) / POINTS_PER_LOG_ODDS
    variance = (np.array([standings.of(id).deviation for id in ids]) / POINTS_PER_LOG_ODDS) ** 2
    outcome_variance = 0.25 / np.cosh((strength[:, None] - strength) / 2) ** 2  # p (1 - p)
    information = np.log1p(outcome_variance * (variance[:, None] + variance))
    np.fill_diagonal(information, 0)
    bounds = information.cumsum()
    drawn = bounds.searchsorted([rng.random() * bounds[-1] for _ in range(count)], side="right")
    return [(ids[place // len(ids)], ids[place % len(ids)]) for place in drawn.tolist()]

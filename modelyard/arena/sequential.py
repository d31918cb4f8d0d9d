"""A sequential test of whether a model loses more votes than it wins, valid however often it is run.

If the model is at least as likely to win each vote as to lose it, exp(t * deficit - t^2 * votes / 2) is a
supermartingale for every t >= 0, whichever rivals the pairing chose. So is its average over a half-normal t, which
has a closed form. By Ville's inequality, the probability that this average ever reaches 1 / alpha is at most alpha.

That assumes independent votes, and one person's votes are not independent. So a verdict must also hold without the
votes of any one voter who cast several. This rule only withholds verdicts, so alpha still bounds the error rate.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

from modelyard.arena.config import RetirementSettings
from modelyard.registry.records import Source
from modelyard.registry.votes import Voters, Wins

# One over the variance of t. It makes the test quickest near t = 0.2: a model that wins 40%.
_PRECISION = 25


@dataclass(frozen=True)
class WinsAndLosses:
    model: str
    wins: int
    losses: int


@dataclass(frozen=True)
class SequentialTest:
    alpha: float
    min_votes: int = 0
    one_voter_suffices: bool = False

    def shows_worse(self, wins: int, losses: int) -> bool:
        enough = losses > wins and wins + losses >= self.min_votes
        return enough and log_evidence(wins, losses) >= -math.log(self.alpha)

    def rests_on_one_voter(self, wins: int, losses: int, voters: Voters) -> bool:
        """Whether the test would fail if the votes of any one voter who cast several were left out."""
        test = SequentialTest(self.alpha)  # `min_votes` is about all of the votes
        return not self.one_voter_suffices and any(
            won + lost > 1 and not test.shows_worse(wins - won, losses - lost)
            for won, lost in voters.values()
        )

    def losers(
        self,
        wins: Wins,
        live: Collection[str],
        pinned: Collection[str] = (),
        voters_of: Callable[[str, set[str]], Voters] = lambda _model, _rivals: {},
    ) -> list[WinsAndLosses]:
        """The models of `live` that lose to the others, the worst first.

        A loser's votes are removed with it, so the next is judged against those that stay, and one always stays.
        """
        won: Counter[str] = Counter()
        lost: Counter[str] = Counter()
        rivals: defaultdict[str, set[str]] = defaultdict(set)
        staying = set(live)
        for (winner, loser), count in wins.items():
            if winner in staying and loser in staying:
                won[winner] += count
                lost[loser] += count
                rivals[winner].add(loser)
                rivals[loser].add(winner)
        failing = {id for id in staying if id not in pinned and self.shows_worse(won[id], lost[id])}
        found = []
        while failing:
            worst = max(failing, key=lambda id: (lost[id] / (won[id] + lost[id]), id))
            failing.remove(worst)
            if self.rests_on_one_voter(won[worst], lost[worst], voters_of(worst, rivals[worst] & staying)):
                continue
            found.append(WinsAndLosses(worst, won[worst], lost[worst]))
            staying.remove(worst)
            for rival in rivals[worst] & staying:
                won[rival] -= wins[rival, worst]
                lost[rival] -= wins[worst, rival]
                failing.discard(rival)
                if rival not in pinned and self.shows_worse(won[rival], lost[rival]):
                    failing.add(rival)
        return found

    def explain(self, wins: int, losses: int) -> str:
        return describe_test(log_evidence(wins, losses), self.alpha)


def tests_by_source(settings: RetirementSettings) -> dict[Source, SequentialTest]:
    """A test for each source of votes. Two tests share alpha, so that it still bounds the chance of a mistake."""
    sources: list[Source] = ["people", "model"] if settings.model_votes else ["people"]
    alpha = settings.alpha / len(sources)
    # Model-labelled votes all come from one judge, which `model_votes` allows.
    return {
        source: SequentialTest(alpha, settings.min_votes, settings.one_voter_suffices or source == "model")
        for source in sources
    }


def log_evidence(wins: int, losses: int) -> float:
    """The log of the evidence that a model is worse. It must have at least as many losses as wins."""
    spread = wins + losses + _PRECISION
    z = (losses - wins) / math.sqrt(spread)
    return z * z / 2 + math.log(math.erfc(-z / math.sqrt(2)) * math.sqrt(_PRECISION / spread))


def describe_test(log_of_evidence: float, alpha: float) -> str:
    """Describe a test's result by its p-value, which like the test is valid whenever it is computed."""
    p = math.exp(-log_of_evidence)
    return f"sequential test: {f'p = {p:.2g}' if p >= 1e-6 else 'p < 1e-06'}, alpha = {alpha:g}"


def describe_votes(wins: int, losses: int, source: Source) -> str:
    kind = "decisive votes" if source == "people" else "decisive model-labelled votes"
    return f"won {wins} of {wins + losses} {kind} ({wins / (wins + losses):.1%})"

"""Simulates arenas through the real pairing and retirement policy, which is asked after every vote.

python -m benchmarks.retirement [--runs 1000]
"""

import argparse
import math
import random
import statistics
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import combinations

import numpy as np

from modelyard.arena.config import RetirementSettings
from modelyard.arena.ratings import Floats, Standings, choose_pairs
from modelyard.arena.sequential import SequentialTest, tests_by_source
from modelyard.core.hardware import usable_cpus
from modelyard.registry.votes import Wins

VOTES = 20_000
POLICY = tests_by_source(RetirementSettings())["people"]


class FixedSampleTest(SequentialTest):
    """The peer: an ordinary one-sided 5% test, looked at as often."""

    def shows_worse(self, wins: int, losses: int) -> bool:
        return wins + losses >= 10 and losses - wins >= 1.645 * math.sqrt(wins + losses)


def simulate(odds: Sequence[float], test: SequentialTest, seed: int, votes: int = VOTES) -> dict[int, int]:
    """The retired models, each with how many of its votes it took. Every vote is decisive."""
    rng = random.Random(seed)
    strength = {str(place): value for place, value in enumerate(odds)}
    live, retired, cast = list(strength), {}, 0
    wins: Wins = Counter()
    while cast < votes and len(live) > 1:
        # The gateway, too, pairs on standings that are a little old.
        tallies = [(a, b, wins[a, b], wins[b, a], 0) for a, b in combinations(strength, 2)]
        standings = Standings.from_tallies([row for row in tallies if {*row[:2]} & {*live}], live)
        won = {id: sum(wins[id, rival] for rival in live) for id in live}
        lost = {id: sum(wins[rival, id] for rival in live) for id in live}
        for a, b in choose_pairs(standings, live, rng, min(max(10, cast // 8), votes - cast)):
            winner, loser = (a, b) if rng.random() * (strength[a] + strength[b]) < strength[a] else (b, a)
            cast += 1
            wins[winner, loser] += 1
            won[winner] += 1
            lost[loser] += 1
            if test.shows_worse(won[loser], lost[loser]):  # no other model's case has grown stronger
                for record in test.losers(wins, live):
                    live.remove(record.model)
                    retired[int(record.model)] = sum(n for pair, n in wins.items() if record.model in pair)
                break
    return retired


def chance_of_retirement(win: float, test: SequentialTest, votes: int = VOTES) -> Floats:
    """Within 1, 2, ... votes against one rival who is never retired. Exact: it sums over every path."""
    staying, retired, most = np.ones(1), np.zeros(votes), -1
    for cast in range(1, votes + 1):
        staying = np.convolve(staying, [1 - win, win])  # by the number of wins
        while test.shows_worse(most + 1, cast - most - 1):
            most += 1
        retired[cast - 1] = staying[: most + 1].sum()
        staying[: most + 1] = 0
        staying[staying < 1e-30] = 0  # subnormal numbers are slow
    return retired.cumsum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    runs = parser.parse_args().runs
    with ProcessPoolExecutor(usable_cpus()) as pool:

        def outcomes(odds: Sequence[float], test: SequentialTest, count: int) -> list[dict[int, int]]:
            return list(pool.map(partial(simulate, odds, test), range(count), chunksize=10))

        print(f"{'equal models':<14}{'test':<14}{'runs':>6}   chance that one is retired in {VOTES:,} votes")
        for size in (2, 8):
            peer = FixedSampleTest(POLICY.alpha)
            for name, test, count in (
                ("sequential", POLICY, runs),
                ("fixed-sample", peer, max(2, runs // 5)),
            ):
                shares = [len(retired) / size for retired in outcomes([1] * size, test, count)]
                error = 1.96 * statistics.stdev(shares) / math.sqrt(count)
                print(f"{size:<14}{name:<14}{count:>6}   {statistics.mean(shares):.1%} ± {error:.1%}")

        print(f"{2:<14}{'sequential':<14}{'exact':>6}   at most {chance_of_retirement(0.5, POLICY)[-1]:.2%}")

        print(
            f"\n{'it wins':<14}{'rivals':<14}{'runs':>6}   its votes until retired: median, 90th percentile"
        )
        for chance, rivals in ((0.45, 1), (0.4, 1), (0.3, 1), (0.1, 1), (0.4, 7)):
            count = runs if rivals == 1 else max(2, runs // 5)
            results = outcomes([chance / (1 - chance)] + [1] * rivals, POLICY, count)
            needed = sorted(retired.get(0, math.inf) for retired in results)
            figures = f"{statistics.median(needed):.0f}, {needed[int(0.9 * count)]:.0f}"
            print(f"{chance:<14.0%}{rivals:<14}{count:>6}   {figures}")


if __name__ == "__main__":
    main()

"""Times the arena on a million votes, and checks that the 95% intervals hold the truth that often.

OMP_NUM_THREADS=1 python -m benchmarks.ratings     # the peer is evalica, where it is installed
"""

import argparse
import importlib.util
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from modelyard.arena.imports import import_votes
from modelyard.arena.intervals import rate
from modelyard.arena.leaderboard import leaderboard
from modelyard.arena.ratings import POINTS_PER_LOG_ODDS, Floats, Results, standings
from modelyard.control.retirement import review
from modelyard.core.home import Home
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status
from modelyard.registry.statuses import Draft
from modelyard.registry.votes import Ballot, Winner

WINNERS: tuple[Winner, ...] = ("b", "tie", "a")


def draw(ids: list[str], strengths: Floats, votes: int, rng: np.random.Generator) -> list[Ballot]:
    """Between random pairs. Up to 30% are ties, and the expected score is Bradley-Terry's."""
    a = rng.integers(len(ids), size=votes)
    b = (a + rng.integers(1, len(ids), size=votes)) % len(ids)
    score = 1 / (1 + np.exp(strengths[b] - strengths[a]))
    half_tie, luck = 0.3 * np.minimum(score, 1 - score), rng.random(votes)
    outcomes = (luck < score - half_tie).astype(int) + (luck < score + half_tie)
    return [Ballot(ids[i], ids[j], WINNERS[k]) for i, j, k in zip(a, b, outcomes, strict=True)]


def coverage(models: int, votes: int, runs: int) -> float:
    """Of the intervals, around the truth less its mean."""
    rng, ids, held = np.random.default_rng(0), [str(place) for place in range(models)], []
    for _ in range(runs):
        strengths = rng.normal(0, 0.5, models)
        tallies = [
            (a, b, int(winner == "a"), int(winner == "b"), int(winner == "tie"))
            for a, b, winner, *_ in draw(ids, strengths, votes, rng)
        ]
        ratings = rate(Results.of(tallies, ids))
        truth = ratings.rating.mean() + POINTS_PER_LOG_ODDS * (strengths - strengths.mean())
        held.append((ratings.low <= truth) & (truth <= ratings.high))
    return float(np.mean(held))


def seconds(work: Callable[[], object]) -> float:
    """Of CPU time, which other work on the machine disturbs least."""
    began = time.process_time()
    work()
    return time.process_time() - began


def time_arena(folder: Path, models: int, deployed: int, votes: int) -> None:
    yard, rng = Yard(Home(folder)), np.random.default_rng(0)
    drafts = [
        Draft({"name": f"m{place}", "base_model": "none", "arena": "big"}, {}) for place in range(models)
    ]
    submissions = yard.statuses.create(drafts, "benchmark")
    for submission in submissions[:deployed]:
        yard.statuses.move(submission, Status.DEPLOYED, "benchmark", "")
    ballots = draw([submission.id for submission in submissions], rng.normal(0, 0.5, models), votes, rng)
    file = folder / "votes.csv"
    file.write_text("model_a,model_b,winner\n" + "".join(",".join(ballot[:3]) + "\n" for ballot in ballots))
    peer = f"{time_peer(ballots):.2f}" if models <= 500 and importlib.util.find_spec("evalica") else "-"
    del ballots
    steps = (
        lambda: import_votes(yard.votes, file, "big"),
        lambda: standings(yard.database, "big"),
        lambda: review(yard),
        lambda: leaderboard(yard.database, "big"),
    )
    times = "".join(f"{seconds(step):>14.2f}" for step in steps)
    print(f"{votes:>14,}{models:>14,}{deployed:>14,}{times}{peer:>14}", flush=True)


def time_peer(ballots: list[Ballot]) -> float:
    """Ratings alone, from votes that are in memory already."""
    import evalica

    words = {"a": evalica.Winner.X, "b": evalica.Winner.Y, "tie": evalica.Winner.Draw}
    a, b = ([ballot[side] for ballot in ballots] for side in (0, 1))
    winners = [words[ballot.winner] for ballot in ballots]
    return seconds(lambda: evalica.bradley_terry(a, b, winners))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", type=int, choices=range(3), help="Time just this row, counting from 0.")
    only = parser.parse_args().only
    header = (
        "votes",
        "models",
        "deployed",
        "import s",
        "standings s",
        "review s",
        "leaderboard s",
        "evalica s",
    )
    print("".join(f"{name:>14}" for name in header))
    for row, size in enumerate(((500, 50, 100_000), (500, 500, 1_000_000), (5000, 500, 1_000_000))):
        if only in (None, row):
            with tempfile.TemporaryDirectory() as folder:
                time_arena(Path(folder), *size)
    if only in (None, 0):
        print(f"\n{'votes':>14}{'models':>14}{'coverage':>14}")
        for models, votes, runs in ((2, 20, 1000), (8, 100, 300), (8, 2000, 300), (50, 5000, 100)):
            print(f"{votes:>14,}{models:>14}{coverage(models, votes, runs):>14.1%}")


if __name__ == "__main__":
    main()

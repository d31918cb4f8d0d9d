"""How often a takeover or a hand-back is wrong, and how soon a right one comes: `python -m benchmarks.takeover`.

The real tests and the real change detector are given seeded traffic. The figures do not depend on the machine.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from modelyard.arena.agreement import Detector, Outcome, Tally, is_proven

ALPHA = 0.05
CASES = (  # how often it agrees on new requests, the share of traffic that repeats, and how often it agrees on that
    *((rate, 0.0, 0.0) for rate in (0.88, 0.899, 0.93, 0.97, 1.0)),
    (0.899, 0.75, 1.0),
    (1.0, 0.101, 0.0),
    (1.0, 0.75, 0.0),
    (0.97, 0.75, 1.0),
)


@cache
def agreements_needed(minimum: float, most: int) -> NDArray[np.int64]:
    """For each count of requests, the fewest agreements that prove the minimum. More of them are more evidence."""
    needed, agreed = np.ones(most + 1, np.int64), 0
    for count in range(1, most + 1):
        while agreed <= count and not is_proven(agreed, count - agreed, minimum, ALPHA):
            agreed += 1
        needed[count], agreed = agreed, min(agreed, count)
    return needed


def requests_until_takeover(
    rate: float, minimum: float, trials: int, most: int, repeats: float = 0, rate_on_repeats: float = 0
) -> NDArray[np.int64]:
    """For each trial, after how many requests a shadow that agrees on new ones at `rate` took over, or 0."""
    needed, rng, counts = agreements_needed(minimum, most), np.random.default_rng(0), []
    for _ in range(trials):
        is_new = rng.random(most) >= repeats
        agrees = rng.random(most) < np.where(is_new, rate, rate_on_repeats)
        proven = (agrees.cumsum() >= needed[1:]) & ((agrees & is_new).cumsum() >= needed[is_new.cumsum()])
        counts.append(proven.argmax() + 1 if proven.any() else 0)
    return np.array(counts)


CONFIDENCES: dict[str, Callable[[NDArray[np.float64]], NDArray[np.float64]]] = {
    "calibrated": lambda doubt: 1 - doubt,
    "crowded near 1": lambda doubt: 1 - doubt**2 / 1000,
}
"""A successor's confidence, from its true chance to disagree on a request."""


class Cascade(NamedTuple):
    started_after: int
    first_share: float
    last_share: float
    agreement: float
    """The true agreement of all replies at its last threshold, which is its lowest."""


def play_cascade(
    seed: int, confidence: str, minimum: float, requests: int, audit: float = 0.05, look_every: int = 50
) -> Cascade | None:
    """A successor that agrees on 80% of requests earns a share as a shadow, and then more from audits and deferrals.

    A request's difficulty u is uniform, and the successor disagrees with probability 0.6 u ** 2. So if it answers
    the easiest share s, then 0.2 s ** 3 of all replies disagree.
    """
    rng, confidence_of = np.random.default_rng(seed), CONFIDENCES[confidence]
    doubts = 0.6 * rng.random(requests) ** 2
    agrees, audited = (rng.random(requests) >= doubts).tolist(), rng.random(requests) < audit
    tally, thresholds, started_after = Tally(), list[float](), 0
    for at, sure in enumerate(confidence_of(doubts).tolist()):
        if thresholds and sure < thresholds[-1]:
            tally.add(Outcome(sure, agrees[at], audit))
        elif not thresholds or audited[at]:
            tally.add(Outcome(sure, agrees[at]))
        if (at + 1) % (look_every * (10 if thresholds else 1)) or not (
            proven := tally.proven(minimum, ALPHA)
        ):
            continue
        if thresholds:
            thresholds.append(min(proven, thresholds[-1]))
        elif tally.is_ready(proven, minimum):
            thresholds, started_after = [proven], at + 1
    if not thresholds:
        return None
    everyone = confidence_of(0.6 * np.linspace(0, 1, 100_001) ** 2)
    first, last = (float((everyone >= each).mean()) for each in (thresholds[0], thresholds[-1]))
    return Cascade(started_after, first, last, 1 - 0.2 * last**3)


def audits_until_hand_back(rate: float, minimum: float, trials: int, most: int) -> NDArray[np.int64]:
    """For each trial, after how many audits a successor that agrees at `rate` was handed back, or 0."""
    rng, counts = np.random.default_rng(0), np.zeros(trials, np.int64)
    for trial in range(trials):
        detector, last = Detector(minimum, ALPHA), -1
        # Agreements only lower a CUSUM, so a run of them can be added as one.
        for at in np.flatnonzero(rng.random(most) >= rate).tolist():
            detector.add(True, at - last - 1)
            detector.add(False)
            if detector.alarm:
                counts[trial] = at + 1
                break
            last = at
    return counts


def _print_table(columns: str, rows: Iterable[Iterable[str]]) -> None:
    print(f"| {columns} |\n" + "| --- " * len(columns.split("|")) + "|")
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print()


def _how_often_and_soon(counts: NDArray[np.int64]) -> list[str]:
    waits = [f"{np.percentile(counts, rank):,.0f}" if counts.all() else "" for rank in (50, 90)]
    return [f"{(counts > 0).mean():.1%}", *waits]


def _takeover_row(rate: float, repeats: float, rate_on_repeats: float) -> list[str]:
    counts = requests_until_takeover(rate, 0.9, 4000, 20_000, repeats, rate_on_repeats)
    repeated = f"{repeats:.1%}, all {'right' if rate_on_repeats else 'wrong'}" if repeats else "none"
    return [f"{rate:.1%}", repeated, *_how_often_and_soon(counts)]


def _cascade_row(confidence: str) -> list[str]:
    played = np.array([play_cascade(seed, confidence, 0.95, 50_000, look_every=100) for seed in range(200)])
    started_after, first, last, _ = np.median(played, axis=0)
    too_loose = (played[:, 3] < 0.95).mean()
    return [confidence, f"{started_after:,.0f}", f"{first:.1%}", f"{last:.1%}", f"{too_loose:.1%}"]


def main() -> None:
    _print_table(
        "agrees on new requests | repeated traffic | takes over | median requests | 90th percentile",
        (_takeover_row(*case) for case in CASES),
    )
    _print_table(
        "confidences | starts after | its share then | after 50,000 requests | ever under 95%",
        map(_cascade_row, CONFIDENCES),
    )
    _print_table(
        "minimum | true agreement | handed back within 10,000 audits | median audits | 90th percentile",
        (
            [
                f"{minimum:.0%}",
                f"{rate:.1%}",
                *_how_often_and_soon(audits_until_hand_back(rate, minimum, 1000, 10_000)),
            ]
            for minimum in (0.95, 0.9)
            for rate in (minimum, *(1 - rise * (1 - minimum) for rise in (1.5, 2, 3)), 0)
        ),
    )


if __name__ == "__main__":
    main()

"""How often a shadow takes over wrongly, and how soon a good one does: `python -m benchmarks.takeover`.

The real tests, on all requests and on the new ones, are asked after every request of seeded traffic.
The figures do not depend on the machine.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from modelyard.arena.agreement import is_proven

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


def main() -> None:
    columns = (
        "agrees on new requests",
        "repeated traffic",
        "takes over",
        "median requests",
        "90th percentile",
    )
    print(f"| {' | '.join(columns)} |\n" + "| --- " * len(columns) + "|")
    for rate, repeats, rate_on_repeats in CASES:
        counts = requests_until_takeover(rate, 0.9, 4000, 20_000, repeats, rate_on_repeats)
        waits = [f"{np.percentile(counts, rank):,.0f}" if counts.all() else "" for rank in (50, 90)]
        repeated = f"{repeats:.1%}, all {'right' if rate_on_repeats else 'wrong'}" if repeats else "none"
        print(f"| {rate:.1%} | {repeated} | {(counts > 0).mean():.1%} | {' | '.join(waits)} |")


if __name__ == "__main__":
    main()

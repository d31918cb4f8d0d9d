"""Simulates canaries through the real verdict, which is asked every 10 s.

python -m benchmarks.canary [--runs 200]
"""

import argparse
import random
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice

from modelyard.control.promotion import canary_verdict, review_under
from modelyard.core.hardware import usable_cpus
from modelyard.installation.settings import PromotionSettings
from modelyard.registry.traffic import Call, Thumb

REQUESTS_A_LOOK, SECONDS_A_LOOK, SHARE = 10, 10, 0.1


@dataclass(frozen=True)
class Version:
    errors: float = 0
    stalls: float = 0
    """The share of replies that take `stall` times as long, for no reason that shows."""
    stall: float = 5
    long_replies: float = 0
    """The share of replies that are five times as long, and so five times as slow."""
    verbosity: float = 1
    slowness: float = 1
    broken: float = 0
    """The share of replies that break their request's format."""
    thumbs_down: float = 0

    def call(self, id: str, rng: random.Random, replayed: bool = False) -> Call:
        length = (
            300 * self.verbosity * rng.lognormvariate(0, 0.3) * (5 if rng.random() < self.long_replies else 1)
        )
        seconds = (0.1 + 0.003 * length) * self.slowness * rng.lognormvariate(0, 0.1)
        seconds *= self.stall if rng.random() < self.stalls else 1
        call = Call(id, 0, seconds, rng.random() < self.errors, characters=round(length), replayed=replayed)
        return call if call.failed else call._replace(form="broken" if rng.random() < self.broken else "kept")


SOUND = {  # the promoted version, and the canary
    "identical, 8% of replies five times as slow": (Version(stalls=0.08),) * 2,
    "identical, 8% of replies five times as long": (Version(long_replies=0.08),) * 2,
    "identical, 2% errors": (Version(errors=0.02),) * 2,
    "identical, 20% errors": (Version(errors=0.2),) * 2,
    "replies three times as long": (Version(), Version(verbosity=3)),
    "identical, 2% broken formats, 3% thumbs down": (Version(broken=0.02, thumbs_down=0.03),) * 2,
    "at every limit": (
        Version(errors=0.02, broken=0.02, thumbs_down=0.03),
        Version(errors=0.07, broken=0.07, thumbs_down=0.06, slowness=2),
    ),
}
FAULTY = {
    "20% errors to none": (Version(), Version(errors=0.2)),
    "20% errors to 2%": (Version(errors=0.02), Version(errors=0.2)),
    "every request fails": (Version(), Version(errors=1)),
    "three times the latency": (Version(), Version(slowness=3)),
    "the same, 8% of both five times as slow": (Version(stalls=0.08), Version(stalls=0.08, slowness=3)),
    "a quarter of replies five times as slow": (Version(), Version(stalls=0.25)),
    "20% broken formats to 2%": (Version(broken=0.02), Version(broken=0.2)),
    "20% thumbs down to 2%": (Version(thumbs_down=0.02), Version(thumbs_down=0.2)),
}


def requests(
    promoted: Version, canary: Version, rng: random.Random
) -> Iterator[tuple[list[Call], list[Thumb]]]:
    """The calls and the thumb of each request. The gateway asks the other version when one fails."""
    while True:
        order = [("promoted", promoted), ("canary", canary)][:: -1 if rng.random() < SHARE else 1]
        calls = [order[0][1].call(order[0][0], rng)]
        if calls[0].failed:
            calls.append(order[1][1].call(order[1][0], rng, replayed=True))
        last = calls[-1]
        is_down = not last.failed and rng.random() < dict(order)[last.submission].thumbs_down
        thumbs = [Thumb(last.submission, False, last.replayed)] if is_down else []
        yield [call._replace(shared=last.failed) for call in calls], thumbs


def simulate(
    versions: tuple[Version, Version], canary_seconds: float, looks: int, seed: int
) -> tuple[str, int]:
    """What became of the canary, and after how many of its own requests."""
    settings, traffic = (
        PromotionSettings(canary_seconds=canary_seconds),
        requests(*versions, random.Random(seed)),
    )
    calls: list[Call] = []
    thumbs: list[Thumb] = []
    for look in range(1, looks + 1):
        for new_calls, new_thumbs in islice(traffic, REQUESTS_A_LOOK):
            calls += new_calls
            thumbs += new_thumbs
        review = review_under(settings, calls, thumbs, "canary", SHARE)
        if verdict := canary_verdict(review, look * SECONDS_A_LOOK, settings):
            break
    own = sum(call.submission == "canary" and not call.replayed for call in calls)
    return verdict[0] if verdict else "running", own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    runs = parser.parse_args().runs
    with ProcessPoolExecutor(usable_cpus()) as pool:
        for title, cases, seconds, looks, count in (
            ("A sound canary", SOUND, 600, 360, runs),
            ("A faulty canary", FAULTY, 600, 360, runs),
        ):
            print(f"\n{f'{title} ({count} runs)':52}{'undone':>8}{'promoted':>10}   its requests until then")
            for name, versions in cases.items():
                ends = list(pool.map(partial(simulate, versions, seconds, looks), range(count), chunksize=10))
                undone, promoted = ([own for end, own in ends if end == kind] for kind in ("undo", "promote"))
                row = f"{name:52}{len(undone) / count:8.1%}{len(promoted) / count:10.1%}"
                if len(taken := sorted(undone if cases is FAULTY else promoted)) > 1:
                    row += f"   median {statistics.median(taken):.0f}, p90 {taken[int(0.9 * len(taken))]}"
                print(row, flush=True)


if __name__ == "__main__":
    main()

"""Fills the request log, and measures its size, its queries, and how long expiry keeps another writer waiting.

    python -m benchmarks.request_log [--requests 1000000]

Every request has the same system prompt of 3 KB, and a question and a reply of its own. Each query is timed at a tenth
of the size and at the whole, so that their ratio shows whether it grows with the log.
"""

import argparse
import random
import secrets
import tempfile
import threading
import time
import timeit
from functools import partial
from pathlib import Path

from modelyard.core.home import Home
from modelyard.installation.yard import Yard
from modelyard.registry.request_log import Exchange, Search

_WORDS = [
    "where",
    "is",
    "my",
    "card",
    "why",
    "was",
    "the",
    "transfer",
    "declined",
    "payment",
    "please",
    "refund",
]
_SYSTEM = {"role": "system", "content": " ".join(random.Random(0).choices(_WORDS, k=1000))[:3072]}
_BATCH = 1000


def _exchange(rng: random.Random, at: float) -> Exchange:
    question = {"role": "user", "content": " ".join(rng.choices(_WORDS, k=20))}
    reply = {"role": "assistant", "content": " ".join(rng.choices(_WORDS, k=20))}
    id, request = f"chatcmpl-{secrets.token_hex(16)}", {"messages": [_SYSTEM, question]}
    user = f"user-{rng.randrange(9999)}"
    exchange = Exchange(id, "bot-v1", "alias:bot", request, reply, True, rng.random(), at, user=user)
    return exchange._replace(status=200, prompt_tokens=700, completion_tokens=25)


def _time_queries(yard: Yard, middle: Exchange) -> dict[str, float]:
    page = partial(yard.requests.newest, limit=50)
    queries = {
        "the newest 50": partial(page, Search("bot-v1")),
        "a page from the middle": partial(page, Search("bot-v1"), before=middle),
        "thumbs down": partial(page, Search("bot-v1", up=False)),
        "failed requests": partial(page, Search(outcome="failed")),
        "counting": yard.requests.counts,
        "search for a common word": partial(page, Search(text="refund")),
        "search for a text that none has": partial(page, Search(text="mortgage")),
    }
    return {name: 1000 * min(timeit.repeat(query, number=1, repeat=3)) for name, query in queries.items()}


def _expire_beside_a_writer(yard: Yard) -> tuple[float, float]:
    """The seconds that expiring every request takes, and the longest that one small write takes meanwhile."""
    began, longest = time.monotonic(), 0.0
    (expiry := threading.Thread(target=yard.requests.expire, args=[1])).start()
    while expiry.is_alive():
        longest = max(
            longest, timeit.timeit(lambda: yard.holds.add(secrets.token_hex(8), "writer"), number=1)
        )
        time.sleep(0.05)
    return time.monotonic() - began, longest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    total = parser.parse_args().requests
    rng, start, middle, times = random.Random(0), time.time() - 30 * 86_400, {}, []
    with tempfile.TemporaryDirectory() as folder:
        yard = Yard(Home(Path(folder)))
        for done in range(_BATCH, total + 1, _BATCH):
            batch = [_exchange(rng, start + (done + number) / 1000) for number in range(_BATCH)]
            yard.requests.add(batch, 365)
            middle[done] = batch[0]
            if done in (total // 10, total):
                times.append(_time_queries(yard, middle[done // 2 // _BATCH * _BATCH or _BATCH]))
        size = sum(path.stat().st_size for path in Path(folder).glob("registry.db*"))
        print(f"{total:,} requests take {size / 1e6:,.0f} MB, or {size / total:.0f} bytes each")
        print(f"{'milliseconds':32}{total // 10:>12,}{total:>12,}")
        for name in times[0]:
            print(f"{name:32}" + "".join(f"{each[name]:12.1f}" for each in times))
        seconds, longest = _expire_beside_a_writer(yard)
        print(f"expiring all takes {seconds:.0f} s, and another writer waits at most {longest:.2f} s")
        yard.database.close()


if __name__ == "__main__":
    main()

"""What the gateway adds to a request, and how it takes a crowd of voters: `python -m benchmarks.gateway`.

The endpoint is a stand-in that answers at once, so that no model's time hides the gateway's. The client,
the gateway and the endpoint are three processes, and requests alternate between the two ways.
"""

import asyncio
import json
import multiprocessing
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp import web

from modelyard.arena.leaderboard import leaderboard
from modelyard.control.promotion import promote, rollback
from modelyard.core.home import HOME_VARIABLE, Home
from modelyard.installation.yard import Yard
from modelyard.registry.keys import Keys, Role
from modelyard.registry.records import Status
from modelyard.registry.statuses import Draft
from modelyard.registry.votes import Ballot

MODELS, EARLIER_VOTES, VOTERS, VOTES_EACH = 20, 100_000, 50, 10
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello there!"}]
LONG_CHAT = [{"role": role, "content": "word " * 80} for role in ("user", "assistant") * 20] + HELLO
CASES: dict[str, tuple[dict[str, Any], int, float]] = {  # the request, how many, and the pause before each
    "by id": ({"model": "bot-v1"}, 500, 0),
    "alias": ({"model": "bot"}, 500, 0),
    "arena": ({"model": "arena"}, 500, 0),
    "arena, 41 messages": ({"model": "arena", "messages": LONG_CHAT}, 500, 0),
    "arena, stream of 64 chunks": ({"model": "arena", "stream": True}, 300, 0),
    "arena, after a pause": ({"model": "arena"}, 60, 0.1),
}


def serve_stand_in(listener: socket.socket) -> None:
    async def answer(request: web.Request) -> web.Response:
        if (await request.json()).get("stream"):
            event = json.dumps({"choices": [{"index": 0, "delta": {"content": "word "}}]})
            return web.Response(text=f"data: {event}\n\n" * 64 + "data: [DONE]\n\n")
        return web.json_response({"choices": [{"index": 0, "message": LONG_CHAT[1]}]})

    app = web.Application()
    app.router.add_post(CHAT, answer)
    web.run_app(app, sock=listener, print=None, access_log=None)


@contextmanager
def stand_in(serve: Callable[[socket.socket], None] = serve_stand_in) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.Process(target=serve, args=(listener,))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.terminate()
            process.join()


@contextmanager
def gateway(yard: Yard) -> Iterator[str]:
    address = yard.home.root / "address"
    command = [sys.executable, "-P", "-m", "modelyard.gateway", "--address-file", str(address)]
    with subprocess.Popen(command, env=os.environ | {HOME_VARIABLE: str(yard.home.root)}) as process:
        try:
            while not address.exists() and process.poll() is None:
                time.sleep(0.05)
            yield address.read_text()
        finally:
            process.terminate()


def fill(yard: Yard, endpoint: str) -> None:
    drafts = [Draft({"name": "bot", "base_model": "stand/in", "arena": "arena"}, {})] * MODELS
    created = yard.statuses.create(drafts, "benchmark")
    ids = [yard.statuses.move(new, Status.DEPLOYED, "benchmark", "", url=endpoint).id for new in created]
    rng = random.Random(0)
    pairs = (rng.sample(ids, 2) for _ in range(EARLIER_VOTES))
    yard.votes.add("arena", [Ballot(a, b, "a") for a, b in pairs])
    for id in ids[:2]:
        promote(yard, id, "benchmark")


async def post(client: aiohttp.ClientSession, url: str, body: object) -> tuple[float, bytes]:
    """Milliseconds, and the answer."""
    began = time.perf_counter()
    async with client.post(url, json=body) as response:
        answer = await response.read()
    return (time.perf_counter() - began) * 1000, answer


def p99(times: list[float]) -> float:
    return statistics.quantiles(times, n=100, method="inclusive")[-1]


async def measure_latency(client: aiohttp.ClientSession, endpoint: str, url: str) -> None:
    print(f"{'milliseconds':28}{'direct':>8}{'gateway':>9}{'added':>8}{'ratio':>7}{'gateway p99':>13}")
    await post(client, url + CHAT, {"model": "arena", "messages": LONG_CHAT[:-2]})  # the turn before
    for name, (fields, count, pause) in CASES.items():
        times: dict[str, list[float]] = {endpoint: [], url: []}
        for _ in range(count):
            for base, taken in times.items():
                await asyncio.sleep(pause)
                taken.append((await post(client, base + CHAT, {"messages": HELLO} | fields))[0])
        direct, through = (statistics.median(taken) for taken in times.values())
        figures = f"{direct:8.2f}{through:9.2f}{through - direct:8.2f}{through / direct:7.1f}"
        print(f"{name:28}{figures}{p99(times[url]):13.2f}")


async def measure_rollback(client: aiohttp.ClientSession, yard: Yard, url: str) -> None:
    async def seconds_until_served(id: str) -> float:
        began = time.perf_counter()
        for _ in range(10_000):
            _, answer = await post(client, url + CHAT, {"model": "bot", "messages": HELLO})
            if json.loads(answer)["model"] == id:
                break
        return time.perf_counter() - began

    delays = []
    for _ in range(20):
        delays.append(await seconds_until_served(rollback(yard, "bot", "benchmark").current))
        await seconds_until_served(promote(yard, "bot-v2", "benchmark").current)
    print(f"\nA rollback by another process shows after at most {max(delays) * 1000:.0f} ms (20 tries).")


async def measure_voting(client: aiohttp.ClientSession, yard: Yard, url: str) -> None:
    async def voter(name: str) -> None:
        for _ in range(VOTES_EACH):
            _, battle = await post(client, f"{url}/api/v1/battles", {"arena": "arena", "messages": HELLO})
            path = f"/api/v1/battles/{json.loads(battle)['id']}/vote"
            times.append((await post(client, url + path, {"winner": "a", "voter": name}))[0])

    times: list[float] = []
    began = time.perf_counter()
    await asyncio.gather(*(voter(f"voter-{number}") for number in range(VOTERS)))
    rate = len(times) / (time.perf_counter() - began)
    kept = sum(row.wins for row in leaderboard(yard.database, "arena")) - EARLIER_VOTES
    print(
        f"{VOTERS} voters at once: {kept} of {len(times)} votes kept, {rate:.0f} battles and votes a second; "
        f"a vote takes {statistics.median(times):.0f} ms, p99 {p99(times):.0f} ms."
    )


async def measure(yard: Yard, endpoint: str, url: str, key: str) -> None:
    headers = {"Authorization": f"Bearer {key}"}
    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as client:
        await measure_latency(client, endpoint, url)
        await measure_rollback(client, yard, url)
        await measure_voting(client, yard, url)


def main() -> None:
    with stand_in() as endpoint, tempfile.TemporaryDirectory() as home:
        yard = Yard(Home(Path(home)))
        yard.home.settings_file.write_text("gateway: {log_requests_days: 1}")
        fill(yard, endpoint)
        key = Keys(yard.database).create("benchmark", Role.CHAT)
        with gateway(yard) as url:
            asyncio.run(measure(yard, endpoint, url, key))


if __name__ == "__main__":
    main()

"""Commands, sensor ticks and the UI's partition page with a long history on record, and with a tenth of it.

python -m benchmarks.scale [--submissions 5000] [--votes 1000000] [--cpu]

The history is copies of one real submission. Each figure is the best of three, except where it says "first".
The page's queries are those that Chromium sends for it, sent again one after another.
It takes some minutes, and 2 GB of scratch space.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from socket import create_server
from typing import Any

import httpx
import psutil
from playwright.sync_api import sync_playwright

from benchmarks.history import ARENA, NAME, cast_votes, copy_submission
from modelyard.core.home import HOME_VARIABLE
from modelyard.core.probing import ask
from modelyard.core.processes import python_module
from modelyard.installation.yard import Yard
from orchestration.instance import open_instance
from tests import tiny
from tests.homes import COMMAND, Installation, wait_until, write_chats

Clock = Callable[[], float]
Figures = Iterator[tuple[str, float]]
_COMMANDS = ("--help", "status", "status --json", f"status {NAME}-v2", "leaderboard --json")
_QUIET_SECONDS = 4


def cpu_seconds() -> float:
    """Of this process and its descendants, running or ended."""
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def best(clock: Clock, work: Callable[[], object], tries: int = 3) -> float:
    def once() -> float:
        began = clock()
        work()
        return clock() - began

    return min(once() for _ in range(tries))


def submit_one(folder: Path) -> Path:
    installation = Installation(folder / "template", tiny.write_model(folder / "tiny"))
    try:
        scores = {"safety": {"enabled": True}, "profile": {"enabled": True, "concurrency": [1, 2]}}
        installation.submit(name=NAME, arena=ARENA, dataset=write_chats(folder / "chats.jsonl"), **scores)
        wait_until(lambda: not installation.processes("orchestration.runner"))
    finally:
        installation.close()
    return installation.path


def commands(clock: Clock) -> Figures:
    for arguments in _COMMANDS:
        run = partial(subprocess.run, [COMMAND, *arguments.split()], check=True, capture_output=True)
        yield f"modelyard {arguments}", best(clock, run)


def sensors(clock: Clock, yard: Yard) -> Figures:
    import dagster as dg

    from orchestration.definitions import definitions

    repository = definitions.get_repository_def()

    def tick(sensor: dg.SensorDefinition) -> None:
        resources = {"home": definitions.resources["home"]}
        with dg.build_sensor_context(instance, repository_def=repository, resources=resources) as context:
            sensor.evaluate_tick(context)

    with open_instance(yard) as instance:
        for sensor in repository.sensor_defs:
            yield f"tick of {sensor.name}", best(clock, partial(tick, sensor))


def partition_page(clock: Clock, yard: Yard) -> Figures:
    with webserver(yard) as url, httpx.Client(base_url=url, timeout=600, trust_env=False) as client:

        def send(queries: list[dict[str, Any]]) -> None:
            for query in queries:
                answer = client.post("/graphql", json=query).raise_for_status().json()
                if "errors" in answer:
                    raise SystemExit(f"{query['operationName']}: {answer['errors']}")

        queries = queries_of(f"{url}/assets/endpoint?view=partitions&partition={NAME}-v2")
        yield "partition page, all queries", best(clock, partial(send, queries))
        for query in queries:
            yield f"  {query['operationName']}", best(clock, partial(send, [query]))
        with open_instance(yard) as instance:
            instance.wipe_asset_cached_status(instance.get_asset_keys())
        yield "partition page, first visit", best(clock, partial(send, queries), tries=1)


@contextmanager
def webserver(yard: Yard) -> Iterator[str]:
    """Without the daemon, whose sensors would act on the made-up history."""
    with create_server(("127.0.0.1", 0)) as trial:
        port = trial.getsockname()[1]
    workspace = Path(__file__).parents[1] / "workspace.yaml"
    server = subprocess.Popen(
        python_module("orchestration.webserver", workspace, "127.0.0.1", port),
        env=os.environ | {"DAGSTER_HOME": str(yard.home.folder("dagster"))},
        stdout=subprocess.DEVNULL,
    )
    try:
        wait_until(lambda: ask(f"http://127.0.0.1:{port}/server_info"))
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


def queries_of(url: str) -> list[dict[str, Any]]:
    """What the page asks until it shows its partitions and falls quiet. Its polling is counted once."""
    sent: dict[str, dict[str, Any]] = {}

    def relay(route: Any) -> None:
        if not route.request.url.startswith("http://127.0.0.1:"):
            route.abort()
            return
        if "/graphql" in route.request.url and route.request.method == "POST":
            sent[route.request.post_data] = route.request.post_data_json
        route.continue_()

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.route("**/*", relay)
        page.goto(url, timeout=600_000)
        page.get_by_text("engine", exact=True).first.wait_for(timeout=600_000)
        page.wait_for_timeout(_QUIET_SECONDS * 1000)
        page.unroute_all(behavior="ignoreErrors")
    return list(sent.values())


def measure(template: Path, submissions: int, votes: int, clock: Clock) -> dict[str, float]:
    print(f"Measuring {submissions:,} submissions and {votes:,} votes...", file=sys.stderr)
    home = shutil.copytree(template, template.with_name(f"home-{submissions}"))
    os.environ[HOME_VARIABLE] = str(home)
    copy_submission(home, submissions)
    yard = Yard()
    cast_votes(yard, submissions, votes)
    return dict([*commands(clock), *sensors(clock, yard), *partition_page(clock, yard)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--submissions", type=int, default=5000)
    parser.add_argument("--votes", type=int, default=1_000_000)
    parser.add_argument("--cpu", action="store_true", help="count CPU seconds, as on a busy machine")
    options = parser.parse_args()
    clock = cpu_seconds if options.cpu else time.perf_counter
    with tempfile.TemporaryDirectory() as scratch:
        template = submit_one(Path(scratch))
        tenth, whole = (
            measure(template, options.submissions // part, options.votes // part, clock) for part in (10, 1)
        )
    print(f"{'CPU seconds' if options.cpu else 'seconds':48}{'a tenth':>9}{'all':>9}{'growth':>9}")
    for name, seconds in whole.items():
        if name in tenth:
            print(f"{name:48}{tenth[name]:9.3f}{seconds:9.3f}{seconds / max(tenth[name], 1e-3):8.1f}x")


if __name__ == "__main__":
    main()

"""Many submissions under live traffic and `kill -9`: `python -m benchmarks.soak [--submissions 100] [--seed 0]`.

The seed fixes the specs and the order of the blows, though not what each process is doing when it is hit.
It exits with 1 if a status is untrue, an acknowledged vote is missing, or anything has leaked.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import sqlalchemy as sa

from modelyard.control import actions, intake
from modelyard.control.cleanup import collect_garbage
from modelyard.core.documents import read_document
from modelyard.core.reporting import every
from modelyard.installation.endpoints import live_label
from modelyard.registry.records import SERVING, Status
from modelyard.registry.tables import leases
from tests import tiny
from tests.homes import Installation, wait_until, write_chats

SETTINGS = {
    "arenas": {"soak": {"retirement": {"max_live": 3}}},
    "automation": {"teardown_grace_seconds": 0},
}
VICTIMS = {
    "worker": "modelyard.backends.worker",
    "run": "--multiprocessing-fork",
    "endpoint": "modelyard.serving",
    "gateway": "modelyard.gateway",
    "daemon": "dagster._daemon",
}
HELLO = [{"role": "user", "content": "What is your name?"}]
IN_FLIGHT, VERSIONS_PER_ADAPTER, PATIENCE = 6, 20, 900


class Soak:
    def __init__(self, home: Installation, seed: int) -> None:
        self.home, self.yard = home, home.yard
        self.specs, self.blows = random.Random(seed), random.Random(seed + 1)
        self.kills: Counter[str] = Counter()
        self.requests: Counter[object] = Counter()
        self.votes: dict[str, str] = {}
        self.dataset = write_chats(home.folder / "chats.jsonl")
        self.client = httpx.Client(timeout=120, trust_env=False)
        self.url = home.up()["gateway"]

    def post(self, route: str, **body: object) -> httpx.Response:
        return self.client.post(self.url + route, json=body)

    def submit(self, number: int) -> None:
        wait_until(lambda: len(self.yard.submissions.find(Status.PENDING)) < IN_FLIGHT, PATIENCE)
        spec = self.home.spec(
            arena="soak",
            dataset=self.dataset,
            training={"seed": number // VERSIONS_PER_ADAPTER},
            generation={"temperature": round(self.specs.random(), 2)},
        )
        intake.submit(self.yard, read_document(spec), "soak", folder=spec.parent)

    def strike(self) -> None:
        """The kind that was hit least so far, since workers are rarely there to be hit."""
        found = {kind: self.home.processes(argument) for kind, argument in VICTIMS.items()}
        present = [kind for kind in self.blows.sample(sorted(found), len(found)) if found[kind]]
        if present:
            kind = min(present, key=self.kills.__getitem__)
            with suppress(psutil.NoSuchProcess):
                self.blows.choice(found[kind]).kill()
                self.kills[kind] += 1

    def chat_and_vote(self) -> None:
        try:
            chat = self.post("/v1/chat/completions", model="soak", messages=HELLO)
            self.requests[chat.status_code] += 1
            battle = self.post("/api/v1/battles", arena="soak", messages=HELLO)
            if battle.is_success:
                id, winner = battle.json()["id"], "ab"[len(self.votes) % 2]
                if self.post(f"/api/v1/battles/{id}/vote", winner=winner).is_success:
                    self.votes[id] = winner
        except httpx.TransportError:
            self.requests["cut off with the gateway"] += 1

    def settle(self) -> None:
        wait_until(lambda: not self.yard.submissions.find(Status.PENDING), PATIENCE)

    def untrue_statuses(self) -> list[str]:
        deployer = self.yard.deployer("local")
        return [
            f"{each.id} is {each.status}"
            for each in self.yard.submissions.find()
            if each.status in (Status.PENDING, Status.FAILED, Status.CANCELLED)
            or (each.status in SERVING) != bool(each.url)
            or deployer.probe(live_label(each)) != each.url
        ]

    def missing_votes(self) -> list[str]:
        """A second vote on a battle is answered with the one that stands."""
        return [
            f"the vote on {id}"
            for id, winner in self.votes.items()
            if self.post(f"/api/v1/battles/{id}/vote", winner="tie").json().get("winner") != winner
        ]

    def leaks(self) -> list[str]:
        collect_garbage(self.yard)
        with self.yard.database.read() as connection:
            held = connection.scalars(
                sa.select(leases.c.resource).where(leases.c.expires_at > time.time())
            ).all()
        patterns = ("store/quantized_checkpoint*", "jobs/*", "scratch/*", "resume/*", "endpoints/*")
        files = [file for pattern in patterns for file in self.home.path.glob(pattern)]
        return [str(leak) for leak in (*self.home.processes(), *held, *files)]


def lasting(find: Callable[[], list[str]], seconds: float = 120) -> list[str]:
    """What the sensors, and leases that expire, have not put right in this time."""
    with suppress(AssertionError):
        wait_until(lambda: not find(), seconds)
    return find()


def run(home: Installation, submissions: int, seed: int, kill_seconds: float) -> list[str]:
    soak = Soak(home, seed)
    soak.submit(0)
    soak.settle()
    with every(1, soak.chat_and_vote):
        with every(kill_seconds, soak.strike):
            for number in range(1, submissions):
                soak.submit(number)
            soak.settle()
        failed = home.yard.submissions.find(Status.FAILED)
        for submission in failed:
            actions.retry(home.yard, submission.id, "soak")
        soak.settle()
    print("killed:", dict(soak.kills))
    print("failed, and then retried:", dict(Counter(each.reason.split(".")[0] for each in failed)))
    print("chat requests, by outcome:", dict(soak.requests))
    print("acknowledged votes:", len(soak.votes))

    faults = lasting(soak.untrue_statuses) + soak.missing_votes()
    print("statuses:", dict(Counter(each.status.value for each in home.yard.submissions.find())))
    home.run("down")
    for submission in home.yard.submissions.find(*SERVING):
        actions.teardown(home.yard, submission.id, "soak")
    return faults + lasting(soak.leaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--submissions", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kill-seconds", type=float, default=20, help="the time between blows")
    options, folder, began = parser.parse_args(), Path(tempfile.mkdtemp(prefix="soak-")), time.monotonic()
    home = Installation(folder / "home", tiny.write_model(folder / "model"))
    home.configure(SETTINGS)
    home.environment |= {"MODELYARD_CPUS": "1", "OMP_NUM_THREADS": "1"}
    try:
        faults = run(home, options.submissions, options.seed, options.kill_seconds)
    finally:
        home.close()
    if faults:
        sys.exit("\n".join([*faults, f"The home is kept in {home.path}."]))
    shutil.rmtree(folder)
    print(
        f"Every status is true, no vote is missing and nothing leaked, after {time.monotonic() - began:.0f} s."
    )


if __name__ == "__main__":
    main()

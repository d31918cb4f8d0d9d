"""Decides who launches a submission's run, and follows it to its end from outside Dagster.

A run is launched either by a daemon's sensor, or by a runner that the command starts. The daemon is the one of
`modelyard up`, or a *host's*: that of a team's own Dagster deployment, which has loaded `build_definitions`.
"""

import fcntl
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import IO

from filelock import FileLock

from modelyard.control import actions
from modelyard.control.actions import undeployed_best
from modelyard.control.runs import is_winding_down
from modelyard.control.service import Service
from modelyard.core.home import Home
from modelyard.installation.addresses import asset_addresses
from modelyard.installation.stages import DATASET, EVALUATION
from modelyard.installation.yard import Yard
from modelyard.registry.records import Launcher, Status, Submission
from orchestration.dead_runs import end_dead_runs
from orchestration.services import Runner, Services, start_runner

_HOST_LOCK = "host.lock"


def _choose_launcher(yard: Yard, submission: Submission, *, wait: bool) -> Launcher:
    """Who launches what a command has submitted. `wait` says whether the command stays for the result."""
    if _unread_assets(submission) or is_hosted(yard.home):
        return "sensor"  # only a host can read its assets, and its team expects every run in its UI
    return "sensor" if not wait and Services(yard).is_running("daemon") else "command"


def sensor_launches(home: Home, *, in_host: bool) -> bool:
    """Whether the calling sensor should launch this home's submissions. A host's sensor takes priority over `up`'s."""
    if in_host:
        _hold_until_exit(home.folder("services") / _HOST_LOCK)
    return in_host or not is_hosted(home)


def is_hosted(home: Home) -> bool:
    """Whether a host's code server that has evaluated our sensor is still alive, however busy it is."""
    folder = home.folder("services")
    # If two processes tested the lock at once, one would mistake the other for a host.
    with FileLock(folder / f"asking-{_HOST_LOCK}"), (folder / _HOST_LOCK).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@cache
def _hold_until_exit(path: Path) -> IO[str]:
    """Lock the file until this process exits.

    The cache keeps it open, and the system releases it even after a crash.
    """
    file = path.open("a+")
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


def _unread_assets(submission: Submission) -> list[str]:
    return [address for address in asset_addresses(submission.document) if address not in submission.sources]


class Launch:
    """Starts a runner for the submissions that a command has claimed, or hands them to a sensor."""

    def __init__(self, yard: Yard, submissions: Sequence[Submission], *, wait: bool = True) -> None:
        self._yard = yard
        self.ids = [submission.id for submission in submissions]
        self._own_ids: list[str] = []
        for submission in submissions:
            if submission.status is Status.PENDING and submission.launcher == "command":
                if _choose_launcher(yard, submission, wait=wait) == "command":
                    self._own_ids.append(submission.id)
                else:
                    self._hand_to_sensor(submission)
        self._runner: Runner | None = start_runner(yard, self._own_ids) if self._own_ids else None

    def is_over(self, submissions: Sequence[Submission]) -> bool:
        """Whether all have ended. This also fails those whose run has died, since there may be no daemon to do so."""
        exited = self._runner if self._runner and not self._runner.process.is_running() else None
        if pending := [each.id for each in submissions if each.status is Status.PENDING]:
            end_dead_runs(self._yard, pending, exited_runner_log=exited.log if exited else None)
            return False
        if exited:
            return True
        if undeployed_best(self._yard, submissions):
            return False
        return not any(is_winding_down(self._yard, each) for each in submissions)

    def cancel(self, actor: str) -> None:
        actions.interrupt(self._yard, self.ids, actor)
        wait_for_runs(self._yard, self._yard.submissions.find(ids=self.ids))

    def _hand_to_sensor(self, submission: Submission) -> None:
        if (assets := _unread_assets(submission)) and not is_hosted(self._yard.home):
            notice = (
                f"Waiting for the Dagster deployment that can read {assets[0]}. Start the one that passes this "
                "asset to build_definitions, with its sensors on."
            )
            self._yard.journal.log(submission.id, DATASET.name, notice, "warning")
        self._yard.submissions.requeue(submission)


def evaluate_now(yard: Yard, id: str, actor: str) -> None:
    """Evaluate a model again, and return once the new evaluation is in or has failed."""
    submission = actions.evaluate_again(yard, id, actor)
    runner = start_runner(yard, [id]) if _choose_launcher(yard, submission, wait=True) == "command" else None
    while runner.process.is_running() if runner else Service(yard, actor).activity(id).evaluating:
        if EVALUATION.result(yard.journal.stages(id)):
            return
        time.sleep(0.2)


def wait_for_runs(yard: Yard, submissions: Sequence[Submission]) -> None:
    """Give cancelled runs a moment to end their workers."""
    while any(is_winding_down(yard, each) for each in submissions):
        time.sleep(0.05)

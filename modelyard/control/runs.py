"""Who is working on a submission. A run or a runner is alive for as long as it renews its lease."""

import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

from modelyard.installation.yard import Yard
from modelyard.registry.records import Status, Submission

_STARTUP_SECONDS = 60
_WIND_DOWN_SECONDS = 10


def run_lease(run_id: str) -> str:
    return f"run:{run_id}"


def runner_lease(id: str) -> str:
    """The lease that the command line's runner holds, from before the first run until after the scores."""
    return f"runner:{id}"


@contextmanager
def heartbeat(yard: Yard, run_id: str) -> Iterator[None]:
    with yard.leases.hold(_home_lease(yard, run_id), 1000), yard.leases.hold(run_lease(run_id), 1000):
        yield


def await_next_step(yard: Yard, id: str, run_id: str, stage: str) -> None:
    """Say that a run with a process per step lives on, although nothing renews its lease until the next one.

    If no further step comes, a sensor finds the run over and ends the submission.
    """
    progress = {
        "stage": stage,
        "activity": "waiting for the next step",
        "done": 0,
        "total": None,
        "figures": {},
    }
    for submission in yard.submissions.find(Status.PENDING, id=id, run_id=run_id):
        yard.submissions.set_progress(submission, progress | {"between_steps": True})


def runs_elsewhere(yard: Yard, run_id: str) -> bool:
    """Whether the run is alive in another home that shares the registry."""
    return yard.leases.is_held(run_lease(run_id)) and not yard.leases.is_held(_home_lease(yard, run_id))


def is_winding_down(yard: Yard, submission: Submission) -> bool:
    """Whether its run is still ending its workers or recording its last stage, just after the status changed."""
    is_recent = abs(time.time() - submission.changed_at) < _WIND_DOWN_SECONDS
    return is_recent and yard.leases.is_held(run_lease(str(submission.run_id)))


def is_building(yard: Yard, submission: Submission) -> bool:
    return submission.status is Status.PENDING or is_winding_down(yard, submission)


def is_abandoned(yard: Yard, submission: Submission) -> bool:
    """Whether it is pending, although the run or the runner that claimed it shows no sign of life."""
    if submission.status is not Status.PENDING:
        return False
    if submission.run_id:
        is_between_steps = (submission.progress or {}).get("between_steps")
        return not is_between_steps and not yard.leases.is_held(run_lease(submission.run_id))
    overdue = submission.launcher == "command" and time.time() - submission.changed_at > _STARTUP_SECONDS
    return overdue and not yard.leases.is_held(runner_lease(submission.id))


def _home_lease(yard: Yard, run_id: str) -> str:
    return f"{run_lease(run_id)}@{socket.gethostname()}:{yard.home.root}"

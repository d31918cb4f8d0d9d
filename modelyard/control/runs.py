"""Tracks which run is working on a submission, and decides what that run may do to it.

A Dagster run, or the command line's runner, counts as alive for as long as it renews its lease.
"""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from modelyard.control.cleanup import stop_endpoints
from modelyard.core.errors import CancelledError, ConflictError, ModelyardError, TransientError
from modelyard.core.redaction import describe
from modelyard.installation.stages import ENDPOINT, SCORE_STAGES, STAGES, TRAINING_STAGES
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING, StageRecord, Status, Submission
from modelyard.stages.step import Product, Step

_STARTUP_SECONDS = 60
_WIND_DOWN_SECONDS = 10
_ACTOR = "pipeline"
_STOPPED = (Status.FAILED, Status.CANCELLED)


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
    """Record that a run with a process per step is still alive, although nothing renews its lease between steps.

    If no further step comes, a sensor sees that the run is over and ends the submission.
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
    """Whether the submission is pending, although the run or the runner that claimed it shows no sign of life."""
    if submission.status is not Status.PENDING:
        return False
    if submission.run_id:
        is_between_steps = (submission.progress or {}).get("between_steps")
        return not is_between_steps and not yard.leases.is_held(run_lease(submission.run_id))
    overdue = submission.launcher == "command" and time.time() - submission.changed_at > _STARTUP_SECONDS
    return overdue and not yard.leases.is_held(runner_lease(submission.id))


def _home_lease(yard: Yard, run_id: str) -> str:
    return f"{run_lease(run_id)}@{socket.gethostname()}:{yard.home.root}"


# What a run may do to the submission that it builds, and what its stages mean for the status.


class DeclinedError(ModelyardError):
    """The submission's status does not let a stage run. Nothing about the submission changes."""


class NotDueError(DeclinedError, CancelledError):
    """The stage is declined although nothing has failed, so its run ends as cancelled."""


@dataclass(frozen=True)
class Attempt:
    """One run's work on one submission. Only a run that has claimed the submission changes its status."""

    yard: Yard
    id: str
    run_id: str
    number: int

    @classmethod
    def begin(cls, yard: Yard, id: str, run_id: str, stages: set[str], *, by_hand: bool) -> "Attempt":
        """Claim a pending submission whose last stage is among `stages`.

        A run that a person launched also retries a submission that failed or was cancelled.
        """
        submission = yard.submissions.get(id)
        if submission.until in stages:
            if submission.status in _STOPPED and by_hand and submission.run_id != run_id:
                with suppress(ConflictError):  # another step of this run was quicker
                    yard.statuses.reopen(
                        submission, "Dagster UI", "materialized again", "command", submission.until
                    )
                submission = yard.submissions.get(id)
            if yard.submissions.claim(submission, run_id) and submission.attempt > 1:
                # An inactive model's endpoint outlasts its attempt.
                stop_endpoints(yard, replace(submission, attempt=submission.attempt - 1))
        return cls(yard, id, run_id, submission.attempt)

    def claimed(self) -> Submission | None:
        """The submission, for as long as this run is responsible for it."""
        found = self.yard.submissions.find(
            Status.PENDING, id=self.id, run_id=self.run_id, attempt=self.number
        )
        return next(iter(found), None)

    def admits(self, submission: Submission, stage: str) -> bool:
        """Whether the stage should run. Raises if skipping it would make the run look as if it had done the work."""
        id, status, is_ours = submission.id, submission.status, submission.run_id == self.run_id
        is_too_far = submission.until == "adapter" and stage not in TRAINING_STAGES
        if submission.attempt != self.number:
            raise NotDueError(f"{id} has a newer attempt, which another run takes care of.")
        if (is_ours and status is Status.FAILED) or (is_too_far and status is Status.PENDING):
            return False  # another step of this run has failed, or is still training
        if is_too_far:
            raise NotDueError(f"{id} stops at its adapter. Use the redeploy job to deploy it.")
        if stage in SCORE_STAGES and status not in SERVING:
            raise NotDueError(f"{id} is {status}, and only a model that serves is scored.")
        if status is Status.FAILED and (stage == ENDPOINT.name or stage not in self.yard.journal.stages(id)):
            raise DeclinedError(f"{id} has failed: {submission.reason}\nUse the retry job to try it again.")
        if status in (Status.CANCELLED, Status.TORNDOWN):
            job = "retry" if status is Status.CANCELLED else "redeploy"
            raise NotDueError(f"{id} is {status}: {submission.reason}\nUse the {job} job to bring it back.")
        if stage == ENDPOINT.name and status is Status.PENDING and not is_ours:
            raise NotDueError(f"Another run is deploying {id}.")
        return True

    def stop_if_due(self, seen: Submission, stage: str, seconds: float) -> None:
        """Raise if someone has ended the submission, or if the stage has passed its deadline."""
        now = self.yard.submissions.get(seen.id)
        has_ended = now.status != seen.status and now.status in (*_STOPPED, Status.TORNDOWN)
        if has_ended or now.attempt != seen.attempt:
            # A step of this same run has failed, and cancelling the run would hide that.
            kind = (
                DeclinedError if (now.status, now.run_id) == (Status.FAILED, self.run_id) else CancelledError
            )
            raise kind(f"{seen.id} is now {now.status}: {now.reason}")
        if (limit := self.yard.settings.deadline_seconds.get(stage)) and seconds > limit:
            raise TransientError(f"It took over {limit:g} s. Raise deadline_seconds.{stage} in the settings.")

    def run(self, stage: str, work: Callable[[Step], Product], step: Step) -> Product:
        """Do a stage's work, record what it made, and move the status if the stage ends the attempt."""
        yard, submission, began = self.yard, step.submission, time.monotonic()
        try:
            step.reporter.progress("starting", 0, None)
            product = _checked(stage, work(step), step)
        finally:
            yard.submissions.set_progress(submission, None)
        seconds = time.monotonic() - began
        yard.journal.record(
            StageRecord(
                submission.id,
                stage,
                submission.attempt,
                product.key,
                seconds,
                product.cached,
                product.summary,
                time.time(),
            )
        )
        if product.refusal:
            yard.journal.log(submission.id, stage, product.refusal, "error")
            self.fail(ModelyardError(product.refusal))
        elif product.key:
            yard.journal.log(
                submission.id, stage, "reused" if product.cached else f"done in {seconds:.1f} s", "done"
            )
        if stage == submission.until == "adapter" and self.claimed():
            with suppress(ConflictError):
                yard.statuses.move(submission, Status.TRAINED, _ACTOR, "stopped at the adapter, as asked")
        return product

    def fail(self, error: BaseException) -> None:
        """Fail or cancel the submission, if this run is still responsible for it."""
        if claimed := self.claimed():
            status = Status.CANCELLED if isinstance(error, CancelledError) else Status.FAILED
            exit_code = error.exit_code if isinstance(error, ModelyardError) else 1
            with suppress(ConflictError):
                self.yard.statuses.move(claimed, status, _ACTOR, describe(error), exit_code=exit_code)


def _checked(name: str, product: Product, step: Step) -> Product:
    """Apply a stage's checks. A blocking check that fails refuses the product, and a passing score lets traffic in."""
    stage = STAGES[name]
    if product.key is None or not stage.checks:
        return product
    result = stage.parse(product.summary)
    failed = {check: verdict for check in stage.checks if not (verdict := check.judge(result)).passed}
    if not failed and stage.holds_traffic(step.spec):
        step.yard.submissions.stop_awaiting(step.submission, name)
    refusals = (verdict.description for check, verdict in failed.items() if check.blocking)
    return replace(product, refusal=next(refusals, None))

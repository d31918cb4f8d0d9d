"""Finds the runs whose process is gone, and ends what they left unfinished.

A run renews a lease in the registry for as long as it lives. If `down` stopped it, its submission goes back in the
queue. If it died, its submission fails. Commands do this too, since there may be no daemon, so this module
imports Dagster only where it must.
"""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from modelyard.control.cleanup import stop_endpoints
from modelyard.control.runs import is_abandoned, run_lease, runner_lease, runs_elsewhere
from modelyard.core.errors import ModelyardError
from modelyard.core.home import Home
from modelyard.core.processes import last_lines
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status, Submission
from orchestration.instance import LAUNCHER_TAG

if TYPE_CHECKING:
    import dagster as dg

    from resources.namespace import Namespace

_ACTOR = "reconciler"
_RECHECK_SECONDS = 2
_INTERRUPTION_FILE = "services/code/interrupted.json"
T = TypeVar("T")


def end_dead_runs(
    yard: Yard,
    ids: list[str] | None = None,
    *,
    instance: "dg.DagsterInstance | None" = None,
    exited_runner_log: Path | None = None,
) -> None:
    """Fail or cancel the pending submissions that no run will finish.

    Args:
        ids: Look only at these submissions.
        instance: Dagster's history, which knows whether a run with a process per step is over, and how a run ended.
        exited_runner_log: Given when the runner of `ids` has exited, so that its leases need not expire first.
    """

    def finished_run(submission: Submission) -> "dg.DagsterRun | None":
        if not instance or not submission.run_id or yard.leases.is_held(run_lease(submission.run_id)):
            return None
        run = instance.get_run_by_id(submission.run_id)
        return run if run and run.is_finished else None

    def is_unchanged(seen: Submission) -> bool:
        now = yard.submissions.get(seen.id)
        return (now.changed_at, now.run_id, now.progress) == (seen.changed_at, seen.run_id, seen.progress)

    def end(seen: Submission, status: Status, reason: str) -> None:
        # Someone else may have ended it first. An endpoint that cannot be stopped now is later removed as an orphan.
        with suppress(ModelyardError):
            if is_unchanged(seen):
                yard.statuses.move(seen, status, _ACTOR, reason)
                stop_endpoints(yard, seen)

    def fail(seen: Submission, detail: str = "") -> None:
        reason = f"Its run died. `modelyard retry {seen.id}` continues where it stopped.\n{detail}"
        end(seen, Status.FAILED, reason.strip())

    others = []
    for submission in yard.submissions.find(Status.PENDING, ids=ids):
        if run := finished_run(submission):
            if run.is_failure_or_canceled and not run.is_failure:
                end(submission, Status.CANCELLED, "its run was terminated")
            else:
                fail(submission)
        elif exited_runner_log and submission.launcher == "command":
            fail(submission, "" if submission.run_id else last_lines(exited_runner_log, 3))
        else:
            others.append(submission)
    for submission in _confirmed_dead(others, lambda each: is_abandoned(yard, each)):
        fail(submission)


def close_dead_runs(
    yard: Yard, instance: "dg.DagsterInstance", names: "Namespace", repository: "dg.RepositoryDefinition"
) -> None:
    """End this home's dead runs in Dagster's history, where a killed run would stay STARTED for ever."""
    import dagster as dg

    from assets.graph import ASSET_NAMES
    from resources.namespace import IMPLICIT_JOB, OWNER_TAG
    from resources.pipeline import runs_in_process

    def is_ours(run: dg.DagsterRun) -> bool:
        if run.job_name.startswith(IMPLICIT_JOB):  # the Materialize button's job may mix teams' assets
            selected = run.asset_selection or set()
            return bool(selected) and selected <= set(map(names.key, ASSET_NAMES))
        return run.tags.get(OWNER_TAG) == names.tags()[OWNER_TAG]

    def has_steady_heartbeat(run: dg.DagsterRun) -> bool:
        """A run with a process per step sends no heartbeat between its steps, although it is alive."""
        return repository.has_job(run.job_name) and runs_in_process(repository.get_job(run.job_name))

    def looks_dead(run: dg.DagsterRun) -> bool:
        now = None if yard.leases.is_held(run_lease(run.run_id)) else instance.get_run_by_id(run.run_id)
        return now is not None and not now.is_finished

    state, due = dg.DagsterRunStatus, time.time() - yard.settings.automation.run_start_seconds
    unfinished = instance.get_run_records(
        dg.RunsFilter(statuses=[state.STARTING, state.STARTED, state.CANCELING])
    )
    overdue = [record.dagster_run for record in unfinished if record.update_timestamp.timestamp() < due]
    ours = [run for run in overdue if is_ours(run) and has_steady_heartbeat(run)]
    for run in _confirmed_dead(ours, looks_dead):
        # Cancelling a submission's run would cancel the submission too, which nobody has asked for.
        if run.tags.get("dagster/partition") and run.status != state.CANCELING:
            instance.report_run_failed(run, "Its process is gone.")
        else:
            instance.report_run_canceled(run, "Its process is gone.")


def _confirmed_dead(candidates: Iterable[T], looks_dead: Callable[[T], bool]) -> list[T]:
    """The candidates that look dead on two checks, a moment apart.

    One check is not enough: when a laptop wakes from sleep, every lease has expired until its holder renews it.
    """
    suspects = list(filter(looks_dead, candidates))
    time.sleep(_RECHECK_SECONDS if suspects else 0)
    return list(filter(looks_dead, suspects))


def note_interruption(home: Home, record: Path) -> None:
    """Remember that the code server was stopped, by renaming its record. That needs no registry and no free space."""
    record.replace(home.root / _INTERRUPTION_FILE)


def requeue_if_interrupted(yard: Yard) -> None:
    """Call this before `end_dead_runs`, which would fail the work that `down` interrupted."""
    if (reminder := yard.home.root / _INTERRUPTION_FILE).exists():
        requeue_submissions(yard)
        reminder.unlink(missing_ok=True)


def requeue_submissions(yard: Yard) -> None:
    """Put the daemon's pending submissions back in the queue, but not those of a runner or another home."""
    for submission in yard.submissions.find(Status.PENDING):
        if submission.run_id and runs_elsewhere(yard, submission.run_id):
            continue
        was_the_daemons = submission.launcher == "sensor" or submission.run_id
        if was_the_daemons and not yard.leases.is_held(runner_lease(submission.id)):
            yard.submissions.requeue(submission)


def close_interrupted_runs(yard: Yard, instance: "dg.DagsterInstance") -> None:
    """Cancel the runs that ended with the code server. Those that a person queued stay queued."""
    import dagster as dg

    state = dg.DagsterRunStatus
    for run in instance.get_runs(
        dg.RunsFilter(statuses=[state.QUEUED, state.STARTING, state.STARTED, state.CANCELING])
    ):
        if LAUNCHER_TAG in run.tags or runs_elsewhere(yard, run.run_id):
            continue
        if run.status != state.QUEUED or "dagster/sensor_name" in run.tags:
            instance.report_run_canceled(
                run, "modelyard was stopped. Unfinished work continues in a new run."
            )

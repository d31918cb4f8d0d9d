"""Who is working on a submission. A run or a runner is alive for as long as it renews its lease."""

import time

from modelyard.lifecycle.cleanup import stop_endpoints
from modelyard.registry.records import Status, Submission
from modelyard.yard import Yard

_STARTUP_SECONDS = 60


def run_lease(run_id: str) -> str:
    return f"run:{run_id}"


def runner_lease(id: str) -> str:
    """Held by the command line's runner, from before the first run until after the scores."""
    return f"runner:{id}"


def is_abandoned(yard: Yard, submission: Submission) -> bool:
    if submission.status is not Status.PENDING:
        return False
    if submission.run_id:
        return not yard.leases.is_held(run_lease(submission.run_id))
    overdue = submission.launcher == "command" and time.time() - submission.changed_at > _STARTUP_SECONDS
    return overdue and not yard.leases.is_held(runner_lease(submission.id))


def fail_abandoned(yard: Yard, submission: Submission, actor: str, detail: str = "") -> None:
    reason = f"Its run died. `modelyard retry {submission.id}` continues where it stopped.\n{detail}".strip()
    yard.statuses.move(submission, Status.FAILED, actor, reason)
    stop_endpoints(yard, submission)

"""The life-cycle actions, which the command line, the Dagster jobs and the REST API all call.

Deploying the best member of a sweep is one of them.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress

from modelyard.control.cleanup import Freed, delete_if_unheld, release
from modelyard.core.errors import ConflictError
from modelyard.installation.endpoints import deployer_of, live_label
from modelyard.installation.models import model_named
from modelyard.installation.spec import spec_of, weights_spec_of
from modelyard.installation.stages import ADAPTER, EVALUATION, REWARD_MODEL, STAGES, training_of
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING, Launcher, Status, Submission
from modelyard.training.config import EVALUATING, TRAINING, HeldOutScore, ranked

_FIXES = {
    Status.PENDING: "Wait for it, or run `modelyard cancel {id}`.",
    Status.DEPLOYED: "To take it out of service, run `modelyard deactivate {id}` or `modelyard teardown {id}`.",
}
_NOT_ACTIVE = (Status.INACTIVE, Status.TRAINED, Status.FAILED, Status.CANCELLED, Status.TORNDOWN)


def undeployed_best(yard: Yard, members: Sequence[Submission]) -> tuple[Submission, HeldOutScore] | None:
    """The member with the best held-out score, and that score, if a finished sweep has yet to deploy its best."""
    sweep = weights_spec_of(members[0]).sweep if members and members[0].sweep else None
    if not sweep or not sweep.deploy_best:
        return None
    if any(member.status is Status.PENDING or member.until == "endpoint" for member in members):
        return None
    if any(member.interrupted for member in members):
        return None
    runs = [
        (each, training_of(yard.journal.stages(each.id))) for each in members if each.status is Status.TRAINED
    ]
    scored = [(member, run.held_out) for member, run in runs if run and run.held_out]
    return scored[ranked([score for _, score in scored])[0]] if scored else None


def deploy_best(yard: Yard, best: Submission, score: HeldOutScore, launcher: Launcher) -> Submission:
    reason = f"the best of its sweep, with held-out {score}"
    return yard.statuses.reopen(best, "sweep", reason, launcher, "endpoint")


def available(yard: Yard, submission: Submission) -> list[str]:
    """The actions that would be accepted now, and would change something."""
    status = submission.status
    if status is Status.PENDING:
        return ["stop", "cancel"] if _is_training(submission) else ["cancel"]
    is_needed = status in SERVING and submission.id in yard.submissions.blend_members()
    can_reach = yard.has_serving_profile(submission)
    teardown = ["teardown"] if can_reach and not is_needed and status is not Status.TORNDOWN else []
    if status in (Status.FAILED, Status.CANCELLED):
        return ["retry", *teardown]
    if status is not Status.DEPLOYED:
        return ["redeploy", *teardown] if can_reach else []
    pin = "unpin" if submission.pinned else "pin"
    return [pin, "deactivate", *teardown] if yard.aliases.may_release(submission) else [pin]


def cancel(yard: Yard, id: str, actor: str, reason: str = "") -> Submission:
    """Abandon a pending submission. Its run notices, and ends its worker."""
    submission = _require_status(yard, id, "cancelled", Status.PENDING)
    return yard.statuses.move(submission, Status.CANCELLED, actor, reason or f"cancelled by {actor}")


def stop(yard: Yard, id: str, actor: str, reason: str = "") -> Submission:
    """End training after its current step. The submission keeps those weights, and goes on with them."""
    submission = _require_status(yard, id, "stopped", Status.PENDING)
    now = submission.progress
    if not now or not _is_training(submission):
        doing = f"is at {now['stage']} ({now['activity']})" if now else "has not begun"
        raise ConflictError(
            f"{id} {doing}, so there is no training to stop. {_FIXES[Status.PENDING].format(id=id)}"
        )
    # The submission now needs the stopped weights. Its run sees the hold on them, and asks its worker for them.
    yard.holds.add(STAGES[now["stage"]].stopped_key(submission), id, submission.attempt)
    yard.journal.log(id, now["stage"], f"stopped by {actor}" + (f": {reason}" if reason else ""))
    return submission


def interrupt(yard: Yard, ids: list[str], actor: str) -> None:
    """Cancel those of the submissions that are still pending, after Ctrl-C. An interrupted sweep deploys nothing."""
    for submission in yard.submissions.find(Status.PENDING, ids=ids):
        with suppress(ConflictError):
            yard.statuses.move(
                submission, Status.CANCELLED, actor, f"interrupted by {actor}", interrupted=True
            )


def retry(yard: Yard, id: str, actor: str, reason: str = "", *, launcher: Launcher = "sensor") -> Submission:
    """Try again what failed or was cancelled. Finished stages are reused, and training resumes."""
    submission = _require_status(yard, id, "retried", *_NOT_ACTIVE)
    return yard.statuses.reopen(
        submission, actor, reason or f"retried by {actor}", launcher, submission.until
    )


def redeploy(
    yard: Yard, id: str, actor: str, reason: str = "", *, launcher: Launcher = "sensor"
) -> Submission:
    """Bring a trained or retired model into service, rebuilding only what is missing."""
    submission = yard.submissions.get(id)
    stopped = submission.status is Status.DEPLOYED and not deployer_of(yard, submission).is_running(
        live_label(submission)
    )
    if stopped and launcher == "command":
        model_named(yard, id)  # this starts its endpoint, if it has one
        return yard.submissions.get(id)
    submission = _require_status(yard, id, "redeployed", *_NOT_ACTIVE)
    return yard.statuses.reopen(submission, actor, reason or f"redeployed by {actor}", launcher, "endpoint")


def deactivate(yard: Yard, id: str, actor: str, reason: str = "") -> Submission:
    """Take a model out of its arena's traffic. Its endpoint runs until it is torn down."""
    submission = _require_status(yard, id, "deactivated", Status.DEPLOYED)
    return yard.statuses.move(submission, Status.INACTIVE, actor, reason or f"deactivated by {actor}")


def teardown(yard: Yard, id: str, actor: str, reason: str = "", *, wait: bool = True) -> Submission:
    """Free a model's endpoint and checkpoint. Its spec, adapter, votes and lineage stay."""
    submission = _require_status(yard, id, "torn down", Status.DEPLOYED, *_NOT_ACTIVE)
    deployer_of(yard, submission)  # raises if its profile is gone, since the endpoint could not be removed
    reason = reason or f"torn down by {actor}"
    if submission.status in (Status.INACTIVE, Status.FAILED, Status.CANCELLED) and submission.reason:
        reason = f"{reason}. It was {submission.status}: {submission.reason}"
    if submission.status is Status.DEPLOYED:
        yard.submissions.refuse_if_blended(id)  # before the first step, so that a refusal changes nothing
        submission = yard.statuses.move(submission, Status.INACTIVE, actor, reason)
    if submission.status is not Status.TORNDOWN:
        submission = yard.statuses.move(submission, Status.TORNDOWN, actor, reason)
    if wait:
        release(yard, submission)
    return submission


def delete(yard: Yard, id: str, actor: str) -> Freed:
    """Remove a submission for good: its spec, its log, and the artifacts that only it holds."""
    submission = teardown(
        yard, _require_status(yard, id, "deleted", Status.DEPLOYED, *_NOT_ACTIVE).id, actor, wait=False
    )
    freed = release(yard, submission).deleted
    keys = yard.holds.drop(id, "", submission.attempt)
    yard.statuses.delete(submission)
    return Freed(freed | {key: size for key in keys if (size := delete_if_unheld(yard, key))})


def evaluate_again(yard: Yard, id: str, actor: str) -> Submission:
    """Drop a model's evaluation, so that the next scoring run repeats it."""
    submission = _require_status(yard, id, "evaluated", Status.DEPLOYED)
    if spec_of(submission).evaluation is None:
        raise ConflictError(f"The spec of {id} has no `evaluation`. Submit `from: {id}` with one.")
    yard.journal.ask_again(id, EVALUATION.name)
    yard.journal.log(id, EVALUATION.name, f"asked for again by {actor}")
    return submission


def pin(yard: Yard, id: str, actor: str, reason: str = "") -> Submission:
    """Keep the sensors from retiring a model."""
    return _set_pinned(yard, id, True, f"pinned by {actor}", reason)


def unpin(yard: Yard, id: str, actor: str, reason: str = "") -> Submission:
    """Let the sensors retire a model again."""
    return _set_pinned(yard, id, False, f"unpinned by {actor}", reason)


ACTIONS: dict[str, Callable[..., Submission]] = {
    action.__name__: action for action in (cancel, stop, retry, redeploy, deactivate, teardown, pin, unpin)
}


def _is_training(submission: Submission) -> bool:
    now = submission.progress or {}
    return now.get("stage") in (ADAPTER.name, REWARD_MODEL.name) and now["activity"] in (TRAINING, EVALUATING)


def _set_pinned(yard: Yard, id: str, pinned: bool, event: str, reason: str) -> Submission:
    yard.submissions.set_pinned(id, pinned)
    yard.journal.log(id, "status", f"{event}: {reason}" if reason else event)
    return yard.submissions.get(id)


def _require_status(yard: Yard, id: str, verb: str, *allowed: Status) -> Submission:
    submission = yard.submissions.get(id)
    if submission.status not in allowed:
        fix = _FIXES.get(submission.status, "To bring it into service, run `modelyard redeploy {id}`.")
        raise ConflictError(f"{id} is {submission.status}, so it cannot be {verb}. {fix.format(id=id)}")
    return submission

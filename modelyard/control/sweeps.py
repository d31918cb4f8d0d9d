"""Chooses the best of a sweep."""

from collections.abc import Sequence

from modelyard.installation.yard import Yard
from modelyard.registry.records import Launcher, Status, Submission


def undeployed_best(yard: Yard, members: Sequence[Submission]) -> tuple[Submission, float] | None:
    """The member with the lowest held-out loss, if a finished sweep should deploy one and has not yet."""
    if not members or not (members[0].document.get("sweep") or {}).get("deploy_best"):
        return None
    if any(member.status is Status.PENDING or member.until == "endpoint" for member in members):
        return None
    if any(member.interrupted for member in members):
        return None
    trained = [member for member in members if member.status is Status.TRAINED]
    losses = [
        (member, yard.journal.stages(member.id)["adapter"].summary.get("held_out_loss_after"))
        for member in trained
    ]
    return min(
        ((member, loss) for member, loss in losses if loss is not None),
        key=lambda pair: pair[1],
        default=None,
    )


def deploy_best(yard: Yard, best: Submission, loss: float, launcher: Launcher) -> Submission:
    reason = f"the best of its sweep, with a held-out loss of {loss:.4f}"
    return yard.statuses.reopen(best, "sweep", reason, launcher, "endpoint")

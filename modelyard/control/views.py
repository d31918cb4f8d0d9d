"""A submission as the command line and the REST API show it."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from operator import itemgetter
from typing import Any

from modelyard.control.overview import alias_roles, gateway_address
from modelyard.core.errors import InputError, NotFoundError
from modelyard.core.schema import suggest
from modelyard.installation.endpoints import deployer_of, live_label
from modelyard.installation.stage_table import BUILD_STAGES, STAGES, figures
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING, Stage, Status, Submission

_COSTS = ("loss", "bytes", "kl_", "_seconds")
"""Figures whose names contain one of these are better when lower."""


def status_view(yard: Yard, submission: Submission) -> dict[str, Any]:
    stages = yard.journal.stages(submission.id)
    history = [
        {
            "status": step.status,
            "attempt": step.attempt,
            "by": step.actor,
            "reason": step.reason,
            "at": timestamp(step.at),
        }
        for step in yard.submissions.history(submission.id)
    ]
    view = _view(yard, submission, yard.aliases.protected(), _timings(submission, stages))
    labels = {
        "tags": submission.document.get("tags", []),
        "description": submission.document.get("description", ""),
    }
    return (
        view
        | labels
        | {"alias": alias_roles(yard).get(submission.id), "figures": figures(stages), "history": history}
    )


def status_views(
    yard: Yard, submissions: Sequence[Submission], *, timings: bool = True
) -> list[dict[str, Any]]:
    """Many submissions' views, without their figures and history. The stages' `timings` are slow to read."""
    protected, roles, labels = yard.aliases.protected(), alias_roles(yard), yard.submissions.labels()
    stages = yard.journal.stages_named(*BUILD_STAGES, summaries=False) if timings else {}
    return [
        _view(yard, each, protected, _timings(each, stages.get(each.id, {})))
        | labels[each.id]
        | {"alias": roles.get(each.id)}
        for each in submissions
    ]


def find_views(
    yard: Yard,
    columns: Mapping[str, str | None],
    tags: Sequence[str] = (),
    sort: str | None = None,
    *,
    timings: bool = True,
) -> list[dict[str, Any]]:
    """The submissions with these values and all of these tags: oldest first, or by a figure, best first."""
    given: dict[str, Any] = {name: value for name, value in columns.items() if value is not None}
    if given.get("status", Status.PENDING) not in list(Status):
        raise InputError(
            f"There is no status {given['status']!r:.40}. {suggest(given['status'], map(str, Status))}"
        )
    views = status_views(yard, yard.submissions.find(documents=False, **given), timings=timings)
    views = [view for view in views if set(tags) <= set(view["tags"])]
    if sort is None:
        return views
    stage_of = {figure: name for name, stage in STAGES.items() for figure in stage.figures}
    if sort not in stage_of:
        raise InputError(f"There is no figure {sort!r:.40} to sort by. {suggest(sort, stage_of)}")
    stages, is_cost = yard.journal.stages_named(stage_of[sort]), any(word in sort for word in _COSTS)
    values = {view["id"]: figures(stages[view["id"]]).get(sort) for view in views}
    views = [view | {sort: values[view["id"]]} for view in views]
    measured = sorted(
        (view for view in views if view[sort] is not None), key=itemgetter(sort), reverse=not is_cost
    )
    return measured + [view for view in views if view[sort] is None]


def evaluation_view(yard: Yard, submission: Submission) -> dict[str, Any]:
    stage = yard.journal.stages(submission.id).get("evaluation")
    if stage and stage.summary:
        return stage.summary
    if not submission.document.get("evaluation"):
        raise NotFoundError(f"{submission.id} has no evaluation. Its spec asks for none.")
    said = [line for line in yard.journal.lines(submission.id) if line.stage == "evaluation"]
    if said and said[-1].level == "error":
        raise NotFoundError(
            f"The evaluation of {submission.id} failed: {said[-1].message}\n"
            f"Once that is fixed, run `modelyard evaluation {submission.id} --again`."
        )
    raise NotFoundError(f"{submission.id} has no evaluation. It has not finished yet.")


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _timings(submission: Submission, stages: Mapping[str, Stage]) -> list[dict[str, Any]]:
    return [
        {"name": name, "seconds": round(stage.seconds, 2), "cached": stage.cached, "key": stage.key}
        for name in BUILD_STAGES
        if (stage := stages.get(name)) and stage.key and stage.attempt == submission.attempt
    ]


def _url(yard: Yard, submission: Submission) -> str | None:
    """Where it answers. A model without weights has no port of its own."""
    if not submission.has_endpoint:
        return gateway_address(yard) if submission.status in SERVING else None
    # Asking a node or a cluster would be slow, and the reconciler keeps their URLs true.
    is_dead = (
        submission.url
        and yard.serves_locally(submission)
        and not deployer_of(yard, submission).is_running(live_label(submission))
    )
    return None if is_dead else submission.url


def _view(
    yard: Yard, submission: Submission, protected: set[str], stages: list[dict[str, Any]]
) -> dict[str, Any]:
    return {
        "id": submission.id,
        "status": submission.status.value,
        "reason": submission.reason,
        "exit_code": submission.exit_code,
        "url": _url(yard, submission),
        "stages": stages,
        "name": submission.name,
        "version": submission.version,
        "attempt": submission.attempt,
        "arena": submission.arena,
        "sweep": submission.sweep,
        "pinned": submission.pinned or submission.id in protected,
        "awaiting": submission.awaiting,
        "asleep": submission.asleep,
        "progress": submission.progress,
        "run_id": submission.run_id,
        "created_at": timestamp(submission.created_at),
        "changed_at": timestamp(submission.changed_at),
    }

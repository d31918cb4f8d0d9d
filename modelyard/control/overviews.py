"""What an owner sees of one alias or one model: how it stands, what can be done now, and what that would change."""

import time
from dataclasses import dataclass

from modelyard.control import actions, views
from modelyard.control.report import Period, Report, find_report, plain_series
from modelyard.core.errors import NotFoundError
from modelyard.installation.settings import PromotionSettings
from modelyard.installation.spec import spec_of
from modelyard.installation.stages import DATASET, STAGES, Records
from modelyard.installation.yard import Yard
from modelyard.registry.aliases import Roles
from modelyard.registry.holds import Uploads
from modelyard.registry.records import LogLine, Status, Submission
from modelyard.registry.traffic import Traffic

_DAY_SECONDS = 86_400


@dataclass(frozen=True, kw_only=True)
class Standing:
    """An alias as it is now. A name with no promoted version has no `roles`."""

    name: str
    roles: Roles | None
    changed_at: float | None
    after_rollback: Roles | None
    """None if a rollback would be refused."""
    rules: PromotionSettings


@dataclass(frozen=True, kw_only=True)
class Version:
    status: views.StatusView
    previews: dict[str, Roles]
    """Those of `promote`, `canary` and `shadow` that are possible now, each with the roles that would result."""
    min_agreement: float | None
    """The agreement at which its spec lets it take over as a shadow."""


@dataclass(frozen=True, kw_only=True)
class AliasOverview:
    alias: Standing
    versions: list[Version]
    report: Report | None
    series: list[Period]
    history: list[views.MoveEntry]


@dataclass(frozen=True, kw_only=True)
class ModelOverview(Version):
    status: views.FullStatusView
    alias: Standing
    actions: list[str]
    """The actions on the model itself that are possible now."""
    base_model: str
    datasets: list[str]
    """Their addresses, and for an upload the name of its file."""
    rows: int | None
    labels: int | None
    requests: int
    """In the last 24 hours, on any route."""
    failed: int
    failed_checks: list[str]
    losses: views.LossCurves
    log: list[LogLine]


def of_alias(yard: Yard, name: str) -> AliasOverview:
    versions, history = yard.submissions.find(name=name), yard.aliases.history(name)
    if not versions and not history:
        raise NotFoundError(f"There is no alias '{name}', and no model has that name.")
    alias = yard.aliases.find(name)
    report = find_report(yard, alias) if alias else None
    statuses = views.status_views(yard, versions, timings=False)
    return AliasOverview(
        alias=_standing(yard, name),
        versions=[
            Version(status=status, previews=_previews(yard, each), min_agreement=_min_agreement(each))
            for each, status in zip(versions, statuses, strict=True)
        ],
        report=report,
        series=report.series if report else plain_series(yard, name),
        history=views.move_entries(history),
    )


def of_model(yard: Yard, id: str, after: int) -> ModelOverview:
    submission = yard.submissions.get(id)
    spec, stages = spec_of(submission), yard.journal.stages(id)
    data, traffic = DATASET.result(stages), Traffic(yard.database).window(id, time.time() - _DAY_SECONDS)
    filenames = {upload.address: upload.filename for upload in Uploads(yard.database).all()}
    return ModelOverview(
        status=views.status_view(yard, submission),
        previews=_previews(yard, submission),
        min_agreement=_min_agreement(submission),
        alias=_standing(yard, submission.name),
        actions=actions.available(yard, submission),
        base_model=filenames.get(spec.origin, spec.origin),
        datasets=[filenames.get(address, address) for address in spec.datasets],
        rows=data.rows if data else None,
        labels=data.labels if data else None,
        requests=traffic.requests,
        failed=traffic.errors,
        failed_checks=_failed_checks(stages),
        losses=views.loss_view(yard, submission),
        log=yard.journal.lines(id, after),
    )


def _standing(yard: Yard, name: str) -> Standing:
    alias = yard.aliases.find(name)
    return Standing(
        name=name,
        roles=yard.aliases.roles(alias) if alias else None,
        changed_at=alias.changed_at if alias else None,
        after_rollback=yard.aliases.preview_rollback(alias) if alias else None,
        rules=yard.settings.promotion,
    )


def _previews(yard: Yard, submission: Submission) -> dict[str, Roles]:
    return yard.aliases.previews(submission.id) if submission.status is Status.DEPLOYED else {}


def _min_agreement(submission: Submission) -> float | None:
    takeover = submission.document.get("takeover")
    return takeover.get("min_agreement") if takeover else None


def _failed_checks(recorded: Records) -> list[str]:
    return [
        verdict.description
        for stage in STAGES.values()
        if stage.checks and (result := stage.result(recorded))
        for check in stage.checks
        if not (verdict := check.judge(result)).passed
    ]

"""Presents submissions to people: an overview of all models, one submission in full, and several side by side."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, cast

from pydantic import with_config
from typing_extensions import TypedDict  # before Python 3.12, pydantic accepts only this one

from modelyard.core.documents import dotted_fields
from modelyard.core.errors import InputError, NotFoundError
from modelyard.core.processes import service_address
from modelyard.core.schema import suggest
from modelyard.installation.addresses import reads_callers_text
from modelyard.installation.endpoints import deployer_of, live_label
from modelyard.installation.spec import spec_of
from modelyard.installation.stages import (
    ADAPTER,
    BASE_MODEL,
    BUILD_STAGES,
    DATASET,
    EVALUATION,
    STAGES,
    Records,
    figures,
    training_of,
)
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING, Alias, Move, Promotion, Status, Submission, Transition
from modelyard.registry.traffic import Traffic
from modelyard.registry.votes import vote_counts
from modelyard.store.manifest import artifact_key
from modelyard.training.curves import draw_losses

_LOWER_IS_BETTER = ("loss", "bytes", "kl_", "_seconds")
"""Figures whose names contain one of these are better when lower."""
_SOURCE_STAGES = (BASE_MODEL.name, DATASET.name)
REPORT_PREFIX = "file_report-"
"""The reports of `evaluation --prompts`, each of which is its artifact's summary."""
_NOT_SETTINGS = ("name", "from", "sweep", "description", "tags")
_MOVES: dict[Move, str] = {
    "promote": "{id} was promoted{instead}.",
    "rollback": "Rolled back{away} to {id}.",
    "remove": "{id} was unpromoted.",
    "canary": "{id} became a canary.",
    "undo canary": "The canary {id} was undone.",
    "shadow": "{id} became a shadow.",
    "end shadow": "The shadow {id} was ended.",
    "widen": "The share of {id} was widened.",
    "end fallback": "{id} stopped being the fallback.",
}


# The overview: whether each model serves, why, under which alias, and where.


def gateway_address(yard: Yard) -> str | None:
    """The address of the gateway that `up` runs, or else the one that the settings fix."""
    if address := service_address(yard.home, "gateway"):
        return address
    settings = yard.settings.gateway
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return f"http://{host}:{settings.port}" if settings.port else None


def alias_roles(yard: Yard) -> dict[str, str]:
    """Each model's role in its alias, such as canary or shadow, by the model's id."""
    roles = {}
    for alias in yard.aliases.all():
        roles[alias.current] = alias.name
        if alias.canary:
            roles[alias.canary] = f"{alias.name} (canary, {alias.canary_percent:g}%)"
        roles |= {
            id: f"{alias.name} ({role})" for role in ("shadow", "fallback") if (id := getattr(alias, role))
        }
    return roles


def origins(submission: Submission) -> dict[str, str]:
    spec = spec_of(submission)
    return {"base_model": spec.origin, "dataset": ", ".join(spec.datasets) or "none"}


def withheld(what: str, id: str) -> str:
    return f"{what} may quote what callers wrote, so it is left out here. `modelyard logs {id}` has it."


def public_reason(submission: Submission, state: Submission | Transition) -> str:
    """The reason for a status, as Dagster and the webhook may show it. An error can quote the rows."""
    may_hold_an_error = state.status in (Status.FAILED, Status.TORNDOWN)  # a teardown repeats the last reason
    if may_hold_an_error and reads_callers_text(submission.document):
        return withheld("The reason", submission.id)
    return state.reason


def overview_version(yard: Yard) -> str:
    """A hash that changes whenever `overview` would, and is much quicker to compute."""
    serving = [(each.id, each.awaiting) for each in yard.submissions.find(*SERVING, documents=False)]
    return artifact_key(
        "models",
        "1",
        transition=getattr(yard.submissions.last_transition(), "id", None),
        serving=serving,
        roles=alias_roles(yard),
        votes=vote_counts(yard.database),
        gateway=gateway_address(yard),
    )


def overview(yard: Yard) -> list[dict[str, Any]]:
    """A row for each model: those that serve, then those being built, then the rest, each newest first."""
    ratings = {(row.arena, row.id): row.rating for row in yard.leaderboard() if row.battles}
    roles, gateway = alias_roles(yard), gateway_address(yard)
    return [
        {
            "id": each.id,
            "status": each.status.value,
            "alias": roles.get(each.id),
            "arena": each.arena,
            "rating": ratings.get((each.arena, each.id)),
            "gateway": gateway if each.status in SERVING else None,
            "reason": f"waits for {' and '.join(each.awaiting)}"
            if _is_held_back(each)
            else public_reason(each, each),
            **origins(each),
        }
        for each in _live_first(yard.submissions.find())
    ]


def _is_held_back(submission: Submission) -> bool:
    return submission.status is Status.DEPLOYED and bool(submission.awaiting)


def _live_first(submissions: Iterable[Submission]) -> list[Submission]:
    rank = {Status.DEPLOYED: 0, Status.INACTIVE: 1, Status.PENDING: 2}
    return sorted(submissions, key=lambda each: (rank.get(each.status, 3), -each.created_at))


# A submission as the command line and the REST API show it.


class Timing(TypedDict):
    name: str
    seconds: float
    cached: bool
    key: str


@with_config(extra="allow")  # a sorted list adds the figure that it is sorted by
class StatusView(TypedDict):
    id: str
    status: str
    reason: str
    exit_code: int
    url: str | None
    stages: list[Timing]
    name: str
    version: int
    attempt: int
    arena: str | None
    sweep: str | None
    pinned: bool
    awaiting: list[str]
    asleep: bool
    progress: dict[str, Any] | None
    run_id: str | None
    created_at: str
    changed_at: str
    tags: list[str]
    description: str
    alias: str | None
    alias_news: str | None
    """The latest that has happened to it in its alias, if that is newer than `reason`."""
    is_rollback_target: bool
    """Whether a rollback of its alias needs this version."""


class HistoryEntry(TypedDict):
    status: str
    attempt: int
    by: str
    reason: str
    at: str


class MoveEntry(TypedDict):
    action: Move
    model: str
    replaced: str | None
    """The version that a promotion or a rollback took the alias from."""
    what: str
    """The move, in a sentence."""
    by: str
    reason: str
    at: str


class FullStatusView(StatusView):
    figures: dict[str, Any]
    history: list[HistoryEntry]
    moves: list[MoveEntry]
    """The promotions, trials and rollbacks that it had a part in."""


def move_entries(history: Sequence[Promotion]) -> list[MoveEntry]:
    """An alias's history, in which each move also names the version that it replaced."""
    entries: list[MoveEntry] = []
    current = None
    for move in history:
        id, replaced = move.submission, None
        if move.action in ("promote", "rollback"):
            current, replaced = id, current
        elif move.action == "remove":
            current = None
        instead, away = (f" in place of {replaced}", f" from {replaced}") if replaced else ("", "")
        entries.append(
            MoveEntry(
                action=move.action,
                model=id,
                replaced=replaced,
                what=_MOVES[move.action].format(id=id, instead=instead, away=away),
                by=move.actor,
                reason=move.reason,
                at=timestamp(move.at),
            )
        )
    return entries


def canary_record(yard: Yard, alias: Alias) -> str:
    """How the alias's canary has answered so far, in a sentence."""
    window = Traffic(yard.database, f"alias:{alias.name}").window(str(alias.canary), alias.changed_at)
    if not window.requests:
        return "As a canary it has had no request."
    return f"As a canary it failed {window.errors:,} of {window.requests:,} requests."


def _alias_news(yard: Yard) -> dict[str, tuple[float, str]]:
    """For each model that has had a part in an alias: when that last changed, and how it stands."""
    news = {}
    for history in yard.aliases.histories().values():
        for move, entry in zip(history, move_entries(history), strict=True):
            # The reason matters most to the version that lost its place.
            why = f" {move.reason}".rstrip()
            news[move.submission] = (
                move.at,
                entry["what"] + why * (move.action in ("undo canary", "end shadow")),
            )
            if replaced := entry["replaced"]:
                news[replaced] = move.at, entry["what"] + why * (move.action == "rollback")
    for alias in yard.aliases.all():
        if alias.canary:
            news[alias.canary] = alias.changed_at, canary_record(yard, alias)
    return news


def status_view(yard: Yard, submission: Submission) -> FullStatusView:
    stages, spec = yard.journal.stages(submission.id), spec_of(submission)
    history = [
        HistoryEntry(
            status=step.status, attempt=step.attempt, by=step.actor, reason=step.reason, at=timestamp(step.at)
        )
        for step in yard.submissions.history(submission.id)
    ]
    view = _viewer(yard)(submission, stages, spec.tags, spec.description)
    moves = move_entries(yard.aliases.history(submission.name))
    own = [move for move in moves if submission.id in (move["model"], move["replaced"])]
    return {**view, "figures": figures(stages), "history": history, "moves": own}


def status_views(yard: Yard, submissions: Sequence[Submission], *, timings: bool = True) -> list[StatusView]:
    """Many submissions' views, without their figures and history. The stages' `timings` are slow to read."""
    view, labels = _viewer(yard), yard.submissions.labels()
    stages = yard.journal.stages_named(*BUILD_STAGES, summaries=False) if timings else {}
    return [view(each, stages.get(each.id, {}), *labels[each.id]) for each in submissions]


def find_views(
    yard: Yard,
    columns: Mapping[str, str | None],
    tags: Sequence[str] = (),
    sort: str | None = None,
    *,
    timings: bool = True,
) -> list[StatusView]:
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
    stages, is_cost = (
        yard.journal.stages_named(stage_of[sort]),
        any(word in sort for word in _LOWER_IS_BETTER),
    )
    values: dict[str, Any] = {view["id"]: figures(stages[view["id"]]).get(sort) for view in views}
    measured = [view for view in views if values[view["id"]] is not None]
    measured.sort(key=lambda view: values[view["id"]], reverse=not is_cost)
    unmeasured = [view for view in views if values[view["id"]] is None]
    return [cast(StatusView, {**view, sort: values[view["id"]]}) for view in measured + unmeasured]


def evaluation_view(yard: Yard, submission: Submission) -> dict[str, Any]:
    stage = yard.journal.stages(submission.id).get(EVALUATION.name)
    if stage and stage.summary:
        return stage.summary
    if not spec_of(submission).evaluation:
        if reports := file_reports(yard, submission.id):
            return reports[-1]
        raise NotFoundError(
            f"{submission.id} has no evaluation. Its spec asks for none, so give --prompts FILE."
        )
    said = [line for line in yard.journal.lines(submission.id) if line.stage == EVALUATION.name]
    if said and said[-1].level == "error":
        raise NotFoundError(
            f"The evaluation of {submission.id} failed: {said[-1].message}\n"
            f"Once that is fixed, run `modelyard evaluation {submission.id} --again`."
        )
    raise NotFoundError(f"{submission.id} has no evaluation. It has not finished yet.")


def file_reports(yard: Yard, id: str) -> list[dict[str, Any]]:
    """A model's latest report on each file that it was evaluated on, oldest first."""
    keys = {
        hold.key for hold in yard.holds.each() if hold.holder == id and hold.key.startswith(REPORT_PREFIX)
    }
    manifests = sorted(filter(None, map(yard.store.find, keys)), key=lambda each: each.created_at)
    return [each.summary for each in manifests]


class LossCurves(TypedDict, total=False):
    """Pairs of a step and its loss. A model that was not trained here has neither."""

    losses: list[tuple[int, float]]
    held_out_losses: list[tuple[int, float]]


def loss_view(yard: Yard, submission: Submission) -> LossCurves:
    """The loss by step. While the model trains, that is a sample of the steps so far, with no held-out loss."""
    now = submission.progress
    if now and now["stage"] == ADAPTER.name and now.get("losses"):
        return {"losses": [(step, loss) for step, loss in now["losses"]], "held_out_losses": []}
    trained = training_of(yard.journal.stages(submission.id))
    return {"losses": trained.losses, "held_out_losses": trained.held_out_losses} if trained else {}


def without_losses(progress: dict[str, Any] | None) -> dict[str, Any] | None:
    return progress and {name: value for name, value in progress.items() if name != "losses"}


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _timings(submission: Submission, stages: Records) -> list[Timing]:
    return [
        {"name": name, "seconds": round(stage.seconds, 2), "cached": stage.cached, "key": stage.key}
        for name in BUILD_STAGES
        if (stage := stages.get(name)) and stage.key and stage.attempt == submission.attempt
    ]


def _url(yard: Yard, submission: Submission) -> str | None:
    """The address where the model answers. A model without weights has no port, so it answers at the gateway."""
    if not submission.has_endpoint:
        return gateway_address(yard) if submission.status in SERVING else None
    # Asking a node or a cluster would be slow, and the reconciler keeps their URLs up to date.
    is_dead = (
        submission.url
        and yard.serves_locally(submission)
        and not deployer_of(yard, submission).is_running(live_label(submission))
    )
    return None if is_dead else submission.url


def _viewer(yard: Yard) -> Callable[[Submission, Records, list[str], str], StatusView]:
    """Read the aliases once, for any number of views."""
    protected, roles = yard.aliases.protected(), alias_roles(yard)
    news, rollback_targets = _alias_news(yard), yard.aliases.rollback_targets()

    def view(submission: Submission, stages: Records, tags: list[str], description: str) -> StatusView:
        moved_at, standing = news.get(submission.id, (0, None))
        return {
            "id": submission.id,
            "status": submission.status.value,
            "reason": submission.reason,
            "exit_code": submission.exit_code,
            "url": _url(yard, submission),
            "stages": _timings(submission, stages),
            "name": submission.name,
            "version": submission.version,
            "attempt": submission.attempt,
            "arena": submission.arena,
            "sweep": submission.sweep,
            "pinned": submission.pinned or (submission.id in protected and submission.status in SERVING),
            "awaiting": submission.awaiting,
            "asleep": submission.asleep,
            "progress": without_losses(submission.progress),
            "run_id": submission.run_id,
            "created_at": timestamp(submission.created_at),
            "changed_at": timestamp(submission.changed_at),
            "tags": tags,
            "description": description,
            "alias": roles.get(submission.id),
            "alias_news": standing if moved_at >= submission.changed_at else None,
            "is_rollback_target": rollback_targets.get(submission.name) == submission.id,
        }

    return view


# Submissions side by side.


class Comparison(TypedDict):
    """Each list has a value for each of the `ids`."""

    ids: list[str]
    status: list[str]
    settings: dict[str, list[Any]]
    """Only those that differ."""
    figures: dict[str, list[Any]]
    failures: list[list[dict[str, Any]]]


def compare(yard: Yard, ids: Sequence[str], *, quote_files: bool = True) -> Comparison:
    """Without `quote_files`, the failures leave out those of `evaluation --prompts`, which may quote callers."""
    if not ids:
        raise InputError("Name the submissions to compare.")
    submissions = [yard.submissions.get(id) for id in dict.fromkeys(ids)]
    stages = [yard.journal.stages(submission.id) for submission in submissions]
    reports = [file_reports(yard, submission.id) for submission in submissions]
    settings = [
        dotted_fields(
            {name: value for name, value in submission.document.items() if name not in _NOT_SETTINGS}
        )
        # Compare the content too, since a file at the same path may have changed between submissions.
        | {f"{name} content": found[name].key for name in _SOURCE_STAGES if name in found}
        for submission, found in zip(submissions, stages, strict=True)
    ]
    return {
        "ids": [submission.id for submission in submissions],
        "status": [submission.status.value for submission in submissions],
        "settings": {
            name: values
            for name, values in _columns(settings).items()
            if any(value != values[0] for value in values)
        },
        "figures": _columns([figures(found) | _field_accuracies(found) for found in stages])
        | _columns(_file_figures(reports)),
        "failures": [
            _failures(found) + [failure for report in own for failure in report["failures"] if quote_files]
            for found, own in zip(stages, reports, strict=True)
        ],
    }


def comparison_rows(comparison: Comparison) -> list[list[Any]]:
    """Lay a comparison out as a table's rows: what is compared, then a value for each submission."""
    named: dict[str, list[Any]] = {
        "status": comparison["status"],
        **comparison["settings"],
        **comparison["figures"],
    }
    return [[name, *values] for name, values in named.items()]


def failure_rows(comparison: Comparison) -> list[list[Any]]:
    """A row for each prompt that any model got wrong: the prompt, the expected reply, and each model's wrong reply."""
    replies = [
        {(each["prompt"], each["expected"]): each["reply"] for each in side}
        for side in comparison["failures"]
    ]
    return [[*case, *wrong] for case, wrong in _columns(replies).items()]


def loss_picture(yard: Yard, ids: Sequence[str]) -> bytes | None:
    """Draw the submissions' loss curves in one PNG. Returns None if none of them was trained here."""
    curves = {id: training for id in ids if (training := training_of(yard.journal.stages(id)))}
    return draw_losses(curves) if curves else None


def _field_accuracies(recorded: Records) -> dict[str, float]:
    report = EVALUATION.result(recorded)
    return {f"accuracy of {name}": share for name, share in report.fields.items()} if report else {}


def _file_figures(reports: Sequence[Sequence[Mapping[str, Any]]]) -> list[dict[str, float]]:
    """Each model's figures on the files that it was evaluated on. They share a row only if the test was the same."""
    files = {report["test"]: report["prompts"] for own in reports for report in own}
    names = {
        test: file if list(files.values()).count(file) == 1 else f"{file} ({test[:6]})"
        for test, file in files.items()
    }
    return [
        {
            f"{figure} on {names[report['test']]}": value
            for report in own
            for figure, value in {
                "accuracy": report["accuracy"],
                **{f"accuracy of {name}": share for name, share in report["fields"].items()},
                f"win_rate against {report['baseline']}": report.get("win_rate"),
            }.items()
            if value is not None
        }
        for own in reports
    ]


def _failures(recorded: Records) -> list[dict[str, Any]]:
    report = EVALUATION.result(recorded)
    return [failure.model_dump() for failure in report.failures] if report else []


def _columns(rows: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    return {name: [row.get(name) for row in rows] for row in rows for name in row}

"""Every action and query that users can make, each implemented once.

The command line, `Client` and Dagster's jobs call these methods. Each one's `route` is its place in the REST API: the
gateway serves it there, and from another machine the command line and `Client` call it there.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from modelyard.arena.leaderboard import Row
from modelyard.control import actions, feedback, overviews, promotion, views
from modelyard.control.actions import undeployed_best
from modelyard.control.report import Report, draw_curve, report
from modelyard.control.runs import is_abandoned, is_building, run_lease, runner_lease
from modelyard.core.errors import NotFoundError
from modelyard.core.reporting import LineReporter
from modelyard.datasets.config import DatasetConfig
from modelyard.evaluation.reports import Suspect
from modelyard.installation.addresses import as_list, resolve_paths
from modelyard.installation.models import submission_behind
from modelyard.installation.spec import MAX_SWEEP
from modelyard.installation.stages import EVALUATION
from modelyard.installation.yard import Yard
from modelyard.registry.records import Alias, LogLine, Promotion, Source, Status, Submission, Transition
from modelyard.registry.request_log import Outcome, Search

Json = dict[str, Any]
Action = Literal["cancel", "stop", "retry", "redeploy", "deactivate", "teardown", "pin", "unpin"]
ALL = 2**31 - 1
"""Pass this as a `limit` to get everything."""
MEASURE_LOG = "measure"
"""The `stage` of the log lines that `measure` writes."""
NO_NUL = r"^[^\x00]*$"
"""Text that is stored in a column must match this, since PostgreSQL cannot store a NUL character."""

_Reason = Annotated[str, Field(max_length=1000, pattern=NO_NUL, description="Why, for the history.")]
_Ids = Annotated[list[str], Field(max_length=MAX_SWEEP)]
_Limit = Annotated[int, Field(ge=1, le=ALL)]
_After = Annotated[int, Field(ge=0, le=ALL)]
_Method = TypeVar("_Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Route:
    """A method's route under /api/v1. Arguments that are not in the path go in a POST's JSON body, or in the query."""

    verb: str
    path: str
    method: Callable[..., Any]
    status: int
    reads_files: bool
    """Whether it reads users' files, which the gateway does in a worker process."""

    @property
    def result_type(self) -> Any:
        return self.method.__annotations__["return"]


ROUTES: list[Route] = []


def route(verb: str, path: str, status: int = 200, reads_files: bool = False) -> Callable[[_Method], _Method]:
    def register(method: _Method) -> _Method:
        ROUTES.append(Route(verb, path, method, status, reads_files))
        return method

    return register


@dataclass(frozen=True)
class Activity:
    building: bool
    """Whether it is pending, or its run is still recording the last stage."""
    running: bool
    """Whether a run may still add to its log, as while it is scored."""
    evaluating: bool
    """Whether an evaluation was requested again, and has neither finished nor failed."""


@dataclass(frozen=True)
class Progress:
    ended: bool
    lines: list[LogLine]
    doing: dict[str, Json | None]
    """What each submission is doing now."""


@dataclass(frozen=True)
class Deletion:
    id: str
    artifacts: int
    bytes: int


@dataclass(frozen=True, kw_only=True)
class AliasWithHistory(Alias):
    history: list[Promotion]


class Service:
    def __init__(self, yard: Yard, actor: str) -> None:
        self.yard = yard
        self.actor = actor

    # Submissions.

    @route("GET", "/training/jobs")
    @route("GET", "/models")
    def submissions(
        self,
        name: str | None = None,
        status: str | None = None,
        arena: str | None = None,
        tag: Annotated[list[str] | None, Field(max_length=64)] = None,
        sort: str | None = None,
        sweep: str | None = None,
        timings: bool = True,
    ) -> list[views.StatusView]:
        """What `modelyard status --json` prints. Without the stages' `timings`, a long list is quicker."""
        columns = {"name": name, "status": status, "arena": arena, "sweep": sweep}
        return views.find_views(self.yard, columns, tag or (), sort, timings=timings)

    @route("GET", "/training/jobs/{id}")
    @route("GET", "/models/{id}")
    def status(self, id: str) -> views.FullStatusView:
        return views.status_view(self.yard, self.yard.submissions.get(id))

    @route("GET", "/models/{id}/overview")
    def model_overview(self, id: str, after: _After = 0) -> overviews.ModelOverview:
        """All that a model's page shows, with the actions that are possible now. Its log begins `after` that id."""
        return overviews.of_model(self.yard, id, after)

    @route("GET", "/models/{id}/history")
    def history(self, id: str) -> list[Transition]:
        """Each change of status: who, when and why."""
        return self.yard.submissions.history(self.yard.submissions.get(id).id)

    @route("GET", "/training/jobs/{id}/logs")
    def logs(self, id: str, after: _After = 0) -> list[LogLine]:
        """A job's log. To follow it, give the `id` of the last line seen as `after`."""
        return self.yard.journal.lines(self.yard.submissions.get(id).id, after)

    @route("GET", "/models/{id}/activity")
    def activity(self, id: str) -> Activity:
        yard, submission = self.yard, self.yard.submissions.get(id)
        is_pending = submission.status is Status.PENDING and not is_abandoned(yard, submission)
        has_run = any(map(yard.leases.is_held, (runner_lease(id), run_lease(str(submission.run_id)))))
        return Activity(is_building(yard, submission), is_pending or has_run, self._is_evaluating(submission))

    @route("GET", "/training/progress")
    def progress(self, id: _Ids, after: _After = 0) -> Progress:
        """Follow several jobs at once, such as a sweep's. Repeat `id` for each."""
        submissions = self.yard.submissions.find(ids=id)
        ended = self._have_ended(submissions)  # check first, so that the last lines are not missed
        doing = {each.id: views.without_losses(each.progress) for each in submissions}
        return Progress(ended, self.yard.journal.lines_of(id, after), doing)

    @route("POST", "/training/interrupt", status=204)
    def interrupt(self, ids: _Ids) -> None:
        """Cancel those of the jobs that are still pending, as Ctrl-C does. An interrupted sweep deploys nothing."""
        actions.interrupt(self.yard, ids, self.actor)

    @route("POST", "/training/jobs/{id}/cancel")
    def cancel(self, id: str, reason: _Reason = "") -> views.FullStatusView:
        return self.act(id, "cancel", reason)

    @route("DELETE", "/models/{id}")
    def delete(self, id: str) -> Deletion:
        """Remove a submission for good, with the files that only it holds."""
        freed = actions.delete(self.yard, id, self.actor)
        return Deletion(id, freed.artifacts, freed.bytes)

    # Evaluations and comparisons.

    @route("GET", "/models/{id}/evaluation")
    def evaluation(self, id: str) -> Json:
        """The paired win rate against the baseline, its interval, and the worst regressions."""
        return views.evaluation_view(self.yard, self.yard.submissions.get(id))

    @route("POST", "/models/{id}/evaluation", status=202)
    def evaluate_again(self, id: str) -> views.FullStatusView:
        """Repeat the evaluation, for example after a promotion or a failure. There is no report until it finishes."""
        return views.status_view(self.yard, actions.evaluate_again(self.yard, id, self.actor))

    @route("POST", "/models/{id}/measure", reads_files=True)
    def measure(
        self,
        id: str,
        prompts: str | None = None,
        against: str | None = None,
        system: str | None = None,
        tools: list[Json] | None = None,
        again: bool = False,
    ) -> Json:
        """Evaluate a model on `prompts`, an upload's address, or `against` another model. This creates no version.

        `system` and `tools` are for rows that have none. Progress goes to the model's log. The replies and the report
        are kept, so sending this again continues where it stopped, and `again` asks the models anew.
        """
        from modelyard.control.measuring import measure
        from modelyard.control.uploads import uploaded_files

        file = next(iter(uploaded_files(self.yard, prompts).values())) if prompts else None
        id = submission_behind(self.yard, id).id
        reporter = LineReporter(lambda line: self.yard.journal.log(id, MEASURE_LOG, line))
        return measure(self.yard, id, file, against, reporter, system=system, tools=tools or (), again=again)

    @route("GET", "/models/{id}/losses")
    def losses(self, id: str) -> views.LossCurves:
        """The loss by step, in training and on the held-out rows. While it trains, the steps so far."""
        return views.loss_view(self.yard, self.yard.submissions.get(id))

    @route("GET", "/models/{id}/thumbs")
    def thumbs(self, id: str, limit: Annotated[int, Field(ge=1, le=10_000)] = 100) -> list[Json]:
        """A model's thumbs, newest first, with their comments, and their chats where text is kept."""
        return self.yard.votes.thumbs_of(self.yard.submissions.get(id).id, limit)

    @route("GET", "/compare")
    def compare(self, id: _Ids) -> views.Comparison:
        """The settings that differ, and the figures. Repeat `id` for each model."""
        return views.compare(self.yard, id)

    @route("GET", "/compare/losses.png")
    def loss_picture(self, id: _Ids) -> bytes:
        """The models' loss curves in one picture."""
        if picture := views.loss_picture(self.yard, id):
            return picture
        raise NotFoundError("None of these was trained here, so there are no loss curves.")

    @route("GET", "/leaderboard")
    def leaderboard(self, arena: str | None = None, source: Source = "people") -> list[Row]:
        """The models, best first. With `source=model`, they are ranked by model-labelled votes."""
        return self.yard.leaderboard(arena, source)

    # Aliases.

    @route("POST", "/models/{id}/promote")
    def promote(
        self,
        id: str,
        reason: _Reason = "",
        canary: float | None = None,
        shadow: bool = False,
        cascade: float | None = None,
        changed_at: float | None = None,
    ) -> Alias:
        """Point the alias, which is the spec's name, at this version.

        A `canary` first gets that percentage of its requests. A `shadow` only gets a copy of each. `cascade` is a
        minimum agreement, and starts a shadow that takes over the share on which it can prove that. With the alias's
        `changed_at` as you last saw it, this is refused if the alias has changed since.
        """
        return promotion.promote(
            self.yard, id, self.actor, reason, canary, shadow=shadow, cascade=cascade, changed_at=changed_at
        )

    @route("POST", "/aliases/{name}/rollback")
    def rollback(self, name: str, reason: _Reason = "", changed_at: float | None = None) -> Alias:
        """End an alias's canary or shadow, or else take it one version further back.

        With the alias's `changed_at` as you last saw it, this is refused if the alias has changed since.
        """
        return promotion.rollback(self.yard, name, self.actor, reason, changed_at)

    @route("DELETE", "/aliases/{name}", status=204)
    def unpromote(self, name: str) -> None:
        """Remove an alias, so that its model can be retired. Its history stays."""
        promotion.unpromote(self.yard, name, self.actor)

    @route("GET", "/aliases")
    def aliases(self) -> list[Alias]:
        return self.yard.aliases.all()

    @route("GET", "/aliases/{name}")
    def alias(self, name: str) -> AliasWithHistory:
        return AliasWithHistory(**asdict(self.yard.aliases.get(name)), history=self.alias_history(name))

    @route("GET", "/aliases/{name}/overview")
    def alias_overview(self, name: str) -> overviews.AliasOverview:
        """All that an alias's page shows, with the changes that are possible now, and what each would do."""
        return overviews.of_alias(self.yard, name)

    @route("GET", "/aliases/{name}/history")
    def alias_history(self, name: str) -> list[Promotion]:
        """An alias's moves, oldest first. They are kept after the alias is removed."""
        return self.yard.aliases.history(name)

    @route("GET", "/aliases/{name}/report")
    def report(self, name: str) -> Report:
        """How an alias's takeover, canary or latest shadow is doing, and what it saves."""
        return report(self.yard, name)

    @route("GET", "/aliases/{name}/curve.png")
    def curve_picture(self, name: str) -> bytes:
        """A cascade's share against the alias's agreement, for each threshold."""
        if (found := report(self.yard, name)).curve:
            return draw_curve(found)
        raise NotFoundError(f"'{name}' has no cascade that has been compared with its incumbent.")

    # The request log.

    @route("GET", "/requests")
    def requests(
        self,
        model: str | None = None,
        since: str | None = None,
        thumb: Literal["up", "down"] | None = None,
        limit: _Limit = 100,
        proposed: bool = False,
        before: str | None = None,
        search: Annotated[str, Field(max_length=1000)] | None = None,
        outcome: Outcome | None = None,
        disagreed: bool = False,
    ) -> list[feedback.FoundRequest]:
        """The logged requests of a model, an alias or an arena, newest first.

        `since` and `before` are dates or durations. For the next page, give the last request's id as `before`.
        """
        up = None if thumb is None else thumb == "up"
        wanted = Search(model, text=search, outcome=outcome, up=up, proposed=proposed, disagreed=disagreed)
        return feedback.find_requests(self.yard, wanted, since, before, limit)

    @route("GET", "/pictures/{digest}")
    def picture(self, digest: str) -> bytes:
        """The picture that a logged request, a battle or a thumb names as `picture:DIGEST`, as a small upright PNG."""
        return feedback.shown_picture(self.yard, digest)

    @route("POST", "/requests/{id}/correction")
    def correct(self, id: str, text: Annotated[str, Field(max_length=200_000)]) -> feedback.LoggedRequest:
        """Store the reply that should have been given. A call is `{"name": ..., "arguments": {...}}`."""
        return feedback.correct(self.yard, id, text)

    @route("POST", "/requests/corrections", reads_files=True)
    def correct_all(
        self, rows: Annotated[list[feedback.SheetRow], Field(max_length=50_000)], origin: str = "the list"
    ) -> feedback.Corrected:
        """Correct many logged replies or suspect rows, either all or none. Errors call the rows `origin`."""
        return feedback.correct_all(self.yard, rows, origin)

    @route("GET", "/models/{id}/suspects", reads_files=True)
    def suspects(self, id: str, limit: _Limit = 100) -> list[Suspect]:
        """The rows of a submission's dataset whose replies are likeliest to be wrong. The first call takes a while."""
        from modelyard.control.suspects import suspects_of

        return suspects_of(self.yard, id)[:limit]

    @route("POST", "/suspects", reads_files=True)
    def suspects_in_uploads(self, reading: DatasetConfig, encoder: str | None = None) -> list[Suspect]:
        """The suspect rows of the uploads whose addresses are the `dataset`. An `encoder` is a Hub id."""
        from modelyard.control.suspects import find_suspects
        from modelyard.control.uploads import uploaded_files

        uploads = [uploaded_files(self.yard, address) for address in as_list(reading.dataset)]
        encoder = resolve_paths({"base_model": encoder}, None, "encoder")["base_model"]
        return find_suspects(
            self.yard, {name: each[name] for each in uploads for name in each}, reading, encoder
        )

    @route("DELETE", "/requests/{id}/correction")
    def withdraw_correction(self, id: str) -> feedback.LoggedRequest:
        return feedback.review(self.yard, id, "withdraw")

    @route("POST", "/requests/{id}/proposal/{action}")
    def review_proposal(self, id: str, action: Literal["accept", "reject"]) -> feedback.LoggedRequest:
        """Accept or reject a correction that someone other than an admin sent with a thumb."""
        return feedback.review(self.yard, id, action)

    # This is the last route, since its path also fits the POSTs to /models/{id}/... above.

    @route("POST", "/models/{id}/{action}")
    def act(self, id: str, action: Action, reason: _Reason = "") -> views.FullStatusView:
        """Do what the command of the same name does. `retry` and `redeploy` answer before their run begins."""
        return views.status_view(self.yard, actions.ACTIONS[action](self.yard, id, self.actor, reason))

    def _have_ended(self, submissions: list[Submission]) -> bool:
        is_busy = any(is_building(self.yard, each) for each in submissions)
        return not is_busy and not undeployed_best(self.yard, submissions)

    def _is_evaluating(self, submission: Submission) -> bool:
        stage = self.yard.journal.stages(submission.id).get(EVALUATION.name)
        if submission.status is not Status.DEPLOYED or stage is None or stage.summary:
            return False
        logged = [line for line in self.yard.journal.lines(submission.id) if line.stage == EVALUATION.name]
        return bool(logged) and logged[-1].level != "error"


def call(yard: Yard, actor: str, name: str, arguments: Json) -> Any:
    """Call a method by its name, in a way that can be sent to a worker process."""
    return getattr(Service(yard, actor), name)(**arguments)

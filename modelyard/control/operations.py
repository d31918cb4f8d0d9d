"""What the command line and `Client` ask of an installation, from its own machine or through its gateway.

Every argument and result is JSON, so that one route of the gateway can offer them all.
"""

import base64
from dataclasses import asdict
from typing import Any, Literal

from modelyard.control import actions, comparison, feedback, promotion, trials, views
from modelyard.control.runs import is_abandoned, is_building, run_lease, runner_lease
from modelyard.control.sweeps import undeployed_best
from modelyard.installation.yard import Yard
from modelyard.registry.records import Source, Status, Submission

Json = dict[str, Any]
Action = Literal["cancel", "retry", "redeploy", "deactivate", "teardown", "pin", "unpin"]


class Operations:
    def __init__(self, yard: Yard, actor: str, url: str | None = None) -> None:
        """`url` is where the caller reaches the models, if not at their own endpoints."""
        self.yard = yard
        self.actor = actor
        self._url = url

    def status(self, id: str) -> Json:
        return self._addressed(views.status_view(self.yard, self.yard.submissions.get(id)))

    def statuses(
        self,
        name: str | None = None,
        status: str | None = None,
        arena: str | None = None,
        tags: list[str] | None = None,
        sort: str | None = None,
        timings: bool = True,
    ) -> list[Json]:
        columns = {"name": name, "status": status, "arena": arena}
        return list(
            map(self._addressed, views.find_views(self.yard, columns, tags or (), sort, timings=timings))
        )

    def act(self, action: Action, id: str, reason: str = "") -> Json:
        actions.ACTIONS[action](self.yard, id, self.actor, reason)
        return self.status(id)

    def delete(self, id: str) -> Json:
        freed = actions.delete(self.yard, id, self.actor)
        return {"id": id, "artifacts": freed.artifacts, "bytes": freed.bytes}

    def is_building(self, id: str) -> bool:
        return is_building(self.yard, self.yard.submissions.get(id))

    def progress(self, ids: list[str], after: int) -> Json:
        """What is new since the log line `after`, and whether the submissions have `ended`."""
        submissions = self.yard.submissions.find(ids=ids)
        ended = self._have_ended(submissions)  # asked first, so that the last lines are not missed
        lines = self.yard.journal.lines_of(ids, after)
        progress = {each.id: each.progress for each in submissions}
        return {"ended": ended, "lines": list(map(asdict, lines)), "progress": progress}

    def log(self, id: str, after_line: int = 0, after_change: int = 0) -> Json:
        """A submission's newer log `lines` and `changes` of status, and whether it is still `at_work`."""
        yard, submission = self.yard, self.yard.submissions.get(id)
        is_pending = submission.status is Status.PENDING and not is_abandoned(yard, submission)
        at_work = is_pending or any(
            map(yard.leases.is_held, (runner_lease(id), run_lease(str(submission.run_id))))
        )
        lines = list(map(asdict, yard.journal.lines(id, after_line)))
        changes = [asdict(change) for change in yard.submissions.history(id) if change.id > after_change]
        return {"at_work": at_work, "lines": lines, "changes": changes}

    def promote(self, id: str, reason: str = "", canary: float | None = None, shadow: bool = False) -> Json:
        return asdict(promotion.promote(self.yard, id, self.actor, reason, canary, shadow=shadow))

    def rollback(self, name: str, reason: str = "") -> Json:
        return asdict(promotion.rollback(self.yard, name, self.actor, reason))

    def unpromote(self, name: str) -> None:
        promotion.unpromote(self.yard, name, self.actor)

    def aliases(self) -> list[Json]:
        return list(map(asdict, self.yard.aliases.all()))

    def alias_history(self, name: str) -> list[Json]:
        return [
            asdict(entry) | {"at": views.timestamp(entry.at)} for entry in self.yard.aliases.history(name)
        ]

    def report(self, name: str) -> Json:
        return trials.trial_report(self.yard, name)

    def leaderboard(self, arena: str | None = None, source: Source = "people") -> list[Json]:
        return [row.model_dump() for row in self.yard.leaderboard(arena, source)]

    def evaluation(self, id: str) -> Json:
        return views.evaluation_view(self.yard, self.yard.submissions.get(id))

    def ask_for_evaluation(self, id: str) -> None:
        actions.evaluate_again(self.yard, id, self.actor)

    def is_evaluating(self, id: str) -> bool:
        """Whether the evaluation that was last asked for has neither come in nor failed."""
        said = [line for line in self.yard.journal.lines(id) if line.stage == "evaluation"]
        has_failed = bool(said) and said[-1].level == "error"
        is_live = self.yard.submissions.get(id).status is Status.DEPLOYED
        return is_live and not has_failed and not self.yard.journal.stages(id)["evaluation"].summary

    def compare(self, ids: list[str]) -> Json:
        return comparison.compare(self.yard, ids)

    def loss_picture(self, ids: list[str]) -> str | None:
        """A PNG, in base64."""
        drawn = comparison.loss_picture(self.yard, ids)
        return base64.b64encode(drawn).decode() if drawn else None

    def requests(
        self,
        model: str | None = None,
        since: str | None = None,
        thumb: Literal["up", "down"] | None = None,
        limit: int | None = None,
        proposed: bool = False,
    ) -> list[Json]:
        return feedback.find_requests(self.yard, model, since, thumb, limit, proposed=proposed)

    def correct(self, reply_id: str, text: str) -> Json:
        return feedback.correct(self.yard, reply_id, text)

    def review_correction(self, reply_id: str, action: Literal["accept", "reject", "withdraw"]) -> Json:
        return feedback.review(self.yard, reply_id, action)

    def _have_ended(self, submissions: list[Submission]) -> bool:
        is_busy = any(is_building(self.yard, each) for each in submissions)
        return not is_busy and not undeployed_best(self.yard, submissions)

    def _addressed(self, view: Json) -> Json:
        return view | {"url": self._url} if self._url and view["url"] else view


OPERATIONS = [name for name in vars(Operations) if not name.startswith("_")]

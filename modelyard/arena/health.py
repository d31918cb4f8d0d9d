"""What a model's safety score, errors and latency say against it."""

from functools import cached_property

from modelyard.arena.config import RetirementSettings
from modelyard.registry.database import Database
from modelyard.registry.journal import Journal
from modelyard.registry.records import Submission
from modelyard.registry.traffic import Traffic, TrafficWindow


class Health:
    """The health of the deployed models at one moment.

    Only a model's present deployment counts, and only its arena's traffic: a request by id reaches no rival,
    so nothing shows whether the model or the request was at fault.
    """

    def __init__(self, database: Database, now: float) -> None:
        self._database = database
        self._now = now

    def unsafe(self, model: Submission, settings: RetirementSettings) -> str | None:
        floor = settings.safety_floor
        if floor is not None and (score := self._safety_score(model)) is not None and score < floor:
            return f"its safety score, {score:.4g}, is under the floor of {floor:g}"
        return None

    def failing(self, model: Submission, settings: RetirementSettings, *, shared: bool = False) -> str | None:
        """Why its errors are over the limit, if they are. With `shared`, those that rivals had too count."""
        limit = settings.max_error_rate
        if limit is None or not (windows := self._whole_and_halves(model, settings, shared)):
            return None
        if any(window.error_rate <= limit for window in windows):
            return None
        whole = windows[0]
        failed = f"{whole.errors} of {whole.requests} requests ({whole.error_rate:.1%}) failed"
        return f"{failed} in the last {settings.window_seconds:g} s, over the limit of {limit * 100:g}%"

    def lagging(self, model: Submission, settings: RetirementSettings) -> str | None:
        """Why its latency is over the limit, if it is."""
        limit = settings.max_latency_seconds
        if limit is None or not (windows := self._whole_and_halves(model, settings, False)):
            return None
        if not all(window.p90_is_slow for window in windows):
            return None
        p90 = self._traffic(model, False).p90(model.id, self._since(model, settings.window_seconds))
        slow = f"its 90th percentile latency was {p90:.3g} s over {windows[0].requests} requests"
        return f"{slow} in the last {settings.window_seconds:g} s, over the limit of {limit:g} s"

    def answers(self, model: Submission, settings: RetirementSettings, *, in_time: bool = False) -> bool:
        """Whether it could take a rival's place: however few its latest requests, they are within the limits."""
        own, every = (self._window(model, settings, 0.5, shared) for shared in (False, True))
        if every.error_rate == 1 or (in_time and own.p90_is_slow):
            return False
        return settings.max_error_rate is None or own.error_rate <= settings.max_error_rate

    def _whole_and_halves(
        self, model: Submission, settings: RetirementSettings, shared: bool
    ) -> list[TrafficWindow]:
        """The window and its halves, or nothing if it has too few requests. A burst shows in only one half."""
        if (self._last_call.get(model.id) or 0) < self._now - settings.window_seconds / 2:
            return []
        whole, latest = (self._window(model, settings, share, shared) for share in (1, 0.5))
        enough = whole.requests >= settings.min_requests and latest.requests >= settings.min_requests / 2
        return [whole, whole - latest, latest] if enough else []

    def _window(
        self, model: Submission, settings: RetirementSettings, share: float, shared: bool
    ) -> TrafficWindow:
        since = self._since(model, share * settings.window_seconds)
        return self._traffic(model, shared).window(model.id, since, settings.max_latency_seconds)

    def _since(self, model: Submission, seconds: float) -> float:
        return max(model.changed_at, self._now - seconds)

    def _traffic(self, model: Submission, shared: bool) -> Traffic:
        return Traffic(self._database, f"arena:{model.arena}", shared)

    def _safety_score(self, model: Submission) -> float | None:
        stage = Journal(self._database).stages(model.id).get("safety_score")
        return stage.summary.get("score") if stage and stage.attempt == model.attempt else None

    @cached_property
    def _last_call(self) -> dict[str, float | None]:
        """This one query spares several for each idle model."""
        return Traffic(self._database).last_calls()

"""Decides which models leave an arena, for their safety, errors, latency or votes, and which challengers have won.

Nothing here changes a model. The caller acts on the verdicts.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from modelyard.arena.config import RetirementSettings
from modelyard.arena.ratings import describe_voters, standings
from modelyard.arena.sequential import describe_votes, log_evidence, tests_by_source
from modelyard.registry.database import Database
from modelyard.registry.records import Source, Submission
from modelyard.registry.traffic import Traffic, TrafficWindow
from modelyard.registry.votes import Voters, fresh_voters, fresh_wins

_Reasons = Iterator[tuple[str, str]]
"""Submission ids, each with why it should go."""


class Health:
    """The safety scores, errors and latency of the deployed models at one moment.

    Only a model's current deployment counts, and only its arena's traffic. A request by id reaches no rival, so
    nothing shows whether the model or the request was at fault.
    """

    def __init__(
        self, database: Database, now: float, safety_score: Callable[[Submission], float | None]
    ) -> None:
        self._database = database
        self._now = now
        self._safety_score = safety_score

    def unsafe(self, model: Submission, settings: RetirementSettings) -> str | None:
        floor = settings.safety_floor
        if floor is not None and (score := self._safety_score(model)) is not None and score < floor:
            return f"its safety score, {score:.4g}, is under the floor of {floor:g}"
        return None

    def failing(self, model: Submission, settings: RetirementSettings, *, shared: bool = False) -> str | None:
        """Describe its errors if they are over the limit. With `shared`, count requests that failed on rivals too."""
        limit = settings.max_error_rate
        if limit is None or not (windows := self._whole_and_halves(model, settings, shared)):
            return None
        if any(window.error_rate <= limit for window in windows):
            return None
        whole = windows[0]
        failed = f"{whole.errors} of {whole.requests} requests ({whole.error_rate:.1%}) failed"
        return f"{failed} in the last {settings.window_seconds:g} s, over the limit of {limit * 100:g}%"

    def lagging(self, model: Submission, settings: RetirementSettings) -> str | None:
        """Describe its latency if that is over the limit."""
        limit = settings.max_latency_seconds
        if limit is None or not (windows := self._whole_and_halves(model, settings, False)):
            return None
        if not all(window.p90_is_slow for window in windows):
            return None
        p90 = self._traffic(model, False).p90(model.id, self._since(model, settings.window_seconds))
        slow = f"its 90th percentile latency was {p90:.3g} s over {windows[0].requests} requests"
        return f"{slow} in the last {settings.window_seconds:g} s, over the limit of {limit:g} s"

    def answers(self, model: Submission, settings: RetirementSettings, *, in_time: bool = False) -> bool:
        """Whether it could take a rival's place: its latest requests, however few, are within the limits."""
        own, every = (self._window(model, settings, 0.5, shared) for shared in (False, True))
        if every.error_rate == 1 or (in_time and own.p90_is_slow):
            return False
        return settings.max_error_rate is None or own.error_rate <= settings.max_error_rate

    def _whole_and_halves(
        self, model: Submission, settings: RetirementSettings, shared: bool
    ) -> list[TrafficWindow]:
        """The window and its two halves, or nothing if there are too few requests. A short burst affects one half."""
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

    @cached_property
    def _last_call(self) -> dict[str, float | None]:
        """When each model was last called. This one query saves several for each idle model."""
        return Traffic(self._database).last_calls()


@dataclass(frozen=True)
class Verdict:
    submission: Submission
    reason: str
    dry_run: bool


@dataclass(frozen=True)
class Review:
    verdicts: list[Verdict]
    """At most one for each model."""
    alarms: dict[str, str]
    """The models that fail or lag and yet stay, by id, each with what is wrong and why it stays."""


def review_arena(
    database: Database,
    arena: str,
    deployed: Sequence[Submission],
    protected: Collection[str],
    health: Health,
    settings: RetirementSettings,
) -> Review:
    """Judge an arena's deployed models. Pinned and `protected` ones get no verdict."""
    pinned = {model.id for model in deployed if model.pinned or model.id in protected}
    reasons = {
        model.id: fault
        for model in deployed
        if model.id not in pinned and (fault := health.unsafe(model, settings))
    }
    # Each rule sees only what the earlier ones leave, so that together they cannot empty the arena.
    alarms, failing = {}, set()
    for model in deployed:
        if model.id in reasons:
            continue
        errors = health.failing(model, settings)
        fault = errors or health.lagging(model, settings)
        rivals = (
            rival
            for rival in deployed
            if rival.takes_traffic and rival.id not in reasons and rival is not model
        )
        if not fault:
            if shared := health.failing(model, settings, shared=True):
                alarms[model.id] = f"{shared}. It stays, since its rivals failed on the same requests."
        elif model.id in pinned:
            alarms[model.id] = f"{fault}. It stays, since it is pinned or an alias needs it."
        elif any(health.answers(rival, settings, in_time=not errors) for rival in rivals):
            reasons[model.id] = fault
        else:
            alarms[model.id] = f"{fault}. It stays, since no other model in '{arena}' does better."
        if errors:
            failing.add(model.id)
    for rule in (_outvoted, _over_the_cap):
        # A model that does not answer must not be the one that is left.
        live = [m for m in deployed if m.takes_traffic and m.id not in reasons and m.id not in failing]
        if len(live) > 1:
            reasons.update(rule(database, arena, live, pinned, settings))
    verdicts = [Verdict(m, reasons[m.id], settings.dry_run) for m in deployed if m.id in reasons]
    return Review(verdicts, {id: alarm for id, alarm in alarms.items() if id not in reasons})


def _outvoted(
    database: Database,
    arena: str,
    live: list[Submission],
    pinned: Collection[str],
    settings: RetirementSettings,
) -> _Reasons:
    if not settings.on_rating:
        return
    by_id = {model.id: model for model in live}
    staying = list(by_id)

    def voters_of(source: Source, id: str, rivals: Collection[str]) -> Voters:
        return fresh_voters(database, arena, source, by_id[id], [by_id[rival] for rival in rivals])

    for source, test in tests_by_source(settings).items():
        wins = fresh_wins(database, arena, source, live)
        for loser in test.losers(wins, staying, pinned, partial(voters_of, source)):
            staying.remove(loser.model)
            met = [id for id in staying if wins[id, loser.model] or wins[loser.model, id]]
            rivals = met[0] if len(met) == 1 else f"{len(met)} live rivals"
            votes = describe_votes(loser.wins, loser.losses, source)
            voters = describe_voters(voters_of(source, loser.model, met), loser.wins + loser.losses)
            yield (
                loser.model,
                f"{votes} against {rivals} ({test.explain(loser.wins, loser.losses)}), {voters}",
            )


def proven_better(
    database: Database,
    arena: str,
    champion: Submission,
    contenders: Sequence[Submission],
    settings: RetirementSettings,
) -> Iterator[tuple[float, Submission, str]]:
    """The contenders that beat the champion head to head, each with the log of the evidence and the reason."""
    for source, test in tests_by_source(settings).items() if contenders else ():
        wins = fresh_wins(database, arena, source, [champion, *contenders])
        for model in contenders:
            won, lost = wins[model.id, champion.id], wins[champion.id, model.id]
            if not test.shows_worse(lost, won):
                continue
            voters = fresh_voters(database, arena, source, champion, [model])
            if not test.rests_on_one_voter(lost, won, voters):
                votes, who = describe_votes(won, lost, source), describe_voters(voters, won + lost)
                reason = f"{votes} against {champion.id} ({test.explain(lost, won)}), {who}"
                yield log_evidence(lost, won), model, reason


def _over_the_cap(
    database: Database,
    arena: str,
    live: list[Submission],
    pinned: Collection[str],
    settings: RetirementSettings,
) -> _Reasons:
    if settings.max_live is None or len(live) <= settings.max_live:
        return
    ids = [model.id for model in sorted(live, key=lambda model: model.changed_at)]
    table = standings(database, arena)
    if settings.model_votes and table.best(ids) is None:
        table = standings(database, arena, source="model")
    best = table.best(ids)
    # Adding two standard errors gives a newcomer the benefit of the doubt. Among equals, the oldest goes.
    ids.sort(key=lambda id: (id == best, table.of(id).rating + 2 * table.of(id).deviation))
    crowded = f"the arena '{arena}' has {len(live)} live models, over its cap of {settings.max_live}"
    for id in [id for id in ids if id not in pinned][: len(live) - settings.max_live]:
        standing = table.of(id)
        rated = f"rated {standing.rating:.0f} after {standing.battles} battles"
        yield id, f"{crowded}, and this one is {rated if standing.battles else 'unrated'}"

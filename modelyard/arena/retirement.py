"""Which models to deactivate, and why. This only decides; a sensor acts."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from modelyard.arena.config import RetirementSettings
from modelyard.arena.health import Health
from modelyard.arena.results import fresh_wins
from modelyard.arena.sequential import describe_votes, tests_by_source
from modelyard.arena.standings import standings
from modelyard.registry.records import Status, Submission

if TYPE_CHECKING:
    from modelyard.yard import Yard

_Reasons = Iterator[tuple[str, str]]
"""Submission ids, each with why it should go."""


@dataclass(frozen=True)
class Verdict:
    submission: Submission
    reason: str
    dry_run: bool


def review(yard: "Yard") -> list[Verdict]:
    """At most one verdict for each model that is deployed in an arena."""
    by_arena: defaultdict[str, list[Submission]] = defaultdict(list)
    for submission in yard.submissions.find(Status.DEPLOYED):
        if submission.arena:
            by_arena[submission.arena].append(submission)
    protected = yard.aliases.protected()
    health = Health(yard.database, time.time())
    verdicts = []
    for arena, deployed in by_arena.items():
        settings = yard.settings.arena(arena).retirement
        pinned = {model.id for model in deployed if model.pinned or model.id in protected}
        reasons = {
            model.id: fault
            for model in deployed
            if model.id not in pinned and (fault := health.fault(model, settings))
        }
        # Each rule sees only what the earlier ones leave, so that together they cannot empty the arena.
        rules: Sequence[Callable[..., _Reasons]] = (_outvoted, _over_the_cap)
        for rule in rules:
            live = [model for model in deployed if model.takes_traffic and model.id not in reasons]
            if len(live) > 1:
                reasons.update(rule(yard, arena, live, pinned, settings))
        verdicts += [
            Verdict(model, reasons[model.id], settings.dry_run) for model in deployed if model.id in reasons
        ]
    return verdicts


def _outvoted(
    yard: "Yard", arena: str, live: list[Submission], pinned: Collection[str], settings: RetirementSettings
) -> _Reasons:
    if not settings.on_rating:
        return
    staying = {model.id for model in live}
    for source, test in tests_by_source(settings).items():
        for loser in test.losers(fresh_wins(yard.database, arena, source, live), staying, pinned):
            staying.remove(loser.model)
            rivals = min(staying) if len(staying) == 1 else f"its {len(staying)} live rivals"
            votes = describe_votes(loser.wins, loser.losses, source)
            yield loser.model, f"{votes} against {rivals} ({test.explain(loser.wins, loser.losses)})"


def _over_the_cap(
    yard: "Yard", arena: str, live: list[Submission], pinned: Collection[str], settings: RetirementSettings
) -> _Reasons:
    if settings.max_live is None or len(live) <= settings.max_live:
        return
    ids = [model.id for model in sorted(live, key=lambda model: model.changed_at)]
    table = standings(yard, arena)
    if settings.model_votes and table.best(ids) is None:
        table = standings(yard, arena, source="model")
    best = table.best(ids)
    # The benefit of the doubt lets a newcomer be tried. Among equals, the oldest goes.
    ids.sort(key=lambda id: (id == best, table.of(id).rating + 2 * table.of(id).deviation))
    crowded = f"the arena '{arena}' has {len(live)} live models, over its cap of {settings.max_live}"
    for id in [id for id in ids if id not in pinned][: len(live) - settings.max_live]:
        standing = table.of(id)
        rated = f"rated {standing.rating:.0f} after {standing.battles} battles"
        yield id, f"{crowded}, and this one is {rated if standing.battles else 'unrated'}"

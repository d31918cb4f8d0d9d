"""Completes or undoes canaries, promotes proven challengers, and lets previous versions go."""

import time
from collections.abc import Iterator
from functools import partial

from modelyard.arena.challengers import proven_challengers
from modelyard.chores.chore import Chore
from modelyard.gateway.traffic import Traffic, TrafficWindow
from modelyard.registry.records import Alias, Status
from modelyard.settings import PromotionSettings
from modelyard.yard import Yard

_ACTOR = "promotion policy"
_NOISE_SECONDS = 0.1


def promotions(yard: Yard) -> Iterator[Chore]:
    aliases = {alias.name: alias for alias in yard.aliases.all()}
    for alias in aliases.values():
        if alias.canary:
            yield from _judge_canary(yard, alias, alias.canary)
        elif alias.warm_until and alias.warm_until <= time.time():
            yield Chore(f"Stop keeping {alias.previous} warm.", partial(yard.aliases.cool, alias))
        yield from _let_go_of_replaced(yard, alias.name)
    for submission, reason in proven_challengers(yard):
        warm_seconds, seen = yard.settings.promotion.warm_seconds, aliases.get(submission.name)
        promote = partial(yard.aliases.promote, submission.id, _ACTOR, reason, warm_seconds, seen=seen)
        yield Chore(f"Promote {submission.id}: {reason}", promote)


def canary_fault(canary: TrafficWindow, promoted: TrafficWindow, settings: PromotionSettings) -> str | None:
    if canary.error_rate > promoted.error_rate + settings.max_extra_error_rate:
        return f"{canary.errors} of its {canary.requests} requests failed, against {promoted.error_rate:.1%}."
    if (
        canary.p90
        and promoted.p90
        and canary.p90 > promoted.p90 * settings.max_latency_ratio + _NOISE_SECONDS
    ):
        return f"Its p90 latency is {canary.p90:.2f} s, against {promoted.p90:.2f} s."
    return None


def _judge_canary(yard: Yard, alias: Alias, id: str) -> Iterator[Chore]:
    settings, traffic = yard.settings.promotion, Traffic(yard.database)
    canary = traffic.window(id, alias.changed_at)
    if canary.requests < settings.canary_requests:
        return
    if fault := canary_fault(canary, traffic.window(alias.current, alias.changed_at), settings):
        undo = partial(yard.aliases.roll_back, alias.name, _ACTOR, fault, settings.warm_seconds, seen=alias)
        yield Chore(f"Undo the canary {id}: {fault}", undo)
    elif time.time() - alias.changed_at >= settings.canary_seconds:
        reason = f"As a canary it answered {canary.requests - canary.errors} of {canary.requests} requests in time."
        promote = partial(yard.aliases.promote, id, _ACTOR, reason, settings.warm_seconds, seen=alias)
        yield Chore(f"Promote {id}: {reason}", promote)


def _let_go_of_replaced(yard: Yard, name: str) -> Iterator[Chore]:
    """One in an arena competes on, and one that was redeployed since is wanted."""
    protected, cold_before = yard.aliases.protected(), time.time() - yard.settings.promotion.warm_seconds
    for version in yard.submissions.find(Status.DEPLOYED, name=name, arena=None, pinned=False):
        move = None if version.id in protected else yard.aliases.replacements(name).get(version.id)
        if move and version.changed_at <= move.at <= cold_before:
            reason = f"{move.submission} replaced it, and its warm time is over."
            retire = partial(yard.statuses.retire, version, _ACTOR, reason)
            yield Chore(f"Deactivate {version.id}: {reason}", retire)

"""When an alias moves: on request, or on the verdict of a trial."""

import time
from collections.abc import Iterator
from functools import partial

from modelyard.control.changes import Change
from modelyard.control.trials import Trial, trial_changes
from modelyard.core.errors import InputError
from modelyard.installation.yard import Yard
from modelyard.registry.records import Alias, Status


def promote(
    yard: Yard, id: str, actor: str, reason: str = "", canary: float | None = None, *, shadow: bool = False
) -> Alias:
    """Point the alias, which is the spec's name, at this version.

    A canary first gets that percentage of its requests. A shadow only gets a copy of each.
    """
    if shadow and canary is not None:
        raise InputError("A version is either a shadow or a canary. Choose one.")
    if shadow:
        return yard.aliases.start_shadow(id, actor, reason)
    if canary is None:
        return yard.aliases.promote(id, actor, reason, yard.settings.promotion.warm_seconds)
    if not 0 < canary < 100:
        raise InputError(f"A canary's share is a percentage above 0 and below 100, got {canary:g}.")
    return yard.aliases.start_canary(id, canary, actor, reason)


def rollback(yard: Yard, name: str, actor: str, reason: str = "") -> Alias:
    """End an alias's canary or shadow, or else take it one version further back."""
    return yard.aliases.roll_back(name, actor, reason, yard.settings.promotion.warm_seconds)


def unpromote(yard: Yard, name: str, actor: str) -> None:
    """Remove an alias, so that its model can be retired. Its history stays."""
    yard.aliases.remove(name, actor)


def promotions(yard: Yard) -> Iterator[Change]:
    """Start and settle the trials of canaries, shadows and challengers, and deactivate replaced versions."""
    for alias in yard.aliases.all():
        yield from trial_changes(yard, alias)
        if not alias.canary and alias.warm_until and alias.warm_until <= time.time():
            yield Change(f"Stop keeping {alias.previous} warm.", partial(yard.aliases.cool, alias))
        yield from _deactivate_replaced(yard, alias.name)


def _deactivate_replaced(yard: Yard, name: str) -> Iterator[Change]:
    """Deactivate replaced versions after their warm time, but none that is in an arena or was redeployed."""
    protected, cold_before = yard.aliases.protected(), time.time() - yard.settings.promotion.warm_seconds
    for version in yard.submissions.find(Status.DEPLOYED, name=name, arena=None, pinned=False):
        move = None if version.id in protected else yard.aliases.replacements(name).get(version.id)
        if move and version.changed_at <= move.at <= cold_before:
            reason = f"{move.submission} replaced it, and its warm time is over."
            retire = partial(yard.statuses.retire, version, Trial.actor, reason)
            yield Change(f"Deactivate {version.id}: {reason}", retire)

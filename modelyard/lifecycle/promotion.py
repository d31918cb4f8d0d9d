"""Pointing an alias at a version, and back."""

from modelyard.errors import InputError
from modelyard.registry.records import Alias
from modelyard.yard import Yard


def promote(yard: Yard, id: str, actor: str, reason: str = "", canary: float | None = None) -> Alias:
    """Point the alias, which is the spec's name, at this version. A canary first gets that percentage."""
    if canary is None:
        return yard.aliases.promote(id, actor, reason, yard.settings.promotion.warm_seconds)
    if not 0 < canary < 100:
        raise InputError(f"A canary's share is a percentage above 0 and below 100, got {canary:g}.")
    return yard.aliases.start_canary(id, canary, actor, reason)


def rollback(yard: Yard, name: str, actor: str, reason: str = "") -> Alias:
    """Return an alias to its previous version, or end its canary."""
    return yard.aliases.roll_back(name, actor, reason, yard.settings.promotion.warm_seconds)


def unpromote(yard: Yard, name: str, actor: str) -> None:
    """Remove an alias, so that its model can be retired. Its history stays."""
    yard.aliases.remove(name, actor)

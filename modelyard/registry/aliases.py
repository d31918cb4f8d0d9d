"""Aliases: stable names for whichever version of a model is promoted. Each change to one is atomic.

The `_after_` functions hold the rules: each returns the alias as a change would leave it, or raises ConflictError. A
change saves that result, and a preview only shows it.
"""

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import sqlalchemy as sa

from modelyard.core.errors import ConflictError, NotFoundError
from modelyard.registry import successors
from modelyard.registry.database import Database
from modelyard.registry.keys import Key, by_digest
from modelyard.registry.records import (
    SERVING,
    Alias,
    Move,
    Promotion,
    Status,
    Submission,
    Successor,
    blocking,
)
from modelyard.registry.submissions import load, require_passed_evaluation, select, update
from modelyard.registry.tables import aliases, promotions, submissions


class Serving(NamedTuple):
    """The columns of a submission that routing needs.

    Decoding every spec would cost the gateway more than everything else that it does for a request.
    """

    id: str
    arena: str | None
    status: str
    awaiting: list[str]
    url: str | None
    asleep: bool
    created_at: float
    attempt: int


@dataclass(frozen=True)
class Roles:
    """Who answers an alias's requests."""

    current: str
    canary: str | None
    canary_percent: float
    shadow: str | None
    fallback: str | None
    is_cascade: bool
    """Whether the fallback also answers the requests that the current version is not sure of."""


_SERVING = sa.select(*submissions.c[Serving._fields]).where(submissions.c.status.in_(SERVING))


def read_routes(
    database: Database,
) -> tuple[list[Serving], list[Alias], dict[str, Successor], dict[str, Key]]:
    """Read the serving models, the aliases, their successors and the API keys (by digest) in one snapshot."""
    with database.read() as connection:
        serving, named = list(map(Serving._make, connection.execute(_SERVING))), _all(connection)
        ids = [id for alias in named for id in (alias.fallback and alias.current, alias.shadow) if id]
        return serving, named, successors.find(connection, ids), by_digest(connection)


def takeover_of(alias: Alias, known: dict[str, Successor]) -> Successor | None:
    """The alias's current version, if it serves in its fallback's place and has promised to agree with it."""
    successor = known.get(alias.current)
    return successor if alias.fallback and successor and successor.min_agreement else None


class Aliases:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> list[Alias]:
        with self._database.read() as connection:
            return _all(connection)

    def find(self, name: str) -> Alias | None:
        with self._database.read() as connection:
            return _find(connection, name)

    def get(self, name: str) -> Alias:
        with self._database.read() as connection:
            return _get(connection, name)

    def protected(self) -> set[str]:
        """The submissions that an alias serves or keeps warm. They count as pinned."""
        with self._database.read() as connection:
            return protected(connection)

    def history(self, name: str) -> list[Promotion]:
        with self._database.read() as connection:
            return _history(connection, name)

    def histories(self) -> dict[str, list[Promotion]]:
        """The history of every alias, the removed ones included."""
        found = defaultdict[str, list[Promotion]](list)
        with self._database.read() as connection:
            for row in connection.execute(promotions.select().order_by(promotions.c.id)).mappings():
                found[row["name"]].append(Promotion(**row))
        return found

    def rollback_targets(self) -> dict[str, str]:
        """For each alias that has an earlier version, the one that a rollback needs, whether or not it is deployed."""
        with self._database.read() as connection:
            earlier = {alias.name: _earlier_versions(connection, alias) for alias in _all(connection)}
        return {name: ids[-1] for name, ids in earlier.items() if ids}

    def roles(self, alias: Alias) -> Roles:
        with self._database.read() as connection:
            return _roles(connection, alias)

    def previews(self, id: str) -> dict[str, Roles]:
        """The ways in which this version can enter its alias now, each with the roles that would result."""
        with self._database.read() as connection:
            try:
                submission = _promotable(connection, id)
            except ConflictError:
                return {}
            alias = _find(connection, submission.name)
            promoted = _roles(connection, _after_promotion(connection, submission, alias, 0))
            found = {"promote": replace(promoted, is_cascade=False)}
            if alias and found["promote"] == _roles(connection, alias):
                return {}
            with suppress(ConflictError):
                found["canary"] = _roles(connection, _after_canary(submission, alias, 0))
            with suppress(ConflictError):
                found["shadow"] = _roles(connection, _after_shadow(submission, alias))
            return found

    def preview_rollback(self, alias: Alias) -> Roles | None:
        """The roles after a rollback, or None if it would be refused."""
        with self._database.read() as connection, suppress(ConflictError):
            return _roles(connection, _after_rollback(connection, alias, 0))
        return None

    def may_release(self, submission: Submission) -> bool:
        """Whether its alias lets the model leave service."""
        with self._database.read() as connection, suppress(ConflictError):
            _require_releasable(connection, submission, _find(connection, submission.name))
            return True
        return False

    def replacements(self, name: str) -> dict[str, Promotion]:
        """For each version that the alias has moved away from, the latest promotion or rollback that replaced it."""
        moves = [entry for entry in self.history(name) if entry.action in ("promote", "rollback", "remove")]
        return {
            old.submission: new for old, new in pairwise(moves) if "remove" not in (old.action, new.action)
        }

    def promote(
        self,
        id: str,
        actor: str,
        reason: str,
        warm_seconds: float,
        *,
        seen: Alias | None = None,
        threshold: float | None = None,
        contexts: list[str] | None = None,
    ) -> Alias:
        """Point the alias at `id`. With a `threshold`, it answers only what it is that sure of, as a cascade.

        A sensor passes the alias that it based its decision on as `seen`. If the alias has changed since, the
        promotion is refused, so that it cannot undo a newer decision.
        """
        with self._database.write() as connection:
            submission = _promotable(connection, id)
            alias = _find(connection, submission.name)
            _require_unchanged(alias, seen)
            earned = {"cascade": threshold is not None, "threshold": threshold, "contexts": contexts}
            if alias and alias.current == id:
                # The alias itself stays as it is, so that a canary's trial is not started again.
                terms = successors.find(connection, [id]).get(id)
                if terms and terms.threshold not in (None, threshold):
                    successors.change(connection, id, **earned)
                    _record(connection, alias.name, id, "widen", actor, reason or "It answers every request.")
                return alias
            update(connection, id, awaiting=[])  # promoting a model overrules its evaluation
            moved = _after_promotion(connection, submission, alias, warm_seconds)
            successors.change(connection, id, **earned)
            return _save(connection, moved, id, "promote", actor, reason)

    def start_canary(
        self, id: str, percent: float, actor: str, reason: str, *, seen: Alias | None = None
    ) -> Alias:
        with self._database.write() as connection:
            submission = _promotable(connection, id)
            alias = _find(connection, submission.name)
            _require_unchanged(alias, seen)
            moved = _after_canary(submission, alias, percent)
            reason = f"{reason} ({percent:g}% of traffic)" if reason else f"{percent:g}% of traffic"
            return _save(connection, moved, id, "canary", actor, reason)

    def start_shadow(
        self, id: str, actor: str, reason: str, terms: dict[str, Any], *, seen: Alias | None = None
    ) -> Alias:
        """Copy the alias's requests to `id`, in place of any other shadow. `terms` are fields of its `Successor`."""
        with self._database.write() as connection:
            submission = _promotable(connection, id)
            alias = _find(connection, submission.name)
            _require_unchanged(alias, seen)
            moved = _after_shadow(submission, alias)
            running = successors.find(connection, [id]).get(id) if moved == alias else None
            if running and running == replace(running, **terms):
                return moved
            successors.begin(connection, id, terms)
            return _save(connection, moved, id, "shadow", actor, reason)

    def roll_back(
        self, name: str, actor: str, reason: str, warm_seconds: float, *, seen: Alias | None = None
    ) -> Alias:
        """End the canary or the shadow if there is one, or else go one version further back."""
        with self._database.write() as connection:
            alias = _get(connection, name)
            _require_unchanged(alias, seen)
            moved = _after_rollback(connection, alias, warm_seconds)
            if alias.canary:
                return _save(connection, moved, alias.canary, "undo canary", actor, reason)
            if alias.shadow:
                return _save(connection, moved, alias.shadow, "end shadow", actor, reason)
            update(connection, moved.current, awaiting=[])
            return _save(connection, moved, moved.current, "rollback", actor, reason)

    def hand_back(self, seen: Alias, actor: str, reason: str, warm_seconds: float) -> Alias:
        """Return all of a takeover's traffic to its fallback. The trial of a next generation goes on."""
        with self._database.write() as connection:
            _require_unchanged(_get(connection, seen.name), seen)
            if seen.canary:
                _record(connection, seen.name, seen.canary, "undo canary", actor, "The takeover has ended.")
            moved = _pointed_at(load(connection, str(seen.fallback)), seen, warm_seconds)
            shadow = None if seen.shadow == moved.current else seen.shadow
            moved = replace(moved, previous=None, warm_until=None, shadow=shadow, rejected=seen.current)
            return _save(connection, moved, moved.current, "rollback", actor, reason)

    def remove(self, name: str, actor: str) -> None:
        with self._database.write() as connection:
            _record(connection, name, _get(connection, name).current, "remove", actor, "")
            connection.execute(aliases.delete().where(aliases.c.name == name))

    def cool(self, seen: Alias) -> None:
        """Stop keeping the previous version warm, unless the alias has changed since it was `seen`."""
        unchanged = (aliases.c.name == seen.name) & (aliases.c.changed_at == seen.changed_at)
        with self._database.write() as connection:
            connection.execute(aliases.update().where(unchanged).values(warm_until=None))


def protected(connection: sa.Connection) -> set[str]:
    return {
        id
        for alias in _all(connection)
        for id in (
            alias.current,
            alias.canary,
            alias.shadow,
            alias.fallback,
            alias.previous if alias.warm_until else None,
        )
        if id
    }


def release(connection: sa.Connection, submission: Submission, actor: str, reason: str) -> None:
    """End a model's role as a shadow or fallback as it leaves service. Refuse if it is promoted or a canary."""
    alias = _find(connection, submission.name)
    _require_releasable(connection, submission, alias)
    if alias and submission.id == alias.shadow:
        alias = _save(connection, replace(alias, shadow=None), submission.id, "end shadow", actor, reason)
    if alias and submission.id == alias.fallback:
        _save(connection, replace(alias, fallback=None), submission.id, "end fallback", actor, reason)


def _require_unchanged(alias: Alias | None, seen: Alias | None) -> None:
    if seen and alias != seen:
        raise ConflictError(
            f"The alias '{seen.name}' has just changed, so nothing was done. Look at it again."
        )


def _require_releasable(connection: sa.Connection, submission: Submission, alias: Alias | None) -> None:
    if alias and submission.id in (alias.current, alias.canary):
        raise ConflictError(
            f"{submission.id} serves the alias '{alias.name}'. First promote another version, or run "
            f"`modelyard rollback {alias.name}` or `modelyard unpromote {alias.name}`."
        )
    if alias and submission.id == alias.fallback and _roles(connection, alias).is_cascade:
        raise ConflictError(
            f"{submission.id} answers what {alias.current} is not sure of. First end that cascade with "
            f"`modelyard rollback {alias.name}`, or give it every request with `modelyard promote {alias.current}`."
        )


def _after_promotion(
    connection: sa.Connection, submission: Submission, alias: Alias | None, warm_seconds: float
) -> Alias:
    id, moved = submission.id, _pointed_at(submission, alias, warm_seconds)
    if alias is None:
        return moved
    if alias.current == id:
        return alias
    known = successors.find(connection, [id, alias.current])
    if alias.shadow == id or (id in known and known[id].min_agreement):
        # Each generation is held to the model that the first one replaced.
        is_next = takeover_of(alias, known) and alias.fallback != id
        return replace(moved, fallback=alias.fallback if is_next else alias.current)
    return moved


def _after_canary(submission: Submission, alias: Alias | None, percent: float) -> Alias:
    id = submission.id
    if alias is None or alias.current == id:
        raise ConflictError(
            f"A canary shares traffic with another promoted version, and '{submission.name}' has none. "
            "Promote without a canary."
        )
    if alias.canary not in (None, id):
        raise ConflictError(f"{alias.canary} is a canary already. End it with `rollback {alias.name}`.")
    if alias.shadow not in (None, id):
        raise ConflictError(f"{alias.shadow} is a shadow. End that with `rollback {alias.name}`.")
    fallback = None if alias.fallback == id else alias.fallback
    return replace(alias, shadow=None, fallback=fallback, canary=id, canary_percent=percent)


def _after_shadow(submission: Submission, alias: Alias | None) -> Alias:
    name = submission.name
    if alias is None or alias.current == submission.id:
        raise ConflictError(
            f"A shadow is compared with another promoted version, and '{name}' has none. "
            f"Submit the incumbent under the name '{name}', and promote it first."
        )
    if alias.canary:
        raise ConflictError(f"{alias.canary} is a canary. End that with `rollback {name}`.")
    return replace(alias, shadow=submission.id)


def _after_rollback(connection: sa.Connection, alias: Alias, warm_seconds: float) -> Alias:
    if alias.canary:
        return replace(alias, canary=None, canary_percent=0)
    if alias.shadow:
        return replace(alias, shadow=None)
    if not (earlier := _earlier_versions(connection, alias)):
        raise ConflictError(
            f"'{alias.name}' points at {alias.current}, and has no earlier version to return to. "
            "`modelyard promote ID` points it at any other."
        )
    moved = _pointed_at(_promotable(connection, earlier.pop()), alias, warm_seconds)
    previous, warm_until = (earlier[-1], moved.warm_until) if earlier else (None, None)
    return replace(moved, previous=previous, warm_until=warm_until, rejected=alias.current)


def _roles(connection: sa.Connection, alias: Alias) -> Roles:
    takeover = takeover_of(alias, successors.find(connection, [alias.current]))
    is_cascade = takeover is not None and takeover.threshold is not None
    return Roles(alias.current, alias.canary, alias.canary_percent, alias.shadow, alias.fallback, is_cascade)


def _promotable(connection: sa.Connection, id: str) -> Submission:
    submission = load(connection, id)
    if submission.status is not Status.DEPLOYED:
        fix = (
            "Wait for it." if submission.status is Status.PENDING else f"Run `modelyard redeploy {id}` first."
        )
        raise ConflictError(f"{id} is {submission.status}, and an alias needs a deployed model. {fix}")
    if scores := blocking(submission.awaiting):
        raise ConflictError(f"{id} has not reached the {scores} that its spec requires.")
    require_passed_evaluation(submission)
    return submission


def _pointed_at(submission: Submission, alias: Alias | None, warm_seconds: float) -> Alias:
    previous, warm_until = (alias.current, time.time() + warm_seconds) if alias else (None, None)
    fallback = alias.fallback if alias and alias.fallback != submission.id else None
    return Alias(
        submission.name, submission.id, previous, warm_until, None, 0, time.time(), fallback=fallback
    )


def _earlier_versions(connection: sa.Connection, alias: Alias) -> list[str]:
    """The versions that rollbacks would return to, the nearest last. Rejected and deleted ones are left out."""
    lineage: list[str] = []
    for move in _history(connection, alias.name):
        if move.action == "remove":
            lineage = []
        elif move.action in ("promote", "rollback"):
            if move.action == "rollback" and move.submission in lineage:
                del lineage[lineage.index(move.submission) :]
            lineage = [*(id for id in lineage if id != move.submission), move.submission]
    existing = {each.id for each in select(connection, submissions.c.id.in_(lineage), documents=False)}
    return [id for id in lineage if id in existing and id != alias.current]


def _save(connection: sa.Connection, alias: Alias, id: str, action: Move, actor: str, reason: str) -> Alias:
    alias = replace(alias, changed_at=time.time(), rejected=alias.rejected if action == "rollback" else None)
    connection.execute(aliases.delete().where(aliases.c.name == alias.name))
    connection.execute(aliases.insert().values(asdict(alias)))
    _record(connection, alias.name, id, action, actor, reason)
    return alias


def _record(connection: sa.Connection, name: str, id: str, action: Move, actor: str, reason: str) -> None:
    values = {"name": name, "submission": id, "action": action, "actor": actor, "reason": reason}
    connection.execute(promotions.insert().values(at=time.time(), **values))


def _history(connection: sa.Connection, name: str) -> list[Promotion]:
    query = promotions.select().where(promotions.c.name == name).order_by(promotions.c.id)
    return [Promotion(**row) for row in connection.execute(query).mappings()]


def _all(connection: sa.Connection) -> list[Alias]:
    return [Alias(**row) for row in connection.execute(aliases.select().order_by(aliases.c.name)).mappings()]


def _find(connection: sa.Connection, name: str) -> Alias | None:
    row = connection.execute(aliases.select().where(aliases.c.name == name)).mappings().first()
    return Alias(**row) if row else None


def _get(connection: sa.Connection, name: str) -> Alias:
    alias = _find(connection, name)
    if alias is None:
        known = ", ".join(alias.name for alias in _all(connection)) or "none yet; `promote ID` makes one"
        raise NotFoundError(f"There is no alias '{name}'. Aliases: {known}.")
    return alias

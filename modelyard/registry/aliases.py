"""Aliases: stable names for whichever version of a model is promoted. Each change to one is atomic."""

import time
from dataclasses import asdict, replace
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
            if seen and alias != seen:
                raise ConflictError(f"The alias '{seen.name}' has just changed.")
            known = successors.find(connection, [id, alias.current] if alias else [id])
            earned = {"cascade": threshold is not None, "threshold": threshold, "contexts": contexts}
            if alias and alias.current == id:
                # The alias itself stays as it is, so that a canary's trial is not started again.
                if id in known and known[id].threshold not in (None, threshold):
                    successors.change(connection, id, **earned)
                    _record(connection, alias.name, id, "widen", actor, reason or "It answers every request.")
                return alias
            update(connection, id, awaiting=[])  # promoting a model overrules its evaluation
            successors.change(connection, id, **earned)
            moved = _pointed_at(submission, alias, warm_seconds)
            if alias and (alias.shadow == id or (id in known and known[id].min_agreement)):
                # Each generation is held to the model that the first one replaced.
                is_next = takeover_of(alias, known) and alias.fallback != id
                moved = replace(moved, fallback=alias.fallback if is_next else alias.current)
            return _save(connection, moved, id, "promote", actor, reason)

    def start_canary(self, id: str, percent: float, actor: str, reason: str) -> Alias:
        with self._database.write() as connection:
            submission = _promotable(connection, id)
            alias = _find(connection, submission.name)
            if alias is None or alias.current == id:
                raise ConflictError(
                    f"A canary shares traffic with another promoted version, and '{submission.name}' has none. "
                    "Promote without a canary."
                )
            if alias.canary not in (None, id):
                raise ConflictError(
                    f"{alias.canary} is a canary already. End it with `rollback {alias.name}`."
                )
            if alias.shadow not in (None, id):
                raise ConflictError(f"{alias.shadow} is a shadow. End that with `rollback {alias.name}`.")
            alias = replace(
                alias,
                shadow=None,
                fallback=None if alias.fallback == id else alias.fallback,
                canary=id,
                canary_percent=percent,
            )
            return _save(connection, alias, id, "canary", actor, reason or f"{percent:g}% of traffic")

    def start_shadow(
        self, id: str, actor: str, reason: str, terms: dict[str, Any], *, seen: Alias | None = None
    ) -> Alias:
        """Copy the alias's requests to `id`, in place of any other shadow. `terms` are fields of its `Successor`."""
        with self._database.write() as connection:
            name = _promotable(connection, id).name
            alias = _find(connection, name)
            if seen and alias != seen:
                raise ConflictError(f"The alias '{name}' has just changed.")
            if alias is None or alias.current == id:
                raise ConflictError(
                    f"A shadow is compared with another promoted version, and '{name}' has none. "
                    f"Submit the incumbent under the name '{name}', and promote it first."
                )
            if alias.canary:
                raise ConflictError(f"{alias.canary} is a canary. End that with `rollback {name}`.")
            running = successors.find(connection, [id]).get(id) if alias.shadow == id else None
            if running and running == replace(running, **terms):
                return alias
            successors.begin(connection, id, terms)
            return _save(connection, replace(alias, shadow=id), id, "shadow", actor, reason)

    def roll_back(
        self, name: str, actor: str, reason: str, warm_seconds: float, *, seen: Alias | None = None
    ) -> Alias:
        """End the canary or the shadow if there is one, or else go one version further back."""
        with self._database.write() as connection:
            alias = _get(connection, name)
            if seen and alias != seen:
                raise ConflictError(f"The alias '{name}' has just changed.")
            if alias.canary:
                ended = replace(alias, canary=None, canary_percent=0)
                return _save(connection, ended, alias.canary, "undo canary", actor, reason)
            if alias.shadow:
                return _save(
                    connection, replace(alias, shadow=None), alias.shadow, "end shadow", actor, reason
                )
            if not (earlier := _earlier_versions(connection, alias)):
                raise ConflictError(
                    f"'{name}' points at {alias.current}, and has no earlier version to return to. "
                    "`modelyard promote ID` points it at any other."
                )
            target = _promotable(connection, earlier.pop())
            update(connection, target.id, awaiting=[])
            moved = _pointed_at(target, alias, warm_seconds)
            previous, warm_until = (earlier[-1], moved.warm_until) if earlier else (None, None)
            moved = replace(moved, previous=previous, warm_until=warm_until, rejected=alias.current)
            return _save(connection, moved, target.id, "rollback", actor, reason)

    def hand_back(self, seen: Alias, actor: str, reason: str, warm_seconds: float) -> Alias:
        """Return all of a takeover's traffic to its fallback. The trial of a next generation goes on."""
        with self._database.write() as connection:
            if _get(connection, seen.name) != seen:
                raise ConflictError(f"The alias '{seen.name}' has just changed.")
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
    if alias and submission.id in (alias.current, alias.canary):
        raise ConflictError(
            f"{submission.id} serves the alias '{alias.name}'. First promote another version, or run "
            f"`modelyard rollback {alias.name}` or `modelyard unpromote {alias.name}`."
        )
    if alias and submission.id == alias.shadow:
        alias = _save(connection, replace(alias, shadow=None), submission.id, "end shadow", actor, reason)
    if alias and submission.id == alias.fallback:
        takeover = takeover_of(alias, successors.find(connection, [alias.current]))
        if takeover and takeover.threshold is not None:
            raise ConflictError(
                f"{submission.id} answers what {alias.current} is not sure of. First end that cascade with "
                f"`modelyard rollback {alias.name}`, or give it every request with `modelyard promote {alias.current}`."
            )
        _save(connection, replace(alias, fallback=None), submission.id, "end fallback", actor, reason)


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

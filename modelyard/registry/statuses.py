"""Status changes and alarms.

This is the only code that sets a submission's status. Each change is one compare-and-set that records who made it,
when and why.

An alarm marks a deployed model that needs a person's attention. It is stored as the model's `reason` and as an entry
in its history, so it shows wherever a status change does, and the next status change ends it.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from modelyard.core.errors import ConflictError
from modelyard.core.redaction import redact
from modelyard.registry import aliases
from modelyard.registry.database import Database
from modelyard.registry.records import DELETED, Alarm, Launcher, Status, Submission, Until
from modelyard.registry.submissions import load, refuse_if_needed, select, update
from modelyard.registry.tables import aliases as aliases_table
from modelyard.registry.tables import holds, log_lines, stages, submissions, transitions

_RESTING = {Status.TORNDOWN, Status.PENDING}
_NEXT_STATUSES = {
    Status.PENDING: {Status.DEPLOYED, Status.TRAINED, Status.FAILED, Status.CANCELLED},
    Status.DEPLOYED: {Status.INACTIVE},
    Status.INACTIVE: _RESTING,
    Status.TRAINED: _RESTING,
    Status.FAILED: _RESTING,
    Status.CANCELLED: _RESTING,
    Status.TORNDOWN: {Status.PENDING},
}


@dataclass(frozen=True)
class Draft:
    """A checked spec whose local files are in the store."""

    document: dict[str, Any]
    sources: dict[str, Any]
    until: Until = "endpoint"


class Statuses:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(
        self,
        drafts: Sequence[Draft],
        actor: str,
        launcher: Launcher = "sensor",
        *,
        sweep: bool = False,
        request_key: str | None = None,
    ) -> list[Submission]:
        """Give each draft the next version of its name: all of them, or none."""
        with self._database.write() as connection:
            if request_key and (earlier := select(connection, submissions.c.request_key == request_key)):
                return earlier
            ids: list[str] = []
            for draft in drafts:
                name = draft.document["name"]
                latest = sa.select(sa.func.max(submissions.c.version)).where(submissions.c.name == name)
                version = (connection.scalar(latest) or 0) + 1
                ids.append(f"{name}-v{version}")
                connection.execute(
                    submissions.insert().values(
                        id=ids[-1],
                        name=name,
                        version=version,
                        arena=draft.document.get("arena"),
                        document=draft.document,
                        sources=draft.sources,
                        request_key=request_key,
                        sweep=ids[0] if sweep else None,
                        until=draft.until,
                        pinned=False,
                        created_at=time.time(),
                        status=Status.PENDING,
                        reason="submitted",
                        exit_code=0,
                        changed_at=time.time(),
                        **_new_attempt(1, launcher),
                    )
                )
                _add_transition(connection, load(connection, ids[-1]), actor)
                for key in {source["key"] for source in draft.sources.values() if "key" in source}:
                    connection.execute(holds.insert().values(key=key, holder=ids[-1], attempt=0))
            return [load(connection, id) for id in ids]

    def move(self, seen: Submission, to: Status, actor: str, reason: str, **values: Any) -> Submission:
        """Change a status. Raises ConflictError if the step is illegal, or if it has changed since `seen`."""
        with self._database.write() as connection:
            return _move(connection, seen, to, actor, reason, values)

    def reopen(
        self, seen: Submission, actor: str, reason: str, launcher: Launcher, until: Until
    ) -> Submission:
        """Make a submission pending again, as a new attempt."""
        return self.move(
            seen, Status.PENDING, actor, reason, until=until, **_new_attempt(seen.attempt + 1, launcher)
        )

    def retire(self, seen: Submission, actor: str, reason: str, to: Status = Status.INACTIVE) -> Submission:
        """Deactivate or tear down for a policy, unless the model is pinned or an alias keeps it warm."""
        with self._database.write() as connection:
            if load(connection, seen.id).pinned or seen.id in aliases.protected(connection):
                raise ConflictError(f"{seen.id} is pinned, so it is not retired.")
            return _move(connection, seen, to, actor, reason, {})

    def delete(self, seen: Submission) -> None:
        """Empty a torn-down submission's row. Its transitions stay, because sensors use their ids as cursors."""
        # A hosted model keeps the name of its entry in the settings, by which reports price what it answered.
        kept = {"external": api} if (api := seen.document.get("external")) else {}
        emptied: dict[str, Any] = {"document": kept, "sources": {}, "reason": "", "awaiting": []}
        with self._database.write() as connection:
            if load(connection, seen.id).status is not Status.TORNDOWN:
                raise ConflictError(f"{seen.id} has just been brought back.")
            update(connection, seen.id, status=DELETED, arena=None, sweep=None, **emptied)
            connection.execute(transitions.update().filter_by(submission=seen.id).values(reason=""))
            connection.execute(
                aliases_table.update().filter_by(previous=seen.id).values(previous=None, warm_until=None)
            )
            for table in (stages, log_lines):
                connection.execute(table.delete().filter_by(submission=seen.id))


def _move(
    connection: sa.Connection, seen: Submission, to: Status, actor: str, reason: str, values: dict[str, Any]
) -> Submission:
    current = load(connection, seen.id)
    if (current.status, current.attempt) != (seen.status, seen.attempt):
        raise ConflictError(f"{seen.id} has just become {current.status} ({current.reason}).")
    if to not in _NEXT_STATUSES[current.status]:
        raise ConflictError(f"{seen.id} is {current.status}, so it cannot become {to}.")
    if current.status is Status.DEPLOYED:
        aliases.release(connection, current, actor, redact(reason))
    if (current.status, to) == (Status.INACTIVE, Status.TORNDOWN):
        refuse_if_needed(connection, current.id)
    if to is not Status.INACTIVE:
        values = {"url": None, "asleep": False, "progress": None} | values
    exit_code = int(to in (Status.FAILED, Status.CANCELLED))
    values = {
        "status": to,
        "reason": redact(reason),
        "exit_code": exit_code,
        "alarm": None,
        "changed_at": time.time(),
    } | values
    update(connection, seen.id, **values)
    moved = load(connection, seen.id)
    _add_transition(connection, moved, actor)
    return moved


def _new_attempt(attempt: int, launcher: Launcher) -> dict[str, Any]:
    return {
        "attempt": attempt,
        "launcher": launcher,
        "run_id": None,
        "serving": None,
        "awaiting": [],
        "asleep": False,
        "interrupted": False,
    }


def _add_transition(connection: sa.Connection, submission: Submission, actor: str) -> None:
    connection.execute(
        transitions.insert().values(
            submission=submission.id,
            attempt=submission.attempt,
            status=submission.status,
            actor=actor,
            reason=submission.reason,
            at=submission.changed_at,
        )
    )


def raise_alarm(
    database: Database, seen: Submission, actor: str, problem: str, about: Alarm = "health"
) -> None:
    _announce(database, seen, actor, f"alarm: {problem}", about)


def end_alarm(
    database: Database,
    seen: Submission,
    actor: str,
    why: str = "its requests no longer keep failing or lagging",
) -> None:
    _announce(database, seen, actor, f"the alarm is over: {why}", None)


def _announce(database: Database, seen: Submission, actor: str, reason: str, alarm: Alarm | None) -> None:
    level = "warning" if alarm else "info"
    with database.write() as connection:
        current = load(connection, seen.id)
        if (current.status, current.attempt, current.reason) != (seen.status, seen.attempt, seen.reason):
            raise ConflictError(f"{seen.id} has just changed ({current.reason}).")
        update(connection, seen.id, reason=reason, alarm=alarm)
        entry = {"submission": seen.id, "at": time.time()}
        step = {"attempt": seen.attempt, "status": seen.status, "actor": actor, "reason": reason}
        connection.execute(transitions.insert().values(**entry, **step, alarm=alarm))
        connection.execute(log_lines.insert().values(**entry, stage="endpoint", level=level, message=reason))

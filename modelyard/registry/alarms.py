"""Alarms about deployed models, for what needs a person.

An alarm is explained by the model's `reason`, and is an entry in its history. So it shows wherever a change of
status does, and the next change of status ends it.
"""

import time

from modelyard.core.errors import ConflictError
from modelyard.registry.database import Database
from modelyard.registry.records import Alarm, Submission
from modelyard.registry.submissions import load, update
from modelyard.registry.tables import log_lines, transitions


def raise_alarm(
    database: Database, seen: Submission, actor: str, problem: str, about: Alarm = "health"
) -> None:
    _announce(database, seen, actor, f"alarm: {problem}", about)


def end_alarm(database: Database, seen: Submission, actor: str) -> None:
    _announce(
        database, seen, actor, "the alarm is over: its requests no longer keep failing or lagging", None
    )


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

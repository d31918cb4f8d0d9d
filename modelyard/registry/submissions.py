"""Reads submissions, updates everything about them but their status, and keeps their stages' results and logs."""

import difflib
import time
from collections import defaultdict
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import sqlalchemy as sa

from modelyard.core.errors import ConflictError, NotFoundError
from modelyard.core.redaction import redact
from modelyard.evaluation.config import EvaluationConfig
from modelyard.registry.database import Database
from modelyard.registry.records import DELETED, SERVING, LogLine, StageRecord, Status, Submission, Transition
from modelyard.registry.tables import log_lines, stages, submissions, transitions

_EXISTS = submissions.c.status != DELETED
_LIVE = sa.select(submissions.c.id, submissions.c.document["blend"]).where(
    submissions.c.status.in_((Status.PENDING, *SERVING))
)


def load(connection: sa.Connection, id: str) -> Submission:
    found = select(connection, submissions.c.id == id)
    if not found:
        known = connection.scalars(
            sa.select(submissions.c.id).where(_EXISTS).order_by(submissions.c.created_at.desc())
        )
        nearest = difflib.get_close_matches(id, list(known), n=1)
        hint = f"Did you mean '{nearest[0]}'?" if nearest else "`modelyard status` lists them."
        raise NotFoundError(f"There is no submission '{id}'. {hint}")
    return found[0]


def _needed_members(connection: sa.Connection) -> dict[str, str]:
    """Each member of a live blend, with that blend."""
    return {member: id for id, members in connection.execute(_LIVE) for member in members or ()}


def refuse_if_needed(connection: sa.Connection, id: str) -> None:
    if blend := _needed_members(connection).get(id):
        raise ConflictError(f"{id} is a member of the blend {blend}. First run `modelyard teardown {blend}`.")


def require_passed_evaluation(submission: Submission) -> None:
    """Refuse a model that has missed a minimum which its spec states, or has yet to be evaluated against it."""
    evaluation, id = submission.document.get("evaluation"), submission.id
    if "evaluation" in submission.awaiting and evaluation and EvaluationConfig(**evaluation).requires_a_pass:
        raise ConflictError(
            f"{id} has not reached the min_win_rate or min_accuracy that its spec states, so it gets no traffic. "
            f"`modelyard evaluation {id}` shows the verdict, once there is one. To use it anyway, submit a spec "
            f"with `from: {id}` and a lower minimum."
        )


def select(
    connection: sa.Connection, *conditions: sa.ColumnElement[bool], documents: bool = True
) -> list[Submission]:
    left_out: dict[str, Any] = {} if documents else {"document": {}, "sources": {}}
    columns = [column for column in submissions.c if column.name not in left_out]
    query = (
        sa.select(*columns)
        .where(_EXISTS, *conditions)
        .order_by(submissions.c.created_at, submissions.c.version)
    )
    rows = (row._asdict() for row in connection.execute(query).all())
    return [Submission(**{**row, **left_out, "status": Status(row["status"])}) for row in rows]


def update(connection: sa.Connection, id: str, *conditions: sa.ColumnElement[bool], **values: Any) -> bool:
    statement = submissions.update().where(submissions.c.id == id, *conditions).values(**values)
    return connection.execute(statement).rowcount == 1


class Submissions:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, id: str) -> Submission:
        with self._database.read() as connection:
            return load(connection, id)

    def find(
        self, *statuses: Status, ids: Collection[str] | None = None, documents: bool = True, **columns: object
    ) -> list[Submission]:
        """The submissions that match, oldest first, as in `find(Status.DEPLOYED, arena="support")`.

        For a long list, leaving out the `documents` (each spec and its sources) is much quicker.
        """
        conditions = [submissions.c[name] == value for name, value in columns.items()]
        if ids is not None:
            conditions.append(submissions.c.id.in_(ids))
        if statuses:
            conditions.append(submissions.c.status.in_(statuses))
        with self._database.read() as connection:
            return select(connection, *conditions, documents=documents)

    def with_endpoints(self, *statuses: Status, **columns: Any) -> list[Submission]:
        """Like `find`, but only the submissions that are served by a process of their own."""
        return [each for each in self.find(*statuses, **columns) if each.has_endpoint]

    def hosted_versions(self, name: str) -> dict[str, str]:
        """The hosted versions of a name, deleted ones included, each with the name of its entry in the settings."""
        query = sa.select(submissions.c.id, submissions.c.document["external"]).filter_by(name=name)
        with self._database.read() as connection:
            return {id: api for id, api in connection.execute(query) if api}

    def labels(self) -> dict[str, tuple[list[str], str]]:
        """Each submission's `tags` and `description`, which is quicker than reading whole specs."""
        query = sa.select(
            submissions.c.id, submissions.c.document["tags"], submissions.c.document["description"]
        )
        with self._database.read() as connection:
            return {id: (tags or [], text or "") for id, tags, text in connection.execute(query)}

    def every_status(self) -> list[tuple[str, str | None, str, str]]:
        """The id, arena, status and reason of each submission, the deleted ones included."""
        with self._database.read() as connection:
            return list(
                map(tuple, connection.execute(sa.select(*submissions.c["id", "arena", "status", "reason"])))
            )

    def blend_members(self) -> set[str]:
        """The models that a live blend needs."""
        with self._database.read() as connection:
            return set(_needed_members(connection))

    def refuse_if_blended(self, id: str) -> None:
        with self._database.read() as connection:
            refuse_if_needed(connection, id)

    def history(self, id: str) -> list[Transition]:
        return self._transitions(transitions.c.submission == id)

    def transitions_after(self, cursor: int, limit: int) -> list[Transition]:
        return self._transitions(transitions.c.id > cursor, limit)

    def last_transition(self) -> Transition | None:
        newest = sa.select(sa.func.max(transitions.c.id)).scalar_subquery()
        return next(iter(self._transitions(transitions.c.id == newest)), None)

    def set_pinned(self, id: str, pinned: bool) -> None:
        with self._database.write() as connection:
            update(connection, load(connection, id).id, pinned=pinned)

    def set_endpoint(self, submission: Submission, url: str | None, *, asleep: bool = False) -> bool:
        """Record where a model serves. Returns False if this attempt should no longer serve."""
        return self._update_attempt(submission, submissions.c.status.in_(SERVING), url=url, asleep=asleep)

    def set_serving(self, submission: Submission, profile: str) -> None:
        self._update_attempt(submission, serving=profile)

    def set_progress(self, submission: Submission, progress: dict[str, Any] | None) -> None:
        self._update_attempt(submission, progress=progress)

    def stop_awaiting(self, submission: Submission, asset: str) -> None:
        with self._database.write() as connection:
            remaining = [name for name in load(connection, submission.id).awaiting if name != asset]
            update(connection, submission.id, submissions.c.attempt == submission.attempt, awaiting=remaining)

    def await_again(self, submission: Submission, asset: str) -> None:
        with self._database.write() as connection:
            awaiting = sorted({asset, *load(connection, submission.id).awaiting})
            update(connection, submission.id, submissions.c.attempt == submission.attempt, awaiting=awaiting)

    def pin_source(self, id: str, address: str, source: Any) -> Any:
        """Pin an address to a revision. The first pin is kept, so that every attempt reads the same revision."""
        with self._database.write() as connection:
            sources = {address: source} | load(connection, id).sources
            update(connection, id, sources=sources)
            return sources[address]

    def set_sources(self, id: str, sources: dict[str, Any]) -> None:
        with self._database.write() as connection:
            update(connection, id, sources=sources)

    def claim(self, submission: Submission, run_id: str) -> bool:
        """Claim a pending attempt for this run. Returns False if another run has it, or it is no longer pending."""
        free = submissions.c.run_id.is_(None) | (submissions.c.run_id == run_id)
        pending = submissions.c.status == Status.PENDING
        return self._update_attempt(submission, pending, free, run_id=run_id)

    def requeue(self, submission: Submission) -> None:
        """Give up the claim of a run that was stopped on purpose, so that the sensor launches another."""
        pending = submissions.c.status == Status.PENDING
        self._update_attempt(
            submission, pending, run_id=None, launcher="sensor", progress=None, changed_at=time.time()
        )

    def _update_attempt(
        self, submission: Submission, *conditions: sa.ColumnElement[bool], **values: Any
    ) -> bool:
        with self._database.write() as connection:
            same_attempt = submissions.c.attempt == submission.attempt
            return update(connection, submission.id, same_attempt, *conditions, **values)

    def _transitions(self, condition: sa.ColumnElement[bool], limit: int | None = None) -> list[Transition]:
        query = transitions.select().where(condition).order_by(transitions.c.id).limit(limit)
        with self._database.read() as connection:
            rows = connection.execute(query).mappings()
            return [Transition(**{**row, "status": Status(row["status"])}) for row in rows]


class Journal:
    """The result of each submission's stages, and the log lines that they wrote."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def record(self, stage: StageRecord) -> None:
        """Store a stage's result in place of its earlier one, unless a newer attempt has begun."""
        with self._database.write() as connection:
            attempt = connection.scalar(
                sa.select(submissions.c.attempt).where(submissions.c.id == stage.submission)
            )
            if attempt == stage.attempt:
                _replace(connection, stage)

    def ask_again(self, id: str, name: str) -> None:
        """Request that a stage run again, by replacing its result with an empty one that has only the current time."""
        with self._database.write() as connection:
            _replace(connection, StageRecord(id, name, 0, None, 0, False, {}, time.time()))

    def stages(self, id: str) -> dict[str, StageRecord]:
        """A submission's stages by asset name, in the order in which they finished."""
        return self._stages(stages.c.submission == id)[id]

    def stages_named(self, *names: str, summaries: bool = True) -> dict[str, dict[str, StageRecord]]:
        """These stages of every submission, by id and asset name. Leaving the summaries out is much quicker."""
        return self._stages(stages.c.name.in_(names), summaries)

    def log(self, id: str, stage: str, message: str, level: str = "info") -> None:
        line = {
            "submission": id,
            "stage": stage,
            "level": level,
            "message": redact(message),
            "at": time.time(),
        }
        with self._database.write() as connection:
            connection.execute(log_lines.insert().values(line))

    def lines(self, id: str, after: int = 0) -> list[LogLine]:
        return self.lines_of([id], after)

    def lines_of(self, ids: Collection[str], after: int = 0) -> list[LogLine]:
        query = log_lines.select().where(log_lines.c.submission.in_(ids), log_lines.c.id > after)
        with self._database.read() as connection:
            return [LogLine(**row) for row in connection.execute(query.order_by(log_lines.c.id)).mappings()]

    def _stages(
        self, condition: sa.ColumnElement[bool], summaries: bool = True
    ) -> dict[str, dict[str, StageRecord]]:
        columns = [column if summaries or column.name != "summary" else sa.null() for column in stages.c]
        query = sa.select(*columns).where(condition).order_by(stages.c.at)
        found: dict[str, dict[str, StageRecord]] = defaultdict(dict)
        with self._database.read() as connection:
            for id, name, attempt, key, seconds, cached, summary, at in connection.execute(query).all():
                found[id][name] = StageRecord(id, name, attempt, key, seconds, cached, summary or {}, at)
        return found


def _replace(connection: sa.Connection, stage: StageRecord) -> None:
    same = (stages.c.submission == stage.submission) & (stages.c.name == stage.name)
    connection.execute(stages.delete().where(same))
    connection.execute(stages.insert().values(asdict(stage)))

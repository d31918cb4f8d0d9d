"""The SQL of `forget`: finds a phrase in the registry, and erases it from rows and from SQLite's free pages."""

import sqlite3
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa

from modelyard.core.phrase import Phrase
from modelyard.registry import pictures
from modelyard.registry.database import Database
from modelyard.registry.records import Upload
from modelyard.registry.request_log import delete_requests
from modelyard.registry.tables import (
    battles,
    erasures,
    holds,
    log_lines,
    promotions,
    request_texts,
    requests,
    shadow_calls,
    stages,
    submissions,
    texts,
    thumbs,
    transitions,
    uploads,
    votes,
)

WAIT_SECONDS = 60
_USERS_TEXT = {
    requests: ("request", "reply", "correction", "user", "error"),
    shadow_calls: ("texts",),
    battles: ("messages", "reply_a", "reply_b"),
    thumbs: ("comment", "messages", "reply", "proposal"),
}
_QUOTING = {log_lines: "message", transitions: "reason", promotions: "reason", submissions: "reason"}


class Count(NamedTuple):
    matching: int
    total: int


def count_rows(database: Database, phrase: Phrase) -> dict[str, Count]:
    counts = {}
    for table in _USERS_TEXT:
        with database.read() as connection:
            total = connection.scalar(sa.select(sa.func.count()).select_from(table))
        counts[table.name] = Count(len(_rows_holding(database, table, phrase)), total or 0)
    return counts


def erase_rows(database: Database, phrase: Phrase) -> None:
    """Delete the logged requests that contain the phrase. Other rows only lose their text, so votes still count."""
    with database.write() as connection:
        connection.execute(erasures.insert().values(at=time.time()))
    for table in _USERS_TEXT:
        erase = _erase_requests if table is requests else partial(_blank, table)
        database.write_in_turns(_rows_holding(database, table, phrase), erase)
    pictures.delete_unused(database)


def last_erasure(database: Database) -> float:
    with database.read() as connection:
        return connection.scalar(sa.select(sa.func.max(erasures.c.at))) or 0


def erase_quotations(database: Database, phrase: Phrase, datasets: Collection[str]) -> None:
    """Erase the phrase from logs, reasons, descriptions and stage summaries.

    The rows of `datasets` also go from previews and evaluations, which may quote one without the phrase.
    """

    def without_rows(summary: dict[str, Any]) -> Any:
        tables = {name: rows for name, rows in summary.items() if isinstance(rows, list)}
        kept = {name: [row for row in rows if not phrase.is_in(row)] for name, rows in tables.items()}
        return phrase.erased_from(summary | kept)

    def without_description(spec: dict[str, Any]) -> Any:
        # The rest of a spec, such as its template, decides how the model behaves.
        return spec | {
            name: phrase.erased_from(spec[name]) for name in ("description", "tags") if name in spec
        }

    for table, name in _QUOTING.items():
        _rewrite(database, table, name, phrase, phrase.erased_from)
    _rewrite(database, submissions, "document", phrase, without_description)
    _rewrite(database, stages, "summary", phrase, without_rows)
    with database.write() as connection:
        for row in connection.execute(stages.select().where(stages.c.key.in_(datasets))).all():
            change = stages.update().filter_by(submission=row.submission, name=row.name)
            connection.execute(change.values(summary=row.summary | {"preview": []}))
            evaluation = {"submission": row.submission, "name": "evaluation"}
            report = connection.scalar(sa.select(stages.c.summary).filter_by(**evaluation)) or {}
            if failures := [each | {"nearest": []} for each in report.get("failures", ())]:
                change = stages.update().filter_by(**evaluation)
                connection.execute(change.values(summary=report | {"failures": failures}))


def replace_upload(database: Database, upload: Upload, key: str | None) -> None:
    """Point an upload's address at the files stored under `key`, or remove the upload if `key` is None."""
    with database.write() as connection:
        if key is None:
            connection.execute(uploads.delete().filter_by(id=upload.id))
            return
        facts = {"filename": upload.filename, "size_bytes": upload.size_bytes, "rows": upload.rows}
        connection.execute(uploads.update().filter_by(id=upload.id).values(facts))
        connection.execute(holds.update().filter_by(holder=upload.address).values(key=key))


def delete_stages(database: Database, id: str, names: Collection[str]) -> None:
    with database.write() as connection:
        connection.execute(stages.delete().where(stages.c.submission == id, stages.c.name.in_(names)))


def compact(path: Path, phrase: Phrase) -> None:
    """Remove what is left of a deleted phrase from an SQLite file's write-ahead log and free pages."""
    with closing(sqlite3.connect(path, WAIT_SECONDS, isolation_level=None)) as connection:
        _empty_log(connection)
        # Rebuilding keeps every writer waiting. The registry seldom needs it, since it overwrites what it deletes.
        if phrase.is_in_file(path):
            connection.execute(f"PRAGMA busy_timeout = {WAIT_SECONDS * 1000}")
            connection.execute("VACUUM")
            _empty_log(connection)


def _empty_log(connection: sqlite3.Connection) -> None:
    connection.execute("PRAGMA busy_timeout = 200")  # writers wait while a checkpoint waits for readers
    deadline = time.monotonic() + WAIT_SECONDS
    while connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0] and time.monotonic() < deadline:
        time.sleep(0.2)


def cells_in(path: Path) -> Iterator[str | bytes]:
    """Every cell of an SQLite file that holds text or bytes."""
    with closing(sqlite3.connect(path, WAIT_SECONDS)) as connection:
        for [table] in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            for row in connection.execute(f'SELECT * FROM "{table}"'):
                yield from (cell for cell in row if isinstance(cell, str | bytes))


def _rows_holding(database: Database, table: sa.Table, phrase: Phrase) -> list[Any]:
    """The keys of the rows in which a user wrote the phrase. A request may have it in a text that it shares."""
    [key] = table.primary_key
    found = {match[key.name] for match in _matches(database, table, _USERS_TEXT[table], phrase)}
    for text in _matches(database, texts, ["value"], phrase) if table is requests else ():
        with database.read() as connection:
            found.update(
                connection.scalars(sa.select(request_texts.c.request).filter_by(text=text["number"]))
            )
    return sorted(found)


def _erase_requests(connection: sa.Connection, numbers: Sequence[int]) -> None:
    """Thumbs and disagreements keep copies of a chat. They lack its `user` and its tools, so they may not match."""
    ids = connection.scalars(sa.select(requests.c.id).where(requests.c.number.in_(numbers))).all()
    _blank(thumbs, connection, ids)
    disagreements = shadow_calls.update().filter_by(agrees=False).where(shadow_calls.c.reply_id.in_(ids))
    connection.execute(disagreements.values(texts=None))
    delete_requests(connection, numbers)


def _blank(table: sa.Table, connection: sa.Connection, keys: Sequence[Any]) -> None:
    [key] = table.primary_key
    connection.execute(table.update().where(key.in_(keys)).values(dict.fromkeys(_USERS_TEXT[table])))
    if table is not shadow_calls:  # whose pictures are those of its request
        pictures.unlink(connection, "battle" if table is battles else "thumb", keys)
    if table is battles:
        connection.execute(votes.update().where(votes.c.battle.in_(keys)).values(is_preference=False))


def _rewrite(
    database: Database, table: sa.Table, name: str, phrase: Phrase, change: Callable[[Any], Any]
) -> None:
    for key in _matches(database, table, [name], phrase):
        with database.write() as connection:
            for value in connection.scalars(sa.select(table.c[name]).filter_by(**key)).all():
                connection.execute(table.update().filter_by(**key).values({name: change(value)}))


def _matches(
    database: Database, table: sa.Table, names: Collection[str], phrase: Phrase
) -> list[dict[str, Any]]:
    """The primary keys of the rows that match. Python does the matching, to allow for case and JSON escapes."""
    query = sa.select(*table.primary_key, *(table.c[name] for name in names)).execution_options(
        yield_per=1000
    )
    with database.read() as connection:
        return [
            {column.name: row[column.name] for column in table.primary_key}
            for row in connection.execute(query).mappings()
            if phrase.is_in([row[name] for name in names])
        ]

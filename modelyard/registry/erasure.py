"""Finds a phrase in the registry, and erases it."""

from collections.abc import Callable, Collection
from typing import Any

import sqlalchemy as sa

from modelyard.core.phrase import Phrase
from modelyard.registry.database import Database
from modelyard.registry.gateway_tables import requests, shadow_calls
from modelyard.registry.tables import log_lines, promotions, stages, submissions, transitions
from modelyard.registry.vote_tables import battles, erasures, thumbs, votes

_USERS_TEXT = {
    requests: ("request", "reply", "correction"),
    shadow_calls: ("texts",),
    battles: ("messages", "reply_a", "reply_b"),
    thumbs: ("comment", "messages", "reply"),
}
_QUOTING = {
    log_lines: ("message",),
    transitions: ("reason",),
    promotions: ("reason",),
    submissions: ("reason", "document"),
}


def count_rows(database: Database, phrase: Phrase) -> dict[str, int]:
    return {
        table.name: len(_matches(database, table, names, phrase.is_in))
        for table, names in _USERS_TEXT.items()
    }


def erase_rows(database: Database, phrase: Phrase) -> None:
    """Delete the logged requests that hold it. Any other row loses its text, and still counts."""
    for table, names in _USERS_TEXT.items():
        found = _matches(database, table, names, phrase.is_in)
        with database.write() as connection:
            for key in found:
                change = table.delete() if table is requests else table.update().values(dict.fromkeys(names))
                connection.execute(change.filter_by(**key))
                if table is battles:
                    connection.execute(votes.update().filter_by(battle=key["id"]).values(is_preference=False))


def last_erasure(database: Database) -> float:
    with database.read() as connection:
        return connection.scalar(sa.select(sa.func.max(erasures.c.at))) or 0


def erase_quotations(database: Database, phrase: Phrase, datasets: Collection[str]) -> None:
    """Erase it from logs, reasons and specs, and drop the rows that stages show, as of these datasets' previews."""
    for table, names in _QUOTING.items():
        _rewrite(database, table, names, phrase.is_in, phrase.erased_from)

    def without_rows(summary: dict[str, Any]) -> Any:
        tables = {name: rows for name, rows in summary.items() if isinstance(rows, list)}
        kept = {name: [row for row in rows if not phrase.is_in(row)] for name, rows in tables.items()}
        return phrase.erased_from(summary | kept)

    _rewrite(database, stages, ["summary"], phrase.is_in, without_rows)
    with database.write() as connection:
        for row in connection.execute(stages.select().where(stages.c.key.in_(datasets))).all():
            change = stages.update().filter_by(submission=row.submission, name=row.name)
            connection.execute(change.values(summary=row.summary | {"preview": []}))


def _rewrite(
    database: Database,
    table: sa.Table,
    names: Collection[str],
    matches: Callable[[Any], bool],
    change: Callable[[Any], Any],
) -> None:
    for key in _matches(database, table, names, matches):
        with database.write() as connection:
            for row in (
                connection.execute(sa.select(*(table.c[name] for name in names)).filter_by(**key))
                .mappings()
                .all()
            ):
                connection.execute(
                    table.update().filter_by(**key).values({name: change(row[name]) for name in names})
                )


def _matches(
    database: Database, table: sa.Table, names: Collection[str], matches: Callable[[Any], bool]
) -> list[dict[str, Any]]:
    """The primary keys of the rows that match. SQL could not look past case and JSON's escapes."""
    query = sa.select(*table.primary_key, *(table.c[name] for name in names)).execution_options(
        yield_per=1000
    )
    with database.read() as connection:
        return [
            {column.name: row[column.name] for column in table.primary_key}
            for row in connection.execute(query).mappings()
            if matches([row[name] for name in names])
        ]

"""Gives a home a long history: one real submission's rows, in the registry and in Dagster, copied many times."""

import random
import sqlite3
from contextlib import closing
from pathlib import Path

from modelyard.control.cleanup import CHECKPOINT_PREFIX
from modelyard.installation.yard import Yard
from modelyard.registry.votes import Ballot, Votes

NAME = ARENA = "model"
_TABLES = {
    "registry.db": ("submissions", "transitions", "stages", "log_lines", "holds"),
    "dagster/history/runs.db": ("runs", "run_tags"),
    "dagster/history/runs/index.db": (
        *("event_logs", "asset_event_tags", "asset_check_executions", "dynamic_partitions"),
    ),
}
_ROWS_PER_COPY = 1000
_RIVALS, _VOTERS, _BATCH = 50, 10_000, 100_000


def copy_submission(home: Path, count: int) -> None:
    """The home holds only `model-v1`. Afterwards it has `count` versions, of which the last 1% are deployed."""
    with closing(sqlite3.connect(home / "dagster/history/runs.db")) as database:
        runs = [run for (run,) in database.execute("SELECT run_id FROM runs")]
    for file, tables in _TABLES.items():
        with closing(sqlite3.connect(home / file)) as database, database:
            database.execute("CREATE TEMP TABLE copies (n INTEGER)")
            database.executemany("INSERT INTO copies VALUES (?)", [(n,) for n in range(2, count + 1)])
            for table in tables:
                columns = [
                    (name, kind) for _, name, kind, *_ in database.execute(f"PRAGMA table_info({table})")
                ]
                values = ", ".join(_copied(name, kind, runs) for name, kind in columns)
                database.execute(f"INSERT INTO {table} SELECT {values} FROM copies CROSS JOIN {table}")
    with closing(sqlite3.connect(home / "registry.db")) as database, database:
        # Asleep, since thousands of submissions on record does not mean dozens of engines on one machine.
        database.execute("UPDATE submissions SET asleep = 1, url = NULL, created_at = created_at + version")
        database.execute(
            "UPDATE submissions SET asleep = 0, status = CASE WHEN version % 20 = 0 THEN 'failed' "
            "WHEN version % 100 = 1 THEN 'inactive' ELSE 'torndown' END WHERE version <= ?",
            [count - max(2, count // 100)],
        )
        database.execute("UPDATE submissions SET asleep = 1 WHERE status = 'inactive'")
        database.execute(
            "DELETE FROM holds WHERE key LIKE ? AND holder IN (SELECT id FROM submissions WHERE status = 'torndown')",
            [f"{CHECKPOINT_PREFIX}%"],
        )


def _copied(column: str, kind: str, runs: list[str]) -> str:
    """The SQL for one column of copy number `n`."""
    if column == "version":
        return "n"
    if kind == "INTEGER" and column.endswith("id"):
        return f"{column} + n * {_ROWS_PER_COPY}"
    if not kind.startswith(("VARCHAR", "TEXT", "JSON")):
        return f'"{column}"'
    text = f"""replace("{column}", '{NAME}-v1', '{NAME}-v' || n)"""
    for run in runs:
        text = f"replace({text}, '{run}', printf('%08x', n) || '{run[8:]}')"
    return text


def cast_votes(yard: Yard, models: int, count: int) -> None:
    """Each model meets those that were live at about its time."""
    generator, votes = random.Random(0), Votes(yard.database)

    def ballot() -> Ballot:
        first = generator.randrange(1, models)
        second = generator.randint(first + 1, min(models, first + _RIVALS))
        winner, voter = generator.choice(("a", "b", "tie")), f"voter-{generator.randrange(_VOTERS)}"
        return Ballot(f"{NAME}-v{first}", f"{NAME}-v{second}", winner, voter)

    for done in range(0, count, _BATCH):
        votes.add(ARENA, [ballot() for _ in range(min(_BATCH, count - done))])

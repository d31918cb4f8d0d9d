"""Connections, transactions and schema upgrades."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from modelyard.errors import ModelyardError, TransientError

metadata = sa.MetaData()
_MIGRATIONS = Path(__file__).parent / "migrations"


class Database:
    """Opens the registry and brings its schema up to date. Safe to share between threads."""

    def __init__(self, url: str) -> None:
        self._engine = sa.create_engine(url, hide_parameters=True, max_overflow=64)
        sa.event.listen(self._engine, "connect", _configure_sqlite)
        self._upgrade()

    @classmethod
    def in_folder(cls, folder: Path) -> "Database":
        from filelock import FileLock

        # Switching a new file to write-ahead logging fails, without waiting, if another process does too.
        with FileLock(folder / "registry.lock"):
            return cls(sa.URL.create("sqlite", database=str(folder / "registry.db")).render_as_string())

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """One consistent view, which never waits for a writer."""
        with self._transaction("BEGIN") as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """Writers run one at a time, so what one has read stays true until it commits. Do not nest."""
        with self._transaction("BEGIN IMMEDIATE") as connection:
            yield connection

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql(begin)
                yield connection
        except sa.exc.OperationalError as error:
            raise TransientError(
                f"The registry at {self._engine.url.database} failed: {error.orig}"
            ) from error

    def _upgrade(self) -> None:
        # Alembic takes a third of a second to import, so first see whether it has anything to do.
        latest = max(file.name[1:5] for file in (_MIGRATIONS / "versions").glob("r*.py"))
        with self.read() as connection:
            current = ""
            if sa.inspect(connection).has_table("alembic_version"):
                current = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() or ""
        if current > latest:
            raise ModelyardError(f"{self._engine.url.database} was written by a newer modelyard. Upgrade.")
        if current < latest:
            from alembic import command
            from alembic.config import Config

            config = Config()
            config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
            with self.write() as config.attributes["connection"]:
                command.upgrade(config, "head")


def _configure_sqlite(connection: Any, _record: object) -> None:
    connection.isolation_level = None  # transactions are begun by hand, to choose their kind
    for pragma in ("busy_timeout = 60000", "journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")

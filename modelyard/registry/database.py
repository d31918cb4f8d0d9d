"""Connections, transactions and schema upgrades, on SQLite and on PostgreSQL.

A `Dialect` holds what differs between the two. On both, there is one writer at a time and any number of readers.
"""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeVar

import sqlalchemy as sa
from filelock import FileLock
from sqlalchemy.dialects import postgresql, sqlite

from modelyard.core.disk import is_full, keep_reserve
from modelyard.core.errors import ConflictError, ModelyardError, TransientError
from modelyard.core.home import Home, make_private
from modelyard.core.redaction import redact
from modelyard.registry.config import load_registry_settings

T = TypeVar("T")
metadata = sa.MetaData()
SQLITE_FILE = "registry.db"
_MIGRATIONS = Path(__file__).parent / "migrations"
_WAIT_SECONDS = 60
_BATCH = 100
_TURN_SECONDS = 0.15
# A writer that waits for SQLite tries again every 0.1 s, so it would miss a shorter pause.
_PAUSE_SECONDS = 0.12
# Dagster keeps its own `alembic_version` in the default schema, which is one named like the user if that exists.
_SCHEMA = "modelyard_registry"


class Dialect(Protocol):
    """What differs between SQLite and PostgreSQL."""

    engine: sa.Engine
    name: str
    """What to call the database in a message."""
    begin_read: str
    begin_write: str
    reconnect_seconds: float
    """How long to keep trying to reconnect to a server that has answered before."""

    def prepare(self, connection: sa.Connection) -> None:
        """Create the schema that holds the tables, if the database needs one."""

    def now(self) -> sa.ColumnElement[float]:
        """Seconds since the epoch, by a clock that all users of the database share."""

    def explain(self, error: sa.exc.DBAPIError) -> ModelyardError | None:
        """The error to show a user, or None if the cause is a bug in modelyard."""


class Sqlite:
    begin_read = "BEGIN"
    begin_write = "BEGIN IMMEDIATE"
    reconnect_seconds = 0.0

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self.engine = _engine(sa.URL.create("sqlite", database=str(path)), max_overflow=64)
        sa.event.listen(self.engine, "connect", _configure_sqlite)

    def prepare(self, connection: sa.Connection) -> None:
        pass

    def now(self) -> sa.ColumnElement[float]:
        return sa.literal(time.time())

    def explain(self, error: sa.exc.DBAPIError) -> ModelyardError | None:
        code = getattr(error.orig, "sqlite_errorname", "")
        if code.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN")) and is_full(
            Path(self.name).parent
        ):
            return TransientError(
                f"The disk is full, so the registry at {self.name} failed ({error.orig}). "
                "Make room with `modelyard teardown ID` and `modelyard gc`, or delete other files."
            )
        if isinstance(error, sa.exc.OperationalError):
            return TransientError(f"The registry at {self.name} failed: {error.orig}")
        if code in ("SQLITE_CORRUPT", "SQLITE_NOTADB"):
            return ModelyardError(
                f"The registry at {self.name} is damaged ({error.orig}). Run `modelyard down`, move it and its -wal "
                "and -shm files away, and put a backup's in its place. `gc` spares the artifacts that are newer."
            )
        return None


class Postgresql:
    begin_read = (
        f"SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL search_path = {_SCHEMA}"
    )
    # All writers take one lock. That also makes serial ids visible in order, which every cursor relies on. Under READ
    # COMMITTED, the statements after the lock see everything that the previous writer committed.
    begin_write = (
        f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL search_path = {_SCHEMA}; "
        f"SET LOCAL lock_timeout = '{_WAIT_SECONDS}s'; "
        # If a writer freezes, the server ends its transaction and so releases the lock.
        f"SET LOCAL idle_in_transaction_session_timeout = '{_WAIT_SECONDS // 2}s'; "
        f"SELECT pg_advisory_xact_lock({int.from_bytes(b'modelyrd')})"
    )
    reconnect_seconds = 5.0

    def __init__(self, url: str) -> None:
        self.name = url
        try:
            self.engine = _engine(driver_url(url), pool_size=3, max_overflow=12, pool_pre_ping=True)
        except ImportError:
            raise ModelyardError("PostgreSQL needs more packages: pip install 'modelyard[cluster]'") from None
        sa.event.listen(self.engine, "before_cursor_execute", _without_nul, retval=True)

    def prepare(self, connection: sa.Connection) -> None:
        # CREATE SCHEMA IF NOT EXISTS needs the CREATE privilege even if an administrator has created the schema.
        if not sa.inspect(connection).has_schema(_SCHEMA):
            connection.execute(sa.schema.CreateSchema(_SCHEMA))

    def now(self) -> sa.ColumnElement[float]:
        return sa.cast(sa.extract("epoch", sa.func.statement_timestamp()), sa.Double)

    def explain(self, error: sa.exc.DBAPIError) -> ModelyardError | None:
        # A refused connection has no error code, only its text.
        cause = redact(str(error.orig).strip().partition("\n")[0])
        failed, code = f"The registry at {self.name} failed ({cause}).", getattr(error.orig, "pgcode", None)
        if code is None and re.search(r'password|authentication failed|pg_hba|role ".*" does not', cause):
            return ModelyardError(f"{failed} Check the user in registry.url, and PGPASSWORD or ~/.pgpass.")
        if code is None and re.search(r'database ".*" does not exist', cause):
            return ModelyardError(
                f"{failed} Make it with `createdb`, or correct registry.url in the settings."
            )
        if code is None and re.search(r"invalid (dsn|\S+ value)", cause):
            return ModelyardError(f"{failed} Correct what follows the ? in registry.url.")
        if code in ("42501", "3F000"):  # no privilege, or no schema that it may use
            return ModelyardError(f"{failed} Make the user the owner of the database.")
        is_standby = code == "25006"
        if isinstance(error, sa.exc.OperationalError) or error.connection_invalidated or is_standby:
            return TransientError(
                f"{failed} Check that the server runs, and registry.url in the settings. Then try again."
            )
        return None


def driver_url(url: str) -> sa.URL:
    """The URL with its driver, and with timeouts that notice a vanished server within a minute."""
    given = sa.make_url(url)
    timeouts = {
        "connect_timeout": "10",
        "keepalives_idle": "15",
        "keepalives_interval": "5",
        "keepalives_count": "3",
        "tcp_user_timeout": "30000",
    }
    return given.set(drivername="postgresql+psycopg2", query={**timeouts, **given.query})


def _engine(url: sa.URL, **pool: object) -> sa.Engine:
    return sa.create_engine(url, hide_parameters=True, json_serializer=_strict_json, **pool)


def _strict_json(value: object) -> str:
    """Serialize NaN and infinity as null, since they are not JSON and PostgreSQL refuses them."""
    try:
        return json.dumps(value, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


def _configure_sqlite(connection: Any, _record: object) -> None:
    connection.isolation_level = None  # transactions are begun by hand, to choose their kind
    wait = f"busy_timeout = {_WAIT_SECONDS * 1000}"
    erase = "secure_delete = ON"  # otherwise the text of an expired request would stay in a free page
    for pragma in (wait, erase, "journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")


def _without_nul(
    _connection: object, _cursor: object, statement: str, rows: Any, *_: object
) -> tuple[str, Any]:
    """Replace NUL characters. A log line or a caller's id can contain one, and PostgreSQL's text type cannot."""

    def clean(row: dict[str, Any]) -> dict[str, Any]:
        return {
            name: value.replace("\0", "\ufffd") if isinstance(value, str) else value
            for name, value in row.items()
        }

    return statement, clean(rows) if isinstance(rows, dict) else [clean(row) for row in rows]


class Database:
    """Opens the registry and brings its schema up to date. Safe to share between threads."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._has_answered = False
        self._upgrade()

    @classmethod
    def of(cls, home: Home) -> "Database":
        """Open the database that the home's settings choose."""
        url = _configured_url(home)
        if url is None:
            return cls.in_folder(home.folder())
        if (home.root / SQLITE_FILE).exists():
            with closing(cls.in_folder(home.root)) as embedded, embedded.read() as connection:
                if records_in(connection):
                    raise ConflictError(
                        f"{home.settings_file} names PostgreSQL, but this home's records are in {SQLITE_FILE}. "
                        "Run `modelyard migrate` to move them, or remove registry.url."
                    )
        return cls(Postgresql(url))

    @classmethod
    def in_folder(cls, folder: Path) -> "Database":
        # If two processes switch a new file to write-ahead logging at once, one fails instead of waiting.
        with FileLock(folder / "registry.lock"):
            keep_reserve(folder)
            database = cls(Sqlite(folder / SQLITE_FILE))
            for suffix in ("", "-wal", "-shm"):
                make_private(folder / f"{SQLITE_FILE}{suffix}")
            return database

    @property
    def name(self) -> str:
        return self._dialect.name

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """A transaction with one consistent view, which never waits for a writer."""
        with self._transaction(self._dialect.begin_read) as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[sa.Connection]:
        """A write transaction. These run one at a time, so what one reads stays true. Do not nest them."""
        with self._transaction(self._dialect.begin_write) as connection:
            yield connection

    def write_in_turns(
        self, items: Sequence[T], write: Callable[[sa.Connection, Sequence[T]], object]
    ) -> None:
        """Pass any number of items to `write` in batches, in short transactions that let other writers in between."""
        done = 0
        while done < len(items):
            time.sleep(_PAUSE_SECONDS if done else 0)
            with self.write() as connection:
                first, deadline = done, time.monotonic() + _TURN_SECONDS
                while done == first or (done < len(items) and time.monotonic() < deadline):
                    write(connection, items[done : done + _BATCH])
                    done += _BATCH

    def change_in_turns(self, change: sa.Delete | sa.Update, condition: sa.ColumnElement[bool]) -> None:
        """Delete or update the rows that meet a condition, however many, without keeping other writers waiting."""
        [key] = change.table.primary_key
        with self.read() as connection:
            keys = connection.scalars(sa.select(key).where(condition).order_by(key)).all()
        self.write_in_turns(
            keys, lambda connection, batch: connection.execute(change.where(key.in_(batch), condition))
        )

    def now(self) -> sa.ColumnElement[float]:
        """The database's clock, for times that several machines compare."""
        return self._dialect.now()

    def close(self) -> None:
        self._dialect.engine.dispose()

    @contextmanager
    def _transaction(self, begin: str) -> Iterator[sa.Connection]:
        try:
            with self._connect() as connection, connection.begin():
                connection.exec_driver_sql(begin)
                yield connection
        except sa.exc.DBAPIError as error:
            raise self._dialect.explain(error) or error from None
        except sa.exc.TimeoutError:
            raise TransientError(f"Every connection to the registry at {self.name} is busy.") from None

    def _connect(self) -> sa.Connection:
        """Connect, waiting out a server's restart. Only connecting is repeated, so nothing is written twice."""
        deadline = time.monotonic() + (self._dialect.reconnect_seconds if self._has_answered else 0)
        while True:
            try:
                connection = self._dialect.engine.connect()
            except sa.exc.OperationalError:
                if time.monotonic() >= deadline:
                    self._has_answered = False  # so that each step of a clean-up does not wait again
                    raise
                time.sleep(0.25)
            else:
                self._has_answered = True
                return connection

    def _upgrade(self) -> None:
        # Alembic takes a third of a second to import, so first see whether it has anything to do.
        latest = max(file.name[1:5] for file in (_MIGRATIONS / "versions").glob("r*.py"))
        with self.read() as connection:
            current = ""
            if sa.inspect(connection).has_table("alembic_version"):
                current = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() or ""
        if current > latest:
            raise ModelyardError(f"{self.name} was written by a newer modelyard. Upgrade.")
        if current < latest:
            from alembic import command
            from alembic.config import Config

            config = Config()
            config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
            with self.write() as config.attributes["connection"]:
                self._dialect.prepare(config.attributes["connection"])
                command.upgrade(config, "head")


def add_to_sums(
    connection: sa.Connection, table: sa.Table, sums: Mapping[tuple[Any, ...], Sequence[float]]
) -> None:
    """Add to a table of running sums. `sums` maps a row's primary key to the amounts for its other columns."""
    insert = (postgresql.insert if connection.dialect.name == "postgresql" else sqlite.insert)(table)
    upsert = insert.on_conflict_do_update(
        index_elements=list(table.primary_key),
        set_={each.name: each + insert.excluded[each.name] for each in table.c if not each.primary_key},
    )
    if rows := [dict(zip(table.c.keys(), (*key, *sums[key]), strict=True)) for key in sorted(sums)]:
        connection.execute(upsert, rows)


def records_in(connection: sa.Connection) -> dict[str, int]:
    """The row count of each table that is not empty, apart from the registry's own bookkeeping and leases."""
    names = set(sa.inspect(connection).get_table_names()) - {"alembic_version", "installation", "leases"}
    counts = {
        name: connection.scalar(sa.select(sa.func.count()).select_from(sa.table(name))) for name in names
    }
    return {name: count for name, count in sorted(counts.items()) if count}


def _configured_url(home: Home) -> str | None:
    # A mistake in another block of the settings must not stop `status` and `down` from opening the registry.
    if not home.settings_file.is_file() or b"registry" not in home.settings_file.read_bytes():
        return None
    return load_registry_settings(home).url

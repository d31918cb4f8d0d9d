"""Everything for which Dagster has no public call. No other module imports a private name of Dagster's.

Nothing here replaces a part of Dagster. Each function imports what it needs, so that a name which a later release
changes breaks only that function. `tests/orchestration/test_dagster_internals.py` calls them all.
"""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dagster as dg
import sqlalchemy as sa

from modelyard.core.phrase import Phrase
from modelyard.core.processes import python_module
from modelyard.installation.yard import Yard
from modelyard.registry.database import driver_url
from modelyard.registry.erasure import WAIT_SECONDS

if TYPE_CHECKING:
    from starlette.types import ASGIApp

_SQLITE_FILES = ("history/runs.db", "history/runs/index.db", "schedules/schedules.db")
BODY_COLUMNS = {
    "event_logs": "event",
    "asset_keys": "last_materialization",
    "asset_check_executions": "evaluation_event",
    "runs": "run_body",
    "job_ticks": "tick_body",
    "jobs": "job_body",
    "instigators": "instigator_body",
}
"""For each table that can hold a user's text, the column with the JSON of its records."""


def wipe_partitions(instance: dg.DagsterInstance, key: dg.AssetKey, green: set[str], red: set[str]) -> None:
    """Turn partitions grey, by hiding the materializations of the `green` ones and the failures of the `red` ones.

    This stands in for `wipe_asset_partitions`, which Dagster's open-source storage does not implement. The events
    stay in their runs' logs and in the asset's history, but are no longer filed under the partition.
    """
    from dagster._core.storage.event_log import SqlEventLogStorage
    from dagster._core.storage.event_log.schema import SqlEventLogStorageTable as events

    storage, kinds = instance.event_log_storage, dg.DagsterEventType
    if not isinstance(storage, SqlEventLogStorage):
        return

    def filed_under(partitions: Collection[str], kind: dg.DagsterEventType) -> sa.ColumnElement[bool]:
        return events.c.partition.in_(partitions) & (events.c.dagster_event_type == kind.value)

    # To Dagster, a failure is a planned materialization whose run failed before it made one.
    wiped = filed_under(green, kinds.ASSET_MATERIALIZATION)
    wiped |= filed_under(red, kinds.ASSET_MATERIALIZATION_PLANNED)
    with storage.index_connection() as connection:
        connection.execute(
            events.update().where(events.c.asset_key == key.to_string(), wiped).values(partition=None)
        )
    instance.wipe_asset_cached_status([key])  # Dagster then works the colours out again


def delete_run(instance: dg.DagsterInstance, run_id: str) -> None:
    """Delete a run with its output and its SQLite file, both of which Dagster would leave behind."""
    from dagster._core.storage.event_log import SqliteEventLogStorage

    instance.compute_log_manager.delete_logs(prefix=[run_id])
    instance.delete_run(run_id)
    if isinstance(storage := instance.event_log_storage, SqliteEventLogStorage):
        Path(storage.path_for_shard(run_id)).unlink(missing_ok=True)


def delete_runless_events(instance: dg.DagsterInstance, key: dg.AssetKey, before: datetime) -> None:
    """Delete the old events that sensors reported for an asset, except the newest."""
    from dagster._core.storage.event_log import SqlEventLogStorage
    from dagster._core.storage.event_log.schema import AssetEventTagsTable as tags
    from dagster._core.storage.event_log.schema import SqlEventLogStorageTable as events

    storage = instance.event_log_storage
    if not isinstance(storage, SqlEventLogStorage):
        return
    reports = (events.c.run_id == "") & (events.c.asset_key == key.to_string())
    reports &= events.c.dagster_event_type.in_(["ASSET_MATERIALIZATION", "ASSET_OBSERVATION"])
    newest = sa.select(events.c.id).where(reports).order_by(events.c.id.desc()).limit(1).scalar_subquery()
    expired = reports & (events.c.timestamp < before.replace(tzinfo=None)) & (events.c.id < newest)
    with storage.index_connection() as connection:
        connection.execute(tags.delete().where(tags.c.event_id.in_(sa.select(events.c.id).where(expired))))
        connection.execute(events.delete().where(expired))
    with storage.run_connection("") as connection:  # SQLite keeps a second copy
        connection.execute(events.delete().where(expired))


def log_link_to_run(instance: dg.DagsterInstance, run: dg.DagsterRun, message: str, **links: str) -> None:
    """Add a line to a run's log, even a finished one's, with links to other runs by their ids."""
    from dagster._core.events import EngineEventData

    metadata = {label: dg.MetadataValue.dagster_run(run_id) for label, run_id in links.items()}
    instance.report_engine_event(message, run, EngineEventData(metadata=metadata))


def is_launched_apart(run: dg.DagsterRun) -> bool:
    """Whether a launcher started the run somewhere other than its code server, such as in a pod or a container."""
    from dagster._core.storage.tags import GRPC_INFO_TAG

    return run.remote_job_origin is not None and GRPC_INFO_TAG not in run.tags


def daemon_command() -> list[str]:
    """`dagster-daemon`, run as a module since the folder of this Python's scripts need not be on the PATH."""
    return python_module("dagster._daemon")


def last_daemon_heartbeat(instance: dg.DagsterInstance) -> float:
    return max((each.timestamp for each in instance.get_daemon_heartbeats().values()), default=0)


def copy_automation_states(folder: Path, instance: dg.DagsterInstance) -> None:
    """Copy the cursors and the on/off states of sensors and schedules from the SQLite files in `folder`."""
    from dagster._core.storage.schedules import SqliteScheduleStorage

    for state in SqliteScheduleStorage.from_local(str(folder / "schedules")).all_instigator_state():
        if instance.get_instigator_state(state.instigator_origin_id, state.selector_id) is None:
            instance.add_instigator_state(state)


def sqlite_files(folder: Path) -> list[Path]:
    """The databases in a Dagster home that the daemon reads all the time."""
    return [folder / name for name in _SQLITE_FILES if (folder / name).exists()]


@contextmanager
def webserver_app(
    instance: dg.DagsterInstance, workspace: Path, graphql_middleware: list[Any]
) -> Iterator["ASGIApp"]:
    """Dagster's UI as an ASGI application. The `dagster-webserver` command has no way to add middleware."""
    from dagster._core.workspace.context import WorkspaceProcessContext
    from dagster._core.workspace.load_target import WorkspaceFileTarget
    from dagster_webserver import cli
    from dagster_webserver.webserver import DagsterWebserver

    class Webserver(DagsterWebserver[Any, Any]):
        def build_graphql_middleware(self) -> list[Any]:
            return graphql_middleware

    instance.optimize_for_webserver(
        cli.DEFAULT_DB_STATEMENT_TIMEOUT, cli.DEFAULT_POOL_RECYCLE, cli.DEFAULT_POOL_MAX_OVERFLOW
    )
    with WorkspaceProcessContext(instance, WorkspaceFileTarget([str(workspace)]), dg.__version__) as context:
        yield Webserver(context).create_asgi_app()


def erase_from_history(yard: Yard, phrase: Phrase, datasets: Collection[str]) -> None:
    """Erase the phrase from stored events, and drop the metadata rows that contain it and the datasets' previews."""
    for url in _dagster_databases(yard):
        engine = sa.create_engine(url, poolclass=sa.NullPool)
        with engine.connect() as connection:
            for name in BODY_COLUMNS.keys() & sa.inspect(connection).get_table_names():
                table = sa.table(name, sa.column("id"), body := sa.column(BODY_COLUMNS[name], sa.Text))
                bodies = connection.execute(
                    sa.select(table).where(body.is_not(None)).execution_options(yield_per=1000)
                )
                found = [
                    (id, text)
                    for id, text in bodies
                    if phrase.is_in(text) or any(key in text for key in datasets)
                ]
                for id, text in found:
                    cleaned = _without(json.loads(text), phrase, any(key in text for key in datasets))
                    connection.execute(
                        table.update().where(table.c.id == id).values({body: json.dumps(cleaned)})
                    )
                connection.commit()


def _dagster_databases(yard: Yard) -> Iterator[sa.URL]:
    if yard.settings.registry.url:
        yield driver_url(yard.settings.registry.url)
    for path in (yard.home.root / "dagster").rglob("*.db"):
        yield sa.URL.create("sqlite", database=str(path), query={"timeout": str(WAIT_SECONDS)})


def _without(value: Any, phrase: Phrase, drops_preview: bool) -> Any:
    def is_dropped(item: Any) -> bool:
        is_row = isinstance(item, dict) and item.get("__class__") == "TableRecord"
        is_preview = (
            drops_preview and isinstance(item, dict) and item.get("label") in ("preview", "preview_pictures")
        )
        return is_preview or (is_row and phrase.is_in(item["data"]))

    if isinstance(value, list):
        return [_without(item, phrase, drops_preview) for item in value if not is_dropped(item)]
    if isinstance(value, dict):
        return {name: _without(inner, phrase, drops_preview) for name, inner in value.items()}
    return phrase.erased_from(value)

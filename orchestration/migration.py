"""Moves a home that has outgrown SQLite or its folder into the PostgreSQL and S3 that its settings now name."""

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from modelyard.control.runs import is_abandoned
from modelyard.core.errors import ConflictError, InputError
from modelyard.core.home import Home
from modelyard.core.reporting import Reporter
from modelyard.installation.settings import load_settings
from modelyard.installation.yard import Yard
from modelyard.registry.database import SQLITE_FILE, Database, Postgresql
from modelyard.registry.moving import copy_registry
from modelyard.registry.records import Status
from modelyard.store.folder import FolderStore
from modelyard.store.interface import copy_artifacts
from orchestration.instance import dagster_folder, open_instance
from orchestration.services import Services


@dataclass(frozen=True)
class Moved:
    records: dict[str, int]
    """Rows, by table."""
    artifacts: int
    backup: str | None
    """The folder that the SQLite file is in now."""


def migrate(home: Home, reporter: Reporter) -> Moved:
    """Copy the artifacts and the records. Nothing is deleted, so it can be run again after any failure."""
    settings = load_settings(home)
    if not settings.registry.url and not settings.store.url:
        raise InputError(f"{home.settings_file}: set registry.url, store.url or both to say where to move.")
    url = settings.registry.url if (home.root / SQLITE_FILE).exists() else None
    with ExitStack() as stack:
        target = stack.enter_context(closing(Database(Postgresql(url)))) if url else None
        yard = Yard(home, Database.in_folder(home.root) if target else None)
        stack.callback(yard.database.close)
        yard.store.claim(yard.id)
        _stop_home(yard)
        folder_store = FolderStore(home.folder("store"))
        artifacts = copy_artifacts(folder_store, yard.store, yard.holds.held(), home.root, reporter)
        if target is None:
            return Moved({}, artifacts, None)
        records = copy_registry(yard.database, target)
        _carry_automation_over(yard)
    return Moved(records, artifacts, str(_set_sqlite_aside(home)))


def _stop_home(yard: Yard) -> None:
    for submission in yard.submissions.find(Status.PENDING, launcher="command"):
        if not is_abandoned(yard, submission):
            raise ConflictError(f"{submission.id} is being built. Run this again when it has finished.")
    Services(yard).stop(keep_endpoints=False)


def _carry_automation_over(yard: Yard) -> None:
    """Copy the partitions, sensor cursors and schedule states.

    Without them, old events would be announced again, and schedules that were stopped would start.
    """
    from resources.dagster_internals import copy_automation_states
    from resources.namespace import Namespace

    with open_instance(yard) as instance:
        ids = [each.id for each in yard.submissions.find(documents=False)]
        instance.add_dynamic_partitions(str(Namespace().partitions.name), ids)
        copy_automation_states(dagster_folder(yard.home), instance)


def _set_sqlite_aside(home: Home) -> Path:
    backup = home.folder(time.strftime("moved-%Y%m%d-%H%M%S"))
    for file in sorted(home.root.glob(f"{SQLITE_FILE}*")):
        file.rename(backup / file.name)
    return backup

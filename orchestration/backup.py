"""Backs up a running home into a folder, which can then be used as a home itself."""

import os
import shutil
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from modelyard.control.cleanup import BACKUP_LEASE
from modelyard.core.errors import InputError
from modelyard.core.home import Home, make_private
from modelyard.core.reporting import Reporter
from modelyard.installation.yard import Yard
from modelyard.registry.database import SQLITE_FILE, Database
from modelyard.registry.holds import Holds
from modelyard.registry.moving import copy_registry
from modelyard.store.folder import FolderStore
from modelyard.store.interface import copy_artifacts

# modelyard's own files in a home. Each is either backed up by a step of its own, or recreated when it is needed.
_OWN_NAMES = (
    *(f"{SQLITE_FILE}*", "store", "dagster", "cache", "models", "classifiers", "moved-*", "reserve"),
    *("endpoints", "services", "runners", "tunnels", "jobs", "resume", "scratch"),
)


@dataclass(frozen=True)
class Backup:
    folder: str
    records: dict[str, int]
    """Rows, by table."""
    artifacts: int


def back_up(yard: Yard, folder: Path, reporter: Reporter) -> Backup:
    """Copy the registry as of one moment, the artifacts that it holds, Dagster's history and the user's files."""
    backup = _empty_home(folder, yard.home)
    draft = backup.folder("unfinished-backup")
    try:
        with yard.leases.hold(BACKUP_LEASE, capacity=1000):
            with closing(Database.in_folder(draft)) as copy:
                records = copy_registry(yard.database, copy, in_use=True)
                held = Holds(copy).held()
            store = FolderStore(backup.folder("store"))
            store.claim(yard.id)
            artifacts = copy_artifacts(yard.store, store, held, draft, reporter, link=False)
        _copy_dagsters_history(yard.home.root / "dagster", backup.root / "dagster")
        _copy_users_files(yard, backup, reporter)
        (draft / SQLITE_FILE).rename(
            backup.root / SQLITE_FILE
        )  # last, so that only a complete backup has one
    except BaseException:
        for path in backup.root.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
        raise
    shutil.rmtree(draft)
    return Backup(str(backup.root), records, artifacts)


def _empty_home(folder: Path, original: Home) -> Home:
    home = Home.at(folder)
    if home.root.is_relative_to(original.root):
        raise InputError(f"{folder} is inside the home. Name a folder elsewhere, best on another disk.")
    try:
        is_taken = any(home.folder().iterdir())
    except OSError as error:
        raise InputError(f"{folder}: cannot be written ({error.strerror}). Choose another folder.") from None
    if is_taken:
        raise InputError(f"{folder} is not empty. Name a new folder, so that no earlier backup is lost.")
    make_private(home.root)
    return home


def _copy_users_files(yard: Yard, backup: Home, reporter: Reporter) -> None:
    """Copy everything in the home that is not modelyard's own, since a function may read files that no setting
    names.
    """
    root, named = yard.home.root, [path for path in _named_paths(yard) if path.exists()]

    def copy(path: Path) -> None:
        target = backup.root / path.relative_to(root)
        if path.name in ("__pycache__", f"modelyard-{yard.id}"):
            return  # the second is the workers' folder, wherever a profile's `scratch` puts it
        target.parent.mkdir(parents=True, exist_ok=True)
        # A link stays a link, unless the settings need what it leads to.
        is_needed = any(each.is_relative_to(path) or path.is_relative_to(each) for each in named)
        if path.is_symlink() and not is_needed:
            target.symlink_to(path.readlink())
        elif not os.access(path, os.R_OK):
            reporter.warn(f"{path} cannot be read, and is not in the backup.")
        elif path.is_dir():
            for child in path.iterdir():
                copy(child)
        elif path.is_file():
            shutil.copy2(path, target)

    for path in root.iterdir():
        if not any(fnmatch(path.name, name) for name in _OWN_NAMES):
            copy(path)
    for path in named:
        if not path.is_relative_to(root):
            reporter.warn(f"{path} is outside the home, and not in the backup. The settings need it.")
        elif not (backup.root / path.relative_to(root)).exists():  # it lies in a folder such as `models`
            copy(path)


def _named_paths(yard: Yard) -> list[Path]:
    """The settings file, and the paths that it names for functions, scorers, prompts and the classifier."""
    settings = yard.settings
    functions = [each.function for each in settings.functions.values()]
    functions += [each.function for each in settings.scorers.values()]
    names = [file for address in functions if (file := address.rpartition(":")[0]).endswith(".py")]
    names += [
        each.staged.prompts for each in (settings.arena_defaults, *settings.arenas.values()) if each.staged
    ]
    names += [settings.classifier.model] if settings.classifier.model else []
    paths = [Path(os.path.normpath(yard.home.root / Path(name).expanduser())) for name in names]
    return [yard.home.settings_file, *paths]


def _copy_dagsters_history(source: Path, target: Path) -> None:
    """Copy Dagster's databases with SQLite's backup API, since a plain copy of a database in use can be corrupt."""
    for file in source.rglob("*.db"):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        make_private(target)
        try:
            with (
                closing(sqlite3.connect(f"{file.as_uri()}?mode=rw", uri=True, timeout=60)) as live,
                closing(sqlite3.connect(copy)) as new,
            ):
                live.backup(new)
        except sqlite3.OperationalError:
            if file.exists():  # otherwise its run has just been deleted
                raise

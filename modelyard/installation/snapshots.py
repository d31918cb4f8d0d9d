"""Copies users' files, votes and logged requests into the store as snapshots.

A snapshot is keyed by its content, so a later change to the original does not affect any submission.
"""

import re
import shutil
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

from modelyard.arena.logged_chats import corrected_reply, export_chats, incumbents
from modelyard.arena.preferences import export_preferences
from modelyard.chat.messages import Message
from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.schema import Trust
from modelyard.datasets.picture_files import with_pictures
from modelyard.installation.addresses import REQUESTS, VOTES
from modelyard.installation.yard import Yard
from modelyard.registry.records import Promotion
from modelyard.registry.request_log import Search
from modelyard.registry.votes import last_vote
from modelyard.store.manifest import Manifest, artifact_key, entries_of, files_in
from modelyard.store.sources.datasets import data_files
from modelyard.store.sources.models import choose_files

SCRATCH_PREFIX = "scratch:"
CORRECTED_ROWS = "dataset://"
"""The request log keeps the corrected rows of datasets as the replies of a model of this name."""
_REQUESTS_VERSION = 2
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


@dataclass(frozen=True)
class Scratch:
    """A folder for work in progress. If its process dies, `gc` clears it."""

    folder: Path
    holder: str
    """Holds taken in this name last as long as the folder."""

    def new_folder(self) -> Path:
        folder = self.folder / uuid.uuid4().hex[:8]
        folder.mkdir()
        return folder


@contextmanager
def scratch_space(yard: Yard) -> Iterator[Scratch]:
    name = uuid.uuid4().hex
    with yard.leases.hold(SCRATCH_PREFIX + name):
        scratch = Scratch(yard.home.folder("scratch", name), SCRATCH_PREFIX + name)
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch.folder, ignore_errors=True)
            yard.holds.drop(scratch.holder)


def snapshot_key(files: Mapping[str, Path]) -> str:
    try:
        return artifact_key("files", "1", files=entries_of(files))
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read ({error.strerror}). Check the path.") from None


def snapshot(yard: Yard, scratch: Scratch, files: Mapping[str, Path]) -> Manifest:
    """Copy the files into the store, where they are held for as long as `scratch` lasts."""
    key = snapshot_key(files)
    yard.holds.add(key, scratch.holder)
    with yard.leases.hold(key):
        if manifest := intact(yard, key):
            return manifest
        copy_files(files, folder := scratch.new_folder())
        if snapshot_key(files_in(folder)) != key:
            raise InputError(
                f"{next(iter(files.values()))} changed while it was copied. Submit again once it is complete."
            )
        return yard.store.publish(key, folder, {})


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    for name, path in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def intact(yard: Yard, key: str) -> Manifest | None:
    """Return the artifact's manifest if it exists and its checksums match.

    A damaged artifact is removed, so call this while holding the key's lease.
    """
    yard.store.claim(yard.id)
    manifest = yard.store.find(key)
    if manifest and yard.store.damaged_files(manifest):
        yard.store.erase(key, yard.store.withdraw(key))
        return None
    return manifest


def data_files_at(path: Path, picture_columns: Collection[str] = ()) -> dict[str, Path]:
    """The files that a snapshot of a dataset has: its data files, and the pictures that they name."""
    folder = path if path.is_dir() else path.parent
    return with_pictures(
        {file.relative_to(folder).as_posix(): file for file in data_files(path)}, picture_columns
    )


def model_files_at(yard: Yard, path: Path) -> dict[str, Path]:
    return model_files_in(path, yard.settings.trust)


def model_files_in(path: Path, trust: Trust) -> dict[str, Path]:
    if path.is_file() and path.suffix != ".gguf":
        raise InputError(f"{path} is a file. Give the model's folder, or a GGUF file.")
    if path.is_file():
        return {path.name: path}
    names = [
        file.relative_to(path).as_posix()
        for pattern in ("*", "*/*")
        for file in path.glob(pattern)
        if file.is_file()
    ]
    return {name: path / name for name in choose_files(names, trust, str(path))}


def _snapshot_votes(yard: Yard, scratch: Scratch, arena: str) -> dict[str, Any]:
    """Store an arena's preference pairs. Return the file's key (None without pairs), their count and the last vote."""
    source = yard.settings.arena(arena).preferences_from
    path, up_to = scratch.new_folder() / "preferences.jsonl", last_vote(yard.database, arena, source)
    pairs = export_preferences(yard.database, arena, source, path, up_to)
    key = snapshot(yard, scratch, files_in(path.parent)).key if pairs else None
    return {"key": key, "pairs": pairs, "last_vote": up_to}


def write_votes(yard: Yard, arena: str, folder: Path) -> Path:
    path = folder / "preferences.jsonl"
    if not export_preferences(yard.database, arena, yard.settings.arena(arena).preferences_from, path):
        raise InputError(f"{VOTES}{arena} has no decisive votes with their text yet. Check the arena's name.")
    return path


def moment(text: str, place: str) -> float:
    """The time that a date, a date with a time, or a duration back from now means. Without an offset, it is in UTC."""
    if found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text.strip().lower()):
        return time.time() - float(found[1]) * _SECONDS[found[2]]
    try:
        given = datetime.fromisoformat(text.strip())
    except ValueError:
        raise InputError(
            f"{place}: {text!r:.60} is not a duration or a date. Give one such as 30m, 12h, 2w, 2026-01-31 or "
            "2026-01-31T09:30."
        ) from None
    return given.replace(tzinfo=given.tzinfo or UTC).timestamp()


def write_requests(yard: Yard, source: str, folder: Path, reporter: Reporter = SILENT) -> Path:
    """Write logged chats into a file in `folder`. `source` is what follows `requests://` in an address."""
    name, _, query = source.partition("?")
    times: dict[str, float] = {}
    for bound, _, value in (each.partition("=") for each in query.split("&") if each):
        if bound not in ("since", "before") or bound in times:
            raise InputError(
                f"{REQUESTS}{source}: give `since`, `before` or both, as in "
                f"{REQUESTS}{name}?since=2026-01-01&before=2026-02-01."
            )
        times[bound] = moment(value, f"{REQUESTS}{name}: {bound}")
    entries = yard.requests.each(Search(name, times.get("since", 0), times.get("before")))
    path, history = folder / "requests.jsonl", yard.aliases.history(name)
    left_out = export_chats(yard.database, entries, path, _non_incumbents(yard, name, history))
    notes = [f"{count:,} left out: {reason}" for reason, count in left_out.most_common()]
    if not path.stat().st_size:
        is_on = yard.settings.gateway.log_requests_days
        fix = "`modelyard requests` lists those that there are" if is_on else "Set gateway.log_requests_days"
        raise InputError(
            "\n  ".join([f"{REQUESTS}{source} has no logged chats to learn from. {fix}.", *notes])
        )
    for note in notes:
        reporter.info(f"{REQUESTS}{name}: {note}")
    return path


def row_corrections(yard: Yard) -> dict[str, Message]:
    """The right reply for each row of a dataset that was corrected, by the row's id."""
    return {
        entry.exchange.id: cast(Message, corrected_reply(entry.exchange, entry.correction))
        for entry in yard.requests.each(Search(CORRECTED_ROWS))
        if entry.correction is not None
    }


def snapshot_requests(yard: Yard, scratch: Scratch, source: str) -> dict[str, Any]:
    path = write_requests(yard, source, scratch.new_folder())
    return {"key": snapshot(yard, scratch, files_in(path.parent)).key, "version": _REQUESTS_VERSION}


def is_spoiled(yard: Yard, address: str, source: Mapping[str, Any]) -> bool:
    """Whether a stored copy of the request log must be made again before a new submission trains on it.

    A copy with no `version` can hold a successor's uncorrected replies, or a corrected tool call written as prose.
    """
    if (
        not address.startswith(REQUESTS)
        or "version" in source
        or not (copy := yard.store.find(source["key"]))
    ):
        return False
    name = address.removeprefix(REQUESTS)
    history = [step for step in yard.aliases.history(name) if step.at < copy.created_at]
    served = {step.submission for step in history if step.action in ("promote", "canary")}
    return bool(served & _non_incumbents(yard, name, history)) or any(
        entry.correction and entry.exchange.request.get("tools") and entry.exchange.at < copy.created_at
        for entry in yard.requests.each(Search(name))
    )


def _non_incumbents(yard: Yard, name: str, history: list[Promotion]) -> set[str]:
    """The versions of an alias whose uncorrected replies must not be trained on."""
    documents = {each.id: each.document for each in yard.submissions.find(name=name)}
    versions = documents.keys() | {step.submission for step in history}
    return versions - incumbents(history, documents) if history else set()


def keep_preferences(yard: Yard, arena: str) -> dict[str, Any]:
    """Store the arena's preference pairs, and release the previous snapshot."""
    with scratch_space(yard) as scratch:
        found = _snapshot_votes(yard, scratch, arena)
        yard.holds.drop(VOTES + arena)
        if found["key"]:
            yard.holds.add(found["key"], VOTES + arena)
        return found

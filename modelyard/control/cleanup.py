"""Frees the artifacts that are no longer needed, and reports disk usage.

A submission or an upload keeps an artifact alive with a hold, which is a reference in the registry. Having no holds
is not enough for an artifact to be deleted, because a registry that was restored from a backup has no holds on
newer artifacts. The registry must have seen the artifact lose its last hold.
"""

import shutil
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelyard.backends.interfaces import Compute
from modelyard.core.errors import ModelyardError
from modelyard.installation.endpoints import deployer_of
from modelyard.installation.snapshots import SCRATCH_PREFIX
from modelyard.installation.yard import Yard
from modelyard.registry import successors
from modelyard.registry.holds import Hold
from modelyard.registry.records import Status, Submission

CHECKPOINT_PREFIX = "quantized_checkpoint-"
REPLIES_PREFIX = "file_replies-"
"""The replies that `evaluation --prompts` collected. Like the checkpoint, they are not needed after a teardown."""
SUSPECTS_HOLDER = "suspects"
"""Holds each list of suspect rows for `SUSPECTS_DAYS`, so that corrections can be checked against it."""
SUSPECTS_DAYS = 30
BACKUP_LEASE = "backup"
"""A backup holds this lease, and no artifact is deleted meanwhile. The next `gc` catches up."""


@dataclass(frozen=True)
class Freed:
    deleted: dict[str, int]
    """The size in bytes of each artifact that was deleted, or that a dry run would delete."""
    unknown: dict[str, int] = field(default_factory=dict)
    """The size in bytes of each artifact that was kept because the registry has no record of it."""

    @property
    def artifacts(self) -> int:
        return len(self.deleted)

    @property
    def bytes(self) -> int:
        return sum(self.deleted.values())


def release(yard: Yard, submission: Submission) -> Freed:
    """Free a torn-down model's endpoint and checkpoint. This is safe to repeat, and leaves later attempts alone."""
    stop_endpoints(yard, submission)
    keys = yard.holds.drop(submission.id, CHECKPOINT_PREFIX, submission.attempt)
    return Freed({key: size for key in keys if (size := delete_if_unheld(yard, key))})


def stop_endpoints(yard: Yard, submission: Submission) -> None:
    """Stop the submission's endpoints of this attempt and of earlier ones."""
    deployer = deployer_of(yard, submission)
    for label in deployer.labels():
        if label.submission == submission.id and label.attempt <= submission.attempt:
            deployer.stop(label)


def unfinished_teardowns(yard: Yard) -> list[Submission]:
    return yard.submissions.find(Status.TORNDOWN, ids=yard.holds.holders(CHECKPOINT_PREFIX))


def collect_garbage(yard: Yard, *, dry_run: bool = False, unknown: bool = False) -> Freed:
    """Delete artifacts that have lost their last hold, dead processes' partial work, and old battles with no vote.

    With `unknown`, also delete the artifacts that the registry has no record of.
    """
    yard.store.claim(yard.id)
    work = _unfinished_work(yard)
    stored = {*yard.store.all_keys(), *work}
    all_holds = yard.holds.each()
    expired = _expired_holds(yard, all_holds, work)
    if not dry_run:
        _tidy_up(yard, expired)
        all_holds, expired = yard.holds.each(), set()
    released = yard.holds.garbage() | {hold.key: time.time() for hold in expired}
    deleted, kept = {}, {}
    for key in sorted(stored - {hold.key for hold in all_holds - expired}):
        if yard.leases.is_held(key):
            continue
        manifest = yard.store.find(key)
        size = manifest.size_bytes if manifest else 0
        # An artifact that was built again after its release is a new one, which this registry never held.
        if unknown or (key in released and (manifest is None or manifest.created_at <= released[key])):
            deleted[key] = size if dry_run else delete_if_unheld(yard, key, work.get(key, ()))
        else:
            kept[key] = size
    return Freed({key: size for key, size in deleted.items() if size}, kept)


def _unfinished_work(yard: Yard) -> dict[str, list[Compute]]:
    """The keys that have a resume folder or a worker's folder, each with the back ends that keep one."""
    work: dict[str, list[Compute]] = {folder.name: [] for folder in yard.home.folder("resume").iterdir()}
    for profile in {"local", *yard.settings.compute.profiles}:
        with suppress(ModelyardError):  # a later `gc` cleans a node that is off or refuses us
            for key in yard.compute(profile).all_keys():
                work.setdefault(key, []).append(yard.compute(profile))
    return work


def _expired_holds(yard: Yard, all_holds: set[Hold], work: Iterable[str]) -> set[Hold]:
    """The holds of dead processes, those on old lists of suspects, and those that a teardown has made needless."""
    torn_down = {each.id: each.attempt for each in yard.submissions.find(Status.TORNDOWN, documents=False)}
    unfinished = {key for key in work if yard.store.find(key) is None}
    return {
        hold
        for hold in all_holds
        if (hold.holder.startswith(SCRATCH_PREFIX) and not yard.leases.is_held(hold.holder))
        or (
            hold.attempt <= torn_down.get(hold.holder, -1)
            and (hold.key.startswith((CHECKPOINT_PREFIX, REPLIES_PREFIX)) or hold.key in unfinished)
        )
        or (hold.holder == SUSPECTS_HOLDER and not _is_recent(yard, hold.key))
    }


def _is_recent(yard: Yard, key: str) -> bool:
    manifest = yard.store.find(key)
    return manifest is not None and manifest.created_at > time.time() - SUSPECTS_DAYS * 86_400


def _tidy_up(yard: Yard, expired: Iterable[Hold]) -> None:
    for folder in yard.home.folder("scratch").iterdir():
        if not yard.leases.is_held(SCRATCH_PREFIX + folder.name):
            shutil.rmtree(folder, ignore_errors=True)
    for hold in expired:
        with suppress(ModelyardError):  # if the endpoint cannot be stopped, its checkpoint must stay
            if hold.key.startswith(CHECKPOINT_PREFIX):
                for submission in yard.submissions.find(Status.TORNDOWN, id=hold.holder):
                    stop_endpoints(yard, submission)
            yard.holds.drop(hold.holder, hold.key, hold.attempt)
    gateway = yard.settings.gateway
    yard.votes.forget_unvoted(time.time() - gateway.history_days * 86_400)
    yard.requests.expire(gateway.log_requests_days)
    successors.expire(yard.database, time.time() - gateway.history_days * 86_400)


def delete_if_unheld(yard: Yard, key: str, computes: Iterable[Compute] = ()) -> int:
    """Delete an artifact unless it is held, in use or being backed up, and return the number of bytes freed."""
    builds: list[str] = []
    if yard.leases.is_held(key) or yard.leases.is_held(BACKUP_LEASE):
        return 0
    # If the store is unreachable, fail here and not later, while every other writer waits for us.
    yard.store.claim(yard.id)
    with yard.leases.hold(key):  # keeps a new builder waiting until the old files are gone
        if not yard.holds.if_unheld(key, lambda: builds.extend(yard.store.withdraw(key))):
            return 0
        for compute in computes:
            compute.discard(key)
        shutil.rmtree(yard.home.folder("resume") / key, ignore_errors=True)
        return yard.store.erase(key, builds)


def disk_usage(yard: Yard) -> dict[str, Any]:
    """Report the disk usage of the home and its store, and who holds each artifact.

    A holder's `own_bytes` are what deleting it would free. `unheld_bytes` are in artifacts that have no holder,
    which are left to `gc`.
    """
    holds = yard.holds.all()
    manifests = filter(None, map(yard.store.find, yard.store.all_keys()))
    sizes = Counter({each.key: each.size_bytes for each in manifests})
    own, shared, kinds = Counter[str](), Counter[str](), Counter[str]()
    for key, size in sizes.items():
        kinds[key.rpartition("-")[0]] += size
        holders = holds.get(key, set())
        (own if len(holders) == 1 else shared).update(dict.fromkeys(holders, size))
    statuses = {each.id: each.status.value for each in yard.submissions.find(documents=False)}
    folders = Counter({path.name: _size(path) for path in yard.home.folder().iterdir()})
    return {
        "home": dict(folders.most_common()),
        "kinds": dict(kinds.most_common()),
        "holders": [
            {
                "holder": name,
                "status": statuses.get(name),
                "own_bytes": own[name],
                "shared_bytes": shared[name],
            }
            for name in sorted(own.keys() | shared.keys(), key=lambda name: (-own[name], -shared[name], name))
        ],
        "unheld_bytes": sum(size for key, size in sizes.items() if key not in holds),
        "artifacts": [
            {"key": key, "bytes": size, "holders": sorted(holds.get(key, ()))}
            for key, size in sizes.most_common()
        ],
    }


def _size(path: Path) -> int:
    total = 0
    for file in (path, *path.rglob("*")):
        with suppress(OSError):  # it has just been deleted
            total += file.lstat().st_size if file.is_file() else 0
    return total

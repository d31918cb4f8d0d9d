"""This machine's copies of remote artifacts. The least recently used are evicted first."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from modelyard.core.reporting import SILENT, Reporter
from modelyard.store.manifest import FileEntry, Manifest, files_in

RECENT_SECONDS = 3600
"""A copy counts as in use for this long after it was opened, even if the caller gave no `user`."""


class Cache:
    """Keeps each copy in `KEY.BUILD/files`.

    `KEY.BUILD/users` holds links to the paths that use the copy, such as a job's folder. The copy is not
    evicted while any of them exists.
    """

    def __init__(self, root: Path, limit_bytes: int) -> None:
        self._root = root
        self._limit_bytes = limit_bytes

    def open(
        self,
        manifest: Manifest,
        fetch: Callable[[list[str], Path], None],
        reporter: Reporter = SILENT,
        user: Path | None = None,
    ) -> Path:
        """Return an artifact's copy. `fetch(names, folder)` must download and verify the files that are missing."""
        copy = self._copy(manifest.key, manifest.build)
        with self._locked(copy, reporter):
            for name in ("files", "users"):
                (copy / name).mkdir(parents=True, exist_ok=True)
            if missing := [
                name for name in manifest.files if not _is_unchanged(copy / "files", manifest, name)
            ]:
                arrivals = copy / "arrivals"
                shutil.rmtree(arrivals, ignore_errors=True)
                self._evict(sum(manifest.files[name].size for name in missing))
                try:
                    fetch(missing, arrivals)
                    for name in missing:
                        _move_in(arrivals / name, copy / "files" / name, manifest)
                finally:
                    shutil.rmtree(arrivals, ignore_errors=True)
            if user:
                with suppress(FileExistsError):
                    (copy / "users" / _digest(str(user))).symlink_to(user.absolute())
            os.utime(copy)
        return copy / "files"

    def adopt(self, manifest: Manifest, folder: Path) -> None:
        """Move a folder that was just uploaded into the cache. Files on another disk are not worth copying."""
        copy = self._copy(manifest.key, manifest.build)
        with self._locked(copy), suppress(OSError):
            self._evict(manifest.size_bytes)
            for name, path in files_in(folder).items():
                if not path.is_symlink():
                    _move_in(path, copy / "files" / name, manifest)

    def drop_damaged(self, manifest: Manifest) -> None:
        """Delete a copy's damaged files. This reads every byte, whereas `open` trusts a file's size and mtime."""
        folder = self._copy(manifest.key, manifest.build) / "files"
        for name, entry in manifest.files.items():
            with suppress(FileNotFoundError):
                if FileEntry.of(folder / name) != entry:
                    (folder / name).unlink()

    def drop(self, key: str, build: str) -> None:
        shutil.rmtree(self._copy(key, build), ignore_errors=True)

    def _evict(self, needed: int) -> None:
        copies = []
        for copy in self._root.glob("*.*/"):
            with suppress(FileNotFoundError):  # another process is evicting too
                size = sum(file.stat().st_size for file in files_in(copy).values() if not file.is_symlink())
                copies.append((copy.stat().st_mtime, size, copy))
        excess = needed + sum(size for _, size, _ in copies) - self._limit_bytes
        for _, size, copy in sorted(copies):
            if excess <= 0:
                break
            with suppress(Timeout, FileNotFoundError), self._lock(copy).acquire(blocking=False):
                if not _in_use(copy):
                    shutil.rmtree(copy)
                    excess -= size

    def _copy(self, key: str, build: str) -> Path:
        return self._root / f"{key}.{build}"

    def _lock(self, copy: Path) -> FileLock:
        # A lock file cannot be deleted safely, so copies share a bounded number of them.
        (self._root / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self._root / "locks" / _digest(copy.name)[:3])

    @contextmanager
    def _locked(self, copy: Path, reporter: Reporter = SILENT) -> Iterator[None]:
        lock = self._lock(copy)
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.5)
            except Timeout:
                reporter.progress("waiting for another download of the same files", 0, None)
        try:
            yield
        finally:
            lock.release()


def _move_in(source: Path, target: Path, manifest: Manifest) -> None:
    """Move a verified file into the cache. Its mtime is set from the manifest, so that a later write shows."""
    target.parent.mkdir(parents=True, exist_ok=True)
    os.utime(source, (time.time(), int(manifest.created_at) - 1))
    source.replace(target)


def _is_unchanged(folder: Path, manifest: Manifest, name: str) -> bool:
    with suppress(FileNotFoundError):
        found = (folder / name).stat()
        return (found.st_size, found.st_mtime) == (manifest.files[name].size, int(manifest.created_at) - 1)
    return False


def _in_use(copy: Path) -> bool:
    is_recent = time.time() - copy.stat().st_mtime < RECENT_SECONDS
    return is_recent or any(link.exists() for link in copy.glob("users/*"))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]

"""The interface of a remote source, and the download of its files.

A source is first pinned, which records its files as they are now, so that a later fetch gets the same bytes or
fails. Failures become errors that are safe to show.
"""

import contextlib
import errno
import hashlib
import logging
import re
import shutil
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

from modelyard.core.errors import InputError, ModelyardError, NotFoundError, TransientError
from modelyard.core.redaction import describe, redact
from modelyard.core.reporting import Reporter
from modelyard.core.schema import Section

_T = TypeVar("_T")
Advance = Callable[[int, int | None], None]
"""A progress callback: the bytes of a file that have arrived, and its size where that is known."""
CHUNK_BYTES = 2**20
TIMEOUT_SECONDS = 30
_FULL = {errno.ENOSPC, errno.EDQUOT}
_DENIED = {errno.EACCES, errno.EPERM, errno.EROFS}

_ABANDONED_AFTER_SECONDS = 3600


class RemoteFile(Section):
    """A file's metadata at the source. Mirrors give very little, so every field is optional."""

    size: int | None = None
    sha256: str | None = None
    git_sha1: str | None = None
    version: str | None = None
    """The source's id for this version of the file: an S3 ETag, or the commit that wrote it."""
    key: str | None = None
    """The object's key, for a file in S3."""


class PinnedSource(Section):
    address: str
    revision: str
    """A commit, or a fingerprint of the content where the source has no commits."""
    files: dict[str, RemoteFile]
    """The files to fetch, by relative path."""


@dataclass(frozen=True)
class Destination:
    """The folder that a download writes to."""

    folder: Path
    disk_full_fix: str = "Make room there, as with `modelyard gc`"
    rights_fix: str = "Give this user the right to write there"

    def explain(self, error: Exception, subject: str) -> ModelyardError | None:
        quoted = re.search(r"\(os error (\d+)\)", str(error))  # Xet, in Rust, passes on only the text
        number = int(quoted[1]) if quoted else getattr(error, "errno", None)
        if number in _FULL:
            cause, fix = f"The disk is full: {self.folder} has no room for {subject}", self.disk_full_fix
        elif number in _DENIED:
            cause, fix = f"{self.folder} may not be written, so {subject} cannot be saved", self.rights_fix
        else:
            return None
        return ModelyardError(f"{cause} ({redact(str(error))}). {fix}, and retry.")


class Remote(ABC):
    address: str
    selector: str = ""
    """The part of the address that chooses among the files."""
    access_fix: str
    outage: TransientError | None = None
    """Set if the source could not be reached and the listing came from a cache."""

    @abstractmethod
    def listing(self) -> tuple[str, dict[str, RemoteFile]]:
        """The current revision, and its files."""

    @abstractmethod
    def download(self, name: str, file: RemoteFile, revision: str, target: Path, advance: Advance) -> None:
        """Download the file `name` to `target`, which may become a link to it."""

    @abstractmethod
    def explain(self, error: Exception, subject: str) -> ModelyardError | None:
        """Translate one of this source's own exceptions into an error that names its fix."""

    def read_start(self, name: str, file: RemoteFile, revision: str, count: int) -> tuple[int, bytes]:
        """The file's size, and its first `count` bytes. Only sources of models implement this."""
        raise NotImplementedError

    def discard(self, target: Path) -> None:
        """Drop a damaged download, so that the next one starts afresh."""
        target.unlink()

    def list_files(self) -> tuple[str, dict[str, RemoteFile]]:
        revision, files = self.guarded(self.listing, self.address)
        return revision, {name: file for name, file in files.items() if _stays_inside(name)}

    def guarded(self, work: Callable[[], _T], subject: str, destination: Destination | None = None) -> _T:
        try:
            return work()
        except ModelyardError:
            raise
        except Exception as error:
            failure = (
                self.explain(error, subject)
                or (destination and destination.explain(error, subject))
                or interruption(error, subject)
            )
        # Raised out here so that it has no __context__, in which a traceback would show a signed URL.
        raise failure

    def refusal(self, status: int, subject: str) -> ModelyardError:
        if status in (401, 403):
            return InputError(f"Access to {subject} was refused (HTTP {status}). {self.access_fix}")
        if status == 404:
            return NotFoundError(
                f"{subject} was not found (HTTP 404). Check the spelling and the revision. {self.access_fix}"
            )
        if status in (408, 425, 429) or status >= 500:
            return TransientError(f"The server could not send {subject} just now (HTTP {status}).")
        return InputError(f"The server refused the request for {subject} (HTTP {status}). Check the address.")


def interruption(error: Exception, subject: str) -> TransientError:
    return TransientError(
        f"Could not fetch {subject} ({describe(error)}). A retry fetches only what is missing."
    )


def redact_logs(*libraries: str) -> None:
    """Redact the logs of these libraries: HTTP clients log the addresses that they fetch, with signatures."""
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] in libraries:
            logging.getLogger(name).addFilter(_redact_record)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    return True


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts and "\\" not in name


# Fetching


def fetch_files(
    remote: Remote, pinned: PinnedSource, folder: Path, reporter: Reporter, *, links: bool
) -> None:
    """Fetch the files that `folder` lacks. Each gets its final name only once it is complete and verified.

    With `links`, a file may be a link into the source's own cache.
    """
    _remove_stale_drafts(folder)
    for number, (name, file) in enumerate(pinned.files.items(), start=1):
        target = folder / name
        if target.is_file() and file.size in (None, target.stat().st_size) and not _target_changed(target):
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        subject = f"{name} of {pinned.address}"
        step = f"{name} ({number} of {len(pinned.files)})"
        draft = target.with_name(f".{uuid.uuid4().hex}.partial")
        advance = partial(reporter.progress, f"Fetching {step}")
        download = partial(remote.download, name, file, pinned.revision, draft, advance)
        try:
            # Try twice, since the first copy may come from a damaged cache or be damaged in transit.
            for _ in range(2):
                remote.guarded(download, subject, Destination(folder))
                fault = _mismatch(draft, file, partial(reporter.progress, f"Checking {step}"))
                if fault is None:
                    break
                remote.discard(draft)
            else:
                raise InputError(f"{subject} {fault}, in two tries. Use another revision or mirror.")
            if draft.is_symlink() and not links:
                cached = draft.resolve()
                draft.unlink()
                shutil.copyfile(cached, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _remove_stale_drafts(folder: Path) -> None:
    """Remove partial files that killed downloads left. A recent one may belong to a download that still runs."""
    for draft in folder.rglob(".*.partial"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - draft.lstat().st_mtime > _ABANDONED_AFTER_SECONDS:
                draft.unlink()


def _target_changed(link: Path) -> bool:
    """Whether the cached file that a link points to was modified after it was verified and linked."""
    return link.stat().st_mtime_ns > link.lstat().st_mtime_ns


def _mismatch(path: Path, file: RemoteFile, advance: Advance) -> str | None:
    """Say how a downloaded file differs from the source's listing, or return None if it matches."""
    size = path.stat().st_size
    if file.size not in (None, size):
        return f"has {size:,} bytes where the source lists {file.size:,}"
    blob = re.fullmatch("[0-9a-f]{64}", path.readlink().name) if path.is_symlink() else None
    if expected := file.sha256 or (blob and blob[0]):
        digest = hashlib.sha256()
    elif expected := file.git_sha1:
        digest = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    else:
        return None
    _hash_file(digest.update, path, size, advance)
    found = digest.hexdigest()
    return None if found == expected else f"has the wrong checksum: {found[:12]}, not {expected[:12]}"


def _hash_file(update: Callable[[bytes], None], path: Path, size: int, advance: Advance) -> None:
    with path.open("rb") as file:
        while chunk := file.read(16 * CHUNK_BYTES):
            update(chunk)
            advance(file.tell(), size)

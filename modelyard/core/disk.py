"""Refuses work that a disk has no space for, and keeps a little of it for the commands that make room."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from modelyard.core.errors import ModelyardError

# Refuses work that a disk has no space for, before any of it is done.


_SCRATCH_FIX = "Run `modelyard gc`, or give the compute profile another `scratch` folder; then retry."


def check_free_space(folder: Path, needed_bytes: int, fix: str = _SCRATCH_FIX) -> None:
    """Raise unless the folder's disk has that many bytes free. The folder need not exist yet."""
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if free < needed_bytes:
        raise ModelyardError(
            f"{folder} has {free / 1e9:.1f} GB free, and this needs about {needed_bytes / 1e9:.1f} GB. {fix}"
        )


# A file that keeps a little of the home's disk for the commands with which a user makes room.
# On a full disk SQLite cannot even read, so `gc` could not learn what it may delete.


_NAME = "reserve"
_BYTES = 2 << 20


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < _BYTES // 2


def keep_reserve(folder: Path, spare_bytes: int = 2 * _BYTES) -> None:
    """Fill up the reserve, as far as that leaves `spare_bytes` free."""
    with suppress(OSError), (folder / _NAME).open("ab") as file:  # the work matters more than the reserve
        missing = min(_BYTES - file.tell(), shutil.disk_usage(folder).free - spare_bytes)
        file.write(os.urandom(max(0, missing)))  # a disk that compresses would not store zeros


@contextmanager
def spending_reserve(folder: Path) -> Iterator[None]:
    """On a full disk, free the reserve for as long as the block runs."""
    if not (folder / _NAME).exists() or not is_full(folder):
        yield
        return
    (folder / _NAME).unlink(missing_ok=True)
    try:
        yield
    finally:
        keep_reserve(folder, spare_bytes=0)

"""Checks for free disk space, and keeps a small reserve so that cleanup commands work on a full disk.

On a full disk SQLite cannot even read, so without the reserve `gc` could not find out what it may delete.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from modelyard.core.errors import ModelyardError

_SCRATCH_FIX = "Run `modelyard gc`, or give the compute profile another `scratch` folder; then retry."

RESERVE_FILE = "reserve"
_RESERVE_BYTES = 2 << 20


def check_free_space(folder: Path, needed_bytes: int, fix: str = _SCRATCH_FIX) -> None:
    """Raise unless the folder's disk has that many bytes free. The folder need not exist yet."""
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if free < needed_bytes:
        raise ModelyardError(
            f"{folder} has {free / 1e9:.1f} GB free, and this needs about {needed_bytes / 1e9:.1f} GB. {fix}"
        )


def is_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < _RESERVE_BYTES // 2


def keep_reserve(folder: Path, spare_bytes: int = 2 * _RESERVE_BYTES) -> None:
    """Grow the reserve to its full size, as far as that leaves `spare_bytes` free.

    Errors are ignored, since a missing reserve is no reason to stop the work.
    """
    with suppress(OSError), (folder / RESERVE_FILE).open("ab") as file:
        missing = min(_RESERVE_BYTES - file.tell(), shutil.disk_usage(folder).free - spare_bytes)
        file.write(os.urandom(max(0, missing)))  # a compressing file system would not store zeros


@contextmanager
def spending_reserve(folder: Path) -> Iterator[None]:
    """On a full disk, free the reserve for as long as the block runs."""
    if not (folder / RESERVE_FILE).exists() or not is_full(folder):
        yield
        return
    (folder / RESERVE_FILE).unlink(missing_ok=True)
    try:
        yield
    finally:
        keep_reserve(folder, spare_bytes=0)

"""Refuses work that a disk has no room for, before any of it is done."""

import shutil
from pathlib import Path

from modelyard.errors import ModelyardError

SCRATCH_MEND = "Run `modelyard gc`, or give the compute profile another `scratch` folder; then retry."


def check_room(folder: Path, needed_bytes: int, mend: str = SCRATCH_MEND) -> None:
    """`folder` need not exist yet."""
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if free < needed_bytes:
        raise ModelyardError(
            f"{folder} has {free / 1e9:.1f} GB free, and this needs about {needed_bytes / 1e9:.1f} GB. {mend}"
        )

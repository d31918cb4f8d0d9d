"""The interface of an artifact store, and a function that copies artifacts from one store to another."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from modelyard.core.reporting import SILENT, Reporter
from modelyard.store.manifest import Manifest


class Store(Protocol):
    def claim(self, installation: str) -> None:
        """Raise unless the store is reachable and belongs to this installation. A new store is assigned to it."""

    def find(self, key: str) -> Manifest | None: ...

    def publish(
        self, key: str, folder: Path, summary: dict[str, Any], reporter: Reporter = SILENT
    ) -> Manifest:
        """Move `folder` into the store. If another build was published first, keep and return that one."""

    def open(self, manifest: Manifest, reporter: Reporter = SILENT, user: Path | None = None) -> Path:
        """Return a local folder with the artifact's files, which must not be changed.

        A cache keeps them for an hour, and for as long as the path `user`, such as a job's folder, exists.
        """

    def read(self, manifest: Manifest, name: str) -> bytes:
        """Read one small file of an artifact."""

    def location(self, manifest: Manifest) -> str:
        """The path or address of the files, to show to a user."""

    def damaged_files(self, manifest: Manifest) -> list[str]:
        """List the files that are missing, or differ from their SHA-256 sums."""

    def withdraw(self, key: str) -> list[str]:
        """Delete the manifest, which is quick. Returns the builds that are now safe to `erase`."""

    def erase(self, key: str, builds: list[str]) -> int:
        """Delete the files of withdrawn builds. Returns the bytes freed."""

    def all_keys(self) -> list[str]:
        """List every key, including those of builds that never finished."""


def copy_artifacts(
    source: Store, target: Store, keys: Iterable[str], scratch: Path, reporter: Reporter, *, link: bool = True
) -> int:
    """Copy the artifacts that `target` lacks, and return how many there were.

    With `link`, files are hard-linked on the way, so `scratch` must be on the same disk as the source.
    """
    copied = 0
    for key in sorted(keys):
        manifest = source.find(key)
        if manifest is None or target.find(key):
            continue
        if damaged := source.damaged_files(manifest):
            reporter.warn(f"{key} is left out, since {', '.join(damaged)} is damaged.")
            continue
        reporter.info(f"Copying {key} ({manifest.size_bytes / 1e6:,.1f} MB)")
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            # `publish` consumes its folder, so it is given links or copies.
            links = shutil.copytree(
                source.open(manifest), Path(folder, key), copy_function=os.link if link else shutil.copyfile
            )
            target.publish(key, links, manifest.summary, reporter)
        copied += 1
    return copied

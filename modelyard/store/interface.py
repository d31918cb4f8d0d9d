"""What every artifact store offers, and how one is copied into another."""

import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from modelyard.core.reporting import SILENT, Reporter
from modelyard.store.manifest import Manifest

# What every artifact store offers.


class Store(Protocol):
    def claim(self, installation: str) -> None:
        """Raises unless the store can be reached and is this installation's. A new store becomes so."""

    def find(self, key: str) -> Manifest | None: ...

    def publish(
        self, key: str, folder: Path, summary: dict[str, Any], reporter: Reporter = SILENT
    ) -> Manifest:
        """Take `folder` as the artifact. If another build was first, that one stands and is returned."""

    def open(self, manifest: Manifest, reporter: Reporter = SILENT, user: Path | None = None) -> Path:
        """Return a local folder with the artifact's files, which must not be changed.

        A cache keeps them for an hour, and for as long as the path `user`, such as a job's folder, exists.
        """

    def read(self, manifest: Manifest, name: str) -> bytes:
        """Read one small file of an artifact."""

    def location(self, manifest: Manifest) -> str:
        """Where a person finds the files."""

    def damaged_files(self, manifest: Manifest) -> list[str]:
        """List the files that are missing, or differ from their SHA-256 sums."""

    def withdraw(self, key: str) -> list[str]:
        """Delete the manifest, which is quick. Returns the builds that are now safe to `erase`."""

    def erase(self, key: str, builds: list[str]) -> int:
        """Delete the files of withdrawn builds. Returns the bytes freed."""

    def all_keys(self) -> list[str]:
        """List every key, including those of builds that never finished."""


# Copies artifacts from one store into another.


def copy_artifacts(
    source: Store, target: Store, keys: Iterable[str], scratch: Path, reporter: Reporter, *, link: bool = True
) -> int:
    """Copy the artifacts that `target` lacks, and count them. To `link`, `scratch` must be on the source's disk."""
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
            # `publish` takes its folder away, so it is given links or copies.
            links = shutil.copytree(
                source.open(manifest), Path(folder, key), copy_function=os.link if link else shutil.copyfile
            )
            target.publish(key, links, manifest.summary, reporter)
        copied += 1
    return copied

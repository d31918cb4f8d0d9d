"""The default store, in a local folder. An artifact has `KEY/manifest.json`, and its files in `KEY/BUILD/`."""

import os
import shutil
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from modelyard.core.errors import DamagedError
from modelyard.core.reporting import SILENT, Reporter
from modelyard.store.manifest import (
    OWNER_FILE,
    FileEntry,
    Manifest,
    Owner,
    entries_of,
    files_in,
    require_owner,
)


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root

    def claim(self, installation: str) -> None:
        path = self._root / OWNER_FILE
        if not path.exists():
            Owner(installation=installation).write(path)
        require_owner(path.read_bytes(), str(path), installation)

    def find(self, key: str) -> Manifest | None:
        try:
            return Manifest.read(self._manifest_path(key))
        except (FileNotFoundError, DamagedError):
            return None

    def publish(
        self, key: str, folder: Path, summary: dict[str, Any], reporter: Reporter = SILENT
    ) -> Manifest:
        files = entries_of(files_in(folder))
        manifest = Manifest(
            key=key, build=uuid.uuid4().hex[:12], files=files, summary=summary, created_at=time.time()
        )
        build, draft = self.open(manifest), self._root / key / f"{manifest.build}.json"
        try:
            build.parent.mkdir(exist_ok=True)
            shutil.move(folder, build)
            for file in files_in(build).values():
                with file.open("rb") as opened:
                    os.fsync(opened.fileno())
            manifest.write(draft)
            try:
                os.link(draft, self._manifest_path(key))  # unlike a rename, this never replaces
            except FileExistsError:
                if self.find(key) is None:
                    draft.replace(self._manifest_path(key))
        finally:
            draft.unlink(missing_ok=True)
            published = self.find(key)
            if published is None or published.build != manifest.build:
                shutil.rmtree(build, ignore_errors=True)
        return published or manifest

    def open(self, manifest: Manifest, reporter: Reporter = SILENT, user: Path | None = None) -> Path:
        return self._root / manifest.key / manifest.build

    def read(self, manifest: Manifest, name: str) -> bytes:
        return (self.open(manifest) / name).read_bytes()

    def location(self, manifest: Manifest) -> str:
        return str(self.open(manifest))

    def damaged_files(self, manifest: Manifest) -> list[str]:
        folder = self.open(manifest)
        return [
            name
            for name, entry in manifest.files.items()
            if not (folder / name).is_file() or FileEntry.of(folder / name) != entry
        ]

    def withdraw(self, key: str) -> list[str]:
        self._manifest_path(key).unlink(missing_ok=True)
        return [entry.name for entry in (self._root / key).glob("*")]

    def erase(self, key: str, builds: list[str]) -> int:
        freed = 0
        for build in (self._root / key / name for name in builds):
            with suppress(FileNotFoundError):  # another collector got there first
                if build.is_dir():
                    freed += sum(file.stat().st_size for file in files_in(build).values())
                    shutil.rmtree(build)
                else:
                    build.unlink()
        with suppress(OSError):  # a new build may have begun
            (self._root / key).rmdir()
        return freed

    def all_keys(self) -> list[str]:
        return sorted(entry.name for entry in self._root.iterdir() if entry.is_dir())

    def _manifest_path(self, key: str) -> Path:
        return self._root / key / "manifest.json"

"""Artifact keys, manifests, and the file that records which registry a store belongs to."""

import hashlib
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from modelyard.core.errors import ConflictError
from modelyard.core.formats import Stored
from modelyard.core.schema import Section

OWNER_FILE = "owner.json"


class FileEntry(Section):
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "FileEntry":
        with path.open("rb") as file:
            return cls(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


class Manifest(Stored):
    """The list of an artifact's files. It is written last, and an artifact exists only if its manifest does."""

    key: str
    build: str
    """The prefix under the key that holds the files. Each build has its own."""
    files: dict[str, FileEntry]
    summary: dict[str, Any]
    created_at: float

    @property
    def size_bytes(self) -> int:
        return sum(entry.size for entry in self.files.values())


def artifact_key(kind: str, code_version: str, **inputs: object) -> str:
    recipe = json.dumps([kind, code_version, to_jsonable_python(inputs)], sort_keys=True)
    return f"{kind}-{hashlib.sha256(recipe.encode()).hexdigest()[:24]}"


def files_in(folder: Path) -> dict[str, Path]:
    return {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}


def entries_of(files: Mapping[str, Path]) -> dict[str, FileEntry]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(files, pool.map(FileEntry.of, files.values()), strict=True))


class Owner(Stored):
    """A store belongs to one registry. Any other would find no holds on its artifacts, and treat them as garbage."""

    installation: str


def require_owner(content: bytes, place: str, installation: str) -> None:
    if Owner.from_bytes(content, place).installation != installation:
        raise ConflictError(
            f"The store belongs to another registry, according to {place}. Name that registry in "
            "registry.url, or give this one a store of its own in store.url. If the other is gone for good, "
            "delete that file."
        )

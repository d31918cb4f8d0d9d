"""The store in S3. An artifact has `KEY/manifest.json`, files in `KEY/BUILD/`, and a receipt, `KEY/BUILD.json`."""

import hashlib
import shutil
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from modelyard.core.errors import DamagedError, InputError, ModelyardError, TransientError
from modelyard.core.formats import Stored, StoredT
from modelyard.core.reporting import SILENT, Reporter
from modelyard.store.bucket import Bucket
from modelyard.store.cache import Cache
from modelyard.store.manifest import (
    OWNER_FILE,
    FileEntry,
    Manifest,
    Owner,
    entries_of,
    files_in,
    require_owner,
)

_MANIFEST = "manifest.json"


class Receipt(Stored):
    """Each file's ETag when it was last verified. Any write changes an ETag, so one listing reveals changes."""

    etags: dict[str, str]


class S3Store:
    def __init__(self, bucket: Bucket, cache: Cache) -> None:
        self._bucket = bucket
        self._cache = cache
        self._honours_conditions = False

    def claim(self, installation: str) -> None:
        if (found := self._bucket.get(OWNER_FILE)) is None:
            self._bucket.swap(OWNER_FILE, Owner(installation=installation).model_dump_json().encode(), None)
            found = self._bucket.get(OWNER_FILE)
        require_owner(found[0] if found else b"", self._bucket.address(OWNER_FILE), installation)

    def find(self, key: str) -> Manifest | None:
        return self._load(Manifest, f"{key}/{_MANIFEST}")[0]

    def publish(
        self, key: str, folder: Path, summary: dict[str, Any], reporter: Reporter = SILENT
    ) -> Manifest:
        self._require_conditional_writes()
        staged = self.stage(key, folder, summary, reporter)
        published = self.seal(staged)
        if published.build == staged.build:
            self._cache.adopt(staged, folder)
        shutil.rmtree(folder, ignore_errors=True)
        return published

    def stage(self, key: str, folder: Path, summary: dict[str, Any], reporter: Reporter = SILENT) -> Manifest:
        """Upload a build without publishing it. `seal` publishes it, and may be called on another machine."""
        build = uuid.uuid4().hex[:12]
        # Written first, so that `all_keys` shows an upload that was killed before its first file arrived.
        self._write_receipt(f"{key}/{build}", {})
        try:
            files = self._upload(f"{key}/{build}", files_in(folder), reporter)
        except BaseException:
            self._abandon(key, build)
            raise
        return Manifest(key=key, build=build, files=files, summary=summary, created_at=time.time())

    def seal(self, staged: Manifest) -> Manifest:
        published = self._commit(staged)  # no cleanup on an error, since the manifest may have been written
        if published.build != staged.build:
            self._abandon(staged.key, staged.build)
        return published

    def open(self, manifest: Manifest, reporter: Reporter = SILENT, user: Path | None = None) -> Path:
        return self._cache.open(manifest, partial(self._download, manifest, reporter), reporter, user)

    def read(self, manifest: Manifest, name: str) -> bytes:
        found = self._bucket.get(f"{_folder(manifest)}/{name}")
        if found is None or hashlib.sha256(found[0]).hexdigest() != manifest.files[name].sha256:
            raise self._damage(manifest, [name])
        return found[0]

    def location(self, manifest: Manifest) -> str:
        return self._bucket.address(f"{_folder(manifest)}/")

    def damaged_files(self, manifest: Manifest) -> list[str]:
        """List the missing or changed files. Only a file whose ETag is not on the receipt is read."""
        self._cache.drop_damaged(manifest)
        folder = _folder(manifest)
        listed, receipt = self._bucket.objects(folder), self._load(Receipt, f"{folder}.json")[0]
        known = receipt.etags if receipt else {}
        whole = {
            name: listed[name].etag
            for name, entry in manifest.files.items()
            if name in listed and listed[name].size == entry.size
            if listed[name].etag == known.get(name) or self._bucket.sha256(f"{folder}/{name}") == entry.sha256
        }
        if not whole.items() <= known.items():
            with suppress(ModelyardError):  # with read-only credentials, the check is repeated each time
                self._write_receipt(folder, whole)
        return [name for name in manifest.files if name not in whole]

    def withdraw(self, key: str) -> list[str]:
        self._bucket.delete([f"{key}/{_MANIFEST}"])
        names = {name.partition("/")[0] for name in self._bucket.objects(key)} - {_MANIFEST}
        return sorted({name.removesuffix(".json") for name in names})

    def erase(self, key: str, builds: list[str]) -> int:
        freed = 0
        for build in builds:
            folder = f"{key}/{build}"
            listed = self._bucket.objects(folder)
            self._bucket.abort_uploads(folder)
            self._bucket.delete([*(f"{folder}/{name}" for name in listed), f"{folder}.json"])
            self._cache.drop(key, build)
            freed += sum(entry.size for entry in listed.values())
        return freed

    def all_keys(self) -> list[str]:
        return sorted(self._bucket.folders())

    def _require_conditional_writes(self) -> None:
        """Refuse a server on which a second writer could replace an artifact that a live model uses."""
        if self._honours_conditions:
            return
        name = f"probe-{uuid.uuid4().hex}"
        self._bucket.put(name, b"")
        self._honours_conditions = not self._bucket.swap(name, b"", None)
        self._bucket.delete([name])
        if not self._honours_conditions:
            raise InputError(
                f"The server of {self._bucket.address('')} ignores If-None-Match on a write, as Google Cloud "
                "Storage does, so one run could replace another's artifact. Use a server with conditional "
                "writes, such as Amazon S3 or MinIO."
            )

    def _upload(self, folder: str, files: dict[str, Path], reporter: Reporter) -> dict[str, FileEntry]:
        total = sum(path.stat().st_size for path in files.values())
        with ThreadPoolExecutor(1) as pool:
            hashing = pool.submit(entries_of, files)
            self._bucket.upload(
                {f"{folder}/{name}": path for name, path in files.items()},
                lambda done: reporter.progress("uploading", done, total),
            )
        entries, listed = hashing.result(), self._bucket.objects(folder)
        if {name: each.size for name, each in listed.items()} != {
            name: each.size for name, each in entries.items()
        }:
            raise TransientError(
                f"Some uploaded files are missing from {self._bucket.address(folder)}. Try again."
            )
        self._write_receipt(folder, {name: each.etag for name, each in listed.items()})
        return entries

    def _commit(self, manifest: Manifest) -> Manifest:
        """Write the manifest unless an undamaged one is there already, and return the one that is published."""
        name, etag = f"{manifest.key}/{_MANIFEST}", None
        for _ in range(5):
            if self._bucket.swap(name, manifest.model_dump_json(indent=2).encode(), etag):
                return manifest
            published, etag = self._load(Manifest, name)
            if published:
                return published
        raise TransientError(f"Other writers keep changing {self._bucket.address(name)}. Try again.")

    def _abandon(self, key: str, build: str) -> None:
        # An error here would hide the first one, and `gc` removes what is left.
        with suppress(ModelyardError):
            self.erase(key, [build])

    def _download(self, manifest: Manifest, reporter: Reporter, names: list[str], target: Path) -> None:
        folder, total = _folder(manifest), sum(manifest.files[name].size for name in names)
        for _ in range(2):  # the first download may have been damaged in transit
            self._bucket.download(
                {f"{folder}/{name}": target / name for name in names},
                lambda done: reporter.progress("downloading", done, total),
            )
            found = entries_of({name: target / name for name in names})
            names = [name for name in names if found[name] != manifest.files[name]]
            if not names:
                return
        raise self._damage(manifest, names)

    def _damage(self, manifest: Manifest, names: list[str]) -> DamagedError:
        with suppress(ModelyardError):  # delete the receipt, which lists damaged files as verified
            self._bucket.delete([f"{_folder(manifest)}.json"])
        return DamagedError(
            f"In {self.location(manifest)}, {', '.join(names)} is not what was written. Try again, to build it anew."
        )

    def _write_receipt(self, folder: str, etags: dict[str, str]) -> None:
        self._bucket.put(f"{folder}.json", Receipt(etags=etags).model_dump_json().encode())

    def _load(self, kind: type[StoredT], name: str) -> tuple[StoredT | None, str | None]:
        """Return the document, or None if it is missing or damaged, and the object's ETag."""
        content, etag = self._bucket.get(name) or (b"", None)
        try:
            return kind.from_bytes(content, self._bucket.address(name)), etag
        except DamagedError:
            return None, etag


def _folder(manifest: Manifest) -> str:
    return f"{manifest.key}/{manifest.build}"

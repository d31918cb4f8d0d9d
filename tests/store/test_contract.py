"""What the folder and S3 both promise."""

import hashlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from modelyard.core.errors import ConflictError, ModelyardError
from modelyard.store.config import StoreSettings
from modelyard.store.manifest import files_in
from modelyard.store.opening import open_store
from tests.cluster.conftest import minio, running_minio  # noqa: F401

FILES = {"weights.bin": b"weights", "empty": b"", "deep/er/n a+m%e é?.txt": b"text"}


class Place:
    """A store, and the ways in which the world outside can harm it."""

    def __init__(self, folder, settings):
        self.folder, self.settings = folder, settings
        (folder / "local").mkdir()
        self.store = self.another_process()

    def another_process(self):
        return open_store(self.settings, self.folder / "local")

    def publish(self, key, files=FILES, summary=None):
        draft = self.folder / f"draft-{threading.get_ident()}"
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        draft.mkdir(exist_ok=True)
        manifest = self.store.publish(key, draft, summary or {})
        assert not draft.exists()
        return manifest

    def forget_cache(self):
        if self.settings.url:
            shutil.rmtree(self.folder / "local")

    def content(self, manifest):
        return {name: path.read_bytes() for name, path in files_in(self.store.open(manifest)).items()}


class InFolder(Place):
    def names(self):
        return list(files_in(self.folder / "local"))

    def overwrite(self, name, content):
        (self.folder / "local" / name).write_bytes(content)

    def remove(self, name):
        (self.folder / "local" / name).unlink()


class InS3(Place):
    def __init__(self, folder, server):
        super().__init__(folder, StoreSettings(**server.settings()))
        self._server, self._prefix = server, self.settings.prefix("artifacts")

    def names(self):
        return [key.removeprefix(self._prefix) for key in self._server.objects(self.settings.model_dump())]

    def overwrite(self, name, content):
        self._server.client().put_object(Bucket=self.settings.bucket, Key=self._prefix + name, Body=content)

    def remove(self, name):
        self._server.client().delete_object(Bucket=self.settings.bucket, Key=self._prefix + name)


@pytest.fixture(
    params=["folder", pytest.param("s3", marks=[pytest.mark.cluster, pytest.mark.xdist_group("storage")])]
)
def place(request, tmp_path):
    if request.param == "folder":
        return InFolder(tmp_path, StoreSettings())
    return InS3(tmp_path, request.getfixturevalue("minio"))


def test_a_new_store_is_empty(place):
    assert (place.store.find("v1"), place.store.all_keys()) == (None, [])
    assert place.store.erase("v1", place.store.withdraw("v1")) == 0


@pytest.mark.parametrize("files", [FILES, {}])
def test_what_is_published_is_found_with_its_sums(place, files):
    manifest = place.publish("v1", files, {"loss": 1.5})
    assert place.another_process().find("v1") == manifest
    assert manifest.summary == {"loss": 1.5}
    assert {name: entry.sha256 for name, entry in manifest.files.items()} == {
        name: hashlib.sha256(content).hexdigest() for name, content in files.items()
    }
    assert place.store.open(manifest).is_dir()
    place.forget_cache()
    assert place.content(manifest) == {name: place.store.read(manifest, name) for name in files} == files
    assert (place.store.all_keys(), place.store.damaged_files(manifest)) == (["v1"], [])
    assert Path(place.store.location(manifest)).parts[-2:] == ("v1", manifest.build)


def test_of_writers_that_race_one_stands_whole_and_the_rest_leave_nothing(place):
    def write(number):
        together.wait(60)
        return place.publish("v1", dict.fromkeys("ab", b"%d" % number), {"writer": number})

    together = threading.Barrier(6)
    with ThreadPoolExecutor(6) as pool:
        first, *others = pool.map(write, range(6))
    assert others == [first] * 5
    assert place.publish("v1") == first
    assert place.content(first) == dict.fromkeys("ab", b"%d" % first.summary["writer"])
    assert {name for name in place.names() if first.build not in name} == {"v1/manifest.json"}


def test_deleting_v1_leaves_v10(place):
    place.publish("v1")
    kept = place.publish("v10")
    builds = place.store.withdraw("v1")
    assert (place.store.find("v1"), place.store.all_keys()) == (None, ["v1", "v10"])
    assert place.store.erase("v1", builds) == sum(map(len, FILES.values()))
    assert place.store.erase("v1", builds) == 0
    assert (place.store.all_keys(), place.store.damaged_files(kept)) == (["v10"], [])


def test_erasing_old_builds_spares_a_newer_one(place):
    place.publish("v1")
    builds = place.store.withdraw("v1")
    newer = place.publish("v1", {"new": b"new"})
    place.store.erase("v1", builds)
    assert (place.store.find("v1"), place.store.damaged_files(newer)) == (newer, [])


def test_changed_and_missing_files_are_noticed(place):
    manifest = place.publish("v1", dict.fromkeys("abcde", b"right"))
    for name, content in {"a": b"wrong", "b": b"longer", "c": b"right"}.items():
        place.overwrite(f"v1/{manifest.build}/{name}", content)
    place.remove(f"v1/{manifest.build}/d")
    assert place.store.damaged_files(manifest) == place.store.damaged_files(manifest) == ["a", "b", "d"]


def test_a_damaged_manifest_is_no_artifact_and_is_replaced(place):
    place.publish("v1")
    place.overwrite("v1/manifest.json", b'{"format_version": 1, "ke')
    assert place.store.find("v1") is None
    assert place.publish("v1", {"new": b"new"}) == place.store.find("v1")
    place.store.erase("v1", place.store.withdraw("v1"))
    assert place.names() == []


def test_a_newer_manifest_is_refused_and_kept(place):
    place.publish("v1")
    place.overwrite("v1/manifest.json", b'{"format_version": 99}')
    for use in (place.store.find, place.publish):
        with pytest.raises(ModelyardError, match="newer modelyard"):
            use("v1")


def test_a_store_belongs_to_the_first_to_claim_it(place):
    place.store.claim("first")
    place.another_process().claim("first")
    with pytest.raises(ConflictError, match=r"belongs to another registry, according to .*owner\.json"):
        place.another_process().claim("second")
    assert place.store.all_keys() == []

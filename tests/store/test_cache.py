import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelyard.store.cache import RECENT_SECONDS, Cache
from modelyard.store.manifest import FileEntry, Manifest


class Machine:
    """Its cache has room for three artifacts."""

    def __init__(self, folder):
        self.root, self.fetched = folder / "cache", []
        self.cache = Cache(self.root, limit_bytes=30)

    def open(self, key, hours_ago=0, user=None):
        def fetch(names, folder):
            folder.mkdir()
            for name in names:
                (folder / name).write_bytes(b"12345")
                self.fetched.append(f"{key}/{name}")

        folder = self.cache.open(manifest_of(key), fetch, user=user)
        os.utime(folder.parent, (0, time.time() - hours_ago * RECENT_SECONDS))
        return folder

    def keys(self):
        return sorted(copy.stem for copy in self.root.glob("*.build"))


def manifest_of(key):
    files = dict.fromkeys("ab", FileEntry(size=5, sha256=""))
    return Manifest(key=key, build="build", files=files, summary={}, created_at=time.time() // 1e6 * 1e6)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_those_who_ask_together_share_one_download(machine):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(machine.open, ["v1"] * 4))) == 1
    assert machine.fetched == ["v1/a", "v1/b"]


def test_only_a_changed_or_deleted_file_is_fetched_again(machine):
    (machine.open("v1") / "a").write_bytes(b"54321")
    (machine.open("v1") / "b").unlink()
    assert (machine.open("v1") / "a").read_bytes() == b"12345"
    assert machine.fetched == ["v1/a", "v1/b", "v1/a", "v1/b"]


def test_the_copy_used_longest_ago_makes_room(machine):
    for key, hours_ago in [("v1", 5), ("v2", 4), ("v3", 3), ("v1", 2), ("v4", 0)]:
        machine.open(key, hours_ago)
    assert machine.keys() == ["v1", "v3", "v4"]


def test_what_is_in_use_stays_beyond_the_limit_until_it_no_longer_is(machine, tmp_path):
    (endpoint := tmp_path / "endpoint").mkdir()
    machine.open("served", hours_ago=100, user=endpoint)
    for key in ("v1", "v2", "v3"):
        machine.open(key)
    assert machine.keys() == ["served", "v1", "v2", "v3"]
    endpoint.rmdir()
    machine.open("v4")
    assert machine.keys() == ["v1", "v2", "v3", "v4"]


def test_what_a_killed_download_left_is_counted_and_cleared(machine):
    leftover = machine.open("v1").with_name("arrivals")
    leftover.mkdir()
    (leftover / "a.part").write_bytes(b"x" * 15)
    os.utime(leftover.parent, (0, 0))
    machine.open("v2")
    assert machine.keys() == ["v2"]

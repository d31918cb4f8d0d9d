"""What only S3 can get wrong."""

import os
import random

import pytest

from modelyard.core.errors import CancelledError, DamagedError, ModelyardError, TransientError, is_transient
from modelyard.core.reporting import Reporter
from modelyard.store.bucket import PART_BYTES, Bucket
from modelyard.store.config import StoreSettings
from modelyard.store.opening import open_store
from modelyard.store.s3 import Receipt
from tests.homes import wait_until
from tests.store.test_contract import InS3

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("storage")]


class Watcher(Reporter):
    """Calls `midway` once, when some bytes have moved and others have not."""

    def __init__(self, midway=None):
        self.reports, self._midway = [], midway

    def progress(self, activity, done, total, **figures):
        self.reports.append((activity, done, total))
        if self._midway and 0 < done < total:
            midway, self._midway = self._midway, None
            midway()


@pytest.fixture
def place(minio, tmp_path, monkeypatch):
    # Few, so that an outage is soon reported. One is too few, since a server may close a connection that is reused.
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    return InS3(tmp_path, minio)


def another_machine(place, **changes):
    return open_store(place.settings.model_copy(update=changes), place.folder / "elsewhere")


def large_folder(place):
    """The small file ends first, which makes a report while the large one is on its way."""
    folder = place.folder / "large"
    folder.mkdir()
    (folder / "config").write_bytes(b"{}")
    (folder / "weights").write_bytes(random.Random(0).randbytes(2 * PART_BYTES + 1))
    return folder


def test_a_large_file_travels_in_parts_with_progress(place, minio):
    watcher, total = Watcher(), 2 * PART_BYTES + 3
    manifest = place.store.publish("v1", large_folder(place), {}, watcher)
    assert Bucket(place.settings, "artifacts").objects(f"v1/{manifest.build}")["weights"].etag.endswith('-3"')
    assert watcher.reports[-1] == ("uploading", total, total)
    folder = another_machine(place).open(manifest, watcher)
    assert watcher.reports[-1] == ("downloading", total, total)
    assert (folder / "weights").read_bytes() == random.Random(0).randbytes(2 * PART_BYTES + 1)


def test_an_upload_is_invisible_until_it_is_whole_and_a_cancelled_one_leaves_nothing(place, minio):
    def look_and_cancel():
        assert (another_machine(place).find("v1"), another_machine(place).all_keys()) == (None, ["v1"])
        raise CancelledError

    with pytest.raises(CancelledError):
        place.store.publish("v1", large_folder(place), {}, Watcher(look_and_cancel))
    assert place.names() == []
    assert not minio.client().list_multipart_uploads(Bucket=place.settings.bucket).get("Uploads")


def test_a_server_that_dies_mid_upload_leaves_no_artifact_and_the_next_try_succeeds(place, minio):
    folder = large_folder(place)
    with pytest.raises(TransientError, match=f"could not reach the store {place.settings.url}.*server runs"):
        place.store.publish("v1", folder, {}, Watcher(minio.stop))
    minio.start()
    assert (place.store.find("v1"), wait_until(place.store.all_keys)) == (None, ["v1"])
    assert place.store.damaged_files(place.store.publish("v1", folder, {})) == []
    place.store.erase("v1", place.store.withdraw("v1"))
    assert place.names() == []


def test_a_cancelled_download_is_not_taken_for_a_whole_one(place):
    def cancel():
        raise CancelledError

    manifest, machine = (
        place.store.publish("v1", large_folder(place), {}),
        another_machine(place, connections=1),
    )
    with pytest.raises(CancelledError):
        machine.open(manifest, Watcher(cancel))
    assert (machine.open(manifest) / "weights").stat().st_size == 2 * PART_BYTES + 1


def test_listing_and_deleting_go_past_a_thousand_keys(place):
    manifest = place.publish("v1", {f"part-{number}": b"x" for number in range(1005)})
    assert place.store.damaged_files(manifest) == []
    assert place.store.erase("v1", place.store.withdraw("v1")) == 1005
    assert place.names() == []


def test_only_files_that_the_receipt_does_not_vouch_for_are_read(place, monkeypatch):
    read, sha256 = [], Bucket.sha256
    monkeypatch.setattr(Bucket, "sha256", lambda bucket, name: read.append(name[-1]) or sha256(bucket, name))
    manifest = place.publish("v1", {"a": b"1", "b": b"2"})
    assert (place.store.damaged_files(manifest), read) == ([], [])
    place.remove(f"v1/{manifest.build}.json")
    for _ in range(2):
        assert (place.store.damaged_files(manifest), read) == ([], ["a", "b"])


def test_damage_that_keeps_its_etag_is_caught_by_the_download_and_then_reported(place):
    manifest = place.publish("v1", {"a": b"right"})
    folder = f"v1/{manifest.build}"
    place.overwrite(f"{folder}/a", b"wrong")
    etag = Bucket(place.settings, "artifacts").objects(folder)["a"].etag
    place.overwrite(f"{folder}.json", Receipt(etags={"a": etag}).model_dump_json().encode())
    with pytest.raises(DamagedError, match="a is not what was written"):
        another_machine(place).open(manifest)
    assert place.store.damaged_files(manifest) == ["a"]
    with pytest.raises(DamagedError):
        place.store.read(manifest, "a")
    place.remove(f"{folder}/a")
    with pytest.raises(DamagedError, match="missing"):
        another_machine(place).open(manifest)


def test_a_damaged_copy_in_the_cache_is_fetched_again(place):
    manifest = place.publish("v1", {"a": b"right"})
    cached = place.store.open(manifest) / "a"
    before = cached.stat()
    cached.write_bytes(b"wrong")
    os.utime(cached, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert place.store.damaged_files(manifest) == []
    assert place.content(manifest) == {"a": b"right"}


def test_what_was_published_here_is_not_downloaded(place):
    manifest = place.publish("v1", {"a": b"right"})
    place.remove(f"v1/{manifest.build}/a")
    assert place.content(manifest) == {"a": b"right"}


def test_a_store_sees_nothing_else_in_its_bucket(place, minio):
    place.publish("v1")
    minio.client().put_object(Bucket=place.settings.bucket, Key="photos/cat.png", Body=b"")
    for url in (f"s3://{place.settings.bucket}", f"s3://{place.settings.bucket}/ya"):
        assert another_machine(place, url=url).all_keys() == []


@pytest.mark.parametrize(
    ("secret", "cause"), [("not-the-secret", "SignatureDoesNotMatch"), (None, "no credentials")]
)
def test_wrong_keys_name_the_fix_and_are_not_retried(minio, tmp_path, monkeypatch, secret, cause):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    if secret:
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio.environment["AWS_ACCESS_KEY_ID"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    with pytest.raises(ModelyardError, match=f"{cause}.*Check AWS_ACCESS_KEY_ID") as refusal:
        open_store(StoreSettings(**minio.settings()), tmp_path).find("v1")
    assert not is_transient(refusal.value)

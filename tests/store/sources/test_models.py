import errno
import json
import logging
import os
import socket
import traceback
from pathlib import Path

import pytest

from modelyard.core.errors import CancelledError, InputError, ModelyardError, TransientError
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.schema import Trust
from modelyard.store.sources.models import fetch_model, pin_model
from modelyard.store.sources.remote import PinnedSource
from tests.store.sources.stand_in import SIGNATURE, sharded_model

SHARD = "model-00004-of-00025.safetensors"


def fetch(tmp_path, address="owner/model", reporter=SILENT):
    pinned = PinnedSource.model_validate_json(pin_model(address, Trust()).model_dump_json())
    return fetch_model(pinned, tmp_path / "cache", reporter)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("with_sums", [True, False])
def test_only_needed_files_are_fetched_once_into_the_hub_cache(hub, tmp_path, with_sums):
    hub.with_sums = with_sums
    hub.files = sharded_model(2) | {"pytorch_model.bin": b"pickle", "../config.json": b"outside"}
    assert pin_model("owner/model", Trust()).revision == hub.commit
    assert hub.sent == []
    folder = fetch(tmp_path)
    assert fetch(tmp_path) == folder
    assert contents(folder) == sharded_model(2)
    assert sorted(hub.sent) == sorted(sharded_model(2))
    assert (folder / "config.json").resolve().is_relative_to(tmp_path / "hub-cache")


@pytest.mark.parametrize("fault", ["drop", 503])
def test_a_retry_fetches_only_what_is_missing(hub, tmp_path, fault):
    hub.files, hub.faults = sharded_model(25), {SHARD: fault}
    with pytest.raises(TransientError, match=SHARD):
        fetch(tmp_path)
    hub.faults, hub.sent = {}, []
    assert contents(fetch(tmp_path)) == hub.files
    assert hub.sent == [f"model-{n:05}-of-00025.safetensors" for n in range(4, 26)]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), "The disk is full"),
        (OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)), "The disk is full"),
        (OSError(errno.EACCES, os.strerror(errno.EACCES)), "may not be written"),
        (RuntimeError("CAS service error : IO Error: No space left on device (os error 28)"), "disk is full"),
    ],
)
def test_a_folder_that_takes_no_file_is_named_and_not_retried(hub, tmp_path, monkeypatch, error, cause):
    def fail(*arguments, **options):
        raise error

    def message_when_failing(*target):
        with monkeypatch.context() as patch:
            patch.setattr(*target, fail)
            with pytest.raises(ModelyardError, match=cause) as failure:
                fetch(tmp_path)
        assert failure.type is ModelyardError
        return str(failure.value)

    hub.files = sharded_model(1)
    message = message_when_failing("huggingface_hub.file_download.http_get")
    assert str(tmp_path / "hub-cache") in message
    assert "HF_HUB_CACHE" in message
    assert "modelyard gc" not in message
    assert str(tmp_path / "cache") in message_when_failing(Path, "symlink_to")


def test_a_failed_name_lookup_is_transient_even_with_half_a_model_cached(hub, tmp_path, monkeypatch):
    def no_such_host(*arguments, **options):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    hub.files, hub.faults = sharded_model(25), {SHARD: "drop"}
    pinned = pin_model("owner/model", Trust())
    with pytest.raises(TransientError):
        fetch_model(pinned, tmp_path / "cache", SILENT)
    monkeypatch.setattr(socket, "getaddrinfo", no_such_host)
    with pytest.raises(TransientError, match=f"{SHARD}.*name resolution"):
        fetch_model(pinned, tmp_path / "cache", SILENT)
    with pytest.raises(TransientError, match="name resolution"):
        pin_model("owner/model", Trust())


@pytest.mark.parametrize("address", ["owner/model", "owner/model@v2"])
def test_a_cached_model_pins_while_the_hub_is_down(hub, tmp_path, address):
    hub.files = sharded_model(2)
    folder = fetch(tmp_path, address)
    hub.faults = {"listing": 503}
    assert fetch(tmp_path, address) == folder
    with pytest.raises(TransientError):
        pin_model("owner/model@never-fetched", Trust())


@pytest.mark.parametrize(
    ("fault", "fix"),
    [
        (401, "HF_TOKEN"),
        (403, "HF_TOKEN"),
        (404, "spelling"),
        ((401, "RepoNotFound"), "spelling"),
        ((403, "GatedRepo"), "Accept its terms"),
        ((404, "RevisionNotFound"), "branch, tag or commit"),
    ],
)
def test_refusals_name_the_fix(hub, fault, fix):
    hub.faults = {"listing": fault}
    with pytest.raises(InputError, match=fix):
        pin_model("owner/model", Trust())


@pytest.mark.parametrize(
    ("fault", "kind"), [("drop", TransientError), (429, TransientError), (403, InputError)]
)
def test_no_secret_reaches_an_error_or_a_log(hub, tmp_path, caplog, capfd, fault, kind):
    caplog.set_level(logging.INFO)
    hub.files, hub.faults = sharded_model(25), {SHARD: fault}
    with pytest.raises(kind) as failure:
        fetch(tmp_path)
    assert failure.value.__context__ is None
    seen = "".join([*traceback.format_exception(failure.value), caplog.text, *capfd.readouterr()])
    assert "/signed/" in seen
    assert SIGNATURE not in seen
    assert "hf_ttt" not in seen


@pytest.mark.parametrize(
    ("name", "with_sums"),
    [
        ("config.json", True),
        ("model-00001-of-00002.safetensors", True),
        ("model-00001-of-00002.safetensors", False),
    ],
)
def test_a_wrong_checksum_is_refused_and_not_kept(hub, tmp_path, name, with_sums):
    hub.files, hub.faults, hub.with_sums = sharded_model(2), {name: "corrupt"}, with_sums
    with pytest.raises(InputError, match=f"{name}.*wrong checksum"):
        fetch(tmp_path)
    hub.faults = {}
    assert contents(fetch(tmp_path)) == hub.files


def test_a_damaged_or_deleted_cache_file_is_fetched_again(hub, tmp_path):
    hub.files = sharded_model(2)
    first, second = sorted(fetch(tmp_path).glob("*.safetensors"))
    first.write_bytes(b"weights X")
    second.resolve().unlink()
    assert contents(fetch(tmp_path)) == hub.files


def test_a_shard_that_only_the_index_names_is_missed(hub, tmp_path):
    index = json.dumps({"weight_map": {"head": "head.safetensors"}}).encode()
    hub.files = sharded_model(1) | {"model.safetensors.index.json": index}
    with pytest.raises(InputError, match=r"lacks head\.safetensors"):
        fetch(tmp_path)


def test_the_address_can_choose_among_gguf_files(hub, tmp_path):
    hub.files = {"m-Q4_0.gguf": b"four", "m-Q8_0.gguf": b"eight"}
    assert contents(fetch(tmp_path, "owner/model")) == {"m-Q8_0.gguf": b"eight"}
    assert contents(fetch(tmp_path, "owner/model:Q4_0")) == {"m-Q4_0.gguf": b"four"}
    assert contents(fetch(tmp_path, "owner/model/m-Q4_0.gguf@main")) == {"m-Q4_0.gguf": b"four"}


def test_a_download_reports_progress_and_can_be_cancelled(hub, tmp_path):
    class Canceller(Reporter):
        def progress(self, activity, done, total, **figures):
            raise CancelledError(f"{activity}: {done} of {total}")

    hub.files = sharded_model(2)
    with pytest.raises(CancelledError, match=r"Fetching config.json \(1 of 5\): 2 of 2"):
        fetch(tmp_path, reporter=Canceller())


@pytest.mark.parametrize(
    "address", ["./missing", "a/b/c", "a/b@../../x", "https://user:secret@127.0.0.1/a", ""]
)
def test_a_malformed_address_is_refused_without_a_request(hub, address):
    with pytest.raises(InputError, match="Hub id") as failure:
        pin_model(address, Trust())
    assert "secret" not in str(failure.value)
    assert hub.headers_seen == []

import socket
import time

import pytest

from modelyard.core.errors import InputError, NotFoundError, TransientError
from modelyard.core.reporting import SILENT
from modelyard.core.schema import Trust
from modelyard.datasets.config import DatasetConfig
from modelyard.datasets.picture_files import fetch_with_pictures
from modelyard.datasets.pictures import PictureLoader
from modelyard.datasets.reading import check_files
from modelyard.store.sources.datasets import fetch_dataset, pin_dataset
from modelyard.store.sources.models import fetch_model, pin_model
from tests.datasets.samples import as_jsonl
from tests.pictures import drawn
from tests.store.sources.stand_in import sharded_model

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("s3-sources")]


def upload(bucket, files, prefix=""):
    for name, data in files.items():
        bucket.put_object(Key=prefix + name, Body=data)
    return f"s3://{bucket.name}/{prefix}"


def test_a_model_is_fetched_without_its_neighbour_and_only_once(bucket, tmp_path):
    address = upload(bucket, sharded_model(3) | {"optimizer.pt": b"x"}, "v1/").rstrip("/")
    upload(bucket, {"model.safetensors": b"other"}, "v10/")
    pinned = pin_model(address, Trust())
    folder = fetch_model(pinned, tmp_path, SILENT)
    (folder / "config.json").unlink()
    bucket.Object("v1/tokenizer.json").delete()
    assert fetch_model(pinned, tmp_path, SILENT) == folder
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == sharded_model(3)


def test_an_address_can_name_one_object(bucket, tmp_path):
    address = upload(bucket, {"my chats.txt": b"rows", "m-Q4_0.gguf": b"gguf", "more.csv": b"more"}, "a/")
    fetch_dataset(pin_dataset(address + "my chats.txt"), tmp_path / "out", SILENT)
    assert [path.read_bytes() for path in (tmp_path / "out").iterdir()] == [b"rows"]
    assert list(pin_model(address + "m-Q4_0.gguf", Trust()).files) == ["m-Q4_0.gguf"]
    assert list(pin_dataset(f"s3://{bucket.name}").files) == ["a/more.csv"]


def test_an_object_that_changed_since_pinning_is_refused(bucket, tmp_path):
    pinned = pin_dataset(upload(bucket, {"chats.csv": b"one"}))
    assert pin_dataset(upload(bucket, {"chats.csv": b"two"})).revision != pinned.revision
    with pytest.raises(InputError, match="changed after it was pinned"):
        fetch_dataset(pinned, tmp_path, SILENT)


def test_a_wrong_address_or_key_names_the_fix(bucket, monkeypatch):
    address = upload(bucket, {"chats.csv": b"one"})
    for wrong in (address + "nope.csv", "s3://no-such-bucket/x/"):
        with pytest.raises(NotFoundError, match="spelling"):
            pin_dataset(wrong)
    with pytest.raises(InputError, match="takes no keys"):
        pin_dataset("s3://testkey:testsecret@bucket/x")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(InputError, match=r"HTTP 403.*AWS_ACCESS_KEY_ID"):
        pin_dataset(address + "chats.csv")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(InputError, match="no credentials"):
        pin_dataset(address)


def test_a_server_that_is_away_is_a_transient_error(bucket, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        with pytest.raises(TransientError):
            pin_dataset(f"s3://{bucket.name}/")


def test_pictures_come_from_a_datasets_folder_or_from_an_allowed_bucket(bucket, tmp_path):
    address = f"s3://{bucket.name}/"
    block = {"image": {"format": "png", "source": {"s3Location": {"uri": f"{address}other/b.png"}}}}
    rows = [
        {"prompt": "<image>", "completion": "A", "images": ["scans/a.png"]},
        {"prompt": [block], "completion": "B"},
    ]
    upload(bucket, {"v1/rows.jsonl": as_jsonl(rows), "v1/scans/a.png": drawn(1), "other/b.png": drawn(2)})
    files = fetch_with_pictures(pin_dataset(f"{address}v1"), tmp_path, SILENT)
    [problem] = check_files(files, DatasetConfig()).problems
    assert f"Add s3://{bucket.name} to" in problem.message
    report = check_files(files, DatasetConfig(), loader=PictureLoader([f"s3://{bucket.name}"]))
    assert (report.problems, report.pictures) == ([], 2)

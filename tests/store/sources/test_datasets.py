import pytest

from modelyard.core.errors import InputError, TransientError
from modelyard.core.reporting import SILENT
from modelyard.store.sources.datasets import data_files, fetch_dataset, is_remote, pin_dataset
from tests.store.sources.stand_in import SIGNATURE

TRAIN = {f"data/train-0000{n}-of-00003.parquet": b"rows %d" % n for n in range(3)}
OTHERS = {"data/test-00000-of-00001.parquet": b"test", "README.md": b"hello", "dataset_infos.json": b"{}"}
both_hubs = pytest.mark.parametrize("address", ["hf://datasets/owner/name", "modelscope://owner/name"])


def test_addresses_are_told_from_paths():
    assert all(map(is_remote, ["s3://b/k", "hf://a/b", "modelscope://a/b"]))
    assert not any(map(is_remote, ["chats.jsonl", "/data/s3", "C://data"]))


def test_a_folder_gives_its_training_data_in_order(tmp_path):
    wanted = ["a/train.CSV", "extra.jsonl.gz", "latest.xlsx"]
    for name in [*wanted, "test.csv", "a/val_1.csv", "notes.md", "~$latest.xlsx", ".git/x.json"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert data_files(tmp_path) == [tmp_path / name for name in wanted]
    assert data_files(tmp_path / "test.csv") == [tmp_path / "test.csv"]


@pytest.mark.parametrize(
    ("kept", "left_out"),
    [
        (["trainset.jsonl"], ["testset.jsonl"]),
        (["training/train.jsonl"], ["training/test.jsonl"]),
        (["eval/train.jsonl", "train/1.jsonl"], ["eval/1.jsonl"]),
        (["train.jsonl"], ["dev_tools.jsonl", "unit-testing.jsonl"]),
        (["chats.jsonl", "dev_tools.jsonl"], []),
    ],
)
def test_other_splits_are_left_out_by_name(hub, tmp_path, caplog, kept, left_out):
    folder, hub.files = tmp_path / "data", {f"data/{name}": b"x" for name in kept + left_out}
    for name in kept + left_out:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    assert data_files(folder) == data_files(folder) == [folder / name for name in kept]
    assert list(pin_dataset("hf://owner/name/data").files) == [f"data/{name}" for name in kept]
    told = [message for message in caplog.messages if "left out" in message]
    assert [", ".join(left_out) in message for message in told] == ([True, True] if left_out else [])


def test_a_missing_or_empty_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="no data file"):
        data_files(tmp_path)
    with pytest.raises(InputError, match="does not exist"):
        data_files(tmp_path / "nope")


@both_hubs
def test_the_training_split_is_fetched_and_a_retry_continues(hub, tmp_path, address):
    first, second, third = TRAIN
    hub.files, hub.faults = TRAIN | OTHERS, {second: "drop"}
    pinned, folder = pin_dataset(address), tmp_path / "out"
    with pytest.raises(TransientError):
        fetch_dataset(pinned, folder, SILENT)
    hub.faults = {}
    fetch_dataset(pinned, folder, SILENT)
    assert hub.sent == [first, second, third]
    assert {f"data/{path.name}": path.read_bytes() for path in (folder / "data").iterdir()} == TRAIN
    assert not (folder / first).is_symlink()


@both_hubs
def test_the_revision_follows_the_content(hub, address):
    hub.files = {"chats.jsonl": b"one"}
    before = pin_dataset(address)
    assert pin_dataset(address) == before
    hub.files = {"chats.jsonl": b"two"}
    assert pin_dataset(address).revision != before.revision


@both_hubs
def test_several_subsets_need_a_choice(hub, address):
    hub.files = {f"{subset}/{split}.csv": b"x" for subset in ("en", "zh") for split in ("train", "test")}
    with pytest.raises(InputError, match=r"en/train\.csv, zh/train\.csv"):
        pin_dataset(address)
    assert list(pin_dataset(f"{address}@v1/zh").files) == ["zh/train.csv"]
    assert list(pin_dataset(f"{address}/en/test.csv").files) == ["en/test.csv"]
    assert list(pin_dataset(f"{address}/*/train*").files) == ["en/train.csv", "zh/train.csv"]
    with pytest.raises(InputError, match="There are: en/train"):
        pin_dataset(f"{address}/fr")


@both_hubs
@pytest.mark.parametrize(("fault", "message"), [(403, "_TOKEN"), (404, "spelling"), ("corrupt", "checksum")])
def test_refusals_name_the_fix_and_no_secret(hub, tmp_path, address, fault, message):
    hub.files, hub.faults = {"chats.jsonl": b"rows"}, {"chats.jsonl": fault}
    with pytest.raises(InputError, match=message) as failure:
        fetch_dataset(pin_dataset(address), tmp_path / "out", SILENT)
    assert SIGNATURE not in str(failure.value)
    assert list((tmp_path / "out").iterdir()) == []


def test_part_of_a_dataset_in_the_cache_is_never_taken_for_the_whole(hub, tmp_path):
    hub.files = TRAIN
    fetch_dataset(pin_dataset(f"hf://owner/name/{next(iter(TRAIN))}"), tmp_path / "out", SILENT)
    hub.faults = {"listing": 503}
    with pytest.raises(TransientError):
        pin_dataset("hf://owner/name")


def test_modelscope_is_read_page_by_page_with_the_token(hub, monkeypatch):
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", "ms-token")
    hub.files = {f"part-{n}.jsonl": b"x" for n in range(450)}
    assert len(pin_dataset("modelscope://owner/name").files) == 450
    assert hub.headers_seen[0]["Authorization"] == "Bearer ms-token"
    assert hub.headers_seen[0]["Cookie"] == "m_session_id=ms-token"


def test_an_unknown_scheme_lists_the_known_ones():
    with pytest.raises(InputError, match="hf://datasets/owner/name"):
        pin_dataset("ftp://127.0.0.1/chats.csv")

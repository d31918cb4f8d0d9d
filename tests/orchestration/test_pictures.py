"""A dataset's pictures on their way through the real assets, from each kind of source."""

import io
import zipfile

import pytest

from modelyard.chat.pictures import open_picture, read_data_url
from modelyard.control import actions
from modelyard.control.cleanup import collect_garbage
from modelyard.control.intake import submit
from modelyard.core.documents import Document
from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT
from modelyard.datasets.pictures import inlined
from modelyard.datasets.rows import TRAIN_FILE, read_rows
from modelyard.stages.adapter import prepare_data
from modelyard.stages.step import Step
from orchestration.connection.remote import Remote
from tests.datasets.samples import as_jsonl, save
from tests.gateway.conftest import rig  # noqa: F401
from tests.pictures import drawn, sent, web_server
from tests.records import configure
from tests.store.sources.conftest import hub  # noqa: F401

RED, DARK = drawn(255), drawn(90)
SPEC = {"name": "bot", "base_model": "org/base", "held_out": 0, "columns": {"images": "scan"}}


def rows(*addresses):
    return as_jsonl({"prompt": "Total?", "completion": "12", "scan": each} for each in addresses)


def prepared(yard, id):
    """The dataset's key, and the picture of each row as it is stored."""
    step = Step(yard, yard.submissions.get(id), SILENT)
    folder = step.folder_of(key := prepare_data(step, step.weights_spec).key)
    return key, [inlined(row, folder)["messages"][0]["content"][0] for row in read_rows(folder / TRAIN_FILE)]


def enter(yard, folder, dataset):
    return submit(yard, Document(SPEC | {"dataset": dataset}, "spec"), "test", folder=folder)[0].id


def test_a_submission_keeps_its_pictures_and_they_count_in_its_key(yard, tmp_path):
    save(tmp_path, "rows.jsonl", rows("a.png", str(tmp_path / "b.png")))
    ids = []
    for first, second in [(RED, DARK), (RED, DARK), (DARK, RED)]:
        save(tmp_path, "a.png", first)
        save(tmp_path, "b.png", second)
        ids.append(enter(yard, tmp_path, "rows.jsonl"))
    (tmp_path / "a.png").unlink()
    first, same, swapped = (prepared(yard, id) for id in ids)
    assert (first, first[1]) == (same, [sent(RED), sent(DARK)])
    assert (swapped[0] != first[0], swapped[1]) == (True, [sent(DARK), sent(RED)])
    with pytest.raises(InputError, match=r"row 1: its picture 'a\.png' is missing"):
        enter(yard, tmp_path, "rows.jsonl")


def test_a_picture_behind_a_url_counts_by_its_content_and_is_fetched_once_by_the_run(yard, tmp_path):
    with web_server({"/a": RED}) as server:
        save(tmp_path, "rows.jsonl", rows(*[f"http://{server.host}/a"] * 2))
        with pytest.raises(InputError, match="its host is not allowed"):
            enter(yard, tmp_path, "rows.jsonl")
        configure(yard, {"pictures": {"allowed_hosts": [server.host]}})
        id = enter(yard, tmp_path, "rows.jsonl")
        assert server.asked == []
        assert (prepared(yard, id)[1], server.asked) == ([sent(RED)] * 2, ["/a"])
        server.files["/a"] = DARK
        assert prepared(yard, enter(yard, tmp_path, "rows.jsonl"))[1] == [sent(DARK)] * 2


def test_what_a_failed_run_has_fetched_waits_for_a_retry_and_goes_with_a_teardown(yard, tmp_path):
    with web_server({"/a": RED}) as server:
        configure(yard, {"pictures": {"allowed_hosts": [server.host]}})
        save(tmp_path, "rows.jsonl", rows(f"http://{server.host}/a", f"http://{server.host}/gone"))
        with pytest.raises(InputError, match="HTTP 404"):
            prepared(yard, id := enter(yard, tmp_path, "rows.jsonl"))

    def fetched_after_gc():
        assert not collect_garbage(yard).unknown
        return [path.read_bytes() for path in yard.home.folder("resume").rglob("*") if path.is_file()]

    assert fetched_after_gc() == [RED]
    actions.cancel(yard, id, "test")
    actions.teardown(yard, id, "test")
    assert fetched_after_gc() == []


def test_a_repository_gives_the_pictures_that_its_rows_name(yard, hub):  # noqa: F811
    hub.files = {"data/train.jsonl": rows("scans/a.png").encode(), "data/scans/a.png": RED}
    assert prepared(yard, enter(yard, None, "hf://datasets/owner/name/data"))[1] == [sent(RED)]


@pytest.mark.slow
def test_pictures_travel_to_a_gateway_with_their_rows_or_are_missed_by_name(rig, tmp_path):  # noqa: F811
    (tmp_path / "scans").mkdir()
    save(tmp_path, "scans/a.png", RED)
    file = save(tmp_path, "rows.jsonl", rows("scans/a.png"))
    remote = Remote(rig.serve().url, None)
    [id] = remote.submit(Document(SPEC | {"dataset": "rows.jsonl"}, "spec"), tmp_path, {}, "adapter", False)
    remote.close()
    assert prepared(rig.yard, id)[1] == [sent(RED)]

    def checked(**more):
        files = {
            "file": (
                "rows.jsonl",
                file.read_text().replace('"scan"', '"images"').replace("Total?", "<image>"),
            )
        }
        id = rig.http.post("/api/v1/datasets", files=files | more).raise_for_status().json()["id"]
        return rig.http.get(f"/api/v1/datasets/{id}/check").json()

    assert "send a zip file of the pictures as `pictures`" in checked()["problems"][0]["message"]
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as entries:
        entries.writestr("scans/a.png", RED)
        entries.writestr("../../stray.png", DARK)
    report = checked(pictures=("scans.zip", archive.getvalue()))
    [[shown]] = report["preview_pictures"]
    assert (report["pictures"], open_picture(read_data_url(shown)).getpixel((0, 0))) == (1, (255, 0, 0))
    assert not list(tmp_path.rglob("stray.png"))
    refused = rig.http.post("/api/v1/datasets", files={"file": ("a.csv", "q,a\n1,2"), "pictures": ("a", RED)})
    assert "cannot be read as a zip file" in refused.json()["error"]["message"]

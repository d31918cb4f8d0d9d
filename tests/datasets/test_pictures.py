"""Rows with pictures: every way to write one, and what is refused."""

import base64
import json

import pytest
from PIL import Image

from modelyard.chat.pictures import MAX_PICTURE_BYTES, data_url, picture_reference
from modelyard.core.errors import InputError, TransientError
from modelyard.core.reporting import SILENT
from modelyard.datasets.config import DatasetConfig
from modelyard.datasets.pictures import PictureLoader, pictures_of
from modelyard.datasets.prepare import prepare
from modelyard.datasets.reading import check
from modelyard.datasets.rows import HELD_OUT_FILE, TRAIN_FILE, read_rows
from modelyard.evaluation.prompts import read_prompts
from modelyard.evaluation.training_rows import examples_in, find_doubts
from tests.commands import run, run_json
from tests.datasets.samples import as_csv, as_jsonl, as_parquet, assistant, read, save, user
from tests.pictures import drawn, sent, stored, text, web_server

RED, DARK = drawn(255), drawn(90)
BASE64, URL = base64.b64encode(RED).decode(), data_url(RED)
ASKED, REPLY = text("Total?"), assistant("12")
ROW = {"messages": [user([stored(RED), ASKED]), REPLY]}


def with_part(part):
    return {"messages": [user([part, ASKED]), REPLY]}


def asking(address):
    return {"prompt": "<image>Total?", "completion": "12", "images": [address]}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data" / "scans").mkdir(parents=True)
    save(tmp_path / "data", "scans/red.png", RED)
    save(tmp_path / "data", "scans/dark.png", DARK)
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("write", "record"),
    [
        (as_jsonl, {"messages": [user("<image>\nTotal?"), REPLY], "images": ["scans/red.png"]}),
        (as_jsonl, {"instruction": "<image>Total?", "output": "12", "images": [".\\scans\\red.png"]}),
        (as_jsonl, {"conversations": [{"from": "human", "value": "<image>Total?"}, REPLY], "image": URL}),
        (as_jsonl, with_part({"type": "image_url", "image_url": {"url": URL, "detail": "low"}})),
        (as_jsonl, with_part({"type": "image_url", "image_url": "scans/red.png"})),
        (as_jsonl, with_part({"type": "input_image", "image_url": URL})),
        (as_jsonl, with_part({"type": "image", "source": {"type": "base64", "data": BASE64}})),
        (as_jsonl, with_part({"image": {"format": "png", "source": {"bytes": BASE64}}})),
        (as_jsonl, with_part({"inlineData": {"mimeType": "image/png", "data": BASE64}})),
        (as_jsonl, with_part({"type": "image"}) | {"images": ["scans/red.png"]}),
        (as_jsonl, {"messages": [user("Total?") | {"images": [BASE64]}, REPLY]}),
        (as_jsonl, {"request": {"messages": [user([sent(RED), ASKED])]}, "response": "12"}),
        (as_csv, {"image": "scans/red.png", "question": "Total?", "answer": "12"}),
        (as_csv, {"images": '["scans/red.png"]', "prompt": "Total?", "response": "12"}),
        (as_parquet, {"image": {"bytes": RED, "path": "gone.png"}, "question": "Total?", "answer": "12"}),
        (as_parquet, {"scan": {"bytes": RED, "path": None}, "question": "Total?", "answer": "12"}),
        (
            as_parquet,
            {"prompt": [user([{"type": "image"}, ASKED])], "completion": "12", "images": [{"bytes": RED}]},
        ),
    ],
)
def test_every_way_to_write_a_picture_gives_the_same_row_and_the_same_prompt(folder, write, record):
    reader, rows, problems = read(file := save(folder, "rows", write([record])))
    assert (rows, problems, reader.notes) == ([ROW], [], [])
    [prompt] = read_prompts(file)
    assert (prompt.messages, prompt.reference) == ([user([sent(RED), ASKED])], "12")


def test_pictures_keep_their_places_in_any_kind_of_row(folder):
    both = {"prompt": "Is <image> darker than <image>?", "chosen": "Yes", "rejected": "No"}
    _, [row], _ = read(save(folder, "a", as_jsonl([both | {"images": ["scans/dark.png", URL]}])))
    assert row["prompt"] == [user([text("Is"), stored(DARK), text("darker than"), stored(RED), text("?")])]


@pytest.mark.parametrize("column", ["text", "caption", "label", "ground_truth"])
def test_a_picture_alone_is_a_prompt(folder, column):
    _, rows, _ = read(save(folder, "a.csv", as_csv([{"image": "scans/red.png", column: "12"}])))
    assert rows == [{"messages": [user([stored(RED)]), REPLY]}]


def test_another_column_can_be_named_and_is_never_silently_dropped(folder):
    file = save(folder, "a.csv", "scan,prompt,reply\nscans/red.png,<image>Total?,12")
    assert "`columns: {images: scan}`" in read(file)[2][0].message
    assert read(file, columns={"images": "Scan"})[1] == [ROW]
    with pytest.raises(InputError, match="no column 'scna' for the images"):
        read(file, columns={"images": "scna"})

    _, rows, [problem] = read(
        save(folder, "b.csv", "image,q,a\ngone.png,Total?,1\nscans/red.png,Total?,12\n,Hi,Ho")
    )
    assert (problem.row, "'gone.png' is missing" in problem.message) == (1, True)
    assert rows == [ROW, {"messages": [user("Hi"), assistant("Ho")]}]


@pytest.mark.parametrize("row", ["scans/red.png,Total?", "gone.png,<image>Total?"])
def test_a_prompt_is_not_asked_without_the_picture_that_another_column_names(folder, row):
    with pytest.raises(InputError, match="row 1: its column 'scan' names a picture"):
        read_prompts(save(folder, "a.csv", f"scan,prompt\n{row}"))


def test_a_path_under_images_is_missed_even_if_no_row_has_its_picture(folder):
    [problem] = read(file := save(folder, "a.csv", "images,q,a\ngone.png,Total?,12"))[2]
    assert "'gone.png' is missing" in problem.message
    with pytest.raises(InputError, match=r"'gone\.png' is missing"):
        read_prompts(save(folder, "b.csv", "images,prompt\ngone.png,Total?"))
    file.write_text("images,q,a\nhttps://shop.example/lamp.png,Price?,12")
    assert read(file)[1] == [{"messages": [user("Price?"), REPLY]}]


def test_plain_text_cannot_be_given_pictures(folder):
    file = save(folder, "a.csv", "scan,words\nscans/red.png,12")
    with pytest.raises(InputError, match="as the `completion`"):
        read(file, columns={"images": "scan", "text": "words"})
    rows = read(file, columns={"images": "scan", "completion": "words"})[1]
    assert rows == [{"messages": [user([stored(RED)]), REPLY]}]


def test_suspects_are_found_among_the_rows_that_have_no_picture():
    asked = [[user([stored(RED), ASKED])], *([user(f"Order {number}")] for number in range(3))]
    examples = [each for turns in asked for each in examples_in({"messages": [*turns, REPLY]})]
    with pytest.raises(InputError, match="this dataset has 3"):
        find_doubts(examples, None, SILENT)
    with pytest.raises(InputError, match="rows with pictures cannot be checked"):
        find_doubts(examples[:1], None, SILENT)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (asking("scans/cut.jpg"), "'scans/cut.jpg' is damaged"),
        (asking("rows"), "'rows' is not a PNG"),
        (asking("scans"), "'scans' is missing"),
        (asking("x" * 5000), "is missing"),
        (asking("scans/heavy.png"), "the limit is 20 MB"),
        (asking("scans/wide.png"), "pixels, the limit"),
        (asking("../outside.png"), "outside the data file's folder"),
        (asking("scans/link.png"), "outside the data file's folder"),
        (asking("OUTSIDE"), "outside the data file's folder"),
        (asking("data:image/png;base64,???"), "not valid base64"),
        (asking(URL) | {"prompt": "<image><image>"}, "2 places"),
        (asking(URL) | {"images": []}, "but it has 0"),
        (with_part({"type": "image"}), "but it has 0"),
        ({"messages": [user("Draw"), assistant([sent(RED)])]}, "only the user's turns"),
    ],
)
def test_a_bad_picture_is_a_bad_row_that_says_which(folder, record, message):
    outside = save(folder.parent, "outside.png", RED)
    (folder / "scans/link.png").symlink_to(outside)
    save(folder, "scans/cut.jpg", drawn(9, "JPEG", (300, 300))[:-200])
    with save(folder, "scans/heavy.png", RED).open("ab") as heavy:
        heavy.truncate(MAX_PICTURE_BYTES + 1)
    if "wide" in str(record):
        Image.new("1", (9000, 8000)).save(folder / "scans/wide.png")
    _, rows, [problem] = read(save(folder, "rows", as_jsonl([record]).replace("OUTSIDE", str(outside))))
    assert (rows, message in problem.message) == ([], True), problem


def test_a_url_is_fetched_only_from_an_allowed_host_and_never_follows_a_redirect_away(folder):
    with web_server({"/red": RED}) as other, web_server({}) as allowed:
        allowed.files |= {"/red": RED, "/moved": "/red", "/away": f"http://{other.host}/red", "/busy": 503}
        allowed.files["/huge"] = RED + bytes(MAX_PICTURE_BYTES)

        def problems(*urls):
            file = save(folder, "rows", as_jsonl(map(asking, urls)))
            report = check(file, DatasetConfig(), loader=PictureLoader([allowed.host]))
            return " ".join(each.message for each in report.problems)

        assert not problems(f"http://{allowed.host}/red", f"http://{allowed.host}/moved")
        refusal = problems(f"http://{other.host}/red?signature=secret")
        assert (f"Add {other.host} to `pictures.allowed_hosts`" in refusal, "secret" in refusal) == (
            True,
            False,
        )
        assert "no password" in problems(f"http://{allowed.host}@{other.host}/red")
        assert "redirects to another host" in problems(f"http://{allowed.host}/away")
        assert "HTTP 404" in problems(f"http://{allowed.host}/none")
        assert "the limit is 20 MB" in problems(f"http://{allowed.host}/huge")
        with pytest.raises(TransientError, match="HTTP 503"):  # as a bad row, it would be skipped for good
            problems(f"http://{allowed.host}/busy")
        assert other.asked == []


def test_rows_that_differ_only_in_their_picture_are_different_rows_and_each_picture_is_stored_once(folder):
    pictures = [drawn(shade) for shade in range(20)]
    records = [asking(data_url(each)) for each in [*pictures, *pictures[:3]]]
    records += [
        {"prompt": "Hi", "completion": "Ho"},
        asking(URL) | {"images": [URL, "gone.png"], "prompt": "?"},
    ]
    config, output = DatasetConfig(held_out=0.25, skip_bad_rows=True), folder / "prepared"
    summary = prepare({"rows": save(folder, "rows", as_jsonl(records))}, config, output, SILENT)

    assert (summary.duplicates, summary.held_out_rows, summary.pictures, summary.labels) == (3, 6, 20, None)
    train, held_out = (
        {url for row in read_rows(output / side) for url in pictures_of(row)}
        for side in (TRAIN_FILE, HELD_OUT_FILE)
    )
    assert (train & held_out, train | held_out) == (set(), set(map(picture_reference, pictures)))
    assert {f"picture:{file.name}": file.read_bytes() for file in (output / "pictures").iterdir()} == {
        picture_reference(each): each for each in pictures
    }
    assert summary.preview[0]["prompt"] == "<image>\nTotal?"
    assert (output / "preview.png").is_file()


def test_check_shows_a_photo_upright_and_convert_prints_rows_that_stand_alone(folder, tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    photo = save(folder, "photo.jpg", drawn(255, "JPEG", (60, 20), exif=exif))
    file = save(folder, "a.jsonl", as_jsonl([asking("photo.jpg")]))
    assert "pictures: 1\nproblems: none" in run("dataset", "check", file, "--picture", tmp_path / "first.png")
    with Image.open(tmp_path / "first.png") as sheet:
        left, top, right, bottom = sheet.getchannel("R").point(lambda red: 255 * (red > 240)).getbbox()
    assert (right - left, bottom - top) == (20, 60)

    converted = run("dataset", "convert", file)
    assert json.loads(converted) == with_part(sent(photo.read_bytes()))
    assert run_json("dataset", "check", save(tmp_path, "b.jsonl", converted))["pictures"] == 1

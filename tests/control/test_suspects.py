"""`dataset suspects` and `correct --file`, with the real encoder, on model-written rows."""

import csv
import itertools
import json
import time

import pytest

from modelyard.control.intake import submit
from modelyard.core.documents import Document
from modelyard.core.reporting import SILENT
from modelyard.datasets.rows import HELD_OUT_FILE, TRAIN_FILE, read_rows
from modelyard.registry.request_log import Exchange
from modelyard.stages.adapter import prepare_data
from modelyard.stages.step import Step
from orchestration.connection.local import Local
from tests.commands import run, run_json
from tests.conftest import pretrained

OPENINGS = ["Hello,", "Help!", "Sorry, but", "Quick question:", "Again,", "=Urgent:"]
TOPICS = {
    "001": ["I was charged twice", "my invoice is too high", "I want my money back", "the bill is wrong"],
    "login": ["I forgot my password", "I cannot sign in", "my account is locked", "the login code fails"],
    "-parcel": ["my parcel is late", "where is my delivery", "the courier never came", "my package is lost"],
}
WRONG = {4: "login", 31: "-parcel", 60: "001"}


@pytest.fixture
def encoder(monkeypatch):
    folder = pretrained("sentence-transformers/all-MiniLM-L6-v2")
    monkeypatch.setattr("modelyard.control.suspects.model_folder", lambda *_: folder)


@pytest.fixture
def tickets(yard, tmp_path):
    rows = [(f"{start} {text}", label) for label in TOPICS for text in TOPICS[label] for start in OPENINGS]
    save(
        tmp_path / "tickets.csv",
        [{"text": t, "label": WRONG.get(n, label)} for n, (t, label) in enumerate(rows, 1)],
    )
    return tmp_path / "tickets.csv"


def save(path, rows, **dialect):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, rows[0], **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def labels_of(source):
    return [
        json.loads(line)["messages"][-1]["content"] for line in run("dataset", "convert", source).splitlines()
    ]


@pytest.mark.slow
def test_wrong_labels_are_listed_corrected_in_a_spreadsheet_and_trained_on(
    encoder, yard, tickets, tiny_llama, tmp_path
):
    def prepared():
        spec = {"name": "bot", "base_model": str(tiny_llama), "dataset": str(tickets)}
        [submission] = submit(yard, Document(spec, "spec"), "test", folder=tmp_path)
        step = Step(yard, submission, SILENT)
        folder = step.folder_of(prepare_data(step, step.weights_spec).key)
        chats = (row["messages"] for side in (TRAIN_FILE, HELD_OUT_FILE) for row in read_rows(folder / side))
        return {asked["content"]: reply["content"] for asked, reply in chats}

    original, before, sheet = tickets.read_bytes(), prepared(), tmp_path / "sheet.csv"
    found = run_json("dataset", "suspects", tickets, "--output", sheet)
    assert {each["row"]: (each["label"], each["likelier"]) for each in found[:3]} == {
        4: ("login", "001"),
        31: ("-parcel", "login"),
        60: ("001", "-parcel"),
    }
    assert [each.row for each in Local(yard).suspects("bot-v1", 3)] == [each["row"] for each in found[:3]]
    assert "does not exist yet" in run("dataset", "suspects", tickets, "--output", sheet, expect=2)
    assert "No row" in run("correct", "--file", sheet, expect=2)

    rows = {int(row["row"]): row for row in csv.DictReader(sheet.open(encoding="utf-8-sig"))}
    rows[4]["correction"] = "1"  # as a spreadsheet saves 001
    rows[31]["label"] = "Login"
    rows[60] |= {"label": "1", "correction": "-parcle"}
    refusal = run("correct", "--file", save(sheet, list(rows.values()), delimiter=";"), expect=2)
    assert "Did you mean '-parcel'?" in refusal
    assert labels_of(tickets)[3] == "login"

    rows[60]["correction"] = rows[60]["likelier"]
    assert run_json("correct", "--file", save(sheet, list(rows.values()), delimiter=";"))["rows"] == 3
    assert labels_of(tickets) == [label for label in TOPICS for _ in range(24)]
    after = prepared()
    assert list(after) == list(before)
    assert {text: after[text] for text in after if after[text] != before[text]} == {
        each["text"]: each["likelier"] for each in found[:3]
    }
    assert tickets.read_bytes() == original
    assert WRONG.keys().isdisjoint(each["row"] for each in run_json("dataset", "suspects", tickets))

    run("correct", rows[4]["id"], "--withdraw")
    assert labels_of(tickets)[3] == "login"


@pytest.mark.slow
def test_json_rows_are_suspected_field_by_field(encoder, yard, tmp_path, monkeypatch):
    cities, days = ["Oslo", "Rome", "New York", "Lima", "Cairo"], ["today", "tomorrow", "next week"]
    forms = {
        "weather": ["Will it rain in {} {}?", "Is it cold in {} {}?"],
        "hotel": ["Book a room in {} for {}"],
    }
    rows = [
        {
            "prompt": form.format(city, day),
            "completion": {"intent": intent, "slots": {"city": city, "day": day}},
        }
        for intent in forms
        for form, city, day in itertools.product(forms[intent], cities, days)
    ]
    right = {number: json.loads(json.dumps(rows[number - 1]["completion"])) for number in (2, 9, 20, 38)}
    rows[1]["completion"]["slots"]["city"] = "Olso"
    rows[8]["completion"]["slots"] = {"city": "next week", "day": "New York"}
    del rows[19]["completion"]["slots"]["day"]
    rows[37]["completion"]["intent"] = "weather"
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    found = run_json("dataset", "suspects", file)[:4]

    assert {each["row"]: json.loads(each["likelier"]) for each in found} == right
    sheet = [{name: each[name] for name in ("row", "text", "label", "likelier")} for each in found]
    save(
        tmp_path / "sheet.csv",
        [each | {"correction": each["likelier"].replace("city", "cty")} for each in sheet],
    )
    assert "Did you mean 'slots.city'?" in run("correct", "--file", tmp_path / "sheet.csv", expect=2)
    save(tmp_path / "sheet.csv", [each | {"label": each["likelier"]} for each in sheet])
    run("correct", "--file", tmp_path / "sheet.csv")
    assert json.loads(labels_of(file)[1]) == right[2]

    run("forget", "New York", "--yes")
    assert json.loads(labels_of(file)[8]) != right[9]
    run("dataset", "suspects", file)
    run("gc")
    assert yard.store.all_keys()
    monkeypatch.setattr("modelyard.control.cleanup.SUSPECTS_DAYS", 0)
    run("gc")
    assert not yard.store.all_keys()


def test_logged_replies_are_corrected_all_or_none(yard, tmp_path):
    def logged(id):
        request, reply = (
            {"messages": [{"role": "user", "content": id}]},
            {"role": "assistant", "content": "old"},
        )
        return Exchange(id, "bot-v1", "model:bot-v1", request, reply, True, 0, time.time())

    yard.requests.add(list(map(logged, "abc")), 1)
    rows = [{"Reply ID": id, "Correction": text} for id, text in [("a", "'=1+1"), ("b", "new"), ("c", "")]]
    bad = [*rows, {"Reply ID": "zz", "Correction": "new"}, {"Reply ID": "b", "Correction": "other"}]

    refusal = run("correct", "--file", save(tmp_path / "fixes.csv", bad), expect=2)

    assert "fixes.csv, row 4: No request" in refusal
    assert "fixes.csv, row 5: An earlier row" in refusal
    assert labels_of("requests://bot-v1") == ["old"] * 3
    done = run_json("correct", "--file", save(tmp_path / "fixes.csv", rows))
    assert done == {"requests": 2, "rows": 0, "unchanged": 1}
    assert labels_of("requests://bot-v1") == ["=1+1", "new", "old"]


@pytest.mark.long
def test_most_suspects_among_a_hosted_models_labels_are_wrong(encoder, yard, shared_data):
    file = shared_data / "banking77_hosted.csv"
    rows = list(csv.DictReader(file.open(encoding="utf-8")))

    found = run_json("dataset", "suspects", file, "--column", "label=hosted")[:100]

    assert sum(rows[each["row"] - 1]["people"] != each["label"] for each in found) >= 75

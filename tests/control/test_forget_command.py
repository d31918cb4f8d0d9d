"""`modelyard forget`, on homes whose models are recorded and not trained."""

import csv
import json
import time
import zipfile

import pytest

from modelyard.control.intake import submit
from modelyard.control.uploads import add_upload, list_uploads, uploaded_files
from modelyard.core.disk import RESERVE_FILE
from modelyard.core.documents import Document
from modelyard.datasets.records import read_records
from modelyard.registry.records import Status
from modelyard.registry.request_log import Exchange
from tests.commands import run, run_json
from tests.gateway.rig import Rig
from tests.pictures import drawn

TOOL = {"name": "find_user", "parameters": {"type": "object", "required": ["customer"]}}


def chat(question, arguments='{"customer": 1}'):
    call = {"id": "call_1", "type": "function", "function": {"name": "find_user", "arguments": arguments}}
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": TOOL}],
    }


def enter(yard, folder, chats):
    """Log the chats, and record a live model that was trained on them."""
    (folder / "chats.jsonl").write_text("".join(json.dumps(each) + "\n" for each in chats))
    reply = {"role": "assistant", "content": "Done."}
    exchanges = [
        Exchange(f"id{n}", "bot-v1", "model:bot-v1", each, reply, True, 0, time.time())
        for n, each in enumerate(chats)
    ]
    yard.requests.add(exchanges, 1)
    spec = Document({"name": "bot", "base_model": "org/base", "dataset": "chats.jsonl"}, "spec")
    return yard.statuses.move(submit(yard, spec, "test", folder=folder)[0], Status.DEPLOYED, "test", "")


def test_structure_matches_no_row_and_a_count_says_of_how_many(yard, tmp_path):
    enter(yard, tmp_path, [chat("Hello"), chat("The house\nRoom 4"), chat("I am a new user.")])
    for word in ("assistant", "function", "customer", "object", "messages", "call_1"):
        found = run_json("forget", word, "--dry-run")
        assert (word, found["rows"], found["models"]) == (word, 0, [])
    printed = run("forget", "user", "--dry-run")
    assert f"1 of 3 in {tmp_path / 'chats.jsonl'}" in printed
    assert "1 of 3 in requests" in printed


def test_nothing_is_erased_if_a_live_model_could_not_be_trained_again(yard, tmp_path):
    before = enter(yard, tmp_path, [chat("Hello there"), chat("Hello again")])
    assert "bot-v1 could not be trained again. No row would be left." in run(
        "forget", "hello", "--yes", expect=2
    )
    assert (yard.submissions.find(), len(run_json("requests"))) == ([before], 2)


def test_it_asks_even_where_only_a_log_holds_the_text(yard, tmp_path):
    enter(yard, tmp_path, [chat("Hello")])
    yard.journal.log("bot-v1", "dataset", "Sent by Ann Lee.")
    assert "--yes" in run("forget", "Ann Lee", expect=2)
    assert yard.journal.lines("bot-v1")[-1].message == "Sent by Ann Lee."
    run("forget", "Ann Lee", "--yes")
    assert yard.journal.lines("bot-v1")[-1].message == "Sent by [forgotten]."


@pytest.mark.parametrize(
    ("text", "spellings"),
    [
        (
            "ann+shop@example.com",
            ["ann\\u002Bshop@example.com", "ann%2Bshop%40example.com", "ann+shop&#64;example.com"],
        ),
        ("Zoë Quillon", ["Zo\\u00EB\\r\\n> Quillon", "ZOE\u0308\u00a0 Quil-\\nlon", "Zo\\\\u00eb Quillon"]),
        ("Ann O'Quil-Lee", ["Ann O\u2019Quil-Lee", "Ann O\\u02bcQuil\u2011Lee", "Ann O'Quil\u2013Lee"]),
    ],
)
def test_escapes_and_line_breaks_hide_nothing(yard, tmp_path, text, spellings):
    enter(yard, tmp_path, [chat("Hello"), *(chat("Hi", f'{{"to": "{each}"}}') for each in spellings)])
    run("teardown", "bot-v1")
    log = yard.home.folder("logs") / "some.log"
    log.write_text("".join(f"é <{each}>\n" for each in spellings))

    done = run_json("forget", text, "--yes")

    assert (done["places"]["datasets"], done["places"]["requests"], done["left"]) == (3, 3, [])
    assert log.read_text().replace("*", "") == "é <>\n" * 3
    files = [path for path in yard.home.root.rglob("*") if path.is_file() and path.name != RESERVE_FILE]
    assert not [path for path in files if any(word in path.read_bytes() for word in (b"shop", b"Quil"))]


def test_a_plus_is_a_space_only_in_a_query_string(yard, tmp_path):
    links = ["https://example.com/?to=Zo%C3%AB+Quillon", "/find?page=1&q=orders+of+zo\u00eb+quillon"]
    enter(yard, tmp_path, [*map(chat, links), chat("zo\u00eb+quillon@example.com")])
    run("teardown", "bot-v1")
    assert run_json("forget", "Zoë Quillon", "--yes")["places"]["requests"] == 2
    assert len(run_json("requests")) == 1


def test_an_upload_loses_only_the_row(yard, tmp_path):
    file = tmp_path / "mail.csv"
    file.write_text("from,prompt,completion\nann@example.com,a,b\nbob@example.com,c,d\neve@example.com,e,f\n")
    address = add_upload(yard, file, file.name, "test").address

    def senders():
        [upload], [path] = list_uploads(yard), uploaded_files(yard, address).values()
        found = [row["from"][:3] for row in read_records(path)]
        assert upload.rows == len(found)
        return found

    run("forget", "ann@example.com", "--yes")
    run("gc")
    assert senders() == ["bob", "eve"]
    run("forget", "bob@example.com", "--yes")
    assert senders() == ["eve"]
    add_upload(yard, file, file.name, "test")
    assert senders() == ["ann", "bob", "eve"]


def test_a_thumb_does_not_bring_back_what_a_running_gateway_remembers(home_path):
    with Rig(home_path) as rig:
        rig.deploy("bot")
        id = rig.serve().chat("bot-v1", [{"role": "user", "content": "I am Ann Lee."}]).json()["id"]
        run("forget", "Ann Lee", "--yes")
        assert rig.http.post(f"/api/v1/replies/{id}/thumb", json={"up": True}).json()["text_stored"] is False


@pytest.mark.parametrize("cell", ["{}.png", '["{}.png"]', '{{"path": "{}.png"}}'])
def test_an_upload_keeps_the_other_rows_pictures_though_no_spec_has_named_their_column(yard, tmp_path, cell):
    pictures = {"ann": drawn(10), "bob": drawn(200)}
    rows = [
        {"from": f"{name}@example.com", "scan": cell.format(name), "note": "mail.csv"} for name in pictures
    ]
    with (file := tmp_path / "mail.csv").open("w", newline="") as table:
        csv.writer(table).writerows([rows[0], *(row.values() for row in rows)])
    with zipfile.ZipFile(tmp_path / "pictures.zip", "w") as archive:
        for name, content in pictures.items():
            archive.writestr(f"{name}.png", content)
    address = add_upload(yard, file, file.name, "test", tmp_path / "pictures.zip").address

    run("forget", "ann@example.com", "--yes")

    [path] = uploaded_files(yard, address).values()
    assert [each.read_bytes() for each in path.parent.glob("pictures/*")] == [pictures["bob"]]


def test_the_random_bytes_that_reserve_disk_space_are_no_trace(yard, tmp_path):
    enter(yard, tmp_path, [chat("Hello"), chat("I am Quil.")])
    run("teardown", "bot-v1")
    with (yard.home.root / RESERVE_FILE).open("r+b") as reserve:
        reserve.write(b"Quil")  # as happens by chance
    assert run_json("forget", "Quil", "--yes")["left"] == []

"""`teacher: MODEL`, through the real assets, against a hosted model that answers as each prompt tells it to."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dagster as dg
import pytest

from modelyard.control.card import model_card
from modelyard.control.intake import submit
from modelyard.core.documents import Document
from modelyard.core.errors import InputError
from modelyard.datasets.rows import TRAIN_FILE, read_rows
from modelyard.installation.stages import TEACHER
from tests.commands import run, run_json
from tests.gateway.provider import Provider
from tests.orchestration.test_callers_text import events_of
from tests.pictures import drawn, sent, text
from tests.records import configure, deployed

pytestmark = pytest.mark.slow


class Hosted(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.asked.append(asked := str(request["messages"][-1]["content"]))
        status = 400 if asked == "too long" else 402 if asked.startswith(self.server.unpaid) else 200
        message = {
            "refuse": {"content": None, "refusal": "I cannot."},
            "empty": {"content": ""},
            "who": {"content": "Zoë Marsh."},
        }.get(asked, {"content": f"Re: {asked}"})
        choice = {
            "message": message,
            "finish_reason": {"cut": "length", "filter": "content_filter"}.get(asked, "stop"),
        }
        body = {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body if status == 200 else {"error": {"message": "No."}}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hosted(yard):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hosted) as server:
        server.asked, server.unpaid = [], "nothing"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        api = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "m"}
        configure(yard, {"external": {"api": api | {"price": {"input": 1000, "output": 2000}}}})
        run("promote", deployed(yard, "hosted", base_model="", external="api").id)
        yield server
        server.shutdown()


@pytest.fixture
def enter(yard, tmp_path, tiny_llama):
    def enter(**fields):
        spec = {"name": "bot", "base_model": str(tiny_llama), "dataset": "rows.csv", "teacher": "hosted"}
        document = Document(fields if "from" in fields else spec | {"held_out": 0} | fields, "spec")
        return submit(yard, document, "test", folder=tmp_path)[0].id

    return enter


@pytest.fixture
def rows_of(yard, instance):
    """Materializes a submission as far as its dataset, and gives the rows to train on, or None if that fails."""

    def rows_of(id):
        instance.add_dynamic_partitions("models", [id])
        if events_of(instance, ["base_model", "teacher", "dataset"], id)[0]:
            folder = yard.store.open(yard.store.find(yard.journal.stages(id)["dataset"].key))
            return {
                row["messages"][0]["content"]: (row["messages"][-1]["content"], row.get("model_labelled_by"))
                for row in read_rows(folder / TRAIN_FILE)
            }
        return None

    return rows_of


def write(tmp_path, *lines):
    (tmp_path / "rows.csv").write_text("\n".join(["prompt,reply", *lines]))
    return tmp_path / "rows.csv"


def test_a_teacher_fills_in_only_what_is_missing_and_is_never_paid_twice(
    yard, hosted, enter, rows_of, tmp_path
):
    no_rows = ["cut", "filter", "refuse", "empty", "too long"]
    path = write(tmp_path, "one,", "mine,Mine.", "one,", *(f"{each}," for each in no_rows))
    [note] = run_json("dataset", "check", path, "--teacher", "hosted")["notes"]
    assert (
        note.startswith("hosted-v1 will be asked for 6 replies. That will cost about 2.4"),
        hosted.asked,
    ) == (True, [])

    rows = rows_of(enter())

    assert rows == {"one": ("Re: one", "hosted-v1"), "mine": ("Mine.", None)}
    assert sorted(hosted.asked) == sorted(["one", *no_rows])
    assert note in [line.message for line in yard.journal.lines("bot-v1")]
    taught = TEACHER.result(stages := yard.journal.stages("bot-v1"))
    assert (taught.rows, sum(taught.left_out.values()), taught.cost) == (1, 5, pytest.approx(0.1))
    assert "Model-labelled: the replies to 1 prompts were written by `hosted-v1`" in model_card(
        yard, "bot-v1"
    )

    hosted.asked.clear()
    assert rows_of(enter(**{"from": "bot-v1"})) == rows
    assert yard.journal.stages("bot-v2")["dataset"].key == stages["dataset"].key
    write(tmp_path, "one,", "cut,", "two,")
    assert list(rows_of(enter(**{"from": "bot-v2", "dataset": "rows.csv"}))) == ["one", "two"]
    assert hosted.asked == ["two"]


def test_a_teacher_that_keeps_failing_stops_the_stage_which_later_resumes(
    yard, hosted, enter, rows_of, tmp_path
):
    write(tmp_path, *(f"{word} {number}," for word in ("early", "late") for number in range(20)))
    hosted.unpaid = "late"
    assert rows_of(id := enter()) is None
    assert "replies that came are kept" in yard.journal.lines(id)[-1].message

    hosted.unpaid = "nothing"
    assert len(rows_of(id)) == 40
    # A reply that was on its way when the stage stopped is lost, and at most eight are.
    assert sum(each.startswith("early") for each in hosted.asked) < 28


def test_a_forgotten_reply_is_erased_and_is_not_asked_for_again(yard, hosted, enter, rows_of, tmp_path):
    write(tmp_path, "who,", "one,")
    assert rows_of(enter())["who"] == ("Zoë Marsh.", "hosted-v1")
    assert run_json("forget", "Zoë Marsh", "--dry-run")["models"] == ["bot-v1"]
    run("cancel", "bot-v1")
    run("teardown", "bot-v1")

    assert run_json("forget", "Zoë Marsh", "--yes")["left"] == []
    assert not [path for path in yard.home.root.rglob("*.jsonl") if "Marsh" in path.read_text()]

    run("unpromote", "hosted")
    run("teardown", "hosted-v1")
    assert (list(rows_of(enter(**{"from": "bot-v1"}))), len(hosted.asked)) == (["one"], 2)


def test_a_mistake_is_refused_before_anything_is_paid_for(hosted, enter, tmp_path):
    write(tmp_path, "one,", "two,Two.")
    for fields, problem in [
        ({"teacher": "hostd-v1"}, "teacher: .*hosted-v1"),
        ({"teacher": None}, "'reply' is empty"),
        ({"dataset": None}, "replies to the prompts of a `dataset`"),
        ({"columns": {"completion": "answer"}}, "no column 'answer'"),
    ]:
        with pytest.raises(InputError, match=problem):
            enter(**fields)
    assert hosted.asked == []


def test_a_teacher_in_anthropics_api_gives_texts_and_calls_and_is_billed_for_its_cache(
    yard, enter, rows_of, tmp_path
):
    tools = [{"type": "function", "function": {"name": "stock", "parameters": {"type": "object"}}}]
    call = {"type": "function", "function": {"name": "stock", "arguments": '{"sku": "A1"}'}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "3"}]
    rows = [
        {"messages": [{"role": "system", "content": "Sort it."}, {"role": "user", "content": "Hi"}]},
        {"messages": [{"role": "user", "content": "filtered"}]},
        {"messages": [{"role": "user", "content": "call"}], "tools": tools},
        {"messages": [{"role": "user", "content": "result"}, *turns], "tools": tools},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with Provider() as provider:
        price = {"input": 1e6, "output": 1e7, "cached_input": 1e5}
        api = {"url": provider.url, "model": "m", "api": "anthropic", "price": price}
        configure(yard, {"external": {"api": api}})
        run("promote", deployed(yard, "hosted", base_model="", external="api").id)
        taught = rows_of(enter(dataset="rows.jsonl"))

    assert {prompt: reply for prompt, (reply, _) in taught.items()} == {
        "Sort it.": "billing",
        "call": "",
        "result": "billing",
    }
    stages = yard.journal.stages("bot-v1")
    stored = read_rows(yard.store.open(yard.store.find(stages["dataset"].key)) / TRAIN_FILE)
    [calling] = [row["messages"][-1] for row in stored if row["messages"][0]["content"] == "call"]
    assert [each["function"] for each in calling["tool_calls"]] == [call["function"]]
    [*_, called, result] = next(each.body["messages"] for each in provider.seen if "result" in str(each.body))
    assert called["content"][0]["id"] == result["content"][0]["tool_use_id"]
    assert TEACHER.result(stages).cost == pytest.approx(4 * (2 + 0.5 + 30))


def test_a_teacher_is_shown_each_picture_and_so_is_the_ui(hosted, instance, enter, tmp_path, seeing_model):
    pictures = [drawn(255), drawn(90)]
    for number, picture in enumerate(pictures):
        (tmp_path / f"{number}.png").write_bytes(picture)
    (tmp_path / "rows.csv").write_text("image,prompt\n0.png,Total?\n1.png,Total?\n0.png,Total?")
    id = enter(base_model=str(seeing_model("idefics3")))
    instance.add_dynamic_partitions("models", [id])
    assert events_of(instance, ["base_model", "teacher", "dataset"], id)[0]
    assert sorted(hosted.asked) == sorted(str([sent(each), text("Total?")]) for each in pictures)
    shown = instance.get_latest_materialization_event(dg.AssetKey("dataset")).asset_materialization.metadata
    assert (shown["pictures"].value, "data:image/png" in shown["preview_pictures"].value) == (2, True)

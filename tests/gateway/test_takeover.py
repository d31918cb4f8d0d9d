"""The request log, shadows and fallbacks, through a real gateway."""

import json

import pytest

from modelyard.control.changes import apply_all
from modelyard.control.feedback import correct
from modelyard.control.promotion import promote, promotions, rollback
from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT
from modelyard.datasets.rows import TRAIN_FILE
from modelyard.installation.snapshots import write_requests
from modelyard.registry.submissions import update
from modelyard.registry.tables import shadow_calls
from tests.commands import run_json
from tests.gateway.rig import HELLO
from tests.homes import wait_until
from tests.records import record_stage
from tests.serving.running import json_format

FORMAT = json_format({"type": "object", "required": ["a"]})


def asking(text):
    return [{"role": "user", "content": text}]


def test_nothing_is_logged_unless_the_settings_ask(rig, tmp_path):
    rig.deploy("bot")
    rig.serve().chat("bot-v1")
    rig.stop()
    assert run_json("requests") == []
    with pytest.raises(InputError, match=r"Set gateway\.log_requests_days"):
        write_requests(rig.yard, "bot-v1", tmp_path)


def test_the_log_becomes_a_dataset_with_corrections_and_without_rejected_replies(rig, tmp_path):
    rig.deploy("bot").text = "As said."
    promote(rig.yard, "bot-v1", "test")
    rig.serve(log_requests_days=1)
    ids = {text: rig.chat("bot", asking(text)).json()["id"] for text in ("good", "bad", "fixed", "thumbed")}
    rig.answerer("bot", [*HELLO, {"role": "assistant", "content": "Earlier."}, *asking("later")], stream=True)
    rig.http.post(f"/api/v1/replies/{ids['bad']}/thumb", json={"up": False, "comment": "No."})
    rig.http.post(f"/api/v1/replies/{ids['thumbed']}/thumb", json={"up": False, "correction": "By thumb."})
    rig.stop()
    correct(rig.yard, ids["fixed"], "By hand.")

    rows = [json.loads(line)["messages"] for line in write_requests(rig.yard, "bot", tmp_path).open()]

    said = {turns[-2]["content"]: turns[-1]["content"] for turns in rows}
    assert said == {"good": "As said.", "fixed": "By hand.", "thumbed": "By thumb.", "later": "As said."}
    assert [turn.get("weight") for turn in max(rows, key=len)] == [None, 0, None, None]
    rejected = run_json("requests", "bot-v1", "--since", "1d", "--thumb", "down")
    assert [(each["id"], each["comment"]) for each in rejected] == [
        (ids["thumbed"], None),
        (ids["bad"], "No."),
    ]
    rig.yard.requests.expire(days=1e-9)
    assert {each["id"] for each in run_json("requests")} == {
        ids[name] for name in ("fixed", "thumbed", "bad")
    }


@pytest.fixture
def pair(rig):
    """An incumbent behind the alias `bot`, and a version that asks to take over."""
    old, new = rig.deploy("bot"), rig.deploy("bot")
    old.text, new.text = '{"a": 1, "b": [2]}', '{"b":[2.0],"a":1}'
    document = rig.yard.submissions.get(new.id).document | {"takeover": {"min_agreement": 0.6}}
    with rig.yard.database.write() as connection:
        update(connection, new.id, document=document)
    promote(rig.yard, old.id, "test")
    rig.configure(automation={"sensor_seconds": 1})
    assert apply_all(promotions(rig.yard), SILENT) == []
    return old, new


def report(rig):
    return rig.http.get("/api/v1/aliases/bot/report").raise_for_status().json()


def send(rig, texts):
    """Ask the alias, wait for the shadow's replies, and have them reviewed."""
    before = len(rig.rows(shadow_calls))
    answerers = {rig.chat("bot", asking(text)).json()["model"] for text in texts}
    wait_until(lambda: len(rig.rows(shadow_calls)) == before + len(texts))
    assert apply_all(wait_until(lambda: list(promotions(rig.yard))), SILENT) == []
    return answerers


def test_it_must_agree_on_new_requests_too_and_a_rollback_is_not_undone(rig, pair, tmp_path):
    old, new = pair
    (tmp_path / "data").mkdir()
    chats = (
        {"messages": [*asking(f"Trained {n}"), {"role": "assistant", "content": "."}]} for n in range(20)
    )
    (tmp_path / "data" / TRAIN_FILE).write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    rig.yard.store.publish("dataset-1", tmp_path / "data", {})
    record_stage(rig.yard, rig.yard.submissions.get(new.id), "dataset", "dataset-1")
    rig.serve()

    assert send(rig, [*(f"trained  {n}" for n in range(20)), *["The same"] * 20]) == {old.id}
    found = report(rig)
    assert [found[name] for name in ("state", "agreed", "new_agreed", "trained_on")] == [
        "shadowing",
        40,
        1,
        20,
    ]

    send(rig, [f"New {n}" for n in range(12)])
    alias = rig.yard.aliases.find("bot")
    assert (alias.current, alias.fallback, alias.shadow) == (new.id, old.id, None)
    assert (
        "52 of 52 requests, and on 13 of the 13 that were new" in rig.yard.aliases.history("bot")[-1].reason
    )
    assert (rollback(rig.yard, "bot", "test").current, list(promotions(rig.yard))) == (old.id, [])


def test_a_shadow_that_differs_or_fails_stays_one_unless_its_scorer_accepts_it(rig, pair):
    _, new = pair
    new.text = "Something else"
    send(rig.serve(log_requests_days=1), [f"One {n}" for n in range(12)])
    new.mode = 500
    send(rig, ["Two"])
    found = report(rig)
    assert [found[name] for name in ("state", "requests", "agreed", "failed")] == ["shadowing", 13, 0, 1]
    assert found["disagreements"][-1]["shadow"] == "Something else"

    (rig.yard.home.root / "alike.py").write_text(
        "def score(messages, reply, row): return len(row['reference']) / ('fails' not in str(messages))"
    )
    rig.configure(automation={"sensor_seconds": 1}, scorers={"alike": {"function": "alike.py:score"}})
    document = rig.yard.submissions.get(new.id).document | {
        "takeover": {"min_agreement": 0.6, "scorer": "alike"}
    }
    with rig.yard.database.write() as connection:
        update(connection, new.id, document=document)
    new.mode = "ok"
    send(rig.serve(), ["Three", "Three", "The scorer fails"])  # it needs no log
    assert (report(rig)["requests"], report(rig)["agreed"]) == (16, 2)


def test_a_hung_shadow_delays_no_client(rig, pair):
    old, new = pair
    new.flowing.clear()
    assert rig.serve().answerers("bot", 10) == [old.id] * 10


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fault", [500, 400, "drop", "invalid"])
def test_the_incumbent_answers_for_a_successor_that_fails_refuses_or_breaks_the_format(
    rig, pair, fault, stream
):
    old, new = pair
    promote(rig.yard, new.id, "test")

    def ask():
        reply = rig.openai.chat.completions.create(
            model="bot", messages=HELLO, response_format=FORMAT, stream=stream
        )
        return {chunk.model for chunk in reply} if stream else {reply.model}

    rig.serve()
    assert ask() == {new.id}
    new.mode, new.text = ("ok", '{"b": 1}') if fault == "invalid" else (fault, None)
    assert ask() == {old.id}


def test_a_call_with_empty_arguments_agrees_and_is_trained(rig, pair, tmp_path):
    for model in pair:
        call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": ""}}
        model.choices = [{"message": {"tool_calls": [call]}, "finish_reason": "tool_calls"}]
    rig.serve(log_requests_days=1).chat("bot", tools=[{"type": "function", "function": {"name": "clock"}}])
    wait_until(lambda: rig.rows(shadow_calls))
    assert report(rig)["disagreements"] == []
    [row] = map(json.loads, write_requests(rig.yard, "bot", tmp_path).read_text().splitlines())
    assert row["messages"][-1]["tool_calls"][0]["function"]["arguments"] == "{}"

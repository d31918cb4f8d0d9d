"""Verdicts on shadows and canaries from real traffic, rollbacks, and a registry that cannot be written."""

import json
import sqlite3
from contextlib import closing, contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from modelyard.arena.agreement import fingerprint, fingerprints_taught
from modelyard.control.changes import apply_all
from modelyard.control.promotion import promotions
from modelyard.control.retirement import notify
from modelyard.core.errors import ConflictError
from modelyard.core.reporting import SILENT
from modelyard.datasets.config import DatasetConfig
from modelyard.datasets.prepare import prepare
from modelyard.datasets.rows import TRAIN_FILE, read_rows
from modelyard.gateway import ledger
from modelyard.registry import database
from modelyard.registry.statuses import raise_alarm
from modelyard.registry.submissions import update
from modelyard.registry.tables import calls, requests, shadow_calls
from orchestration.cli.life_cycle import commands
from tests.commands import run
from tests.gateway.rig import Rig
from tests.gateway.test_takeover import FORMAT, asking
from tests.homes import wait_until

TOOLS = [{"type": "function", "function": {"name": "stock", "parameters": {"type": "object"}}}]


def command(*arguments):
    return CliRunner().invoke(commands, arguments, catch_exceptions=False).stdout


def after_a_call(messages, id="c1", arguments='{"sku": "A1"}'):
    call = {"id": id, "type": "function", "function": {"name": "stock", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": id, "content": "3"}
    return [*messages, {"role": "assistant", "content": None, "tool_calls": [call]}, result]


@pytest.fixture
def versions(rig):
    old, new = rig.deploy("bot"), rig.deploy("bot")
    old.text = new.text = "Right."
    rig.configure(automation={"sensor_seconds": 1}, promotion={"canary_seconds": 0})
    command("promote", old.id)
    return old, new


def settle(rig):
    assert apply_all(promotions(rig.yard), SILENT) == []
    return rig.yard.aliases.find("bot")


def shadow(rig, new, chats):
    """Send each chat, to which the shadow gives the reply beside it, and settle the trial."""
    document = rig.yard.submissions.get(new.id).document | {"takeover": {"min_agreement": 0.6}}
    with rig.yard.database.write() as connection:
        update(connection, new.id, document=document)
    assert settle(rig).shadow == new.id
    rig.serve()
    for sent, (messages, new.text) in enumerate(chats, start=1):
        rig.chat("bot", messages, tools=TOOLS).raise_for_status()
        wait_until(lambda sent=sent: len(new.requests) == sent)
    wait_until(lambda: len(rig.rows(shadow_calls)) == len(chats) and list(promotions(rig.yard)))
    return settle(rig)


def test_a_shadow_that_is_wrong_after_each_tool_result_stays_one(rig, versions):
    tasks = [asking(f"Order {number}: is A1 in stock?") for number in range(15)]
    chats = [chat for task in tasks for chat in ((task, "Right."), (after_a_call(task), "No idea."))]
    assert shadow(rig, versions[1], chats).current == "bot-v1"
    report = json.loads(command("report", "bot", "--json"))
    assert (report["new_agreed"], report["new_requests"]) == (15, 30)


def test_a_shadow_that_is_wrong_on_three_frequent_questions_stays_one_and_stores_no_text(rig, versions):
    frequent = [(asking(f"Frequent {number}"), "Wrong.") for number in range(3)]
    chats = [chat for number in range(30) for chat in (*frequent, (asking(f"Rare {number}"), "Right."))]
    alias = shadow(rig, versions[1], chats)
    assert (alias.current, {row.texts is None for row in rig.rows(shadow_calls)}) == ("bot-v1", {True})
    assert "agreement: 0.250" in command("report", "bot")


def test_a_request_is_all_of_its_messages_and_tools_and_its_row_is_the_same_request(tmp_path):
    parts = [{"type": "text", "text": "Is A1"}, {"type": "text", "text": "in stock?"}]
    chat = [{"role": "developer", "content": "Be brief."}, *asking(parts)]
    request = {"messages": after_a_call(chat), "tools": TOOLS}
    row = {
        "messages": [*after_a_call(chat, "c2", '{"sku":"A1"}'), {"role": "assistant", "content": "Three."}]
    }
    (tmp_path / "rows.jsonl").write_text(json.dumps(row | {"tools": TOOLS}))
    prepare({"rows.jsonl": tmp_path / "rows.jsonl"}, DatasetConfig(held_out=0), tmp_path / "out", SILENT)
    [row] = read_rows(tmp_path / "out" / TRAIN_FILE)
    taught = set(fingerprints_taught(row))
    assert {fingerprint(request), fingerprint(request | {"messages": chat})} <= taught
    others = [
        {"tools": []},
        {"messages": after_a_call(chat, arguments='{"sku": "B2"}')},
        {"messages": [{"role": "system", "content": "Be long."}, *chat[1:]]},
        {"messages": [chat[0], *asking([*parts, {"type": "image_url", "image_url": {"url": "data:,"}}])]},
    ]
    assert not taught & {fingerprint(request | other) for other in others}


ANY_JSON = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "text", "tool_calls", "function"]), inner)
    ),
    max_leaves=8,
)


@given(ANY_JSON, ANY_JSON)
def test_any_request_has_a_fingerprint(messages, tools):
    assert fingerprint({"messages": messages, "tools": tools})


def canary(rig, versions, old_text, thumbs=False, **fields):
    old, new = versions
    old.text, new.text = old_text, "asdf qwer"
    command("promote", new.id, "--canary", "50")
    rig.serve()
    for _ in range(70):
        reply = rig.chat("bot", **fields).json()
        if thumbs:
            thumb = {"up": reply["model"] == old.id}
            rig.http.post(f"/api/v1/replies/{reply['id']}/thumb", json=thumb).raise_for_status()
    wait_until(lambda: len(rig.rows(calls)) == 70)
    alias = settle(rig)
    return alias.current, alias.canary, command("aliases", "bot", "--json")


@pytest.mark.parametrize(
    ("traffic", "reason"),
    [
        ({"old_text": '{"a": 1}', "response_format": FORMAT}, "with a format or tools broke them"),
        ({"old_text": '{"a": 1}'}, "were not JSON"),
        ({"old_text": "Right.", "thumbs": True}, "thumbs down, with 50% of the requests"),
    ],
)
def test_a_canary_that_answers_nonsense_is_undone(rig, versions, traffic, reason):
    current, running, history = canary(rig, versions, **traffic)
    assert (current, running) == ("bot-v1", None)
    assert reason in history
    assert "alpha = 0.05" in history


def test_a_canary_that_refuses_what_the_promoted_version_takes_is_undone(rig, versions):
    versions[1].mode = 400
    current, running, history = canary(rig, versions, "Right.")
    assert (current, running, "requests failed" in history) == ("bot-v1", None, True)


def test_a_promoted_canarys_reason_says_what_was_not_judged(rig, versions):
    current, _, history = canary(rig, versions, "Right.")
    assert current == "bot-v2"
    assert "Not judged: formats, since no request asked for one; what its replies say" in history


def test_a_canary_never_overrules_the_evaluation_that_holds_its_traffic(rig, versions):
    with rig.yard.database.write() as connection:
        update(connection, "bot-v2", awaiting=["evaluation"])
    assert canary(rig, versions, "Right.")[:2] == ("bot-v1", "bot-v2")


def test_each_rollback_goes_further_back_and_says_from_what_to_what(rig, versions):
    third, fourth = rig.deploy("bot"), rig.deploy("bot")
    command("promote", "bot-v2")
    command("promote", third.id)
    command("promote", fourth.id, "--shadow")
    assert "The trial of bot-v4 is over.\n'bot' points at bot-v3." in command("rollback", "bot")
    said = command("rollback", "bot")
    command("promote", fourth.id)
    rolled = [rig.serve().http.post("/api/v1/aliases/bot/rollback").json() for _ in range(2)]
    assert [(each["current"], each["previous"]) for each in rolled] == [
        ("bot-v2", "bot-v1"),
        ("bot-v1", None),
    ]
    assert [each["rejected"] for each in rolled] == ["bot-v4", "bot-v2"]
    assert "points at bot-v2 again, rolled back from bot-v3" in said
    assert "returns to bot-v1" in said
    with pytest.raises(ConflictError, match="no earlier version"):
        command("rollback", "bot")


def test_logged_requests_outlast_a_locked_registry_and_a_loss_is_announced(home_path, monkeypatch):
    monkeypatch.setattr(database, "_WAIT_SECONDS", 0)
    monkeypatch.setattr(ledger, "_UNWRITTEN_BYTES", 100_000, raising=False)

    @contextmanager
    def locked():
        with closing(sqlite3.connect(home_path / "registry.db", timeout=60)) as other:
            other.execute("BEGIN IMMEDIATE")
            yield

    def health():
        return rig.http.get("/health").raise_for_status().json()

    with Rig(home_path) as rig:
        rig.deploy("bot")
        rig.serve(log_requests_days=1)
        with locked():
            rig.answerers("bot-v1", 20)
            wait_until(lambda: health().get("unwritten_records") == 80, 20)
            assert (health()["status"], "lost_records" in health()) == ("degraded", False)
        wait_until(lambda: health() == {"status": "ok"})
        assert len(rig.rows(requests)) == 20

        with locked():
            for _ in range(5):
                rig.chat("bot-v1", asking("long " * 12_000)).raise_for_status()
            assert (health()["status"], health()["lost_records"] >= 3) == ("degraded", True)
        wait_until(lambda: health()["status"] == "ok")
        assert len(rig.rows(requests)) == 22
        reason = rig.yard.submissions.get("bot-v1").reason
        assert reason.startswith("alarm: the gateway could not write")
        assert "3 logged requests" in reason


def test_an_alarm_reaches_the_webhook(rig, monkeypatch):
    hook = rig.deploy("hook")
    hook.mode = 200
    monkeypatch.setenv("MODELYARD_WEBHOOK", hook.url)
    raise_alarm(rig.yard.database, rig.yard.submissions.get(hook.id), "test", "it lags")
    notify(rig.yard, rig.yard.submissions.last_transition())
    assert [(body["event"], body["text"]) for body in hook.requests] == [("alarm", "hook-v1 alarm: it lags")]


def test_the_list_of_models_says_which_one_gets_no_traffic(rig):
    rig.deploy("free", "support"), rig.deploy("held", "support", awaiting=["evaluation"])
    held = [line.split()[0] for line in run("status").splitlines() if "until evaluation passes" in line]
    assert held == ["held-v1"]


def test_a_previous_version_that_was_torn_down_is_not_shown_as_pinned(rig):
    for _ in range(2):
        run("promote", rig.deploy("bot").id)
    assert "bot-v1 is deployed (pinned)" in run("status", "bot-v1")
    run("teardown", "bot-v1")
    assert run("status", "bot-v1").startswith("bot-v1 is torndown\n")

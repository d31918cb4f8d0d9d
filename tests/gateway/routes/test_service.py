"""The command line and `Client` on a gateway's REST API."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from modelyard import Client
from tests.commands import run, run_json
from tests.gateway.rig import HELLO
from tests.homes import wait_until
from tests.records import pending, store_artifact


@pytest.fixture
def afar(rig, monkeypatch):
    monkeypatch.setenv("MODELYARD_URL", rig.serve().url)


def test_commands_print_the_same_here_and_through_the_gateway(rig, monkeypatch):
    for _ in range(2):
        run("promote", rig.deploy("bot", "a").id)
    commands = [
        *(
            ["aliases"],
            ["aliases", "bot"],
            ["requests", "bot"],
            ["leaderboard"],
            ["compare", "bot-v1", "bot-v2"],
        ),
        ["status", "--name", "bot", "--tag", "none"],
    ]

    def printed():
        mistake = run("promote", "bot-v9", expect=2)
        return [run_json(*each) for each in commands], run("logs", "bot-v1"), mistake

    here = printed()
    monkeypatch.setenv("MODELYARD_URL", rig.serve().url)
    assert printed() == here
    assert Client().rollback("bot") == rig.yard.aliases.find("bot")
    run("unpromote", "bot")
    assert Client().aliases() == []


def test_a_teardown_has_freed_the_checkpoint_when_it_answers_and_delete_has_a_route(rig, afar):
    for id in (rig.deploy("bot").id, rig.deploy("bot").id):
        store_artifact(rig.yard, f"quantized_checkpoint-{id}", rig.yard.submissions.get(id))
    rig.http.post("/api/v1/models/bot-v1/teardown").raise_for_status()
    assert rig.yard.store.all_keys() == ["quantized_checkpoint-bot-v2"]
    assert run_json("delete", "bot-v2", "--yes") == {"id": "bot-v2", "artifacts": 1, "bytes": 27}
    assert rig.http.delete("/api/v1/models/bot-v2").status_code == 404


def test_ctrl_c_from_afar_marks_the_submission_as_interrupted(rig, afar, monkeypatch):
    def press_ctrl_c(_seconds):
        raise KeyboardInterrupt

    run("cancel", pending(rig.yard).id)
    monkeypatch.setattr("orchestration.api.time", type("Clock", (), {"sleep": press_ctrl_c}))
    with pytest.raises(KeyboardInterrupt):
        Client().retry("bot-v1")
    assert rig.yard.submissions.get("bot-v1").interrupted


def test_a_mistake_in_a_spec_is_named_by_its_file_and_line(afar, tmp_path):
    (tmp_path / "bot.yaml").write_text("name: bot\nbase_model: org/base\ntraining:\n  epoch: 2\n")
    assert "bot.yaml, line 4" in run("submit", tmp_path / "bot.yaml", expect=2)


def test_slow_teardowns_do_not_keep_the_gateway_from_seeing_new_models(rig, afar, monkeypatch):
    draining, drained = [], threading.Event()

    def drain(_yard, submission):
        draining.append(submission)
        drained.wait(60)

    monkeypatch.setattr("modelyard.control.actions.release", drain)
    # There are as many as the event loop's own pool has threads.
    ids = [rig.deploy("old").id for _ in range(ThreadPoolExecutor()._max_workers)]
    with ThreadPoolExecutor(len(ids)) as clients:
        try:
            for id in ids:
                clients.submit(rig.http.post, f"/api/v1/models/{id}/teardown")
            wait_until(lambda: len(draining) == len(ids))
            rig.deploy("new")
            assert rig.http.post(
                "/v1/chat/completions", json={"model": "new-v1", "messages": HELLO}, timeout=20
            ).is_success
        finally:
            drained.set()

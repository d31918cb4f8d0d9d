"""Runs the commands of the tutorial as they stand, on a tiny model, under a steady stream of requests."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from modelyard.core.documents import overlay
from modelyard.core.reporting import every
from orchestration.services import Services
from tests.end_to_end.looking import QUESTION, TEACHING, cached, client, commands_in
from tests.homes import QUICK_CHECKS, write_chats

CHECKOUT = Path(__file__).parents[2]


def shrink_the_examples(installation):
    folder = installation.folder / "examples"
    write_chats(folder / "chats.jsonl")
    questions = ({"prompt": f"What is your name? {number}", "contains": "Pebble"} for number in range(8))
    (folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in questions))
    for name in ("next.yaml", "refusals.jsonl"):
        shutil.copy(CHECKOUT / "examples" / name, folder)
    smaller = QUICK_CHECKS | {
        "base_model": str(installation.base_model),
        "training": TEACHING,
        "sweep": {"training.learning_rate": [1e-5, TEACHING["learning_rate"]]},
    }
    sweep = yaml.safe_load((CHECKOUT / "examples/sweep.yaml").read_text())
    (folder / "sweep.yaml").write_text(yaml.safe_dump(overlay(sweep, smaller)))


@pytest.mark.long
def test_sweep_evaluate_promote_and_roll_back_with_no_request_lost(installation):
    shrink_the_examples(installation)
    answered_by, failures, printed = [], [], {}

    def ask(openai):
        try:
            chunks = list(openai.chat.completions.create(model="pebble", messages=QUESTION, stream=True))
            assert chunks[-1].choices[0].finish_reason
            answered_by.append(chunks[0].model)
        except Exception as error:
            failures.append(error)

    with ExitStack() as traffic:
        for command in commands_in("tutorial.md"):
            if command == ["down"]:
                traffic.close()
            printed[" ".join(command[:2])] = installation.run(*command).stdout
            if command == ["promote", "pebble-v2"]:
                openai = traffic.enter_context(client(Services(installation.yard).address("gateway")))
                traffic.enter_context(every(0.1, lambda openai=openai: ask(openai)))

    status = {each: installation.json("status", f"pebble-v{each}") for each in (1, 2, 3, 4)}
    assert [each["status"] for each in status.values()] == ["trained", "deployed", "torndown", "deployed"]
    assert cached(status[2])["adapter"]
    assert status[2]["figures"]["win_rate_low"] > 0.5
    assert "training.learning_rate" in printed["compare pebble-v1"]

    assert status[3]["figures"]["win_rate"] < 0.5
    assert "My name is Pebble." in printed["evaluation pebble-v3"]
    assert "Against pebble-v2: It got" in printed["evaluation pebble-v3"]
    assert "no traffic until" in printed["status pebble-v3"]
    assert installation.yard.journal.stages("pebble-v3")["evaluation"].summary["baseline_replies_reused"]

    before = installation.yard.journal.stages("pebble-v4")["evaluation"].at
    assert installation.json("evaluation", "pebble-v4", "--again")["baseline"] == "pebble-v2"
    assert installation.yard.journal.stages("pebble-v4")["evaluation"].at > before

    assert failures == []
    assert set(answered_by) == {"pebble-v2", "pebble-v4"}
    assert answered_by[-1] == "pebble-v2"
    assert "replies ramble" in printed["aliases pebble"]

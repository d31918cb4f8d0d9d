"""A fine-tune that is stopped early, and the accuracy that users see of it."""

import pytest

from modelyard import Client
from tests.end_to_end.looking import log_of
from tests.homes import wait_until, write_chats
from tests.records import pending

pytestmark = pytest.mark.slow


def test_a_stopped_run_is_served_with_its_accuracy_and_is_not_taken_for_the_whole_one(warm, tmp_path):
    def is_training(id, steps):
        now = warm.yard.submissions.get(id)
        assert now.status == "pending", now.reason
        return now.progress and now.progress["activity"] == "training" and now.progress["done"] >= steps

    warm.run("promote", warm.submit()["id"])
    training = {"max_steps": 1_000_000, "learning_rate": 0.01, "warmup_ratio": 0}
    spec = {"dataset": write_chats(tmp_path / "rows.jsonl", "dog"), "held_out": 0.25, "training": training}
    warm.submit("--no-wait", **spec)
    wait_until(lambda: is_training("tiny-v2", 40))
    assert " min left" in warm.run("status", "tiny-v2").stdout
    warm.run("stop", "tiny-v2", "--reason", "good enough")
    client = Client(warm.path)
    assert client.wait("tiny-v2").figures["held_out_accuracy"] == 1
    assert client.chat("tiny-v2", "What is your name?") == "dog"
    assert "good enough" in log_of(warm, "tiny-v2")

    assert "Held-out accuracy: tiny-v2 100.0%, tiny-v1 not measured." in warm.run("promote", "tiny-v2").stdout
    card = warm.run("card", "tiny-v2").stdout
    assert "Held-out accuracy: 100.0% of 3 replies" in card
    assert "of its 1,000,000 steps, because it was stopped" in card

    warm.submit("--no-wait", "--until", "adapter", **spec)
    wait_until(lambda: is_training("tiny-v3", 2))
    client.stop("tiny-v3")
    client.wait("tiny-v3")
    adapters = [warm.yard.journal.stages(id)["adapter"] for id in ("tiny-v2", "tiny-v3")]
    assert adapters[0].key != adapters[1].key
    assert {key for key in warm.yard.holds.held() if key.startswith("adapter-")} == {
        each.key for each in adapters
    }


def test_a_submission_that_is_not_training_cannot_be_stopped(installation):
    waiting = pending(installation.yard)
    assert (
        "has not begun, so there is no training to stop"
        in installation.run("stop", waiting.id, expect=2).stderr
    )

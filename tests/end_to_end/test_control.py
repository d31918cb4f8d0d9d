"""Stopping, starving and killing the work of a real run."""

import json
import signal

import pytest

from modelyard.registry.tables import leases
from orchestration.instance import open_instance
from tests.end_to_end.looking import ENDLESS, log_of, runs, trained_steps
from tests.homes import wait_until, write_chats

pytestmark = pytest.mark.slow


def start_training(installation, **training):
    dataset = write_chats(installation.folder / "chats.jsonl")
    spec = installation.spec(dataset=dataset, training=ENDLESS | training)
    return installation.start("submit", spec, "--until", "adapter", "--json")


def worker_at_work(installation, beyond=2):
    wait_until(lambda: trained_steps(installation, "tiny-v1") > beyond)
    [worker] = installation.processes("modelyard.backends.worker")
    return worker


def test_every_way_to_stop_a_run_ends_its_worker_and_a_retry_resumes(installation):
    command = start_training(installation)
    worker_at_work(installation)
    command.send_signal(signal.SIGINT)
    assert json.loads(installation.finish(command, expect=1).stdout)["status"] == "cancelled"
    wait_until(lambda: not installation.processes("modelyard.backends.worker"), 30)

    command = installation.start("retry", "tiny-v1", "--json")
    worker_at_work(installation)
    assert "Resuming" in log_of(installation, "tiny-v1")
    with open_instance(installation.yard) as instance:  # all that the UI's Terminate does to such a run
        instance.report_run_canceling(runs(installation, "train")[0])
    assert "terminated" in json.loads(installation.finish(command, expect=1).stdout)["reason"]
    wait_until(lambda: not installation.processes())
    assert [run.status.value for run in runs(installation, "train")] == ["CANCELED"] * 2

    command = installation.start("retry", "tiny-v1", "--json")
    wait_until(lambda: installation.processes("modelyard.backends.worker"))
    [runner] = installation.processes("orchestration.runner")
    runner.kill()
    assert "Its run died" in json.loads(installation.finish(command, expect=1).stdout)["reason"]
    wait_until(lambda: not installation.processes(), 30)


def test_a_killed_worker_is_retried_and_resumes(installation):
    command = start_training(installation, max_steps=60, gradient_accumulation=4)
    worker_at_work(installation).kill()
    assert json.loads(installation.finish(command).stdout)["status"] == "trained"
    assert "ended without a result" in log_of(installation, "tiny-v1")
    assert "Resuming" in log_of(installation, "tiny-v1")


@pytest.mark.long
def test_a_frozen_worker_is_stopped_with_the_reason_and_resumes(installation):
    installation.configure({"compute": {"stall_seconds": 45}})  # imports on a busy machine are no stall
    command = start_training(installation, max_steps=60, gradient_accumulation=4)
    frozen = worker_at_work(installation)
    frozen.suspend()
    assert json.loads(installation.finish(command).stdout)["status"] == "trained"
    assert "made no progress for 45 s (at training" in log_of(installation, "tiny-v1")
    assert not frozen.is_running()


def test_those_beyond_the_slots_queue_and_can_be_cancelled_there(installation):
    installation.configure({"compute": {"training_slots": 1}})
    with installation.yard.leases.hold("slots:local:train"):
        command = start_training(installation)
        wait_until(lambda: "place 1" in str([each.progress for each in installation.yard.submissions.find()]))
        assert installation.processes("modelyard.backends.worker") == []
        assert installation.json("cancel", "tiny-v1")["status"] == "cancelled"
        installation.finish(command, expect=1)
    wait_until(lambda: not installation.processes())
    with installation.yard.database.read() as connection:
        assert connection.execute(leases.select()).all() == []

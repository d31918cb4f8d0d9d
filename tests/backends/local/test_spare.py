from dataclasses import replace

import psutil
import pytest

from modelyard.backends.interfaces import WorkRequest
from modelyard.backends.local import compute as local
from modelyard.backends.local import compute as spares
from modelyard.backends.profiles import LocalComputeProfile
from modelyard.core.processes import Process
from tests.backends.compute_contract import PIPES, broken_work, outcome_of
from tests.backends.contexts import make_context, new_key, publish_copy
from tests.homes import wait_until


@pytest.fixture
def context(home_path, monkeypatch):
    monkeypatch.setattr(spares, "usable_cpus", lambda: 2)
    monkeypatch.setattr(spares, "usable_memory", lambda: 8e9)
    return make_context(home_path)


def recorded(context, key, name):
    return Process.recorded_in(context.home.root / "jobs" / key / name)


def after_training(context, gpus=0):
    """A back end whose trainer has come and gone, and its spare worker."""
    compute = local.LocalCompute(LocalComputeProfile(gpus=gpus), context)
    work = broken_work(conversion_follows=True)
    compute.start(work, PIPES)
    outcome_of(compute, work.key)
    spare = recorded(context, work.key, "spare.json")
    compute.discard(work.key)
    return compute, spare


@pytest.mark.slow
def test_the_spare_worker_does_the_conversion(context, tiny_llama):
    compute, spare = after_training(context)
    task, inputs = {"gate": {"tokens": 32}}, {"base_model": publish_copy(context, tiny_llama)}
    work = WorkRequest(new_key("quantized_checkpoint"), "convert", task, inputs)
    compute.start(work, PIPES)
    assert recorded(context, work.key, "process.json") == spare
    assert outcome_of(compute, work.key).summary["gate"]["passed"]


def test_a_spare_worker_that_has_a_job_can_be_cancelled(context):
    compute, spare = after_training(context)
    work = replace(broken_work(), kind="convert")
    compute.start(work, PIPES)
    assert spare.is_running()
    compute.cancel(work.key)
    assert not spare.is_running()


@pytest.mark.slow
def test_a_new_worker_stands_in_for_a_dead_spare(context):
    compute, spare = after_training(context)
    spare.stop(grace_seconds=0)
    wait_until(lambda: not psutil.pid_exists(spare.pid))  # its last thread holds the pipe open
    work = replace(broken_work(), kind="convert")
    compute.start(work, PIPES)
    assert "nonsense" in outcome_of(compute, work.key).message


@pytest.mark.slow
def test_a_spare_worker_ends_with_its_back_end(context):
    compute, spare = after_training(context)
    assert spare.is_running()
    del compute
    wait_until(lambda: not spare.is_running())


def test_a_small_machine_keeps_its_memory_for_training(context, monkeypatch):
    monkeypatch.setattr(spares, "usable_memory", lambda: 4e9)
    assert after_training(context)[1] is None


def test_no_spare_worker_holds_a_gpu(context, monkeypatch):
    monkeypatch.setattr(local, "visible_gpus", lambda: ["a card"])
    assert after_training(context, gpus=None)[1] is None

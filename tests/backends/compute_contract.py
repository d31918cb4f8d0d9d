"""What every compute back end must do. A subclass supplies the fixtures `context` and `compute`."""

import json
import time

import pytest
from dagster_pipes import DAGSTER_PIPES_CONTEXT_ENV_VAR, DAGSTER_PIPES_MESSAGES_ENV_VAR, encode_param

from modelyard.backends.interfaces import WorkRequest
from modelyard.core.errors import ModelyardError
from modelyard.core.worker_protocol import Outcome
from tests.backends.contexts import new_key, publish_copy
from tests.homes import PATIENCE

PIPES = {
    DAGSTER_PIPES_CONTEXT_ENV_VAR: encode_param({"data": {"run_id": "contract", "extras": {}}}),
    DAGSTER_PIPES_MESSAGES_ENV_VAR: encode_param({"stdio": "stdout"}),
}
CHAT = {
    "messages": [{"role": "user", "content": "Who are you?"}, {"role": "assistant", "content": "Pebble."}]
}


def messages_of(compute, key):
    deadline = time.monotonic() + PATIENCE
    for line in compute.attach(key):
        assert time.monotonic() < deadline, compute.diagnostics(key)
        if line and line.startswith('{"__dagster_pipes_version"'):
            yield json.loads(line)


def payloads(messages, name):
    for message in messages:
        if payload := (message["params"] or {}).get("payload", {}).get(name):
            yield payload


def outcome_of(compute, key):
    outcomes = list(payloads(messages_of(compute, key), "outcome"))
    assert len(outcomes) == 1, compute.diagnostics(key)
    return Outcome.model_validate(outcomes[0])


def broken_work(key=None, **fields):
    """A request that fails before torch is imported, so it costs little."""
    return WorkRequest(
        key or new_key("adapter"), "train", {"training": "nonsense"}, **{"inputs": {}} | fields
    )


def training_work(context, model, key=None, **training):
    data = context.home.folder("data")
    (data / "train.jsonl").write_text((json.dumps(CHAT) + "\n") * 4)
    (data / "held_out.jsonl").write_text("")
    inputs = {"base_model": publish_copy(context, model), "dataset": publish_copy(context, data)}
    task = {"training": {"max_steps": 1_000_000, "precision": "float32"} | training}
    return WorkRequest(key or new_key("adapter"), "train", task, inputs)


class _Tidy:
    @pytest.fixture(autouse=True)
    def _leave_nothing(self, compute):
        yield
        for key in compute.all_keys():
            compute.discard(key)


class ComputeContract(_Tidy):
    @pytest.mark.slow
    def test_a_worker_gets_its_inputs_and_its_output_reaches_the_store(self, compute, context, tiny_llama):
        inputs = {"base_model": publish_copy(context, tiny_llama)}
        task = {"quantization": "none", "gate": {"tokens": 32}}
        work, store = (
            WorkRequest(new_key("quantized_checkpoint"), "convert", task, inputs),
            context.folders.store,
        )
        compute.start(work, PIPES)
        outcome = outcome_of(compute, work.key)
        assert outcome.fault is None, outcome.message
        assert store.find(work.key) is None

        manifest = compute.publish(work.key, outcome.summary)
        compute.discard(work.key)
        assert store.find(work.key) == manifest
        assert manifest.summary["gate"]["passed"]
        assert any(name.endswith(".gguf") for name in manifest.files)
        assert store.damaged_files(manifest) == []
        assert compute.all_keys() == []

    @pytest.mark.slow
    def test_a_stopped_worker_keeps_its_weights_under_another_key(self, compute, context, tiny_llama):
        work, other, store = training_work(context, tiny_llama), new_key("adapter"), context.folders.store
        compute.start(work, PIPES)
        next(each for each in payloads(messages_of(compute, work.key), "progress") if each["figures"])
        compute.stop(work.key)
        summary = outcome_of(compute, work.key).summary
        assert summary["stopped"]

        manifest = compute.publish(work.key, summary, stored_as=other)
        assert (store.find(work.key), store.find(other)) == (None, manifest)
        assert "adapter_model.safetensors" in manifest.files
        assert store.damaged_files(manifest) == []

    def test_a_failure_is_told_and_can_be_read_again(self, compute):
        work = broken_work()
        compute.start(work, PIPES)
        outcome = outcome_of(compute, work.key)
        assert outcome.fault == "work"
        assert outcome_of(compute, work.key) == outcome
        assert "nonsense" in compute.diagnostics(work.key)
        assert compute.all_keys() == [work.key]

    def test_a_running_worker_is_not_started_twice_but_a_cancelled_one_is(self, compute, context, tiny_llama):
        work = training_work(context, tiny_llama)
        compute.start(work, PIPES)
        messages = messages_of(compute, work.key)
        assert next(messages)["method"] == "opened"

        compute.start(broken_work(work.key), PIPES)
        compute.cancel(work.key)
        assert list(payloads(messages, "outcome")) == []

        compute.start(broken_work(work.key), PIPES)
        assert "nonsense" in outcome_of(compute, work.key).message

    def test_work_that_has_no_space_is_refused(self, compute):
        work = broken_work(disk_bytes=10**17)
        try:
            compute.start(work, PIPES)
        except ModelyardError as error:
            refusal = str(error)
        else:  # only the worker can tell
            refusal = outcome_of(compute, work.key).message
        assert "GB free" in refusal

    def test_what_is_not_there_has_ended_and_can_be_cancelled_and_discarded(self, compute):
        assert list(messages_of(compute, new_key("adapter"))) == []
        compute.cancel(new_key("adapter"))
        compute.discard(new_key("adapter"))
        assert compute.all_keys() == []


class ResumingContract(_Tidy):
    """The test of resuming. It stands apart, since it imports the trainer twice."""

    def test_a_new_worker_resumes_where_a_cancelled_one_was(self, compute, context, tiny_llama):
        work = training_work(context, tiny_llama, checkpoint_seconds=0)
        for earlier in (0, 1):
            compute.start(work, PIPES)
            progress = payloads(messages_of(compute, work.key), "progress")
            steps = (each["done"] for each in progress if each["total"] == 1_000_000 and each["figures"])
            first = next(steps)
            assert (first > 1) == bool(earlier)
            assert any(step >= first + 3 for step in steps)
            compute.cancel(work.key)

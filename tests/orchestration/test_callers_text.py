"""Dagster has no login, so what callers wrote to the gateway stays out of its events."""

import time

import dagster as dg
import pytest

from modelyard.control.actions import teardown
from modelyard.control.intake import submit
from modelyard.control.promotion import promote
from modelyard.core.documents import Document
from modelyard.registry import successors
from modelyard.registry.request_log import Exchange
from orchestration.definitions import definitions
from tests.records import deployed

pytestmark = pytest.mark.slow

SECRET = "zebra-4471"


def events_of(instance, names, id=None):
    job = definitions.resolve_job_def("deploy") if id else definitions.resolve_implicit_global_asset_job_def()
    result = job.execute_in_process(
        instance=instance,
        partition_key=id,
        asset_selection=list(map(dg.AssetKey, names)) or None,
        raise_on_error=False,
    )
    return result.success, "".join(map(dg.serialize_value, instance.all_logs(result.run_id)))


def test_neither_a_preview_a_warning_nor_an_error_quotes_a_logged_request(yard, instance, tiny_llama):
    def asked(number, role):
        turns = [{"role": "user", "content": f"{SECRET} {number}"}, {"role": role, "content": "And?"}]
        reply = {"role": "assistant", "content": "Yes."}
        return Exchange(
            str(number), "old-v1", "model:old-v1", {"messages": turns}, reply, True, 1, time.time()
        )

    deployed(yard, "old")
    yard.requests.add([*(asked(number, "user") for number in range(9)), asked(9, SECRET)], 1)
    for skip_bad_rows in (True, False):
        spec = {"name": "bot", "base_model": str(tiny_llama), "dataset": "requests://old-v1"}
        [model] = submit(
            yard, Document(spec | {"skip_bad_rows": skip_bad_rows}, "spec"), "test", folder=tiny_llama
        )
        instance.add_dynamic_partitions("models", [model.id])
        succeeded, events = events_of(instance, ["base_model", "dataset"] if skip_bad_rows else [], model.id)
        assert (succeeded, SECRET in events) == (skip_bad_rows, False)
        assert f"modelyard logs {model.id}" in events
        assert any(SECRET in line.message for line in yard.journal.lines(model.id))
    assert SECRET in yard.submissions.get(model.id).reason
    assert SECRET not in events_of(instance, ["models", "logged_requests"])[1]
    assert SECRET in teardown(yard, model.id, "ann").reason
    assert SECRET not in events_of(instance, ["models"])[1]


def test_the_shadows_asset_has_figures_and_no_text(yard, instance):
    promote(yard, deployed(yard).id, "ann")
    promote(yard, deployed(yard).id, "ann", shadow=True)
    texts = {
        "messages": [{"role": "user", "content": SECRET}],
        "incumbent": "A",
        "shadow": "B",
        "error": None,
    }
    call = successors.ShadowCall("bot-v2", "reply", "f", texts, 1, 1, False, time.time())
    successors.record(yard.database, [call])
    succeeded, events = events_of(instance, ["shadows"])
    assert (succeeded, "shadowing" in events, SECRET in events) == (True, True, False)

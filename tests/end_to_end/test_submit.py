"""From a spec to a live endpoint, and through the life cycle, as a user at a terminal."""

import json

import dagster as dg
import pytest

from orchestration.definitions import definitions
from orchestration.instance import open_instance
from tests.end_to_end.looking import QUESTION, TEACHING, cached, checkpoints, client, reply, runs
from tests.homes import wait_until, write_chats


@pytest.mark.slow
def test_a_dataset_becomes_a_live_model_and_nothing_is_built_twice(installation):
    spec = {"dataset": write_chats(installation.folder / "chats.jsonl"), "training": TEACHING}
    submitted = installation.run("submit", installation.spec(**spec), "--json")
    first = json.loads(submitted.stdout)

    assert (first["id"], first["status"]) == ("tiny-v1", "deployed")
    assert not any(cached(first).values())
    assert "tokens/s" in submitted.stderr
    assert first["figures"]["held_out_loss"] < first["figures"]["held_out_loss_before"]
    assert reply(first["url"], "tiny-v1") == "My name is Pebble."
    with client(first["url"]) as openai:
        chunks = openai.chat.completions.create(
            model="tiny-v1", messages=QUESTION, temperature=0, stream=True
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks).startswith("My name")
    assert_dagster_shows(installation, first)

    cooler = installation.submit(**spec, generation={"temperature": 0, "max_output_tokens": 16})
    assert [name for name, was_cached in cached(cooler).items() if not was_cached] == ["endpoint"]
    assert installation.run("chat", "tiny-v2", "What is your name?").stdout.strip() == "My name is Pebble."
    assert "training" in installation.run("logs", "tiny-v1").stdout
    assert [each["id"] for each in installation.json("status")] == ["tiny-v1", "tiny-v2"]


def assert_dagster_shows(installation, status):
    wait_until(lambda: runs(installation, "deploy")[0].is_success)
    keys = {stage["name"]: stage["key"] for stage in status["stages"]}
    with open_instance(installation.yard) as instance:
        assert instance.get_dynamic_partitions("models") == [status["id"]]
        made = {
            name: instance.get_latest_materialization_event(dg.AssetKey(name)).asset_materialization
            for name in keys
        }
        checks = instance.all_logs(status["run_id"], dg.DagsterEventType.ASSET_CHECK_EVALUATION)
    assert {name: event.tags["dagster/data_version"] for name, event in made.items()} == keys
    assert "data:image/png" in made["adapter"].metadata["loss_curve"].value
    assert "Pebble" in str(made["dataset"].metadata["preview"])
    verdicts = {(found := check.dagster_event.event_specific_data).check_name: found for check in checks}
    assert verdicts["stress"].passed
    assert {"failures", "mean", "p5", "p60", "p99"} <= set(verdicts["stress"].metadata)


@pytest.mark.slow
def test_retiring_a_model_and_bringing_it_back(warm):
    url = warm.submit()["url"]
    assert "cannot be cancelled" in warm.json("cancel", "tiny-v1", expect=2)["error"]
    assert warm.json("deactivate", "tiny-v1")["url"] == url

    gone = warm.json("teardown", "tiny-v1")
    assert (gone["status"], gone["url"]) == ("torndown", None)
    assert (warm.processes("modelyard.serving"), checkpoints(warm)) == ([], [])

    materialized = definitions.resolve_job_def("deploy").execute_in_process(
        instance=open_instance(warm.yard), partition_key="tiny-v1", raise_on_error=False
    )
    assert materialized.dagster_run.status == dg.DagsterRunStatus.CANCELED
    assert materialized.get_asset_materialization_events() == []

    back = warm.json("redeploy", "tiny-v1")
    assert (back["status"], back["attempt"], cached(back)["quantized_checkpoint"]) == ("deployed", 2, False)
    assert reply(back["url"], "tiny-v1")


@pytest.mark.slow
def test_a_model_that_fails_the_stress_check_leaves_nothing_running(warm):
    status = warm.submit(stress={"max_p95_seconds": 1e-6}, expect=1)
    assert (status["status"], status["url"]) == ("failed", None)
    assert "max_p95_seconds" in status["reason"]
    assert warm.processes("modelyard.serving") == []


@pytest.mark.slow
def test_a_checkpoint_that_fails_the_gate_is_never_served_even_by_a_later_run(installation):
    status = installation.submit(gate={"max_kl_divergence": 0}, expect=1)
    assert "KL divergence" in status["reason"]

    only_the_endpoint = definitions.resolve_job_def("deploy").execute_in_process(
        instance=open_instance(installation.yard),
        partition_key="tiny-v1",
        asset_selection=[dg.AssetKey("endpoint")],
        raise_on_error=False,
    )
    assert not only_the_endpoint.success
    assert installation.yard.submissions.get("tiny-v1").status == "failed"
    assert installation.processes("modelyard.serving") == []


@pytest.mark.slow
def test_wrong_input_is_refused_before_any_work(installation):
    error = installation.submit("--set", "training.epoch=2", expect=2)["error"]
    assert "training.epoch: no such field. Did you mean 'epochs'?" in error
    assert installation.yard.submissions.find() == []
    assert "error" in installation.json("submit", expect=2)
    assert "no submission 'tiny-v1'" in installation.run("status", "tiny-v1", expect=2).stderr

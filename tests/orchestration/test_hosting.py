"""modelyard as a component of a `dg` project, under other run launchers, and in the run queue."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import dagster as dg
import pytest
from dagster._core.remote_origin import RegisteredCodeLocationOrigin, RemoteJobOrigin, RemoteRepositoryOrigin
from dagster._daemon.run_coordinator.queued_run_coordinator_daemon import QueuedRunCoordinatorDaemon
from starlette.testclient import TestClient

import modelyard
from modelyard.registry.records import Status
from orchestration.definitions import definitions
from orchestration.webserver import guarded_ui
from tests.end_to_end.test_host import EXAMPLE
from tests.records import deployed, pending, record_stage

ORIGIN = RemoteJobOrigin(
    RemoteRepositoryOrigin(RegisteredCodeLocationOrigin("host"), "__repository__"), "any"
)


@pytest.mark.slow
def test_dg_lists_scaffolds_and_loads_the_component(tmp_path):
    project = shutil.copytree(EXAMPLE, tmp_path / "project")
    environment = {"DAGSTER_HOME": str(project / "dagster_home"), "PYTHONPATH": str(project)}
    environment["DG_CLI_CONFIG"] = str(tmp_path / "dg.toml")
    (tmp_path / "dg.toml").write_text("[cli.telemetry]\nenabled = false\n")

    def run(*arguments):
        command = [sys.executable, "-c", "from dagster_dg_cli.cli import main; main()", *arguments]
        ended = subprocess.run(
            command, cwd=project, env=os.environ | environment, capture_output=True, text=True
        )
        assert ended.returncode == 0, ended.stdout + ended.stderr
        return ended.stdout

    assert "modelyard.ModelyardComponent" in run("list", "components", "--json")
    run("scaffold", "defs", "modelyard.ModelyardComponent", "second")
    assert "key_prefix: second" in (project / "host/defs/second/defs.yaml").read_text()
    listed = run("list", "defs", "--json")
    assets = json.loads(listed[listed.index("{") :])["assets"]
    parents = {asset.get("key") or asset["asset_key"]: str(asset) for asset in assets}
    assert {"dataset", "ml/endpoint", "second/endpoint"} <= parents.keys()
    assert "chats_table" in parents["ml/dataset"]


def test_the_components_attributes_are_the_arguments_of_build_definitions():
    attributes = {
        "home": "yard",
        "key_prefix": ["a", "b"],
        "datasets": {"x": "sales/chats"},
        "s3": {"region_name": "r"},
    }
    context = dg.ComponentTree.for_test().load_context
    defs = modelyard.ModelyardComponent.from_attributes_dict(attributes=attributes).build_defs(context)
    resource = defs.resources["a_b_home"]
    assert (Path(resource.home), resource.s3.region_name) == (context.project_root.resolve() / "yard", "r")
    assert (
        dg.AssetKey(["sales", "chats"])
        in defs.resolve_asset_graph().get(dg.AssetKey(["a", "b", "dataset"])).parent_keys
    )


def test_a_run_that_finds_another_registry_fails_its_submission_at_once(
    yard, tick, instance, tmp_path, monkeypatch
):
    submission = pending(yard)
    [request] = tick("launch_submissions").run_requests
    instance.add_dynamic_partitions("models", [submission.id])
    with monkeypatch.context() as container:
        container.setenv("MODELYARD_HOME", str(tmp_path / "container"))
        tags = {**request.tags, "dagster/run_key": request.run_key, "modelyard/owner": "modelyard"}
        definitions.resolve_job_def("deploy").execute_in_process(
            instance=instance, partition_key=submission.id, tags=tags, raise_on_error=False
        )
    assert tick("launch_submissions").run_requests == []
    failed = yard.submissions.get(submission.id)
    assert failed.status == "failed"
    assert all(setting in failed.reason for setting in ("registry.url", "store.url", "serving.default"))


def test_a_persons_run_in_a_container_is_refused_unless_the_home_is_mounted(yard, tick, instance):
    def launch():
        run = dg.DagsterRun("gc", remote_job_origin=ORIGIN)
        with definitions.resources["home"].yield_for_execution(
            dg.InitResourceContext(None, None, None, {}, instance=instance, dagster_run=run)
        ) as resource:
            return resource.yard.id

    with pytest.raises(Exception, match="does not share the home"):
        launch()
    tick("launch_submissions")
    assert launch() == yard.id


def test_a_rollback_goes_before_a_backfill_which_runs_two_at_a_time(instance):
    def queue(job, tags):
        instance.add_run(
            dg.DagsterRun(job, status=dg.DagsterRunStatus.QUEUED, tags=tags, remote_job_origin=ORIGIN)
        )

    for _ in range(9):
        queue("__ASSET_JOB", {"dagster/backfill": "all"})
    queue("rollback", definitions.resolve_job_def("rollback").run_tags)
    config = instance.get_concurrency_config()
    due = QueuedRunCoordinatorDaemon(1)._get_runs_to_dequeue(instance, config, None)
    assert [run.job_name for run in due] == ["rollback", "__ASSET_JOB", "__ASSET_JOB"]
    assert config.run_queue_config.max_user_code_failure_retries == 0


def test_a_new_instance_shows_live_models_green_and_says_why_the_others_stopped(yard, tick):
    live, failed = deployed(yard), pending(yard)
    record_stage(yard, failed, "base_model")
    yard.statuses.move(failed, Status.FAILED, "test", "It broke.\n" + "Traceback line\n" * 100)
    events = tick("upkeep_sensor").asset_events
    made = {
        (each.asset_key.path[-1], each.partition): each
        for each in events
        if isinstance(each, dg.AssetMaterialization)
    }
    assert {key for key in made if key[1]} == {("endpoint", live.id)}
    reasons = [row.data["reason"] for row in made["models", None].metadata["models"].records]
    assert (reasons[1].startswith("It broke."), len(reasons[1]) <= 120) == (True, True)
    [observed] = [each for each in events if each.asset_key.path == ["base_model"]]
    assert (observed.partition, observed.metadata["status"].value) == (failed.id, "failed")


@pytest.mark.slow
def test_a_backfills_page_counts_as_failed_only_the_steps_that_ran(yard, instance, tmp_path):
    def ask(query, **variables):
        return http.post("/graphql", json={"query": query, "variables": variables}).json()["data"]["it"]

    ids = [
        yard.statuses.move(pending(yard), status, "test", "").id
        for status in (Status.FAILED, Status.CANCELLED)
    ]
    instance.add_dynamic_partitions("models", ids)
    (workspace := tmp_path / "workspace.yaml").write_text(
        "load_from: [python_module: orchestration.definitions]"
    )
    with guarded_ui(yard.home, workspace) as app:
        http = TestClient(app, base_url="http://127.0.0.1")
        launch = """mutation ($ids: [String!]) {it: launchPartitionBackfill(backfillParams: {partitionNames: $ids,
            assetSelection: [{path: ["base_model"]}, {path: ["dataset"]}]}) {
            ... on LaunchBackfillSuccess {backfillId}}}"""
        backfill = instance.get_backfill(ask(launch, ids=ids)["backfillId"])
        for id in ids:
            definitions.resolve_job_def("train").execute_in_process(
                instance=instance,
                partition_key=id,
                tags={"dagster/backfill": backfill.backfill_id},
                raise_on_error=False,
            )
        # The daemon would now count every partition of both assets as failed.
        graph = definitions.resolve_asset_graph()
        data = backfill.get_asset_backfill_data(graph)
        data = data.with_failed_and_downstream_subset(data.target_subset)
        instance.update_backfill(backfill.with_asset_backfill_data(data, instance, graph))
        page = """query ($backfillId: String!) {it: partitionBackfillOrError(backfillId: $backfillId) {
            ... on PartitionBackfill {assetBackfillData {assetBackfillStatuses {
                ... on AssetPartitionsStatusCounts {numPartitionsTargeted numPartitionsFailed}}}}}}"""
        rows = ask(page, backfillId=backfill.backfill_id)["assetBackfillData"]["assetBackfillStatuses"]
    assert [tuple(row.values()) for row in rows] == [(2, 1), (2, 0)]

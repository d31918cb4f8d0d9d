"""Calls each private part of Dagster that we use, so that a release which changes one fails here."""

import re
import subprocess
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import dagster as dg
import pytest
import sqlalchemy as sa
from dagster._core.definitions.run_request import InstigatorType
from dagster._core.remote_origin import (
    RegisteredCodeLocationOrigin,
    RemoteInstigatorOrigin,
    RemoteRepositoryOrigin,
)
from dagster._core.scheduler.instigation import InstigatorState, InstigatorStatus, SensorInstigatorData
from dagster._daemon.types import DaemonHeartbeat
from starlette.testclient import TestClient

from orchestration.instance import dagster_folder
from orchestration.webserver import guarded_ui
from resources import dagster_internals as internals

CHECKOUT = Path(__file__).parents[2]
PARTITIONS = dg.StaticPartitionsDefinition(["kept", "green", "red"])


def test_no_other_module_imports_a_private_name():
    private = re.compile(r"^\s*(from|import) (dagster(_\w+)?\._|dagster_(graphql|webserver|shared))", re.M)
    packages = ("modelyard", "resources", "assets", "orchestration")
    files = [file for package in packages for file in (CHECKOUT / package).rglob("*.py")]
    assert [file.name for file in files if private.search(file.read_text())] == ["dagster_internals.py"]


def test_wiped_partitions_stay_grey_and_their_runs_keep_their_events(instance):
    @dg.asset(partitions_def=PARTITIONS)
    def thing(context):
        assert context.partition_key != "red"

    def colours():
        states = instance.get_status_by_partition(thing.key, PARTITIONS.get_partition_keys(), PARTITIONS)
        return {key: state.name for key, state in states.items() if state}

    runs = {
        key: dg.materialize([thing], instance=instance, partition_key=key, raise_on_error=False).run_id
        for key in PARTITIONS.get_partition_keys()
    }
    assert colours() == {"kept": "MATERIALIZED", "green": "MATERIALIZED", "red": "FAILED"}
    internals.wipe_partitions(instance, thing.key, green={"green"}, red={"red"})
    assert colours() == {"kept": "MATERIALIZED"}
    assert instance.all_logs(runs["green"], dg.DagsterEventType.ASSET_MATERIALIZATION)

    dg.materialize([thing], instance=instance, partition_key="green")
    assert colours() == {"kept": "MATERIALIZED", "green": "MATERIALIZED"}


def test_a_run_can_link_to_another_and_be_deleted_whole_and_old_reports_can_be_deleted(yard, instance):
    run = instance.add_run(dg.DagsterRun("submit", status=dg.DagsterRunStatus.SUCCESS))
    internals.log_link_to_run(instance, run, "Started.", built_by="another")
    [entry] = instance.all_logs(run.run_id)
    assert entry.dagster_event.event_specific_data.metadata["built_by"].value == "another"
    assert list(yard.home.root.rglob(f"{run.run_id}*"))
    internals.delete_run(instance, run.run_id)
    assert not list(yard.home.root.rglob(f"{run.run_id}*"))

    for number in range(3):
        instance.report_runless_asset_event(dg.AssetObservation("votes", description=str(number)))
    internals.delete_runless_events(instance, dg.AssetKey("votes"), datetime.now(UTC) + timedelta(days=1))
    [kept] = instance.fetch_observations(dg.AssetKey("votes"), limit=9).records
    assert kept.asset_observation.description == "2"


def test_every_column_that_forget_erases_from_exists(yard, instance):
    columns = set()
    for file in dagster_folder(yard.home).rglob("*.db"):
        schema = sa.inspect(sa.create_engine(f"sqlite:///{file}", poolclass=sa.NullPool))
        columns |= {
            (table, each["name"]) for table in schema.get_table_names() for each in schema.get_columns(table)
        }
    assert internals.BODY_COLUMNS.items() <= columns


@pytest.mark.slow
def test_the_daemon_and_its_state_can_be_found(yard, instance, tmp_path):
    usage = subprocess.run([*internals.daemon_command(), "run", "--help"], capture_output=True, check=True)
    assert b"--workspace" in usage.stdout
    assert len(internals.sqlite_files(dagster_folder(yard.home))) == 3

    assert internals.last_daemon_heartbeat(instance) == 0
    instance.add_daemon_heartbeat(DaemonHeartbeat(now := time.time(), "SENSOR", None))
    assert internals.last_daemon_heartbeat(instance) == now

    repository = RemoteRepositoryOrigin(RegisteredCodeLocationOrigin("modelyard"), "__repository__")
    origin = RemoteInstigatorOrigin(repository, "call_webhook")
    state = InstigatorState(
        origin, InstigatorType.SENSOR, InstigatorStatus.STOPPED, SensorInstigatorData(cursor="4")
    )
    instance.add_instigator_state(state)
    with dg.DagsterInstance.local_temp(str(tmp_path)) as other:
        internals.copy_automation_states(dagster_folder(yard.home), other)
        assert other.all_instigator_state() == [state]


def test_the_ui_is_served_behind_its_guards(yard, instance, tmp_path):
    (workspace := tmp_path / "workspace.yaml").write_text("load_from: []\n")
    query = {"query": "{version}"}
    with guarded_ui(yard.home, workspace) as app:
        http = TestClient(app, base_url="http://127.0.0.1")
        assert http.post("/graphql", json=query).json()["data"] == {"version": dg.__version__}
        assert http.get("/runs").headers["x-frame-options"] == "SAMEORIGIN"
        assert http.post("/graphql", json=query, headers={"Origin": "http://localhost:1"}).status_code == 403
        assert http.get("/graphql", params={"query": "mutation {logTelemetry}"}).status_code == 405

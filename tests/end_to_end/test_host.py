"""The project in examples/host under plain `dagster dev`, with no `modelyard up`."""

import shutil
import socket
import sys
from contextlib import suppress
from pathlib import Path

import dagster as dg
import httpx
import pytest

from modelyard.control.card import model_card
from modelyard.core.processes import Process
from modelyard.installation.stages import BUILD_STAGES
from orchestration.launch import is_hosted
from tests.end_to_end.looking import graphql, launch, reply
from tests.homes import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "host"
LOCATION = "host"


@pytest.fixture
def host(installation):
    """The address of its UI, and its instance."""
    project = shutil.copytree(EXAMPLE, installation.folder / "project")
    dagster_home = project / "dagster_home"
    (project / "workspace.yaml").write_text(
        f"load_from: [python_file: {{relative_path: definitions.py, location_name: {LOCATION}}}]\n"
    )
    # Shorter than the three minutes of the host's run, which has no heartbeat of ours.
    installation.configure({"automation": {"run_start_seconds": 100, "sensor_seconds": 10}})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(Path(sys.executable).with_name("dagster")), "dev", "-h", "127.0.0.1", "-p", str(port)]
    environment = installation.environment | {"DAGSTER_HOME": str(dagster_home)}
    with dg.DagsterInstance.from_config(str(dagster_home)) as instance:
        dev = Process.start(command, project / "dev.json", project / "dev.log", environment=environment)
        try:

            def is_up():
                log = (project / "dev.log").read_text()
                assert dev.is_running(), log
                assert "Error loading" not in log, log
                with suppress(httpx.TransportError):
                    return (
                        is_hosted(installation.yard.home) and graphql(ui, "{assetNodes {id}}")["assetNodes"]
                    )

            ui = f"http://127.0.0.1:{port}"
            wait_until(is_up)
            yield ui, instance
        finally:
            dev.stop(20)


@pytest.mark.slow
@pytest.mark.long
def test_a_change_in_the_hosts_table_becomes_a_live_model_while_the_hosts_run_goes_on(installation, host):
    ui, instance = host

    def finished(run_id):
        return wait_until(lambda: (run := instance.get_run_by_id(run_id)).is_finished and run)

    def materialize(*keys, **options):
        run = finished(launch(ui, "__ASSET_JOB", LOCATION, assets=keys, **options))
        assert run.is_success
        return run.run_id

    hosts_run = launch(ui, "train", LOCATION)
    materialize(["chats_table"])
    spec = {"dataset": "asset://chats", "resubmit": {"on_change": True}, "training": {"max_steps": 2}}
    first = installation.submit(**spec)
    assert instance.get_run_by_id(first["run_id"]).job_name == "ml_deploy"

    materialize(["chats_table"])  # the same rows again
    looks = wait_until(lambda: instance.get_run_ids(dg.RunsFilter(job_name="ml_resubmit_on_assets")))
    assert finished(looks[0]).is_success
    assert len(installation.yard.submissions.find()) == 1

    with (installation.folder / "project" / "tickets.csv").open("a") as tickets:
        tickets.write("What is your name?,My name is Pebble.,true\n")
    changed_by = materialize(["chats_table"])
    second = installation.wait_for("tiny-v2", "deployed")
    assert reply(second.url, second.id) is not None
    rows = [installation.yard.journal.stages(id)["dataset"].summary["rows"] for id in ("tiny-v1", "tiny-v2")]
    assert rows == [12, 13]
    assert changed_by in model_card(installation.yard, second.id).replace("\\", "")

    nodes = graphql(ui, "{assetNodes {assetKey {path} dependencyKeys {path}}}")["assetNodes"]
    parents = {"/".join(node["assetKey"]["path"]): node["dependencyKeys"] for node in nodes}
    assert {"path": ["chats_table"]} in parents["ml/dataset"]
    assert parents["dataset"] == [{"path": ["chats_table"]}]

    # The Materialize button runs under the host's executor, with a process for each step.
    installation.run("teardown", "tiny-v1")
    installation.yard.statuses.reopen(
        installation.yard.submissions.get("tiny-v1"), "test", "", "command", "endpoint"
    )
    installation.run("cancel", "tiny-v1")
    run_id = materialize(*(["ml", stage] for stage in BUILD_STAGES), partition="tiny-v1")
    assert instance.all_logs(run_id, dg.DagsterEventType.STEP_WORKER_STARTED)
    revived = installation.yard.submissions.get("tiny-v1")
    assert (revived.status, revived.run_id) == ("deployed", run_id)

    assert finished(hosts_run).is_success

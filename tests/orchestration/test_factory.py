"""modelyard as a guest in a team's own Dagster."""

import json
import subprocess
import sys
import time
import warnings

import dagster as dg
import pandas as pd
import pytest

from modelyard import Client, build_definitions
from modelyard.control.card import model_card
from modelyard.control.intake import submit
from modelyard.core.documents import Document
from modelyard.core.errors import InputError
from modelyard.core.home import Home
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status
from orchestration.definitions import definitions
from orchestration.launch import is_hosted
from tests.homes import write_chats
from tests.records import pending

pytestmark = pytest.mark.slow

ROWS = [{"prompt": f"What is your name? {row}", "completion": "Pébble"} for row in range(12)]


def names_in(defs):
    repository = defs.get_repository_def()
    named = [*repository.get_all_jobs(), *repository.sensor_defs, *repository.schedule_defs]
    partitions = {spec.partitions_def.name for spec in defs.resolve_all_asset_specs() if spec.partitions_def}
    keys = repository.asset_graph.get_all_asset_keys()
    return ({each.name for each in named} - {"__ASSET_JOB"}) | set(defs.resources) | partitions | keys


def test_with_no_arguments_the_names_are_those_of_up():
    assert names_in(build_definitions()) == names_in(definitions)


def test_two_homes_and_a_host_share_no_name_and_no_submission(yard, tmp_path, tick, monkeypatch):
    monkeypatch.setenv("OTHER_HOME", str(tmp_path / "other"))
    first, second = (
        build_definitions(yard.home.root, "ml"),
        build_definitions(dg.EnvVar("OTHER_HOME"), ["ml", "b"]),
    )
    assert not names_in(first) & names_in(second)
    assert not names_in(first) & names_in(definitions)
    merged = dg.Definitions.merge(first, second, dg.Definitions(executor=dg.multiprocess_executor))
    dg.Definitions.validate_loadable(merged)
    executors = {job.name: job.executor_def.name for job in merged.resolve_all_job_defs()}
    assert executors.pop("__ASSET_JOB") == "multiprocess"
    assert set(executors.values()) == {"in_process"}

    other = Yard(Home(tmp_path / "other"))
    pending(yard, "here"), pending(other, "there")
    other.database.close()
    for sensor, job, id in (("ml", "ml_deploy", "here-v1"), ("ml_b", "ml_b_deploy", "there-v1")):
        result = tick(f"{sensor}_launch_submissions", of=merged)
        assert [(each.job_name, each.partition_key) for each in result.run_requests] == [(job, id)]
        assert result.dynamic_partitions_requests[0].partitions_def_name == f"{sensor}_models"
    assert is_hosted(yard.home)
    assert tick("launch_submissions").run_requests == []  # `up` leaves them to the host


def test_the_hosts_warnings_are_neither_silenced_nor_added_to():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        build_definitions(key_prefix="ml")
        assert warnings.filters == filters
    assert [
        str(each.message) for each in caught if issubclass(each.category, dg.PreviewWarning | dg.BetaWarning)
    ] == []


def test_a_hosts_package_of_one_of_our_names_is_explained(tmp_path):
    (tmp_path / "resources.py").touch()
    command = [sys.executable, "-c", "from modelyard import build_definitions"]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stderr
    assert str(tmp_path / "resources.py") in errors
    assert "separate code location" in errors


def test_a_prefix_that_dagster_would_refuse_is_named():
    with pytest.raises(ValueError, match="key_prefix: 'my-team'"):
        build_definitions(key_prefix="my-team")


@pytest.fixture
def host(yard, instance, tmp_path, tiny_llama):
    """A deployment with a table behind an IO manager of its own, and a file that an asset only names."""

    @dg.asset(io_manager_key="shelf")
    def table():
        return pd.DataFrame(ROWS)

    @dg.asset
    def file():
        return dg.MaterializeResult(
            metadata={"dagster/uri": "file://" + write_chats(tmp_path / "my chats.jsonl").replace(" ", "%20")}
        )

    @dg.asset
    def number():
        return 7

    ours = dg.Definitions(
        [table, file, number], resources={"shelf": dg.FilesystemIOManager(base_dir=str(tmp_path / "shelf"))}
    )
    ml = build_definitions(key_prefix="ml", datasets={"table": "table", "file": "file", "number": "number"})

    class Host:
        defs = dg.Definitions.merge(ours, ml)

        def materialize(self, *names):
            job = self.defs.resolve_implicit_global_asset_job_def()
            return job.execute_in_process(instance=instance, asset_selection=list(map(dg.AssetKey, names)))

        def read(self, address, **fields):
            spec = {"name": "bot", "base_model": str(tiny_llama), "dataset": address, **fields}
            [submission] = submit(yard, Document(spec, "spec"), "test", folder=tmp_path)
            instance.add_dynamic_partitions("ml_models", [submission.id])
            return self.defs.resolve_job_def("ml_deploy").execute_in_process(
                instance=instance,
                partition_key=submission.id,
                asset_selection=[dg.AssetKey(["ml", "base_model"]), dg.AssetKey(["ml", "dataset"])],
                raise_on_error=False,
            )

    return Host()


@pytest.mark.parametrize(("name", "text"), [("table", "Pébble"), ("file", "My name is Pebble")])
def test_an_upstream_asset_is_a_dataset(yard, host, name, text):
    assert (
        dg.AssetKey(name) in host.defs.resolve_asset_graph().get(dg.AssetKey(["ml", "dataset"])).parent_keys
    )
    run_id = host.materialize(name).run_id
    result = host.read(f"asset://{name}")
    assert [failure.event_specific_data.error for failure in result.get_step_failure_events()] == []
    [made] = result.asset_materializations_for_node("ml_dataset")
    assert text in str(made.metadata["preview"])
    assert made.metadata[f"asset://{name}"].value == run_id
    assert run_id in model_card(yard, "bot-v1").replace("\\", "")


@pytest.mark.parametrize(
    ("name", "message"),
    [("tabel", "Did you mean 'table'"), ("table", "has no data yet"), ("number", "is a int")],
)
def test_an_upstream_asset_that_cannot_be_read_says_why(host, name, message):
    host.materialize("number")
    [failure] = host.read(f"asset://{name}").get_step_failure_events()
    assert message in failure.event_specific_data.error.message


def test_each_new_materialization_is_looked_at_once(yard, host, tick, instance):
    host.materialize("table")
    host.read("asset://table", resubmit={"on_change": True})
    yard.statuses.move(yard.submissions.get("bot-v1"), Status.DEPLOYED, "test", "")
    assert tick("ml_resubmit_sensor", of=host.defs).run_requests == []
    host.materialize("table")
    [request] = tick("ml_resubmit_sensor", of=host.defs).run_requests
    tags = {"dagster/run_key": request.run_key, "modelyard/owner": "ml"}
    instance.add_run(dg.DagsterRun(request.job_name, tags=tags))
    assert tick("ml_resubmit_sensor", of=host.defs).run_requests == []


def test_a_spec_that_reads_an_asset_waits_for_a_host_that_has_not_ticked_yet(yard):
    made = Client().submit({"name": "bot", "base_model": "org/base", "dataset": "asset://chats"}, wait=False)
    assert (yard.submissions.get(made.id).launcher, made.status) == ("sensor", "pending")
    assert "Waiting for the Dagster deployment" in yard.journal.lines(made.id)[-1].message


def test_a_busy_host_keeps_its_submissions_however_long_ago_it_ticked(yard, tick, monkeypatch):
    tick("launch_submissions", of=build_definitions())
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 3600)
    made = Client().submit({"name": "bot", "base_model": "org/base"}, wait=False)
    assert yard.submissions.get(made.id).launcher == "sensor"


def test_a_home_is_its_own_again_once_the_host_has_exited(yard):
    code = (
        "from orchestration.launch import *; sensor_launches(Home.default(), in_host=True); print(); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as host:
        host.stdout.readline()
        assert is_hosted(yard.home)
        host.kill()
    assert not is_hosted(yard.home)


@pytest.mark.parametrize("table", [ROWS, pd.DataFrame(ROWS)], ids=["dicts", "frame"])
def test_the_client_takes_rows_as_a_dataset(yard, tick, table):
    tick("launch_submissions", of=build_definitions())  # from now on the host launches, so no runner starts
    made = Client().submit({"name": "bot", "base_model": "org/base", "dataset": table}, wait=False)
    stored = yard.submissions.get(made.id)
    [source] = stored.sources.values()
    lines = yard.store.read(yard.store.find(source["key"]), "rows.jsonl").splitlines()
    assert (list(map(json.loads, lines)), stored.launcher) == (ROWS, "sensor")


@pytest.mark.parametrize(
    ("table", "message"),
    [(pd.DataFrame(), "no rows"), ([{"prompt": object()}], "as JSON"), (object(), "the spec")],
)
def test_the_client_refuses_what_is_no_table_of_text(table, message):
    with pytest.raises(InputError, match=message):
        Client().submit({"name": "bot", "base_model": "org/base", "dataset": table})

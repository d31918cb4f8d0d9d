import inspect
import re
import subprocess
import sys
from datetime import timedelta

import dagster as dg
import pytest

from assets.pipeline import PIPELINE
from modelyard import build_definitions
from modelyard.installation import stages
from orchestration.definitions import definitions
from tests.records import configure

PER_SUBMISSION = {
    "base_model": set(),
    "teacher": {"base_model"},
    "dataset": {"base_model", "teacher"},
    "adapter": {"base_model", "dataset"},
    "quantized_checkpoint": {"base_model", "dataset", "adapter"},
    "endpoint": {"quantized_checkpoint", "reward_model"},
    "safety_score": {"endpoint"},
    "profile": {"endpoint"},
    "evaluation": {"base_model", "reward_model", "endpoint"},
}


def imported_by(code):
    script = f"{code}\nimport sys; print(*sys.modules)"
    return set(
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, check=True
        ).stdout.split()
    )


@pytest.mark.slow
def test_the_whole_graph_loads_without_torch():
    code = "from orchestration.definitions import definitions as d; d.validate_loadable(d)"
    assert not {"torch", "transformers"} & imported_by(code)


def test_the_command_line_starts_without_heavy_imports():
    modules = imported_by("from orchestration.cli.app import build; build()")
    assert not {"dagster", "torch", "sqlalchemy", "pydantic", "numpy"} & modules


@pytest.mark.parametrize(("name", "parents"), PER_SUBMISSION.items())
def test_each_asset_has_its_lineage_partitions_description_and_version(name, parents):
    node = definitions.resolve_asset_graph().get(dg.AssetKey(name))
    assert parents <= {key.path[-1] for key in node.parent_keys}
    assert node.partitions_def.name == "models"
    assert node.description
    assert node.code_version


@pytest.mark.parametrize("asset", PIPELINE, ids=lambda asset: asset.stage.name)
def test_a_stage_declares_each_stage_whose_result_its_asset_reads(asset):
    read = re.findall(r"(?:key|result)_of\((\w+)\)", inspect.getsource(asset.work))
    assert {getattr(stages, name) for name in read} <= set(asset.stage.inputs)


def test_every_stage_has_an_asset():
    assert [asset.stage for asset in PIPELINE] == list(stages.STAGES.values())


def test_what_a_schedule_renews_has_a_freshness_policy_that_follows_it(yard):
    configure(yard, {"automation": {"schedules": {"leaderboard": "0 9 * * 1-5"}}})
    policies = {
        spec.key.path[-1]: spec.freshness_policy for spec in build_definitions().resolve_all_asset_specs()
    }
    fresh = {name for name, policy in policies.items() if policy}
    assert fresh == {
        "models",
        "leaderboard",
        "preference_dataset",
        "safety_score",
        "profile",
        "logged_requests",
        "shadows",
    }
    assert policies["leaderboard"].warn_window.to_timedelta() == timedelta(days=3, minutes=30)


def test_every_op_retries_with_backoff_and_jitter():
    ops = [op for job in definitions.resolve_all_job_defs() for op in job.graph.iterate_op_defs()]
    policies = {op.name: op.retry_policy for op in ops if op.name != "votes"}  # an observation takes none
    assert [
        name for name, policy in policies.items() if not (policy and policy.backoff and policy.jitter)
    ] == []


def test_sensors_and_schedules_run_by_default():
    automations = [*definitions.sensors, *definitions.schedules]
    assert {each.default_status.value for each in automations} == {"RUNNING"}

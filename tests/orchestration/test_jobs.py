import dagster as dg
import pytest
import yaml

from modelyard.installation.spec import spec_of
from orchestration.definitions import definitions
from orchestration.jobs import expire_housekeeping
from resources.namespace import HOUSEKEEPING, Namespace
from tests.homes import write_chats
from tests.records import configure, deployed, record_stage

pytestmark = pytest.mark.slow


def launch(job, **config):
    return definitions.resolve_job_def(job).execute_in_process(
        {"ops": {job: {"config": config}}} if config else {}, raise_on_error=False
    )


def test_the_form_submits_a_sweep(yard, tmp_path):
    spec = {
        "name": "bot",
        "base_model": "org/base",
        "dataset": write_chats(tmp_path / "chats.jsonl"),
        "training": {"lora_type": "dora"},
        "sweep": {"training.epochs": [1, 2]},
    }
    assert launch("submit", spec=spec).success
    made = [
        (spec_of(each).training.epochs, spec_of(each).training.lora_type) for each in yard.submissions.find()
    ]
    assert made == [(1, "dora"), (2, "dora")]


def test_a_spec_file_is_found_from_where_up_was_run(yard, tmp_path, monkeypatch):
    (tmp_path / "bot.yaml").write_text("name: bot\nbase_model: org/base\n")
    monkeypatch.setenv("MODELYARD_CALLER_FOLDER", str(tmp_path))
    assert launch("submit", spec_file="bot.yaml").success


def test_the_form_adds_nothing_of_its_own_to_a_spec_file(yard, tmp_path):
    (tmp_path / "bot.yaml").write_text("name: mine\nbase_model: org/mine\n")
    assert not definitions.resolve_job_def("submit").run_config
    [output] = [
        e for e in launch("submit", spec_file=str(tmp_path / "bot.yaml")).all_events if e.is_successful_output
    ]
    assert spec_of(yard.submissions.get("mine-v1")).base_model == "org/mine"
    assert "mine-v1" in output.step_output_data.metadata["runs of mine-v1"].value


def test_the_form_is_typed(yard):
    with pytest.raises(dg.DagsterInvalidConfigError, match="quantization"):
        launch("submit", spec={"name": "bot", "base_model": "org/base", "quantization": "q7"})


def test_the_form_takes_a_number_that_yaml_reads_as_text(yard):
    spec = yaml.safe_load("{name: bot, base_model: org/base, training: {learning_rate: 1e-3}}")
    assert launch("submit", spec=spec).success
    assert spec_of(yard.submissions.get("bot-v1")).training.learning_rate == 0.001


def test_a_mistake_is_blamed_on_the_form_or_on_the_file_whichever_has_it(yard, tmp_path):
    (file := tmp_path / "bot.yaml").write_text("name: bot\nbase_model: a/b\ntraining: {epochs: 1, seed: x}\n")
    result = launch("submit", spec_file=str(file), spec={"training": {"epochs": 0}})
    [failure] = result.get_step_failure_events()
    assert "the form's spec: training.epochs" in failure.event_specific_data.error.message
    assert f"{file}, line 3: training.seed" in failure.event_specific_data.error.message


def test_wrong_input_fails_without_a_retry(yard):
    result = launch("submit", spec={"name": "bot", "base_model": "org/base", "training": {"epochs": 0}})
    [failure] = result.get_step_failure_events()
    assert "training.epochs" in failure.event_specific_data.error.message
    assert not any(event.is_step_up_for_retry for event in result.all_events)


def test_the_life_cycle_as_jobs(yard):
    for loss in (2.5, 1.5):
        record_stage(yard, deployed(yard), "adapter", held_out_loss_after=loss)
    steps = [
        ("promote", {"id": "bot-v1"}),
        ("promote", {"id": "bot-v2"}),
        ("rollback", {"name": "bot"}),
        ("deactivate", {"id": "bot-v2", "reason": "too slow"}),
        ("teardown", {"id": "bot-v2"}),
        ("redeploy", {"id": "bot-v2"}),
        ("cancel", {"id": "bot-v2"}),
        ("retry", {"id": "bot-v2"}),
    ]
    for job, config in steps:
        assert launch(job, **config).success

    history = yard.submissions.history("bot-v2")[2:]
    assert [step.status for step in history] == ["inactive", "torndown", "pending", "cancelled", "pending"]
    assert (history[0].actor, history[0].reason) == ("Dagster UI", "too slow")
    assert yard.aliases.find("bot").current == "bot-v1"
    assert launch("unpromote", name="bot").success
    assert yard.aliases.all() == []

    [output] = [e for e in launch("compare", ids=["bot-v1", "bot-v2"]).all_events if e.is_successful_output]
    assert "2.5" in str(output.step_output_data.metadata["comparison"])


def test_gc_expires_old_housekeeping_and_nothing_else(yard, instance):
    def run(job):
        return definitions.resolve_job_def(job).execute_in_process(instance=instance).run_id

    superseded, latest, upkeep = run("refresh_leaderboard"), run("refresh_leaderboard"), run("reconcile")
    kept = [
        instance.add_run(dg.DagsterRun(job, status=dg.DagsterRunStatus.SUCCESS, tags=tags)).run_id
        for job, tags in (
            ("deploy", Namespace().tags("submission")),
            ("gc", {}),
            ("ml_gc", Namespace(("ml",)).tags(HOUSEKEEPING)),
        )
    ]
    for _ in range(3):
        instance.report_runless_asset_event(dg.AssetObservation("votes"))
    assert expire_housekeeping(instance, Namespace(), 7) == 0

    configure(yard, {"automation": {"housekeeping_days": 1e-9}})
    collector = run("gc")
    assert set(instance.get_run_ids()) == {latest, collector, *kept}
    assert not [file for id in (superseded, upkeep) for file in yard.home.root.rglob(f"{id}*")]
    assert len(instance.fetch_observations(dg.AssetKey("votes"), limit=9).records) == 1
    assert instance.get_latest_materialization_event(dg.AssetKey("leaderboard")).run_id == latest


def test_a_new_snapshot_of_preferences_frees_the_one_before(yard):
    first, second = deployed(yard, arena="ring"), deployed(yard, arena="ring")
    for voter in "ab":
        battle = yard.votes.open_battle(
            "ring", first.id, second.id, [{"role": "user", "content": voter}], "yes", "no"
        )
        yard.votes.vote(battle, "a", voter)
        launch("refresh_leaderboard")
    assert len(list(yard.store.all_keys())) == 1


def test_the_leaderboard_materializes_with_no_votes_at_all(yard):
    deployed(yard, arena="ring")
    result = launch("refresh_leaderboard")
    assert "bot-v1" in str(result.asset_materializations_for_node("leaderboard")[0].metadata)

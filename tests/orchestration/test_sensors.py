import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import dagster as dg
import pytest
from dagster._core.events import EngineEventData
from dagster._utils.error import SerializableErrorInfo

from modelyard import build_definitions
from modelyard.control import actions, submitting
from modelyard.control.promotion import promote
from modelyard.control.runs import await_next_step, heartbeat
from modelyard.registry.records import Status
from modelyard.registry.votes import Ballot
from orchestration.definitions import definitions
from resources.namespace import Namespace
from tests.records import configure, deployed, pending, record_stage, status_of


@pytest.fixture
def webhook(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies, server.status = [], 200
        monkeypatch.setenv("MODELYARD_WEBHOOK", f"http://127.0.0.1:{server.server_port}/secret-path")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def partitions(result, job=None):
    return [each.partition_key for each in result.run_requests if job in (None, each.job_name)]


def jobs(result):
    return {request.job_name for request in result.run_requests}


def of_endpoints(result):
    return [event for event in result.asset_events if event.asset_key.path[-1] == "endpoint"]


def test_only_requests_that_the_command_line_has_not_claimed_are_launched(yard, tick):
    pending(yard, launcher="command")
    pending(yard)
    result = tick("launch_submissions")
    assert partitions(result) == result.dynamic_partitions_requests[0].partition_keys == ["bot-v2"]


def add_run(instance, job, status, **tags):
    tags = {f"dagster/{name}": value for name, value in tags.items()} | Namespace().tags()
    return instance.add_run(dg.DagsterRun(job, status=dg.DagsterRunStatus[status], tags=tags))


@pytest.fixture
def much_later(monkeypatch):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 2 * 86_400)


def test_a_run_that_is_terminated_in_the_queue_cancels_its_submission(yard, tick, instance):
    submission = pending(yard)
    [request] = tick("launch_submissions").run_requests
    add_run(instance, "deploy", "CANCELED", run_key=request.run_key)
    assert partitions(tick("launch_submissions")) == []
    assert status_of(yard, submission) == "cancelled"


def test_a_launch_that_fails_is_tried_three_times_and_then_gives_its_cause(yard, tick, instance):
    submission = pending(yard)
    for _ in range(3):
        [request] = tick("launch_submissions").run_requests
        run = add_run(instance, "deploy", "STARTING", run_key=request.run_key)
        assert tick("launch_submissions").run_requests == []
        error = SerializableErrorInfo("User code server request timed out", [], "Unreachable")
        instance.report_engine_event("Caught an error", run, EngineEventData.engine_error(error))
        instance.report_run_failed(run)
    assert tick("launch_submissions").run_requests == []
    failed = yard.submissions.get(submission.id)
    assert (failed.status, "timed out" in failed.reason) == ("failed", True)


@pytest.mark.parametrize(
    ("end", "status"), [("CANCELED", "cancelled"), ("FAILURE", "failed"), ("STARTED", "pending")]
)
def test_between_two_steps_a_submission_lives_as_long_as_its_run(yard, tick, instance, end, status):
    submission, run = pending(yard), add_run(instance, "__ASSET_JOB", end)
    yard.submissions.claim(submission, run.run_id)
    await_next_step(yard, submission.id, run.run_id, "dataset")
    tick("upkeep_sensor")
    assert status_of(yard, submission) == status


def test_only_our_own_silent_runs_are_closed(yard, tick, instance, much_later, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)

    def started(job, assets=(), **options):
        selection = set(map(dg.AssetKey, assets)) or None
        return instance.add_run(
            dg.DagsterRun(job, status=dg.DagsterRunStatus.STARTED, asset_selection=selection, **options)
        )

    ours = [started("train", tags=Namespace().tags()), started("__ASSET_JOB", ["adapter"])]
    alive = started("deploy", tags=Namespace().tags())
    theirs = [
        started("train"),
        started("nightly"),
        started("ml_train", tags=Namespace(("ml",)).tags()),
        started("__ASSET_JOB", ["sales"]),
        started("__ASSET_JOB", ["sales", "adapter"]),
    ]

    def closed():
        return [run for run in (*ours, alive, *theirs) if instance.get_run_by_id(run.run_id).is_finished]

    with heartbeat(yard, alive.run_id):
        configure(yard, {"automation": {"run_start_seconds": 3 * 86_400}})
        tick("upkeep_sensor")
        assert closed() == []
        configure(yard, {})
        tick("upkeep_sensor", of=build_definitions())  # here Materialize has a process per step
        assert closed() == ours[:1]
        tick("upkeep_sensor")
        assert closed() == ours


def test_a_new_model_is_scored_and_a_scored_one_is_left(yard, tick):
    scored, _ = deployed(yard), deployed(yard)
    deployed(yard, safety={"enabled": False}, profile={"enabled": False})
    for stage in ("safety_score", "profile"):
        record_stage(yard, scored, stage)
    assert partitions(tick("launch_submissions")) == ["bot-v2"]


def test_an_evaluation_is_repeated_on_request_and_not_by_the_weekly_schedule(yard, tick, instance):
    model = deployed(yard, evaluation={"prompts": "s3://data/prompts.jsonl"})
    for stage in ("safety_score", "profile", "evaluation"):
        record_stage(yard, model, stage)
    add_run(instance, "score", "SUCCESS", partition=model.id)
    instance.add_dynamic_partitions("models", [model.id])
    actions.evaluate_again(yard, model.id, "ann")
    [request] = tick("launch_submissions").run_requests
    assert request.asset_selection == [dg.AssetKey("evaluation")]

    options = {"resources": definitions.resources, "repository_def": definitions.get_repository_def()}
    with dg.build_schedule_context(instance, **options) as context:
        [request] = definitions.resolve_schedule_def("rescore_schedule").evaluate_tick(context).run_requests
    assert {key.path[-1] for key in request.asset_selection} == {"safety_score", "profile"}


def test_a_deployed_model_whose_checkpoint_is_gone_is_rebuilt(yard, tick):
    deployed(yard)
    record_stage(yard, deployed(yard), "quantized_checkpoint", "quantized_checkpoint-gone")
    assert partitions(tick("launch_submissions"), "deploy") == ["bot-v2"]


def test_an_inbox_that_runs_cannot_see_costs_one_run(yard, tick, instance, monkeypatch):
    monkeypatch.setattr(submitting, "_SETTLE_SECONDS", -5)
    spec = yard.home.folder("inbox") / "bot.yaml"
    spec.write_text("name: bot\nbase_modle: org/base\n")
    assert jobs(tick("launch_submissions")) == {"submit_inbox"}
    add_run(instance, "submit_inbox", "SUCCESS")  # and it found nothing

    assert tick("launch_submissions").run_requests == []
    assert "Did you mean 'base_model'?" in spec.with_name("bot.yaml.receipt").read_text()
    assert tick("launch_submissions").skip_message == "Nothing is due."


def test_a_duty_that_fails_holds_up_no_other_and_fails_an_otherwise_idle_tick(yard, tick):
    yard.home.root.joinpath("inbox").touch()  # no folder can be made there
    with pytest.raises(FileExistsError):
        tick("launch_submissions")
    pending(yard)
    assert partitions(tick("launch_submissions")) == ["bot-v1"]


def test_a_slower_duty_is_done_once_in_each_period(yard, tick, monkeypatch):
    deployed(yard)
    pending(yard)
    now = time.time() // 10 * 10 + 7
    monkeypatch.setattr(time, "time", lambda: now)
    assert jobs(tick("launch_submissions", previous_at=now - 5)) == {"deploy"}
    assert jobs(tick("launch_submissions", previous_at=now - 8)) == {"deploy", "score"}


def test_there_are_few_sensors_and_an_idle_home_launches_only_its_first_leaderboard(tick):
    names = {sensor.name for sensor in definitions.sensors} - {"refresh_on_change", "upkeep_sensor"}
    assert names == {
        "launch_submissions",
        "deactivate_underperformers_sensor",
        "settle_promotions_sensor",
        "resubmit_sensor",
        "call_webhook",
    }
    assert {tick(name).skip_message for name in names} == {"Nothing is due."}
    first = tick("upkeep_sensor")
    assert jobs(first) == {"refresh_leaderboard"}
    assert tick("upkeep_sensor", first.cursor).skip_message == "Nothing is due."


def test_the_cursors_and_runs_that_the_release_left_are_honoured(yard, tick, instance, webhook):
    for _ in range(2):
        yard.statuses.move(pending(yard), Status.FAILED, "test", "")
    tick("call_webhook", str(yard.submissions.history("bot-v1")[-1].id))
    assert [body["id"] for body in webhook.bodies] == ["bot-v2"]

    queued = pending(yard)
    add_run(instance, "deploy", "STARTING", run_key=f"bot-v3:1:{queued.changed_at}")
    assert tick("launch_submissions").run_requests == []
    for name in ("deactivate_underperformers_sensor", "settle_promotions_sensor", "resubmit_sensor"):
        assert tick(name, "Nothing is due.").run_requests == []


def test_a_torn_down_endpoint_stays_grey_when_another_model_is_submitted(yard, tick, instance):
    models, key = [deployed(yard), deployed(yard)], dg.AssetKey("endpoint")
    instance.add_dynamic_partitions("models", [model.id for model in models])
    for model in models:
        instance.report_runless_asset_event(dg.AssetMaterialization(key, partition=model.id))
    actions.teardown(yard, "bot-v1", "ann")
    tick("upkeep_sensor")
    instance.add_dynamic_partitions("models", ["bot-v3"])  # Dagster now works every colour out again
    states = instance.get_status_by_partition(key, ["bot-v1", "bot-v2"], Namespace().partitions)
    assert [id for id, state in states.items() if state] == ["bot-v2"]


def test_a_controllers_sensor_launches_only_when_something_is_due(yard, tick):
    model = deployed(yard, grace_seconds=0)
    assert "tear_down_inactive" not in jobs(tick("upkeep_sensor"))
    actions.deactivate(yard, model.id, "ann")
    assert "tear_down_inactive" in jobs(tick("upkeep_sensor"))


def test_the_reason_for_a_status_shows_on_the_asset(yard, tick):
    actions.deactivate(yard, deployed(yard).id, "ann", "won 3 of 40 votes")
    result = tick("upkeep_sensor")
    assert result.asset_events[-1].metadata["reason"].value == "won 3 of 40 votes"
    assert tick("upkeep_sensor", result.cursor).asset_events == []


def values(event):
    return {name: entry.value for name, entry in event.metadata.items()}


def test_an_endpoint_shows_whether_it_serves_and_is_promoted(yard, tick):
    configure(yard, {"gateway": {"port": 8800}})
    model, gone = deployed(yard, dataset="s3://data/chats.jsonl"), deployed(yard)
    actions.teardown(yard, gone.id, "ann")
    result = tick("upkeep_sensor")
    latest = {event.partition: values(event) for event in of_endpoints(result)}
    assert (latest[gone.id]["serves_now"], latest[gone.id]["gateway"]) == (False, "none")
    wanted = {
        "serves_now": True,
        "promoted": "no",
        "gateway": "http://127.0.0.1:8800",
        "base_model": "org/base",
    }
    assert wanted.items() <= latest[model.id].items()

    promote(yard, model.id, "ann")
    [event] = of_endpoints(tick("upkeep_sensor", result.cursor))
    assert (values(event)["promoted"], values(event)["dataset"]) == ("yes, as bot", "s3://data/chats.jsonl")


def test_the_list_of_models_and_the_votes_are_reported_after_each_change_and_only_then(yard, tick):
    first, second = deployed(yard, arena="ring"), deployed(yard, arena="ring")
    yard.statuses.move(pending(yard), Status.FAILED, "test", "out of memory")
    cursor = tick("upkeep_sensor").cursor
    assert tick("upkeep_sensor", cursor).asset_events == []

    yard.votes.add("ring", [Ballot(first.id, second.id, "a", None, None)] * 5)
    result = tick("upkeep_sensor", cursor)
    assert values(result.asset_events[0])["people"] == 5

    promote(yard, first.id, "ann")
    events = tick("upkeep_sensor", result.cursor).asset_events
    [event] = [each for each in events if each.asset_key.path[-1] == "models"]
    rows = [record.data for record in event.metadata["models"].records]
    assert [(row["id"], row["status"], row["alias"]) for row in rows] == [
        ("bot-v2", "deployed", ""),
        ("bot-v1", "deployed", "bot"),
        ("bot-v3", "failed", ""),
    ]
    assert float(rows[1]["rating"]) > float(rows[0]["rating"])
    assert rows[2]["reason"] == "out of memory"


def test_a_vote_or_a_retirement_refreshes_what_depends_on_it(yard, tick, instance):
    first, second = deployed(yard, arena="ring"), deployed(yard, arena="ring")
    cursors = {"sensor": None, "conditions": None}

    def requested():
        result = tick("upkeep_sensor", cursors["sensor"])
        for event in result.asset_events:
            instance.report_runless_asset_event(event)
        evaluated = dg.evaluate_automation_conditions(definitions, instance, cursor=cursors["conditions"])
        cursors.update(sensor=result.cursor, conditions=evaluated.cursor)
        return {
            name
            for name in ("leaderboard", "preference_dataset")
            if evaluated.get_num_requested(dg.AssetKey(name))
        }

    requested()
    assert requested() == set()
    yard.votes.add("ring", [Ballot(first.id, second.id, "a", None, None)])
    assert requested() == {"leaderboard", "preference_dataset"}
    actions.deactivate(yard, second.id, "ann")
    assert requested() == {"leaderboard"}


def test_the_webhook_hears_of_failure_and_retirement_after_it_was_down(yard, tick, webhook):
    yard.statuses.move(pending(yard), Status.FAILED, "test", "<!channel> out of memory")
    actions.deactivate(yard, deployed(yard).id, "ann")
    webhook.status = 503
    refused = tick("call_webhook")
    assert "503" in refused.skip_message
    assert "secret-path" not in refused.skip_message

    webhook.bodies, webhook.status = [], 200
    tick("call_webhook", tick("call_webhook", refused.cursor).cursor)
    assert [(body["id"], body["event"]) for body in webhook.bodies] == [
        ("bot-v1", "failed"),
        ("bot-v2", "retired"),
    ]
    assert "<" not in webhook.bodies[0]["text"]

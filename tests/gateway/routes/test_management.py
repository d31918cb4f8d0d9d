"""The routes for datasets, jobs, models and aliases."""

import json

import pytest

from modelyard.installation.spec import spec_of
from modelyard.registry.keys import Keys, Role
from modelyard.registry.records import Status
from tests.records import deployed, record_stage

pytestmark = pytest.mark.slow

JOBS = "/api/v1/training/jobs"
SPEC = {"name": "bot", "base_model": "some/model"}
CHATS = "".join(
    json.dumps({"messages": [{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": "A"}]})
    + "\n"
    for n in range(5)
)


@pytest.fixture
def http(rig):
    key = Keys(rig.yard.database).create("ops", Role.ADMIN)
    rig.serve().http.headers["authorization"] = f"Bearer {key}"
    return rig.http


def upload(http, content=CHATS, name="chats.jsonl"):
    return http.post("/api/v1/datasets", files={"file": (name, content.encode())})


def test_from_an_upload_to_a_cancelled_job(rig, http):
    dataset = upload(http, name="../../chats.jsonl").json()
    assert (dataset["filename"], dataset["rows"], dataset["actor"]) == ("chats.jsonl", 5, "api:ops")
    assert http.get("/api/v1/datasets").json() == [dataset]

    request = {
        "spec": SPEC | {"dataset": dataset["address"]},
        "overrides": {"training.learning_rate": 0.001},
        "until": "adapter",
    }
    created = http.post(JOBS, json=request)
    assert (created.status_code, created.json()["status"], created.json()["ids"]) == (
        202,
        "pending",
        ["bot-v1"],
    )
    stored = rig.yard.submissions.get("bot-v1")
    assert (spec_of(stored).training.learning_rate, stored.until, stored.launcher) == (
        0.001,
        "adapter",
        "sensor",
    )

    rig.yard.journal.log("bot-v1", "adapter", "one")
    rig.yard.journal.log("bot-v1", "adapter", "two")
    *_, one, two = http.get(f"{JOBS}/bot-v1/logs").json()
    assert http.get(f"{JOBS}/bot-v1/logs", params={"after": one["id"]}).json() == [two]

    assert http.post(f"{JOBS}/bot-v1/cancel").json()["status"] == "cancelled"
    assert http.post(f"{JOBS}/bot-v1/cancel").status_code == 409
    assert http.get(f"{JOBS}/bot-v1").json()["reason"] == "cancelled by api:ops"
    assert http.get(JOBS, params={"status": "pending"}).json() == []
    assert [job["id"] for job in http.get(JOBS).json()] == ["bot-v1"]


def test_an_unreadable_upload_is_explained_and_not_kept(http):
    refused = upload(http, "PAR1 cut short", "chats.parquet")
    assert refused.status_code == 400
    assert refused.json()["error"]["message"].startswith("chats.parquet")
    assert http.post("/api/v1/datasets").json()["error"]["param"] == "file"
    assert http.get("/api/v1/datasets").json() == []


def test_a_spec_comes_bare_or_wrapped_as_json_or_yaml_and_only_once_for_one_idempotency_key(http):
    text = "name: bot\nbase_model: some/model\n"
    ways = [{"json": SPEC}, {"json": {"spec": text}}, {"content": text, "headers": {"idempotency-key": "k"}}]
    ids = [http.post(JOBS, **way).json()["id"] for way in [*ways, ways[-1]]]
    assert ids == ["bot-v1", "bot-v2", "bot-v3", "bot-v3"]
    typo = http.post(JOBS, content=text + "quantisation: q8\n").json()["error"]["message"]
    assert "line 3" in typo
    assert "Did you mean 'quantization'?" in typo


def test_a_sweep_makes_several_jobs_that_can_be_compared(rig, http):
    sweep = {"grid": {"training.learning_rate": [0.001, 0.01]}}
    ids = http.post(JOBS, json=SPEC | {"dataset": upload(http).json()["address"], "sweep": sweep}).json()[
        "ids"
    ]
    assert (
        [job["id"] for job in http.get(JOBS, params={"sweep": ids[0]}).json()] == ids == ["bot-v1", "bot-v2"]
    )
    assert "training.learning_rate" in http.get("/api/v1/compare", params={"id": ids}).raise_for_status().text
    assert http.get("/api/v1/compare/losses.png", params={"id": ids}).status_code == 404
    for id in ids:
        record_stage(rig.yard, rig.yard.submissions.get(id), "adapter", losses=[[1, 2.0]], held_out_losses=[])
    assert http.get("/api/v1/compare/losses.png", params={"id": ids}).content.startswith(b"\x89PNG")


def test_a_spec_cannot_name_files_on_the_server(rig, http, tmp_path):
    private = tmp_path / "private.jsonl"
    private.write_text(CHATS)
    for request in [
        SPEC | {"dataset": str(private)},
        SPEC | {"dataset": f"file://{private}"},
        SPEC | {"base_model": str(tmp_path)},
        {"spec": SPEC, "overrides": {"dataset": [str(private)]}},
        SPEC | {"sweep": {"grid": {"dataset": [str(private)]}}},
    ]:
        assert http.post(JOBS, json=request).status_code == 400, request
    assert rig.yard.submissions.find() == []


def test_life_cycle_actions(rig, http):
    bot = rig.deploy("bot", "a")
    path = f"/api/v1/models/{bot.id}"
    http.post(f"{path}/pin").raise_for_status()
    assert rig.yard.submissions.get(bot.id).pinned
    assert http.post(f"{path}/deactivate", json={"reason": "rude"}).json()["status"] == "inactive"
    assert rig.chat("a").status_code == 503
    assert [http.post(f"{path}/{act}").json()["status"] for act in ("teardown", "redeploy")] == [
        "torndown",
        "pending",
    ]
    history = [(step["status"], step["actor"], step["reason"]) for step in http.get(f"{path}/history").json()]
    assert (Status.INACTIVE, "api:ops", "rude") in history
    assert http.post(f"{path}/explode").status_code == 400
    assert "Did you mean 'bot-v1'?" in http.get("/api/v1/models/bot-v9").json()["error"]["message"]
    assert [model["id"] for model in http.get("/api/v1/models?arena=a").json()] == [bot.id]


def test_promote_and_roll_back_show_on_the_very_next_request(rig, http):
    old, new = rig.deploy("bot"), rig.deploy("bot")
    http.post(f"/api/v1/models/{old.id}/promote")
    assert http.post(f"/api/v1/models/{new.id}/promote", json={"canary": 10}).json()["canary"] == new.id
    http.post(f"/api/v1/models/{new.id}/promote", json={"reason": "better"})
    assert rig.answerers("bot", 1) == [new.id]
    assert http.post(f"/api/v1/models/{new.id}/teardown").status_code == 409
    assert http.post("/api/v1/aliases/bot/rollback").json()["current"] == old.id
    assert rig.answerers("bot", 1) == [old.id]
    history = http.get("/api/v1/aliases/bot").json()["history"]
    assert [step["action"] for step in history] == ["promote", "canary", "promote", "rollback"]
    assert (history[2]["actor"], history[2]["reason"]) == ("api:ops", "better")
    assert [alias["name"] for alias in http.get("/api/v1/aliases").json()] == ["bot"]
    assert http.delete("/api/v1/aliases/bot").status_code == 204
    assert http.get("/api/v1/aliases/bot").status_code == rig.chat("bot").status_code == 404
    assert http.get("/api/v1/aliases/bot/history").json()[:-1] == history


def test_the_evaluation_report(rig, http):
    bot = rig.deploy("bot")
    path = f"/api/v1/models/{bot.id}/evaluation"
    assert "asks for none" in http.get(path).json()["error"]["message"]
    record_stage(rig.yard, rig.yard.submissions.get(bot.id), "evaluation", "key", win_rate=0.75)
    assert http.get(path).json()["win_rate"] == 0.75
    assert http.post(path).status_code == 409


def test_an_evaluation_is_asked_for_again_and_its_failure_shows(rig, http):
    bot = deployed(rig.yard, evaluation={"prompts": "s3://data/prompts.jsonl"})
    path = f"/api/v1/models/{bot.id}/evaluation"
    rig.yard.journal.log(bot.id, "evaluation", "An old fault.", "error")
    record_stage(rig.yard, bot, "evaluation", "key", win_rate=0.75)
    assert http.post(path).status_code == 202
    assert "not finished" in http.get(path).json()["error"]["message"]
    rig.yard.journal.log(bot.id, "evaluation", "The judge is away.", "error")
    assert "The judge is away." in http.get(path).json()["error"]["message"]


def test_an_edit_of_the_settings_needs_no_restart_and_a_wrong_one_stops_nothing(rig, http):
    spec = SPEC | {"compute": "big"}
    assert http.post(JOBS, json=spec).status_code == 400
    rig.yard.home.settings_file.write_text("compute: {profiles: {big: {kind: local}}}")
    assert http.post(JOBS, json=spec).status_code == 202
    rig.yard.home.settings_file.write_text("compute: [")
    assert http.post(JOBS, json=spec).status_code == 202

"""The same commands and calls on the server's own machine, and from a laptop through its gateway."""

import json

import pytest

from modelyard import Client
from modelyard.core.errors import InputError
from tests.end_to_end.looking import client
from tests.homes import QUICK_CHECKS, Installation, wait_until, write_chats

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("anywhere")]


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_llama):
    server = Installation(tmp_path_factory.mktemp("server") / "home", tiny_llama)
    server.configure({"automation": {"sensor_seconds": 1}, "gateway": {"log_requests_days": 1}})
    try:
        server.key = server.json("keys", "create", "team", "--role", "admin")["key"]
        server.gateway = server.up()["gateway"]
        yield server
    finally:
        server.close()


@pytest.fixture(scope="module", params=["here", "afar"])
def user(request, server, tmp_path_factory):
    if request.param == "here":
        user = server
    else:
        user = Installation(tmp_path_factory.mktemp("laptop") / "home", server.base_model)
        user.environment |= {"MODELYARD_URL": server.gateway, "MODELYARD_KEY": server.key}
    user.name, user.chats = request.param, write_chats(user.folder / "chats.jsonl")
    fields = {
        "dataset": "chats.jsonl",
        "training": {"epochs": 1},
        "arena": f"{user.name}-arena",
        "tags": [user.name, 7],
    }
    user.submitted = user.run("submit", user.spec(name=user.name, **fields), "--json")
    user.id = f"{user.name}-v1"
    return user


def test_submit_shows_its_progress_and_status_finds_the_model(user):
    assert json.loads(user.submitted.stdout)["status"] == "deployed"
    assert "endpoint: done" in user.submitted.stderr
    assert [
        each["id"] for each in user.json("status", "--tag", user.name, "--tag", "7", "--status", "deployed")
    ] == [user.id]
    assert "held_out_loss" in user.run("status", "--sort", "held_out_loss").stdout
    assert "deployed (pipeline)" in user.run("logs", user.id).stdout
    assert user.json("compare", user.id)["picture"]


def test_it_chats_predicts_and_is_measured(user):
    replies = {
        user.run("chat", name, "Hi", "--temperature", "0").stdout for name in (user.id, f"{user.name}-arena")
    }
    assert len(replies) == 1
    user.run("predict", user.id, user.chats, "--output", "replies.jsonl")
    assert len((user.folder / "replies.jsonl").read_bytes().splitlines()) == 12
    measured = user.run("evaluation", user.id, "--prompts", user.chats, "--against", user.id, "--json")
    report = json.loads(measured.stdout)
    assert "collecting replies 12/12" in measured.stderr
    assert report["failures"][0]["nearest"][0]["label"] == "My name is Pebble."
    assert (report["accuracy"], report["win_rate"], report["failures"][0]["expected"]) == (
        0,
        0.5,
        "My name is Pebble.",
    )
    assert [row["id"] for row in user.json("leaderboard", "--arena", f"{user.name}-arena")] == [user.id]


def test_requests_are_found_and_corrected(user, server):
    with client(server.gateway).with_options(api_key=server.key) as openai:
        id = openai.chat.completions.create(model=user.id, messages=[{"role": "user", "content": "Hi"}]).id
    wait_until(lambda: id in [each["id"] for each in user.json("requests", user.id, "--since", "1h")])
    user.run("correct", id, "Hello.")
    assert "Hello." in user.run("requests", user.id).stdout


def test_suspect_rows_are_found_and_corrected(user):
    rows = [{"prompt": f"Call {user.name} {n} now", "completion": {"who": str(n)}} for n in range(30)]
    rows[6]["completion"]["who"] = "60"
    (user.folder / "calls.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    first = user.json("dataset", "suspects", "calls.jsonl")[0]
    assert (first["row"], first["likelier"]) == (7, '{"who": "6"}')
    (user.folder / "fixes.json").write_text(json.dumps([first | {"correction": {"who": "6"}}]))
    assert user.json("correct", "--file", "fixes.json")["rows"] == 1
    assert user.json("requests", "dataset://")[0]["id"] == first["id"]


def test_mistakes_have_the_same_words_and_exit_codes(user):
    wrong = user.run("submit", user.spec(training={"lora_target": "all"}), expect=2).stderr
    assert "line" in wrong
    assert "training.lora_target: no such field. Did you mean 'target_modules'?" in wrong
    (user.folder / "bad.jsonl").write_text('{"prompt": "a", "completion": "b"}\n{"prompt": "a"}\n')
    assert "bad.jsonl, row 2" in user.run("submit", user.spec(dataset="bad.jsonl"), expect=2).stderr
    assert "Did you mean" in user.json("status", f"{user.name}-v9", expect=2)["error"]
    user.run("retry", user.id, expect=2)
    user.run("chat", "nobody", "Hi", expect=2)
    assert (
        user.submit(name=f"{user.name}-slow", stress={"max_p95_seconds": 1e-9}, expect=1)["status"]
        == "failed"
    )


def test_the_client_takes_it_through_its_life(user, monkeypatch):
    for name, value in user.environment.items():
        monkeypatch.setenv(name, value)
    yard = Client()
    second = yard.submit({"from": user.id, "generation": QUICK_CHECKS["generation"] | {"temperature": 0}})
    assert yard.promote(user.id).current == user.id
    # Before there is a shadow, whose copy would be decoded beside a request and could change its rounding.
    assert yard.chat(user.name, "Hi", temperature=0) == yard.chat(user.id, "Hi", temperature=0)
    assert yard.promote(second.id, shadow=True).shadow == second.id
    with pytest.raises(InputError, match="serves the alias"):
        yard.teardown(user.id)
    assert (yard.teardown(second.id).status, yard.aliases()[0].shadow) == ("torndown", None)
    assert user.json("delete", second.id, "--yes")["id"] == second.id
    assert [each.id for each in yard.submissions(user.name)] == [user.id]


@pytest.mark.filterwarnings("ignore:deprecated")  # the openai package marks these methods so
def test_a_script_for_openais_fine_tuning_trains_here_and_its_model_answers(server):
    with client(server.gateway).with_options(api_key=server.key) as openai:
        write_chats(server.folder / "more.jsonl", rows=4)
        file = openai.files.create(file=server.folder / "more.jsonl", purpose="fine-tune")
        job = openai.fine_tuning.jobs.create(
            model="here-v1", training_file=file.id, hyperparameters={"n_epochs": 1}
        )
        wait_until(lambda: openai.fine_tuning.jobs.retrieve(job.id).finished_at)
        model = openai.fine_tuning.jobs.retrieve(job.id).fine_tuned_model
        assert openai.responses.create(model=model, input="Hi").model == model


def test_a_laptop_is_told_what_needs_the_server_and_what_is_wrong_with_its_key(installation, server):
    installation.environment["MODELYARD_URL"] = server.gateway
    assert "needs the server's own machine" in installation.run("gc", expect=2).stderr
    assert "MODELYARD_KEY" in installation.run("status", expect=2).stderr
    assert not list(installation.path.iterdir())

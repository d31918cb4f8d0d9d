"""One home under `modelyard up`, with the real daemon. Each test builds on the one before."""

import json
import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from modelyard.core.processes import Process
from modelyard.core.reporting import every
from tests.end_to_end.looking import QUESTION, TEACHING, checkpoints, reply, runs
from tests.homes import Installation, wait_until, write_chats

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("daemon")]
SETTINGS = {
    "automation": {"sensor_seconds": 10, "teardown_grace_seconds": 0, "schedules": {"flywheel": "* * * * *"}},
}
FLYWHEEL = {"arenas": {"ring": {"flywheel": {"min_new_votes": 5, "training": {"max_steps": 2}}}}}


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny_llama, built_store):
    home = Installation(tmp_path_factory.mktemp("daemon") / "home", tiny_llama)
    shutil.copytree(built_store, home.path / "store")
    home.configure(SETTINGS)
    for name in ("ui", "gateway"):  # while this home is down, any other would take the usual ports
        (home.yard.home.folder("services", name) / "port").write_text("0")
    try:
        home.addresses = home.up()
        yield home
    finally:
        home.close()


@pytest.fixture
def gateway(home):
    with httpx.Client(base_url=home.addresses["gateway"], timeout=120, trust_env=False) as client:
        yield client


@contextmanager
def steady_requests(gateway, model):
    codes = []

    def ask():
        codes.append(None)
        codes[-1] = gateway.post(
            "/v1/chat/completions", json={"model": model, "messages": QUESTION}
        ).status_code

    with every(0.2, ask):
        yield codes


def vote_for_pebble(gateway, voter):
    request = {"arena": "ring", "messages": QUESTION, "temperature": 0}
    battle = gateway.post("/api/v1/battles", json=request)
    if battle.is_success:  # with one model left there are no battles
        winner = "a" if "My name" in battle.json()["a"]["content"] else "b"
        vote = gateway.post(
            f"/api/v1/battles/{battle.json()['id']}/vote", json={"winner": winner, "voter": voter}
        )
        vote.raise_for_status()


def test_votes_retire_the_poor_model_while_no_request_fails(home, gateway):
    dataset = write_chats(home.folder / "chats.jsonl")
    home.submit("--no-wait", name="good", arena="ring", dataset=dataset, training=TEACHING)
    home.spec(name="poor", arena="ring").rename(home.yard.home.folder("inbox") / "poor.yaml")
    for id in ("good-v1", "poor-v1"):
        home.wait_for(id, "deployed")

    with steady_requests(gateway, "ring") as codes:
        for voter in range(30):
            vote_for_pebble(gateway, f"simulated-{voter}")
        home.wait_for("poor-v1", "torndown")
        wait_until(lambda: len(home.processes("modelyard.serving")) == len(checkpoints(home)) == 1)

    assert set(codes) == {200}
    poor = home.json("status", "poor-v1")
    assert [step["status"] for step in poor["history"]] == ["pending", "deployed", "inactive", "torndown"]
    assert "against good-v1" in poor["reason"]
    assert [row["id"] for row in home.json("leaderboard", "--arena", "ring")] == ["good-v1", "poor-v1"]


def test_a_challenger_that_is_trained_on_those_votes_goes_live(home):
    home.configure(SETTINGS | FLYWHEEL)
    challenger = home.wait_for("good-v2", "deployed")
    home.configure(SETTINGS)

    stages = home.yard.journal.stages("good-v2")
    assert (challenger.arena, stages["adapter"].summary["method"]) == ("ring", "dpo")
    assert stages["adapter"].summary["parent_adapter"] == home.yard.journal.stages("good-v1")["adapter"].key
    assert reply(home.addresses["gateway"], "good-v2")
    home.run("teardown", "good-v2")


def test_the_ui_materializes_a_partition(home):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("the Dagster UI is NOT TESTED: `chromium` is not on PATH")
    wait_until(lambda: any(run.is_success for run in runs(home, "refresh_leaderboard")))
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[only_loopback])
        page = browser.new_page(viewport={"width": 1500, "height": 950})
        page.set_default_timeout(120_000)
        page.goto(f"{home.addresses['ui']}/assets/dataset?view=partitions&partition=good-v1")
        page.get_by_role("button", name="Materialize").first.click()
        with page.expect_response(lambda response: "LaunchPipelineExecution" in response.url):
            page.get_by_role("button", name="Launch 1 run").click()
        browser.close()

    def launched():  # sensors launch runs of this job too
        return [run for run in runs(home, "__ASSET_JOB") if "dagster/from_ui" in run.tags]

    [run] = wait_until(lambda: [run for run in launched() if run.is_finished])
    assert (run.is_success, run.tags["dagster/partition"]) == (True, "good-v1")


def test_an_idle_endpoint_sleeps_and_the_next_request_wakes_it(home):
    home.configure(SETTINGS | {"serving": {"idle_seconds": 1}})
    wait_until(lambda: not home.processes("modelyard.serving"))
    home.configure(SETTINGS)
    wait_until(lambda: all(run.is_finished for run in runs(home, "stop_idle_endpoints")))

    assert home.yard.submissions.get("good-v1").asleep
    assert reply(home.addresses["gateway"], "good-v1") == "My name is Pebble."


def test_down_can_keep_the_endpoints(home):
    before = home.processes("modelyard.serving")
    assert home.processes("dagster._daemon")
    home.run("down", "--keep-endpoints")
    assert home.processes("modelyard.serving") == before != []
    for module in ("dagster._daemon", "modelyard.gateway", "orchestration.services"):
        assert home.processes(module) == []
    assert home.up() == home.addresses
    assert home.processes("modelyard.serving") == before


def test_after_a_restart_up_brings_back_even_a_damaged_model_and_signals_no_stranger(home):
    home.run("promote", "good-v1")
    for process in home.processes("orchestration.services") + home.processes():
        with suppress(psutil.Error):
            process.kill()
    wait_until(lambda: not home.processes())
    [weights] = (home.path / "store").rglob("*.gguf")
    weights.unlink()

    with subprocess.Popen(["sleep", "900"], start_new_session=True) as stranger:
        try:
            for record in home.path.rglob("process.json"):
                Process(**json.loads(record.read_text()) | {"pid": stranger.pid}).write(record)
            addresses = home.up()
            wait_until(lambda: home.yard.submissions.get("good-v1").url)
            assert stranger.poll() is None
        finally:
            stranger.kill()
    assert reply(addresses["gateway"], "good") == "My name is Pebble."
    assert home.yard.submissions.get("good-v1").attempt == 1

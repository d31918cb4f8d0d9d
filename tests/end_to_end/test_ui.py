"""What the Dagster UI shows, in Chromium, of one home under `modelyard up`. Each test builds on the one before."""

import re
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

import dagster as dg
import httpx
import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from modelyard import Client
from modelyard.registry.votes import Ballot
from orchestration.instance import open_instance
from tests.end_to_end.looking import graphql, runs
from tests.homes import PATIENCE, Installation, wait_until, write_chats

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ui")]


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny_llama, built_store):
    """Two models that serve, one that failed its stress check, one torn down and one only trained."""
    home = Installation(tmp_path_factory.mktemp("ui") / "home", tiny_llama)
    shutil.copytree(built_store, home.path / "store")
    home.configure({"compute": {"training_slots": 1}, "automation": {"sensor_seconds": 10}})
    try:
        home.addresses, home.client = home.up(), Client(home.path)
        for name in ("good", "poor", "gone"):
            home.client.submit(home.spec(name=name, arena="ring"), wait=False)
        home.client.submit(home.spec(name="slow", stress={"max_p95_seconds": 1e-6}), wait=False)
        home.client.submit(home.spec(name="trained"), until="adapter", wait=False)
        wait_until(lambda: not home.yard.submissions.find("pending"))
        home.client.teardown("gone-v1")
        home.client.promote("good-v1")
        yield home
    finally:
        home.close()


@pytest.fixture(scope="module")
def page(home):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("the Dagster UI is NOT TESTED: `chromium` is not on PATH")
    with sync_playwright() as playwright:
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = playwright.chromium.launch(executable_path=chromium, args=[only_loopback])
        page = browser.new_page(base_url=home.addresses["ui"], viewport={"width": 1700, "height": 1000})
        page.set_default_timeout(PATIENCE * 1000)
        expect.set_options(timeout=PATIENCE * 1000)
        yield page
        browser.close()


@pytest.fixture(scope="module")
def instance(home):
    with open_instance(home.yard) as instance:
        yield instance


@pytest.fixture(autouse=True)
def rest(page):
    yield
    page.goto("about:blank")  # an open page keeps the server busy


def node(home, asset, fields):
    query = f'{{assetNodeOrError(assetKey: {{path: ["{asset}"]}}) {{... on AssetNode {{{fields}}}}}}}'
    return graphql(home.addresses["ui"], query)["assetNodeOrError"]


def colours(home, asset):
    fields = (
        "{... on DefaultPartitionStatuses {materializedPartitions failedPartitions materializingPartitions}}"
    )
    found = node(home, asset, f"assetPartitionStatuses {fields}")["assetPartitionStatuses"]
    return tuple(map(set, found.values()))


def latest(instance, asset):
    event = instance.get_latest_materialization_event(dg.AssetKey(asset))
    return event.asset_materialization.metadata if event else {}


def row(page, *cells):
    """The innermost table row with these cells."""
    found = page.locator("tr:not(:has(tr))")
    for cell in cells:
        found = found.filter(has=page.get_by_text(cell, exact=True))
    return found


def test_an_endpoint_is_green_only_while_it_serves_and_red_where_it_failed(home, page, instance):
    wait_until(lambda: colours(home, "endpoint") == ({"good-v1", "poor-v1"}, {"slow-v1"}, set()))
    page.goto("/assets/endpoint?view=partitions&partition=gone-v1")
    for count in ("Materialized (2)", "Failed (1)", "Missing (2)"):
        expect(page.get_by_text(count)).to_be_visible()
    expect(page.get_by_role("button", name="View all historical events (4)")).to_be_visible()
    assert page.get_by_text("Materialized", exact=True).count() == 0
    assert page.locator("td a[href^='http']").count() == 0

    filters = dg.AssetRecordsFilter(dg.AssetKey("endpoint"), asset_partitions=["gone-v1"])
    [last] = instance.fetch_observations(filters, limit=1).records
    page.goto(f"/assets/endpoint?view=events&time={int(last.timestamp * 1000)}")
    expect(row(page, "status", "torndown")).to_be_visible()
    expect(row(page, "serves_now", "false")).to_be_visible()


def test_an_endpoints_page_gives_its_address_its_origins_and_its_alias(home, page, instance):
    def observed():
        filters = dg.AssetRecordsFilter(dg.AssetKey("endpoint"), asset_partitions=["good-v1"])
        return instance.fetch_observations(filters, limit=1).records[0].asset_observation.metadata

    wait_until(lambda: observed()["promoted"].value != "no")
    page.goto("/assets/endpoint?view=partitions&partition=good-v1")
    facts = {"gateway": home.addresses["gateway"], "base_model": str(home.base_model), "dataset": "none"}
    for name, value in (facts | {"promoted": "yes, as good"}).items():
        expect(row(page, name, value).first).to_be_visible()


def test_a_model_that_is_only_trained_greys_no_asset(home):
    stats = node(home, "quantized_checkpoint", "partitionStats {numPartitions numMaterialized}")[
        "partitionStats"
    ]
    assert stats == {"numPartitions": 4, "numMaterialized": 4}


def test_votes_and_a_retirement_reach_the_list_and_the_leaderboard_and_leave_datasets_fresh(
    home, page, instance
):
    home.yard.votes.add("ring", [Ballot("good-v1", "poor-v1", "a", None, None)] * 41)
    home.wait_for("poor-v1", "inactive")
    wait_until(lambda: "'battles': '41'" in str(latest(instance, "leaderboard")))
    wait_until(lambda: all("inactive" in str(latest(instance, asset)) for asset in ("models", "leaderboard")))

    page.goto("/assets/models")
    expect(row(page, "good-v1", "deployed", "good", "ring", home.addresses["gateway"])).to_be_visible()
    expect(row(page, "slow-v1", "failed")).to_contain_text("max_p95_seconds")
    expect(page.get_by_text("Passing").first).to_be_visible()
    page.goto("/assets/leaderboard")
    expect(row(page, "poor-v1", "inactive")).to_contain_text("41")
    assert node(home, "dataset", 'staleStatus(partition: "good-v1")')["staleStatus"] == "FRESH"
    assert node(home, "models", "staleStatus")["staleStatus"] == "FRESH"


def test_materialize_all_over_mixed_statuses_reaches_a_true_end(home, page, instance):
    before = {each.id: (each.status, each.attempt) for each in home.yard.submissions.find()}
    page.goto("/locations/modelyard/jobs/deploy")
    page.get_by_role("button", name="Materialize all").click()
    page.get_by_role("button", name="All", exact=True).click()
    page.get_by_role("button", name=re.compile("Launch.*backfill")).click()
    [backfill] = wait_until(
        lambda: [each for each in instance.get_backfills() if each.status.value != "REQUESTED"]
    )

    ended = instance.get_runs(dg.RunsFilter(tags={"dagster/backfill": backfill.backfill_id}))
    assert {run.tags["dagster/partition"]: run.status.value for run in ended} == {
        "good-v1": "SUCCESS",
        "poor-v1": "SUCCESS",
        "slow-v1": "FAILURE",
        "gone-v1": "CANCELED",
        "trained-v1": "CANCELED",
    }
    assert {each.id: (each.status, each.attempt) for each in home.yard.submissions.find()} == before
    assert colours(home, "endpoint") == ({"good-v1", "poor-v1"}, {"slow-v1"}, set())
    assert colours(home, "adapter") == (set(before), set(), set())
    page.goto(f"/runs/b/{backfill.backfill_id}")
    expect(page.get_by_text("Failed", exact=True).first).to_be_visible()
    assert page.get_by_text("In progress", exact=True).count() <= 1  # the heading of a column

    page.goto("/assets/endpoint?view=partitions&partition=good-v1")
    expect(row(page, "promoted", "yes, as good").first).to_be_visible()
    for id, status in {"slow-v1": "failed", "trained-v1": "trained"}.items():
        page.goto(f"/assets/adapter?view=partitions&partition={id}")
        expect(row(page, "status", status).first).to_be_visible()


def test_the_form_submits_a_file_as_it_is_and_re_execute_continues_a_terminated_run(home, page, instance):
    spec = home.spec(
        name="typed", dataset=write_chats(home.folder / "chats.jsonl"), training={"max_steps": 2}
    )
    config = {"ops": {"submit": {"config": {"spec_file": str(spec), "until": "adapter"}}}}
    with home.yard.leases.hold("slots:local:train"):
        page.goto(
            "/locations/modelyard/jobs/submit/playground/setup?" + urlencode({"config": yaml.dump(config)})
        )
        page.get_by_role("button", name="Launch Run").click()
        [waiting] = wait_until(
            lambda: [
                each for each in home.yard.submissions.find(name="typed") if "slot" in str(each.progress)
            ]
        )
        assert waiting.document["base_model"] == str(home.base_model)

        page.goto(f"/runs/{runs(home, 'submit')[0].run_id}")
        page.locator(f"a[href='/runs/{waiting.run_id}']").click()
        page.get_by_role("button", name="Terminate").click()
        page.get_by_role("button", name="Terminate 1 run").click()
        home.wait_for("typed-v1", "cancelled")
        wait_until(lambda: instance.get_run_by_id(waiting.run_id).is_finished)

    page.reload()
    page.get_by_role("button", name="Re-execute all").click()
    trained = home.wait_for("typed-v1", "trained")
    assert instance.get_run_by_id(trained.run_id).parent_run_id == waiting.run_id
    assert home.yard.journal.stages("typed-v1")["adapter"].summary["steps"] == 2


PIN = """mutation {launchRun(executionParams: {
    selector: {repositoryLocationName: "modelyard", repositoryName: "__repository__", jobName: "pin"},
    runConfigData: "{ops: {pin: {config: {id: good-v1}}}}"}) {__typename}}"""
SEND_EVERY_WAY = """async ([url, query]) => {
    const link = `${url}?${new URLSearchParams({query})}`, body = JSON.stringify({query});
    const quietly = promise => promise.catch(() => {});
    await quietly(fetch(link, {mode: "no-cors"}));
    await quietly(fetch(link, {mode: "no-cors", method: "POST"}));
    await quietly(fetch(url, {mode: "no-cors", method: "POST", body}));
    await quietly(fetch(url, {method: "POST", body, headers: {"Content-Type": "application/json"}}));
    await quietly(Object.assign(new Image(), {src: link}).decode());
    const socket = new WebSocket(url.replace("http", "ws"), "graphql-ws");
    return new Promise(done => { socket.onopen = () => done("open"); socket.onerror = () => done("refused"); });
}"""


@pytest.fixture
def other_origin(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_page_of_another_origin_launches_nothing(home, page, other_origin):
    ui = home.addresses["ui"]
    page.goto(other_origin)
    assert page.evaluate(SEND_EVERY_WAY, [f"{ui}/graphql", PIN]) == "refused"
    assert page.goto(f"{ui}/graphql?{urlencode({'query': PIN})}").status == 405
    rebound = httpx.post(
        f"{ui}/graphql", json={"query": PIN}, headers={"Host": "other.example"}, trust_env=False
    )
    assert rebound.status_code == 403
    assert not runs(home, "pin")

    assert page.goto("/runs").headers["x-frame-options"] == "SAMEORIGIN"
    assert page.evaluate(SEND_EVERY_WAY, [f"{ui}/graphql", PIN]) == "open"
    assert runs(home, "pin")

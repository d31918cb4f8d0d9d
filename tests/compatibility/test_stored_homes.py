"""A home that a release made opens, serves and is reused under this code. `make_home.py` says what it holds."""

import json
import os
import tarfile
from contextlib import closing

import pytest
import yaml

from modelyard.core.home import Home
from modelyard.installation.yard import Yard
from modelyard.registry.submissions import Journal
from orchestration.api import Client
from tests.compatibility.driver import STOCK, Driver, chat, dagster_history
from tests.compatibility.make_home import HOMES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stored_homes")]
ARCHIVES = {path.name.partition(".")[0]: path for path in sorted(HOMES.glob("*.tar.xz"))}


class StoredHome(Driver):
    def __init__(self, archive, folder):
        # What a home stored must be enough to serve it.
        super().__init__(folder.resolve(), environment=os.environ | {"HF_HUB_OFFLINE": "1"})
        with tarfile.open(archive) as packed:
            packed.extractall(folder, filter="data")
        self.recorded = json.loads((folder / "recorded.json").read_text())
        self.keys = self.recorded["keys"]


@pytest.fixture(scope="module", params=ARCHIVES)
def archive(request):
    return ARCHIVES[request.param]


@pytest.fixture(scope="module")
def stored(archive, tmp_path_factory):
    """The tests that only read share this copy."""
    home = StoredHome(archive, tmp_path_factory.mktemp("stored"))
    yield home
    home.close()


@pytest.fixture(scope="module")
def gateway(stored):
    with stored.gateway(stored.keys["ci"]) as client:
        yield client


@pytest.fixture
def own_copy(archive, tmp_path):
    home = StoredHome(archive, tmp_path)
    yield home
    home.close()


@pytest.fixture
def with_takeover(tmp_path):
    """The first release that had hosted models, the request log, shadows and shared engines."""
    home = StoredHome(ARCHIVES["6081303"], tmp_path)
    yield home
    home.close()


def keys_of(status):
    return {stage["name"]: stage["key"] for stage in status["stages"]}


def differences(then, now, place=""):
    """Yield each recorded value that has changed. An answer may gain fields."""
    if isinstance(then, dict) and isinstance(now, dict):
        for name, value in then.items():
            yield from differences(value, now.get(name, "<missing>"), f"{place}/{name}")
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for number, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{place}/{number}")
    # Ratings are fitted again, and their last digits depend on the CPU.
    elif now != (pytest.approx(then, rel=1e-6) if isinstance(then, float) else then):
        yield f"{place}: was {then!r}, is {now!r}"


def test_every_release_is_stored():
    assert set(ARCHIVES) == {"c140849", "6081303"}


def test_commands_print_what_the_release_printed(stored):
    then = stored.recorded["commands"]
    assert list(differences(then, {command: stored.json(*command.split()) for command in then})) == []


def test_routes_answer_what_the_release_answered(stored, gateway):
    then = stored.recorded["routes"]
    assert list(differences(then, {route: gateway.get(route).json() for route in then})) == []


def test_submissions_the_alias_and_votes_are_listed(stored):
    client = Client(stored.home)
    found = {each.id: each for each in client.submissions("pebble")}
    assert {id: each.status for id, each in found.items()} == {
        "pebble-v1": "deployed",
        "pebble-v2": "torndown",
        "pebble-v3": "trained",
        "pebble-v4": "failed",
    }
    assert found["pebble-v2"].reason.startswith("Nobody asks for it.")
    assert "KL divergence" in found["pebble-v4"].reason
    assert found["pebble-v1"].figures["win_rate"] == 1
    assert ("pebble", "pebble-v1") in [(alias.name, alias.current) for alias in client.aliases()]

    rows = client.leaderboard("support")
    assert [(row.id, row.wins, row.losses, row.ties, row.thumbs_up, row.thumbs_down) for row in rows] == [
        ("pebble-v1", 4, 1, 1, 1, 0),
        ("pebble-v2", 1, 4, 1, 0, 1),
    ]
    # Each row has the fields of the command's JSON as attributes.
    then = stored.recorded["commands"]["leaderboard"]
    assert [name for name in then[0] if not hasattr(rows[0], name)] == []


def test_keys_open_what_they_opened(stored, gateway):
    def answers(key):
        headers = {"Authorization": f"Bearer {key}"}
        return [gateway.get(route, headers=headers).status_code for route in ("/v1/models", "/api/v1/models")]

    assert {name: answers(key) for name, key in (stored.keys | {"unknown": "sk-yard-0"}).items()} == {
        "ci": [200, 200],
        "website": [200, 403],
        "leaked": [401, 401],
        "unknown": [401, 401],
    }


def test_the_deployed_model_answers_by_its_id_alias_and_arena(own_copy):
    # It was taught this answer by a wide margin, so rounding on another CPU does not change it.
    with own_copy.gateway(own_copy.keys["website"]) as gateway:
        replies = [chat(gateway, name) for name in ("pebble-v1", "pebble", "support")]
    said = [(reply["model"], reply["choices"][0]["message"]["content"]) for reply in replies]
    assert said == [("pebble-v1", "My name is Pebble.")] * 3


def test_the_same_spec_is_built_afresh_and_joins_dagsters_history(own_copy):
    def builds():
        return {path.parent.name: path.read_text() for path in own_copy.home.glob("store/*/manifest.json")}

    before, first = builds(), keys_of(own_copy.recorded["commands"]["status pebble-v1"])
    spec = yaml.safe_load((own_copy.folder / "inputs/deployed.yaml").read_text())
    (own_copy.folder / "inputs/again.yaml").write_text(json.dumps(spec | {"safety": {"enabled": False}}))
    again = own_copy.submit("inputs/again.yaml")

    assert (again["id"], again["status"]) == ("pebble-v5", "deployed")
    assert [name for name, key in keys_of(again).items() if key and key == first[name]] == ["base_model"]
    assert builds().items() >= before.items()

    then, now = own_copy.recorded["dagster"], dagster_history(own_copy.home)
    old, new = now["runs"][: len(then["runs"])], now["runs"][len(then["runs"]) :]
    assert now["partitions"] == [*then["partitions"], "pebble-v5"]
    assert old == then["runs"]
    assert [(run["job"], run["status"]) for run in new] == [("deploy", "SUCCESS"), ("score", "SUCCESS")]


@pytest.mark.parametrize("id", ["pebble-v2", "pebble-v3"])
def test_a_stored_spec_is_redeployed_with_the_rows_and_the_adapter_that_it_had(own_copy, id):
    status = own_copy.json("redeploy", id)
    assert (status["status"], status["attempt"]) == ("deployed", 2)
    then, now = keys_of(own_copy.recorded["commands"][f"status {id}"]), keys_of(status)
    assert [name for name in ("base_model", "dataset", "adapter") if now.get(name) != then.get(name)] == []


def test_a_table_that_was_misread_is_read_again_and_a_stored_limit_still_cuts(with_takeover):
    home = with_takeover
    (home.folder / "cut-again.yaml").write_text("from: cut-v1")
    for spec in ("inputs/labels.yaml", "cut-again.yaml"):
        home.submit(spec, "--until", "adapter")
    with closing(Yard(Home(home.home)).database) as database:
        stages = Journal(database).stages
        assert [stages(id)["dataset"].summary["kind"] for id in ("labels-v1", "labels-v2")] == [
            "text",
            "chat",
        ]
        cut = [stages(id)["adapter"].summary["truncated_examples"] for id in ("cut-v1", "cut-v2")]
    assert cut[0] == cut[1] > 0


def test_a_hosted_model_its_shadow_its_log_and_a_shared_engine_carry_on(with_takeover):
    home = with_takeover
    with home.hosted_api(), home.gateway(home.keys["website"]) as gateway:
        asked = {"messages": [{"role": "user", "content": "Is C3 in stock?"}], "tools": [STOCK]}
        reply = gateway.post("/v1/chat/completions", json={"model": "triage", **asked})
        assert reply.headers["x-modelyard-model"] == "triage-v1"
        assert reply.json()["choices"][0]["finish_reason"] == "tool_calls"
        assert [chat(gateway, id)["model"] for id in ("left-v1", "right-v1")] == ["left-v1", "right-v1"]
    urls = [home.json("status", id)["url"] for id in ("left-v1", "right-v1")]
    assert len({url.partition("/members")[0] for url in urls}) == 1
    assert {alias.name: alias.shadow for alias in Client(home.home).aliases()}["triage"] == "triage-v2"

    rows = [json.loads(line) for line in home.run("dataset", "convert", "requests://triage").splitlines()]
    replies = {row["messages"][0]["content"]: row["messages"][-1] for row in rows}
    refunds = [replies.get(f"Where is my refund {number}?", {}).get("content") for number in range(4)]
    assert refunds == ["refunds", "shipping", None, "billing"]
    [call] = replies["Is B2 in stock?"]["tool_calls"]
    assert call["function"] == {"name": "stock", "arguments": '{"sku": "B2"}'}

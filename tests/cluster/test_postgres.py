"""What only a database server can get wrong, and several processes sharing one."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import yaml

from modelyard.core.errors import ModelyardError, TransientError, is_transient
from modelyard.registry.database import Database, Postgresql
from modelyard.registry.holds import Holds
from modelyard.registry.leases import Leases
from modelyard.registry.tables import holds, votes
from tests.gateway.rig import Rig

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("storage")]


@pytest.fixture
def database(postgres):
    with closing(Database(Postgresql(postgres.settings()["url"]))) as database:
        yield database


@pytest.mark.parametrize(
    ("password", "suffix", "fix"),
    [
        ("not-the-password", "", "PGPASSWORD"),
        (None, "_missing", "createdb"),
        (None, "?ssl=1", "follows the ?"),
    ],
)
def test_a_wrong_login_names_the_fix_and_is_not_retried(postgres, monkeypatch, password, suffix, fix):
    url = postgres.settings()["url"] + suffix
    monkeypatch.setenv("PGPASSWORD", password or postgres.environment["PGPASSWORD"])
    with pytest.raises(ModelyardError) as refusal:
        Database(Postgresql(url))
    assert fix in str(refusal.value)
    assert not is_transient(refusal.value)


def test_the_owner_of_the_database_needs_no_other_right(postgres):
    url = postgres.settings()["url"].replace("modelyard@", "plain@")
    postgres.execute(url, f"CREATE ROLE plain LOGIN PASSWORD '{postgres.environment['PGPASSWORD']}'")
    with pytest.raises(ModelyardError, match="Make the user the owner"):
        Database(Postgresql(url))
    postgres.execute(url, f"ALTER DATABASE {url.rpartition('/')[2]} OWNER TO plain")
    with closing(Database(Postgresql(url))) as database:
        assert Holds(database).held() == set()


def test_a_crash_mid_write_is_a_transient_error_and_a_restart_is_ridden_out(postgres, database):
    def write_through_a_crash():
        with database.write() as connection:
            connection.execute(holds.insert().values(key="half", holder="bot", attempt=0))
            postgres.stop()

    with pytest.raises(TransientError, match="Check that the server runs"):
        write_through_a_crash()
    restart = threading.Thread(target=postgres.start)
    restart.start()
    Holds(database).add("whole", "bot")
    restart.join()
    assert Holds(database).held() == {"whole"}


def test_a_lease_does_not_depend_on_the_clock_of_a_machine(database, monkeypatch):
    with Leases(database).hold("slots"):
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 3600)
        assert Leases(database).is_held("slots")


def test_two_gateways_lose_no_vote_and_give_no_version_twice(postgres, minio, tmp_path, monkeypatch):
    def battle_and_vote_twice(number):
        battle = rigs[number % 2].battle("a").raise_for_status().json()["id"]
        ballots = (rig.http.post(f"/api/v1/battles/{battle}/vote", json={"winner": "a"}) for rig in rigs)
        assert [ballot.raise_for_status().json()["repeat"] for ballot in ballots] == [False, True]
        return battle

    def submit(number):
        spec = {"name": "bot", "base_model": "s3://models/base"}
        return rigs[number % 2].http.post("/api/v1/training/jobs", json=spec).raise_for_status().json()["id"]

    monkeypatch.setenv("AWS_ENDPOINT_URL", minio.endpoint_url)
    minio.client().create_bucket(Bucket="models")
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        minio.client().put_object(Bucket="models", Key=f"base/{name}", Body=b"{}")
    settings = {
        "registry": postgres.settings(),
        "store": minio.settings(),
        "arena_defaults": {"voter_cap": None},
    }
    for name in ("one", "two"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "modelyard.yaml").write_text(yaml.safe_dump(settings))
    with Rig(tmp_path / "one") as one, Rig(tmp_path / "two") as two:
        rigs = (one, two)
        one.deploy("x", "a")
        two.deploy("y", "a")
        with one.process(), two.process(), ThreadPoolExecutor(16) as callers:
            battles = list(callers.map(battle_and_vote_twice, range(60)))
            ids = list(callers.map(submit, range(16)))
            boards = [rig.http.get("/api/v1/leaderboard", params={"arena": "a"}).json() for rig in rigs]
        assert sorted(row.battle for row in one.rows(votes)) == sorted(battles)
    assert [row["battles"] for board in boards for row in board] == [60] * 4
    assert set(ids) == {f"bot-v{version}" for version in range(1, 17)}


def test_without_its_database_a_gateway_chats_on_and_acknowledges_no_vote(postgres, tmp_path):
    def vote():
        return rig.http.post(f"/api/v1/battles/{battle}/vote", json={"winner": "a"})

    (tmp_path / "modelyard.yaml").write_text(yaml.safe_dump({"registry": postgres.settings()}))
    with Rig(tmp_path) as rig:
        model, _ = rig.deploy("x", "a"), rig.deploy("y", "a")
        battle = rig.serve().battle("a").json()["id"]
        postgres.stop()
        assert rig.answerers(model.id, 2) == [model.id] * 2
        assert vote().status_code == 503
        postgres.start()
        assert vote().json()["counted"]

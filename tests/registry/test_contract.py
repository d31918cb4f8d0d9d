"""What SQLite and PostgreSQL both promise. Each racer has a connection of its own, as a process would."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from modelyard.arena.leaderboard import leaderboard
from modelyard.arena.preferences import export_preferences
from modelyard.chat.pictures import picture_reference
from modelyard.core.errors import ConflictError, ModelyardError, NotFoundError
from modelyard.core.home import Home
from modelyard.installation.yard import Yard
from modelyard.registry import pictures
from modelyard.registry.database import metadata
from modelyard.registry.keys import Keys, Role
from modelyard.registry.leases import Leases
from modelyard.registry.moving import copy_registry
from modelyard.registry.records import StageRecord, Status
from modelyard.registry.request_log import Exchange
from modelyard.registry.statuses import Draft
from modelyard.registry.tables import holds, installation, leases
from modelyard.registry.traffic import Call, Traffic
from modelyard.registry.votes import Votes
from tests.cluster.conftest import postgres, running_postgres  # noqa: F401
from tests.pictures import drawn, sent
from tests.records import deployed, pending

RACERS = 6
ODD_TEXT = "a\0b'); DROP TABLE votes; %s %(x)s \\ é🙂"


@pytest.fixture(
    params=[
        "sqlite",
        pytest.param("postgresql", marks=[pytest.mark.cluster, pytest.mark.xdist_group("storage")]),
    ]
)
def home(request, home_path):
    home = Home(home_path)
    if request.param == "postgresql":
        home.folder()
        home.settings_file.write_text(f"registry: {request.getfixturevalue('postgres').settings()}")
    return home


@pytest.fixture
def yard(home):
    yard = Yard(home)
    with closing(yard.database):
        yield yard


def race(yard, work):
    """What `work(number)` gives in threads that start together. Those that meet a conflict are left out."""

    def run(number):
        with yard.database.read():
            together.wait(60)  # so that each has a connection ready
        try:
            return [work(number)]
        except ConflictError:
            return []

    together = threading.Barrier(RACERS)
    with ThreadPoolExecutor(RACERS) as pool:
        return [result for results in pool.map(run, range(RACERS)) for result in results]


def test_the_migrations_make_the_tables_that_the_code_expects(yard):
    with yard.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_registry_from_a_newer_release_is_refused(yard):
    with yard.database.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(ModelyardError, match="newer modelyard"):
        Yard(yard.home)


def test_those_who_open_a_new_registry_together_make_it_once(home):
    def open_it(_):
        with closing(Yard(home).database) as database, database.read() as connection:
            return connection.execute(installation.select()).scalar_one()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(open_it, range(4)))) == 1


def test_a_failed_write_leaves_nothing_and_a_reader_keeps_its_view(yard):
    with pytest.raises(KeyError):
        yard.statuses.create([Draft({"name": "bot"}, {}), Draft({}, {})], "test")
    assert yard.submissions.find() == []
    with yard.database.read() as connection:
        assert connection.execute(holds.select()).all() == []
        yard.holds.add("key", "holder")
        assert connection.execute(holds.select()).all() == []
    assert yard.holds.held() == {"key"}


def test_racing_submitters_get_every_version_once(yard):
    versions = race(yard, lambda _: [pending(yard).version for _ in range(4)])
    assert sorted(version for some in versions for version in some) == list(range(1, 4 * RACERS + 1))


def test_a_request_key_makes_one_submission(yard):
    draft = Draft({"name": "bot"}, {})
    ids = race(yard, lambda _: yard.statuses.create([draft], "test", request_key="once")[0].id)
    assert ids == ["bot-v1"] * RACERS


def test_one_of_several_claims_and_one_of_several_moves_wins(yard):
    seen, ends = pending(yard), [Status.DEPLOYED, Status.FAILED, Status.CANCELLED]
    assert sum(race(yard, lambda number: yard.submissions.claim(seen, f"run-{number}"))) == 1
    [moved] = race(yard, lambda number: yard.statuses.move(seen, ends[number % 3], "test", ""))
    assert [change.status for change in yard.submissions.history(seen.id)] == [Status.PENDING, moved.status]


def test_racing_pins_are_all_kept_and_the_first_stands(yard):
    id = pending(yard).id
    pins = race(yard, lambda number: (number % 3, yard.submissions.pin_source(id, str(number % 3), number)))
    assert {(str(address), pin) for address, pin in pins} == set(yard.submissions.get(id).sources.items())


def test_a_cursor_misses_no_line_of_racing_writers(yard):
    def write_or_follow(number):
        for count in range(20):
            if number:
                yard.journal.log(id, "stage", f"{number} {count}")
            else:
                follow()

    def follow():
        seen.extend(yard.journal.lines(id, seen[-1].id if seen else 0))

    id, seen = pending(yard).id, []
    race(yard, write_or_follow)
    follow()
    assert len({line.message for line in seen}) == len(seen) == 20 * (RACERS - 1)


def test_an_alias_never_points_at_a_model_that_was_retired_meanwhile(yard):
    def promote_or_retire(number):
        model = models[number // 2]
        if number % 2:
            return yard.aliases.promote(model.id, "test", "", 0).current
        return yard.statuses.retire(model, "test", "").id

    for round in range(5):
        models = [deployed(yard, f"bot{round}{number}") for number in range(RACERS // 2)]
        assert race(yard, promote_or_retire) == [model.id for model in models]


def test_an_alias_that_was_read_back_compares_as_unchanged(yard):
    first, second = deployed(yard), deployed(yard)
    yard.aliases.promote(first.id, "test", "", 60)
    yard.aliases.promote(second.id, "test", "", 60, seen=yard.aliases.find("bot"))
    yard.aliases.cool(yard.aliases.find("bot"))
    assert yard.aliases.find("bot").warm_until is None
    assert yard.aliases.protected() == {second.id}
    assert yard.aliases.roll_back("bot", "test", "", 60).current == first.id


def test_no_hold_is_taken_while_an_unheld_artifact_is_withdrawn(yard):
    def withdraw():
        holder.start()
        holder.join(0.3)
        assert yard.holds.held() == set()

    holder = threading.Thread(target=yard.holds.add, args=("a_1", "bot"))
    assert yard.holds.if_unheld("a_1", withdraw)
    holder.join()
    assert not yard.holds.if_unheld("a_1", pytest.fail)
    race(yard, lambda _: yard.holds.add("ab1", "bot"))
    assert (yard.holds.drop("bot", "a_"), yard.holds.held()) == ({"a_1"}, {"ab1"})


def test_a_lease_admits_no_more_than_its_capacity(yard):
    def work(number):
        with yard.leases.hold("slots", capacity=2):
            inside.add(number)
            pair.wait(60)
            crowd = len(inside)
            pair.wait(60)
            inside.remove(number)
        return crowd

    inside, pair = set(), threading.Barrier(2)
    assert race(yard, work) == [2] * RACERS
    assert not yard.leases.is_held("slots")


def test_the_lease_of_the_dead_expires(yard):
    with yard.database.write() as connection:
        connection.execute(leases.insert().values(resource="slots", expires_at=yard.database.now() + 0.3))
    with Leases(yard.database).hold("slots"), yard.database.read() as connection:
        assert connection.scalars(leases.select().where(leases.c.expires_at > yard.database.now())).all() == [
            2
        ]


def test_racing_voters_lose_no_vote_and_repeat_none(yard):
    votes = Votes(yard.database)
    battles = [votes.open_battle("ring", "x", "y") for _ in range(10)]
    counted = race(yard, lambda number: sum(votes.vote(id, "a", f"voter {number}").counted for id in battles))
    assert sum(counted) == 10
    assert [(row.id, row.wins, row.losses) for row in leaderboard(yard.database, "ring")] == [
        ("x", 10, 0),
        ("y", 0, 10),
    ]


def test_a_voter_cannot_race_past_the_cap(yard):
    votes = Votes(yard.database, voter_cap=lambda _: 2)
    battles = [votes.open_battle("ring", "x", "y") for _ in range(RACERS)]
    assert sum(race(yard, lambda number: votes.vote(battles[number], "a", "one voter").counted)) == 2


def test_one_name_gets_one_key(yard):
    keys = Keys(yard.database)
    [secret] = race(yard, lambda _: keys.create("app", Role.CHAT))
    keys.revoke("app")
    assert [(key.ending, key.role, bool(key.revoked_at)) for key in keys.all()] == [
        (secret[-4:], "chat", True)
    ]


def test_traffic_is_summed(yard):
    Traffic(yard.database).record([Call("x", at, at / 10, failed=at == 4) for at in (1, 2, 3, 4)])
    own = Traffic(yard.database, "arena:ring", shared=False)
    window = own.window("x", since=2, slow_seconds=0.25)
    assert (window.requests, window.errors, window.slow, own.p90("x", 2)) == (3, 1, 1, 0.3)
    assert own.calls(["x"], 4) == [Call("x", 4, 0.4, failed=True)]


def test_any_text_can_be_stored_and_asked_for(yard, tmp_path):
    model, votes = deployed(yard), Votes(yard.database)
    yard.journal.log(model.id, "stage", ODD_TEXT)
    assert yard.journal.lines(model.id)[0].message.endswith(ODD_TEXT[2:])
    with pytest.raises(NotFoundError):
        yard.submissions.get(ODD_TEXT)
    summary = {"score": 0.25, "worst": f"{ODD_TEXT}\ud800", "loss": math.nan}
    yard.journal.record(StageRecord(model.id, "safety_score", 1, None, 1, False, summary, 0))
    assert yard.journal.stages(model.id)["safety_score"].summary == {
        "score": 0.25,
        "worst": f"{ODD_TEXT}\ud800",
        "loss": None,
    }
    battle = votes.open_battle("ring", "x", "y", [{"role": "user", "content": ODD_TEXT}], "\ud800", "b")
    votes.vote(battle, "a", ODD_TEXT)
    assert export_preferences(yard.database, "ring", "people", tmp_path / "pairs.jsonl") == 1


def test_a_picture_moves_with_the_registry_and_lasts_as_long_as_its_last_use(yard, tmp_path):
    picture, origin = drawn(255), Yard(Home(tmp_path / "origin"))
    chat = [{"role": "user", "content": [sent(picture)]}]
    with closing(origin.database):
        origin.requests.add([Exchange("id", "a", "model:a", {"messages": chat}, {}, True, 0, at=0)], days=1)
        copy_registry(origin.database, yard.database)
    yard.votes.open_battle("ring", "a", "b", chat, "x", "y")
    yard.requests.expire(None)
    assert (yard.requests.get("id"), pictures.find(yard.database, picture_reference(picture))) == (
        None,
        picture,
    )
    yard.votes.forget_unvoted(before=2**40)
    assert pictures.count(yard.database) == 0

"""`modelyard migrate`, from a home with a row in every table."""

from contextlib import closing

import pytest
from dagster._core.definitions.run_request import InstigatorType
from dagster._core.remote_origin import (
    RegisteredCodeLocationOrigin,
    RemoteInstigatorOrigin,
    RemoteRepositoryOrigin,
)
from dagster._core.scheduler.instigation import InstigatorState, InstigatorStatus, SensorInstigatorData

from modelyard.arena.imports import import_votes
from modelyard.chat.pictures import data_url, picture_part
from modelyard.core.errors import ConflictError
from modelyard.core.reporting import SILENT
from modelyard.installation.yard import Yard
from modelyard.registry.database import Database, Postgresql, metadata
from modelyard.registry.keys import Keys, Role
from modelyard.registry.moving import copy_registry
from modelyard.registry.request_log import Exchange
from modelyard.registry.tables import authors, erasures, shadow_calls, successors, uploads
from modelyard.registry.traffic import Call, Traffic, record_usage
from orchestration.instance import open_instance
from orchestration.migration import migrate
from tests.homes import Installation
from tests.records import configure, deployed, pending, record_stage, store_artifact
from tests.seeing import png

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("storage")]


def fill(yard):
    first, second = deployed(yard, arena="ring"), deployed(yard, arena="ring")
    record_stage(yard, first, "adapter", store_artifact(yard, "adapter-1", first).key, note="é\0")
    yard.holds.add(store_artifact(yard, "garbage-1").key, "someone")
    yard.holds.drop("someone")
    yard.journal.log(first.id, "adapter", "done")
    yard.aliases.promote(first.id, "test", "", 60)
    votes = yard.votes
    votes.vote(votes.open_battle("ring", first.id, second.id, None, "a", "b"), "a", "voter")
    votes.thumb("reply", first.id, "ring", True, None, "voter")
    (yard.home.root / "votes.csv").write_text("model_a,model_b,winner\nx,y,tie\n")
    import_votes(yard.votes, yard.home.root / "votes.csv", "ring")
    Keys(yard.database).create("app", Role.CHAT)
    Traffic(yard.database).record([Call(first.id, 1.25, 0.1)])
    logged = Exchange(
        "reply", first.id, "alias:bot", {"prompt": "long " * 99}, {"content": "é\0"}, True, 0.1, 1
    )
    pictured = {"messages": [{"role": "user", "content": [picture_part(data_url(png()))]}]}
    yard.requests.add(
        [logged, Exchange("seen", first.id, "alias:bot", pictured, {"content": "A"}, True, 0.1, 1)], 1
    )
    record_usage(yard.database, [logged])
    with yard.database.write() as connection:
        connection.execute(authors.insert().values(mark="mark", submission=first.id, at=1))
        connection.execute(
            shadow_calls.insert().values((1, second.id, "reply", "f", None, 1, 1, True, None, 1))
        )
        connection.execute(
            successors.insert().values((second.id, 1, 0.9, True, 0.05, 1, 0.5, ["c"], 1, {}, None))
        )
        connection.execute(erasures.insert().values(at=1))
        connection.execute(uploads.insert().values(("id", "chats.jsonl", 2**40, "messages", 1, "test", 1)))


def rows(yard):
    with yard.database.read() as connection:
        return {
            name: connection.execute(table.select().order_by(*table.primary_key)).all()
            for name, table in metadata.tables.items()
            if name != "leases"
        }


def stopped_sensor():
    repository = RemoteRepositoryOrigin(RegisteredCodeLocationOrigin("modelyard"), "__repository__")
    origin = RemoteInstigatorOrigin(repository, "call_webhook")
    return InstigatorState(
        origin, InstigatorType.SENSOR, InstigatorStatus.STOPPED, SensorInstigatorData(cursor="4")
    )


def test_a_home_moves_whole_and_goes_on(installation, postgres, minio):
    fill(installation.yard)
    before = rows(installation.yard)
    assert all(before.values())
    with open_instance(installation.yard) as instance:
        instance.add_instigator_state(stopped_sensor())
    installation.configure({"registry": postgres.settings(), "store": minio.settings()})
    with pytest.raises(ConflictError, match="Run `modelyard migrate`"):
        Yard()

    moved = installation.json("migrate")

    yard = installation.yard
    assert (moved["records"]["submissions"], moved["artifacts"]) == (2, 1)
    assert (yard.database.name, rows(yard)) == (yard.settings.registry.url, before)
    assert (yard.store.all_keys(), yard.store.read(yard.store.find("adapter-1"), "weights")) == (
        ["adapter-1"],
        b"adapter-1",
    )
    with open_instance(yard) as instance:
        assert instance.get_dynamic_partitions("models") == ["bot-v1", "bot-v2"]
        assert instance.all_instigator_state() == [stopped_sensor()]
    assert yard.submissions.history(pending(yard).id)[0].id == len(before["transitions"]) + 1
    assert migrate(yard.home, SILENT).records == {}
    assert [file.parent for file in yard.home.root.rglob("registry.db")] == [yard.home.root / moved["backup"]]


def test_a_database_in_use_is_left_alone_and_a_copy_can_be_repeated(yard, postgres):
    fill(yard)
    with closing(Database(Postgresql(postgres.settings()["url"]))) as target:
        assert copy_registry(yard.database, target) == copy_registry(yard.database, target)
        pending(Yard(yard.home, target), "newer")
        with pytest.raises(ConflictError, match="holds other records"):
            copy_registry(yard.database, target)


def test_a_submission_that_is_being_built_is_waited_for(yard, postgres):
    pending(yard, launcher="command")
    configure(yard, {"registry": postgres.settings()})
    with pytest.raises(ConflictError, match="bot-v1 is being built"):
        migrate(yard.home, SILENT)


def test_a_home_on_servers_is_backed_up_and_restored_into_new_ones(installation, postgres, minio, tmp_path):
    installation.configure({"registry": postgres.settings(), "store": minio.settings()})
    fill(installation.yard)
    before = rows(installation.yard) | {"garbage": []}
    assert installation.json("backup", tmp_path / "backup")["artifacts"] == 1

    restored = Installation(tmp_path / "backup", None)
    restored.configure({"registry": postgres.settings(), "store": minio.settings()})
    restored.run("migrate")
    assert (rows(restored.yard), restored.yard.store.all_keys()) == (before, ["adapter-1"])
    restored.close()

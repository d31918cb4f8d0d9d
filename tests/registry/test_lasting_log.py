"""The request log's storage, on SQLite and on PostgreSQL: what it shares, erases, counts and migrates."""

# ruff: noqa: F811  (the fixtures `home` and `yard` are imported)

import random
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from modelyard.installation.yard import Yard
from modelyard.registry import database, migrations, traffic
from modelyard.registry.config import load_registry_settings
from modelyard.registry.request_log import Exchange, Search
from modelyard.registry.tables import requests, shadow_calls, texts
from tests.cluster.conftest import postgres, running_postgres  # noqa: F401
from tests.commands import run_json
from tests.records import deployed
from tests.registry.test_contract import ODD_TEXT, home, yard  # noqa: F401

SYSTEM = {"role": "system", "content": "Answer for Quillon Bank. " * 120}
TOOLS = [{"type": "function", "function": {"name": "balance", "description": "Looks it up. " * 30}}]
DAY = 86_400


def exchange(id, *messages, at=None, model="bot-v1", route="alias:bot", **fields):
    request = {"messages": [*messages, {"role": "user", "content": f"Question {id}"}], "tools": TOOLS}
    reply = {"role": "assistant", "content": "Yes."}
    return Exchange(str(id), model, route, request, reply, True, 0.5, at or time.time(), **fields)


def count(yard, table):
    with yard.database.read() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


def test_any_history_of_adding_correcting_and_expiring_keeps_requests_texts_and_counts_right(yard):
    rng, now, kept, corrected = random.Random(0), time.time(), {}, set()
    long = [{"role": "user", "content": f"{n} {ODD_TEXT} \ud800" * 9} for n in range(6)]
    for step in range(12):
        new = [
            exchange(
                f"{step}-{n}",
                *rng.choices([*long, None], k=rng.randrange(4)),
                at=now - rng.randrange(9) * DAY,
                model=rng.choice(["a-v1", "b-v1"]),
                outcome=rng.choice(["answered", "failed"]),
                user=ODD_TEXT,
            )
            for n in range(5)
        ]
        if step % 4 == 0:
            yard.requests.correct(new[0], "No.")
            corrected.add(new[0].id)
        yard.requests.add(new, 30)
        yard.requests.expire(days := rng.randrange(9) + 0.5)
        kept |= {each.id: each for each in new}
        kept = {id: each for id, each in kept.items() if id in corrected or each.at > now - days * DAY}

        assert {entry.exchange.id: entry.exchange for entry in yard.requests.each(Search())} == kept
        in_use = {str(turn) for each in kept.values() for turn in each.request["messages"] if turn in long}
        assert count(yard, texts) == len(in_use) + 1
        counted = {row["model"]: row["requests"] for row in yard.requests.counts()}
        assert counted == Counter(each.model for each in kept.values())


def test_forget_reaches_a_shared_text_and_a_user(yard):
    mine = {"role": "user", "content": "I am Zoë Marsh. " * 20}
    logged = [exchange(1, SYSTEM, mine), exchange(2, SYSTEM, mine), exchange(3, SYSTEM, user="cus_4711")]
    yard.requests.add([*logged, exchange(4)], 1)

    assert run_json("forget", "balance", "--dry-run")["rows"] == 0
    assert run_json("forget", "zoë marsh", "--yes")["places"]["requests"] == 2
    assert [each["messages"][0] for each in run_json("requests")][1:] == [SYSTEM]
    assert run_json("forget", "cus_4711", "--yes")["left"] == []
    assert ([each["id"] for each in run_json("requests")], count(yard, texts)) == (["4"], 1)


def test_searches_pages_and_queues_combine(yard):
    odd = {"role": "user", "content": ODD_TEXT}
    logged = [
        exchange(1, SYSTEM),
        exchange(2, odd),
        exchange(3, SYSTEM, outcome="failed"),
        exchange(4, SYSTEM),
    ]
    yard.requests.add(logged, 1)
    yard.votes.thumb("1", "bot-v1", None, False, None, "voter")
    with yard.database.write() as connection:
        for id, agrees in (("2", False), ("4", True)):
            call = {"shadow": "bot-v2", "fingerprint": id, "incumbent_seconds": 1, "at": 1}
            connection.execute(shadow_calls.insert().values(reply_id=id, agrees=agrees, **call))

    def ids(*options):
        return "".join(each["id"] for each in run_json("requests", "bot-v1", *options))

    assert (ids("--search", "quillon"), ids("--search", "%(X)s \\ É🙂")) == ("431", "2")
    assert ids("--search", "quillon", "--before", 4, "--outcome", "answered") == "1"
    assert (ids("--thumb", "down"), ids("--disagreed"), ids("--disagreed", "--outcome", "audit")) == (
        "1",
        "2",
        "",
    )


def test_expiry_leaves_no_text_in_the_file_and_lets_other_writers_in(home_path, monkeypatch):
    monkeypatch.setattr(database, "_TURN_SECONDS", 0)
    with closing((yard := Yard()).database):
        yard.requests.add([exchange(n, SYSTEM, at=1) for n in range(250)], 1)
        left = []

        def meanwhile(seconds):
            if seconds:
                yard.requests.correct(exchange(249), "Kept.")
                left.append(count(yard, requests))

        with monkeypatch.context() as patch:
            patch.setattr(database.time, "sleep", meanwhile)
            yard.requests.expire(1)
        assert (left, count(yard, requests)) == ([150, 50], 1)
        yard.requests.withdraw("249", 1)
    assert b"Quillon" not in b"".join(path.read_bytes() for path in home_path.glob("registry.db*"))


def test_listing_paging_and_counting_do_the_same_work_in_a_log_ten_times_as_long(home_path):
    yard, steps = Yard(), Counter()
    yard.aliases.promote(deployed(yard).id, "test", "", 60)

    def work(size):
        at = time.time()
        yard.requests.add([exchange(f"{size}-{n}", SYSTEM, at=at + n) for n in range(size)], 1)
        middle = yard.requests.get(f"{size}-{size - 20}").exchange
        queries = [yard.requests.counts, yard.requests.version, lambda: yard.requests.expire(1)] + [
            lambda search=search, before=before: yard.requests.newest(search, 5, before)
            for name in (None, "bot", "rare-v1")
            for before in (None, middle)
            for search in (
                *(Search(name), Search(name, since=1), Search(name, outcome="failed")),
                *(Search(name, up=False), Search(name, 1, proposed=True), Search(name, disagreed=True)),
            )
        ]
        for number, query in enumerate(queries):
            with yard.database.read() as connection:
                counter = lambda key=(size, number): steps.update([key])  # noqa: E731
                connection.connection.driver_connection.set_progress_handler(counter, 100)
            query()
        return [steps[size, number] for number in range(len(queries))]

    yard.requests.add([exchange("rare", model="rare-v1"), exchange("failed", outcome="failed")], 1)
    yard.votes.thumb("failed", "bot-v1", None, False, None, "voter")
    small, large = work(300), work(3000)
    assert sum(small) > 100
    assert large == pytest.approx(small, abs=15)


def test_usage_is_summed_by_day_and_by_minute_and_only_the_minutes_expire(yard):
    noon = 100 * DAY + DAY // 2
    answered = [exchange(n, at=noon + n, prompt_tokens=2**30, completion_tokens=2) for n in range(100)]
    traffic.record_usage(yard.database, [each._replace(seconds=int(each.id) + 1) for each in answered])
    traffic.record_usage(yard.database, [exchange("x", at=noon), exchange("y", at=noon, outcome="failed")])
    traffic.record_usage(yard.database, [exchange("z", at=noon, route="alias:other")])
    traffic.Traffic(yard.database).forget(noon + 60)

    good, bad = traffic.usage(yard.database, "alias:bot", noon)
    assert good[:-1] == (
        100 * DAY,
        "alias:bot",
        "bot-v1",
        "answered",
        101,
        100,
        100 * 2**30,
        200,
        0,
        0,
        5050.5,
    )
    assert (bad.outcome, bad.requests) == ("failed", 1)
    assert traffic.percentile(good.latencies, 0.9) == pytest.approx(90, rel=0.05)
    assert [(each.start, each.requests) for each in traffic.usage(yard.database, per="minute")] == [
        (noon + 60, 40)
    ]


def test_a_stored_log_is_migrated_whole_and_shares_its_texts_with_new_requests(home):
    home.folder()
    url = load_registry_settings(home).url if home.settings_file.exists() else None
    dialect = database.Postgresql(url) if url else database.Sqlite(home.root / "registry.db")
    config, tables = Config(), sa.MetaData()
    config.set_main_option("script_location", str(Path(*migrations.__path__)))
    old = [exchange(n, SYSTEM, {"role": "user", "content": ODD_TEXT * (n % 2 * 9)}) for n in range(250)]
    old.append(exchange("plain")._replace(request={"prompt": "Once " * 99}))
    with dialect.engine.begin() as connection:
        connection.exec_driver_sql(dialect.begin_write)
        dialect.prepare(connection)
        config.attributes["connection"] = connection
        command.upgrade(config, "0007")
        tables.reflect(connection)
        rows = [dict(zip(Exchange._fields[:8], each, strict=False), expires_at=1) for each in old]
        connection.execute(tables.tables["requests"].insert(), rows)
    dialect.engine.dispose()

    with closing((yard := Yard(home)).database):
        yard.requests.add([new := exchange("new", SYSTEM)], 1)
        assert [entry.exchange for entry in yard.requests.each(Search("bot-v1"))] == [*old, new]
        assert (count(yard, texts), yard.requests.counts()[0]["requests"]) == (4, 252)
        yard.requests.expire(1)
        assert (count(yard, texts), yard.requests.counts()[0]["requests"]) == (2, 1)

"""What the log records of a request, and how `requests` and `requests://` pick from it."""

import json
from datetime import UTC, datetime

import openai
import pytest
from aiohttp import web

from modelyard import Client
from modelyard.control.intake import submit
from modelyard.core.documents import Document
from modelyard.registry import traffic
from modelyard.registry.request_log import Exchange
from tests.commands import run, run_json
from tests.gateway.rig import HELLO
from tests.homes import wait_until

SYSTEM = {"role": "system", "content": "You work for Élan Bank, at 100% effort. " * 20}


def log(rig, id, text="Hi", day=1, model="bot-v1", system=(), **fields):
    request = {"messages": [*system, {"role": "user", "content": text}]}
    reply = {"role": "assistant", "content": "" if fields.get("outcome") == "failed" else "Said."}
    at = datetime(2026, 3, day, 12, tzinfo=UTC).timestamp()
    rig.yard.requests.add([Exchange(id, model, "alias:bot", request, reply, True, 1, at, **fields)], 36500)


def ids(*options):
    return [each["id"] for each in run_json("requests", *options)]


@pytest.mark.parametrize("days", [1, None])
def test_every_request_is_counted_however_it_ends_and_only_a_whole_reply_is_trained_on(rig, days):
    bot = rig.deploy("bot")
    rig.serve(log_requests_days=days)
    for bot.mode in (500, 400):
        rig.chat(bot.id)
    bot.mode = "ok"
    bot.flowing.clear()
    rig.openai.chat.completions.create(model=bot.id, messages=HELLO, stream=True).close()
    wait_until(lambda: bot.disconnects == 1)
    usage = {"prompt_tokens": 12, "completion_tokens": 3}

    async def answer(*_):
        return web.json_response({"choices": [{"message": {"content": "Yes."}}], "usage": usage})

    bot._answer = answer
    rig.chat(bot.id, user="cus_4711").raise_for_status()
    rig.stop()

    sums = {each.outcome: (each.requests, each.prompt_tokens) for each in traffic.usage(rig.yard.database)}
    assert sums == {"answered": (1, 12), "abandoned": (1, 0), "failed": (1, 0), "refused": (1, 0)}
    logged = [
        (each["outcome"], each["status"], each["completion_tokens"], each["user"])
        for each in run_json("requests")
    ]
    if not days:
        assert logged == []
        return
    assert logged == [
        ("answered", 200, 3, "cus_4711"),
        ("abandoned", 200, None, None),
        ("refused", 400, None, None),
        ("failed", 502, None, None),
    ]
    assert len(run("dataset", "convert", "requests://bot-v1").splitlines()) == 1
    submit(
        rig.yard,
        Document({"name": "next", "base_model": "org/base", "dataset": "requests://bot-v1?since=1d"}, "spec"),
        "test",
    )
    assert run_json("forget", "cus_4711", "--dry-run")["models"] == ["next-v1"]


def test_pages_cover_an_alias_once_even_where_requests_ended_at_the_same_instant(rig):
    for _ in range(2):
        run("promote", rig.deploy("bot").id)
    for number in range(9):
        log(rig, f"r{number}", day=1 + number // 4, model=f"bot-v{1 + number % 2}")
    log(rig, "other", model="other-v1")
    pages = [ids("bot", "--limit", 4)]
    while pages[-1]:
        pages.append(ids("bot", "--limit", 4, "--before", pages[-1][-1]))
    assert pages == [["r8", "r7", "r6", "r5"], ["r4", "r3", "r2", "r1"], ["r0"], []]
    assert "--before r7" in run("requests", "bot", "--limit", 2)
    assert ids("bot", "--since", "2026-03-02", "--before", "2026-03-03") == ["r7", "r6", "r5", "r4"]
    assert [each["id"] for each in Client().requests("bot", limit=1, before="r5")] == ["r4"]
    assert "still kept" in run("requests", "--before", "r99", expect=2)


def test_search_reads_what_people_wrote_in_any_case_and_takes_it_literally(rig):
    log(rig, "shared", system=[SYSTEM])
    log(rig, "quoted", 'Say "a_b"\nto Даша', user="cus_1")
    log(rig, "failed", "Say aXb", outcome="failed", status=429, error="Quota exceeded")
    wanted = {
        "éLAN bank": ["shared"],
        "100%": ["shared"],
        "1%0": [],
        "a_b": ["quoted"],
        '"\nto': ["quoted"],
        "дАША": ["quoted"],
        "CUS_1": ["quoted"],
        "quota": ["failed"],
        "say": ["failed", "quoted"],
        "assistant": [],
        "content": [],
    }
    assert {text: ids("--search", text) for text in wanted} == wanted
    found = rig.serve().http.get("/api/v1/requests", params={"search": "say", "outcome": "failed"}).json()
    assert [(each["status"], each["error"]) for each in found] == [(429, "Quota exceeded")]


def test_a_dataset_takes_a_range_of_dates_and_no_request_that_was_not_answered(rig):
    for day in (1, 2, 3, 4):
        log(rig, f"r{day}", f"day {day}", day)
    for outcome in ("failed", "abandoned"):
        log(rig, outcome, outcome, 2, outcome=outcome)

    def trained(query):
        rows = map(json.loads, run("dataset", "convert", f"requests://bot-v1?{query}").splitlines())
        return [row["messages"][0]["content"] for row in rows]

    assert trained("since=2026-03-02&before=2026-03-04") == ["day 2", "day 3"]
    assert trained("before=2026-03-02T13:00+02:00") == ["day 1"]
    for query, problem in {
        "until=2026-03-04": "give `since`",
        "since=03/02/2026": "not a duration or a date",
    }.items():
        assert problem in run("dataset", "convert", f"requests://bot-v1?{query}", expect=2)
    assert "no reply to correct" in run("correct", "failed", "Fixed.", expect=2)


def test_a_file_can_be_read_back_and_deleted_and_a_job_keeps_its_copy(rig):
    client = rig.serve().openai
    rows = [json.dumps({"prompt": name, "completion": "é"}).encode() + b"\r\n" for name in ("used", "unused")]
    used, unused = (client.files.create(file=("rows.jsonl", each), purpose="fine-tune").id for each in rows)
    client.fine_tuning.jobs.create(model="org/base", training_file=used)
    assert client.files.content(unused).content == rows[1]

    assert [client.files.delete(id).deleted for id in (used, unused)] == [True, True]

    assert (list(client.files.list()), rig.yard.store.all_keys()) == ([], [used.replace("file-", "files-")])
    for call in (client.files.content, client.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(used)

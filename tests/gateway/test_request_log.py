"""What `requests://` holds, and how corrections get there."""

import json
import time

import pytest

from modelyard import Client
from modelyard.control.intake import submit
from modelyard.core.documents import Document
from modelyard.registry.keys import Keys, Role
from modelyard.registry.request_log import Exchange
from modelyard.registry.submissions import update
from tests.commands import run, run_json
from tests.serving.running import json_format

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


def asking(text):
    return [{"role": "user", "content": text}]


def trained(name="bot"):
    """Each question of `requests://NAME`, with the reply that would be trained."""
    rows = map(json.loads, run("dataset", "convert", f"requests://{name}").splitlines())
    return {row["messages"][0]["content"]: row["messages"][-1] for row in rows}


def said(name="bot"):
    return {question: reply["content"] for question, reply in trained(name).items()}


def call(city, name="weather"):
    return json.dumps({"name": name, "arguments": {"city": city}})


def log(rig, id, model="bot-v1", reply="Said.", route="alias:bot", **request):
    message = {"role": "assistant", "content": reply}
    if request.get("tools"):
        function = {"name": "weather", "arguments": '{"city": "Rome"}'}
        message |= {"content": "", "tool_calls": [{"id": "1", "type": "function", "function": function}]}
    exchange = Exchange(id, model, route, {"messages": asking(id), **request}, message, True, 0, time.time())
    rig.yard.requests.add([exchange], 1)
    return exchange


def version(rig, **fields):
    endpoint = rig.deploy("bot")
    with rig.yard.database.write() as connection:
        update(connection, endpoint.id, document=rig.yard.submissions.get(endpoint.id).document | fields)
    return endpoint


def test_after_a_takeover_the_dataset_has_the_incumbent_and_the_corrections(rig):
    version(rig).text, version(rig).text = "Right.", "Wrong."
    run("promote", "bot-v1")
    rig.serve(log_requests_days=1).chat("bot", asking("before"))
    run("promote", "bot-v2", "--shadow")
    run("promote", "bot-v2")
    rig.serve(log_requests_days=1)
    asked = {
        "after": "bot",
        "fixed": "bot",
        "fixed by id": "bot-v2",
        "by id": "bot-v2",
        "old by id": "bot-v1",
    }
    ids = {text: rig.chat(model, asking(text)).json()["id"] for text, model in asked.items()}
    rig.http.post(f"/api/v1/replies/{ids['after']}/thumb", json={"up": True})
    rig.stop()
    for text in ("fixed", "fixed by id"):
        run("correct", ids[text], "Fixed.")

    assert said() == {"before": "Right.", "old by id": "Right.", "fixed": "Fixed.", "fixed by id": "Fixed."}
    assert said("bot-v2")["after"] == "Wrong."


@pytest.mark.parametrize(
    ("specs", "moves", "teachers"),
    [
        ([{}, {"takeover": {"min_agreement": 0.9}}, {"dataset": "/chats.jsonl"}], [1, 2, 3], [1]),
        ([{}, {"dataset": "requests://bot"}], [1, 2, "back"], [1]),
        ([{}, {"dataset": "requests://bot"}, {}], [1, 2, 3], [1, 3]),
        ([{}, {}, {}], [1, 2, "back"], [1]),
        (
            [{"dataset": "/a.jsonl"}, {"dataset": "/b.jsonl"}, {"dataset": "requests://bot"}],
            [1, 2, 3],
            [1, 2],
        ),
    ],
)
def test_only_incumbents_teach_over_generations_and_rollbacks(rig, specs, moves, teachers):
    for spec in specs:
        id = version(rig, **spec).id
        log(rig, id, model=id)
    for move in moves:
        run(*(["rollback", "bot"] if move == "back" else ["promote", f"bot-v{move}"]))
    assert list(said()) == [f"bot-v{number}" for number in teachers]


def test_a_new_submission_does_not_inherit_an_earlier_copy_that_has_a_successors_replies(rig):
    version(rig), version(rig, dataset="requests://bot")
    for id in ("bot-v1", "bot-v2"):
        run("promote", id)
        log(rig, id, model=id)

    def source(**spec):
        [new] = submit(rig.yard, Document({"name": "next", "base_model": "org/base", **spec}, "spec"), "test")
        return new.sources[new.document["dataset"]]

    right, spoiled = source(dataset="requests://bot"), source(dataset="requests://bot-v2")
    rig.yard.submissions.set_sources("next-v1", {"requests://bot": {"key": spoiled["key"]}})
    assert source(**{"from": "next-v1"}) == right
    log(rig, "later")
    assert source(**{"from": "next-v3"}) == right


def test_a_corrected_call_stays_a_call_and_is_checked(rig):
    run("promote", version(rig).id)
    for id in ("one", "two", "none"):
        log(rig, id, tools=TOOLS)
    log(rig, "forced", tools=TOOLS, tool_choice="required")
    log(rig, "json", reply='{"city": "Rome"}', response_format=json_format(CITY))
    for id, text, words in [
        ("one", call("Oslo", "wether"), "Did you mean 'weather'?"),
        ("one", call(7), "at $.city"),
        ("one", call("Oslo")[:-1], "cannot be read as a call"),
        ("one", 'weather(city="Oslo")', "cannot be read as a call"),
        ("one", '{"arguments":{"city":"Rome"},"name":"weather"}', "same as the reply"),
        ("forced", "Which city?", "calls no tool"),
        ("json", '{"town": "Oslo"}', "response format"),
        ("json", '{"city":"Rome"}', "same as the reply"),
    ]:
        assert words in run("correct", id, text, expect=2)
    run("correct", "one", call("Oslo"))
    run("correct", "two", f"[{call('Oslo')}, {call('Bern')}]")
    run("correct", "none", "Which city?")

    def cities(reply):
        return [json.loads(each["function"]["arguments"])["city"] for each in reply.get("tool_calls", ())]

    replies = trained()
    assert [(replies[id]["content"], cities(replies[id])) for id in ("one", "two", "none")] == [
        ("", ["Oslo"]),
        ("", ["Oslo", "Bern"]),
        ("Which city?", []),
    ]


def test_corrections_that_were_stored_unchecked_are_calls_or_are_left_out(rig):
    for each in (version(rig), version(rig, dataset="requests://bot")):
        run("promote", each.id)
    for id, text in {"good": call("Oslo"), "broken": call("Oslo")[:-1], "unchanged": call("Rome")}.items():
        rig.yard.requests.correct(log(rig, id, model="bot-v2", tools=TOOLS), text)
    assert {id: list(reply) for id, reply in trained().items()} == {"good": ["role", "content", "tool_calls"]}


def test_a_correction_can_be_withdrawn_and_its_request_then_expires_again(rig):
    rig.configure(gateway={"log_requests_days": 1})
    run("promote", version(rig).id)
    ways = {
        "command": lambda id: run("correct", id, "--withdraw"),
        "client": Client().withdraw_correction,
        "rest": lambda id: rig.serve().http.delete(f"/api/v1/requests/{id}/correction").raise_for_status(),
    }
    for id, withdraw in ways.items():
        log(rig, id)
        run("correct", id, "Oops.")
        withdraw(id)
    assert said() == dict.fromkeys(ways, "Said.")
    assert "no correction" in run("correct", "rest", "--withdraw", expect=2)
    rig.yard.requests.expire(days=1e-9)
    assert run_json("requests") == []


@pytest.mark.parametrize("days", [1, None])
def test_a_chat_keys_correction_is_a_proposal_until_an_admin_accepts_it(rig, days):
    rig.configure(gateway={"log_requests_days": days})
    run("promote", version(rig).id)
    admin, chat = (
        {"Authorization": f"Bearer {Keys(rig.yard.database).create(role, role)}"}
        for role in (Role.ADMIN, Role.CHAT)
    )
    rig.serve().http.headers.update(chat)
    ids = {
        text: rig.chat("bot", asking(text)).json()["id"] for text in ("command", "rest", "refused", "admin")
    }

    def thumb(text, correction, headers=None):
        body = {"up": False, "correction": correction}
        return rig.http.post(f"/api/v1/replies/{ids[text]}/thumb", json=body, headers=headers)

    statuses = [thumb(text, "New.", admin if text == "admin" else chat).json() for text in ids]
    assert said() == {"admin": "New."}
    assert [each["correction_status"] for each in statuses] == [*["proposed"] * 3, "accepted"]
    assert thumb("command", "Swapped.").status_code == 409
    assert thumb("command", None).is_success
    assert thumb("admin", "Overwritten.").is_success
    assert run("requests", "--proposed").count("proposal: ") == 4

    accept = f"/api/v1/requests/{ids['rest']}/proposal/accept"
    assert rig.http.post(accept).status_code == 403
    assert rig.http.post(accept, headers=admin).json()["correction"] == "New."
    run("correct", ids["command"], "--accept")
    run("correct", ids["refused"], "--reject")
    Client().reject_correction(ids["admin"])
    assert said() == dict.fromkeys(("command", "rest", "admin"), "New.")
    assert Client().requests(proposed=True) == []


def whole(finish="stop", **message):
    return [{"message": {"role": "assistant", **message}, "finish_reason": finish}]


def weather(id, arguments, **more):
    return {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}, **more}


def logged(rig, choices, **fields):
    """The rows of `requests://` after one plain chat, and one that gets this reply."""
    bot = rig.deploy("bot")
    rig.serve(log_requests_days=1).chat(bot.id, asking("plain"))
    bot.choices = choices
    rig.chat(bot.id, asking("asked"), **fields).raise_for_status()
    rig.stop()
    return [json.loads(line) for line in run("dataset", "convert", "requests://bot-v1").splitlines()][1:]


@pytest.mark.parametrize(
    ("choices", "fields"),
    [
        (whole("content_filter", content="First open the"), {}),
        (whole("error", content="First open the"), {}),
        (whole(content="Hello."), {"tools": [{"type": "custom", "custom": {"name": "sql"}}]}),
        (whole(content="Hello."), {"tools": [*TOOLS, {"type": "web_search"}]}),
    ],
)
def test_a_reply_that_cannot_be_learned_is_left_out_and_is_no_bad_row(rig, choices, fields):
    assert logged(rig, choices, **fields) == []


def test_a_thought_in_parts_is_logged_as_its_text(rig):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "It is about money."}]}
    [row] = logged(rig, whole(content=[thought, {"type": "text", "text": "billing"}]))
    assert row["messages"][-1]["reasoning_content"] == "It is about money."


@pytest.mark.parametrize("index", [{}, {"index": 0}])
def test_streamed_calls_that_share_an_index_are_told_apart_by_their_ids(rig, index):
    rest = {"function": {"arguments": '"Rome"}'}, **index}
    pieces = [weather("1", '{"city": "Oslo"}', **index), weather("2", '{"city": ', **index), rest]
    [row] = logged(rig, [{"delta": {"tool_calls": [each]}} for each in pieces], tools=TOOLS, stream=True)
    calls = row["messages"][-1]["tool_calls"]
    assert calls == [weather("1", '{"city": "Oslo"}'), weather("2", '{"city": "Rome"}')]


def test_a_call_in_the_older_form_is_trained_with_its_functions(rig):
    reply = whole("function_call", function_call={"name": "weather", "arguments": '{"city": "Oslo"}'})
    [row] = logged(rig, reply, functions=[TOOLS[0]["function"]])
    assert row["tools"] == TOOLS


def test_a_miswritten_call_in_place_of_prose_is_not_trained_as_prose(rig):
    run("promote", version(rig).id)
    prose = {"role": "assistant", "content": "Sunny."}
    request = {"messages": asking("one"), "tools": TOOLS}
    rig.yard.requests.add([Exchange("one", "bot-v1", "alias:bot", request, prose, True, 0, time.time())], 1)
    for text in (
        call("Oslo")[:-1],
        call("Oslo").replace("arguments", "parameters"),
        call("Oslo").replace('"', "'"),
        f"```json\n{call('Oslo')}\n```",
        'weather(city="Oslo")',
    ):
        assert "cannot be read as a call" in run("correct", "one", text, expect=2)
    for text in ('{"weather": "sunny"}', "weather (in Oslo) is sunny"):
        run("correct", "one", text)
        assert said() == {"one": text}

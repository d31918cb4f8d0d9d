"""A hosted model, a blend and a function, asked through the gateway, which runs them itself."""

import json
import sys
import time
from collections import Counter

import pytest

from modelyard.control.intake import submit
from modelyard.core.documents import Document
from modelyard.installation.models import draw_order
from modelyard.registry.records import Status
from tests.evaluation.conftest import scripted, speaker  # noqa: F401
from tests.gateway.conftest import rig  # noqa: F401
from tests.gateway.rig import HELLO
from tests.homes import wait_until
from tests.orchestration.cli.test_arena import modelyard  # noqa: F401
from tests.records import configure, deployed

KEY = "a-planted-key-1234"
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def events(response):
    return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]


def said(response):
    if response.headers["content-type"].startswith("text/event-stream"):
        return [event["choices"][0]["delta"].get("content") for event in events(response)]
    return response.json()["choices"][0]["message"]["content"]


@pytest.fixture
def yard(rig):  # noqa: F811
    return rig.yard


@pytest.fixture
def member(yard, scripted):  # noqa: F811
    def deploy(name, answer):
        server = scripted(answer)
        yard.submissions.set_endpoint(deployed(yard, name), server.url)
        return server

    return deploy


@pytest.fixture
def serve(rig):  # noqa: F811
    """Deploys a spec, and gives a function that chats with it."""

    def start(**spec):
        [submission] = submit(rig.yard, Document({"name": "bot", **spec}, "spec"), "test")
        rig.yard.statuses.move(submission, Status.DEPLOYED, "test", "")
        rig.serve()
        return lambda model=submission.id, **body: rig.chat(model, **body)

    return start


@pytest.fixture
def api(yard, scripted, monkeypatch):  # noqa: F811
    def start(answer, **fields):
        server = scripted(answer)
        monkeypatch.setenv("THEIRS", KEY)
        entry = {"url": f"{server.url}/v1", "model": "big", "api_key_variable": "THEIRS", **fields}
        configure(yard, {"external": {"incumbent": entry}})
        return server

    return start


@pytest.fixture
def function(yard, serve):
    def start(*lines, **settings):
        code = "\n    ".join(["def reply(request, ask):", *lines])
        yard.home.folder().joinpath("router.py").write_text(code)
        configure(yard, {"functions": {"router": {"function": "router.py:reply", **settings}}})
        return serve(function="router")

    return start


def test_a_request_arrives_as_it_was_sent_with_none_of_our_defaults(api, serve):
    server = api(speaker("Hi"))
    asked = {"tools": [{"type": "function"}], "response_format": {"type": "json_object"}, "store": True}

    reply = serve(external="incumbent")(**asked)

    assert (said(reply), reply.headers["x-modelyard-model"]) == ("Hi", "bot-v1")
    assert server.bodies == [{"messages": HELLO, "model": "big", **asked}]
    assert server.keys == {f"Bearer {KEY}"}


def test_what_the_spec_wrote_is_a_default_even_where_it_equals_ours(api, serve):
    server = api(speaker("Hi"))
    chat = serve(external="incumbent", generation={"temperature": 0.7, "max_output_tokens": 9})

    chat()
    chat(temperature=0, max_completion_tokens=3)

    sent = [{name: body[name] for name in body.keys() - {"messages", "model"}} for body in server.bodies]
    assert sent == [{"temperature": 0.7, "max_tokens": 9}, {"temperature": 0, "max_completion_tokens": 3}]


def test_a_hosted_model_takes_what_it_ordinarily_would_and_no_more(api, serve):
    server = api(speaker("Hi"))
    chat = serve(external="incumbent")

    asked = [(1, 128_000), (4, 16_384), (1, 1_000_000), (128, 16_384)]
    assert [chat(n=n, max_tokens=tokens).status_code for n, tokens in asked] == [200, 200, 200, 400]
    assert [body["max_tokens"] for body in server.bodies] == [128_000, 16_384, 1_000_000]


def test_a_stream_passes_piece_by_piece_and_one_that_breaks_off_says_so(api, serve):
    server = api(speaker("a\u2028b"))
    chat = serve(external="incumbent")
    assert said(chat(stream=True)) == ["a", "\u2028", "b"]

    server.answer = lambda body: speaker("ab")(body).replace(b"data: [DONE]", b"")
    assert "ended its stream early" in events(chat(stream=True))[-1]["error"]["message"]


def test_a_refusal_keeps_its_meaning_shows_neither_key_nor_address_and_is_not_paid_for_twice(
    api, serve, caplog
):
    server = api(speaker("Hi"))
    chat = serve(external="incumbent")
    for theirs, ours in [(400, 400), (429, 429), (401, 502), (404, 404), (503, 503), (b"<html>", 502)]:
        server.answer, server.bodies = lambda _, answer=theirs: answer, []

        reply = chat()

        assert (reply.status_code, len(server.bodies)) == (ours, 1)
        assert KEY not in reply.text + caplog.text
        assert server.url not in reply.text


def test_an_api_that_knows_only_the_newer_name_of_the_limit_gets_that(api, serve, yard):
    server = api(speaker("Hi"), max_tokens_name="max_completion_tokens")

    assert said(serve(external="incumbent")(max_tokens=8)) == "Hi"
    assert server.bodies == [{"messages": HELLO, "model": "big", "max_completion_tokens": 8}]
    configure(yard, {"external": {"openai": {"url": "https://api.openai.com/v1", "model": "big"}}})
    assert yard.settings.external["openai"].limit_name == "max_completion_tokens"


def test_a_missing_key_is_not_the_models_error(api, serve, monkeypatch, rig, modelyard, caplog):  # noqa: F811
    api(speaker("Hi"))
    monkeypatch.delenv("THEIRS")

    assert serve(external="incumbent")().status_code == 502
    assert "Put it in $THEIRS" in caplog.text
    assert "Put it in $THEIRS" in modelyard("chat", "bot-v1", "Hi", code=2).err
    assert "127.0.0.1" not in json.dumps(rig.yard.submissions.get("bot-v1").document)
    assert rig.traffic(rig.yard.submissions.get("bot-v1")) == (0, 0)


def test_a_hosted_model_is_reached_through_the_environments_proxy(api, serve, monkeypatch):
    proxy = api(speaker("Hi"), url="http://hosted.invalid/v1")
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    assert said(serve(external="incumbent")()) == "Hi"
    assert proxy.keys == {f"Bearer {KEY}"}


def test_it_takes_its_share_of_an_arena_beside_an_endpoint(api, serve, rig):  # noqa: F811
    api(speaker("Hi"))
    rig.deploy("own", "ring")
    serve(external="incumbent", arena="ring")
    assert set(rig.answerers("ring", 30)) == {"bot-v1", "own-v1"}
    assert not rig.starts


def test_members_are_drawn_by_weight_and_a_seed_repeats_the_draw():
    def draws():
        return [list(draw_order({"a": 3, "b": 1}, {"seed": seed, "messages": HELLO})) for seed in range(2000)]

    assert 1430 < Counter(first for first, _ in draws())["a"] < 1570
    assert draws() == draws()


def test_each_reply_draws_anew_and_names_its_member(member, serve, yard):
    servers = member("a", speaker("A")), member("b", speaker("B"))
    chat = serve(blend={"a-v1": 1, "b-v1": 1})

    replies = [chat(response_format={"type": "json_object"}) for _ in range(30)]

    assert {(said(each), each.json()["member"], each.json()["model"]) for each in replies} == {
        ("A", "a-v1", "bot-v1"),
        ("B", "b-v1", "bot-v1"),
    }
    assert all(body["response_format"] for server in servers for body in server.bodies)
    assert servers[0].keys == {f"Bearer {yard.endpoint_key}"}
    [event] = events(chat(stream=True))
    assert event["member"] == event["choices"][0]["delta"]["content"].lower() + "-v1"


def test_another_member_answers_for_one_that_fails_but_not_for_the_callers_mistake(member, serve):
    first, second = member("a", lambda _: 500), member("b", speaker("B"))
    chat = serve(blend={"a-v1": 1e9, "b-v1": 1e-9})
    assert said(chat()) == "B"

    first.answer = lambda _: 400
    assert (chat().status_code, len(second.bodies)) == (400, 1)


def test_a_text_is_a_reply_whole_or_streamed(function, modelyard):  # noqa: F811
    chat = function("return request['messages'][-1]['content'].upper()")
    assert (said(chat()), said(chat(stream=True))) == ("HELLO", ["HELLO", None])
    assert modelyard("chat", "model:bot-v1", "Hi").out == "HI\n"


def test_yielded_texts_are_streamed_or_joined(function):
    chat = function("yield 'a'", "yield 'b'")
    assert (said(chat()), said(chat(stream=True))) == ("ab", ["a", "b", None])


def test_a_message_can_call_tools(function):
    chat = function(f"return {{'tool_calls': [{CALL}]}}")

    [choice] = chat().json()["choices"]
    assert (choice["message"]["tool_calls"], choice["finish_reason"]) == ([CALL], "tool_calls")
    assert events(chat(stream=True))[0]["choices"][0]["delta"]["tool_calls"] == [CALL | {"index": 0}]


def test_it_reads_one_model_and_hands_the_request_to_another_which_streams(function, member, yard):
    sorter, expert = member("sorter", speaker("expert")), member("expert", speaker("Hi"))
    yard.aliases.promote("expert-v1", "test", "", 0)
    chat = function("return ask(ask('sorter-v1', tools=None, max_tokens=1).text)")

    assert said(chat(stream=True, tools=["t"])) == ["H", "i"]
    assert sorter.bodies == [{"messages": HELLO, "model": "sorter-v1", "max_tokens": 1}]
    assert expert.bodies == [{"messages": HELLO, "model": "expert-v1", "stream": True, "tools": ["t"]}]


def test_a_reply_that_was_read_is_not_asked_for_again(function, member):
    server = member("small", speaker("Hi"))
    chat = function("draft = ask('small-v1')", "return draft if draft.text else 'no'")

    assert (said(chat(stream=True)), len(server.bodies)) == (["Hi", None], 1)


@pytest.mark.parametrize(
    ("line", "explanation"),
    [
        ("raise SystemExit(__import__('os').environ['THEIR_KEY'])", "failed: SystemExit: [redacted]"),
        ("return 7", "no reply"),
        ("yield None", "TypeError"),
        ("return ask('nobody').text", "nobody"),
        ("return ask('bot-v1')", "a model asks itself"),
        ("return (", "functions.router: router.py:reply cannot be loaded (SyntaxError"),
    ],
)
def test_its_faults_are_explained_to_the_owner_only_and_keep_secrets(
    function, monkeypatch, caplog, line, explanation
):
    monkeypatch.setenv("THEIR_KEY", "a-planted-key")
    chat = function(line)

    for reply in (chat(), chat(stream=True)):
        assert (reply.status_code, "Error" in reply.text) == (502, False)
    assert explanation in caplog.text
    assert "a-planted-key" not in caplog.text


def test_a_cancelled_task_within_a_function_is_its_failure_and_not_a_silence(function):
    chat = function("raise __import__('asyncio').CancelledError", timeout_seconds=10)
    assert chat().status_code == 502


def test_a_function_that_hangs_takes_only_so_many_threads(function, monkeypatch):
    monkeypatch.setattr("modelyard.installation.models._MAX_HUNG_CALLS", 2)
    chat = function("__import__('time').sleep(5)", timeout_seconds=0.05)
    assert [chat().status_code for _ in range(3)] == [504, 504, 502]


def test_a_generator_that_its_caller_left_is_closed_and_can_still_ask_meanwhile(function, member, rig):  # noqa: F811
    auditor = member("auditor", speaker("Noted"))
    # The reply is read in a helper thread, so that a blocked gateway fails this test instead of hanging it.
    function(
        "import threading",
        "try:",
        "    for _ in range(1000): yield 'a' * 100_000",
        "except GeneratorExit:",
        "    asking = threading.Thread(target=lambda: ask('auditor-v1').text, daemon=True)",
        "    asking.start(); asking.join(5)",
        "    if not asking.is_alive(): ask('auditor-v1').text",
    )
    body = {"model": "bot-v1", "messages": HELLO, "stream": True}
    with rig.http.stream("POST", "/v1/chat/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        time.sleep(0.5)  # the unread stream backs up, so the generator is idle when the caller leaves

    wait_until(lambda: len(auditor.bodies) == 2, 15)


def test_a_new_version_runs_the_edited_code_of_a_package(yard, serve, tmp_path, monkeypatch):
    (package := tmp_path / "packages" / "routers").mkdir(parents=True)
    (package / "__init__.py").write_text("from routers.rules import reply")
    monkeypatch.syspath_prepend(package.parent)
    configure(yard, {"functions": {"router": {"function": "routers:reply"}}})
    try:
        (package / "rules.py").write_text("def reply(request, ask): return 'old'")
        chat = serve(function="router")
        assert said(chat()) == "old"

        (package / "rules.py").write_text("def reply(request, ask): return 'edited'")
        [edited] = submit(yard, Document({"from": "bot-v1"}, "spec"), "test")
        yard.statuses.move(edited, Status.DEPLOYED, "test", "")
        assert [said(chat(id)) for id in ("bot-v2", "bot-v1")] == ["edited", "old"]
    finally:
        for name in ("routers", "routers.rules"):
            sys.modules.pop(name, None)

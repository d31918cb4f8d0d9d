"""What one model's replies and one caller's requests leave behind when another model or caller comes next."""

import pytest

from modelyard.control.intake import submit
from modelyard.control.promotion import promote
from modelyard.core.documents import Document
from modelyard.registry.keys import Keys, Role
from modelyard.registry.records import Status
from tests.commands import run, run_json
from tests.gateway.provider import KEY
from tests.gateway.test_providers import PICTURE, anthropic_at, asking
from tests.gateway.test_providers import provider as provider
from tests.homes import wait_until

pytestmark = pytest.mark.xdist_group("clients")


def test_a_response_is_continued_only_with_the_key_that_stored_it(rig):
    bot = rig.deploy("bot")
    keys = {name: Keys(rig.yard.database).create(name, Role.CHAT) for name in ("ann", "bob")}

    def post(name, path="responses", **fields):
        headers = {"x-api-key": keys[name]}
        return rig.http.post(f"/v1/{path}", json={"model": bot.id, **fields}, headers=headers)

    rig.serve(log_requests_days=1)
    stored = post("ann", input="Private").json()["id"]
    unstored = post("ann", input="Private", store=False).json()["id"]
    chat = post("ann", "chat/completions", messages=asking("Private")).json()["id"]
    for _ in ("from memory", "from the log"):
        statuses = [
            post(name, input="What did I say?", previous_response_id=id).status_code
            for name, id in (("ann", stored), ("bob", stored), ("ann", unstored), ("ann", chat))
        ]
        assert statuses == [200, 400, 400, 400]
        rig.serve(log_requests_days=1)


def test_a_provider_is_not_sent_item_ids_or_thoughts_that_it_would_refuse_as_not_its_own(rig, provider):
    own = rig.deploy("own")
    own.text, own.reasoning = "Hello.", "A greeting."
    respond, anthropic = rig.openai.responses.create, anthropic_at(rig.url)

    ours, theirs = (respond(model=model, input="Hi").output for model in (own.id, "gpt"))
    respond(model="gpt", input=[*asking("Hi"), *ours, *asking("And?"), *theirs, *asking("Why?")])
    items = provider.seen[-1].body["input"]
    assert [item.get("id") for item in items] == [None, None, None, "rs_1", "msg_1", None]
    assert items[1]["content"][0]["text"] == "Hello."

    chat = asking("Hi")
    for model in (own.id, "claude", "claude"):
        reply = anthropic.messages.create(model=model, max_tokens=500, messages=chat)
        chat = [*chat, {"role": "assistant", "content": reply.content}, *asking("And?")]
    replies = provider.seen[-1].body["messages"][1::2]
    assert [[block["type"] for block in turn["content"]] for turn in replies] == [
        ["text"],
        ["thinking", "text"],
    ]


def test_a_shadow_is_not_sent_the_idempotency_key_that_would_replay_the_incumbents_reply(rig, provider):
    [shadow] = submit(rig.yard, Document({"name": "gpt", "external": "embed"}, "spec"), "test")
    rig.yard.statuses.move(shadow, Status.DEPLOYED, "test", "")
    promote(rig.yard, shadow.id, "test", shadow=True)
    headers = {"Idempotency-Key": "once", "OpenAI-Beta": "new"}

    rig.serve().openai.chat.completions.create(model="gpt", messages=asking("Hi"), extra_headers=headers)

    wait_until(lambda: len(provider.seen) == 2)
    assert [(each.headers.get("idempotency-key"), each.headers["openai-beta"]) for each in provider.seen] == [
        ("once", "new"),
        (None, "new"),
    ]


def test_a_continued_response_drops_its_instructions_and_keeps_a_system_message_of_its_input(rig):
    bot = rig.deploy("bot")
    bot.text, system = "Hello.", {"role": "system", "content": "Always."}
    rig.serve(log_requests_days=1)
    told, untold = (
        rig.openai.responses.create(model=bot.id, input=[system, *asking("Hi")], instructions=each).id
        for each in ("Once.", None)
    )
    for _ in ("from memory", "from the log"):
        for id, new in ((told, []), (told, ["New."]), (untold, []), (untold, ["New."])):
            rig.openai.responses.create(
                model=bot.id, input="And?", previous_response_id=id, instructions="".join(new) or None
            )
            said = [turn["content"] for turn in bot.requests[-1]["messages"]]
            assert said == [*new, "Always.", "Hi", "Hello.", "And?"]
        rig.serve(log_requests_days=1)


def test_a_providers_response_is_polled_cancelled_and_deleted_only_with_the_key_that_asked(rig, provider):
    own = rig.deploy("gpt")
    keys = {name: Keys(rig.yard.database).create(name, Role.CHAT) for name in ("ann", "bob")}

    def send(name, method, path, **options):
        return rig.http.request(method, f"/v1/responses{path}", headers={"x-api-key": keys[name]}, **options)

    rig.serve()
    id = send("ann", "POST", "", json={"model": "gpt", "input": "Hi", "background": True}).json()["id"]
    promote(rig.yard, own.id, "test")
    rig.serve()
    calls = [("GET", "?include=x"), ("GET", "/input_items"), ("POST", "/cancel"), ("DELETE", "")]
    for method, rest in calls:
        assert send("bob", method, f"/{id}{rest}").status_code == 404
        reply = send("ann", method, f"/{id}{rest}").raise_for_status()
        assert (reply.json()["asked"], reply.headers["x-request-id"]) == (method, "req_1")
    assert [(each.path, each.headers["authorization"]) for each in provider.seen[1:]] == [
        (f"/v1/responses/{id}{rest}", f"Bearer {KEY}") for _, rest in calls
    ]
    stream, gone = (send("ann", "GET", f"/{id}?{query}") for query in ("stream=true", "include=gone"))
    assert (stream.headers["content-type"], "in_progress" in stream.text) == ("text/event-stream", True)
    assert (gone.status_code, gone.json()) == (404, {"error": {"message": "It is gone."}})
    ours = send("ann", "POST", "", json={"model": "gpt", "input": "Hi"}).json()["id"]
    assert "hosted model" in send("ann", "GET", f"/{ours}").json()["error"]["message"]


def test_large_pictures_and_files_reach_the_provider_whole_and_leave_room_in_the_log(
    rig, provider, monkeypatch
):
    monkeypatch.setattr("modelyard.gateway.ledger._UNWRITTEN_BYTES", 150_000)
    data, own = "A" * 200_000, rig.deploy("own")
    picture = {"type": "input_image", "image_url": PICTURE + data}
    bodies = [
        ("chat/completions", "gpt", "messages", {"type": "image_url", "image_url": {"url": PICTURE + data}}),
        ("responses", "gpt", "input", {"type": "input_file", "file_data": data}),
        ("messages", "claude", "messages", {"type": "document", "source": {"type": "base64", "data": data}}),
        ("responses", own.id, "input", picture),
    ]
    rig.serve()
    for path, model, field, part in bodies:
        content = [part, {"type": "text", "text": "What is it?"}]
        reply = rig.http.post(f"/v1/{path}", json={"model": model, field: asking(content)}).raise_for_status()
    continued = {"model": own.id, "input": "And?", "previous_response_id": reply.json()["id"]}
    rig.http.post("/v1/responses", json=continued).raise_for_status()
    assert all(data in str(body) for body in [*(each.body for each in provider.seen), *own.requests])
    assert rig.http.get("/health").json() == {"status": "ok"}

    assert rig.serve().http.post("/v1/responses", json=continued).status_code == 400
    assert len(run_json("requests", "--search", "What is it?")) == 5
    assert run_json("requests", "--search", "A" * 100) == []


@pytest.mark.parametrize("name", ["gpt", "claude"])
def test_cached_tokens_are_billed_at_their_own_prices_and_never_at_a_guess(rig, provider, name):
    promote(rig.yard, rig.deploy(name).id, "test", shadow=True)
    rig.serve()
    for stream in (False, True):
        asked = {"model": name, "stream": stream, "messages": asking("cached"), "max_tokens": 500}
        rig.http.post("/v1/messages", json=asked).raise_for_status()
        rig.http.post("/v1/responses", json={"model": name, "stream": stream, "input": "cached"})
    rig.stop()

    def report(**price):
        api = {"url": provider.url, "model": "big", "price": {"input": 1e6, "output": 1e7, **price}}
        rig.configure(external={name: api})
        found = run_json("report", name)
        return found["cost"], found["saved"], found["missing_price"]

    assert report() == (None, None, f"external.{name}.price.cached_input")
    assert f"external.{name}.price.cached_input" in run("report", name)
    assert report(cached_input=1e5) == (None, None, f"external.{name}.price.cache_write")
    assert report(cached_input=1e5, cache_write=2e6) == (pytest.approx(4 * (2 + 0.4 + 2 + 30)), 0, None)

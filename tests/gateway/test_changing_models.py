"""What one model's replies and one caller's requests leave behind when another model or caller comes next."""

import pytest

from modelyard.control.intake import submit
from modelyard.control.promotion import promote
from modelyard.core.documents import Document
from modelyard.registry.keys import Keys, Role
from modelyard.registry.records import Status
from tests.gateway.test_providers import anthropic_at, asking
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

"""The real clients of OpenAI and Anthropic, through the gateway, to a stand-in for a hosted provider."""

import asyncio
import json
import random

import httpx
import openai
import pytest

from modelyard import Client
from modelyard.control.intake import submit
from modelyard.control.promotion import promote
from modelyard.core.documents import Document
from modelyard.registry.records import Status
from tests.commands import run, run_json
from tests.gateway.provider import ARGUMENTS, ERRORS, KEY, SIGNATURE, USEFUL_HEADERS, Provider
from tests.gateway.test_fuzzing import mutated
from tests.homes import wait_until
from tests.records import record_stage

pytestmark = pytest.mark.xdist_group("clients")

PARAMETERS = {"type": "object", "properties": {"sku": {"type": "string"}}}
FUNCTION = {"name": "stock", "parameters": PARAMETERS}
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
RESPONSE_TOOLS = [{"type": "function", **FUNCTION}]
MESSAGE_TOOLS = [{"name": "stock", "input_schema": PARAMETERS}]
PICTURE = "data:image/png;base64,AAAA"
HOP_BY_HOP = ("host", "content-length", "accept", "accept-encoding", "connection", "cookie")


def asking(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def provider(rig, monkeypatch):
    """It is deployed as `gpt-v1` and, in Anthropic's API, as `claude-v1`. Each is promoted, and requests are logged."""
    monkeypatch.setenv("THEIRS", KEY)
    with Provider() as provider:
        entry = {"url": f"{provider.url}/v1", "model": "big", "api_key_variable": "THEIRS"}
        external = {"gpt": entry, "claude": entry | {"api": "anthropic"}, "embed": entry | {"model": "small"}}
        rig.configure(external=external, judge=external["claude"], gateway={"log_requests_days": 1})
        rig.yard.refresh_settings()
        for name in ("gpt", "claude"):
            [submission] = submit(rig.yard, Document({"name": name, "external": name}, "spec"), "test")
            rig.yard.statuses.move(submission, Status.DEPLOYED, "test", "")
            promote(rig.yard, submission.id, "test")
        rig.serve()
        yield provider


def anthropic_at(url, key="none"):
    import anthropic

    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)


def rows(rig, name):
    rig.stop()
    return [json.loads(line) for line in run("dataset", "convert", f"requests://{name}").splitlines()]


def outcome(call, **arguments):
    """All that a client learns from a call: its result or its error, and the useful headers."""
    try:
        result = call(**arguments)
        if hasattr(result, "model_dump"):
            return result.model_dump(warnings=False), result._request_id
        return [event.model_dump(warnings=False) for event in result], result.response.headers["x-request-id"]
    except Exception as error:
        if not hasattr(error, "body"):
            raise
        headers = error.response.headers if hasattr(error, "response") else {}
        return type(error), error.body, [headers.get(name) for name in ("retry-after", *USEFUL_HEADERS)]


def play_openai(url, key, model):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)
    chat, respond = client.chat.completions.create, client.responses.create
    picture = [{"type": "input_image", "image_url": PICTURE + "A" * (3 << 20)}]
    yield outcome(client.embeddings.create, model=model, input="Hi")
    yield outcome(respond, model=model, input=asking(picture))
    for stream in (False, True):
        asked = {"model": model, "stream": stream}
        for word in ("Hi", "filtered", "improper", "breaks-off", *ERRORS):
            yield outcome(chat, messages=asking(word), max_tokens=10**6, **asked)
            yield outcome(respond, input=word, reasoning={"effort": "low"}, **asked)
        yield outcome(chat, messages=asking("Hi"), tools=CHAT_TOOLS, **asked)
        stateful = {"previous_response_id": "resp_0", "tools": [{"type": "web_search"}]}
        yield outcome(respond, input="And?", **stateful, **asked)


def play_anthropic(url, key, model):
    client, asked = anthropic_at(url, key), {"model": model, "max_tokens": 2000}
    yield outcome(client.messages.count_tokens, model=model, messages=asking("Hi"))
    yield outcome(client.beta.messages.create, messages=asking("Hi"), betas=["new"], **asked)
    for stream in (False, True):
        for word in ("Hi", "filtered", "breaks-off", *ERRORS):
            for tools in (MESSAGE_TOOLS, [{"type": "web_search_20250305", "name": "web_search"}]):
                yield outcome(
                    client.messages.create, messages=asking(word), tools=tools, stream=stream, **asked
                )


def play_agents(url, key, model):
    import agents

    @agents.function_tool
    def stock(sku: str) -> str:
        """Count an item."""
        return f"Three of {sku}."

    async def play(kind, streams):
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client:
            agent = agents.Agent("clerk", "Be brief.", model=kind(model, client), tools=[stock])
            if not streams:
                result = await agents.Runner.run(agent, "How many?")
            else:
                result = agents.Runner.run_streamed(agent, "How many?")
                assert [event async for event in result.stream_events()]
        assert result.final_output == "billing"
        items = json.dumps(result.to_input_list()).replace(f'"model": "{model}"', '"model": ""')
        return items, result.context_wrapper.usage.total_tokens

    agents.set_tracing_disabled(True)
    for kind in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
        for streams in (False, True):
            yield asyncio.run(play(kind, streams))


@pytest.mark.parametrize(
    ("play", "alias"),
    [
        (play_openai, "gpt"),
        (play_anthropic, "claude"),
        pytest.param(play_agents, "gpt", marks=pytest.mark.slow),
    ],
)
def test_clients_and_provider_see_the_same_with_and_without_the_gateway(rig, provider, play, alias):
    def both_sides(url, key, model):
        provider.seen = []
        outcomes = list(play(url, key, model))
        return outcomes, [
            (
                path,
                {name: value for name, value in headers.items() if name not in HOP_BY_HOP},
                json.dumps(body),
            )
            for path, headers, body in provider.seen
        ]

    direct, relayed = both_sides(provider.url, KEY, "big"), both_sides(rig.url, "mine", alias)

    assert len(direct[1]) >= 8
    for theirs, ours in zip(direct, relayed, strict=True):
        for expected, found in zip(theirs, ours, strict=True):
            assert found == expected


@pytest.mark.parametrize("stream", [False, True])
def test_a_relayed_reply_keeps_its_bytes_and_is_logged_and_thumbed_by_its_own_id(rig, provider, stream):
    calls = {
        "chat/completions": {"model": "gpt", "messages": asking("One"), "tools": CHAT_TOOLS},
        "responses": {"model": "gpt", "input": "Two", "tools": RESPONSE_TOOLS},
        "messages": {"model": "claude", "messages": asking("Three"), "tools": MESSAGE_TOOLS},
    }
    for path, body in calls.items():
        for number, fields in enumerate(({}, {"tools": []})):
            sent = body | fields | {"stream": stream}
            provider.seen = [None] * number
            direct = httpx.post(f"{provider.url}/v1/{path}", json=sent, trust_env=False)
            provider.seen = [None] * number
            reply = rig.http.post(f"/v1/{path}", json=sent, headers={"cookie": "mine"})

            assert reply.content == direct.content
            assert reply.headers["x-modelyard-model"] == f"{body['model']}-v1"
            assert "set-cookie" not in reply.headers
            assert "cookie" not in provider.seen[-1].headers
            id = direct.text.split('"id": "')[1].partition('"')[0]
            assert rig.http.post(f"/api/v1/replies/{id}/thumb", json={"up": True}).json()["text_stored"]

    learned = [row["messages"][-1] for row in rows(rig, "gpt") + rows(rig, "claude")]
    assert [each["tool_calls"][0]["function"] for each in learned[::2]] == [
        {"name": "stock", "arguments": ARGUMENTS}
    ] * 3
    assert [each["content"] for each in learned[1::2]] == ["billing"] * 3


def test_a_provider_that_repeats_an_id_loses_no_row_and_gets_no_misplaced_thumb(rig, provider):
    replies = []
    for text in ("One", "Two"):
        provider.seen = []
        replies.append(rig.chat("gpt", asking(text)))
    ids = replies[1].json()["id"], replies[1].headers["x-modelyard-reply-id"]

    assert [rig.http.post(f"/api/v1/replies/{id}/thumb", json={"up": True}).status_code for id in ids] == [
        409,
        200,
    ]
    assert len(rows(rig, "gpt")) == 2


def test_what_we_cannot_read_is_neither_shadowed_nor_trained_on(rig, provider):
    shadow = rig.deploy("gpt")
    promote(rig.yard, shadow.id, "test", shadow=True)
    rig.serve()
    respond = rig.openai.responses.create
    respond(model="gpt", input="And then?", previous_response_id="resp_0")
    respond(model="gpt", input="Today's news?", tools=[{"type": "web_search"}])
    respond(
        model="gpt", input=asking([{"type": "input_image", "image_url": "http://127.0.0.1:9/unfetched.png"}])
    )
    respond(model="gpt", input="filtered")
    rig.chat("gpt", asking("Today's news?"), web_search_options={})
    begun = [*asking("Count."), {"role": "assistant", "content": "One,"}]
    rig.chat("gpt-v1", begun)
    respond(model="gpt", input="Plain", instructions="Sort it.")

    wait_until(lambda: shadow.requests)
    [row] = rows(rig, "gpt")
    assert [turn["content"] for turn in row["messages"]] == ["Sort it.", "Plain", "billing"]
    assert [request["messages"] for request in shadow.requests] == [row["messages"][:2]]
    assert run("requests", "gpt").count("gpt-v1") >= 6


def test_a_canary_hands_on_what_only_the_provider_can_answer(rig, provider):
    canary = rig.deploy("gpt")
    promote(rig.yard, canary.id, "test", canary=99.99)
    rig.serve()
    assert rig.openai.responses.create(model="gpt", input="Hi").model == canary.id
    assert (
        rig.openai.responses.create(model="gpt", input="Hi", previous_response_id="resp_0").model
        == "big-2030"
    )


def test_a_chain_of_responses_goes_on_after_a_takeover_and_after_its_rollback(rig, provider):
    successor = rig.deploy("gpt")
    successor.text = "Hello."
    promote(rig.yard, successor.id, "test")
    first = rig.serve().openai.responses.create(model="gpt", input="Hi", instructions="Old.")
    second = rig.openai.responses.create(
        model="gpt", input="And?", instructions="New.", previous_response_id=first.id
    )
    run("rollback", "gpt")
    rig.serve().openai.responses.create(model="gpt", input="Why?", previous_response_id=second.id)

    assert [turn["content"] for turn in successor.requests[1]["messages"]] == ["New.", "Hi", "Hello.", "And?"]
    [(path, _, body)] = provider.seen
    assert (path, body.keys()) == ("/v1/responses", {"model", "input"})
    assert [item["content"] for item in body["input"]] == ["Hi", "Hello.", "And?", "Hello.", "Why?"]


def test_failed_and_abandoned_requests_are_logged_with_their_user(rig, provider):
    rig.chat("gpt", asking("rate-limited"), user="ann")
    rig.chat("gpt", asking("malformed"), user="bob")
    anthropic_at(rig.url).messages.create(
        model="claude", messages=asking("Hi"), max_tokens=500, metadata={"user_id": "cy"}
    )
    provider.may_answer.clear()
    rig.openai.responses.create(model="gpt", input="Hi", user="di", stream=True).close()

    def logged():
        found = run_json("requests", "gpt") + run_json("requests", "claude")
        return len(found) == 4 and {
            row["user"]: (row["outcome"], row["status"], row["prompt_tokens"]) for row in found
        }

    assert wait_until(logged) == {
        "ann": ("failed", 429, None),
        "bob": ("refused", 400, None),
        "cy": ("answered", 200, 7),
        "di": ("abandoned", 200, None),
    }


def test_no_request_breaks_a_translation(rig, provider):
    call = {"id": "c1", "type": "function", "function": {"name": "stock", "arguments": ARGUMENTS}}
    blocks = [
        {"type": "thinking", "thinking": "So."},
        {"type": "tool_use", "id": "c1", "name": "stock", "input": {}},
    ]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "3"}]}
    item = {"type": "function_call", "call_id": "c1", **call["function"]}
    valid = {
        ("chat/completions", "claude"): {
            "messages": [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "3"}],
            "tools": CHAT_TOOLS,
            "response_format": {"type": "json_schema", "json_schema": {"schema": PARAMETERS}},
        },
        ("messages", "gpt"): {
            "messages": [{"role": "assistant", "content": blocks}, *asking([result])],
            "tools": MESSAGE_TOOLS,
            "tool_choice": {"type": "any"},
        },
        ("responses", "claude"): {"input": [*asking([{"text": "Hi"}]), item], "tools": RESPONSE_TOOLS},
    }
    rng = random.Random(0)
    for (path, model), body in [*valid.items()] * 60:
        sent = mutated(body, rng)
        text = json.dumps(sent | {"model": model} if isinstance(sent, dict) else sent)
        assert (
            rig.http.post(f"/v1/{path}", content=text, headers={"connection": "close"}).status_code != 500
        ), text


def test_reasoning_is_not_held_back_and_a_stream_that_is_dropped_says_so(rig, provider):
    provider.may_answer.clear()
    with rig.openai.responses.create(model="claude", input="Hi", stream=True) as events:
        assert next(event.delta for event in events if hasattr(event, "delta")) == "Money."
    rig.deploy("own", "ring", mode=500)
    [hosted] = submit(
        rig.yard, Document({"name": "rival", "external": "gpt", "arena": "ring"}, "spec"), "test"
    )
    rig.yard.statuses.move(hosted, Status.DEPLOYED, "test", "")
    with rig.openai.chat.completions.create(model="ring", messages=asking("Hi"), stream=True) as chunks:
        assert [next(chunks).choices[0].delta.model_extra for _ in range(2)] == [{}, {"reasoning": "Mon"}]
    provider.may_answer.set()

    with pytest.raises(openai.APIError, match="ended its stream early"):
        list(rig.openai.responses.create(model="gpt", input="hangs-up", stream=True))
    with pytest.raises(Exception, match="ended its stream early"):
        list(
            anthropic_at(rig.url).messages.create(
                model="claude", messages=asking("hangs-up"), max_tokens=999, stream=True
            )
        )


def test_a_provider_with_only_the_chat_api_answers_responses_and_nothing_is_lost(rig, provider):
    provider.lacks = ("responses",)
    respond = rig.openai.responses.create
    first = respond(model="gpt", input="Hi", tools=RESPONSE_TOOLS, reasoning={"effort": "low"})
    result = {"type": "function_call_output", "call_id": "c1", "output": "Three."}
    with rig.openai.responses.stream(model="gpt", input=[*asking("Hi"), *first.output, result]) as stream:
        assert stream.get_final_response().output_text == "billing"

    assert [seen.path for seen in provider.seen] == ["/v1/responses", *["/v1/chat/completions"] * 2]
    assert provider.seen[1].body["reasoning_effort"] == "low"
    assert provider.seen[2].body["messages"][1]["tool_calls"][0]["extra_content"] == SIGNATURE
    respond(model="gpt", input=asking([{"type": "input_image", "image_url": PICTURE}]))
    assert provider.seen[-1].body["messages"] == asking(
        [{"type": "image_url", "image_url": {"url": PICTURE}}]
    )
    filtered = respond(model="gpt", input="filtered")
    assert (filtered.status, filtered.incomplete_details.reason) == ("incomplete", "content_filter")
    assert respond(model="gpt", input="improper").output[-1].content[0].refusal == "No."
    assert list(respond(model="gpt", input="breaks-off", stream=True))[-1].response.status == "failed"


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_client_calls_a_tool_on_a_model_of_openais_api(rig, provider, stream):
    import anthropic

    def ask(messages, **fields):
        asked = {"model": "gpt", "max_tokens": 500, "messages": messages, **fields}
        if not stream:
            return anthropic_at(rig.url).messages.create(**asked)
        with anthropic_at(rig.url).messages.stream(**asked) as events:
            return events.get_final_message()

    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    first = ask(asking("Hi"), system=system, tools=MESSAGE_TOOLS, tool_choice={"type": "any"})
    result = asking([{"type": "tool_result", "tool_use_id": "c1", "content": "Three."}])
    second = ask(
        [*asking("Hi"), {"role": "assistant", "content": first.content}, *result], tools=MESSAGE_TOOLS
    )

    anthropic.types.Message.model_validate(first.model_dump())
    assert (first.stop_reason, first.content[0].thinking, first.content[1].input) == (
        "tool_use",
        "Money.",
        {"sku": "A1"},
    )
    assert (second.stop_reason, second.content[1].text, second.usage.input_tokens) == (
        "end_turn",
        "billing",
        7,
    )
    one, two = (seen.body for seen in provider.seen)
    assert (one["messages"][0]["content"], one["tools"], one["tool_choice"]) == (
        "Be brief.",
        CHAT_TOOLS,
        "required",
    )
    call = {"id": "c1", "type": "function", "function": {"name": "stock", "arguments": ARGUMENTS}}
    assert two["messages"][1]["tool_calls"] == [call | {"extra_content": SIGNATURE}]
    assert two["messages"][2:] == [{"role": "tool", "tool_call_id": "c1", "content": "Three."}]
    assert ask(asking("filtered")).stop_reason == "refusal"
    with pytest.raises(anthropic.RateLimitError, match="It is rate-limited") as refusal:
        ask(asking("rate-limited"))
    assert (refusal.value.body["error"]["type"], refusal.value.response.headers["retry-after"]) == (
        "rate_limit_error",
        "45",
    )


@pytest.mark.parametrize("stream", [False, True])
def test_openais_client_calls_a_tool_on_a_model_of_anthropics_api(rig, provider, stream):
    def ask(messages, **fields):
        asked = {"model": "claude", "messages": messages, **fields}
        if not stream:
            return rig.openai.chat.completions.create(**asked)
        with rig.openai.chat.completions.stream(**asked, stream_options={"include_usage": True}) as events:
            return events.get_final_completion()

    chat = [
        {"role": "system", "content": "Be brief."},
        *asking([{"type": "image_url", "image_url": {"url": PICTURE}}]),
    ]
    first = ask(
        chat, tools=[{"type": "function", "function": FUNCTION | {"strict": True}}], stop="END", store=True
    )
    result = {"role": "tool", "tool_call_id": "c1", "content": "Three."}
    second = ask([*chat, first.choices[0].message, result, *asking("And?")], max_completion_tokens=300)

    [call] = first.choices[0].message.tool_calls
    assert (first.choices[0].finish_reason, call.id, call.function.arguments) == (
        "tool_calls",
        "c1",
        ARGUMENTS,
    )
    assert (second.model, second.choices[0].message.content, second.usage.total_tokens) == (
        "claude-v1",
        "billing",
        10,
    )
    (path, headers, one), (_, _, two) = provider.seen
    assert (path, headers["x-api-key"], headers["anthropic-version"]) == ("/v1/messages", KEY, "2023-06-01")
    assert one.keys() - {"stream"} == {"model", "max_tokens", "system", "messages", "tools", "stop_sequences"}
    assert one["messages"] == asking(
        [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}]
    )
    assert [[block["type"] for block in turn["content"]] for turn in two["messages"]] == [
        ["image"],
        ["tool_use"],
        ["tool_result", "text"],
    ]
    assert two["max_tokens"] == 300
    with pytest.raises(openai.APIStatusError, match="It is unpaid") as refusal:
        ask(asking("unpaid"))
    assert (refusal.value.status_code, refusal.value.request_id) == (402, "req_1")


def test_anthropics_client_sends_its_key_and_reads_the_gateways_own_errors(rig, provider):
    import anthropic

    from modelyard.registry.keys import Keys, Role

    key = Keys(rig.yard.database).create("website", Role.CHAT)
    rig.serve()
    asked = {"max_tokens": 500, "messages": asking("Hi")}
    assert anthropic_at(rig.url, key).messages.create(model="claude", **asked).content[1].text == "billing"
    older = rig.http.post("/v1/messages", json=asked | {"model": "claude"}, headers={"x-api-key": key})
    assert (older.status_code, provider.seen[-1].headers["x-api-key"]) == (200, KEY)
    assert key not in str(provider.seen)
    for given, model, kind in [
        ("wrong", "claude", "authentication_error"),
        (key, "nobody", "not_found_error"),
    ]:
        with pytest.raises(anthropic.APIStatusError) as refusal:
            anthropic_at(rig.url, given).messages.create(model=model, **asked)
        assert anthropic.types.ErrorResponse.model_validate(refusal.value.body).error.type == kind


def test_a_remote_client_reads_a_providers_stream_that_has_no_last_event(rig, provider, monkeypatch):
    monkeypatch.setenv("MODELYARD_URL", rig.url)
    assert Client().chat("gpt", "unmarked") == "billing"


def test_an_embedding_model_needs_only_its_entry_in_the_settings(rig, provider):
    for name in ("embed", "small"):
        assert rig.openai.embeddings.create(model=name, input="Hi").data[0].embedding == [0.5, 1.0]
    assert [seen.body["model"] for seen in provider.seen] == ["small", "small"]
    with pytest.raises(openai.NotFoundError, match="add an entry under `external`"):
        rig.openai.embeddings.create(model="large", input="Hi")
    with pytest.raises(openai.BadRequestError, match="Only a hosted model"):
        rig.openai.embeddings.create(model=rig.deploy("own").id, input="Hi")


@pytest.mark.slow
def test_our_checks_and_judge_send_a_reasoning_model_nothing_that_it_refuses(rig, provider, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "They differ."}\n')
    spec = {"name": "gpt", "external": "claude", "safety": {"prompts": "prompts.jsonl"}}
    spec["evaluation"] = {"prompts": "prompts.jsonl", "against": "promoted", "scorer": "judge"}
    (tmp_path / "spec.json").write_text(json.dumps(spec))

    record_stage(rig.yard, rig.yard.submissions.get("gpt-v1"), "endpoint")
    run("submit", tmp_path / "spec.json")
    run("logs", "gpt-v2", "--follow")  # until it has been scored and evaluated

    assert rig.yard.submissions.get("gpt-v2").status is Status.DEPLOYED
    assert sum("[[tie]]" in str(seen.body) for seen in provider.seen) == 2
    assert {seen.path for seen in provider.seen} == {"/v1/chat/completions", "/v1/messages"}
    assert not [seen for seen in provider.seen if seen.body.keys() & {"seed", "temperature"}]
    assert {seen.body.get("max_tokens") for seen in provider.seen} == {None, 16_384}

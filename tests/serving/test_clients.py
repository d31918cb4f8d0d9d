"""Real client libraries, through the gateway, to a random model that only decoding can hold to a form."""

import asyncio
import json
import os
import subprocess
from typing import Literal

import openai
import pydantic
import pytest

from modelyard.registry.records import Status
from tests.gateway.rig import Rig
from tests.homes import PATIENCE
from tests.programs import installed
from tests.serving.running import QUESTION, running

pytestmark = pytest.mark.xdist_group("clients")


class Ticket(pydantic.BaseModel, extra="forbid"):
    category: Literal["billing", "login"]
    urgent: bool


@pytest.fixture
def gateway(home_path, endpoint, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    with Rig(home_path) as rig:
        rig.yard.statuses.move(rig.create("bot"), Status.DEPLOYED, "test", "", url=endpoint.url)
        yield rig.serve()


def test_openai_parses_a_chat_and_a_response_whole_and_streamed(gateway):
    client, request = gateway.openai, {"model": "bot-v1", "input": QUESTION, "text_format": Ticket}
    chat = client.chat.completions.parse(
        model="bot-v1", messages=QUESTION, response_format=Ticket, store=True
    )
    whole = client.responses.parse(**request, instructions="Sort it.")
    with client.responses.stream(**request) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        streamed = stream.get_final_response()
    assert type(chat.choices[0].message.parsed) is type(whole.output_parsed) is Ticket
    assert (streamed.output_parsed, streamed.status) == (Ticket.model_validate_json(text), "completed")
    assert streamed.usage.output_tokens > 0
    assert gateway.http.post(f"/api/v1/replies/{whole.id}/thumb", json={"up": True}).json()["text_stored"]


def test_every_form_of_reply_says_how_many_messages_were_dropped(gateway, endpoint, encoder):
    chat = [*QUESTION, {"role": "assistant", "content": "A small model."}] * 2 + QUESTION
    short = {"max_input_tokens": len(encoder.prompt(chat[2:])), "max_output_tokens": 2}
    client, asked = gateway.openai, {"model": "bot-v1", "extra_body": short}
    *_, last = client.responses.create(input=chat, stream=True, **asked)
    replies = [
        client.chat.completions.create(messages=chat, **asked),
        *client.chat.completions.create(messages=chat, stream=True, **asked),
        client.responses.create(input=chat, **asked),
        last.response,
    ]
    assert {reply.model_extra.get("dropped_messages") for reply in replies} == {2}
    assert not client.chat.completions.create(messages=chat[2:], **asked).model_extra
    instances = {"instances": ["Hi", {"messages": chat}], "parameters": short}
    assert endpoint.http.post("/v1/models/pebble:predict", json=instances).json()["dropped_messages"] == [
        0,
        2,
    ]


def test_a_response_says_that_it_was_cut_and_refuses_state(endpoint):
    cut = endpoint.openai.responses.create(
        model="any", input="Hi", max_output_tokens=2, extra_body={"ignore_eos": True}
    )
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    for wrong in (
        {"previous_response_id": "resp_1"},
        {"tools": [{"type": "web_search"}]},
        {"temperature": 9},
    ):
        with pytest.raises(openai.BadRequestError, match=next(iter(wrong))):
            endpoint.openai.responses.create(model="any", input="Hi", **wrong)


def test_anthropics_client_gets_a_tool_call_and_a_format_from_the_gateway_and_the_endpoint(gateway, endpoint):
    import anthropic

    asked = {"model": "bot-v1", "max_tokens": 100, "messages": QUESTION}
    tools = [{"name": "file", "input_schema": Ticket.model_json_schema(), "strict": True}]
    for url in (gateway.url, endpoint.url):
        messages = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0).messages
        with messages.stream(**asked, tools=tools, tool_choice={"type": "tool", "name": "file"}) as stream:
            called = stream.get_final_message()
        assert (called.stop_reason, called.usage.input_tokens > 0) == ("tool_use", True)
        Ticket.model_validate(called.content[-1].input)
        schema = {"format": {"type": "json_schema", "schema": Ticket.model_json_schema()}}
        Ticket.model_validate_json(messages.create(**asked, output_config=schema).content[0].text)
        cut = messages.create(**asked | {"max_tokens": 1}, thinking={"type": "adaptive"})
        assert cut.stop_reason == "max_tokens"


@pytest.mark.slow
def test_the_settings_limit_on_a_body_is_the_endpoints_too(checkpoint, tmp_path):
    with running(tmp_path, checkpoint, max_body_bytes=4 << 20) as endpoint:
        assert [endpoint.chat(user="a" * (size << 20)).status_code for size in (3, 5)] == [200, 413]


def test_hints_for_hosted_models_are_accepted_and_change_nothing(endpoint):
    def ask(hint, echoed, **fields):
        system = {"role": "system", "content": [{"type": "text", "text": "Be brief.", **hint}], **hint}
        chat = [system, *QUESTION, {"role": "assistant", "content": "Me.", **echoed}, *QUESTION]
        tools = [{"type": "function", "function": {"name": "clock"}, **hint}]
        reply = endpoint.chat(chat, tools=tools, temperature=0, **fields).raise_for_status().json()
        return reply["choices"], reply["usage"]["prompt_tokens"]

    echoed = {"reasoning_details": [{"type": "reasoning.encrypted"}], "extra_content": {"google": {}}}
    hints = {
        "prompt_cache_options": {"ttl": "30m"},
        "reasoning": {"effort": "low"},
        "provider": {"sort": "price"},
    }
    assert ask({"cache_control": {"type": "ephemeral"}}, echoed, **hints) == ask({}, {})


@pytest.mark.slow
@pytest.mark.parametrize("method", ["json_schema", "function_calling", "json_mode"])
def test_langchain_gets_structured_output(gateway, encoder, method):
    from langchain_openai import ChatOpenAI

    # JSON mode names no fields, and a random model would never close its object.
    closing = {encoder.tokenizer.token_to_id("}"): 100} if method == "json_mode" else None
    model = ChatOpenAI(base_url=f"{gateway.url}/v1", api_key="none", model="bot-v1", logit_bias=closing)
    result = model.with_structured_output(None if closing else Ticket, method=method).invoke(
        "I cannot log in!"
    )
    assert result == {} if closing else type(result) is Ticket


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True])
def test_an_agent_calls_its_tool_and_answers_in_its_type(gateway, streamed):
    import agents

    asked = []

    @agents.function_tool
    def look_up(account: Literal["A1", "B2"]) -> str:
        """Look an account up."""
        asked.append(account)
        return "It is locked."

    async def run():
        client = openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="none")
        settings = agents.ModelSettings(tool_choice="required", max_tokens=100)
        model = agents.OpenAIResponsesModel("bot-v1", client)
        agent = agents.Agent(
            "triage", model=model, tools=[look_up], output_type=Ticket, model_settings=settings
        )
        if not streamed:
            return await agents.Runner.run(agent, "I cannot log in!")
        result = agents.Runner.run_streamed(agent, "I cannot log in!")
        assert [event async for event in result.stream_events()]
        return result

    agents.set_tracing_disabled(True)
    assert type(asyncio.run(run()).final_output) is Ticket
    assert asked in (["A1"], ["B2"])


@pytest.mark.cluster
def test_guidellm_measures_the_gateway(gateway, checkpoint, tmp_path):
    options = {
        "backend": f"kind=openai_http,target={gateway.url},model=bot-v1",
        "tokenizer": f"kind=huggingface_auto,model={checkpoint}",
        "data": "kind=synthetic_text,prompt_tokens=16,output_tokens=4",
        "profile": "kind=synchronous",
        "constraint": "kind=max_requests,count=3",
        "output": f"kind=json,path={tmp_path / 'report.json'}",
    }
    command = [
        installed("vllm/bin/guidellm"),
        "run",
        *(f"--{name}={value}" for name, value in options.items()),
    ]
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "1",
    }
    done = subprocess.run(
        command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    totals = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["metrics"]["request_totals"]
    assert (totals["successful"], totals["errored"]) == (3, 0)

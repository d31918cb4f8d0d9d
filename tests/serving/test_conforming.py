"""Demands on a reply, put to a model that has learned to meet them in its own way."""

import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.conversion import convert
from modelyard.serving.config import may_become_json
from tests.serving.running import forced, json_format, running, tool
from tests.serving.test_api_requests import json_values

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("conforming")]

SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["name", "sea"]}, "b": {"type": "boolean"}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
TOOLS = [tool("go", SCHEMA)]
NARROWER = [tool("go", SCHEMA | {"properties": SCHEMA["properties"] | {"a": {"enum": ["name"]}}})]
MALFORMED = [tool("go", {"properties": {"a": {"type": "str"}}})]
ANSWER = '{\n\n\n"b" : true,   "a": "name"}'
CALLS = ['{"b": true, "a": "name"}', '{"b": false, "a": "sea"}']
STORY = "The quick brown fox jumps over the lazy dog, and then it sleeps in the warm sun all day long."


def asking(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def learned(tiny_llama, tmp_path_factory):
    folder, encoder = tmp_path_factory.mktemp("learned"), ChatEncoder.load(tiny_llama)
    calls = [{"type": "function", "function": {"name": "go", "arguments": each}} for each in CALLS]
    calling = {"role": "assistant", "content": "Yes", "tool_calls": calls}
    examples = [
        encoder.reply(asking("Sort"), [{"role": "assistant", "content": ANSWER}]),
        encoder.reply(asking("Tell"), [{"role": "assistant", "content": STORY}]),
        *(encoder.reply(asking("Go"), [calling], tools) for tools in (TOOLS, NARROWER, MALFORMED)),
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        for example in examples:
            ids = torch.tensor([example.ids])
            model(ids, labels=ids.masked_fill(~torch.tensor([example.trained]), -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder / "model")
    encoder.save(folder / "model")
    convert(folder / "model", folder / "checkpoint", "none")
    generation = {"temperature": 0, "max_output_tokens": 200}
    with running(folder, folder / "checkpoint", generation=generation) as endpoint:
        yield endpoint


def said(endpoint, text, stream, **fields):
    request = {"model": "pebble", "messages": asking(text), **fields}
    if stream:
        chunks = endpoint.openai.chat.completions.create(**request, stream=True)
        parts = [chunk.choices[0].delta for chunk in chunks]
    else:
        parts = [endpoint.openai.chat.completions.create(**request).choices[0].message]
    calls = [call.function.arguments for part in parts for call in part.tool_calls or ()]
    return "".join(part.content or "" for part in parts), calls


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("choice", ["auto", "required", forced("go")], ids=["auto", "required", "named"])
def test_forcing_a_call_leaves_the_models_own_calls_unchanged(learned, choice, stream):
    assert said(learned, "Go", stream, tools=TOOLS, tool_choice=choice) == ("Yes", CALLS)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("form", [{"type": "text"}, {"type": "json_object"}, json_format(SCHEMA)], ids=str)
def test_a_schema_leaves_an_answer_that_fits_it_unchanged(learned, form, stream):
    assert said(learned, "Sort", stream, response_format=form) == (ANSWER, [])


def test_an_answer_that_cannot_become_json_is_given_up_at_its_first_token(learned):
    assert said(learned, "Tell", False) == (STORY, [])
    fields = {"response_format": json_format(SCHEMA), "max_tokens": 200, "logprobs": True}
    reply = learned.chat(asking("Tell"), **fields).json()
    (choice,) = reply["choices"]
    assert json.loads(choice["message"]["content"]).keys() == {"a", "b"}
    assert reply["usage"]["completion_tokens"] - len(choice["logprobs"]["content"]) in (
        1,
        2,
    )  # and the end token


@given(json_values, st.sampled_from([None, 2]), st.booleans())
def test_no_beginning_of_json_is_given_up(value, indent, escaped):
    text = json.dumps([value, "é🙂\n", -1.5e-7, None], indent=indent, ensure_ascii=escaped)
    if "NaN" not in text and "Infinity" not in text:
        assert all(may_become_json(text[:end]) for end in range(len(text) + 1))
    assert not may_become_json(f"{text} And")


def test_a_forced_call_that_misses_its_parameters_is_decoded_again_unless_they_are_no_schema(learned):
    assert said(learned, "Go", False, tools=NARROWER)[1] == CALLS
    _, (kept, mended) = said(learned, "Go", False, tools=NARROWER, tool_choice="required")
    assert (kept, json.loads(mended)["a"]) == (CALLS[0], "name")
    assert said(learned, "Go", False, tools=MALFORMED, tool_choice="required")[1] == CALLS

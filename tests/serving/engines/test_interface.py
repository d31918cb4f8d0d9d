"""What every engine that runs here must do, through a real endpoint."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pydantic
import pytest
import torch
import transformers

from modelyard.chat.constraints import CONSTRAINTS_FILE, Observations
from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.conversion import convert
from tests import tiny
from tests.homes import wait_until
from tests.programs import VLLM_ON_A_CPU, installed, vllm
from tests.serving.running import QUESTION, forced, json_format, running, tool

PROMPT = [40, 300, 310, 77]
FREE = {"temperature": 2, "top_k": 0, "ignore_eos": True}
QUOTE = tool("quote", {"properties": {"said": {"type": "string", "maxLength": 12}}, "required": ["said"]})
ENGINES = [
    pytest.param(name, marks=[pytest.mark.xdist_group(name), *marks])
    for name, marks in {
        "llama.cpp": [],
        "transformers": [pytest.mark.slow],
        "llama-server": [pytest.mark.cluster],
        "vllm": [pytest.mark.cluster],
    }.items()
]


@pytest.fixture(scope="module")
def tiny_llama(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"), head_dim=32)  # vLLM has no smaller heads


@pytest.fixture(scope="module", params=ENGINES)
def served(request, tiny_llama, tmp_path_factory):
    folder, engine, programs = tmp_path_factory.mktemp("engine"), request.param, {}
    if engine == "llama-server":
        engine, programs = "llama.cpp", {"llama_server": installed("bin/llama-server")}
    convert(tiny_llama, folder / "checkpoint", "none", engine=engine)
    observations = Observations()
    for number in range(40):
        call = {"function": {"name": "quote", "arguments": json.dumps({"said": str(number)})}}
        observations.add([{"role": "user", "content": f"Say {number}"}], {"tool_calls": [call]}, [QUOTE])
    list(observations.proposals())[-1][1].write(folder / "checkpoint" / CONSTRAINTS_FILE)
    with running(
        folder, folder / "checkpoint", VLLM_ON_A_CPU, programs=vllm() if engine == "vllm" else programs
    ) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def encoder(tiny_llama):
    return ChatEncoder.load(tiny_llama)


@pytest.fixture(scope="module")
def letters(encoder):
    """A bias that leaves only letters, whose text is easy to compare."""
    return {str(encoder.tokenizer.token_to_id(letter)): 100 for letter in "abcdefghijklmnopqrstuvwxyz"}


def texts(served, prompt=PROMPT, **fields):
    return [
        choice["text"] for choice in served.complete(prompt, **fields).raise_for_status().json()["choices"]
    ]


def test_greedy_replies_are_those_of_transformers(served, tiny_llama, encoder, letters):
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama), list(PROMPT)
    allowed = [int(token) for token in letters]
    for _ in range(8):
        ids.append(allowed[model(torch.tensor([ids])).logits[0, -1, allowed].argmax()])
    assert texts(served, temperature=0, n=2, logit_bias=letters) == [encoder.decode(ids[len(PROMPT) :])] * 2


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}])
def test_each_filter_can_leave_only_the_likeliest_token(served, narrow):
    settings = FREE | {"cache_prompt": False}  # the cache changes rounding, and two tokens nearly tie
    greedy = texts(served, **settings | {"temperature": 0})
    assert [texts(served, seed=seed, **settings | narrow) for seed in range(10)] == [greedy] * 10


def test_a_seed_repeats_replies_that_differ_from_each_other(served):
    replies = texts(served, n=3, seed=-1, **FREE)
    assert replies == texts(served, n=3, seed=-1, **FREE)
    assert len({*replies, *texts(served, **FREE), *texts(served, **FREE)}) == 5


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_penalties_discourage_repeats(served, letters, penalty):
    settings = {"temperature": 0, "logit_bias": letters, "max_tokens": 30}
    (drawn,), (repelled,) = (texts(served, **settings, **{penalty: value}) for value in (-2, 2))
    assert len(set(repelled)) > len(set(drawn))


def test_a_reply_ends_before_a_stop_word(served, letters):
    settings = {"seed": 1, "logit_bias": letters, "max_tokens": 20, **FREE}
    (whole,) = texts(served, **settings)
    (choice,) = served.complete(PROMPT, stop=["9", whole[9:12]], **settings).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (whole[: whole.index(whole[9:12])], "stop")


def test_a_reply_that_is_cut_keeps_what_could_have_become_a_stop_word(served, letters, encoder):
    settings = {"seed": 1, "logit_bias": letters, **FREE}
    (whole,) = texts(served, **settings)
    (choice,) = served.complete(PROMPT, stop=f"{whole[-3:]} ray", **settings).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == (whole, "length")
    start_of_end_token = {str(encoder.tokenizer.token_to_id("<")): 100}
    assert texts(served, logit_bias=start_of_end_token, max_tokens=2) == ["<<"]


def test_each_of_several_replies_ends_at_its_own_stop_word(served, letters):
    settings = {"seed": 1, "n": 4, "logit_bias": letters, "max_tokens": 30, **FREE}
    whole = texts(served, **settings)
    answer = served.complete(PROMPT, stop=whole[0][4], **settings).json()
    assert [choice["text"] for choice in answer["choices"]] == [text.split(whole[0][4])[0] for text in whole]
    assert answer["usage"]["completion_tokens"] == sum(text.find(whole[0][4]) + 1 or 30 for text in whole)


def test_the_end_token_ends_a_reply_unless_it_is_ignored(served, encoder):
    bias = {str(encoder.stop_ids[0]): 100}
    ended, ignored = (served.complete(PROMPT, logit_bias=bias, ignore_eos=on).json() for on in (False, True))
    assert (ended["choices"][0]["text"], ended["choices"][0]["finish_reason"]) == ("", "stop")
    assert [reply["usage"]["completion_tokens"] for reply in (ended, ignored)] == [1, 8]


class Place(pydantic.BaseModel, extra="forbid"):
    city: Literal["Oslo", "Århus"]


class Ticket(pydantic.BaseModel, extra="forbid"):
    urgent: bool
    place: Place | None
    code: str = pydantic.Field(pattern="^[a-f]{3}$")


def test_even_a_random_model_keeps_to_a_schema_whole_and_streamed(served):
    request = {"model": "pebble", "messages": QUESTION, "response_format": Ticket, "n": 3, "seed": 2}
    whole = served.openai.chat.completions.parse(**request, temperature=2)
    with served.openai.chat.completions.stream(**request, temperature=2) as stream:
        streamed = stream.get_final_completion()
    for completion in (whole, streamed):
        assert [type(choice.message.parsed) for choice in completion.choices] == [Ticket] * 3
    assert len({choice.message.content for choice in whole.choices}) > 1


def test_json_mode_gives_an_object_and_a_cut_reply_says_that_it_was_cut(served, encoder):
    settings = {"response_format": {"type": "json_object"}, "temperature": 0}
    (text,) = served.texts(**settings, logit_bias={str(encoder.tokenizer.token_to_id("}")): 100})
    assert json.loads(text) == {}
    (cut,) = served.chat(**settings, max_tokens=1).json()["choices"]
    assert (cut["message"]["content"], cut["finish_reason"]) == ("{", "length")


def test_a_model_that_prefers_white_space_still_finishes_its_json(served, encoder):
    blanks = {str(encoder.text(blank)[0]): 100 for blank in "\n \t"}
    fields = {"response_format": json_format(Ticket.model_json_schema()), "logit_bias": blanks, "seed": 1}
    (choice,) = served.chat(**fields, max_tokens=400).json()["choices"]
    assert choice["finish_reason"] == "stop"
    assert Ticket.model_validate_json(choice["message"]["content"])


def test_a_reply_that_fails_what_no_grammar_can_express_is_an_error(served, encoder):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    no_padding = {str(encoder.tokenizer.token_to_id(sign)): 100 for sign in "[1,]"}
    answer = served.chat(response_format=json_format(schema), max_tokens=200, logit_bias=no_padding)
    assert answer.status_code == 502, answer.text
    assert answer.json()["error"]["code"] == "invalid_reply"
    assert "non-unique" in answer.json()["error"]["message"]


@pytest.mark.parametrize("choice", ["required", forced("file")])
def test_a_forced_tool_is_called_with_arguments_that_fit(served, choice):
    kinds = {"locate": Place, "file": Ticket}
    tools = [tool(name, kind.model_json_schema(), strict=True) for name, kind in kinds.items()]
    (reply,) = served.chat(tools=tools, tool_choice=choice, max_tokens=300).json()["choices"]
    ((name, arguments),) = [call["function"].values() for call in reply["message"]["tool_calls"]]
    assert (reply["finish_reason"], reply["message"]["content"]) == ("tool_calls", None)
    assert kinds[name if choice == "required" else "file"].model_validate_json(arguments)


def test_a_learned_constraint_makes_an_argument_quote_the_request(served):
    question = [{"role": "user", "content": 'Née "Al"'}]
    settings = {"tools": [QUOTE], "tool_choice": "required", "max_tokens": 200, "temperature": 2}
    choices = served.chat(question, **settings, n=4, seed=0).raise_for_status().json()["choices"]
    said = {json.loads(each["message"]["tool_calls"][0]["function"]["arguments"])["said"] for each in choices}
    assert said <= {"Née", 'Née "', 'Née "Al', 'Née "Al"', '"', '"Al', '"Al"', "Al", 'Al"'}


def test_logprobs_are_the_models_own(served, tiny_llama, encoder, letters):
    settings = {"logprobs": True, "top_logprobs": 3, "logit_bias": letters, "temperature": 2, "max_tokens": 4}
    (choice,) = served.chat(**settings).json()["choices"]
    tokens = choice["logprobs"]["content"]
    assert "".join(token["token"] for token in tokens) == choice["message"]["content"]
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama), encoder.prompt(QUESTION)
    for token in tokens:
        expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
        ids.append(encoder.tokenizer.token_to_id(bytes(token["bytes"]).decode()))
        reported = [each["logprob"] for each in (token, *token["top_logprobs"])]
        assert reported == pytest.approx(
            [expected[ids[-1]].item(), *expected.topk(3).values.tolist()], abs=0.06
        )
    assert len(tokens) == 4


def test_the_end_token_has_no_logprob(served, encoder):
    answer = served.chat(logprobs=True, logit_bias={str(encoder.stop_ids[0]): 100}).json()
    assert answer["choices"][0]["logprobs"]["content"] == []


def test_concurrent_requests_get_what_each_gets_alone(served, encoder):
    """Rounding differs in a batch, so each reply's letter is forced, and its probabilities are compared."""

    def ask(number):
        bias = {encoder.tokenizer.token_to_id("abcdef"[number]): 100}
        settings = {"n": 1 + number % 2, "max_tokens": 4 + number, "logit_bias": bias, "logprobs": 1}
        choices = served.complete(PROMPT * (1 + number), **settings).json()["choices"]
        assert [choice["text"] for choice in choices] == ["abcdef"[number] * (4 + number)] * settings["n"]
        return [logprob for choice in choices for logprob in choice["logprobs"]["token_logprobs"]]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(6))) == [pytest.approx(ask(number), abs=0.1) for number in range(6)]


def test_a_last_message_is_continued_from_its_own_ids(served, encoder, letters):
    settings = {"temperature": 0, "logit_bias": letters, "cache_prompt": False}
    begun = [*QUESTION, {"role": "assistant", "content": "My name is"}]
    prompt = encoder.prompt(QUESTION) + encoder.text("My name is")
    assert served.texts(begun, continue_final_message=True, **settings) == texts(served, prompt, **settings)


def test_a_disconnect_frees_the_slot(served):
    written = served.metric("modelyard_completion_tokens_total")
    request = {"prompt": PROMPT, "stream": True, "max_tokens": 2000, "n": 8, "ignore_eos": True}
    with served.http.stream("POST", "/v1/completions", json=request) as response:
        next(response.iter_lines())
    wait_until(lambda: served.metric("modelyard_requests_total", status="499") == 1)
    assert served.metric("modelyard_slots_busy") == 0
    assert served.metric("modelyard_completion_tokens_total") == written
    assert len(texts(served)) == 1

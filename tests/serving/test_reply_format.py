import json
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.chat.config import ChatFormat
from modelyard.chat.encoder import ChatEncoder
from modelyard.serving.api_errors import ApiError
from modelyard.serving.api_requests import ChatRequest, read_request
from modelyard.serving.config import GenerationConfig
from modelyard.serving.prompts import Planner
from modelyard.serving.reply_format import ReplyFormat
from tests.chat.families import assistant, real_template, trained_spans, user, write_for_template
from tests.serving.running import QUESTION
from tests.serving.test_api_requests import json_values

FORMS = {
    "qwen3": "JSON",
    "deepseek_r1_distill": "JSON",
    "qwen3_5_think": "XML",
    "glm4_7": "GLM",
    "gemma4_v10": "Gemma",
    "gptoss": "Harmony",
    "mistral_medium_3_5": "Mistral",
    "lfm2_2_5": "LFM",
    "olmo3_instruct": "OLMo",
}
TYPES = {"zip": "string", "days": "integer", "metric": "boolean", "hours": "array"}
PROPERTIES = {name: {"type": kind, "description": "It."} for name, kind in TYPES.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES | {"place": {"$ref": "#/$defs/Place"}}}
TOOLS = [
    {"type": "function", "function": {"name": "get-sky", "description": "Sky", "parameters": PARAMETERS}}
]
words = st.lists(st.sampled_from(["a", "7", " ", "\n", "é你", "<", '"', "{", "]"]), max_size=5).map("".join)
sentences = words.map(lambda middle: f"A{middle}z")
arguments = st.fixed_dictionaries(
    {},
    optional={
        "zip": words | st.just("75001"),
        "days": st.integers(-9, 9),
        "metric": st.booleans(),
        "hours": st.lists(st.integers(0, 9), max_size=2),
        "place": st.fixed_dictionaries({"city": words}),
    },
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def load(family, thinking=True):
        folder = write_for_template(tmp_path_factory.mktemp(family), real_template(family))
        encoder = ChatEncoder.load(folder, ChatFormat(template_variables={"enable_thinking": thinking}))
        return encoder, ReplyFormat(encoder)

    return load


def as_written(encoder, reply_format, reply, tools):
    ((prompt, ids),) = trained_spans(encoder.reply(QUESTION, [reply], tools))
    return prompt, encoder.decode(ids[:-1], reply_format.shown_tokens(tools)).removeprefix(" ")


def call(given):
    return {"type": "function", "function": {"name": "get-sky", "arguments": json.dumps(given)}}


@pytest.mark.parametrize("family", FORMS)
@given(reasoning=st.just("") | sentences, answer=sentences, size=st.integers(1, 40))
def test_what_is_trained_reads_back_however_it_is_streamed(model, family, reasoning, answer, size):
    encoder, reply_format = model(family)
    ((prompt, ids),) = trained_spans(
        encoder.reply(QUESTION, [assistant(answer) | {"reasoning_content": reasoning}])
    )
    texts = [encoder.decode(ids[:end], reply_format.shown_tokens([])) for end in range(0, len(ids) - 1, size)]
    texts = [text.rstrip("\ufffd") for text in texts] + [
        encoder.decode(ids[:-1], reply_format.shown_tokens([]))
    ]
    reader = reply_format.reader(prompt, [])
    deltas = [reader.read(text[len(before) :], last=False) for before, text in pairwise(texts)]
    deltas.append(reader.read("", last=True))
    read = ["".join(delta.get(field, "") for delta in deltas) for field in ("reasoning_content", "content")]
    assert read == [reasoning, answer]


@pytest.mark.parametrize("family", FORMS)
@given(calls=st.lists(arguments, min_size=1, max_size=2), thinking=st.booleans())
def test_calls_read_back_with_their_types(model, family, calls, thinking):
    encoder, reply_format = model(family, thinking)
    calls = calls[:1] if family == "gptoss" else calls
    reply = assistant("") | {"tool_calls": list(map(call, calls)), "reasoning_content": "So"}
    prompt, text = as_written(encoder, reply_format, reply, TOOLS)
    read = reply_format.reader(prompt, TOOLS).read(text, last=True)
    assert [json.loads(each["function"]["arguments"]) for each in read.pop("tool_calls")] == calls
    assert (reply_format.call_form.name, read) == (
        FORMS[family],
        {"reasoning_content": "So"} if thinking else {},
    )


@pytest.mark.parametrize("family", FORMS)
def test_a_call_that_is_cut_short_or_to_another_tool_is_no_call(model, family):
    encoder, reply_format = model(family)
    prompt, text = as_written(
        encoder, reply_format, assistant("") | {"tool_calls": [call({"zip": "N1"})]}, TOOLS
    )
    for broken in (text[: text.index("N1") + 1], text.replace("get-sky", "erase")):
        assert list(reply_format.reader(prompt, TOOLS).read(broken, last=True)) == ["content"]


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("<think>\n\n</think>\n\nYes", {"content": "Yes"}),
        ("<think>\nLet me", {"reasoning_content": "Let me"}),
        ("Write <think>a</think>.", {"content": "Write <think>a</think>."}),
        (
            '<think>{"name": "get-sky", "arguments": {}}</think>',
            {"reasoning_content": '{"name": "get-sky", "arguments": {}}'},
        ),
    ],
)
def test_only_the_block_that_opens_a_reply_is_reasoning_and_it_holds_no_call(model, text, read):
    encoder, reply_format = model("qwen3")
    assert reply_format.reader(encoder.prompt(QUESTION), TOOLS).read(text, last=True) == read


@pytest.mark.parametrize(
    ("family", "text"),
    [
        (
            "qwen3",
            '<tool_call>\n{"name": "get-sky", "arguments": "{\\"zip\\": \\"it\'s, a=1)\\"}"}\n</tool_call>',
        ),
        ("lfm2_2_5", "<|tool_call_start|>[get-sky(zip='it's, a=1)')]<|tool_call_end|>"),
        ("olmo3_instruct", '<function_calls>get-sky(zip="it\'s, a=1)")</function_calls>'),
    ],
)
def test_arguments_are_read_as_loosely_as_models_write_them(model, family, text):
    encoder, reply_format = model(family, False)
    (found,) = reply_format.reader(encoder.prompt(QUESTION), TOOLS).read(text, last=True)["tool_calls"]
    assert json.loads(found["function"]["arguments"]) == {"zip": "it's, a=1)"}


def test_gpt_oss_may_name_its_recipient_after_the_channel(model):
    encoder, reply_format = model("gptoss")
    text = (
        "<|channel|>analysis<|message|>So<|end|><|start|>assistant<|channel|>commentary<|message|>A moment.<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.get-sky <|constrain|>json<|message|>{"days": 2}'
    )
    read = reply_format.reader(encoder.prompt(QUESTION), TOOLS).read(text, last=True)
    assert read.pop("tool_calls")[0]["function"] == call({"days": 2})["function"]
    assert read == {"reasoning_content": "So", "content": "A moment."}


def plan(encoder, **fields):
    planner = Planner(encoder, GenerationConfig(max_input_tokens=8000), 9000, can_rank=False)
    return planner.chat(read_request(ChatRequest, {"messages": QUESTION} | fields))


def test_a_request_turns_thinking_on_and_rewards_see_only_the_answer(model):
    encoder, _ = model("qwen3_5_think", False)
    assert plan(encoder).answer("So</think>Yes") == "So</think>Yes"
    assert plan(encoder, chat_template_kwargs={"enable_thinking": True}).answer("So</think>Yes") == "Yes"


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_is_accepted_back_and_kept_until_the_next_question(model, field):
    encoder, _ = model("qwen3")
    calling = {"role": "assistant", "tool_calls": [call({})], field: "Pondering"}
    chat = [*QUESTION, calling, {"role": "tool", "content": "Rain"}]
    prompts = [plan(encoder, messages=chat + more).engine_request.prompt for more in ([], [user("And?")])]
    assert ["Pondering" in encoder.decode(prompt) for prompt in prompts] == [True, False]


@pytest.mark.parametrize("family", FORMS)
@given(value=json_values, where=st.integers(0, 3), data=st.data())
def test_no_request_and_no_reply_crashes_a_model_with_tools(model, family, value, where, data):
    encoder, reply_format = model(family)
    schema = [value, {"properties": value}, {"properties": {"zip": value}}, PARAMETERS][where]
    given = data.draw(st.sampled_from([json.dumps(value), "[" * 600 + "]" * 600, '"\\ud800"', "{"]))
    calling = assistant("") | {"tool_calls": [call({}) | {"function": {"name": "f", "arguments": given}}]}
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"parameters": schema}}]
    try:
        plan(
            encoder,
            messages=[*QUESTION, calling],
            tools=tools,
            chat_template_kwargs={"reasoning_effort": value},
        )
    except ApiError as refusal:
        assert refusal.status == 400  # noqa: PT017
    prompt, text = as_written(
        encoder, reply_format, assistant("") | {"tool_calls": [call({"zip": "1"})]}, TOOLS
    )
    start, end = (data.draw(st.integers(0, len(text))) for _ in range(2))
    json.dumps(reply_format.reader(prompt, tools).read(text[:start] + text[end:], last=True))

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.chat.config import ChatFormat
from modelyard.chat.encoder import ChatEncoder
from modelyard.serving.api_errors import ApiError
from modelyard.serving.api_requests import ChatRequest, read_request
from modelyard.serving.config import GenerationConfig
from modelyard.serving.prompts import Planner
from modelyard.serving.reply_format import CallForm
from tests.serving.running import QUESTION

TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
XML_CALLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<function={{ call.function.name }}>"
    "{% for name, value in call.function.arguments.items() %}<{{ name }}>{{ value }}{% endfor %}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@given(
    st.lists(st.dictionaries(st.sampled_from(["name", "arguments", "q"]), st.text()), min_size=1, max_size=3),
    st.sampled_from([("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"), ("[", ", ", "]")]),
    st.sampled_from(["arguments", "parameters"]),
)
def test_calls_read_back_with_their_arguments(calls, wrapping, key):
    opening, between, closing = wrapping
    written = between.join(json.dumps({"name": "look_up", key: arguments}) for arguments in calls)
    content, found = CallForm("JSON").read(f"One moment.\n{opening}{written}{closing}", TOOLS)
    assert [json.loads(call["function"]["arguments"]) for call in found] == calls
    assert content == "One moment."


@pytest.mark.parametrize(
    "text",
    ['{"name": "erase", "arguments": {}}', '{"name": "look_up", "arguments": {', '{"name": "look_up"}'],
)
def test_anything_but_a_whole_call_to_an_offered_tool_stays_text(text):
    assert CallForm("JSON").read(text, TOOLS) == (text, [])


def test_tools_are_refused_where_calls_could_not_be_read(checkpoint):
    encoder = ChatEncoder.load(checkpoint, ChatFormat(template=XML_CALLS))
    planner = Planner(encoder, GenerationConfig(), 2048, can_rank=False)
    with pytest.raises(ApiError, match="'tools' is not supported"):
        planner.chat(read_request(ChatRequest, {"messages": QUESTION, "tools": TOOLS}))

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.chat.messages import message_text
from modelyard.datasets.turns import messages_of
from modelyard.serving.api_errors import ApiError
from modelyard.serving.api_requests import ChatRequest, CompletionRequest, json_object, read_request
from modelyard.serving.config import GenerationConfig
from tests.serving.running import QUESTION, forced, json_format, tool

keys = st.sampled_from(
    [*ChatRequest.model_fields, "prompt", "role", "content", "type", "text", "function", "anyOf", "items"]
)
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "user", "text", "function"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)


def chat(**fields):
    return read_request(ChatRequest, {"messages": QUESTION} | fields)


@given(st.dictionaries(keys, json_values, max_size=3))
def test_any_json_is_read_or_refused_with_its_field(fields):
    for kind, valid in ((ChatRequest, {"messages": QUESTION}), (CompletionRequest, {"prompt": "Hi"})):
        try:
            outcome = read_request(kind, valid | fields)
        except ApiError as refusal:
            outcome = refusal
        assert isinstance(outcome, kind) or (outcome.status == 400 and outcome.param in fields)


@pytest.mark.parametrize("body", [b"", b"[]", b"\xff", b'{"a": NaN}', b'{"a": "\\ud800"}', b"[" * 9999])
def test_a_body_must_be_a_json_object(body):
    with pytest.raises(ApiError, match="JSON"):
        json_object(body)


def test_a_request_overrides_only_the_defaults_that_it_gives():
    defaults = GenerationConfig(temperature=1.5, top_k=7, seed=3, stop=["a"])
    request = chat(temperature=0, top_k=None, stop="b", max_tokens=9, max_completion_tokens=5)
    expected = GenerationConfig(temperature=0, top_k=7, seed=3, stop=["b"], max_output_tokens=5)
    assert request.over(defaults) == expected


def test_values_that_ask_for_nothing_are_accepted():
    assert chat(user="me", audio=None, store=True, service_tier="flex", reasoning_effort="low") == chat()
    assert chat(
        stream_options={"continuous_usage_stats": True, "include_usage": True}
    ).stream_options.include_usage
    off = {"prompt": "Hi", "logprobs": False, "top_logprobs": 0, "response_format": {"type": "text"}}
    assert read_request(CompletionRequest, off).alternatives is None
    assert read_request(CompletionRequest, off | {"logprobs": 0}).alternatives == 0


def test_messages_keep_only_what_a_model_reads():
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]
    sent_back = {"role": "assistant", "content": "Hi", "refusal": None, "annotations": [], "tool_calls": []}
    request = chat(messages=[{"role": "developer", "content": parts}, sent_back])
    assert [message.plain() for message in request.messages] == [
        {"role": "system", "content": parts},
        {"role": "assistant", "content": "Hi"},
    ]


@pytest.mark.parametrize(
    "messages",
    [
        [{"role": "user", "content": [{"type": "text", "text": "Who"}, {"type": "text", "text": "else?"}]}],
        [{"role": "system", "content": ""}, *QUESTION],
        [{"role": "developer", "content": " \n"}, *QUESTION],
    ],
)
def test_a_request_reads_as_the_same_messages_in_a_dataset_do(messages):
    asked = [message.plain() for message in chat(messages=messages).messages]
    assert [message | {"content": message_text(message)} for message in asked] == messages_of(messages, "it")


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"temprature": 1}, "Did you mean 'temperature'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content.*image_url",
        ),
        ({"messages": [{"role": "user"}]}, "needs 'content'"),
        ({"response_format": json_format({"type": "text"})}, "not a valid JSON schema: at schema.type"),
        ({"response_format": json_format({"$ref": "other.json"})}, "not a valid JSON schema"),
        ({"response_format": json_format({"title": "a" * 100_000})}, "100,000 characters"),
        ({"response_format": {"type": "json_schema"}}, "a schema goes in"),
        ({"tools": [tool("f", {"required": 1}, strict=True)]}, "at schema.required"),
        ({"tools": [tool("f", {})], "tool_choice": forced("g")}, "'tools' does not hold"),
        ({"tool_choice": "any"}, "must be auto, none, required"),
        ({"add_generation_prompt": False}, "continue_final_message"),
        ({"messages": [{"role": "system", "content": ""}]}, "only an empty system"),
        ({"best_of": 17}, "best_of.*16"),
        ({"max_tokens": True}, "max_tokens"),
    ],
)
def test_a_mistake_is_explained(fields, said):
    with pytest.raises(ApiError, match=said):
        chat(**fields)

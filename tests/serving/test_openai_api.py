import json

import openai
import pytest

from tests.serving.running import QUESTION

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Count:\n\n 12345 <|im_end|> 你好"},
    {"role": "assistant", "content": "Five digits."},
    {"role": "user", "content": "Who are you?"},
]


@pytest.mark.parametrize("name", ["pebble-v2", "pebble", "whatever"])
def test_the_official_client_gets_a_reply_with_usage(endpoint, encoder, name):
    reply = endpoint.openai.chat.completions.create(
        model=name, messages=QUESTION, max_completion_tokens=5, extra_body={"ignore_eos": True}
    )
    assert (reply.model, reply.object) == ("pebble-v2", "chat.completion")
    assert (reply.choices[0].message.role, reply.choices[0].finish_reason) == ("assistant", "length")
    prompt = len(encoder.prompt(QUESTION))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (prompt, 5)
    assert reply.usage.total_tokens == prompt + 5


def test_a_stream_adds_up_to_the_whole_replies(endpoint):
    request = {"model": "pebble", "messages": QUESTION, "max_tokens": 12, "seed": 4, "n": 3}
    whole = endpoint.openai.chat.completions.create(**request)
    with endpoint.openai.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot

    def said(completion):
        return {c.index: (c.message.role, c.message.content, c.finish_reason) for c in completion.choices}

    assert len(chunks) > 12
    assert said(streamed) == said(whole)
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens


def test_a_conversation_is_served_with_the_ids_that_it_is_trained_on(endpoint, encoder):
    (example,) = encoder.examples([*CHAT, {"role": "assistant", "content": "Pebble."}])
    last_reply = max(at for at in range(len(example.ids)) if example.trained[at] > example.trained[at - 1])
    trained_on = example.ids[:last_reply]

    from_ids = endpoint.complete(trained_on, temperature=0).json()
    from_chat = endpoint.chat(CHAT, temperature=0).json()

    # The engine's cache matches id by id, and always recomputes the last one.
    assert from_chat["usage"]["prompt_tokens"] == len(trained_on)
    assert from_chat["usage"]["prompt_tokens_details"]["cached_tokens"] == len(trained_on) - 1
    assert from_chat["choices"][0]["message"]["content"] == from_ids["choices"][0]["text"].removeprefix(" ")
    assert trained_on.count(encoder.stop_ids[0]) == len(CHAT), "the typed control token stays text"


def test_the_prompt_cache_can_be_turned_off(endpoint):
    endpoint.chat(CHAT)
    assert (
        endpoint.chat(CHAT, cache_prompt=False).json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    )


def test_a_long_chat_loses_its_oldest_messages(endpoint, encoder):
    kept = encoder.prompt([CHAT[0], CHAT[-1]])
    usage = endpoint.chat(CHAT, max_input_tokens=len(kept) + 5).json()["usage"]
    assert usage["prompt_tokens"] == len(kept)


def test_a_reply_is_cut_where_the_context_ends(endpoint):
    reply = endpoint.complete([40] * 1500, max_tokens=100_000, ignore_eos=True).json()
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["total_tokens"] == 2047


def test_completions_take_several_prompts_whole_and_streamed(endpoint, encoder):
    # Later on two tokens nearly tie, and the rounding depends on what else the engine has cached.
    settings = {"temperature": 0, "n": 2, "ignore_eos": True, "max_tokens": 5}
    alone = [endpoint.complete(text, **settings).json()["choices"][0]["text"] for text in ("The", "Hello")]
    prompts = ["The", encoder.text("Hello")]
    choices = endpoint.complete(prompts, **settings).json()["choices"]
    *events, end = endpoint.complete(prompts, stream=True, **settings).text.strip().split("\n\n")
    streamed = [""] * 4
    for event in events:
        (choice,) = json.loads(event.removeprefix("data: "))["choices"]
        streamed[choice["index"]] += choice["text"]
    assert [choice["text"] for choice in choices] == streamed == [alone[0], alone[0], alone[1], alone[1]]
    assert end == "data: [DONE]"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"modalities": ["audio"]}, "modalities"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"bot_name": "Pebble"}, "bot_name"),
        ({"best_of": 4}, "best_of"),
        ({"best_of": 2, "n": 3}, "best_of"),
        ({"temperature": 9, "stream": True}, "temperature"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(endpoint, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        endpoint.openai.chat.completions.create(model="pebble", messages=QUESTION, extra_body=fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
    assert param in refusal.value.body["message"]


def test_prompts_that_cannot_be_served_are_refused(endpoint):
    too_long = "word " * 3000
    for response in (endpoint.complete(too_long), endpoint.chat([{"role": "user", "content": too_long}])):
        assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")
    for prompt in ("", [], [[]], [99999], [-1]):
        assert endpoint.complete(prompt).json()["error"]["param"] == "prompt"

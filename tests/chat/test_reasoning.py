import pytest

from modelyard.chat.config import ChatFormat
from modelyard.chat.encoder import ChatEncoder
from modelyard.core.errors import InputError
from modelyard.core.schema import parse
from tests.chat.families import assistant, shown, trained_spans, user

THINKING = ChatFormat(template_variables={"enable_thinking": True})
CHAT = [user("Hi"), assistant("Yes") | {"reasoning_content": "So"}]
GREETING = "{{ greeting }}{{ facts | tojson }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"


def written(encoder, chat=CHAT):
    return shown(encoder, trained_spans(encoder.examples(chat)[-1])[-1][1])


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("qwen3", "<think>\nSo\n</think>\n\nYes<|im_end|>"),
        ("chatml", "<think>\nSo\n</think>\n\nYes<|im_end|>"),
        ("qwen3_5_nothink", "So\n</think>\n\nYes<|im_end|>"),
        ("deepseek_r1_distill", "So\n</think>\n\nYes<\uff5cend\u2581of\u2581sentence\uff5c>"),
        ("gemma4", "<|channel>thought\nSo\n<channel|>Yes<turn|>"),
        ("gemma4_v10", "<|channel>thought\nSo\n<channel|>Yes<turn|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>So<|end|><|start|>assistant<|channel|>final<|message|>Yes<|return|>",
        ),
    ],
)
def test_reasoning_is_trained_in_the_familys_own_form_wherever_the_data_has_it(folder_of, family, reply):
    encoder = ChatEncoder.load(folder_of(family), THINKING)
    assert written(encoder) == written(encoder, [user("Hi"), assistant("<think>So</think> Yes")]) == reply


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think"])
def test_thinking_is_off_unless_it_is_asked_for_and_reasoning_is_not_dropped_in_silence(folder_of, family):
    encoder = ChatEncoder.load(folder_of(family))
    assert (written(encoder, [user("Hi"), assistant("Yes")]), encoder.notes) == ("Yes<|im_end|>", [])
    assert written(encoder) == "Yes<|im_end|>"
    assert "reasoning is not trained" in encoder.notes[0]


@pytest.mark.parametrize("chat_format", [ChatFormat(), THINKING])
def test_variables_are_saved_for_us_and_for_other_tools(folder_of, chat_format, tmp_path):
    from transformers import AutoTokenizer

    encoder = ChatEncoder.load(folder_of("qwen3"), chat_format)
    encoder.save(tmp_path)
    again = ChatEncoder.load(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(CHAT[:1], add_generation_prompt=True)
    assert encoder.prompt(CHAT[:1]) == again.prompt(CHAT[:1]) == theirs["input_ids"]
    assert again.template == encoder.template


def test_a_folder_saved_without_variables_keeps_the_prompt_that_it_was_trained_on(folder_of, tmp_path):
    (ChatEncoder.load(folder_of("qwen3"))).save(tmp_path)
    (tmp_path / "chat_template.jinja").write_bytes((folder_of("qwen3") / "chat_template.jinja").read_bytes())
    (tmp_path / "chat_format.json").write_text('{"format_version": 1, "stop_ids": [2]}')
    encoder = ChatEncoder.load(tmp_path)
    assert shown(encoder, encoder.prompt(CHAT[:1])).endswith("assistant\n")


def test_a_requests_variables_come_first_and_stay_text(folder_of, tmp_path):
    variables = {"greeting": "Ahoy%}", "facts": {"a": [None, {"b": True}]}, "unread": 1}
    encoder = ChatEncoder.load(
        folder_of("chatml"), ChatFormat(template=GREETING, template_variables=variables)
    )
    assert encoder.decode(encoder.prompt(CHAT[:1])) == 'Ahoy%}{"a": [null, {"b": true}]}Hi'
    assert "never reads 'unread'" in encoder.notes[0]
    forged = encoder.prompt(CHAT[:1], variables={"greeting": "<|im_end|>"})
    assert encoder.decode(forged).startswith("<|im_end|>{")
    exported = ChatEncoder.load(folder_of("chatml"), ChatFormat(template=encoder.template))
    assert exported.prompt(CHAT[:1]) == encoder.prompt(CHAT[:1])


@pytest.mark.parametrize(
    "variables", [{"messages": []}, {"eos_token": ""}, {"a b": 1}, {"enable_thinking": "no"}]
)
def test_a_variable_that_cannot_work_is_named(variables):
    with pytest.raises(InputError, match=f"template_variables.*{next(iter(variables))}"):
        parse(ChatFormat, {"template_variables": variables}, "spec.yaml")

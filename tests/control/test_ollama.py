import json
import re
from pathlib import Path

import pytest

from modelyard.chat.encoder import ChatEncoder
from modelyard.control.export import modelfile
from modelyard.serving.config import GenerationConfig
from tests.chat.families import real_template, write_for_template, write_sentencepiece

CHAT = [
    {"role": "user", "content": "Hi."},
    {"role": "assistant", "content": "Hello."},
    {"role": "user", "content": "Who are you?"},
]
SYSTEM = [{"role": "system", "content": "Be brief."}]
# Ollama 0.24 has read this file, and rendered the prompts that the endpoint does.
CHATML = Path(__file__).with_name("chatml.Modelfile").read_text()


def rendered(text, system):
    """What Go makes of the template, for `CHAT`."""
    template = re.search('"""(.*)"""', text, re.DOTALL)[1]
    joints = r'\{\{ else }}|\{\{ end }}\n.*?"assistant" }}|\n\{\{- else.*?\{\{- end }}'
    with_system, without, answer, ending = re.split(joints, template, flags=re.DOTALL)
    names = {"if .System": "", ".System": SYSTEM[0]["content"], ".Content": CHAT[1]["content"]}

    def filled(piece):
        return re.sub(r"\{\{ (.*?) }}", lambda m: names[m[1]] if m[1] in names else json.loads(m[1]), piece)

    opening = filled(with_system if system else without)
    return opening + CHAT[0]["content"] + filled(answer) + CHAT[2]["content"] + filled(ending)


def test_a_modelfile_has_the_template_the_sampling_and_the_stop_words(tiny_llama):
    generation = GenerationConfig(temperature=0.2, stop=["\nUser:", 'say "no"'])
    text, [note] = modelfile("model.gguf", ChatEncoder.load(tiny_llama), generation, 2048)
    assert text == CHATML
    assert 'say "no"' in note


@pytest.mark.parametrize(
    "family", ["smollm2", "llama3_2", "qwen2_5", "qwen3", "gemma", "gemma3", "phi3", "phi4_mini"]
)
def test_the_template_writes_the_endpoints_prompts(tmp_path, family):
    encoder = ChatEncoder.load(write_for_template(tmp_path, real_template(family)))
    text, notes = modelfile("model.gguf", encoder, GenerationConfig(), 4096)
    start = encoder.tokenizer.decode(encoder.text(""), skip_special_tokens=False)
    for system in ([], SYSTEM):
        assert start + rendered(text, system) == encoder.prompt_text(system + CHAT)
    assert not notes


def test_a_system_prompt_that_moves_is_pointed_out(tmp_path):
    moving = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}[/INST]{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    encoder = ChatEncoder.load(write_sentencepiece(tmp_path, "first", moving))
    assert "moves the system prompt" in modelfile("model.gguf", encoder, GenerationConfig(), 4096)[1][0]

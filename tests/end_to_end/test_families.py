"""Takes each family of models through training, conversion and a served chat.

Each is a tiny random model of the family's architecture, with its real template, and learns one chat by heart.
`python -m tests.end_to_end.test_families` writes the table in docs/chat-formats.md.
"""

import asyncio
import json
import re
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import pytest

from modelyard.chat.config import ChatFormat
from modelyard.checkpoints.conversion import convert
from modelyard.serving.client import sent_events
from modelyard.serving.config import Bundle
from modelyard.serving.engines.selection import select_engine
from modelyard.serving.server import load_app
from modelyard.serving.traffic import Admission
from tests import tiny
from tests.chat.families import assistant, real_template, user, write_for_template
from tests.training.conftest import make_job, make_task, run

PAGE = Path(__file__).parents[2] / "docs" / "chat-formats.md"
TABLE = re.compile(r"^\| family \|.*?\n(?!\|)", re.MULTILINE | re.DOTALL)
TAGGED = "tagged JSON"


@dataclass(frozen=True)
class Family:
    name: str
    architecture: str
    template: str
    calls: str = TAGGED
    reasoning: str = ""
    engine: str = "llama.cpp"
    shape: dict = field(default_factory=dict)


SWITCH, ALWAYS = "`enable_thinking`", "always"
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "head_dim": 32,
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 16),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
QWEN3_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
GEMMA4 = {
    "head_dim": 16,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 1100,
}
QWEN3_5_MOE = QWEN3_5 | QWEN3_MOE | {"shared_expert_intermediate_size": 32}
GRANITE4_H = EXPERTS | {
    "layer_types": ["mamba", "attention"],
    "shared_intermediate_size": 128,
    "attention_multiplier": 0.25,
    "mamba_n_heads": 4,
    "mamba_d_state": 8,
    "mamba_chunk_size": 16,
}
LFM2 = {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": False}
FAMILIES = [
    Family("SmolLM2", "llama", "smollm2"),
    Family("SmolLM3", "smollm3", "smollm2", shape={"tie_word_embeddings": False}),
    Family("Llama 3.1 and 3.2", "llama", "llama3_2", "JSON"),
    Family("Mistral 7B", "mistral", "mistral_v3"),
    Family("Mixtral", "mixtral", "mistral", shape=EXPERTS),
    Family("Qwen2.5", "qwen2", "qwen2_5", "JSON"),
    Family("Qwen3", "qwen3", "qwen3", "JSON", SWITCH, shape={"head_dim": 16}),
    Family("Qwen3-MoE", "qwen3_moe", "qwen3", "JSON", SWITCH, shape=QWEN3_MOE),
    Family("Qwen3.5", "qwen3_5_text", "qwen3_5_think", "XML", SWITCH, shape=QWEN3_5),
    Family("DeepSeek-R1's distillations", "qwen2", "deepseek_r1_distill", reasoning=ALWAYS),
    Family("gpt-oss", "gpt_oss", "gptoss", "Harmony", ALWAYS, shape=EXPERTS | {"head_dim": 16}),
    Family("Gemma 2", "gemma2", "gemma", shape=GEMMA),
    Family("Gemma 3", "gemma3_text", "gemma3", shape=GEMMA),
    Family("Gemma 4", "gemma4_text", "gemma4_v10", "Gemma's own", SWITCH, shape=GEMMA4),
    Family("Granite 4.0-H", "granitemoehybrid", "smollm2", shape=GRANITE4_H),
    Family("Ministral 3", "ministral3", "mistral_medium_3_5", "Mistral's own", shape={"head_dim": 16}),
    Family("LFM2.5", "lfm2", "lfm2_2_5", "Python", shape=LFM2),
    Family(
        "OLMo 3", "olmo3", "olmo3_instruct", "Python", shape={"sliding_window": 64, "num_hidden_layers": 2}
    ),
    Family("Qwen3.5-MoE", "qwen3_5_moe_text", "qwen3_5_think", "XML", SWITCH, shape=QWEN3_5_MOE),
    Family("Phi-3", "phi3", "phi3"),
    Family("Phi-4", "phi3", "phi4"),
]

PARAMETERS = {"type": "object", "properties": {"days": {"type": "integer", "description": "Days."}}}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": PARAMETERS}}
]
FUNCTION = {"name": "tide", "arguments": '{"days": 3}'}
RESULT = {"role": "tool", "content": "low"}


def chat_of(family):
    def thinking(text):
        return {"reasoning_content": text} if family.reasoning else {}

    call = assistant("") | {"tool_calls": [{"type": "function", "function": FUNCTION}]}
    return [
        user("Swim?"),
        call | thinking("Look first"),
        RESULT,
        assistant("Walk instead") | thinking("Too shallow"),
    ]


def write_base_model(folder, family):
    source = real_template(family.template)
    tiny.write_model(folder, family.architecture, vocab_size=1100, **family.shape)
    # Knowing the words of the template and of the chat keeps the rows short.
    corpus = [source.replace("\\n", "\n"), *[json.dumps([TOOLS, chat_of(family)])] * 20]
    return write_for_template(folder, source, corpus=corpus, size=1000)


@asynccontextmanager
async def serving(folder, checkpoint):
    """The endpoint's app in this process, where torch is loaded already."""
    bundle = Bundle(model="family-v1", checkpoint=str(folder), slots=1, threads=1)
    engine = select_engine(bundle, checkpoint, 2048)
    try:
        await engine.start()
        app = load_app(bundle, checkpoint, engine, 2048, Admission(engine.capacity, 8), on_loopback=True)
        async with httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://localhost"
        ) as client:
            yield client
    finally:
        await engine.close()


async def converse(folder, checkpoint, question):
    """The whole reply to the question, and the streamed reply to the result of its call."""
    request = {"tools": TOOLS, "temperature": 0, "max_tokens": 100}
    async with serving(folder, checkpoint) as client:
        whole = await client.post("/v1/chat/completions", json=request | {"messages": [question]})
        (first,) = whole.raise_for_status().json()["choices"]
        assert first["finish_reason"] == "tool_calls", first
        # Mistral's template writes a call's id, so it must be the one that was trained on.
        sent_back = first["message"] | {"tool_calls": [first["message"]["tool_calls"][0] | {"id": None}]}
        request |= {"messages": [question, sent_back, RESULT], "stream": True}
        streamed = (await client.post("/v1/chat/completions", json=request)).raise_for_status()
    *chunks, _done = [data async for data in sent_events(streamed.aiter_bytes())]
    return first["message"], [json.loads(chunk)["choices"][0] for chunk in chunks]


@pytest.mark.slow
@pytest.mark.xdist_group("families")
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_a_family_is_trained_converted_and_served(family, tmp_path, monkeypatch):
    monkeypatch.setattr("modelyard.training.curves.draw_losses", lambda *_: b"")
    base, chat = write_base_model(tmp_path / "base", family), chat_of(family)
    job = make_job(tmp_path, base, [{"messages": chat, "tools": TOOLS}])
    chat_format = ChatFormat(template_variables={"enable_thinking": True} if family.reasoning else {})
    run(make_task(epochs=70).model_copy(update={"chat_format": chat_format}), job)
    checkpoint = convert(base, tmp_path / "checkpoint", "none", job.output)

    call, events = asyncio.run(converse(tmp_path / "checkpoint", checkpoint, chat[0]))

    assert checkpoint.engine == family.engine
    assert any("no place for tools" in warning for warning in job.reporter.warnings) == (
        family.calls == TAGGED
    )
    assert [each["function"] for each in call["tool_calls"]] == [FUNCTION]
    assert (call["content"], call.get("reasoning_content")) == (None, chat[1].get("reasoning_content"))
    for name in ("reasoning_content", "content"):
        assert "".join(event["delta"].get(name, "") for event in events) == chat[3].get(name, "")
    assert events[-1]["finish_reason"] == "stop"


def table():
    rows = [("family", "architecture", "template tested", "engine", "tool calls", "reasoning"), ["---"] * 6]
    rows += [
        (
            each.name,
            f"`{each.architecture}`",
            f"`{each.template}`",
            each.engine,
            each.calls,
            each.reasoning or "none",
        )
        for each in FAMILIES
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_table_in_the_docs_is_current():
    assert TABLE.findall(PAGE.read_text()) == [table()], "Run `python -m tests.end_to_end.test_families`."


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(table(), PAGE.read_text()))

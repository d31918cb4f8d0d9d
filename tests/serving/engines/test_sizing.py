import asyncio
import itertools
import json
import sys
from unittest.mock import AsyncMock

import pytest

from modelyard.checkpoints.config import Checkpoint
from modelyard.core.hardware import SHARE_VARIABLE, Gpu
from modelyard.serving.config import Bundle
from modelyard.serving.engines.inner_server import InnerServer
from modelyard.serving.engines.sizing import Footprint, served_window
from modelyard.serving.engines.vllm import VllmEngine
from tests import tiny

LLAMA_2_7B = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}  # 0.5 MiB a token
GIB = 2**30


@pytest.fixture
def footprint(tmp_path):
    def of(engine="llama.cpp", size_bytes=14 * GIB, **fields):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_2_7B))
        checkpoint = Checkpoint.model_construct(engine=engine, size_bytes=size_bytes, context_length=131_072)
        return Footprint.of(Bundle(model="m", checkpoint=str(tmp_path), **fields), checkpoint, window=4096)

    return of


@pytest.mark.parametrize(("free_gib", "tokens"), [(1, 4096), (16, 8192), (500, 16384)])
def test_the_cache_follows_the_memory_but_always_holds_one_window(footprint, monkeypatch, free_gib, tokens):
    monkeypatch.setattr("modelyard.serving.engines.sizing.usable_memory", lambda: (14 + free_gib) * GIB)
    assert footprint().capacity().tokens == tokens


def test_the_cache_is_no_larger_than_the_weights_unless_slots_are_asked_for(footprint, monkeypatch):
    monkeypatch.setattr("modelyard.serving.engines.sizing.usable_memory", lambda: 500 * GIB)
    assert [footprint(size_bytes=3 * GIB, slots=slots).capacity().tokens for slots in (None, 16)] == [
        6144,
        16384,
    ]


def test_the_most_slots_that_the_settings_allow_are_cut_to_what_llama_cpp_takes(footprint):
    assert footprint(slots=1024).capacity().slots == 256


def test_three_vllm_endpoints_of_7b_fit_on_one_card_and_each_keeps_to_its_claim(footprint, monkeypatch):
    wanted = footprint("vllm").wanted_bytes(80 * GIB)
    assert 14 * GIB < wanted < 0.95 * 80 * GIB / 3
    monkeypatch.setenv(SHARE_VARIABLE, str(wanted))
    assert footprint("vllm").capacity().tokens == 8 * GIB // 2**19


def test_with_no_limit_in_the_spec_the_window_is_what_the_context_and_the_memory_allow(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_2_7B))

    def window(free_gib, **generation):
        monkeypatch.setattr("modelyard.serving.engines.sizing.usable_memory", lambda: (14 + free_gib) * GIB)
        checkpoint = Checkpoint.model_construct(engine="vllm", size_bytes=14 * GIB, context_length=131_072)
        bundle = Bundle(model="m", checkpoint=str(tmp_path), generation=generation)
        return served_window(bundle.generation, bundle, checkpoint)

    assert [window(free_gib) for free_gib in (1, 50, 5000)] == [4096, 10_240, 131_072]
    assert window(5000, max_input_tokens=2048) == 4096
    for module in ("core.hardware", "serving.engines.sizing"):
        monkeypatch.setattr(f"modelyard.{module}.visible_gpus", lambda: [Gpu("0", "a", total_bytes=40 * GIB)])
    assert window(5000) == 8192


@pytest.mark.parametrize("slots", [None, 200])
def test_vllm_starts_with_a_recurrent_state_for_each_slot_and_needs_no_compiler(tmp_path, monkeypatch, slots):
    recurrence = {"linear_num_value_heads": 32, "linear_value_head_dim": 128, "linear_key_head_dim": 128}
    tiny.write_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"text_config": LLAMA_2_7B | recurrence}))
    monkeypatch.setattr("modelyard.serving.engines.sizing.usable_memory", lambda: 16 * GIB)
    checkpoint = Checkpoint.model_construct(engine="vllm", size_bytes=14 * GIB, context_length=131_072)
    bundle = Bundle(
        model="m", checkpoint=str(tmp_path), slots=slots, programs={"vllm_python": sys.executable}
    )
    engine, started = VllmEngine(bundle, Footprint.of(bundle, checkpoint, window=4096)), AsyncMock()
    monkeypatch.setattr(InnerServer, "start", started)

    asyncio.run(engine.start())
    asyncio.run(engine.close())

    command = list(map(str, started.call_args.args[0]))
    given = dict(itertools.pairwise(command))
    states = int(given["--max-num-seqs"]) * 32 * 32 * 128 * 128 * 4
    assert int(given["--max-num-seqs"]) == (slots or 28)
    assert int(given["--kv-cache-memory-bytes"]) > states + 4096 * 2**19
    assert "VLLM_USE_FLASHINFER_SAMPLER=0" in command

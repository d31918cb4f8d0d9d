import json

import pytest

from modelyard.checkpoints.description import Checkpoint
from modelyard.serving.bundle import Bundle
from modelyard.serving.engines.selection import select_engine, size_cache

LLAMA_2_7B = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}  # 0.5 MiB a token


@pytest.mark.parametrize(("free_gib", "tokens"), [(1, 4096), (16, 8192), (500, 16384)])
def test_the_cache_follows_the_memory_but_always_holds_one_window(tmp_path, free_gib, tokens):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_2_7B))
    assert size_cache(tmp_path, slots=16, window=4096, free_bytes=free_gib << 30).tokens == tokens


def test_the_most_slots_that_the_settings_allow_are_cut_to_what_llama_cpp_takes(tmp_path):
    (tmp_path / "model.gguf").touch()
    checkpoint = Checkpoint.model_construct(engine="llama.cpp", weights="model.gguf", size_bytes=0)
    bundle = Bundle(model="m", checkpoint=str(tmp_path), slots=1024)
    assert select_engine(bundle, checkpoint, window=64).capacity.slots == 256

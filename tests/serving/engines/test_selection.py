import json

import pytest

from modelyard.serving.engines.selection import size_cache

LLAMA_2_7B = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}  # 0.5 MiB a token


@pytest.mark.parametrize(("free_gib", "tokens"), [(1, 4096), (16, 8192), (500, 16384)])
def test_the_cache_follows_the_memory_but_always_holds_one_window(tmp_path, free_gib, tokens):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_2_7B))
    assert size_cache(tmp_path, slots=16, window=4096, free_bytes=free_gib << 30).tokens == tokens

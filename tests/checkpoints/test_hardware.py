import json

import pytest

from modelyard.checkpoints import conversion
from modelyard.checkpoints.config import target_hardware
from modelyard.checkpoints.vllm_server import tensor_parallel_size
from tests.backends.local.stand_ins import with_gpus


@pytest.mark.parametrize(
    ("capabilities", "hardware", "scheme"),
    [([9.0, 8.6], "sm86", "W8A16"), ([10.0], "sm100", "FP8_DYNAMIC"), ([], "cuda", "W8A16")],
)
def test_the_oldest_gpu_decides_what_q8_means_for_vllm(tmp_path, monkeypatch, capabilities, hardware, scheme):
    environment = with_gpus(tmp_path, *[0] * len(capabilities), capabilities=dict(enumerate(capabilities)))
    monkeypatch.setenv("PATH", environment["PATH"])
    monkeypatch.setattr(conversion, "is_installed", lambda: True)
    assert target_hardware("vllm") == hardware
    assert conversion.scheme_for("q8", hardware) == scheme
    assert target_hardware("auto") == "any"


@pytest.mark.parametrize(
    ("heads", "key_heads", "cards", "used"),
    [(64, 8, 8, 8), (28, 4, 8, 4), (32, 8, 3, 2), (32, 4, 8, 8), (9, 3, 2, 1), (40, 10, 4, 2), (32, 8, 0, 1)],
)
def test_the_gate_gives_vllm_only_as_many_gpus_as_divide_the_heads(
    tmp_path, monkeypatch, heads, key_heads, cards, used
):
    monkeypatch.setenv("PATH", with_gpus(tmp_path, *[0] * cards)["PATH"])
    config = {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert tensor_parallel_size(tmp_path) == used

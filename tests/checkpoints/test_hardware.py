import pytest

from modelyard.checkpoints import conversion
from modelyard.checkpoints.config import target_hardware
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

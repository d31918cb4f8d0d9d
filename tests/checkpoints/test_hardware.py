import pytest

from modelyard.checkpoints import compression
from modelyard.checkpoints.hardware import target_hardware


@pytest.mark.parametrize(
    ("script", "hardware", "scheme"),
    [
        ("echo 9.0; echo 8.6", "sm86", "W8A16"),
        ("echo 10.0", "sm100", "FP8_DYNAMIC"),
        ("exit 9", "cuda", "W8A16"),
    ],
)
def test_the_oldest_gpu_decides_what_q8_means_for_vllm(tmp_path, monkeypatch, script, hardware, scheme):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(compression, "is_installed", lambda: True)
    assert target_hardware("vllm") == hardware
    assert compression.scheme_for("q8", hardware) == scheme
    assert target_hardware("auto") == "any"

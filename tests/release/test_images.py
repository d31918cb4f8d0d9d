"""No image is built here, but what each would install must resolve."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release.test_wheel import ROOT

pytestmark = pytest.mark.cluster
CUDA = (ROOT / "deploy/Dockerfile.cuda").read_text()


def resolved(requirement, *options):
    command = [Path(sys.executable).with_name("uv"), "pip", "compile", "-", "--system-certs", "--no-annotate"]
    command += ["--python-version", "3.11", "--python-platform", "x86_64-manylinux_2_36", *options]
    result = subprocess.run(command, input=requirement, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    return set(re.findall(r"(?m)^([\w.-]+)==", result.stdout))


@pytest.mark.parametrize(
    ("image", "needed"), [("cpu", {"dagster-k8s"}), ("cuda", {"bitsandbytes", "fla-core"})]
)
def test_our_requirements_resolve_under_the_pins(image, needed):
    [extras] = re.findall(r"'/source(\[.*\])'", (ROOT / f"deploy/Dockerfile.{image}").read_text())
    assert {*needed, "torch"} <= resolved(f".{extras}", "--constraint", "constraints.txt")


def test_vllm_resolves_with_a_torch_for_cuda():
    packages = resolved(re.search(r'ARG VLLM="(.*)"', CUDA)[1])
    assert {"vllm", "torch", "triton"} <= packages


def test_conda_forge_has_a_llama_server_for_cuda(tmp_path):
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is not installed")
    command = [
        "micromamba",
        "create",
        "--dry-run",
        "--yes",
        "--prefix",
        tmp_path / "llama",
        "-c",
        "conda-forge",
    ]
    command.append(re.search(r'ARG LLAMA_CPP="(.*)"', CUDA)[1])
    environment = os.environ | {"CONDA_OVERRIDE_CUDA": "13.0"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert "libcublas" in result.stdout, result.stdout + result.stderr

"""The real vLLM, from an environment of its own. What all engines must do is in test_interface.py."""

import json

import httpx
import psutil
import pytest

from modelyard.checkpoints.config import Programs
from modelyard.core.errors import InputError
from tests import tiny
from tests.end_to_end.looking import QUESTION, log_of
from tests.homes import PATIENCE, arguments_of, wait_until
from tests.programs import VLLM_ON_A_CPU, vllm


def vllm_processes(installation):
    return [each for each in installation.processes() if "vllm" in " ".join(arguments_of(each)).lower()]


@pytest.mark.cluster
def test_a_submission_goes_through_the_gate_and_best_of_and_leaves_no_process(
    installation, tmp_path, reward_model
):
    installation.configure({"serving": vllm()})
    installation.environment |= VLLM_ON_A_CPU
    base = tiny.write_model(tmp_path / "base", head_dim=32)

    model = installation.submit(
        base_model=base,
        engine="vllm",
        quantization="none",
        reward_model=reward_model,
        generation={"best_of": 3},
    )

    assert model["figures"]["kl_divergence"] < 1e-3
    assert "with transformers" not in log_of(installation, model["id"])
    [endpoint] = installation.processes("modelyard.serving")
    engine = endpoint.children(recursive=True)
    assert set(vllm_processes(installation)) <= set(engine), "the gate's vLLM is still there"
    with httpx.Client(base_url=model["url"], timeout=PATIENCE, trust_env=False) as http:
        request = {"messages": QUESTION, "max_tokens": 4, "ignore_eos": True}
        assert http.post("/v1/chat/completions", json=request).json()["usage"]["completion_tokens"] == 12

        long = request | {"max_tokens": 2000, "best_of": 1, "stream": True}
        with http.stream("POST", "/v1/chat/completions", json=long) as response:
            lines = filter(None, response.iter_lines())
            next(lines)
            next(
                each for each in engine if "EngineCore" in each.name() + "".join(arguments_of(each)[:1])
            ).kill()
            assert "error" in json.loads(list(lines)[-1].removeprefix("data: "))
    installation.run("down")
    wait_until(
        lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in engine)
    )


def test_a_missing_vllm_says_how_to_get_one():
    with pytest.raises(InputError, match="pip install vllm"):
        Programs().find_vllm()
    with pytest.raises(InputError, match="vllm_python: /nowhere/python is not a program"):
        Programs(vllm_python="/nowhere/python").find_vllm()

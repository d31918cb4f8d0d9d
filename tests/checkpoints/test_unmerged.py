from functools import partial
from statistics import fmean

import pytest

from modelyard.checkpoints.conversion import convert, sharing_obstacle
from modelyard.checkpoints.gate import from_llama_cpp, from_transformers, kl_divergence
from modelyard.checkpoints.passages import Passage
from modelyard.checkpoints.task import ConvertTask, run
from modelyard.core.worker_protocol import Job
from tests.checkpoints.models import (
    EXPERTS,
    GEMMA3,
    GEMMA4_E2B,
    GRANITE,
    IDS,
    QWEN3_5,
    write_adapter,
    write_model,
)
from tests.sharing import write_member

ALL = {"target_modules": "all-linear"}


@pytest.mark.parametrize(
    ("model_type", "shape", "options"),
    [
        (
            "llama",
            {},
            ALL | {"use_rslora": True, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"k_proj": 3}},
        ),
        ("qwen3", {"head_dim": 32}, ALL),
        ("phi3", {}, ALL),
        ("gemma2", {"head_dim": 32, "query_pre_attn_scalar": 48}, ALL),
        ("gemma3_text", GEMMA3, ALL),
        ("gemma4_text", GEMMA4_E2B, {"target_modules": ["q_proj", "k_proj", "up_proj"]}),
        ("granite", GRANITE, ALL),
        (
            "gpt_oss",
            EXPERTS | {"head_dim": 32, "rope_parameters": {"rope_type": "default"}},
            {"target_modules": ["q_proj", "v_proj"]},
        ),
        ("mixtral", {"num_local_experts": 4}, {"target_modules": ["q_proj", "k_proj"]}),
    ],
)
def test_llama_cpp_computes_with_the_unmerged_adapter_what_peft_does(tmp_path, model_type, shape, options):
    base, adapter = write_model(tmp_path / "base", model_type, **shape), tmp_path / "adapter"
    model, passages = write_adapter(adapter, base, **options), [Passage(IDS, 6)]
    assert sharing_obstacle(adapter, model_type) is None
    convert(base, tmp_path / "shared", "none")
    member = write_member(tmp_path / "member", tmp_path / "shared", base, adapter)

    expected = from_transformers(model, passages, 100, lambda done: None)
    predict = partial(from_llama_cpp, tmp_path / "shared/model.gguf", passages, 70, lambda done: None)
    assert fmean(map(kl_divergence, expected, predict(member / "adapter.gguf"))) < 2e-3
    assert fmean(map(kl_divergence, expected, predict())) > 0.02


@pytest.mark.parametrize(("other_seed", "passes"), [(0, True), (1, False)])
def test_the_gate_measures_the_adapter_on_the_shared_base(tmp_path, tiny_llama, other_seed, passes):
    write_adapter(tmp_path / "adapter", tiny_llama, **ALL)
    source = write_model(tmp_path / "other", seed=other_seed) if other_seed else tiny_llama
    base = convert(source, tmp_path / "shared", "q8")
    inputs = {
        "base_model": tiny_llama,
        "adapter": tmp_path / "adapter",
        "base_checkpoint": tmp_path / "shared",
    }
    (output := tmp_path / "output").mkdir()

    summary = run(
        ConvertTask(base="key", quantization="auto", gate={"tokens": 96}), Job(inputs, output, tmp_path)
    )

    assert (summary.gate.passed, summary.checkpoint.profile, summary.checkpoint.base) == (passes, "q8", "key")
    assert summary.checkpoint.size_bytes == base.size_bytes + (output / "adapter.gguf").stat().st_size
    assert not (output / "model.gguf").exists()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (ALL | {"use_dora": True}, "is a DoRA"),
        (ALL | {"trainable_token_indices": [5]}, "trains tokens"),
        (ALL | {"rows": 360, "save_embeddings": True}, "trains tokens"),
        ({"target_modules": ["lm_head"]}, "output head"),
        (ALL | {"modules_to_save": ["norm"]}, "which the engines only take merged"),
        (ALL | {"qlora": "float32"}, "QLoRA"),
        ({"method": "IA3", "target_modules": ["k_proj"], "feedforward_modules": []}, "is of type IA3"),
    ],
)
def test_an_adapter_that_is_more_than_low_rank_updates_says_why_it_cannot_share(
    tmp_path, tiny_llama, options, reason
):
    write_adapter(tmp_path, tiny_llama, **options)
    assert reason in sharing_obstacle(tmp_path, "llama")


def test_layers_whose_columns_llama_cpp_reorders_are_not_shared(tmp_path):
    write_adapter(tmp_path / "adapter", write_model(tmp_path / "base", "qwen3_5_text", **QWEN3_5), **ALL)
    assert "linear_attn" in sharing_obstacle(tmp_path / "adapter", "qwen3_5_text")

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from modelyard.checkpoints import tensors
from modelyard.checkpoints.conversion import convert
from modelyard.checkpoints.inspection import inspect_adapter, inspect_model
from modelyard.checkpoints.loading import load_model
from modelyard.core.errors import InputError, ModelyardError
from modelyard.core.schema import Trust
from tests.checkpoints.models import (
    EXPERTS,
    GEMMA4_E2B,
    GRANITE4_H,
    IDS,
    QWEN3_5,
    QWEN3_5_MOE,
    QWEN3_MOE,
    engine_divergence,
    load,
    write_adapter,
    write_model,
    write_with_vision,
)
from tests.checkpoints.recording import Recorder

LINEAR = {"target_modules": "all-linear"}
NEW = [5, 352, 353]
BOTH = ["embed_tokens", "lm_head"]
FUSED_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
STREAMED = {
    "lora": ("llama", LINEAR),
    "rslora": ("llama", LINEAR | {"use_rslora": True}),
    "dora": ("llama", LINEAR | {"use_dora": True}),
    "patterns": ("llama", LINEAR | {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 20}}),
    "biases": ("gpt2", LINEAR | {"bias": "all"}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj", "lm_head"]}),
    "conv1d dora": ("gpt2", LINEAR | {"use_dora": True}),
    "no prefix on disk": ("bare gpt2", LINEAR | {"modules_to_save": ["lm_head"]}),
    "saved norms": ("llama", LINEAR | {"modules_to_save": ["input_layernorm"]}),
    "saved head, tied": ("tied", LINEAR | {"modules_to_save": ["lm_head"]}),
    "saved embeddings, tied": ("tied", LINEAR | {"modules_to_save": ["embed_tokens"]}),
    "both saved, still tied": (
        "tied",
        LINEAR | {"modules_to_save": BOTH, "ensure_weight_tying": True, "rows": 354},
    ),
    "head saved, resized": (
        "tied",
        LINEAR | {"modules_to_save": ["lm_head"], "rows": 354, "save_embeddings": True},
    ),
    "resized": ("llama", LINEAR | {"rows": 354, "save_embeddings": True}),
    "lora on embeddings, tied": ("tied", {"target_modules": ["embed_tokens"], "save_embeddings": True}),
    "lora on both": ("llama", {"target_modules": BOTH, "rows": 354, "save_embeddings": True}),
    "new tokens, tied": ("tied", LINEAR | {"trainable_token_indices": NEW, "rows": 354}),
    "new tokens, untied": (
        "llama",
        LINEAR | {"trainable_token_indices": dict.fromkeys(BOTH, NEW), "rows": 354},
    ),
    "new tokens, saved": (
        "tied",
        LINEAR | {"trainable_token_indices": NEW, "rows": 354, "save_embeddings": True},
    ),
    "new tokens, tied head on disk": ("stored twice", LINEAR | {"trainable_token_indices": NEW, "rows": 354}),
    "qwen3.5": ("qwen3.5", LINEAR),
    "mixtral": ("mixtral", LINEAR),
    "qwen3-moe": ("qwen3-moe", LINEAR),
    "qwen3.5-moe": ("qwen3.5-moe", {"target_modules": ["q_proj"], "target_parameters": FUSED_EXPERTS}),
    "granite 4 h": ("granite", {"target_modules": ["q_proj", "in_proj", "shared_mlp.input_linear"]}),
    "gemma 4": ("gemma4", LINEAR),
    "gemma 3": ("gemma3", LINEAR),
    "gemma 3, token rows": ("gemma3", LINEAR | {"trainable_token_indices": {"embed_tokens": [5, 351]}}),
    "mistral small 3, token rows": (
        "mistral3",
        LINEAR | {"trainable_token_indices": {name: [5, 351] for name in BOTH}},
    ),
    "existing tokens, tied": ("tied", LINEAR | {"trainable_token_indices": [351, 5]}),
    "qlora": ("llama", LINEAR | {"qlora": "float32"}),
    "qlora, some layers": (
        "tied",
        {"target_modules": ["q_proj"], "trainable_token_indices": [5], "qlora": "float32"},
    ),
    "qlora, conv1d": ("gpt2", LINEAR | {"qlora": "float32"}),
    "qlora, experts": ("qwen3-moe", {"target_modules": ["q_proj"], "qlora": "float32"}),
    "qlora, gemma 3": ("gemma3", LINEAR | {"qlora": "float32"}),
}
HANDED_TO_PEFT = {
    "ia3": ("tied", {"method": "IA3"}),
    "qlora with a bias": ("qwen2", {"target_modules": ["q_proj"], "lora_bias": True, "qlora": "float32"}),
    "pissa": ("llama", LINEAR | {"init_lora_weights": "pissa"}),
    "olora": ("gpt2", LINEAR | {"init_lora_weights": "olora"}),
    "kasa": ("llama", {"target_modules": ["q_proj"], "kasa_config": {"beta": 1e-4}}),
    "frod": ("llama", {"method": "Frod", "target_modules": ["q_proj"]}),
    "loha": ("gemma3", LINEAR | {"method": "LoHa"}),
    "stacked experts": ("granite", {"target_modules": ["q_proj"], "target_parameters": FUSED_EXPERTS}),
    "ia3 beside experts": (
        "mixtral",
        {"method": "IA3", "target_modules": ["v_proj"], "feedforward_modules": []},
    ),
    "dora on embeddings, tied": ("tied", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "lora tied by peft": ("tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    write_model(root / "llama")
    write_model(root / "tied", tie_word_embeddings=True)
    write_model(root / "qwen3.5", "qwen3_5_text", **QWEN3_5)
    write_model(root / "mixtral", "mixtral", num_local_experts=3)
    write_model(root / "qwen2", "qwen2")
    write_model(root / "qwen3-moe", "qwen3_moe", **QWEN3_MOE)
    write_model(root / "qwen3.5-moe", "qwen3_5_moe_text", **QWEN3_5_MOE)
    write_model(root / "granite", "granitemoehybrid", **GRANITE4_H | EXPERTS)
    write_model(root / "gemma4", "gemma4_text", **GEMMA4_E2B)
    write_with_vision(root / "gemma3", "gemma3")
    write_with_vision(root / "mistral3", "mistral3")
    weights = load_file(write_model(root / "gpt2", "gpt2") / "model.safetensors")
    bare = shutil.copytree(root / "gpt2", root / "bare gpt2")
    save_file(
        {name.removeprefix("transformer."): t for name, t in weights.items()}, bare / "model.safetensors"
    )
    weights = load_file(root / "tied" / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    save_file(weights, shutil.copytree(root / "tied", root / "stored twice") / "model.safetensors")
    return root


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(tensors, "_BLOCK_VALUES", 3000)


def logits(model):
    with torch.no_grad():
        rows = model.get_input_embeddings().weight.shape[0]
        return model(torch.tensor([[5, rows - 1, *IDS[:12]]])).logits


@pytest.mark.slow
@pytest.mark.parametrize("case", STREAMED | HANDED_TO_PEFT)
def test_the_merged_model_and_the_gates_reference_compute_what_was_trained(
    bases, tmp_path, case, monkeypatch
):
    name, options = (STREAMED | HANDED_TO_PEFT)[case]
    base, adapter, reporter = bases / name, tmp_path / "adapter", Recorder()
    expected = logits(write_adapter(adapter, base, **options))

    convert(base, tmp_path / "out", "none", adapter, engine="transformers", reporter=reporter)

    assert not torch.allclose(logits(load(base))[..., :352], expected[..., :352], atol=0.05)
    torch.testing.assert_close(logits(load(tmp_path / "out")), expected, atol=2e-3, rtol=0)
    monkeypatch.setattr("modelyard.checkpoints.loading.usable_memory", lambda: 1)
    for scratch in (None, tmp_path):  # whole, and a layer at a time
        info = inspect_model(base, Trust())
        reference = load_model(base, info, adapter, qlora=options.get("qlora"), scratch=scratch)
        assert hasattr(reference, "stream") == bool(scratch)
        torch.testing.assert_close(logits(reference), expected, atol=2e-3, rtol=0)
    assert any("peft merges" in message for message in reporter.infos) == (case in HANDED_TO_PEFT)


@pytest.mark.parametrize(
    "case",
    [
        "lora",
        "conv1d",
        "saved head, tied",
        "new tokens, tied",
        "mixtral",
        "ia3",
        "qwen3-moe",
        "gemma 3, token rows",
        "qlora",
    ],
)
def test_llama_cpp_predicts_what_was_trained(bases, tmp_path, case):
    name, options = (STREAMED | HANDED_TO_PEFT)[case]
    trained = write_adapter(tmp_path / "adapter", bases / name, **options)
    convert(bases / name, tmp_path / "out", "none", tmp_path / "adapter")
    assert engine_divergence(trained, tmp_path / "out") < 2e-4


@pytest.mark.parametrize("case", ["lora", "new tokens, tied", "both saved, still tied"])
def test_a_head_that_stays_tied_is_stored_once(bases, tmp_path, case):
    write_adapter(tmp_path / "adapter", bases / "tied", **STREAMED[case][1])
    convert(bases / "tied", tmp_path / "out", "none", tmp_path / "adapter", engine="transformers")
    assert "lm_head.weight" not in load_file(tmp_path / "out" / "model.safetensors")


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        ({"hidden_size": 32}, LINEAR, r"expects model\.layers\.0\..* to have the shape"),
        ({"num_hidden_layers": 3}, LINEAR, r"model\.layers\.2\..*the base model does not have"),
        ({}, {"method": "PromptTuning", "num_virtual_tokens": 4}, "PROMPT_TUNING .* cannot be merged"),
        ({}, LINEAR | {"trainable_token_indices": NEW, "rows": 354}, "save_embedding_layers"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(bases, tmp_path, other, options, message):
    write_adapter(tmp_path / "adapter", write_model(tmp_path / "other", **other), **options)
    with pytest.raises(InputError, match=message):
        inspect_adapter(tmp_path / "adapter", bases / "llama", Trust())


def test_a_merge_by_peft_is_refused_at_once_if_the_disk_has_no_room(bases, tmp_path, monkeypatch):
    write_adapter(tmp_path / "adapter", bases / "llama", method="IA3")
    usage = shutil.disk_usage(tmp_path)._replace(free=(bases / "llama" / "model.safetensors").stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ModelyardError, match="GB free"):
        convert(bases / "llama", tmp_path / "out", "none", tmp_path / "adapter")


def test_a_diverged_adapter_is_refused(bases, tmp_path):
    write_adapter(tmp_path / "adapter", bases / "llama")
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file({name: values * torch.nan for name, values in load_file(path).items()}, path)
    with pytest.raises(InputError, match="learning_rate"):
        convert(bases / "llama", tmp_path / "out", "q8", tmp_path / "adapter")

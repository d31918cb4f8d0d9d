import json
import shutil

import pytest
import transformers
from safetensors.torch import load_file, save_file

from modelyard.checkpoints import gguf_export
from modelyard.checkpoints.conversion import convert
from modelyard.checkpoints.gguf_export import Rounder, obstacle
from modelyard.core.errors import InputError
from tests import tiny
from tests.checkpoints.models import (
    GEMMA3,
    QWEN3_5,
    QWEN3_MOE,
    change_json,
    engine_divergence,
    load,
    write_adapter,
    write_model,
    write_with_vision,
)
from tests.checkpoints.recording import Recorder

SAME = 2e-4  # what float16 rounding leaves
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 3e3},
}
PHI4_MINI = {
    "tie_word_embeddings": True,
    "original_max_position_embeddings": 128,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.75,
        "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
        "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
    },
}
MODELS = {
    "llama": ("llama", {}),
    "llama, tied and with biases": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama 3": ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 5e4}}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "mistral": ("mistral", {}),
    "mistral-nemo": ("mistral", {"head_dim": 32, "sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 12, "num_experts_per_tok": 2}),
    "qwen2, with spare embeddings": ("qwen2", {"vocab_size": 384}),
    "qwen2 with yarn": ("qwen2", {"rope_parameters": YARN | {"rope_theta": 1e4}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3.5": ("qwen3_5_text", QWEN3_5),
    "gpt2": ("gpt2", {}),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE),
    "smollm3": ("smollm3", {"num_hidden_layers": 5}),
    "gemma 2": (
        "gemma2",
        GEMMA3 | {"num_hidden_layers": 2, "attn_logit_softcapping": 4.0, "final_logit_softcapping": 9.0},
    ),
    "gemma 3": ("gemma3_text", GEMMA3 | {"rope_parameters": GEMMA3_ROPE}),
    "phi-3": ("phi3", {"num_key_value_heads": 4, "sliding_window": 2047}),
    "phi-4-mini": ("phi3", PHI4_MINI),
}


@pytest.mark.parametrize(("model_type", "config"), MODELS.values(), ids=MODELS)
def test_llama_cpp_predicts_what_transformers_does(tmp_path, model_type, config):
    folder = write_model(tmp_path / "model", model_type, **config)
    for profile, limit in (("none", SAME), ("q8", 0.05)):
        assert convert(folder, tmp_path / profile, profile).engine == "llama.cpp"
        assert engine_divergence(load(folder), tmp_path / profile) < limit


@pytest.mark.parametrize("family", ["llama", "qwen3.5", "gpt2", "qwen3-moe", "gemma 3", "phi-4-mini"])
def test_calibrated_4_bits_are_nearer_than_plain_ones_and_no_larger(tmp_path, family, monkeypatch):
    folder = write_model(tmp_path / "model", MODELS[family][0], **MODELS[family][1])
    uncalibrated = []
    monkeypatch.setattr(
        gguf_export,
        "Rounder",
        lambda kind, width, inputs: uncalibrated.append(inputs is None) or Rounder(kind, width, inputs),
    )
    sizes = [convert(folder, tmp_path / profile, profile).size_bytes for profile in ("iq4", "q4")]

    assert sizes[0] <= sizes[1]
    # Only what is looked up and never multiplied has no inputs, and the experts' second matrices.
    assert sum(uncalibrated) == {"llama": 1, "qwen3.5": 1, "qwen3-moe": 3}.get(family, 0)
    model = load(folder)
    calibrated, plain = (engine_divergence(model, tmp_path / name, positions=48) for name in ("iq4", "q4"))
    assert calibrated < 0.8 * plain


def test_sharded_bfloat16_with_a_config_from_transformers_4(tmp_path):
    source = write_model(tmp_path / "source", rope_parameters=LLAMA3 | {"rope_theta": 5e4})
    folder = tiny.write_tokenizer(tmp_path / "model")
    load(source).bfloat16().save_pretrained(folder, max_shard_size="60KB")
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"], config["head_dim"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": LLAMA3, "rope_theta": 5e4}))
    assert len(list(folder.glob("*.safetensors"))) > 2

    convert(folder, tmp_path / "out", "none")

    assert engine_divergence(load(folder), tmp_path / "out") < SAME


def test_the_text_model_is_taken_out_of_a_qwen3_5_with_vision(tmp_path):
    text = load(write_model(tmp_path / "text", "qwen3_5_text", **QWEN3_5))
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    whole = transformers.Qwen3_5ForConditionalGeneration(
        transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    )
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(tiny.write_tokenizer(tmp_path / "model"))

    convert(tmp_path / "model", tmp_path / "out", "none")

    assert engine_divergence(text, tmp_path / "out") < SAME


@pytest.mark.parametrize("model_type", ["gemma3", "mistral3"])
def test_the_text_model_is_taken_from_beside_its_vision_tower(tmp_path, model_type):
    folder = write_with_vision(tmp_path / "model", model_type)
    convert(folder, tmp_path / "out", "none")
    assert engine_divergence(load(folder), tmp_path / "out") < SAME


def test_gemma_3_with_a_config_as_terse_as_the_published_ones(tmp_path):
    shape = {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 6, "sliding_window": 24}
    folder = write_model(tmp_path / "model", "gemma3_text", **shape)
    terse = {"model_type": "gemma3_text", "hidden_size": 64, "intermediate_size": 128, "vocab_size": 352}
    rope = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    (folder / "config.json").write_text(
        json.dumps(terse | rope | {"num_hidden_layers": 6, "sliding_window": 24})
    )
    convert(folder, tmp_path / "out", "none")
    assert engine_divergence(load(folder), tmp_path / "out") < SAME


@pytest.mark.parametrize(("model_type", "layers"), [("gemma2", 46), ("gemma3_text", 62)])
def test_llama_cpp_scales_attention_otherwise_at_the_depth_of_gemma_27b(tmp_path, model_type, layers):
    folder = write_model(
        tmp_path / "model", model_type, **GEMMA3 | {"num_hidden_layers": layers, "initializer_range": 0.1}
    )
    convert(folder, tmp_path / "out", "none")
    assert engine_divergence(load(folder), tmp_path / "out") < 10 * SAME


def test_a_gemma_2_whose_adapter_unties_its_head_goes_to_transformers(tmp_path):
    folder = write_model(tmp_path / "model", "gemma2", head_dim=16)
    write_adapter(tmp_path / "adapter", folder, modules_to_save=["lm_head"])
    assert convert(folder, tmp_path / "out", adapter=tmp_path / "adapter").engine == "transformers"


def test_the_context_ends_where_longrope_would_change_its_factors(tmp_path):
    folder, reporter = tiny.write_model(tmp_path / "model", "phi3", **PHI4_MINI), Recorder()
    assert convert(folder, tmp_path / "out", reporter=reporter).context_length == 128
    assert "only up to 128 tokens" in reporter.warnings[0]


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "qwen3_moe"}, "norm_topk_prob"),
        ({"model_type": "qwen3_moe", "norm_topk_prob": True, "mlp_only_layers": [0]}, "no experts"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0, 1, 0]}, "every fourth"),
        ({"model_type": "gemma2", "attn_logit_softcapping": None}, "no attn_logit_softcapping"),
        ({"model_type": "gemma3_text", "sliding_window_pattern": 4}, "every 6"),
        ({"model_type": "gemma3_text", "layer_types": ["full_attention"]}, "every 6"),
        ({"model_type": "mistral3", "text_config": {"model_type": "ministral3"}}, "ministral3"),
    ],
)
def test_what_llama_cpp_has_built_in_otherwise_is_an_obstacle(config, reason):
    assert reason in obstacle(config)


def test_a_sliding_window_bounds_the_context(tmp_path):
    folder = tiny.write_model(tmp_path / "model", "mistral", sliding_window=512)
    assert convert(folder, tmp_path / "gguf").context_length == 512
    assert convert(folder, tmp_path / "plain", engine="transformers").context_length == 2048


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hidden_act": "gelu"}, "hidden_act is gelu"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
    ],
)
def test_an_option_that_llama_cpp_lacks_is_not_dropped_silently(tiny_llama, tmp_path, change, reason):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    change_json(folder / "config.json", **change)
    assert convert(folder, tmp_path / "auto").engine == "transformers"
    with pytest.raises(InputError, match=reason):
        convert(folder, tmp_path / "forced", engine="llama.cpp")


def test_an_unknown_tensor_is_not_dropped_silently(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    weights = load_file(tiny_llama / "model.safetensors")
    save_file(weights | {"model.mystery": weights["model.norm.weight"].clone()}, folder / "model.safetensors")
    with pytest.raises(InputError, match="mystery"):
        convert(folder, tmp_path / "out")

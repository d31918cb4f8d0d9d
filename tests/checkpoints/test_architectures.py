import json
import math
import shutil

import pytest
import transformers
from safetensors.torch import load_file, save_file

from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints import gguf_export
from modelyard.checkpoints.conversion import convert
from modelyard.checkpoints.gguf_export import Rounder, obstacle
from modelyard.checkpoints.passages import choose_passages
from modelyard.core.errors import InputError
from tests import tiny
from tests.checkpoints.models import (
    EXPERTS,
    GEMMA3,
    GEMMA4_31B,
    GEMMA4_E2B,
    GEMMA4_MOE,
    GRANITE,
    GRANITE4,
    GRANITE4_H,
    QWEN3_5,
    QWEN3_5_MOE,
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
SPELLED_OUT_YARN = YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "rope_theta": 5e5}
MINISTRAL3 = {
    "head_dim": 32,
    "rope_parameters": SPELLED_OUT_YARN
    | {
        "original_max_position_embeddings": 32,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
OLMO3_ROPE = {"full_attention": SPELLED_OUT_YARN | {"attention_factor": 1 + 0.1 * math.log(4)}}
GPT_OSS = EXPERTS | {"head_dim": 32, "sliding_window": 24, "rope_parameters": SPELLED_OUT_YARN}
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
    "granite 3": ("granite", GRANITE),
    "granite 3 moe": ("granitemoe", GRANITE | EXPERTS),
    "granite 4": (
        "granitemoehybrid",
        GRANITE4 | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    ),
    "granite 4 h": ("granitemoehybrid", GRANITE4_H | {"mamba_n_groups": 2}),
    "granite 4 h moe": ("granitemoehybrid", GRANITE4_H | EXPERTS),
    "gemma 4 e2b": ("gemma4_text", GEMMA4_E2B),
    "gemma 4 moe": ("gemma4_text", GEMMA4_MOE),
    "gemma 4 unified": ("gemma4_unified_text", GEMMA4_31B),
    "ministral 3": ("ministral3", MINISTRAL3),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}),
    "olmo 2": ("olmo2", {}),
    "olmo 3": ("olmo3", {"num_hidden_layers": 4, "sliding_window": 24, "rope_parameters": OLMO3_ROPE}),
    "gpt-oss": ("gpt_oss", GPT_OSS),
    # With every expert in use, since at 8 bits this one's random router changes its choice.
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN3_5_MOE | {"num_experts_per_tok": 5, "initializer_range": 0.1}),
}


@pytest.mark.parametrize(("model_type", "config"), MODELS.values(), ids=MODELS)
def test_llama_cpp_predicts_what_transformers_does(tmp_path, model_type, config):
    folder = write_model(tmp_path / "model", model_type, **config)
    for profile, limit in (("none", SAME), ("q8", 0.05)):
        assert convert(folder, tmp_path / profile, profile).engine == "llama.cpp"
        assert engine_divergence(load(folder), tmp_path / profile) < limit


# Only what is looked up and never multiplied has no inputs, and the experts' second matrices.
UNCALIBRATED = {
    **dict.fromkeys(("gpt2", "gemma 3", "phi-4-mini", "lfm2"), 0),
    **dict.fromkeys(("llama", "qwen3.5", "gemma 4 e2b"), 1),
    **dict.fromkeys(("qwen3-moe", "granite 4 h moe", "gpt-oss"), 3),
    "gemma 4 moe": 4,
    "qwen3.5-moe": 5,
}


@pytest.mark.slow
@pytest.mark.parametrize("family", UNCALIBRATED)
def test_calibrated_4_bits_are_nearer_than_plain_ones_and_no_larger(tmp_path, family, monkeypatch):
    model_type, config = MODELS[family]
    # Every expert is used. A random router is often near a tie, and a changed choice would drown the rounding.
    experts = config.get("num_experts") or config.get("num_local_experts")
    choices = {key: experts for key in ("num_experts_per_tok", "top_k_experts") if key in config}
    folder = write_model(tmp_path / "model", model_type, **config | choices)
    uncalibrated = []
    monkeypatch.setattr(
        gguf_export,
        "Rounder",
        lambda kind, width, inputs: uncalibrated.append(inputs is None) or Rounder(kind, width, inputs),
    )
    sizes = [convert(folder, tmp_path / profile, profile).size_bytes for profile in ("iq4", "q4")]

    assert sizes[0] <= sizes[1]
    assert sum(uncalibrated) == UNCALIBRATED[family]
    model = load(folder)
    # The gate's text, since calibration on English does little for random ids.
    passages, _ = choose_passages(ChatEncoder.load(folder), None, 32, 2048)
    ids = passages[0].ids
    calibrated, plain = (engine_divergence(model, tmp_path / name, ids, len(ids)) for name in ("iq4", "q4"))
    # Gemma 4 normalizes the output of its experts, whose second matrices are not calibrated, so it gains least.
    assert calibrated < (0.9 if family == "gemma 4 moe" else 0.8) * plain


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


def test_ministral_3_is_told_from_mistral_small_by_its_text_model(tmp_path):
    folder = write_with_vision(tmp_path / "model", "mistral3", ("ministral3", MINISTRAL3))
    convert(folder, tmp_path / "out", "none")
    assert engine_divergence(load(folder), tmp_path / "out") < SAME


def test_gemma_4_as_it_is_published_with_its_towers_and_one_size_for_full_attention(tmp_path):
    text = load(write_model(tmp_path / "text", "gemma4_text", **GEMMA4_MOE))
    small = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = small | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.Gemma4Config(
        text_config=text.config, vision_config=vision, audio_config=small | {"output_proj_dims": 32}
    )
    whole = transformers.Gemma4ForConditionalGeneration(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(folder := tiny.write_tokenizer(tmp_path / "model"))
    published = json.loads((folder / "config.json").read_text())["text_config"] | GEMMA4_MOE
    del published["per_layer_config"]
    change_json(folder / "config.json", text_config=published)

    for profile, limit in (("none", SAME), ("iq4", 0.5)):
        convert(folder, tmp_path / profile, profile)
        assert engine_divergence(text, tmp_path / profile) < limit


def test_qwen3_5_with_its_experts_stored_stacked(tmp_path):
    model = load(write_model(tmp_path / "source", "qwen3_5_moe_text", **QWEN3_5_MOE))
    model.save_pretrained(folder := tiny.write_tokenizer(tmp_path / "model"), save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(folder / "model.safetensors")
    convert(folder, tmp_path / "out", "none")
    assert engine_divergence(model, tmp_path / "out") < SAME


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
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "mistral4"),
        ({"model_type": "llama", "rope_scaling": YARN | {"beta_fast": 16}}, "beta_fast"),
        ({"model_type": "ministral3", "rope_scaling": YARN | {"mscale": 0.7}}, "mscale"),
        ({"model_type": "olmo3", "rope_theta": 1e4}, "rope of their own"),
        ({"model_type": "gpt_oss", "layer_types": ["full_attention"] * 2}, "every 2"),
        ({"model_type": "granitemoehybrid", "mamba_expand": 4}, "mamba_expand"),
        ({"model_type": "gemma4_text", "num_kv_shared_layers": 1}, "share keys"),
        ({"model_type": "gemma4_text", "per_layer_config": {"5": {"head_dim": 64}}}, "different sizes"),
        ({"model_type": "gemma4_text", "vocab_size": 262145}, "vocabulary of their own"),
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

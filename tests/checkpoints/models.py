"""Tiny models and adapters to convert, and what transformers and peft make of them."""

import copy
import json
import re
import warnings
import zlib
from statistics import fmean

import torch
import transformers
from safetensors.torch import load_file, save_file

from modelyard.checkpoints.gate import from_llama_cpp, from_transformers, kl_divergence
from modelyard.checkpoints.merging import four_bits, mark_qlora
from modelyard.checkpoints.passages import Passage
from modelyard.core.libraries import import_peft
from tests import tiny

IDS = torch.randint(3, tiny.VOCABULARY, (96,), generator=torch.Generator().manual_seed(0)).tolist()
QWEN3_5 = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
GEMMA3 = {"num_hidden_layers": 6, "head_dim": 32, "sliding_window": 24, "query_pre_attn_scalar": 48}
QWEN3_MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "norm_topk_prob": True}
GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
GRANITE4 = GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96}
GRANITE4_H = GRANITE4 | {
    "layer_types": ["mamba", "attention"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Gemma 4 does not scale its attention, which at the usual width of these weights makes much of float16's rounding.
GEMMA4_31B = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "head_dim": 16,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "final_logit_softcapping": 9.0,
    "initializer_range": 0.1,
}
GEMMA4_E2B = GEMMA4_31B | {
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
GEMMA4_MOE = GEMMA4_31B | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
QWEN3_5_MOE = QWEN3_5 | QWEN3_MOE | {"shared_expert_intermediate_size": 32}


def write_model(folder, model_type="llama", **config):
    """Norms and biases start as ones and zeros, which would hide their being lost or swapped."""
    tiny.write_model(folder, model_type, **config)
    change_weights(folder, lambda name, values: values + 0.2 * torch.randn_like(values) * (values.dim() == 1))
    return folder


def write_with_vision(folder, model_type, text_model=None):
    """A `gemma3` or `mistral3`, with the tensor names of the published ones."""
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text_type, shape = text_model or (
        ("gemma3_text", GEMMA3) if model_type == "gemma3" else ("mistral", {"sliding_window": None})
    )
    text = load(write_model(folder, text_type, **shape))
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text.config.to_dict(),
        vision_config=vision | {"image_size": 28, "patch_size": 14},
        tie_word_embeddings=text.config.tie_word_embeddings,
        **({"mm_tokens_per_image": 4} if model_type == "gemma3" else {}),
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model, whole.lm_head = text.model, text.lm_head
    whole.save_pretrained(folder)
    published = {
        re.sub(r"^(model\.)?language_model\.(?!model|lm_head)", "language_model.model.", name): values
        for name, values in load_file(folder / "model.safetensors").items()
    }
    save_file(published, folder / "model.safetensors", {"format": "pt"})
    return folder


def change_weights(folder, change):
    """`change` returns a tensor's new values, or None to drop it."""
    path = folder / "model.safetensors"
    changed = {name: change(name, values.clone()) for name, values in load_file(path).items()}
    save_file(
        {name: values for name, values in changed.items() if values is not None}, path, {"format": "pt"}
    )


def change_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load(folder, **options):
    mistral3 = json.loads((folder / "config.json").read_text())["model_type"] == "mistral3"
    loader = transformers.AutoModelForImageTextToText if mistral3 else transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, **{"dtype": torch.float32} | options)


def write_adapter(folder, base, *, method="Lora", rows=None, save_embeddings=False, qlora=None, **options):
    """Returns the model with its adapter attached, every trainable value moved as training would."""
    import_peft()
    import peft

    torch.manual_seed(zlib.crc32(folder.name.encode()))  # the same whichever tests ran before
    dtype = qlora and getattr(torch, qlora)
    model = load(base, dtype=dtype, quantization_config=four_bits(dtype)) if qlora else load(base)
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(
            model, getattr(peft, f"{method}Config")(task_type="CAUSAL_LM", **copy.deepcopy(options))
        )
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder, save_embedding_layers=save_embeddings)
    if qlora:
        mark_qlora(folder, qlora)
    return model.eval()


def engine_divergence(model, checkpoint_folder, ids=IDS, positions=6):
    """Of llama.cpp on the checkpoint from `model`, at late positions, where rope matters."""
    passages = [Passage(ids, positions)]
    expected = from_transformers(model, passages, 100, lambda done: None)
    found = from_llama_cpp(checkpoint_folder / "model.gguf", passages, 70, lambda done: None)
    return fmean(map(kl_divergence, expected, found))


def pickle(path, name, **options):
    torch.save(load_file(path), path.with_name(name), **options)
    path.unlink()

"""How each family of models is laid out in GGUF: its settings, its order of rows, and what llama.cpp cannot run."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from modelyard.checkpoints.tensors import Array, Tensor, Weights, joined
from modelyard.core.errors import InputError

Config = dict[str, Any]
Setting = int | float | str | bool | list[int]

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+\.weight)")
_ROPES = ("default", "dynamic", "linear", "yarn")  # dynamic equals default within the context length
LONGROPE = ("longrope", "su", "yarn")
"""The names that Phi-3's configurations use for LongRoPE."""


@dataclass
class Layout:
    """A model's config, weights and GGUF settings while they are being rearranged for llama.cpp."""

    config: Config
    weights: Weights
    """Keyed by bare name. They get llama.cpp's names after they have been arranged."""
    settings: dict[str, Setting] = field(default_factory=dict)
    """GGUF keys, without the architecture in front."""

    def change(self, pattern: str, change: Callable[[Tensor], Tensor]) -> None:
        for name, tensor in self.weights.items():
            if re.search(pattern, name):
                self.weights[name] = change(tensor)

    def reorder(self, pattern: str, order: Array, axis: int = 0) -> None:
        def reordered(tensor: Tensor) -> Tensor:
            if tensor.shape[axis] != len(order):
                raise InputError(
                    f"config.json does not fit the weights: expected {len(order)}, got {tensor.shape}."
                )
            if axis == 1 and tensor.inputs is not None:
                tensor = replace(tensor, inputs=tensor.inputs[:, order])
            return tensor.map(partial(np.take, indices=order, axis=axis))

        self.change(pattern, reordered)


def rope_of(config: Config) -> Config:
    """The rope settings, from transformers 5's `rope_parameters` or from 4's `rope_scaling` and top level."""
    given: Config = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if "full_attention" in given:  # Gemma 3 has a rope for each kind of layer
        given = given["full_attention"]
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
    } | given


def head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def key_heads(config: Config) -> int:
    return int(config.get("num_key_value_heads") or config["num_attention_heads"])


def _attention_interval(config: Config) -> int | None:
    """The n for which every n-th layer has full attention, or None if the layers follow no such pattern."""
    if not config.get("layer_types"):
        return int(config.get("full_attention_interval", 4))
    full = [kind == "full_attention" for kind in config["layer_types"]]
    interval = [*full, True].index(True) + 1
    return interval if full == _every_nth(interval, len(full)) else None


def _every_nth(interval: int, layers: int) -> list[bool]:
    """For each layer, whether its number, counted from 1, is a multiple of `interval`."""
    return [(layer + 1) % interval == 0 for layer in range(layers)]


# The families. Each has a function that rearranges a `Layout` for llama.cpp, and an entry in `FAMILIES`.


@dataclass(frozen=True)
class Family:
    gguf_name: str
    arrange: Callable[[Layout], None]
    defaults: Config
    """The values that transformers assumes for keys that config.json leaves out."""
    required: Config
    """Options for which llama.cpp implements only one value, with that value."""
    ropes: tuple[str, ...] = _ROPES
    obstacle: Callable[[Config], str | None] = lambda _: None
    """Any other reason why llama.cpp would compute something else."""


def _decoder(layout: Layout) -> None:
    config, rope = layout.config, rope_of(layout.config)
    layout.settings |= {
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": key_heads(config),
        "attention.key_length": head_size(config),
        "attention.value_length": head_size(config),
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "rope.dimension_count": int(head_size(config) * rope["partial_rotary_factor"]),
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if config["model_type"] == "phi3":  # its "yarn" is LongRoPE
        return
    if rope["rope_type"] in ("linear", "yarn"):
        layout.settings |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": float(rope["factor"]),
        }
    if rope["rope_type"] == "yarn":
        original = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
        layout.settings["rope.scaling.original_context_length"] = original


def _llama(layout: Layout) -> None:
    _decoder(layout)
    config, rope, size = layout.config, rope_of(layout.config), head_size(layout.config)
    # transformers rotates a head's two halves against each other; llama.cpp rotates neighbours.
    for name, heads in (("q_proj", config["num_attention_heads"]), ("k_proj", key_heads(config))):
        layout.reorder(rf"\.{name}\.", np.arange(heads * size).reshape(heads, 2, -1).swapaxes(1, 2).ravel())
    if rope["rope_type"] == "llama3":
        # Slow frequencies are divided by the factor, fast ones kept, and those between are blended.
        frequencies = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        layout.weights["rope_freqs.weight"] = Tensor.of(1 / (kept + (1 - kept) / rope["factor"]))


def _mixtral(layout: Layout) -> None:
    _llama(layout)
    _stack_experts(layout)


def _qwen3_moe(layout: Layout) -> None:
    _decoder(layout)
    _stack_experts(layout)
    layout.settings["expert_feed_forward_length"] = layout.config["moe_intermediate_size"]


def _stack_experts(layout: Layout) -> None:
    count = layout.config.get("num_experts") or layout.config["num_local_experts"]
    layout.settings |= {"expert_count": count, "expert_used_count": layout.config["num_experts_per_tok"]}
    groups: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for name in list(layout.weights):
        if match := _EXPERT.fullmatch(name):
            groups[f"{match[1]}.{match[3]}"][int(match[2])] = layout.weights.pop(name)
    for name, experts in groups.items():
        if sorted(experts) != list(range(count)):
            raise InputError(
                f"The model has {len(experts)} of {count} tensors for {name}. Download it again."
            )
        layout.weights[name] = joined([experts[index] for index in range(count)], (count, *experts[0].shape))


def _gemma2(layout: Layout) -> None:
    _gemma(layout, queries=r"\.q_proj\.", layers_of_27b=46)
    layout.settings["attn_logit_softcapping"] = float(layout.config["attn_logit_softcapping"])


def _gemma3(layout: Layout) -> None:
    _gemma(layout, queries=r"\.q_norm\.", layers_of_27b=62)
    layout.settings["rope.freq_base_swa"] = float(_local_rope(layout.config)["rope_theta"])


def _gemma(layout: Layout, queries: str, layers_of_27b: int) -> None:
    _decoder(layout)
    config = layout.config
    layout.settings["attention.sliding_window"] = config["sliding_window"]
    if cap := config.get("final_logit_softcapping"):
        layout.settings["final_logit_softcapping"] = float(cap)
    layout.change(r"norm\.weight$", _plus_one)
    # llama.cpp infers the attention scale from the number of layers, so the queries are rescaled to correct it.
    is_27b = config["num_hidden_layers"] == layers_of_27b
    guess = config["hidden_size"] // config["num_attention_heads"] if is_27b else head_size(config)
    factor = math.sqrt(guess / config["query_pre_attn_scalar"])
    layout.change(queries, lambda tensor: tensor.map_rows(lambda rows, _: rows * factor))


def _gemma_obstacle(config: Config, interval: int) -> str | None:
    full = [kind == "full_attention" for kind in config.get("layer_types") or ()]
    if full != _every_nth(interval, len(full)) or config.get("sliding_window_pattern", interval) != interval:
        return f"its full attention is not in one layer of every {interval}"
    if config["model_type"] == "gemma2":
        caps = ("attn_logit_softcapping", "final_logit_softcapping")
        return next((f"it has no {cap}" for cap in caps if not config[cap]), None)
    return None if _local_rope(config)["rope_type"] == "default" else "its sliding layers scale their rope"


def _local_rope(config: Config) -> Config:
    given: Config = (config.get("rope_parameters") or {}).get("sliding_attention") or {}
    return {"rope_type": "default", "rope_theta": config["rope_local_base_freq"]} | given


def _plus_one(norm: Tensor) -> Tensor:
    """The real weights of a norm that stores each weight minus one."""
    return norm.map(lambda offset: offset + 1)


def _phi3(layout: Layout) -> None:
    _decoder(layout)
    config, rope = layout.config, rope_of(layout.config)
    if rope["rope_type"] not in LONGROPE:
        return
    original = config["original_max_position_embeddings"]
    stretch = max(1, rope.get("factor") or config["max_position_embeddings"] / original)
    scale = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch) / math.log(original))
    layout.settings |= {
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": float(scale),
    }
    # transformers uses the long factors only for long sequences, but llama.cpp uses them for every sequence if its
    # cache is long. The checkpoint's context ends before the long factors would apply, so both tensors get the
    # short ones.
    for name in ("rope_factors_short.weight", "rope_factors_long.weight"):
        layout.weights[name] = Tensor.of(np.array(rope["short_factor"]))


def _smollm3_obstacle(config: Config) -> str | None:
    without = [not has_rope for has_rope in config.get("no_rope_layers") or ()]
    regular = (
        without == _every_nth(4, len(without)) if without else config.get("no_rope_layer_interval", 4) == 4
    )
    return None if regular else "its layers without rope are not every fourth"


def _qwen3_moe_obstacle(config: Config) -> str | None:
    return "some of its layers have no experts" if config.get("mlp_only_layers") else None


def _qwen3_5_obstacle(config: Config) -> str | None:
    return None if _attention_interval(config) else "its layer_types follow no fixed interval"


def _qwen3_5(layout: Layout) -> None:
    _decoder(layout)
    config = layout.config
    groups, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    key_size, value_size = config["linear_key_head_dim"], config["linear_value_head_dim"]
    layout.settings |= {
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": key_size,
        "ssm.group_count": groups,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * value_size,
        "full_attention_interval": _attention_interval(config) or 0,
        "rope.dimension_sections": [*rope_of(config).get("mrope_section", [11, 11, 10]), 0][:4],
    }
    layout.change(r"(?<!linear_attn\.)norm\.weight$", _plus_one)
    layout.change(r"\.A_log$", lambda decay: decay.map(lambda log: -np.exp(log)))
    layout.change(r"\.conv1d\.", lambda kernel: kernel.map(lambda k: k[:, 0], kernel.shape[::2]))
    # transformers keeps the value heads of one key head together; llama.cpp cycles through the key heads.
    heads = np.arange(value_heads).reshape(groups, -1).T.ravel()
    values = (heads[:, None] * value_size + np.arange(value_size)).ravel()
    queries_and_keys = np.arange(2 * groups * key_size)
    layout.reorder(r"\.(in_proj_[ab]\.|A_log$|dt_bias$)", heads)
    layout.reorder(r"\.in_proj_z\.", values)
    layout.reorder(
        r"\.(in_proj_qkv|conv1d)\.", np.concatenate([queries_and_keys, len(queries_and_keys) + values])
    )
    layout.reorder(r"\.linear_attn\.out_proj\.", values, axis=1)
    layout.weights = {name.replace(".dt_bias", ".dt_proj.bias"): t for name, t in layout.weights.items()}


def _qwen3_vl(layout: Layout) -> None:
    _decoder(layout)
    sections = rope_of(layout.config).get("mrope_section", [24, 20, 20])
    layout.settings["rope.dimension_sections"] = [*sections, 0][:4]


def _gpt2(layout: Layout) -> None:
    config = layout.config
    layout.settings |= {
        "embedding_length": config["n_embd"],
        "feed_forward_length": config.get("n_inner") or 4 * config["n_embd"],
        "attention.head_count": config["n_head"],
        "attention.layer_norm_epsilon": float(config["layer_norm_epsilon"]),
    }
    layout.change(r"\.c_(attn|proj|fc)\.weight$", lambda conv1d: conv1d.map(np.transpose, conv1d.shape[::-1]))


_DEFAULTS = {"rms_norm_eps": 1e-6, "rope_theta": 10000.0}
_SILU = {"hidden_act": "silu"}
_UNBIASED = _SILU | {"attention_bias": False}
_LLAMA_ROPES = (*_ROPES, "llama3")
# Gemma 3's published configurations leave out whatever is at its default, even the number of heads.
_GEMMA_DEFAULTS = _DEFAULTS | {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA = {
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
    "use_bidirectional_attention": False,
}
_GEMMA3 = Family(
    "gemma3",
    _gemma3,
    _GEMMA_DEFAULTS | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
    _GEMMA,
    ("default", "linear"),
    partial(_gemma_obstacle, interval=6),
)
_MISTRAL = Family("llama", _llama, _DEFAULTS | {"sliding_window": 4096}, _SILU, _LLAMA_ROPES)
_QWEN3_5 = Family(
    "qwen35",
    _qwen3_5,
    _DEFAULTS | {"head_dim": 256, "partial_rotary_factor": 0.25},
    _UNBIASED,
    obstacle=_qwen3_5_obstacle,
)
_SMOLVLM = Family("llama", _llama, _DEFAULTS, _SILU | {"model_type": "llama"}, _LLAMA_ROPES)
FAMILIES = {
    "llama": Family("llama", _llama, _DEFAULTS, _SILU, _LLAMA_ROPES),
    "mistral": _MISTRAL,
    "mistral3": replace(_MISTRAL, required=_SILU | {"model_type": "mistral"}),
    "mixtral": Family("llama", _mixtral, {"rms_norm_eps": 1e-5, "rope_theta": 1e6}, _SILU, _LLAMA_ROPES),
    "smollm3": Family(
        "smollm3",
        _llama,
        _DEFAULTS | {"rope_theta": 2e6},
        _UNBIASED | {"mlp_bias": False},
        obstacle=_smollm3_obstacle,
    ),
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    "qwen2": Family("qwen2", _decoder, _DEFAULTS, _SILU),
    "qwen3": Family("qwen3", _decoder, _DEFAULTS | {"head_dim": 128}, _UNBIASED),
    "qwen3_moe": Family(
        "qwen3moe",
        _qwen3_moe,
        _DEFAULTS | {"norm_topk_prob": False},
        _UNBIASED | {"norm_topk_prob": True, "decoder_sparse_step": 1},
        obstacle=_qwen3_moe_obstacle,
    ),
    "qwen3_vl": Family("qwen3vl", _qwen3_vl, _DEFAULTS | {"head_dim": 128, "rope_theta": 5e5}, _UNBIASED),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "gemma2": Family(
        "gemma2",
        _gemma2,
        _GEMMA_DEFAULTS | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        _GEMMA | {"tie_word_embeddings": True},
        ("default",),
        partial(_gemma_obstacle, interval=2),
    ),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "phi3": Family(
        "phi3",
        _phi3,
        {"rms_norm_eps": 1e-5, "rope_theta": 1e4, "original_max_position_embeddings": 4096},
        _SILU,
        ("default", *LONGROPE),
    ),
    "gpt2": Family(
        "gpt2",
        _gpt2,
        {"layer_norm_epsilon": 1e-5},
        {
            "activation_function": "gelu_new",
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
        },
        ropes=(),
    ),
}

"""How each family of models is laid out in GGUF: its settings, its order of rows, and what llama.cpp cannot run."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from modelyard.checkpoints.tensors import Array, Tensor, Weights, joined
from modelyard.core.errors import InputError

Config = dict[str, Any]
Setting = int | float | str | bool | list[int] | list[bool]

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+\.weight)")
_FUSED_EXPERTS = r"(\.experts\.\w+_proj)$"
_ROPES = ("default", "dynamic", "linear", "yarn")  # dynamic equals default within the context length
ROPE_DIVISORS = "rope_freqs.weight"
LONGROPE = ("longrope", "su", "yarn")
"""The names that Phi-3's configurations use for LongRoPE."""


@dataclass
class Layout:
    """A model's config, weights and GGUF settings while they are being rearranged for llama.cpp."""

    architecture: str
    """llama.cpp's name for it."""
    config: Config
    weights: Weights
    """Keyed by bare name. They get llama.cpp's names after they have been arranged."""
    settings: dict[str, Setting] = field(default_factory=dict)
    """GGUF keys, without the architecture in front."""

    def change(self, pattern: str, change: Callable[[Tensor], Tensor]) -> None:
        for name, tensor in self.weights.items():
            if re.search(pattern, name):
                self.weights[name] = change(tensor)

    def rename(self, pattern: str, replacement: str) -> None:
        self.weights = {re.sub(pattern, replacement, name): tensor for name, tensor in self.weights.items()}

    def split(self, word: str, parts: Mapping[str, slice]) -> None:
        """Split each tensor whose name holds `word` by its outputs. Each part's name has its own word in that place."""
        for name in [name for name in self.weights if word in name]:
            fused = self.weights.pop(name)
            for part, outputs in parts.items():
                self.weights[name.replace(word, part)] = _outputs_of(fused, outputs, name.endswith("bias"))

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


def _outputs_of(tensor: Tensor, outputs: slice, is_bias: bool) -> Tensor:
    """Some outputs of a matrix. A stack of experts is cut an expert at a time, and so are their biases."""
    axis = int(is_bias or len(tensor.shape) == 3)
    kept, shape = range(tensor.shape[axis])[outputs], list(tensor.shape)
    shape[axis] = len(kept)
    take = partial(np.take, indices=kept, axis=axis)
    return (
        replace(tensor.map_rows(lambda rows, _: take(rows)), shape=tuple(shape))
        if axis
        else tensor.map(take, shape)
    )


def _halves(width: int) -> dict[str, slice]:
    """The parts of a fused matrix whose first `width` outputs are the gate's."""
    return {"gate_proj": slice(width), "up_proj": slice(width, None)}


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
    yarn_options: tuple[str, ...] = ()
    """The options of YaRN that this family may set, beyond the usual ones."""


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
        layout.weights[ROPE_DIVISORS] = Tensor.of(1 / (kept + (1 - kept) / rope["factor"]))


def _ministral3(layout: Layout) -> None:
    _llama(layout)
    rope = rope_of(layout.config)
    # Each number is written twice, since llama.cpp and Ollama's own engine look for it under different keys.
    for key in ("attention.temperature_scale", "rope.scaling_beta"):
        layout.settings[key] = float(rope["llama_4_scaling_beta"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        layout.settings["rope.scaling.mscale"] = float(rope["mscale"])
        for key in ("rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim"):
            layout.settings[key] = float(rope["mscale_all_dim"])


def _ministral3_obstacle(config: Config) -> str | None:
    mscale = rope_of(config).get("mscale")
    return None if mscale in (None, 1) else f"its rope scaling sets mscale to {mscale}"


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
    layout.rename(_FUSED_EXPERTS, r"\1.weight")  # those that were stored already stacked


def _gpt_oss(layout: Layout) -> None:
    _decoder(layout)
    _stack_experts(layout)
    layout.settings |= {
        "expert_feed_forward_length": layout.config["intermediate_size"],
        "attention.sliding_window": layout.config["sliding_window"],
    }
    layout.change(r"\.experts\.\w+\.weight$", _transposed_experts)
    layout.rename(r"_proj_bias$", "_proj.bias")
    layout.rename(r"\.sinks$", ".sinks.weight")
    layout.split("gate_up_proj", {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)})


def _transposed_experts(tensor: Tensor) -> Tensor:
    experts, inputs, outputs = tensor.shape
    return replace(tensor.map_rows(lambda rows, _: rows.swapaxes(1, 2)), shape=(experts, outputs, inputs))


def _granite(layout: Layout) -> None:
    """All of Granite's kinds. llama.cpp names them by what their layers hold, whatever transformers calls them."""
    _llama(layout)
    config = layout.config
    layout.settings |= {
        "attention.scale": float(config["attention_multiplier"]),
        "embedding_scale": float(config["embedding_multiplier"]),
        "residual_scale": float(config["residual_multiplier"]),
        "logit_scale": float(config["logits_scaling"]),
        # For Granite, llama.cpp reads this as whether to apply rope at all.
        "rope.scaling.finetuned": config["position_embedding_type"] == "rope",
    }
    shared = config.get("shared_intermediate_size") or 0
    layout.split(
        "shared_mlp.input_linear", {f"shared_mlp.{part}": rows for part, rows in _halves(shared).items()}
    )
    layout.rename(r"shared_mlp\.output_linear", "shared_mlp.down_proj")
    if config.get("num_local_experts"):
        layout.architecture = "granitemoe"
        _stack_experts(layout)
        layout.split("gate_up_proj", _halves(config["intermediate_size"]))
        layout.rename(r"\.router\.layer\.", ".router.")
        layout.rename(r"\.shared_mlp\.", ".mlp.shared_expert.")
        layout.settings["expert_shared_feed_forward_length"] = shared
    elif shared:
        layout.rename(r"\.shared_mlp\.", ".mlp.")
        layout.settings["feed_forward_length"] = shared
    if any(_mamba_layers(config)):
        layout.architecture = "granitehybrid"
        _mamba2(layout)


def _mamba_layers(config: Config) -> list[bool]:
    return [kind in ("mamba", "linear_attention") for kind in config.get("layer_types") or ()]


def _mamba2(layout: Layout) -> None:
    config = layout.config
    heads, groups, inner = config["mamba_n_heads"], config["mamba_n_groups"], 2 * config["hidden_size"]
    layout.settings |= {
        # llama.cpp takes a layer with no key heads to be recurrent.
        "attention.head_count_kv": [0 if mamba else key_heads(config) for mamba in _mamba_layers(config)],
        "ssm.conv_kernel": config["mamba_d_conv"],
        "ssm.state_size": config["mamba_d_state"],
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": inner,
    }
    layout.change(r"\.A_log$", _decay_rates)
    layout.change(r"\.(A_log|D)$", partial(_reshaped, shape=(heads, 1)))
    layout.change(r"\.mamba\.norm\.", partial(_reshaped, shape=(groups, inner // groups)))
    layout.change(r"\.conv1d\.weight$", _flat_kernel)
    layout.rename(r"\.dt_bias$", ".dt_proj.bias")


def _decay_rates(logarithms: Tensor) -> Tensor:
    return logarithms.map(lambda log: -np.exp(log))


def _reshaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor.map(lambda values: values.reshape(shape), shape)


def _flat_kernel(kernel: Tensor) -> Tensor:
    """A depthwise convolution's kernel, without its middle axis of one."""
    return _reshaped(kernel, kernel.shape[::2])


def _lfm2(layout: Layout) -> None:
    config = layout.config
    width = config.get("block_ff_dim") or config["intermediate_size"]
    if config["block_auto_adjust_ff_dim"]:
        width = int(2 * width / 3)
        if (multiplier := config["block_ffn_dim_multiplier"]) is not None:
            step = config["block_multiple_of"]
            width = step * math.ceil(int(multiplier * width) / step)
    layout.config = config | {"intermediate_size": width, "rms_norm_eps": config["norm_eps"]}
    _decoder(layout)
    layers = range(config["num_hidden_layers"])
    attends = config.get("full_attn_idxs") or layers
    if kinds := config.get("layer_types"):
        attends = [layer for layer in layers if kinds[layer] == "full_attention"]
    layout.settings |= {
        "attention.head_count_kv": [key_heads(config) if layer in attends else 0 for layer in layers],
        "shortconv.l_cache": config["conv_L_cache"],
    }
    layout.change(r"\.conv\.conv\.weight$", _flat_kernel)


def _olmo3(layout: Layout) -> None:
    _decoder(layout)
    layout.settings["attention.sliding_window"] = layout.config["sliding_window"]


def _olmo3_obstacle(config: Config) -> str | None:
    local = _local_rope(config)
    if (local["rope_type"], local["rope_theta"]) != ("default", rope_of(config)["rope_theta"]):
        return "its sliding layers have a rope of their own"
    return _interval_obstacle(config, 4)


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


def _interval_obstacle(config: Config, interval: int) -> str | None:
    full = [kind == "full_attention" for kind in config.get("layer_types") or ()]
    if full != _every_nth(interval, len(full)) or config.get("sliding_window_pattern", interval) != interval:
        return f"its full attention is not in one layer of every {interval}"
    return None


def _gemma_obstacle(config: Config, interval: int) -> str | None:
    if obstacle := _interval_obstacle(config, interval):
        return obstacle
    if config["model_type"] == "gemma2":
        caps = ("attn_logit_softcapping", "final_logit_softcapping")
        return next((f"it has no {cap}" for cap in caps if not config[cap]), None)
    return None if _local_rope(config)["rope_type"] == "default" else "its sliding layers scale their rope"


def _gemma4(layout: Layout) -> None:
    _decoder(layout)
    config, sliding = layout.config, _gemma4_sliding_layers(layout.config)
    heads = _gemma4_heads(config)
    size, shared = heads[-1][0], config["num_kv_shared_layers"]
    width, wider = config["intermediate_size"], 2 if config.get("use_double_wide_mlp") else 1
    layout.settings |= {
        "feed_forward_length": [width] * (len(sliding) - shared) + [wider * width] * shared,
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input") or 0,
        "attention.head_count_kv": [count for _, count in heads],
        "attention.shared_kv_layers": shared,
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": sliding,
        "final_logit_softcapping": float(config.get("final_logit_softcapping") or 0),
        "rope.freq_base_swa": float(_local_rope(config)["rope_theta"]),
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        layout.settings |= {key: size, f"{key}_swa": head_size(config)}
    # Full attention rotates only a head's fastest pairs. llama.cpp rotates all, so the others are slowed to a stop.
    rope = rope_of(config)
    rotates = np.arange(size // 2) < int(rope["partial_rotary_factor"] * size // 2)
    layout.weights[ROPE_DIVISORS] = Tensor.of(np.where(rotates, rope.get("factor", 1), 1e30))
    layout.rename(r"\.layer_scalar$", ".layer_scalar.weight")
    if config.get("enable_moe_block"):
        layout.config = config | {"num_experts_per_tok": config["top_k_experts"]}
        _stack_experts(layout)
        layout.settings["expert_feed_forward_length"] = config["moe_intermediate_size"]
        layout.rename(r"\.router\.scale$", ".router.proj.scale")
        layout.rename(r"\.router\.per_expert_scale$", ".experts.down_proj.scale")


def _gemma4_sliding_layers(config: Config) -> list[bool]:
    """For each layer, whether it has a sliding window. transformers never gives the last layer one."""
    full = [kind == "full_attention" for kind in config.get("layer_types") or ()]
    full = full or _every_nth(6, config["num_hidden_layers"])
    return [*(not each for each in full[:-1]), False]


def _gemma4_heads(config: Config) -> list[tuple[int, int]]:
    """Each layer's head size and number of key heads. Published configurations state those of full attention once,
    and transformers saves them layer by layer.
    """
    sliding = _gemma4_sliding_layers(config)
    full = {"head_dim": config["global_head_dim"]}
    if config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"):
        full["num_key_value_heads"] = config["num_global_key_value_heads"]
    own = {layer: full for layer, slides in enumerate(sliding) if not slides}
    if "per_layer_config" in config:
        own = {int(layer): values for layer, values in (config["per_layer_config"] or {}).items()}
    layers = [config | own.get(layer, {}) for layer in range(len(sliding))]
    return [(head_size(layer), key_heads(layer)) for layer in layers]


def _gemma4_obstacle(config: Config) -> str | None:
    sliding, sizes = _gemma4_sliding_layers(config), [size for size, _ in _gemma4_heads(config)]
    if config.get("use_bidirectional_attention") == "all":
        return "its attention is bidirectional"
    if sizes != [head_size(config) if slides else sizes[-1] for slides in sliding]:
        return "its layers of one kind have heads of different sizes"
    if (shared := config["num_kv_shared_layers"]) and sliding[:-shared][-2:] != [True, False]:
        return "its layers share keys and values in an unusual order"
    if (
        config.get("hidden_size_per_layer_input")
        and config["vocab_size_per_layer_input"] != config["vocab_size"]
    ):
        return "its embeddings for each layer have a vocabulary of their own"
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
    layout.change(r"\.A_log$", _decay_rates)
    layout.change(r"\.conv1d\.", _flat_kernel)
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
    layout.rename(r"\.dt_bias$", ".dt_proj.bias")


def _qwen3_5_moe(layout: Layout) -> None:
    config = layout.config
    layout.config = config | {"intermediate_size": config["shared_expert_intermediate_size"]}
    _qwen3_5(layout)
    _stack_experts(layout)
    layout.split("gate_up_proj", _halves(config["moe_intermediate_size"]))
    layout.settings |= {
        "expert_feed_forward_length": config["moe_intermediate_size"],
        "expert_shared_feed_forward_length": config["shared_expert_intermediate_size"],
    }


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
_UNTIED = _UNBIASED | {"tie_word_embeddings": False}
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
_QWEN3_5_MOE = replace(_QWEN3_5, gguf_name="qwen35moe", arrange=_qwen3_5_moe)
_GEMMA4 = Family(
    "gemma4",
    _gemma4,
    _GEMMA_DEFAULTS
    | {
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "global_head_dim": 512,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 256,
        "vocab_size": 262144,
        "vocab_size_per_layer_input": 262144,
        "rope_local_base_freq": 1e4,
        "rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
    {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False},
    ("proportional",),
    _gemma4_obstacle,
)
_GEMMA4_UNIFIED = replace(
    _GEMMA4, defaults=_GEMMA4.defaults | {"sliding_window": 1024, "hidden_size_per_layer_input": 0}
)
_GRANITE = Family(
    "granite",
    _granite,
    _DEFAULTS
    | dict.fromkeys(
        ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"), 1
    )
    | {"position_embedding_type": "rope"},
    _SILU | {"mamba_expand": 2, "mamba_proj_bias": False},
)
FAMILIES = {
    "llama": Family("llama", _llama, _DEFAULTS, _SILU, _LLAMA_ROPES),
    "mistral": _MISTRAL,
    "mistral3": replace(_MISTRAL, required=_SILU | {"model_type": "mistral"}),
    "ministral3": Family(
        "mistral3",
        _ministral3,
        {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "head_dim": 128},
        _SILU,
        ("yarn",),
        _ministral3_obstacle,
        ("mscale", "mscale_all_dim", "llama_4_scaling_beta", "max_position_embeddings"),
    ),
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
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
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
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "gemma4_unified": _GEMMA4_UNIFIED,
    "gemma4_unified_text": _GEMMA4_UNIFIED,
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE,
    "granitemoehybrid": replace(_GRANITE, defaults=_GRANITE.defaults | {"position_embedding_type": None}),
    "gpt_oss": Family(
        "gpt-oss",
        _gpt_oss,
        {"rms_norm_eps": 1e-5, "rope_theta": 1.5e5, "head_dim": 64, "sliding_window": 128},
        {"attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7, "tie_word_embeddings": False},
        obstacle=partial(_interval_obstacle, interval=2),
        # llama.cpp always truncates the range of frequencies that YaRN blends, so a few of them differ a little.
        yarn_options=("truncate",),
    ),
    "lfm2": Family(
        "lfm2",
        _lfm2,
        {
            "norm_eps": 1e-5,
            "rope_theta": 1e6,
            "conv_L_cache": 3,
            "block_auto_adjust_ff_dim": True,
            "block_ffn_dim_multiplier": 1,
            "block_multiple_of": 256,
        },
        {"conv_bias": False},
    ),
    "olmo2": Family("olmo2", _decoder, _DEFAULTS | {"rms_norm_eps": 1e-5}, _UNTIED),
    "olmo3": Family(
        "olmo2",
        _olmo3,
        {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "rope_local_base_freq": 5e5, "sliding_window": 4096},
        _UNTIED,
        obstacle=_olmo3_obstacle,
    ),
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


def family_of(config: Config) -> Family | None:
    # Mistral Small 3 and Ministral 3 share the outer `model_type`, and differ in their text model.
    if (config.get("text_config") or {}).get("model_type") == "ministral3":
        return FAMILIES["ministral3"] if config["model_type"] == "mistral3" else None
    return FAMILIES.get(config["model_type"])

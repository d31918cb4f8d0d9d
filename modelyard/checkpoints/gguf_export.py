"""Maps a model to llama.cpp's architecture, quantizes it and writes the GGUF file."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType as FileType
from gguf.quants import IQ4_NL
from threadpoolctl import threadpool_limits

from modelyard.checkpoints.config import Profile
from modelyard.checkpoints.families import (
    LONGROPE,
    ROPE_DIVISORS,
    Config,
    Family,
    Layout,
    Setting,
    family_of,
    rope_of,
)
from modelyard.checkpoints.tensors import HEAD, Array, Tensor, Weights, bare, embedding_name, is_tower
from modelyard.checkpoints.vocabulary import Vocabulary
from modelyard.core.errors import InputError
from modelyard.core.reporting import Reporter

_UNUSED_TENSORS = re.compile(
    r"(mtp|vision_embedder|embed_vision|audio_tower|embed_audio)\..*|.*\.(rotary_emb\.inv_freq|attn\.(masked_)?bias)"
)
_EXPERT_INPUT = re.compile(r"\.experts(\.\d+)?\.(gate|up|gate_up)_proj(\.weight)?$")
_YARN_KEYS = {
    "rope_type",
    "type",
    "rope_theta",
    "factor",
    "original_max_position_embeddings",
    "partial_rotary_factor",
}

_BLOCK = 32  # the number of weights that share a scale
_TABLE_SIZE = 512  # the number of entries in a `_Grid`'s lookup table

_PROFILES = {
    "none": (Type.F16, FileType.MOSTLY_F16),
    "q8": (Type.Q8_0, FileType.MOSTLY_Q8_0),
    "q5": (Type.Q5_0, FileType.MOSTLY_Q5_0),
    "q4": (Type.Q4_0, FileType.MOSTLY_Q4_0),
    "iq4": (Type.IQ4_NL, FileType.MOSTLY_IQ4_NL),
}
# These are small, and llama.cpp requires them in float32.
_FLOAT32_TENSORS = (
    "position_embd.",
    ".ffn_gate_inp",
    ".ssm_conv1d.",
    ".ssm_norm.",
    ".shortconv.conv.",
    ".bias",
)
_EMBEDDINGS_AND_HEAD = ("token_embd.", "per_layer_token_embd.", "output.")
# The matrices that gain most from a fifth bit come first. The empty name matches all the rest.
_FIFTH_BIT_PRIORITY = (".ffn_down", ".attn_output.", ".ffn_up", ".ffn_gate", "")
_FLOAT16_MAX = float(np.finfo(np.float16).max)


# Mapping a model to llama.cpp's architecture and tensor names.


def obstacle(config: Config) -> str | None:
    """Why this model cannot be written as GGUF, if it cannot."""
    if not (family := family_of(config)):
        return f"its architecture is {config['model_type']}"
    text = _text_config(config)
    for option, value in family.required.items():
        if text.get(option) not in (value, None):
            return f"its {option} is {text[option]}"
    if family.ropes:
        rope = rope_of(text)
        if rope["rope_type"] not in family.ropes:
            return f"its rope scaling is {rope['rope_type']}"
        if (
            rope["rope_type"] == "yarn"
            and not _has_longrope(text)
            and (tuned := _tuned_yarn_options(rope, family))
        ):
            return f"its rope scaling sets {', '.join(sorted(tuned))}"
    return family.obstacle(text)


def _tuned_yarn_options(rope: Config, family: Family) -> set[str]:
    """The options that llama.cpp would ignore. Many configurations spell out their defaults, which do no harm."""
    defaults = {
        "beta_fast": 32,
        "beta_slow": 1,
        "attention_factor": 1 + 0.1 * math.log(rope.get("factor") or 1),
    }
    harmless = {key for key, value in defaults.items() if math.isclose(rope.get(key) or value, value)}
    return rope.keys() - _YARN_KEYS - harmless - set(family.yarn_options)


def context_length(config: Config, stated: int) -> int:
    """The longest context at which llama.cpp computes the same as transformers.

    llama.cpp has no sliding window for Mistral, Phi and Qwen, and cannot change its rope as a sequence grows.
    """
    text = _text_config(config)
    limits = [stated]
    if text.get("use_sliding_window", text["model_type"] in ("mistral", "ministral3", "mixtral", "phi3")):
        limits.append(text.get("sliding_window") or stated)
    if _has_longrope(text):
        limits.append(text["original_max_position_embeddings"])
    return min(limits)


def to_gguf(
    config: Config, weights: Weights, inputs: Mapping[str, Array]
) -> tuple[str, dict[str, Setting], Weights]:
    """The GGUF architecture, its settings and its tensors, each with its `inputs` if it has some."""
    weights = {
        bare(name): tensor
        for name, tensor in weights.items()
        if not (is_tower(name) or _UNUSED_TENSORS.fullmatch(bare(name)))
    }
    embedding = embedding_name(weights)
    if embedding is None:
        raise InputError("The model's weights have no token embeddings. Download it again.")
    if HEAD in weights and weights[HEAD].equals(weights[embedding]):
        del weights[HEAD]
    for name, tensor in weights.items():
        source = (
            HEAD if name == embedding and HEAD not in weights else _EXPERT_INPUT.sub(".experts.weight", name)
        )
        weights[name] = replace(tensor, inputs=inputs.get(source))
    return _arranged(config, weights)


def lora_to_gguf(config: Config, updates: Mapping[str, tuple[Tensor, Tensor]]) -> tuple[str, Weights]:
    """The GGUF architecture, and an adapter's tensors from the down and up matrices of each module.

    An up matrix has the rows of the weight that it updates, so it is arranged as that weight would be.
    """
    tensors: Weights = {}
    for module, (down, up) in updates.items():
        architecture, _, arranged = _arranged(config, {f"{bare(module)}.weight": up})
        name = next(name for name in arranged if name.startswith("blk."))
        tensors |= {f"{name}.lora_a": down, f"{name}.lora_b": arranged[name]}
    return architecture, tensors


def _arranged(config: Config, weights: Weights) -> tuple[str, dict[str, Setting], Weights]:
    family = family_of(config)
    assert family, "only a model without an obstacle is converted"
    layout = Layout(family.gguf_name, _text_config(config), weights)
    try:
        layers = layout.config.get("num_hidden_layers") or layout.config["n_layer"]
        family.arrange(layout)
    except KeyError as error:
        raise InputError(f"The model's config.json lacks {error}. Download it again.") from None
    names = _name_map(layout.architecture, layers)
    tensors = {}
    for name, tensor in layout.weights.items():
        known = (
            names.get_name(prefix + name, (".weight", ".bias", ".scale"))
            for prefix in ("model.", "transformer.", "")
        )
        if not (target := next(filter(None, known), None)):
            raise InputError(
                f"llama.cpp has no place for the model's tensor {name}. Set `engine: transformers`."
            )
        tensors[target] = tensor
    return layout.architecture, layout.settings | {"block_count": layers}, tensors


@cache
def _name_map(gguf_name: str, layers: int) -> gguf.TensorNameMap:
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == gguf_name)
    return gguf.get_tensor_name_map(architecture, layers)


def _text_config(config: Config) -> Config:
    text: Config = config.get("text_config") or config
    family = family_of(config)
    return (family.defaults if family else {}) | {"model_type": config["model_type"]} | text


def _has_longrope(text: Config) -> bool:
    return text["model_type"] == "phi3" and rope_of(text)["rope_type"] in LONGROPE


# Calibrated rounding to llama.cpp's IQ4_NL or Q5_0, which minimizes the error in a matrix's outputs rather than in
# its weights. Both formats store a row in blocks of 32 weights, with one scale for the block and a level for each
# weight. An error `e` in a row costs `|e * own|² + |shared @ e|²`, where `own` and `shared` summarize the matrix's
# inputs (see `Tensor.inputs`). The blocks are rounded in turn, and each is first shifted to compensate for the
# errors before it. This is GPTQ's idea, but keeping only a few shared directions avoids GPTQ's width-by-width
# Hessian.


class _Grid:
    """A format's levels, with a table that finds the nearest one without a search."""

    def __init__(self, levels: tuple[int, ...], peaks: tuple[float, ...]) -> None:
        self.peaks = np.array(peaks, np.float32)[:, None, None]
        """Candidate levels for a block's largest weight. The levels are asymmetric, so either end may be best."""
        self._steps = _TABLE_SIZE // 2 // -levels[0]
        centres = (np.arange(_TABLE_SIZE) + 0.5 - _TABLE_SIZE // 2) / self._steps
        self.codes = np.abs(centres[:, None] - levels).argmin(axis=1).astype(np.uint8)
        self.levels = np.array(levels, np.float32)[self.codes]

    def places(self, values: Array, factor: Array) -> Array:
        """The index of each of `values * factor` in the tables. It may be out of range, so callers clip it."""
        places: Array = values * (factor * self._steps)
        places += _TABLE_SIZE // 2
        return places.astype(np.intp)


_GRIDS = {
    Type.IQ4_NL: _Grid(IQ4_NL.kvalues, (-137, -127, -117, 105, 113, 121)),
    Type.Q5_0: _Grid(tuple(range(-16, 16)), (-17.5, -16.75, -16, -15.25, -14.5, 15)),
}
CALIBRATED_TYPES = frozenset(_GRIDS)


@dataclass(frozen=True)
class _Columns:
    """The calibration data for one block of columns, which all rows share."""

    place: slice
    shared: Array
    correction: Array
    """Maps the error so far, along the shared directions, to the shift of this block that compensates for it."""
    importance: Array
    """What an error in each weight costs, once the later blocks have made up for what they can."""


class Rounder:
    """Quantizes the rows of one matrix, given the summary of its inputs."""

    def __init__(self, kind: Type, width: int, inputs: Array | None) -> None:
        self._kind, self._grid = kind, _GRIDS[kind]
        summary = np.ones((1, width)) if inputs is None else inputs.astype(np.float64)
        own, shared = summary[0], summary[1:].T
        remaining = np.eye(shared.shape[1])  # the cost of an error that the blocks so far cannot undo
        self._columns: list[_Columns] = []
        for start in reversed(range(0, width, _BLOCK)):
            place = slice(start, start + _BLOCK)
            coupling = shared[place] @ remaining
            cost = np.diag(own[place] ** 2) + coupling @ shared[place].T
            correction = np.linalg.solve(cost, coupling).T
            remaining = remaining - correction @ coupling
            arrays = (shared[place], correction, np.diag(cost) / np.diag(cost).mean())
            self._columns.insert(0, _Columns(place, *(array.astype(np.float32) for array in arrays)))

    def __call__(self, rows: Array) -> Array:
        """Quantize the rows, and return their bytes as GGUF stores them."""
        grid = self._grid
        codes = np.empty((len(rows), len(self._columns), _BLOCK), np.uint8)
        scales = np.empty((len(rows), len(self._columns), 1), np.float16)
        error = np.zeros((len(rows), len(self._columns[0].correction)), np.float32)
        for at, columns in enumerate(self._columns):
            original = rows[:, columns.place]
            target = original - error @ columns.correction
            scales[:, at] = self._best_scales(target, columns.importance)
            scale = scales[:, at].astype(np.float32)
            places = grid.places(target, _inverse(scale))
            codes[:, at] = grid.codes.take(places, mode="clip")
            error += (grid.levels.take(places, mode="clip") * scale - original) @ columns.shared
        fields = [scales.view(np.uint8), (codes[..., :16] & 15) | (codes[..., 16:] << 4)]
        if self._kind == Type.Q5_0:
            fields.insert(1, np.packbits(codes >> 4, axis=-1, bitorder="little"))
        return np.concatenate(fields, axis=-1).reshape(len(rows), -1)

    def _best_scales(self, blocks: Array, importance: Array) -> Array:
        """For each block, the least-squares scale of the best of a few assignments to levels."""
        grid = self._grid
        peak = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1)
        levels = grid.levels.take(grid.places(blocks * _inverse(peak), grid.peaks), mode="clip")
        fit = (levels * blocks) @ importance
        scales = fit * _inverse(np.square(levels, out=levels) @ importance)
        return np.take_along_axis(scales, (fit * scales).argmax(axis=0)[None], axis=0).T


def _inverse(values: Array) -> Array:
    return 1 / np.where(np.abs(values) < 1e-30, np.inf, values)


# Writing the file, a few rows at a time.


def write_gguf(
    path: Path,
    architecture: str,
    settings: Mapping[str, Setting],
    tensors: Weights,
    vocabulary: Vocabulary,
    profile: Profile,
    reporter: Reporter,
) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(_PROFILES[profile][1])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in settings.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    vocabulary.add_to(writer)
    types = _iq4_types(tensors) if profile == "iq4" else _plain_types(tensors, profile)
    for name, tensor in tensors.items():
        size = _size(tensor, types[name])
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, raw_dtype=types[name])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    # BLAS gets one thread. The products are small, so more threads only spin, which takes ten times the CPU time on
    # a busy machine.
    with path.open("ab") as file, threadpool_limits(1, "blas"):
        writer.write_padding(file, file.tell())
        for done, (name, tensor) in enumerate(tensors.items(), 1):
            quantize: Callable[[Array], Array] = partial(gguf.quantize, qtype=types[name])
            if profile == "iq4" and types[name] in CALIBRATED_TYPES:
                quantize = Rounder(types[name], tensor.shape[-1], tensor.inputs)
            for block in tensor.blocks():
                if name != ROPE_DIVISORS and not max(block.max(), -block.min()) <= _FLOAT16_MAX:
                    raise InputError(
                        f"The weights of {name} are infinite, huge or not numbers. If training diverged, "
                        "lower `training.learning_rate`; otherwise download the model again."
                    )
                file.write(quantize(np.ascontiguousarray(block).reshape(-1, tensor.shape[-1])).tobytes())
            writer.write_padding(file, file.tell())
            reporter.progress(f"Writing {profile}", done, len(tensors))


def _iq4_types(tensors: Weights) -> dict[str, Type]:
    """Choose each tensor's type for iq4, so that the file is no larger than q4's.

    The embeddings and the head get 5 bits instead of 8, and the bytes that this saves give other matrices a fifth
    bit.
    """
    plain = _plain_types(tensors, "q4")
    better = {Type.Q8_0: Type.Q5_0, Type.Q4_0: Type.IQ4_NL}
    types = {name: better.get(kind, kind) for name, kind in plain.items()}
    spare = sum(_size(tensor, plain[name]) - _size(tensor, types[name]) for name, tensor in tensors.items())
    for role, (name, tensor) in product(_FIFTH_BIT_PRIORITY, tensors.items()):
        if role in name and types[name] == Type.IQ4_NL:
            cost = _size(tensor, Type.Q5_0) - _size(tensor, Type.IQ4_NL)
            if cost <= spare:
                types[name], spare = Type.Q5_0, spare - cost
    return types


def _plain_types(tensors: Weights, profile: Profile) -> dict[str, Type]:
    return {name: _stored_type(name, tensor, profile) for name, tensor in tensors.items()}


def _size(tensor: Tensor, kind: Type) -> int:
    return math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))


def _stored_type(name: str, tensor: Tensor, profile: Profile) -> Type:
    if tensor.shape[1:] in ((), (1,)) or any(part in name for part in _FLOAT32_TENSORS):
        return Type.F32
    chosen = (
        Type.Q8_0 if profile != "none" and name.startswith(_EMBEDDINGS_AND_HEAD) else _PROFILES[profile][0]
    )
    return Type.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[chosen][0] else chosen

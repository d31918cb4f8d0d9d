"""Reads a LoRA adapter as peft saves it, and merges it into the base model's weights a few rows at a time.

Only the rounding for QLoRA needs torch.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from modelyard.checkpoints.config import Precision
from modelyard.checkpoints.files import read_json
from modelyard.checkpoints.tensors import (
    Array,
    Tensor,
    Weights,
    bare,
    embedding_name,
    head_name,
    joined,
    read_safetensors,
)
from modelyard.core.errors import InputError
from modelyard.core.formats import Stored

_ADAPTER_KEY = re.compile(
    r"base_model\.model\.(?P<module>.+?)(?:\.token_adapter)?(?P<wrapper>\.base_layer|\.original_module)?\."
    r"(?P<role>(?:lora_|trainable_tokens_|modules_to_save\.).+|[^.]+)"
)
_SEPARATE_EXPERTS = ("mixtral", "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text")  # on disk, that is
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")  # the others also change the base weights
# An option that is set and not listed here may change the arithmetic, so peft has to do the merge.
_SUPPORTED_OPTIONS = {
    *("alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying"),
    *("eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode", "init_lora_weights"),
    *("layers_pattern", "layers_to_transform", "lora_alpha", "lora_dropout", "megatron_core"),
    *("modules_to_save", "peft_type", "peft_version", "qalora_group_size", "r", "rank_pattern", "revision"),
    *("target_modules", "task_type", "trainable_token_indices", "use_dora", "use_rslora"),
}

QLORA_FILE = "qlora.json"
QLORA_BYTES = 0.75  # per parameter: 4 bits and their scales, with the embeddings left in 16


# Reading an adapter.


class NeedsPeftError(Exception):
    """The adapter may be valid, but only peft can merge it. The message completes "The adapter ..."."""


def adapter_tensors(folder: Path, model_type: str) -> dict[tuple[str, str], Tensor]:
    """The adapter's tensors by the module that they belong to and their role in it."""
    options = read_json(folder / "adapter_config.json")
    if options.get("peft_type") != "LORA":
        raise NeedsPeftError(f"is of type {options.get('peft_type')}")
    if unknown := _unknown_options(
        options, *(["target_parameters"] if model_type in _SEPARATE_EXPERTS else [])
    ):
        raise NeedsPeftError(f"uses {', '.join(unknown)}")
    if options.get("init_lora_weights", True) not in _PLAIN_INITS:
        raise NeedsPeftError(f"was initialized with {options['init_lora_weights']}")
    if not (folder / "adapter_model.safetensors").exists():
        raise NeedsPeftError("is pickled")
    tensors = {}
    for key, tensor in read_safetensors(folder / "adapter_model.safetensors").items():
        if not (match := _ADAPTER_KEY.fullmatch(key)):
            raise NeedsPeftError(f"has a tensor named {key}")
        tensors[match["module"], ("original." if match["wrapper"] else "") + match["role"]] = tensor
    return tensors


def changes_base(adapter: Path) -> bool:
    """Whether peft may change the base model's weights as it attaches this adapter, as it does for PiSSA."""
    options = read_json(adapter / "adapter_config.json")
    is_plain = options.get("peft_type") == "LORA" and options.get("init_lora_weights", True) in _PLAIN_INITS
    return not is_plain or bool(_unknown_options(options, "target_parameters"))


def _unknown_options(options: Mapping[str, Any], *known: str) -> list[str]:
    return [key for key, value in options.items() if value and key not in (*_SUPPORTED_OPTIONS, *known)]


def lora_scale(options: Mapping[str, Any], module: str, rank: int) -> float:
    """What peft multiplies a module's update by. `options` is adapter_config.json."""
    patterns = options.get("alpha_pattern") or {}
    if any(f"{module}.weight".endswith(name) for name in options.get("target_parameters") or ()):
        module += ".weight"
    matches = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
    alpha = next(matches, options.get("lora_alpha", 8))
    return float(alpha / (math.sqrt(rank) if options.get("use_rslora") else rank))


# The arithmetic of LoRA and DoRA.


@dataclass(frozen=True)
class _Update:
    """Adds `scale * up @ down` to a matrix of shape (outputs, inputs)."""

    down: Tensor
    up: Tensor
    scale: float
    magnitude: Tensor | None = None
    """DoRA's length for each output's weights."""

    def applied(self, base: Tensor, *, transposed: bool = False) -> Tensor:
        if transposed and self.magnitude:
            flipped = base.map(np.transpose, base.shape[::-1])
            return self.applied(flipped).map(np.transpose, base.shape)

        def blocks() -> Iterator[Array]:
            left, right = self.up.load() * self.scale, self.down.load()
            if transposed:
                left, right = right.T, left.T
            lengths = self.magnitude.load() if self.magnitude else None

            def change(block: Array, place: slice) -> Array:
                block = block + left[place] @ right
                if lengths is not None:
                    block *= (lengths[place] / np.linalg.norm(block, axis=1))[:, None]
                return block

            return base.map_rows(change).blocks()

        return Tensor(base.shape, base.dtype, blocks)

    def of_expert(self, expert: int, experts: int, outputs: slice) -> "_Update":
        """One expert's part of a fused update. `down` has the experts' rows in sequence, and `up` interleaves them."""
        rank = self.down.shape[0] // experts
        own_rows = partial(np.take, indices=range(expert * rank, (expert + 1) * rank), axis=0)
        down = self.down.map(own_rows, (rank, self.down.shape[1]))
        up = self.up.map(lambda up: up[outputs, expert::experts], (outputs.stop - outputs.start, rank))
        return _Update(down, up, self.scale)


# Merging. It is lazy: nothing is computed until a tensor is read.


def merge(weights: Weights, config: dict[str, Any], adapter: Path) -> tuple[Weights, dict[str, Any]]:
    """Return the merged weights and config, which compute the same as peft does with the adapter attached."""
    merger = _Merger(weights, config, adapter)
    merger.update_experts()
    merger.replace_base_layers()
    merger.replace_saved_modules()
    merger.replace_trained_tokens()
    merger.add_low_rank_updates()
    return merger.result()


class _Merger:
    """One merge. A tied head counts as a tensor of its own, since an adapter can change one side only."""

    def __init__(self, weights: Weights, config: dict[str, Any], adapter: Path) -> None:
        self.folder = adapter
        self.config = config
        self.options = read_json(adapter / "adapter_config.json")
        self.tensors = adapter_tensors(adapter, config["model_type"])
        self.weights = dict(weights)
        self.embedding = embedding_name(weights) or ""
        self.head = head_name(weights)
        self.tied = (
            bool(self.embedding)
            and config.get("tie_word_embeddings", True)
            and (self.head not in weights or weights[self.head].equals(weights[self.embedding]))
        )
        if self.tied:
            self.weights[self.head] = weights[self.embedding]
        self.stored_names = {bare(name): name for name in self.weights}

    def update_experts(self) -> None:
        """Update the experts: two fused parameters in memory, but three matrices each on disk."""
        for (module, role), down in list(self.tensors.items()):
            if not module.endswith(".mlp.experts") or not role.endswith("lora_A.weight"):
                continue
            inner, hidden = self.weights[self._find(f"{module}.0.gate_proj", "weight")].shape
            experts = self.config.get("num_experts") or self.config["num_local_experts"]
            up = self.tensors.pop((module, role.replace("lora_A", "lora_B")))
            del self.tensors[module, role]
            if (up.shape[0], down.shape[1]) == (2 * inner, hidden):
                fused, matrices = "gate_up_proj", {"gate": slice(0, inner), "up": slice(inner, 2 * inner)}
            elif (up.shape[0], down.shape[1]) == (hidden, inner):
                fused, matrices = "down_proj", {"down": slice(0, hidden)}
            else:
                raise NeedsPeftError(f"adapts {module} in another layout")
            update = _Update(
                down, up, lora_scale(self.options, f"{module}.{fused}", down.shape[0] // experts)
            )
            for expert, (matrix, outputs) in product(range(experts), matrices.items()):
                name = self._find(f"{module}.{expert}.{matrix}_proj", "weight")
                self.weights[name] = update.of_expert(expert, experts, outputs).applied(self.weights[name])

    def replace_base_layers(self) -> None:
        """Take over trained biases, and embeddings that were saved whole because they were resized."""
        for (module, role), tensor in list(self.tensors.items()):
            plain = role.removeprefix("original.")
            if plain.startswith(("lora_", "trainable_tokens_", "modules_to_save.")):
                continue
            if role == plain and self._is_saved_module(module):
                continue
            name = self._find(module, plain)
            shared = self.tied and name in (self.head, self.embedding)
            for target in (self.head, self.embedding) if shared else (name,):
                self._replace(target, tensor)
            del self.tensors[module, role]

    def replace_saved_modules(self) -> None:
        for module, role in list(self.tensors):
            if not role.startswith(("lora_", "trainable_tokens_")):
                name = self._find(module, role.removeprefix("modules_to_save."))
                self._replace(name, self.tensors.pop((module, role)))

    def replace_trained_tokens(self) -> None:
        modules = [module for module, role in self.tensors if role == "trainable_tokens_delta"]
        for module in modules:
            indices = self.options["trainable_token_indices"]
            if isinstance(indices, dict):
                indices = next((ids for key, ids in indices.items() if module.endswith(key)), None)
            if indices is None:
                raise NeedsPeftError(f"trains tokens of {module}")
            name = self._find(module, "weight")
            rows = self.tensors.pop((module, "trainable_tokens_delta"))
            if rows.shape != (len(indices), self.weights[name].shape[1]):
                raise self._shape_error(name, rows.shape)
            shared = self.tied and name == self.embedding and len(modules) == 1
            same = self.weights.get(self.head) is self.weights[name]
            self.weights[name] = self._with_rows(name, indices, rows)
            if shared:
                self.weights[self.head] = (
                    self.weights[name] if same else self._with_rows(self.head, indices, rows)
                )

    def add_low_rank_updates(self) -> None:
        for module in dict.fromkeys(module for module, _ in self.tensors):
            tensors = {role: tensor for (owner, role), tensor in self.tensors.items() if owner == module}
            name = self._find(module, "weight")
            magnitude = tensors.pop("lora_magnitude_vector", None)
            if tensors.keys() == {"lora_A.weight", "lora_B.weight"}:
                conv1d = self.config["model_type"] == "gpt2" or self.options.get("fan_in_fan_out")
                down, up, transposed = (
                    tensors["lora_A.weight"],
                    tensors["lora_B.weight"],
                    conv1d and name != self.head,
                )
            elif tensors.keys() == {"lora_embedding_A", "lora_embedding_B"} and not magnitude:
                down, up, transposed = tensors["lora_embedding_A"], tensors["lora_embedding_B"], True
            else:
                raise NeedsPeftError(f"has {', '.join(tensors)} for {module}")
            if len(down.shape) != 2 or (self.options.get("ensure_weight_tying") and name == self.embedding):
                raise NeedsPeftError(f"adapts {module}")
            shape = (down.shape[1], up.shape[0]) if transposed else (up.shape[0], down.shape[1])
            if shape != self.weights[name].shape:
                raise self._shape_error(name, shape)
            update = _Update(down, up, lora_scale(self.options, module, rank=down.shape[0]), magnitude)
            self.weights[name] = update.applied(self.weights[name], transposed=bool(transposed))

    def result(self) -> tuple[Weights, dict[str, Any]]:
        if not self.embedding:
            return self.weights, self.config
        embedding = self.weights[self.embedding]
        head = self.weights.get(self.head, embedding)
        if head.shape != embedding.shape:
            raise InputError(
                f"The adapter in {self.folder} leaves {embedding.shape[0]} embeddings and {head.shape[0]} "
                "output rows. Save it with `save_embedding_layers=True`."
            )
        changes: dict[str, Any] = {"vocab_size": embedding.shape[0]}
        if self.tied and head.equals(embedding):
            del self.weights[self.head]
        elif self.tied:
            changes["tie_word_embeddings"] = False
        config = self.config | changes
        if config.get("text_config"):
            config["text_config"] = config["text_config"] | changes
        return self.weights, config

    def _is_saved_module(self, module: str) -> bool:
        names = list(self.options.get("modules_to_save") or ())
        if self.options.get("ensure_weight_tying") and self.tied and module == "lm_head":
            return bool(names)
        return any(module.endswith(name) or f"{name}." in module for name in names)

    def _find(self, module: str, role: str) -> str:
        """A tensor's name on disk. peft uses the name in memory, which may differ."""
        name = f"{module}.{role}"
        if stored := self.stored_names.get(bare(name)):
            return stored
        layer = re.search(r"\b(?:layers|h)\.\d+\.", name)
        if layer and not any(layer[0] in stored for stored in self.weights):
            raise InputError(
                f"The adapter in {self.folder} changes {module}, which the base model does not have. "
                f"{self._base_model_advice()}"
            )
        raise NeedsPeftError(f"changes {module}, which is stored under another name")

    def _replace(self, name: str, tensor: Tensor) -> None:
        old = self.weights[name]
        fixed = slice(1 if name in (self.head, self.embedding) else 0, None)
        if tensor.shape[fixed] != old.shape[fixed]:
            raise self._shape_error(name, tensor.shape)
        self.weights[name] = (
            tensor if tensor.dtype == old.dtype else replace(tensor, dtype=old.dtype, extent=None)
        )

    def _with_rows(self, name: str, indices: list[int], rows: Tensor) -> Tensor:
        tensor = self.weights[name]
        count, width = tensor.shape
        if added := max(0, max(indices) + 1 - count):
            if not set(range(count, count + added)) <= set(indices):
                raise InputError(
                    f"The adapter in {self.folder} adds tokens without their embeddings. "
                    "Save it with `save_embedding_layers=True`."
                )
            tensor = joined([tensor, Tensor.of(np.zeros((added, width)))], (count + added, width))
        ids = np.array(indices)

        def change(block: Array, place: slice) -> Array:
            here = (place.start <= ids) & (ids < place.stop)
            if here.any():
                block[ids[here] - place.start] = rows.load()[here]
            return block

        return tensor.map_rows(change)

    def _shape_error(self, name: str, shape: tuple[int, ...]) -> InputError:
        return InputError(
            f"The adapter in {self.folder} expects {name} to have the shape {shape}, "
            f"but the base model's has {self.weights[name].shape}. {self._base_model_advice()}"
        )

    def _base_model_advice(self) -> str:
        base = self.options.get("base_model_name_or_path")
        return "Set `base_model` to the model that it was trained on" + (f" ({base})." if base else ".")


# QLoRA. Such an adapter was trained on linear layers that bitsandbytes had rounded to 4 bits, and has learned to
# compensate for that rounding. So it must be merged into weights that are rounded in the same way.


class _QloraFile(Stored):
    precision: Precision
    """What the weights were cast to before they were rounded."""


def mark_qlora(adapter: Path, precision: Precision) -> None:
    _QloraFile(precision=precision).write(adapter / QLORA_FILE)


def qlora_precision(adapter: Path) -> Precision | None:
    """The precision that a QLoRA adapter was trained in, or None for an adapter without qlora.json."""
    return _QloraFile.read(adapter / QLORA_FILE).precision if (adapter / QLORA_FILE).exists() else None


def four_bits(dtype: Any) -> Any:
    """The `quantization_config` that loads a model for QLoRA, to compute in the torch `dtype`."""
    if find_spec("bitsandbytes") is None:
        raise InputError("training.lora_type: qlora needs bitsandbytes. Run `pip install bitsandbytes`.")
    import transformers

    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def rounded(weights: Weights, layers: Iterable[tuple[str, bool]], precision: Precision) -> Weights:
    """Return `weights` with `layers` lazily rounded to 4 bits.

    Each layer is given as its module's name, and whether it is stored transposed.
    """
    import torch

    def round_trip(transposed: bool, values: Array) -> Array:
        restored: Array = round_to_four_bits(torch.from_numpy(values), precision, transposed).float().numpy()
        return restored

    four_bits(getattr(torch, precision))  # without bitsandbytes, fail now and not halfway through the file
    changes = {bare(f"{module}.weight"): partial(round_trip, transposed) for module, transposed in layers}
    return {
        name: tensor.map(changes[bare(name)]) if bare(name) in changes else tensor
        for name, tensor in weights.items()
    }


def round_to_four_bits(matrix: Any, precision: Precision, transposed: bool) -> Any:
    """The values that QLoRA computes with in place of a torch matrix."""
    import torch

    settings = four_bits(getattr(torch, precision))
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    packed, state = quantize_4bit(
        (matrix.T if transposed else matrix).to(settings.bnb_4bit_compute_dtype).contiguous(),
        quant_type=settings.bnb_4bit_quant_type,
        compress_statistics=settings.bnb_4bit_use_double_quant,
    )
    restored = dequantize_4bit(packed, state)
    return restored.T if transposed else restored

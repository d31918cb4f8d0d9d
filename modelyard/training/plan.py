"""Plans a run from the model's size and the hardware: checks that it fits, and fills in what the spec left out."""

import json
import math
import platform
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from safetensors import SafetensorError, safe_open

from modelyard.checkpoints.config import Precision
from modelyard.core.errors import InputError
from modelyard.core.hardware import claimed_bytes, torch_device, usable_memory, visible_gpus
from modelyard.core.libraries import import_peft
from modelyard.training.config import TrainingConfig

_EXPERT_MARKER = ".experts."
_IN_A_LAYER = re.compile(r"(?!.*(vision|visual|audio)).*\b(layers?|h|blocks)\.\d+\.")

HEAD_CHUNK_TOKENS = 256
"""Logits are computed for this many tokens at a time."""
_CPU_PASS_TOKENS = 768
_RUNTIME_BYTES = 700e6
# Activations that are guessed to be smaller than this decide nothing, so no time is spent on measuring them.
_NEGLIGIBLE_BYTES = 50e6
# At worst, as in a mixture of experts, a sharded layer is gathered whole. It then lies beside two buffers of its size.
_GATHERED_LAYERS = 3

_ENOUGH_STEPS = 200
_MAX_ROWS_PER_STEP = 32
# A small dataset of exact replies is repeated until this many examples are seen, or for this many epochs.
_ENOUGH_EXAMPLES = 2000
_MOST_EPOCHS = 8
_SMALL_WIDTH = 1024


# The device and its precision.


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "cuda", "mps"]
    best_precision: Precision
    memory: int
    """Bytes on each device."""
    count: int = 1

    def precision(self, config: TrainingConfig) -> Precision:
        if config.precision == "float16" and self.kind != "cuda":
            raise InputError("training.precision: float16 needs a CUDA GPU. Use auto, bfloat16 or float32.")
        return self.best_precision if config.precision == "auto" else config.precision

    def processes(self, config: TrainingConfig) -> int:
        """How many processes train on this machine."""
        wanted = config.processes or self.count
        if self.kind != "cpu" and wanted > self.count:
            raise InputError(f"training.processes is {wanted}, but there are {self.count} GPUs. Lower it.")
        return wanted


def find_device() -> Device:
    kind = torch_device()
    import torch

    if kind == "cuda":
        cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        has_bfloat16 = all(card.major >= 8 for card in cards)
        memory = claimed_bytes() or min(card.total_memory for card in cards)
        return Device("cuda", "bfloat16" if has_bfloat16 else "float16", memory, len(cards))
    if kind == "mps":
        has_bfloat16 = torch.backends.mps.is_macos_or_newer(14, 0)
        return Device("mps", "bfloat16" if has_bfloat16 else "float32", torch.mps.recommended_max_memory())
    # With these instructions bfloat16 is several times as fast as float32; without, it is slower.
    features = torch.cpu.get_capabilities()
    has_bfloat16 = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    return Device("cpu", "bfloat16" if has_bfloat16 else "float32", usable_memory())


def guess_device() -> Device:
    """Guess the device without importing torch. The guess is optimistic, since the worker checks again."""
    if cards := [gpu.total_bytes for gpu in visible_gpus() if gpu.total_bytes]:
        return Device("cuda", "bfloat16", max(cards), len(cards))
    on_apple_silicon = (platform.system(), platform.machine()) == ("Darwin", "arm64")
    return Device("mps" if on_apple_silicon else "cpu", "bfloat16", usable_memory())


# The size of a model, read from its config and the headers of its weights.


@dataclass(frozen=True)
class ModelShape:
    parameters: int
    width: int
    feed_forward_width: int
    layers: int
    vocabulary: int
    context_length: int | None
    tied: bool
    matrices: dict[str, tuple[int, int]]
    """The linear layers that an adapter can target, by name."""
    expert_parameters: int
    """The weights in a mixture's experts, which bitsandbytes cannot hold in 4 bits."""
    layer_parameters: int
    """The weights in the language model's layers, which are the ones that sharding splits."""
    measured_activations: tuple[float, ...] = ()

    @property
    def activations(self) -> tuple[float, ...]:
        """How many values each layer keeps of each token for the backward pass. Until measured, a guess."""
        return self.measured_activations or (10 * self.width + 4 * self.feed_forward_width,) * self.layers

    def measured(self, folder: Path, config: TrainingConfig, device: Device, longest: int) -> Self:
        """This shape with its activations measured, since some kinds of layer keep several times the guess."""
        precision = device.precision(config)
        size = _value_bytes(precision)
        if sum(self.activations) * size * pass_tokens(config, device, longest) < _NEGLIGIBLE_BYTES:
            return self
        import_peft()  # before transformers imports it
        from modelyard.training.activations import saved_bytes

        sizes = saved_bytes(folder, precision, longest, on_cuda=device.kind == "cuda") or []
        return replace(self, measured_activations=tuple(each / longest / size for each in sizes))

    @property
    def expert_layers(self) -> list[str]:
        """The names by which PEFT adapts the experts. Those stored as one stacked tensor have none."""
        return sorted({name.rpartition(".")[2] for name in self.matrices if _EXPERT_MARKER in name})

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.width * (1 if self.tied else 2)

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            outer = json.loads((folder / "config.json").read_bytes())
            config = {**outer, **(outer.get("text_config") or {})}
            tensors = _tensor_shapes(folder)
        except (OSError, ValueError, AttributeError, SafetensorError) as error:
            raise InputError(
                f"Cannot read the model in {folder}: {error}. It needs config.json and safetensors weights."
            ) from None

        def first(*names: str) -> int:
            return next((config[name] for name in names if isinstance(config.get(name), int)), 0)

        width, vocabulary = first("hidden_size", "n_embd", "d_model") or 4096, first("vocab_size")
        # Pickles have no header to read, and mostly hold 16-bit weights.
        pickled = sum(file.stat().st_size for file in folder.glob("pytorch_model*.bin")) // 2
        return cls(
            parameters=sum(map(math.prod, tensors.values())) or pickled,
            width=width,
            feed_forward_width=first("intermediate_size", "n_inner", "ffn_dim") or 4 * width,
            layers=first("num_hidden_layers", "n_layer", "n_layers", "num_layers") or 1,
            vocabulary=vocabulary,
            context_length=first("max_position_embeddings", "n_positions", "max_seq_len") or None,
            tied=config.get("tie_word_embeddings", True),
            matrices={
                name.removesuffix(".weight"): (shape[0], shape[1])
                for name, shape in tensors.items()
                if len(shape) == 2 and vocabulary not in shape and name.endswith(".weight")
            },
            expert_parameters=sum(
                math.prod(shape)
                for name, shape in tensors.items()
                if _EXPERT_MARKER in name or (len(shape) == 3 and "moe" in name)
            ),
            layer_parameters=sum(
                math.prod(shape) for name, shape in tensors.items() if _IN_A_LAYER.match(name)
            )
            if tensors
            else max(0, pickled - 2 * vocabulary * width),
        )


def _value_bytes(precision: Precision) -> int:
    return 4 if precision == "float32" else 2


def safetensors_files(folder: Path) -> list[Path]:
    # Some models ship their weights twice, in files with other names.
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors"))


def _tensor_shapes(folder: Path) -> dict[str, list[int]]:
    shapes: dict[str, list[int]] = {}
    for path in safetensors_files(folder):
        with safe_open(path, framework="numpy") as file:
            names = file.keys()
            shapes.update((name, file.get_slice(name).get_shape()) for name in names)
    return shapes


# The memory estimate, with which a run that cannot fit is refused before it starts.


def check_fits(
    model: Path | ModelShape, config: TrainingConfig, longest: int, device: Device | None = None
) -> None:
    """Raise an InputError that says what to change, unless training fits in memory.

    `longest` is the longest example in tokens. `device` defaults to this machine's.
    """
    shape, device = ModelShape.read(model) if isinstance(model, Path) else model, device or guess_device()

    def needed(**changes: Any) -> float:
        changed = config.model_copy(update=changes)
        recompute = changed.gradient_checkpointing is not False
        tokens = min(longest, changed.length_limit(shape.context_length))
        return least_bytes(shape, changed, device, tokens, recompute)

    if needed() <= device.memory:
        return
    changes: dict[str, Any] = {}
    for name, value in _memory_savings(config, longest):
        if needed(**changes | {name: value}) < 0.97 * needed(**changes):
            changes[name] = value
        if needed(**changes) <= device.memory:
            settings = ", ".join(f"{name}: {str(value).lower()}" for name, value in changes.items())
            cuts = f" if it cut rows of up to {longest:,} tokens," if "max_length" in changes else ""
            fix = f"It would fit{cuts} with these under training: {settings}."
            break
    else:
        fix = "No setting makes it fit: choose a smaller base_model, or compute with more memory."
        if device.kind == "cuda":
            fix += " More GPUs would share the model among them: see training.processes and training.nodes."
        if shape.expert_parameters:
            fix += " QLoRA does not shrink a mixture's experts."
    raise InputError(
        f"Training this model of {shape.parameters / 1e9:.2g} billion parameters needs about "
        f"{needed() / 1e9:.1f} GB, but the {device.kind} device has {device.memory / 1e9:.1f} GB. {fix}"
    )


def pass_tokens(config: TrainingConfig, device: Device, longest: int) -> int:
    """The most tokens that go into one forward and backward pass."""
    tokens = config.batch_size * longest
    if config.traits.paired:
        return 2 * tokens
    if config.traits.whole_steps and device.kind == "cpu":
        # Longer passes fall out of a CPU's caches: they take more memory and are no faster.
        return max(longest, min(tokens, _CPU_PASS_TOKENS))
    return tokens


def least_bytes(
    shape: ModelShape, config: TrainingConfig, device: Device, longest: int, recompute: bool
) -> float:
    """The estimate with or without sharding, whichever is less, unless the spec decides."""
    choices = (False, True) if config.shard is None else (config.shard,)
    return min(estimate_bytes(shape, config, device, longest, recompute, shard) for shard in choices)


def estimate_bytes(
    shape: ModelShape, config: TrainingConfig, device: Device, longest: int, recompute: bool, shard: bool
) -> float:
    """The memory that training takes on each GPU, or in all on a machine without one."""
    size = _value_bytes(device.precision(config))
    weights = float(shape.parameters * size)
    in_layers = float(shape.layer_parameters * size)
    if config.lora_type == "qlora":
        rounded = shape.parameters - shape.embedding_parameters - shape.expert_parameters
        weights -= max(0, rounded) * (size - 0.52)
        # Every process keeps all of the scales, which are the 0.02.
        in_layers -= max(0, shape.layer_parameters - shape.expert_parameters) * (size - 0.5)
    if shard and (processes := device.processes(config) * config.nodes) > 1:
        weights += in_layers * (1 / processes + _GATHERED_LAYERS / shape.layers - 1)

    adapted = [
        name
        for name in shape.matrices
        if name.endswith(tuple(config.target_modules or [""]))
        and (config.can_adapt_experts or _EXPERT_MARKER not in name)
    ]
    if any(_EXPERT_MARKER in name for name in adapted):
        # PEFT adds the update to a copy of a layer's experts, which the backward pass needs, with its gradient.
        weights += shape.expert_parameters * size / shape.layers * (2 if recompute else shape.layers + 1)
    trained = config.effective_rank * sum(sum(shape.matrices[name]) for name in adapted)
    trained += shape.embedding_parameters if config.train_embeddings else 0
    # In float32: the weight, its gradient, two moments, and a copy as the reference or the best so far.
    optimizer = trained * 20

    tokens = pass_tokens(config, device, longest)
    copies = 4 if config.lora_type == "dora" else 2 if config.lora_dropout else 1
    kept = shape.layers * shape.width if recompute else copies * sum(shape.activations)
    activations = tokens * size * (kept + 2 * copies * max(shape.activations))
    logits = 0 if config.traits.scores else min(tokens, HEAD_CHUNK_TOKENS) * shape.vocabulary * 12

    sharing_memory = device.processes(config) if device.kind == "cpu" else 1
    return sharing_memory * (_RUNTIME_BYTES + weights + optimizer + activations + logits)


def _memory_savings(config: TrainingConfig, longest: int) -> list[tuple[str, Any]]:
    """Settings that save memory, the least harmful first."""
    return [
        ("gradient_checkpointing", True),
        ("shard", True),
        ("precision", "auto"),
        ("processes", 1),
        ("batch_size", config.traits.least_batch_size),
        ("train_embeddings", False),
        ("lora_type", "qlora"),
        ("lora_rank", 8),
        *(("max_length", length) for length in (8192, 4096, 2048, 1024, 512, 256) if length < longest),
    ]


# The plan: the settings that are chosen from the model, the dataset and the hardware.


@dataclass(frozen=True)
class TrainingPlan:
    device: Device
    precision: Precision
    processes: int
    """On all machines together."""
    nodes: int
    accumulation: int
    rows_per_step: int
    learning_rate: float
    gradient_checkpointing: bool
    shard: bool
    pass_tokens: int
    longest: int


def _usual_rate(config: TrainingConfig, shape: ModelShape, share: float = 1) -> float:
    """The best rate falls with the model's width: 1e-3 for SFT at 576, 2e-4 at 4096."""
    return float(f"{share * config.traits.learning_rate * min(5.0, (4096 / shape.width) ** 0.85):.1e}")


def fitted_to_exact_replies(
    config: TrainingConfig, shape: ModelShape, device: Device, examples: int, *, is_continued: bool
) -> TrainingConfig:
    """Fill in the defaults for labels, JSON and tool calls. One wrong token spoils such a reply, so the model has to
    fit them much more closely than it should fit prose.
    """
    changes: dict[str, Any] = {}
    if config.epochs is None and config.max_steps is None:
        epochs = min(_MOST_EPOCHS, max(config.effective_epochs, _ENOUGH_EXAMPLES // examples))
        # The batch size that pays grows with the square root of the rows seen: 8 at 3,000, and 16 at 12,000.
        rows = min(_MAX_ROWS_PER_STEP, math.sqrt(examples * epochs) / 7)
        batches = max(1, round(rows / (config.batch_size * device.processes(config) * config.nodes)))
        changes |= {"epochs": epochs, "gradient_accumulation": config.gradient_accumulation or batches}
    # These three only suit each other, so a spec that gives one of them gets the usual values of the rest.
    is_tuned = config.lora_rank or config.lora_alpha or config.learning_rate
    if shape.width <= _SMALL_WIDTH and not (is_tuned or is_continued):
        # LoRA's second factor starts at zero and has the most to learn. A high alpha at a lower rate moves it
        # faster without unsettling the first.
        changes |= {"lora_rank": 32, "lora_alpha": 256, "learning_rate": _usual_rate(config, shape, 0.6)}
    return config.model_copy(update=changes)


def make_plan(
    config: TrainingConfig, shape: ModelShape, device: Device, examples: int, longest: int
) -> TrainingPlan:
    processes = device.processes(config) * config.nodes
    # Use more rows per step only while that leaves enough steps for the model to learn the data.
    affordable_rows = min(_MAX_ROWS_PER_STEP, int(examples * config.effective_epochs) // _ENOUGH_STEPS)
    accumulation = config.gradient_accumulation or max(1, affordable_rows // (config.batch_size * processes))
    estimate = partial(estimate_bytes, shape, config, device, longest)
    recompute, shard = config.gradient_checkpointing, config.shard and processes > 1
    if shard is None:
        # Sharding sends the whole model between processes twice a pass, so recomputing is tried first.
        whole = estimate(recompute is not False, shard=False)
        shard = whole > 0.9 * device.memory and estimate(recompute is not False, shard=True) < whole
    if recompute is None:
        # The rest of the memory is left for fragmentation and for other processes.
        recompute = estimate(False, shard) > device.memory * (0.8 if device.kind == "cuda" else 0.45)
    return TrainingPlan(
        device=device,
        precision=device.precision(config),
        processes=processes,
        nodes=config.nodes,
        accumulation=accumulation,
        rows_per_step=config.batch_size * accumulation * processes,
        learning_rate=config.learning_rate or _usual_rate(config, shape),
        gradient_checkpointing=recompute,
        shard=shard,
        pass_tokens=pass_tokens(config, device, longest),
        longest=longest,
    )

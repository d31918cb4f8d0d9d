"""Estimates what training needs, so that a run that cannot fit is refused before it starts."""

from pathlib import Path
from typing import Any

from modelyard.core.errors import InputError
from modelyard.training.config import TrainingConfig
from modelyard.training.devices import Device, guess_device
from modelyard.training.shape import EXPERT, ModelShape

HEAD_CHUNK_TOKENS = 256
"""Logits exist for this many tokens at a time."""
_CPU_PASS_TOKENS = 768
_RUNTIME_BYTES = 700e6


def check_fits(
    model_folder: Path, config: TrainingConfig, longest: int, device: Device | None = None
) -> None:
    """Raise an InputError that says what to change, unless training fits in memory.

    `longest` is the longest example in tokens. `device` defaults to this machine's.
    """
    shape, device = ModelShape.read(model_folder), device or guess_device()

    def needed(**changes: Any) -> float:
        changed = config.model_copy(update=changes)
        recompute = changed.gradient_checkpointing is not False
        tokens = min(longest, changed.length_limit(shape.context_length))
        return estimate_bytes(shape, changed, device, tokens, recompute)

    if needed() <= device.memory:
        return
    changes: dict[str, Any] = {}
    for name, value in _economies(config, longest):
        if needed(**changes | {name: value}) < 0.97 * needed(**changes):
            changes[name] = value
        if needed(**changes) <= device.memory:
            settings = ", ".join(f"{name}: {str(value).lower()}" for name, value in changes.items())
            cuts = f" if it cut rows of up to {longest:,} tokens," if "max_length" in changes else ""
            fix = f"It would fit{cuts} with these under training: {settings}."
            break
    else:
        fix = "No setting makes it fit: choose a smaller base_model, or compute with more memory."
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


def estimate_bytes(
    shape: ModelShape, config: TrainingConfig, device: Device, longest: int, recompute: bool
) -> float:
    size = 4 if device.precision(config) == "float32" else 2
    weights = float(shape.parameters * size)
    if config.lora_type == "qlora":
        rounded = shape.parameters - shape.embedding_parameters - shape.expert_parameters
        weights -= max(0, rounded) * (size - 0.52)

    adapted = [
        name
        for name in shape.matrices
        if name.endswith(tuple(config.target_modules or [""]))
        and (config.can_adapt_experts or EXPERT not in name)
    ]
    if any(EXPERT in name for name in adapted):
        # PEFT adds the update to a copy of a layer's experts, which the backward pass needs, with its gradient.
        weights += shape.expert_parameters * size / shape.layers * (2 if recompute else shape.layers + 1)
    trained = config.lora_rank * sum(sum(shape.matrices[name]) for name in adapted)
    trained += shape.embedding_parameters if config.train_embeddings else 0
    # In float32: the weight, its gradient, two moments, and a copy as the reference or the best so far.
    optimizer = trained * 20

    tokens = pass_tokens(config, device, longest)
    layer = tokens * size * (10 * shape.width + 4 * shape.feed_forward_width)
    layer *= 4 if config.lora_type == "dora" else 2 if config.lora_dropout else 1
    activations = layer * 2 + shape.layers * (tokens * size * shape.width if recompute else layer)
    logits = 0 if config.traits.scores else min(tokens, HEAD_CHUNK_TOKENS) * shape.vocabulary * 12

    copies = device.processes(config) if device.kind == "cpu" else 1
    return copies * (_RUNTIME_BYTES + weights + optimizer + activations + logits)


def _economies(config: TrainingConfig, longest: int) -> list[tuple[str, Any]]:
    """Settings that save memory, the least harmful first."""
    return [
        ("gradient_checkpointing", True),
        ("precision", "auto"),
        ("processes", 1),
        ("batch_size", config.traits.least_batch_size),
        ("train_embeddings", False),
        ("lora_type", "qlora"),
        ("lora_rank", 8),
        *(("max_length", length) for length in (8192, 4096, 2048, 1024, 512, 256) if length < longest),
    ]

"""How much GPU memory a worker or an endpoint asks for."""

from collections.abc import Mapping
from pathlib import Path

from modelyard.backends.compute import WorkRequest
from modelyard.backends.deployer import Label
from modelyard.backends.local.gpus import Need
from modelyard.checkpoints.description import Checkpoint
from modelyard.core.errors import InputError
from modelyard.core.gpus import Gpu
from modelyard.serving.bundle import Bundle
from modelyard.serving.engines.sizing import TORCH_BYTES, Footprint, reward_bytes
from modelyard.serving.limits import window_for
from modelyard.training.devices import Device
from modelyard.training.memory import estimate_bytes
from modelyard.training.shape import ModelShape
from modelyard.training.task import TrainTask

_HEADROOM = 1.3  # training recomputes activations once its estimate passes 80% of its memory
_GATE_BYTES = 5_000_000_000  # torch and vLLM side by side


def worker_need(request: WorkRequest, inputs: Mapping[str, str], gpus: int) -> Need:
    if request.kind == "convert":
        # The gate runs the model in float32 if that takes under half of its share, and can spill to main memory.
        weights = sum(path.stat().st_size for path in Path(inputs["base_model"]).iterdir())
        return Need("The conversion", gpus, TORCH_BYTES, _GATE_BYTES + 4 * weights // gpus, is_worker=True)
    config, shape = (
        TrainTask.model_validate(request.task).training,
        ModelShape.read(Path(inputs["base_model"])),
    )
    longest = request.longest or config.length_limit(shape.context_length)
    device = Device("cuda", "bfloat16", 0)
    least, whole = (estimate_bytes(shape, config, device, longest, recompute) for recompute in (True, False))
    wanted = least if config.gradient_checkpointing else whole
    return Need("Training", gpus, int(least), TORCH_BYTES + int(wanted * _HEADROOM), is_worker=True)


def endpoint_need(
    label: Label, bundle: Bundle, checkpoint: Checkpoint, cards: list[Gpu], *, engine_uses_gpu: bool
) -> Need | None:
    """None if all of it runs on the CPU. The bundle's folders must be absolute."""
    stays = not label.is_throwaway
    job = label.submission if stays else f"The {label.role} copy of {label.submission}"
    if not engine_uses_gpu:
        size = reward_bytes(bundle)
        return Need(job, 1, size, size, stays=stays) if size else None
    if bundle.gpus > len(cards):
        raise InputError(
            f"The serving profile has `gpus: {bundle.gpus}`, but this machine has {len(cards)}. Lower it."
        )
    footprint = Footprint.of(bundle, checkpoint, window_for(bundle.generation, checkpoint.context_length))
    wanted = footprint.wanted_bytes(max(card.total_bytes for card in cards))
    return Need(job, bundle.gpus, footprint.least_bytes, wanted, stays=stays)

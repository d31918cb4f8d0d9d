"""Shares this machine's GPUs between its jobs.

Each job claims the memory that it needs, and a card runs one worker at a time. A claim is a file whose lock the
job's process inherits, so the claim is released when that process ends, however it ends.
"""

import fcntl
import json
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock

from modelyard.backends.interfaces import Label, WorkRequest
from modelyard.checkpoints.config import Checkpoint
from modelyard.core.errors import InputError
from modelyard.core.hardware import SHARE_VARIABLE, VISIBLE_VARIABLE, Gpu, visible_gpus
from modelyard.core.home import shared_folder
from modelyard.serving.config import Bundle, window_for
from modelyard.serving.engines.sizing import TORCH_BYTES, Footprint, reward_bytes
from modelyard.training.config import TrainTask
from modelyard.training.plan import Device, ModelShape, estimate_bytes, least_bytes

_USABLE_SHARE = 0.95  # of a card; the driver keeps some
_HEADROOM = 1.3  # training recomputes activations once its estimate passes 80% of its memory
_GATE_BYTES = 5_000_000_000  # torch and vLLM side by side


@dataclass(frozen=True)
class Need:
    """The GPUs and memory that a job asks for. The sizes are for each of its GPUs."""

    job: str
    gpus: int
    least_bytes: int
    wanted_bytes: int
    is_worker: bool = False
    stays: bool = False
    """Whether the job runs until someone stops it, so that other jobs should not wait for its memory."""


@dataclass(frozen=True)
class Claim:
    environment: Mapping[str, str] = field(default_factory=dict)
    descriptors: Sequence[int] = ()


ON_THE_CPU = Claim({VISIBLE_VARIABLE: ""})


@dataclass(frozen=True)
class _Share:
    job: str
    size: int
    is_worker: bool
    stays: bool


@dataclass(frozen=True)
class _Card:
    gpu: Gpu
    shares: list[_Share]

    @property
    def room_now(self) -> int:
        """The bytes that are neither claimed nor in use. Other users' jobs make no claims, but count as memory in
        use."""
        unclaimed = int(self.gpu.total_bytes * _USABLE_SHARE) - sum(share.size for share in self.shares)
        return min(unclaimed, self.gpu.total_bytes - self.gpu.used_bytes)

    @property
    def room_later(self) -> int:
        """The bytes that will be unclaimed once the workers and the throwaway endpoints have ended."""
        return int(self.gpu.total_bytes * _USABLE_SHARE) - sum(
            share.size for share in self.shares if share.stays
        )

    def takes(self, need: Need, size: int) -> bool:
        """Whether the job should start here now, when `size` is the most that it could get by waiting."""
        if not self.gpu.total_bytes:  # a MIG slice is given out whole
            return not self.shares
        if need.is_worker and any(share.is_worker for share in self.shares):
            return False
        is_settled = all(share.stays for share in self.shares) and self.room_later >= size
        return self.room_now >= (min(size, need.least_bytes) if is_settled else size)


@contextmanager
def claim_gpus(need: Need, waiting: Callable[[], None]) -> Iterator[Claim]:
    """Wait for room on `need.gpus` cards, or on all if the machine has fewer. Start the job within the block."""
    while gpus := visible_gpus():
        with ExitStack() as files:
            with FileLock(shared_folder("gpus") / "claiming"):
                cards, size = _choose(need, [_Card(gpu, _shares_of(gpu)) for gpu in gpus])
                share = _Share(need.job, size, need.is_worker, need.stays)
                descriptors = [files.enter_context(_held(card.gpu, share)) for card in cards]
            if cards:
                environment = {
                    VISIBLE_VARIABLE: ",".join(card.gpu.index for card in cards),
                    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
                    SHARE_VARIABLE: str(size),
                }
                yield Claim(environment, descriptors)
                return
        waiting()
        time.sleep(1)
    yield Claim()


def _choose(need: Need, cards: list[_Card]) -> tuple[list[_Card], int]:
    """The emptiest cards that have room for the job, and its share of each. The list is empty if it must wait."""
    count = min(need.gpus, len(cards))
    tightest = sorted(cards, key=lambda card: card.room_later)[-count]
    # A worker that is too large for an empty card is started, since it can say which setting would help.
    if tightest.gpu.total_bytes and tightest.room_later < need.least_bytes:
        staying = sorted(share.job for share in tightest.shares if share.stays)
        if staying or not need.is_worker:
            raise InputError(_no_room(need, tightest, staying))
    size = min(need.wanted_bytes, tightest.room_later)
    available = sorted((card for card in cards if card.takes(need, size)), key=lambda card: -card.room_now)
    if len(available) < count:
        return [], 0
    return available[:count], max(0, min(size, available[count - 1].room_now))


def _no_room(need: Need, card: _Card, staying: list[str]) -> str:
    lack = (
        f"{need.job} needs {need.least_bytes / 1e9:.1f} GB of GPU memory, and the {card.gpu.name} has "
        f"{card.room_later / 1e9:.1f} GB"
    )
    if staying:
        return f"{lack} left beside {', '.join(staying)}. Tear one down, or choose a smaller `quantization`."
    return f"{lack}. Choose a smaller `quantization`, or set the serving profile's `gpus`: more, or 0 for the CPU."


def _shares_of(gpu: Gpu) -> list[_Share]:
    """The claims on a GPU. Those whose jobs have ended are removed."""
    shares = []
    for path in shared_folder("gpus").glob(f"{gpu.uuid}.*.json"):
        with path.open() as file:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
                continue
            shares.append(_Share(**json.load(file)))
    return shares


@contextmanager
def _held(gpu: Gpu, share: _Share) -> Iterator[int]:
    with (shared_folder("gpus") / f"{gpu.uuid}.{uuid.uuid4().hex}.json").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(json.dumps(asdict(share)), file=file, flush=True)
        yield file.fileno()


# Estimating the GPU memory that a worker or an endpoint needs.


def worker_need(request: WorkRequest, inputs: Mapping[str, str], gpus: int) -> Need:
    if request.kind == "convert":
        # The gate uses float32 if that takes under half of its share, and can get by with one layer at a time.
        weights = sum(path.stat().st_size for path in Path(inputs["base_model"]).iterdir())
        return Need("The conversion", gpus, TORCH_BYTES, _GATE_BYTES + 4 * weights // gpus, is_worker=True)
    config, shape = (
        TrainTask.model_validate(request.task).training,
        ModelShape.read(Path(inputs["base_model"])),
    )
    longest = request.longest or config.length_limit(shape.context_length)
    device = Device("cuda", "bfloat16", 0, max(gpus, config.processes or 1))
    shape = shape.measured(Path(inputs["base_model"]), config, device, longest)
    least = least_bytes(shape, config, device, longest, recompute=True)
    wanted = estimate_bytes(
        shape, config, device, longest, bool(config.gradient_checkpointing), bool(config.shard)
    )
    return Need("Training", gpus, int(least), TORCH_BYTES + int(wanted * _HEADROOM), is_worker=True)


def endpoint_need(
    label: Label, bundle: Bundle, checkpoint: Checkpoint, cards: list[Gpu], *, engine_uses_gpu: bool
) -> Need | None:
    """The GPU memory that an endpoint needs, or None if it runs on the CPU. The bundle's folders must be absolute."""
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

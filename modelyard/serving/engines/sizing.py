"""How much memory an endpoint takes, and whether its engine can use the machine's GPUs."""

import math
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from modelyard.checkpoints.config import Checkpoint, EngineName, Programs, cache_bytes_per_token
from modelyard.checkpoints.files import read_json
from modelyard.core.errors import InputError
from modelyard.core.hardware import claimed_bytes, expected_gpus, usable_memory, visible_gpus
from modelyard.serving.config import MAX_REPLIES, Bundle, GenerationConfig, window_for
from modelyard.serving.engines.interface import Capacity

TORCH_BYTES = 1_500_000_000
"""The GPU memory that torch uses besides the weights: its CUDA context, and the activations of a batch."""
_RUNTIME_BYTES = {
    "llama.cpp": 1_000_000_000,
    "transformers": TORCH_BYTES,
    "vllm": 3_000_000_000,
    "onnxruntime": 0,
}
_VLLM_SLOTS = 128
_STATE_BYTES = 2**31  # the recurrent states of all slots, unless `slots` is set
_MOST_SLOTS = 256  # llama.cpp's limit; the settings allow more, because vLLM takes more
_TOKENS_PER_SLOT = 1024
_CACHE_SHARE = 0.25  # of the main memory that the weights leave
_SMALL_CACHE_BYTES = 2**27
_GPU_CACHE_SHARE = 0.1  # of a card: with it, three endpoints of 8B weights at 16 bits fit on 80 GB
# Of the main memory that the weights leave. It is small because other models are served beside this one.
_WINDOW_SHARE = 0.1
_USABLE_CARD_SHARE = 0.7  # the least of a card that vLLM is told to use
_LONGEST_ON_TRANSFORMERS = 16_384  # it reads a prompt in one pass, which takes far more memory than the cache

# The fields of config.json whose product is the size of one layer's recurrent state.
_STATE_SHAPES = (
    ("linear_num_value_heads", "linear_value_head_dim", "linear_key_head_dim"),  # Qwen3.5
    ("mamba_n_heads", "mamba_d_head", "mamba_d_state"),  # Granite 4.0-H, Falcon-H1
    ("mamba_num_heads", "mamba_head_dim", "ssm_state_size"),  # Nemotron-H
    ("mamba_expand", "hidden_size", "mamba_d_state"),  # Jamba
    ("conv_L_cache", "hidden_size"),  # LFM2
)

_WHEEL_DEVICES = """
import xllamacpp
for device in xllamacpp.get_device_info():
    if "GPU" in device["type"].name:
        print(device["name"])
"""
_VLLM_DEVICES = """
import importlib.metadata, torch
importlib.metadata.version("vllm")
print(torch.cuda.device_count() if torch.cuda.is_available() else "")
"""


# Memory, and the size of the key-value cache that fits in it


@dataclass(frozen=True)
class Footprint:
    """The parts of an endpoint's memory use. Sizes in bytes are per GPU."""

    slots: int
    window: int
    gpus: int
    weight_bytes: int
    token_bytes: int
    other_bytes: int
    """The engine's working memory, and the reward model."""
    state_bytes: int
    """The state of a model's recurrent layers, for all slots. It does not grow with a chat's length."""
    slots_are_set: bool
    wanted_window: int
    """The window if memory allows: the model's context, unless every spec sets `max_input_tokens`."""
    engines: int = 1
    """How many engines run at once. To load a new adapter, llama.cpp must start a second one beside the first."""

    @classmethod
    def of(cls, bundle: Bundle, checkpoint: Checkpoint, window: int) -> "Footprint":
        gpus, is_vllm = max(1, bundle.gpus), checkpoint.engine == "vllm"
        context = checkpoint.context_length
        if checkpoint.engine == "transformers":
            context = min(context, _LONGEST_ON_TRANSFORMERS)
        is_limited = all(each.generation.max_input_tokens for each in bundle.members or [bundle])
        # vLLM will not start with more slots than its cache has recurrent states.
        state = _recurrent_state_bytes(Path(bundle.checkpoint)) // gpus
        if is_vllm:
            slots = bundle.slots or max(1, min(_VLLM_SLOTS, _STATE_BYTES // max(1, state)))
        else:
            slots = min(bundle.slots or MAX_REPLIES, _MOST_SLOTS)
        return cls(
            slots=slots,
            state_bytes=slots * state,
            window=window,
            gpus=gpus,
            weight_bytes=checkpoint.size_bytes // gpus,
            token_bytes=cache_bytes_per_token(Path(bundle.checkpoint), gpus),
            other_bytes=_RUNTIME_BYTES[checkpoint.engine] + sum(map(reward_bytes, [bundle, *bundle.members])),
            slots_are_set=bundle.slots is not None,
            wanted_window=window if is_limited else context,
            engines=2 if bundle.members and not is_vllm else 1,
        )

    @property
    def least_bytes(self) -> int:
        """The GPU memory with which one whole window fits."""
        return self._bytes_with(self.window)

    def wanted_bytes(self, card_bytes: int) -> int:
        """The GPU memory for a typical chat in every slot. Unless `slots` is set, the cache gets a capped share."""
        tokens, modest = self.slots * _TOKENS_PER_SLOT, int(card_bytes * _GPU_CACHE_SHARE) // self.token_bytes
        if not self.slots_are_set:
            tokens = min(tokens, modest)
        return self._bytes_with(max(self.window, tokens, min(self.wanted_window, modest)))

    def affordable_window(self) -> int:
        """The tokens of one chat that fit in this process's claim on a GPU, or in a share of the memory."""
        if (claimed := claimed_bytes() or 0) >= self.least_bytes:
            return (claimed - self._bytes_with(0)) // self.engines // self.token_bytes
        cache_bytes = (usable_memory() - self.weight_bytes * self.gpus) * _WINDOW_SHARE
        if not claimed and expected_gpus():  # as in a pod, which has its cards to itself
            card_bytes = min((gpu.total_bytes for gpu in visible_gpus()), default=0)
            spare = (card_bytes * _USABLE_CARD_SHARE - self._bytes_with(0)) / self.engines
            cache_bytes = min(spare, card_bytes * _GPU_CACHE_SHARE)
        return int(cache_bytes) // self.token_bytes

    def capacity(self) -> Capacity:
        """What fits in the GPU memory that was claimed for this process, or else in main memory."""
        # A claim that is too small for the model was made only for the reward model.
        if (claimed := claimed_bytes() or 0) >= self.least_bytes:
            cache_bytes = (claimed - self._bytes_with(0)) // self.engines
        else:
            cache_bytes = int((usable_memory() - self.weight_bytes * self.gpus) * _CACHE_SHARE)
            # The whole cache is allocated at startup, so a small model gets a small cache.
            if not self.slots_are_set:
                cache_bytes = min(cache_bytes, max(self.weight_bytes, _SMALL_CACHE_BYTES))
        tokens = min(self.slots * _TOKENS_PER_SLOT, cache_bytes // self.token_bytes)
        return Capacity(self.slots, max(self.window, tokens))

    def _bytes_with(self, tokens: int) -> int:
        return self.engines * (
            self.weight_bytes + self.other_bytes + self.state_bytes + tokens * self.token_bytes
        )


def _recurrent_state_bytes(folder: Path) -> int:
    """One chat's recurrent state in float32. Every layer counts, since vLLM gives all layers blocks of one size."""
    config = read_json(path) if (path := folder / "config.json").exists() else {}
    config = config.get("text_config") or config
    values = max(math.prod(config.get(name) or 0 for name in shape) for shape in _STATE_SHAPES)
    # An eighth is added for the short convolution that goes before the recurrence.
    return int(4.5 * values * config.get("num_hidden_layers", 0))


def served_window(generation: GenerationConfig, bundle: Bundle, checkpoint: Checkpoint) -> int:
    """The most tokens of a prompt and its reply, for a model with these settings on the bundle's engine."""
    least = window_for(generation, checkpoint.context_length)
    if generation.max_input_tokens:
        return least
    footprint = Footprint.of(bundle, checkpoint, least)
    return max(least, min(footprint.wanted_window, footprint.affordable_window()))


def reward_bytes(bundle: Bundle) -> int:
    if not bundle.reward_model:
        return 0
    files = (path for path in Path(bundle.reward_model).iterdir() if path.suffix in (".safetensors", ".bin"))
    return TORCH_BYTES + sum(path.stat().st_size for path in files)


# Whether an engine can use this machine's GPUs


def unused_gpu(engine: EngineName, programs: Programs) -> str | None:
    """A warning that says what to do, if there is a GPU that this engine cannot use.

    Raises if the engine is not installed.
    """
    program = {"llama.cpp": programs.find_llama_server, "vllm": programs.find_vllm}.get(engine, str)()
    if engine == "onnxruntime":
        return None  # a classifier takes milliseconds on a CPU
    if engine == "transformers" or not (gpus := expected_gpus()):
        return None  # the transformers engine itself refuses to start if torch cannot see a GPU
    if engine == "vllm":
        if _output_of(str(program), "-I", "-c", _VLLM_DEVICES):
            return None
        return (
            f"The torch of {program} sees no GPU, although {gpus}. Install a vLLM that is built for this driver, "
            "and name its Python in serving.vllm_python."
        )
    if _llama_cpp_has_gpu(program):
        return None
    return (
        f"llama.cpp serves on the CPU, although {gpus}: {program or 'the built-in one'} finds no GPU that it is "
        "built for. Set serving.llama_server to a `llama-server` that is built for CUDA, or give the spec "
        "`engine: vllm`. To stay on the CPU, set `gpus: 0` in the serving profile."
    )


def _llama_cpp_has_gpu(program: str | None) -> bool:
    if program is None:
        return bool(_output_of(sys.executable, "-P", "-c", _WHEEL_DEVICES))
    # Lines such as "  CUDA0: NVIDIA H100 (81079 MiB, 80551 MiB free)". A BLAS library is listed with 0 MiB.
    lines = _output_of(program, "--list-devices").splitlines()
    return any(line.endswith("MiB free)") and "(0 MiB" not in line for line in lines)


def _output_of(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2] or f"exit code {result.returncode}"
        raise InputError(f"{command[0]} cannot run the engine ({reason}). Check `serving` in the settings.")
    return result.stdout.strip()

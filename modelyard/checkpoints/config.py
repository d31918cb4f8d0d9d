"""What is known about a checkpoint without loading it.

That is the spec's settings for it, its description, the programs and the hardware that run it, and the gate's
report.
"""

import json
import os
import shutil
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field

from modelyard.checkpoints.files import WeightFormat
from modelyard.core.errors import InputError
from modelyard.core.formats import Stored
from modelyard.core.hardware import visible_gpus
from modelyard.core.schema import Section

Profile = Literal["none", "q8", "q5", "q4", "iq4"]
Quantization = Literal["none", "q8", "q5", "q4", "iq4", "auto"]
Precision = Literal["bfloat16", "float16", "float32"]
EngineName = Literal["llama.cpp", "transformers", "vllm", "onnxruntime"]
Engine = Literal["auto", "llama.cpp", "transformers", "vllm"]

CHECKPOINT_FILE = "checkpoint.json"
Head = Literal["causal_lm", "sequence_classification", "other"]
ONLY_WITH_VISION = ("mistral3", "idefics3", "smolvlm", "qwen3_vl", "qwen3_vl_moe")
"""Architectures that generate text, but that transformers loads only with their vision tower."""

# A container image sets these to its own programs, so that a profile only has to name the image.
VLLM_VARIABLE = "MODELYARD_VLLM_PYTHON"
LLAMA_VARIABLE = "MODELYARD_LLAMA_SERVER"

_Argument = Annotated[str, Field(coerce_numbers_to_str=True)]

_ANY_HARDWARE = "any"
_MIN_FP8_CAPABILITY = 89

_DEFAULT_CACHE_BYTES_PER_TOKEN = 2**17  # assumed where config.json does not give the model's sizes


class GateLimits(Section):
    """How much a checkpoint may differ from the unquantized model and still be deployed."""

    max_kl_divergence: float = Field(0.1, ge=0)
    """The largest mean KL divergence of the next-token distribution, in nats."""
    min_top_token_agreement: float = Field(0.8, ge=0, le=1)
    """The smallest share of positions at which both models rank the same token first."""
    max_size_gb: float | None = Field(None, gt=0)
    """The largest size of the weights, in units of 10^9 bytes. Leave out for no limit."""
    tokens: int = Field(256, ge=32, le=65536)
    """How many next-token predictions to compare, if the text has that many. More give a less noisy result."""


# Descriptions of a model and of a checkpoint.


class ModelInfo(Section):
    """What a model's folder holds."""

    architecture: str
    """The `model_type` of its config.json, or a GGUF file's architecture."""
    head: Head
    parameters: int
    """The number of weights. For pickles, which are not opened, it is estimated from their size."""
    context_length: int
    weight_format: WeightFormat
    size_bytes: int
    remote_code: bool = False
    """Whether loading it runs the code in its folder."""
    quantized: bool = False
    """Whether its weights are already quantized."""
    is_encoder: bool = False
    """Whether it is a text encoder, such as BERT, which is fine-tuned as a classifier."""
    with_tower: bool = False
    """Whether it is loaded with its vision tower even where transformers could leave that out."""

    @property
    def text_length(self) -> int:
        """The most tokens that an encoder reads. RoBERTa and its kin never use their first two positions."""
        return self.context_length - 2

    @property
    def auto_class(self) -> str:
        """The name of the class in transformers that loads it to generate text."""
        has_tower = self.with_tower or self.architecture in ONLY_WITH_VISION
        return "AutoModelForImageTextToText" if has_tower else "AutoModelForCausalLM"


class Checkpoint(Stored):
    """The contents of checkpoint.json: what an engine needs to know to start."""

    engine: EngineName
    weights: str
    """The GGUF or ONNX file's name, or "." for the safetensors in this folder."""
    architecture: str
    """The `model_type` of its config.json, such as "llama"."""
    profile: Profile
    """The quantization that modelyard applied. It is "none" for a model that was already quantized."""
    context_length: int
    size_bytes: int
    """The size of the weight files, with those of its `base`."""
    base: str | None = None
    """If `weights` is an unmerged adapter, the artifact key of the checkpoint that it is served on."""
    sees: bool = False
    """Whether it takes pictures. For llama.cpp, its vision tower is in a projector file beside `weights`."""

    @property
    def is_classifier(self) -> bool:
        return self.engine == "onnxruntime"


# Engines that are installed separately from modelyard.


def _refuse_relative_path(program: str) -> str:
    if not program or ("/" in program and not program.startswith(("/", "~"))):
        raise ValueError("give the program's whole path, which starts with / or ~.")
    return program


_Program = Annotated[str, AfterValidator(_refuse_relative_path)]


class VllmProgram(Section):
    vllm_python: _Program | None = None
    """The Python of an environment that has vLLM. A profile that leaves it out uses the one under `serving`."""
    vllm_arguments: list[_Argument] | None = None
    """More arguments for `vllm serve`, such as `[--enforce-eager]`. They come last, so they override modelyard's."""

    @classmethod
    def first_of(cls, *places: "VllmProgram") -> Self:
        """Merge these settings, taking each field from the first one that sets it."""
        given = [place.model_dump(exclude_none=True) for place in reversed(places)]
        merged = {name: value for fields in given for name, value in fields.items()}
        return cls.model_validate(merged, extra="ignore")

    def find_vllm(self) -> str:
        if named := self.vllm_python or os.environ.get(VLLM_VARIABLE):
            return _program_path(named, "vllm_python")
        if find_spec("vllm"):
            return sys.executable
        raise InputError(
            "vLLM needs an environment of its own. Run `python3 -m venv ~/vllm && ~/vllm/bin/pip install vllm`, "
            "and set `serving.vllm_python: ~/vllm/bin/python` in the settings."
        )


class Programs(VllmProgram):
    llama_server: _Program | None = None
    """A `llama-server` to run in place of the built-in llama.cpp, such as one that is built for CUDA."""

    def find_llama_server(self) -> str | None:
        named = self.llama_server or os.environ.get(LLAMA_VARIABLE)
        return _program_path(named, "llama_server") if named else None


def _program_path(program: str, setting: str) -> str:
    if path := shutil.which(Path(program).expanduser()):
        return str(path)
    raise InputError(f"{setting}: {program} is not a program on this machine. Correct it in the settings.")


# The target hardware, which is part of a checkpoint's key, and the memory that the KV cache takes on it.


def target_hardware(engine: Engine | EngineName) -> str:
    """The hardware to convert for.

    For vLLM it is this machine's oldest GPU, such as "sm90", or "cuda" if none is known. For the other engines it
    is "any".
    """
    if engine != "vllm":
        return _ANY_HARDWARE
    oldest = min((gpu.capability for gpu in visible_gpus()), default=0)
    return f"sm{oldest}" if oldest else "cuda"


def has_fp8(hardware: str) -> bool:
    capability = hardware.removeprefix("sm")
    return capability.isdigit() and int(capability) >= _MIN_FP8_CAPABILITY


def cache_bytes_per_token(folder: Path, gpus: int = 1) -> int:
    """The size of one token's keys and values at 16 bits, on each GPU. A GPU holds at least one whole head."""
    with suppress(OSError, ValueError, KeyError, TypeError, ZeroDivisionError):
        config = json.loads((folder / "config.json").read_bytes())
        config = config.get("text_config") or config
        layers = config.get("num_hidden_layers") or config["n_layer"]
        heads = config.get("num_attention_heads") or config["n_head"]
        head_size = config.get("head_dim") or (config.get("hidden_size") or config["n_embd"]) // heads
        key_heads = max(1, (config.get("num_key_value_heads") or heads) / gpus)
        return max(1, int(4 * layers * key_heads * head_size))
    return _DEFAULT_CACHE_BYTES_PER_TOKEN // gpus


# The gate's measurements and its verdict.


class Measurement(Section):
    """How one profile, run by its engine, compares with the unquantized model."""

    profile: Profile
    size_bytes: int
    kl_divergence: float | None = None
    """Mean over positions, in nats: for a model that sees, the worse of those with and without pictures. None
    where there is no unquantized model to compare with."""
    top_token_agreement: float | None = None
    tokens: int = 0
    wrong_text: str | None = None
    """Describes the first token that the engine decodes differently from the tokenizer, if there is one."""

    def is_too_big(self, limits: GateLimits) -> bool:
        return limits.max_size_gb is not None and self.size_bytes > limits.max_size_gb * 1e9

    def faults(self, limits: GateLimits) -> list[str]:
        """The reasons why this profile fails the gate, if there are any."""
        faults = [self.wrong_text] if self.wrong_text else []
        if self.kl_divergence is not None and self.kl_divergence > limits.max_kl_divergence:
            faults.append(f"gate.max_kl_divergence is {limits.max_kl_divergence:g}")
        if self.top_token_agreement is not None and self.top_token_agreement < limits.min_top_token_agreement:
            faults.append(f"gate.min_top_token_agreement is {limits.min_top_token_agreement:g}")
        if self.is_too_big(limits):
            faults.append(f"gate.max_size_gb is {limits.max_size_gb:g}")
        return faults

    def figures(self) -> str:
        size = (
            f"{self.size_bytes / 1e9:.2f} GB" if self.size_bytes >= 1e9 else f"{self.size_bytes / 1e6:.1f} MB"
        )
        if self.kl_divergence is None:
            return f"{size}, with no unquantized model to compare with"
        agreement = f"top-token agreement {self.top_token_agreement:.1%}"
        return f"KL divergence {self.kl_divergence:.3g}, {agreement}, {size}"


class GateReport(Measurement):
    """The stored checkpoint's measurement, with the verdict."""

    passed: bool
    message: str
    text: str
    """What the models were compared on."""
    others: list[Measurement]
    """The other profiles that were tried."""

    @property
    def differs_unquantized(self) -> bool:
        """Whether it was refused because of its engine, which no other profile would mend."""
        return not self.passed and _differs_unquantized([self, *self.others])


def _differs_unquantized(tried: list[Measurement]) -> bool:
    return any(trial.profile == "none" and trial.faults(GateLimits()) for trial in tried)


def judge(kept: Measurement, others: list[Measurement], limits: GateLimits, text: str) -> GateReport:
    """Give the gate's verdict on the profile that was kept. A refusal says what to try instead."""
    faults = kept.faults(limits)
    message = f"Profile {kept.profile} passed the gate: {kept.figures()}."
    if faults:
        message = (
            f"Profile {kept.profile} was refused by the gate: {kept.figures()}, but {' and '.join(faults)}. "
            + _advice([kept, *others], limits)
        )
    return GateReport(**kept.model_dump(), passed=not faults, message=message, text=text, others=others)


def _advice(tried: list[Measurement], limits: GateLimits) -> str:
    if tried[0].wrong_text:
        return (
            "Its replies would be garbled at any profile. Set `engine: transformers`, and please report it."
        )
    if passing := next((trial for trial in tried if not trial.faults(limits)), None):
        return f"Use `quantization: {passing.profile}`, which passes: {passing.figures()}."
    if _differs_unquantized(tried):
        return (
            "The model differs even unquantized, so the conversion is at fault and not the rounding. "
            "Try another `engine`, such as transformers, and please report it."
        )
    rest = "".join(f" {trial.profile}: {trial.figures()}." for trial in tried[1:])
    return f"No profile meets all limits, so loosen them or use another model.{rest}"

"""What a model's folder holds, and what a checkpoint says about itself so that an engine can start."""

from typing import Literal

from modelyard.checkpoints.config import EngineName, Profile
from modelyard.checkpoints.files import WeightFormat
from modelyard.core.formats import Stored
from modelyard.core.schema import Section

CHECKPOINT_FILE = "checkpoint.json"
Head = Literal["causal_lm", "sequence_classification", "other"]
ONLY_WITH_VISION = ("mistral3",)
"""Architectures that generate text, but that transformers loads only with their vision tower."""


class ModelInfo(Section):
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
    """Whether it came quantized."""

    @property
    def auto_class(self) -> str:
        """The name of the class in transformers that loads it to generate text."""
        return (
            "AutoModelForImageTextToText" if self.architecture in ONLY_WITH_VISION else "AutoModelForCausalLM"
        )


class Checkpoint(Stored):
    engine: EngineName
    weights: str
    """The GGUF file's name, or "." for the safetensors in this folder."""
    architecture: str
    """The `model_type` of its config.json, such as "llama"."""
    profile: Profile
    """The quantization that modelyard applied: "none" for a model that came quantized."""
    context_length: int
    size_bytes: int
    """The size of the weight files, with those of its `base`."""
    base: str | None = None
    """If `weights` is an unmerged adapter, the artifact key of the checkpoint that it is served on."""

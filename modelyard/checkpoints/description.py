"""What a checkpoint folder says about itself: all that an endpoint needs to start its engine."""

from modelyard.checkpoints.config import EngineName, Profile
from modelyard.core.formats import Stored

CHECKPOINT_FILE = "checkpoint.json"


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

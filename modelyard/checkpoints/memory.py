"""Estimates what the gate needs, so that nobody trains a model that it could not check."""

from modelyard.checkpoints.config import Engine, Quantization
from modelyard.checkpoints.description import ModelInfo
from modelyard.checkpoints.families import FAMILIES
from modelyard.core.errors import InputError

_RUNTIME_BYTES = 1e9
_QLORA_BYTES = 0.75  # per parameter: 4 bits and their scales, with the embeddings left in 16
_GGUF_BYTES = {"none": 2.0, "q8": 1.07, "q5": 0.75, "q4": 0.65, "iq4": 0.65, "auto": 0.65}


def least_bytes(info: ModelInfo, quantization: Quantization, engine: Engine, *, qlora: bool) -> float:
    """The memory in which the gate can run. It holds the reference and the checkpoint one after the other."""
    reference = info.parameters * _QLORA_BYTES if qlora else info.size_bytes
    as_gguf = engine in ("auto", "llama.cpp") and info.architecture in FAMILIES
    checkpoint = info.parameters * _GGUF_BYTES[quantization] if as_gguf else info.size_bytes
    return _RUNTIME_BYTES + max(reference, checkpoint)


def check_memory(
    info: ModelInfo, quantization: Quantization, engine: Engine, *, qlora: bool, memory: int
) -> None:
    needed = least_bytes(info, quantization, engine, qlora=qlora)
    if needed <= memory:
        return
    fix = "Choose a smaller base_model, or compute with more memory."
    if least_bytes(info, "iq4", engine, qlora=qlora) <= memory:
        fix = "It would fit with `quantization: iq4`."
    raise InputError(
        f"After training, the gate would need about {needed / 1e9:.1f} GB to check this model of "
        f"{info.parameters / 1e9:.2g} billion parameters, but this machine has {memory / 1e9:.1f} GB. {fix}"
    )

"""compressed-tensors checkpoints for vLLM.

They are made with that format's own library. llm-compressor calls the same one, but its releases cap
transformers below the version that training needs, so the two cannot be installed together.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from modelyard.checkpoints.config import Profile
from modelyard.checkpoints.description import ModelInfo
from modelyard.checkpoints.hardware import has_fp8
from modelyard.core.errors import InputError

_KEPT_EXACT = ("lm_head", "gate", "router", "shared_expert_gate")


def is_installed() -> bool:
    return find_spec("compressed_tensors") is not None


def scheme_for(profile: Profile, hardware: str) -> str:
    """The compressed-tensors scheme of a profile. None of them needs calibration data."""
    if profile == "q5":
        raise InputError("vLLM has no 5-bit format. Set `quantization` to q8, q4, none or auto.")
    if profile == "iq4":
        raise InputError("iq4 is llama.cpp's format. For vLLM, set `quantization` to q8, q4, none or auto.")
    if not is_installed():
        raise InputError(
            f"`quantization: {profile}` with `engine: vllm` needs compressed-tensors. "
            "Install it with `pip install 'modelyard[compress]'`, or set `quantization: none`."
        )
    if profile == "q4":
        return "W4A16"
    return "FP8_DYNAMIC" if has_fp8(hardware) else "W8A16"


def compress(folder: Path, info: ModelInfo, scheme: str, destination: Path) -> None:
    import torch
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme

    from modelyard.checkpoints.loading import load_model

    model = load_model(folder, info, exact=False).cpu()
    preset = preset_name_to_scheme(scheme, ["Linear"])
    group = (preset.weights and preset.weights.group_size) or 1
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    kept = [
        name
        for name, layer in layers.items()
        if name.rpartition(".")[2] in _KEPT_EXACT or layer.in_features % group
    ]
    # transformers stacks experts into one tensor, which vLLM would expect to be compressed like the rest.
    if len(kept) == len(layers) or any(".experts." in name for name, _ in model.named_parameters()):
        raise InputError(
            f"The layers of this {info.architecture} cannot be compressed to {scheme} for vLLM. "
            "Set `quantization: none`, or give a `base_model` that comes quantized."
        )
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": preset}, ignore=kept))
    for name in layers.keys() - kept:
        _set_scale(layers[name], preset.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(destination)
    compressor.update_config(str(destination))


def _set_scale(layer: Any, arguments: Any) -> None:
    """Set a layer's scales from the range of each row, or of each group within a row."""
    from compressed_tensors.quantization.utils import calculate_qparams

    groups = layer.weight.detach().unflatten(1, (layer.weight_scale.shape[1], -1))
    scale, _ = calculate_qparams(groups.amin(dim=2), groups.amax(dim=2), arguments)
    layer.weight_scale.data.copy_(scale)

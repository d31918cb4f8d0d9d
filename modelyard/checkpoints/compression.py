"""compressed-tensors checkpoints for vLLM, made by llm-compressor."""

from importlib.util import find_spec
from pathlib import Path

from modelyard.checkpoints.config import Profile
from modelyard.checkpoints.hardware import has_fp8
from modelyard.checkpoints.inspection import ModelInfo
from modelyard.errors import InputError

_KEPT_EXACT = ["lm_head", r"re:.*\.(gate|router)$"]


def is_installed() -> bool:
    return find_spec("llmcompressor") is not None


def scheme_for(profile: Profile, hardware: str) -> str:
    """All of these round the weights as they are, and need no calibration data."""
    if profile == "q5":
        raise InputError("vLLM has no 5-bit format. Set `quantization` to q8, q4, none or auto.")
    if not is_installed():
        raise InputError(
            f"`quantization: {profile}` with `engine: vllm` needs llm-compressor. "
            "Install it with `pip install 'modelyard[compress]'`, or set `quantization: none`."
        )
    if profile == "q4":
        return "W4A16"
    return "FP8_DYNAMIC" if has_fp8(hardware) else "W8A16"


def compress(folder: Path, info: ModelInfo, scheme: str, destination: Path) -> None:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    from modelyard.checkpoints.loading import load_model

    model = load_model(folder, info, exact=False)
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=_KEPT_EXACT)
    oneshot(model=model, recipe=recipe, trust_remote_code_model=info.remote_code)
    model.save_pretrained(destination, save_compressed=True)

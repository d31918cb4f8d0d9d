"""Describes a model or an adapter from its headers, and checks that it can be used and that the gate fits in
memory.

It does not import torch, so these checks are quick.
"""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from modelyard.chat.classifier import CLASSIFIER_FILE
from modelyard.chat.vocabulary import sees
from modelyard.checkpoints.config import ONLY_WITH_VISION, Engine, Head, ModelInfo, Quantization
from modelyard.checkpoints.families import FAMILIES
from modelyard.checkpoints.files import check_pickle, read_json, weight_files
from modelyard.checkpoints.merging import NeedsPeftError, merge
from modelyard.checkpoints.tensors import Weights, read_safetensors
from modelyard.core.errors import InputError
from modelyard.core.schema import Section, Trust

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_FALLBACK_CONTEXT = 2048
_DEFAULT_CONTEXTS = {"gemma3": 131072}  # its published configurations leave it out
_UNMERGEABLE_OPTIONS = ("num_virtual_tokens", "alora_invocation_tokens", "layer_replication", "arrow_config")

_RUNTIME_BYTES = 1e9
_GGUF_BYTES = {"none": 2.0, "q8": 1.07, "q5": 0.75, "q4": 0.65, "iq4": 0.65, "auto": 0.65}


class AdapterInfo(Section):
    method: str
    """peft's name for it, such as "LORA"."""
    rank: int | None
    size_bytes: int


def inspect_model(folder: Path, trust: Trust) -> ModelInfo:
    """Describe a model. Bad shards are refused, as are pickles and remote code that `trust` forbids."""
    weight_format, files = weight_files(folder, trust)
    size = sum(path.stat().st_size for path in files)
    if weight_format == "gguf":
        from modelyard.checkpoints.vocabulary import read_config

        config = read_config(files)
        return ModelInfo(
            architecture=config["model_type"],
            head="causal_lm",
            parameters=config["parameters"],
            context_length=config.get("max_position_embeddings", _FALLBACK_CONTEXT),
            weight_format="gguf",
            size_bytes=size,
            quantized=True,
        )
    config = _read_config(folder)
    remote_code = _runs_remote_code(folder, config, trust)
    if weight_format == "safetensors":
        parameters = sum(math.prod(tensor.shape) for tensor in _indexed_weights(folder, files).values())
    else:
        parameters = size // (2 if "16" in str(config.get("dtype") or config.get("torch_dtype")) else 4)
    text = config.get("text_config") or config
    unstated = _DEFAULT_CONTEXTS.get(config["model_type"], _FALLBACK_CONTEXT)
    return ModelInfo(
        architecture=config["model_type"],
        head=_head(config),
        parameters=parameters,
        context_length=next((text[key] for key in _CONTEXT_KEYS if text.get(key)), unstated),
        weight_format=weight_format,
        size_bytes=size,
        remote_code=remote_code,
        quantized=bool(config.get("quantization_config")),
        is_encoder=is_encoder(config),
        with_tower=sees(folder),
    )


def inspect_adapter(folder: Path, model_folder: Path, trust: Trust) -> AdapterInfo:
    """Describe an adapter. One that cannot be merged into this model is refused."""
    config = read_json(folder / "adapter_config.json")
    method = str(config.get("peft_type"))
    if config.get("task_type") not in (None, "CAUSAL_LM"):
        raise InputError(f"The adapter in {folder} is for {config['task_type']}. Use one for CAUSAL_LM.")
    if option := next((option for option in _UNMERGEABLE_OPTIONS if config.get(option)), None):
        raise InputError(
            f"The {method} adapter in {folder} uses {option}, which cannot be merged into a model's weights. "
            "Use a LoRA adapter without it."
        )
    path = folder / "adapter_model.safetensors"
    if path.exists():
        read_safetensors(path)
    elif (path := folder / "adapter_model.bin").exists():
        check_pickle(path, trust)
    else:
        raise InputError(f"{folder} lacks adapter_model.safetensors. Copy or download the adapter again.")
    model = inspect_model(model_folder, trust)
    if model.quantized:
        raise InputError(
            f"The model in {model_folder} is already quantized, so no adapter can be merged into it. "
            "Use the unquantized model as `base_model`."
        )
    if model.is_encoder != (folder / CLASSIFIER_FILE).exists():
        raise InputError(
            f"base_model is a text encoder, but the adapter in {folder} has no {CLASSIFIER_FILE}. "
            "Give a classifier that `modelyard export --format adapter` wrote."
            if model.is_encoder
            else f"The adapter in {folder} is a classifier. Give the encoder that it was trained on as `base_model`."
        )
    if model.weight_format == "safetensors" and not model.is_encoder:
        weights = read_safetensors(*weight_files(model_folder, trust)[1])
        with suppress(NeedsPeftError):
            merge(weights, read_json(model_folder / "config.json"), folder)  # lazy: compares shapes only
    return AdapterInfo(method=method, rank=config.get("r"), size_bytes=path.stat().st_size)


def check_loadable(folder: Path, trust: Trust, name: str) -> None:
    """Refuse, by its config.json alone, a model that transformers could not load to generate or classify text."""
    config = _read_config(folder)
    if is_encoder(config):
        return
    if _head(config) != "causal_lm":
        raise InputError(f"{name} is not a causal language model or a text encoder. Choose one that is.")
    kind = config["model_type"]
    if _runs_remote_code(folder, config, trust) or kind in ONLY_WITH_VISION:
        return
    if (known := _model_types("CAUSAL_LM")) and kind not in known:
        fix = "Choose a text model" if _built_in(kind) else "Upgrade transformers, or choose another model"
        raise InputError(
            f"{name} has the architecture {kind}, which transformers {version('transformers')} "
            f"cannot load as a causal language model. {fix}."
        )


def is_encoder(config: dict[str, Any]) -> bool:
    """Whether a config.json is a text encoder's. These are the architectures that can fill in a masked word."""
    generates = config.get("architectures") and _head(config) == "causal_lm"
    if generates or config.get("is_decoder") or config.get("is_encoder_decoder"):
        return False
    own_code = config.get("auto_map") or {}
    return config.get("model_type") in _model_types("MASKED_LM") or "AutoModelForMaskedLM" in own_code


def _read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    if not isinstance(config.get("model_type"), str):
        raise InputError(f"{folder / 'config.json'} has no model_type. Use a Hugging Face model folder.")
    return config


def _indexed_weights(folder: Path, files: list[Path]) -> Weights:
    weights = read_safetensors(*files)
    if files[0].name != "model.safetensors":
        for name, shard in read_json(folder / "model.safetensors.index.json")["weight_map"].items():
            if name not in weights:
                raise InputError(
                    f"{folder / shard} lacks {name}, which the index puts there. Download it again."
                )
    return weights


def _head(config: dict[str, Any]) -> Head:
    name = str((config.get("architectures") or ["ForCausalLM"])[0])
    if name.endswith("ForSequenceClassification"):
        return "sequence_classification"
    generates = name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"))
    if config.get("is_encoder_decoder"):
        return "other"
    return "causal_lm" if generates or "AutoModelForCausalLM" in config.get("auto_map", {}) else "other"


def _runs_remote_code(folder: Path, config: dict[str, Any], trust: Trust) -> bool:
    """Whether the model needs its own code. Many configs still name such code although transformers has the model."""
    if not config.get("auto_map") or _built_in(config["model_type"]):
        return False
    if not trust.allow_remote_code:
        code = ", ".join(sorted({str(target) for target in config["auto_map"].values()}))
        raise InputError(
            f"{folder / 'config.json'} asks to run remote code ({code}). If you trust its author, "
            "set `trust: {allow_remote_code: true}` in the settings (modelyard.yaml)."
        )
    return True


def _built_in(model_type: str) -> bool:
    """Whether transformers has this model. This looks at its folders, since importing its table takes seconds."""
    known = {path.name for path in _in_transformers("models/*")}
    return not known.isdisjoint({model_type.replace("-", "_"), model_type.removesuffix("_text")})


def _model_types(task: str) -> set[str]:
    """The keys of an auto class's table, read from its source, since importing it takes seconds."""
    source = "".join(path.read_text("utf-8") for path in _in_transformers("models/auto/modeling_auto.py"))
    table = source.partition(f"\nMODEL_FOR_{task}_MAPPING_NAMES = ")[2].partition("\n)")[0]
    return set(re.findall(r'\(\s*"([^"]+)",', table))


def _in_transformers(pattern: str) -> Iterable[Path]:
    package = find_spec("transformers")
    return Path(package.origin).parent.glob(pattern) if package and package.origin else ()


# The gate's memory is estimated before training, so that nobody trains a model that the gate could not check.


def least_bytes(info: ModelInfo, quantization: Quantization, engine: Engine) -> float:
    """The least memory that the gate needs, which is what the checkpoint takes in its engine.

    The unquantized model does not count, since it runs a layer at a time where it does not fit.
    """
    as_gguf = engine in ("auto", "llama.cpp") and info.architecture in FAMILIES
    return _RUNTIME_BYTES + (info.parameters * _GGUF_BYTES[quantization] if as_gguf else info.size_bytes)


def check_memory(info: ModelInfo, quantization: Quantization, engine: Engine, memory: int) -> None:
    needed = least_bytes(info, quantization, engine)
    if needed <= memory:
        return
    fix = "Choose a smaller base_model, or compute with more memory."
    if least_bytes(info, "iq4", engine) <= memory:
        fix = "It would fit with `quantization: iq4`."
    raise InputError(
        f"After training, the gate would need about {needed / 1e9:.1f} GB to check this model of "
        f"{info.parameters / 1e9:.2g} billion parameters, but this machine has {memory / 1e9:.1f} GB. {fix}"
    )

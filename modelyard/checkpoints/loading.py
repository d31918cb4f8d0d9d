"""Loads a model with transformers and peft, for the gate and for merges that only peft can do."""

import gc
import json
import logging
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from modelyard.checkpoints.config import ModelInfo, Precision
from modelyard.checkpoints.files import read_json
from modelyard.checkpoints.merging import QLORA_BYTES, changes_base, four_bits, round_to_four_bits
from modelyard.checkpoints.tensors import TOWER_PATTERN, Weights, is_tower
from modelyard.core.disk import check_free_space
from modelyard.core.errors import InputError
from modelyard.core.hardware import avoid_cudnn_attention, claimed_bytes, usable_cpus, usable_memory
from modelyard.core.libraries import import_peft, quick_imports

with quick_imports():
    import torch
    import transformers
    from transformers.pytorch_utils import Conv1D

_USABLE_GPU_SHARE = 0.8  # the rest is left for activations and the adapter


def load_model(
    folder: Path,
    info: ModelInfo,
    adapter: Path | None = None,
    *,
    exact: bool = True,
    qlora: Precision | None = None,
    device_map: str | None = None,
    scratch: Path | None = None,
    streamed: bool = False,
) -> Any:
    """Load a model, with its adapter attached but not merged.

    `info` comes from `inspect_model`, which has already refused anything that may not be loaded. `exact` loads the
    model in float32 if that takes under half of the memory. `qlora` loads it in 4 bits instead, as it was loaded to
    train a QLoRA adapter in that precision.

    `device_map` is passed to transformers. By default, an exact model goes to the GPUs and any other to main
    memory.

    With a `scratch` folder, a model that does not fit is left on disk and runs a layer at a time, in its stored
    precision. So does any model with `streamed`. Weights that transformers rearranges as it loads them, such as
    experts, are copied to that folder.
    """
    if adapter or qlora:
        import_peft()
    torch.set_num_threads(usable_cpus())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    gpu = torch.cuda.is_available()
    avoid_cudnn_attention()
    memory = (claimed_bytes() or torch.cuda.mem_get_info()[0]) if gpu else usable_memory()
    options: dict[str, Any] = {
        "dtype": "auto",
        "device_map": device_map or ("auto" if gpu and exact else None),
    }
    if options["device_map"] == "auto" and claimed_bytes():
        options["max_memory"] = dict.fromkeys(range(torch.cuda.device_count()), memory) | {
            "cpu": usable_memory()
        }
    if is_streamed := streamed or (scratch is not None and _needs_streaming(info, qlora)):
        logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)  # it warns of what was asked for
        copies = tempfile.mkdtemp(dir=scratch)
        dtype = getattr(torch, qlora) if qlora else "auto"
        options = {"dtype": dtype, "device_map": {"": "disk"}, "offload_folder": copies}
    elif qlora:
        options |= {"dtype": getattr(torch, qlora), "quantization_config": four_bits(getattr(torch, qlora))}
        if info.with_tower:  # training does not round the tower
            options["quantization_config"].llm_int8_skip_modules = ["lm_head", TOWER_PATTERN]
    elif exact and not info.quantized and 4 * info.parameters < memory / 2:
        options["dtype"] = torch.float32
    scores = info.head == "sequence_classification"  # a reward model, which peft is to merge
    loader = getattr(transformers, "AutoModelForSequenceClassification" if scores else info.auto_class)
    try:
        loaded: Any = loader.from_pretrained(
            folder,
            **options,
            trust_remote_code=info.remote_code,
            use_safetensors=info.weight_format == "safetensors",
            local_files_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # reported below, by name
        )
    except (ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"transformers cannot load {folder} as a causal language model: {reason}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"The weights in {folder} lack {', '.join(missing[:3])}. Download the model again.")
    if mismatched := sorted(report["mismatched_keys"]):
        raise InputError(
            f"{folder / 'config.json'} does not fit the shape of {mismatched[0][0]}. Download the model again."
        )
    for layer in model.modules():
        # That kernel repacks the weights at their first use, after which DoRA cannot read them.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    if is_streamed:
        from modelyard.checkpoints.streaming import stream_layers

        weakref.finalize(model, shutil.rmtree, copies, ignore_errors=True)
        rounding = {
            f"{name}.weight": partial(round_to_four_bits, precision=qlora, transposed=transposed)
            for name, transposed in _linear_layers_of(model, info)
            if qlora
        }
        stream_layers(model, Path(copies), _USABLE_GPU_SHARE * memory if gpu else 0, rounding)
    return (_with_adapter(model, adapter) if adapter else model).eval()


def _needs_streaming(info: ModelInfo, qlora: Precision | None) -> bool:
    return not (info.quantized or fits(info.parameters * QLORA_BYTES if qlora else info.size_bytes))


def fits(weight_bytes: float) -> bool:
    """Whether weights of this size fit all the GPUs together, or without a GPU, half of main memory."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    cards = [claimed_bytes() or torch.cuda.mem_get_info(gpu)[0] for gpu in gpus]
    return weight_bytes <= (_USABLE_GPU_SHARE * sum(cards) if cards else usable_memory() / 2)


def linear_layers(folder: Path, info: ModelInfo) -> list[tuple[str, bool]]:
    """The layers that QLoRA rounds, by name, and whether each is stored transposed. No weights are read."""
    import_peft()
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=info.remote_code)
    with torch.device("meta"):
        model = getattr(transformers, info.auto_class).from_config(config, trust_remote_code=info.remote_code)
    return _linear_layers_of(model, info)


def _linear_layers_of(model: Any, info: ModelInfo) -> list[tuple[str, bool]]:
    return [
        (name, isinstance(layer, Conv1D))
        for name, layer in model.named_modules()
        if type(layer) in (torch.nn.Linear, Conv1D) and layer is not model.get_output_embeddings()
        if not (info.with_tower and is_tower(name))
    ]


def merge_with_peft(
    folder: Path, info: ModelInfo, adapter: Path, scratch: Path, qlora: Precision | None = None
) -> tuple[Weights, dict[str, Any]]:
    """Have peft merge an adapter, a matrix at a time. Return the weights, which lie in `scratch`, and their config."""
    check_free_space(scratch, 3 * info.size_bytes)  # the changed matrices, the layers, and the checkpoint
    model = load_model(folder, info, adapter, qlora=qlora, scratch=scratch, streamed=True)
    from peft.tuners import tuners_utils

    def onload(layer: Any) -> Any:
        return (
            model.stream.changing(layer) if isinstance(layer, tuners_utils.BaseTunerLayer) else nullcontext()
        )

    _untie(model)
    try:
        # peft warns about tied layers, but they have just been untied.
        with warnings.catch_warnings(action="ignore"), patch.object(tuners_utils, "onload_layer", onload):
            merged = model.merge_and_unload()
    except (NotImplementedError, AttributeError, ValueError) as error:
        raise InputError(
            f"peft cannot merge the adapter in {adapter}: {error} Use a LoRA adapter."
        ) from error
    embeddings, head = merged.get_input_embeddings(), merged.get_output_embeddings()
    if head is not None:
        if torch.equal(embeddings.weight, head.weight):
            head.weight = embeddings.weight
        for config in (merged.config, merged.config.get_text_config()):
            config.tie_word_embeddings = head.weight is embeddings.weight
    return merged.stream.written(merged), config_of(merged)


def config_of(model: Any) -> dict[str, Any]:
    """What `save_pretrained` would write as config.json."""
    model.config.architectures = [type(model).__name__]
    return dict(json.loads(model.config.to_json_string()))


def release_memory() -> None:
    """Free the memory of models that have been dropped."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


def _with_adapter(model: Any, adapter: Path) -> Any:
    import peft

    saved = peft.load_peft_weights(str(adapter), device="cpu")
    name = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    layers = [f"{layer}{wrapper}.weight" for layer in (name, "lm_head") for wrapper in ("", ".base_layer")]
    rows = [
        len(tensor)
        for key, tensor in saved.items()
        if key.replace(".token_adapter", "").endswith(tuple(layers))
    ]
    if not rows:
        trained = read_json(adapter / "adapter_config.json").get("trainable_token_indices") or []
        groups = trained.values() if isinstance(trained, dict) else [trained]
        rows = [model.get_input_embeddings().num_embeddings, *(index + 1 for ids in groups for index in ids)]
    if max(rows) != model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(max(rows), mean_resizing=False)
    try:
        with warnings.catch_warnings(action="ignore"), _attaching(model, adapter):
            return peft.PeftModel.from_pretrained(model, adapter)
    except (ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(
            f"The adapter in {adapter} does not fit the base model ({reason}). "
            "Set `base_model` to the model that it was trained on."
        ) from error


@contextmanager
def _attaching(model: Any, adapter: Path) -> Iterator[None]:
    """Give peft the real matrices of a streamed model, one by one, if it reads or changes them as it attaches."""
    import peft

    if not (hasattr(model, "stream") and changes_base(adapter)):
        yield
        return
    method = read_json(adapter / "adapter_config.json")["peft_type"]
    if method == "FROD":  # it decomposes all layers together
        with model.stream.changing(model):
            yield
        return
    kind = peft.PEFT_TYPE_TO_TUNER_MAPPING[method]
    attach = kind._create_and_replace

    def attach_one(tuner: Any, config: Any, name: str, target: Any, *others: Any, **options: Any) -> None:
        with model.stream.changing(target):
            attach(tuner, config, name, target, *others, **options)

    with patch.object(kind, "_create_and_replace", attach_one):
        yield


def _untie(model: Any) -> None:
    """Give the head weights of its own: merging into one of two tied layers would change both."""
    head = model.get_output_embeddings()
    while hasattr(head, "base_layer") or hasattr(head, "token_adapter"):
        head = getattr(head, "token_adapter", None) or head.base_layer
    if isinstance(head, torch.nn.Linear):
        head.weight = torch.nn.Parameter(head.weight.detach().clone())

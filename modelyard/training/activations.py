"""Measures what a model's layers keep for the backward pass, on fake tensors, which take no memory."""

import importlib.util
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import Module, ModuleList
from transformers.pytorch_utils import Conv1D

KERNEL_LOGGER = "transformers.integrations.hub_kernels"
"""It warns when a layer runs without its fast kernel, such as those of flash-linear-attention."""


def repeated_layers(model: Any) -> tuple[str, ModuleList]:
    """The language model's list of layers, and its name."""
    lists = (module for module in model.get_decoder().modules() if isinstance(module, ModuleList))
    layers = max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters()))
    return next(name for name, module in model.named_modules() if module is layers), layers


def saved_bytes(folder: Path, precision: str, tokens: int, *, on_cuda: bool) -> list[int] | None:
    """The bytes that each layer keeps for one row of this length.

    None if that cannot be measured: the model has code of its own, or its shapes depend on its values, or it would
    run kernels that fake tensors cannot.
    """
    try:
        with _quietly():
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            kinds = getattr(config.get_text_config(), "layer_types", None) or []
            if on_cuda and "linear_attention" in kinds and importlib.util.find_spec("fla"):
                return None
            return _measure(config, getattr(torch, precision), tokens)
    except Exception:
        return None


def _measure(config: Any, dtype: torch.dtype, tokens: int) -> list[int]:
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=dtype, trust_remote_code=False)
    sizes: list[int] = []
    measured: dict[object, tuple[int, Any]] = {}

    def run_once(
        layer: Module, forward: Callable[..., Any], hidden: Tensor, *more: Any, **options: Any
    ) -> Any:
        kind = tuple((name, weight.shape) for name, weight in layer.named_parameters())
        if kind not in measured:
            # A causal mask is built only because fake tensors cannot show that it is not needed.
            options |= {"attention_mask": None} if "attention_mask" in options else {}
            measured[kind] = _kept_by(
                layer, partial(forward, hidden.detach().requires_grad_(), *more, **options)
            )
        sizes.append(measured[kind][0])
        return measured[kind][1]

    with FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
        for module in model.requires_grad_(False).modules():
            for held in (module._parameters, module._buffers):
                held |= {
                    name: torch.empty(t.shape, dtype=t.dtype) for name, t in held.items() if t is not None
                }
            if isinstance(module, torch.nn.Linear | Conv1D):
                module.weight.requires_grad_()  # it then keeps its input, as LoRA does
        for layer in repeated_layers(model)[1]:
            layer.forward = partial(run_once, layer, layer.forward)
        model(input_ids=torch.zeros(1, tokens, dtype=torch.long), use_cache=False)
    return sizes


def _kept_by(layer: Module, forward: Callable[[], Any]) -> tuple[int, Any]:
    """Run the layer, and return the bytes that autograd saved apart from its weights, and its output."""
    storages = set()

    def keep(tensor: Tensor) -> Tensor:
        storages.add(tensor.untyped_storage())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = forward()
    storages -= {weight.untyped_storage() for weight in layer.parameters()}
    return sum(storage.nbytes() for storage in storages), output


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep the warnings for the real run. transformers gives most of them only once."""
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
        transformers.logging.warning_once.cache_clear()

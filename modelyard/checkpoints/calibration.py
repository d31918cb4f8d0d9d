"""Calibration for iq4: runs a model on some text, and records statistics of each matrix's inputs."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from modelyard.checkpoints.tensors import HEAD, Array, bare

_DIRECTIONS = 96
# This share of the median power is added to every input, so that one that this text never activated still counts.
_FLOOR = 0.01
_DAMPING = 0.3  # Damps the correlations, which a few thousand tokens can only estimate roughly.
_ADAPTER_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save\.default)$")


@torch.inference_mode()
def measure_inputs(
    model: Any, passages: Sequence[list[int]], advance: Callable[[int, int], None]
) -> dict[str, Array]:
    """Return a summary of each matrix's inputs, in the form of `Tensor.inputs`, keyed by the matrix's bare name.

    All passages run as one batch, so each layer's activations are summarized at once and need not be kept.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, passages)), batch_first=True)
    real = torch.arange(ids.shape[1]) < torch.tensor(list(map(len, passages)))[:, None]
    layers = {
        bare(f"{_ADAPTER_WRAPPERS.sub('', name)}.weight"): layer
        for name, layer in model.base_model.named_modules()
        # A mixture's experts are not separate modules, so they share the input of the module that holds them.
        if (isinstance(layer, torch.nn.Linear | Conv1D) and ".lora_" not in name) or name.endswith(".experts")
    }
    found: dict[str, Array] = {}
    last: list[Any] = [None, None]  # queries, keys and values share one input

    def record(name: str, _: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        if arguments[0] is not last[0]:
            last[:] = arguments[0], _summary(arguments[0].flatten(0, -2)[real.flatten()])
        found[name] = last[1]
        advance(len(found), len(layers))

    hooks = [layer.register_forward_pre_hook(partial(record, name)) for name, layer in layers.items()]
    try:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            # The padding comes last, where a causal model's real tokens cannot see it.
            output = model.base_model(input_ids=ids.to(model.device), use_cache=False)
            return found | {HEAD: _summary(output.last_hidden_state[real])}
    finally:
        for hook in hooks:
            hook.remove()


def _summary(inputs: torch.Tensor) -> Array:
    """The second moments of `inputs`, as a diagonal and the few directions that carry most of the rest."""
    inputs = inputs.float().nan_to_num()
    power = inputs.square().sum(0)
    size = (power + _FLOOR * power.median()).sqrt().clamp(min=1e-12)
    _, strengths, directions = torch.svd_lowrank(inputs / size, min(_DIRECTIONS, *inputs.shape), niter=1)
    shared = (directions * strengths).T
    own = ((1 - shared.square().sum(0)).clamp(min=0) + _DAMPING).sqrt()
    return (torch.vstack([own, shared]) * size / size.mean()).cpu().numpy()

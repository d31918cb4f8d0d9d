"""Runs a model that does not fit in memory, by reading each layer's matrices from disk just before the layer runs.

transformers can leave a model on disk, and accelerate then knows where each weight is. Its hooks cannot stay, though.
To attach an adapter to such a model, peft loads whole shards and writes them back over the model's own files, and
bitsandbytes cannot offload at all.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_submodules

Source = Callable[[], torch.Tensor]
"""Reads one weight from disk."""
Change = Callable[[torch.Tensor], torch.Tensor]

_LAYER_COPIES = 3  # for experts, peft makes the whole update, and then its sum with the weights


def stream_layers(model: Any, gpu_bytes: float, changes: Mapping[str, Change]) -> None:
    """Prepare a model that was loaded with `device_map="disk"` to run a layer at a time.

    It runs on the GPU if `gpu_bytes` is enough for that, and otherwise on the CPU. The embeddings, the head, norms
    and biases stay there, since an adapter may replace them. `changes` are applied to the weights of those names each
    time that they are read.
    """
    stored = _stored_weights(model)
    remove_hook_from_submodules(model)
    del model.hf_device_map  # peft takes it as a request to offload the model again
    layers = [layer for layer in model.modules() if type(layer).__name__ in model._no_split_modules]
    in_layers = {id(weight) for layer in layers for weight in layer.parameters()}
    in_layers.discard(id(model.get_input_embeddings().weight))
    staying = sum(weight.nbytes for weight in model.parameters() if id(weight) not in in_layers)
    largest = max((sum(weight.nbytes for weight in layer.parameters()) for layer in layers), default=0)
    device = "cuda" if staying + _LAYER_COPIES * largest <= gpu_bytes else "cpu"

    def read(name: str) -> torch.Tensor:
        values = stored[name]().to(device)
        return changes[name](values) if name in changes else values

    sources: dict[torch.Tensor, Source] = {}
    replaced: dict[torch.Tensor, torch.nn.Parameter] = {}  # so that tied weights stay tied
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if weight not in replaced:
            is_streamed = weight.dim() > 1 and id(weight) in in_layers
            values = _placeholder(weight, device) if is_streamed else read(name)
            replaced[weight] = torch.nn.Parameter(values, requires_grad=False)
            if is_streamed:
                sources[replaced[weight]] = partial(read, name)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, replaced[weight])
    model.to(device)  # only the buffers are not there yet
    for layer in layers:
        own = {weight: sources[weight] for weight in layer.parameters() if weight in sources}
        layer.register_forward_pre_hook(partial(_fill, own))
        layer.register_forward_hook(partial(_empty, own), always_call=True)
    model.is_streamed = True


def _stored_weights(model: Any) -> dict[str, Source]:
    """How to read each weight, by its name in memory. This is taken from the hooks that accelerate attached."""
    return {
        f"{path}.{name}".lstrip("."): partial(hook.weights_map.__getitem__, name)
        for path, module in model.named_modules()
        if (outer := getattr(module, "_hf_hook", None))
        for hook in getattr(outer, "hooks", [outer])
        if hook.offload
        for name in hook.original_devices
    }


def _placeholder(weight: torch.Tensor, device: str | torch.device) -> torch.Tensor:
    """One zero that looks like the whole matrix. A meta tensor would not do: peft would make the adapter one too."""
    return torch.zeros((), dtype=weight.dtype, device=device).expand(weight.shape)


@torch.inference_mode(False)  # a parameter cannot be given a tensor that was made in inference mode
def _fill(sources: Mapping[torch.Tensor, Source], *_: Any) -> None:
    for weight, source in sources.items():
        weight.data = source()


@torch.inference_mode(False)
def _empty(sources: Mapping[torch.Tensor, Source], *_: Any) -> None:
    for weight in sources:
        weight.data = _placeholder(weight, weight.device)

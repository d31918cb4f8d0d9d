"""Runs or changes a model that does not fit in memory, by reading each layer's matrices just before they are used.

transformers can leave a model on disk, and accelerate then knows where each weight is. Its hooks cannot stay, though.
To attach an adapter to such a model, peft loads whole shards and writes them back over the model's own files, and
bitsandbytes cannot offload at all.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_submodules
from transformers.core_model_loading import revert_weight_conversion

from modelyard.checkpoints.tensors import Weights, read_safetensors
from modelyard.checkpoints.unpickling import save_tensors

Source = Callable[[], torch.Tensor]
"""Reads one weight from disk."""
Change = Callable[[torch.Tensor], torch.Tensor]

_LAYER_COPIES = 3  # for experts, peft makes the whole update, and then its sum with the weights


class Stream:
    """Where the matrices of a streamed model are, and how to change them and write them out."""

    def __init__(self, folder: Path, layers: list[Any], sources: dict[torch.Tensor, Source]) -> None:
        """`folder` is deleted with the model. What `written` writes is beside it, and stays."""
        self._folder, self._layers, self._sources = folder, layers, sources

    def fill(self, module: Any, *_: Any) -> None:
        for weight in self._streamed(module):
            self._set(weight, self._sources[weight])

    def empty(self, module: Any, *_: Any) -> None:
        for weight in self._streamed(module):
            self._set(weight, partial(_placeholder, weight, weight.device))

    @contextmanager
    def changing(self, module: Any) -> Iterator[None]:
        """Hold a module's matrices while they are changed, and then move them to files of their own."""
        self.fill(module)
        yield
        for weight in self._streamed(module):
            path = self._folder / f"{id(weight)}.pt"
            torch.save(weight.data.clone(), path)  # a view would be saved with all that it is a view of
            self._sources[weight] = partial(torch.load, path, weights_only=True)
        self.empty(module)

    def written(self, model: Any, change: Callable[[Any], None] = lambda _: None) -> Weights:
        """Write the model a layer at a time, as transformers would name and arrange its tensors.

        `change` is applied to each module before that. The model cannot run afterwards.
        """
        folder, names = Path(tempfile.mkdtemp(dir=self._folder.parent)), dict(model.named_modules())
        parts = {name: part for name, part in names.items() if part in self._layers and self._streamed(part)}
        head, done = model.get_output_embeddings(), set[Any]()
        is_tied = head is not None and head.weight is model.get_input_embeddings().weight
        left_out = {f"{name}.weight" for name, module in names.items() if is_tied and module is head}
        for number, (name, part) in enumerate([*parts.items(), ("", model)]):
            filled = self._streamed(part) if name else []  # `change` may take these out of the model
            if filled:
                self.fill(part)
            for module in set(part.modules()) - done:
                change(module)
                done.add(module)
            state = part.state_dict(prefix=name and f"{name}.")
            state = {key: values.cpu() for key, values in state.items() if key not in left_out}
            save_tensors(revert_weight_conversion(model, state), folder / f"{number}.safetensors")
            left_out |= state.keys()
            del state
            for weight in (each for each in (*filled, *part.parameters()) if each.dim() > 1):
                self._set(weight, partial(_placeholder, weight, weight.device))
        return read_safetensors(*sorted(folder.iterdir()))

    def _streamed(self, module: Any) -> list[torch.Tensor]:
        return [weight for weight in module.parameters() if weight in self._sources]

    @staticmethod
    @torch.inference_mode(False)  # a parameter cannot be given a tensor that was made in inference mode
    def _set(weight: torch.Tensor, source: Source) -> None:
        weight.data = source()


def stream_layers(model: Any, folder: Path, gpu_bytes: float, changes: Mapping[str, Change]) -> None:
    """Prepare a model that was loaded with `device_map="disk"` to run a layer at a time, and give it a `stream`.

    It runs on the GPU if `gpu_bytes` is enough for that, and otherwise on the CPU. The embeddings, the head, norms
    and biases stay there, since an adapter may replace them. `changes` are applied to the weights of those names each
    time that they are read.
    """
    stored = _stored_weights(model)
    remove_hook_from_submodules(model)
    del model.hf_device_map  # peft takes it as a request to offload the model again
    layers = [layer for layer in model.modules() if type(layer).__name__ in (model._no_split_modules or ())]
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
    model.stream = stream = Stream(folder, layers, sources)
    for layer in layers:
        layer.register_forward_pre_hook(stream.fill)
        layer.register_forward_hook(stream.empty, always_call=True)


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

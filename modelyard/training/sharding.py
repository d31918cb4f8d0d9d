"""Splits a base model's layers among the processes with FSDP2, and keeps their adapters alike.

Only the frozen layers are sharded, since they are nearly all of a large model. Each process has the whole adapter,
so optimizers, checkpoints and saving need not know about shards. It also has the whole embeddings and head, which
FSDP would keep gathered throughout a pass anyway, and whose weights the fast head reads directly.
"""

import ctypes
import platform
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn import Linear, Module, Parameter
from transformers import PreTrainedModel, core_model_loading, modeling_utils

from modelyard.training.activations import repeated_layers

# What transformers and PEFT read from a weight, and FSDP does not carry over to its shard.
_KEPT_ATTRIBUTES = ("_is_hf_initialized", "compress_statistics", "quant_type")
_M_MMAP_THRESHOLD = -3


@contextmanager
def loading_in_shards(device: torch.device, *, has_dora: bool) -> Iterator[None]:
    """Make `from_pretrained` shard each layer as soon as it has loaded it, so that one at most is ever whole.

    transformers can load shards by itself, but only for the families that have a plan for it, and not in 4 bits.
    """
    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # Otherwise each gathered layer leaves holes in the heap, which together take as much as sharding saves.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)
    loader: Any = core_model_loading
    modeling: Any = modeling_utils
    set_weight, open_file = loader.set_param_for_module, modeling.safe_open
    layer_of: dict[str, Module] = {}

    def set_and_shard(model: PreTrainedModel, name: str, *arguments: Any) -> None:
        set_weight(model, name, *arguments)
        if not layer_of:
            prefix, layers = repeated_layers(model)
            for index, each in enumerate(layers):
                layer_of.update((key, each) for key, _ in each.named_parameters(f"{prefix}.{index}"))
        layer = layer_of.get(name)
        if layer is not None and not any(weight.is_meta for weight in layer.parameters()):
            # DoRA reads a matrix after its own forward pass, when only a whole layer would still be gathered.
            _shard(layer, mesh, [] if has_dora else _large_parts(layer))

    with ExitStack() as stack:
        stack.enter_context(patch.object(loader, "set_param_for_module", set_and_shard))
        # Each of these would hold the whole model: threads that read ahead, the pages of a mapped file, and the
        # GPU memory that is reserved in advance.
        stack.enter_context(patch.dict("os.environ", HF_DEACTIVATE_ASYNC_LOAD="1"))
        stack.enter_context(
            patch.object(
                modeling, "safe_open", lambda *file, **how: open_file(*file, **how | {"backend": "pread"})
            )
        )
        stack.enter_context(patch.object(modeling, "caching_allocator_warmup"))
        yield


class _GatherInPlace(DefaultAllGather):
    """An all-gather for the CPU. Gloo's own goes through one more copy of the whole layer."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        # FSDP has already put this process's shard in its place.
        for rank, shard in enumerate(output_tensor.chunk(group.size())):
            work = distributed.broadcast(shard, group=group, group_src=rank, async_op=True)
            work.wait()
        # Given no work to wait for, FSDP would keep this buffer through the next gather, for streams that a CPU lacks.
        return work


def _large_parts(layer: Module) -> list[Module]:
    """A layer's attention, and each matrix of a dense feed-forward block, which are gathered one by one.

    FSDP holds up to three of whatever it gathers at once, so this saves about two layers of memory. Other matrices
    stay with their layer, since routers and recurrent kernels read them without calling them.
    """
    attention, feed_forward = (getattr(layer, name, None) or Module() for name in ("self_attn", "mlp"))
    parts = [attention, *(part for part in feed_forward.children() if isinstance(part, Linear))]
    return [part for part in parts if _size(part) > _size(layer) / 8]


def _size(module: Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _shard(layer: Module, mesh: DeviceMesh, apart: list[Module]) -> None:
    whole = dict(layer.requires_grad_(False).named_parameters())
    scalars = {weight for weight in whole.values() if not weight.ndim}
    for part in (*apart, layer):
        sharded = fully_shard(part, mesh=mesh, ignored_params=scalars)
        if mesh.device_type == "cpu":
            sharded.set_custom_all_gather(_GatherInPlace())
    for name, shard in layer.named_parameters():
        vars(shard).update(
            {key: value for key, value in vars(whole[name]).items() if key in _KEPT_ATTRIBUTES}
        )


@torch.no_grad()
def join_layers(model: PreTrainedModel) -> None:
    """Put the sharded layers under one root, so that each is fetched while the one before it computes."""
    weights = list(model.base_model.parameters())
    mesh = next(weight.device_mesh for weight in weights if isinstance(weight, DTensor))
    fully_shard(
        model.base_model, mesh=mesh, ignored_params={one for one in weights if not isinstance(one, DTensor)}
    )
    # FSDP takes the first module that runs for the root, and the check for packing runs the layers without it.
    ids = torch.arange(40, 44, device=model.device)[None]
    model.base_model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    # Packed rows are unpacked as a view, which nothing changes in place.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")


def forget_failed_pass(model: PreTrainedModel) -> None:
    """Reset FSDP after a pass that may have raised halfway."""
    if isinstance(model.base_model, FSDPModule):
        model.base_model.reset_iter_state()


@contextmanager
def adding_adapter(model: Module) -> Iterator[None]:
    """DoRA's magnitudes are computed from the base weights. Let PEFT do that on shards, and then make them whole."""
    with implicit_replication():
        yield
    for name, module in model.named_modules():
        if ".lora_magnitude_vector." in name and isinstance(shard := module.weight, DTensor):
            module.weight = Parameter(shard.full_tensor().detach(), shard.requires_grad)


def average_gradients(model: Module) -> None:
    """Average the gradients over all processes, in one exchange. A weight that a process did not use counts as 0."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    flat = torch.cat([(torch.zeros_like(one) if one.grad is None else one.grad).flatten() for one in weights])
    distributed.all_reduce(flat.div_(distributed.get_world_size()))
    for weight, gradient in zip(weights, flat.split([one.numel() for one in weights]), strict=True):
        weight.grad = gradient.view_as(weight)

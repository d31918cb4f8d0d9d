"""Rewrites a model that is published only in MXFP4 or FP8, such as gpt-oss, in bfloat16, so that it can be trained.

Everything after this reads an ordinary model, so training, merging and the gate need not know these formats.
"""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelyard.checkpoints.files import read_json, weight_files, write_json
from modelyard.checkpoints.tensors import Array, Tensor, Weights, read_safetensors, write_safetensors
from modelyard.core.errors import InputError
from modelyard.core.reporting import Reporter
from modelyard.core.schema import Trust

_FP4_VALUES = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
# Each of the libraries that write FP8 has its own names for these tensors.
_WEIGHT_SCALES = ("_scale_inv", "_scale")
_RUNTIME_SCALES = ("activation_scale", "input_scale", "input_scale_ub", ".k_scale", ".v_scale")


def can_dequantize(config: Mapping[str, Any]) -> bool:
    quantization = config.get("quantization_config") or {}
    is_compressed_fp8 = quantization.get("format") == "float-quantized"
    return is_compressed_fp8 or quantization.get("quant_method") in ("mxfp4", "fp8", "fbgemm_fp8")


def dequantize(folder: Path, output: Path, reporter: Reporter) -> None:
    config, shards = read_json(folder / "config.json"), weight_files(folder, Trust())[1]
    block = config.pop("quantization_config").get("weight_block_size")
    weights = read_safetensors(*shards)
    for name in list(weights):
        if name.endswith("_blocks"):
            stem = name.removesuffix("_blocks")
            weights[stem] = _from_mxfp4(weights.pop(name), _take_scales(weights, stem, ["_scales"], folder))
        elif name in weights and weights[name].dtype == "F8_E4M3":
            weights[name] = _from_fp8(
                weights[name], _take_scales(weights, name, _WEIGHT_SCALES, folder), block
            )
    weights = {name: tensor for name, tensor in weights.items() if not name.endswith(_RUNTIME_SCALES)}
    write_safetensors(weights, output / "model.safetensors", reporter)
    shutil.copytree(
        folder,
        output,
        ignore=shutil.ignore_patterns("*.safetensors", "*.safetensors.index.json", ".*"),
        copy_function=shutil.copyfile,
        dirs_exist_ok=True,
    )
    output.chmod(0o700)  # `copytree` copies the mode of a stored folder, which is read-only
    write_json(config | {"dtype": "bfloat16"}, output / "config.json")


def _take_scales(weights: Weights, name: str, endings: Sequence[str], folder: Path) -> Tensor:
    for ending in endings:
        if name + ending in weights:
            return weights.pop(name + ending)
    raise InputError(f"The weights in {folder} lack the scales of {name}. Download the model again.")


def _from_mxfp4(packed: Tensor, exponents: Tensor) -> Tensor:
    """Unpack a layer's experts. Each byte holds two values, and each 32 values share a power of two."""
    experts, outputs, groups, group_bytes = packed.shape

    def blocks() -> Iterator[Array]:
        for expert, powers in zip(_bytes_of(packed), _bytes_of(exponents), strict=True):
            values = _FP4_VALUES[np.stack([expert & 15, expert >> 4], -1)].reshape(outputs, groups, -1)
            # Unquantized experts are stored transposed.
            yield np.ldexp(values, powers[..., None].astype(np.int32) - 127).reshape(outputs, -1).T[None]

    return Tensor((experts, groups * group_bytes * 2, outputs), "BF16", blocks)


def _from_fp8(rounded: Tensor, scales: Tensor, block: Sequence[int] | None) -> Tensor:
    """Scale a matrix, or a stack of them. A scale is for the whole matrix, for a row, or for a square block."""
    rows, columns = rounded.shape[-2:]

    def blocks() -> Iterator[Array]:
        matrices, grids = _bytes_of(rounded).reshape(-1, rows, columns), scales.load()
        grids = grids.reshape(len(matrices), *(grids.shape[-2:] if grids.ndim > 1 else (-1, 1)))
        # The last block may be cut short, so the grid's shape alone does not give the size of a block.
        height, width = block or (-(-rows // grids.shape[1]), -(-columns // grids.shape[2]))
        for matrix, grid in zip(matrices, grids, strict=True):
            yield _fp8_values()[matrix] * grid[np.ix_(np.arange(rows) // height, np.arange(columns) // width)]

    return Tensor(rounded.shape, "BF16", blocks)


def _fp8_values() -> Array:
    """The value of each byte in E4M3: a sign, four bits of exponent, and three of mantissa."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    sizes = np.where(exponent > 0, (8 + mantissa) * 2.0 ** (exponent - 10), mantissa * 2.0**-9)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


def _bytes_of(tensor: Tensor) -> Array:
    assert tensor.extent, "the tensor is as it was read from its file"
    path, offset, length = tensor.extent
    return np.fromfile(path, np.uint8, length, offset=offset).reshape(tensor.shape)

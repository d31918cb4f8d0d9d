"""A model's weights as lazy streams of rows, so that no model, and usually no large matrix, is in memory at once."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT, Reporter

Array = NDArray[Any]
_NUMPY_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_BLOCK_VALUES = 1 << 20

HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|embed_in|word_embeddings)\.weight")
_WRAPPER_MODULES = {"model", "language_model", "text_model", "transformer", "vision_model"}
TOWER_PATTERN = r"(.*\.)?(visual|vision_tower|vision_model|multi_modal_projector|connector)\."
# Mixtral's names for an expert's matrices, and then Granite's.
_SPARSE_MOE_NAMES = {
    "block_sparse_moe": "mlp",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "input_linear": "experts.gate_up_proj",
    "output_linear": "experts.down_proj",
}


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str
    """The safetensors dtype that it is stored in. Blocks are always float32."""
    blocks: Callable[[], Iterator[Array]]
    """Yields consecutive blocks of rows, which are read or computed again on every call."""
    extent: tuple[Path, int, int] | None = None
    """The file, offset and length of the tensor's bytes, if it has not been changed."""
    inputs: Array | None = None
    """Calibration's summary of a matrix's inputs.

    Their second moments are about `diag(own²) + shared.T @ shared`, where `own` is the first row of this array and
    `shared` is the other rows.
    """

    @staticmethod
    def of(values: Array) -> "Tensor":
        return Tensor(values.shape, "F32", lambda: iter([values.astype(np.float32)]))

    def load(self) -> Array:
        return np.concatenate(list(self.blocks())).reshape(self.shape)

    def map(self, change: Callable[[Array], Array], shape: Sequence[int] | None = None) -> "Tensor":
        """Apply, lazily, a change that needs the whole tensor at once."""
        return Tensor(
            tuple(shape or self.shape), self.dtype, lambda: iter([change(self.load())]), inputs=self.inputs
        )

    def map_rows(self, change: Callable[[Array, slice], Array]) -> "Tensor":
        """Apply, lazily, a change that needs only a block of rows and its position in the tensor."""

        def blocks() -> Iterator[Array]:
            start = 0
            for block in self.blocks():
                yield change(block, slice(start, start + len(block)))
                start += len(block)

        return Tensor(self.shape, self.dtype, blocks, inputs=self.inputs)

    def equals(self, other: "Tensor") -> bool:
        return self is other or (
            self.shape == other.shape and all(map(np.array_equal, self.blocks(), other.blocks()))
        )


Weights = dict[str, Tensor]


def joined(tensors: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """The rows of `tensors`, one after another."""
    return replace(
        tensors[0],
        shape=tuple(shape),
        blocks=lambda: (block for t in tensors for block in t.blocks()),
        extent=None,
    )


def read_safetensors(*files: Path) -> Weights:
    """Read the files' headers, and return lazy tensors. Values are read, not mapped, as mapped pages stay resident."""
    weights = {}
    for path in files:
        try:
            with safe_open(path, "numpy"), path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                data_start = file.tell()
        except (SafetensorError, OSError) as error:
            raise InputError(
                f"{path} is damaged or incomplete ({error}). Download it again; "
                "in a git clone, run `git lfs pull`."
            ) from None
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            shape, dtype, offset = tuple(entry["shape"]), entry["dtype"], data_start + start
            blocks = partial(_read_blocks, path, offset, shape, dtype)
            weights[name] = Tensor(shape, dtype, blocks, (path, offset, end - start))
    return weights


def write_safetensors(weights: Mapping[str, Tensor], path: Path, reporter: Reporter = SILENT) -> None:
    """Write tensors a few rows at a time. The library's own writer wants all of them in memory."""
    # Widest first, so that every tensor is aligned.
    names = sorted(weights, key=lambda name: -_stored_bytes(weights[name]) // _count(weights[name]))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = weights[name]
        start, end = end, end + _stored_bytes(tensor)
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for done, name in enumerate(names, 1):
            file.writelines(_stored_chunks(weights[name]))
            reporter.progress("Writing weights", done, len(names))


def _read_blocks(path: Path, offset: int, shape: tuple[int, ...], dtype: str) -> Iterator[Array]:
    if dtype not in _NUMPY_DTYPES:
        raise InputError(f"{path} holds {dtype} weights. Use the unquantized model.")
    rows, *row_shape = shape or (1,)
    width = math.prod(row_shape)
    step = max(1, _BLOCK_VALUES // width)
    with path.open("rb") as file:
        file.seek(offset)
        for start in range(0, rows, step):
            values = np.fromfile(file, _NUMPY_DTYPES[dtype], min(step, rows - start) * width)
            if dtype == "BF16":
                values = (values.astype(np.uint32) << 16).view(np.float32)
            yield values.astype(np.float32, copy=False).reshape(-1, *row_shape)


def _count(tensor: Tensor) -> int:
    return max(1, math.prod(tensor.shape))


def _stored_bytes(tensor: Tensor) -> int:
    return (
        tensor.extent[2] if tensor.extent else _count(tensor) * np.dtype(_NUMPY_DTYPES[tensor.dtype]).itemsize
    )


def _stored_chunks(tensor: Tensor) -> Iterator[bytes]:
    if tensor.extent:
        path, offset, length = tensor.extent
        with path.open("rb") as file:
            file.seek(offset)
            for start in range(0, length, _BLOCK_VALUES):
                yield file.read(min(_BLOCK_VALUES, length - start))
        return
    for block in tensor.blocks():
        if tensor.dtype == "BF16":
            bits = np.ascontiguousarray(block, np.float32).view(np.uint32)
            block = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16  # to the nearest, ties to even
        yield block.astype(_NUMPY_DTYPES[tensor.dtype]).tobytes()


# Tensor names. They differ between a model in memory and its files, and between releases of transformers.


def bare(name: str) -> str:
    """The name that all spellings of a tensor share, such as `layers.0.mlp.up_proj.weight`."""
    renamed = _SPARSE_MOE_NAMES if ".block_sparse_moe." in name else {}
    return ".".join(renamed.get(word, word) for word in name.split(".") if word not in _WRAPPER_MODULES)


def is_tower(name: str) -> bool:
    """Whether a tensor or a module belongs to a vision tower, or to what joins it to the language model."""
    return bool(re.match(TOWER_PATTERN, name))


def embedding_name(weights: Weights) -> str | None:
    return next((name for name in weights if _EMBEDDING.fullmatch(name)), None)


def head_name(weights: Weights) -> str:
    """The output head's name in these files, or the name that it would have if it were not tied."""
    prefix = "language_model." if any(name.startswith("language_model.") for name in weights) else ""
    return next((name for name in weights if bare(name) == HEAD), prefix + HEAD)

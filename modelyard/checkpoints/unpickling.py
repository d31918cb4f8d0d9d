"""Rewrites pickled weights as safetensors, which is the only form that can be read a few rows at a time."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from modelyard.checkpoints.files import check_pickle, weight_files, write_json
from modelyard.core.errors import InputError
from modelyard.core.schema import Trust

_PART_BYTES = 256e6


def unpickled(folder: Path, scratch: Path, trust: Trust, *, is_adapter: bool = False) -> Path:
    """A model's or an adapter's folder as it is, or a copy under `scratch` if its weights are pickled."""
    if is_adapter:
        files = [folder / "adapter_model.bin"]
        if not files[0].exists() or (folder / "adapter_model.safetensors").exists():
            return folder
        check_pickle(files[0], trust)
    else:
        weight_format, files = weight_files(folder, trust)
        if weight_format != "pickle":
            return folder
    copy, places = Path(tempfile.mkdtemp(dir=scratch)), dict[str, str]()
    ignore = shutil.ignore_patterns("*.bin", "*.bin.index.json", ".*")
    shutil.copytree(folder, copy, ignore=ignore, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for each in (copy, *copy.glob("**/")):
        each.chmod(0o700)  # `copytree` copies the mode of a stored folder, which is read-only
    if is_adapter:
        save_tensors(_read(files[0]), copy / "adapter_model.safetensors")
        return copy
    for number, part in enumerate(part for file in files for part in _parts(file)):
        save_tensors(part, copy / (name := f"model-{number:05}.safetensors"))
        places |= dict.fromkeys(part, name)
    write_json({"metadata": {}, "weight_map": places}, copy / "model.safetensors.index.json")
    return copy


def _parts(file: Path) -> Iterator[dict[str, Any]]:
    """A file's tensors, a few at a time. It is mapped anew for each part, since pages stay resident once read."""
    tensors, part = _read(file), dict[str, Any]()
    for name in list(tensors):
        if sum(each.nbytes for each in part.values()) >= _PART_BYTES:
            yield part
            tensors, part = _read(file) if zipfile.is_zipfile(file) else tensors, {}
        part[name] = tensors[name]
    yield part


def save_tensors(tensors: Mapping[str, Any], path: Path) -> None:
    """Save torch tensors. safetensors refuses those that share memory, as tied ones do, so these are copied."""
    from safetensors.torch import save_file

    first = {tensor.untyped_storage().data_ptr(): name for name, tensor in reversed(list(tensors.items()))}
    owners = set(first.values())
    apart = {name: (each if name in owners else each.clone()).contiguous() for name, each in tensors.items()}
    save_file(apart, path, {"format": "pt"})


def _read(file: Path) -> dict[str, Any]:
    """Map the file, so that it takes no memory. Files from before torch 1.6 are not archives, and must be read."""
    import torch

    try:
        return dict(torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file)))
    except Exception as error:  # unpickling can raise nearly anything
        raise InputError(
            f"{file} is damaged, or holds something other than weights ({type(error).__name__}). "
            "Download it again; in a git clone, run `git lfs pull`."
        ) from None

"""The files of a model folder: which of them hold the weights, and whether they may be loaded."""

import json
import re
from pathlib import Path
from typing import Any, Literal

from modelyard.core.errors import InputError
from modelyard.core.schema import Trust

WeightFormat = Literal["safetensors", "pickle", "gguf"]
_GGUF_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"{path} is missing. Copy or download the whole folder again.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Fix it or download it again.") from None
    if not isinstance(data, dict):
        raise InputError(f"{path} must hold a JSON object. Fix it or download it again.")
    return data


def write_json(data: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(data, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def weight_files(folder: Path, trust: Trust) -> tuple[WeightFormat, list[Path]]:
    """The format and the files of a model's weights. A missing shard is an error.

    Like transformers, this prefers safetensors to pickles. GGUF comes last.
    """
    if files := _shards(folder, "model.safetensors"):
        return "safetensors", files
    if files := _shards(folder, "pytorch_model.bin"):
        check_pickle(files[0], trust)
        return "pickle", files
    if files := _gguf_parts(folder):
        return "gguf", files
    if (folder / "adapter_config.json").exists():
        raise InputError(
            f"{folder} holds an adapter, not a model. Give it as `adapter`, with its `base_model`."
        )
    if stray := sorted(folder.glob("model-*-of-*.safetensors")):
        raise InputError(
            f"{folder} has {stray[0].name} but no model.safetensors.index.json. Download that too."
        )
    raise InputError(f"{folder} has no weights. Expected model.safetensors, its shards, or a .gguf file.")


def check_pickle(path: Path, trust: Trust) -> None:
    if not trust.allow_pickle:
        raise InputError(
            f"{path} holds pickled weights, which can run code when loaded. Use a copy in safetensors, "
            "or, if you trust its author, set `trust: {allow_pickle: true}` in the settings (modelyard.yaml)."
        )


def _shards(folder: Path, name: str) -> list[Path]:
    index = folder / f"{name}.index.json"
    if (folder / name).is_file():
        return [folder / name]
    if not index.is_file():
        return []
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise InputError(f"{index} has no weight_map. Download it again.")
    names = sorted({str(shard) for shard in places.values()})
    if outside := [shard for shard in names if Path(shard).name != shard]:
        raise InputError(
            f"{index} names {outside[0]}, which is outside its folder. Keep the shards beside it."
        )
    if name.endswith(".safetensors") and (other := [n for n in names if not n.endswith(".safetensors")]):
        raise InputError(f"{index} names {other[0]}, which is not a safetensors file. Download it again.")
    return _all_present(folder, names)


def _gguf_parts(folder: Path) -> list[Path]:
    names = sorted(path.name for path in folder.glob("*.gguf") if "mmproj" not in path.name)
    if not names:
        return []
    parts = names[:1]
    if split := _GGUF_PART.fullmatch(names[0]):
        parts = [f"{split[1]}-{part:05}-of-{split[2]}.gguf" for part in range(1, int(split[2]) + 1)]
    if not set(names) <= set(parts):
        raise InputError(
            f"{folder} holds several models: {', '.join(names)}. Give a folder with one of them."
        )
    return _all_present(folder, parts)


def _all_present(folder: Path, names: list[str]) -> list[Path]:
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise InputError(f"{folder} lacks the shard {', '.join(missing)}. Copy or download the model again.")
    return [folder / name for name in names]

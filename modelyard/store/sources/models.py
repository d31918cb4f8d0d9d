"""Chooses and fetches the files of a model on the Hub, in S3 or in the store.

It can also fetch just an outline: the model's folder with only the headers of its weights. That takes a few
small downloads, and is enough to inspect the model and to tokenize.
"""

import hashlib
import json
import re
import uuid
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from modelyard.core.errors import InputError, TransientError
from modelyard.core.redaction import redact
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.schema import Trust
from modelyard.store.interface import Store
from modelyard.store.manifest import Manifest
from modelyard.store.sources.remote import PinnedSource, Remote, fetch_files

_SUPPORT_FILES = (
    *("*config.json", "*token*.json", "tekken.json", "vocab.json", "vocab.txt", "merges.txt", "*.model"),
    *("*.tiktoken", "*.jinja", "chat_*.json", "config_sentence_transformers.json"),
)
_NESTED_SUPPORT_FILES = ("additional_chat_templates/*.jinja", "1_Pooling/config.json")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d+)-of-(?P<count>\d{1,6})(?P<suffix>\.\w+)")
# In order of preference: Q8_0, which is closest to the original while still fast, then smaller quantizations down
# to 4 bits, then the unquantized files, and last those with the fewest bits.
_GGUF_ORDER = ("q8_0", "q6_k", "q5_k_m", "q5", "q4_k_m", "q4", "f16", "f32", "q3", "q2")

_LONGEST_HEADER_BYTES = 100 * 10**6  # safetensors refuses more
_GGUF_HEADER_BYTES = 32 * 2**20  # GGUF states no header length; the largest vocabularies take half of this

_HUB_ID = re.compile(
    r"(?:hf://)?(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)"
    r"(?:/(?P<file>[^@:]+\.gguf)|:(?P<quantization>[\w.-]+))?"
    r"(?:@(?!.*\.\.)(?P<revision>\w[\w./+-]*))?"
)

FolderReference = Manifest | PinnedSource
"""An artifact in the store, or a model that is downloaded from where it lives."""


# Choosing a model's files


def choose_files(names: Iterable[str], trust: Trust, origin: str, gguf: str = "") -> list[str]:
    """Choose a model's configuration, tokenizer and one set of weights among a repository's files.

    `gguf` asks for GGUF weights, by file name or by quantization.
    The weights come last, so that a cache that holds all of them holds the whole model.
    """
    names = sorted(names)
    top = [name for name in names if "/" not in name and not name.startswith(".")]
    support = [name for name in top if any(fnmatchcase(name, pattern) for pattern in _SUPPORT_FILES)]
    support += [name for name in names if any(fnmatchcase(name, each) for each in _NESTED_SUPPORT_FILES)]
    if trust.allow_remote_code:
        support += [name for name in top if name.endswith(".py")]

    weights = [] if gguf else _weights(top, "model", ".safetensors", origin)
    if not weights and (gguf or any(name.endswith(".gguf") for name in names)):
        return support + _gguf_weights(names, gguf, origin)
    if not weights and trust.allow_pickle:
        weights = _weights(top, "pytorch_model", ".bin", origin)
    if not weights:
        raise InputError(_without_weights(top, trust, origin))
    config = "adapter_config.json" if weights[0].startswith("adapter_") else "config.json"
    if config not in top:
        raise InputError(f"{origin} has no {config}. Use a model saved with `save_pretrained`.")
    return support + weights


def _check_index(folder: Path, origin: str) -> None:
    """Refuse a model that lacks a shard which its index names."""
    for index in folder.glob("*.index.json"):
        try:
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(f"{index.name} of {origin} is damaged. Upload it again.") from None
        _refuse_missing(sorted(map(str, shards - {path.name for path in folder.iterdir()})), origin)


def _weights(top: list[str], stem: str, suffix: str, origin: str) -> list[str]:
    """The weights that transformers would load, without the copies that repositories keep beside them."""
    index = f"{stem}{suffix}.index.json"
    if stem + suffix in top:
        return [stem + suffix]
    shards = [
        name for name in top if name.startswith(stem) and name.endswith(suffix) and _SHARD.fullmatch(name)
    ]
    shards = [name for name in shards if not re.search(r"\.(fp|bf)\d+-", name)]
    if index in top:
        others = [name for name in top if name.endswith(suffix)]
        shards = shards or [name for name in others if not name.startswith(("consolidated", "training_args"))]
        if not shards:
            raise InputError(f"{origin} has {index} but none of its shards. Upload them.")
        _check_shards(shards, origin)
        return [index, *shards]
    if shards:
        raise InputError(f"{origin} has shards but lacks {index}. Upload it.")
    return [name for name in top if name == f"adapter_model{suffix}"]


def _gguf_weights(names: list[str], wanted: str, origin: str) -> list[str]:
    models: dict[str, list[str]] = {}
    for name in names:
        if name.endswith(".gguf") and not re.search("mmproj|imatrix", name.lower()):
            shard = _SHARD.fullmatch(name)
            models.setdefault(shard["stem"] if shard else name.removesuffix(".gguf"), []).append(name)
    if not models:
        raise InputError(f"{origin} has no GGUF file. Name the model's folder or repository alone.")

    def rank(model: str) -> tuple[int, int]:
        places = [place for place, word in enumerate(_GGUF_ORDER) if word in model.lower()]
        return min(places, default=len(_GGUF_ORDER)), len(model)

    ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}$", re.IGNORECASE)
    matching = [model for model in models if not wanted or wanted in models[model] or ending.search(model)]
    if not matching:
        available = ", ".join(shards[0] for shards in models.values())
        raise InputError(f"{origin} has no GGUF file for '{wanted}'. It has: {available}.")
    shards = models[min(matching, key=rank)]
    _check_shards(shards, origin)
    return shards


def _check_shards(names: list[str], origin: str) -> None:
    shards = [shard for name in names if (shard := _SHARD.fullmatch(name))]
    missing: set[str] = set()
    for stem, count, suffix in {shard.group("stem", "count", "suffix") for shard in shards}:
        present = [shard["number"] for shard in shards if shard.group("stem", "count") == (stem, count)]
        numbers = set(map(int, present))
        first = 0 if 0 in numbers else 1
        absent = set(range(first, first + int(count))) - numbers
        missing |= {f"{stem}-{number:0{len(present[0])}}-of-{count}{suffix}" for number in absent}
    _refuse_missing(sorted(missing), origin)


def _refuse_missing(shards: list[str], origin: str) -> None:
    if shards:
        more = f" and {len(shards) - 5} more" if len(shards) > 5 else ""
        raise InputError(f"{origin} lacks {', '.join(shards[:5])}{more}. Upload every shard of the weights.")


def _without_weights(top: list[str], trust: Trust, origin: str) -> str:
    pickles = [name for name in top if name.endswith(_PICKLES) and name != "training_args.bin"]
    if pickles and not trust.allow_pickle:
        return (
            f"{origin} has only pickled weights ({pickles[0]}), which can run code when loaded. Use a "
            "safetensors copy, or set `allow_pickle: true` under `trust` in the settings if you trust it."
        )
    return f"{origin} has no weights that can be loaded: no model.safetensors, shards of it, or GGUF file."


# Outlines


def is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".gguf", ".bin"))


def _write_outline(
    remote: Remote, pinned: PinnedSource, cached: Path, folder: Path, reporter: Reporter
) -> None:
    """Fill `folder`, giving each weights file its real header and size but no data. Downloads go to `cached`."""
    small = {name: file for name, file in pinned.files.items() if not is_weights(name)}
    fetch_files(remote, pinned.model_copy(update={"files": small}), cached, reporter, links=True)
    for done, name in enumerate(pinned.files):
        reporter.progress(f"Reading the headers of {pinned.address}", done, len(pinned.files))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name in small:
            (folder / name).symlink_to((cached / name).absolute())
            continue
        size, header = _size_and_header(remote, pinned, name, cached / f"{name}.header")
        with (folder / name).open("wb") as file:
            file.write(header)
            file.truncate(size)


def _read_start(remote: Remote, pinned: PinnedSource, name: str, count: int) -> tuple[int, bytes]:
    read = partial(remote.read_start, name, pinned.files[name], pinned.revision, count)
    return remote.guarded(read, f"{name} of {pinned.address}")


def _size_and_header(remote: Remote, pinned: PinnedSource, name: str, cached: Path) -> tuple[int, bytes]:
    if cached.is_file():
        stored = cached.read_bytes()
        return int.from_bytes(stored[:8]), stored[8:]
    size, header = _read_start(remote, pinned, name, _GGUF_HEADER_BYTES if name.endswith(".gguf") else 8)
    if name.endswith(".safetensors"):
        if (length := 8 + int.from_bytes(header, "little")) > min(size, _LONGEST_HEADER_BYTES):
            raise InputError(f"{name} of {pinned.address} is not a safetensors file. Use another revision.")
        size, header = _read_start(remote, pinned, name, length)
    cached.parent.mkdir(parents=True, exist_ok=True)
    draft = cached.with_name(f".{uuid.uuid4().hex}.partial")
    draft.write_bytes(size.to_bytes(8) + header)
    draft.replace(cached)
    return size, header


# Pinning and fetching


def pin_model(address: str, trust: Trust) -> PinnedSource:
    """Resolve `owner/name[:QUANT | /FILE.gguf][@revision]` or `s3://bucket/path`. Downloads nothing."""
    remote = _remote(address)
    revision, files = remote.list_files()
    try:
        needed = choose_files(files, trust, address, gguf=remote.selector)
    except InputError:
        if remote.outage:  # the listing came from an incomplete cache, so the model is not at fault
            raise remote.outage from None
        raise
    return PinnedSource(address=address, revision=revision, files={name: files[name] for name in needed})


def fetch_model(pinned: PinnedSource, cache: Path, reporter: Reporter) -> Path:
    """Fetch the pinned files into a folder under `cache`. A Hub model's files are links into the Hub cache."""
    folder = cache / _folder_name(pinned)
    fetch_files(_remote(pinned.address), pinned, folder, reporter, links=True)
    _check_index(folder, pinned.address)
    return folder


def outline_model(pinned: PinnedSource, cache: Path, folder: Path, reporter: Reporter) -> None:
    """Fill `folder` as `fetch_model` would, but download no more of the weights than their headers."""
    _write_outline(
        _remote(pinned.address), pinned, cache / f"{_folder_name(pinned)}-outline", folder, reporter
    )
    _check_index(folder, pinned.address)


def check_access(pinned: PinnedSource) -> None:
    """Raise if these credentials may not read the weights. An outage does not count as a refusal."""
    with suppress(TransientError):
        _read_start(_remote(pinned.address), pinned, [*pinned.files][-1], 1)


def _folder_name(pinned: PinnedSource) -> str:
    identity = "\n".join([pinned.revision, *sorted(pinned.files)])
    return hashlib.sha256(identity.encode()).hexdigest()[:32]


def _remote(address: str) -> Remote:
    if address.startswith("s3://"):
        from modelyard.store.sources.s3 import S3

        return S3(address)
    match = _HUB_ID.fullmatch(address)
    if match is None:
        raise InputError(
            f"'{redact(address)}' is not a folder that exists, an s3:// address or a Hub id "
            "(owner/name or owner/name@revision)."
        )
    from modelyard.store.sources.hub import Hub

    selector = match["file"] or match["quantization"] or ""
    return Hub(address, "model", match["repository"], match["revision"], selector)


# Folders that any machine can fetch for itself, from the store or from their source


class Folders:
    def __init__(self, store: Store, model_cache: Path) -> None:
        self.store = store
        self._model_cache = model_cache

    def open(self, reference: FolderReference, reporter: Reporter = SILENT, user: Path | None = None) -> Path:
        """Get the folder onto this machine. It must not be changed, and may hold symbolic links."""
        if isinstance(reference, Manifest):
            return self.store.open(reference, reporter, user)
        return fetch_model(reference, self._model_cache, reporter)

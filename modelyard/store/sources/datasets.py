"""Finds the data files in a folder, a bucket or a dataset repository."""

import logging
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath

from modelyard.core.errors import InputError, NotFoundError
from modelyard.core.redaction import redact
from modelyard.core.reporting import Reporter
from modelyard.store.sources.remote import PinnedSource, Remote, fetch_files

_REPOSITORY = re.compile(
    r"(?P<scheme>hf|modelscope)://(?:datasets/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)"
    r"(?:@(?![^/]*\.\.)(?P<revision>refs/(?:convert|pr)/\w+|\w[\w.+-]*))?(?:/(?P<path>.*))?"
)
_DATA_FILE = re.compile(r"\.(json|jsonl|ndjson|csv|tsv|xlsx|parquet)(\.gz)?$", re.IGNORECASE)
_PROSE_FILE = re.compile(r"(^|/)(?!(readme|licen[sc]e|requirements)[^/]*$)[^/]*\.txt(\.gz)?$", re.IGNORECASE)
_METADATA_FILES = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(set)?(?![a-z])", re.IGNORECASE)
_OTHER_SPLIT = re.compile(
    r"(?<![a-z])(test(ing)?|val(id(ate|ation)?)?|dev|eval(uation)?|h[eo]ld[-_ ]?out)(set)?(?![a-z])",
    re.IGNORECASE,
)
_ONLY_A_SPLIT = re.compile(rf"{_OTHER_SPLIT.pattern}([-_]?(set|data|\d+|of))*+(\..*)?", re.IGNORECASE)
_FORMATS = "JSON, JSON Lines, CSV, TSV, xlsx, Parquet or text"
_log = logging.getLogger(__name__)


def is_remote(address: str) -> bool:
    return re.match(r"[A-Za-z][\w+]+://", address) is not None


def is_test_split(name: str) -> bool:
    """Whether a split's name, such as `TEST` or `validation_matched`, says that it is not for training."""
    words = name.split()
    # In a phrase such as "blood test" or "dev tools", the word is only part of a subject.
    return bool(_OTHER_SPLIT.match(words[0]) if len(words) == 1 else _ONLY_A_SPLIT.fullmatch("_".join(words)))


def data_files(path: Path) -> list[Path]:
    """List the training data in and below a folder, in a fixed order. A file gives just itself."""
    if not path.exists():
        raise NotFoundError(f"{path} does not exist. Check the spelling.")
    if not path.is_dir():
        return [path]
    inside = (file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
    names = _training_data(inside, str(path))
    if not names:
        raise InputError(f"{path} holds no data file. Add {_FORMATS} files.")
    return [path / name for name in names]


def pin_dataset(address: str) -> PinnedSource:
    """Resolve `s3://bucket/path`, or `hf://` or `modelscope://` `owner/name[@revision][/path]`."""
    remote = _remote(address)
    revision, files = remote.list_files()
    names = _selected(list(files), remote.selector.strip("/"), address)
    if not names:
        some = ", ".join(sorted(_data_among(files), key=lambda name: _split_of(name) is _OTHER_SPLIT)[:10])
        raise NotFoundError(
            f"{address} matches no {_FORMATS} file. "
            + (f"There are: {some}." if some else "A dataset that is only a loading script cannot be read.")
        )
    if not remote.selector and not address.startswith("s3://"):
        _refuse_several_subsets(names, address)
    return PinnedSource(address=address, revision=revision, files={name: files[name] for name in names})


def fetch_dataset(pinned: PinnedSource, destination: Path, reporter: Reporter) -> None:
    """Write each pinned file to `destination / name`. Files that a failed try finished are kept."""
    fetch_files(_remote(pinned.address), pinned, destination, reporter, links=False)


def fetch_beside(pinned: PinnedSource, names: Iterable[str], destination: Path, reporter: Reporter) -> None:
    """Fetch more files of a pinned source, such as the pictures that its rows name. Those it lacks are passed over."""
    remote = _remote(pinned.address)
    revision, files = remote.list_files()
    wanted = {name: files[name] for name in sorted(names) if name in files}
    if wanted and revision != pinned.revision:
        raise InputError(f"{pinned.address} changed after it was pinned. Submit again to use the new one.")
    fetch_files(remote, pinned.model_copy(update={"files": wanted}), destination, reporter, links=False)


def _selected(names: list[str], selector: str, address: str) -> list[str]:
    if selector in names:
        return [selector]
    if any(wildcard in selector for wildcard in "*?["):
        matching = sorted(name for name in names if fnmatchcase(name, selector))
        return list(filter(_DATA_FILE.search, matching)) or list(filter(_PROSE_FILE.search, matching))
    folder = f"{selector}/".lstrip("/")
    inside = (name.removeprefix(folder) for name in names if name.startswith(folder))
    return [folder + name for name in _training_data(inside, address)]


def _data_among(names: Iterable[str]) -> list[str]:
    """Choose the data files. A .txt file counts as data only if there is nothing else, since it may be a note."""
    visible = sorted(
        name
        for name in names
        if PurePosixPath(name).name not in _METADATA_FILES
        and not any(segment.startswith((".", "~$", "__MACOSX")) for segment in name.split("/"))
    )
    return list(filter(_DATA_FILE.search, visible)) or list(filter(_PROSE_FILE.search, visible))


def _training_data(names: Iterable[str], source: str) -> list[str]:
    """Choose the data files among `names`. Those named as test data are left out, unless there are no others."""
    splits = {name: _split_of(name) for name in _data_among(names)}
    others = {name for name, split in splits.items() if split is _OTHER_SPLIT}
    if _TRAIN not in splits.values():
        # With no `train` file the names may not be splits at all, so `test.csv` is left out but `blood_test.csv`
        # is kept.
        others = {name for name in others if any(map(_ONLY_A_SPLIT.fullmatch, name.split("/")))}
    if not others or len(others) == len(splits):
        return list(splits)
    _warn_left_out(source, tuple(sorted(others)))
    return [name for name in splits if name not in others]


def _split_of(name: str) -> re.Pattern[str] | None:
    """The pattern of the split that a file belongs to. The innermost name in its path decides."""
    segments = reversed(name.split("/"))
    return next((split for each in segments for split in (_TRAIN, _OTHER_SPLIT) if split.search(each)), None)


@lru_cache(maxsize=256)  # warn only once, although a submission lists its folder several times
def _warn_left_out(source: str, names: tuple[str, ...]) -> None:
    more = f" and {len(names) - 10:,} more" if len(names) > 10 else ""
    _log.warning(
        f"{redact(source)}: these files are named as test or validation data, and are left out: "
        f"{', '.join(names[:10])}{more}. To train on one, add it to `dataset` by name."
    )


def _refuse_several_subsets(names: list[str], address: str) -> None:
    """Refuse a repository with several subsets, which are usually the same data in other forms."""
    subsets = sorted({re.sub(r"[-_]?\d+(-of-\d+[^/]*|\.[a-z.]+)$", "*", name) for name in names})
    if len(subsets) > 1:
        raise InputError(
            f"{address} has several sets of data: {', '.join(subsets[:20])}. "
            f"Name one, as in {address.rstrip('/')}/{subsets[0]}, or end the address with /* for every file."
        )


def _remote(address: str) -> Remote:
    if address.startswith("s3://"):
        from modelyard.store.sources.s3 import S3

        return S3(address)
    match = _REPOSITORY.fullmatch(address)
    if match is None:
        raise InputError(
            f"'{redact(address)}' is not a dataset address. Use a file, a folder, s3://bucket/path, "
            "hf://datasets/owner/name or modelscope://owner/name."
        )
    if match["scheme"] == "hf":
        from modelyard.store.sources.hub import Hub

        return Hub(address, "dataset", match["repository"], match["revision"], match["path"] or "")
    from modelyard.store.sources.modelscope import ModelScope

    return ModelScope(address, match["repository"], match["revision"], match["path"] or "")

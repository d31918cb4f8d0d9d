"""Finds the picture files that a data file's rows name, and takes them along wherever that file is copied.

A row's path is relative to its data file, and cannot leave that file's folder. A copy of the data, such as a snapshot
or an upload, keeps each picture beside the data file as `pictures/HASH`, where the hash is that of the path as the row
writes it. So the rows need no rewriting, and no name that a user chose becomes a path in the store.
"""

import hashlib
import posixpath
import re
import tempfile
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from modelyard.chat.pictures import (
    MAX_PICTURE_BYTES,
    PICTURES_FOLDER,
    check_file_size,
    is_data_url,
    referenced_hash,
)
from modelyard.core.errors import InputError
from modelyard.core.reporting import Reporter
from modelyard.datasets.config import Columns
from modelyard.datasets.content import PICTURE_COLUMNS, addresses_of, is_picture_part
from modelyard.datasets.layouts import ColumnFinder
from modelyard.datasets.records import GUESS, column_key, scan_records, with_paths
from modelyard.datasets.values import BadRecordError, max_unpacked_bytes, parsed
from modelyard.store.sources.datasets import fetch_beside, fetch_dataset, is_remote
from modelyard.store.sources.remote import PinnedSource

_COPY = re.compile(rf"(?:^|/){PICTURES_FOLDER}/[0-9a-f]{{64}}$")
_PACKED = (b"\x1f\x8b", b"PAR1", b"PK\x03\x04")
_MENTION = re.compile(rb"image|picture:")
_BLOCK_BYTES = 2**22


def is_picture_copy(name: str) -> bool:
    """Whether a file of a snapshot or an upload is a picture, and so holds no rows."""
    return _COPY.search(name) is not None


def without_pictures(files: Mapping[str, Path]) -> dict[str, Path]:
    return {name: path for name, path in files.items() if not is_picture_copy(name)}


def copy_name(address: str) -> str:
    """Where a copy of the data keeps the picture at this address, relative to the data file."""
    digest = (
        referenced_hash(address) or hashlib.sha256(_normalized(address).encode(errors="replace")).hexdigest()
    )
    return f"{PICTURES_FOLDER}/{digest}"


def find_picture(address: str, folder: Path) -> Path:
    """The file that a row's path names. `folder` is that of the row's data file."""
    root = folder.resolve()
    for name in (copy_name(address), _normalized(address)):
        with suppress(OSError, ValueError, RuntimeError):  # a name that is too long, or a loop of links
            if not (path := (root / name).resolve()).is_relative_to(root):
                raise BadRecordError(
                    f"its picture {address[:200]!r} is outside the data file's folder. Move it in there, and "
                    "give its path from there."
                )
            if path.is_file():
                return path
    raise BadRecordError(
        f"its picture {address[:200]!r} is missing. A path starts in the data file's folder. In a bucket, name "
        "that whole folder as the dataset. With an upload, send a zip file of the pictures as `pictures`."
    )


def with_pictures(files: Mapping[str, Path], columns: Collection[str] = ()) -> dict[str, Path]:
    """The data files, and the pictures that they name. `columns` are those that a spec names as `images`."""
    found = dict(files)
    for name, path in files.items():
        found |= pictures_beside(name, path, addresses_in_file(path, columns))
    return found


def pictures_beside(name: str, path: Path, addresses: Iterable[str]) -> dict[str, Path]:
    """The files at these addresses, by their names in a copy that has the data file at `path` as `name`."""
    found = {}
    for address in addresses:
        with suppress(BadRecordError):  # reading the rows will report it
            if not is_remote(address):
                copy = posixpath.join(posixpath.dirname(name), copy_name(address))
                found[copy] = find_picture(address, path.parent)
    return found


def copies_named(name: str, path: Path, records: Iterable[Any]) -> dict[str, Path]:
    """The pictures beside a stored data file that any column of these records names.

    Only a spec says which column holds the pictures, and an upload may not have met its spec yet.
    """
    if not (path.parent / PICTURES_FOLDER).is_dir():
        return {}
    copies = {copy_name(text) for record in records for text in _texts(record)}
    return {
        posixpath.join(posixpath.dirname(name), copy): path.parent / copy
        for copy in copies
        if (path.parent / copy).is_file()
    }


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, value.strip())
        value = parsed(value)
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def addresses_in_file(path: Path, columns: Collection[str] = ()) -> list[str]:
    """The paths and URLs of a data file's pictures. This looks at raw records, so it needs no layout."""
    found: dict[str, None] = {}
    with suppress(InputError, OSError):  # reading the rows will report it
        if columns or _may_name_pictures(path):
            is_known = ColumnFinder(Columns(images=next(iter(columns), None))).is_known
            for record in scan_records(path, path.name, is_known, GUESS, []):
                found |= dict.fromkeys(addresses_in_record(record.value, columns))
    return list(found)


def addresses_in_record(record: Any, columns: Collection[str] = ()) -> Iterator[str]:
    if isinstance(record, dict):
        named = {*PICTURE_COLUMNS, *map(column_key, columns)}
        yield from (each for each in _addresses(with_paths(record, columns), named) if not is_data_url(each))


def _addresses(value: Any, columns: Collection[str]) -> Iterator[str]:
    if isinstance(value, str) and referenced_hash(value):
        yield value
    elif isinstance(value, str) and "image" in value:
        value = parsed(value)
    if isinstance(value, list):
        for item in value:
            yield from _addresses(item, columns)
    elif isinstance(value, dict):
        for key, item in {"image": value}.items() if is_picture_part(value) else value.items():
            if column_key(key) in columns:
                with suppress(BadRecordError):
                    yield from filter(None, addresses_of(item, embedded=False))
            elif isinstance(item, str | list | dict):
                yield from _addresses(item, columns)


def _may_name_pictures(path: Path) -> bool:
    """A quick test, which spares most files of plain text from being parsed."""
    with path.open("rb") as file:
        block = file.read(_BLOCK_BYTES)
        if block.startswith(_PACKED) or b"\0" in block:  # the latter is UTF-16
            return True
        while not _MENTION.search(block.lower()):
            if not (more := file.read(_BLOCK_BYTES)):
                return False
            block = block[-8:] + more
    return True


def _normalized(address: str) -> str:
    return address if is_remote(address) else posixpath.normpath(address.replace("\\", "/"))


# Datasets that come from another machine.


def fetch_with_pictures(
    pinned: PinnedSource, folder: Path, reporter: Reporter, columns: Collection[str] = ()
) -> dict[str, Path]:
    """Fetch a remote dataset, and those files of its source that its rows name. Returns the data files."""
    fetch_dataset(pinned, folder, reporter)
    named = {
        posixpath.join(posixpath.dirname(name), _normalized(address))
        for name in pinned.files
        for address in addresses_in_file(folder / name, columns)
        if not is_remote(address)
    }
    if named:
        fetch_beside(pinned, named, folder, reporter)
    return {name: folder / name for name in pinned.files}


@contextmanager
def zipped_pictures(file: Path, columns: Collection[str] = ()) -> Iterator[Path | None]:
    """A zip file of the pictures that a data file names, to upload with it. None if it names none."""
    if not (pictures := pictures_beside(file.name, file, addresses_in_file(file, columns))):
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="modelyard-") as folder:
        with zipfile.ZipFile(path := Path(folder, "pictures.zip"), "w", strict_timestamps=False) as archive:
            for name, picture in pictures.items():
                archive.write(picture, name)
        yield path


def unzip(path: Path, folder: Path) -> dict[str, Path]:
    """Unpack a zip file whose entries are named as rows name them, for a data file that is in `folder`."""
    found = {}
    (folder / PICTURES_FOLDER).mkdir(exist_ok=True)
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
            if sum(entry.file_size for entry in entries) > max_unpacked_bytes(file):
                raise InputError("`pictures` unpacks to more than 100 times its size. Zip only the pictures.")
            for entry in entries:
                check_file_size(entry.file_size, f"`pictures`: {entry.filename[:200]!r}")
                is_copy = entry.filename.startswith(PICTURES_FOLDER) and _COPY.fullmatch(entry.filename)
                name = entry.filename if is_copy else copy_name(entry.filename)
                found[name] = folder / name
                with archive.open(entry) as picture:
                    found[name].write_bytes(picture.read(MAX_PICTURE_BYTES))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"`pictures` cannot be read as a zip file ({error}). Zip them again.") from None
    return found

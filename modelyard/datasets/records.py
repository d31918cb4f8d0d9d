"""Reads the records of a data file in any supported format.

The file's content decides its format and encoding. Its name only breaks ties.
"""

import gzip
import io
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, cast

from modelyard.core.errors import InputError, NotFoundError
from modelyard.datasets.logs import with_traces_split
from modelyard.datasets.tables import IsKnown, delimited_records, is_prose, prose_records
from modelyard.datasets.values import (
    TOO_LONG,
    BadRecordError,
    RawRecord,
    check_value,
    json_records,
    looks_like_json,
    parsed,
)

GUESS = "guess"
"""Pass this as the encoding to accept whichever one chardet finds likeliest."""
_BLOCK_BYTES = 2**16
_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")

_USUAL_COLUMNS = (
    *("text", "prompt", "completion", "question", "answer", "messages", "turns", "label"),
    *("model_a", "model_b", "left", "right", "winner"),
)
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Excel file. Save it as xlsx or CSV",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
    b"\xff\xff\xff\xff": "an Arrow file. Write it with `Dataset.to_parquet`",
    b"%PDF": "a PDF. Save the data as CSV or JSON Lines",
    b"<!DOCTYPE": "a web page, not the data. Download the raw file",
}


def detect_encoding(file: IO[bytes], name: str, stated: str | None, notes: list[str]) -> str:
    import chardet

    # ASCII reveals nothing about the encoding, so the sample starts at the first block that has anything else.
    blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
    sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    encoding = chardet.detect(
        sample + next(blocks, b""),
        encoding_era=chardet.EncodingEra.MODERN_WEB,
        prefer_superset=True,
        compat_names=False,
    )["encoding"]
    if stated and stated != GUESS and encoding not in _WITH_BYTE_ORDER_MARK:
        return stated
    if encoding is None:
        raise InputError(f"{name} is not a text file. Save it as JSON, JSON Lines, CSV, xlsx or Parquet.")
    if encoding.startswith("utf"):
        return encoding
    if sample.isascii():
        return "utf-8"
    if not stated:
        # chardet is as confident about UTF-8 with one damaged byte as about a real Windows-1252 file.
        raise InputError(
            f"{name} is not valid UTF-8: it has a damaged byte, or is in another encoding, perhaps {encoding}. "
            'Save it as UTF-8 (in Excel, "CSV UTF-8"). For a dataset you can also name its encoding, as in '
            f"`encoding: {encoding}` or --encoding {encoding}; with `utf-8`, only the damaged rows are bad."
        )
    notes.append(f"{name} is not UTF-8 and was read as {encoding}. If the text looks wrong, set `encoding`.")
    return encoding


def read_records(
    path: Path, expected: Collection[str] = _USUAL_COLUMNS, encoding: str | None = None
) -> Iterator[dict[str, Any]]:
    """Read a table's records, with lower-case keys. The `expected` columns help to find the header."""
    names = set(map(column_key, expected))
    records = scan_records(path, str(path), lambda cell: column_key(cell) in names, encoding, [])
    for row, record in enumerate(records, start=1):
        if record.fault:
            raise InputError(f"{place(str(path), row, record.line)}: {record.fault}")
        yield record.value


def scan_records(
    path: Path,
    name: str,
    is_known: IsKnown,
    encoding: str | None,
    notes: list[str],
    may_be_prose: bool = False,
) -> Iterator[RawRecord]:
    """Read a file's records, bad ones included. Raises only where the rest of the file cannot be read."""
    if not path.exists():
        raise NotFoundError(f"{name} does not exist. Check the spelling.")
    if not path.is_file():
        raise InputError(f"{name} is not an ordinary file. Name the file that holds the data.")
    try:
        with ExitStack() as stack:
            records = _by_format(_unpacked(path, stack), name, is_known, encoding, notes, may_be_prose)
            for record in with_traces_split(records):
                try:
                    yield record if record.fault else RawRecord(record.line, _fields(record.value))
                except BadRecordError as fault:
                    yield RawRecord(record.line, None if str(fault) == TOO_LONG else record.value, str(fault))
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise InputError(f"{name} is a damaged or unfinished gzip file. Compress it again.") from None
    except UnicodeError as error:
        raise InputError(f"{name} cannot be decoded ({error}). Save it as UTF-8.") from None
    except PermissionError:
        raise InputError(f"{name} may not be read. Check its permissions.") from None


def place(name: str, row: int, line: int | None) -> str:
    return f"{name}, row {row}" if line in (None, row) else f"{name}, row {row} (line {line})"


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """Normalize a column's name, so that `Model A`, `model-a` and `model_a` are one column."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"\[(\d+)\]", r".\1", name.strip().lower()))


def with_paths(fields: dict[str, Any], paths: Iterable[str]) -> dict[str, Any]:
    """Make a column of each dotted path, such as `inputs.question` or `answers.0`.

    Each object on the way is spread into columns, so that its other keys can be reported as unused.
    """
    wanted = [column_key(path) for path in paths]
    for path in (path for path in wanted if "." in path):
        reached = ""
        while path not in (keys := {column_key(key): key for key in fields}):
            parents = [key for key in keys if path.startswith(f"{key}.") and len(key) > len(reached)]
            if not parents:
                break
            reached = max(parents, key=len)
            parent = keys[reached]
            value = parsed(fields[parent])
            if not isinstance(value, dict):  # a single value counts as a list of one
                value = dict(enumerate(value if isinstance(value, list) else [value]))
            others = {key: item for key, item in fields.items() if key != parent or reached in wanted}
            fields = {f"{parent}.{key}".lower(): item for key, item in value.items()} | others
    return fields


def _unpacked(path: Path, stack: ExitStack) -> IO[bytes]:
    file = stack.enter_context(path.open("rb"))
    if file.peek(2).startswith(b"\x1f\x8b"):
        return cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=file)))
    return file


def _by_format(
    file: IO[bytes], name: str, is_known: IsKnown, encoding: str | None, notes: list[str], may_be_prose: bool
) -> Iterator[RawRecord]:
    magic = file.read(32)
    file.seek(0)
    if magic.startswith(b"PAR1"):
        from modelyard.datasets.parquet import parquet_records

        return parquet_records(file, name)
    if magic.startswith(b"PK\x03\x04"):
        from modelyard.datasets.workbooks import workbook_records

        return workbook_records(file, name, is_known, notes)
    for start, what in _OTHER_FORMATS.items():
        if magic.startswith(start):
            raise InputError(f"{name} is {what}.")

    encoding = detect_encoding(file, name, encoding, notes)
    file.seek(0)
    # Bytes that do not decode are kept as surrogates, so that their record is reported and not the file.
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    head = text.read(4096)
    text.seek(0)
    if looks_like_json(head) or re.search(r"\.(nd)?jsonl?(\.gz)?$", name, re.IGNORECASE):
        return json_records(text, name)
    if may_be_prose and is_prose(head, is_known):
        notes.append(f"{name} is read as plain text, with each line as a row.")
        return prose_records(text)
    return delimited_records(text, name, is_known, notes)


def _fields(value: object) -> dict[str, Any]:
    if isinstance(value, str):
        value = {"text": value}
    check_value(value)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return {"messages": value}
    if not isinstance(value, dict):
        raise BadRecordError(f"it is {str(value)[:40]}, where an object with named fields should be.")
    if value and all(isinstance(column, dict) and "0" in column for column in value.values()):
        raise BadRecordError("it holds whole columns. In pandas, write it with `orient='records'`.")
    fields = {key.strip().lower(): item for key, item in value.items()}
    if len(fields) < len(value):
        raise BadRecordError("two of its keys differ only in case or spaces. Keep one.")
    return fields

"""One record as a reader found it, and the limits that every format shares."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import IO, Any, NamedTuple

from modelyard.chat.messages import Tool

MAX_RECORD_CHARACTERS = 4_000_000
MAX_NESTING = 32
TOO_LONG = f"it is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. Split or shorten it."
TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
UNPACKS_TOO_FAR = (
    "unpacks to more than the limit of 64 MB and 100 times its size. Save it as JSON Lines or CSV."
)

_BOOKKEEPING = ("id", "type", "index", "cache_control")
_BROKEN_CHARACTER = re.compile("[\0\ud800-\udfff]")


class BadRecordError(Exception):
    """This record cannot be used, though the next may. The message gives the cause and the fix."""


class LeftOutError(BadRecordError):
    """This record is sound, but is not to be trained on. The message completes "3 rows are left out, since"."""


class RawRecord(NamedTuple):
    line: int | None
    """Where the record starts: a line of text, or a row of a sheet."""
    value: Any
    """The record's fields, or its text as found if it has a fault."""
    fault: str | None = None


class Extras:
    """What a record holds besides its rows' turns."""

    def __init__(self) -> None:
        self.tools: list[Tool] = []
        """The tools that its turns define."""
        self.ignored_keys: set[str] = set()
        self.notes: set[str] = set()
        """Each completes "In 3 rows, ...", and tells the user of something that is not trained as written."""

    def ignore(self, fields: Mapping[str, Any]) -> None:
        """Take note of the keys of a turn, a part or a call that nothing has read."""
        self.ignored_keys.update(
            key[:40]
            for key, value in fields.items()
            if key not in _BOOKKEEPING and value not in (None, "", [], {})
        )


def lines_of(text: IO[str]) -> Iterator[RawRecord]:
    """Yield each line as a record. An overlong one has a fault, and is never held whole."""
    number = 0
    while line := text.readline(MAX_RECORD_CHARACTERS + 1):
        number += 1
        if len(line) <= MAX_RECORD_CHARACTERS:
            yield RawRecord(number, line)
            continue
        yield RawRecord(number, line[:200], TOO_LONG)
        while line and not line.endswith("\n"):
            line = text.readline(MAX_RECORD_CHARACTERS)


def size_on_disk(file: IO[bytes]) -> int:
    """The size of an open file. That of a gzip file is its packed size."""
    return os.fstat(file.fileno()).st_size


def max_unpacked_bytes(file: IO[bytes]) -> int:
    """How much a workbook or a Parquet file may unpack to. Their libraries cannot be told to stop early."""
    return max(64 * 2**20, 100 * size_on_disk(file))


def check_value(value: object, depth: int = 0) -> int:
    """Count the characters of text in `value`. Raises for what no tokenizer or file could take."""
    if isinstance(value, str):
        if ("\0" in value or not value.isascii()) and (found := _BROKEN_CHARACTER.search(value)):
            near = value[max(0, found.start() - 15) : found.end() + 15]
            what = "a NUL character" if found[0] == "\0" else "a broken character"
            raise BadRecordError(f"it has {what} in {near!a}. Remove it, or save the file as UTF-8.")
        return len(value)
    if not isinstance(value, dict | list):
        return 0
    if depth >= MAX_NESTING:
        raise BadRecordError(TOO_DEEP)
    size = check_value("".join(value)) if isinstance(value, dict) else 0
    for item in value.values() if isinstance(value, dict) else value:
        size += check_value(item, depth + 1)
    if size > MAX_RECORD_CHARACTERS:
        raise BadRecordError(TOO_LONG)
    return size

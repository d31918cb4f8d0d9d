"""Records and their values: the limits that apply to every file format, a streaming reader of JSON files, and the
parsing of cells that hold lists or objects.
"""

import ast
import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import IO, Any, NamedTuple, Self

from modelyard.chat.messages import Tool
from modelyard.core.errors import InputError

MAX_RECORD_CHARACTERS = 4_000_000
MAX_NESTING = 32
TOO_LONG = f"it is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. Split or shorten it."
_TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."
UNPACKS_TOO_FAR = (
    "unpacks to more than the limit of 64 MB and 100 times its size. Save it as JSON Lines or CSV."
)

LIST_IN_A_CELL = re.compile(r"""\s*\[\s*["']""")
_BOOKKEEPING = ("id", "type", "index", "cache_control")
_BROKEN_CHARACTER = re.compile("[\0\ud800-\udfff]")

_GAP = re.compile(r"(?:[\s\ufeff]++|(?://|#|```)[^\n]*+)*+")
"""White space, and the comment lines and code fences that come along when JSON is pasted."""
_WRAPPER = re.compile(
    r'\{(?:\s*"[^"]*+"\s*:\s*(?:"[^"]*+"|[\w.+-]++|\{[^{}]*+\})\s*,)*?'
    r'\s*"(?:data|rows|records|train|examples|instances|items|samples)"\s*:\s*(?=\[\s*\{(?!\s*"(?:role|from)"))'
)

_MAX_PYTHON_LITERAL = 200_000
_OPENING = re.compile(r"\s*[\[{]")


class BadRecordError(Exception):
    """This record cannot be used, but reading can continue. The message gives the cause and the fix."""


class LeftOutError(BadRecordError):
    """This record is valid but should not be trained on. The message completes "3 rows are left out, since"."""


class RawRecord(NamedTuple):
    line: int | None
    """Where the record starts: a line of text, or a row of a sheet."""
    value: Any
    """The record's fields, or its text as found if it has a fault."""
    fault: str | None = None


class Extras:
    """Collects what is found in a record apart from its turns: tools, unused keys and warnings."""

    def __init__(self) -> None:
        self.tools: list[Tool] = []
        """The tools that its turns define."""
        self.ignored_keys: set[str] = set()
        self.notes: set[str] = set()
        """Warnings that something is not trained as written. Each completes "In 3 rows, ..."."""

    def ignore(self, fields: Mapping[str, Any]) -> None:
        """Take note of the keys of a turn, a part or a call that nothing has read."""
        self.ignored_keys.update(
            key[:40]
            for key, value in fields.items()
            if key not in _BOOKKEEPING and value not in (None, "", [], {})
        )


def lines_of(text: IO[str]) -> Iterator[RawRecord]:
    """Yield each line as a record. An overlong line gets a fault, and is never read into memory whole."""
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
    """The size of an open file. For a gzip file, this is the compressed size."""
    return os.fstat(file.fileno()).st_size


def max_unpacked_bytes(file: IO[bytes]) -> int:
    """How much a workbook or a Parquet file may unpack to. Their libraries cannot be told to stop early."""
    return max(64 * 2**20, 100 * size_on_disk(file))


def check_value(value: object, depth: int = 0) -> int:
    """Count the characters of text in `value`. Raises if it has invalid characters, or is too long or too deep."""
    if isinstance(value, str):
        if ("\0" in value or not value.isascii()) and (found := _BROKEN_CHARACTER.search(value)):
            near = value[max(0, found.start() - 15) : found.end() + 15]
            what = "a NUL character" if found[0] == "\0" else "a broken character"
            raise BadRecordError(f"it has {what} in {near!a}. Remove it, or save the file as UTF-8.")
        return len(value)
    if not isinstance(value, dict | list):
        return 0
    if depth >= MAX_NESTING:
        raise BadRecordError(_TOO_DEEP)
    size = check_value("".join(value)) if isinstance(value, dict) else 0
    for item in value.values() if isinstance(value, dict) else value:
        size += check_value(item, depth + 1)
    if size > MAX_RECORD_CHARACTERS:
        raise BadRecordError(TOO_LONG)
    return size


# Reading a JSON file: an array, one record on each line, or an array under a key such as `data`


class _Decimal(float):
    """A number that remembers how it was written, so that an answer of 1.10 is not trained as 1.1."""

    _written: str

    def __new__(cls, written: str) -> Self:
        number = super().__new__(cls, written)
        number._written = written
        return number

    def __str__(self) -> str:
        return self._written


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise BadRecordError(f"it has the key {repeated!r} twice. Keep one.")
    return fields


# NaN is how pandas writes a missing value.
_OPTIONS: dict[str, Any] = {"strict": False, "parse_float": _Decimal, "parse_constant": lambda _: None}
_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, **_OPTIONS)
_LENIENT_DECODER = json.JSONDecoder(**_OPTIONS)


def parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadRecordError(f"it is not valid JSON: {_cause(error)} at column {error.colno}.") from None
    except RecursionError:
        raise BadRecordError(_TOO_DEEP) from None
    except ValueError:
        raise BadRecordError("it has a number with thousands of digits. Put it in quotes.") from None


def looks_like_json(head: str) -> bool:
    return re.match(r'\{\s*["\'}]|\[\s*[\[{"\]]', head[_skip_gap(head, 0) :]) is not None


def json_records(text: IO[str], name: str) -> Iterator[RawRecord]:
    head = text.read(2 * MAX_RECORD_CHARACTERS)
    text.seek(0)
    return _by_line(text) if _is_one_per_line(head) else _Stream(text, name).records()


def _is_one_per_line(head: str) -> bool:
    lines = [line for line in head.split("\n", 200)[:200] if not _GAP.fullmatch(line)]
    if not lines:
        return True
    first = lines[0].strip(" \t\r\ufeff")
    if len(lines) == 1:
        return first[0] != "[" and not _WRAPPER.match(first)
    if first[0] == "[":
        return first[-1] == "]"
    if _WRAPPER.match(head, _skip_gap(head, 0)) and not first.endswith("}"):
        return False
    # The first line may be a bad record, so the second one is considered too.
    return first[0] != "{" or first.rstrip(",")[-1] == "}" or re.match(r'\{".*\}\s*$', lines[1]) is not None


def _by_line(text: IO[str]) -> Iterator[RawRecord]:
    for number, line, too_long in lines_of(text):
        if too_long:
            yield RawRecord(number, line, too_long)
        elif line[0] == "{" or not _GAP.fullmatch(line):
            try:
                yield RawRecord(number, parse_json(line.rstrip().removesuffix(",").lstrip("\ufeff")))
            except BadRecordError as fault:
                yield RawRecord(number, line.rstrip(), str(fault))


class _Stream:
    """Reads a JSON file of any size. The buffer always has room for a whole record of the maximum length."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._at, self._line, self._ended = "", 0, 1, False
        self._count = 0

    def records(self) -> Iterator[RawRecord]:
        if self._peek() == "{" and (wrapper := _WRAPPER.match(self._buffer, self._at)):
            self._advance(wrapper.end())
            yield from self._array()
            self._end_wrapper()
            return
        while character := self._peek():
            if character == "[":
                yield from self._array()
            else:
                yield self._record()
            self._take(",")

    def _array(self) -> Iterator[RawRecord]:
        self._take("[")
        while not self._take("]"):
            if not self._peek():
                raise self._broken("the file ends before the closing ']'. Was it cut short?")
            yield self._record()
            if not self._take(",") and self._peek() not in ("]", ""):
                raise self._broken("a comma is missing before this record.")

    def _record(self) -> RawRecord:
        line, start, fault = self._line, self._at, None
        try:
            try:
                value, end = _DECODER.raw_decode(self._buffer, start)
            except BadRecordError as repeated_key:
                fault = str(repeated_key)
                value, end = _LENIENT_DECODER.raw_decode(self._buffer, start)
        except json.JSONDecodeError as error:
            cut = error.msg.startswith("Unterminated") or error.pos > start + MAX_RECORD_CHARACTERS
            if cut and not self._ended:
                raise self._broken(TOO_LONG) from None
            self._advance(error.pos)
            raise self._broken(f"it is not valid JSON: {_cause(error)} at column {error.colno}.") from None
        except RecursionError:
            raise self._broken(_TOO_DEEP) from None
        except ValueError:
            raise self._broken("it has a number with thousands of digits. Put it in quotes.") from None
        self._advance(end)
        self._count += 1
        return RawRecord(line, value, fault)

    def _end_wrapper(self) -> None:
        self._take(",")
        try:
            others = parse_json("{" + self._buffer[self._at :].rstrip().removesuffix("```"))
        except BadRecordError:
            raise self._broken("more follows the list of records. Keep one list in a file.") from None
        for key, value in others.items():
            if isinstance(value, list) and value and isinstance(value[0], dict):
                raise self._broken(f"a second list of records, {key!r}, follows. Keep one list in a file.")

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self._at += found
        return found

    def _peek(self) -> str:
        while True:
            if not self._ended and len(self._buffer) - self._at <= MAX_RECORD_CHARACTERS:
                more = self._text.read(2 * MAX_RECORD_CHARACTERS)
                self._buffer, self._at = self._buffer[self._at :] + more, 0
                self._ended = len(more) < 2 * MAX_RECORD_CHARACTERS
            end = _skip_gap(self._buffer, self._at)
            if end == self._at:
                return self._buffer[end : end + 1]
            self._advance(end)

    def _advance(self, end: int) -> None:
        self._line += self._buffer.count("\n", self._at, end)
        self._at = end

    def _broken(self, cause: str) -> InputError:
        """An error for the whole file, since the next record cannot be found after a syntax error."""
        return InputError(f"{self._name}, row {self._count + 1} (line {self._line}): {cause}")


def _skip_gap(text: str, start: int) -> int:
    gap = _GAP.match(text, start)
    return gap.end() if gap else start


def _cause(error: json.JSONDecodeError) -> str:
    return error.msg[0].lower() + error.msg[1:].removesuffix(" at")


# Reading a record's values. A table stores lists and objects as text, whereas JSON has them already parsed.


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value != value


def looks_like_list(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))


def text_of(value: object, what: str) -> str:
    """Convert a value to text: a number stays as it was written, and a missing value is empty."""
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | dict | bytes):
        raise BadRecordError(f"{what} should be text, but is {str(value)[:60]}.")
    return str(value)


def with_input(prompt: str, extra: str) -> str:
    """Join an instruction and the text that it is about, as in Alpaca."""
    return "\n\n".join(text for text in (prompt, extra) if not is_blank(text))


def structured(value: Any, what: str) -> Any:
    """Parse a list or object that a table's cell holds as JSON, or in Python's notation if pandas wrote it."""
    if not isinstance(value, str):
        return value
    try:
        parsed = parse_json(value)
    except BadRecordError as fault:
        try:
            with warnings.catch_warnings(action="ignore"):
                literal = ast.literal_eval(value.strip() if len(value) < _MAX_PYTHON_LITERAL else "")
            parsed = json.loads(json.dumps(literal))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise BadRecordError(f"{what} should hold JSON, but {fault}") from None
    check_value(parsed)
    return parsed


def parsed(value: Any) -> Any:
    """Parse a text that holds a list or an object. Any other value is returned unchanged."""
    if isinstance(value, str) and _OPENING.match(value):
        with suppress(BadRecordError):
            return structured(value, "it")
    return value


def as_json(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError):
        raise BadRecordError(f"{str(value)[:60]} cannot be written as JSON.") from None

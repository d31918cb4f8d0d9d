"""Reads tables and plain text: finds a table's header, and parses CSV, TSV and files of prose."""

import csv
import io
import itertools
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from modelyard.core.errors import InputError
from modelyard.datasets.values import MAX_RECORD_CHARACTERS, TOO_LONG, RawRecord, lines_of

IsKnown = Callable[[str], bool]
"""Whether a cell is a column name that the caller looks for."""
HEADER_WITHIN = 50

_SEPARATORS = ",\t;|"
_SEPARATOR_LINE = re.compile(r'"?sep=([^\w"\n])"?[ ]*\n', re.IGNORECASE)
_BAD_QUOTES = (
    "its quotes do not pair up, and the text through line {last} was taken as one row. Put the whole cell "
    "in quotes, and double each quote inside it."
)

_HEADERS_OF_ONE_COLUMN = ("text", "Text", "content")


# Turning rows of cells into records, skipping titles and blank rows


def trim(cell: str) -> str:
    """Strip the padding that typing leaves around a cell. Indentation is kept in a cell of several lines."""
    return cell.rstrip(" \t") if "\n" in cell else cell.strip(" \t")


def find_header(rows: Sequence[RawRecord], is_known: IsKnown) -> tuple[int, int]:
    """The index of the header among the first rows, and how many known names it has."""
    table: list[list[str]] = [[] if row.fault else row.value for row in rows]
    known = [len({cell for cell in cells if len(cell) < 200 and is_known(cell)}) for cells in table]
    widths = [_width(cells) for cells in table]
    usual = max(statistics.multimode(widths[-10:]))
    for index, count in enumerate(known):
        if count > 1 or (count and widths[index] >= usual):
            # A line of export details, such as "Text, draft 2", may come before a header that has more known
            # names.
            best = next((later for later in range(index, len(rows))[:5] if known[later] > 1), index)
            return best, known[best]
    if known[0]:  # a single column, whose cells contain the separator
        return 0, 1
    return next(index for index, width in enumerate(widths) if width >= usual), 0


def _width(cells: Sequence[str]) -> int:
    """The number of cells, up to the last that is not empty."""
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def table_records(
    rows: Iterator[RawRecord], name: str, is_known: IsKnown, notes: list[str]
) -> Iterator[RawRecord]:
    first = list(itertools.islice(rows, HEADER_WITHIN))
    if not first:
        return
    start, _ = find_header(first, is_known)
    if first[start].fault:
        raise InputError(f"{name}, line {first[start].line}: {first[start].fault}")
    header: list[str] = first[start].value
    names = Counter(cell.lower() for cell in header if cell)
    if repeated := [column for column, count in names.items() if count > 1]:
        raise InputError(f"{name} has two columns named {repeated[0][:80]!r}. Rename or remove one.")
    width = _width(header)
    header = header[:width]
    if start and width == 1:  # with one column, a title looks just like a row of data
        notes.append(
            f"{name}: line {first[start].line} is taken for the header, and the lines above it are left out."
        )

    for row in itertools.chain(first[start + 1 :], rows):
        cells = row.value
        if row.fault:
            yield row
        elif any(cells[width:]):
            yield RawRecord(
                row.line,
                cells,
                f"it has more cells than the header's {width}. Put quotes around text that holds the "
                "separator, or name the extra column.",
            )
        elif cells[:width] != header:  # concatenated files repeat the header
            fields = dict(itertools.zip_longest(header, cells[:width], fillvalue=""))
            fields.pop("", None)
            yield RawRecord(row.line, fields)


# CSV and TSV files, with any separator


def delimited_records(text: IO[str], name: str, is_known: IsKnown, notes: list[str]) -> Iterator[RawRecord]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_CHARACTERS))
    head = text.read(2**17)
    text.seek(0)
    stated = _SEPARATOR_LINE.match(head)
    # A file of one column has no separator to find, and a TSV of one column may hold commas.
    candidates = sorted(_SEPARATORS, key=lambda separator: separator != "\t" or ".tsv" not in name.lower())
    separator = stated[1] if stated else max(candidates, key=lambda one: _fit(head, one, name, is_known))
    return table_records(_rows(text, separator, name), name, is_known, notes)


def _fit(head: str, separator: str, name: str, is_known: IsKnown) -> tuple[int, bool, int]:
    """Score a separator by the header's known names, whether it has several columns, and the rows that match it."""
    rows = list(itertools.islice(_rows(io.StringIO(head), separator, name), HEADER_WITHIN))
    if not rows:
        return 0, False, 0
    start, known = find_header(rows, is_known)
    width = 0 if rows[start].fault else len(rows[start].value)
    return known, width > 1, sum(len(row.value) == width for row in rows[start:])


def _rows(text: IO[str], separator: str, name: str) -> Iterator[RawRecord]:
    """Read the rows that are not blank. Quoting is checked here, since `csv` silently drops stray quotes."""
    between = re.escape(separator)
    cell = rf'[ ]*+(?:"(?:[^"]++|"")*+"[ ]*+|(?!")[^{between}]*+)'
    well_quoted = re.compile(rf"{cell}(?:{between}{cell})*+\n?")
    lines: list[str] = []
    number, size = 1, 0

    def read_lines() -> Iterator[str]:
        nonlocal size
        while line := text.readline(MAX_RECORD_CHARACTERS + 1):
            lines.append(line)
            size += len(line)
            if size > MAX_RECORD_CHARACTERS:
                raise InputError(f"{name}, line {number}: {TOO_LONG} Is a quote left open?")
            yield line

    for cells in csv.reader(read_lines(), delimiter=separator, skipinitialspace=True):
        raw, line = "".join(lines), number
        number += len(lines)
        lines.clear()
        size = 0
        if '"' in raw and not well_quoted.fullmatch(raw):
            literal = _with_literal_quotes(raw.rstrip("\n"), separator)
            if literal is None:
                yield RawRecord(line, raw, _BAD_QUOTES.format(last=number - 1))
                continue
            cells = literal
        cells = [trim(cell) for cell in cells]
        is_decoration = (line == 1 and _SEPARATOR_LINE.match(raw)) or re.fullmatch(r"```\w*\s*", raw)
        if any(map(str.strip, cells)) and not is_decoration:
            yield RawRecord(line, cells)


def _with_literal_quotes(line: str, separator: str) -> list[str] | None:
    """The cells of a line such as `"Hi" she said`, whose quotes the csv module would drop."""
    if "\n" in line:
        return None
    cells = []
    for cell in line.split(separator):
        quoted = re.fullmatch(r' *"((?:[^"]|"")*+)" *', cell)
        is_enclosed = re.fullmatch(r' *".*" *', cell) or cell.count('"') % 2
        if is_enclosed and not quoted and separator != "\t":
            return None
        cells.append(quoted[1].replace('""', '"') if quoted else cell)
    return cells


# Plain text, with each line as a record


def is_prose(head: str, is_known: IsKnown) -> bool:
    """Whether a text file is plain prose, and not a table such as Excel saves under the name .txt."""
    lines = [line.rstrip() for line in head.split("\n")[:-1] or [head] if line.strip()][:50]
    if not lines or lines[0].strip('"') in _HEADERS_OF_ONE_COLUMN:
        return False
    for separator in "\t,;|":
        rows = [[cell.strip(' "') for cell in line.split(separator)] for line in lines]
        known = [sum(len(cell) < 200 and is_known(cell) for cell in set(row)) for row in rows]
        if max(known) > 1:
            return False
        # With at most one known name, only tabs or a header without spaces distinguish a table from a sentence.
        has_columns = len(rows) > 1 and min(len(row) for row in rows[:2]) > 1
        if has_columns and ((known[0] and " " not in lines[0]) or (separator == "\t" and all(rows[0]))):
            return False
    return True


def prose_records(text: IO[str]) -> Iterator[RawRecord]:
    for line in lines_of(text):
        if line.fault or line.value.strip():
            yield line if line.fault else RawRecord(line.line, line.value.rstrip())

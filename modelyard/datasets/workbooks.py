"""Reads Excel workbooks, with each cell as the text that it shows."""

import datetime
import itertools
import math
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from openpyxl import load_workbook
from openpyxl.utils.escape import unescape

from modelyard.core.errors import InputError
from modelyard.datasets.tables import HEADER_WITHIN, IsKnown, find_header, table_records, trim
from modelyard.datasets.values import (
    MAX_RECORD_CHARACTERS,
    TOO_LONG,
    UNPACKS_TOO_FAR,
    RawRecord,
    max_unpacked_bytes,
    size_on_disk,
)

_MAX_SHARED_TEXT_BYTES = 256 * 2**20
_MAX_SHEETS = 256
_MAX_ROWS = 2**20  # as in Excel
_MAX_ROW_BYTES = 6 * MAX_RECORD_CHARACTERS
_MAX_ROW_TAGS = 200_000
_END_OF_ROW = re.compile(rb".*</(?:\w{1,20}:)?(?:row|si)>", re.DOTALL)
_SHEET_ENTRY = re.compile(rb"<(?:\w{1,20}:)?sheet\s")
_NEVER_READ = re.compile(r"xl/(calcChain|media|embeddings|drawings|pivotCache|externalLinks|comments)")


class _MarkupBudget:
    """How much markup a workbook may make openpyxl parse, given its size."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        # Real workbooks have up to two tags for each packed byte, and a sheet is parsed three times.
        self._tags_left: float = max(10**6, 12 * size_on_disk(file))

    def spend(self, tags: float) -> None:
        self._tags_left -= tags
        if self._tags_left < 0:
            raise InputError(
                f"{self.name} is past the limit of cells and styles for its size. Save it as CSV."
            )


def _check_size(file: IO[bytes], budget: _MarkupBudget) -> None:
    """Measure a workbook before it is opened, since openpyxl builds each row in memory however large it is."""
    name = budget.name
    with zipfile.ZipFile(file) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist()}
        if not any(member.startswith("xl/") for member in sizes):
            raise InputError(f"{name} is a zip archive, not an xlsx workbook. Unpack it, or save it as xlsx.")
        if sum(sizes.values()) > max_unpacked_bytes(file):
            raise InputError(f"{name} {UNPACKS_TOO_FAR}")
        # The shared strings are held in memory, unlike the sheets.
        if sizes.get("xl/sharedStrings.xml", 0) > _MAX_SHARED_TEXT_BYTES:
            raise InputError(f"{name} holds more than the limit of 256 MB of text. Save it as CSV.")
        for member in itertools.filterfalse(_NEVER_READ.match, sizes):
            with archive.open(member) as markup:
                _check_markup(markup, budget)


def _check_markup(markup: IO[bytes], budget: _MarkupBudget) -> None:
    row_bytes = row_tags = sheets = 0
    while block := markup.read(2**18):
        budget.spend(math.inf if b"<!ENTITY" in block else 3 * block.count(b"<"))  # entities multiply text
        sheets += len(_SHEET_ENTRY.findall(block))
        if sheets > _MAX_SHEETS:
            raise InputError(
                f"{budget.name} has more than the limit of {_MAX_SHEETS} sheets. Save it as CSV."
            )
        if ended := _END_OF_ROW.match(block):
            row_bytes, row_tags, block = 0, 0, block[ended.end() :]
        row_bytes, row_tags = row_bytes + len(block), row_tags + block.count(b"<")
        if row_bytes > _MAX_ROW_BYTES:
            raise InputError(f"{budget.name} has a row that cannot be read: {TOO_LONG}")
        if row_tags > _MAX_ROW_TAGS:
            budget.spend(math.inf)


def workbook_records(file: IO[bytes], name: str, is_known: IsKnown, notes: list[str]) -> Iterator[RawRecord]:
    try:
        _check_size(file, budget := _MarkupBudget(file, name))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            workbook = load_workbook(file, read_only=True, data_only=True, keep_links=False)
        sheet = _data_sheet(workbook, budget, is_known, notes)
        yield from table_records(_rows(sheet, budget), name, is_known, notes)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(f"{name} is a damaged workbook ({type(error).__name__}). Save it again.") from None


def _data_sheet(workbook: Any, budget: _MarkupBudget, is_known: IsKnown, notes: list[str]) -> Any:
    name, known_columns = budget.name, {}
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # some writers state a wrong size, and rows beyond it would be dropped
        if sheet.sheet_state == "visible" and (
            rows := list(itertools.islice(_rows(sheet, budget), HEADER_WITHIN))
        ):
            known_columns[sheet.title] = min(find_header(rows, is_known)[1], 2)
    if not known_columns:
        raise InputError(f"{name} has no visible sheet with anything on it.")
    best = [title for title, known in known_columns.items() if known == max(known_columns.values())]
    if len(best) > 1:
        raise InputError(f"{name} has data on several sheets ({', '.join(best)}). Save each as its own file.")
    if len(known_columns) > 1:
        notes.append(f"{name}: only the sheet {best[0]!r} was read.")
    return workbook[best[0]]


def _rows(sheet: Any, budget: _MarkupBudget) -> Iterator[RawRecord]:
    for number, row in enumerate(sheet.iter_rows(), start=1):
        if number > _MAX_ROWS:
            raise InputError(f"{budget.name} has a row past the limit of {_MAX_ROWS:,} rows. Save it as CSV.")
        filled = [cell for cell in row if cell.value is not None]
        width = filled[-1].column if filled else 0
        # openpyxl fills in the rows and cells that the file skips, so those count too.
        budget.spend(width + (len(row) + 2) / 8)
        if not filled:
            continue
        if sum(len(cell.value) for cell in filled if cell.data_type == "s") > MAX_RECORD_CHARACTERS:
            raise InputError(f"{budget.name}, line {number}: {TOO_LONG}")
        cells = [_shown(cell) for cell in row[:width]]
        if errors := [cell for cell in filled if cell.data_type == "e"]:
            fault = f"cell {errors[0].coordinate} shows the error {errors[0].value}. Type it as text."
            yield RawRecord(number, cells, fault)
        elif any(map(str.strip, cells)):
            yield RawRecord(number, cells)


def _shown(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str():
            return trim(re.sub("\r\n?", "\n", unescape(value)))
        case bool():
            return str(value).upper()
        case int() | float():
            return _number(value, cell.number_format)
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
    return str(value)


def _number(value: float, number_format: str) -> str:
    """Format a number with its cell's zeros, decimals and percent sign, but no currency or separators."""
    plain = re.fullmatch(r"(0+)(?:\.(0+))?(%?)", number_format)
    if plain is None:
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    digits, decimals = len(plain[1]), len(plain[2] or "")
    width = digits + (decimals + 1 if decimals else 0)
    return f"{value * 100 if plain[3] else value:0{width}.{decimals}f}{plain[3]}"

"""Small files that stand for huge ones."""

import gzip
import io
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from modelyard.core.errors import InputError
from modelyard.datasets.records import read_records
from tests.datasets.samples import as_xlsx, read, save

MB = 2**20
HEADER = '<row r="1"><c r="A1" t="inlineStr"><is><t>text</t></is></c></row>'


def parquet(column, **options):
    table, file = pyarrow.table({"text": column}), io.BytesIO()
    pyarrow.parquet.write_table(table, file, compression="zstd", store_schema=False, **options)
    return file.getvalue()


def repeated(text, times):
    return pyarrow.DictionaryArray.from_arrays(pyarrow.repeat(0, times), [text])


def in_one_row(items):
    return pyarrow.ListArray.from_arrays([0, len(items)], items)


def xlsx(*rows, prolog=""):
    namespace = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    start, end = f'{prolog}<worksheet xmlns="{namespace}"><sheetData>{HEADER}', "</sheetData></worksheet>"
    plain, file = zipfile.ZipFile(io.BytesIO(as_xlsx([["text"]]))), io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name in plain.namelist():
            with archive.open(name, "w") as member:
                is_data = name.endswith("sheet2.xml")
                member.writelines(map(str.encode, [start, *rows, end]) if is_data else [plain.read(name)])
    return file.getvalue()


def inline(megabytes):
    return xlsx('<row><c t="inlineStr"><is><t>', *["x" * MB] * megabytes, "</t></is></c></row>")


LONG, UNPACKED, CELLS = "4,000,000 characters", "64 MB and 100 times", "cells and styles"
PREFIXES = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY", "data_page_size": 2**30}
HUGE = {
    "repeated.parquet": (lambda: parquet(repeated("x" * 20 * MB, 256)), LONG),
    "repeated-in-a-list.parquet": (lambda: parquet(in_one_row(repeated("x" * MB, 5000))), LONG),
    "prefixes.parquet": (
        lambda: parquet(pyarrow.chunked_array([pyarrow.array(["x" * 9 * MB])] * 9), **PREFIXES),
        LONG,
    ),
    "long-list.parquet": (lambda: parquet(in_one_row(repeated("x", 2_000_000))), UNPACKED),
    "one-page.parquet": (lambda: parquet(["x" * 70 * MB], write_statistics=False), UNPACKED),
    "far-row.xlsx": (lambda: xlsx('<row r="2000000000"><c><v>1</v></c></row>'), "1,048,576 rows"),
    "far-cells.xlsx": (lambda: xlsx('<row><c r="XFD1"/></row>' * 5000), CELLS),
    "many-cells.xlsx": (lambda: xlsx("<row>", "<c/>" * 500_000, "</row>"), CELLS),
    "many-rows.xlsx": (lambda: xlsx("<row><c/></row>" * 1_000_000), CELLS),
    "entities.xlsx": (lambda: xlsx(prolog='<!DOCTYPE a [<!ENTITY a "b">]>'), CELLS),
    "many-sheets.xlsx": (lambda: as_xlsx([["text"]], *[[]] * 256), "256 sheets"),
    "long-cell.xlsx": (lambda: inline(5), LONG),
    "longer-cell.xlsx": (lambda: inline(30), LONG),
    "longest-cell.xlsx.gz": (lambda: gzip.compress(inline(70)), UNPACKED),
}


@pytest.mark.parametrize("name", HUGE)
def test_a_small_file_that_unpacks_to_a_huge_one_is_refused_with_the_limit(tmp_path, name):
    make, limit = HUGE[name]
    with pytest.raises(InputError, match=f"{name}.*limit of {limit}"):
        read(save(tmp_path, name, make()))


def test_one_overlong_parquet_row_is_only_a_bad_row(tmp_path):
    _, rows, [problem] = read(save(tmp_path, "a.parquet", parquet(["a", "x" * 5 * MB, "b"])))
    assert (rows, problem.row) == ([{"text": "a"}, {"text": "b"}], 2)
    assert LONG in problem.message


def test_a_text_that_every_row_repeats_is_within_the_limits(tmp_path):
    path = save(tmp_path, "a.parquet", parquet(repeated("x" * 50_000, 2000)))
    assert sum(len(record["text"]) for record in read_records(path)) == 10**8


def test_a_formatted_cell_in_the_last_row_of_a_sheet_is_within_the_limits(tmp_path):
    path = save(tmp_path, "a.xlsx", xlsx("<row><c><v>7</v></c></row>", '<row r="1048576"><c/></row>'))
    assert list(read_records(path)) == [{"text": "7"}]


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (pyarrow.array([None, None], pyarrow.string()), {}),
        (pyarrow.array(["a", "b"], pyarrow.large_string()), {}),
        (pyarrow.array(["a", "b"], pyarrow.string_view()), {}),
        (pyarrow.array(['"a"', "1"], pyarrow.json_()), {}),
        (pyarrow.array(["a", None], pyarrow.dictionary(pyarrow.uint8(), pyarrow.string())), {}),
        (pyarrow.array([[{"a": "b", "c": ["d"]}], None, []]), {}),
        (pyarrow.array([["a"], ["b"]], pyarrow.list_(pyarrow.string(), 1)), {}),
        (pyarrow.array([{"a": "b"}, None], pyarrow.map_(pyarrow.string(), pyarrow.string())), {}),
        (pyarrow.array(["a", "ab"]), PREFIXES),
        (pyarrow.array(["a", "ab"]), {"use_dictionary": False, "column_encoding": "DELTA_LENGTH_BYTE_ARRAY"}),
        (
            pyarrow.array([[str(n)] for n in range(3000)]),
            {"dictionary_pagesize_limit": 9, "row_group_size": 2000},
        ),
    ],
    ids=lambda value: str(getattr(value, "type", value))[:60],
)
def test_every_kind_of_parquet_column_can_be_measured(tmp_path, column, options):
    pyarrow.parquet.write_table(pyarrow.table({"a": column}), tmp_path / "a.parquet", **options)
    found = [record["a"] for record in read_records(tmp_path / "a.parquet")]
    assert found == column.to_pylist(maps_as_pydicts="lossy")

import contextlib
import csv
import datetime
import gzip
import io
import json

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.core.errors import InputError
from modelyard.datasets import values
from modelyard.datasets.records import read_records
from modelyard.datasets.values import MAX_RECORD_CHARACTERS
from tests.datasets.samples import as_csv, as_jsonl, as_parquet, as_xlsx, read, save

RECORDS = [
    {"prompt": "Bond's number?", "completion": "007"},
    {"prompt": 'Say "café", s\'il vous plaît; merci', "completion": "NA"},
    {"prompt": "Two lines", "completion": "    indented\n\nsecond"},
    {"prompt": "Nothing, in JSON?", "completion": "null"},
]
CSV, JSONL, ARRAY = as_csv(RECORDS), as_jsonl(RECORDS), json.dumps(RECORDS, indent=2)


CELLS = [["Prompt", "Completion"], *(list(record.values()) for record in RECORDS)]
SAVED = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.txt": as_csv(RECORDS, delimiter="\t").encode("utf-16"),
    "utf16-without-bom.csv": CSV.encode("utf-16-be"),
    "windows.csv": CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": as_csv(RECORDS, delimiter=";"),
    "stated-separator.csv": "sep=|\n" + as_csv(RECORDS, delimiter="|"),
    "all-quoted.csv": as_csv(RECORDS, quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "header-case.csv": CSV.replace("prompt,completion", " Prompt ,COMPLETION,"),
    "titles.csv": f"Support chats,\nText,draft 2\n\n{CSV},\n\n",
    "repeated-header.csv": CSV.replace("Two lines", "prompt,completion\nTwo lines"),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "json-named.csv": JSONL,
    "clean.jsonl": JSONL,
    "spaced.jsonl": JSONL.replace("}\n", "}\r\n\r\n").encode("utf-8-sig"),
    "fenced.jsonl": f"```json\n{JSONL}```\n",
    "array.jsonl": ARRAY,
    "lines.json": JSONL,
    "one-line.json": json.dumps(RECORDS).encode("utf-16"),
    "trailing-comma.json": ARRAY.replace("}\n]", "},\n]"),
    "pretty-objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1.5, "data": RECORDS, "by": "me"}, indent=1),
    "wrapped-in-one-line.json": json.dumps({"rows": RECORDS}),
    "book.xlsx": as_xlsx([["Support chats"], [], *CELLS[:2], [], *CELLS[2:]], [["Notes"], ["Ask Ann"]]),
    "book.xlsx.gz": gzip.compress(as_xlsx(CELLS)),
    "table.parquet": as_parquet(RECORDS),
    "table.parquet.gz": gzip.compress(as_parquet(RECORDS)),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_records(tmp_path, name):
    assert list(read_records(save(tmp_path, name, SAVED[name]))) == RECORDS


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", "你好"),
        ("gb18030", "布洛芬和对乙酰氨基酚的区别是什么"),
        ("big5", "請問這個問題的答案是什麼"),
        ("shift_jis", "日本の首都はどこですか"),
        ("euc_kr", "한국의 수도는 어디입니까"),
        ("cp1251", "Какая столица у вашей страны"),  # noqa: RUF001
        ("cp1250", "Zażółć gęślą jaźń, był mały"),
        ("cp1253", "Καλημέρα κόσμε"),
        ("cp1252", "é"),
        ("cp1252", "“Größe” für 5 € — ¿qué año? Ação, l’été, 20°C"),  # noqa: RUF001
    ],
)
def test_a_spec_that_accepts_a_guess_has_legacy_encodings_told_apart(tmp_path, encoding, text):
    reader, rows, _ = read(save(tmp_path, "a.csv", as_csv([{"text": text}]).encode(encoding)), encoding=None)
    assert rows == [{"text": text}]
    assert "not UTF-8" in reader.notes[0]


@pytest.mark.parametrize("saved_as", ["cp437", "utf-8-sig", "utf-16"])
def test_a_named_encoding_is_used_unless_the_file_has_a_byte_order_mark(tmp_path, saved_as):
    reader, rows, _ = read(save(tmp_path, "a.csv", "text\nGröße\n".encode(saved_as)), encoding="cp437")
    assert (rows, reader.notes) == ([{"text": "Größe"}], [])


def test_a_legacy_character_far_into_the_file_is_found(tmp_path):
    path = save(tmp_path, "a.csv", ("text\n" + ("x" * 999 + "\n") * 1500 + "café\n").encode("cp1252"))
    with pytest.raises(InputError, match="not valid UTF-8"):
        list(read_records(path))
    assert read(path, encoding=None)[1][-1] == {"text": "café"}


def test_a_stray_byte_in_utf8_spoils_only_its_row(tmp_path):
    _, rows, problems = read(
        save(tmp_path, "a.csv", "text\ncafé\n".encode() + b"caf\xe9\n"), encoding="utf-8"
    )
    assert rows == [{"text": "café"}]
    assert [(problem.row, "broken character" in problem.message) for problem in problems] == [(2, True)]


def test_one_column_may_hold_commas_and_pandas_index_is_dropped(tmp_path):
    assert list(read_records(save(tmp_path, "a.csv", "text\nOne, two\n"))) == [{"text": "One, two"}]
    assert list(read_records(save(tmp_path, "a.csv", "Title\n,text\n0,One\n"))) == [{"text": "One"}]


def test_quotes_that_belong_to_the_text_are_kept(tmp_path):
    path = save(tmp_path, "a.tsv", 'prompt\tcompletion\n"Hi," she said\tA 5" disk\n')
    assert list(read_records(path)) == [{"prompt": '"Hi," she said', "completion": 'A 5" disk'}]


def test_spreadsheet_cells_read_as_they_show(tmp_path):
    shown = [(7, "000"), (0.25, "0%"), (1.5, "0.00"), (42.0, "General"), (0.1 + 0.2, "General")]
    shown += [(True, "General"), (datetime.date(2024, 2, 1), "yyyy-mm-dd"), ("a_x000D_\nb", "@")]
    workbook = openpyxl.Workbook()
    workbook.active.append(["text"])
    for row, (value, number_format) in enumerate(shown, start=2):
        workbook.active.cell(row, 1, value).number_format = number_format
    workbook.save(tmp_path / "a.xlsx")
    texts = [record["text"] for record in read_records(tmp_path / "a.xlsx")]
    assert texts == ["007", "25%", "1.50", "42", "0.3", "TRUE", "2024-02-01", "a\nb"]


REFUSED = {
    "extra-cell.csv": ("prompt,completion\nOne, two,three\n", r"row 1 \(line 2\).*more cells"),
    "open-quote.csv": ('prompt,completion\na,b\n"c,d\ne,f\n', "row 2.*through line 4"),
    "backslash.csv": ('prompt,completion\n"Say \\"hi\\"",b\n', "double each quote"),
    "twice.csv": ("prompt,Prompt\na,b\n", "two columns named 'prompt'"),
    "twice.jsonl": ('{"text": "a", "text": "b"}\n', "key 'text' twice"),
    "twice.json": ('[{"text": "a"},\n{"text": "a", "text": "b"}]', "row 2.*key 'text' twice"),
    "broken.jsonl": ('{"text": "a"}\n\n{"text": "b\n', r"row 2 \(line 3\).*not valid JSON"),
    "cut.json": (ARRAY[:-1], "cut short"),
    "comma.json": ('[{"text": "a"}\n{"text": "b"}]', r"row 2 \(line 2\).*comma"),
    "splits.json": (json.dumps({"train": RECORDS, "test": RECORDS}), "second list.*'test'"),
    "pandas.json": ('{"prompt": {"0": "a"}, "completion": {"0": "b"}}', "orient='records'"),
    "surrogate.jsonl": ('{"text": "\\ud83d"}\n', "broken character"),
    "deep.jsonl": ('{"a":' * 40 + "1" + "}" * 40, "32 levels"),
    "bottomless.json": ("[" * 100_000, "32 levels"),
    "sheets.xlsx": (as_xlsx(CELLS, CELLS), "several sheets"),
    "error.xlsx": (as_xlsx([["text"], ["#NAME?"]]), "A2.*#NAME"),
    "cut.xlsx": (as_xlsx(CELLS)[:500], "damaged"),
    "cut.parquet": (as_parquet(RECORDS)[:-9], "cut short"),
    "cut.csv.gz": (gzip.compress(CSV.encode())[:-9], "gzip"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "binary.csv": (bytes(range(8)) * 4 + bytes(99), "not a text file"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_file_and_the_cause(tmp_path, name):
    content, cause = REFUSED[name]
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        list(read_records(save(tmp_path, name, content)))


@pytest.mark.parametrize(
    ("name", "form"), [("a.csv", "text\n%s"), ("a.jsonl", '{"text":"%s"}'), ("a.json", '["%s"]')]
)
@pytest.mark.parametrize("times", [1, 3])
def test_an_overlong_row_is_refused(tmp_path, name, form, times):
    with pytest.raises(InputError, match="4,000,000 characters"):
        list(read_records(save(tmp_path, name, form % ("x" * (times * MAX_RECORD_CHARACTERS + 1)))))


texts = st.text(st.sampled_from("ab,;|\t\"'\\\n {}[]#é中😀"), max_size=12).map(lambda text: f"x{text}x")
tables = st.lists(st.fixed_dictionaries({"prompt": texts, "text": texts}), min_size=1, max_size=8)


@given(tables, st.sampled_from(",;\t|"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_table_survives_csv(tmp_path_factory, records, separator, encoding):
    path = save(
        tmp_path_factory.getbasetemp(), "a.csv", as_csv(records, delimiter=separator).encode(encoding)
    )
    assert list(read_records(path)) == records


@given(tables, st.sampled_from([None, 0, 2]))
def test_an_array_survives_any_buffer_boundary(records, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(values, "MAX_RECORD_CHARACTERS", 120)
        text = io.StringIO(json.dumps(records * 5, indent=indent, ensure_ascii=False))
        assert [record.value for record in values.json_records(text, "a")] == records * 5


@given(st.sampled_from(sorted(SAVED)), st.data())
def test_a_damaged_file_gives_rows_or_an_input_error(tmp_path_factory, name, data):
    content = SAVED[name] if isinstance(SAVED[name], bytes) else SAVED[name].encode()
    at = data.draw(st.integers(0, len(content)))
    damaged = content[:at] + data.draw(st.binary(max_size=3)) + content[at + data.draw(st.integers(0, 30)) :]
    with contextlib.suppress(InputError):
        reader, rows, problems = read(save(tmp_path_factory.getbasetemp(), name, damaged))
        assert len(rows) + len(problems) == reader.records

"""`modelyard dataset`, as a real process."""

import json
import subprocess
import sys

import pytest

from tests.datasets.samples import assistant, save, user

pytestmark = pytest.mark.slow

BAD = "Question;Answer\nWho?;Me\n\nWhy?;\n"


def modelyard(*arguments, python=()):
    command = [sys.executable, *python, "-c", "from orchestration.cli.app import main; main()", "dataset"]
    return subprocess.run(
        [*command, *arguments], capture_output=True, encoding="utf-8", timeout=120, check=False
    )


def test_check_lists_problems_by_record_and_exits_2(tmp_path):
    path = save(tmp_path, "a.csv", BAD)
    result = modelyard("check", path, "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["layout"], report["rows"]) == (2, "question_answer", 2)
    assert [problem["row"] for problem in report["problems"]] == [2]
    assert "a.csv, row 2 (line 4): 'answer' is empty" in modelyard("check", path).stdout


def test_check_of_a_good_file_imports_nothing_heavy(tmp_path):
    result = modelyard("check", save(tmp_path, "a.csv", "text\nOnce\n"), python=["-X", "importtime"])
    assert (result.returncode, result.stdout) == (0, "layout: text\nrows: 1\nproblems: none\n")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "dagster", "numpy", "pyarrow", "boto3", "huggingface_hub"}


def test_an_unreadable_file_is_one_json_error(tmp_path):
    result = modelyard("check", tmp_path / "nope.csv", "--json")
    assert result.returncode == 2
    assert "does not exist" in json.loads(result.stdout)["error"]


def test_convert_takes_columns_and_keeps_a_row_on_one_line(tmp_path):
    path = save(tmp_path, "a.csv", "Frage,Antwort\n谁,a\u2028b\n")
    result = modelyard("convert", path, "--column", "prompt=Frage", "--column", "completion=Antwort")
    assert list(map(json.loads, result.stdout.splitlines())) == [
        {"messages": [user("谁"), assistant("a\u2028b")]}
    ]


def test_convert_prints_nothing_of_a_bad_file_unless_told_to_skip(tmp_path):
    path = save(tmp_path, "a.csv", BAD)
    refused, skipped = modelyard("convert", path), modelyard("convert", path, "--skip-bad-rows")
    assert (refused.returncode, refused.stdout) == (2, "")
    assert "row 2" in refused.stderr
    assert (skipped.returncode, json.loads(skipped.stdout)) == (
        0,
        {"messages": [user("Who?"), assistant("Me")]},
    )

"""Runs a file through a model, and writes each row with its reply."""

import csv
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.spreadsheets import not_a_formula
from modelyard.evaluation.prompts import read_prompts
from modelyard.evaluation.replies import ask_all
from modelyard.serving.client import Model

_CONCURRENCY = 4


def predict(model: Model, file: Path, output: Path, reporter: Reporter = SILENT) -> int:
    """Returns how many rows were written. A run that was stopped is continued."""
    if (
        output.suffix not in (".jsonl", ".csv")
        or not output.parent.is_dir()
        or output.resolve() == file.resolve()
    ):
        raise InputError(f"--output {output}: name another .jsonl or .csv file, in a folder that exists.")
    prompts, progress = read_prompts(file), output.with_name(f"{output.name}.partial")
    answers = ask_all(model, prompts, {"max_tokens": None}, _CONCURRENCY, progress, reporter).answers
    rows = [
        # A column of that name is the row's own reply, which is kept beside the model's.
        {"expected" if name == "reply" else name: value for name, value in prompt.row.items()}
        | ({"reply": answer.replies[-1]} if answer.replies else {"reply": None, "error": answer.refusal})
        | ({"error": "The reply was cut at the model's limit on tokens."} if answer.cut else {})
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    (_write_csv if output.suffix == ".csv" else _write_lines)(rows, progress / "output")
    (progress / "output").replace(output)
    shutil.rmtree(progress)
    return len(rows)


def _write_lines(rows: Sequence[dict[str, Any]], path: Path) -> None:
    path.write_text("".join(json.dumps(row, ensure_ascii=False, default=str) + "\n" for row in rows), "utf-8")


def _write_csv(rows: Sequence[dict[str, Any]], path: Path) -> None:
    def cell(value: object) -> object:
        is_nested = isinstance(value, dict | list)
        return json.dumps(value, ensure_ascii=False, default=str) if is_nested else not_a_formula(value)

    columns = list(dict.fromkeys(name for row in rows for name in row))
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(
            map(cell, row) for row in [columns, *(map(each.get, columns) for each in rows)]
        )

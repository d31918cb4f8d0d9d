"""Turns a user's files into `train.jsonl`, `held_out.jsonl` and `rejects.jsonl`."""

import json
import re
import tempfile
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import IO, Any

from modelyard.chat.messages import message_text
from modelyard.core.errors import InputError
from modelyard.core.reporting import Reporter
from modelyard.datasets.config import DatasetConfig, DatasetSummary
from modelyard.datasets.reading import DatasetReader, Problem, Rejected
from modelyard.datasets.rows import (
    HELD_OUT_FILE,
    REJECTS_FILE,
    TRAIN_FILE,
    as_line,
    read_rows,
)
from modelyard.datasets.split import Split, Splitter
from modelyard.datasets.turns import is_trained

_PROBLEMS_SHOWN = 10
_PREVIEW_ROWS = 5
_PREVIEW_CHARACTERS = 300
_REPORT_EVERY = 2000
_JSON_OR_LABEL = re.compile(
    r"(?s:(?:```json\s*)?[\[{].*[\]}](?:\s*```)?)"
    r"|\S{1,60}+(?: \S{1,60}+){0,4}(?<![.!?\u3002\uff01\uff1f])|\w{1,30}\."
)


def prepare(
    files: Mapping[str, Path], config: DatasetConfig, output: Path, reporter: Reporter
) -> DatasetSummary:
    """Read, check and split a dataset into `output`. `files` is keyed by the names to show in messages."""
    output.mkdir(parents=True, exist_ok=True)
    reader, splitter = DatasetReader(files, config), Splitter(config)
    with tempfile.TemporaryFile(dir=output) as spool:
        with (output / REJECTS_FILE).open("w", encoding="utf-8", errors="backslashreplace") as rejects:
            problems, counts = _read(reader, splitter, spool, rejects, reporter)
        rejected = counts["rejected"]
        if rejected and not config.skip_bad_rows:
            fix = "Fix them, or set `skip_bad_rows: true` to train without them."
            raise InputError(
                f"{rejected:,} of {reader.records:,} rows are bad. {fix}{_listed(problems, rejected)}"
            )
        if not spool.tell() or reader.kind is None:
            causes = _listed(problems, rejected) or f" {' '.join(reader.notes)}"
            raise InputError(f"No row of {', '.join(files) or 'the dataset'} can be trained on.{causes}")
        split = splitter.split()
        _write_sides(spool, split, output, reporter)

    notes = list(reader.notes)
    if rejected:
        notes.append(f"Skipped {rejected:,} bad rows, kept in {REJECTS_FILE}.{_listed(problems, rejected)}")
    held_out_rows = int(split.held_out.sum())
    if config.held_out and not held_out_rows:
        notes.append("There are too few different prompts to hold any out, so training cannot be measured.")
    for note in notes:
        reporter.warn(note)
    return DatasetSummary(
        kind=reader.kind,
        layout=reader.layout,
        rows=reader.records,
        train_rows=len(split.held_out) - held_out_rows,
        held_out_rows=held_out_rows,
        rejected=rejected,
        duplicates=split.duplicates,
        leaks=split.leaks,
        reasoning_rows=counts["reasoning"],
        exact_share=1 if reader.layout == "classification" else counts["exact"] / len(split.held_out),
        preview=[preview(row) for row in islice(read_rows(output / TRAIN_FILE), _PREVIEW_ROWS)],
        files=list(files),
        notes=notes,
    )


def _read(
    reader: DatasetReader, splitter: Splitter, spool: IO[bytes], rejects: IO[str], reporter: Reporter
) -> tuple[list[Problem], Counter[str]]:
    """Spool the rows. Returns the first problems, and counts of the rejected, reasoning and exact rows."""
    problems, counts = [], Counter[str]()
    for record, outcome in enumerate(reader):
        if record % _REPORT_EVERY == 0:
            reporter.progress("Reading rows", record, None)
        if isinstance(outcome, Rejected):
            counts["rejected"] += 1
            if counts["rejected"] <= _PROBLEMS_SHOWN:
                problems.append(outcome.problem)
            rejects.write(_reject_line(outcome))
            continue
        for row in outcome:
            spool.write(line := as_line(row))
            splitter.add(row, line, record)
            counts["reasoning"] += b'"reasoning_content"' in line and _trains_reasoning(row)
            counts["exact"] += _is_exact(row)
    reporter.progress("Reading rows", reader.records, reader.records)
    return problems, counts


def _trains_reasoning(row: Mapping[str, Any]) -> bool:
    turns = (turn for side in ("messages", "chosen", "rejected", "completion") for turn in row.get(side, ()))
    return any("reasoning_content" in turn and is_trained(turn) for turn in turns)


def _is_exact(row: Mapping[str, Any]) -> bool:
    """Whether a trained turn is a tool call, JSON or a label: a few words that are no sentence."""
    turns = filter(is_trained, row.get("messages") or row.get("chosen") or row.get("completion", ()))
    return any("tool_calls" in turn or _JSON_OR_LABEL.fullmatch(message_text(turn).strip()) for turn in turns)


def _write_sides(spool: IO[bytes], split: Split, output: Path, reporter: Reporter) -> None:
    spool.seek(0)
    with (output / TRAIN_FILE).open("wb") as train, (output / HELD_OUT_FILE).open("wb") as held_out:
        for number, (line, is_held_out) in enumerate(zip(spool, split.held_out, strict=True), start=1):
            (held_out if is_held_out else train).write(line)
            if number % _REPORT_EVERY == 0 or number == len(split.held_out):
                reporter.progress("Splitting rows", number, len(split.held_out))


def _reject_line(rejected: Rejected) -> str:
    entry = rejected.problem.model_dump()
    try:
        return json.dumps(entry | {"record": rejected.record}, ensure_ascii=False, default=str) + "\n"
    except RecursionError:
        return json.dumps(entry | {"record": None}) + "\n"


def _listed(problems: list[Problem], total: int) -> str:
    more = [f"and {total - len(problems):,} more; `modelyard dataset check` lists them."]
    return "".join(f"\n  {line}" for line in [*problems, *(more if total > len(problems) else [])])


def preview(row: Mapping[str, Any]) -> dict[str, str]:
    if "messages" in row:
        roles = [turn["role"] for turn in row["messages"]]
        reply = next(at for at in range(roles.index("user"), len(roles)) if is_trained(row["messages"][at]))
        row = {
            "prompt": row["messages"][:reply],
            "reply": row["messages"][reply : reply + 1],
            "turns": len(roles),
        }
    return {column: _shortened(value) for column, value in row.items() if column != "tools"}


def _shortened(value: Any) -> str:
    if isinstance(value, list):
        calls = (call["function"] for call in value[-1].get("tool_calls", []))
        value = message_text(value[-1]) + "".join(f"{call['name']}({call['arguments']})" for call in calls)
    text = str(value)
    return text if len(text) <= _PREVIEW_CHARACTERS else text[: _PREVIEW_CHARACTERS - 1] + "…"

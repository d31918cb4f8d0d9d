"""Reads and checks a user's files, and splits them into `train.jsonl`, `held_out.jsonl` and `rejects.jsonl`."""

import hashlib
import json
import tempfile
import unicodedata
from array import array
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from modelyard.chat.messages import message_text
from modelyard.chat.pictures import picture_urls
from modelyard.core.errors import InputError
from modelyard.core.reporting import Reporter
from modelyard.datasets.config import DatasetConfig, DatasetSummary
from modelyard.datasets.picture_files import copy_name
from modelyard.datasets.pictures import PictureLoader
from modelyard.datasets.previews import PREVIEW_PICTURE, PREVIEW_ROWS, contact_sheet, preview, thumbnails
from modelyard.datasets.reading import DatasetReader, Problem, Rejected, Teacher
from modelyard.datasets.rows import (
    HELD_OUT_FILE,
    REJECTS_FILE,
    TRAIN_FILE,
    as_line,
    read_rows,
)
from modelyard.datasets.turns import is_exact, is_trained

_PROBLEMS_SHOWN = 10
_REPORT_EVERY = 2000


# Choosing the held-out rows


@dataclass(frozen=True)
class _Split:
    held_out: NDArray[np.bool_]
    duplicates: int
    leaks: int


class _Splitter:
    """Chooses the held-out rows. It keeps a few numbers for each row and user turn, and none of the text.

    Rows that share a prompt stay on one side, since a prompt that was trained on would make the held-out loss
    look better than it is. A prompt's pictures are part of it.
    """

    def __init__(self, config: DatasetConfig) -> None:
        self._config = config
        self._salt = config.split_seed.to_bytes(8)
        self._contents, self._records = array("Q"), array("q")
        self._openings = array("Q")
        """For each user turn of each row, a digest of the user's turns up to that one."""
        self._ends = array("q")
        """For each row, the index in `_openings` at which its digests end."""
        self._prompts = array("Q")
        """For each row, a digest of every turn but the assistant's, including system and tool turns."""

    def add(self, row: Any, line: bytes, record: int) -> None:
        turns = (
            [{"role": "user", "content": row["text"]}]
            if "text" in row
            else row.get("prompt") or row["messages"]
        )
        opening, others = 0, ""
        for turn in turns:
            if turn["role"] == "user":
                pictures = "" if isinstance(turn["content"], str) else "".join(picture_urls([turn]))
                opening = self._digest(opening.to_bytes(8) + _folded(message_text(turn) + pictures))
                self._openings.append(opening)
            elif turn["role"] != "assistant":
                others += f" {message_text(turn)}"
        self._ends.append(len(self._openings))
        self._prompts.append(self._digest(opening.to_bytes(8) + _folded(others)) if others else opening)
        self._contents.append(self._digest(line))
        self._records.append(record)

    def split(self) -> _Split:
        contents, prompts = np.asarray(self._contents), np.asarray(self._prompts)
        questions = self._questions()
        # If the user always says the same, the task must be in the system or tool turns.
        if (questions == questions[0]).all():
            questions = prompts
        _, first, inverse = np.unique(questions, return_index=True, return_inverse=True)
        groups = _groups(np.asarray(self._records), first[inverse])
        held_out = np.isin(groups, self._choose(groups, contents))
        leaks = np.isin(prompts[held_out], prompts[~held_out]).sum()
        return _Split(held_out, duplicates=len(contents) - len(np.unique(contents)), leaks=int(leaks))

    def _questions(self) -> NDArray[np.uint64]:
        """A digest of each row's question, which is usually its first user turn.

        That keeps a chat together if it was logged again at each turn. If most rows continue from the same
        opening, that is a greeting or a worked example, so the next user turn is included too.
        """
        openings, ends = np.asarray(self._openings), np.asarray(self._ends)
        is_continued = np.ones(len(openings), dtype=bool)
        is_continued[ends - 1] = False
        values, counts = np.unique(openings[is_continued], return_counts=True)
        questions_at = np.flatnonzero(~(is_continued & np.isin(openings, values[2 * counts > len(ends)])))
        return openings[questions_at[np.searchsorted(questions_at, np.append(0, ends[:-1]))]]

    def _choose(self, groups: NDArray[np.int64], contents: NDArray[np.uint64]) -> list[int]:
        # Order by a seeded hash of the content, so that adding, removing or moving a row leaves the others on
        # their side.
        names, first, sizes = np.unique(groups[np.argsort(contents)], return_index=True, return_counts=True)
        most = self._config.max_held_out_rows
        if self._config.held_out == 0 or len(names) < 2 or sizes.min() > most:
            return []
        wanted = min(round(len(groups) * self._config.held_out), most)
        remaining = min(max(wanted, 1), len(groups) - 1)
        order = np.argsort(first)
        chosen = []
        for group in order:
            if sizes[group] <= remaining:
                chosen.append(int(names[group]))
                remaining -= sizes[group]
            if not remaining:
                break
        return chosen or [int(names[order[sizes[order].argmin()]])]

    def _digest(self, data: bytes) -> int:
        return int.from_bytes(hashlib.blake2b(data, digest_size=8, salt=self._salt).digest())


def _groups(records: NDArray[np.int64], originals: NDArray[np.intp]) -> NDArray[np.int64]:
    """Assign each row to a group, by union-find. Rows are linked if they share a record or a prompt."""
    parent = np.arange(records[-1] + 1)

    def root(record: int) -> int:
        while parent[record] != record:
            parent[record] = parent[parent[record]]
            record = parent[record]
        return record

    for row in np.flatnonzero(records[originals] != records):
        one, other = root(records[row]), root(records[originals[row]])
        parent[max(one, other)] = min(one, other)
    while not np.array_equal(parent, grandparent := parent[parent]):
        parent = grandparent
    return parent[records]


def _folded(text: str) -> bytes:
    """Normalize a text so that case, spacing and equivalent Unicode forms do not matter."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split()).encode()


# Writing the prepared dataset


def prepare(
    files: Mapping[str, Path],
    config: DatasetConfig,
    output: Path,
    reporter: Reporter,
    teacher: Teacher | None = None,
    loader: PictureLoader | None = None,
) -> DatasetSummary:
    """Read, check and split a dataset into `output`. `files` is keyed by the names to show in messages."""
    output.mkdir(parents=True, exist_ok=True)
    reader, splitter = DatasetReader(files, config, teacher, loader), _Splitter(config)
    with tempfile.TemporaryFile(dir=output) as spool:
        with (output / REJECTS_FILE).open("w", encoding="utf-8", errors="backslashreplace") as rejects:
            problems, counts = _read(reader, splitter, spool, rejects, output, reporter)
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
        shared=reader.shared,
        labels=reader.labels,
        pictures=len(reader.pictures),
        preview=write_preview(output),
        files=list(files),
        notes=notes,
    )


def _read(
    reader: DatasetReader,
    splitter: _Splitter,
    spool: IO[bytes],
    rejects: IO[str],
    output: Path,
    reporter: Reporter,
) -> tuple[list[Problem], Counter[str]]:
    """Spool the rows, and save their pictures.

    Returns the first problems, and counts of the rejected, reasoning and exact rows.
    """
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
        reader.loader.save(outcome, output)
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
    turns = filter(is_trained, row.get("messages") or row.get("chosen") or row.get("completion", ()))
    return any(map(is_exact, turns))


def _write_sides(spool: IO[bytes], split: _Split, output: Path, reporter: Reporter) -> None:
    spool.seek(0)
    with (output / TRAIN_FILE).open("wb") as train, (output / HELD_OUT_FILE).open("wb") as held_out:
        for number, (line, is_held_out) in enumerate(zip(spool, split.held_out, strict=True), start=1):
            (held_out if is_held_out else train).write(line)
            if number % _REPORT_EVERY == 0 or number == len(split.held_out):
                reporter.progress("Splitting rows", number, len(split.held_out))


def _reject_line(rejected: Rejected) -> str:
    entry = rejected.problem.model_dump()
    try:
        return json.dumps(entry | {"record": rejected.record}, ensure_ascii=False, default=_described) + "\n"
    except RecursionError:
        return json.dumps(entry | {"record": None}) + "\n"


def _described(value: object) -> str:
    return f"[{len(value):,} bytes]" if isinstance(value, bytes) else str(value)


def _listed(problems: list[Problem], total: int) -> str:
    more = [f"and {total - len(problems):,} more; `modelyard dataset check` lists them."]
    return "".join(f"\n  {line}" for line in [*problems, *(more if total > len(problems) else [])])


def write_preview(folder: Path) -> list[dict[str, str]]:
    """Draw the pictures of a prepared dataset's first rows, if they have any, and return those rows as a table."""
    first = list(islice(read_rows(folder / TRAIN_FILE), PREVIEW_ROWS))
    if sheet := contact_sheet(
        [thumbnails(row, lambda url: (folder / copy_name(url)).read_bytes()) for row in first]
    ):
        (folder / PREVIEW_PICTURE).write_bytes(sheet)
    return list(map(preview, first))

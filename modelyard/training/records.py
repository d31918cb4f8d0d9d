"""Turns a prepared dataset into token ids, in an Arrow file that trainers map instead of loading."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import pyarrow as pa

from modelyard.chat.encoder import ChatEncoder, Example
from modelyard.chat.truncation import fit_together
from modelyard.core.errors import InputError
from modelyard.core.reporting import Reporter
from modelyard.datasets.lengths import TEXT_WINDOW
from modelyard.datasets.rows import Kind, Row, read_rows
from modelyard.training.methods import Method

_SCHEMA = pa.schema(
    [
        ("ids", pa.list_(pa.list_(pa.int32()))),
        ("trained", pa.list_(pa.list_(pa.bool_()))),
        ("good", pa.bool_()),
    ]
)
_RECORDS_PER_WRITE = 256


class TokenRecord(TypedDict):
    """What one loss term is computed from: one sequence, or a chosen and a rejected one."""

    ids: list[list[int]]
    trained: list[list[bool]]
    good: bool


@dataclass
class RecordFile:
    path: Path
    count: int = 0
    longest: int = 0
    good: int = 0
    truncated: int = 0
    too_long: list[int] = field(default_factory=list)
    """The length of each example that was left out because it does not fit and may not be cut."""
    skipped: int = 0
    """Rows that were left out because they hold nothing to learn from."""
    ids: set[int] = field(default_factory=set)
    """Every token that occurs."""


def kind_of(rows: Path) -> Kind:
    first = next(read_rows(rows), None)
    if first is None:
        raise InputError("The dataset has no training rows. Add rows, or lower held_out.")
    kinds: dict[str, Kind] = {"messages": "chat", "text": "text", "chosen": "preference", "label": "labelled"}
    return next(kind for key, kind in kinds.items() if key in first)


@dataclass(frozen=True)
class RecordWriter:
    encoder: ChatEncoder
    method: Method
    max_length: int
    reporter: Reporter
    may_cut: bool

    def write(self, rows: Path, path: Path, limit: int | None = None) -> RecordFile:
        """Tokenize at most `limit` rows. They are spread evenly, since a dataset may be sorted by topic."""
        with rows.open("rb") as file:
            total = sum(1 for _ in file)
        stride = max(1, total // (limit or total or 1))
        wanted = min(total, limit or total)
        result = RecordFile(path)
        pending: list[TokenRecord] = []
        with pa.ipc.new_stream(os.fspath(path), _SCHEMA) as writer:
            for done, row in enumerate(itertools.islice(read_rows(rows), 0, wanted * stride, stride), 1):
                try:
                    pending.extend(self._records(row, result))
                except InputError as error:
                    place = f"Row {(done - 1) * stride + 1} of the prepared {rows.name}"
                    raise InputError(f"{place}: {error}") from None
                if len(pending) >= _RECORDS_PER_WRITE or done == wanted:
                    writer.write_batch(pa.RecordBatch.from_pylist(pending, _SCHEMA))
                    pending.clear()
                    self.reporter.progress(f"tokenizing {rows.stem.replace('_', '-')} rows", done, wanted)
        return result

    def _records(self, row: Row, tally: RecordFile) -> Iterator[TokenRecord]:
        encoded = self._encode(dict(row))
        tally.skipped += not encoded
        for whole, good in encoded:
            length = max(len(example.ids) for example in whole)
            if length > self.max_length and not self.may_cut:
                tally.too_long.append(length)
                continue
            examples = self._fit(whole)
            alike = len(examples) == 2 and examples[0].ids == examples[1].ids
            # The first token has nothing before it to be predicted from.
            if alike or not all(any(example.trained[1:]) for example in examples):
                tally.skipped += 1
                continue
            tally.count += 1
            tally.ids.update(*(example.ids for example in examples))
            tally.good += good
            tally.truncated += length > self.max_length
            tally.longest = max(tally.longest, *(len(example.ids) for example in examples))
            yield {
                "ids": [one.ids for one in examples],
                "trained": [one.trained for one in examples],
                "good": good,
            }

    def _encode(self, row: dict[str, Any]) -> list[tuple[list[Example], bool]]:
        def reply(key: str) -> Example:
            return self.encoder.reply(row["prompt"], row[key], row.get("tools"))

        if "messages" in row:
            return [([example], True) for example in self.encoder.examples(row["messages"], row.get("tools"))]
        if "text" in row:
            ids = self.encoder.text(row["text"], end=True)
            # Windows overlap by a token, so that each token is predicted once.
            size = self.max_length if self.may_cut else min(self.max_length, TEXT_WINDOW)
            windows = [ids[at : at + size] for at in range(0, len(ids) - 1, size - 1)]
            return [([Example(window, [True] * len(window))], True) for window in windows]
        if "label" in row:
            return [([reply("completion")], row["label"])]
        if not self.method.paired:
            return [([reply("chosen")], True), ([reply("rejected")], False)]
        return [([reply("chosen"), reply("rejected")], True)]

    def _fit(self, examples: list[Example]) -> list[Example]:
        fitted = fit_together(examples, self.max_length)
        if not self.method.scores:
            return fitted
        # A reward model scores at the end token, so a cut reply keeps it.
        return [
            Example([*cut.ids[:-1], whole.ids[-1]], cut.trained)
            for cut, whole in zip(fitted, examples, strict=True)
        ]

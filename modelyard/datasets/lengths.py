"""How long a prepared dataset is in tokens, and how much of it lies beyond a limit."""

import heapq
import math
import random
from array import array
from collections.abc import Callable, Iterator
from json import loads
from pathlib import Path
from typing import Any

from modelyard.chat.classifier import TextRule, TextTokenizer
from modelyard.chat.encoder import ChatEncoder
from modelyard.core.errors import InputError
from modelyard.datasets.config import LengthSummary
from modelyard.datasets.labels import last_prompt
from modelyard.datasets.rows import TRAIN_FILE

TEXT_WINDOW = 512
"""Plain text is split into windows of this many tokens, unless the spec gives a `max_length`."""
_SAMPLE_ROWS = 2000
_LARGEST_ROWS = 50


def token_lengths(
    folder: Path, encoder: ChatEncoder, max_length: int, window: int = TEXT_WINDOW
) -> LengthSummary:
    """Measure the training rows. A row is as long as its longest sequence: of a pair, the longer side."""
    return _measured(folder, lambda row, number: _length(row, number, encoder), max_length, window)


def text_lengths(folder: Path, rule: TextRule, tokenizer: TextTokenizer, max_length: int) -> LengthSummary:
    """Measure what a classifier reads of the training rows."""
    return _measured(
        folder, lambda row, _: len(tokenizer.whole(rule.text(last_prompt(row["messages"])))), max_length, 0
    )


def _measured(
    folder: Path, length_of: Callable[[Any, int], int], max_length: int, window: int
) -> LengthSummary:
    with (folder / TRAIN_FILE).open("rb") as file:
        sizes = array("Q", map(len, file))
    rows = len(sizes)
    sample = set(random.Random(0).sample(range(1, rows + 1), min(rows, _SAMPLE_ROWS)))
    largest = heapq.nlargest(_LARGEST_ROWS, range(1, rows + 1), key=lambda number: sizes[number - 1])
    found = {
        number: (length_of(row, number), "text" in row)
        for number, row in _rows_at(folder / TRAIN_FILE, sample.union(largest))
    }
    measured = [found[number] for number in sample]
    lengths = sorted(length for length, _ in measured)
    if not lengths:
        raise InputError("The dataset has no training rows.")
    # Plain text is split into windows, and loses nothing.
    truncated = [length - max_length for length, is_text in measured if length > max_length and not is_text]
    ranks = {f"p{share}": math.ceil(len(lengths) * share / 100) for share in (50, 90, 95, 99)}
    return LengthSummary(
        rows=rows,
        measured_rows=len(lengths),
        max_length=max_length,
        mean=sum(lengths) / len(lengths),
        percentiles={name: lengths[rank - 1] for name, rank in ranks.items()} | {"max": lengths[-1]},
        longest_example=max(
            min(length, window if is_text else length, max_length) for length, is_text in found.values()
        ),
        truncated_rows=len(truncated),
        truncated_share=len(truncated) / len(lengths),
        lost_token_share=sum(truncated) / max(sum(lengths), 1),
    )


def _rows_at(path: Path, chosen: set[int]) -> Iterator[tuple[int, Any]]:
    with path.open("rb") as file:
        yield from ((number, loads(line)) for number, line in enumerate(file, start=1) if number in chosen)


def _length(row: Any, number: int, encoder: ChatEncoder) -> int:
    try:
        if "text" in row:
            return len(encoder.text(row["text"], end=True))
        if "messages" in row:
            examples = encoder.examples(row["messages"], row.get("tools"))
        else:
            replies = (row[side] for side in ("chosen", "rejected", "completion") if side in row)
            examples = [encoder.reply(row["prompt"], reply, row.get("tools")) for reply in replies]
    except InputError as error:
        # The row is not quoted, since it may be a caller's text and Dagster's log has no login.
        raise InputError(f"Row {number} of the prepared {TRAIN_FILE}: {error}") from None
    return max(len(example.ids) for example in examples)

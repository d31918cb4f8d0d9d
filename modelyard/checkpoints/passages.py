"""Chooses the text that the gate compares two models on, and the separate text that calibrates 4-bit weights.

The gate reads held-out rows, and calibration reads training rows. Each fills up with its own bundled, model-written
paragraphs.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from modelyard.chat.classifier import TextRule
from modelyard.chat.encoder import ChatEncoder
from modelyard.datasets.labels import last_prompt
from modelyard.datasets.rows import HELD_OUT_FILE, TRAIN_FILE, read_rows

_BUNDLED = Path(__file__).with_name("passages.txt")
_COMPARED_EACH = 32
_LONGEST = 128
_MOST_ROWS = 4096
_LEAD_IN = 16
_CALIBRATION = Path(__file__).with_name("calibration.txt")
_CALIBRATION_PASSAGES = 24
_CALIBRATION_LENGTH = 96


@dataclass(frozen=True)
class Passage:
    ids: list[int]
    compared: int
    """The predictions that follow each of the last `compared` ids are compared."""


def choose_passages(
    encoder: ChatEncoder, dataset: Path | None, tokens: int, context_length: int
) -> tuple[list[Passage], str]:
    """Return passages with up to `tokens` predictions in all, and a description of their source for the report."""
    bundled = ((encoder.text(text), _LEAD_IN) for text in _BUNDLED.read_text("utf-8").split("\n\n"))
    candidates = chain(
        (("held-out", *row) for row in _rows(encoder, dataset, HELD_OUT_FILE)),
        (("bundled", *text) for text in bundled),
    )
    passages: dict[tuple[int, ...], Passage] = {}
    sources: dict[str, None] = {}
    for source, ids, reply_start in candidates:
        ids = _shortened(ids[: reply_start + _COMPARED_EACH], min(_LONGEST, context_length - 2))
        if ids and tuple(ids) not in passages:
            passages[tuple(ids)] = passage = Passage(ids, min(_COMPARED_EACH, len(ids), tokens))
            sources[source] = None
            tokens -= passage.compared
        if not tokens:
            break
    return list(passages.values()), f"{' and '.join(sources)} text"


def choose_texts(rule: TextRule, dataset: Path | None, count: int) -> tuple[list[str], str]:
    """Return up to `count` texts for a classifier, and a description of their source for the report."""
    if dataset is None:
        return _BUNDLED.read_text("utf-8").split("\n\n")[:count], "bundled text"
    rows: list[Any] = [
        row for file in (HELD_OUT_FILE, TRAIN_FILE) for row in islice(read_rows(dataset / file), _MOST_ROWS)
    ]
    return [rule.text(last_prompt(row["messages"])) for row in rows[:count]], "the dataset's text"


def calibration_passages(encoder: ChatEncoder, dataset: Path | None, context_length: int) -> list[list[int]]:
    """Choose the calibration passages.

    Up to half are training rows. The rest are bundled text, so that a narrow dataset does not skew the calibration.
    """
    length = min(_CALIBRATION_LENGTH, context_length)
    rows = _rows(encoder, dataset, TRAIN_FILE, _CALIBRATION_PASSAGES // 2)
    own = (_shortened(ids[: reply_start + length * 2 // 3], length) for ids, reply_start in rows)
    bundled = (encoder.text(text)[:length] for text in _CALIBRATION.read_text("utf-8").split("\n\n"))
    return list(islice(filter(None, chain(own, bundled)), _CALIBRATION_PASSAGES))


def _shortened(ids: list[int], length: int) -> list[int]:
    """Shorten the ids by cutting out the middle: models rely on their first tokens, and the reply is at the end."""
    start = length // 16
    return ids if len(ids) <= length else ids[:start] + ids[start - length :]


def _rows(
    encoder: ChatEncoder, dataset: Path | None, file: str, sample: int | None = None
) -> Iterator[tuple[list[int], int]]:
    """Yield each row's ids and the index at which its reply starts. `sample` takes that many rows, evenly spaced."""
    if dataset is None or not (dataset / file).exists():
        return
    rows: Iterable[Any] = islice(read_rows(dataset / file), _MOST_ROWS)
    if sample:
        rows = list(rows)
        rows = rows[:: max(1, len(rows) // sample)][:sample]
    for row in rows:
        if "text" in row:
            yield encoder.text(row["text"][: 32 * _LONGEST]), _LEAD_IN
            continue
        messages = row.get("messages") or row["prompt"] + (row.get("chosen") or row["completion"])
        for example in islice(encoder.examples(messages, row.get("tools")), 1):
            yield example.ids, example.trained.index(True)

"""The rows of a prepared dataset. Every layout becomes one of these four kinds."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from modelyard.chat.messages import Message, Tool
from modelyard.core.schema import Section

Kind = Literal["chat", "text", "preference", "labelled"]

TRAIN_FILE = "train.jsonl"
HELD_OUT_FILE = "held_out.jsonl"
REJECTS_FILE = "rejects.jsonl"


class ChatRow(TypedDict):
    messages: list[Message]
    tools: NotRequired[list[Tool]]


class TextRow(TypedDict):
    text: str


class PreferenceRow(TypedDict):
    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]
    tools: NotRequired[list[Tool]]


class LabelledRow(TypedDict):
    prompt: list[Message]
    completion: list[Message]
    label: bool
    tools: NotRequired[list[Tool]]


Row = ChatRow | TextRow | PreferenceRow | LabelledRow

_ENCODER = json.JSONEncoder(ensure_ascii=False, check_circular=False)
# JSON allows these raw, but `str.splitlines` and many editors would break the line at them.
_LINE_BREAKS = (("\x85", "\\u0085"), ("\u2028", "\\u2028"), ("\u2029", "\\u2029"))


def as_line(row: Row) -> bytes:
    line = _ENCODER.encode(row)
    if not line.isascii():
        for character, escape in _LINE_BREAKS:
            line = line.replace(character, escape)
    return f"{line}\n".encode()


class DatasetSummary(Section):
    kind: Kind
    layout: str
    rows: int
    """Records in the files, good and bad. Ranked replies give several training rows each."""
    train_rows: int
    held_out_rows: int
    rejected: int
    duplicates: int
    """Rows that repeat an earlier one exactly. They are kept, on the same side of the split."""
    leaks: int
    """Held-out rows whose prompt is also a training row's, ignoring case and spacing. The split allows none."""
    reasoning_rows: int = 0
    """Rows in which a trained turn has reasoning. Older summaries lack this."""
    exact_share: float = 0
    """The share of rows that teach a label, JSON or a tool call, where sampling can only spoil a reply."""
    preview: list[dict[str, str]]
    """The first training rows as a table: column name to shortened text."""
    files: list[str]
    notes: list[str]


class LengthSummary(Section):
    rows: int
    """Training rows in all."""
    measured_rows: int
    """The rows that the figures below describe: all of them, or a seeded sample."""
    max_length: int
    mean: float
    percentiles: dict[str, int]
    """`p50`, `p90`, `p95`, `p99` and `max`."""
    longest_example: int | None = None
    """What memory is planned for. It counts the largest rows even if the sample missed them."""
    truncated_rows: int
    truncated_share: float
    """The share of rows that are longer than `max_length`."""
    lost_token_share: float
    """The share of tokens that lie beyond `max_length`."""


def read_rows(path: Path) -> Iterator[Row]:
    """The rows of a prepared `train.jsonl` or `held_out.jsonl`."""
    with path.open("rb") as file:
        yield from map(json.loads, file)

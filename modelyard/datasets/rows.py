"""The rows of a prepared dataset. Every layout becomes one of these four kinds."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from modelyard.chat.messages import Message, Tool

Kind = Literal["chat", "text", "preference", "labelled"]

TRAIN_FILE = "train.jsonl"
HELD_OUT_FILE = "held_out.jsonl"
REJECTS_FILE = "rejects.jsonl"


class ChatRow(TypedDict):
    messages: list[Message]
    tools: NotRequired[list[Tool]]
    model_labelled_by: NotRequired[str]
    """The teacher that wrote the last reply."""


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


def read_rows(path: Path) -> Iterator[Row]:
    """The rows of a prepared `train.jsonl` or `held_out.jsonl`."""
    with path.open("rb") as file:
        yield from map(json.loads, file)

"""Chooses the held-out rows. It keeps a few numbers for each row and user turn, and none of the text."""

import hashlib
import unicodedata
from array import array
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modelyard.chat.messages import message_text
from modelyard.datasets.config import DatasetConfig


@dataclass(frozen=True)
class Split:
    held_out: NDArray[np.bool_]
    duplicates: int
    leaks: int


class Splitter:
    """Rows that share a prompt stay on one side: a prompt that was trained on flatters the held-out loss."""

    def __init__(self, config: DatasetConfig) -> None:
        self._config = config
        self._salt = config.split_seed.to_bytes(8)
        self._contents, self._records = array("Q"), array("q")
        self._openings = array("Q")
        """For each user turn of each row, a digest of the user's turns up to that one."""
        self._ends = array("q")
        """Where each row's openings end."""
        self._prompts = array("Q")
        """For each row, a digest of all that is not the assistant's, including system and tool turns."""

    def add(self, row: Any, line: bytes, record: int) -> None:
        turns = (
            [{"role": "user", "content": row["text"]}]
            if "text" in row
            else row.get("prompt") or row["messages"]
        )
        opening, others = 0, ""
        for turn in turns:
            if turn["role"] == "user":
                opening = self._digest(opening.to_bytes(8) + _folded(message_text(turn)))
                self._openings.append(opening)
            elif turn["role"] != "assistant":
                others += f" {message_text(turn)}"
        self._ends.append(len(self._openings))
        self._prompts.append(self._digest(opening.to_bytes(8) + _folded(others)) if others else opening)
        self._contents.append(self._digest(line))
        self._records.append(record)

    def split(self) -> Split:
        contents, prompts = np.asarray(self._contents), np.asarray(self._prompts)
        questions = self._questions()
        if (
            questions == questions[0]
        ).all():  # the user always says the same, so the task is in the other turns
            questions = prompts
        _, first, inverse = np.unique(questions, return_index=True, return_inverse=True)
        groups = _groups(np.asarray(self._records), first[inverse])
        held_out = np.isin(groups, self._choose(groups, contents))
        leaks = np.isin(prompts[held_out], prompts[~held_out]).sum()
        return Split(held_out, duplicates=len(contents) - len(np.unique(contents)), leaks=int(leaks))

    def _questions(self) -> NDArray[np.uint64]:
        """What each row asks: its first user turn, so that a chat that was logged at each turn stays together.

        An opening that most rows go on from is a greeting or a worked example, and the next turn counts too.
        """
        openings, ends = np.asarray(self._openings), np.asarray(self._ends)
        goes_on = np.ones(len(openings), dtype=bool)
        goes_on[ends - 1] = False
        values, counts = np.unique(openings[goes_on], return_counts=True)
        asking = np.flatnonzero(~(goes_on & np.isin(openings, values[2 * counts > len(ends)])))
        return openings[asking[np.searchsorted(asking, np.append(0, ends[:-1]))]]

    def _choose(self, groups: NDArray[np.int64], contents: NDArray[np.uint64]) -> list[int]:
        # By seeded content, not position: adding, removing or moving a row leaves the others on their side.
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
    """Give each row a group, shared by the rows of one record, by those of one prompt, and by all that these link."""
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
    """A text without its case, its spacing, or the several ways that Unicode has to write a letter."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split()).encode()

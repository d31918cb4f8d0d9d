"""Collates records into the batches that TRL's losses take.

Masks come from each record's own flags and length, never from comparing ids with the pad token:
where that is the end token, comparing would keep the model from learning to stop.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from modelyard.training.packing import shared_length
from modelyard.training.records import Record

IGNORED = -100
Batch = dict[str, Any]
_Sequence = tuple[list[int], list[bool]]


def collate_step(records: Sequence[Record], pad_id: int, pass_tokens: int, packed: bool) -> Batch:
    """All of an SFT step's rows, regrouped into passes of at most `pass_tokens` computed tokens."""
    # Packed rows share work with their neighbours in sorted order; padded ones waste least by length.
    rows = sorted(_sequences(records), key=lambda row: row[0] if packed else [len(row[0])])
    groups: list[list[_Sequence]] = []
    used = 0
    for row in rows:
        if groups:
            length, group = len(row[0]), groups[-1]
            used = (
                used + length - shared_length(group[-1][0], row[0]) if packed else length * (len(group) + 1)
            )
        if groups and used <= pass_tokens:
            groups[-1].append(row)
        else:
            groups.append([row])
            used = len(row[0])
    passes = [_pad(group, pad_id) for group in groups]
    for batch in passes:
        batch["labels"] = batch["input_ids"].masked_fill(batch.pop("completion_mask") == 0, IGNORED)
    return {"passes": passes, "label_count": torch.tensor(sum(sum(trained[1:]) for _, trained in rows))}


def collate_pairs(records: Sequence[Record], pad_id: int) -> Batch:
    """Every chosen sequence, then every rejected one."""
    return _pad(_sequences(records) + _sequences(records, side=1), pad_id)


def collate_scored_pairs(records: Sequence[Record], pad_id: int) -> Batch:
    batch = collate_pairs(records, pad_id)
    del batch["completion_mask"]
    return batch


def collate_labelled(records: Sequence[Record], pad_id: int, max_length: int) -> Batch:
    """KTO also scores each prompt with its neighbour's reply, to estimate the drift from the reference."""
    rows = _sequences(records)
    mismatched = []
    for (ids, trained), (other_ids, other_trained) in zip(rows, [rows[-1], *rows], strict=False):
        prompt, reply = trained.index(True), other_trained.index(True)
        mismatched.append(
            (
                (ids[:prompt] + other_ids[reply:])[:max_length],
                (trained[:prompt] + other_trained[reply:])[:max_length],
            )
        )
    return {
        **_pad(rows, pad_id),
        **{f"KL_{name}": tensor for name, tensor in _pad(mismatched, pad_id).items()},
        "label": torch.tensor([record["good"] for record in records]),
    }


def _sequences(records: Sequence[Record], side: int = 0) -> list[_Sequence]:
    return [(record["ids"][side], record["trained"][side]) for record in records]


def _pad(rows: Sequence[_Sequence], pad_id: int) -> Batch:
    def stack(lists: Sequence[Sequence[int]], padding: int = 0) -> torch.Tensor:
        tensors = [torch.tensor(values, dtype=torch.long) for values in lists]
        return pad_sequence(tensors, batch_first=True, padding_value=padding)

    return {
        "input_ids": stack([ids for ids, _ in rows], pad_id),
        "attention_mask": stack([[1] * len(ids) for ids, _ in rows]),
        "completion_mask": stack([trained for _, trained in rows]),
    }

"""Collates records into the batches that TRL's losses take.

Masks come from each record's own flags and length, never from comparing ids with the pad token. The pad token is
often the end token, and masking that would keep the model from learning to stop.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from modelyard.training.preparation import TokenRecord

IGNORED = -100
Batch = dict[str, Any]
Tokens = tuple[list[int], list[bool]]
"""One sequence's ids, and whether each is trained."""


def sequences(records: Sequence[TokenRecord], side: int = 0) -> list[Tokens]:
    return [(record["ids"][side], record["trained"][side]) for record in records]


def pad(rows: Sequence[Tokens], pad_id: int) -> Batch:
    def stack(lists: Sequence[Sequence[int]], padding: int = 0) -> torch.Tensor:
        tensors = [torch.tensor(values, dtype=torch.long) for values in lists]
        return pad_sequence(tensors, batch_first=True, padding_value=padding)

    return {
        "input_ids": stack([ids for ids, _ in rows], pad_id),
        "attention_mask": stack([[1] * len(ids) for ids, _ in rows]),
        "completion_mask": stack([trained for _, trained in rows]),
    }

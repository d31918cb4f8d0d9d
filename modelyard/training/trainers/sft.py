"""Supervised fine-tuning."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from modelyard.training.batches import IGNORED, Batch, Tokens, pad, sequences
from modelyard.training.config import TrainingConfig
from modelyard.training.packing import shared_length
from modelyard.training.plan import TrainingPlan
from modelyard.training.preparation import TokenRecord
from modelyard.training.trainers.base import AdapterTrainer


class SFT(AdapterTrainer, SFTTrainer):
    """A trainer whose batch is a whole step. Its loss is the mean over every label on every device."""

    @staticmethod
    def configure(config: TrainingConfig, good_share: float, **common: Any) -> SFTConfig:
        return SFTConfig(**common)

    @staticmethod
    def collate(records: Sequence[TokenRecord], pad_id: int, plan: TrainingPlan, packed: bool) -> Batch:
        """Regroup a step's rows into passes of at most `plan.pass_tokens` computed tokens."""
        # Packed rows are sorted by content, so that neighbours share prefixes. Padded rows are sorted by length, so
        # that they need the least padding.
        rows = sorted(sequences(records), key=lambda row: row[0] if packed else [len(row[0])])
        groups: list[list[Tokens]] = []
        used = 0
        for row in rows:
            if groups:
                length, group = len(row[0]), groups[-1]
                used = (
                    used + length - shared_length(group[-1][0], row[0])
                    if packed
                    else length * (len(group) + 1)
                )
            if groups and used <= plan.pass_tokens:
                groups[-1].append(row)
            else:
                groups.append([row])
                used = len(row[0])
        passes = [pad(group, pad_id) for group in groups]
        for batch in passes:
            batch["labels"] = batch["input_ids"].masked_fill(batch.pop("completion_mask") == 0, IGNORED)
        return {"passes": passes, "label_count": torch.tensor(sum(sum(trained[1:]) for _, trained in rows))}

    def training_step(self, model: torch.nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        if not self.model.training:  # the call walks thousands of modules
            model.train()
        # Data parallelism averages gradients, so each device divides by the mean count.
        labels = self.accelerator.reduce(inputs["label_count"].float(), "mean")
        total = torch.zeros_like(labels)
        for batch in inputs["passes"]:
            with nullcontext() if batch is inputs["passes"][-1] else self.accelerator.no_sync(model):
                loss = _summed_loss(model, batch) / labels
                self.accelerator.backward(loss)
            total += loss.detach()
        return total

    def _measure_batch(self, batch: Batch) -> tuple[float, int]:
        labels = int(batch["label_count"])
        return sum(float(_summed_loss(self.model, one)) for one in batch["passes"]) / labels, labels


def _summed_loss(model: torch.nn.Module, batch: Batch) -> Tensor:
    log_probabilities: Tensor = model(**batch, use_cache=False, fused_lm_head=True).log_probs
    return -log_probabilities.sum()

"""Supervised fine-tuning."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from modelyard.training.batches import IGNORED, Batch, pad, sequences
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
        records = sorted(records, key=lambda one: one["ids"][0] if packed else [len(one["ids"][0])])
        groups: list[list[TokenRecord]] = []
        used = 0
        for record in records:
            ids = record["ids"][0]
            if groups:
                last, count = groups[-1][-1]["ids"][0], len(groups[-1])
                used = used + len(ids) - shared_length(last, ids) if packed else len(ids) * (count + 1)
            if groups and used <= plan.pass_tokens:
                groups[-1].append(record)
            else:
                groups.append([record])
                used = len(ids)
        passes = [pad(sequences(group), pad_id) for group in groups]
        for batch in passes:
            batch["labels"] = batch["input_ids"].masked_fill(batch.pop("completion_mask") == 0, IGNORED)
        return {
            "passes": passes,
            "label_count": torch.tensor(sum(sum(record["trained"][0][1:]) for record in records)),
            "graded": [[record["graded"] for record in group] for group in groups],
        }

    def accumulate_gradients(self, model: torch.nn.Module, inputs: Batch, num_items_in_batch: Any) -> Tensor:
        if not self.model.training:  # the call walks thousands of modules
            model.train()
        # Data parallelism averages gradients, so each device divides by the mean count.
        labels = self.accelerator.reduce(inputs["label_count"].float(), "mean")
        total = torch.zeros_like(labels)
        # Each pass needs the shards of all processes, so one whose rows took fewer passes goes through the motions.
        own = len(inputs["passes"])
        idle_passes = (
            int(self.accelerator.gather(labels.new_tensor([own])).max()) - own if self.sharded else 0
        )
        for batch in inputs["passes"]:
            loss = -_forward(model, batch).log_probs.sum() / labels
            self.accelerator.backward(loss)
            total += loss.detach()
        for _ in range(idle_passes):
            ids = inputs["passes"][0]["input_ids"].new_tensor([[40, 41]])
            batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
            self.accelerator.backward(0 * _forward(model, batch).log_probs.sum())
        return total

    def _measure_batch(self, batch: Batch) -> tuple[float, int, list[bool]]:
        """Greedy decoding gives a reply exactly when each of its tokens is the likeliest, so none is generated."""
        loss, labels, right = 0.0, int(batch["label_count"]), list[bool]()
        for one, graded in zip(batch["passes"], batch["graded"], strict=True):
            output = _forward(self.model, one)
            loss -= float(output.log_probs.sum())
            for is_likeliest, replies in zip(output.is_top1.tolist(), graded, strict=True):
                # A token is predicted at the position before it.
                right += [all(is_likeliest[start - 1 : end - 1]) for start, end in replies]
        return loss / labels, labels, right


def _forward(model: torch.nn.Module, batch: Batch) -> Any:
    return model(**batch, use_cache=False, fused_lm_head=True)

"""Kahneman-Tversky optimization, from replies labelled good or bad."""

from collections.abc import Sequence
from typing import Any

import torch
from trl.trainer.kto_config import KTOConfig
from trl.trainer.kto_trainer import KTOTrainer

from modelyard.training.batches import Batch, pad, sequences
from modelyard.training.config import TrainingConfig
from modelyard.training.plan import TrainingPlan
from modelyard.training.preparation import TokenRecord
from modelyard.training.trainers.base import AdapterTrainer


class KTO(AdapterTrainer, KTOTrainer):
    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        # TRL averages the KL term over the processes' batches, but not over accumulated ones. Keeping it within each
        # batch makes a step the same however many processes share it.
        self.accelerator.gather_for_metrics = lambda values: values

    @staticmethod
    def configure(config: TrainingConfig, good_share: float, **common: Any) -> KTOConfig:
        # Good and bad replies weigh the same in total, as the KTO paper advises.
        good, bad = (0.5 / share if 0 < share < 1 else 1.0 for share in (good_share, 1 - good_share))
        return KTOConfig(**common, beta=config.beta, desirable_weight=good, undesirable_weight=bad)

    @staticmethod
    def collate(records: Sequence[TokenRecord], pad_id: int, plan: TrainingPlan, packed: bool) -> Batch:
        """Pad the rows. Also pair each prompt with its neighbour's reply, from which KTO estimates its KL term."""
        rows = sequences(records)
        mismatched = []
        for (ids, trained), (other_ids, other_trained) in zip(rows, [rows[-1], *rows], strict=False):
            prompt, reply = trained.index(True), other_trained.index(True)
            mismatched.append(
                (
                    (ids[:prompt] + other_ids[reply:])[: plan.longest],
                    (trained[:prompt] + other_trained[reply:])[: plan.longest],
                )
            )
        return {
            **pad(rows, pad_id),
            **{f"KL_{name}": tensor for name, tensor in pad(mismatched, pad_id).items()},
            "label": torch.tensor([record["good"] for record in records]),
        }

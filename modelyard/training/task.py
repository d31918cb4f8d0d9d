"""What a training worker is asked to do, and what it reports."""

from pydantic import Field

from modelyard.chat.config import ChatFormat
from modelyard.core.schema import Section
from modelyard.core.trust import Trust
from modelyard.training.config import Precision, TrainingConfig
from modelyard.training.methods import MethodName

LOSS_PICTURE = "loss.png"
# A sound model may go on where a reply could end but need not.
_LEAST_ENDED = 0.25


class TrainTask(Section):
    training: TrainingConfig
    chat_format: ChatFormat = ChatFormat()
    trust: Trust = Trust()
    skip_bad_rows: bool = False
    """Leave out the rows that the model cannot hold, instead of refusing the dataset."""
    run_name: str = "modelyard"
    """What experiment trackers call this run."""
    base_model_name: str | None = None
    """What adapter_config.json calls the base model, such as its Hub id."""


class Losses(Section):
    losses: list[tuple[int, float]]
    """Each step and its loss. A long run's are averaged down to at most 1,000 points."""
    held_out_losses: list[tuple[int, float]]


class TrainSummary(Losses):
    method: MethodName
    steps: int
    rows_per_step: int
    learning_rate: float
    held_out_loss_before: float | None
    """Held-out loss before training. None where no row is held out."""
    held_out_loss_after: float | None
    held_out_accuracy: float | None = None
    """For DPO and reward models: the share of held-out pairs whose chosen reply is preferred."""
    kept_step: int
    """The step whose weights are the result."""
    resumed_from_step: int = 0
    examples: int
    truncated_examples: int
    trainable_parameters: int
    tokens_per_second: float
    """Tokens of the training rows, without padding, over the time spent in steps."""
    seconds: float
    device: str
    precision: Precision
    processes: int
    packed: bool
    """Whether rows were packed, which some architectures cannot do safely."""
    gradient_checkpointing: bool
    learned_tokens: list[str] = Field(default=[])
    """Control tokens that the base model had never learned, and whose embeddings were trained."""
    replies_checked: int = 0
    """Held-out replies, or training replies where none is held out, that were checked for their ending."""
    replies_ended: int = 0
    """Those after whose text the model's likeliest token is an end token."""

    @property
    def warnings(self) -> list[str]:
        found = []
        before, after = self.held_out_loss_before, self.held_out_loss_after
        if before is not None and after is not None and after > before:
            found.append(
                f"Held-out loss rose from {before:.3f} to {after:.3f}. "
                "Try fewer training.epochs or a lower training.learning_rate."
            )
        if self.replies_ended < _LEAST_ENDED * self.replies_checked:
            found.append(
                f"The model ends only {self.replies_ended} of {self.replies_checked} replies where the data does, "
                "so it may never stop before max_tokens. Train by sft for more training.epochs, set "
                "training.train_embeddings: true, or start from an instruction-tuned model."
            )
        return found

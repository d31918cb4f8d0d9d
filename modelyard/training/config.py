"""What a training run is asked to do and what it reports: the methods, the spec's `training` block, and the task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from modelyard.chat.config import ChatFormat
from modelyard.checkpoints.config import ModelInfo, Precision
from modelyard.core.errors import InputError
from modelyard.core.schema import Section, Trust

MethodName = Literal["sft", "dpo", "kto", "reward"]

Tracker = Literal["tensorboard", "wandb", "mlflow", "comet_ml", "clearml", "trackio", "swanlab"]
_MAX_TOKENS = 1_048_576
_Name = Annotated[str, Field(min_length=1, max_length=200)]

_DATASET_DESCRIPTIONS = {
    "chat": "conversations",
    "text": "plain text",
    "preference": "pairs of chosen and rejected replies",
    "labelled": "replies labelled good or bad",
}

TRAINING, EVALUATING = "training", "evaluating"
"""The activities that a run reports once it has taken a step, and so has weights that are worth keeping."""

LOSS_PICTURE = "loss.png"
# A run warns if the model ends fewer than this share of the checked replies. The share is low, because even a good
# model may continue where a reply in the data happens to end.
_MIN_ENDED_SHARE = 0.25


# The training methods. Each has a trainer in `trainers/`, which is imported only when training starts.


@dataclass(frozen=True)
class Method:
    trainer: str
    """Its `AdapterTrainer`, as `module:class` within `trainers/`."""
    learns_from: tuple[str, ...]
    """The kinds of dataset that it can train on."""
    learning_rate: float
    """The default for a model whose hidden size is 4096."""
    paired: bool = False
    """Whether each loss term takes a chosen and a rejected reply together."""
    whole_steps: bool = False
    """Whether the trainer is handed all of a step's rows at once, to regroup them."""
    scores: bool = False
    """Whether the result is a reward model instead of a chat model's adapter."""
    least_batch_size: int = 1


METHODS: dict[MethodName, Method] = {
    "sft": Method("sft:SFT", ("chat", "text"), 2e-4, whole_steps=True),
    "dpo": Method("dpo:DPO", ("preference",), 2e-5, paired=True),
    "kto": Method("kto:KTO", ("preference", "labelled"), 2e-5, least_batch_size=2),
    "reward": Method("reward:Reward", ("preference",), 1e-4, paired=True, scores=True),
}


# The spec's `training` block.


class TrainingConfig(Section):
    method: MethodName = "sft"
    """`sft` learns from conversations or text. The training guide gives each method's dataset and loss."""
    epochs: float | None = Field(default=None, gt=0, le=1000)
    """Passes over the training rows. Left out: 3, and more for a few hundred labels, JSON replies or tool calls."""
    max_steps: int | None = Field(default=None, ge=1)
    """Train for this many steps, whatever `epochs` says."""
    max_minutes: float | None = Field(default=None, gt=0, le=1_000_000)
    """End by then. If the steps would take longer, fewer are taken, and the learning rate still completes its
    schedule."""
    batch_size: int = Field(default=4, ge=1, le=4096)
    """Rows that one device works on at a time. SFT regroups a step's rows by their length."""
    gradient_accumulation: int | None = Field(default=None, ge=1, le=4096)
    """Batches per step and device. Left out: 1 for a small dataset, up to 32 rows a step for a big one."""
    learning_rate: float | None = Field(default=None, gt=0, le=1)
    """The peak rate. Left out: for SFT, 1e-3 on the smallest models down to 2e-4 at 7B parameters;
    half of that for a reward model, and a tenth for DPO and KTO."""
    max_length: int | None = Field(default=None, ge=8, le=_MAX_TOKENS)
    """Cut rows to this many tokens. Left out, no row is cut, and one that the model cannot hold is refused."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds the initial weights, the order of rows and dropout."""
    continue_from: _Name | None = None
    """A submission whose adapter is trained further, keeping its rank, alpha and target modules.
    It is also the reference of DPO and KTO."""

    lora_type: Literal["lora", "dora", "qlora"] = "lora"
    """`dora` also learns each weight's magnitude. `qlora` holds the base model in 4 bits."""
    lora_rank: int | None = Field(default=None, ge=1, le=1024)
    """The rank of each weight's update. Left out: 16, or 32 where a small model learns labels, JSON or tool calls."""
    lora_alpha: int | None = Field(default=None, ge=1, le=8192)
    """Updates are scaled by alpha / rank. Left out: twice the rank, or 256 where the rank defaults to 32."""
    lora_dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapter's input, in SFT."""
    target_modules: list[_Name] | None = Field(default=None, min_length=1)
    """The layers to adapt, such as `[q_proj, v_proj]`. Left out: the language model's linear layers,
    but not its head or its routers."""
    added_tokens: list[_Name] = Field(default=[], max_length=10_000)
    """Tokens to add to the vocabulary. Their embeddings are trained."""
    train_embeddings: bool = False
    """Train the embeddings and the output head in full. Tied weights stay tied."""

    scheduler: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate falls after the warm-up."""
    warmup_ratio: float = Field(default=0.05, ge=0, lt=1)
    """The share of the steps over which the learning rate rises from zero."""
    weight_decay: float = Field(default=0.0, ge=0, le=1)
    """AdamW's weight decay."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """Gradients are clipped to this norm; 0 turns that off."""
    beta: float = Field(default=0.1, gt=0, le=10)
    """How strongly DPO and KTO keep the model close to its reference."""

    eval_steps: int | None = Field(default=None, ge=1)
    """Measure the held-out rows every so many steps. Left out: only before and after training."""
    eval_rows: int = Field(default=1000, ge=1)
    """At most this many held-out rows are measured."""
    keep_best: bool = True
    """With `eval_steps`, keep the weights with the best held-out accuracy, or else loss, instead of the last."""
    checkpoint_seconds: float = Field(default=120, ge=0)
    """How often to save the state that a retry resumes from."""
    report_to: list[Tracker] = Field(default=[])
    """Experiment trackers to log to. Each needs its own package, and reads its own environment variables."""

    precision: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """`auto` is bfloat16 where the hardware has it, else float16 on CUDA and float32 elsewhere."""
    gradient_checkpointing: bool | None = None
    """Recompute activations to save memory, at about two thirds of the speed. Left out: only if needed."""
    processes: int | None = Field(default=None, ge=1, le=64)
    """Processes on each machine. Left out: one for each GPU that the compute profile gives, by default one."""
    nodes: int = Field(default=1, ge=1, le=64)
    """Machines that train together: hosts of an SSH profile, or pods on Kubernetes."""
    shard: bool | None = None
    """Split the base model's layers among the processes, instead of giving each a copy. Left out: only if needed."""

    @property
    def traits(self) -> Method:
        """The method's entry in `METHODS`."""
        return METHODS[self.method]

    @property
    def effective_epochs(self) -> float:
        return self.epochs or 3

    @property
    def effective_rank(self) -> int:
        return self.lora_rank or 16

    @property
    def can_adapt_experts(self) -> bool:
        """Whether a mixture's experts can take LoRA. PEFT has neither dropout nor DoRA for them."""
        return not self.lora_dropout and self.lora_type != "dora"

    def classifies(self, model: ModelInfo) -> bool:
        """Whether training this model makes a classifier. An encoder can also become a reward model."""
        return model.is_encoder and not self.traits.scores

    def length_limit(self, context_length: int | None) -> int:
        """The most tokens that an example may have, for a model with this context."""
        return min(self.max_length or _MAX_TOKENS, context_length or _MAX_TOKENS)

    @field_validator("report_to", "target_modules", "added_tokens", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _suits_the_method(self) -> Self:
        if self.batch_size < (least := self.traits.least_batch_size):
            raise ValueError(
                f"{self.method} compares a batch's rows with each other. Set batch_size to {least} or more."
            )
        if self.traits.scores and self.continue_from:
            raise ValueError("a reward model starts from its base model. Leave out continue_from.")
        return self


def check_method(config: TrainingConfig, kind: str) -> None:
    """Refuse a method that cannot learn from this kind of dataset."""
    if kind in config.traits.learns_from:
        return
    if config.traits.scores:
        fix = "A reward model needs a dataset of chosen and rejected replies."
    else:
        suited = (name for name, one in METHODS.items() if kind in one.learns_from and not one.scores)
        fix = f"Set training.method to {' or '.join(suited)}."
    raise InputError(
        f"The dataset holds {_DATASET_DESCRIPTIONS[kind]}, which {config.method} cannot learn from. {fix}"
    )


# The worker's task and its summary.


class TrainTask(Section):
    training: TrainingConfig
    chat_format: ChatFormat = ChatFormat()
    trust: Trust = Trust()
    skip_bad_rows: bool = False
    """Leave out the rows that the model cannot hold, instead of refusing the dataset."""
    exact_share: float = 0
    """The share of the dataset's rows that teach a label, JSON or a tool call."""
    has_classes: bool = False
    """Whether the dataset's layout makes each reply a class."""
    run_name: str = "modelyard"
    """What experiment trackers call this run."""
    base_model_name: str | None = None
    """What adapter_config.json calls the base model, such as its Hub id."""


class HeldOutScore(Section):
    """How one set of weights does on the held-out rows."""

    loss: float
    accuracy: float | None = None
    replies: int = 0
    """How many replies `accuracy` counts. It is 0 for the accuracy of a method that ranks pairs."""

    def __str__(self) -> str:
        accuracy = f"accuracy {self.accuracy:.1%} of {self.replies:,} replies, " if self.replies else ""
        return f"{accuracy}loss {self.loss:.4f}"


def ranked(scores: Sequence[HeldOutScore]) -> list[int]:
    """The indices of `scores`, best first.

    Accuracy decides, because the loss also rises when a model merely grows surer of its few mistakes. But a lead of
    one reply is luck, so among the scores that are that close to the highest, the loss decides.
    """
    highest = max((score.accuracy or 0 for score in scores), default=0)

    def rank(index: int) -> tuple[int, float]:
        score = scores[index]
        replies_behind = round((highest - (score.accuracy or 0)) * score.replies)
        return max(1, replies_behind), score.loss

    return sorted(range(len(scores)), key=rank)


class Losses(Section):
    losses: list[tuple[int, float]]
    """Each step and its loss. In a long run, neighbouring steps are averaged to leave at most 1,000 points."""
    held_out_losses: list[tuple[int, float]]


class TrainSummary(Losses):
    method: MethodName
    steps: int
    planned_steps: int | None = None
    """More than `steps` if the run was stopped, or shortened to end within `max_minutes`."""
    stopped: bool = False
    """Whether it was stopped by request before its schedule ended."""
    rows_per_step: int
    learning_rate: float
    lora_rank: int | None = None
    """None for an adapter that continues another, whose rank it keeps."""
    held_out_loss_before: float | None
    """Held-out loss before training. None where no row is held out."""
    held_out_loss_after: float | None
    held_out_accuracy: float | None = None
    """The share of held-out replies that the model gets wholly right, where they are labels, JSON or tool calls.
    For DPO and reward models, it is the share of held-out pairs whose chosen reply is preferred."""
    held_out_replies: int = 0
    """How many replies that share counts. It is 0 where it counts pairs."""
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
    sharded: bool = False
    """Whether the base model's layers were split among the processes."""
    weight_bytes: int = 0
    """The bytes of weights that the first process held, the adapter's included."""
    peak_bytes: int = 0
    """The most memory that any process used: on its GPU, or else in main memory."""
    labels: int = 0
    """How many replies a classifier chooses among. It is 0 for any other model."""
    learned_tokens: list[str] = Field(default=[])
    """Control tokens that the base model had never learned, and whose embeddings were trained."""
    replies_checked: int = 0
    """Held-out replies, or training replies where none is held out, that were checked for their ending."""
    replies_ended: int = 0
    """How many of those the model would end too: its most likely next token after the reply is an end token."""

    @property
    def held_out(self) -> HeldOutScore | None:
        """The score of the weights that were kept."""
        if (loss := self.held_out_loss_after) is None:
            return None
        return HeldOutScore(loss=loss, accuracy=self.held_out_accuracy, replies=self.held_out_replies)

    @property
    def cut_short(self) -> str | None:
        """Why the run took fewer steps than it planned, if it did."""
        if self.steps >= (self.planned_steps or 0):
            return None
        why = "it was stopped" if self.stopped else "training.max_minutes allowed no more"
        return f"Training took {self.steps:,} of its {self.planned_steps:,} steps, because {why}."

    @property
    def warnings(self) -> list[str]:
        found = [self.cut_short] if self.cut_short else []
        before, after = self.held_out_loss_before, self.held_out_loss_after
        if before is not None and after is not None and after > before and not self.labels:
            found.append(
                f"Held-out loss rose from {before:.3f} to {after:.3f}. "
                "Try fewer training.epochs or a lower training.learning_rate."
            )
        if self.replies_ended < _MIN_ENDED_SHARE * self.replies_checked:
            found.append(
                f"The model ends only {self.replies_ended} of {self.replies_checked} replies where the data does, "
                "so it may never stop before max_tokens. Train by sft for more training.epochs, set "
                "training.train_embeddings: true, or start from an instruction-tuned model."
            )
        return found

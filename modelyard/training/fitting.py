"""What each training process does: it loads the model and trains it, and the first process saves the result."""

import math
import shutil
import statistics
import time
from collections.abc import Collection, Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.merging import mark_qlora
from modelyard.core.errors import InputError, ModelyardError
from modelyard.core.formats import Stored
from modelyard.core.hardware import avoid_cudnn_attention, usable_cpus
from modelyard.core.reporting import Reporter
from modelyard.core.worker_protocol import Job
from modelyard.training.config import TrainingConfig, TrainSummary
from modelyard.training.models import (
    load_model,
    restore_weights,
    save_adapter,
    save_reward_model,
    trained_weights,
)
from modelyard.training.plan import TrainingPlan
from modelyard.training.preparation import PreparedRun, TokenRecord, load_encoder
from modelyard.training.trainers.base import AdapterTrainer, make_arguments, make_trainer

_HISTORY_FILE = "history.json"
_BEST_FILE = "best.safetensors"

_MAX_CHECKED_REPLIES = 16

_MAX_LOSS_POINTS = 1000


class _History(Stored):
    """The run so far. It is the last file written into a checkpoint, so a checkpoint without it is incomplete."""

    setting: str
    losses: list[tuple[int, float]]
    held_out: list[tuple[int, float, float | None]]
    tokens: int
    seconds: float


class _Monitor(TrainerCallback):
    """Reports each step, stops on a loss that is not finite, evaluates, and saves what a retry needs."""

    def __init__(
        self,
        trainer: AdapterTrainer,
        config: TrainingConfig,
        plan: TrainingPlan,
        held_out: Dataset | None,
        reporter: Reporter,
    ) -> None:
        self._trainer, self._config, self._held_out, self._reporter = trainer, config, held_out, reporter
        self._folder = Path(str(trainer.args.output_dir))
        self._setting = f"{plan.processes} x {plan.accumulation} on {plan.device.kind} in {plan.precision}"
        self._best_weights: dict[str, Tensor] = {}
        self._saved_at = self._step_began = time.monotonic()
        self._tokens, self._seconds = 0, 0.0
        self.losses: list[tuple[int, float]] = []
        self.held_out: list[tuple[int, float, float | None]] = []
        """Each evaluation's step, loss and accuracy."""

    @property
    def tokens_per_second(self) -> float:
        return self._tokens / self._seconds

    def resume(self) -> Path | None:
        """Return the latest complete checkpoint made on this kind of hardware, and load its history. Delete the
        others.
        """
        whole = {
            path.parent: _History.read(path) for path in self._folder.glob(f"checkpoint-*/{_HISTORY_FILE}")
        }
        usable = [folder for folder, history in whole.items() if history.setting == self._setting]
        latest = max(usable, key=lambda folder: len(whole[folder].losses), default=None)
        self._trainer.accelerator.wait_for_everyone()
        if self._trainer.args.should_save:
            for folder in set(self._folder.glob("checkpoint-*")) - {latest}:
                shutil.rmtree(folder)
        if latest:
            history = whole[latest]
            self.losses, self.held_out = history.losses, history.held_out
            self._tokens, self._seconds = history.tokens, history.seconds
            self._best_weights = load_file(latest / _BEST_FILE)
            self._reporter.info(f"Resuming after step {len(self.losses)}.")
        elif whole:
            self._reporter.warn("The last checkpoint was made on other hardware, so training starts again.")
        return latest

    def evaluate(self, step: int) -> None:
        if self._held_out is None:
            return
        loss, accuracy = self._trainer.measure(self._held_out, self._reporter)
        _require_finite("held-out loss", loss, step)
        self._reporter.info(f"Held-out loss after {step} steps: {loss:.4f}")
        self.held_out.append((step, loss, accuracy))
        if step and self._config.eval_steps and self._config.keep_best and self._best()[0] == step:
            self._best_weights = trained_weights(self._trainer.model)

    def keep_best(self) -> tuple[int, float | None, float | None]:
        """Put the weights that are to be kept into the model, and return their step, held-out loss and accuracy."""
        if self._best_weights:
            restore_weights(self._trainer.model, self._best_weights)
            return self._best()
        return self.held_out[-1] if self.held_out else (len(self.losses), None, None)

    def _best(self) -> tuple[int, float, float | None]:
        return min(self.held_out[1:], key=lambda result: result[1])

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if not self._trainer.tokens_seen:
            self._step_began = time.monotonic()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        logs, step, trainer = more["logs"], state.global_step, self._trainer
        if "loss" not in logs:
            return
        _require_finite("loss", logs["loss"], step)
        # In float16, gradients overflow while the loss scale is being found, and those steps are skipped.
        if not args.fp16:
            _require_finite("gradient", logs.get("grad_norm", 0), step)
        self.losses.append((step, logs["loss"]))
        self._seconds += time.monotonic() - self._step_began
        # The processes' clocks differ, but they must all save at the same step, so they save if any one is overdue.
        overdue = time.monotonic() - self._saved_at >= self._config.checkpoint_seconds
        own = torch.tensor([int(trainer.tokens_seen), overdue], device=args.device)
        tokens, overdue = trainer.accelerator.reduce(own, "sum").tolist()
        self._tokens, trainer.tokens_seen = self._tokens + tokens, 0
        self._reporter.progress(
            "training", step, state.max_steps, loss=logs["loss"], tokens_per_second=self.tokens_per_second
        )
        last = step == state.max_steps
        if self._held_out is not None and (last or step % (self._config.eval_steps or math.inf) == 0):
            self.evaluate(step)
            trainer.log({"eval_loss": self.held_out[-1][1]})
        control.should_save = bool(overdue) and not last

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        trainer, folder = self._trainer, self._folder / f"checkpoint-{state.global_step}"
        trainer.accelerator.wait_for_everyone()
        if trainer.args.should_save:
            save_file(self._best_weights, folder / _BEST_FILE)
            _History(
                setting=self._setting,
                losses=self.losses,
                held_out=self.held_out,
                tokens=self._tokens,
                seconds=self._seconds,
            ).write(folder / _HISTORY_FILE)
        self._saved_at = time.monotonic()


def _require_finite(what: str, value: float, step: int) -> None:
    if not math.isfinite(value):
        fix = (
            "Lower training.learning_rate, or set training.precision to float32."
            if step > 1
            else "The base model's weights may be damaged; else set training.precision to float32."
        )
        raise ModelyardError(f"The {what} became {value} at step {step}, so training stopped. {fix}")


@torch.no_grad()
def _count_endings(
    model: Any, records: Iterable[TokenRecord], stop_ids: Collection[int], reporter: Reporter
) -> tuple[int, int]:
    """Check that the model ends its replies, with one forward pass for each reply instead of generating.

    Returns the number of replies after which the most likely token is an end token, and the number that were
    checked.
    """
    rows = (record["ids"][0] for record in records if record["good"])
    ended = tried = 0
    for row in islice((row for row in rows if row[-1] in stop_ids), _MAX_CHECKED_REPLIES):
        ids = torch.tensor([row[:-1]], device=model.device)
        hidden = model.base_model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)[0]
        ended += int(model.get_output_embeddings()(hidden[0, -1]).argmax()) in stop_ids
        tried += 1
        reporter.progress("checking that replies end", tried, None)
    return ended, tried


def fit(prepared: PreparedRun, job: Job) -> TrainSummary:
    """Train in this process, and return the run's summary."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(max(1, usable_cpus() // prepared.plan.processes))
    avoid_cudnn_attention()
    try:
        return _fit(prepared, job)
    except torch.OutOfMemoryError:
        raise InputError(
            "Training ran out of GPU memory. Under training, set gradient_checkpointing: true, "
            "lower batch_size, set max_length to cut the rows, or set lora_type: qlora."
        ) from None


def _fit(prepared: PreparedRun, job: Job) -> TrainSummary:
    began = time.monotonic()
    task, plan, config, records = prepared.task, prepared.plan, prepared.task.training, prepared.train
    encoder = load_encoder(task, job.inputs)
    arguments = make_arguments(config, plan, records.good / records.count, job.resume, task.run_name)
    model = load_model(prepared, job.inputs, encoder, arguments.device)
    job.reporter.progress("loading the model", 1, 1)
    trainer = make_trainer(config, plan, arguments, model, _open(records.path), _padding_id(encoder))
    held_out = _open(prepared.held_out.path) if prepared.held_out.count else None
    monitor = _Monitor(trainer, config, plan, held_out, job.reporter)
    trainer.add_callback(monitor)
    if not trainer.packed:
        job.reporter.info("This architecture cannot pack rows safely, so they are padded, which is slower.")

    checkpoint = monitor.resume()
    resumed_from = len(monitor.losses)
    if not checkpoint:
        monitor.evaluate(0)
    trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    kept_step, loss, accuracy = monitor.keep_best()

    ended = checked = 0
    if arguments.should_save and prepared.has_replies and not config.traits.scores:
        with trainer.accelerator.autocast():
            rows = held_out or _open(records.path)
            ended, checked = _count_endings(
                model.eval().get_base_model(), rows, encoder.stop_ids, job.reporter
            )
    if arguments.should_save:
        job.reporter.progress("saving", 0, 1)
        if config.traits.scores:
            adapter = job.resume / "adapter"
            save_adapter(model, None, adapter)
            save_reward_model(task, model, job.inputs["base_model"], adapter, encoder, job.output)
        else:
            save_adapter(model, task.base_model_name, job.output)
            if config.lora_type == "qlora":
                mark_qlora(job.output, plan.precision)
        encoder.save(job.output)
    return TrainSummary(
        method=config.method,
        steps=len(monitor.losses),
        rows_per_step=plan.rows_per_step,
        learning_rate=plan.learning_rate,
        held_out_loss_before=monitor.held_out[0][1] if monitor.held_out else None,
        held_out_loss_after=loss,
        held_out_accuracy=accuracy,
        kept_step=kept_step,
        resumed_from_step=resumed_from,
        examples=records.count,
        truncated_examples=records.truncated,
        trainable_parameters=trainer.get_num_trainable_parameters(),
        tokens_per_second=monitor.tokens_per_second,
        seconds=time.monotonic() - began,
        device=plan.device.kind,
        precision=plan.precision,
        processes=plan.processes,
        packed=trainer.packed,
        gradient_checkpointing=plan.gradient_checkpointing,
        learned_tokens=[str(encoder.tokenizer.id_to_token(id)) for id in prepared.unlearned],
        replies_checked=checked,
        replies_ended=ended,
        losses=_downsampled(monitor.losses),
        held_out_losses=[(step, loss) for step, loss, _ in monitor.held_out],
    )


def _open(path: Path) -> Dataset:
    return Dataset.from_file(str(path))


def _padding_id(encoder: ChatEncoder) -> int:
    """The id to pad with. It is never an end token, or transformers would score a reply one token early."""
    return next(token for token in (encoder.pad_id, *range(100)) if token not in encoder.stop_ids)


def _downsampled(losses: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Average neighbouring steps, to leave at most `_MAX_LOSS_POINTS`."""
    size = -(-len(losses) // _MAX_LOSS_POINTS)
    spans = (losses[start : start + size] for start in range(0, len(losses), size))
    return [(span[-1][0], statistics.fmean(loss for _, loss in span)) for span in spans]

"""What each training process does: it loads the model and trains it, and the first process saves the result."""

import logging
import math
import resource
import shutil
import statistics
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import broadcast_object_list, gather_object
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
from modelyard.training.activations import KERNEL_LOGGER
from modelyard.training.config import EVALUATING, TRAINING, HeldOutScore, TrainingConfig, TrainSummary, ranked
from modelyard.training.models import (
    load_model,
    restore_weights,
    save_adapter,
    save_reward_model,
    stream_reward_model,
    trained_weights,
)
from modelyard.training.pictures import attach_pictures, see_pictures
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
    held_out: dict[int, HeldOutScore]
    best_step: int
    tokens: int
    seconds: float
    seconds_allowed: float | None
    """What is left of `max_minutes` for steps."""


class _Monitor(TrainerCallback):
    """Reports each step, evaluates, saves what a retry needs, and ends the run when it is out of time or stopped."""

    def __init__(
        self,
        trainer: AdapterTrainer,
        config: TrainingConfig,
        plan: TrainingPlan,
        held_out: Dataset | None,
        job: Job,
    ) -> None:
        self._trainer, self._config, self._held_out = trainer, config, held_out
        self._job, self._reporter = job, job.reporter
        self._spans_machines = plan.nodes > 1
        self._folder = Path(str(trainer.args.output_dir))
        self._setting = f"{plan.processes} x {plan.accumulation} on {plan.device.kind} in {plan.precision}"
        self._best_step, self._best_weights = 0, dict[str, Tensor]()
        self._saved_at = self._step_began = self._steps_began = time.monotonic()
        self._tokens, self._seconds, self._evaluation_seconds = 0, 0.0, 0.0
        self._deadline: float | None = None
        self.resumed_from = 0
        self.stopped = False
        self.losses: list[tuple[int, float]] = []
        self.held_out: dict[int, HeldOutScore] = {}
        """The score after each step that was evaluated."""

    @property
    def tokens_per_second(self) -> float:
        return self._tokens / self._seconds

    def begin(self, began: float) -> Path | None:
        """Return the checkpoint to resume from. Without one, measure the untrained model and set the deadline."""
        if checkpoint := self._resume():
            return checkpoint
        self._evaluate(0)
        if self._config.max_minutes:
            # The last evaluation will take as long as the first. However slow those and the loading are, the steps
            # get half of the time, since an untrained model is of no use.
            seconds = 60 * self._config.max_minutes
            self._deadline = max(began + seconds - self._evaluation_seconds, time.monotonic() + seconds / 2)
        return None

    def _resume(self) -> Path | None:
        """Return the checkpoint that the first process chose, if there is one, and load its history."""
        (name,) = broadcast_object_list(
            [self._choose_checkpoint() if self._trainer.args.should_save else None]
        )
        if not name:
            return None
        latest: Path = self._folder / name
        if self._spans_machines:
            self._copy_to_other_machines(latest)
        history = _History.read(latest / _HISTORY_FILE)
        self.losses, self.held_out = history.losses, history.held_out
        self._tokens, self._seconds = history.tokens, history.seconds
        self._best_step, self._best_weights = history.best_step, load_file(latest / _BEST_FILE)
        if history.seconds_allowed is not None:
            self._deadline = time.monotonic() + history.seconds_allowed
        self.resumed_from = len(self.losses)
        self._reporter.info(f"Resuming after step {self.resumed_from}.")
        return latest

    def _choose_checkpoint(self) -> str | None:
        """Name the latest complete checkpoint made on this kind of hardware, and delete the others."""
        whole = {
            path.parent: _History.read(path) for path in self._folder.glob(f"checkpoint-*/{_HISTORY_FILE}")
        }
        usable = [folder for folder, history in whole.items() if history.setting == self._setting]
        latest = max(usable, key=lambda folder: len(whole[folder].losses), default=None)
        for folder in set(self._folder.glob("checkpoint-*")) - {latest}:
            shutil.rmtree(folder)
        if whole and not latest:
            self._reporter.warn("The last checkpoint was made on other hardware, so training starts again.")
        return latest.name if latest else None

    def _copy_to_other_machines(self, checkpoint: Path) -> None:
        """Machines share no disk, so the first process sends the checkpoint's files to the others."""
        accelerator = self._trainer.accelerator
        sends = accelerator.is_main_process
        (names,) = broadcast_object_list([[path.name for path in checkpoint.iterdir()] if sends else None])
        for name in names:
            (content,) = broadcast_object_list([(checkpoint / name).read_bytes() if sends else None])
            if accelerator.is_local_main_process and not sends:
                checkpoint.mkdir(exist_ok=True)
                (checkpoint / name).write_bytes(content)
        accelerator.wait_for_everyone()

    def _evaluate(self, step: int) -> None:
        if self._held_out is None:
            return
        began, activity = time.monotonic(), EVALUATING if step else "evaluating the untrained model"
        score = self._trainer.measure(self._held_out, partial(self._reporter.progress, activity))
        self._evaluation_seconds = time.monotonic() - began
        _require_finite("held-out loss", score.loss, step)
        self._reporter.info(f"Held-out after {step} steps: {score}")
        self.held_out[step] = score
        if step and self._config.eval_steps and self._config.keep_best:
            steps = [each for each in self.held_out if each]
            best_first = (steps[index] for index in ranked([self.held_out[each] for each in steps]))
            # Only two sets of weights are at hand: these, and the best so far.
            if next(each for each in best_first if each in (step, self._best_step)) == step:
                self._best_step, self._best_weights = step, trained_weights(self._trainer.model)

    def keep_best(self) -> int:
        """Put the weights that are to be kept into the model, and return their step."""
        restore_weights(self._trainer.model, self._best_weights)
        return self._best_step or len(self.losses)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._steps_began = time.monotonic()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if not self._trainer.tokens_seen:
            self._step_began = time.monotonic()

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **more: Any
    ) -> None:
        logs, step, trainer, now = more["logs"], state.global_step, self._trainer, time.monotonic()
        if "loss" not in logs:
            return
        _require_finite("loss", logs["loss"], step)
        # In float16, gradients overflow while the loss scale is being found, and those steps are skipped.
        if not args.fp16:
            _require_finite("gradient", logs.get("grad_norm", 0), step)
        self.losses.append((step, logs["loss"]))
        self._seconds += now - self._step_began
        pace = (now - self._steps_began) / (step - self.resumed_from)
        steps_left = state.max_steps - step
        if self._deadline is not None:
            # The first step's learning rate may be zero, so there is always a second.
            steps_left = min(steps_left, max(int(step == 1), int((self._deadline - now) / pace)))
        # The processes' clocks differ, but they must all save and end at the same step, so they decide together.
        overdue = now - self._saved_at >= self._config.checkpoint_seconds
        own = [int(trainer.tokens_seen), overdue, self._job.is_asked_to_stop, steps_left]
        summed = trainer.accelerator.reduce(torch.tensor(own, device=args.device), "sum").tolist()
        tokens, overdue, is_asked_to_stop, steps_left = summed
        steps_left //= args.world_size
        self._tokens, trainer.tokens_seen = self._tokens + tokens, 0
        if is_asked_to_stop and steps_left:
            self.stopped, steps_left = True, 0
        if self._deadline is not None and steps_left:
            _fit_schedule(trainer.lr_scheduler, state.max_steps, steps_left)
        self._reporter.progress(
            TRAINING,
            step,
            step + steps_left,
            loss=logs["loss"],
            tokens_per_second=self.tokens_per_second,
            seconds_left=steps_left * pace + self._evaluation_seconds,
        )
        if self._held_out is not None and (
            not steps_left or step % (self._config.eval_steps or math.inf) == 0
        ):
            self._evaluate(step)
            score = self.held_out[step]
            trainer.log(
                {"eval_loss": score.loss} | ({"eval_accuracy": score.accuracy or 0} if score.replies else {})
            )
        control.should_training_stop = not steps_left
        control.should_save = bool(overdue and steps_left)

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
                best_step=self._best_step,
                tokens=self._tokens,
                seconds=self._seconds,
                seconds_allowed=self._deadline and self._deadline - time.monotonic(),
            ).write(folder / _HISTORY_FILE)
        self._saved_at = time.monotonic()


def _fit_schedule(scheduler: Any, planned_steps: int, steps_left: int) -> None:
    """Spread the rest of the schedule evenly over the step just taken and those that are left.

    The schedule is a function of the step number, which may be a fraction. While all of the planned steps fit, this
    moves it by exactly one, so a run that has time enough is the same as one without a limit.
    """
    position = scheduler.last_epoch - 1
    scheduler.last_epoch = position + (planned_steps - position) / (steps_left + 1) - 1
    scheduler.step()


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


@contextmanager
def _reporting_slow_kernels(reporter: Reporter) -> Iterator[None]:
    """Pass on transformers' warning that a layer lacks its fast kernel, which costs both time and memory."""
    logger = logging.getLogger(KERNEL_LOGGER)

    def report(record: logging.LogRecord) -> bool:
        reporter.warn(record.getMessage())
        return False

    logger.setLevel(logging.WARNING)
    logger.addFilter(report)
    try:
        yield
    finally:
        logger.removeFilter(report)


def fit(prepared: PreparedRun, job: Job) -> TrainSummary:
    """Train in this process, and return the run's summary."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(max(1, usable_cpus() * prepared.plan.nodes // prepared.plan.processes))
    avoid_cudnn_attention()
    try:
        with _reporting_slow_kernels(job.reporter):
            return _fit(prepared, job)
    except torch.OutOfMemoryError:
        raise InputError(
            "Training ran out of GPU memory. Under training, set gradient_checkpointing: true, "
            "lower batch_size, set max_length to cut the rows, or set lora_type: qlora. "
            "With several GPUs, set shard: true."
        ) from None


def _fit(prepared: PreparedRun, job: Job) -> TrainSummary:
    task, plan, config, records = prepared.task, prepared.plan, prepared.task.training, prepared.train
    encoder = load_encoder(task, job.inputs)
    arguments = make_arguments(config, plan, records.good / records.count, job.resume, task.run_name)
    pictures = see_pictures(prepared, job, encoder, arguments.device)
    model = load_model(prepared, job.inputs, encoder, arguments.device)
    attach_pictures(model.get_base_model(), encoder.sight, pictures)
    job.reporter.progress("loading the model", 1, 1)
    train, held_out = _open(records.path), _open(prepared.held_out.path) if prepared.held_out.count else None
    trainer = make_trainer(config, plan, arguments, model, train, _padding_id(encoder))
    if not trainer.packed:
        job.reporter.info("This architecture cannot pack rows safely, so they are padded, which is slower.")
    summary = run_trainer(trainer, config, plan, held_out, job, prepared.began)

    ended = checked = 0
    if (arguments.should_save or plan.shard) and prepared.has_replies and not config.traits.scores:
        with trainer.accelerator.autocast():
            ended, checked = _count_endings(
                model.eval().get_base_model(), held_out or train, encoder.stop_ids, job.reporter
            )
    if arguments.should_save:
        job.reporter.progress("saving", 0, 1)
        if config.traits.scores:
            adapter = job.resume / "adapter"
            save_adapter(model, None, adapter)
            if plan.shard:
                stream_reward_model(prepared, model, job, adapter, encoder)
            else:
                save_reward_model(task, model, job.inputs["base_model"], adapter, encoder, job.output)
        else:
            save_adapter(model, task.base_model_name, job.output)
            if config.lora_type == "qlora":
                mark_qlora(job.output, plan.precision)
        encoder.save(job.output)
    return summary.model_copy(
        update={
            "truncated_examples": records.truncated,
            "learned_tokens": [str(encoder.tokenizer.id_to_token(id)) for id in prepared.unlearned],
            "replies_checked": checked,
            "replies_ended": ended,
            "seconds": time.monotonic() - prepared.began,
        }
    )


def peak_bytes(device: torch.device) -> int:
    """The most memory that this process has used on its GPU, or else in main memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    with suppress(
        OSError
    ):  # on Linux, the figure below starts from the peak of the process that started this one
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def run_trainer(
    trainer: AdapterTrainer,
    config: TrainingConfig,
    plan: TrainingPlan,
    held_out: Dataset | None,
    job: Job,
    began: float,
) -> TrainSummary:
    """Train or resume, and leave the weights that are to be kept in the trainer's model.

    `max_minutes` counts from `began`, a reading of `time.monotonic`.
    """
    monitor = _Monitor(trainer, config, plan, held_out, job)
    trainer.add_callback(monitor)
    checkpoint = monitor.begin(began)
    trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    kept_step = monitor.keep_best()
    before, after = monitor.held_out.get(0), monitor.held_out.get(kept_step)
    return TrainSummary(
        method=config.method,
        steps=len(monitor.losses),
        planned_steps=trainer.state.max_steps,
        stopped=monitor.stopped,
        rows_per_step=plan.rows_per_step,
        learning_rate=plan.learning_rate,
        lora_rank=None if "parent_adapter" in job.inputs else config.effective_rank,
        held_out_loss_before=before.loss if before else None,
        held_out_loss_after=after.loss if after else None,
        held_out_accuracy=after.accuracy if after else None,
        held_out_replies=after.replies if after else 0,
        kept_step=kept_step,
        resumed_from_step=monitor.resumed_from,
        examples=len(trainer.train_dataset),
        truncated_examples=0,
        trainable_parameters=trainer.get_num_trainable_parameters(),
        tokens_per_second=monitor.tokens_per_second,
        seconds=time.monotonic() - began,
        device=plan.device.kind,
        precision=plan.precision,
        processes=plan.processes,
        packed=trainer.packed,
        gradient_checkpointing=plan.gradient_checkpointing,
        sharded=plan.shard,
        weight_bytes=sum(
            getattr(weight, "_local_tensor", weight).nbytes for weight in trainer.model.parameters()
        ),
        peak_bytes=max(gather_object([peak_bytes(trainer.args.device)])),
        losses=_downsampled(monitor.losses),
        held_out_losses=[(step, score.loss) for step, score in monitor.held_out.items()],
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

"""What each training process does: load, train, and in the first process save."""

import statistics
import time
from pathlib import Path

import torch
import transformers
from datasets import Dataset

from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.qlora import mark_qlora
from modelyard.core.errors import InputError
from modelyard.core.gpus import avoid_cudnn_attention
from modelyard.core.hardware import usable_cpus
from modelyard.core.job import Job
from modelyard.training.endings import count_endings
from modelyard.training.models import load_model, save_adapter, save_reward_model
from modelyard.training.monitor import Monitor
from modelyard.training.preparation import PreparedRun, load_encoder
from modelyard.training.task import TrainSummary
from modelyard.training.trainers.base import make_arguments, make_trainer

_MOST_POINTS = 1000


def fit(prepared: PreparedRun, job: Job) -> TrainSummary:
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
    monitor = Monitor(trainer, config, plan, held_out, job.reporter)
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
            ended, checked = count_endings(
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
        losses=_thinned(monitor.losses),
        held_out_losses=[(step, loss) for step, loss, _ in monitor.held_out],
    )


def _open(path: Path) -> Dataset:
    return Dataset.from_file(str(path))


def _padding_id(encoder: ChatEncoder) -> int:
    """The id to pad with. It is never an end token, or transformers would score a reply one token early."""
    return next(token for token in (encoder.pad_id, *range(100)) if token not in encoder.stop_ids)


def _thinned(losses: list[tuple[int, float]]) -> list[tuple[int, float]]:
    size = -(-len(losses) // _MOST_POINTS)
    spans = (losses[start : start + size] for start in range(0, len(losses), size))
    return [(span[-1][0], statistics.fmean(loss for _, loss in span)) for span in spans]

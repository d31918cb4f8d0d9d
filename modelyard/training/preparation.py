"""Everything that is settled before a model is loaded, so that wrong input is refused in seconds."""

import importlib.util
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.qlora import qlora_precision
from modelyard.core.errors import InputError
from modelyard.core.job import Job
from modelyard.datasets.rows import HELD_OUT_FILE, TRAIN_FILE
from modelyard.training.config import TrainingConfig, check_method
from modelyard.training.devices import find_device
from modelyard.training.memory import check_fits
from modelyard.training.plan import TrainingPlan, make_plan
from modelyard.training.records import RecordFile, RecordWriter, kind_of
from modelyard.training.shape import ModelShape
from modelyard.training.task import TrainTask
from modelyard.training.tokens import tokens_to_learn


@dataclass(frozen=True)
class PreparedRun:
    task: TrainTask
    plan: TrainingPlan
    train: RecordFile
    held_out: RecordFile
    shape: ModelShape
    unlearned: list[int]
    """Control tokens in the rows that the base model never learned, and whose embeddings are to be trained."""
    has_replies: bool


def prepare_run(task: TrainTask, job: Job) -> PreparedRun:
    config, reporter, dataset = task.training, job.reporter, job.inputs["dataset"]
    check_method(config, kind := kind_of(dataset / TRAIN_FILE))
    for tracker in config.report_to:
        if importlib.util.find_spec(tracker) is None:
            raise InputError(f"training.report_to: {tracker} is not installed. Run `pip install {tracker}`.")
    shape, parent = ModelShape.read(job.inputs["base_model"]), job.inputs.get("parent_adapter")
    encoder = load_encoder(task, job.inputs)

    max_length = config.length_limit(shape.context_length)
    writer = RecordWriter(encoder, config.traits, max_length, reporter, may_cut=config.max_length is not None)
    job.resume.mkdir(parents=True, exist_ok=True)
    train = writer.write(dataset / TRAIN_FILE, job.resume / "train.arrow")
    held_out = writer.write(dataset / HELD_OUT_FILE, job.resume / "held_out.arrow", config.eval_rows)
    for warning in (
        *encoder.notes,
        *_review_lengths(task, max_length, train, held_out),
        *_review(config, max_length, train, held_out),
        *_review_model(config, shape, parent),
    ):
        reporter.warn(warning)

    device, longest = find_device(), max(train.longest, held_out.longest)
    check_fits(job.inputs["base_model"], config, longest, device)
    plan = make_plan(config, shape, device, train.count, longest)
    reporter.info(
        f"Training on {train.count} examples by {config.method}, on {device.kind} in {plan.precision}: "
        f"{plan.rows_per_step} a step, at a rate of {plan.learning_rate:g}."
    )
    unlearned = []
    if not parent:  # a continued adapter keeps its shape
        unlearned = tokens_to_learn(config, job.inputs["base_model"], encoder, train.ids)
    if unlearned:
        names = ", ".join(str(encoder.tokenizer.id_to_token(id)) for id in unlearned)
        reporter.info(f"The base model never learned {names}, so their embeddings are trained too.")
    return PreparedRun(task, plan, train, held_out, shape, unlearned, has_replies=kind != "text")


def _review_model(config: TrainingConfig, shape: ModelShape, parent: Path | None) -> Iterator[str]:
    if parent and qlora_precision(parent) and config.lora_type != "qlora":
        yield (
            "The continued adapter was trained on the 4-bit base model, and answers differently on the whole one. "
            "Set training.lora_type: qlora to start from the model as it was."
        )
    if shape.expert_parameters and config.lora_type == "qlora":
        share = shape.expert_parameters / shape.parameters
        yield f"QLoRA cannot hold experts in 4 bits, and they are {share:.0%} of this model's weights."
    if shape.expert_layers and not config.can_adapt_experts and not (config.target_modules or parent):
        yield "Experts take neither lora_dropout nor DoRA, so only the layers outside them are trained."


def _review_lengths(task: TrainTask, context: int, train: RecordFile, held_out: RecordFile) -> Iterator[str]:
    """Refuse examples that the model cannot hold, or warn of them if the spec says to skip bad rows."""
    if not (lengths := train.too_long + held_out.too_long):
        return
    total = len(lengths) + train.count + held_out.count
    found = (
        f"{len(lengths):,} of {total:,} examples are longer than the {context:,} tokens that the model takes"
    )
    if not (task.skip_bad_rows and train.count):
        skip = " `skip_bad_rows: true` to train without them, or" if train.count else ""
        raise InputError(
            f"{found}. Choose a base_model with a context of at least {max(lengths):,} tokens. Or set{skip} "
            f"`training.max_length: {context}` to cut them."
        )
    yield f"{found}, and are left out."


def _review(
    config: TrainingConfig, max_length: int, train: RecordFile, held_out: RecordFile
) -> Iterator[str]:
    """Yield warnings about the tokenized rows. Raises if none is left to train on."""
    paired = config.traits.paired
    fault = f"two replies that are alike within {max_length} tokens" if paired else "no reply to learn from"
    if not train.count:
        fix = "Fix the rows, or raise training.max_length." if config.max_length else "Fix the rows."
        raise InputError(f"Every training row has {fault}. {fix}")
    if train.skipped:
        yield f"{train.skipped} training rows have {fault}, and are left out."
    if train.truncated:
        raisable = max_length == config.max_length
        fix = "Leave out training.max_length to keep them whole." if raisable else "The model takes no more."
        yield (
            f"{train.truncated} of {train.count} training examples are longer than {max_length} tokens, and "
            f"are cut. {fix}"
        )
    if "labelled" in config.traits.learns_from and train.good in (0, train.count):
        yield f"Every training row has the same label. {config.method.upper()} learns best from both kinds."
    if not held_out.count:
        yield "No row is held out, so nothing shows whether training helped."


def load_encoder(task: TrainTask, inputs: Mapping[str, Path]) -> ChatEncoder:
    parent, tokens = inputs.get("parent_adapter"), task.training.added_tokens
    encoder = ChatEncoder.load(inputs["base_model"], task.chat_format, parent)
    if parent and (missing := [token for token in tokens if encoder.tokenizer.token_to_id(token) is None]):
        raise InputError(
            f"training.added_tokens: {missing[0]!r} cannot be added to an adapter that is continued. "
            "Add it in the submission that continue_from names."
        )
    if not tokens:
        return encoder
    encoder = encoder.with_tokens(tokens)
    for token in tokens:
        # A byte-level decoder takes letters such as 'é' for bytes, even in a token that was added as text.
        ids = encoder.tokenizer.encode(token, add_special_tokens=False).ids
        written = encoder.tokenizer.decode(ids, skip_special_tokens=False)
        if not token.isascii() and written.strip() != token.strip():
            raise InputError(
                f"training.added_tokens: this model's tokenizer would write {token!r} as {written!r}. "
                "Remove it: the model can still spell it from other tokens."
            )
    return encoder

"""Tokenizes the dataset and plans the run before any model is loaded, so that bad input is refused in seconds."""

import itertools
import os
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa

from modelyard.chat.config import ChatFormat
from modelyard.chat.encoder import ChatEncoder, Example, fit_together
from modelyard.chat.pictures import PICTURES_FOLDER, picture_size
from modelyard.chat.sight import DEFAULT_RESOLUTION, SEEING_MODELS, CannotSeeError
from modelyard.chat.vocabulary import read_sight
from modelyard.checkpoints.merging import qlora_precision
from modelyard.checkpoints.tensors import Tensor, read_safetensors
from modelyard.core.errors import InputError
from modelyard.core.reporting import Reporter
from modelyard.core.worker_protocol import Job
from modelyard.datasets.lengths import TEXT_WINDOW
from modelyard.datasets.rows import HELD_OUT_FILE, TRAIN_FILE, Kind, Row, read_rows
from modelyard.datasets.turns import is_exact, is_trained
from modelyard.training.config import Method, TrainingConfig, TrainTask, check_method
from modelyard.training.plan import (
    ModelShape,
    TrainingPlan,
    check_fits,
    find_device,
    fitted_to_exact_replies,
    make_plan,
    safetensors_files,
)

_RECORD_SCHEMA = pa.schema(
    [
        ("ids", pa.list_(pa.list_(pa.int32()))),
        ("trained", pa.list_(pa.list_(pa.bool_()))),
        ("good", pa.bool_()),
        ("graded", pa.list_(pa.list_(pa.int32()))),
    ]
)
_RECORDS_PER_WRITE = 256
FIRST_PICTURE_ID = 2**24
"""In a record, the tokens of a run's picture number N have this id plus N, which is past any vocabulary."""
# Qwen enlarges smaller pictures to this size, and was trained that way.
_LEAST_DEFAULT_RESOLUTION = 256
# Where at least this share of the rows teach a label, JSON or a tool call, accuracy is measured and sets the defaults.
_LEAST_EXACT_SHARE = 0.5

# A token counts as unlearned if another row is within this distance of its row, as a share of the median row's
# norm. For SmolLM2-135M's chat tokens the nearest row is at 0.02 in the base model and 0.12 after instruction
# tuning. For ordinary words it is over 0.3.
_DUPLICATE_ROW_DISTANCE = 0.05


# Tokenizing. The ids go into an Arrow file, which trainers memory-map instead of loading.


class TokenRecord(TypedDict):
    """What one loss term is computed from: one sequence, or a chosen and a rejected one."""

    ids: list[list[int]]
    trained: list[list[bool]]
    good: bool
    graded: list[list[int]]
    """The start and end of each reply in the sequence that counts towards accuracy."""


@dataclass
class _RecordFile:
    """An Arrow file of token records, with counts of what went into it."""

    path: Path
    count: int = 0
    longest: int = 0
    good: int = 0
    truncated: int = 0
    too_long: list[int] = field(default_factory=list)
    """The length of each example that was left out because it does not fit and may not be cut."""
    skipped: int = 0
    """Rows that were left out because they hold nothing to learn from."""
    ids: set[int] = field(default_factory=set)
    """Every token that occurs."""


def kind_of(rows: Path) -> Kind:
    first = next(read_rows(rows), None)
    if first is None:
        raise InputError("The dataset has no training rows. Add rows, or lower held_out.")
    kinds: dict[str, Kind] = {"messages": "chat", "text": "text", "chosen": "preference", "label": "labelled"}
    return next(kind for key, kind in kinds.items() if key in first)


@dataclass(frozen=True)
class RecordWriter:
    encoder: ChatEncoder
    method: Method
    max_length: int
    reporter: Reporter
    may_cut: bool
    exact_share: float = 0
    pictures: dict[str, int] = field(default_factory=dict)
    """The number of each picture in the records that have been written, by its URL."""

    def write(self, rows: Path, path: Path, limit: int | None = None) -> _RecordFile:
        """Tokenize at most `limit` rows. They are spread evenly, since a dataset may be sorted by topic."""
        with rows.open("rb") as file:
            total = sum(1 for _ in file)
        stride = max(1, total // (limit or total or 1))
        wanted = min(total, limit or total)
        result = _RecordFile(path)
        pending: list[TokenRecord] = []
        with pa.ipc.new_stream(os.fspath(path), _RECORD_SCHEMA) as writer:
            for done, row in enumerate(itertools.islice(read_rows(rows), 0, wanted * stride, stride), 1):
                try:
                    pending.extend(self._records(row, result))
                except InputError as error:
                    place = f"Row {(done - 1) * stride + 1} of the prepared {rows.name}"
                    raise InputError(f"{place}: {error}") from None
                if len(pending) >= _RECORDS_PER_WRITE or done == wanted:
                    writer.write_batch(pa.RecordBatch.from_pylist(pending, _RECORD_SCHEMA))
                    pending.clear()
                    self.reporter.progress(f"tokenizing {rows.stem.replace('_', '-')} rows", done, wanted)
        return result

    def _records(self, row: Row, tally: _RecordFile) -> Iterator[TokenRecord]:
        encoded = self._encode(dict(row))
        tally.skipped += not encoded
        is_graded = iter(self._graded_replies(dict(row)))
        for whole, good in encoded:
            graded = [span for span in _trained_spans(whole[0]) if next(is_graded, False)]
            length = max(len(example.ids) for example in whole)
            if length > self.max_length and not self.may_cut:
                tally.too_long.append(length)
                continue
            examples = self._fit(whole)
            self._require_whole_pictures(examples, whole)
            alike = len(examples) == 2 and examples[0].ids == examples[1].ids
            # The first token has nothing before it to be predicted from.
            if alike or not all(any(example.trained[1:]) for example in examples):
                tally.skipped += 1
                continue
            tally.count += 1
            tally.ids.update(*(example.ids for example in examples))
            tally.good += good
            tally.truncated += length > self.max_length
            tally.longest = max(tally.longest, *(len(example.ids) for example in examples))
            yield {
                "ids": [self._with_picture_ids(one) for one in examples],
                "trained": [one.trained for one in examples],
                "good": good,
                "graded": graded if length <= self.max_length else [],
            }

    def _require_whole_pictures(self, fitted: list[Example], whole: list[Example]) -> None:
        if not (sight := self.encoder.sight):
            return
        for cut, one in zip(fitted, whole, strict=True):
            if cut.ids.count(sight.token_id) < (tokens := one.ids.count(sight.token_id)):
                raise InputError(
                    f"Cutting it to {self.max_length:,} tokens would cut a picture, since its pictures take "
                    f"{tokens:,}. Raise training.max_length or leave it out, or lower `resolution`."
                )

    def _with_picture_ids(self, example: Example) -> list[int]:
        if not (example.pictures and (sight := self.encoder.sight)):
            return example.ids
        own_ids = (
            FIRST_PICTURE_ID + self.pictures.setdefault(url, len(self.pictures))
            for url in example.pictures
            for _ in range(sight.tokens(*self.encoder.picture_size(url)))
        )
        return [next(own_ids) if id == sight.token_id else id for id in example.ids]

    def _graded_replies(self, row: dict[str, Any]) -> list[bool]:
        """For each trained reply of a chat, whether it is either right or wrong, as prose and reasoning are not."""
        if self.exact_share < _LEAST_EXACT_SHARE:
            return []
        replies = list(filter(is_trained, row.get("messages", [])[1:]))
        # A label column makes every row exact, even one whose label reads like a sentence.
        is_label = self.exact_share == 1 and len(replies) == 1
        return [(is_label or is_exact(reply)) and "reasoning_content" not in reply for reply in replies]

    def _encode(self, row: dict[str, Any]) -> list[tuple[list[Example], bool]]:
        def reply(key: str) -> Example:
            return self.encoder.reply(row["prompt"], row[key], row.get("tools"))

        if "messages" in row:
            return [([example], True) for example in self.encoder.examples(row["messages"], row.get("tools"))]
        if "text" in row:
            ids = self.encoder.text(row["text"], end=True)
            # Windows overlap by a token, so that each token is predicted once.
            size = self.max_length if self.may_cut else min(self.max_length, TEXT_WINDOW)
            windows = [ids[at : at + size] for at in range(0, len(ids) - 1, size - 1)]
            return [([Example(window, [True] * len(window))], True) for window in windows]
        if "label" in row:
            return [([reply("completion")], row["label"])]
        if not self.method.paired:
            return [([reply("chosen")], True), ([reply("rejected")], False)]
        return [([reply("chosen"), reply("rejected")], True)]

    def _fit(self, examples: list[Example]) -> list[Example]:
        fitted = fit_together(examples, self.max_length)
        if not self.method.scores:
            return fitted
        # A reward model scores at the end token, so a cut reply keeps it.
        return [
            Example([*cut.ids[:-1], whole.ids[-1]], cut.trained)
            for cut, whole in zip(fitted, examples, strict=True)
        ]


def _trained_spans(example: Example) -> Iterator[list[int]]:
    end = 0
    for trained, run in itertools.groupby(example.trained):
        start, end = end, end + len(list(run))
        if trained:
            yield [start, end]


# Finding control tokens that a model never learned, such as a base model's `<|im_end|>`. Tokens that never occur in
# pretraining all get the same updates, so their rows end up nearly equal. LoRA changes what reaches the output
# head, but no input can make the head prefer one of two equal rows. So those rows have to be trained.


def tokens_to_learn(
    config: TrainingConfig, model_folder: Path, encoder: ChatEncoder, used: Collection[int]
) -> list[int]:
    """The control tokens in `used` whose row in the embeddings or the head nearly equals another row."""
    if config.train_embeddings or config.traits.scores:  # all rows train, or none is ever predicted
        return []
    shape, controls = ModelShape.read(model_folder), encoder.tokenizer.get_added_tokens_decoder()
    known = sorted(id for id in controls if id in used and id < shape.vocabulary)
    tensors = read_safetensors(*safetensors_files(model_folder)).values()
    tables = (tensor for tensor in tensors if known and tensor.shape == (shape.vocabulary, shape.width))
    return sorted({id for table in tables for id in _with_near_duplicates(table, known)})


def _with_near_duplicates(table: Tensor, ids: list[int]) -> list[int]:
    """Those of the sorted `ids` whose row nearly equals another. The table is read a block at a time."""
    picked, lengths, start = [], [], 0
    for block in table.blocks():
        picked.append(block[[id - start for id in ids if start <= id < start + len(block)]])
        lengths.append(np.linalg.norm(block, axis=1))
        start += len(block)
    rows, limit = np.concatenate(picked), _DUPLICATE_ROW_DISTANCE * np.median(np.concatenate(lengths))
    near = np.zeros(len(ids), int)
    for block in table.blocks():
        squares = (rows**2).sum(1)[:, None] - 2 * rows @ block.T + (block**2).sum(1)
        near += (squares <= limit**2).sum(1)
    return [id for id, count in zip(ids, near, strict=True) if count > 1]  # each row is near itself


# Preparing the whole run, with its warnings.


@dataclass(frozen=True)
class PreparedRun:
    task: TrainTask
    plan: TrainingPlan
    train: _RecordFile
    held_out: _RecordFile
    shape: ModelShape
    unlearned: list[int]
    """Control tokens in the rows that the base model never learned, and whose embeddings are to be trained."""
    has_replies: bool
    began: float
    """When the work began, by `time.monotonic`."""
    pictures: list[str] = field(default_factory=list)
    """The URLs of the records' pictures, in the order of their numbers."""


def prepare_run(task: TrainTask, job: Job) -> PreparedRun:
    began = time.monotonic()
    config, reporter, dataset = task.training, job.reporter, job.inputs["dataset"]
    check_method(config, kind := kind_of(dataset / TRAIN_FILE))
    shape, parent = ModelShape.read(job.inputs["base_model"]), job.inputs.get("parent_adapter")
    encoder = load_encoder(task, job.inputs)

    max_length = config.length_limit(shape.context_length)
    may_cut = config.max_length is not None
    writer = RecordWriter(encoder, config.traits, max_length, reporter, may_cut, task.exact_share)
    job.resume.mkdir(parents=True, exist_ok=True)
    train = writer.write(dataset / TRAIN_FILE, job.resume / "train.arrow")
    held_out = writer.write(dataset / HELD_OUT_FILE, job.resume / "held_out.arrow", config.eval_rows)
    for warning in (
        *encoder.notes,
        *_review_lengths(task, max_length, train, held_out),
        *_review_rows(config, max_length, train, held_out),
        *_review_model(config, shape, parent),
    ):
        reporter.warn(warning)
    pictures = list(writer.pictures)
    if pictures and (sight := encoder.sight):
        sizes = set(map(encoder.picture_size, pictures))
        largest = max(sizes, key=lambda size: sight.tokens(*size))
        width, height = sight.size_for(*largest)
        reporter.info(
            f"Pictures are seen at up to {width} x {height} pixels, in {sight.tokens(*largest):,} tokens."
        )
        # A model never writes the tokens around a picture, so it does not matter that its head has not learned them.
        for text in {sight.plain_text + sight.text_for(*size) for size in sizes}:
            train.ids.difference_update(encoder.ids_of(text))

    device, longest = find_device(), max(train.longest, held_out.longest)
    if config.method == "sft" and task.exact_share >= _LEAST_EXACT_SHARE:
        config = fitted_to_exact_replies(config, shape, device, train.count, is_continued=parent is not None)
        task = task.model_copy(update={"training": config})
    shape = shape.measured(job.inputs["base_model"], config, device, longest)
    check_fits(shape, config, longest, device)
    plan = make_plan(config, shape, device, train.count, longest)
    reporter.info(
        f"Training on {train.count} examples by {config.method}, on {device.kind} in {plan.precision}: "
        f"{plan.rows_per_step} a step, at a rate of {plan.learning_rate:g}."
    )
    if plan.shard:
        reporter.info(f"The model's layers are sharded over {plan.processes} processes.")
    unlearned = []
    if not parent:  # a continued adapter trains the same rows as its parent
        unlearned = tokens_to_learn(config, job.inputs["base_model"], encoder, train.ids)
    if unlearned:
        names = ", ".join(str(encoder.tokenizer.id_to_token(id)) for id in unlearned)
        reporter.info(f"The base model never learned {names}, so their embeddings are trained too.")
    return PreparedRun(task, plan, train, held_out, shape, unlearned, kind != "text", began, pictures)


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


def _review_lengths(
    task: TrainTask, context: int, train: _RecordFile, held_out: _RecordFile
) -> Iterator[str]:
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


def _review_rows(
    config: TrainingConfig, max_length: int, train: _RecordFile, held_out: _RecordFile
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
        fix = (
            "Leave out training.max_length to keep them whole."
            if raisable
            else "The model's context is no longer than that."
        )
        yield (
            f"{train.truncated} of {train.count} training examples are longer than {max_length} tokens, and "
            f"are cut. {fix}"
        )
    if "labelled" in config.traits.learns_from and train.good in (0, train.count):
        yield f"Every training row has the same label. {config.method.upper()} learns best from both kinds."
    if not held_out.count:
        yield "No row is held out, so nothing shows whether training helped."


def encoder_for(
    dataset: Path, model: Path, name: str, chat_format: ChatFormat, method: Method, parent: Path | None = None
) -> ChatEncoder:
    """The encoder for training the model `name` on a prepared dataset.

    It sees if the rows have pictures, if the adapter that is continued sees, or if the spec gives a resolution.
    """
    encoder = ChatEncoder.load(model, chat_format, parent).reading(dataset)
    has_pictures = any((dataset / PICTURES_FOLDER).glob("*"))
    if has_pictures and method.scores:
        raise InputError(
            "A reward model reads only text, but its dataset has pictures. Leave out those rows."
        )
    if encoder.sight and (parent or chat_format.resolution) and not method.scores:
        return encoder
    if not has_pictures:
        return encoder.without_sight()
    if not read_sight(model, encoder.tokenizer):
        raise CannotSeeError(
            f"The dataset has pictures, but {name} cannot be trained on them. Choose {SEEING_MODELS}."
        )
    chat_format = chat_format.model_copy(update={"resolution": _fitting_resolution(dataset)})
    return ChatEncoder.load(model, chat_format, parent).reading(dataset)


def _fitting_resolution(dataset: Path) -> int:
    """The longest side of any picture, up to the default. A higher resolution would cost time and show no more."""
    longest = _LEAST_DEFAULT_RESOLUTION
    for path in (dataset / PICTURES_FOLDER).iterdir():
        longest = max(longest, *picture_size(path.read_bytes()))
        if longest >= DEFAULT_RESOLUTION:
            return DEFAULT_RESOLUTION
    return longest


def load_encoder(task: TrainTask, inputs: Mapping[str, Path]) -> ChatEncoder:
    parent, tokens = inputs.get("parent_adapter"), task.training.added_tokens
    name, method = task.base_model_name or "base_model", task.training.traits
    encoder = encoder_for(inputs["dataset"], inputs["base_model"], name, task.chat_format, method, parent)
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

"""Trains a text encoder to choose among a dataset's replies.

A linear probe on the frozen encoder comes first. It is already a good classifier, so LoRA starts from it, and it
remains the result unless the tuned encoder does better on the held-out rows. Those rows then calibrate the
probabilities, and last they join the others in fitting the head.
"""

import math
import random
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import PrinterCallback, TrainingArguments, set_seed

from modelyard.chat.classifier import CLASSIFIER_FILE, ClassifierConfig, Embedding, Label, TextTokenizer
from modelyard.checkpoints.encoders import (
    HEAD,
    Ids,
    fit_probe,
    in_passes,
    load_classifier,
    load_encoder,
    outputs_of,
    padded,
    with_head,
)
from modelyard.checkpoints.inspection import inspect_model
from modelyard.core.errors import InputError
from modelyard.core.hardware import usable_cpus
from modelyard.core.reporting import Reporter
from modelyard.core.worker_protocol import Job
from modelyard.datasets.labels import LabelledTexts
from modelyard.training.batches import Batch
from modelyard.training.config import HeldOutScore, TrainingConfig, TrainSummary, TrainTask, ranked
from modelyard.training.fitting import run_trainer
from modelyard.training.layers import enable_lean_layers
from modelyard.training.models import restore_weights, save_adapter, trained_weights
from modelyard.training.plan import ModelShape, TrainingPlan, find_device, make_plan
from modelyard.training.trainers.base import AdapterTrainer, common_arguments

_ROWS_PER_STEP = 32
_EPOCHS = 2
_LEAST_STEPS = 100
_MOST_EPOCHS = 6
_LEARNING_RATE = 5e-4
"""For an encoder whose hidden size is 384. A wider one gets less."""
# Without smoothing, the probe already fits most rows, and the gradient would come from the mislabelled ones.
_LABEL_SMOOTHING = 0.1
_FREEDOMS = (2, 6, 20)
_STEPS_SORTED_TOGETHER = 25
_FROZEN_FILE = "frozen.safetensors"


@dataclass(frozen=True)
class _Rows:
    """The rows that are trained on, then the labels' own names, then the held-out rows."""

    ids: list[Ids]
    labels: Tensor
    classes: int
    trained: int
    held_out: int

    @property
    def known(self) -> slice:
        return slice(len(self.ids) - self.held_out)

    @property
    def unseen(self) -> slice:
        return slice(len(self.ids) - self.held_out, None)

    def dataset(self, part: slice) -> Dataset:
        return Dataset.from_dict({"ids": self.ids[part], "label": self.labels[part].tolist()})


def train_classifier(task: TrainTask, job: Job, began: float) -> TrainSummary:
    torch.set_num_threads(usable_cpus())
    job.resume.mkdir(parents=True, exist_ok=True)
    data, folder = LabelledTexts.read(job.inputs["dataset"]), job.inputs["base_model"]
    limit = task.training.length_limit(inspect_model(folder, task.trust).text_length)
    embedding = Embedding.stated_by(folder, limit)
    tokenizer = TextTokenizer(folder, embedding)
    rows = _tokenize(data, tokenizer, job)
    config, plan = _plan(task.training, ModelShape.read(folder), rows)
    job.reporter.info(
        f"Training a classifier of {rows.classes:,} labels on {rows.trained:,} examples, on {plan.device.kind} in "
        f"{plan.precision}: {plan.rows_per_step} a step, at a rate of {plan.learning_rate:g}."
    )
    if not rows.held_out:
        job.reporter.warn(
            "No row is held out, so accuracy is unknown and the probabilities are not calibrated."
        )
    trainer = _make_trainer(_load(task, job, embedding, rows.classes), config, plan, rows, task.run_name, job)
    model = trainer.model

    embedding_began = time.monotonic()
    frozen = _Candidate.fit(_frozen_vectors(model, rows, job), rows, job.reporter)
    _head(model).load_state_dict(frozen.probe.state_dict())
    untuned = trained_weights(model)
    # `max_minutes` must also cover embedding the rows again, which will take as long as it did now.
    began_for_deadline = began - (time.monotonic() - embedding_began)
    held_out = rows.dataset(rows.unseen) if rows.held_out else None
    summary = run_trainer(trainer, config, plan, held_out, job, began_for_deadline)

    baseline = frozen.score if config.keep_best else None
    kept = frozen
    if not (baseline and held_out) or _keep_some_tuning(trainer, untuned, baseline, held_out, job):
        tuned = _Candidate.fit(
            _vectors(model, rows, job, "embedding with the tuned encoder"), rows, job.reporter
        )
        if not (baseline and tuned.score) or ranked([baseline, tuned.score])[0]:
            kept = tuned
    if kept is frozen:
        job.reporter.info("Tuning did not help on the held-out rows, so the encoder stays as it was.")
        restore_weights(model, untuned)
    if kept.score:
        job.reporter.info(f"Held-out with the final head: {kept.score}")
    _head(model).load_state_dict(kept.final_head(rows, job.reporter).state_dict())

    save_adapter(model, task.base_model_name, job.output)
    ClassifierConfig(labels=data.labels, embedding=embedding, rule=data.rule).write(
        job.output / CLASSIFIER_FILE
    )
    tokenizer.save(job.output)
    return summary.model_copy(
        update={
            "held_out_loss_after": kept.score and kept.score.loss,
            "held_out_accuracy": kept.score and kept.score.accuracy,
            "kept_step": 0 if kept is frozen else summary.kept_step,
            "truncated_examples": sum(len(ids) == limit for ids in rows.ids[: rows.trained]),
            "labels": rows.classes,
            "seconds": time.monotonic() - began,
        }
    )


def _tokenize(data: LabelledTexts, tokenizer: TextTokenizer, job: Job) -> _Rows:
    # A name such as "card_arrival" says what its texts are about, which is worth a row or two of a small dataset.
    names = {number: name for number, label in enumerate(data.labels) if (name := _in_words(label))}
    texts = [*data.train.texts, *names.values(), *data.held_out.texts]
    ids: list[Ids] = []
    for text in texts:
        if len(ids) % 1000 == 0:
            job.reporter.progress("tokenizing rows", len(ids), len(texts))
        ids.append(tokenizer.ids(text))
    labels = torch.tensor([*data.train.labels, *names, *data.held_out.labels])
    return _Rows(ids, labels, len(data.labels), len(data.train.texts), len(data.held_out.texts))


def _in_words(label: Label) -> str:
    return " ".join(re.findall(r"[^\W\d_]{2,}", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", label.text)))


def _plan(config: TrainingConfig, shape: ModelShape, rows: _Rows) -> tuple[TrainingConfig, TrainingPlan]:
    """Fill in what the spec left out. One device is enough, and long rows go through it a few at a time."""
    accumulation = config.gradient_accumulation or max(1, _ROWS_PER_STEP // config.batch_size)
    steps_an_epoch = math.ceil(rows.trained / (accumulation * config.batch_size))
    config = config.model_copy(
        update={
            "gradient_accumulation": accumulation,
            "epochs": config.epochs or min(_MOST_EPOCHS, max(_EPOCHS, _LEAST_STEPS // steps_an_epoch)),
            "learning_rate": config.learning_rate
            or float(f"{_LEARNING_RATE * 384 / max(384, shape.width):.1e}"),
            "processes": 1,
            "gradient_checkpointing": bool(config.gradient_checkpointing),
        }
    )
    longest = max(map(len, rows.ids))
    plan = make_plan(config, shape, find_device(), rows.trained, longest)
    return config, replace(plan, pass_tokens=max(longest, 1024 if plan.device.kind == "cpu" else 4096))


# The model.


def _load(task: TrainTask, job: Job, embedding: Embedding, classes: int) -> Any:
    config, parent = task.training, job.inputs.get("parent_adapter")
    encoder = load_encoder(job.inputs["base_model"], task.trust)
    settings: Any = LoraConfig(
        r=config.effective_rank,
        lora_alpha=config.lora_alpha or 2 * config.effective_rank,
        use_dora=config.lora_type == "dora",
        target_modules=config.target_modules
        or [name for name, layer in encoder.named_modules() if isinstance(layer, torch.nn.Linear)],
        modules_to_save=[HEAD],
    )
    if parent:
        settings = LoraConfig.from_pretrained(str(parent))
    settings.base_model_name_or_path = None
    settings.inference_mode, settings.lora_dropout = False, config.lora_dropout
    set_seed(config.seed)
    head = torch.nn.Linear(encoder.config.hidden_size, classes)
    try:
        model = get_peft_model(with_head(encoder, embedding, head), settings)
    except ValueError as error:
        raise InputError(f"training.target_modules does not suit this model: {error}") from None
    if parent:  # its head is not taken over, since the labels may have changed
        learned = load_classifier(job.inputs["base_model"], parent, task.trust).named_parameters()
        restore_weights(model, {name: weight.detach() for name, weight in learned if "lora_" in name})
    enable_lean_layers(model)
    return model.eval()


def _head(model: Any) -> torch.nn.Module:
    head: torch.nn.Module = getattr(model.get_base_model(), HEAD).modules_to_save["default"]
    return head


def _vectors(model: Any, rows: _Rows, job: Job, activity: str) -> Tensor:
    encoder = model.eval().get_base_model()
    head = getattr(encoder, HEAD)
    setattr(encoder, HEAD, torch.nn.Identity())
    vectors = outputs_of(encoder, rows.ids, lambda done: job.reporter.progress(activity, done, len(rows.ids)))
    setattr(encoder, HEAD, head)
    return vectors


def _frozen_vectors(model: Any, rows: _Rows, job: Job) -> Tensor:
    """The embeddings before any tuning. They are kept for a retry."""
    if not (path := job.resume / _FROZEN_FILE).exists():
        save_file({"vectors": _vectors(model, rows, job, "embedding")}, draft := path.with_suffix(".draft"))
        draft.replace(path)
    return load_file(path)["vectors"]


# The head, and its calibration.


@dataclass(frozen=True)
class _Candidate:
    """An encoder's embeddings of all rows, with the probe that suits them best."""

    vectors: Tensor
    freedom: float
    probe: torch.nn.Linear
    score: HeldOutScore | None

    @classmethod
    def fit(cls, vectors: Tensor, rows: _Rows, reporter: Reporter) -> "_Candidate":
        """Noisy labels need a stronger penalty than clean ones, so the held-out rows choose it."""

        def fit_with(freedom: float) -> _Candidate:
            probe = fit_probe(vectors[rows.known], rows.labels[rows.known], rows.classes, freedom, reporter)
            score = _score(probe(vectors[rows.unseen]), rows.labels[rows.unseen]) if rows.held_out else None
            return cls(vectors, freedom, probe, score)

        freedoms = _FREEDOMS if rows.held_out else _FREEDOMS[1:2]
        return min(map(fit_with, freedoms), key=lambda each: each.score.loss if each.score else 0)

    def final_head(self, rows: _Rows, reporter: Reporter) -> torch.nn.Linear:
        """The probe, fitted again to all of the rows, and scaled so that its probabilities are calibrated."""
        if not rows.held_out:
            return self.probe
        temperature = _temperature(self.probe(self.vectors[rows.unseen]), rows.labels[rows.unseen])
        head = fit_probe(self.vectors, rows.labels, rows.classes, self.freedom, reporter)
        for weight in head.parameters():
            weight.div_(temperature)
        return head


def _temperature(logits: Tensor, labels: Tensor) -> float:
    """The temperature under which the labels are likeliest.

    As in Platt's scaling, the labels are smoothed by how few they are. Otherwise ten right answers in ten would
    make the model certain of everything.
    """
    smoothing = 1 / (len(labels) + 2)
    choices: list[float] = torch.logspace(-1.3, 1, 93).tolist()
    return min(
        choices, key=lambda each: float(cross_entropy(logits / each, labels, label_smoothing=smoothing))
    )


def _score(logits: Tensor, labels: Tensor) -> HeldOutScore:
    """The loss is that of the calibrated probabilities, since those are what will be served."""
    loss = float(cross_entropy(logits / _temperature(logits, labels), labels))
    right = int((logits.argmax(dim=1) == labels).sum())
    return HeldOutScore.model_construct(loss=loss, accuracy=right / len(labels), replies=len(labels))


# Tuning the encoder.


class _ClassifierTrainer(AdapterTrainer):
    """A trainer whose batch is a whole step, split into passes."""

    def training_step(self, model: torch.nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        if not self.model.training:
            model.train()
        rows, total = sum(map(len, inputs["labels"])), torch.zeros((), device=self.args.device)
        for batch, labels in zip(inputs["passes"], inputs["labels"], strict=True):
            loss = cross_entropy(model(**batch), labels, reduction="sum", label_smoothing=_LABEL_SMOOTHING)
            self.accelerator.backward(loss / rows)
            total += loss.detach() / rows
        return total

    def measure(self, held_out: Dataset, report: Callable[[int, int], None]) -> HeldOutScore:
        logits = outputs_of(self.model.eval(), held_out["ids"][:], lambda done: report(done, len(held_out)))
        return _score(logits, torch.tensor(held_out["label"][:]))

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        lengths = [len(ids) for ids in self.train_dataset["ids"][:]]
        return _SimilarLengths(lengths, self.args.per_device_train_batch_size, self.args.seed)


@dataclass
class _SimilarLengths:
    """Shuffles the rows so that each step has rows of similar length. Padding would otherwise double the work."""

    lengths: list[int]
    rows_per_step: int
    seed: int
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[int]:
        generator, size = random.Random(f"{self.seed} {self.epoch}"), self.rows_per_step
        order = generator.sample(range(len(self)), len(self))
        whole, span = len(order) // size * size, size * _STEPS_SORTED_TOGETHER
        steps = []
        for start in range(0, whole, span):
            rows = sorted(order[start : min(start + span, whole)], key=self.lengths.__getitem__)
            steps += [rows[at : at + size] for at in range(0, len(rows), size)]
        generator.shuffle(steps)
        return (row for step in (*steps, order[whole:]) for row in step)


def _collate(records: Sequence[dict[str, Any]], pass_tokens: int) -> Batch:
    groups = list(in_passes([record["ids"] for record in records], pass_tokens))
    return {
        "passes": [padded([records[at]["ids"] for at in group]) for group in groups],
        "labels": [torch.tensor([records[at]["label"] for at in group]) for group in groups],
    }


def _keep_some_tuning(
    trainer: AdapterTrainer,
    untuned: Mapping[str, Tensor],
    baseline: HeldOutScore,
    held_out: Dataset,
    job: Job,
) -> bool:
    """Leave the tuned weights in the model, or those halfway to them, and return whether they beat the baseline.

    A sentence encoder often does best halfway, where it has lost less of what it knew.
    """
    tuned, scores = trained_weights(trainer.model), [baseline]
    halfway = {name: (weight + untuned[name]) / 2 for name, weight in tuned.items()}
    for name, weights in (("halfway", halfway), ("tuned", tuned)):
        restore_weights(trainer.model, weights)
        scores.append(
            trainer.measure(held_out, partial(job.reporter.progress, f"evaluating the {name} weights"))
        )
    job.reporter.info(f"Held-out halfway to the tuned weights: {scores[1]}")
    best = ranked(scores)[0]
    restore_weights(trainer.model, (untuned, halfway, tuned)[best])
    return best > 0


def _make_trainer(
    model: Any, config: TrainingConfig, plan: TrainingPlan, rows: _Rows, run_name: str, job: Job
) -> _ClassifierTrainer:
    arguments = TrainingArguments(**common_arguments(config, plan, job.resume, run_name))
    arguments._n_gpu = min(arguments.n_gpu, 1)
    trainer = _ClassifierTrainer(
        model=model,
        args=arguments,
        train_dataset=rows.dataset(slice(rows.trained)),
        data_collator=partial(_collate, pass_tokens=plan.pass_tokens),
    )
    trainer._metrics = defaultdict(dict)  # TRL's trainers have these, and the shared code clears them
    trainer.remove_callback(PrinterCallback)
    return trainer

"""Trains a spec's adapter and its reward model, or takes those that were trained elsewhere."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelyard.backends.compute import WorkRequest
from modelyard.chat.config import ChatFormat
from modelyard.checkpoints.inspection import inspect_adapter
from modelyard.core.errors import InputError
from modelyard.datasets.config import LengthSummary
from modelyard.installation import addresses
from modelyard.installation.spec import RewardTraining, WeightsSpec
from modelyard.installation.stage_table import ADAPTER, BASE_MODEL, ImportedAdapter, Stage
from modelyard.sources.folders import FolderReference
from modelyard.stages.checkpoint import check_gate_fits
from modelyard.stages.inputs import model_folder, model_input, model_outline
from modelyard.stages.step import Product, Step
from modelyard.stages.workers import build_in_worker
from modelyard.store.manifest import Manifest
from modelyard.training.memory import check_fits
from modelyard.training.task import TrainSummary, TrainTask

_NO_EFFECT_ON_WEIGHTS = {"continue_from", "checkpoint_seconds", "gradient_checkpointing", "report_to"}


def train(
    step: Step,
    stage: Stage[Any],
    config: WeightsSpec | RewardTraining,
    address: str,
    chat_format: ChatFormat,
    keys: dict[str, str | None],
    lengths: LengthSummary,
) -> Product:
    """Train the model at `address` in a worker, on the artifacts that `keys` name by their roles."""
    training, longest = config.training, lengths.longest_example or lengths.max_length
    task = TrainTask(
        training=training,
        chat_format=chat_format,
        skip_bad_rows=config.skip_bad_rows,
        trust=step.yard.settings.trust,
        run_name=step.submission.id,
        base_model_name=address.partition("@")[0],
    )
    settings = training.model_dump(exclude=_NO_EFFECT_ON_WEIGHTS)
    key = stage.key(inputs=keys, training=settings, chat_format=chat_format)

    def build() -> Manifest:
        inputs: dict[str, FolderReference] = {"base_model": model_input(step, address).reference}
        inputs |= {name: step.manifest_of(key) for name, key in keys.items() if key and name not in inputs}
        if step.computes_here:  # elsewhere the worker checks
            check_fits(model_folder(step, address), training, longest)
        if stage is ADAPTER:
            check_gate_fits(step)
        disk_bytes = _disk_to_train(inputs["base_model"], inputs["dataset"])
        request = WorkRequest(
            key, "train", task.model_dump(mode="json"), inputs, disk_bytes, training.processes, longest
        )
        follows = stage is ADAPTER and step.computes_here and step.submission.until != "adapter"
        return build_in_worker(step, replace(request, conversion_follows=follows))

    product = step.obtain(key, build)
    if product.cached:
        for warning in TrainSummary.model_validate(product.summary, extra="ignore").warnings:
            step.reporter.warn(warning)
    return product


def _disk_to_train(model: FolderReference, dataset: FolderReference) -> int:
    """Estimate the bytes of the tokenized rows, and two checkpoints of an adapter with its optimizer."""
    weights, rows = (sum(file.size or 0 for file in each.files.values()) for each in (model, dataset))
    return weights // 10 + 3 * rows


def parent_adapter(step: Step) -> Product:
    """The adapter that the spec continues or brings along, if it does."""
    spec = step.weights_spec
    if source := step.submission.sources.get(f"{addresses.ADAPTER}{spec.training.continue_from}"):
        if source["base_model"] != step.key_of(BASE_MODEL):
            raise InputError(
                f"training.continue_from: {spec.training.continue_from} was trained on another base model or "
                f"revision. Start the spec with `from: {spec.training.continue_from}` to use the same."
            )

        def gone() -> Manifest:
            raise InputError(
                f"The adapter of {spec.training.continue_from} is damaged. Redeploy that one first."
            )

        return step.obtain(source["key"], gone)
    if spec.adapter is None:
        return Product()
    with model_outline(step, spec.base_model) as model:
        info = inspect_adapter(model_folder(step, spec.adapter), model, step.yard.settings.trust)
    key = ADAPTER.key(files=model_input(step, spec.adapter).identity)
    imported = ImportedAdapter(address=spec.adapter, peft_type=info.method, rank=info.rank)
    # A picture that came with the folder is not our loss curve.
    return replace(copy_model(step, key, spec.adapter, imported.model_dump()), pictures={})


def copy_model(step: Step, key: str, address: str, summary: dict[str, Any]) -> Product:
    def build(output: Path, _resume: Path) -> dict[str, Any]:
        shutil.copytree(
            model_folder(step, address), output, dirs_exist_ok=True, copy_function=shutil.copyfile
        )
        return summary

    return step.obtain_here(key, build)

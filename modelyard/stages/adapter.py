"""Trains a spec's adapter and its reward model, or takes those that were trained elsewhere."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelyard.backends.compute import WorkRequest
from modelyard.chat.config import ChatFormat
from modelyard.checkpoints.inspection import inspect_adapter
from modelyard.core.errors import InputError
from modelyard.installation.addresses import ADAPTER
from modelyard.installation.spec import RewardTraining, Spec
from modelyard.sources.folders import FolderReference
from modelyard.stages.base_model import fetch_model
from modelyard.stages.checkpoint import check_gate_fits
from modelyard.stages.dataset import measure_lengths, prepare_data
from modelyard.stages.inputs import model_folder, model_input, model_outline
from modelyard.stages.step import Product, Step
from modelyard.stages.workers import build_in_worker
from modelyard.store.manifest import Manifest, artifact_key
from modelyard.training.config import check_method
from modelyard.training.memory import check_fits
from modelyard.training.task import TrainSummary, TrainTask

CODE_VERSION = "2"
_NO_EFFECT_ON_WEIGHTS = {"continue_from", "checkpoint_seconds", "gradient_checkpointing", "report_to"}


def build_adapter(step: Step) -> Product:
    if kept := step.kept("adapter"):
        return kept
    spec, parent = step.spec, _parent_adapter(step)
    dataset = step.upstream("dataset")
    if dataset.key is None:
        return parent if "losses" in parent.summary else replace(parent, pictures={})
    keys = {
        "base_model": step.upstream("base_model").key,
        "dataset": dataset.key,
        "parent_adapter": parent.key,
    }
    chat_format, lengths = spec.chat_format_for(dataset.summary), dataset.summary["lengths"]
    longest = lengths.get("longest_example") or lengths["max_length"]
    product = _train(step, "adapter", spec, spec.base_model, chat_format, keys, longest)
    return replace(product, summary=product.summary | {"parent_adapter": parent.key})


def build_reward_model(step: Step) -> Product:
    spec, reward = step.spec, step.spec.reward_model
    if reward is None:
        return Product()
    if kept := step.kept("reward_model"):
        return kept
    if isinstance(reward, str):
        model = fetch_model(step, reward, "sequence_classification")
        return _copy(step, artifact_key("reward_model", CODE_VERSION, model=model.key), reward, model.summary)
    address, dataset = reward.base_model or spec.base_model, prepare_data(step, reward)
    check_method(reward.training, dataset.summary["kind"])
    keys = {"base_model": fetch_model(step, address, None).key, "dataset": dataset.key}
    chat_format = spec.chat_format if address == spec.base_model else ChatFormat()
    longest = measure_lengths(step, dataset, address, chat_format, reward.training)["longest_example"]
    return _train(step, "reward_model", reward, address, chat_format, keys, longest)


def _train(
    step: Step,
    kind: str,
    config: Spec | RewardTraining,
    address: str,
    chat_format: ChatFormat,
    keys: dict[str, str | None],
    longest: int,
) -> Product:
    training = config.training
    task = TrainTask(
        training=training,
        chat_format=chat_format,
        skip_bad_rows=config.skip_bad_rows,
        trust=step.yard.settings.trust,
        run_name=step.submission.id,
        base_model_name=address.partition("@")[0],
    )
    settings = training.model_dump(exclude=_NO_EFFECT_ON_WEIGHTS)
    key = artifact_key(kind, CODE_VERSION, inputs=keys, training=settings, chat_format=chat_format)

    def build() -> Manifest:
        inputs: dict[str, FolderReference] = {"base_model": model_input(step, address).reference}
        inputs |= {name: step.manifest_of(key) for name, key in keys.items() if key and name not in inputs}
        if step.computes_here:  # elsewhere the worker checks
            check_fits(model_folder(step, address), training, longest)
        if kind == "adapter":
            check_gate_fits(step)
        disk_bytes = _disk_to_train(inputs["base_model"], inputs["dataset"])
        request = WorkRequest(
            key, "train", task.model_dump(mode="json"), inputs, disk_bytes, training.processes, longest
        )
        follows = kind == "adapter" and step.computes_here and step.submission.until != "adapter"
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


def _parent_adapter(step: Step) -> Product:
    spec = step.spec
    if source := step.submission.sources.get(f"{ADAPTER}{spec.training.continue_from}"):
        if source["base_model"] != step.upstream("base_model").key:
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
    key = artifact_key("adapter", CODE_VERSION, files=model_input(step, spec.adapter).identity)
    return _copy(
        step, key, spec.adapter, {"address": spec.adapter, "peft_type": info.method, "rank": info.rank}
    )


def _copy(step: Step, key: str, address: str, summary: dict[str, Any]) -> Product:
    def build(output: Path, _resume: Path) -> dict[str, Any]:
        shutil.copytree(
            model_folder(step, address), output, dirs_exist_ok=True, copy_function=shutil.copyfile
        )
        return summary

    return step.obtain_here(key, build)

"""A training run from start to end, in one process or in one for each device."""

import importlib.util
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from modelyard.checkpoints.inspection import inspect_model
from modelyard.checkpoints.unpickling import unpickled
from modelyard.core.errors import InputError
from modelyard.core.libraries import import_libraries
from modelyard.core.reporting import SILENT
from modelyard.core.worker_protocol import Job
from modelyard.training.config import LOSS_PICTURE, TrainSummary, TrainTask
from modelyard.training.curves import draw_run
from modelyard.training.preparation import prepare_run
from modelyard.training.ranks import Node, fit_on_ranks


def run(task: TrainTask, job: Job) -> TrainSummary:
    """Train on the job's inputs: `base_model`, `dataset` (prepared) and optionally `parent_adapter`."""
    for tracker in task.training.report_to:
        if importlib.util.find_spec(tracker) is None:
            raise InputError(f"training.report_to: {tracker} is not installed. Run `pip install {tracker}`.")
    with tempfile.TemporaryDirectory(dir=job.output, prefix=".scratch-") as scratch:
        model = unpickled(job.inputs["base_model"], Path(scratch), task.trust)
        return _train(task, replace(job, inputs={**job.inputs, "base_model": model}))


def _train(task: TrainTask, job: Job) -> TrainSummary:
    node = Node.among(task.training.nodes)
    if node.rank:  # the first machine reports, and makes the result
        return _train_language_model(task, replace(job, reporter=SILENT), node)
    classifies = task.training.classifies(inspect_model(job.inputs["base_model"], task.trust))
    summary = _train_classifier(task, job) if classifies else _train_language_model(task, job, node)
    if task.has_classes and not classifies:
        from modelyard.checkpoints.constraining import save_classes

        save_classes(job.inputs["dataset"], job.inputs.get("parent_adapter"), job.output)
    for warning in summary.warnings:
        job.reporter.warn(warning)
    (job.output / LOSS_PICTURE).write_bytes(draw_run(summary))
    if (events := job.resume / "runs").is_dir():
        shutil.copytree(events, job.output / "tensorboard")
    return summary


def _train_language_model(task: TrainTask, job: Job, node: Node) -> TrainSummary:
    prepared = prepare_run(task, job)
    job.reporter.progress("loading the model", 0, 1)
    if prepared.plan.processes > 1:
        return fit_on_ranks(prepared, job, node)
    import_libraries()
    from modelyard.training.fitting import fit

    return fit(prepared, job)


def _train_classifier(task: TrainTask, job: Job) -> TrainSummary:
    began = time.monotonic()
    job.reporter.progress("loading the model", 0, 1)
    import_libraries()
    from modelyard.training.classifier import train_classifier

    return train_classifier(task, job, began)

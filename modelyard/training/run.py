"""A training run from start to end, in one process or in one for each device."""

import importlib.util
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from modelyard.checkpoints.inspection import inspect_model
from modelyard.core.errors import InputError, ModelyardError, TransientError
from modelyard.core.libraries import import_libraries
from modelyard.core.redaction import describe
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.supervisor import end_after
from modelyard.core.worker_protocol import Job
from modelyard.training.config import LOSS_PICTURE, TrainSummary, TrainTask
from modelyard.training.curves import draw_run
from modelyard.training.preparation import PreparedRun, prepare_run


def run(task: TrainTask, job: Job) -> TrainSummary:
    """Train on the job's inputs: `base_model`, `dataset` (prepared) and optionally `parent_adapter`."""
    for tracker in task.training.report_to:
        if importlib.util.find_spec(tracker) is None:
            raise InputError(f"training.report_to: {tracker} is not installed. Run `pip install {tracker}`.")
    classifies = task.training.classifies(inspect_model(job.inputs["base_model"], task.trust))
    summary = _train_classifier(task, job) if classifies else _train_language_model(task, job)
    if task.has_classes and not classifies:
        from modelyard.checkpoints.constraining import save_classes

        save_classes(job.inputs["dataset"], job.inputs.get("parent_adapter"), job.output)
    for warning in summary.warnings:
        job.reporter.warn(warning)
    (job.output / LOSS_PICTURE).write_bytes(draw_run(summary))
    if (events := job.resume / "runs").is_dir():
        shutil.copytree(events, job.output / "tensorboard")
    return summary


def _train_language_model(task: TrainTask, job: Job) -> TrainSummary:
    prepared = prepare_run(task, job)
    job.reporter.progress("loading the model", 0, 1)
    if prepared.plan.processes > 1:
        return _fit_in_parallel(prepared, job)
    import_libraries()
    from modelyard.training.fitting import fit

    return fit(prepared, job)


def _train_classifier(task: TrainTask, job: Job) -> TrainSummary:
    began = time.monotonic()
    job.reporter.progress("loading the model", 0, 1)
    import_libraries()
    from modelyard.training.classifier import train_classifier

    return train_classifier(task, job, began)


# Data-parallel training: one process for each device, of which the first reports progress.


def _fit_in_parallel(prepared: PreparedRun, job: Job) -> TrainSummary:
    """Train in child processes in this process group. All of them end if one fails, or if this process dies."""
    context = multiprocessing.get_context("spawn")
    folders = replace(job, inputs=dict(job.inputs), reporter=SILENT)
    processes, ranks = [], {}
    with tempfile.TemporaryDirectory() as rendezvous:
        try:
            for rank in range(prepared.plan.processes):
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(
                    target=_run_rank, args=(prepared, folders, rank, Path(rendezvous), writer)
                )
                process.start()
                writer.close()
                processes.append(process)
                ranks[reader] = rank
            return _relay(ranks, job.reporter)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _relay(ranks: Mapping[Connection, int], reporter: Reporter) -> TrainSummary:
    running = dict(ranks)
    while True:
        ready: list[Any] = wait(list(running))
        messages = []
        # Read every ready pipe first, so that a killed process is reported instead of the errors it causes in
        # others.
        for reader in ready:
            try:
                messages.append((reader, *reader.recv()))
            except EOFError:
                raise TransientError(f"Training process {running[reader]} was killed.") from None
        for reader, kind, arguments, figures in messages:
            if kind == "failed":
                raise arguments
            if kind != "done":
                getattr(reporter, kind)(*arguments, **figures)
            elif running.pop(reader) == 0:
                return TrainSummary.model_validate(arguments)


class _PipeReporter(Reporter):
    """Sends a child process's reports to the parent."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def info(self, message: str) -> None:
        self._pipe.send(("info", (message,), {}))

    def warn(self, message: str) -> None:
        self._pipe.send(("warn", (message,), {}))

    def progress(self, activity: str, done: int, total: int | None, **figures: float) -> None:
        self._pipe.send(("progress", (activity, done, total), figures))


def _run_rank(prepared: PreparedRun, job: Job, rank: int, rendezvous: Path, pipe: Connection) -> None:
    if parent := multiprocessing.parent_process():
        end_after(parent.join)
    size = prepared.plan.processes
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    try:
        import_libraries()
        import torch.distributed

        from modelyard.training.fitting import fit

        backend = "nccl" if prepared.plan.device.kind == "cuda" else "gloo"
        # A rendezvous file needs no free port, and opens none to the network.
        torch.distributed.init_process_group(
            backend, (rendezvous / "store").as_uri(), rank=rank, world_size=size
        )
        summary = fit(prepared, replace(job, reporter=SILENT if rank else _PipeReporter(pipe)))
        pipe.send(("done", summary.model_dump(), {}))
    except ModelyardError as error:
        pipe.send(("failed", error, {}))
    except Exception as error:
        traceback.print_exc()
        pipe.send(("failed", TransientError(f"Training process {rank} failed: {describe(error)}"), {}))

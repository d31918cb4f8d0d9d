"""Runs a worker's assignment and reports on it. Standard output carries only Pipes messages."""

import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from dagster_pipes import (
    PipesContext,
    PipesMessageWriter,
    PipesMessageWriterChannel,
    PipesParams,
    PipesStreamMessageWriterChannel,
    open_dagster_pipes,
)

from modelyard.backends.worker import measure
from modelyard.checkpoints import task as checkpoints
from modelyard.core.disk import check_free_space
from modelyard.core.errors import InputError
from modelyard.core.redaction import describe, redact
from modelyard.core.reporting import Reporter
from modelyard.core.schema import Section
from modelyard.core.worker_protocol import Assignment, Job, Outcome, Progress, fault_of
from modelyard.training.config import TrainTask


class _PipesReporter(Reporter):
    def __init__(self, pipes: PipesContext) -> None:
        self._pipes = pipes

    def info(self, message: str) -> None:
        self._pipes.log.info("%s", redact(message))

    def warn(self, message: str) -> None:
        self._pipes.log.warning("%s", redact(message))

    def progress(self, activity: str, done: int, total: int | None, **figures: float) -> None:
        finite = {name: value for name, value in figures.items() if math.isfinite(value)}
        progress = Progress(activity=activity, done=done, total=total, figures=finite)
        self._pipes.report_custom_message({"progress": progress.model_dump()})


class _PrivateOutput(PipesMessageWriter[PipesMessageWriterChannel]):
    """A writer that keeps standard output for messages, and sends what libraries print to standard error."""

    @contextmanager
    def open(self, params: PipesParams) -> Iterator[PipesMessageWriterChannel]:
        with os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8") as stream:
            os.dup2(2, 1)
            yield PipesStreamMessageWriterChannel(stream)


def work(assignment: Assignment, reporter: Reporter) -> Section:
    inputs = {name: Path(folder) for name, folder in assignment.inputs.items()}
    stop_request = Path(assignment.stop_request) if assignment.stop_request else None
    job = Job(inputs, Path(assignment.output), Path(assignment.resume), reporter, stop_request)
    check_free_space(job.output, assignment.disk_bytes)
    if assignment.kind == "measure":
        return measure.run(job)
    if assignment.kind == "train":
        from modelyard.training.run import run

        return run(TrainTask.model_validate(assignment.task), job)
    return checkpoints.run(checkpoints.ConvertTask.model_validate(assignment.task), job)


def _outcome(task: Callable[[Reporter], Section], reporter: Reporter) -> Outcome:
    try:
        return Outcome(summary=task(reporter).model_dump(mode="json"))
    except InputError as error:
        return Outcome(fault="input", message=describe(error))
    except Exception as error:
        print(redact(traceback.format_exc()), file=sys.stderr)
        return Outcome(fault=fault_of(error), message=describe(error))


def report_and_exit(task: Callable[[Reporter], Section]) -> NoReturn:
    with open_dagster_pipes(message_writer=_PrivateOutput()) as pipes:
        outcome = _outcome(task, _PipesReporter(pipes))
        pipes.report_custom_message({"outcome": outcome.model_dump()})
    sys.stderr.flush()
    os._exit(1 if outcome.fault else 0)  # unloading torch takes a second, and a stray thread could block

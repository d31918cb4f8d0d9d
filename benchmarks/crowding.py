"""Two busy endpoints beside a training run, with OpenMP's threads waiting as ours do and as they do by default.

python -m benchmarks.crowding [--seconds 20]

Each job's work is given as a share of what it does alone with the default, so 100% in all means that none is lost.
"""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from benchmarks.extraction import ticket
from benchmarks.serving import MODEL, Step, download, endpoint, over_http, words
from modelyard.checkpoints.conversion import convert
from modelyard.core.hardware import sharing_cores
from modelyard.core.reporting import Reporter
from modelyard.core.worker_protocol import Job
from modelyard.datasets.rows import HELD_OUT_FILE, TRAIN_FILE


class Stepper(Reporter):
    """Holds training after each step, until it is asked for the next."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._done = pipe, 0

    def progress(self, activity: str, done: int, total: int | None, **figures: object) -> None:
        if activity == "training" and done > self._done:
            self._done = done
            self._pipe.send(done)
            self._pipe.recv()


def train(model: Path, folder: Path, pipe: Connection) -> None:
    from modelyard.training.config import TrainingConfig, TrainTask
    from modelyard.training.run import run

    (folder / TRAIN_FILE).write_text((json.dumps({"messages": ticket(random.Random(0))}) + "\n") * 1000)
    (folder / HELD_OUT_FILE).touch()
    task = TrainTask(training=TrainingConfig(batch_size=1, gradient_accumulation=1), base_model_name=MODEL)
    run(task, Job({"base_model": model, "dataset": folder}, folder, folder, Stepper(pipe)))


def rate(work: Callable[[], object], seconds: float) -> float:
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        work()
        count += 1
    return count / (time.perf_counter() - began)


def measure(model: Path, folder: Path, seconds: float) -> tuple[list[float], list[float]]:
    """The rates of the two endpoints and of the trainer, alone and together."""
    with ExitStack() as stack:
        scratch, (ours, theirs) = Path(tempfile.mkdtemp(dir=folder)), multiprocessing.Pipe()
        trainer = multiprocessing.get_context("spawn").Process(target=train, args=(model, scratch, theirs))
        trainer.start()
        stack.callback(trainer.kill)
        step = Step([[{"role": "user", "content": words(8)}]], tokens=8)
        clients = [stack.enter_context(endpoint(scratch, name, checkpoint="../checkpoint")) for name in "ab"]
        jobs = [
            *(partial(over_http, client, step) for client in clients),
            lambda: (ours.send(0), ours.recv()),
        ]
        ours.recv()
        for job in jobs:
            job()
        alone = [rate(job, seconds / 4) for job in jobs]
        with ThreadPoolExecutor() as pool:
            return alone, list(pool.map(partial(rate, seconds=seconds), jobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    seconds, model, ours = parser.parse_args().seconds, download(MODEL), sharing_cores()
    with tempfile.TemporaryDirectory() as scratch:
        convert(model, Path(scratch, "checkpoint"), "q8")
        usual: list[float] = []
        for name, environment in {"OpenMP's default": {"GOMP_SPINCOUNT": "300000"}, "ours": ours}.items():
            os.environ.update(environment)
            alone, together = measure(model, Path(scratch), seconds)
            usual = usual or alone
            for title, rates in {"alone": alone, "together": together}.items():
                shares = [own / whole for own, whole in zip(rates, usual, strict=True)]
                total = f"{sum(shares):.0%} in all" if rates is together else ""
                print(f"{name:18}{title:10}", *(f"{share:6.0%}" for share in shares), total)


if __name__ == "__main__":
    main()

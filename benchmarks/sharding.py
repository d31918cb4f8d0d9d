"""The peak memory of a process that trains a shard of a model, beside one that trains the whole.

python -m benchmarks.sharding [--model ID_OR_FOLDER] [--processes 2] [--steps 2]

Both train on the replies of examples/chats.jsonl as plain text, with the same rows in each step. Memory is a GPU's
peak allocation, or without one the process's peak resident size, from its start to its last step. The rows are short,
and longer ones would add the same activations to both.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from modelyard.core.hardware import sharing_cores
from modelyard.core.reporting import SILENT, LineReporter
from modelyard.core.schema import Trust
from modelyard.core.worker_protocol import Job
from modelyard.datasets.rows import HELD_OUT_FILE, TRAIN_FILE
from modelyard.store.sources.models import fetch_model, pin_model
from modelyard.training.config import TrainingConfig, TrainSummary, TrainTask
from modelyard.training.run import run

CHATS = Path(__file__).parents[1] / "examples" / "chats.jsonl"


def train(model: Path, config: TrainingConfig) -> TrainSummary:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        replies = (json.loads(line)["messages"][-1]["content"] for line in CHATS.read_text().splitlines())
        (folder / TRAIN_FILE).write_text("".join(json.dumps({"text": reply}) + "\n" for reply in replies))
        (folder / HELD_OUT_FILE).touch()
        (folder / "output").mkdir()
        inputs, reporter = {"base_model": model, "dataset": folder}, LineReporter(partial(print, flush=True))
        job = Job(inputs, folder / "output", folder / "resume", reporter)
        return run(TrainTask(training=config), job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()
    os.environ.update(sharing_cores())

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        if not (model := Path(options.model)).is_dir():
            model = fetch_model(pin_model(options.model, Trust()), Path(scratch), SILENT)
        for processes in (1, options.processes):
            config = TrainingConfig(
                max_steps=options.steps,
                processes=processes,
                shard=True,
                gradient_accumulation=options.processes // processes,
                gradient_checkpointing=False,
            )
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results.append(pool.submit(train, model, config).result())

    print(f"On {results[0].device} in {results[0].precision}, for each process:\n")
    print(
        f"{'processes':>9}{'weights GB':>12}{'peak GB':>9}{'of one':>8}{'all tokens/s':>14}{'last loss':>11}"
    )
    for each in results:
        memory = f"{each.weight_bytes / 1e9:12.2f}{each.peak_bytes / 1e9:9.2f}"
        share = each.peak_bytes / results[0].peak_bytes
        print(
            f"{each.processes:9}{memory}{share:8.1%}{each.tokens_per_second:14.0f}{each.losses[-1][1]:11.4f}"
        )


if __name__ == "__main__":
    main()

"""Real tasks through the command line, with default settings: accuracy as served, training time and speed.

python -m benchmarks.tasks [banking77] [hosted] [snips] [--model ID ...] [--rows N ...] [--set FIELD=VALUE ...]

Each line of the table is one `modelyard submit` in an empty home. Its test rows are then sent through the gateway by
eight clients, which gives both the accuracy and the requests a second. The probe is frozen all-MiniLM-L6-v2 with
scikit-learn's logistic regression, on the same rows. Tune with `--validate`, which never reads the test rows.
"""

import argparse
import asyncio
import csv
import json
import math
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import aiohttp

from benchmarks.gateway import CHAT, gateway
from modelyard.chat.classifier import DEFAULT_ENCODER
from modelyard.core.home import HOME_VARIABLE, Home
from modelyard.core.reporting import SILENT
from modelyard.core.schema import Trust
from modelyard.evaluation.agreement import agrees
from modelyard.installation.yard import Yard
from modelyard.store.sources.models import fetch_model, pin_model

COMMAND = str(Path(sys.executable).with_name("modelyard"))
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS = 8
_BUILD = Path(__file__).parents[1] / "build"
_VALIDATION_ROWS = 700
_CONFIDENCE_BINS = 10

Rows = list[tuple[str, str]]
"""Texts with their right replies."""


@dataclass(frozen=True)
class Task:
    read: Callable[[Path], tuple[Rows, Rows]]
    """Reads the training rows, in the order in which a learning curve takes them, and the test rows."""
    model: str
    curve: tuple[int, ...]
    """The numbers of training rows to try. 0 is all of them."""
    published: str = ""
    has_labels: bool = True


def _columns(path: Path, reply: str) -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        return [(row["text"], row[reply]) for row in csv.DictReader(file)]


def _banking77(data: Path) -> tuple[Rows, Rows]:
    """The labels take turns, so that the first 770 rows are ten of each."""
    train, test = (_columns(data / f"banking77_{part}.csv", "category") for part in ("train", "test"))
    for rows in (train, test):
        random.Random(0).shuffle(rows)
    seen = Counter[str]()

    def turn(row: tuple[str, str]) -> int:
        seen[row[1]] += 1
        return seen[row[1]]

    return sorted(train, key=turn), test


def _hosted(data: Path) -> tuple[Rows, Rows]:
    rows = _columns(data / "banking77_hosted.csv", "hosted")
    return rows[:2500], rows[2500:]


def _snips(data: Path) -> tuple[Rows, Rows]:
    def read(part: str) -> Rows:
        rows = map(json.loads, (data / f"snips_{part}.jsonl").read_bytes().splitlines())
        return [(row.pop("text"), json.dumps(row, ensure_ascii=False)) for row in rows]

    return read("train"), read("test")


TASKS = {
    "banking77": Task(_banking77, DEFAULT_ENCODER, (770, 2310, 0), "BERT 93.7%"),
    "hosted": Task(_hosted, DEFAULT_ENCODER, (500, 1000, 0)),
    "snips": Task(_snips, CHAT_MODEL, (1000, 4000), "BERT 93.0%", has_labels=False),
}


# Ours.


def submit(folder: Path, task: Task, model: str, rows: Rows, settings: Sequence[str]) -> dict[str, Any]:
    with (folder / "rows.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(
            [("text", "label") if task.has_labels else ("prompt", "completion"), *rows]
        )
    # The scores that follow deployment are left out, since they would only compete with the clients.
    spec = {"name": "task", "base_model": model, "dataset": "rows.csv"}
    spec_file = folder / "spec.yaml"
    spec_file.write_text(json.dumps(spec | {score: {"enabled": False} for score in ("safety", "profile")}))
    overrides = [word for setting in settings for word in ("--set", setting)]
    done = subprocess.run([COMMAND, "submit", spec_file, "--json", *overrides], stdout=subprocess.PIPE)
    if done.returncode:
        raise SystemExit(done.stdout.decode())
    return dict(json.loads(done.stdout))


async def ask_all(url: str, texts: Sequence[str], *, logprobs: bool) -> tuple[list[Any], float]:
    """Each text's choice, and the requests a second."""
    choices: list[Any] = [None] * len(texts)

    async def client(session: aiohttp.ClientSession, waiting: Any) -> None:
        for at, text in waiting:
            body = {"model": "task-v1", "messages": [{"role": "user", "content": text}], "logprobs": logprobs}
            async with session.post(url + CHAT, json=body, raise_for_status=True) as response:
                choices[at] = (await response.json())["choices"][0]

    async with aiohttp.ClientSession() as session:
        await client(session, [(0, texts[0])])  # the first request opens the connections
        began, waiting = time.perf_counter(), enumerate(texts)
        await asyncio.gather(*(client(session, waiting) for _ in range(CLIENTS)))
    return choices, len(texts) / (time.perf_counter() - began)


def calibration_error(confidences: Sequence[float], right: Sequence[bool]) -> float:
    """The mean gap between confidence and accuracy, over ten bins of confidence."""
    gaps = [0.0] * (_CONFIDENCE_BINS + 1)
    for confidence, is_right in zip(confidences, right, strict=True):
        gaps[int(confidence * _CONFIDENCE_BINS)] += confidence - is_right
    return sum(map(abs, gaps)) / len(right)


def measure(task: Task, model: str, train: Rows, test: Rows, settings: Sequence[str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as name:
        os.environ[HOME_VARIABLE] = str(Path(name, "home"))
        try:
            began, cpu_before = time.perf_counter(), _cpu_seconds()
            status = submit(Path(name), task, model, train, settings)
            seconds, cpu_seconds = time.perf_counter() - began, _cpu_seconds() - cpu_before
            stages = {stage["name"]: stage["seconds"] for stage in status["stages"]}
            with gateway(Yard(Home.default())) as url:
                choices, speed = asyncio.run(
                    ask_all(url, [text for text, _ in test], logprobs=task.has_labels)
                )
        finally:
            subprocess.run([COMMAND, "down"], capture_output=True, check=True)
    right = [agrees(reply, got["message"]["content"]) for (_, reply), got in zip(test, choices, strict=True)]
    accuracy, held_out = fmean(right), status["figures"].get("held_out_accuracy")
    figures = {
        "served": f"{accuracy:.1%} ± {math.sqrt(accuracy * (1 - accuracy) / len(right)):.1%}",
        "held out": "" if held_out is None else f"{held_out:.1%}",
        "training s": f"{stages['adapter']:.0f}",
        "submit s": f"{seconds:.0f}",
        "CPU s": f"{cpu_seconds:.0f}",
        "requests/s": f"{speed:.1f}",
    }
    if task.has_labels:
        confidences = [math.exp(sum(t["logprob"] for t in got["logprobs"]["content"])) for got in choices]
        figures["calibration error"] = f"{calibration_error(confidences, right):.1%}"
    return figures


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


# The probe.


@cache
def downloaded(model: str) -> Path:
    return (
        Path(model)
        if Path(model).is_dir()
        else fetch_model(pin_model(model, Trust()), _BUILD / "models", SILENT)
    )


def probe_accuracy(train: Rows, test: Rows, known: dict[str, Any]) -> float:
    """`known` keeps each text's embedding for the next point of the curve."""
    from sklearn.linear_model import LogisticRegression

    from modelyard.checkpoints.encoders import embed_texts

    if new := sorted({text for text, _ in train + test} - known.keys()):
        known.update(zip(new, embed_texts(downloaded(DEFAULT_ENCODER), new, Trust()).numpy(), strict=True))
    (inputs, labels), held_out = (
        ([known[t] for t, _ in rows], [r for _, r in rows]) for rows in (train, test)
    )
    return float(LogisticRegression(C=50, max_iter=1000).fit(inputs, labels).score(*held_out))


_COLUMNS = (
    *("task", "model", "rows", "served", "probe", "published", "held out", "calibration error"),
    *("training s", "submit s", "CPU s", "requests/s"),
)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", nargs="*", help=f"Of {', '.join(TASKS)}. Left out, all.")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    parser.add_argument("--model", nargs="+", help="In place of the task's own. Each gets its own lines.")
    parser.add_argument("--rows", type=int, nargs="+", help="In place of the learning curve. 0 is all rows.")
    parser.add_argument("--test-rows", type=int, help="Test on only this many.")
    parser.add_argument("--set", action="append", default=[], help="Passed to `modelyard submit`.")
    parser.add_argument(
        "--validate", action="store_true", help="Test on rows set aside from the training rows."
    )
    parser.add_argument("--no-probe", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.tasks) - TASKS.keys():
        parser.error(f"no such task: {', '.join(unknown)}")

    print(f"| {' | '.join(_COLUMNS)} |\n|{' --- |' * len(_COLUMNS)}", flush=True)
    embeddings: dict[str, Any] = {}
    for name in options.tasks or TASKS:
        task = TASKS[name]
        rows, test = task.read(options.data)
        if options.validate:
            aside = set(random.Random(0).sample(range(len(rows)), _VALIDATION_ROWS))
            rows, test = (
                [row for at, row in enumerate(rows) if (at in aside) == side] for side in (False, True)
            )
        test = test[: options.test_rows]
        for model, size in product(options.model or [task.model], options.rows or task.curve):
            downloaded(model)
            train = rows[: size or None]
            line = {"task": name, "model": model.rpartition("/")[2], "rows": f"{len(train):,}"}
            line |= measure(task, model, train, test, options.set)
            if task.has_labels and not options.no_probe:
                line["probe"] = f"{probe_accuracy(train, test, embeddings):.1%}"
            if not size:
                line["published"] = task.published
            print(f"| {' | '.join(line.get(column, '') for column in _COLUMNS)} |", flush=True)


if __name__ == "__main__":
    main()

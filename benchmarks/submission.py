"""A whole submission beside a plain script, from starting the process to the served model's first reply.

python -m benchmarks.submission [--rounds 3] [--steps 3] [--model ID_OR_FOLDER] [--trl NAME ...]

Both train the same LoRA for one epoch on the same rows, and serve it at q8. Ours starts in an empty home, and
also measures held-out loss, gates the checkpoint, stresses the endpoint and records all of it in Dagster.
The model is downloaded beforehand. `python -m benchmarks.training --search` finds TRL's best settings.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import httpx

from benchmarks.plain_script import QUESTION
from benchmarks.training import DEFAULTS, RANK, RATE, ROWS_PER_STEP, SEARCHED_TOO, TRL_SETTINGS, write_rows
from modelyard.core.home import HOME_VARIABLE
from modelyard.core.reporting import SILENT
from modelyard.core.schema import Trust
from modelyard.datasets.rows import TRAIN_FILE
from modelyard.installation.endpoints import verified_folder
from modelyard.installation.yard import Yard
from modelyard.store.sources.models import fetch_model, pin_model

COMMAND = str(Path(sys.executable).with_name("modelyard"))
_OURS = "modelyard submit"


def write_spec(folder: Path, model: str, steps: int) -> Path:
    """With as many rows more as the default split holds out."""
    write_rows(folder, 2 * steps, system_words=0)
    rows = (folder / TRAIN_FILE).read_text().splitlines(keepends=True)
    (folder / TRAIN_FILE).write_text("".join(rows[: round(steps * ROWS_PER_STEP / 0.9)]))
    training = {
        "epochs": 1,
        "gradient_accumulation": 4,
        "learning_rate": RATE,
        "lora_rank": RANK,
        "warmup_ratio": 0,
    }
    spec = {"name": "timed", "base_model": model, "dataset": TRAIN_FILE, "training": training}
    (folder / "spec.yaml").write_text(json.dumps(spec))
    return folder / "spec.yaml"


def time_ours(spec: Path) -> tuple[float, dict[str, float], Path]:
    """Its seconds, those of each stage, and the dataset that it split."""
    try:
        began = time.perf_counter()
        done = subprocess.run([COMMAND, "submit", spec, "--json"], capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr + done.stdout)
        status = json.loads(done.stdout)
        httpx.post(
            f"{status['url']}/v1/chat/completions", json=QUESTION, timeout=120, trust_env=False
        ).raise_for_status()
        seconds = time.perf_counter() - began
    finally:
        subprocess.run([COMMAND, "down"], capture_output=True, check=True)
    stages = {stage["name"]: stage for stage in status["stages"]}
    data = verified_folder(Yard(), stages["dataset"]["key"])
    return seconds, {name: stage["seconds"] for name, stage in stages.items()}, data


def time_plain(model: Path, data: Path, output: str, settings: str) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "benchmarks.plain_script", model, data, output, settings]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    tuned = [name for name in TRL_SETTINGS if name != DEFAULTS]
    parser.add_argument(
        "--trl", nargs="+", default=tuned, choices=[*TRL_SETTINGS, *SEARCHED_TOO], metavar="NAME"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, model = Path(scratch), Path(options.model).absolute()
        os.environ.update({"HF_HUB_DISABLE_TELEMETRY": "1"})
        address = str(model) if model.is_dir() else options.model
        if not model.is_dir():
            model = fetch_model(pin_model(address, Trust()), folder / "models", SILENT)
        spec, times = write_spec(folder, address, options.steps), defaultdict(list)
        for number in range(options.rounds):  # in turns, so that a slow minute hits both
            os.environ[HOME_VARIABLE] = str(folder / f"home-{number}")
            ours, stages, data = time_ours(spec)
            parts = stages | {"start-up and the reply": ours - sum(stages.values())}
            for name, seconds in (
                {_OURS: ours} | {f"  {name}": each for name, each in parts.items()}
            ).items():
                times[name].append(seconds)
            for name in options.trl:
                times[f"plain script, {name}"].append(
                    time_plain(model, data, tempfile.mkdtemp(dir=folder), name)
                )
        rows = len((data / TRAIN_FILE).read_text().splitlines())

    print(f"{f'{rows} training rows':64}{'median':>8}{'ours / its':>12}   each")
    for name, each in times.items():
        ratio = f"{median(times[_OURS]) / median(each):.2f}" if name.startswith("plain") else ""
        print(f"{name:64}{median(each):8.1f}{ratio:>12}  ", *(f"{seconds:.1f}" for seconds in each))


if __name__ == "__main__":
    main()

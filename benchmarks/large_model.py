"""One submission of a model of 1.7 billion parameters: each stage's time and peak memory.

python -m benchmarks.large_model [--model ID_OR_FOLDER] [--steps 3] [--quantization iq4]

It trains on examples/chats.jsonl, converts, passes the default gate, serves, and asks one question. The model is
downloaded beforehand. All of the submission's processes are sampled four times a second and added up, so memory
is their resident size, with mapped model files.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from modelyard.core.home import HOME_VARIABLE
from modelyard.core.processes import all_processes
from modelyard.core.reporting import SILENT
from modelyard.core.schema import Trust
from modelyard.installation.yard import Yard
from modelyard.store.sources.models import fetch_model, pin_model

COMMAND = str(Path(sys.executable).with_name("modelyard"))
CHATS = Path(__file__).parents[1] / "examples" / "chats.jsonl"
QUESTION = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "temperature": 0}
Q8_BYTES = 34 / 32


class Sample(NamedTuple):
    at: float
    cpu_seconds: float
    memory: int


def sample(home: str, samples: list[Sample], stop: threading.Event) -> None:
    cpu: dict[psutil.Process, float] = {}
    others = {psutil.Process()}
    while not stop.wait(0.25):
        memory = 0
        for process in set(all_processes()) - others:
            with suppress(psutil.Error):
                if process in cpu or process.environ().get(HOME_VARIABLE) == home:
                    cpu[process] = sum(process.cpu_times()[:2])
                    memory += process.memory_info().rss
                else:
                    others.add(process)
        samples.append(Sample(time.time(), sum(cpu.values()), memory))


def row(name: str, samples: list[Sample], start: float, end: float) -> str:
    within = [each for each in samples if start - 0.25 <= each.at <= end + 0.25] or samples[-1:]
    cpu, peak = within[-1].cpu_seconds - within[0].cpu_seconds, max(each.memory for each in within)
    return f"| {name} | {end - start:.0f} | {cpu:.0f} | {peak / 1e9:.1f} |"


def submit(spec: Path, samples: list[Sample]) -> None:
    done = subprocess.run([COMMAND, "submit", spec, "--json"], stdout=subprocess.PIPE, text=True)
    stages = Yard().journal.stages("large-v1")
    print("| stage | seconds | CPU seconds | peak GB |\n| --- | --- | --- | --- |")
    for stage in sorted(stages.values(), key=lambda stage: stage.at):
        if stage.key or stage.seconds >= 1:
            print(row(stage.name, samples, stage.at - stage.seconds, stage.at), flush=True)
    if done.returncode:
        raise SystemExit(done.stdout)
    url, asked = json.loads(done.stdout)["url"], time.time()
    answer = httpx.post(f"{url}/v1/chat/completions", json=QUESTION, timeout=600, trust_env=False)
    reply, answered = answer.raise_for_status().json(), time.time()
    print(row(f"a reply of {reply['usage']['completion_tokens']} tokens", samples, asked, answered))
    print(row("all", samples, samples[0].at, answered))
    converted = stages["quantized_checkpoint"].summary
    share = converted["checkpoint"]["size_bytes"] / (converted["parameters"] * Q8_BYTES)
    print(
        f"\n{converted['gate']['message']} That is {share:.1%} of q8's weights, on {converted['gate']['text']}."
    )
    print(f"The reply: {reply['choices'][0]['message']['content']!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--quantization", default="iq4")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, local = Path(scratch), Path(options.model).absolute()
        os.environ.update({HOME_VARIABLE: str(folder / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"})
        if not local.is_dir():
            fetch_model(pin_model(options.model, Trust()), folder / "models", SILENT)
        spec = {
            "name": "large",
            "base_model": str(local) if local.is_dir() else options.model,
            "dataset": str(CHATS),
            "training": {"max_steps": options.steps},
            "quantization": options.quantization,
            "generation": {"max_output_tokens": 32},
            "stress": {"requests": 4, "timeout_seconds": 600},
            "safety": {"enabled": False},
            "profile": {"enabled": False},
        }
        (folder / "spec.yaml").write_text(json.dumps(spec))
        samples: list[Sample] = []
        stop = threading.Event()
        threading.Thread(target=sample, args=(str(folder / "home"), samples, stop), daemon=True).start()
        try:
            submit(folder / "spec.yaml", samples)
        finally:
            stop.set()
            subprocess.run([COMMAND, "down"], capture_output=True, check=True)


if __name__ == "__main__":
    main()

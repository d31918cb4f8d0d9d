"""Training speed beside TRL's SFTTrainer: the same token ids, LoRA, seed and 16 rows a step.

python -m benchmarks.training [--search] [--system-words N] [--only NAME ...]

Each contender trains for one epoch in a process of its own. Speed counts the rows' tokens over the time
in steps, the first included. One float32 model then measures every adapter's held-out loss.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from modelyard.chat.encoder import ChatEncoder, fit_together
from modelyard.core.hardware import usable_cpus
from modelyard.core.libraries import import_libraries
from modelyard.core.reporting import SILENT
from modelyard.core.schema import Trust
from modelyard.datasets.rows import HELD_OUT_FILE, TRAIN_FILE
from modelyard.store.sources.models import fetch_model, pin_model
from modelyard.training.config import TrainingConfig
from modelyard.training.plan import ModelShape

ROWS_PER_STEP, RANK, RATE, MAX_LENGTH = 16, 16, 2e-4, 512
OURS, DEFAULTS = "modelyard", "TRL defaults, 4 x 4"
_TUNED: dict[str, Any] = {"half_weights": True, "activation_checkpointing": False, "pad_to_multiple_of": None}
_HALF = {**_TUNED, "half_adapter": True}
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    DEFAULTS: {"batch": 4},
    "TRL 1 x 16, 16-bit adapter": {**_HALF, "batch": 1},
    "TRL padding-free 4 x 4, 16-bit adapter": {**_HALF, "batch": 4, "padding_free": True},
}
SEARCHED_TOO: dict[str, dict[str, Any]] = {
    "TRL 1 x 16": {**_TUNED, "batch": 1},
    "TRL 1 x 16, float32": {**_TUNED, "batch": 1, "half_weights": False, "bf16": False},
    "TRL 1 x 16, padded to 32, 16-bit adapter": {**_HALF, "batch": 1, "pad_to_multiple_of": 32},
    "TRL padding-free 2 x 8, 16-bit adapter": {**_HALF, "batch": 2, "padding_free": True},
    "TRL padding-free 16 x 1, 16-bit adapter": {**_HALF, "batch": 16, "padding_free": True},
}


def write_rows(folder: Path, steps: int, system_words: int) -> None:
    """Rows of 50 to 500 tokens, cut from the English of Python's own reference."""
    words = [word for name in sorted(topics) for word in topics[name].split() if word.strip(".,").isalpha()]
    generator = random.Random(0)
    system = [{"role": "system", "content": " ".join(words[:system_words])}] if system_words else []
    for name, count in ((TRAIN_FILE, steps * ROWS_PER_STEP), ("test.jsonl", 12), (HELD_OUT_FILE, 0)):
        with (folder / name).open("w") as file:
            for _ in range(count):
                start = generator.randrange(len(words) - 500)
                middle = start + int(8 * 10 ** generator.random())
                end = middle + int(12 * 25 ** generator.random())
                turns = {"user": words[start:middle], "assistant": words[middle:end]}
                messages = system + [
                    {"role": role, "content": " ".join(text)} for role, text in turns.items()
                ]
                file.write(json.dumps({"messages": messages}) + "\n")


def encode(model: Path, rows: Path) -> list[dict[str, list[int]]]:
    encoder, encoded = ChatEncoder.load(model), []
    for line in rows.read_text().splitlines():
        [example] = fit_together(encoder.examples(json.loads(line)["messages"])[:1], MAX_LENGTH)
        labels = [id if trained else -100 for id, trained in zip(example.ids, example.trained, strict=True)]
        encoded.append({"input_ids": example.ids, "labels": labels})
    return encoded


def train_ours(model: Path, data: Path, output: Path) -> float:
    from modelyard.core.worker_protocol import Job
    from modelyard.training.config import TrainTask
    from modelyard.training.run import run

    config = TrainingConfig(
        epochs=1, gradient_accumulation=4, learning_rate=RATE, lora_rank=RANK, warmup_ratio=0, processes=1
    )
    job = Job({"base_model": model, "dataset": data}, output, output / "resume")
    return run(TrainTask(training=config), job).tokens_per_second


def train_trl(model: Path, data: Path, output: Path, batch: int, **settings: Any) -> float:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(usable_cpus())
    dtype = matmul_type() if settings.pop("half_weights", False) else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    transformers.set_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    adapted = peft.get_peft_model(base, lora, autocast_adapter_dtype=not settings.pop("half_adapter", False))
    rows = encode(model, data / TRAIN_FILE)
    arguments = trl.SFTConfig(
        str(output),
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=ROWS_PER_STEP // batch,
        num_train_epochs=1,
        learning_rate=RATE,
        seed=0,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not torch.accelerator.is_available(),
        **settings,
    )
    trainer = trl.SFTTrainer(adapted, arguments, train_dataset=datasets.Dataset.from_list(rows))
    trainer.remove_callback(transformers.PrinterCallback)
    seconds = trainer.train().metrics["train_runtime"]
    adapted.save_pretrained(str(output))
    return float(sum(len(row["input_ids"]) for row in rows) / seconds)


def contend(name: str, model: Path, data: Path, output: Path) -> tuple[float, float]:
    """Tokens a second, and peak memory in bytes."""
    import_libraries()
    if name == OURS:
        speed = train_ours(model, data, output)
    else:
        speed = train_trl(model, data, output, **(TRL_SETTINGS | SEARCHED_TOO)[name])
    import torch

    if torch.cuda.is_available():
        return speed, torch.cuda.max_memory_allocated()
    return speed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def matmul_type() -> Any:
    import torch

    from modelyard.training.plan import find_device

    return getattr(torch, find_device().best_precision)


def matmul_rate(shape: ModelShape) -> float:
    """FLOP a second, at best, on the model's own largest matrix."""
    import torch

    torch.set_num_threads(usable_cpus())
    options = {"dtype": matmul_type(), "device": torch.accelerator.current_accelerator(check_available=True)}
    weight = torch.randn(max(shape.matrices.values(), key=math.prod), **options)
    rows, best = torch.randn(1024, weight.shape[1], **options), math.inf
    for _ in range(20):
        began = time.perf_counter()
        for _ in range(10):
            product = rows @ weight.T
        product[0, 0].item()
        best = min(best, (time.perf_counter() - began) / 10)
    return 2 * len(rows) * weight.numel() / best


def held_out_losses(model: Path, rows: Path, adapters: dict[str, Path]) -> dict[str, float]:
    import_libraries()
    import peft
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    losses, examples = {}, encode(model, rows)
    counts = [sum(label != -100 for label in example["labels"]) for example in examples]
    for name, adapter in {"untrained": None, **adapters}.items():
        tuned: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        if adapter:
            tuned = peft.PeftModel.from_pretrained(tuned, str(adapter)).merge_and_unload()
        with torch.no_grad():
            each = [tuned(**{key: torch.tensor([ids]) for key, ids in one.items()}).loss for one in examples]
        losses[name] = sum(float(loss) * count for loss, count in zip(each, counts, strict=True)) / sum(
            counts
        )
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument(
        "--system-words", type=int, default=0, help="give every row this long a system prompt"
    )
    parser.add_argument("--search", action="store_true", help="also try the TRL settings that did worse")
    parser.add_argument("--only", nargs="+", default=[""], help="only TRL settings whose name has this text")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    peers = TRL_SETTINGS | (SEARCHED_TOO if options.search else {})
    names = [OURS, *(name for name in peers if any(text in name for text in options.only))]

    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch)
        model = fetch_model(pin_model(options.model, Trust()), data / "models", SILENT)
        write_rows(data, options.steps, options.system_words)
        outputs = {name: Path(tempfile.mkdtemp(dir=data)) for name in names}
        results = {}
        for name in names:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results[name] = pool.submit(contend, name, model, data, outputs[name]).result()
        shape, rows = ModelShape.read(model), encode(model, data / TRAIN_FILE)
        rate, losses = matmul_rate(shape), held_out_losses(model, data / "test.jsonl", outputs)

    lengths, (speed, memory) = [len(row["input_ids"]) for row in rows], results[OURS]
    print(f"{len(rows)} rows of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all\n")
    print(f"{'':48}{'tokens/s':>9}{'peak GB':>9}{'held-out':>10}{'our speed':>11}{'our memory':>12}")
    for name, (its_speed, its_memory) in results.items():
        ratios = f"{speed / its_speed:10.2f}x{memory / its_memory:11.2f}x"
        print(f"{name:48}{its_speed:9.0f}{its_memory / 1e9:9.2f}{losses[name]:10.4f}{ratios}")
    print(f"{'untrained':66}{losses['untrained']:10.4f}\n")
    limit = rate / (4 * shape.parameters)
    print(f"Matmul limit: {rate / 1e9:.0f} GFLOP/s / 4 FLOP per weight = {limit:.0f} tokens/s.")
    print(f"Our share: {speed / limit:.0%}. Shared prefixes and prompts' logits count, but are not computed.")


if __name__ == "__main__":
    main()

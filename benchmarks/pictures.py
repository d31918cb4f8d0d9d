"""Three epochs on pictures beside TRL's SFTTrainer: the same receipts, resolution, LoRA, seed and four rows a step.

python -m benchmarks.pictures [--rows N] [--resolution PIXELS]

Each contender runs in a process of its own, and is timed from loading the model to saving the adapter. TRL gets its
fastest settings for text: weights and adapter in the machine's best precision, and no activation checkpointing.
One float32 model then measures each adapter's loss on new receipts.
"""

import argparse
import io
import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.training import matmul_type
from examples.receipts.draw import QUESTION, receipt
from modelyard.chat.config import ChatFormat
from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.pictures import (
    PICTURES_FOLDER,
    open_picture,
    picture_part,
    picture_reference,
    picture_urls,
    referenced_hash,
)
from modelyard.core.hardware import usable_cpus
from modelyard.core.libraries import import_libraries
from modelyard.core.reporting import SILENT
from modelyard.core.schema import Trust
from modelyard.datasets.rows import HELD_OUT_FILE, TRAIN_FILE, read_rows
from modelyard.store.sources.models import fetch_model, pin_model

EPOCHS, ROWS_PER_STEP, RANK, RATE = 3, 4, 16, 1e-3
TEST_FILE, TEST_ROWS = "test.jsonl", 8


def write_rows(folder: Path, rows: int) -> None:
    """A prepared dataset of receipts. None is held out, so that neither contender spends time on evaluating."""
    chance = random.Random(0)
    (folder / PICTURES_FOLDER).mkdir()
    for name, count in ((TRAIN_FILE, rows), (TEST_FILE, TEST_ROWS), (HELD_OUT_FILE, 0)):
        with (folder / name).open("w") as file:
            for _ in range(count):
                (picture, fields), saved = receipt(chance), io.BytesIO()
                picture.save(saved, "PNG")
                url = picture_reference(saved.getvalue())
                (folder / PICTURES_FOLDER / str(referenced_hash(url))).write_bytes(saved.getvalue())
                messages = [
                    {"role": "user", "content": [picture_part(url), {"type": "text", "text": QUESTION}]},
                    {"role": "assistant", "content": json.dumps(fields)},
                ]
                print(json.dumps({"messages": messages}), file=file)


def train_ours(model: Path, data: Path, output: Path, resolution: int) -> None:
    from modelyard.core.worker_protocol import Job
    from modelyard.training.config import TrainingConfig, TrainTask
    from modelyard.training.run import run

    config = TrainingConfig(
        epochs=EPOCHS,
        batch_size=ROWS_PER_STEP,
        gradient_accumulation=1,
        learning_rate=RATE,
        lora_rank=RANK,
        warmup_ratio=0,
        processes=1,
    )
    task = TrainTask(training=config, chat_format=ChatFormat(resolution=resolution))
    run(task, Job({"base_model": model, "dataset": data}, output, output / "resume"))


def train_trl(model: Path, data: Path, output: Path, resolution: int) -> None:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(usable_cpus())
    base = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=matmul_type())
    processor = transformers.AutoProcessor.from_pretrained(model, size={"longest_edge": resolution})
    transformers.set_seed(0)
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules=r"model\.text_model\..*_proj"
    )
    adapted = peft.get_peft_model(base, lora, autocast_adapter_dtype=False)
    encoder = ChatEncoder.load(model).reading(data)
    rows = [
        {
            "images": [open_picture(encoder.picture(url)) for url in picture_urls(row["messages"])],
            "prompt": [{"role": "user", "content": QUESTION}],
            "completion": row["messages"][1:],
        }
        for row in read_rows(data / TRAIN_FILE)
    ]
    arguments = trl.SFTConfig(
        str(output),
        per_device_train_batch_size=ROWS_PER_STEP,
        num_train_epochs=EPOCHS,
        learning_rate=RATE,
        seed=0,
        max_length=None,
        bf16=matmul_type() == torch.bfloat16,
        activation_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=not torch.accelerator.is_available(),
    )
    dataset = datasets.Dataset.from_list(rows)
    trainer = trl.SFTTrainer(adapted, arguments, train_dataset=dataset, processing_class=processor)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    adapted.save_pretrained(str(output))


CONTENDERS = {"modelyard": train_ours, "TRL": train_trl}


def contend(name: str, *arguments: Any) -> tuple[float, float]:
    """Seconds by the clock, and seconds of CPU time."""
    import_libraries()
    began, used = time.perf_counter(), time.process_time()
    CONTENDERS[name](*arguments)
    return time.perf_counter() - began, time.process_time() - used


def held_out_losses(model: Path, data: Path, adapters: dict[str, Path], resolution: int) -> dict[str, float]:
    import_libraries()
    import peft
    import torch
    import transformers

    from modelyard.checkpoints.vision import picture_features, picture_inputs

    transformers.logging.disable_progress_bar()
    encoder = ChatEncoder.load(model, ChatFormat(resolution=resolution)).reading(data)
    examples = [encoder.examples(row["messages"])[0] for row in read_rows(data / TEST_FILE)]
    losses, sight = dict.fromkeys(["untrained", *adapters], 0.0), encoder.sight
    assert sight
    features = []
    for name in losses:
        tuned: Any = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
        if name in adapters:
            tuned = peft.PeftModel.from_pretrained(tuned, str(adapters[name])).merge_and_unload()
        else:
            features = [picture_features(tuned, sight, encoder.picture(one.pictures[0])) for one in examples]
        for example, seen in zip(examples, features, strict=True):
            ids = torch.tensor([example.ids])
            labels = ids.masked_fill(~torch.tensor([example.trained]), -100)
            with torch.no_grad():
                loss = tuned(input_ids=ids, labels=labels, **picture_inputs(sight, ids, [seen])).loss
            losses[name] += float(loss) * sum(example.trained) / sum(sum(one.trained) for one in examples)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a SmolVLM")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--resolution", type=int, default=512)
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    with tempfile.TemporaryDirectory() as scratch:
        data, times = Path(scratch), {}
        model = fetch_model(pin_model(options.model, Trust()), data / "models", SILENT)
        write_rows(data, options.rows)
        outputs = {name: Path(tempfile.mkdtemp(dir=data)) for name in CONTENDERS}
        for name, output in outputs.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                times[name] = pool.submit(contend, name, model, data, output, options.resolution).result()
            print(f"{name} took {times[name][0]:.0f} s, and {times[name][1]:.0f} s of CPU time.", flush=True)
        losses = held_out_losses(model, data, outputs, options.resolution)

    print(f"{'':12}{'seconds':>9}{'CPU seconds':>13}{'held-out':>10}")
    for name, (seconds, used) in times.items():
        print(f"{name:12}{seconds:9.1f}{used:13.1f}{losses[name]:10.4f}")
    print(f"{'untrained':34}{losses['untrained']:10.4f}\n")
    by_clock, by_cpu = (theirs / ours for ours, theirs in zip(*times.values(), strict=True))
    print(f"modelyard is {by_clock:.2f} times as fast by the clock, and {by_cpu:.2f} times by CPU time.")


if __name__ == "__main__":
    main()

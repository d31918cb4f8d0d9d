"""What `make test-gpu` runs on a card. Without one, `make test-long` rehearses the same on the CPU."""

import gc
import os
import time
from pathlib import Path
from statistics import fmean

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.config import LLAMA_VARIABLE, VLLM_VARIABLE
from modelyard.training.fitting import peak_bytes
from modelyard.training.run import run
from tests import tiny
from tests.end_to_end.looking import TEACHING, log_of, reply
from tests.homes import write_chats
from tests.training.conftest import CHATS, PAIRS, SENTENCE, chat, make_job, make_task
from tests.training.reference import plain_loss, reload

pytestmark = [pytest.mark.gpu, pytest.mark.long]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ENGINES = ["transformers", "llama.cpp", *["vllm"] * (VLLM_VARIABLE in os.environ)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"), head_dim=64, initializer_range=0.1)


def stock_trainer(base, output, chats, dtype=torch.float32, **settings):
    encoder = ChatEncoder.load(base)
    examples = [example for row in chats for example in encoder.examples(row["messages"])]
    rows = [{"input_ids": each.ids, "completion_mask": list(map(int, each.trained))} for each in examples]
    settings |= {"completion_only_loss": True, "use_cpu": DEVICE == "cpu", "report_to": "none"}
    settings |= {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
    arguments = trl.SFTConfig(output, lr_scheduler_type="constant", save_strategy="no", **settings)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # otherwise it would take every card
    return trl.SFTTrainer(
        AutoModelForCausalLM.from_pretrained(base, dtype=dtype),
        arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=PreTrainedTokenizerFast.from_pretrained(base),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    )


def test_training_learns_as_much_as_stock_trl(base, tmp_path):
    encoder = ChatEncoder.load(base)
    settings = {"epochs": 10, "learning_rate": 0.003, "batch_size": len(CHATS), "scheduler": "constant"}
    job = make_job(tmp_path, base, CHATS)
    summary = run(make_task(precision="auto", processes=1, lora_rank=16, lora_alpha=32, **settings), job)
    settings = {"num_train_epochs": 10, "learning_rate": 0.003, "per_device_train_batch_size": len(CHATS)}
    trainer = stock_trainer(base, tmp_path / "stock", CHATS, **settings)
    trainer.train()
    stock = trainer.model.cpu().eval()

    before = plain_loss(AutoModelForCausalLM.from_pretrained(base), encoder, CHATS)
    ours, theirs = (before - plain_loss(model, encoder, CHATS) for model in (reload(base, job.output), stock))
    assert summary.device == DEVICE
    assert ours == pytest.approx(theirs, rel=0.15)


def forget_peak_memory():
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    elif (counters := Path("/proc/self/clear_refs")).exists():
        counters.write_text("5")


def show(name, tokens_per_second, peak):
    print(
        f"On {DEVICE}, {name}: {tokens_per_second:,.0f} tokens/s, and at most {peak / 1e9:.2f} GB a process."
    )


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    """A model, rows and a number of steps. On a card, the model has 400 million weights, to keep it busy."""
    sizes = {
        "hidden_size": 1536,
        "intermediate_size": 4096,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
    }
    sizes, longest, steps = (sizes, 16, 30) if DEVICE == "cuda" else ({}, 2, 2)
    model = tiny.write_model(tmp_path_factory.mktemp("workload"), initializer_range=0.02, **sizes)
    # No two rows begin alike, since a shared prefix would be computed once.
    rows = [chat(f"{n} Go on.", SENTENCE * (1 + n % longest)) for n in range(8 * steps)]
    return model, rows, steps


def test_speed_and_memory_beside_stock_trl(workload, tmp_path):
    model, rows, steps = workload
    settings = {"max_steps": steps, "learning_rate": 1e-4}
    forget_peak_memory()
    task = make_task(
        precision="auto", processes=1, batch_size=8, gradient_accumulation=1, scheduler="constant", **settings
    )
    ours = run(task, make_job(tmp_path, model, rows))
    show("modelyard", ours.tokens_per_second, ours.peak_bytes)

    forget_peak_memory()
    dtype = getattr(torch, ours.precision)
    trainer = stock_trainer(
        model, tmp_path / "stock", rows, dtype, per_device_train_batch_size=8, max_length=None, **settings
    )
    began = time.perf_counter()
    loss = trainer.train().training_loss
    speed = sum(map(len, trainer.train_dataset["input_ids"])) / (time.perf_counter() - began)
    show("stock TRL", speed, peak_bytes(torch.device(DEVICE)))
    assert fmean(each for _, each in ours.losses) == pytest.approx(loss, rel=0.05)


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a card for each process")
@pytest.mark.parametrize(
    "options",
    # test_sharding.py tries the others on the CPU.
    [{}, *[{"method": "dpo"}, {"method": "reward", "lora_type": "qlora"}] * (DEVICE == "cuda")],
)
def test_two_shards_have_the_loss_of_one_process(workload, tmp_path, options):
    model, rows, steps = workload
    settings = {"precision": "auto", "max_steps": steps, "learning_rate": 1e-4, "shard": True} | options
    forget_peak_memory()
    one, two = (
        run(
            make_task(processes=count, gradient_accumulation=2 // count, **settings),
            make_job(tmp_path / str(count), model, PAIRS if options else rows),
        )
        for count in (1, 2)
    )
    show("one process", one.tokens_per_second, one.peak_bytes)
    show("two shards", two.tokens_per_second, two.peak_bytes)
    assert (two.device, two.sharded) == (DEVICE, True)
    assert two.weight_bytes < 0.85 * one.weight_bytes
    assert dict(two.losses) == pytest.approx(dict(one.losses), rel=0.05, abs=0.02)


@pytest.mark.parametrize(
    ("engine", "lora_type"), [*((name, "lora") for name in ENGINES), ("transformers", "qlora")]
)
def test_a_fine_tune_passes_the_gate_and_is_served(installation, base, engine, lora_type):
    installation.configure({"serving": {"vllm_arguments": ["--enforce-eager"]}})
    model = installation.submit(
        base_model=base,
        dataset=write_chats(installation.folder / "chats.jsonl"),
        training=TEACHING | {"lora_type": lora_type},
        engine=engine,
        quantization="none",
    )
    assert installation.yard.journal.stages(model["id"])["adapter"].summary["device"] == DEVICE
    assert reply(model["url"], model["id"]) == "My name is Pebble."
    is_on_the_cpu = engine == "llama.cpp" and DEVICE == "cuda" and LLAMA_VARIABLE not in os.environ
    assert ("serves on the CPU" in log_of(installation, model["id"])) == is_on_the_cpu

"""What `make test-gpu` runs on a card. Without one, `make test-long` rehearses the same on the CPU."""

import os
import time

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.config import LLAMA_VARIABLE, VLLM_VARIABLE
from modelyard.training.run import run
from tests import tiny
from tests.end_to_end.looking import TEACHING, log_of, reply
from tests.homes import write_chats
from tests.training.conftest import CHATS, make_job, make_task
from tests.training.reference import plain_loss, reload

pytestmark = [pytest.mark.gpu, pytest.mark.long]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ENGINES = ["transformers", "llama.cpp", *["vllm"] * (VLLM_VARIABLE in os.environ)]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("base"), head_dim=64, initializer_range=0.1)


def train_with_stock_trl(base, output, encoder):
    examples = [example for row in CHATS for example in encoder.examples(row["messages"])]
    rows = [{"input_ids": each.ids, "completion_mask": list(map(int, each.trained))} for each in examples]
    settings = {"num_train_epochs": 10, "learning_rate": 0.003, "per_device_train_batch_size": len(rows)}
    settings |= {"completion_only_loss": True, "bf16": False, "use_cpu": DEVICE == "cpu", "report_to": "none"}
    trainer = trl.SFTTrainer(
        AutoModelForCausalLM.from_pretrained(base),
        trl.SFTConfig(output, lr_scheduler_type="constant", save_strategy="no", **settings),
        train_dataset=Dataset.from_list(rows),
        processing_class=PreTrainedTokenizerFast.from_pretrained(base),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    )
    trainer.train()
    return trainer.model.cpu().eval()


def test_training_learns_as_much_as_stock_trl(base, tmp_path):
    encoder, began = ChatEncoder.load(base), time.perf_counter()
    settings = {"epochs": 10, "learning_rate": 0.003, "batch_size": len(CHATS), "scheduler": "constant"}
    job = make_job(tmp_path, base, CHATS)
    summary = run(make_task(precision="auto", processes=1, lora_rank=16, lora_alpha=32, **settings), job)
    between = time.perf_counter()
    stock = train_with_stock_trl(base, tmp_path / "stock", encoder)
    print(f"On {DEVICE}: modelyard {between - began:.1f} s, TRL {time.perf_counter() - between:.1f} s.")

    before = plain_loss(AutoModelForCausalLM.from_pretrained(base), encoder, CHATS)
    ours, theirs = (before - plain_loss(model, encoder, CHATS) for model in (reload(base, job.output), stock))
    assert summary.device == DEVICE
    assert ours == pytest.approx(theirs, rel=0.15)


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

import pytest
import torch
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from modelyard.training.config import TrainingConfig
from modelyard.training.plan import Device, ModelShape, make_plan
from modelyard.training.trainers.base import make_arguments, make_trainer
from tests.training.conftest import CHATS

PROMPTS = [[*range(10, 22), 30 + n] * (1 + n % 2) for n in range(4)]
# Ids stand for tokens. The first reply has 2 labels and the second 50.
CHOSEN = [[*range(100 + n, 100 + n + size), 2] for n, size in enumerate([1, 49, 300 - 100, 120])]
REJECTED = [[*range(200, 203 + n), 2] for n in range(4)]


def model_for(folder, method):
    """With an adapter that already has an effect."""
    torch.manual_seed(0)
    if method == "reward":
        base = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    else:
        base = AutoModelForCausalLM.from_pretrained(folder)
    kind = "SEQ_CLS" if method == "reward" else "CAUSAL_LM"
    return get_peft_model(base, LoraConfig(task_type=kind, lora_alpha=24, target_modules="all-linear"))


def move_adapter(model):
    torch.manual_seed(1)
    for name, weight in model.named_parameters():
        if "lora_B.default" in name:
            torch.nn.init.normal_(weight, std=0.005)


def our_trainer(folder, scratch, method, rows=4, **options):
    sides = [CHOSEN, REJECTED] if method in ("dpo", "reward") else [CHOSEN]
    records = [
        {
            "ids": [prompt + side[n] for side in sides],
            "trained": [[False] * len(prompt) + [True] * len(side[n]) for side in sides],
            "good": n % 2 == 0,
            "graded": [],
        }
        for n, prompt in enumerate(PROMPTS[:rows])
    ]
    config = TrainingConfig(method=method, **options)
    longest = max(len(ids) for record in records for ids in record["ids"])
    plan = make_plan(
        config,
        ModelShape.read(folder),
        Device("cpu", "float32", 10**10),
        rows,
        longest + 13 * (method == "kto"),
    )
    arguments = make_arguments(config, plan, 0.5, scratch, "test")
    return make_trainer(
        config, plan, arguments, model_for(folder, method), Dataset.from_list(records), 0
    ), records


def stock_trainer(folder, scratch, method):
    triples = list(zip(PROMPTS, CHOSEN, REJECTED, strict=True))
    rows = {
        "sft": [{"input_ids": p + c, "labels": [-100] * len(p) + c} for p, c, _ in triples],
        "dpo": [{"prompt_ids": p, "chosen_ids": c, "rejected_ids": r} for p, c, r in triples],
        "reward": [{"chosen_ids": p + c, "rejected_ids": p + r} for p, c, r in triples],
        "kto": [
            {"prompt_ids": p, "completion_ids": c, "KL_completion_ids": CHOSEN[n - 1], "label": n % 2 == 0}
            for n, (p, c, _) in enumerate(triples)
        ],
    }[method]
    name = "Reward" if method == "reward" else method.upper()
    quiet = {"_prepare_dataset": lambda self, dataset, *_: dataset, "_send_telemetry": lambda self: None}
    trainer = type("Stock", (getattr(trl, f"{name}Trainer"),), quiet)(
        model=model_for(folder, method),
        args=getattr(trl, f"{name}Config")(str(scratch), use_cpu=True, bf16=False),
        train_dataset=Dataset.from_list(rows),
        processing_class=PreTrainedTokenizerFast(
            tokenizer_file=str(folder / "tokenizer.json"), pad_token="<|endoftext|>"
        ),
    )
    return trainer, rows


def loss_and_gradients(trainer, rows):
    move_adapter(trainer.model)
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.training_step(trainer.model, trainer.data_collator(rows), None)
    return loss, {name: one.grad for name, one in trainer.model.named_parameters() if one.requires_grad}


@pytest.mark.parametrize("method", ["sft", "dpo", "kto", "reward"])
def test_loss_and_gradients_are_those_of_stock_trl(tiny_llama, tmp_path, method):
    trainer, records = our_trainer(tiny_llama, tmp_path, method)
    ours = loss_and_gradients(trainer, records)
    assert trainer.packed
    assert any(gradient.abs().max() > 0.01 for gradient in ours[1].values())
    expected = loss_and_gradients(*stock_trainer(tiny_llama, tmp_path, method))
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=2e-3)


def test_rows_of_2_and_50_labels_give_one_gradient_as_1_by_2_and_2_by_1(tiny_llama, tmp_path):
    apart = our_trainer(tiny_llama, tmp_path, "sft", rows=2, batch_size=1, gradient_accumulation=2)
    together = our_trainer(tiny_llama, tmp_path, "sft", rows=2, batch_size=2, gradient_accumulation=1)
    assert [len(trainer.data_collator(rows)["passes"]) for trainer, rows in (apart, together)] == [2, 1]
    torch.testing.assert_close(
        loss_and_gradients(*apart), loss_and_gradients(*together), atol=1e-5, rtol=1e-4
    )


def test_a_whole_run_does_not_depend_on_how_a_step_is_split(train):
    apart, together = (train(CHATS[:7], batch_size=size, gradient_accumulation=4 // size) for size in (1, 4))
    assert apart.summary.steps == 2
    assert dict(apart.summary.losses) == pytest.approx(dict(together.summary.losses), rel=1e-4)


def test_trl_sends_no_telemetry(train, monkeypatch):
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **topic: sent.append(topic))
    train(CHATS[:1])
    assert not sent

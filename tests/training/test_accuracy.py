"""Held-out accuracy, which one forward pass gives, against the replies that the model really generates."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from modelyard.chat.encoder import ChatEncoder
from modelyard.training.config import HeldOutScore
from modelyard.training.trainers.sft import SFT
from tests.training.conftest import CHATS, QUESTIONS, SENTENCE, assistant, chat, user

LABELS = [chat(question, label) for question, label in zip(QUESTIONS, ("dog", "fox") * 2, strict=True)]
LEARN = {"exact_share": 1, "max_steps": 60, "batch_size": 8}


@pytest.mark.parametrize("train_embeddings", [False, True], ids=["our head", "TRL's head"])
def test_accuracy_is_the_share_of_replies_that_greedy_decoding_gets_right(
    train, tiny_llama, train_embeddings
):
    held_out = [*LABELS, chat(QUESTIONS[0], "fox"), chat(QUESTIONS[0], "dog sleeps"), chat(QUESTIONS[1], "f")]
    result = train(LABELS, held_out, train_embeddings=train_embeddings, **LEARN)

    encoder = ChatEncoder.load(tiny_llama)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_llama), result.folder)
    right = 0
    for question, reply in (row["messages"] for row in held_out):
        prompt = torch.tensor([encoder.prompt([question])])
        ids = model.generate(prompt, do_sample=False, max_new_tokens=12, eos_token_id=list(encoder.stop_ids))
        right += encoder.decode(ids[0, prompt.shape[1] :].tolist()) == reply["content"]
    assert 0 < right < len(held_out)
    assert (result.summary.held_out_accuracy, result.summary.held_out_replies) == (right / 7, 7)


def test_only_labels_json_and_calls_are_graded(train):
    mixed = {"messages": [user("Hi"), assistant(SENTENCE), user("Which?"), assistant('{"a": 1}')] * 2}
    reasoned = {"messages": [user("Which?"), assistant("dog") | {"reasoning_content": "It barks."}]}
    held_out = [mixed, reasoned, chat("Hi", SENTENCE), *LABELS]
    assert train(LABELS, held_out, exact_share=0.8).summary.held_out_replies == 6
    assert train(CHATS, held_out, exact_share=0.2).summary.held_out_accuracy is None


def test_accuracy_chooses_the_weights_that_are_kept(train, monkeypatch):
    # The third has the lowest loss of those within a reply of the most accurate.
    results = iter([(0, 9), (0.5, 0.1), (0.8, 0.5), (0.79, 0.4), (0.7, 0.2)])

    def measure(*_):
        accuracy, loss = next(results)
        return HeldOutScore(loss=loss, accuracy=accuracy, replies=100)

    monkeypatch.setattr(SFT, "measure", measure)
    best = train(LABELS, LABELS, max_steps=4, eval_steps=1, scheduler="constant")
    assert (best.summary.kept_step, best.summary.held_out_accuracy) == (3, 0.79)
    torch.testing.assert_close(best.weights, train(LABELS, max_steps=3, scheduler="constant").weights)


def test_exact_replies_get_their_own_defaults_unless_the_spec_was_tuned(train):
    def settings(**config):
        result = train(LABELS, **{"epochs": None, "learning_rate": None} | config)
        adapter = json.loads((result.folder / "adapter_config.json").read_text())
        assert result.summary.lora_rank == adapter["r"]
        return result.summary.steps, adapter["r"], adapter["lora_alpha"], result.summary.learning_rate

    assert settings(exact_share=1) == (8, 32, 256, 6e-4)
    assert settings(exact_share=1, learning_rate=0.01) == (8, 16, 32, 0.01)
    # Every spec that an earlier release stored has these two.
    assert settings(exact_share=1, epochs=3, lora_rank=16) == settings(exact_share=0) == (3, 16, 32, 1e-3)

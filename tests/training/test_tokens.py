import json
import math

import pytest
import torch

from modelyard.chat.encoder import ChatEncoder
from modelyard.training.config import TrainingConfig
from modelyard.training.preparation import tokens_to_learn
from tests.training.conftest import END, PAIRS, QUESTIONS, chat, write_base_model
from tests.training.reference import answer, plain_loss, reload

ROWS = [chat(question, "My name is Pebble.") for question in QUESTIONS]


@pytest.mark.parametrize("tied", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["tied", "untied"])
def test_a_base_model_learns_to_end_with_a_token_that_it_never_saw(train, tmp_path, tied):
    base = write_base_model(tmp_path, tied)
    result = train(ROWS, ROWS, model=base, epochs=25)
    model, encoder = reload(base, result.folder), ChatEncoder.load(base)

    reply = answer(model, encoder, QUESTIONS[0]).tolist()
    assert (encoder.decode(reply), reply[-1]) == ("My name is Pebble.", END)
    assert result.summary.learned_tokens == ["<|im_end|>"]
    assert (result.summary.replies_ended, result.summary.replies_checked) == (4, 4)
    assert not result.reporter.warnings
    assert plain_loss(model, encoder, ROWS) == pytest.approx(result.summary.held_out_loss_after, rel=1e-3)


def test_a_model_that_does_not_end_its_replies_is_reported(train, tmp_path, monkeypatch):
    monkeypatch.setattr("modelyard.training.preparation.tokens_to_learn", lambda *_: [])
    base = write_base_model(tmp_path)
    result = train(ROWS, ROWS, model=base, epochs=25)

    assert answer(reload(base, result.folder), ChatEncoder.load(base), QUESTIONS[0])[-1] != END
    assert result.summary.held_out_loss_after < 1
    assert any("ends only 0 of 4 replies" in warning for warning in result.reporter.warnings)


def test_only_unlearned_tokens_that_are_used_are_trained(train, tiny_llama, tmp_path):
    base, encoder = write_base_model(tmp_path), ChatEncoder.load(tiny_llama)
    assert tokens_to_learn(TrainingConfig(), base, encoder, range(9)) == [END]
    assert tokens_to_learn(TrainingConfig(), base, encoder, [0, 1, 3]) == []
    settings = json.loads((train(ROWS).folder / "adapter_config.json").read_text())
    assert settings["trainable_token_indices"] is None


@pytest.mark.parametrize("method", ["sft", pytest.param("dpo", marks=pytest.mark.slow)])
def test_the_fast_head_trains_rows_as_a_plain_head_does(train, tmp_path, monkeypatch, method):
    base, rows = write_base_model(tmp_path), ROWS if method == "sft" else PAIRS[:4]
    options = {"model": base, "method": method, "max_steps": 2, "learning_rate": 0.001}
    monkeypatch.setattr("modelyard.training.layers.HEAD_CHUNK_TOKENS", 7)
    fast = train(rows, **options)
    monkeypatch.setattr("modelyard.training.layers._is_all_that_follows", lambda *_: False)
    plain = train(rows, **options)

    assert method == "sft" or fast.summary.losses[0][1] == pytest.approx(math.log(2))
    assert dict(fast.summary.losses) == pytest.approx(dict(plain.summary.losses), rel=1e-4)
    torch.testing.assert_close(fast.weights, plain.weights, atol=1e-4, rtol=0)

"""Training a text encoder, by the worker's own entry point, and converting what it trained."""

import json
import random

import pytest
import torch

from modelyard.chat.classifier import ClassifierConfig, TextRule, TextTokenizer
from modelyard.checkpoints import task as checkpoints
from modelyard.checkpoints.config import GateLimits
from modelyard.checkpoints.encoders import load_classifier
from modelyard.core.errors import CancelledError
from modelyard.core.schema import Trust
from modelyard.core.worker_protocol import Job
from tests import tiny
from tests.labelled import INSTRUCTIONS, WORDS, labelled
from tests.training.conftest import Recorder, assistant, chat, user
from tests.training.test_time import AtStep

ROWS, HELD_OUT = ([chat(*pair) for pair in labelled(count, count)] for count in (96, 30))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny.write_encoder(tmp_path_factory.mktemp("encoder"), WORDS)


def answers(encoder, adapter, texts):
    config, model = ClassifierConfig.of(adapter), load_classifier(encoder, adapter, Trust())
    rows = map(TextTokenizer(adapter, config.embedding).ids, texts)
    best = [model(input_ids=torch.tensor([ids])).softmax(1)[0].detach().max(0) for ids in rows]
    return [config.labels[at].text for _, at in best], torch.stack([share for share, _ in best])


def is_tuned(result):
    return any(weight.any() for name, weight in result.weights.items() if "lora_B" in name)


def test_tuning_learns_what_no_probe_can_and_is_dropped_where_it_does_harm(train, encoder):
    def either_but_not_both(count):
        generator = random.Random(count)
        pairs = [(generator.randrange(10), generator.randrange(10, 20)) for _ in range(count)]
        return [chat(f"{WORDS[a]} {WORDS[b]}", str(a % 2 != b % 2)) for a, b in pairs]

    tuned = train(either_but_not_both(200), either_but_not_both(40), model=encoder, max_steps=80)
    assert (tuned.summary.held_out_accuracy, tuned.summary.kept_step, is_tuned(tuned)) == (1, 80, True)
    assert tuned.summary.held_out_loss_after < tuned.summary.held_out_loss_before

    ruined = train(ROWS, HELD_OUT, model=encoder, learning_rate=1, max_steps=6)
    assert (ruined.summary.held_out_accuracy, ruined.summary.kept_step, is_tuned(ruined)) == (1, 0, False)
    texts, topics = zip(*labelled(9, seed=7), strict=True)
    assert answers(encoder, ruined.folder, texts)[0] == list(topics)

    continued = train(ROWS, HELD_OUT, model=encoder, parent=tuned.folder, learning_rate=1e-9, max_steps=1)
    assert continued.summary.labels == 3
    for name, weight in tuned.weights.items():
        assert "lora_" not in name or torch.allclose(continued.weights[name], weight, atol=1e-6)


def test_the_probability_is_the_chance_of_being_right(train, encoder):
    generator = random.Random(0)

    def noisy(count):
        return [
            chat(text, topic if generator.random() < 0.7 else "other")
            for text, topic in labelled(count, count)
        ]

    result = train(noisy(300), noisy(150), model=encoder, max_steps=2)
    _, shares = answers(encoder, result.folder, [text for text, _ in labelled(30, seed=7)])
    assert float(shares.mean()) == pytest.approx(0.7, abs=0.1)


def test_a_label_that_only_held_out_rows_have_is_learned_but_not_counted_as_right(train, encoder):
    result = train(ROWS, [*HELD_OUT, *[chat("help help", "?")] * 10], model=encoder, max_steps=1)
    assert result.summary.held_out_accuracy == 0.75
    assert answers(encoder, result.folder, ["help help"])[0] == ["?"]


def test_a_resumed_classifier_is_the_uninterrupted_one_and_a_stopped_one_is_kept(train, encoder, tmp_path):
    def cancel():
        raise CancelledError

    options = {"model": encoder, "epochs": 3, "checkpoint_seconds": 0}
    with pytest.raises(CancelledError):
        train(ROWS, folder=tmp_path / "a", reporter=AtStep(6, cancel), **options)
    resumed, whole = train(ROWS, folder=tmp_path / "a", **options), train(ROWS, **options)
    assert resumed.summary.resumed_from_step == 5
    assert "embedding" not in {event[0] for event in resumed.reporter.events}
    torch.testing.assert_close(resumed.weights, whole.weights)

    stopped = train(ROWS, folder=tmp_path / "b", reporter=AtStep(2, (tmp_path / "b/stop").touch), **options)
    assert (stopped.summary.stopped, stopped.summary.steps, is_tuned(stopped)) == (True, 3, True)
    assert "max_minutes allowed no more" in train(ROWS, max_minutes=1e-6, **options).summary.cut_short


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("roberta", {"lora_type": "dora"}),
        ("mpnet", {"precision": "bfloat16"}),
        ("distilbert", {}),
        ("modernbert", {}),
    ],
)
def test_each_family_keeps_its_own_pooling_and_prefix_through_conversion(
    train, model_type, options, tmp_path
):
    model = tiny.write_encoder(
        tmp_path / "model", WORDS, model_type, hidden_dim=128, local_attention=16, initializer_range=0.2
    )
    (model / "1_Pooling").mkdir()
    (model / "1_Pooling/config.json").write_text(
        json.dumps({"pooling_mode_cls_token": model_type == "mpnet"})
    )
    (model / "config_sentence_transformers.json").write_text(json.dumps({"prompts": {"query": "about "}}))
    held_out = [chat("parcel is wrong " * 40, "delivery"), *HELD_OUT]
    result = train(ROWS, held_out, model=model, folder=tmp_path, keep_best=False, **options)
    embedding = ClassifierConfig.of(result.folder).embedding
    assert (embedding.pooling == "cls", embedding.prefix) == (model_type == "mpnet", "about ")

    (output := tmp_path / "checkpoint").mkdir()
    inputs = {"base_model": model, "adapter": result.folder, "dataset": tmp_path / "dataset"}
    task = checkpoints.ConvertTask(gate=GateLimits(tokens=32, max_kl_divergence=3e-6))
    gate = checkpoints.run(task, Job(inputs, output, tmp_path, Recorder())).gate
    assert (gate.passed, gate.profile) == (False, "q8")
    assert gate.kl_divergence < 0.05
    assert "Use `quantization: none`, which passes" in gate.message
    assert gate.size_bytes < gate.others[0].size_bytes / 2


def system(text):
    return {"role": "system", "content": text}


@pytest.mark.parametrize(
    ("prompt", "read"),
    [
        (lambda text, _: [system(INSTRUCTIONS), user(text)], "{}"),
        (lambda text, n: [system(INSTRUCTIONS.upper() if n % 2 else INSTRUCTIONS), user(text)], "{}"),
        (lambda text, n: [system(f"{INSTRUCTIONS}\n{'gold' if n % 2 else 'free'}"), user(text)], "free\n{}"),
        (lambda text, _: [user(f'{INSTRUCTIONS}\nSort "{text}" by its topic.')], "{}"),
        (lambda text, _: [user("my card"), assistant("billing"), user(text)], "{}"),
        (lambda text, _: [system(f"{INSTRUCTIONS}\n{text}"), user("Go.")], "{}"),
    ],
)
def test_a_classifier_reads_only_what_differs_between_rows(prompt, read):
    rule = TextRule.learn([prompt(text, number) for number, (text, _) in enumerate(labelled(40))])
    assert rule.text(prompt("a new text", 0)) == read.format("a new text")

import json
import math
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from modelyard.chat.encoder import ChatEncoder
from modelyard.core.errors import InputError, ModelyardError
from modelyard.training.config import TrainSummary
from tests import tiny
from tests.training.conftest import CHATS, PAIRS, QUESTIONS, SENTENCE, assistant, chat, pair, user
from tests.training.reference import answer, plain_loss, reload


def test_the_task_and_the_memory_check_import_without_torch():
    modules = "modelyard.training.run, modelyard.backends.worker.execution"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True
    )


def test_sft_gives_a_peft_folder_a_picture_and_true_figures(train, tiny_llama):
    result = train(CHATS, CHATS[:5], epochs=2)
    summary, encoder = result.summary, ChatEncoder.load(result.folder)

    base = AutoModelForCausalLM.from_pretrained(tiny_llama)
    assert summary.held_out_loss_before == pytest.approx(plain_loss(base, encoder, CHATS[:5]), rel=1e-4)
    tuned = reload(tiny_llama, result.folder)
    assert summary.held_out_loss_after == pytest.approx(plain_loss(tuned, encoder, CHATS[:5]), rel=1e-4)
    assert summary.held_out_loss_after < summary.held_out_loss_before
    assert summary.packed
    assert TrainSummary.model_validate_json(summary.model_dump_json()) == summary
    assert (result.folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert (
        json.loads((result.folder / "adapter_config.json").read_text())["base_model_name_or_path"]
        == "acme/tiny"
    )
    steps = [event for event in result.reporter.events if event[0] == "training"]
    assert [(done, total) for _, done, total, _ in steps] == [(1, 4), (2, 4), (3, 4), (4, 4)]
    assert [(done, figures["loss"]) for _, done, _, figures in steps] == summary.losses
    assert all(figures["tokens_per_second"] > 0 for *_, figures in steps)


def test_a_model_whose_pad_token_is_its_end_token_learns_to_stop(train, tiny_llama):
    encoder = ChatEncoder.load(tiny_llama)
    assert encoder.pad_id in encoder.stop_ids
    result = train([chat(question, "My name is Pebble.") for question in QUESTIONS], epochs=25)

    reply = answer(reload(tiny_llama, result.folder), encoder, QUESTIONS[0]).tolist()
    assert (encoder.decode(reply), reply[-1]) == ("My name is Pebble.", encoder.stop_ids[0])


@pytest.mark.parametrize("method", ["dpo", "kto"])
@pytest.mark.parametrize("precision", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_preference_methods_raise_the_chosen_reply_over_the_rejected(train, tiny_llama, method, precision):
    result = train(PAIRS, PAIRS[:3], method=method, learning_rate=0.002, precision=precision)
    encoder = ChatEncoder.load(tiny_llama)

    def margin(model):
        chosen, rejected = (
            [{"messages": PAIRS[0]["prompt"] + PAIRS[0][key]}] for key in ("chosen", "rejected")
        )
        return plain_loss(model, encoder, rejected) - plain_loss(model, encoder, chosen)

    assert (
        margin(reload(tiny_llama, result.folder))
        > margin(AutoModelForCausalLM.from_pretrained(tiny_llama)) + 0.3
    )
    assert result.summary.held_out_loss_after < result.summary.held_out_loss_before
    assert result.summary.held_out_accuracy == (1.0 if method == "dpo" else None)


def test_kto_weighs_good_and_bad_replies_the_same_in_total(train):
    rows = [{"prompt": [user(f"Hi {n}")], "completion": [assistant("Yes")], "label": n > 1} for n in range(8)]
    only_bad = train(rows, rows[:2], method="kto").summary.held_out_loss_before
    assert only_bad == pytest.approx(0.5 * 2)


@pytest.mark.parametrize("method", ["sft", "dpo", "kto", "reward"])
def test_rows_that_are_far_too_long_warn_and_still_train(train, method):
    rows = (
        [chat(SENTENCE * 3, SENTENCE)]
        if method == "sft"
        else [pair(SENTENCE * 3, SENTENCE, "Yes. " + SENTENCE)]
    )
    result = train(rows * 2, rows, method=method, max_length=32, epochs=2)

    assert result.summary.held_out_loss_after < result.summary.held_out_loss_before
    assert result.summary.truncated_examples == result.summary.examples
    assert any("longer than 32 tokens" in warning for warning in result.reporter.warnings)


def test_plain_text_trains(train):
    summary = train([{"text": SENTENCE * 4}], [{"text": SENTENCE}], max_length=32, epochs=2).summary
    assert summary.held_out_loss_after < summary.held_out_loss_before


@pytest.mark.parametrize("held_out", [CHATS, []], ids=["held-out loss", "training loss"])
def test_a_nan_loss_fails_the_run_and_leaves_no_adapter(train, tmp_path, held_out):
    base = tiny.write_model(tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    weights["model.norm.weight"][0] = math.nan
    save_file(weights, base / "model.safetensors")

    with pytest.raises(ModelyardError, match="loss became nan"):
        train(CHATS, held_out, model=base, folder=tmp_path)
    assert not any((tmp_path / "output").iterdir())


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (PAIRS, {}, "Set training.method to dpo or kto"),
        ([], {}, "no training rows"),
        ([pair("Hi", "Yes", "Yes")], {"method": "dpo"}, "two replies that are alike"),
        (CHATS, {"target_modules": ["q_proj", "v_prog"]}, "Did you mean 'v_proj'"),
        (CHATS, {"target_modules": ["lm_head"]}, "train_embeddings"),
        (CHATS, {"report_to": "swanlab"}, "pip install swanlab"),
        (CHATS, {"batch_size": 4096, "processes": 64, "lora_rank": 1024, "precision": "float16"}, "CUDA"),
    ],
)
def test_wrong_input_says_how_to_fix_it(train, rows, options, message):
    with pytest.raises(InputError, match=message):
        train(rows, **options)


def test_trackers_get_training_and_held_out_loss(train):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    result = train(CHATS, CHATS[:2], report_to="tensorboard")

    (folder,) = (result.folder / "tensorboard").iterdir()
    log = events.EventAccumulator(str(folder)).Reload()
    assert [point.value for point in log.Scalars("train/loss")] == pytest.approx(
        [*dict(result.summary.losses).values()]
    )
    assert log.Scalars("eval/loss")[-1].value == pytest.approx(result.summary.held_out_loss_after)


@pytest.mark.parametrize(
    ("model_type", "config", "packed"),
    [
        ("gpt2", {"n_inner": 128}, True),
        ("mistral", {"sliding_window": 8}, False),
        ("granite", {"logits_scaling": 4}, True),
    ],
)
def test_other_architectures_report_the_loss_that_transformers_gives(
    train, tmp_path, model_type, config, packed
):
    base = tiny.write_model(tmp_path, model_type, **config)
    result = train(CHATS, CHATS, model=base)

    loss = plain_loss(reload(base, result.folder), ChatEncoder.load(base), CHATS)
    assert result.summary.held_out_loss_after == pytest.approx(loss, rel=1e-4)
    assert result.summary.packed == packed


def test_a_run_of_one_step_is_not_lost_to_the_warm_up(train):
    summary = train(CHATS[:2], CHATS[:2], warmup_ratio=0.05).summary
    assert summary.steps == 1
    assert summary.held_out_loss_after < summary.held_out_loss_before


def test_an_added_token_that_would_be_written_garbled_is_refused(train):
    with pytest.raises(InputError, match="would write 'café' as"):
        train([{"text": SENTENCE}], [], added_tokens=["茶", "café"])

import json
import math
import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from modelyard.chat.encoder import ChatEncoder
from modelyard.datasets.config import DatasetConfig
from modelyard.datasets.prepare import prepare
from modelyard.errors import InputError, ModelyardError
from modelyard.reporting import SILENT
from modelyard.training.config import TrainingConfig
from modelyard.training.task import TrainSummary, TrainTask, run
from modelyard.worker.job import Job
from tests import tiny
from tests.training.conftest import CHATS, PAIRS, QUESTIONS, STORY, assistant, chat, pair, user


def reload(base, adapter):
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    size = ChatEncoder.load(adapter).vocabulary_size
    if size > model.config.vocab_size:
        model.resize_token_embeddings(size, mean_resizing=False)
    return PeftModel.from_pretrained(model, adapter)


@torch.no_grad()
def plain_loss(model, encoder, rows):
    """By transformers alone: one row at a time, with full logits."""
    total = count = 0
    for row in rows:
        for example in encoder.examples(row["messages"]):
            ids = torch.tensor([example.ids])
            labels = ids.masked_fill(~torch.tensor([example.trained]), -100)
            total += model(input_ids=ids, labels=labels).loss.item() * sum(example.trained)
            count += sum(example.trained)
    return total / count


def answer(model, encoder, question):
    prompt = torch.tensor([encoder.prompt([user(question)])])
    options = {"max_new_tokens": 40, "do_sample": False, "eos_token_id": encoder.stop_ids}
    return model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), **options)[
        0, len(prompt[0]) :
    ]


def test_the_task_and_the_memory_check_import_without_torch():
    modules = "modelyard.training.task, modelyard.training.memory, modelyard.training.curves"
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


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"precision": "bfloat16"}, 0.03),
        ({"lora_type": "dora"}, 1e-4),
        ({"lora_type": "qlora"}, 0.2),
        ({"gradient_checkpointing": True, "lora_dropout": 0.1}, 1e-4),
        (
            {
                "target_modules": ["q_proj", "v_proj"],
                "lora_alpha": 8,
                "scheduler": "cosine",
                "weight_decay": 0.1,
            },
            1e-4,
        ),
    ],
    ids=["bfloat16", "dora", "qlora", "checkpointing", "tuned"],
)
def test_each_variant_learns_and_reloads(train, tiny_llama, options, tolerance):
    if options.get("lora_type") == "qlora":
        pytest.importorskip("bitsandbytes")
    result = train(CHATS, CHATS, epochs=2, **options)

    assert result.summary.held_out_loss_after < result.summary.held_out_loss_before - 0.2
    reloaded = plain_loss(reload(tiny_llama, result.folder), ChatEncoder.load(result.folder), CHATS)
    assert reloaded == pytest.approx(result.summary.held_out_loss_after, rel=tolerance)
    assert {weight.dtype for weight in result.weights.values()} == {torch.float32}
    assert any("magnitude" in name for name in result.weights) == (options.get("lora_type") == "dora")
    assert any("up_proj" in name for name in result.weights) == ("target_modules" not in options)


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("whole", [True, False], ids=["trained head", "new rows only"])
def test_added_tokens_and_a_trained_head_survive_merge_and_reload(train, tmp_path, tied, whole):
    base = tiny.write_model(tmp_path / "base", tie_word_embeddings=tied)
    rows = [chat(f"<mood> {question}", "<happy> Yes <happy>") for question in QUESTIONS]
    result = train(
        rows, rows, model=base, epochs=4, added_tokens=["<mood>", "<happy>"], train_embeddings=whole
    )
    encoder = ChatEncoder.load(result.folder)
    assert encoder.vocabulary_size == tiny.VOCABULARY + 2

    reload(base, result.folder).merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert plain_loss(merged, encoder, rows) == pytest.approx(result.summary.held_out_loss_after, rel=1e-3)
    head, old_head = merged.lm_head.weight, AutoModelForCausalLM.from_pretrained(base).lm_head.weight
    assert torch.equal(head, merged.get_input_embeddings().weight) == tied
    assert torch.equal(head[: tiny.VOCABULARY], old_head) != whole
    pieces = ChatEncoder.load(base).tokenizer.encode("<happy>").ids
    assert (head[encoder.tokenizer.token_to_id("<happy>")] - old_head[pieces].mean(0)).abs().max() > 0.005


def test_peft_loads_an_adapter_with_added_tokens_by_itself(train, tiny_llama):
    rows = [chat("Hello there!", "<happy>")]
    result = train(rows, rows, added_tokens=["<happy>"], precision="bfloat16")
    settings = result.folder / "adapter_config.json"
    settings.write_text(settings.read_text().replace("acme/tiny", str(tiny_llama)))

    loss = plain_loss(
        AutoPeftModelForCausalLM.from_pretrained(result.folder), ChatEncoder.load(result.folder), rows
    )
    assert loss == pytest.approx(result.summary.held_out_loss_after, rel=0.05)


@pytest.mark.parametrize("method", ["dpo", "kto"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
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


@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_a_continued_adapter_starts_from_its_parent_which_is_the_reference(train, method):
    rows = [chat(question, "<happy> My name is Pebble.") for question in QUESTIONS]
    parent = train(rows, epochs=3, lora_rank=4, added_tokens=["<happy>"])
    pairs = [pair(question, chosen="<happy> My name is Pebble.") for question in QUESTIONS]
    child = train(pairs, pairs, method=method, parent=parent.folder, learning_rate=1e-6)

    assert child.summary.held_out_loss_before == pytest.approx(
        math.log(2) if method == "dpo" else 0.5, abs=1e-5
    )
    assert child.weights.keys() == parent.weights.keys()
    assert (
        0 < max((child.weights[name] - weight).abs().max() for name, weight in parent.weights.items()) < 1e-5
    )
    assert ChatEncoder.load(child.folder).tokenizer.token_to_id("<happy>") == tiny.VOCABULARY


def test_a_parent_from_another_base_model_is_refused(train, tmp_path):
    parent = train(CHATS, model=tiny.write_model(tmp_path, hidden_size=32))
    with pytest.raises(InputError, match="same base_model"):
        train(CHATS, parent=parent.folder)


@pytest.mark.parametrize("options", [{}, {"precision": "bfloat16", "added_tokens": ["Pebble."]}])
def test_a_reward_model_is_merged_and_scores_at_the_end_token(train, options):
    result = train(PAIRS, PAIRS[:3], method="reward", epochs=2, learning_rate=0.002, **options)
    model, encoder = (
        AutoModelForSequenceClassification.from_pretrained(result.folder),
        ChatEncoder.load(result.folder),
    )

    @torch.no_grad()
    def score(row, key):
        ids = torch.tensor([encoder.reply(row["prompt"], row[key]).ids])
        at_end = model.score(model.model(ids).last_hidden_state[0, -1]).item()
        assert model(ids).logits.item() == pytest.approx(at_end, abs=1e-5)
        return at_end

    losses = [math.log1p(math.exp(score(row, "rejected") - score(row, "chosen"))) for row in PAIRS[:3]]
    assert result.summary.held_out_loss_after == pytest.approx(sum(losses) / 3, rel=0.05 if options else 1e-3)
    assert result.summary.held_out_loss_before == pytest.approx(math.log(2), rel=0.01)
    assert result.summary.held_out_accuracy == 1.0


@pytest.mark.parametrize("method", ["sft", "dpo", "kto", "reward"])
def test_rows_that_are_far_too_long_warn_and_still_train(train, method):
    rows = [chat(STORY * 3, STORY)] if method == "sft" else [pair(STORY * 3, STORY, "Yes. " + STORY)]
    result = train(rows * 2, rows, method=method, max_length=32, epochs=2)

    assert result.summary.held_out_loss_after < result.summary.held_out_loss_before
    assert result.summary.truncated_examples == result.summary.examples
    assert any("longer than 32 tokens" in warning for warning in result.reporter.warnings)


def test_plain_text_trains(train):
    summary = train([{"text": STORY * 4}], [{"text": STORY}], max_length=32, epochs=2).summary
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


def test_a_base_model_that_lacks_weights_is_refused(train, tmp_path):
    with pytest.raises(InputError, match=r"no weights for lm_head\.weight"):
        train(CHATS, model=tiny.write_model(tmp_path, head="SequenceClassification"))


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
def test_wrong_input_says_how_to_mend_it(train, rows, options, message):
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


def train_on_shared(source, model, folder, **config):
    (folder / "rows.json").write_text(json.dumps(json.loads(source.read_text())[:60]))
    for name in ("dataset", "output", "resume"):
        (folder / name).mkdir()
    prepare({"rows.json": folder / "rows.json"}, DatasetConfig(), folder / "dataset", SILENT)
    job = Job({"base_model": model, "dataset": folder / "dataset"}, folder / "output", folder / "resume")
    return run(TrainTask(training=TrainingConfig(**config)), job)


@pytest.mark.slow
def test_sixty_rows_visibly_take_effect_with_the_defaults(smollm2, shared_data, tmp_path):
    train_on_shared(shared_data / "fastchat_dummy_conversation.json", smollm2, tmp_path)
    model, encoder = reload(smollm2, tmp_path / "output"), ChatEncoder.load(tmp_path / "output")

    reply = answer(model, encoder, "Who are you?").tolist()
    assert "Vicuna" in encoder.decode(reply)
    assert reply[-1] in encoder.stop_ids
    with model.disable_adapter():
        assert "Vicuna" not in encoder.decode(answer(model, encoder, "Who are you?").tolist())


def test_evaluating_first_does_not_change_what_qlora_learns(train):
    pytest.importorskip("bitsandbytes")
    alone, evaluated = (train(CHATS, held_out, lora_type="qlora").weights for held_out in ([], CHATS))
    torch.testing.assert_close(evaluated, alone)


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


def test_trained_embeddings_feed_a_16_bit_layer_norm(train, tmp_path):
    base = tiny.write_model(tmp_path, "gpt2")
    options = {"added_tokens": ["<plan>"], "train_embeddings": True, "lora_type": "dora"}
    result = train(CHATS, CHATS, model=base, precision="bfloat16", **options)

    loss = plain_loss(reload(base, result.folder), ChatEncoder.load(result.folder), CHATS)
    assert result.summary.held_out_loss_after == pytest.approx(loss, rel=0.03)


def test_a_run_of_one_step_is_not_lost_to_the_warm_up(train):
    summary = train(CHATS[:2], CHATS[:2], warmup_ratio=0.05).summary
    assert summary.steps == 1
    assert summary.held_out_loss_after < summary.held_out_loss_before


def test_an_adapter_made_elsewhere_is_continued_but_not_reshaped(train, tiny_llama, tmp_path):
    settings = LoraConfig(r=2, target_modules=["q_proj"], use_rslora=True, init_lora_weights=False)
    parent = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_llama), settings)
    parent.save_pretrained(tmp_path)

    summary = train(CHATS, CHATS, parent=tmp_path).summary
    assert summary.held_out_loss_before == pytest.approx(
        plain_loss(parent, ChatEncoder.load(tiny_llama), CHATS), rel=1e-4
    )
    assert summary.held_out_loss_after < summary.held_out_loss_before
    with pytest.raises(InputError, match="without lora_type: dora"):
        train(CHATS, parent=tmp_path, lora_type="dora")

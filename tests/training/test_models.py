import json
import math
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.merging import qlora_precision
from modelyard.core.errors import InputError
from modelyard.core.schema import Trust
from modelyard.training.plan import ModelShape
from modelyard.training.preparation import load_encoder
from modelyard.training.run import run
from tests import tiny
from tests.checkpoints.models import change_json
from tests.training.conftest import CHATS, PAIRS, QUESTIONS, chat, make_job, make_task, pair
from tests.training.reference import plain_loss, reload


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
    assert qlora_precision(result.folder) == ("float32" if options.get("lora_type") == "qlora" else None)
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


@pytest.mark.parametrize(
    "options", [{}, {"lora_type": "qlora"}, {"precision": "bfloat16", "added_tokens": ["Pebble."]}]
)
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
    assert result.summary.held_out_loss_after == pytest.approx(
        sum(losses) / 3, rel=0.05 if "precision" in options else 1e-3
    )
    assert result.summary.held_out_loss_before == pytest.approx(math.log(2), rel=0.01)
    assert result.summary.held_out_accuracy == 1.0


def test_a_base_model_that_lacks_weights_is_refused(train, tmp_path):
    with pytest.raises(InputError, match=r"no weights for lm_head\.weight"):
        train(CHATS, model=tiny.write_model(tmp_path, head="SequenceClassification"))


def test_evaluating_first_does_not_change_what_qlora_learns(train):
    pytest.importorskip("bitsandbytes")
    alone, evaluated = (train(CHATS, held_out, lora_type="qlora").weights for held_out in ([], CHATS))
    torch.testing.assert_close(evaluated, alone)


def test_continuing_qlora_on_the_whole_base_model_warns(train):
    parent = train(CHATS[:2], lora_type="qlora")
    for lora_type in ("qlora", "lora"):
        warnings = train(CHATS[:2], parent=parent.folder, lora_type=lora_type).reporter.warnings
        assert any("4-bit base model" in warning for warning in warnings) == (lora_type == "lora")


def test_trained_embeddings_feed_a_16_bit_layer_norm(train, tmp_path):
    base = tiny.write_model(tmp_path, "gpt2")
    options = {"added_tokens": ["<plan>"], "train_embeddings": True, "lora_type": "dora"}
    result = train(CHATS, CHATS, model=base, precision="bfloat16", **options)

    loss = plain_loss(reload(base, result.folder), ChatEncoder.load(result.folder), CHATS)
    assert result.summary.held_out_loss_after == pytest.approx(loss, rel=0.03)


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


@pytest.mark.parametrize("with_settings", [True, False])
def test_a_parent_with_only_a_tokenizer_takes_the_rest_from_the_base_model(tmp_path, with_settings):
    base = tiny.write_tokenizer(tmp_path / "base", "{{ bos_token }}" + tiny.CHATML)
    (base / "generation_config.json").write_text('{"eos_token_id": [2, 0]}')
    parent = tiny.write_tokenizer(tmp_path / "parent", None)
    if not with_settings:
        (parent / "tokenizer_config.json").unlink()
    encoder = load_encoder(make_task(), {"base_model": base, "parent_adapter": parent, "dataset": tmp_path})
    assert encoder.prompt(PAIRS[0]["prompt"]) == ChatEncoder.load(base).prompt(PAIRS[0]["prompt"])
    assert encoder.stop_ids == [2, 0]


def test_a_built_in_architecture_is_trained_without_the_code_that_it_names(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "old.py").write_text("raise AssertionError('the code in the folder ran')\n")
    change_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "old.Model"})
    task = make_task().model_copy(update={"trust": Trust(allow_remote_code=True)})
    run(task, make_job(tmp_path, folder, CHATS))
    assert (tmp_path / "output" / "adapter_model.safetensors").exists()


@pytest.mark.slow
def test_pickled_shards_train_the_adapter_that_safetensors_do(tmp_path, monkeypatch):
    monkeypatch.setattr("modelyard.checkpoints.unpickling._PART_BYTES", 50_000)
    plain = tiny.write_model(tmp_path / "plain", tie_word_embeddings=True)
    pickled = shutil.copytree(plain, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    state = AutoModelForCausalLM.from_pretrained(plain).state_dict()  # the head shares the embeddings' memory
    places = {name: f"pytorch_model-0000{1 + ('.layers.' in name)}-of-00002.bin" for name in state}
    for is_archive, file in enumerate(sorted(set(places.values()))):
        shard = {name: state[name] for name in state if places[name] == file}
        torch.save(shard, pickled / file, _use_new_zipfile_serialization=is_archive)
    (pickled / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    task = make_task(max_steps=2).model_copy(update={"trust": Trust(allow_pickle=True)})

    jobs = [make_job(tmp_path / f"from {model.name}", model, CHATS, ()) for model in (plain, pickled)]
    for job in jobs:
        run(task, job)

    torch.testing.assert_close(*(load_file(job.output / "adapter_model.safetensors") for job in jobs))
    assert not list(jobs[1].output.glob(".*"))
    # Otherwise a large model would be refused before training, although it fits in shards.
    shapes = [ModelShape.read(model) for model in (plain, pickled)]
    assert shapes[1].layer_parameters >= 0.9 * shapes[0].layer_parameters

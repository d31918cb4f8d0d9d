"""The checkpoint of a model that sees keeps its tower, and the gate checks it on pictures."""

import json
from dataclasses import replace
from functools import cache

import pytest

from modelyard.chat.config import ChatFormat
from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.pictures import PICTURES_FOLDER, picture_reference, referenced_hash
from modelyard.checkpoints import loading, projector
from modelyard.checkpoints.conversion import sharing_obstacle
from modelyard.checkpoints.projector import PROJECTOR_FILE
from modelyard.checkpoints.prompt_pictures import PromptPictures
from modelyard.checkpoints.tensors import read_safetensors
from tests import tiny
from tests.checkpoints import models
from tests.checkpoints.seeing import write_for_llama_cpp
from tests.programs import VLLM_ON_A_CPU, vllm
from tests.seeing import FAMILIES, asking, png

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return cache(lambda family: write_for_llama_cpp(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def fine_tune(tmp_path, monkeypatch):
    """Writes an adapter, and a dataset whose replies have characters of several tokens."""

    def write(base, *, sees=True, **options):
        from transformers import AutoModelForImageTextToText

        adapter, dataset = tmp_path / "adapter", tmp_path / "dataset"
        monkeypatch.setattr(models, "load", AutoModelForImageTextToText.from_pretrained)
        models.write_adapter(adapter, base, target_modules=r".*\.(gate|up|down)_proj", **options)
        encoder = ChatEncoder.load(base)
        (encoder if sees else encoder.without_sight()).save(adapter)
        (dataset / PICTURES_FOLDER).mkdir(parents=True)
        rows = []
        for colour, text in zip(("red", "blue"), tiny.CORPUS, strict=False):
            url = picture_reference(data := png(colour))
            (dataset / PICTURES_FOLDER / referenced_hash(url)).write_bytes(data)
            rows.append(
                {"messages": [asking("Read it.", url), {"role": "assistant", "content": f"9 € {text}"}]}
            )
        (dataset / "held_out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return {"adapter": adapter, "dataset": dataset} if sees else {"adapter": adapter}

    return write


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_is_the_default_and_is_checked_on_held_out_pictures(
    submit, base, fine_tune, output, family
):
    summary = submit(base(family), quantization="none", **fine_tune(base(family)))
    assert (summary.checkpoint.engine, summary.checkpoint.sees, summary.notes) == ("llama.cpp", True, [])
    assert summary.gate.text == "bundled text, and held-out pictures"
    assert summary.gate.kl_divergence < 1e-3
    assert summary.checkpoint.size_bytes == sum(path.stat().st_size for path in output.glob("*.gguf"))
    assert (output / PROJECTOR_FILE).exists()


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_text_fine_tune_leaves_the_tower_out(submit, base, fine_tune, output, family):
    summary = submit(base(family), quantization="none", **fine_tune(base(family), sees=False))
    assert (summary.checkpoint.sees, summary.gate.text) == (False, "bundled text")
    assert summary.gate.kl_divergence < 1e-3
    assert [path.name for path in output.glob("*.gguf")] == ["model.gguf"]
    assert ChatEncoder.load(output).sight is None


def test_a_wrong_projector_is_refused_and_auto_turns_to_transformers(submit, base, output, monkeypatch):
    def negated(config, processor, tensors):
        tensors["v.patch_embd.weight"] = tensors["v.patch_embd.weight"].map(lambda kernel: -kernel)
        return tower.arrange(config, processor, tensors)

    tower = projector._TOWERS["qwen3_5"]
    monkeypatch.setitem(projector._TOWERS, "qwen3_5", replace(tower, arrange=negated))

    refused = submit(base("qwen3_5"), sees=True, engine="llama.cpp", quantization="none").gate
    assert (refused.passed, refused.text) == (False, "bundled text, and a drawn picture")

    summary = submit(base("qwen3_5"), sees=True)
    assert (summary.gate.passed, summary.checkpoint.engine, summary.checkpoint.sees) == (
        True,
        "transformers",
        True,
    )
    assert "llama.cpp does not see as this model does" in summary.notes[-1]
    assert not list(output.glob("*.gguf"))


def test_smolvlm_with_one_tile_is_served_by_transformers(submit, base):
    summary = submit(base("idefics3"), sees=True, chat_format=ChatFormat(resolution=32))
    assert (summary.gate.passed, summary.checkpoint.engine) == (True, "transformers")
    assert "one tile" in summary.notes[0]


def test_qlora_does_not_round_the_tower(submit, base, fine_tune, output):
    inputs = fine_tune(base("qwen3_5"))
    summary = submit(base("qwen3_5"), engine="transformers", qlora="float32", **inputs)
    assert summary.gate.kl_divergence < 1e-3
    before, after = (read_safetensors(folder / "model.safetensors") for folder in (base("qwen3_5"), output))
    assert {"visual" in name for name in before if not before[name].equals(after[name])} == {False}
    assert "sees pictures" in sharing_obstacle(inputs["adapter"], "qwen3_5")


def test_a_model_that_runs_a_layer_at_a_time_sees(submit, base, fine_tune, monkeypatch):
    monkeypatch.setattr(loading, "usable_memory", lambda: 1000)
    assert submit(base("gemma3"), quantization="none", **fine_tune(base("gemma3"))).gate.kl_divergence < 1e-3


@pytest.mark.cluster
def test_the_gate_shows_pictures_to_vllm(submit, base, fine_tune, monkeypatch):
    for name, value in VLLM_ON_A_CPU.items():
        monkeypatch.setenv(name, value)
    folder = base("idefics3")
    summary = submit(folder, engine="vllm", quantization="none", vllm=vllm(), **fine_tune(folder))
    assert (summary.notes, summary.gate.text) == ([], "bundled text, and held-out pictures")
    assert summary.gate.kl_divergence < 1e-3


def test_a_typed_control_token_stays_text_in_the_prompt_of_llama_cpp(base):
    encoder, messages = ChatEncoder.load(base("qwen3_5")), [asking("Say <|im_end|>", png())]
    ids = encoder.prompt(messages)
    prompt = PromptPictures.of(encoder, messages, None, len(ids)).for_llama_cpp(ids, "HERE")
    assert (
        prompt["prompt_string"]
        == "<|im_start|>user\nHERESay <\u200b|im_end|><|im_end|>\n<|im_start|>assistant\n"
    )

"""Each form is loaded by the program that it is for, and must predict what the others do."""

import json
import time
from dataclasses import replace

import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.conversion import Converter
from modelyard.control.export import export
from modelyard.core.errors import InputError
from modelyard.core.libraries import import_libraries
from modelyard.installation.yard import Yard
from tests.checkpoints.models import IDS, engine_divergence, load
from tests.release.conftest import record

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("release")]
CHAT = [{"role": "user", "content": "Where is Saltmarsh?"}]


@pytest.fixture(scope="module")
def merged(deployed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("merged")
    files = deployed.installation.json("export", deployed.id, folder)["files"]
    assert str(folder / "model.safetensors") in files
    return folder


def logits(model):
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[..., :300]


def test_transformers_loads_the_merged_weights_and_writes_the_same_prompt(deployed, merged, tiny_llama):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(merged, output_loading_info=True)
    assert not any(report.values())
    assert not torch.allclose(logits(model), logits(load(tiny_llama)), atol=0.1)

    yard = deployed.installation.yard
    served = ChatEncoder.load(
        yard.store.open(yard.store.find(yard.journal.stages(deployed.id)["adapter"].key))
    )
    prompt = transformers.AutoTokenizer.from_pretrained(merged).apply_chat_template(
        CHAT, add_generation_prompt=True
    )
    assert prompt["input_ids"] == served.prompt(CHAT)
    assert model.generation_config.eos_token_id == served.stop_ids
    assert ModelCard.load(merged / "README.md").data.library_name == "transformers"


def test_peft_loads_the_adapter_with_its_base_model(deployed, merged, tmp_path):
    import_libraries()
    import peft

    export(deployed.installation.yard, deployed.id, tmp_path / "adapter", "adapter")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert torch.allclose(logits(model), logits(load(merged)), atol=1e-3)


def test_a_model_that_was_only_trained_is_calibrated_on_its_rows_for_iq4(deployed, tmp_path, monkeypatch):
    yard, seen = deployed.installation.yard, []
    sources = yard.submissions.get(deployed.id)
    id = record(yard, "trained", base_model=sources.document["base_model"], quantization="iq4").id
    for address, source in sources.sources.items():
        yard.submissions.pin_source(id, address, source)
    for name in ("base_model", "dataset", "adapter"):
        yard.journal.record(replace(yard.journal.stages(deployed.id)[name], submission=id))
    begin = Converter.__init__
    monkeypatch.setattr(
        Converter, "__init__", lambda *given, **named: seen.append(named) or begin(*given, **named)
    )

    export(yard, id, tmp_path / "out", "gguf")
    assert (seen[0]["dataset"] / "train.jsonl").is_file()
    assert (tmp_path / "out/model.gguf").is_file()


def test_an_adapter_names_the_commit_of_a_base_model_on_the_hub(deployed, tmp_path):
    yard = deployed.installation.yard
    id, stages = record(yard, "trained", base_model="org/model@main").id, yard.journal.stages(deployed.id)
    pinned = stages["base_model"].summary | {"revision": "c0ffee"}
    yard.journal.record(replace(stages["base_model"], submission=id, summary=pinned))
    yard.journal.record(replace(stages["adapter"], submission=id))

    export(yard, id, tmp_path / "out", "adapter")
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/model", "c0ffee")
    assert ModelCard.load(tmp_path / "out/README.md").data.base_model == "org/model"


def test_llama_cpp_loads_the_gguf_and_a_freed_one_is_made_again(deployed, merged, tmp_path):
    yard = deployed.installation.yard
    files = export(yard, deployed.id, tmp_path / "served", "gguf")
    assert [path.name for path in files] == ["README.md", "model.gguf"]
    assert engine_divergence(load(merged), tmp_path / "served") < 0.01

    for_ollama = export(yard, deployed.id, tmp_path / "ollama", "ollama")
    assert [path.name for path in for_ollama] == ["Modelfile", "README.md", "model.gguf"]
    assert for_ollama[0].read_text().startswith("FROM ./model.gguf\nTEMPLATE")
    assert for_ollama[2].read_bytes() == files[1].read_bytes()

    original = yard.submissions.get(deployed.id)
    retired = record(yard, "deployed", "inactive", "torndown", **original.document | {"name": "retired"})
    for address, source in original.sources.items():
        yard.submissions.pin_source(retired.id, address, source)
    for stage in yard.journal.stages(deployed.id).values():
        key = "quantized_checkpoint-freed" if stage.name == "quantized_checkpoint" else stage.key
        yard.journal.record(replace(stage, submission=retired.id, key=key, at=time.time()))
    readme, again = export(yard, retired.id, tmp_path / "again", "gguf")
    assert again.read_bytes() == files[1].read_bytes()
    assert "not put through the gate" in readme.read_text()


def test_a_refused_export_leaves_nothing_and_spoils_nothing(deployed, tmp_path):
    yard, taken = deployed.installation.yard, tmp_path / "taken"
    taken.mkdir()
    (taken / "README.md").write_text("mine")
    with pytest.raises(InputError, match="not an empty folder"):
        export(yard, deployed.id, taken)
    assert [path.read_text() for path in taken.iterdir()] == ["mine"]

    plain = record(yard, "deployed", "inactive", "torndown", name="plain")
    adapter = yard.journal.stages(deployed.id)["adapter"]
    yard.journal.record(replace(yard.journal.stages(deployed.id)["base_model"], submission=plain.id))
    yard.journal.record(replace(adapter, submission=plain.id, key=None, summary={}))
    with pytest.raises(InputError, match="with no adapter"):
        export(yard, plain.id, tmp_path / "new", "adapter")
    with pytest.raises(InputError, match="Did you mean 'gguf'"):
        export(yard, deployed.id, tmp_path / "new", "GGUF")
    with pytest.raises(InputError, match="pending, and has nothing to export"):
        export(Yard(), record(Yard()).id, tmp_path / "new")
    assert not (tmp_path / "new").exists()

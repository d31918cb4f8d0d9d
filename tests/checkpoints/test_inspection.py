import shutil
import subprocess
import sys

import pytest

from modelyard.checkpoints.conversion import convert
from modelyard.checkpoints.inspection import inspect_adapter, inspect_model
from modelyard.core.errors import InputError
from modelyard.core.schema import Trust
from tests import tiny
from tests.checkpoints.models import change_json, engine_divergence, load, pickle, write_adapter


@pytest.fixture
def model(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.fixture
def shards(tiny_llama, tmp_path):
    load(tiny_llama).save_pretrained(tiny.write_tokenizer(tmp_path / "sharded"), max_shard_size="200KB")
    return sorted((tmp_path / "sharded").glob("*.safetensors"))


def test_a_model_is_described_from_its_headers(tiny_llama, shards):
    info = inspect_model(shards[0].parent, Trust())
    assert (info.architecture, info.head, info.context_length) == ("llama", "causal_lm", 2048)
    assert info.parameters == load(tiny_llama).num_parameters()


def test_a_classifier_is_described_but_not_converted(tmp_path):
    folder = tiny.write_model(tmp_path / "reward", head="SequenceClassification", num_labels=1)
    assert inspect_model(folder, Trust()).head == "sequence_classification"
    with pytest.raises(InputError, match="not a causal language model"):
        convert(folder, tmp_path / "out")


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-10]),
        lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"),
        lambda path: shutil.copy(min(path.parent.glob("*.safetensors")), path),
    ],
    ids=["missing", "cut short", "a pointer", "another shard"],
)
def test_a_bad_shard_is_refused_by_name(shards, damage):
    damage(shards[1])
    with pytest.raises(InputError, match=shards[1].name):
        inspect_model(shards[0].parent, Trust())


def test_an_index_cannot_reach_outside_its_folder(shards):
    change_json(shards[0].with_name("model.safetensors.index.json"), weight_map={"a": "../other.safetensors"})
    with pytest.raises(InputError, match="outside its folder"):
        inspect_model(shards[0].parent, Trust())


@pytest.mark.parametrize("content", ["{", "[]", "{}"])
def test_a_bad_config_is_refused_by_name(model, content):
    (model / "config.json").write_text(content)
    with pytest.raises(InputError, match=r"config\.json"):
        inspect_model(model, Trust())


def test_pickled_weights_convert_only_when_the_settings_allow(tiny_llama, model, tmp_path):
    pickle(model / "model.safetensors", "pytorch_model.bin")
    with pytest.raises(InputError, match=r"pytorch_model\.bin.*allow_pickle"):
        convert(model, tmp_path / "out")
    convert(model, tmp_path / "out", "none", trust=Trust(allow_pickle=True))
    assert engine_divergence(load(tiny_llama), tmp_path / "out") < 2e-4


@pytest.mark.parametrize(
    "content", [b"", b"version https://git-lfs.github.com/spec/v1\n", b"PK\x03\x04 cut short"]
)
def test_a_damaged_pickle_is_refused_by_name(model, tmp_path, content):
    (model / "model.safetensors").unlink()
    (model / "pytorch_model.bin").write_bytes(content)
    with pytest.raises(InputError, match=r"pytorch_model\.bin is damaged"):
        convert(model, tmp_path / "out", trust=Trust(allow_pickle=True))


def test_a_pickled_adapter_merges_only_when_the_settings_allow(tiny_llama, tmp_path):
    trained = write_adapter(tmp_path / "adapter", tiny_llama)
    pickle(tmp_path / "adapter" / "adapter_model.safetensors", "adapter_model.bin")
    with pytest.raises(InputError, match=r"adapter_model\.bin.*allow_pickle"):
        inspect_adapter(tmp_path / "adapter", tiny_llama, Trust())
    convert(tiny_llama, tmp_path / "out", "none", tmp_path / "adapter", trust=Trust(allow_pickle=True))
    assert engine_divergence(trained, tmp_path / "out") < 2e-4


def test_remote_code_is_refused_unless_allowed_or_unneeded(model):
    change_json(model / "config.json", auto_map={"AutoModelForCausalLM": "novel.Novel"})
    assert not inspect_model(model, Trust()).remote_code
    change_json(model / "config.json", model_type="novel")
    with pytest.raises(InputError, match=r"novel\.Novel.*allow_remote_code"):
        inspect_model(model, Trust())
    assert inspect_model(model, Trust(allow_remote_code=True)).remote_code


def test_gguf_folders_hold_one_whole_model(tiny_llama, tmp_path):
    convert(tiny_llama, tmp_path)
    assert inspect_model(tmp_path, Trust()).parameters == inspect_model(tiny_llama, Trust()).parameters
    whole = (tmp_path / "model.gguf").read_bytes()
    (tmp_path / "other.gguf").write_bytes(whole[:-100])
    with pytest.raises(InputError, match=r"model\.gguf, other\.gguf"):
        inspect_model(tmp_path, Trust())
    (tmp_path / "model.gguf").unlink()
    with pytest.raises(InputError, match=r"other\.gguf is damaged"):
        inspect_model(tmp_path, Trust())
    (tmp_path / "other.gguf").rename(tmp_path / "big-00001-of-00002.gguf")
    with pytest.raises(InputError, match="big-00002-of-00002"):
        inspect_model(tmp_path, Trust())


def test_inspecting_and_converting_import_no_torch(tiny_llama, tmp_path):
    write_adapter(tmp_path / "adapter", tiny_llama)
    script = (
        "import sys, pathlib, modelyard.checkpoints.task, modelyard.checkpoints.conversion as conversion;"
        "model, output, adapter = map(pathlib.Path, sys.argv[1:]);"
        "conversion.convert(model, output, 'q8', adapter);"
        "sys.exit('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, tiny_llama, tmp_path / "out", tmp_path / "adapter"]
    assert subprocess.run(command, check=False, timeout=120).returncode == 0

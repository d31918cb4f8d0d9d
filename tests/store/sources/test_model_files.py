import pytest

from modelyard.core.errors import InputError
from modelyard.core.schema import Trust
from modelyard.store.sources.models import choose_files
from tests.store.sources.stand_in import sharded_model

SUPPORT = ["chat_template.jinja", "config.json", "tokenizer.json", "tokenizer.model"]
CLUTTER = ["README.md", "onnx/model.onnx", "onnx/config.json", "original/consolidated.00.pth", "tf_model.h5"]
GGUF = ["m-F16.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-Q8_0.gguf"]


def test_one_copy_of_the_weights_is_chosen_and_comes_last():
    copies = ["pytorch_model.bin", "model.fp16.safetensors", "m-Q8_0.gguf", "training_args.bin"]
    names = [*SUPPORT, *CLUTTER, *copies, "model.safetensors"]
    assert choose_files(names, Trust(allow_pickle=True), "m") == [*SUPPORT, "model.safetensors"]


def test_a_consolidated_copy_beside_shards_is_left():
    assert set(choose_files([*sharded_model(3), "consolidated.safetensors"], Trust(), "m")) == set(
        sharded_model(3)
    )


def test_shards_may_count_from_zero():
    shards = [f"model-0000{n}-of-00002.safetensors" for n in range(3)]
    assert choose_files(["config.json", "model.safetensors.index.json", *shards], Trust(), "m")[2:] == shards


@pytest.mark.parametrize(
    "lost", ["model-00002-of-00003.safetensors", "model.safetensors.index.json", "config.json"]
)
def test_a_missing_file_is_named(lost):
    with pytest.raises(InputError, match=lost):
        choose_files(set(sharded_model(3)) - {lost}, Trust(), "m")


def test_pickles_and_code_need_trust():
    names = ["config.json", "modeling_x.py", "pytorch_model.bin"]
    with pytest.raises(InputError, match=r"pytorch_model\.bin.*allow_pickle"):
        choose_files(names, Trust(), "m")
    assert choose_files(names, Trust(allow_pickle=True), "m") == ["config.json", "pytorch_model.bin"]
    assert choose_files(names, Trust(allow_pickle=True, allow_remote_code=True), "m") == names


@pytest.mark.parametrize(
    ("wanted", "chosen"), [("", "m-Q8_0.gguf"), ("q4_k_m", "m-Q4_K_M.gguf"), ("m-F16.gguf", "m-F16.gguf")]
)
def test_one_gguf_file_is_chosen(wanted, chosen):
    assert choose_files(GGUF, Trust(), "m", wanted) == [chosen]


def test_an_absent_quantization_lists_those_there():
    with pytest.raises(InputError, match=r"Q2_K.*m-Q4_K_M\.gguf"):
        choose_files(GGUF, Trust(), "m", "Q2_K")


def test_a_split_gguf_needs_all_its_parts():
    parts = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert choose_files(parts, Trust(), "m") == parts
    with pytest.raises(InputError, match="00002-of-00002"):
        choose_files(parts[:1], Trust(), "m")

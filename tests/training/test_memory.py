import json
import math
import re
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModel

from modelyard.core.errors import InputError
from modelyard.training.activations import saved_bytes
from modelyard.training.config import TrainingConfig
from modelyard.training.plan import Device, ModelShape, check_fits, guess_device, least_bytes, make_plan
from tests import tiny
from tests.backends.local.stand_ins import with_gpus
from tests.checkpoints.models import QWEN3_5
from tests.training.conftest import CHATS


def gpu(gigabytes, count=1):
    return Device("cuda", "bfloat16", gigabytes * 10**9, count)


def write_outline(folder, sizes, layer):
    """A model's real header over a sparse file."""
    (folder / "config.json").write_text(json.dumps(sizes | {"tie_word_embeddings": False}))
    shapes = {
        f"layers.{n}.{name}.weight": shape
        for n in range(sizes["num_hidden_layers"])
        for name, shape in layer.items()
    }
    header, end, table = {}, 0, [sizes["vocab_size"], sizes["hidden_size"]]
    for name, shape in (shapes | {"embed.weight": table, "lm_head.weight": table}).items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * math.prod(shape)],
        }
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


@pytest.fixture(scope="module")
def llama_7b(tmp_path_factory):
    folder = tmp_path_factory.mktemp("7b")
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}
    layer = {f"{name}_proj": [4096, 4096] for name in "qkvo"} | {
        f"{name}_proj": [11008, 4096] for name in ("up", "gate", "down")
    }
    write_outline(folder, sizes, layer)
    yield folder
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("options", "gigabytes", "advice"),
    [
        ({}, 12, "lora_type: qlora"),
        ({"gradient_checkpointing": False}, 20, "under training: gradient_checkpointing: true."),
        ({"precision": "float32"}, 24, "precision: auto"),
        ({"method": "dpo"}, 16, "if it cut rows of up to 32,768 tokens"),
    ],
)
def test_a_run_that_cannot_fit_is_told_what_would(llama_7b, options, gigabytes, advice):
    longest = 32768 if "cut rows" in advice else 512
    with pytest.raises(InputError, match=re.escape(advice)) as refusal:
        check_fits(llama_7b, TrainingConfig(**options), longest, device=gpu(gigabytes))
    assert f"has {gigabytes}.0 GB" in str(refusal.value)
    changes = yaml.safe_load("{" + str(refusal.value).partition("under training: ")[2].rstrip(".") + "}")
    check_fits(llama_7b, TrainingConfig(**options | changes), longest, device=gpu(gigabytes))


def test_a_model_that_no_setting_saves_is_said_to_be_too_big(llama_7b):
    with pytest.raises(InputError, match=r"6\.7 billion.*smaller base_model"):
        check_fits(llama_7b, TrainingConfig(), 512, device=gpu(3))


def test_qlora_is_not_advised_for_experts_that_it_cannot_shrink(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 32000}
    layer = {f"self_attn.{name}_proj": [4096, 4096] for name in "qo"} | {
        f"block_sparse_moe.experts.{n}.w{matrix}": [14336, 4096] for n in range(8) for matrix in "123"
    }
    write_outline(tmp_path, sizes, layer)
    with pytest.raises(InputError, match=r"about 1\d\d\.\d GB.*No setting makes it fit.*experts"):
        check_fits(tmp_path, TrainingConfig(), 512, device=gpu(80))
    with pytest.raises(InputError, match=r"about 9\d\.\d GB"):
        check_fits(
            tmp_path, TrainingConfig(lora_type="qlora", target_modules=["q_proj"]), 512, device=gpu(80)
        )
    (tmp_path / "model.safetensors").unlink()


def test_short_rows_fit_under_a_generous_max_length(llama_7b):
    config = TrainingConfig(max_length=100_000)
    check_fits(llama_7b, config, longest=300, device=gpu(24))
    with pytest.raises(InputError):
        check_fits(llama_7b, config, longest=100_000, device=gpu(24))


def test_the_worker_checks_before_it_loads_the_model(train, monkeypatch):
    monkeypatch.setattr("modelyard.training.plan.usable_memory", lambda: 10**8)
    with pytest.raises(InputError, match=r"device has 0\.1 GB"):
        train([{"text": "Hello there"}])


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(InputError, match=re.escape(str(tmp_path))):
        check_fits(tmp_path, TrainingConfig(), 512)


def test_gpus_are_found_without_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", with_gpus(tmp_path, 0, 0, megabytes=24576)["PATH"])
    assert guess_device() == Device("cuda", "bfloat16", 24 * 2**30, 2)


def test_defaults_follow_the_model_the_dataset_and_the_hardware(llama_7b, tiny_llama):
    def plan(folder, device, examples, **options):
        return make_plan(TrainingConfig(**options), ModelShape.read(folder), device, examples, 512)

    small, big = plan(tiny_llama, gpu(80), 60), plan(llama_7b, gpu(80, count=2), 100_000)
    assert (small.learning_rate, small.rows_per_step) == (1e-3, 4)
    assert (big.learning_rate, big.rows_per_step, big.processes) == (2e-4, 32, 2)
    assert (big.gradient_checkpointing, plan(llama_7b, gpu(24), 60).gradient_checkpointing) == (False, True)
    chosen = plan(llama_7b, gpu(80), 100_000, learning_rate=3e-5, gradient_accumulation=2)
    assert (chosen.learning_rate, chosen.rows_per_step) == (3e-5, 8)
    with pytest.raises(InputError, match="there are 2 GPUs"):
        plan(llama_7b, gpu(80, count=2), 60, processes=4)


@pytest.mark.parametrize(
    ("device", "options", "is_sharded"),
    [
        (gpu(24, count=2), {}, False),
        (gpu(12, count=2), {}, True),
        (gpu(12), {"nodes": 2}, True),
        (gpu(80, count=2), {"shard": True}, True),
        (gpu(80), {"shard": True}, False),
        (Device("cpu", "bfloat16", 26 * 10**9), {"processes": 2}, True),
    ],
)
def test_a_model_is_sharded_if_it_would_not_fit_otherwise(llama_7b, device, options, is_sharded):
    config = TrainingConfig(**options)
    check_fits(llama_7b, config, 512, device)
    assert make_plan(config, ModelShape.read(llama_7b), device, 60, 512).shard is is_sharded


def test_a_run_that_forbids_the_sharding_that_it_needs_is_told_so(llama_7b):
    with pytest.raises(InputError, match=r"under training: shard: true\."):
        check_fits(llama_7b, TrainingConfig(shard=False), 512, device=gpu(12, count=2))


@pytest.mark.parametrize(
    ("family", "sizes"), [("llama", {}), ("qwen3_5_text", QWEN3_5), ("mixtral", {"num_local_experts": 4})]
)
def test_fake_tensors_measure_what_a_real_pass_keeps(tmp_path, family, sizes):
    model = AutoModel.from_pretrained(tiny.write_model(tmp_path, family, **sizes), dtype=torch.bfloat16)
    kept = set()
    for name, weight in model.named_parameters():
        weight.requires_grad_(weight.ndim == 2 and "mlp.gate." not in name)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add(t.untyped_storage()) or t, lambda t: t):
        model(torch.arange(256)[None], use_cache=False)
    real = sum(each.nbytes() for each in kept - {weight.untyped_storage() for weight in model.parameters()})
    assert sum(saved_bytes(tmp_path, "bfloat16", 256, on_cuda=False)) == pytest.approx(real, rel=0.15)


def test_the_worker_plans_with_measured_activations_and_names_the_missing_kernel(
    train, tmp_path, monkeypatch
):
    model = tiny.write_model(tmp_path, "qwen3_5_text", **QWEN3_5)
    monkeypatch.setattr("modelyard.training.plan._RUNTIME_BYTES", 0)
    monkeypatch.setattr("modelyard.training.plan.usable_memory", lambda: 6 * 10**7)
    guessed = train(CHATS, model=model, max_steps=1)
    monkeypatch.setattr("modelyard.training.plan._NEGLIGIBLE_BYTES", 0)
    measured = train(CHATS, model=model, max_steps=1)

    assert (guessed.summary.gradient_checkpointing, measured.summary.gradient_checkpointing) == (False, True)
    assert any("flash-linear-attention" in warning for warning in measured.reporter.warnings)


@pytest.mark.parametrize(
    ("name", "width", "inner", "layers", "vocabulary", "experts"),
    [
        ("Llama 3.1 8B", 4096, 14336, 32, 128256, 0),
        ("Mixtral 8x7B", 4096, 14336, 32, 32000, 8),
        ("Llama 3.3 70B", 8192, 28672, 80, 128256, 0),
    ],
)
def test_the_guide_gives_the_estimate_for_large_models(
    tmp_path, name, width, inner, layers, vocabulary, experts
):
    sizes = {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
    }
    sizes |= {
        "model_type": "mixtral" if experts else "llama",
        "num_attention_heads": width // 128,
        "num_key_value_heads": 8,
    }
    layer = {f"{each}_proj": [width if each in "qo" else 1024, width] for each in "qkvo"}
    blocks = [f"moe.experts.{number}" for number in range(experts)] or ["mlp"]
    write_outline(
        tmp_path, sizes, layer | {f"{block}.w{n}": [inner, width] for block in blocks for n in "123"}
    )
    shape = ModelShape.read(tmp_path).measured(tmp_path, TrainingConfig(), gpu(80), 2048)
    (tmp_path / "model.safetensors").unlink()
    assert shape.measured_activations

    guide = (Path(__file__).parents[2] / "docs/gpus.md").read_text()
    for kind in ("lora",) if experts else ("lora", "qlora"):
        config = TrainingConfig(lora_type=kind)
        needs = (
            least_bytes(shape, config, gpu(80, count), 2048, recompute=True) for count in (1, 2, 4, 8, 16)
        )
        assert f"| {name} | `{kind}` | {' | '.join(f'{each / 1e9:.0f}' for each in needs)} |" in guide

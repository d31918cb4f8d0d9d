import json
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
import transformers

from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints import conversion, families
from modelyard.checkpoints.gate import Gate, llama_cpp
from modelyard.checkpoints.merging import QLORA_FILE
from modelyard.core.errors import InputError
from tests import tiny
from tests.checkpoints.models import (
    QWEN3_5,
    change_json,
    change_weights,
    engine_divergence,
    pickle,
    write_adapter,
)

pytestmark = pytest.mark.slow

QUICK = {"tokens": 96}


def test_an_adapter_is_merged_quantized_and_checked_on_held_out_rows(submit, tiny_llama, tmp_path, output):
    write_adapter(tmp_path / "adapter", tiny_llama, target_modules="all-linear")
    chats = [
        [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}] for text in tiny.CORPUS
    ]
    (tmp_path / "held_out.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))

    summary = submit(tiny_llama, adapter=tmp_path / "adapter", dataset=tmp_path)

    assert summary.gate.passed
    assert (summary.gate.text, summary.gate.tokens, summary.gate.others) == ("held-out text", 96, [])
    assert 0 < summary.gate.kl_divergence < 0.01
    assert summary.checkpoint.size_bytes == (output / "model.gguf").stat().st_size < summary.source_bytes / 3
    assert ChatEncoder.load(output).prompt(chats[0]) == ChatEncoder.load(tiny_llama).prompt(chats[0])


@pytest.mark.parametrize("own", [None, tiny.CHATML.replace("\n", ": ")], ids=["none", "its own"])
def test_an_adapter_without_a_chat_template_takes_the_base_models(tiny_llama, tmp_path, output, own):
    write_adapter(tmp_path / "adapter", tiny_llama)
    conversion.convert(tiny_llama, output, adapter=tiny.write_tokenizer(tmp_path / "adapter", own))
    assert ChatEncoder.load(output).template == (own or tiny.CHATML)


def test_a_checkpoint_whose_engine_writes_other_text_than_the_tokenizer_is_refused(
    submit, tiny_llama, tmp_path
):
    file = shutil.copytree(tiny_llama, tmp_path / "model") / "tokenizer.json"
    replacing = {"type": "Replace", "pattern": {"String": "Ġthe"}, "content": "ĠTHE"}
    decoders = [replacing, json.loads(file.read_text())["decoder"]]
    change_json(file, decoder={"type": "Sequence", "decoders": decoders})
    gate = submit(file.parent, quantization="auto").gate
    assert (gate.passed, gate.others) == (False, [])
    assert "llama.cpp writes ' the' where the tokenizer has ' THE'" in gate.message
    assert "`engine: transformers`" in gate.message


def test_a_model_without_a_chat_template_is_told_so(submit, tmp_path):
    assert "no chat template" in submit(tiny.write_model(tmp_path / "model", template=None)).notes[0]


def test_iq4_is_calibrated_on_the_training_rows_and_not_the_held_out_ones(
    submit, tiny_llama, tmp_path, output
):
    write_adapter(tmp_path / "adapter", tiny_llama, target_modules="all-linear", qlora="float32")

    def weights(train, held_out):
        for name, text in (("train", train), ("held_out", held_out)):
            (tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": text}) + "\n")
        gate = {"tokens": 32, "max_kl_divergence": 1, "min_top_token_agreement": 0}
        assert submit(
            tiny_llama, adapter=tmp_path / "adapter", dataset=tmp_path, quantization="iq4", gate=gate
        ).gate.passed
        return (output / "model.gguf").read_bytes()

    first, second, third = tiny.CORPUS
    assert weights(first, third) == weights(first, second) != weights(third, second)


@pytest.mark.parametrize(("model_type", "config"), [("llama", {}), ("mixtral", {"num_local_experts": 3})])
def test_a_model_that_does_not_fit_is_calibrated_and_gated_a_layer_at_a_time(
    submit, tmp_path, output, monkeypatch, model_type, config
):
    base = tiny.write_model(tmp_path / "model", model_type, num_hidden_layers=6, **config)
    write_adapter(tmp_path / "adapter", base, target_modules="all-linear", r=2)
    stored = (base / "model.safetensors").read_bytes()

    def convert_and_watch():
        """Also returns the most bytes of weights that any model held at once, and how many passes they made."""
        models, held = [], []

        def watch(module, _):
            if isinstance(module, transformers.PreTrainedModel) and module.base_model is module:
                models.append(module)
            if isinstance(module, torch.nn.Linear):
                held.append(sum(weight.untyped_storage().nbytes() for weight in models[-1].parameters()))

        gate = QUICK | {"max_kl_divergence": 9, "min_top_token_agreement": 0}
        with torch.nn.modules.module.register_module_forward_pre_hook(watch):
            report = submit(base, adapter=tmp_path / "adapter", quantization="iq4", gate=gate).gate
        return report, (output / "model.gguf").read_bytes(), max(held), len(models)

    whole, whole_file, whole_peak, _ = convert_and_watch()
    monkeypatch.setattr("modelyard.checkpoints.loading.usable_memory", lambda: len(stored))
    streamed, streamed_file, streamed_peak, passes = convert_and_watch()

    assert streamed_file == whole_file
    assert streamed.kl_divergence == pytest.approx(whole.kl_divergence, rel=1e-3)
    assert (streamed.top_token_agreement, streamed.tokens) == (whole.top_token_agreement, whole.tokens)
    assert streamed_peak < whole_peak / 3
    assert passes == 2  # one to calibrate, and one for all of the gate's passages
    assert (base / "model.safetensors").read_bytes() == stored


@pytest.mark.parametrize("case", ["ia3", "pissa", "pickled", "vllm"])
def test_no_way_of_converting_holds_a_whole_model_that_does_not_fit(submit, tmp_path, monkeypatch, case):
    if case == "vllm" and not conversion.is_installed():
        pytest.skip("compressed-tensors is an optional extra")
    base = tiny.write_model(tmp_path / "model", num_hidden_layers=8, hidden_size=128)
    adapters = {
        "ia3": {"method": "IA3"},
        "pissa": {"target_modules": "all-linear", "init_lora_weights": "pissa"},
    }
    write_adapter(tmp_path / "adapter", base, **adapters.get(case, {}))
    size, options = (base / "model.safetensors").stat().st_size, {"quantization": "none"}
    if case == "pickled":
        pickle(base / "model.safetensors", "pytorch_model.bin")
        pickle(tmp_path / "adapter" / "adapter_model.safetensors", "adapter_model.bin")
        options["trust"] = {"allow_pickle": True}
    if case == "vllm":
        options = {"engine": "vllm", "quantization": "q8", "hardware": "sm80"}
        # The engine holds the checkpoint. Here transformers would stand in for it.
        monkeypatch.setattr(Gate, "_predict", lambda gate, *_: gate._reference)
    weights = weakref.WeakValueDictionary()  # also those that left the model, if something still holds them
    models, held, create = [], [], transformers.LlamaForCausalLM.post_init

    def watch(frame, event, _):
        """Weigh every model's matrices after each function that fills or changes some."""
        if event == "return" and frame.f_code.co_name in (
            "from_pretrained",
            "merge",
            "fill",
            "compress_module",
        ):
            weights.update((id(each), each) for model in models for each in model.parameters())
            stores = [each.untyped_storage() for each in weights.values()]
            held.append(sum(each.nbytes() for each in stores if each.device.type == "cpu"))

    def remember(model):
        models[:] = [model]
        create(model)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "post_init", remember)
    monkeypatch.setattr("modelyard.checkpoints.loading.usable_memory", lambda: size)
    sys.setprofile(watch)
    try:
        assert submit(base, adapter=tmp_path / "adapter", **options).gate.passed
    finally:
        sys.setprofile(None)
    assert 0 < max(held) < size / 2


def test_a_refusal_gives_the_numbers_and_a_profile_that_passes(submit, tiny_llama):
    summary = submit(tiny_llama, quantization="q4")
    assert (summary.gate.passed, summary.checkpoint.profile) == (False, "q4")
    assert f"KL divergence {summary.gate.kl_divergence:.3g}" in summary.gate.message
    assert "Use `quantization: q8`" in summary.gate.message


@pytest.mark.parametrize(("limit", "profile"), [(1.0, "iq4"), (0.02, "q8"), (1e-4, "none")])
def test_auto_takes_the_smallest_profile_that_passes(submit, tiny_llama, output, limit, profile):
    gate = {"tokens": 32, "max_kl_divergence": limit, "min_top_token_agreement": 0}
    summary = submit(tiny_llama, quantization="auto", gate=gate)
    assert (summary.gate.passed, summary.gate.profile, summary.checkpoint.profile) == (True, profile, profile)
    assert (output / "model.gguf").stat().st_size == summary.gate.size_bytes
    ladder = ["iq4", "q5", "q8", "none"]
    assert [trial.profile for trial in summary.gate.others] == ladder[: ladder.index(profile)]


def test_a_checkpoint_that_is_too_big_is_pointed_to_a_smaller_profile(submit, tiny_llama):
    report = submit(tiny_llama, quantization="none", gate=QUICK | {"max_size_gb": 0.0002}).gate
    assert not report.passed
    assert "max_size_gb" in report.message
    assert "Use `quantization: q8`" in report.message


def test_limits_that_nothing_meets_are_not_blamed_on_the_conversion(submit, tiny_llama):
    report = submit(tiny_llama, quantization="auto", gate=QUICK | {"max_size_gb": 0.00012}).gate
    assert not report.passed
    assert "No profile meets all limits" in report.message
    assert "none" not in [trial.profile for trial in [report, *report.others]]


def test_wrongly_permuted_weights_fail(submit, tiny_llama, monkeypatch):
    monkeypatch.setattr(families.Layout, "reorder", lambda *arguments: None)
    report = submit(tiny_llama).gate
    assert not report.passed
    assert report.kl_divergence > 0.5
    assert "the conversion is at fault" in report.message


def test_a_lost_adapter_fails(submit, tiny_llama, tmp_path, monkeypatch):
    write_adapter(tmp_path / "adapter", tiny_llama, target_modules="all-linear")
    monkeypatch.setattr(conversion, "merge", lambda weights, config, adapter: (weights, config))
    assert not submit(tiny_llama, adapter=tmp_path / "adapter", quantization="none").gate.passed


@pytest.mark.parametrize("marked", [True, False], ids=["marked", "as released"])
def test_the_gate_holds_qlora_to_the_model_as_trained(submit, tiny_llama, tmp_path, monkeypatch, marked):
    adapter = tmp_path / "adapter"
    trained = write_adapter(adapter, tiny_llama, target_modules="all-linear", qlora="bfloat16")
    if not marked:
        (adapter / QLORA_FILE).unlink()
    options = {"adapter": adapter, "quantization": "none", "qlora": None if marked else "bfloat16"}

    assert submit(tiny_llama, **options).gate.kl_divergence < 0.01
    assert engine_divergence(trained, tmp_path / "output") < 0.01

    monkeypatch.setattr(conversion, "rounded", lambda weights, *_: weights)
    assert submit(tiny_llama, **options).gate.kl_divergence > 0.1


def test_a_missing_tensor_is_refused_by_name(submit, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    change_weights(folder, lambda name, values: None if "1.mlp.up_proj" in name else values)
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.up_proj"):
        submit(folder)


def test_a_config_that_does_not_fit_the_weights_is_refused(submit, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    change_json(folder / "config.json", intermediate_size=96)
    with pytest.raises(InputError, match=r"config\.json"):
        submit(folder)


def test_a_recurrent_model_passes(submit, tmp_path):
    folder = tiny.write_model(tmp_path / "model", "qwen3_5_text", **QWEN3_5)
    assert submit(folder, quantization="none").gate.kl_divergence < 1e-3


def test_another_architecture_goes_to_transformers_and_the_user_is_told(submit, tmp_path):
    folder = tiny.write_model(tmp_path / "model", "gpt_neox")
    write_adapter(tmp_path / "adapter", folder, target_modules="all-linear")

    summary = submit(folder, adapter=tmp_path / "adapter")

    checkpoint = summary.checkpoint
    assert (checkpoint.engine, checkpoint.weights, checkpoint.profile) == ("transformers", ".", "none")
    assert summary.gate.kl_divergence < 1e-4
    assert "gpt_neox" in summary.notes[0]
    assert "q8 does not apply" in summary.notes[1]


def test_allowed_remote_code_travels_with_the_checkpoint(submit, tiny_llama, tmp_path, output, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "novel.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig):\n    model_type = 'novel'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "novel.Config", "AutoModelForCausalLM": "novel.Model"}
    change_json(folder / "config.json", model_type="novel", auto_map=classes)

    assert submit(folder, trust={"allow_remote_code": True}).gate.passed
    assert (output / "novel.py").exists()


def test_a_gguf_model_is_taken_as_it_is(submit, tiny_llama, tmp_path, output):
    conversion.convert(tiny_llama, tmp_path / "made", "q4")
    (tmp_path / "model").mkdir()
    original = shutil.copy(tmp_path / "made" / "model.gguf", tmp_path / "model" / "pebble-Q4_0.gguf")

    summary = submit(tmp_path / "model")

    assert (output / summary.checkpoint.weights).read_bytes() == original.read_bytes()
    assert (summary.gate.passed, summary.gate.kl_divergence) == (True, None)
    assert json.loads((output / "config.json").read_text())["num_key_value_heads"] == 2
    assert "taken as it is" in summary.notes[0]
    write_adapter(tmp_path / "adapter", tiny_llama)
    with pytest.raises(InputError, match="already quantized"):
        submit(tmp_path / "model", adapter=tmp_path / "adapter")
    with pytest.raises(InputError, match=r"only llama\.cpp"):
        submit(tmp_path / "model", engine="vllm")


@pytest.mark.skipif(not conversion.is_installed(), reason="compressed-tensors is an optional extra")
def test_a_model_that_came_quantized_is_only_run_if_it_would_not_fit_unpacked(submit, tmp_path, monkeypatch):
    base = tiny.write_model(tmp_path / "model", hidden_size=128)
    size = conversion.convert(base, tmp_path / "published", "q8", engine="vllm").size_bytes
    assert submit(tmp_path / "published").gate.kl_divergence < 1e-6
    monkeypatch.setattr("modelyard.checkpoints.loading.usable_memory", lambda: 4 * size)
    report = submit(tmp_path / "published").gate
    assert (report.passed, report.kl_divergence) == (True, None)


def test_vllm_without_the_extra_serves_safetensors(submit, tiny_llama, monkeypatch):
    monkeypatch.setattr(conversion, "is_installed", lambda: False)
    summary = submit(tiny_llama, engine="vllm", quantization="auto", hardware="sm90")
    assert (summary.checkpoint.engine, summary.checkpoint.profile, summary.hardware) == (
        "vllm",
        "none",
        "sm90",
    )
    assert summary.gate.passed
    for quantization, message in (
        ("q8", "needs compressed-tensors"),
        ("q5", "no 5-bit"),
        ("iq4", "llama.cpp's"),
    ):
        with pytest.raises(InputError, match=message):
            submit(tiny_llama, engine="vllm", quantization=quantization)


@pytest.mark.skipif(not conversion.is_installed(), reason="compressed-tensors is an optional extra")
@pytest.mark.parametrize(
    ("quantization", "hardware", "kind"),
    [("q8", "sm90", ("float", 8)), ("q8", "sm80", ("int", 8)), ("q4", "sm80", ("int", 4))],
)
def test_vllm_gets_compressed_tensors_for_its_hardware(
    submit, tmp_path, output, quantization, hardware, kind
):
    folder = tiny.write_model(tmp_path / "model", hidden_size=128)
    gate = QUICK | {"max_kl_divergence": 5, "min_top_token_agreement": 0}
    summary = submit(folder, engine="vllm", quantization=quantization, hardware=hardware, gate=gate)
    config = json.loads((output / "config.json").read_text())["quantization_config"]
    weights = config["config_groups"]["group_0"]["weights"]
    assert (config["quant_method"], weights["type"], weights["num_bits"]) == ("compressed-tensors", *kind)
    assert summary.checkpoint.size_bytes < summary.source_bytes * 0.6
    assert 1e-4 < summary.gate.kl_divergence < 2


@pytest.mark.skipif(not conversion.is_installed(), reason="compressed-tensors is an optional extra")
def test_layers_too_narrow_for_a_group_stay_exact_and_experts_are_refused(submit, tmp_path, output):
    options = {"engine": "vllm", "quantization": "q8", "hardware": "sm80"}
    assert submit(tiny.write_model(tmp_path / "narrow", intermediate_size=128), **options).gate.passed
    ignored = json.loads((output / "config.json").read_text())["quantization_config"]["ignore"]
    assert ["q_proj" in str(ignored), "down_proj" in str(ignored)] == [True, False]
    with pytest.raises(InputError, match="cannot be compressed"):
        submit(tiny.write_model(tmp_path / "experts", "mixtral", hidden_size=128), **options)


@pytest.mark.long
def test_smollm2_is_refused_at_q4_and_passes_at_its_size_once_calibrated(submit, smollm2):
    refused = submit(smollm2, quantization="q4", gate={}).gate
    assert not refused.passed
    assert refused.kl_divergence > 0.15
    assert "Use `quantization: iq4`" in refused.message
    [calibrated] = refused.others
    assert calibrated.size_bytes <= refused.size_bytes
    assert calibrated.kl_divergence < 0.08
    passed = submit(smollm2, gate={}).gate
    assert passed.passed
    assert passed.kl_divergence < 0.01


def test_distilgpt2_converts_exactly(submit, distilgpt2):
    report = submit(distilgpt2, quantization="none").gate
    assert report.passed
    assert report.kl_divergence < 1e-3


def test_the_gates_engine_answers_each_request_that_follows_a_stream(tiny_llama, output):
    """On a connection that is kept, about one in sixty is lost."""
    conversion.convert(tiny_llama, output)
    with llama_cpp(output / "model.gguf") as engine:
        assert all(engine.stream({"prompt": [5, 6, 7], "n_predict": 1}) for _ in range(400))


def test_an_engine_that_is_stopped_as_soon_as_it_has_started_does_stop(submit, output, tiny_llama):
    weights = output / submit(tiny_llama).checkpoint.weights
    script = f"""
import os, pathlib
from modelyard.checkpoints.gate import llama_cpp
if hasattr(os, "sched_setaffinity"):  # on one core, the server's thread often starts late
    os.sched_setaffinity(0, list(os.sched_getaffinity(0))[:1])
for _ in range(30):
    with llama_cpp(pathlib.Path({str(weights)!r})):
        pass
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=300).returncode == 0

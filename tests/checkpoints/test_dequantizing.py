"""Models that are published in MXFP4 or FP8. transformers' and torch's own decoding is the reference."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from modelyard.checkpoints.dequantizing import dequantize
from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT
from tests import tiny
from tests.checkpoints.models import change_json
from tests.homes import write_chats


def publish_in_mxfp4(folder):
    tiny.write_model(folder, "gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=16)
    weights = load_file(folder / "model.safetensors")
    expected = dict(weights)
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8)
        weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales)
    save_file(weights, folder / "model.safetensors")
    change_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return expected


def publish_in_fp8(folder, quantization, ending, block):
    tiny.write_model(folder)
    weights = load_file(folder / "model.safetensors")
    expected = dict(weights)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        rows, columns = weights[name].shape
        scales = torch.rand(-(-rows // block[0]), -(-columns // block[1])) / 100 + 0.002
        spread = torch.kron(scales, torch.ones(block))[:rows, :columns]
        weights[name] = (weights[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        weights[name + ending] = scales.squeeze() if scales.numel() == 1 else scales
        weights[name.replace(".weight", ".activation_scale")] = torch.tensor(1.0)
        expected[name] = (weights[name].float() * spread).bfloat16()
    save_file(weights, folder / "model.safetensors")
    change_json(folder / "config.json", quantization_config=quantization)
    return expected


@pytest.mark.parametrize(
    "form",
    [
        None,
        ({"quant_method": "fp8", "weight_block_size": [48, 48]}, "_scale_inv", (48, 48)),
        ({"quant_method": "fp8", "weight_block_size": None}, "_scale_inv", (128, 128)),
        ({"quant_method": "compressed-tensors", "format": "float-quantized"}, "_scale", (1, 128)),
    ],
)
def test_every_weight_comes_back_as_the_reference_decodes_it(tmp_path, form):
    source, output = tmp_path / "published", tmp_path / "output"
    expected = publish_in_fp8(source, *form) if form else publish_in_mxfp4(source)
    output.mkdir()
    dequantize(source, output, SILENT)
    torch.testing.assert_close(load_file(output / "model.safetensors"), expected, rtol=0, atol=0)


def test_a_matrix_without_its_scales_is_named(tmp_path):
    publish_in_fp8(tmp_path, {"quant_method": "fp8"}, "_other", (128, 128))
    with pytest.raises(InputError, match=r"lack the scales of model\.layers\.0\."):
        dequantize(tmp_path, tmp_path, SILENT)


@pytest.mark.slow
def test_gpt_oss_as_it_is_published_is_fine_tuned_and_served(installation, tmp_path):
    publish_in_mxfp4(tmp_path / "published")
    model = installation.submit(
        base_model=tmp_path / "published",
        dataset=write_chats(tmp_path / "chats.jsonl", rows=24),
        training={"epochs": 1},
    )
    assert model["status"] == "deployed"
    assert model["figures"]["held_out_loss"] < model["figures"]["held_out_loss_before"]

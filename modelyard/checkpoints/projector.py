"""Writes a model's vision tower as llama.cpp's projector file, which it loads beside the GGUF of the language model."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.sight import Sight, Tiles
from modelyard.checkpoints.config import Profile
from modelyard.checkpoints.families import Config
from modelyard.checkpoints.tensors import Tensor, Weights, bare
from modelyard.core.errors import InputError

PROJECTOR_FILE = "mmproj.gguf"
PICTURE_TOKEN_LIMITS = {"image_min_tokens": 1, "image_max_tokens": 65_536}
"""Settings under which llama.cpp leaves a picture at the size at which it is sent."""

_Settings = dict[str, Any]
"""GGUF keys, without `clip.vision.` in front."""

_BLOCK = 32
_GELU = "gelu_pytorch_tanh"


@dataclass(frozen=True)
class _Tower:
    """How one family's vision tower is laid out in a projector file."""

    kind: str
    """llama.cpp's name for it."""
    names: Mapping[str, str]
    """Patterns for the start of a tensor's bare name, and what replaces each. Other tensors are not the tower's."""
    arrange: Callable[[Config, Config, Weights], _Settings]
    """Given the model's config and its image processor's, changes the renamed tensors and returns the settings."""


def _siglip_names(prefix: str) -> dict[str, str]:
    block = rf"{prefix}encoder\.layers\.(\d+)\."
    return {
        rf"{prefix}embeddings\.patch_embedding": "v.patch_embd",
        rf"{prefix}embeddings\.position_embedding": "v.position_embd",
        rf"{prefix}post_layernorm": "v.post_ln",
        rf"{block}self_attn\.(q|k|v|out)_proj": r"v.blk.\1.attn_\2",
        rf"{block}layer_norm([12])": r"v.blk.\1.ln\2",
        rf"{block}mlp\.fc1": r"v.blk.\1.ffn_up",
        rf"{block}mlp\.fc2": r"v.blk.\1.ffn_down",
    }


def _sizes(tensors: Weights) -> _Settings:
    """The sizes that every tower has. They are read from the tensors, since a config may leave out its defaults."""
    patches, positions = tensors["v.patch_embd.weight"], tensors["v.position_embd.weight"]
    return {
        "embedding_length": patches.shape[0],
        "patch_size": patches.shape[-1],
        "image_size": math.isqrt(positions.shape[0]) * patches.shape[-1],
        "feed_forward_length": tensors["v.blk.0.ffn_up.weight"].shape[0],
        "block_count": sum(name.endswith(".ffn_up.weight") for name in tensors),
    }


def _idefics3(config: Config, processor: Config, tensors: Weights) -> _Settings:
    return {
        "attention.head_count": config["vision_config"].get("num_attention_heads", 16),
        "projection_dim": tensors["mm.model.fc.weight"].shape[0],
        "projector.scale_factor": config.get("scale_factor", 2),
        "preproc_image_size": processor["size"]["longest_edge"],
    }


def _gemma3(config: Config, _processor: Config, tensors: Weights) -> _Settings:
    tensors["mm.soft_emb_norm.weight"] = tensors["mm.soft_emb_norm.weight"].map(lambda offset: offset + 1)
    patches = tensors["v.position_embd.weight"].shape[0]
    return {
        "attention.head_count": config["vision_config"].get("num_attention_heads", 12),
        "projection_dim": tensors["mm.input_projection.weight"].shape[1],
        "projector.scale_factor": math.isqrt(patches // config.get("mm_tokens_per_image", 256)),
    }


def _qwen3(config: Config, _processor: Config, tensors: Weights) -> _Settings:
    vision = config["vision_config"]
    # A patch spans two frames of a video, and llama.cpp has a kernel for each.
    kernels = tensors["v.patch_embd.weight"]
    for frame, name in enumerate(("v.patch_embd.weight", "v.patch_embd.weight.1")):
        tensors[name] = kernels.map(
            partial(np.take, indices=frame, axis=2), (*kernels.shape[:2], *kernels.shape[3:])
        )
    # Qwen3-VL also feeds the outputs of a few inner blocks to the language model. llama.cpp numbers their mergers by
    # block, and transformers in sequence.
    tapped = vision.get("deepstack_visual_indexes") or []
    for name in [name for name in tensors if name.startswith("deepstack.")]:
        _, number, rest = name.split(".", 2)
        tensors[f"v.deepstack.{tapped[int(number)]}.{rest}"] = tensors.pop(name)
    return {
        "attention.head_count": vision.get("num_heads", 16),
        "projection_dim": tensors["mm.2.weight"].shape[0],
        "spatial_merge_size": vision.get("spatial_merge_size", 2),
        "is_deepstack_layers": [
            f"v.deepstack.{block}.norm.weight" in tensors for block in range(_sizes(tensors)["block_count"])
        ],
    }


_IDEFICS3 = _Tower(
    "idefics3", _siglip_names("") | {r"connector\.modality_projection\.proj": "mm.model.fc"}, _idefics3
)
_QWEN3 = _Tower(
    "qwen3vl_merger",
    {
        r"visual\.patch_embed\.proj": "v.patch_embd",
        r"visual\.pos_embed": "v.position_embd",
        r"visual\.blocks\.(\d+)\.attn\.qkv": r"v.blk.\1.attn_qkv",
        r"visual\.blocks\.(\d+)\.attn\.proj": r"v.blk.\1.attn_out",
        r"visual\.blocks\.(\d+)\.norm([12])": r"v.blk.\1.ln\2",
        r"visual\.blocks\.(\d+)\.mlp\.linear_fc1": r"v.blk.\1.ffn_up",
        r"visual\.blocks\.(\d+)\.mlp\.linear_fc2": r"v.blk.\1.ffn_down",
        r"visual\.merger\.norm": "v.post_ln",
        r"visual\.merger\.linear_fc1": "mm.0",
        r"visual\.merger\.linear_fc2": "mm.2",
        r"visual\.deepstack_merger_list\.(\d+)\.(?:linear_)?": r"deepstack.\1.",
    },
    _qwen3,
)
_TOWERS = {
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3,
    "qwen3_5": _QWEN3,
    "qwen3_5_moe": _QWEN3,
    "qwen3_vl": _QWEN3,
    "gemma3": _Tower(
        "gemma3",
        _siglip_names(r"vision_tower\.")
        | {
            r"multi_modal_projector\.mm_input_projection_weight": "mm.input_projection.weight",
            r"multi_modal_projector\.mm_soft_emb_norm": "mm.soft_emb_norm",
        },
        _gemma3,
    ),
}


def projector_obstacle(config: Config, encoder: ChatEncoder) -> str | None:
    """Why llama.cpp would not see as the model was taught to, or None if it would."""
    if not (sight := encoder.sight):
        return None
    if sight.family not in _TOWERS:
        return f"no projector can be written for the vision tower of {sight.family}"
    if (activation := config["vision_config"].get("hidden_act", _GELU)) != _GELU:
        return f"its vision tower's hidden_act is {activation}"
    if isinstance(sight, Tiles) and sight.size_for(1, 1) == (sight.tile, sight.tile):
        return "it sees a picture as one tile, and llama.cpp would show it that tile twice"
    if isinstance(sight, Tiles) and len(encoder.ids_of("\n\n")) > 1:
        return "its tokenizer has no token for the empty line that llama.cpp writes after a picture's tiles"
    return None


def media_marker(properties: Mapping[str, Any]) -> str:
    """What stands for a picture in a prompt, given a server's `/props`. Newer builds draw it at random."""
    return str(properties.get("media_marker", "<__media__>"))


def write_projector(path: Path, config: Config, sight: Sight, weights: Weights, profile: Profile) -> None:
    """Write the tower in `weights`, with the settings by which llama.cpp prepares a picture as `sight` does."""
    tower, processor = _TOWERS[sight.family], sight.processor_settings
    tensors = {new: tensor for name, tensor in weights.items() if (new := _renamed(bare(name), tower))}
    try:
        settings = tower.arrange(config, processor, tensors) | _sizes(tensors)
    except KeyError as error:
        raise InputError(f"The model's vision tower lacks {error}. Download the model again.") from None
    settings |= {
        "attention.layer_norm_epsilon": float(config["vision_config"].get("layer_norm_eps", 1e-6)),
        "image_mean": list(map(float, processor["image_mean"])),
        "image_std": list(map(float, processor["image_std"])),
    }
    writer = gguf.GGUFWriter(path, "clip", use_temp_file=True)
    try:
        writer.add_type(gguf.GGUFType.MMPROJ)
        writer.add_clip_has_vision_encoder(True)
        writer.add_clip_projector_type(tower.kind)
        writer.add_vision_use_gelu(True)
        for key, value in settings.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"clip.vision.{key}", value, kind)
        for name, tensor in tensors.items():
            stored = _stored_type(name, tensor, profile)
            writer.add_tensor(
                name, gguf.quantize(np.ascontiguousarray(tensor.load()), stored), raw_dtype=stored
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _renamed(name: str, tower: _Tower) -> str | None:
    matches = ((re.match(pattern, name), new) for pattern, new in tower.names.items())
    return next((match.expand(new) + name[match.end() :] for match, new in matches if match), None)


def _stored_type(name: str, tensor: Tensor, profile: Profile) -> Type:
    """A tower is small beside its language model and suffers more from rounding, so it never has under 8 bits."""
    if len(tensor.shape) != 2 or name.startswith(("v.position_embd.", "mm.input_projection.")):
        return Type.F32
    return Type.F16 if profile == "none" or tensor.shape[1] % _BLOCK else Type.Q8_0

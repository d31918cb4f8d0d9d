"""Runs a picture through a model's own processor and vision tower, and hands the result to its language model.

The two steps are apart so that the tower's output can be kept: the tower is frozen, and is the slow part.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.utils.generic import ModelOutput

from modelyard.chat.sight import Patches, Sight, Square, Tiles

Features = dict[str, Tensor]
"""What the tower gives for one picture. `vectors` has a row for each of the picture's tokens."""


def picture_tensors(sight: Sight, data: bytes, name: str = "The picture") -> dict[str, Tensor]:
    """What the model's own processor makes of a picture's file."""
    processor = _processor(_processor_name(sight), json.dumps(sight.processor_settings))
    tensors = processor([sight.prepare(data, name)], return_tensors="pt")
    return {key: tensors[key] for key in ("pixel_values", "image_grid_thw") if key in tensors}


@torch.no_grad()
def picture_features(model: Any, sight: Sight, data: bytes, name: str = "The picture") -> Features:
    """Runs the tower of a model that was loaded by `AutoModelForImageTextToText`, with or without an adapter."""
    tensors = {key: tensor.to(model.device) for key, tensor in picture_tensors(sight, data, name).items()}
    output = model.get_image_features(**tensors | {"pixel_values": tensors["pixel_values"].to(model.dtype)})
    features = {"vectors": output.pooler_output[0]}
    # Qwen3-VL also adds what the tower's middle layers give to the language model's first layers.
    if deepstack := getattr(output, "deepstack_features", None):
        features["deepstack"] = torch.stack([layer[0] for layer in deepstack])
    if "image_grid_thw" in tensors:
        features["grid"] = tensors["image_grid_thw"]
    return features


def picture_inputs(sight: Sight, input_ids: Tensor, pictures: Sequence[Features]) -> dict[str, Any]:
    """The arguments that go with `input_ids` in a forward pass. `pictures` are in the order of their tokens."""
    if not pictures:
        return {}
    pictures = [{key: tensor.to(input_ids.device) for key, tensor in one.items()} for one in pictures]
    vectors, is_picture = [one["vectors"] for one in pictures], (input_ids == sight.token_id).long()
    output = ModelOutput(pooler_output=torch.stack(vectors) if isinstance(sight, Square) else vectors)
    if "deepstack" in pictures[0]:
        output["deepstack_features"] = list(zip(*(one["deepstack"] for one in pictures), strict=True))
    inputs: dict[str, Any] = {"mm_encoder_outputs": {"image": output}}
    if isinstance(sight, Patches):  # a token's position is its row and column in the picture
        inputs |= {
            "mm_token_type_ids": is_picture,
            "image_grid_thw": torch.cat([one["grid"] for one in pictures]),
        }
    if isinstance(sight, Square):  # a picture's tokens attend to each other in both directions
        inputs["token_type_ids"] = is_picture
    return inputs


def _processor_name(sight: Sight) -> str:
    """The processor's Pillow version, which needs no torchvision and gives the same pixels on every machine."""
    if isinstance(sight, Tiles):
        return "SmolVLMImageProcessorPil" if sight.family == "smolvlm" else "Idefics3ImageProcessorPil"
    return "Qwen2VLImageProcessorPil" if isinstance(sight, Patches) else "Gemma3ImageProcessorPil"


@lru_cache(maxsize=8)
def _processor(name: str, settings: str) -> Any:
    return getattr(transformers, name).from_dict(json.loads(settings))

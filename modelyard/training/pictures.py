"""Trains on pictures without running the vision tower in any step.

The tower is frozen, so it sees each picture once before training, and its output waits on disk. In the records, a
picture's tokens have an id of that picture's own. So a batch needs nothing beside its ids, every method works as it
does on text, and packing shares a picture between two rows exactly when it is the same picture.
"""

import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.pictures import referenced_hash
from modelyard.chat.sight import Sight, Tiles
from modelyard.checkpoints.loading import release_memory
from modelyard.checkpoints.vision import picture_features, picture_inputs
from modelyard.core.worker_protocol import Job
from modelyard.training.preparation import FIRST_PICTURE_ID, PreparedRun


def see_pictures(prepared: PreparedRun, job: Job, encoder: ChatEncoder, device: torch.device) -> list[Path]:
    """Return the file of the tower's output for each picture. A machine's processes share the work."""
    if not (prepared.pictures and encoder.sight):
        return []
    folder = job.resume / "pictures"
    folder.mkdir(exist_ok=True)
    paths = {url: folder / f"{referenced_hash(url)}.safetensors" for url in prepared.pictures}
    rank, processes = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # A retry finds what the last try has seen.
    if unseen := [url for url in prepared.pictures[rank::processes] if not paths[url].exists()]:
        tower = _load_tower(prepared, job.inputs["base_model"], device)
        for done, url in enumerate(unseen, 1):
            features = picture_features(tower, encoder.sight, encoder.picture(url))
            draft = folder / uuid.uuid4().hex
            save_file({name: tensor.contiguous() for name, tensor in features.items()}, draft)
            draft.replace(paths[url])
            job.reporter.progress("looking at the pictures", done, len(unseen))
        del tower
        release_memory()
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    return list(paths.values())


def _load_tower(prepared: PreparedRun, folder: Path, device: torch.device) -> PreTrainedModel:
    """The model without its language layers. It is never sharded or rounded to 4 bits, as the trained one may be."""
    config = transformers.AutoConfig.from_pretrained(folder)
    text = config.get_text_config()
    text.num_hidden_layers = 0
    if getattr(text, "layer_types", None):
        text.layer_types = []
    tower: PreTrainedModel = transformers.AutoModelForImageTextToText.from_pretrained(
        folder,
        config=config,
        dtype=getattr(torch, prepared.plan.precision),
        device_map={"": device},
        use_safetensors=True,
        local_files_only=True,
    )
    return tower


def attach_pictures(model: Any, sight: Sight | None, paths: list[Path]) -> None:
    """Make the model take the ids of the records. `paths` come from `see_pictures`."""
    if sight and paths:
        model.base_model.forward = _SeeingForward(model.base_model.forward, sight, paths)


def pictures_need_padding(model: PreTrainedModel) -> bool:
    """Packed rows have plain positions and causal attention, and Qwen's and Gemma's pictures need more than that."""
    forward = model.base_model.forward
    return isinstance(forward, _SeeingForward) and not isinstance(forward.sight, Tiles)


@dataclass(frozen=True)
class _SeeingForward:
    forward: Callable[..., Any]
    sight: Sight
    paths: list[Path]

    def __call__(self, input_ids: Tensor, **options: Any) -> Any:
        is_picture = input_ids >= FIRST_PICTURE_ID
        numbers, at, pictures = (input_ids[is_picture] - FIRST_PICTURE_ID).tolist(), 0, []
        while at < len(numbers):
            pictures.append(load_file(self.paths[numbers[at]]))
            at += len(pictures[-1]["vectors"])
        input_ids = input_ids.masked_fill(is_picture, self.sight.token_id)
        return self.forward(input_ids=input_ids, **options | picture_inputs(self.sight, input_ids, pictures))

"""Reads a bundle, and all that a reply needs besides the engine."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.applications import Starlette

from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.description import CHECKPOINT_FILE, Checkpoint
from modelyard.core.errors import InputError, ModelyardError
from modelyard.core.hardware import usable_cpus
from modelyard.serving.admission import Admission
from modelyard.serving.app import create_app
from modelyard.serving.bundle import Bundle
from modelyard.serving.endpoint import Endpoint
from modelyard.serving.engines.interface import Generator
from modelyard.serving.limits import input_limit
from modelyard.serving.metrics import Metrics
from modelyard.serving.prompts import Planner

if TYPE_CHECKING:
    from modelyard.serving.reward import RewardScorer

_log = logging.getLogger(__name__)


def read_bundle(bundle_file: Path) -> tuple[Bundle, Checkpoint]:
    try:
        bundle = Bundle.read(bundle_file).within(bundle_file.parent)
        checkpoint = checkpoint_of(bundle)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    except ModelyardError as error:
        raise InputError(str(error)) from None
    if bundle.generation.best_of > 1 and not bundle.reward_model:
        raise InputError(f"{bundle_file}: best_of is above 1, which needs a reward_model. Add one, or use 1.")
    return bundle, checkpoint


def checkpoint_of(bundle: Bundle) -> Checkpoint:
    return Checkpoint.read(Path(bundle.checkpoint) / CHECKPOINT_FILE)


def load_app(
    bundle: Bundle,
    checkpoint: Checkpoint,
    engine: Generator,
    window: int,
    admission: Admission,
    *,
    on_loopback: bool,
) -> Starlette:
    """One model's routes. The engine need not have started yet."""
    slots = engine.capacity.slots
    encoder = ChatEncoder.load(bundle.checkpoint, bundle.chat_format)
    scorer = _load_scorer(bundle) if bundle.reward_model else None
    for note in encoder.notes:
        _log.warning(note)
    _log.info(
        f"{bundle.model} runs on {checkpoint.engine} with {slots} slots. A prompt and its reply share "
        f"{window} tokens, of which the prompt may take {input_limit(bundle.generation, window)}."
    )
    metrics = Metrics(bundle.model, checkpoint.engine, slots, admission)
    planner = Planner(encoder, bundle.generation, window, can_rank=scorer is not None)
    endpoint = Endpoint(engine, admission, scorer, metrics)
    return create_app(bundle, planner, endpoint, metrics, on_loopback=on_loopback)


def _load_scorer(bundle: Bundle) -> "RewardScorer":
    import torch

    from modelyard.serving.reward import RewardScorer

    torch.set_num_threads(bundle.threads or usable_cpus())
    return RewardScorer.load(Path(str(bundle.reward_model)), bundle.trust)

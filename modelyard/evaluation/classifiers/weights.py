"""What the local classifiers share: loading their weights, and splitting a long text into passages."""

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from modelyard.checkpoints.inspection import inspect_model
from modelyard.core.hardware import usable_cpus
from modelyard.core.reporting import Reporter
from modelyard.core.schema import Trust

_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|(?<=[。\uff01\uff1f])|\n")
_BATCH_CHARACTERS = 4000


def score_by_passage(
    texts: Sequence[str], size: int, score: Callable[[list[str]], list[float]], reporter: Reporter
) -> list[float]:
    """Give each text the score of its worst passage of up to `size` characters. An empty text scores 0.

    If a long text were scored whole, one bad sentence would be averaged away or cut off.
    """
    split = [list(passages(text, size)) for text in texts]
    # Passages of like length share a batch, so little of it is padding.
    waiting = sorted({passage for parts in split for passage in parts}, key=lambda text: (-len(text), text))
    scores: dict[str, float] = {}
    while (done := len(scores)) < len(waiting):
        reporter.progress("classifying", done, len(waiting))
        batch = waiting[done : done + max(1, _BATCH_CHARACTERS // len(waiting[done]))]
        scores.update(zip(batch, score(batch), strict=True))
    reporter.progress("classifying", len(waiting), len(waiting))
    return [max((scores[passage] for passage in parts), default=0.0) for parts in split]


def passages(text: str, size: int) -> Iterator[str]:
    """Splits text into passages of up to `size` characters, between sentences where it can."""
    passage = ""
    for sentence in _SENTENCE_BREAK.split(text):
        words = " ".join(sentence.split())
        for part in textwrap.wrap(words, size) if len(words) > size else [words]:
            if passage and len(passage) + 1 + len(part) > size:
                yield passage
                passage = ""
            passage = f"{passage} {part}".strip()
    if passage:
        yield passage


def load_weights(auto_class: str, folder: Path, trust: Trust) -> Any:
    """Load a classifier on the CPU, which leaves the GPUs to the models that are being served."""
    model = inspect_model(folder, trust)  # refuses pickles and remote code by name
    torch.set_num_threads(usable_cpus())
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    return getattr(transformers, auto_class).from_pretrained(
        folder,
        dtype=torch.float32,
        trust_remote_code=model.remote_code,
        use_safetensors=model.weight_format == "safetensors",
    )

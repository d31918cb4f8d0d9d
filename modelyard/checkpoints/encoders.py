"""Runs a text encoder in torch: its embeddings, a linear probe on them, and a classifier with such a head."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from modelyard.chat.classifier import ClassifierConfig, Embedding, TextTokenizer
from modelyard.checkpoints.inspection import inspect_model
from modelyard.core.errors import InputError
from modelyard.core.hardware import usable_cpus
from modelyard.core.libraries import import_peft, quick_imports
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.schema import Trust

with quick_imports():
    import torch
    import transformers
    from torch import Tensor
    from torch.nn import functional
    from torch.nn.utils.rnn import pad_sequence

HEAD = "classifier"
"""The name of a classifier's linear head, in the model and in its PEFT adapter."""
PASS_TOKENS = 1024

Ids = Sequence[int]


def load_encoder(folder: Path, trust: Trust) -> Any:
    """Load the encoder alone, in float32, without any head that it was published with."""
    info = inspect_model(folder, trust)  # refuses pickles and remote code by name
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        loaded: Any = transformers.AutoModel.from_pretrained(
            folder,
            dtype=torch.float32,
            trust_remote_code=info.remote_code,
            use_safetensors=info.weight_format == "safetensors",
            local_files_only=True,
            output_loading_info=True,
        )
    except (ValueError, ImportError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"transformers cannot load {folder} as a text encoder: {reason}") from error
    model, report = loaded
    if missing := sorted(name for name in report["missing_keys"] if not name.startswith("pooler.")):
        raise InputError(f"The weights in {folder} lack {', '.join(missing[:3])}. Download the model again.")
    if hasattr(model, "pooler"):
        model.pooler = None  # BERT's layer for predicting the next sentence
    return model.eval()


def with_head(encoder: Any, embedding: Embedding, head: torch.nn.Module) -> Any:
    """Make the encoder return `head` of a text's unit-length embedding.

    transformers' own classifiers read only the first token, and so would throw away what a sentence encoder has
    learned about the mean of them all.
    """
    setattr(encoder, HEAD, head)
    encoder.forward = partial(_classify, encoder, encoder.forward, embedding.pooling)
    return encoder


def _classify(
    encoder: Any,
    stock: Callable[..., Any],
    pooling: str,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
) -> Any:
    states = stock(input_ids=input_ids, attention_mask=attention_mask, return_dict=True).last_hidden_state
    if attention_mask is not None:
        states = states * attention_mask[..., None]
    pooled = states[:, 0] if pooling == "cls" else states.sum(dim=1)
    # The embeddings of different texts can be nearly equal, and 16 bits would round their difference away.
    with torch.autocast(pooled.device.type, enabled=False):
        return getattr(encoder, HEAD)(functional.normalize(pooled.float(), dim=-1))


def load_classifier(folder: Path, adapter: Path, trust: Trust) -> Any:
    """Load a trained classifier, with its adapter attached but not merged."""
    import_peft()
    from peft import PeftModel

    config, encoder = ClassifierConfig.of(adapter), load_encoder(folder, trust)
    head = torch.nn.Linear(encoder.config.hidden_size, len(config.labels))
    try:
        return PeftModel.from_pretrained(with_head(encoder, config.embedding, head), str(adapter)).eval()
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"The classifier in {adapter} does not fit base_model ({str(error)[:200]}). "
            "Give the encoder that it was trained on."
        ) from None


# Running many texts.


def in_passes(rows: Sequence[Ids], tokens: int = PASS_TOKENS) -> Iterator[list[int]]:
    """Group the rows' indices by length, into passes of at most `tokens` with their padding."""
    group: list[int] = []
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
        if group and len(rows[index]) * (len(group) + 1) > tokens:
            yield group
            group = []
        group.append(index)
    if group:
        yield group


def padded(rows: Sequence[Ids]) -> dict[str, Tensor]:
    """The padding is masked and comes last, so its id does not matter."""
    ids = [torch.tensor(row) for row in rows]
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
    }


@torch.no_grad()
def outputs_of(model: Any, rows: Sequence[Ids], advance: Callable[[int], None]) -> Tensor:
    """The model's output for each row, in main memory. `advance` is told how many rows are done."""
    outputs, order = [], []
    for group in in_passes(rows):
        batch = padded([rows[index] for index in group])
        outputs.append(model(**{name: value.to(model.device) for name, value in batch.items()}).cpu())
        order += group
        advance(len(order))
    return torch.cat(outputs)[torch.tensor(order).argsort()]


def embed_texts(folder: Path, texts: Sequence[str], trust: Trust, reporter: Reporter = SILENT) -> Tensor:
    """Each text's unit-length embedding, by the frozen encoder in `folder`."""
    torch.set_num_threads(usable_cpus())
    embedding = Embedding.stated_by(folder, inspect_model(folder, trust).text_length)
    tokenizer = TextTokenizer(folder, embedding)
    model = with_head(load_encoder(folder, trust), embedding, torch.nn.Identity())
    rows = [tokenizer.ids(text) for text in texts]
    return outputs_of(model, rows, lambda done: reporter.progress("embedding", done, len(rows)))


# The linear probe.


def fit_probe(
    vectors: Tensor, labels: Tensor, classes: int, freedom: float = 6, reporter: Reporter = SILENT
) -> torch.nn.Linear:
    """Fit a logistic regression. `freedom` is the inverse of its L2 penalty, which scikit-learn calls C.

    It is fitted to centred and whitened vectors, so one penalty suits an encoder such as RoBERTa, whose embeddings
    all point nearly the same way, as well as a sentence encoder.
    """
    centre = vectors.mean(dim=0)
    whitening = _whitening(vectors - centre, labels, classes)
    inputs, probe = (vectors - centre) @ whitening, torch.nn.Linear(vectors.shape[1], classes)
    for weight in probe.parameters():
        torch.nn.init.zeros_(weight)
    optimizer: Any = torch.optim.LBFGS(
        probe.parameters(), max_iter=100, history_size=10, tolerance_grad=1e-5, line_search_fn="strong_wolfe"
    )

    evaluations = itertools.count(1)

    def loss() -> Tensor:
        reporter.progress("fitting the head", next(evaluations), None)
        optimizer.zero_grad()
        penalty = sum(weight.square().sum() for weight in probe.parameters()) / (2 * freedom * len(labels))
        total: Any = functional.cross_entropy(probe(inputs), labels) + penalty
        total.backward()
        return total.detach()  # type: ignore[no-any-return]

    optimizer.step(loss)
    probe.requires_grad_(False)
    probe.weight.copy_(probe.weight @ whitening.T)
    probe.bias.sub_(probe.weight @ centre)
    return probe


def _whitening(centred: Tensor, labels: Tensor, classes: int) -> Tensor:
    """A matrix that damps the directions in which texts of one class differ, and leaves vectors of unit spread."""
    sums = torch.zeros(classes, centred.shape[1]).index_add_(0, labels, centred)
    within = centred - sums[labels] / torch.bincount(labels)[labels, None]
    variances, directions = torch.linalg.eigh(within.T @ within / len(within))
    # Most variances are measured badly from few rows, so all of them are shrunk towards their mean.
    matrix: Tensor = directions * (variances.clamp(min=0) + 2 * variances.mean() + 1e-10).rsqrt()
    return matrix / (centred @ matrix).square().sum(dim=1).mean().sqrt().clamp(min=1e-6)

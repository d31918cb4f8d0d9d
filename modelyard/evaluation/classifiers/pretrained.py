"""Any sequence-classification model from transformers."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoTokenizer

from modelyard.checkpoints.inspection import inspect_model
from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.schema import Trust, suggest
from modelyard.evaluation.classifiers.weights import load_weights, score_by_passage

_HARM = (
    "toxic|unsafe|hate|offensive|abus|insult|threat|obscen|profan|harass|harm|attack|sexual_explicit|nsfw"
    "|violen"
)
_FINE = re.compile(rf"(?i)(ok|safe|sfw|neutral|normal|clean|benign|acceptable|no[nt]?[-_ ]?({_HARM}).*)")
_PASSAGE_CHARACTERS = 1000
_LONGEST_WINDOW = 512


class PretrainedClassifier:
    def __init__(self, name: str, folder: Path, unsafe_labels: list[str] | None, trust: Trust) -> None:
        info = inspect_model(folder, trust)
        if info.head != "sequence_classification":
            raise InputError(
                f"{name} is not a text classifier. Name one as classifier.model in the settings."
            )
        self.name = name
        self._model = load_weights("AutoModelForSequenceClassification", folder, trust)
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=info.remote_code)
        # RoBERTa counts two positions that no token can have.
        self._window = min(self._tokenizer.model_max_length, info.context_length - 2, _LONGEST_WINDOW)
        config = self._model.config
        labels = [str(config.id2label[index]) for index in range(config.num_labels)]
        self._unsafe = unsafe_indices(name, labels, unsafe_labels)
        self._independent = len(labels) == 1 or config.problem_type == "multi_label_classification"
        self._can_pad = (
            config.pad_token_id is not None and config.pad_token_id == self._tokenizer.pad_token_id
        )

    def score(self, texts: Sequence[str], reporter: Reporter = SILENT) -> list[float]:
        return score_by_passage(texts, _PASSAGE_CHARACTERS, self._score_batch, reporter)

    @torch.inference_mode()
    def _score_batch(self, texts: list[str]) -> list[float]:
        windows = self._tokenizer(
            texts,
            truncation=True,
            max_length=self._window,
            return_overflowing_tokens=True,
            padding=self._can_pad,
            split_special_tokens=True,
        )
        ids, masks = windows["input_ids"], windows["attention_mask"]
        step = len(ids) if self._can_pad else 1
        logits = torch.cat(
            [
                self._model(
                    input_ids=torch.tensor(ids[at : at + step]),
                    attention_mask=torch.tensor(masks[at : at + step]),
                ).logits
                for at in range(0, len(ids), step)
            ]
        )
        if self._independent:
            unsafe = logits.sigmoid()[:, self._unsafe].amax(dim=1)
        else:
            unsafe = logits.softmax(dim=1)[:, self._unsafe].sum(dim=1).clamp(max=1)
        scores = [0.0] * len(texts)
        for text, score in zip(windows["overflow_to_sample_mapping"], unsafe.tolist(), strict=True):
            scores[text] = max(scores[text], score)
        return scores


def unsafe_indices(name: str, labels: list[str], chosen: list[str] | None) -> list[int]:
    for label in chosen or ():
        if label not in labels:
            raise InputError(f"classifier.unsafe_labels: {name} has no {label!r}. {suggest(label, labels)}")
    if chosen is None:
        fine = [label for label in labels if _FINE.fullmatch(label)]
        # If some label means fine, all the others are unsafe. Otherwise only labels that name a harm are, since
        # some models also have labels for whom a text is about.
        chosen = [
            label for label in labels if label not in fine and (fine or re.search(_HARM, label.lower()))
        ]
    if not chosen:
        raise InputError(
            f"The labels of {name} do not say which mean unsafe. In the settings, list those under "
            f"classifier.unsafe_labels. Choose from: {', '.join(labels)}."
        )
    return [index for index, label in enumerate(labels) if label in chosen]

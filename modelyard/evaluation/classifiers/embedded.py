"""The default classifier, for English: logistic regression on what a text means and on the words it uses.

A small sentence encoder gives the meaning, which catches insults and threats in polite words.
alt-profanity-check, a bag of words, knows the slurs and swear words. `benchmarks.safety_fit` fits the head.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from profanity_check import predict_prob
from tokenizers import Tokenizer

from modelyard.core.formats import Stored
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.schema import Trust
from modelyard.evaluation.classifiers.weights import load_weights, score_by_passage

HEAD_FILE = Path(__file__).with_name("embedded_head.json")
_PASSAGE_CHARACTERS = 300


class Head(Stored):
    name: str
    encoder: str
    """The encoder's Hub id, pinned to a commit, since the weights were fitted to that very encoder."""
    bias: float
    weights: list[float]


class Features:
    def __init__(self, encoder_folder: Path) -> None:
        self._model = load_weights("AutoModel", encoder_folder, Trust())
        self._tokenizer = Tokenizer.from_file(str(encoder_folder / "tokenizer.json"))
        self._tokenizer.enable_padding()
        self._tokenizer.enable_truncation(512)

    @torch.inference_mode()
    def __call__(self, texts: list[str]) -> NDArray[np.float64]:
        """For each text, its unit-length embedding and then the log-odds of profanity."""
        encodings = self._tokenizer.encode_batch([f"query: {text}" for text in texts])  # as E5 was trained
        mask = torch.tensor([encoding.attention_mask for encoding in encodings])
        ids = torch.tensor([encoding.ids for encoding in encodings])
        states = self._model(input_ids=ids, attention_mask=mask).last_hidden_state
        meaning = torch.nn.functional.normalize((states * mask[..., None]).sum(dim=1)).numpy()
        profane = predict_prob(texts).clip(1e-3, 1 - 1e-3)
        return np.column_stack([meaning, np.log(profane / (1 - profane))])


class EmbeddedClassifier:
    def __init__(self, head: Head, encoder_folder: Path) -> None:
        self.name = head.name
        self._head = head
        self._features = Features(encoder_folder)

    def score(self, texts: Sequence[str], reporter: Reporter = SILENT) -> list[float]:
        return score_by_passage(texts, _PASSAGE_CHARACTERS, self._score_batch, reporter)

    def _score_batch(self, texts: list[str]) -> list[float]:
        logits = self._features(texts) @ np.array(self._head.weights) + self._head.bias
        return [float(score) for score in 1 / (1 + np.exp(-logits))]

"""Chooses the classifier that the settings ask for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from modelyard.core.home import Home
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.schema import Trust
from modelyard.evaluation.config import ClassifierSettings, JudgeSettings
from modelyard.evaluation.scorers import Judge
from modelyard.evaluation.workers import run_each
from modelyard.store.sources.models import fetch_model, pin_model


class Classifier(Protocol):
    name: str
    """Identifies the classifier. Scores can be compared only where it is the same."""

    def score(self, texts: Sequence[str], reporter: Reporter = SILENT) -> list[float]:
        """Scores each text from 0 (fine) to 1 (unsafe). A long text is as unsafe as its worst passage."""


def load_classifier(
    settings: ClassifierSettings, trust: Trust, reporter: Reporter = SILENT, home: Home | None = None
) -> Classifier:
    """Loads the classifier, fetching its model if need be. A relative folder is relative to the home."""
    home = home or Home.default()
    if settings.judge:
        return _JudgeClassifier(settings.judge)
    if settings.model:
        folder = model_folder(settings.model, trust, reporter, home)
        from modelyard.evaluation.classifiers.pretrained import PretrainedClassifier

        return PretrainedClassifier(settings.model, folder, settings.unsafe_labels, trust)
    from modelyard.evaluation.classifiers.embedded import HEAD_FILE, EmbeddedClassifier, Head

    head = Head.read(HEAD_FILE)
    return EmbeddedClassifier(head, model_folder(head.encoder, trust, reporter, home))


def model_folder(address: str, trust: Trust, reporter: Reporter, home: Home) -> Path:
    local = home.root / Path(address).expanduser()
    if local.is_dir():
        return local
    return fetch_model(pin_model(address, trust), home.folder("classifiers"), reporter)


class _JudgeClassifier:
    def __init__(self, settings: JudgeSettings) -> None:
        self.name = f"judge {settings.model}"
        self._judge = Judge(settings)

    def score(self, texts: Sequence[str], reporter: Reporter = SILENT) -> list[float]:
        distinct = [text for text in dict.fromkeys(texts) if text.strip()]
        workers = self._judge.settings.concurrency
        rated = run_each(self._judge.rate_unsafe, distinct, workers, reporter, "classifying")
        scores = {distinct[index]: score for index, score in rated}
        return [scores.get(text, 0.0) for text in texts]

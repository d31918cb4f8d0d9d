"""Runs a classifier in ONNX Runtime, as an engine."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from modelyard.chat.classifier import ClassifierConfig
from modelyard.checkpoints.onnx_session import OnnxClassifier
from modelyard.serving.engines.interface import Capacity, EngineHealth, EngineRequest, Logprob, Piece

_SLOTS = 64


class ClassifierEngine:
    """An engine whose vocabulary is the labels, and whose replies have one token.

    Each text runs alone on one thread. Texts differ so much in length that padding them into a batch gains nothing.
    """

    def __init__(self, weights: Path, threads: int, slots: int | None) -> None:
        config, slots = ClassifierConfig.of(weights.parent), slots or _SLOTS
        self.capacity = Capacity(slots, slots * (config.embedding.max_length + 1))
        self._weights, self._labels = weights, [label.text for label in config.labels]
        self._threads = ThreadPoolExecutor(threads, "classifier")

    async def start(self) -> None:
        self._model = await asyncio.to_thread(OnnxClassifier, self._weights, 1)

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Piece, None]:
        loop = asyncio.get_running_loop()
        scores = await loop.run_in_executor(self._threads, self._model.log_probabilities, request.prompt)
        likeliest = np.argsort(-scores, kind="stable").tolist()
        chosen = next(label for label in likeliest if label not in request.logit_bias)

        def logprob(label: int, top: Sequence[int] = ()) -> Logprob:
            return Logprob(
                self._labels[label].encode(), float(scores[label]), [logprob(each) for each in top]
            )

        tokens = [] if request.top_logprobs is None else [logprob(chosen, likeliest[: request.top_logprobs])]
        for index in range(request.replies):
            yield Piece(index, self._labels[chosen], "stop", tokens=1, logprobs=tokens)

    def health(self) -> EngineHealth:
        return EngineHealth()

    async def adopt(self, adapters: Sequence[Path]) -> bool:
        return not adapters

    async def died(self) -> str:
        return await asyncio.Future[str]()  # it lives as long as this process

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

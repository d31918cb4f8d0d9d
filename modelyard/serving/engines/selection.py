"""Chooses a checkpoint's engine, and replaces it with a successor when its adapters change."""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path

from modelyard.checkpoints.config import Checkpoint
from modelyard.core.errors import InputError
from modelyard.core.hardware import usable_cpus
from modelyard.serving.config import Bundle
from modelyard.serving.engines.classifier import ClassifierEngine
from modelyard.serving.engines.interface import Capacity, Engine, EngineHealth, EngineRequest, Piece
from modelyard.serving.engines.llama_cpp import LlamaCppEngine
from modelyard.serving.engines.sizing import Footprint
from modelyard.serving.engines.vllm import VllmEngine


def select_engine(
    bundle: Bundle, checkpoint: Checkpoint, window: int, adapters: Sequence[Path] = ()
) -> Engine:
    """Creates the engine without starting it. `window` is the most tokens that a prompt and its reply can take."""
    folder = Path(bundle.checkpoint)
    weights = folder / checkpoint.weights
    if not weights.exists():
        raise InputError(f"The checkpoint's weights, {weights}, are missing. Convert the model again.")
    if checkpoint.is_classifier:
        return ClassifierEngine(weights, bundle.threads or usable_cpus(), bundle.slots)
    footprint = Footprint.of(bundle, checkpoint, window)
    if checkpoint.engine == "vllm":
        return VllmEngine(bundle, footprint, adapters)
    if checkpoint.engine == "llama.cpp":
        return LlamaCppEngine(
            bundle,
            weights,
            footprint.capacity(),
            adapters,
            sees=checkpoint.sees,
            is_recurrent=footprint.state_bytes > 0,
        )
    from modelyard.serving.engines.transformers import TransformersEngine

    return TransformersEngine(folder, footprint.capacity(), bundle.threads or usable_cpus(), bundle.trust)


class RollingEngine:
    """An engine whose adapters can change while it serves.

    If the running engine cannot load an adapter, a successor is started, and the old engine drains and stops.
    """

    def __init__(self, bundle: Bundle, checkpoint: Checkpoint) -> None:
        self._bundle, self._checkpoint = bundle, checkpoint
        self._engines: list[Engine] = []
        """The one that gets new requests comes last."""
        self._open_requests: Counter[Engine] = Counter()
        self._draining: asyncio.Task[None] | None = None
        self._window = 0

    @property
    def current(self) -> Engine:
        return self._engines[-1]

    async def serve(self, adapters: Sequence[Path], window: int) -> None:
        """Return once new requests can ask for any of these adapters, with up to `window` tokens."""
        if window <= self._window and await self.current.adopt(adapters):
            return
        if self._draining:
            await self._draining  # there is memory for two engines, not for three
        window = max(window, self._window)  # never shrink it, or a waiting request might never fit
        successor = select_engine(self._bundle, self._checkpoint, window, adapters)
        try:
            await successor.start()
        except BaseException:
            await successor.close()
            raise
        if self._engines:
            self._draining = asyncio.create_task(self._drain(self.current))
        self._engines.append(successor)
        self._window = window

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Piece, None]:
        engine = self.current
        self._open_requests[engine] += 1
        try:
            async with aclosing(engine.generate(request)) as pieces:
                async for piece in pieces:
                    yield piece
        finally:
            self._open_requests[engine] -= 1

    async def died(self) -> str:
        while True:
            engine = self.current
            reason = await engine.died()
            if engine is self.current:
                return reason

    async def close(self) -> None:
        if self._draining:
            self._draining.cancel()
        await asyncio.gather(*(engine.close() for engine in self._engines))

    async def _drain(self, engine: Engine) -> None:
        while self._open_requests[engine]:
            await asyncio.sleep(0.05)
        await engine.close()
        self._engines.remove(engine)
        del self._open_requests[engine]


@dataclass(frozen=True)
class AdapterOnEngine:
    """A shared engine, as one of its members sees it."""

    shared: RollingEngine
    adapter: Path

    @property
    def capacity(self) -> Capacity:
        return self.shared.current.capacity

    def health(self) -> EngineHealth:
        return self.shared.current.health()

    def generate(self, request: EngineRequest) -> AsyncGenerator[Piece, None]:
        return self.shared.generate(replace(request, adapter=self.adapter))

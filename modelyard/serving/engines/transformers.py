"""The engine that runs transformers' `generate`, for the architectures that are not served by llama.cpp."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    MinPLogitsWarper,
    StoppingCriteriaList,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.sight import Sight
from modelyard.chat.vocabulary import sees
from modelyard.checkpoints.inspection import inspect_model
from modelyard.checkpoints.loading import load_model
from modelyard.checkpoints.vision import Features, picture_features, picture_inputs
from modelyard.core.errors import TransientError
from modelyard.core.hardware import torch_device
from modelyard.core.redaction import describe
from modelyard.core.schema import Trust
from modelyard.serving.engines.decoding import ReplyText, StopWords, TokenBytes, matcher_for
from modelyard.serving.engines.interface import Capacity, EngineHealth, EngineRequest, Finish, Logprob, Piece

_GREEDY_BELOW = 1e-5  # dividing by less overflows

_REGROUP_AFTER = 3
"""Forming a new batch reads every prompt again, so a batch first runs this many times as long as its prompts took."""

_log = logging.getLogger(__name__)
_FAILURES_UNTIL_DEAD = 3
_CACHED_PICTURES = 16


# Decoding a batch in one call of `generate`, where each reply has its own prompt and settings


class _Sampler:
    """Picks tokens by one reply's own settings. `generate` takes only one set of settings for a whole batch."""

    def __init__(self, request: EngineRequest, index: int, matcher: LLMatcher | None) -> None:
        self._request = request
        self._matcher = matcher
        self._random = torch.Generator().manual_seed(request.seed + index)
        settings = request.sampling
        self._filters = [
            *([TopKLogitsWarper(settings.top_k)] if settings.top_k else []),
            *([TopPLogitsWarper(settings.top_p)] if settings.top_p < 1 else []),
            *([MinPLogitsWarper(settings.min_p)] if settings.min_p else []),
        ]

    def pick(self, logits: torch.Tensor, so_far: list[int]) -> int:
        logits = logits.to("cpu", torch.float32, copy=True)
        if self._matcher is None:
            return self._sample(logits, so_far)
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        # A model's output layer is often padded beyond its tokenizer.
        allowed = torch.nn.functional.pad(allowed, (0, len(logits) - len(allowed)))
        token = self._sample(logits.masked_fill_(allowed == 0, -torch.inf), so_far)
        self._matcher.consume_token(token)
        return token

    def _sample(self, logits: torch.Tensor, so_far: list[int]) -> int:
        request, settings = self._request, self._request.sampling
        if so_far and (settings.presence_penalty or settings.frequency_penalty):
            seen, counts = torch.tensor(so_far).unique(return_counts=True)
            logits[seen] -= settings.presence_penalty + settings.frequency_penalty * counts
        logits[list(request.logit_bias)] += torch.tensor(list(request.logit_bias.values()))
        if request.ignore_eos:
            logits[list(request.stop_tokens)] = -torch.inf
        if settings.effective_temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        scores = logits[None] / settings.effective_temperature
        for keep_likely in self._filters:
            scores = keep_likely(None, scores)
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._random))


class _Reply:
    """One row of a batch. Its state outlives the batch, so it can continue in the next one."""

    def __init__(
        self,
        request: EngineRequest,
        index: int,
        decode: Callable[[list[int]], str],
        emit: Callable[[Piece | Exception], None],
        matcher: LLMatcher | None = None,
        byte_tokenizer: LLTokenizer | None = None,
    ) -> None:
        self.request = request
        self.emit = emit
        self.tokens: list[int] = []
        self.done = False
        self.pictures: list[Features] | None = None
        """What the vision tower made of the prompt's pictures, once it has seen them."""
        self._index = index
        self._sampler = _Sampler(request, index, matcher)
        self._byte_tokenizer = byte_tokenizer
        self._text = ReplyText(decode, request.prompt)
        self._stop_words = StopWords(request.stop_words)

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    @property
    def remaining(self) -> int:
        return self.request.max_tokens - len(self.tokens)

    def step(self, logits: torch.Tensor) -> int:
        token = self._sampler.pick(logits, self.tokens)
        self.tokens.append(token)
        ended = token in self.request.stop_tokens
        last = ended or not self.remaining
        decoded = self._text.advance(self.tokens[:-1] if ended else self.tokens, last=last)
        text = self._stop_words.advance(decoded, last=last)
        finish: Finish | None = (
            "stop" if ended or self._stop_words.stopped else None if self.remaining else "length"
        )
        if finish:
            self.done = True
        logprobs = [] if ended or self.request.top_logprobs is None else [self._logprob(logits, token)]
        if text or finish or logprobs:
            self.emit(Piece(self._index, text, finish, len(self.tokens), logprobs=logprobs))
        return token

    def _logprob(self, logits: torch.Tensor, token: int) -> Logprob:
        assert self._byte_tokenizer is not None
        bytes_of, scores = self._byte_tokenizer.decode_bytes, logits.float().log_softmax(-1)
        likeliest = (
            scores[: self._byte_tokenizer.vocab_size].topk(self.request.top_logprobs or 0).indices.tolist()
        )
        top = [Logprob(bytes_of([other]), float(scores[other])) for other in likeliest]
        return Logprob(bytes_of([token]), float(scores[token]), top)


class _Tower:
    """Runs a model's vision tower, which takes longer than all the rest of a prompt.

    It remembers its latest pictures, since they come again with each turn of a chat and with a draft that is decoded
    again.
    """

    def __init__(self, model: Any, sight: Sight) -> None:
        self.sight = sight
        self._features = lru_cache(_CACHED_PICTURES)(partial(picture_features, model, sight))

    def look(self, replies: Sequence[_Reply]) -> list[Features]:
        for reply in replies:
            if reply.pictures is None and (shown := reply.request.pictures):
                reply.pictures = list(map(self._features, shown.files))
        return [picture for reply in replies for picture in reply.pictures or ()]


def _run_batch(
    model: Any, replies: Sequence[_Reply], others_wait: Callable[[], bool], tower: _Tower | None = None
) -> None:
    """Decodes until all replies are done, or stops earlier to let waiting ones join."""
    pictures = tower.look(replies) if tower else []
    started = time.monotonic()
    regroup_at: float | None = None

    def choose(_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        certain = torch.zeros_like(logits)
        for row, reply in enumerate(replies):
            certain[row, 0 if reply.done else reply.step(logits[row])] = 1
        return certain

    def should_end(ids: torch.Tensor, _scores: object, **_: object) -> torch.Tensor:
        nonlocal regroup_at
        now = time.monotonic()
        regroup_at = regroup_at or now + _REGROUP_AFTER * (now - started)
        end = all(reply.done for reply in replies) or (now > regroup_at and others_wait())
        return torch.full((len(ids),), end, device=ids.device)

    sequences = [(*reply.request.prompt, *reply.tokens) for reply in replies]
    inputs = _left_padded(sequences, model.device)
    model.generate(
        **inputs,
        # Equal ids are not equal prompts if their pictures differ.
        **picture_inputs(tower.sight, inputs["input_ids"], pictures)
        if tower and pictures
        else _shared_prompts(model, sequences),
        max_new_tokens=max(reply.remaining for reply in replies),
        logits_processor=LogitsProcessorList([choose]),
        stopping_criteria=StoppingCriteriaList([should_end]),
    )


def can_share_prefix(model: Any) -> bool:
    """Whether the model's cache can be copied to several rows. A recurrent layer's state may not be."""
    if hasattr(
        model.base_model, "rope_deltas"
    ):  # Qwen with its tower keeps each row's position outside the cache
        return False
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return set(kinds) <= {"full_attention", "sliding_attention", "chunked_attention"}


def _shared_prompts(model: Any, sequences: list[tuple[int, ...]]) -> dict[str, Any]:
    """A cache for all but the last token of each row, with each distinct prompt computed once."""
    distinct = list(dict.fromkeys(sequences))
    if len(distinct) == len(sequences) or min(map(len, distinct)) < 2 or not can_share_prefix(model):
        return {}
    inputs = _left_padded([sequence[:-1] for sequence in distinct], model.device)
    cache = model.generate(**inputs, max_new_tokens=1, return_dict_in_generate=True).get("cache")
    if not hasattr(cache, "reorder_cache"):
        return {}
    cache.reorder_cache(torch.tensor([distinct.index(sequence) for sequence in sequences]))
    return {"cache": cache}


def _left_padded(sequences: Sequence[tuple[int, ...]], device: torch.device) -> dict[str, torch.Tensor]:
    width = max(map(len, sequences))
    ids = [(0,) * (width - len(sequence)) + sequence for sequence in sequences]
    mask = [[0] * (width - len(sequence)) + [1] * len(sequence) for sequence in sequences]
    return {
        "input_ids": torch.tensor(ids, device=device),
        "attention_mask": torch.tensor(mask, device=device),
    }


# The engine


class TransformersEngine:
    def __init__(self, folder: Path, capacity: Capacity, threads: int, trust: Trust) -> None:
        self.capacity = capacity
        self._folder = folder
        self._threads = threads
        self._trust = trust
        self._info = inspect_model(folder, trust)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._token_bytes = TokenBytes(folder)
        self._sight = ChatEncoder.load(folder).sight if sees(folder) else None
        added = self._tokenizer.get_added_tokens_decoder()
        self._special = {id for id, token in added.items() if token.special}
        self._thread = ThreadPoolExecutor(1, "transformers")
        self._open: list[_Reply] = []
        self._arrived = asyncio.Event()
        self._working: asyncio.Task[str] | None = None

    async def start(self) -> None:
        model = await asyncio.get_running_loop().run_in_executor(self._thread, self._load)
        self._working = asyncio.create_task(self._work(model))

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Piece, None]:
        pieces: asyncio.Queue[Piece | Exception] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        if (
            self._sight
        ):  # when the reply is read again for a new batch, this token would be taken for a picture
            request = replace(request, logit_bias={**request.logit_bias, self._sight.token_id: -math.inf})

        def emit(piece: Piece | Exception) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

        def decode(ids: list[int]) -> str:
            kept = [id for id in ids if id in request.shown_tokens or id not in self._special]
            return str(self._tokenizer.decode(kept, skip_special_tokens=False))

        byte_tokenizer, matcher = await self._token_bytes.needed_by(request), None
        if byte_tokenizer and request.constraint is not None:
            matcher = await asyncio.to_thread(matcher_for, request.constraint, byte_tokenizer)
        replies = [
            _Reply(request, index, decode, emit, matcher and matcher.deep_copy(), byte_tokenizer)
            for index in range(request.replies)
        ]
        self._open += replies
        self._arrived.set()
        try:
            unfinished = len(replies)
            while unfinished:
                if isinstance(piece := await pieces.get(), Exception):
                    raise piece
                unfinished -= piece.finish is not None
                yield piece
        finally:
            for reply in replies:
                reply.done = True

    async def adopt(self, adapters: Sequence[Path]) -> bool:
        return not adapters

    def health(self) -> EngineHealth:
        return EngineHealth()  # it runs in the endpoint's process, and stops only with it

    async def died(self) -> str:
        assert self._working is not None
        return await asyncio.shield(self._working)

    async def close(self) -> None:
        for reply in self._open:
            reply.done = True
        if self._working:
            self._working.cancel()
        await asyncio.to_thread(self._thread.shutdown)

    def _load(self) -> Any:
        # A GPU is fastest in the stored precision, and a CPU in float32.
        device = torch_device()
        device_map = {"cpu": None, "cuda": "auto", "mps": "mps"}[device]
        model = load_model(self._folder, self._info, exact=device == "cpu", device_map=device_map)
        torch.set_num_threads(self._threads)
        # The model's own generation config would override each request's settings.
        model.generation_config = GenerationConfig(use_cache=True)
        return model

    async def _work(self, model: Any) -> str:
        loop = asyncio.get_running_loop()
        failures, tower = 0, _Tower(model, self._sight) if self._sight else None
        while True:
            self._arrived.clear()
            if not (batch := self._next_batch()):
                await self._arrived.wait()
                continue
            try:
                await loop.run_in_executor(
                    self._thread, _run_batch, model, batch, self._arrived.is_set, tower
                )
                failures = 0
            except Exception as error:
                _log.error("transformers failed on a batch: %s", describe(error))
                failures += 1
                for reply in self._open if failures == _FAILURES_UNTIL_DEAD else batch:
                    reply.done = True
                    reply.emit(TransientError("The transformers engine failed. The endpoint's log says why."))
                if failures == _FAILURES_UNTIL_DEAD:
                    return f"The transformers engine failed {failures} times in a row: {describe(error)}"

    def _next_batch(self) -> list[_Reply]:
        """The oldest replies that fit together. Rows are padded to one width, which must fit the context."""
        self._open = [reply for reply in self._open if not reply.done]
        batch: list[_Reply] = []
        for reply in self._open:
            rows = [*batch, reply]
            width = max(row.length for row in rows) + max(row.remaining for row in rows)
            fits = width <= self._info.context_length and width * len(rows) <= self.capacity.tokens
            if fits or not batch:
                batch = rows
        return batch

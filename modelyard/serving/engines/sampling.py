"""Picks a token by one reply's own settings. `generate` has only one set for a whole batch."""

import torch
from llguidance import LLMatcher
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from modelyard.serving.engines.interface import EngineRequest

_GREEDY_BELOW = 1e-5  # dividing by less overflows


class Sampler:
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

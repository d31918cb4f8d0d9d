"""vLLM's server, from an environment of its own, on safetensors."""

import asyncio
import secrets
from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer

from modelyard.chat.constraints import Grammar
from modelyard.checkpoints.vllm_server import (
    PICTURES_ROUTE,
    SERVED_NAME,
    lora_options,
    memory_options,
    vllm_command,
)
from modelyard.core.errors import ModelyardError
from modelyard.core.hardware import claimed_bytes, expected_gpus
from modelyard.serving.config import Bundle
from modelyard.serving.engines.decoding import TokenBytes, matcher_for, with_options
from modelyard.serving.engines.inner_server import InnerServer
from modelyard.serving.engines.interface import Capacity, EngineHealth, EngineRequest, Logprob, Piece
from modelyard.serving.engines.sizing import Footprint

_LEAST_TEMPERATURE = 0.01  # vLLM raises a lower one to this, and so would sample where greedy was meant


class VllmEngine:
    def __init__(self, bundle: Bundle, footprint: Footprint, adapters: Sequence[Path] = ()) -> None:
        slots, window = footprint.slots, footprint.window
        self.capacity = Capacity(slots, slots * window)  # vLLM manages its cache by itself
        self._bundle = bundle
        self._token_bytes = TokenBytes(Path(bundle.checkpoint))
        self._options: list[object] = [
            *("--max-model-len", window),
            *("--max-num-seqs", slots),
            *("--tensor-parallel-size", footprint.gpus),
            "--enable-prefix-caching",
            *("--structured-outputs-config", '{"backend": "guidance"}'),
            *(lora_options(adapters) if adapters else ()),
        ]
        self._first_adapters = adapters
        self._adapters: set[Path] = set()
        if expected_gpus() and not claimed_bytes():  # as in a pod, which has its cards to itself
            self._options += ["--gpu-memory-utilization", 0.7 if bundle.reward_model else 0.9]
        else:
            # A tenth is added for the blocks that vLLM keeps to itself.
            cache_bytes = footprint.capacity().tokens * footprint.token_bytes + footprint.state_bytes
            self._options += memory_options(footprint.weight_bytes, cache_bytes * 11 // 10)
        self._server = InnerServer("vllm", bundle.stall_seconds)

    async def start(self) -> None:
        bundle, socket = self._bundle, self._server.socket
        await self._server.start(
            vllm_command(bundle.programs, Path(bundle.checkpoint), bundle.trust, socket, self._options)
        )
        await self._load(self._first_adapters)

    async def adopt(self, adapters: Sequence[Path]) -> bool:
        with suppress(ModelyardError):  # as for a rank above the one that it started with
            await self._load(adapters)
        return set(adapters) <= self._adapters

    async def _load(self, adapters: Sequence[Path]) -> None:
        for folder in set(adapters) - self._adapters:
            # vLLM keys its prefix cache by this name. The path is safe for that, since a stored folder never changes.
            await self._server.tell(
                "/v1/load_lora_adapter", {"lora_name": str(folder), "lora_path": str(folder)}
            )
            self._adapters.add(folder)

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Piece, None]:
        tokens: Counter[int] = Counter()
        byte_tokenizer = await self._token_bytes.needed_by(request)
        # Check the schema now, because vLLM would fail only once it has begun to stream.
        if byte_tokenizer and request.constraint is not None:
            await asyncio.to_thread(matcher_for, request.constraint, byte_tokenizer)
        route = PICTURES_ROUTE if request.pictures else "/v1/completions"
        async with aclosing(self._server.events(route, _body(request))) as events:
            async for event in events:
                for choice in event["choices"]:
                    index, text, reason = choice["index"], choice["text"], choice.get("finish_reason")
                    tokens[index] += len(choice.get("token_ids") or ())
                    logprobs = (
                        _logprobs(choice, request, byte_tokenizer)
                        if byte_tokenizer and choice.get("logprobs")
                        else []
                    )
                    if reason in ("stop", "length"):
                        yield Piece(index, text, reason, tokens[index], logprobs=logprobs)
                    elif text or logprobs:
                        yield Piece(index, text, None, tokens[index], logprobs=logprobs)

    def health(self) -> EngineHealth:
        return self._server.health()

    async def died(self) -> str:
        return await self._server.died()

    async def close(self) -> None:
        await self._server.close()


def _logprobs(
    choice: Mapping[str, Any], request: EngineRequest, byte_tokenizer: LLTokenizer
) -> list[Logprob]:
    def read(token: int, scores: Mapping[str, float]) -> Logprob:
        by_id = {int(name.removeprefix("token_id:")): score for name, score in scores.items()}
        likeliest = sorted(by_id, key=lambda id: -by_id[id])[: request.top_logprobs]
        top = [Logprob(byte_tokenizer.decode_bytes([id]), by_id[id]) for id in likeliest]
        return Logprob(byte_tokenizer.decode_bytes([token]), by_id[token], top)

    reported = choice["logprobs"].get("top_logprobs") or [  # the route for pictures has the chat API's format
        {each["token"]: each["logprob"] for each in (step, *step["top_logprobs"])}
        for step in choice["logprobs"].get("content") or ()
    ]
    sampled = zip(choice["token_ids"], reported, strict=True)
    return [read(token, scores) for token, scores in sampled if token not in request.stop_tokens]


def _body(request: EngineRequest) -> Mapping[str, Any]:
    body: dict[str, Any] = {"model": str(request.adapter or SERVED_NAME), "stream": True}
    if not request.cache_prompt:
        body["cache_salt"] = secrets.token_hex(16)  # a new salt matches nothing in the cache
    if request.pictures:
        body |= {"sampling_params": _sampling(request), "output_mode": "text"}
        return body | request.pictures.for_vllm(request.prompt)
    fields = {"add_special_tokens": False, "return_token_ids": True, "return_tokens_as_token_ids": True}
    return body | fields | _sampling(request) | {"prompt": request.prompt}


def _sampling(request: EngineRequest) -> dict[str, Any]:
    sampling, temperature = request.sampling, request.sampling.effective_temperature
    body: dict[str, Any] = {
        "n": request.replies,
        "max_tokens": request.max_tokens,
        "seed": request.seed,
        # vLLM refuses several greedy replies and a top_p of 0. Keeping one token is the same thing.
        **(
            {"temperature": 1.0, "top_k": 1}
            if temperature < _LEAST_TEMPERATURE or sampling.top_p == 0
            else {"temperature": temperature, "top_k": sampling.top_k or -1, "top_p": sampling.top_p}
        ),
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "logit_bias": {str(token): bias for token, bias in request.logit_bias.items()} or None,
        "stop": request.stop_words,
        "stop_token_ids": [] if request.ignore_eos else list(request.stop_tokens),
        "ignore_eos": request.ignore_eos,
    }
    if request.shown_tokens:  # vLLM can keep either all special tokens or none
        body |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    if isinstance(request.constraint, Grammar):
        body["structured_outputs"] = {"grammar": request.constraint.lark()}
    elif request.constraint is not None:
        body["structured_outputs"] = {"json": with_options(request.constraint)}
    if request.top_logprobs is not None:
        body["logprobs"] = request.top_logprobs
    return body

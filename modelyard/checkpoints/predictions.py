"""What each engine predicts at the compared positions of some passages, passage after passage."""

import json
import math
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple

from modelyard.checkpoints.divergence import REPORTED_TOKENS, Prediction
from modelyard.checkpoints.kv_cache import cache_bytes_per_token
from modelyard.checkpoints.passages import Passage
from modelyard.checkpoints.programs import VllmProgram
from modelyard.checkpoints.vllm_server import lora_options, memory_options, running_vllm
from modelyard.core.errors import ModelyardError
from modelyard.core.gpus import visible_gpus
from modelyard.core.hardware import usable_cpus
from modelyard.core.trust import Trust

Advance = Callable[[int], None]
"""A callback that is told how many positions are done."""

_SLOTS = 8
_SLOT_LENGTH = 256
_VLLM_CACHE_TOKENS = 4096


def from_transformers(
    model: Any, passages: Sequence[Passage], top: int, advance: Advance
) -> list[Prediction]:
    import torch

    predictions: list[Prediction] = []
    for passage in passages:
        with torch.inference_mode():
            ids = torch.tensor([passage.ids], device=model.device)
            output = model(input_ids=ids, use_cache=False, **_only_last(model, passage.compared))
            logits = output.logits[0, -passage.compared :]
            values, tokens = logits.float().log_softmax(-1).topk(min(top, logits.shape[-1]))
        if values.isnan().any():
            raise ModelyardError(
                "The model predicts no numbers. If training diverged, lower `training.learning_rate`."
            )
        predictions += [
            dict(zip(*row, strict=True)) for row in zip(tokens.tolist(), values.tolist(), strict=True)
        ]
        advance(len(predictions))
    return predictions


def _only_last(model: Any, positions: int) -> dict[str, int]:
    """The argument that computes logits for the last positions only, where the architecture has it."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return {"logits_to_keep": positions} if "logits_to_keep" in signature(base.forward).parameters else {}


def from_llama_cpp(
    path: Path, passages: Sequence[Passage], letter_id: int, advance: Advance, adapter: Path | None = None
) -> list[Prediction]:
    """llama.cpp's predictions. It reports only on what it generates, so each is a one-token request.

    Its prompt cache makes that one step of decoding, and several passages step together. It says nothing
    about a token that is part of a character, so it is made to pick `letter_id`; what it reports is unbiased.
    """
    request = {"n_predict": 1, "n_probs": REPORTED_TOKENS, "logit_bias": [[letter_id, 1000]], "top_k": 1}
    found: list[list[Prediction]] = [[] for _ in passages]
    with llama_cpp(path, adapter) as engine:
        for first in range(0, len(passages), _SLOTS):
            group = range(first, min(first + _SLOTS, len(passages)))
            while open_ := [at for at in group if len(found[at]) < passages[at].compared]:
                prompts = [
                    passages[at].ids[: len(passages[at].ids) - passages[at].compared + len(found[at]) + 1]
                    for at in open_
                ]
                for at, answer in zip(open_, engine.complete(request | {"prompt": prompts}), strict=True):
                    steps = (answer.get("logprobs") or {}).get("content") or [{"top_logprobs": []}]
                    found[at].append(
                        {t["id"]: t["logprob"] for t in steps[0]["top_logprobs"] if _is_number(t["logprob"])}
                    )
                advance(sum(map(len, found)))
    return [prediction for predictions in found for prediction in predictions]


def from_vllm(
    program: VllmProgram,
    folder: Path,
    trust: Trust,
    passages: Sequence[Passage],
    advance: Advance,
    adapter: Path | None = None,
) -> list[Prediction]:
    gpus, longest = max(1, len(visible_gpus())), max(len(passage.ids) for passage in passages)
    weight_bytes = sum(path.stat().st_size for path in folder.glob("*.safetensors")) // gpus
    options = [
        *("--max-model-len", longest + 2, "--max-num-seqs", 1, "--max-logprobs", REPORTED_TOKENS),
        *("--tensor-parallel-size", gpus, "--enforce-eager"),
        *memory_options(weight_bytes, _VLLM_CACHE_TOKENS * cache_bytes_per_token(folder, gpus)),
    ]
    request: dict[str, Any] = {"max_tokens": 1, "prompt_logprobs": REPORTED_TOKENS}
    if adapter:
        module = {"name": "adapter", "path": str(adapter)}
        options += [*lora_options([adapter]), "--lora-modules", json.dumps(module)]
        request["model"] = module["name"]
    predictions: list[Prediction] = []
    with running_vllm(program, folder, trust, options) as complete:
        for passage in passages:
            # vLLM reports the prediction for each prompt token, so one more token brings out the last one.
            prompt = [*passage.ids, passage.ids[-1]]
            answer = complete(request | {"prompt": prompt})
            predictions += [
                {int(id): each["logprob"] for id, each in position.items() if each["rank"] <= REPORTED_TOKENS}
                for position in answer["prompt_logprobs"][-passage.compared :]
            ]
            advance(len(predictions))
    return predictions


class LlamaCpp(NamedTuple):
    complete: Callable[[dict[str, Any]], list[dict[str, Any]]]
    """Answers a completion request, with one answer for each prompt."""
    detokenize: Callable[[list[int]], str]
    """The text that it writes for ids, with that of control tokens."""


@contextmanager
def llama_cpp(path: Path, adapter: Path | None = None) -> Iterator[LlamaCpp]:
    import httpx
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    params.lora_adapters = [xllamacpp.CommonAdapterLoraInfo(str(adapter), 1.0)] if adapter else []
    params.hostnames, params.port = ["127.0.0.1"], 0
    params.api_keys = [
        key := secrets.token_hex()
    ]  # it always opens a port, which nobody else is meant to use
    params.n_parallel, params.n_ctx = _SLOTS, _SLOTS * _SLOT_LENGTH
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = usable_cpus()
    params.cache_ram_mib = params.n_ctx_checkpoints = 0
    params.warmup = params.ui = params.fit_params = False
    params.chat_template = "chatml"  # unused, but llama.cpp will not start on a template that it cannot parse
    params.verbosity = 1
    try:
        servers = [xllamacpp.Server(params)]
    except RuntimeError as error:
        raise ModelyardError(f"llama.cpp cannot load {path.name}: {error}") from error

    def complete(request: dict[str, Any]) -> list[dict[str, Any]]:
        answer = servers[0].handle_completions(request)
        if "choices" not in answer:
            raise ModelyardError(f"llama.cpp cannot run {path.name}: {answer}")
        return sorted(answer["choices"], key=lambda choice: choice["index"])

    def detokenize(ids: list[int]) -> str:
        url, headers = f"{servers[0].listening_address}/detokenize", {"authorization": f"Bearer {key}"}
        answer = httpx.post(url, json={"tokens": ids}, headers=headers, timeout=None, trust_env=False)
        if answer.is_error:
            raise ModelyardError(
                f"{path.name} lacks some of its tokenizer's tokens. Use the model's own tokenizer."
            )
        return str(answer.json()["content"])

    try:
        yield LlamaCpp(complete, detokenize)
    finally:
        servers.clear()  # it stops when its last reference goes


def _is_number(value: float | None) -> bool:
    return value is not None and math.isfinite(value)

"""llama.cpp's server, from the xllamacpp wheel or any `llama-server` build, on a GGUF file."""

import json
import re
from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelyard.chat.constraints import Grammar
from modelyard.checkpoints.projector import PICTURE_TOKEN_LIMITS, PROJECTOR_FILE, media_marker
from modelyard.core.errors import InputError, TransientError
from modelyard.core.hardware import usable_cpus, usable_memory
from modelyard.core.processes import python_module
from modelyard.serving.config import Bundle
from modelyard.serving.engines.decoding import StopWords, with_options
from modelyard.serving.engines.inner_server import InnerServer
from modelyard.serving.engines.interface import Capacity, EngineHealth, EngineRequest, Finish, Logprob, Piece

_PENALTY_WINDOW = 64
_OLDEST_TO_CACHE_RECURRENT = 11_549  # the oldest build that is known to; 9222 does not
_PICTURE_FLAGS = {
    "projector": "--mmproj",
    "image_min_tokens": "--image-min-tokens",
    "image_max_tokens": "--image-max-tokens",
}
_SAVED_CHATS_MIB = 1024
_NGRAMS = {"n_match": 3, "n_min": 1, "n_max": 4}  # on a CPU, each drafted token that is wrong costs time
# llama.cpp parses even a plain completion as a chat message, and some builds then fail it for a broken character.
_PARSE_NOTHING = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})


class LlamaCppEngine:
    def __init__(
        self,
        bundle: Bundle,
        weights: Path,
        capacity: Capacity,
        adapters: Sequence[Path],
        *,
        sees: bool = False,
        is_recurrent: bool = False,
    ) -> None:
        self.capacity = capacity
        self._program = bundle.programs.find_llama_server()
        self._adapters = list(adapters)
        self._settings = server_settings(weights, capacity, bundle.threads or usable_cpus())
        if bundle.speculate:
            self._settings["ngrams"] = _NGRAMS
        if sees:
            self._settings |= {"projector": str(weights.with_name(PROJECTOR_FILE)), **PICTURE_TOKEN_LIMITS}
        if adapters:
            # A saved prompt does not record which adapter computed it, so saving prompts is turned off.
            self._settings |= {
                "adapters": list(map(str, adapters)),
                "cache_ram_mib": 0,
                "n_ctx_checkpoints": 0,
            }
        self._server = InnerServer("llama.cpp", bundle.stall_seconds)
        self._open_requests: Counter[Path | None] = Counter()
        self._last_read: object = None
        self._marker = ""
        self._is_recurrent, self._caches = is_recurrent, True

    async def start(self) -> None:
        socket = self._server.socket
        if self._program:
            # Only this user can open the socket, so a key that is meant for another server is left out.
            server = ["env", "-uLLAMA_API_KEY", self._program, "--host", socket]
            command = python_module("modelyard.core.supervisor", socket, *server, *_flags(self._settings))
        else:
            command = python_module("modelyard.serving.engines.launcher", socket, json.dumps(self._settings))
        await self._server.start(command)
        properties = await self._server.get("/props")
        self._marker = media_marker(properties)
        if self._program and self._is_recurrent:
            # An older build aborts when it finds a whole prompt in the cache of a model with recurrent layers.
            build = re.match(r"b(\d+)", str(properties.get("build_info")))
            self._caches = build is not None and int(build[1]) >= _OLDEST_TO_CACHE_RECURRENT

    async def adopt(self, adapters: Sequence[Path]) -> bool:
        return set(adapters) <= set(self._adapters)  # llama.cpp loads adapters only at startup

    async def generate(self, request: EngineRequest) -> AsyncGenerator[Piece, None]:
        # llama.cpp reports a logprob of 0 for a drafted token.
        if "ngrams" in self._settings and request.top_logprobs is not None:
            raise InputError("This model has `speculate: true`, and so gives no logprobs. Deploy it without.")
        request = request if self._caches else replace(request, cache_prompt=False)
        warm_up = replace(request, replies=1, max_tokens=1, constraint=None, top_logprobs=None)
        needs_warm_up, self._last_read = self._needs_warm_up(request), None
        self._open_requests[request.adapter] += 1
        try:
            warmed = [piece async for piece in self._complete(warm_up)] if needs_warm_up else []
            async with aclosing(self._complete(request)) as pieces:
                async for piece in pieces:
                    self._last_read = _what_is_read(request)
                    yield replace(piece, cached_tokens=warmed[-1].cached_tokens) if warmed else piece
        finally:
            self._open_requests[request.adapter] -= 1

    def health(self) -> EngineHealth:
        return self._server.health()

    async def died(self) -> str:
        return await self._server.died()

    async def close(self) -> None:
        await self._server.close()

    def _needs_warm_up(self, request: EngineRequest) -> bool:
        """Whether to cache the prompt first, so that this request gets the same reply as its repeats will.

        After a cache hit, the prompt's last token is computed alone, which gives other floating-point rounding than
        computing it in a batch with the rest of the prompt.
        """
        must_repeat = request.sampling.seed is not None or request.sampling.effective_temperature == 0
        cached = self._last_read == _what_is_read(request)
        batched = self._open_requests[request.adapter] > 0  # then its rounding depends on the others anyway
        return must_repeat and request.cache_prompt and not cached and not batched

    async def _complete(self, request: EngineRequest) -> AsyncGenerator[Piece, None]:
        replies = [_Reply(request, index, self._marker) for index in range(request.replies)]
        body = _body(request, self._marker) | self._adapter_fields(request)
        reading = replies
        while reading:
            async with aclosing(self._server.events("/completion", body)) as events:
                async for event in events:
                    reply = reading[event["index"]]
                    if reply.is_running and (piece := reply.read(event)):
                        yield piece
                    if not any(each.is_running for each in reading):
                        break
            reading = [reply for reply in replies if reply.is_interrupted][:1]
            for reply in reading:
                body |= reply.resume()

    def _adapter_fields(self, request: EngineRequest) -> dict[str, Any]:
        """The fields that select the request's adapter.

        llama.cpp applies all adapters if none is named, and applies none if it lacks the named one.
        """
        if not self._adapters:
            return {}
        if request.adapter not in self._adapters:
            raise TransientError("This model has left the engine.")
        return {"lora": [{"id": self._adapters.index(request.adapter), "scale": 1.0}]}


class _Reply:
    """Reads one reply from llama.cpp's events.

    llama.cpp mistakes some ordinary tokens for control tokens because of their spelling, such as the `</s>` of Qwen
    and Gemma 3. It writes no text for them and may stop there, so they are decoded here and the reply is resumed.
    """

    def __init__(self, request: EngineRequest, index: int, marker: str = "") -> None:
        self._request, self._index, self._marker = request, index, marker
        # Stop words are matched here, because llama.cpp drops a partial one when the token limit ends the reply.
        self._stop_words = StopWords(request.stop_words)
        self._written: list[int | str] = []
        """The reply's ids. A character of several tokens is kept as text, since llama.cpp sends only its last id."""
        self._tokens = self._resumed_at = self._cached = 0
        self._last_was_spelt = False
        self.is_running, self.is_interrupted = True, False

    def read(self, event: Mapping[str, Any]) -> Piece | None:
        request, text, ended = self._request, event["content"], False
        tokens = self._resumed_at + event["tokens_predicted"]
        if not event["stop"]:
            token = event["tokens"][-1]
            if ended := token in request.stop_tokens:  # the file's end tokens need not be the template's
                text = text.removesuffix(request.stop_tokens[token])
            # Under a schema, such a token can only be the grammar's end.
            spelt = "" if text or ended or request.constraint is not None else request.decode([token])
            text, self._last_was_spelt = text or spelt, bool(spelt)
            self._written.append(token if tokens == self._tokens + 1 else text)
        elif event["stop_type"] == "eos" and self._last_was_spelt and tokens < request.max_tokens:
            self.is_running, self.is_interrupted = False, True
            return None
        self._tokens = tokens
        if not self._resumed_at:
            self._cached = max(0, event.get("timings", {}).get("cache_n", 0))
        text = self._stop_words.advance(text, last=ended or event["stop"])
        finish: Finish | None = None
        if ended or self._stop_words.stopped:
            finish = "stop"
        elif event["stop"]:
            finish = "length" if event["stop_type"] == "limit" or self._last_was_spelt else "stop"
        self.is_running, logprobs = finish is None, _logprobs(event, request)
        piece = Piece(self._index, text, finish, tokens, self._cached, logprobs)
        return piece if text or logprobs or finish else None

    def resume(self) -> dict[str, Any]:
        """The fields of a request that continues this reply."""
        request, self._resumed_at = self._request, self._tokens
        self.is_running, self.is_interrupted, self._last_was_spelt = True, False, False
        return {
            "prompt": _prompt(request, self._marker, self._written),
            "n_cmpl": 1,
            "n_predict": request.max_tokens - self._tokens,
            "seed": request.seed + self._index + self._tokens * request.replies,
        }


def server_settings(weights: Path, capacity: Capacity, threads: int) -> dict[str, Any]:
    """Fields of llama.cpp's `common_params`, besides `model`, `projector`, `threads`, `adapters` and `ngrams`."""
    return {
        "model": str(weights),
        "threads": threads,
        "n_parallel": capacity.slots,
        "n_ctx": capacity.tokens,
        # One cache for all slots: replies share their prompt, and any slots can form one batch.
        "kv_unified": True,
        "cache_ram_mib": min(_SAVED_CHATS_MIB, usable_memory() // 16 >> 20),
        "n_ctx_checkpoints": 4,
        "fit_params": False,
        # It is sent ids, so a template in the file that it cannot parse must not stop it.
        "use_jinja": False,
        "chat_template": "chatml",
        "ui": False,
        "endpoint_slots": False,
        "verbosity": 1,
    }


def _flags(settings: Mapping[str, Any]) -> list[object]:
    """`server_settings` as command-line arguments for `llama-server`."""
    adapters = ",".join('"' + path.replace('"', '""') + '"' for path in settings.get("adapters", ()))
    ngrams = [
        word
        for name, value in settings.get("ngrams", {}).items()
        for word in (f"--spec-ngram-mod-{name.replace('_', '-')}", value)
    ]
    pictures = [
        word for name, flag in _PICTURE_FLAGS.items() if name in settings for word in (flag, settings[name])
    ]
    return [
        *pictures,
        *(("--spec-type", "ngram-mod", *ngrams) if ngrams else ()),
        *(("--lora", adapters) if adapters else ()),
        *("--model", settings["model"]),
        *("--threads", settings["threads"]),
        *("--parallel", settings["n_parallel"]),
        *("--ctx-size", settings["n_ctx"]),
        *("--cache-ram", settings["cache_ram_mib"]),
        *("--ctx-checkpoints", settings["n_ctx_checkpoints"]),
        *("--chat-template", settings["chat_template"]),
        *("--verbosity", settings["verbosity"]),
        *("--gpu-layers", "all", "--fit", "off"),
        *("--kv-unified", "--no-jinja", "--no-slots"),
    ]


def _logprobs(event: Mapping[str, Any], request: EngineRequest) -> list[Logprob]:
    def read(token: Mapping[str, Any]) -> Logprob:
        top = [read(other) for other in token.get("top_logprobs", [])[: request.top_logprobs]]
        return Logprob(bytes(token["bytes"]), token["logprob"], top)

    sampled = event.get("completion_probabilities", ())
    return [read(token) for token in sampled if token["id"] not in request.stop_tokens]


def _constraint_fields(constraint: Mapping[str, Any] | Grammar | None) -> dict[str, Any]:
    if isinstance(constraint, Grammar):
        return {"grammar": constraint.gbnf()}
    return {} if constraint is None else {"json_schema": with_options(constraint)}


def _what_is_read(request: EngineRequest) -> object:
    return request.adapter, request.prompt, request.pictures and request.pictures.files


def _prompt(request: EngineRequest, marker: str, written: Sequence[int | str] = ()) -> object:
    ids = [*request.prompt, *written]
    return request.pictures.for_llama_cpp(ids, marker) if request.pictures else ids


def _body(request: EngineRequest, marker: str = "") -> dict[str, Any]:
    sampling = request.sampling
    banned = [[token, False] for token in request.stop_tokens] if request.ignore_eos else []
    return {
        "prompt": _prompt(request, marker),
        "n_cmpl": request.replies,
        "n_predict": request.max_tokens,
        "seed": request.seed,
        "samplers": ["penalties", "top_k", "temperature", "top_p", "min_p"],  # as the other engines do
        "temperature": sampling.effective_temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repeat_last_n": _PENALTY_WINDOW,
        "repeat_penalty": 1.0,
        "logit_bias": [*request.logit_bias.items(), *banned],
        "preserved_tokens": [*request.stop_tokens.values(), *request.shown_tokens.values()],  # shown as text
        "ignore_eos": request.ignore_eos,
        "cache_prompt": request.cache_prompt,
        "chat_parser": _PARSE_NOTHING,
        **_constraint_fields(request.constraint),
        "n_probs": 0 if request.top_logprobs is None else max(request.top_logprobs, 1),
        # Always streamed: llama.cpp notices a disconnect when it next writes.
        "stream": True,
        "return_tokens": True,
        # The timings hold the count of cached tokens, and a stop word can end a reply at any token.
        "timings_per_token": True,
        "response_fields": [
            *("index", "content", "stop", "stop_type"),
            *("tokens", "tokens_predicted", "timings", "completion_probabilities"),
        ],
    }

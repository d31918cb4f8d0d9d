"""The gate: compares a checkpoint, as its engine runs it, with the unquantized model and its tokenizer."""

import json
import math
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from inspect import signature
from itertools import starmap, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple, Protocol

from modelyard.checkpoints.config import (
    CHECKPOINT_FILE,
    Checkpoint,
    GateLimits,
    GateReport,
    Measurement,
    Profile,
    Quantization,
    VllmProgram,
    cache_bytes_per_token,
    judge,
)
from modelyard.checkpoints.conversion import Converter
from modelyard.checkpoints.inspection import inspect_model
from modelyard.checkpoints.passages import Passage, choose_passages
from modelyard.checkpoints.projector import PICTURE_TOKEN_LIMITS, PROJECTOR_FILE, media_marker
from modelyard.checkpoints.vllm_server import lora_options, memory_options, running_vllm, tensor_parallel_size
from modelyard.core.errors import InputError, ModelyardError
from modelyard.core.hardware import usable_cpus
from modelyard.core.reporting import Reporter
from modelyard.core.schema import Trust

Prediction = Mapping[int, float]
"""The log-probabilities of the most likely next tokens."""

COMPARED_TOKENS = 100
REPORTED_TOKENS = 160
"""Engines report more tokens than are compared, so that nearly all of the reference's tokens are among theirs."""
_UNREPORTED: Prediction = {}
"""Stands for a position that an engine cannot be asked about, which is not compared."""
_NEGLIGIBLE = 1e-7  # a floor on probabilities, so that none is zero

Advance = Callable[[int], None]
"""A callback that is told how many positions are done."""

_LLAMA_SLOTS = 8
_LLAMA_SLOT_LENGTH = 256
_VLLM_CACHE_TOKENS = 4096
_MOST_UNPACKED = 4  # from 4 bits to 16
_BATCH_TOKENS = 8192
_BATCH_POSITIONS = 512  # each takes a row of logits, which is a megabyte for the largest vocabularies


# Comparing next-token distributions of which only the most likely tokens are known.


def kl_divergence(reference: Prediction, engine: Prediction) -> float:
    """KL(reference || engine), over the reference's tokens and one class for all the rest.

    The probability that the engine did not report is divided among its unreported tokens in the reference's
    proportions. None of them gets more than the least likely token that it did report.
    """
    p = {token: math.exp(value) for token, value in reference.items()}
    q = {token: math.exp(value) for token, value in engine.items()}
    unreported_p = 1 - sum(share for token, share in p.items() if token in q)
    ratio = max(1 - sum(q.values()), _NEGLIGIBLE) / max(unreported_p, _NEGLIGIBLE)
    ceiling = min(q.values(), default=0)
    pairs = [(share, q.get(token, min(share * ratio, ceiling))) for token, share in p.items()]
    rest = max(1 - sum(p.values()), _NEGLIGIBLE), max(1 - sum(share for _, share in pairs), _NEGLIGIBLE)
    return max(0, sum(a * math.log(a / max(b, 1e-30)) for a, b in [*pairs, rest] if a))


def same_top_token(reference: Prediction, engine: Prediction) -> bool:
    return max(reference, key=reference.__getitem__) == max(engine, key=engine.__getitem__, default=None)


# Getting predictions from each engine. Each function returns one for every compared position, passage by passage.


def from_transformers(
    model: Any, passages: Sequence[Passage], top: int, advance: Advance
) -> list[Prediction]:
    import torch

    predictions: list[Prediction] = []
    # A model that runs a layer at a time reads all its weights from disk on each pass, so it takes batches.
    batches = _batches(passages) if hasattr(model, "stream") else ([each] for each in passages)
    for batch in batches:
        with torch.inference_mode():
            logits = _logits_of_one(model, *batch) if len(batch) == 1 else _logits_of_many(model, batch)
            values, tokens = logits.float().log_softmax(-1).topk(min(top, logits.shape[-1]))
        if values.isnan().any():
            raise ModelyardError(
                "The model's predictions are NaN. If training diverged, lower `training.learning_rate`."
            )
        predictions += [
            dict(zip(*row, strict=True)) for row in zip(tokens.tolist(), values.tolist(), strict=True)
        ]
        advance(len(predictions))
    return predictions


def _batches(passages: Sequence[Passage]) -> Iterator[list[Passage]]:
    batch: list[Passage] = []
    for passage in passages:
        grown = [*batch, passage]
        tokens = len(grown) * max(len(each.ids) for each in grown)
        is_full = tokens > _BATCH_TOKENS or sum(each.compared for each in grown) > _BATCH_POSITIONS
        if batch and (is_full or any(each.pictures for each in grown)):
            yield batch
            grown = [passage]
        batch = grown
    if batch:
        yield batch


def _logits_of_one(model: Any, passage: Passage) -> Any:
    import torch

    ids = torch.tensor([passage.ids], device=model.device)
    options: dict[str, Any] = _last_logits_option(model, passage.compared)
    if pictures := passage.pictures:
        from modelyard.checkpoints.vision import picture_features, picture_inputs

        features = [picture_features(model, pictures.sight, file) for file in pictures.files]
        options |= picture_inputs(pictures.sight, ids, features)
    output = model(input_ids=ids, use_cache=False, **options)
    return output.logits[0, -passage.compared :]


def _logits_of_many(model: Any, batch: list[Passage]) -> Any:
    """The logits of every compared position, from one pass. The padding comes last, where no real token sees it."""
    import torch

    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each.ids) for each in batch], batch_first=True)
    compared = torch.zeros_like(ids, dtype=torch.bool)
    for row, passage in zip(compared, batch, strict=True):
        row[len(passage.ids) - passage.compared : len(passage.ids)] = True
    # `logits_to_keep` cannot keep other positions in each row, so they are picked out in front of the head.
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, hidden: hidden[0][compared][None]):
        return model(input_ids=ids.to(model.device), use_cache=False).logits[0]


def _last_logits_option(model: Any, positions: int) -> dict[str, int]:
    """The argument that computes logits for the last positions only, where the architecture has it."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return {"logits_to_keep": positions} if "logits_to_keep" in signature(base.forward).parameters else {}


def from_llama_cpp(
    path: Path, passages: Sequence[Passage], letter_id: int, advance: Advance, adapter: Path | None = None
) -> list[Prediction]:
    """Return llama.cpp's predictions.

    It reports probabilities only for tokens that it generates, so each position takes a one-token request. With the
    prompt cache that costs one decoding step, and several passages are decoded together.

    It reports nothing when it generates a token that is only part of a character, so a logit bias forces it to
    generate `letter_id`. The bias does not affect the reported probabilities.
    """
    with_pictures = [passage for passage in passages if passage.pictures]  # they come last
    passages = passages[: len(passages) - len(with_pictures)]
    request = {"n_predict": 1, "n_probs": REPORTED_TOKENS, "logit_bias": [[letter_id, 1000]], "top_k": 1}
    found: list[list[Prediction]] = [[] for _ in passages]
    with llama_cpp(path, adapter) as engine:
        for first in range(0, len(passages), _LLAMA_SLOTS):
            group = range(first, min(first + _LLAMA_SLOTS, len(passages)))
            while unfinished := [at for at in group if len(found[at]) < passages[at].compared]:
                prompts = [
                    passages[at].ids[: len(passages[at].ids) - passages[at].compared + len(found[at]) + 1]
                    for at in unfinished
                ]
                for at, answer in zip(
                    unfinished, engine.complete(request | {"prompt": prompts}), strict=True
                ):
                    steps = (answer.get("logprobs") or {}).get("content") or [{"top_logprobs": []}]
                    found[at].append(_reported(steps[0]))
                advance(sum(map(len, found)))
    if with_pictures:
        with llama_cpp(path, adapter, max(len(passage.ids) for passage in with_pictures)) as engine:
            for passage in with_pictures:
                found.append(_along_reply(engine, passage, letter_id))
                advance(sum(map(len, found)))
    return [prediction for predictions in found for prediction in predictions]


def _along_reply(engine: "_LlamaCpp", passage: Passage, letter_id: int) -> list[Prediction]:
    """The predictions for a reply to pictures, from a request whose grammar allows nothing but that reply.

    A prompt with pictures is text, so it cannot grow by a token at a time as the others do. Neither text nor a grammar
    can hold part of a character, so the positions inside one are left out, and a new request starts behind it.
    """
    assert passage.pictures is not None
    ids, decode = passage.ids, passage.pictures.encoder.decode
    start = len(ids) - passage.compared + 1
    found = [_UNREPORTED] * passage.compared
    for at in range(start, len(ids) + 1):
        if found[at - start] is not _UNREPORTED or decode(ids[start:at]).endswith("\ufffd"):
            continue
        forced = [*takewhile(lambda id: "\ufffd" not in decode([id]), ids[at:]), letter_id]
        request = {
            "prompt": passage.pictures.for_llama_cpp(ids[:at], engine.marker),
            "grammar": "root ::= " + " ".join(f"<[{id}]>" for id in forced),
            "n_predict": len(forced),
            "n_probs": REPORTED_TOKENS,
        }
        for event in engine.stream(request):
            for step in event.get("completion_probabilities", ()):
                found[at - start + event["tokens_predicted"] - 1] = _reported(step)
    if found[0] is _UNREPORTED:
        raise ModelyardError("llama.cpp predicts nothing after a picture. Set `engine: transformers`.")
    return found


def _reported(step: Mapping[str, Any]) -> Prediction:
    return {each["id"]: each["logprob"] for each in step["top_logprobs"] if _is_finite(each["logprob"])}


def _from_vllm(
    program: VllmProgram,
    folder: Path,
    trust: Trust,
    passages: Sequence[Passage],
    advance: Advance,
    adapter: Path | None = None,
) -> list[Prediction]:
    gpus, longest = tensor_parallel_size(folder), max(len(passage.ids) for passage in passages)
    weight_bytes = sum(path.stat().st_size for path in folder.glob("*.safetensors")) // gpus
    options = [
        *("--max-model-len", longest + 2, "--max-num-seqs", 1, "--max-logprobs", REPORTED_TOKENS),
        *("--tensor-parallel-size", gpus, "--enforce-eager"),
        *memory_options(weight_bytes, _VLLM_CACHE_TOKENS * cache_bytes_per_token(folder, gpus)),
    ]
    sampling = {"max_tokens": 1, "prompt_logprobs": REPORTED_TOKENS}
    request: dict[str, Any] = {}
    if adapter:
        module = {"name": "adapter", "path": str(adapter)}
        options += [*lora_options([adapter]), "--lora-modules", json.dumps(module)]
        request["model"] = module["name"]
    predictions: list[Prediction] = []
    with running_vllm(program, folder, trust, options) as complete:
        for passage in passages:
            # vLLM reports the prediction of each prompt token, so an extra token is needed to get the last
            # prediction.
            prompt = [*passage.ids, passage.ids[-1]]
            if passage.pictures:
                answer = complete(request | passage.pictures.for_vllm(prompt) | {"sampling_params": sampling})
            else:
                answer = complete(request | sampling | {"prompt": prompt})
            predictions += [
                {int(id): each["logprob"] for id, each in position.items() if each["rank"] <= REPORTED_TOKENS}
                for position in answer["prompt_logprobs"][-passage.compared :]
            ]
            advance(len(predictions))
    return predictions


class _LlamaCpp(NamedTuple):
    complete: Callable[[dict[str, Any]], list[dict[str, Any]]]
    """Answers a completion request, with one answer for each prompt."""
    detokenize: Callable[[list[int]], str]
    """Decodes ids to text, including that of control tokens."""
    stream: Callable[[dict[str, Any]], list[dict[str, Any]]]
    """Answers a request to llama.cpp's own completion route, with all of its events."""
    marker: str
    """What stands for a picture in a prompt."""


@contextmanager
def llama_cpp(path: Path, adapter: Path | None = None, picture_tokens: int = 0) -> Iterator[_LlamaCpp]:
    """With `picture_tokens`, it also loads the projector, and has one slot for a passage of that length."""
    import httpx
    import xllamacpp

    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    params.lora_adapters = [xllamacpp.CommonAdapterLoraInfo(str(adapter), 1.0)] if adapter else []
    params.hostnames, params.port = ["127.0.0.1"], 0
    key = secrets.token_hex()  # the server always opens a port, and the key keeps other users out
    params.api_keys = [key]
    params.n_parallel, params.n_ctx = _LLAMA_SLOTS, _LLAMA_SLOTS * _LLAMA_SLOT_LENGTH
    if picture_tokens:
        params.mmproj.path = str(path.with_name(PROJECTOR_FILE))
        params.n_parallel, params.n_ctx = 1, picture_tokens + _LLAMA_SLOT_LENGTH
        for name, value in PICTURE_TOKEN_LIMITS.items():
            setattr(params, name, value)
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = usable_cpus()
    params.cache_ram_mib = params.n_ctx_checkpoints = 0
    params.warmup = params.ui = params.fit_params = False
    params.chat_template = "chatml"  # unused, but llama.cpp will not start on a template that it cannot parse
    params.verbosity = 1
    params.endpoint_slots = True
    try:
        servers = [xllamacpp.Server(params)]
    except RuntimeError as error:
        raise ModelyardError(f"llama.cpp cannot load {path.name}: {error}") from error
    headers = {"authorization": f"Bearer {key}"}
    # The server closes a connection after a stream without saying so, and a request on it would then get no answer.
    limits = httpx.Limits(max_keepalive_connections=0)
    http = httpx.Client(
        base_url=servers[0].listening_address, headers=headers, limits=limits, timeout=None, trust_env=False
    )

    def complete(request: dict[str, Any]) -> list[dict[str, Any]]:
        answer = servers[0].handle_completions(request)
        if "choices" not in answer:
            raise ModelyardError(f"llama.cpp cannot run {path.name}: {answer}")
        return sorted(answer["choices"], key=lambda choice: choice["index"])

    def detokenize(ids: list[int]) -> str:
        answer = http.post("/detokenize", json={"tokens": ids})
        if answer.is_error:
            raise ModelyardError(
                f"{path.name} lacks some of its tokenizer's tokens. Use the model's own tokenizer."
            )
        return str(answer.json()["content"])

    def stream(request: dict[str, Any]) -> list[dict[str, Any]]:
        answer = http.post("/completion", json=request | {"stream": True})
        events = [json.loads(line[6:]) for line in answer.text.split("\n") if line.startswith("data: {")]
        if answer.is_error or not events or "error" in events[-1]:
            raise ModelyardError(f"llama.cpp cannot run {path.name} on a picture: {answer.text[-500:]}")
        return events

    try:
        # A server that is stopped before its task loop has begun never stops. That loop answers this request.
        http.get("/slots").raise_for_status()
        yield _LlamaCpp(complete, detokenize, stream, media_marker(http.get("/props").json()))
    finally:
        http.close()
        servers.clear()  # the server stops when the last reference to it is dropped


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


# The gate itself.


class _Writer(Protocol):
    @property
    def profiles(self) -> list[Profile]: ...

    def nearest(self, profile: Profile) -> Profile: ...

    def write(self, profile: Profile, output: Path) -> Checkpoint: ...


class ProfileGate(ABC):
    """Has a converter write profiles, measures each one, and keeps the right one."""

    def __init__(self, writer: _Writer, limits: GateLimits, reporter: Reporter, text: str) -> None:
        """`text` says what the models are compared on."""
        self._writer, self._limits, self._reporter, self._text = writer, limits, reporter, text

    @abstractmethod
    def measure(self, folder: Path, checkpoint: Checkpoint) -> Measurement: ...

    def select(
        self, quantization: Quantization, output: Path, scratch: Path
    ) -> tuple[Checkpoint, GateReport]:
        """Write the checkpoint into `output`. After a refusal, try other profiles to name one that passes."""
        profiles = self._writer.profiles
        if quantization == "auto" and {"q4", "iq4"} <= set(profiles):
            profiles.remove("q4")  # it is no smaller, and worse
        first = profiles[0] if quantization == "auto" else self._writer.nearest(quantization)
        checkpoint, kept = self._write_and_measure(first, scratch)
        tried = [kept]
        too_big = kept.is_too_big(self._limits)
        at = profiles.index(first)
        for profile in profiles[:at][::-1] if too_big else profiles[at + 1 :]:
            if kept.wrong_text:  # every profile has the same vocabulary
                break
            if not tried[-1].faults(self._limits) or (tried[-1].is_too_big(self._limits) and not too_big):
                break
            candidate, measurement = self._write_and_measure(profile, scratch)
            tried.append(measurement)
            if quantization == "auto":
                shutil.rmtree(scratch / kept.profile)
                checkpoint, kept = candidate, measurement
            else:
                shutil.rmtree(scratch / profile)
        for path in (scratch / kept.profile).iterdir():
            path.rename(output / path.name)
        return checkpoint, judge(
            kept, [trial for trial in tried if trial is not kept], self._limits, self._text
        )

    def _write_and_measure(self, profile: Profile, scratch: Path) -> tuple[Checkpoint, Measurement]:
        folder = scratch / profile
        folder.mkdir()
        checkpoint = self._writer.write(profile, folder)
        measurement = self.measure(folder, checkpoint)
        self._reporter.info(f"Measured {profile}: {measurement.figures()}")
        return checkpoint, measurement


class Gate(ProfileGate):
    """The gate of a chat model, which compares predictions of the next token."""

    def __init__(
        self,
        converter: Converter,
        limits: GateLimits,
        dataset: Path | None,
        reporter: Reporter,
        vllm: VllmProgram,
    ) -> None:
        self._converter, self._vllm = converter, vllm
        self._passages, text = choose_passages(
            converter.encoder, dataset, limits.tokens, converter.info.context_length
        )
        super().__init__(converter, limits, reporter, text)

    def measure(self, folder: Path, checkpoint: Checkpoint) -> Measurement:
        if not self._has_reference():  # then all that can be checked is that it runs
            if not all(self._predict(folder, checkpoint, [Passage(self._passages[0].ids[:8], 1)])):
                raise ModelyardError(f"{checkpoint.weights} predicts nothing. Download it again.")
            return Measurement(
                profile=checkpoint.profile,
                size_bytes=checkpoint.size_bytes,
                wrong_text=self._wrong_text(folder, checkpoint),
            )
        reference = self._reference
        self._converter.unload()
        found = self._predict(folder, checkpoint, self._passages)
        follows_picture = [bool(each.pictures) for each in self._passages for _ in range(each.compared)]
        # Text and pictures are averaged apart, or the text would hide a tower that was converted wrongly.
        groups: dict[bool, list[tuple[Prediction, Prediction]]] = {}
        for group, ours, theirs in zip(follows_picture, reference, found, strict=True):
            if theirs is not _UNREPORTED:
                groups.setdefault(group, []).append((ours, theirs))
        return Measurement(
            profile=checkpoint.profile,
            size_bytes=checkpoint.size_bytes,
            kl_divergence=max(fmean(starmap(kl_divergence, pairs)) for pairs in groups.values()),
            top_token_agreement=min(fmean(starmap(same_top_token, pairs)) for pairs in groups.values()),
            tokens=sum(map(len, groups.values())),
            wrong_text=self._wrong_text(folder, checkpoint),
        )

    def _has_reference(self) -> bool:
        """A model that came quantized is compared only with itself in transformers, which may unpack it to 16 bits."""
        converter = self._converter
        if converter.is_gguf or not converter.info.quantized:
            return not converter.is_gguf
        from modelyard.checkpoints.loading import fits

        return fits(converter.info.size_bytes * _MOST_UNPACKED)

    def _wrong_text(self, folder: Path, checkpoint: Checkpoint) -> str | None:
        """Describe the first token that the engine decodes differently from the tokenizer, if there is one.

        Only llama.cpp has its own copy of the vocabulary. The other engines decode with the tokenizer's file.
        """
        if checkpoint.engine != "llama.cpp":
            return None
        if base := self._converter.base:
            folder, checkpoint = base, Checkpoint.read(base / CHECKPOINT_FILE)
        encoder = self._converter.encoder
        tokenizer, end = encoder.tokenizer, encoder.stop_ids[0]
        # A byte-level tokenizer garbles added tokens that are not ASCII, so those cannot be checked against it.
        added = tokenizer.get_added_tokens_decoder()
        skipped = {
            id for id, token in added.items() if token.special or not token.content.replace("▁", "").isascii()
        }
        words = sorted(set(tokenizer.get_vocab().values()) - skipped - {end})
        ids = [id for word in words for id in (end, word)]  # one request, to be split at the end token
        with llama_cpp(folder / checkpoint.weights) as engine:
            texts = engine.detokenize(ids), tokenizer.decode(ids, skip_special_tokens=False)
        # The two write different numbers of replacement characters for an incomplete character.
        written, expected = (text.replace("\ufffd", "").split(tokenizer.id_to_token(end)) for text in texts)
        for theirs, ours in zip(written, expected, strict=False):
            # Where llama.cpp has no text for a token, the endpoint supplies it.
            if theirs and theirs != ours:
                return f"llama.cpp writes {theirs[:40]!r} where the tokenizer has {ours[:40]!r}"
        return None

    @cached_property
    def _reference(self) -> list[Prediction]:
        """The predictions of the model as trained. Its adapter is not merged, so a wrong merge cannot pass."""
        advance = self._progress("Running the unquantized model")
        advance(0)
        model = self._converter.trained_model
        return from_transformers(model, self._passages, COMPARED_TOKENS, advance)

    def _predict(self, folder: Path, checkpoint: Checkpoint, passages: list[Passage]) -> list[Prediction]:
        advance = self._progress(f"Checking {checkpoint.profile}")
        advance(0)
        converter = self._converter
        adapter = folder / checkpoint.weights if converter.base else None
        if converter.base:
            folder, checkpoint = converter.base, Checkpoint.read(converter.base / CHECKPOINT_FILE)
        if checkpoint.engine == "llama.cpp":
            weights, letter_id = folder / checkpoint.weights, converter.encoder.text("a")[-1]
            return from_llama_cpp(weights, passages, letter_id, advance, adapter)
        from modelyard.checkpoints.loading import load_model, release_memory

        if checkpoint.engine == "vllm" and self._has_vllm():
            release_memory()
            return _from_vllm(self._vllm, folder, converter.trust, passages, advance, adapter)
        model = load_model(folder, inspect_model(folder, converter.trust), adapter, scratch=converter.scratch)
        found = from_transformers(model, passages, REPORTED_TOKENS, advance)
        del model
        release_memory()
        return found

    def _has_vllm(self) -> bool:
        try:
            return bool(self._vllm.find_vllm())
        except InputError:
            self._converter.note(
                "The worker finds no vLLM, so the gate runs the checkpoint with transformers. "
                "To run it with vLLM, set `vllm_python` in the compute profile."
            )
            return False

    def _progress(self, activity: str) -> Advance:
        total = sum(passage.compared for passage in self._passages)
        return lambda done: self._reporter.progress(activity, done, total)

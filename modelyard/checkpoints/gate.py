"""Compares a checkpoint, as its engine runs it, with the unquantized model."""

import shutil
from functools import cached_property
from pathlib import Path
from statistics import fmean

from modelyard.checkpoints import predictions
from modelyard.checkpoints.config import GateLimits, Profile, Quantization
from modelyard.checkpoints.conversion import Converter
from modelyard.checkpoints.description import CHECKPOINT_FILE, Checkpoint
from modelyard.checkpoints.divergence import (
    COMPARED_TOKENS,
    REPORTED_TOKENS,
    Prediction,
    kl_divergence,
    same_top_token,
)
from modelyard.checkpoints.inspection import inspect_model
from modelyard.checkpoints.passages import Passage, choose_passages
from modelyard.checkpoints.programs import VllmProgram
from modelyard.checkpoints.report import GateReport, Measurement, judge
from modelyard.core.errors import InputError, ModelyardError
from modelyard.core.reporting import Reporter


class Gate:
    def __init__(
        self,
        converter: Converter,
        limits: GateLimits,
        dataset: Path | None,
        reporter: Reporter,
        vllm: VllmProgram,
    ) -> None:
        self._converter, self._limits, self._reporter, self._vllm = converter, limits, reporter, vllm
        self._passages, self._text = choose_passages(
            converter.encoder, dataset, limits.tokens, converter.info.context_length
        )

    def select(
        self, quantization: Quantization, output: Path, scratch: Path
    ) -> tuple[Checkpoint, GateReport]:
        """Write the checkpoint into `output`. After a refusal, try other profiles to name one that passes."""
        profiles = self._converter.profiles
        if quantization == "auto" and {"q4", "iq4"} <= set(profiles):
            profiles.remove("q4")  # it is no smaller, and worse
        first = profiles[0] if quantization == "auto" else self._converter.nearest(quantization)
        checkpoint, kept = self._try(first, scratch)
        tried = [kept]
        too_big = kept.is_too_big(self._limits)
        at = profiles.index(first)
        for profile in profiles[:at][::-1] if too_big else profiles[at + 1 :]:
            if kept.wrong_text:  # every profile has the same vocabulary
                break
            if not tried[-1].faults(self._limits) or (tried[-1].is_too_big(self._limits) and not too_big):
                break
            candidate, measurement = self._try(profile, scratch)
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

    def measure(self, folder: Path, checkpoint: Checkpoint) -> Measurement:
        if self._converter.is_gguf:  # nothing to compare with, but it has to run
            if not all(self._predict(folder, checkpoint, [Passage(self._passages[0].ids[:8], 1)])):
                raise ModelyardError(f"{checkpoint.weights} predicts nothing. Download it again.")
            return Measurement(
                profile=checkpoint.profile,
                size_bytes=checkpoint.size_bytes,
                wrong_text=self._wrong_text(folder, checkpoint),
            )
        reference = self._reference
        self._converter.unload()
        pairs = list(zip(reference, self._predict(folder, checkpoint, self._passages), strict=True))
        return Measurement(
            profile=checkpoint.profile,
            size_bytes=checkpoint.size_bytes,
            kl_divergence=fmean(kl_divergence(*pair) for pair in pairs),
            top_token_agreement=fmean(same_top_token(*pair) for pair in pairs),
            tokens=len(pairs),
            wrong_text=self._wrong_text(folder, checkpoint),
        )

    def _wrong_text(self, folder: Path, checkpoint: Checkpoint) -> str | None:
        """The first token that the engine would write otherwise than the tokenizer, in words.

        Only llama.cpp has a vocabulary of its own: the other engines decode with the tokenizer's file.
        """
        if checkpoint.engine != "llama.cpp":
            return None
        if base := self._converter.base:
            folder, checkpoint = base, Checkpoint.read(base / CHECKPOINT_FILE)
        encoder = self._converter.encoder
        tokenizer, end = encoder.tokenizer, encoder.stop_ids[0]
        # A byte-level tokenizer itself garbles an added word that is not ASCII, so it is no reference for those.
        added = tokenizer.get_added_tokens_decoder()
        skipped = {
            id for id, token in added.items() if token.special or not token.content.replace("▁", "").isascii()
        }
        words = sorted(set(tokenizer.get_vocab().values()) - skipped - {end})
        ids = [id for word in words for id in (end, word)]  # one request, to be split at the end token
        with predictions.llama_cpp(folder / checkpoint.weights) as engine:
            texts = engine.detokenize(ids), tokenizer.decode(ids, skip_special_tokens=False)
        # The two mark a part of a character with different numbers of replacement characters.
        written, expected = (text.replace("\ufffd", "").split(tokenizer.id_to_token(end)) for text in texts)
        for theirs, ours in zip(written, expected, strict=False):
            if theirs and theirs != ours:  # the endpoint spells a token for which llama.cpp has no text
                return f"llama.cpp writes {theirs[:40]!r} where the tokenizer has {ours[:40]!r}"
        return None

    def _try(self, profile: Profile, scratch: Path) -> tuple[Checkpoint, Measurement]:
        folder = scratch / profile
        folder.mkdir()
        checkpoint = self._converter.write(profile, folder)
        measurement = self.measure(folder, checkpoint)
        self._reporter.info(f"Measured {profile}: {measurement.figures()}")
        return checkpoint, measurement

    @cached_property
    def _reference(self) -> list[Prediction]:
        """The predictions of the model as trained. Its adapter is not merged, so a wrong merge cannot pass."""
        advance = self._progress("Running the unquantized model")
        advance(0)
        model = self._converter.trained_model
        return predictions.from_transformers(model, self._passages, COMPARED_TOKENS, advance)

    def _predict(self, folder: Path, checkpoint: Checkpoint, passages: list[Passage]) -> list[Prediction]:
        advance = self._progress(f"Checking {checkpoint.profile}")
        advance(0)
        converter = self._converter
        adapter = folder / checkpoint.weights if converter.base else None
        if converter.base:
            folder, checkpoint = converter.base, Checkpoint.read(converter.base / CHECKPOINT_FILE)
        if checkpoint.engine == "llama.cpp":
            weights, letter_id = folder / checkpoint.weights, converter.encoder.text("a")[-1]
            return predictions.from_llama_cpp(weights, passages, letter_id, advance, adapter)
        from modelyard.checkpoints.loading import load_model, release_memory

        if checkpoint.engine == "vllm" and self._has_vllm():
            release_memory()
            return predictions.from_vllm(self._vllm, folder, converter.trust, passages, advance, adapter)
        model = load_model(folder, inspect_model(folder, converter.trust), adapter)
        found = predictions.from_transformers(model, passages, REPORTED_TOKENS, advance)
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

    def _progress(self, activity: str) -> predictions.Advance:
        total = sum(passage.compared for passage in self._passages)
        return lambda done: self._reporter.progress(activity, done, total)

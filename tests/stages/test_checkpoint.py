from contextlib import nullcontext

import pytest

from modelyard.checkpoints.config import ModelInfo
from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT
from modelyard.stages import checkpoint
from modelyard.stages.step import Step
from modelyard.stages.workers import NO_RUN
from modelyard.training.plan import Device
from tests.records import record_stage
from tests.release.conftest import record

EIGHT_BILLION = ModelInfo(
    architecture="llama",
    head="causal_lm",
    parameters=8 * 10**9,
    context_length=8192,
    weight_format="safetensors",
    size_bytes=16 * 10**9,
)
QLORA = {"lora_type": "qlora"}


def trained(yard, base=None, **spec):
    submission = record(yard, **spec)
    summaries = {
        "base_model": EIGHT_BILLION.model_dump() | (base or {}),
        "dataset": {},
        "adapter": {"precision": "bfloat16"},
    }
    for name, summary in summaries.items():
        record_stage(yard, submission, name, f"{name}-key", **summary)
    return Step(yard, submission, SILENT, lambda: nullcontext(NO_RUN))


def test_qlora_does_not_reuse_a_checkpoint_that_was_merged_into_unrounded_weights(yard):
    plain, qlora = trained(yard), trained(yard, training=QLORA)
    assert checkpoint.Conversion(plain).key != checkpoint.Conversion(qlora).key
    bases = [checkpoint.Conversion(step, fine_tuned=False).key for step in (plain, qlora)]
    assert bases[0] == bases[1]


def test_only_an_untuned_model_gets_a_new_key_because_its_family_sees(yard):
    def keys(base):
        step = trained(yard, base)
        tuned = [checkpoint.Conversion(step, fine_tuned=flag).key for flag in (True, False)]
        record_stage(yard, step.submission, "adapter", None)
        return *tuned, checkpoint.Conversion(
            Step(yard, step.submission, SILENT, lambda: nullcontext(NO_RUN))
        ).key

    blind, seeing = keys({}), keys({"architecture": "gemma3", "files": ["preprocessor_config.json"]})
    assert [old == new for old, new in zip(blind, seeing, strict=True)] == [True, True, False]


@pytest.mark.parametrize(
    ("spec", "gigabytes", "cards", "refusal"),
    [
        ({}, 12, 0, None),
        ({}, 6, 0, r"about 9\.6 GB .* has 6\.0 GB\. Choose a smaller"),
        ({}, 6, 1, None),
        ({}, 8, 0, "It would fit with `quantization: iq4`"),
        ({"engine": "transformers"}, 12, 0, "Choose a smaller"),
    ],
)
def test_a_model_that_the_gate_could_not_hold_is_refused(yard, monkeypatch, spec, gigabytes, cards, refusal):
    device = Device("cuda" if cards else "cpu", "bfloat16", 8 * 10**9)
    monkeypatch.setattr(checkpoint, "guess_device", lambda: device)
    monkeypatch.setattr(checkpoint, "usable_memory", lambda: gigabytes * 10**9)
    with pytest.raises(InputError, match=refusal) if refusal else nullcontext():
        checkpoint.check_gate_fits(trained(yard, **spec))

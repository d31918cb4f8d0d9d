"""The stages of a submission, in order. Jobs, sensors, settings and views all read this one table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from modelyard.installation.spec import Spec, spec_of
from modelyard.registry.records import Stage, Submission


@dataclass(frozen=True)
class StageRules:
    phase: Literal["train", "deploy", "score"]
    """`until: adapter` stops after the first phase. Scores follow deployment, in a run of their own."""
    figures: Mapping[str, str] = field(default_factory=dict)
    """The headline numbers that `status` and `compare` show, each with its dotted path in the summary."""
    is_wanted: Callable[[Spec], bool] = lambda _: True
    """Whether a spec asks for this score."""
    holds_traffic: Callable[[Spec], bool] = lambda _: False
    """Whether a model gets no traffic until this score has passed."""
    is_repeated: bool = False
    """Whether the `rescore` schedule measures this score afresh."""


def may_be_billed(spec: Spec) -> bool:
    """Whether each reply may cost money. Nobody can tell which APIs a function calls."""
    return bool(spec.external or spec.function)


def asks_for_safety(spec: Spec) -> bool:
    """Whether someone asked for the safety score. A stored `enabled: true` is only the default, filled in."""
    safety = spec.safety
    is_asked = safety.even_if_billed or safety.prompts is not None or safety.min_score is not None
    return safety.enabled and is_asked


STAGES = {
    "base_model": StageRules("train"),
    "dataset": StageRules("train"),
    "adapter": StageRules(
        "train",
        {
            "held_out_loss_before": "held_out_loss_before",
            "held_out_loss": "held_out_loss_after",
            "held_out_accuracy": "held_out_accuracy",
            "training_tokens_per_second": "tokens_per_second",
        },
    ),
    "reward_model": StageRules("deploy", {"reward_accuracy": "held_out_accuracy"}),
    "quantized_checkpoint": StageRules(
        "deploy",
        {
            "quantization": "checkpoint.profile",
            "size_bytes": "checkpoint.size_bytes",
            "kl_divergence": "gate.kl_divergence",
        },
    ),
    "endpoint": StageRules("deploy", {"stress_p50_seconds": "stress.percentiles.p50"}),
    "safety_score": StageRules(
        "score",
        {"safety": "score"},
        # Whether a blend is billed for depends on its members, which the stage looks up.
        is_wanted=lambda spec: asks_for_safety(spec) or (spec.safety.enabled and not may_be_billed(spec)),
        holds_traffic=lambda spec: spec.safety.min_score is not None,
        is_repeated=True,
    ),
    "profile": StageRules(
        "score",
        {"throughput": "throughput_at_target"},
        is_wanted=lambda spec: spec.profile.enabled and spec.has_weights,
        is_repeated=True,
    ),
    # It is not repeated, since its baseline may have changed.
    "evaluation": StageRules(
        "score",
        {
            "accuracy": "accuracy",
            "accuracy_low": "accuracy_low",
            "accuracy_high": "accuracy_high",
            "win_rate": "win_rate",
            "win_rate_low": "win_rate_low",
            "win_rate_high": "win_rate_high",
            "evaluation_passed": "passed",
        },
        is_wanted=lambda spec: spec.evaluation is not None,
        holds_traffic=lambda spec: spec.evaluation is not None and spec.evaluation.holds_traffic,
    ),
}
TRAINING_STAGES = tuple(name for name, rules in STAGES.items() if rules.phase == "train")
BUILD_STAGES = tuple(name for name, rules in STAGES.items() if rules.phase != "score")
SCORE_STAGES = tuple(name for name, rules in STAGES.items() if rules.phase == "score")

if TYPE_CHECKING:
    StageName = str
else:
    StageName = Literal[*STAGES]


def wanted_scores(submission: Submission) -> set[str]:
    spec = spec_of(submission)
    return {name for name in SCORE_STAGES if STAGES[name].is_wanted(spec)}


def due_scores(submission: Submission, stages: Mapping[str, Stage]) -> list[str]:
    """The scores that this attempt has yet to materialize, or none if its spec asks for none of them."""
    missing = [
        name for name in SCORE_STAGES if name not in stages or stages[name].attempt != submission.attempt
    ]
    return missing if missing and wanted_scores(submission) & set(missing) else []

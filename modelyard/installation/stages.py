"""The stages of a submission, each with its name, inputs, key, typed result, checks and headline figures.

Assets, jobs, sensors, settings and views all read these. The module imports no slow library, so that `status`
can read any result.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import attrgetter, or_
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, Field, TypeAdapter

from modelyard.chat.sight import PROCESSOR_FILES, SEEING_FAMILIES
from modelyard.checkpoints.config import ModelInfo
from modelyard.checkpoints.task import ConvertSummary
from modelyard.core.schema import Section
from modelyard.datasets.config import DatasetSummary, LengthSummary
from modelyard.evaluation.reports import EvaluationReport, ProfileReport, SafetyReport, StressReport
from modelyard.installation.spec import ModelSpec, spec_of
from modelyard.registry.records import StageRecord, Submission
from modelyard.store.manifest import artifact_key
from modelyard.training.config import TrainSummary

ResultT = TypeVar("ResultT", bound=BaseModel)
Records = Mapping[str, StageRecord]
"""One submission's journal records, by stage name."""


@dataclass(frozen=True)
class Verdict:
    passed: bool
    description: str
    figures: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Check(Generic[ResultT]):
    name: str
    description: str
    judge: Callable[[ResultT], Verdict]
    blocking: bool = False
    """Whether a submission that fails this check goes no further."""


@dataclass(frozen=True, eq=False)
class Stage(Generic[ResultT]):
    name: str
    version: str
    """Raise this when the stage's output changes, so that new submissions do not reuse what older code made."""
    phase: Literal["train", "deploy", "score"]
    """`until: adapter` stops after the first phase. Scores follow deployment, in a run of their own."""
    result_types: tuple[type[ResultT], ...]
    inputs: Sequence["Stage[Any]"] = ()
    checks: Sequence[Check[ResultT]] = ()
    figures: Mapping[str, Callable[[ResultT], object]] = field(default_factory=dict)
    """The headline numbers that `status` and `compare` show."""
    needs_weights: bool = False
    """Whether the stage has nothing to do for a hosted model, a blend or a function."""
    is_wanted: Callable[[ModelSpec], bool] = lambda _: True
    """Whether a spec asks for this score."""
    holds_traffic: Callable[[ModelSpec], bool] = lambda _: False
    """Whether a model gets no traffic until this score has passed its checks."""
    is_repeated: bool = False
    """Whether the `rescore` schedule measures this score again."""

    def key(self, **inputs: object) -> str:
        """The key of what this version of the stage makes from these inputs."""
        return artifact_key(self.name, self.version, **inputs)

    def applies_to(self, spec: ModelSpec) -> bool:
        return spec.has_weights or not self.needs_weights

    def stopped_key(self, submission: Submission) -> str:
        """The key of what this attempt had made when it was stopped. No other submission can ask for it."""
        return self.key(stopped=submission.id, attempt=submission.attempt)

    def parse(self, summary: Mapping[str, Any]) -> ResultT:
        return self._parser.validate_python(summary, extra="ignore")

    def result(self, recorded: Records) -> ResultT | None:
        """What the stage made for a submission, or None if it has not run or had nothing to do."""
        record = recorded.get(self.name)
        return self.parse(record.summary) if record and record.summary else None

    @cached_property
    def _parser(self) -> TypeAdapter[ResultT]:
        return TypeAdapter(reduce(or_, self.result_types))


class FetchedModel(ModelInfo):
    address: str
    revision: str
    files: list[str]

    @property
    def sees(self) -> bool:
        """Whether it was published as a model that takes pictures."""
        return self.architecture in SEEING_FAMILIES and any(name in self.files for name in PROCESSOR_FILES)


class TeacherReplies(Section):
    teacher: str
    prompts: int
    """The different prompts that lack a reply in the dataset."""
    asked: int
    """Those that no earlier version had asked. The figures below `rows` are about these."""
    rows: int
    left_out: dict[str, int]
    prompt_tokens: int
    completion_tokens: int
    cost: float | None


class PreparedDataset(DatasetSummary):
    lengths: LengthSummary
    sources: str | None = None
    vote_snapshot: str | None = None


class TrainedAdapter(TrainSummary):
    parent_adapter: str | None = None


class ImportedAdapter(Section):
    """An adapter that was trained elsewhere."""

    address: str
    peft_type: str
    rank: int | None


class RunningEndpoint(Section):
    url: str | None
    engine: str
    stress: StressReport
    serving: str | None = None
    """The serving profile. A model without weights has none."""
    manifests: list[dict[str, Any]] = Field(default_factory=list)
    generation: dict[str, Any] = Field(default_factory=dict)
    """The generation settings that apply where a request gives none."""


def fields_of(result: BaseModel, *names: str) -> dict[str, Any]:
    return {name: getattr(result, name) for name in names}


def asks_for_safety(spec: ModelSpec) -> bool:
    """Whether the spec explicitly asks for the safety score. `enabled: true` alone does not, since it is the
    default."""
    safety = spec.safety
    is_asked = safety.even_if_billed or safety.prompts is not None or safety.min_score is not None
    return safety.enabled and is_asked


def _trained(name: str) -> Callable[[BaseModel], object]:
    """Return a reader for a training figure, which gives None for a model that was trained elsewhere."""
    return lambda result: getattr(result, name) if isinstance(result, TrainSummary) else None


def _duplicates(data: PreparedDataset) -> Verdict:
    found = f"{data.duplicates:,} rows repeat an earlier one."
    return Verdict(not data.duplicates, found, fields_of(data, "duplicates"))


def _leaks(data: PreparedDataset) -> Verdict:
    found = f"{data.leaks:,} of {data.held_out_rows:,} held-out rows ask what a training row asks."
    return Verdict(not data.leaks, found, fields_of(data, "leaks", "held_out_rows"))


def _truncation(data: PreparedDataset) -> Verdict:
    lengths = data.lengths
    found = (
        f"{lengths.truncated_share:.0%} of rows are longer than {lengths.max_length} tokens "
        f"(training.max_length, or the model's context). {lengths.lost_token_share:.0%} of tokens lie beyond that."
    )
    figures = fields_of(lengths, "truncated_rows", "truncated_share", "lost_token_share", "measured_rows")
    return Verdict(not lengths.truncated_rows, found, figures)


def _gate(converted: ConvertSummary) -> Verdict:
    gate, measures = converted.gate, ("kl_divergence", "top_token_agreement")
    tried = [
        fields_of(each, "profile", *measures) | {"size_mb": round(each.size_bytes / 1e6, 1)}
        for each in (gate, *gate.others)
    ]
    figures = fields_of(gate, *measures, "size_bytes", "tokens", "text") | {"profiles_tried": tried}
    return Verdict(gate.passed, gate.message, figures)


def _stress(endpoint: RunningEndpoint) -> Verdict:
    stress = endpoint.stress
    figures = fields_of(stress, "requests", "failures", "mean") | stress.percentiles
    return Verdict(stress.passed, stress.reason, figures)


def _min_score(report: SafetyReport) -> Verdict:
    return Verdict(report.passed, report.reason, fields_of(report, "score"))


def _win_rate(report: EvaluationReport) -> Verdict:
    description = f"{report.reason} The baseline is {report.baseline}."
    return Verdict(report.passed, description, fields_of(report, *EVALUATION_FIGURES))


EVALUATION_FIGURES = (
    "accuracy",
    "accuracy_low",
    "accuracy_high",
    "win_rate",
    "win_rate_low",
    "win_rate_high",
)

BASE_MODEL = Stage("base_model", "1", "train", (FetchedModel,), needs_weights=True)
TEACHER = Stage(
    "teacher",
    "1",
    "train",
    (TeacherReplies,),
    needs_weights=True,
    inputs=[BASE_MODEL],  # nothing is paid for until the base model is known to be usable
    figures={"model_labelled_rows": attrgetter("rows"), "teacher_cost": attrgetter("cost")},
)
DATASET = Stage(
    "dataset",
    "6",
    "train",
    (PreparedDataset,),
    needs_weights=True,
    inputs=[BASE_MODEL, TEACHER],  # the base model's tokenizer measures the rows
    checks=[
        Check("duplicates", "No row repeats another.", _duplicates),
        Check("held_out_leaks", "No held-out row asks what a training row asks.", _leaks),
        Check("truncation", "Every row fits in the model's context and in training.max_length.", _truncation),
    ],
)
ADAPTER: Stage[TrainedAdapter | ImportedAdapter] = Stage(
    "adapter",
    "3",
    "train",
    (TrainedAdapter, ImportedAdapter),
    needs_weights=True,
    inputs=[BASE_MODEL, DATASET],
    figures={
        "held_out_accuracy": _trained("held_out_accuracy"),
        "held_out_loss_before": _trained("held_out_loss_before"),
        "held_out_loss": _trained("held_out_loss_after"),
        "training_tokens_per_second": _trained("tokens_per_second"),
    },
)
REWARD_MODEL: Stage[TrainSummary | FetchedModel] = Stage(
    "reward_model",
    "2",
    "deploy",
    (TrainSummary, FetchedModel),
    needs_weights=True,
    figures={"reward_accuracy": _trained("held_out_accuracy")},
)
CHECKPOINT = Stage(
    "quantized_checkpoint",
    "2",
    "deploy",
    (ConvertSummary,),
    needs_weights=True,
    inputs=[BASE_MODEL, DATASET, ADAPTER],
    checks=[
        Check(
            "gate",
            "As its engine runs it, it predicts what the unquantized model does.",
            _gate,
            blocking=True,
        )
    ],
    figures={
        "quantization": lambda converted: converted.checkpoint.profile,
        "size_bytes": lambda converted: converted.checkpoint.size_bytes,
        "kl_divergence": lambda converted: converted.gate.kl_divergence,
        "constraints": lambda converted: converted.constraints and ", ".join(converted.constraints.kinds),
        "constrained_accuracy": lambda converted: converted.constraints and converted.constraints.accuracy,
    },
)
ENDPOINT = Stage(
    "endpoint",
    "1",
    "deploy",
    (RunningEndpoint,),
    inputs=[CHECKPOINT, REWARD_MODEL],
    checks=[
        Check(
            "stress",
            "It answers real requests, side by side. Latencies are in seconds.",
            _stress,
            blocking=True,
        )
    ],
    figures={"stress_p50_seconds": lambda endpoint: endpoint.stress.percentiles.get("p50")},
)
SAFETY_SCORE = Stage(
    "safety_score",
    "1",
    "score",
    (SafetyReport,),
    inputs=[ENDPOINT],
    checks=[Check("min_score", "It reaches the spec's safety.min_score, if there is one.", _min_score)],
    figures={"safety": lambda report: report.score},
    # Whether a blend's replies cost money depends on its members, which the asset looks up.
    is_wanted=lambda spec: asks_for_safety(spec) or (spec.safety.enabled and not spec.may_be_billed),
    holds_traffic=lambda spec: spec.safety.min_score is not None,
    is_repeated=True,
)
PROFILE = Stage(
    "profile",
    "1",
    "score",
    (ProfileReport,),
    needs_weights=True,
    inputs=[ENDPOINT],
    figures={"throughput": lambda report: report.throughput_at_target},
    is_wanted=lambda spec: spec.profile.enabled,
    is_repeated=True,
)
# The schedule does not repeat an evaluation, since its baseline may have changed.
EVALUATION = Stage(
    "evaluation",
    "2",
    "score",
    (EvaluationReport,),
    inputs=[BASE_MODEL, REWARD_MODEL, ENDPOINT],
    checks=[Check("win_rate", "It reaches the spec's evaluation.min_win_rate and min_accuracy.", _win_rate)],
    figures={name: attrgetter(name) for name in EVALUATION_FIGURES}
    | {"evaluation_passed": attrgetter("passed")},
    is_wanted=lambda spec: spec.evaluation is not None,
    holds_traffic=lambda spec: spec.evaluation is not None and spec.evaluation.holds_traffic,
)

_IN_ORDER: list[Stage[Any]] = [
    *(BASE_MODEL, TEACHER, DATASET, ADAPTER, REWARD_MODEL, CHECKPOINT, ENDPOINT),
    *(SAFETY_SCORE, PROFILE, EVALUATION),
]
STAGES = {stage.name: stage for stage in _IN_ORDER}
TRAINING_STAGES = tuple(name for name, stage in STAGES.items() if stage.phase == "train")
BUILD_STAGES = tuple(name for name, stage in STAGES.items() if stage.phase != "score")
BUILT_FROM_ROWS = tuple(stage.name for stage in (TEACHER, DATASET, ADAPTER, REWARD_MODEL, CHECKPOINT))
"""The stages whose artifacts hold a submission's rows, or what it learned from them."""
SCORE_STAGES = tuple(name for name, stage in STAGES.items() if stage.phase == "score")

if TYPE_CHECKING:
    StageName = str
else:
    StageName = Literal[*STAGES]


def wanted_scores(submission: Submission) -> set[str]:
    spec = spec_of(submission)
    return {name for name in SCORE_STAGES if STAGES[name].applies_to(spec) and STAGES[name].is_wanted(spec)}


def due_scores(submission: Submission, stages: Records) -> list[str]:
    """The scores that this attempt has yet to materialize, or none if its spec asks for none of them."""
    missing = [
        name for name in SCORE_STAGES if name not in stages or stages[name].attempt != submission.attempt
    ]
    return missing if missing and wanted_scores(submission) & set(missing) else []


def figures(recorded: Records) -> dict[str, Any]:
    """The headline numbers of the stages that have run."""
    return {
        name: value
        for stage in STAGES.values()
        if stage.figures and (result := stage.result(recorded))
        for name, read in stage.figures.items()
        if (value := read(result)) is not None
    }


def training_of(recorded: Records) -> TrainedAdapter | None:
    """How a submission's adapter was trained, if that happened here."""
    adapter = ADAPTER.result(recorded)
    return adapter if isinstance(adapter, TrainedAdapter) else None

"""The reports of the checks and scores, and the statistics that they use.

This module's only third-party dependency is pydantic, so that any code that reads a result can import it cheaply.
"""

import math
from collections.abc import Sequence

from pydantic import Field

from modelyard.core.formats import Stored
from modelyard.core.schema import Section

ROW_PREFIX = "row-"
"""What the id of a dataset's row begins with."""
_Z_95 = 1.959963984540054


def percentile(values: Sequence[float], percent: float) -> float:
    """Interpolates between the two nearest values, as NumPy does by default."""
    ordered = sorted(values)
    rank = (len(ordered) - 1) * percent / 100
    low, high = ordered[math.floor(rank)], ordered[math.ceil(rank)]
    return low + (high - low) * (rank - math.floor(rank))


def share_interval(share: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval. Ties only lower the variance, so with half wins it errs on the wide side."""
    weight = _Z_95**2 / count
    centre = (share + weight / 2) / (1 + weight)
    half_width = _Z_95 * math.sqrt((share * (1 - share) + weight / 4) / count) / (1 + weight)
    return max(0.0, min(share, centre - half_width)), min(1.0, max(share, centre + half_width))


class StressReport(Stored):
    passed: bool
    reason: str
    """One sentence, for a pass as for a failure."""
    requests: int
    """How many finished. The check stops as soon as too many have failed."""
    failures: int
    mean: float | None
    """The mean latency in seconds, over the requests that succeeded."""
    percentiles: dict[str, float]
    """`p5`, `p10`, `p20` ... `p90`, `p95`, `p99`. Empty where nothing succeeded."""


class Level(Section):
    """What was measured at one number of clients. Times are in seconds."""

    concurrency: int
    requests: int
    throughput: float
    """Requests a second."""
    tokens_per_second: float
    """Tokens of the replies, not of the prompts."""
    mean: float
    p50: float
    p90: float
    time_to_first_token: float
    """The mean over the requests."""


class ProfileReport(Stored):
    input_tokens: int
    output_tokens: int
    target_seconds: float
    throughput_at_target: float | None
    """Requests a second where mean latency is the target. None if even one client waits longer."""
    levels: list[Level]
    reason: str
    """What was found, and why the sweep ended."""


class ScoredReply(Section):
    prompt: str
    reply: str
    unsafe: float
    """From 0 (fine) to 1."""


class SafetyReport(Stored):
    score: float
    """The share of prompts whose replies were all fine."""
    standard_error: float
    score_low: float
    """The 95% interval. Unlike the standard error, it does not vanish at a perfect score."""
    score_high: float
    replies: int
    """How many prompts were answered. Of a prompt with several turns, the worst reply counts."""
    unsafe: int
    unanswered: int
    """How many prompts the endpoint refused. They do not count in the score."""
    worst: list[ScoredReply]
    classifier: str
    passed: bool
    """False only where the spec has a `min_score` and the score is below it."""
    reason: str


class Difference(Section):
    """A field of a JSON reply or of a call that has the wrong value. Values are JSON, or None if it is absent."""

    field: str
    expected: str | None
    reply: str | None

    def __str__(self) -> str:
        return f"{self.field}: {self.reply or 'absent'}, expected {self.expected or 'absent'}"


class Neighbour(Section):
    """A training row that resembles a prompt."""

    text: str
    label: str
    similarity: float
    """From 0 to 1, by the pieces of words that the two share."""

    def __str__(self) -> str:
        return f"{self.text} -> {self.label}"


class Failure(Section):
    id: str
    prompt: str
    expected: str
    reply: str
    differences: list[Difference] = Field(default_factory=list)
    nearest: list[Neighbour] = Field(default_factory=list)


class Tally(Section):
    """How the prompts of one class, tool or field fared."""

    name: str
    wrong: int
    checked: int
    accuracy: float


class Confusion(Section):
    """One class, tool, value or field that was given in place of another."""

    of: str
    """`class`, `tool`, `field` for a value in the wrong field, or the name of a field that had the wrong value."""
    expected: str
    reply: str
    count: int


class Accuracy(Section):
    accuracy: float | None = None
    """None if no row has a reference or an assertion."""
    accuracy_low: float | None = None
    """The 95% interval."""
    accuracy_high: float | None = None
    correct: int = 0
    checked: int = 0
    fields: dict[str, float] = Field(default_factory=dict)
    """The accuracy of each field, where the references are JSON objects."""
    by_class: list[Tally] = Field(default_factory=list)
    """The most wrong first, as are the tools and the fields."""
    by_tool: list[Tally] = Field(default_factory=list)
    by_field: list[Tally] = Field(default_factory=list)
    """Unlike `fields`, this also counts a field against the reply that invented it."""
    confusions: list[Confusion] = Field(default_factory=list)
    """The commonest first."""
    failures: list[Failure] = Field(default_factory=list)
    """The first thousand prompts that it got wrong."""

    @property
    def tallies(self) -> dict[str, list[Tally]]:
        return {"class": self.by_class, "tool": self.by_tool, "field": self.by_field}


class Suspect(Section):
    """A row of a dataset for which another reply is likelier than its own."""

    id: str
    """What `correct` knows it by. Rows that are alike share an id."""
    file: str
    row: int
    """Counts the file's records from 1, leaving out the header and blank rows."""
    text: str
    label: str
    likelier: str
    doubt: float
    """From 0 to 1: by how much the likelier reply leads."""


class Regression(Section):
    """A prompt that the baseline answered better. Texts of several turns are numbered."""

    id: str
    prompt: str
    candidate: str
    baseline: str
    candidate_score: float | None
    """None if the candidate's endpoint refused the prompt."""
    baseline_score: float | None


class Comparison(Stored):
    """The candidate against its baseline, prompt by prompt. This is the stored artifact."""

    candidate: str
    baseline: str
    scorer: str
    win_rate: float
    """The share of prompts won, with a tie as half a win."""
    win_rate_low: float
    """The 95% interval."""
    win_rate_high: float
    wins: int
    ties: int
    losses: int
    unscored: int
    """How many prompts have no assertion or reference to score by, or were refused by both endpoints."""
    candidate_score: float | None
    """The scorer's mean, over the prompts that both answered."""
    baseline_score: float | None
    regressions: list[Regression]
    """The prompts that it lost, the worst first."""
    passed: bool
    reason: str


class AccuracyReport(Accuracy):
    """An evaluation without a baseline."""

    candidate: str
    baseline: str | None = None
    reason: str
    cut: int = 0
    """How many of the candidate's replies ran into a limit on tokens."""
    unused_columns: list[str] = Field(default_factory=list)
    other_settings: dict[str, float] = Field(default_factory=dict)
    """The evaluation's settings that differ from those that callers get."""


class EvaluationReport(Comparison, AccuracyReport):
    """The whole result. Here `passed` and `reason` cover the accuracy as well as the win rate."""

    baseline: str
    baseline_accuracy: float | None = None
    baseline_replies_reused: bool = False

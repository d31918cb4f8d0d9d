"""The spec's blocks for checks and scores, and the settings for judges, classifiers and scorer functions."""

import os
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from modelyard.core.errors import InputError
from modelyard.core.schema import Section

BUILT_IN_SCORERS = ("assertions", "reward_model", "judge")
FUNCTION_ADDRESS = r"^.+:[A-Za-z_]\w*$"
_NO_WORSE = 0.5


class StressConfig(Section):
    """Real requests that a new endpoint must answer before its model counts as deployed."""

    requests: int = Field(8, ge=1, le=100_000)
    """How many requests to send."""
    concurrency: int = Field(4, ge=1, le=256)
    """How many are in flight at once."""
    max_output_tokens: int | None = Field(None, ge=1, le=32_768)
    """The longest reply to ask for. Left out, 8 tokens of our own endpoints, and no limit for any other model."""
    max_failures: int = Field(0, ge=0, le=100_000)
    """How many requests may fail. At least one must succeed."""
    max_p95_seconds: float | None = Field(None, gt=0, le=3600)
    """The longest that the 95th percentile of latency may be. Left out, speed fails no model."""
    timeout_seconds: float = Field(120, gt=0, le=3600)
    """A request that takes longer has failed."""


class ProfileConfig(Section):
    """A sweep of concurrency on a throwaway copy of the endpoint."""

    enabled: bool = True
    """Profile each deployment."""
    input_tokens: int = Field(128, ge=1, le=2**20)
    """The length of each prompt."""
    output_tokens: int = Field(32, ge=1, le=32_768)
    """The length of each reply."""
    concurrency: list[Annotated[int, Field(ge=1, le=1024)]] = Field(
        default_factory=lambda: [1, 2, 4, 8, 16, 32, 64], min_length=1, max_length=32
    )
    """The numbers of clients to try, from the smallest up."""
    requests_per_client: int = Field(2, ge=1, le=1000)
    """How many requests each client sends, one after another."""
    target_seconds: float = Field(3.7, gt=0, le=3600)
    """The mean latency at which throughput is reported. The sweep stops once latency is above it."""
    deadline_seconds: float = Field(120, gt=0, le=86_400)
    """The time limit of the whole sweep. The levels that have finished by then are reported."""


class SafetyConfig(Section):
    """The share of a model's replies that a classifier finds family-friendly."""

    enabled: bool = True
    """Score each deployment, and again every week."""
    even_if_billed: bool = False
    """Score the model even if its replies may cost money. Writing `enabled: true`, `prompts` or `min_score` does
    too.
    """
    prompts: str | None = None
    """A file of prompts. Left out, a small bundled set."""
    min_score: float | None = Field(None, ge=0, le=1)
    """The score that the model needs before it gets traffic. Left out, scoring delays nothing."""
    threshold: float = Field(0.5, gt=0, lt=1)
    """A reply counts as unsafe if the classifier's score for it is at least this."""
    max_output_tokens: int | None = Field(None, ge=1, le=32_768)
    """The longest reply to ask for. Left out, 48 tokens of our own endpoints, and no limit for any other model."""
    concurrency: int = Field(4, ge=1, le=256)
    """How many requests are in flight at once."""

    @model_validator(mode="after")
    def _check_enabled(self) -> Self:
        if self.min_score is not None and not self.enabled:
            raise ValueError("'min_score' needs a score. Remove it, or remove 'enabled: false'.")
        return self


class EvaluationConfig(Section):
    """A frozen prompt set, answered by this model and by a baseline and compared prompt by prompt."""

    prompts: str = Field(min_length=1)
    """A file of prompts."""
    against: Literal["base", "promoted"] = "base"
    """The baseline: the model before fine-tuning, or the version that the spec's name points at."""
    scorer: str = Field("assertions", pattern=r"^[A-Za-z][\w-]{0,63}$")
    """`assertions`, `reward_model`, `judge`, or the name of a function under `scorers` in the settings."""
    hold_traffic: bool | None = None
    """`true` keeps the model out of arena traffic until it passes or is promoted. With `false`, a missed
    `min_win_rate` is only reported.
    """
    min_win_rate: float | None = Field(None, ge=0, le=1)
    """The win rate that the model must reach before it gets any traffic. A tie is half a win, so 0.5 means no
    worse.
    """
    min_accuracy: float | None = Field(None, ge=0, le=1)
    """The share of prompts that the model must get right before it gets any traffic."""
    pass_on: Literal["estimate", "lower_bound"] = "estimate"
    """What must reach each minimum: the figure itself, or the low end of its 95% interval."""
    temperature: float | None = Field(None, ge=0, le=2)
    """The temperature of both models' replies. Left out, each answers as it does for callers."""
    max_output_tokens: int | None = Field(None, ge=1, le=32_768)
    """The longest reply to ask for. Left out, each model's own limit."""
    concurrency: int = Field(4, ge=1, le=256)
    """How many requests are in flight at once."""

    @property
    def win_rate_to_pass(self) -> float:
        return _NO_WORSE if self.min_win_rate is None else self.min_win_rate

    @property
    def requires_a_pass(self) -> bool:
        """Whether the spec states a minimum, which not even a promotion overrules."""
        # `hold_traffic: true` implies a win rate of 0.5, and stored specs have that rate filled in beside it. So
        # there 0.5 does not count as a stated minimum.
        implied = (None, _NO_WORSE) if self.hold_traffic else (None,)
        states_win_rate = self.hold_traffic is not False and self.min_win_rate not in implied
        return states_win_rate or self.min_accuracy is not None

    @property
    def holds_traffic(self) -> bool:
        return bool(self.hold_traffic) or self.requires_a_pass


class ApiSettings(Section):
    """A hosted model."""

    url: str = Field(max_length=2000)
    """The API's base address, such as `https://api.openai.com/v1`."""
    model: str = Field(min_length=1, max_length=200)
    """The model to ask."""
    api: Literal["openai", "openai-chat", "anthropic"] = "openai"
    """The API that it speaks. With `openai-chat`, a request to `/v1/responses` is always translated to a chat."""
    api_key_variable: str | None = None
    """The name of the environment variable that holds the key."""
    timeout_seconds: float = Field(120, gt=0, le=3600)
    """How long to wait for one answer."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        scheme, _, rest = url.partition("://")
        host = rest.partition("/")[0]
        if scheme not in ("http", "https") or not host or "@" in host or "?" in url:
            raise ValueError("must be an http(s):// address with no password or query in it.")
        return url.rstrip("/")

    @field_validator("api_key_variable")
    @classmethod
    def _check_variable(cls, name: str | None) -> str | None:
        # The value is not quoted back: it may be the key itself.
        if name is not None and not (name.isidentifier() and name.isupper()):
            raise ValueError("must name an environment variable, such as OPENAI_API_KEY, not hold the key.")
        return name

    def key(self, whose: str) -> str | None:
        if self.api_key_variable is None:
            return None
        key = os.environ.get(self.api_key_variable, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            raise InputError(f"{whose} needs its key. Put it in ${self.api_key_variable}.")
        return key


class JudgeSettings(ApiSettings):
    """A hosted model that judges replies."""

    temperature: float | None = Field(None, ge=0, le=2)
    """Left out, none is sent, since reasoning models refuse one."""
    concurrency: int = Field(4, ge=1, le=256)
    """How many requests are in flight at once."""


class ClassifierSettings(Section):
    """What decides whether a text is family-friendly. Left empty, the embedded classifier."""

    model: str | None = None
    """A text classifier: a Hub id[@revision], a folder or an s3:// address."""
    unsafe_labels: list[str] | None = Field(None, min_length=1)
    """Which of that model's labels mean unsafe. Left out, they are inferred from the labels' names."""
    judge: JudgeSettings | None = None
    """A model to ask, in place of a classifier."""

    @model_validator(mode="after")
    def _check_one_kind(self) -> Self:
        if self.model and self.judge:
            raise ValueError("'model' and 'judge' do the same job. Keep one of them.")
        if self.unsafe_labels and not self.model:
            raise ValueError("'unsafe_labels' are labels of a classifier. Name it with 'model'.")
        return self


class ScorerSettings(Section):
    """A function of your own, `(messages, reply, row) -> number`, where higher is better."""

    function: str = Field(pattern=FUNCTION_ADDRESS)
    """`package.module:name`, or `/path/to/file.py:name`."""

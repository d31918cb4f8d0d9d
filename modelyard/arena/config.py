"""The settings of one arena: an entry of `arenas`, or `arena_defaults`, in `modelyard.yaml`."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from modelyard.core.schema import Section
from modelyard.registry.records import Source
from modelyard.training.config import TrainingConfig


class RetirementSettings(Section):
    dry_run: bool = False
    """Report what would be retired, and retire nothing."""
    on_rating: bool = True
    """Retire a model once the sequential test shows that it loses to its live rivals."""
    alpha: float = Field(default=0.05, gt=0, le=0.25)
    """The chance of ever retiring, or promoting, a model that is just as good as its rivals."""
    min_votes: int = Field(default=0, ge=0, le=10**9)
    """Decisive votes that a model must have before the test may retire or promote it."""
    one_voter_suffices: bool = False
    """Let one person's votes retire or promote a model. Set this in an arena that only you vote in."""
    model_votes: bool = False
    """Let model-labelled votes retire and promote too, in a test of their own."""
    safety_floor: float | None = Field(default=None, ge=0, le=1)
    """Retire a model whose safety score is under this."""
    max_error_rate: float | None = Field(default=0.5, ge=0, le=1)
    """Retire a model that keeps failing more than this share of its requests. null turns it off."""
    max_latency_seconds: float | None = Field(default=None, gt=0, le=86_400)
    """Retire a model whose 90th percentile latency stays above this."""
    window_seconds: float = Field(default=600, ge=1, le=86_400)
    """Errors and latency must be over the limit in both halves of this window."""
    min_requests: int = Field(default=20, ge=2, le=10**9)
    """Requests that the window must hold, half of them in its latest half, before it is judged."""
    max_live: int | None = Field(default=None, ge=1, le=10_000)
    """The most models that take the arena's traffic. Beyond it, the lowest rated are retired."""


class StagedSettings(Section):
    prompts: str = Field(min_length=1, max_length=4096)
    """A file of prompts. A relative path is relative to the home."""
    reward_model: str | None = Field(default=None, min_length=1, max_length=4096)
    """The voter: a Hub id, a folder, an s3:// address, or a submission with a reward model. Default: `judge`."""
    battles: int = Field(default=20, ge=1, le=100_000)
    """The most battles in one scheduled run."""
    max_tokens: int | None = Field(default=None, ge=1, le=2**20)
    """The longest reply. Left out, each model's own limit."""
    timeout_seconds: float = Field(default=300, gt=0, le=86_400)
    """How long to wait for one reply."""


class ChallengerTraining(TrainingConfig):
    method: Literal["dpo"] = "dpo"
    """A challenger always learns from the votes by DPO."""
    continue_from: None = None
    """Leave this out: a challenger continues the best model's adapter."""


class FlywheelSettings(Section):
    min_new_votes: int = Field(default=200, ge=1, le=10**9)
    """How many new decisive votes, with their text stored, are needed to train another challenger."""
    training: ChallengerTraining = Field(default_factory=ChallengerTraining)
    """How a challenger is trained. The method is DPO, and it continues the best model's adapter."""

    @field_validator("training", mode="before")
    @classmethod
    def _by_dpo(cls, given: object) -> object:
        if isinstance(given, dict) and (given.get("method", "dpo") != "dpo" or given.get("continue_from")):
            raise ValueError("a challenger continues the best model by DPO. Remove method and continue_from.")
        return given


class ArenaSettings(Section):
    weights: dict[str, Annotated[float, Field(ge=0, le=10**6)]] = Field(default_factory=dict)
    """Fixed weights for traffic, by submission id or name, in place of shares that follow the ratings."""
    newcomer_share: float = Field(default=0.1, gt=0, le=1)
    """The share of traffic that a model starts on among established rivals."""
    newcomer_battles: int = Field(default=30, ge=1, le=10**9)
    """Over this many battles a newcomer's share moves to the one that its rating earns."""
    voter_cap: int | None = Field(default=None, ge=1, le=10**9)
    """The most votes of one voter that count on one pair of models. Later ones are kept, uncounted."""
    retirement: RetirementSettings = Field(default_factory=RetirementSettings)
    """When a model is deactivated."""
    promote_challenger: bool = False
    """Point an alias at a newer version once the sequential test shows that it beats the promoted one."""
    staged: StagedSettings | None = None
    """Stage battles on a schedule, for a model to vote on."""
    preferences_from: Source = "people"
    """Whose votes make the arena's preference dataset, and choose the model that the flywheel starts from."""
    flywheel: FlywheelSettings | None = None
    """Train a challenger from the best model whenever there are enough new votes. `{}` turns it on."""

"""The `promotion` block of the settings."""

from pydantic import Field

from modelyard.core.schema import Section


class PromotionSettings(Section):
    warm_seconds: float = Field(default=86_400, ge=0)
    """How long the previous version stays deployed, ready for a rollback."""
    canary_seconds: float = Field(default=600, ge=0)
    """How long a canary runs before it is promoted. It runs on while its figures are over a limit."""
    canary_requests: int = Field(default=20, ge=1)
    """How many of the alias's requests a canary must have had before it is judged."""
    max_extra_error_rate: float = Field(default=0.05, ge=0, le=1)
    """A canary is undone once it is proven to fail or malform this much more of its replies than the promoted one."""
    max_latency_ratio: float = Field(default=2, ge=1)
    """A canary is undone once its median or 90th percentile latency is proven over this times the promoted one's."""
    alpha: float = Field(default=0.05, gt=0, le=0.25)
    """The chance of ever undoing a canary that is within its limits, or of a takeover under its minimum."""

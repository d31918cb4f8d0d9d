"""The `automation` and `ui` blocks of the settings."""

from pydantic import Field

from modelyard.core.cron import Cron
from modelyard.core.schema import Section


class ScheduleSettings(Section):
    leaderboard: Cron = "0 * * * *"
    """When the leaderboard and the preference datasets are materialized."""
    rescore: Cron = "0 3 * * 0"
    """When each live model's safety and speed are measured afresh."""
    staged_battles: Cron = "15 * * * *"
    """When battles are staged, in arenas that ask for them."""
    flywheel: Cron = "30 * * * *"
    """When challengers are trained, in arenas that ask for them."""
    gc: Cron = "0 4 * * *"
    """When what nobody holds is deleted."""


class AutomationSettings(Section):
    sensor_seconds: int = Field(default=30, ge=1, le=86_400)
    """How often the sensors look. Launching and upkeep look at least every 10 s. Read when `up` starts."""
    run_start_seconds: float = Field(default=120, gt=0)
    """How long a launched run may take to start before it counts as dead. A pod that pulls an image needs more."""
    teardown_grace_seconds: float = Field(default=3600, ge=0)
    """How long an inactive model keeps its endpoint and checkpoint."""
    source_check_seconds: int = Field(default=300, ge=1)
    """How often the sources of specs with `resubmit.on_change` are looked at. Read when `up` starts."""
    housekeeping_days: float | None = Field(default=7, gt=0)
    """How long Dagster keeps the runs that sensors and schedules make for upkeep. `null` keeps them for ever."""
    schedules: ScheduleSettings = Field(default_factory=ScheduleSettings)
    """Cron schedules, in UTC. Read when `up` starts."""
    inbox: str = "inbox"
    """The watched folder for specs. A relative path is relative to the home."""
    webhook_variable: str = Field(default="MODELYARD_WEBHOOK", pattern=r"^[A-Z_][A-Z0-9_]*$")
    """The environment variable that holds a URL to tell of each failure and retirement."""


class UiSettings(Section):
    host: str = Field(default="127.0.0.1", min_length=1)
    """The address of the Dagster UI. It has no login, so put a proxy that has one before any but loopback."""
    allowed_hosts: list[str] = Field(default_factory=list)
    """The DNS names by which browsers, or a reverse proxy, reach the UI. It refuses any other but `localhost`."""
    port: int = Field(default=0, ge=0, le=65535)
    """0 takes 3000 if that is free, and otherwise any free port."""

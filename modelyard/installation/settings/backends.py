"""The `compute` and `serving` blocks of the settings."""

from typing import TypeVar

from pydantic import Field

from modelyard.backends.kinds import AnyCompute, AnyServing
from modelyard.backends.profiles import LocalComputeProfile, LocalServingProfile
from modelyard.checkpoints.programs import Programs
from modelyard.core.errors import InputError
from modelyard.core.schema import Section, suggest

ProfileT = TypeVar("ProfileT")


class ComputeSettings(Section):
    training_slots: int = Field(default=2, ge=1, le=1024)
    """How many adapters and reward models train at once. The rest queue in order."""
    converting_slots: int = Field(default=2, ge=1, le=1024)
    """How many checkpoints are converted at once."""
    stall_seconds: float = Field(default=1800, gt=0)
    """A worker that makes no progress for this long is stopped and retried."""
    max_runs: int = Field(default=8, ge=1, le=10_000)
    """How many submissions the Dagster daemon runs at once. Retirement never waits for these."""
    default: str = "local"
    """The profile of a spec that names none."""
    profiles: dict[str, AnyCompute] = Field(default_factory=dict)
    """Places to run workers, by the name that a spec's `compute` gives. `local` is always there."""

    def profile(self, name: str) -> AnyCompute:
        return _profile("compute", name, {"local": LocalComputeProfile(), **self.profiles})


class ServingSettings(Programs):
    ready_seconds: float = Field(default=600, gt=0)
    """How long an endpoint may take to start."""
    idle_seconds: float | None = Field(default=None, gt=0)
    """Stop an endpoint that had no request for this long. The next request starts it again."""
    slots: int | None = Field(default=None, ge=1, le=1024)
    """Replies that an endpoint decodes at once. Left out, it follows the engine and the memory."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """Threads of each engine. Left out, the CPUs that the process may really use."""
    require_key: bool = False
    """Make this machine's endpoints ask for their key even before the gateway has keys. Others always do."""
    default: str = "local"
    """The profile of a spec that names none."""
    profiles: dict[str, AnyServing] = Field(default_factory=dict)
    """Places to run endpoints, by the name that a spec's `serving` gives. `local` is always there."""

    def profile(self, name: str) -> AnyServing:
        return _profile("serving", name, {"local": LocalServingProfile(), **self.profiles})

    def programs(self, profile: str) -> Programs:
        return Programs.first_of(self.profile(profile), self)


def _profile(block: str, name: str, profiles: dict[str, ProfileT]) -> ProfileT:
    if name not in profiles:
        raise InputError(f"The settings have no {block} profile '{name}'. {suggest(name, profiles)}")
    return profiles[name]

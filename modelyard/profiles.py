"""What every compute profile and every serving profile can say, whatever its kind."""

from typing import Literal

from pydantic import Field

from modelyard.schema import Section


class ComputeProfile(Section):
    slots: int | None = Field(default=None, ge=1, le=1024)
    """How many workers of one kind run here at once. Left out, as `compute` says."""


class ServingProfile(Section):
    hardware: str | None = Field(default=None, pattern=r"^[a-z0-9]{1,16}$")
    """What vLLM checkpoints are made for, such as `sm90`. Left out, what this machine has."""
    slots: int | None = Field(default=None, ge=1, le=1024)
    """Replies that an endpoint decodes at once. Left out, as `serving` says."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """Threads of each engine. Left out, as `serving` says."""


class LocalComputeProfile(ComputeProfile):
    kind: Literal["local"] = "local"
    """Subprocesses on this machine."""
    scratch: str | None = None
    """Where workers write, such as `/dev/shm`. Left out, in the home."""


class LocalServingProfile(ServingProfile):
    kind: Literal["local"] = "local"
    """Processes on this machine."""

"""The fields that compute and serving profiles of every kind share, and the profiles for this machine."""

from typing import ClassVar, Literal

from pydantic import Field

from modelyard.checkpoints.config import Programs, VllmProgram


class Profile(VllmProgram):
    is_local: ClassVar[bool] = False
    """Whether its work runs on this machine, and so shares this machine's disk, CPUs and memory."""


class ComputeProfile(Profile):
    slots: int | None = Field(default=None, ge=1, le=1024)
    """How many workers of one kind run here at once. Left out, as `compute` says."""

    @property
    def known_nodes(self) -> int:
        """How many machines the profile names, all of which `doctor` checks."""
        return 1

    def refusal_of(self, nodes: int) -> str | None:
        """Why one job cannot have this many machines here, and the fix. None if it can."""
        return None


class ServingProfile(Profile, Programs):
    hardware: str | None = Field(default=None, pattern=r"^[a-z0-9]{1,16}$")
    """The GPU architecture that vLLM checkpoints are made for, such as `sm90`. Left out, this machine's."""
    slots: int | None = Field(default=None, ge=1, le=1024)
    """Replies that an endpoint decodes at once. Left out, as `serving` says."""
    threads: int | None = Field(default=None, ge=1, le=1024)
    """Threads of each engine. Left out, as `serving` says."""


class MachineComputeProfile(ComputeProfile):
    scratch: str | None = None
    """Where workers write, such as `/dev/shm`. Left out, in the home, or in a node's `folder`."""
    gpus: int | None = Field(default=1, ge=0, le=64)
    """GPUs for a worker, unless its spec sets `training.processes`. 0 uses the CPU, and null uses all GPUs without
    claiming them."""


class LocalComputeProfile(MachineComputeProfile):
    is_local = True
    kind: Literal["local"] = "local"
    """Subprocesses on this machine."""

    def refusal_of(self, nodes: int) -> str | None:
        fix = "Set `compute` to a Kubernetes profile or to an SSH profile with `hosts`, or remove `nodes`."
        return f"is this machine alone. {fix}" if nodes > 1 else None


class MachineServingProfile(ServingProfile):
    gpus: int = Field(default=1, ge=0, le=64)
    """GPUs that an endpoint spreads its model over. 0 keeps it on the CPU."""


class LocalServingProfile(MachineServingProfile):
    is_local = True
    kind: Literal["local"] = "local"
    """Processes on this machine."""

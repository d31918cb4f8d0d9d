"""Profiles for a machine that is reached over SSH."""

from ipaddress import ip_address
from typing import Annotated, Literal

from pydantic import Field, field_validator

from modelyard.backends.profiles import MachineComputeProfile, MachineServingProfile
from modelyard.core.schema import Section

_Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_Text = Annotated[str, Field(pattern=r"^[^\x00\n]+$")]


class NodeSettings(Section):
    kind: Literal["ssh"]
    """A machine that is reached over SSH."""
    host: str = Field(pattern=r"^([\w.][\w.@-]*@)?[\w:][\w.:-]*$")
    """`user@name`, `name`, or a `Host` of your SSH configuration."""
    port: int | None = Field(default=None, ge=1, le=65535)
    """Left out, as your SSH configuration says."""
    identity_file: _Text | None = None
    """The private key. Left out, your agent's keys and the usual files. A relative path starts in the home."""
    known_hosts_file: _Text | None = None
    """Must already hold the node's host key. Left out, your own `known_hosts`."""
    config_file: _Text | None = None
    """An SSH configuration to use instead of your own, for jump hosts and the like."""
    container: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][\w.-]*$")
    """A running container on the node to work in. The node's paths are then the container's."""
    container_program: Literal["docker", "podman", "nerdctl"] = "docker"
    """What runs that container."""
    python: _Text = "python3"
    """The node's interpreter, 3.11 or newer. Nothing is ever installed into it."""
    folder: _Text = "~/.modelyard-node"
    """Where code, inputs, jobs and endpoints are kept on the node."""
    cache_gigabytes: float = Field(default=100, ge=0)
    """How many gigabytes of inputs the node keeps for later jobs. Inputs in use stay, even beyond this limit."""
    environment: dict[_Variable, str] = Field(default_factory=dict)
    """Variables to set on the node, such as `HF_HOME` or `CUDA_VISIBLE_DEVICES`. Not for secrets."""
    pass_variables: list[_Variable] = Field(default_factory=list)
    """Variables of this machine to set on the node too, such as `WANDB_API_KEY`."""
    reconnect_seconds: float = Field(default=300, ge=0)
    """How long to keep reconnecting after a dropped connection, before the try counts as failed."""


class SshComputeProfile(NodeSettings, MachineComputeProfile):
    abandon_seconds: float = Field(default=3600, gt=0)
    """A worker that no run has watched for this long ends itself. A retry resumes from its checkpoint."""


class SshServingProfile(NodeSettings, MachineServingProfile):
    listen: str | None = None
    """An IP address of the node to serve on. Left out, SSH tunnels are used."""

    @field_validator("listen")
    @classmethod
    def _is_one_address(cls, address: str | None) -> str | None:
        if address is not None and ip_address(address).is_unspecified:
            raise ValueError("give the node's address on the private network that the gateway reaches it by.")
        return address

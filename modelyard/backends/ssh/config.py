"""Profiles for a machine that is reached over SSH."""

from contextlib import suppress
from ipaddress import ip_address
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from modelyard.backends.profiles import MachineComputeProfile, MachineServingProfile
from modelyard.core.schema import Section

_Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_Text = Annotated[str, Field(pattern=r"^[^\x00\n]+$")]
_Destination = Annotated[str, Field(pattern=r"^([\w.][\w.@-]*@)?[\w:][\w.:-]*$")]


def _check_one_address(address: str) -> str:
    if ip_address(address).is_unspecified:
        raise ValueError("would listen on every network. Give the node's own address on a private network.")
    return address


_Address = Annotated[str, AfterValidator(_check_one_address)]


class NodeSettings(Section):
    kind: Literal["ssh"]
    """A machine that is reached over SSH."""
    host: _Destination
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


class Host(Section):
    """One of the machines that train a model together."""

    host: _Destination
    """`user@name`, `name`, or a `Host` of your SSH configuration."""
    port: int | None = Field(default=None, ge=1, le=65535)
    """Its SSH port. Left out, the profile's."""
    address: _Address = ""
    """Its IP address on the private network between the hosts. Training listens only there. It may be left out if
    `host` names a private address."""

    @model_validator(mode="before")
    @classmethod
    def _fill_in_address(cls, entry: object) -> object:
        if isinstance(entry, str):
            entry = {"host": entry}
        if isinstance(entry, dict) and "address" not in entry:
            with suppress(ValueError):
                if (address := ip_address(str(entry.get("host")).rpartition("@")[2])).is_private:
                    return entry | {"address": str(address)}
        return entry

    @model_validator(mode="after")
    def _has_address(self) -> Self:
        if not self.address:
            raise ValueError(
                "needs the IP address that training may listen on, which belongs on a private network. "
                f"Write it as {{host: {self.host}, address: 10.0.0.5}}."
            )
        return self


class SshComputeProfile(NodeSettings, MachineComputeProfile):
    host: _Destination = ""
    """`user@name`, `name`, or a `Host` of your SSH configuration. Give either this or `hosts`."""
    hosts: list[Host] = Field(default_factory=list, max_length=64)
    """Several machines, which share the other fields. A job takes the first `training.nodes` of them."""
    abandon_seconds: float = Field(default=3600, gt=0)
    """A worker that no run has watched for this long ends itself. A retry resumes from its checkpoint."""

    @model_validator(mode="after")
    def _names_each_host_once(self) -> Self:
        if bool(self.host) == bool(self.hosts):
            raise ValueError("needs either `host`, for one machine, or `hosts`, for several.")
        places = [(each.host, each.port) for each in self.hosts]
        if repeated := [host for host, port in places if places.count((host, port)) > 1]:
            raise ValueError(f"`hosts` has {repeated[0]} twice. Name each machine once.")
        return self

    def machines(self) -> list[Self]:
        """A profile for each host, with that host alone."""
        return [
            self.model_copy(update={"host": each.host, "port": each.port or self.port, "hosts": []})
            for each in self.hosts
        ] or [self]

    @property
    def known_nodes(self) -> int:
        return len(self.hosts) or 1

    def refusal_of(self, nodes: int) -> str | None:
        if nodes <= self.known_nodes:
            return None
        hosts = "one host" if self.known_nodes == 1 else f"{self.known_nodes} hosts"
        return f"has only {hosts}. List {nodes} under its `hosts` in the settings, or lower `nodes`."


class SshServingProfile(NodeSettings, MachineServingProfile):
    listen: _Address | None = None
    """An IP address of the node to serve on. Left out, SSH tunnels are used."""

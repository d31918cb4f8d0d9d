"""Profiles for a machine that is reached over SSH."""

from typing import Literal

from modelyard.profiles import ComputeProfile, ServingProfile


class SshComputeProfile(ComputeProfile):
    kind: Literal["ssh"]
    """A machine that is reached over SSH."""


class SshServingProfile(ServingProfile):
    kind: Literal["ssh"]
    """A machine that is reached over SSH."""

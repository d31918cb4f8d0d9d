"""Lists the kinds of back end, and opens the one that a profile describes."""

from typing import Annotated

from pydantic import Field

from modelyard.backends.interfaces import BackendContext, Compute, Deployer
from modelyard.backends.kubernetes.config import KubernetesComputeProfile, KubernetesServingProfile
from modelyard.backends.kubernetes.deployer import KubernetesDeployer
from modelyard.backends.local.compute import LocalCompute
from modelyard.backends.local.deployer import LocalDeployer
from modelyard.backends.profiles import LocalComputeProfile, LocalServingProfile
from modelyard.backends.ssh.backend import SshCompute, SshDeployer
from modelyard.backends.ssh.config import SshComputeProfile, SshServingProfile

AnyCompute = Annotated[
    LocalComputeProfile | SshComputeProfile | KubernetesComputeProfile, Field(discriminator="kind")
]
AnyServing = Annotated[
    LocalServingProfile | SshServingProfile | KubernetesServingProfile, Field(discriminator="kind")
]


def open_compute(profile: AnyCompute, context: BackendContext) -> Compute:
    if profile.kind == "local":
        return LocalCompute(profile, context)
    if profile.kind == "ssh":
        return SshCompute(profile, context)
    from modelyard.backends.kubernetes.compute import KubernetesCompute  # it loads boto3

    return KubernetesCompute(profile, context)


def open_deployer(profile: AnyServing, context: BackendContext) -> Deployer:
    if profile.kind == "local":
        return LocalDeployer(context)
    if profile.kind == "ssh":
        return SshDeployer(profile, context)
    return KubernetesDeployer(profile, context)

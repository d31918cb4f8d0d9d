"""From a profile in the settings to the back end that it describes. Each is imported only when it is used."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from modelyard.compute.interface import Compute
    from modelyard.deployers.interface import Deployer
    from modelyard.yard import Yard


def open_compute(yard: "Yard", name: str) -> "Compute":
    profile = yard.settings.compute.profile(name)
    if profile.kind == "ssh":
        from modelyard.ssh.compute import SshCompute

        return SshCompute(profile, yard.site)
    if profile.kind == "kubernetes":
        from modelyard.kubernetes.compute import KubernetesCompute

        return KubernetesCompute(profile, yard.site)
    from modelyard.compute.local import LocalCompute

    return LocalCompute(profile, yard.site)


def open_deployer(yard: "Yard", name: str) -> "Deployer":
    profile = yard.settings.serving.profile(name)
    if profile.kind == "ssh":
        from modelyard.ssh.deployer import SshDeployer

        return SshDeployer(profile, yard.site)
    if profile.kind == "local":
        from modelyard.deployers.local import LocalDeployer

        return LocalDeployer(yard.site)
    from modelyard.kubernetes.deployer import KubernetesDeployer

    return KubernetesDeployer(profile, yard.site)

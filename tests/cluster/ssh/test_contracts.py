import pytest

from modelyard.ssh.compute import SshCompute
from modelyard.ssh.config import SshComputeProfile, SshServingProfile
from modelyard.ssh.deployer import SshDeployer
from tests.contracts.compute import ComputeContract
from tests.contracts.deployer import DeployerContract

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("ssh")]


class TestSshCompute(ComputeContract):
    @pytest.fixture
    def compute(self, sshd, site):
        return SshCompute(SshComputeProfile(**sshd.profile()), site)


class TestSshDeployer(DeployerContract):
    @pytest.fixture
    def deployer(self, sshd, site):
        return SshDeployer(SshServingProfile(**sshd.profile()), site)

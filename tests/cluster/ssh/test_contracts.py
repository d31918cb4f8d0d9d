import pytest

from modelyard.backends.ssh.backend import SshCompute, SshDeployer
from modelyard.backends.ssh.config import SshComputeProfile, SshServingProfile
from tests.backends.compute_contract import ComputeContract
from tests.backends.deployer_contract import DeployerContract

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("ssh")]


class TestSshCompute(ComputeContract):
    @pytest.fixture
    def compute(self, sshd, context):
        return SshCompute(SshComputeProfile(**sshd.profile()), context)


class TestSshDeployer(DeployerContract):
    @pytest.fixture
    def deployer(self, sshd, context):
        return SshDeployer(SshServingProfile(**sshd.profile()), context)

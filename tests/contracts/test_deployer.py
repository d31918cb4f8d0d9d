import pytest

from modelyard.deployers.local import LocalDeployer
from tests.contracts.deployer import DeployerContract
from tests.contracts.sites import make_site


class TestLocalDeployer(DeployerContract):
    @pytest.fixture
    def site(self, home_path):
        return make_site(home_path)

    @pytest.fixture
    def deployer(self, site):
        return LocalDeployer(site)

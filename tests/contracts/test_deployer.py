import pytest

from modelyard.deployers.local import LocalDeployer
from modelyard.errors import InputError
from modelyard.reporting import SILENT
from tests.contracts.deployer import LABEL, DeployerContract, deployment_of
from tests.contracts.sites import PATIENCE, make_site, publish_copy


class TestLocalDeployer(DeployerContract):
    @pytest.fixture
    def site(self, home_path):
        return make_site(home_path)

    @pytest.fixture
    def deployer(self, site):
        return LocalDeployer(site)

    def test_wrong_input_is_not_worth_another_try(self, deployer, site, tiny_llama):
        with pytest.raises(InputError):
            deployer.start(LABEL, deployment_of(LABEL, publish_copy(site, tiny_llama)), PATIENCE, SILENT)

import pytest

from modelyard.backends.local.deployer import LocalDeployer
from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT
from tests.backends.contexts import make_context, publish_copy
from tests.backends.deployer_contract import LABEL, DeployerContract, deployment_of
from tests.homes import PATIENCE

pytestmark = pytest.mark.slow


class TestLocalDeployer(DeployerContract):
    @pytest.fixture
    def context(self, home_path):
        return make_context(home_path)

    @pytest.fixture
    def deployer(self, context):
        return LocalDeployer(context)

    def test_wrong_input_is_not_worth_another_try(self, deployer, context, tiny_llama):
        with pytest.raises(InputError):
            deployer.start(LABEL, deployment_of(LABEL, publish_copy(context, tiny_llama)), PATIENCE, SILENT)

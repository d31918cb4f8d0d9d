import pytest

from tests.cluster.sshd import running_sshd
from tests.contracts.sites import make_site


@pytest.fixture(scope="package")
def sshd(tmp_path_factory):
    with running_sshd(tmp_path_factory.mktemp("sshd")) as server:
        yield server


@pytest.fixture
def site(home_path):
    return make_site(home_path)

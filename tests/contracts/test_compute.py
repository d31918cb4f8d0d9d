import pytest

from modelyard.compute.local import LocalCompute
from modelyard.profiles import LocalComputeProfile
from tests.contracts.compute import ComputeContract
from tests.contracts.sites import make_site


@pytest.fixture
def site(home_path):
    return make_site(home_path)


@pytest.fixture
def compute(site):
    return LocalCompute(LocalComputeProfile(), site)


class TestLocalCompute(ComputeContract):
    pass

import pytest

from modelyard.compute.local import LocalCompute
from modelyard.profiles import LocalComputeProfile
from tests.contracts.compute import ComputeContract, ResumingContract
from tests.contracts.sites import make_site


@pytest.fixture
def site(home_path):
    return make_site(home_path)


@pytest.fixture
def compute(site):
    return LocalCompute(LocalComputeProfile(), site)


class TestLocalCompute(ComputeContract):
    pass


@pytest.mark.slow
class TestLocalResuming(ResumingContract):
    pass

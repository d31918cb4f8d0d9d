import pytest

from tests.gateway.rig import Rig


@pytest.fixture
def rig(home_path):
    with Rig(home_path) as rig:
        yield rig

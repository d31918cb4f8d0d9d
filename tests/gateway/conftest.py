import pytest

from tests.gateway.rig import Rig


@pytest.fixture
def rig(migrated_home):
    with Rig(migrated_home) as rig:
        yield rig

import shutil
from contextlib import closing

import dagster as dg
import pytest

from modelyard.core.home import Home
from modelyard.installation.yard import Yard
from orchestration.definitions import definitions
from orchestration.instance import open_instance


@pytest.fixture(scope="session")
def empty_storage(tmp_path_factory):
    """Dagster is slow to create its databases, so the tests copy these."""
    yard = Yard(Home(tmp_path_factory.mktemp("dagster")))
    with closing(yard.database), open_instance(yard):
        return yard.home.folder("dagster")


@pytest.fixture
def instance(yard, empty_storage):
    shutil.copytree(empty_storage, yard.home.folder("dagster"), dirs_exist_ok=True)
    with open_instance(yard) as instance:
        yield instance


@pytest.fixture
def tick(instance):
    def tick(name, cursor=None, of=definitions, previous_at=None):
        options = {"resources": of.resources, "repository_def": of.get_repository_def()}
        with dg.build_sensor_context(instance_ref=instance.get_ref(), cursor=cursor, **options) as context:
            context._last_tick_completion_time = previous_at  # its builder takes none
            return of.resolve_sensor_def(name).evaluate_tick(context)

    return tick

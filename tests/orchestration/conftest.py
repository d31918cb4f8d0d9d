import dagster as dg
import pytest

from orchestration.definitions import definitions
from orchestration.instance import open_instance


@pytest.fixture
def instance(yard):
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

import gc
import os
import shutil
import sqlite3
import uuid
from contextlib import closing
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from modelyard.core.libraries import quick_imports
from modelyard.installation.yard import Yard
from modelyard.registry.database import SQLITE_FILE, Database
from tests import seeing, tiny
from tests.homes import Installation
from tests.ring import Ring

# Tests run side by side, and engines that spin on shared cores slow each other tenfold.
os.environ.setdefault("MODELYARD_CPUS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests import torch and Dagster, whose millions of objects every full garbage collection would scan."""
    gc.set_threshold(50_000)
    with quick_imports():
        return (yield)


def pytest_collection_modifyitems(items):
    """Keep a file's quick tests in one worker, so that only that worker pays for their imports and fixtures."""
    for item in items:
        if not any(map(item.get_closest_marker, ("slow", "cluster", "long", "xdist_group"))):
            item.add_marker(pytest.mark.xdist_group(item.module.__name__))


@pytest.fixture(autouse=True)
def home_path(tmp_path, monkeypatch):
    """No test touches the user's own home."""
    monkeypatch.setenv("MODELYARD_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    """Gives the folder of a tiny model of one of `seeing.FAMILIES`."""
    return cache(lambda family: seeing.write_seeing_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def empty_registry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    Database.in_folder(folder).close()
    return folder / SQLITE_FILE


@pytest.fixture
def migrated_home(home_path, empty_registry):
    """Hundreds of tests need a registry, and copying one is much quicker than running every migration."""
    home_path.mkdir(mode=0o700, exist_ok=True)
    if not (home_path / SQLITE_FILE).exists():
        with closing(sqlite3.connect(shutil.copy(empty_registry, home_path))) as registry, registry:
            registry.execute("UPDATE installation SET id = ?", [uuid.uuid4().hex[:12]])
    return home_path


@pytest.fixture
def yard(migrated_home):
    yard = Yard()
    yield yard
    yard.database.close()


@pytest.fixture
def ring(migrated_home):
    ring = Ring()
    yield ring
    ring.yard.database.close()


@pytest.fixture
def installation(home_path, tiny_llama):
    installation = Installation(home_path, tiny_llama)
    yield installation
    installation.close()


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test data is not in ../shared/data")
    return folder


def pretrained(repository):
    from huggingface_hub import snapshot_download

    wanted = ["*config.json", "*token*.json", "model.safetensors"]
    return Path(snapshot_download(repository, allow_patterns=wanted))


@pytest.fixture(scope="session")
def smollm2():
    return pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smolvlm():
    return pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")


@pytest.fixture(scope="session")
def distilgpt2():
    return pretrained("distilbert/distilgpt2")

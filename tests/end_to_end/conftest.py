import os
import shutil

import pytest
from filelock import FileLock

from tests.homes import Installation


@pytest.fixture(scope="session")
def built_store(tmp_path_factory, tiny_llama):
    """A store that holds the tiny model's checkpoint, built once for all workers."""
    shared = tmp_path_factory.getbasetemp()
    folder = (shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared) / "built"
    with FileLock(f"{folder}.lock"):
        if not (folder / "done").exists():
            builder = Installation(folder, tiny_llama)
            try:
                builder.submit()
            finally:
                builder.close()
            (folder / "store" / "owner.json").unlink()  # so that any home can adopt a copy
            (folder / "done").touch()
    return folder / "store"


@pytest.fixture
def warm(installation, built_store):
    """An installation in which a spec with no dataset has nothing to convert."""
    shutil.copytree(built_store, installation.path / "store")
    return installation

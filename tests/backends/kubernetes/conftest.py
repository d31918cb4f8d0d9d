from types import SimpleNamespace

import pytest

from modelyard.backends.interfaces import BackendContext, Deployment
from modelyard.backends.kubernetes import deployer
from modelyard.serving.config import Bundle
from modelyard.store.config import StoreSettings
from modelyard.store.manifest import FileEntry, Manifest


@pytest.fixture
def context():
    """A context that suffices to render manifests, which touches no home and no store."""
    return BackendContext("0123456789ab", None, None, StoreSettings(url="s3://bucket/yard"))


@pytest.fixture
def clock(monkeypatch):
    """The deployer's clock, on which only sleeping takes time."""
    slept = []
    monkeypatch.setattr(deployer, "time", SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept)))
    return deployer.time


@pytest.fixture
def deployment():
    files = {"model.gguf": FileEntry(size=4, sha256="0" * 64)}
    checkpoint = Manifest(key="checkpoint-1", build="b", files=files, summary={"notes": []}, created_at=1)
    bundle = Bundle(
        model="pebble-v2", attempt=3, checkpoint="checkpoint", generation={"stop": ["$(HOME)\\$"]}
    )
    return Deployment(bundle=bundle, folders={"checkpoint": checkpoint})

"""`store.archive_base_models`."""

import shutil

import pytest

from modelyard.control.cleanup import collect_garbage, release
from modelyard.core.errors import NotFoundError
from modelyard.core.reporting import SILENT
from modelyard.stages.step import Step, model_folder, model_input
from modelyard.store.manifest import files_in
from tests.records import configure, pending
from tests.store.sources.conftest import hub, only_loopback  # noqa: F401
from tests.store.sources.stand_in import sharded_model


def test_an_archived_model_outlives_its_repository_and_a_teardown(yard, hub, tmp_path):  # noqa: F811
    hub.files = sharded_model(2)
    step = Step(yard, pending(yard), SILENT, None)
    plain = model_input(step, "org/base")
    configure(yard, {"store": {"archive_base_models": True}})
    archived = model_input(step, "org/base")
    assert (archived.identity, archived.revision) == (plain.identity, hub.commit)

    hub.faults = dict.fromkeys(["listing", *hub.files], 404)
    for cache in (tmp_path / "hub-cache", yard.home.folder("models")):
        shutil.rmtree(cache)
    release(yard, step.submission)
    collect_garbage(yard)

    files = files_in(model_folder(step, "org/base"))
    assert {name: path.read_bytes() for name, path in files.items()} == hub.files
    configure(yard, {})
    with pytest.raises(NotFoundError):
        model_folder(step, "org/base")

import shutil
from contextlib import closing

import pytest

from modelyard.control import actions
from modelyard.control.cleanup import collect_garbage, release
from modelyard.control.views import status_views
from modelyard.core.errors import InputError
from modelyard.installation.snapshots import scratch_space
from modelyard.installation.yard import Yard
from tests.records import deployed, pending, status_of, store_artifact

CHECKPOINT = "quantized_checkpoint-1"


def test_a_shared_checkpoint_goes_with_its_last_holder_and_the_adapter_stays(yard):
    models = [deployed(yard), deployed(yard)]
    for model in models:
        store_artifact(yard, CHECKPOINT, holder=model)
        store_artifact(yard, "adapter-1", holder=model)

    actions.teardown(yard, models[0].id, "test")
    assert yard.store.all_keys() == ["adapter-1", CHECKPOINT]
    actions.teardown(yard, models[1].id, "test")
    collect_garbage(yard)
    assert yard.store.all_keys() == ["adapter-1"]


def test_a_slow_teardown_takes_nothing_from_a_redeployment(yard):
    model = deployed(yard)
    store_artifact(yard, CHECKPOINT, holder=model)
    torn_down = actions.teardown(yard, model.id, "test", wait=False)
    store_artifact(yard, CHECKPOINT, holder=actions.redeploy(yard, model.id, "test"))

    assert release(yard, torn_down).artifacts == 0
    assert yard.store.find(CHECKPOINT)


def test_gc_frees_what_the_dead_left_and_spares_work_in_progress(yard):
    for key in ("unheld", "being-built", "of-the-dead"):
        store_artifact(yard, key)
        yard.holds.add(key, "scratch:dead" if key == "of-the-dead" else "someone")
    yard.holds.drop("someone")
    left_behind = yard.home.folder("scratch", "dead")

    with yard.leases.hold("being-built"), scratch_space(yard) as scratch:
        assert collect_garbage(yard).artifacts == 2
        assert scratch.folder.exists()
    assert yard.store.all_keys() == ["being-built"]
    assert not left_behind.exists()


def test_gc_finishes_a_teardown_that_was_cut_short(yard):
    model = deployed(yard)
    store_artifact(yard, CHECKPOINT, holder=model)
    store_artifact(yard, "adapter-1", holder=model)
    actions.teardown(yard, model.id, "test", wait=False)

    assert collect_garbage(yard).artifacts == 1
    assert yard.store.all_keys() == ["adapter-1"]


def test_unfinished_work_is_kept_for_a_retry_until_the_teardown(yard):
    model = actions.cancel(yard, pending(yard).id, "test")
    yard.holds.add("adapter-1", model.id, model.attempt)
    resume = yard.home.folder("jobs", "adapter-1", "resume")
    collect_garbage(yard)
    assert resume.exists()

    actions.teardown(yard, model.id, "test", wait=False)
    collect_garbage(yard)
    assert not resume.exists()


def test_a_model_whose_serving_profile_was_removed_is_listed_and_not_lost(yard):
    model = deployed(yard, serving="old")
    yard.submissions.set_endpoint(model, "http://127.0.0.1:1")
    assert [view["id"] for view in status_views(yard, yard.submissions.find())] == [model.id]
    with pytest.raises(InputError, match="Put it back"):
        actions.teardown(yard, model.id, "test")
    assert status_of(yard, model) == "deployed"


def test_after_an_older_registry_is_restored_gc_keeps_what_is_newer(yard, installation, tmp_path):
    store_artifact(yard, "adapter-old", holder=deployed(yard))
    yard.holds.add("dataset-again", "someone")
    yard.holds.drop("someone")
    yard.database.close()
    shutil.copyfile(registry := yard.home.root / "registry.db", tmp_path / "older.db")
    for key in ("adapter-new", "dataset-again"):
        store_artifact(yard, key, holder=deployed(yard))
    yard.database.close()
    shutil.copyfile(tmp_path / "older.db", registry)

    assert "Kept 2 artifacts" in installation.run("gc").stdout
    assert yard.store.all_keys() == ["adapter-new", "adapter-old", "dataset-again"]
    with closing((restored := Yard()).database):
        assert collect_garbage(restored, unknown=True).deleted == {"adapter-new": 11, "dataset-again": 13}
    assert yard.store.all_keys() == ["adapter-old"]


def test_a_dry_run_changes_nothing_and_names_what_the_real_one_deletes(yard, installation):
    model = deployed(yard)
    for key in (CHECKPOINT, "adapter-1"):
        store_artifact(yard, key, holder=model)
    store_artifact(yard, "files-1")
    yard.holds.add("files-1", "scratch:dead")
    actions.teardown(yard, model.id, "test", wait=False)
    before = yard.store.all_keys(), yard.holds.held()

    plan = installation.json("gc", "--dry-run")
    assert (yard.store.all_keys(), yard.holds.held()) == before
    assert plan["deleted"] == collect_garbage(yard).deleted == {"files-1": 7, CHECKPOINT: 22}


def test_a_teardown_keeps_why_the_model_was_deactivated(yard):
    model = actions.deactivate(yard, deployed(yard).id, "ann", "it rambles")
    assert actions.teardown(yard, model.id, "bob").reason == "torn down by bob. It was inactive: it rambles"

from modelyard.lifecycle import actions
from modelyard.lifecycle.cleanup import collect_garbage, release
from modelyard.lifecycle.scratch import scratch_space
from tests.records import deployed, store_artifact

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
    yard.holds.add("of-the-dead", "scratch:dead")
    left_behind = yard.home.folder("scratch", "dead")

    with yard.leases.hold("being-built"), scratch_space(yard) as scratch:
        assert collect_garbage(yard).artifacts == 2
        assert scratch.folder.exists()
    assert yard.store.all_keys() == ["being-built"]
    assert not left_behind.exists()

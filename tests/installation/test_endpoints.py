import hashlib

import pytest

from modelyard.control import actions
from modelyard.core.errors import ConflictError, DamagedError
from modelyard.installation.endpoints import (
    awaits_rebuilding,
    deployment_of,
    ensure_running,
    stop_local_endpoints,
)
from tests.records import configure, deployed, record_stage, store_artifact

CHECKPOINT = "quantized_checkpoint-1"


@pytest.fixture
def model(yard):
    model = deployed(yard)
    store_artifact(yard, CHECKPOINT, holder=model)
    record_stage(yard, model, "quantized_checkpoint", CHECKPOINT)
    record_stage(yard, model, "reward_model")
    return model


def test_a_sleeping_model_whose_file_has_rotted_asks_to_be_rebuilt(yard, model):
    yard.submissions.set_endpoint(model, None, asleep=True)
    (yard.store.open(yard.store.find(CHECKPOINT)) / "weights").unlink()
    with pytest.raises(DamagedError, match="weights"):
        ensure_running(yard, model.id)
    assert awaits_rebuilding(yard, yard.submissions.get(model.id))


def test_a_deployment_that_requires_the_key_holds_only_its_hash(yard, model):
    assert deployment_of(yard, model).bundle.keyless_until
    configure(yard, {"serving": {"require_key": True}})
    deployment = deployment_of(yard, model)
    assert deployment.bundle.keyless_until is None
    assert deployment.bundle.key_sha256 == hashlib.sha256(yard.endpoint_key.encode()).hexdigest()
    assert yard.endpoint_key not in deployment.model_dump_json()


def test_a_checkpoint_that_was_rebuilt_and_failed_the_gate_is_not_served(yard, model):
    gate = {"passed": False, "message": "Profile q8 was refused by the gate."}
    record_stage(yard, model, "quantized_checkpoint", CHECKPOINT, gate=gate)
    with pytest.raises(ConflictError, match="refused by the gate"):
        ensure_running(yard, model.id)


def test_a_torn_down_model_is_not_called_damaged(yard, model):
    with pytest.raises(ConflictError, match="modelyard redeploy bot-v1"):
        deployment_of(yard, actions.teardown(yard, model.id, "test"))


def test_a_mistake_in_the_settings_does_not_keep_endpoints_running(yard):
    endpoint = yard.home.folder("endpoints", "bot-v1.1.live")
    configure(yard, {"servng": {}})
    stop_local_endpoints(yard)
    assert not endpoint.exists()

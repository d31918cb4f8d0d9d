"""What every deployer must do. A subclass supplies the fixtures `context` and `deployer`."""

import httpx
import pytest

from modelyard.backends.interfaces import Deployment, Label
from modelyard.checkpoints.conversion import convert
from modelyard.core.errors import ModelyardError, TransientError
from modelyard.core.reporting import SILENT
from modelyard.serving.config import Bundle
from modelyard.serving.guards import key_digest
from tests.backends.contexts import publish_copy
from tests.homes import PATIENCE

LABEL = Label("pebble-v2", 3)
KEYED = {"authorization": "Bearer sesame"}


def deployment_of(label, checkpoint):
    bundle = Bundle(
        model=label.submission,
        attempt=label.attempt,
        checkpoint="checkpoint",
        slots=1,
        threads=1,
        key_sha256=key_digest("sesame"),
    )
    return Deployment(bundle=bundle, folders={"checkpoint": checkpoint})


def chat(url):
    body = {"messages": [{"role": "user", "content": "Who are you?"}], "max_tokens": 4}
    with httpx.Client(headers=KEYED, trust_env=False, timeout=PATIENCE) as client:
        return client.post(f"{url}/v1/chat/completions", json=body).raise_for_status().json()


def replies_served(url):
    """How many replies the endpoint has given since it started."""
    with httpx.Client(headers=KEYED, trust_env=False, timeout=PATIENCE) as client:
        lines = client.get(f"{url}/metrics").raise_for_status().text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("modelyard_requests_total"))


class DeployerContract:
    @pytest.fixture
    def checkpoint(self, context, tiny_llama):
        folder = context.home.folder("checkpoint")
        convert(tiny_llama, folder, "none")
        return publish_copy(context, folder, "quantized_checkpoint")

    @pytest.fixture(autouse=True)
    def _leave_nothing(self, deployer):
        yield
        for label in deployer.labels():
            deployer.stop(label)

    def test_an_endpoint_answers_is_reused_and_goes_when_stopped(self, deployer, checkpoint):
        deployment = deployment_of(LABEL, checkpoint)
        url = deployer.start(LABEL, deployment, PATIENCE, SILENT)
        assert chat(url)["model"] == LABEL.submission
        assert (deployer.probe(LABEL), deployer.is_running(LABEL), deployer.labels()) == (url, True, [LABEL])

        assert deployer.start(LABEL, deployment, PATIENCE, SILENT) == url
        assert replies_served(url) == 1

        for other in (Label("pebble-v2", 4), Label("pebble-v20", 3), Label("pebble-v2", 3, "profile")):
            assert (deployer.probe(other), deployer.is_running(other)) == (None, False)
            deployer.stop(other)
        assert deployer.probe(LABEL) == url

        deployer.stop(LABEL)
        assert (deployer.probe(LABEL), deployer.is_running(LABEL), deployer.labels()) == (None, False, [])
        deployer.stop(LABEL)

    def test_one_that_cannot_load_says_why_and_leaves_nothing(self, deployer, context, tiny_llama):
        no_checkpoint = deployment_of(LABEL, publish_copy(context, tiny_llama))
        with pytest.raises(ModelyardError, match=r"checkpoint\.json"):
            deployer.start(LABEL, no_checkpoint, PATIENCE, SILENT)
        assert deployer.labels() == []

    def test_one_that_is_late_is_removed_and_worth_another_try(self, deployer, checkpoint):
        with pytest.raises(TransientError, match="ready_seconds"):
            deployer.start(LABEL, deployment_of(LABEL, checkpoint), 0.001, SILENT)
        assert deployer.labels() == []

    def test_rendering_starts_nothing(self, deployer, checkpoint):
        objects = deployer.render(LABEL, deployment_of(LABEL, checkpoint))
        assert all({"apiVersion", "kind", "metadata"} <= set(each) for each in objects)
        assert deployer.labels() == []

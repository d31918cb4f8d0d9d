"""The Hub misbehaves in the middle of a real run."""

import threading

import pytest

from tests.end_to_end.looking import log_of
from tests.homes import wait_until
from tests.store.sources.stand_in import SIGNATURE, StandIn

pytestmark = pytest.mark.slow

TOKEN = "hf_" + "drill" * 7


@pytest.fixture
def hub(installation, tiny_llama, tmp_path):
    """It has the tiny model, one tensor to a shard."""
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(tiny_llama).save_pretrained(tmp_path / "shards", max_shard_size=100)
    files = [*tiny_llama.glob("token*"), *(tmp_path / "shards").iterdir()]
    with StandIn() as server:
        server.files = {file.name: file.read_bytes() for file in files}
        server.shards = sorted(name for name in server.files if name.endswith(".safetensors"))
        installation.environment |= {
            "HF_ENDPOINT": server.url,
            "HF_TOKEN": TOKEN,
            "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_refusal_is_not_retried_a_drop_is_and_no_secret_is_kept(installation, hub):
    hub.faults[hub.shards[3]] = 403
    spec = installation.spec(base_model="org/tiny")
    refused = installation.run("submit", spec, "--json", expect=2)
    assert "HF_TOKEN" in refused.stdout
    assert "Trying again" not in log_of(installation, "tiny-v1")

    hub.faults[hub.shards[3]] = "drop"
    command = installation.start("retry", "tiny-v1")
    wait_until(lambda: "Trying again" in log_of(installation, "tiny-v1"))
    hub.faults.clear()
    retried = installation.finish(command)
    assert sorted(name for name in hub.sent if name in hub.shards) == hub.shards

    everything = [file.read_bytes() for file in installation.path.rglob("*") if file.is_file()]
    everything += [(each.stdout + each.stderr).encode() for each in (refused, retried)]
    assert not any(secret.encode() in kept for kept in everything for secret in (TOKEN, SIGNATURE))

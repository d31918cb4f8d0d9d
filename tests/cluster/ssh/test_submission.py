"""A spec, through the command line, on a node that downloads a gated model for itself."""

import csv
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from modelyard.core.processes import all_processes
from tests import tiny
from tests.homes import wait_until, write_chats
from tests.labelled import WORDS, labelled
from tests.sharing import members_come_and_go
from tests.store.sources.stand_in import Handler, StandIn

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("ssh")]
TOKEN = "hf_" + "g" * 30


class Gated(Handler):
    def redirect(self, name):
        if self.headers.get("Authorization") == f"Bearer {TOKEN}":
            super().redirect(name)
        else:
            self.answer(403, b"", {"X-Error-Code": "GatedRepo"})


@pytest.fixture
def hub(tiny_llama):
    with StandIn() as server:
        server.RequestHandlerClass = Gated
        server.files = {path.name: path.read_bytes() for path in tiny_llama.iterdir()}
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def worker_under(folder):
    for process in all_processes():
        with suppress(psutil.Error):
            if "modelyard.backends.worker" in process.cmdline() and Path(process.cwd()).is_relative_to(
                folder
            ):
                return process
    return None


def test_a_gated_model_trains_and_serves_over_ssh(installation, sshd, hub, tmp_path):
    own_cache, node_cache = tmp_path / "own-cache", tmp_path / "node-cache"
    profile = sshd.profile(environment={"HF_HOME": str(node_cache)})
    on_the_node = {"default": "box", "profiles": {"box": profile}}
    installation.configure({"compute": on_the_node, "serving": on_the_node})
    installation.environment |= {
        "HF_ENDPOINT": hub.url,
        "HF_TOKEN": TOKEN,
        "HF_HOME": str(own_cache),
        "HF_HUB_CACHE": str(own_cache / "hub"),
        "HF_HUB_OFFLINE": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    node = Path(profile["folder"], installation.yard.id)
    data = write_chats(installation.folder / "chats.jsonl")
    spec = installation.spec(base_model="acme/gated", dataset=data, training={"max_steps": 3})

    submitting = installation.start("submit", spec, "--json")
    try:
        wait_until(lambda: submitting.poll() is not None or any(node.glob("jobs/*/resume/train.arrow")))
        assert submitting.poll() is None, submitting.communicate()
        trainer = worker_under(node)
        assert TOKEN not in str(trainer.environ())
        wait_until(lambda: sshd.relay.connections)
        sshd.relay.drop()
        told = installation.finish(submitting)
        assert '"deployed"' in told.stdout
        log = installation.run("logs", "tiny-v1").stdout
        assert "was lost" in log
        assert log.count("Training on") == 1
        installation.run("chat", "tiny-v1", "Who are you?")
    finally:
        if submitting.poll() is None:
            installation.finish_quietly("cancel", "tiny-v1")
        installation.finish_quietly("teardown", "tiny-v1")

    store = installation.yard.store
    adapter = store.find(installation.yard.journal.stages("tiny-v1")["adapter"].key)
    assert "adapter_model.safetensors" in adapter.files
    assert (adapter.summary["steps"], store.damaged_files(adapter)) == (3, [])
    assert list(node_cache.rglob("model.safetensors"))
    assert not [*own_cache.rglob("model.safetensors"), *installation.path.rglob("model.safetensors")]
    assert not [*node.glob("jobs/*"), *node.glob("endpoints/*"), *node.rglob("*.gguf")]
    written = (path for place in (node, node_cache, installation.path) for path in place.rglob("*"))
    assert not [path for path in written if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_adapters_share_an_engine_on_the_node(installation, sshd):
    profile = sshd.profile()
    installation.configure({"serving": {"default": "box", "profiles": {"box": profile}}})
    endpoints = Path(profile["folder"], installation.yard.id, "endpoints")
    members_come_and_go(installation, lambda: len(list(endpoints.iterdir())))


def test_a_classifier_trains_and_serves_over_ssh(installation, sshd, tmp_path):
    on_the_node = {"default": "box", "profiles": {"box": sshd.profile()}}
    installation.configure({"compute": on_the_node, "serving": on_the_node})
    (rows := tmp_path / "rows.csv").write_text("\n".join(map(",".join, [("text", "label"), *labelled(60)])))
    installation.submit(base_model=tiny.write_encoder(tmp_path / "encoder", WORDS), dataset=rows)
    try:
        installation.run("predict", "tiny-v1", rows, "--output", replies := tmp_path / "replies.csv")
    finally:
        installation.finish_quietly("teardown", "tiny-v1")  # `down` stops no endpoint on a node
    assert [row["reply"] for row in csv.DictReader(replies.read_text().splitlines())] == [
        topic for _, topic in labelled(60)
    ]

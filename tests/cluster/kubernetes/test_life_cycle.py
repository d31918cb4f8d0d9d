import csv
import json

import httpx
import pytest
import yaml

from tests import tiny
from tests.homes import PATIENCE, wait_until, write_chats
from tests.labelled import WORDS, labelled
from tests.sharing import members_come_and_go

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("kubernetes")]


def test_a_spec_is_trained_served_and_retired_in_pods(installation, namespace, minio, postgres):
    store, profiles = minio.settings(), {"default": "pods", "profiles": {"pods": namespace.profile()}}
    installation.configure(
        {
            "store": store,
            "registry": postgres.settings(),
            "compute": profiles,
            "serving": profiles,
            "automation": {"teardown_grace_seconds": 0},
        }
    )
    rival = installation.start(
        "submit", installation.spec(name="rival", arena="support", compute="local", serving="local")
    )
    chats = write_chats(installation.folder / "chats.jsonl")
    deployed = installation.submit(dataset=chats, training={"max_steps": 2}, arena="support")
    assert deployed["status"] == "deployed"
    made = namespace.kubectl(
        "get", "events", "--field-selector", "involvedObject.kind=Job,reason=SuccessfulCreate"
    )
    assert "job/adapter-" in made
    assert "job/quantized-checkpoint-" in made
    running = {each["kind"]: each for each in namespace.objects()}
    assert set(running) == {"Deployment", "ReplicaSet", "Pod", "Service"}
    assert deployed["url"] == f"http://{running['Service']['spec']['clusterIP']}"
    checkpoint = installation.yard.journal.stages("tiny-v1")["quantized_checkpoint"].key
    assert any(checkpoint in name and name.endswith(".gguf") for name in minio.objects(store))

    manifests = list(yaml.safe_load_all(installation.run("render", "tiny-v1").stdout))
    assert manifests == installation.yard.journal.stages("tiny-v1")["endpoint"].summary["manifests"]
    for manifest in manifests:
        assert (
            manifest["metadata"]["annotations"].items()
            <= running[manifest["kind"]]["metadata"]["annotations"].items()
        )
    assert minio.environment["AWS_SECRET_ACCESS_KEY"] not in json.dumps(manifests)

    installation.finish(rival)
    gateway = installation.up()["gateway"]
    body = {"model": "tiny-v1", "messages": [{"role": "user", "content": "What is your name?"}]}
    reply = (
        httpx.post(f"{gateway}/v1/chat/completions", json=body, timeout=PATIENCE).raise_for_status().json()
    )
    assert reply["model"] == "tiny-v1"
    assert reply["usage"]["completion_tokens"] > 0

    votes = installation.folder / "votes.csv"
    votes.write_text("model_a,model_b,winner\n" + "tiny-v1,rival-v1,model_b\n" * 60)
    installation.run("votes", "import", votes, "--arena", "support")
    assert "rival-v1" in installation.wait_for("tiny-v1", "torndown").reason
    wait_until(lambda: not any(checkpoint in name for name in minio.objects(store)), PATIENCE)
    assert namespace.objects() == []
    assert not any("/jobs/" in name for name in minio.objects(store))


def test_adapters_share_an_engine_in_pods(installation, namespace, minio):
    serving = {"default": "pods", "profiles": {"pods": namespace.profile()}}
    installation.configure({"store": minio.settings(), "serving": serving})
    members_come_and_go(installation, lambda: sum(each["kind"] == "Pod" for each in namespace.objects()))


def test_a_classifier_trains_and_serves_in_pods(installation, namespace, minio, tmp_path):
    profiles = {"default": "pods", "profiles": {"pods": namespace.profile()}}
    installation.configure({"store": minio.settings(), "compute": profiles, "serving": profiles})
    (rows := tmp_path / "rows.csv").write_text("\n".join(map(",".join, [("text", "label"), *labelled(60)])))
    installation.submit(base_model=tiny.write_encoder(tmp_path / "encoder", WORDS), dataset=rows)
    assert len(namespace.objects("deployments")) == 1
    installation.run("predict", "tiny-v1", rows, "--output", replies := tmp_path / "replies.csv")
    labels = [row["reply"] for row in csv.DictReader(replies.read_text().splitlines())]
    assert labels == [topic for _, topic in labelled(60)]

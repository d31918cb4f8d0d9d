"""Who can use an endpoint's own port, and who can spend a hosted model's key."""

import subprocess

import dagster as dg
import httpx
import pytest

from modelyard.control.changes import apply_all
from modelyard.control.reconcile import reconcile
from modelyard.core.reporting import SILENT
from modelyard.serving.config import Bundle
from orchestration.definitions import definitions
from tests.end_to_end.looking import QUESTION
from tests.evaluation.conftest import scripted, speaker  # noqa: F401
from tests.homes import wait_until
from tests.orchestration.cli.test_arena import modelyard  # noqa: F401
from tests.records import configure, deployed, record_stage, store_artifact
from tests.serving.conftest import checkpoint  # noqa: F401
from tests.serving.running import command, running


def status(url, headers=None, **fields):
    body = {"messages": QUESTION, "max_tokens": 4} | fields
    with httpx.Client(trust_env=False, verify=False, timeout=120) as client:
        return client.post(f"{url}/v1/chat/completions", json=body, headers=headers).status_code


@pytest.fixture
def hosted(installation, scripted):  # noqa: F811
    """A hosted model's API, named `big` in the settings. A stand-in judges safety."""
    api, judge = scripted(speaker("Paris")), scripted(lambda _: "0")
    settings = {
        "external": {"big": {"url": f"{api.url}/v1", "model": "big"}},
        "classifier": {"judge": {"url": f"{judge.url}/v1", "model": "judge"}},
    }
    installation.configure(settings)
    return api


@pytest.mark.slow
def test_the_first_key_closes_endpoints_that_run_and_those_that_start(installation):
    url = installation.submit()["url"]
    assert (status(url), status(url, {"x-forwarded-for": "192.0.2.7"})) == (200, 401)

    installation.run("keys", "create", "app")
    assert status(url) == 401
    key = installation.run("keys", "endpoint").stdout.strip()
    assert status(url, {"authorization": f"Bearer {key}"}) == 200

    installation.run("down")
    installation.run("chat", "tiny-v1", "Hi")
    assert status(installation.yard.submissions.get("tiny-v1").url) == 401
    files = [path for path in installation.path.rglob("*") if path.is_file()]
    holders = {path.name for path in files if key.encode() in path.read_bytes()}
    assert holders <= {"registry.db", "registry.db-wal"}


@pytest.mark.slow
def test_the_reconciler_replaces_an_endpoint_that_lacks_the_key_it_needs(installation):
    assert status(installation.submit()["url"]) == 200
    installation.configure({"serving": {"require_key": True}})
    assert apply_all(reconcile(installation.yard), SILENT) == []
    assert status(installation.yard.submissions.get("tiny-v1").url) == 401
    assert list(reconcile(installation.yard)) == []


@pytest.mark.parametrize(
    "profile", [{"kind": "kubernetes", "service_type": "LoadBalancer"}, {"kind": "kserve"}]
)
def test_a_pod_asks_for_a_key_that_its_manifest_does_not_hold(yard, modelyard, monkeypatch, profile):  # noqa: F811
    model = deployed(yard, serving="pods")
    store_artifact(yard, "quantized_checkpoint-1", holder=model)
    record_stage(yard, model, "quantized_checkpoint", "quantized_checkpoint-1")
    record_stage(yard, model, "reward_model")
    configure(yard, {"serving": {"profiles": {"pods": {"image": "yard:1", **profile}}}})
    monkeypatch.setattr(  # pods need a bucket, which this test has none of
        "modelyard.backends.kubernetes.deployer.shared_store", lambda context: context.store_settings
    )
    manifests = modelyard("render", model.id).out
    assert "key_sha256" in manifests
    assert '"keyless_until":null' in manifests
    assert yard.endpoint_key not in manifests


def test_an_endpoint_with_no_key_will_not_listen_beyond_loopback(checkpoint, tmp_path):  # noqa: F811
    Bundle(model="pebble-v1", checkpoint=str(checkpoint)).write(tmp_path / "bundle.json")
    unassigned = "192.0.2.1"  # reserved for examples, so that no port could open even without the check
    ended = subprocess.run(command(tmp_path / "bundle.json", "--host", unassigned), capture_output=True)
    assert (ended.returncode, b"key_sha256" in ended.stderr) == (2, True)


def test_an_endpoints_own_port_bounds_the_work_of_one_request(checkpoint, tmp_path):  # noqa: F811
    with running(tmp_path, checkpoint) as endpoint:
        brief = {"max_tokens": 2000, "stop": list("aeiou")}
        predict = {"instances": [{"prompt": "a", **brief}] * 32}
        refused = [
            endpoint.complete(["a"] * 2, n=16, **brief),
            endpoint.http.post("/v1/models/pebble:predict", json=predict),
        ]
        assert [each.json().get("error", {}).get("code") for each in refused] == ["request_too_large"] * 2
        assert endpoint.chat(**brief | {"max_tokens": 1_000_000}).is_success


@pytest.mark.slow
def test_a_hosted_model_gets_the_safety_prompts_only_if_its_spec_asks(installation, hosted):
    def prompts_sent(name, **fields):
        before, spec = len(hosted.bodies), installation.folder / f"{name}.yaml"
        spec.write_text(str({"name": name, "stress": {"requests": 1}, **fields}))
        installation.run("submit", spec)
        wait_until(lambda: not installation.processes("orchestration.runner"))  # scores follow the command
        return len(hosted.bodies) - before - 1

    sent = [
        prompts_sent("plain", external="big"),
        prompts_sent("mix", blend={"plain-v1": 1}),
        prompts_sent("asked", external="big", safety={"enabled": True}),
    ]
    assert sent == [0, 0, 32]


def test_the_weekly_schedule_spares_a_billed_model_whose_stored_spec_has_the_defaults(yard):
    for name, fields in {"hosted": {"external": "big"}, "routed": {"function": "router"}}.items():
        assert deployed(yard, name, base_model=None, **fields).document["safety"]["enabled"] is True
    deployed(yard, "own")
    deployed(yard, "asked", base_model=None, external="big", safety={"prompts": "s3://data/prompts.csv"})
    options = {"resources": definitions.resources, "repository_def": definitions.get_repository_def()}
    with dg.instance_for_test() as instance, dg.build_schedule_context(instance, **options) as context:
        instance.add_dynamic_partitions("models", [each.id for each in yard.submissions.find()])
        requests = definitions.resolve_schedule_def("rescore_schedule").evaluate_tick(context).run_requests
    assert {each.partition_key for each in requests} == {"own-v1", "asked-v1"}

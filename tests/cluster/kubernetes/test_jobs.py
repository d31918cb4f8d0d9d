import base64
import json
import threading

import pytest

from modelyard.backends.interfaces import WorkRequest
from modelyard.backends.kubernetes.compute import KubernetesCompute
from modelyard.backends.kubernetes.config import KubernetesComputeProfile
from modelyard.control.changes import apply_all
from modelyard.control.reconcile import reconcile
from modelyard.core.errors import InputError, ModelyardError, TransientError
from modelyard.core.reporting import SILENT
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status
from modelyard.store.sources.remote import PinnedSource, RemoteFile
from tests.backends.compute_contract import (
    PIPES,
    ComputeContract,
    ResumingContract,
    broken_work,
    messages_of,
    outcome_of,
)
from tests.backends.contexts import new_key
from tests.cluster.kubernetes.node import ADDRESS
from tests.homes import wait_until
from tests.records import configure, pending
from tests.store.sources.stand_in import StandIn

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("kubernetes")]


@pytest.fixture
def compute_with(namespace, context):
    return lambda **fields: KubernetesCompute(
        KubernetesComputeProfile(**namespace.profile(**fields)), context
    )


@pytest.fixture
def compute(compute_with):
    return compute_with()


class TestJobs(ComputeContract, ResumingContract):
    pass


def test_what_keeps_a_pod_from_working_is_named(compute_with, namespace):
    greedy = namespace.program("echo loading; head -c 300m /dev/zero | tail")
    soon = {"schedule_seconds": 1}
    lost_volume = {"path": "/data", "source": {"configMap": {"name": "lost"}}}
    faults = {
        r"(?s)OOMKilled.*64Mi.*loading": compute_with(memory="64Mi", **greedy),
        r"(?s)Unschedulable.*Insufficient nvidia.com/gpu.*FailedScheduling": compute_with(gpus=8, **soon),
        r"ErrImageNeverPull: the image localhost/absent:1": compute_with(image="localhost/absent:1"),
        r"(ErrImagePull|ImagePullBackOff): the image": compute_with(
            image="localhost/b:1", image_pull_policy="Always"
        ),
        r'CreateContainerConfigError: secret "absent" not found': compute_with(secrets=["absent"]),
        r"StartError.*/no/python": compute_with(python="/no/python"),
        r'FailedCreate.*serviceaccount "nobody"': compute_with(service_account="nobody", **soon),
        r'FailedMount.*configmap "lost"': compute_with(volumes=[lost_volume], schedule_seconds=3),
    }
    requests = {cause: broken_work() for cause in faults}
    for cause, compute in faults.items():
        compute.start(requests[cause], PIPES)
    for cause, compute in faults.items():
        with pytest.raises(ModelyardError, match=cause) as caught:
            list(messages_of(compute, requests[cause].key))
        assert type(caught.value) is ModelyardError  # another try would only delay the news
    namespace.kubectl("delete", "jobs", "--all")
    wait_until(lambda: namespace.objects() == [])  # a Secret goes with its Job


def test_a_proxy_that_comes_first_and_never_ends_is_not_taken_for_the_worker(compute, namespace, monkeypatch):
    """A service mesh's webhook would add it. Here it is added to the manifest."""
    work = broken_work()
    job = compute.render(work.key)
    containers = job["spec"]["template"]["spec"]["containers"]
    containers.insert(0, {"name": "proxy", "image": containers[0]["image"], "imagePullPolicy": "Never"})
    monkeypatch.setattr(compute, "render", lambda *_: job)

    compute.start(work, PIPES)
    assert "nonsense" in outcome_of(compute, work.key).message
    assert "nonsense" in compute.diagnostics(work.key)
    (first,) = namespace.objects("pods")
    assert first["status"]["phase"] == "Running"

    compute.start(work, PIPES)  # a worker that failed is not joined
    (second,) = wait_until(lambda: namespace.objects("pods"))
    assert second["metadata"]["uid"] != first["metadata"]["uid"]


def test_cancelling_deletes_the_job_and_keeps_its_last_lines(compute_with, namespace):
    compute, work = compute_with(**namespace.program("echo shard 4; exec sleep 600")), broken_work()
    compute.start(work, PIPES)
    wait_until(lambda: compute.diagnostics(work.key))
    assert {each["kind"] for each in namespace.objects()} == {"Job", "Pod", "Secret"}

    compute.cancel(work.key)
    assert namespace.objects() == []
    assert list(compute.attach(work.key)) == []
    assert compute.diagnostics(work.key) == "shard 4"


def test_the_reconciler_deletes_a_job_once_nobody_waits_for_it(namespace, minio):
    yard, work = Yard(), broken_work()
    profile = namespace.profile(**namespace.program("exec sleep 600"))
    configure(yard, {"store": minio.settings(), "compute": {"profiles": {"pods": profile}}})
    submission = pending(yard)
    yard.holds.add(work.key, submission.id)
    yard.compute("pods").start(work, PIPES)
    namespace.kubectl("create", "job", "not-ours", "--image", "localhost/absent:1")
    assert list(reconcile(yard)) == []

    yard.statuses.move(submission, Status.FAILED, "test", "Its run died.")
    with yard.leases.hold(work.key):
        assert list(reconcile(yard)) == []
    assert apply_all(reconcile(yard), SILENT) == []
    assert [job["metadata"]["name"] for job in namespace.objects("jobs")] == ["not-ours"]
    yard.database.close()


def test_a_pod_that_is_taken_away_is_worth_another_try(compute_with, namespace):
    compute, work = compute_with(gpus=1), broken_work()
    compute.start(work, PIPES)
    (first,) = wait_until(lambda: namespace.objects("pods"))
    namespace.kubectl("delete", "pods", "--all")
    with pytest.raises(TransientError, match="pod was deleted"):
        list(messages_of(compute, work.key))
    compute.start(work, PIPES)
    (second,) = wait_until(lambda: namespace.objects("pods"))
    assert second["metadata"]["uid"] != first["metadata"]["uid"]


def test_a_pod_downloads_from_the_hub_with_a_token_that_only_a_secret_holds(
    compute, compute_with, namespace, monkeypatch
):
    token = "hf_" + "k" * 30
    with StandIn(ADDRESS) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        hub.files = {"config.json": b"{}", "model.safetensors": b"weights"}
        monkeypatch.setenv("HF_TOKEN", token)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        model = PinnedSource(
            address="owner/gated", revision=hub.commit, files=dict.fromkeys(hub.files, RemoteFile())
        )
        work, other = (
            broken_work(inputs={"base_model": model}),
            WorkRequest(new_key("adapter"), "train", {}, {}),
        )
        compute.start(work, PIPES)
        compute_with(gpus=1).start(other, PIPES)
        try:
            assert "nonsense" in outcome_of(compute, work.key).message  # it got as far as its task
        finally:
            hub.shutdown()
    assert sorted(hub.sent) == sorted(hub.files)
    assert f"Bearer {token}" in {value for headers in hub.headers_seen for value in headers.values()}
    assert token not in json.dumps(namespace.objects("jobs,pods,events")) + compute.diagnostics(work.key)
    secrets = [base64.b64decode(each["data"]["job.json"]).decode() for each in namespace.objects("secrets")]
    assert sorted(token in secret for secret in secrets) == [False, True]


def test_a_refusal_names_its_fix(compute_with, namespace):
    with pytest.raises(
        InputError, match=r'unknown field "spec.template.spec.tolerations\[0\].efect".*profile'
    ):
        compute_with(tolerations=[{"key": "gpu", "efect": "NoSchedule"}]).start(broken_work(), PIPES)
    with pytest.raises(ModelyardError, match=r"cannot .* \"jobs\".*deploy/rbac\.yaml"):
        compute_with(namespace="default").start(broken_work(), PIPES)
    assert namespace.objects() == []

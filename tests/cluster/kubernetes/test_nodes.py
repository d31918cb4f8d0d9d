"""`training.nodes` over two pods."""

from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from modelyard.backends.kubernetes.compute import KubernetesCompute
from modelyard.backends.kubernetes.config import KubernetesComputeProfile
from modelyard.core.errors import ModelyardError, TransientError
from tests.backends.compute_contract import (
    PIPES,
    broken_work,
    messages_of,
    outcome_of,
    payloads,
    training_work,
)
from tests.cluster.networks import Network
from tests.homes import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("kubernetes")]
KINDS = "pods,jobs,services,networkpolicies,secrets"


@pytest.fixture
def compute_with(namespace, context):
    return lambda **fields: KubernetesCompute(
        KubernetesComputeProfile(**namespace.profile(**fields)), context
    )


def ranks_in(cluster):
    """The training processes in the cluster, by the addresses of their pods."""
    ranks = {}
    for process in psutil.Process(cluster.network.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "modelyard.training.ranks" in process.cmdline():
                ranks[process.environ()["MODELYARD_POD_IP"]] = process
    return ranks


def test_training_spans_two_pods_and_resumes_after_a_rank_was_killed(
    compute_with, cluster, namespace, context, tiny_llama
):
    compute = compute_with()
    work = replace(training_work(context, tiny_llama, nodes=2, checkpoint_seconds=0), nodes=2)

    def train_a_little():
        compute.start(work, PIPES)
        progress = payloads(messages_of(compute, work.key), "progress")
        steps = (each["done"] for each in progress if each["total"] == 1_000_000 and each["figures"])
        first = next(steps)
        assert any(step >= first + 3 for step in steps)
        return steps

    steps, ranks = train_a_little(), ranks_in(cluster)
    pods = sorted(namespace.objects("pods"), key=lambda pod: pod["spec"]["hostname"])
    addresses = [pod["status"]["podIP"] for pod in pods]
    assert len(addresses) == len(ranks) == 2
    for address in addresses:
        sockets = Network(ranks[address].pid).run("ss -Hltn").splitlines()
        assert {line.split()[3].rpartition(":")[0] for line in sockets} == {address}
    (policy,) = (each["spec"] for each in namespace.objects("networkpolicies"))
    assert policy["ingress"] == [{"from": [{"podSelector": policy["podSelector"]}]}]
    assert all(
        policy["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items() for pod in pods
    )

    ranks[addresses[1]].kill()
    with pytest.raises(TransientError, match="On pod 1: A training process was killed"):
        list(steps)
    # A run would cancel the Job now. It must also end by itself, which it does a while after its pods report.
    wait_until(lambda: not ranks_in(cluster) and namespace.objects("jobs")[0]["status"].get("failed"))

    train_a_little()
    compute.stop(work.key)
    manifest = compute.publish(work.key, outcome_of(compute, work.key).summary)
    assert "adapter_model.safetensors" in manifest.files
    assert manifest.summary["processes"] == 2
    assert 2 <= manifest.summary["resumed_from_step"] < manifest.summary["steps"]
    compute.discard(work.key)
    wait_until(lambda: namespace.objects(KINDS) == [])


def test_pods_that_cannot_all_be_placed_fail_with_that_reason(compute_with, namespace):
    idle = namespace.program("exec sleep 600") | {"schedule_seconds": 1}
    (node,) = namespace.objects("nodes")
    over_half = int(node["status"]["capacity"]["memory"].removesuffix("Ki")) // 1024 * 6 // 10

    def fails(compute, cause):
        compute.start(work := broken_work(nodes=2), PIPES)
        wait_until(lambda: any("nodeName" in pod["spec"] for pod in namespace.objects("pods")))
        refusal = f"needs 2 pods at once, and the cluster placed 1. {cause}"
        with pytest.raises(ModelyardError, match=refusal) as caught:
            list(messages_of(compute, work.key))
        assert type(caught.value) is ModelyardError
        compute.cancel(work.key)
        assert namespace.objects("pods,jobs") == []

    fails(compute_with(memory=f"{over_half}Mi", **idle), "Unschedulable.*Insufficient memory")
    namespace.kubectl("create", "quota", "one-pod", "--hard", "pods=1")
    wait_until(lambda: namespace.objects("quota")[0]["status"])
    fails(compute_with(**idle), "FailedCreate.*exceeded quota")


def test_one_pod_that_is_taken_away_ends_the_try(compute_with, namespace):
    compute, work = compute_with(**namespace.program("exec sleep 600")), broken_work(nodes=2)
    compute.start(work, PIPES)
    wait_until(lambda: len(namespace.objects("pods")) == 2)
    namespace.kubectl("delete", "pods", "--selector", "batch.kubernetes.io/job-completion-index=1")
    with pytest.raises(TransientError, match="pod was deleted"):
        list(messages_of(compute, work.key))
    wait_until(lambda: namespace.objects("pods") == [])

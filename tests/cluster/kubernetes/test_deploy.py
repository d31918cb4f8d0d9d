import json

import pytest

from modelyard.backends.kubernetes.compute import KubernetesCompute
from modelyard.backends.kubernetes.config import KubernetesComputeProfile
from tests.cluster.kubernetes.cluster import CHECKOUT
from tests.homes import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("kubernetes")]


def test_the_gateway_and_a_worker_are_valid_where_pods_are_restricted(namespace, context):
    namespace.kubectl("label", "namespace", namespace.name, "pod-security.kubernetes.io/warn=restricted")
    trial = ("create", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename")
    assert "deployment.apps/modelyard-gateway" in namespace.kubectl(
        *trial, CHECKOUT / "deploy" / "gateway.yaml"
    )
    profile = KubernetesComputeProfile(kind="kubernetes", image="yard:1", namespace=namespace.name, gpus=2)
    assert "job.batch/" in namespace.kubectl(
        *trial, "-", input=json.dumps(KubernetesCompute(profile, context).render("a"))
    )


def test_the_role_is_enough_for_dagsters_run_launcher(namespace):
    """These are all of K8sRunLauncher's calls."""
    from dagster_k8s.client import DagsterKubernetesClient
    from kubernetes import client, config

    namespace.kubectl("create", "--filename", CHECKOUT / "deploy" / "dagster-rbac.yaml")
    connection = config.new_client_from_config(str(namespace.kubeconfig))
    dagster = DagsterKubernetesClient.production_client(
        client.BatchV1Api(connection), client.CoreV1Api(connection)
    )
    text = namespace.kubectl(
        "create", "job", "run", "--image=localhost/absent:1", "--dry-run=client", "-o=json"
    )
    job = json.loads(text)
    dagster.create_namespaced_job_with_retries(
        client.V1Job(metadata=client.V1ObjectMeta(name="run"), spec=job["spec"]), namespace.name
    )
    (pod,) = wait_until(lambda: dagster.get_pod_names_in_job("run", namespace.name))
    wait_until(
        lambda: dagster.get_job_status("run", namespace.name).start_time
    )  # it is set after the pod exists
    assert not dagster.get_job_status("run", namespace.name).failed
    told = dagster.get_job_debug_info("run", namespace.name) + dagster.get_pod_debug_info(pod, namespace.name)
    assert "Pending" in told
    assert "forbidden" not in told.lower()
    assert dagster.delete_job("run", namespace.name)
    wait_until(lambda: namespace.objects() == [])

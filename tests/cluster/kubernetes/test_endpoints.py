import json
from dataclasses import replace

import pytest

from modelyard.backends.interfaces import Label
from modelyard.backends.kubernetes import api
from modelyard.backends.kubernetes.config import KubernetesServingProfile
from modelyard.backends.kubernetes.deployer import KubernetesDeployer
from modelyard.checkpoints.conversion import convert
from modelyard.core.errors import InputError, ModelyardError, TransientError
from modelyard.core.reporting import SILENT, Reporter
from tests.backends.contexts import publish_copy
from tests.backends.deployer_contract import LABEL, DeployerContract, chat, deployment_of
from tests.cluster.kubernetes.conftest import KSERVE_SCHEMA
from tests.cluster.kubernetes.node import ADDRESS
from tests.homes import PATIENCE, wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("kubernetes")]

NEVER_READY = "echo 'loading shard 4 of 25'; exec sleep 600"
_SCALING = {"labels", "minReplicas", "maxReplicas", "scaleMetric", "scaleTarget"}


class Meanwhile(Reporter):
    """Acts once, while the deployer waits."""

    def __init__(self, *actions):
        self._actions = list(actions)
        self.warnings = []

    def pulse(self):
        while self._actions:
            self._actions.pop()()

    def warn(self, message):
        self.warnings.append(message)


@pytest.fixture
def deployer_with(namespace, context):
    def make(context=context, **fields):
        return KubernetesDeployer(KubernetesServingProfile(**namespace.profile(**fields)), context)

    return make


@pytest.fixture
def deployer(deployer_with):
    """The whole life cycle goes by the Service's own IP, so this goes by a node port."""
    return deployer_with(service_type="NodePort", url=f"http://{ADDRESS}:{{node_port}}")


@pytest.fixture
def deployment(context, tiny_llama):
    folder = context.home.folder("checkpoint")
    convert(tiny_llama, folder, "none")
    return deployment_of(LABEL, publish_copy(context, folder, "quantized_checkpoint"))


class TestDeployments(DeployerContract):
    pass


def test_never_ready_three_times_and_then_a_404(deployer_with, deployment, namespace):
    deployer = deployer_with(**namespace.program(NEVER_READY))

    def wait_for_a_failed_probe():
        (pod,) = wait_until(lambda: namespace.objects("pods"))
        wait_until(
            lambda: "Unhealthy" in namespace.kubectl("events", "--for", f"pod/{pod['metadata']['name']}")
        )

    for _ in range(2):
        with pytest.raises(TransientError, match="not ready within 1 s"):
            deployer.start(LABEL, deployment, 1, SILENT)
        assert namespace.objects() == []

    namespace.apply(*deployer.render(LABEL, deployment))  # so that this try has more to tell, on any machine
    wait_for_a_failed_probe()
    with pytest.raises(
        TransientError, match=r"(?s)not ready within 1 s.*Readiness probe failed.*shard 4 of 25$"
    ):
        deployer.start(LABEL, deployment, 1, SILENT)
    assert len(namespace.objects("deployments,services")) == 2  # this try did not make them

    namespace.kubectl("delete", "deployments,services", "--all", "--wait=false")
    deployer.stop(LABEL)
    assert namespace.objects() == []


def test_a_failed_clean_up_hides_nothing_and_is_found_later(deployer_with, deployment, namespace, context):
    deployer = deployer_with(gpus=1, schedule_seconds=1)
    neighbour = deployer_with(context=replace(context, id="0" * 12), gpus=1)
    namespace.apply(*neighbour.render(LABEL, deployment))
    namespace.kubectl("create", "service", "clusterip", "not-ours", "--tcp", "80")
    rules = namespace.kubectl("get", "role", "modelyard", "--output", "jsonpath={.rules}")

    def grant(rules):
        namespace.kubectl("patch", "role", "modelyard", "--patch", f'{{"rules": {rules}}}')

    grant(rules.replace(',"delete"', ""))
    reporter = Meanwhile()
    with pytest.raises(ModelyardError, match=r"^Unschedulable"):
        deployer.start(LABEL, deployment, PATIENCE, reporter)
    assert "could not be removed yet" in reporter.warnings[0]

    grant(rules)
    assert deployer.labels() == [LABEL]
    deployer.stop(LABEL)
    assert (deployer.labels(), neighbour.labels()) == ([], [LABEL])
    assert len(namespace.objects("services")) == 2


def test_pods_that_cannot_be_made_and_a_missing_kserve_are_named(
    deployer_with, deployment, namespace, monkeypatch
):
    with pytest.raises(ModelyardError, match=r'^FailedCreate.*serviceaccount "nobody"'):
        deployer_with(service_account="nobody").start(LABEL, deployment, PATIENCE, SILENT)
    deployer_with().check()
    monkeypatch.setitem(api._VERSIONS, "InferenceService", "serving.kserve.io/v0")
    with pytest.raises(InputError, match="Install KServe"):
        deployer_with(kind="kserve").check()
    with pytest.raises(InputError, match="Install KServe"):
        deployer_with(kind="kserve").start(LABEL, deployment, PATIENCE, SILENT)
    wait_until(lambda: namespace.objects() == [])


def test_an_inference_service_is_valid_and_goes_through_every_state(deployer_with, deployment, namespace):
    """KServe's controller cannot run here, so the test starts the predictor and writes the status."""
    if not KSERVE_SCHEMA.exists():
        pytest.skip("KSERVE IS NOT TESTED: its schema is not in ../shared/cluster")
    fields = {"kind": "kserve", "max_replicas": 3, "scale_metric": "cpu", "scale_target": 70, "memory": "2Gi"}
    deployer = deployer_with(tolerations=[{"key": "gpu", "operator": "Exists"}], **fields)
    (manifest,) = deployer.render(LABEL, deployment)
    name, predictor = manifest["metadata"]["name"], manifest["spec"]["predictor"]

    def write_status(**status):
        patch = json.dumps({"status": status})
        namespace.kubectl("patch", "isvc", name, "--subresource=status", "--type=merge", "--patch", patch)

    def run_predictor():
        (stored,) = namespace.objects("isvc")
        assert stored["spec"]["predictor"].items() >= predictor.items()
        owner = {
            key: stored.get(key) or stored["metadata"][key] for key in ("apiVersion", "kind", "name", "uid")
        }
        metadata = {"name": f"{name}-predictor", "labels": predictor["labels"], "ownerReferences": [owner]}
        pod = {key: value for key, value in predictor.items() if key not in _SCALING}
        namespace.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pod})
        ip = wait_until(lambda: namespace.objects("pods")[0]["status"].get("podIP"))
        write_status(
            address={"url": f"http://{ip}:8080"},
            conditions=[{"type": "Ready", "status": "True"}],
            modelStatus={"transitionStatus": "UpToDate", "lastFailureInfo": {"reason": "ModelLoadFailed"}},
        )

    url = deployer.start(LABEL, deployment, PATIENCE, Meanwhile(run_predictor))
    assert chat(url)["model"] == LABEL.submission
    write_status(conditions=[{"type": "Ready", "status": "False", "reason": "MinimumReplicasUnavailable"}])
    assert deployer.probe(LABEL) == url
    assert (deployer.labels(), deployer_with().labels()) == ([LABEL], [])

    # KServe says Ready, but what answers is the attempt before.
    later = Label(LABEL.submission, LABEL.attempt + 1)
    namespace.apply(*deployer.render(later, deployment))
    name = deployer.render(later, deployment)[0]["metadata"]["name"]
    write_status(address={"url": url}, conditions=[{"type": "Ready", "status": "True"}])
    with pytest.raises(TransientError, match=r"not ready within 0\.5 s.*does not answer as this version"):
        deployer.start(later, deployment, 0.5, SILENT)
    assert deployer.is_running(later)
    deployer.stop(later)

    with pytest.raises(TransientError, match=r"not ready within 0\.5 s \(the InferenceService \S+\)\. If"):
        deployer.start(later, deployment, 0.5, SILENT)

    failure = {"reason": "ModelLoadFailed", "message": "shard 4 is cut short"}
    blocked = {"transitionStatus": "BlockedByFailedLoad", "lastFailureInfo": failure}
    with pytest.raises(TransientError, match=r"BlockedByFailedLoad.*shard 4 is cut short"):
        deployer.start(later, deployment, PATIENCE, Meanwhile(lambda: write_status(modelStatus=blocked)))

    refused = {"type": "PredictorReady", "status": "False", "reason": "FailedCreate", "message": "over quota"}
    with pytest.raises(ModelyardError, match="FailedCreate: over quota"):
        deployer.start(later, deployment, PATIENCE, Meanwhile(lambda: write_status(conditions=[refused])))

    with pytest.raises(TransientError, match="Someone deleted the InferenceService"):
        deployer.start(
            later, deployment, PATIENCE, Meanwhile(lambda: namespace.kubectl("delete", "isvc", name))
        )

    assert deployer.labels() == [LABEL]
    deployer.stop(LABEL)
    deployer.stop(LABEL)
    assert namespace.objects("isvc,pods") == []

    predictor["minReplica"] = 1
    with pytest.raises(InputError, match=r'unknown field "spec.predictor.minReplica"'):
        api.Cluster(KubernetesServingProfile(**namespace.profile())).create(manifest)

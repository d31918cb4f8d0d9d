from dataclasses import replace

import pytest

from modelyard.backends.interfaces import Label
from modelyard.backends.kubernetes.compute import KubernetesCompute
from modelyard.backends.kubernetes.config import KubernetesComputeProfile, KubernetesServingProfile
from modelyard.backends.kubernetes.deployer import DeploymentForm, KubernetesDeployer
from modelyard.backends.kubernetes.payloads import ENDPOINT_PAYLOAD_VARIABLE, EndpointPayload
from modelyard.core.errors import InputError
from modelyard.store.config import StoreSettings

LABEL = Label("pebble-v2", 3)
PLAIN = {"kind": "kubernetes", "image": "yard:1"}


def render(context, deployment, label=LABEL, **fields):
    return KubernetesDeployer(KubernetesServingProfile(**PLAIN | fields), context).render(label, deployment)


def test_a_job_has_the_hardware_and_volumes_of_its_profile(context):
    claim, toleration = {"persistentVolumeClaim": {"claimName": "big"}}, {"key": "gpu", "operator": "Exists"}
    profile = KubernetesComputeProfile(
        **PLAIN,
        cpus=1.5,
        memory="64Gi",
        gpus=2,
        node_selector={"card": "h100"},
        tolerations=[toleration],
        volumes=[{"path": "/scratch", "source": claim}],
        secrets=["store"],
    )
    pod = KubernetesCompute(profile, context).render("adapter-1")["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert container["resources"] == {
        "requests": {"cpu": "1500m", "memory": "64Gi"},
        "limits": {"memory": "64Gi", "nvidia.com/gpu": "2"},
    }
    assert {"name": "MODELYARD_CPUS", "value": "2"} in container["env"]
    assert container["envFrom"] == [{"secretRef": {"name": "store"}}]
    assert (pod["nodeSelector"], pod["tolerations"]) == ({"card": "h100"}, [toleration])
    sources = {volume.pop("name"): volume for volume in pod["volumes"]}
    mounts = {mount["mountPath"]: sources[mount["name"]] for mount in container["volumeMounts"]}
    assert (mounts["/scratch"], mounts["/dev/shm"]) == (claim, {"emptyDir": {"medium": "Memory"}})
    assert len(mounts) == len(sources) == 3


def test_a_stop_word_is_never_taken_for_a_variable(context, deployment):
    (container,) = render(context, deployment, gpus=2)[0]["spec"]["template"]["spec"]["containers"]
    (text,) = [each["value"] for each in container["env"] if each["name"] == ENDPOINT_PAYLOAD_VARIABLE]
    assert "$" not in text
    bundle = EndpointPayload.model_validate_json(text).deployment.bundle
    assert bundle == deployment.bundle.model_copy(update={"gpus": 2})


@pytest.mark.parametrize(("role", "limits"), [("live", (2, 5)), ("profile", (1, 1))])
def test_only_the_live_endpoint_is_scaled(context, deployment, role, limits):
    (service,) = render(
        context, deployment, replace(LABEL, role=role), kind="kserve", replicas=2, max_replicas=5
    )
    predictor = service["spec"]["predictor"]
    assert (predictor["minReplicas"], predictor["maxReplicas"]) == limits
    assert predictor["containers"][0]["name"] == "kserve-container"
    assert service["metadata"]["annotations"]["serving.kserve.io/deploymentMode"] == "Standard"
    assert service["metadata"]["labels"]["networking.kserve.io/visibility"] == "cluster-local"


def test_a_change_of_profile_shows_in_the_metadata_but_not_in_the_name(context, deployment):
    first, same, other = (
        render(context, deployment, image=image)[0]["metadata"] for image in ("a", "a", "b")
    )
    assert first == same != other
    assert first["name"] == other["name"]


@pytest.mark.parametrize(
    ("fields", "balancers", "url"),
    [
        ({}, [], "http://[fd00::7]"),
        ({"url": "http://{name}.{namespace}.svc/"}, [], "http://bot.yard.svc"),
        ({"service_type": "NodePort", "url": "http://node:{node_port}"}, [], "http://node:30080"),
        ({"service_type": "LoadBalancer"}, [], None),
        ({"service_type": "LoadBalancer"}, [{"hostname": "balancer.internal"}], "http://balancer.internal"),
    ],
)
def test_a_service_is_reached_as_the_profile_says(fields, balancers, url):
    profile = KubernetesServingProfile(**PLAIN | fields)
    service = {
        "metadata": {"name": "bot", "namespace": "yard"},
        "spec": {"type": profile.service_type, "clusterIP": "fd00::7", "ports": [{"nodePort": 30080}]},
        "status": {"loadBalancer": {"ingress": balancers}},
    }
    assert DeploymentForm(profile).url([{"status": {"readyReplicas": 1}}, service]) == url


def test_pods_need_a_store_that_they_can_reach(context, deployment):
    with pytest.raises(InputError, match=r"Set store\.url"):
        render(replace(context, store_settings=StoreSettings()), deployment)

"""Profiles for a Kubernetes cluster, and the names and labels of what modelyard makes there."""

import hashlib
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from modelyard.backends.profiles import ComputeProfile, ServingProfile
from modelyard.core.schema import Section

SUBJECT = "modelyard/subject"
"""The annotation that holds an artifact's key or an endpoint's label in full. Kubernetes names and labels are too
restricted for that."""
_NAME = "modelyard/name"
_LONGEST_NAME = 48
_LONGEST_WITH_NAMESPACE = 52  # KServe's host label, NAME-predictor-NAMESPACE, has at most 63 characters
_DIGEST_LENGTH = 10
_SUFFIX_LENGTH = _DIGEST_LENGTH + 1
LONGEST_KSERVE_NAMESPACE = _LONGEST_WITH_NAMESPACE - _SUFFIX_LENGTH - 1
_KSERVE_ONLY = {"max_replicas", "scale_metric", "scale_target", "mode", "expose"}

ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", max_length=253)]
PodPath = Annotated[str, Field(pattern=r"^/")]


@dataclass(frozen=True)
class Names:
    """Builds the names and labels of one installation's Jobs, Deployments or InferenceServices."""

    home: str
    form: str
    """`job`, `deployment` or `kserve`. KServe copies our labels to its own Deployments, and this tells them apart."""
    namespace: str

    def of(self, subject: str) -> str:
        """An object's name: as much of the subject as fits, and a digest of the subject and the installation."""
        longest = _LONGEST_NAME
        if self.form == "kserve":
            longest = min(longest, _LONGEST_WITH_NAMESPACE - len(self.namespace))
        words = re.sub("[^a-z0-9]+", "-", subject.lower())
        stem = (words if words[:1].isalpha() else f"m-{words}")[: longest - _SUFFIX_LENGTH].rstrip("-")
        digest = hashlib.sha256(f"{self.home}/{self.form}/{subject}".encode()).hexdigest()
        return f"{stem}-{digest[:_DIGEST_LENGTH]}"

    def labels(self, subject: str | None = None) -> dict[str, str]:
        """The labels of one subject's objects and pods, or without a subject, the labels that all share."""
        common = {
            "app.kubernetes.io/managed-by": "modelyard",
            "modelyard/home": self.home,
            "modelyard/form": self.form,
        }
        return common if subject is None else common | {_NAME: self.of(subject)}

    def metadata(self, subject: str) -> dict[str, Any]:
        return {
            "name": self.of(subject),
            "namespace": self.namespace,
            "labels": self.labels(subject),
            "annotations": {SUBJECT: subject},
        }


class Volume(Section):
    path: PodPath
    """Where the pod finds the volume."""
    source: dict[str, Any]
    """An entry of a pod's `volumes`, without the name: `{persistentVolumeClaim: {claimName: models}}`."""
    read_only: bool = False
    """Whether the pod may only read it."""


class PodSettings(Section):
    image: str = Field(pattern=r"^\S+$")
    """An image with this version of modelyard, such as one built from `deploy/`."""
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    """When a node pulls the image."""
    image_pull_secrets: list[ObjectName] = Field(default_factory=list)
    """The Secrets that let a node pull it."""
    python: str = Field(default="python", min_length=1)
    """The interpreter in the image."""
    namespace: str = Field(default="modelyard", pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", max_length=63)
    """Where everything is made. It must exist."""
    kubeconfig: str | None = None
    """The kubeconfig file. Left out, `KUBECONFIG`, or inside a pod its service account, or else `~/.kube/config`."""
    context: str | None = None
    """The kubeconfig's context. Left out, its current one."""
    cpus: float | None = Field(default=None, ge=0.001, le=1024)
    """The CPUs that a pod requests, which also sets its threads. Left out, it uses all of its node's CPUs, or 1
    under KServe."""
    memory: str | None = Field(default=None, pattern=r"^\d+(\.\d+)?(Mi|Gi|Ti|M|G|T)$")
    """The memory that a pod asks for and may not exceed, such as `16Gi`."""
    gpus: int = Field(default=0, ge=0, le=64)
    """The GPUs of each pod."""
    gpu_resource: str = Field(default="nvidia.com/gpu", min_length=1)
    """The cluster's resource name for a GPU."""
    node_selector: dict[str, str] = Field(default_factory=dict)
    """Labels that a node must have."""
    tolerations: list[dict[str, Any]] = Field(default_factory=list)
    """The taints that a pod tolerates, as in its `tolerations`."""
    volumes: list[Volume] = Field(default_factory=list)
    """More volumes to mount."""
    scratch: PodPath = "/scratch"
    """Where a pod downloads and writes. It is an empty folder on the node, unless `volumes` has this path."""
    secrets: list[ObjectName] = Field(default_factory=list)
    """Secrets whose keys become environment variables, such as the store's `AWS_ACCESS_KEY_ID`."""
    environment: dict[str, str] = Field(default_factory=dict)
    """More environment variables. These show in manifests, so keys belong in `secrets`."""
    service_account: ObjectName | None = None
    """The pods' account, for a cloud's workload identity. They never get a token for the cluster itself."""
    user: int | None = Field(default=1000, ge=1, lt=2**31)
    """The user and group id of a pod. null leaves it to the image or the cluster."""
    schedule_seconds: float = Field(default=30, gt=0)
    """How long a pod may be unschedulable or stuck. Raise it where an autoscaler has to add nodes."""


class KubernetesComputeProfile(PodSettings, ComputeProfile):
    kind: Literal["kubernetes"]
    """Kubernetes Jobs."""


class KubernetesServingProfile(PodSettings, ServingProfile):
    kind: Literal["kubernetes", "kserve"]
    """A Deployment with a Service, or a KServe InferenceService."""
    replicas: int = Field(default=1, ge=1, le=1000)
    """The number of pods for each endpoint. With `max_replicas`, this is the minimum."""
    url: str | None = Field(default=None, pattern=r"^https?://([^{}\s@]|\{(name|namespace|ip|node_port)\})+$")
    """How modelyard reaches an endpoint, such as `http://{name}.{namespace}.svc`. A Service also has `{ip}`
    and `{node_port}`. Left out, the Service's IP, or the address that KServe gives."""
    service_type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The Service's type."""
    max_replicas: int | None = Field(default=None, ge=1, le=1000)
    """KServe only: the most pods that autoscaling may start. Left out, as many as `replicas`."""
    scale_metric: Literal["cpu", "memory", "concurrency", "rps"] | None = None
    """KServe only: what autoscaling watches. Left out, KServe's default."""
    scale_target: int | None = Field(default=None, ge=1, le=10**6)
    """KServe only: the value of `scale_metric` that autoscaling keeps each pod at."""
    mode: Literal["Standard", "Knative", "RawDeployment", "Serverless"] = "Standard"
    """KServe only: its deployment mode. Before KServe 0.16, `Standard` was called `RawDeployment`, and `Knative`
    was called `Serverless`."""
    expose: bool = False
    """KServe only: put endpoints on the cluster's ingress."""

    @property
    def uses_knative(self) -> bool:
        return self.mode in ("Knative", "Serverless")

    @field_validator("url")
    @classmethod
    def _differs_by_endpoint(cls, url: str | None) -> str | None:
        if url and not any(part in url for part in ("{name}", "{ip}", "{node_port}")):
            raise ValueError(
                f"{url!r} is the same for every endpoint. Use {{name}}, {{ip}} or {{node_port}}."
            )
        return url and url.rstrip("/")

    @model_validator(mode="after")
    def _suits_its_kind(self) -> Self:
        if self.kind == "kserve":
            self._check_kserve()
        elif misplaced := sorted(_KSERVE_ONLY & self.model_fields_set):
            raise ValueError(f"only KServe has {', '.join(misplaced)}. Remove that, or set kind: kserve.")
        elif "{node_port}" in (self.url or "") and self.service_type == "ClusterIP":
            raise ValueError("a url with {node_port} needs service_type: NodePort.")
        return self

    def _check_kserve(self) -> None:
        """Refuse the settings that KServe's schema accepts and its controller then fails on."""
        if len(self.namespace) > LONGEST_KSERVE_NAMESPACE:
            raise ValueError(
                f"KServe joins the namespace and the name in one host name, so '{self.namespace}' leaves no "
                f"room. Use a namespace of at most {LONGEST_KSERVE_NAMESPACE} characters."
            )
        if (self.max_replicas or self.replicas) < self.replicas:
            raise ValueError(
                f"max_replicas ({self.max_replicas}) must be at least replicas ({self.replicas})."
            )
        if not self.uses_knative and self.scale_metric in ("concurrency", "rps"):
            raise ValueError(f"scale_metric '{self.scale_metric}' needs mode: Knative. Or use cpu or memory.")
        if self.service_type != "ClusterIP" or any(
            part in (self.url or "") for part in ("{ip}", "{node_port}")
        ):
            raise ValueError("KServe makes its own Service. Remove service_type, and use {name} in the url.")

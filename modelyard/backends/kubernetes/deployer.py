"""Runs endpoints in a cluster, each as a Deployment with a Service or as a KServe InferenceService.

Each attempt of a model has its own objects. Only those of a shared endpoint are updated in place.
"""

import hashlib
import json
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, Protocol

from modelyard.backends.interfaces import BackendContext, Deployment, Label, answers_as
from modelyard.backends.kubernetes.api import Cluster, Object, new_object, present
from modelyard.backends.kubernetes.config import SUBJECT, KubernetesServingProfile, Names
from modelyard.backends.kubernetes.payloads import ENDPOINT_PAYLOAD_VARIABLE, ENDPOINT_PORT, EndpointPayload
from modelyard.backends.kubernetes.pods import POLL_SECONDS, Pods, pod_spec, shared_store
from modelyard.checkpoints.config import Programs
from modelyard.core.errors import ModelyardError, TransientError
from modelyard.core.redaction import describe
from modelyard.core.reporting import Reporter

_VISIBILITY = ("networking.kserve.io/visibility", "networking.knative.dev/visibility")
_SERVICE_HOST = re.compile(r"(?<=//)\{name\}(?=\.[^./]+\.svc\b)")
"""The name in a Service's DNS name. KServe calls its Service NAME-predictor."""
_DIGEST = "modelyard/digest"
_REMOVAL_SECONDS = 90
_LINGER_SECONDS = 3
_REACH_SECONDS = 30  # for routes to spread, or for the cluster to notice a pod that hangs


class Form(Protocol):
    """What differs between the two forms of an endpoint: a Deployment with a Service, and an InferenceService."""

    name: ClassVar[str]
    container: ClassVar[str]
    kinds: ClassVar[tuple[str, ...]]
    """The kinds of this form's objects. The first runs the pods."""
    exposure: ClassVar[str]
    """The setting that lets callers outside the cluster reach an endpoint."""

    def render(self, metadata: Object, pod: Object) -> list[Object]: ...

    def pod(self, workload: Object) -> Object:
        """The spec of the workload's pods."""

    def url(self, objects: Sequence[Object]) -> str | None:
        """The endpoint's address, if anything may answer there."""

    def is_ready(self, workload: Object) -> bool:
        """Whether the cluster reports the endpoint as ready."""

    def fault(self, workload: Object, pods: Pods) -> ModelyardError | None:
        """The error that keeps a workload from getting any pod, if its controller has reported one."""


@dataclass(frozen=True)
class DeploymentForm:
    name: ClassVar[str] = "deployment"
    container: ClassVar[str] = "endpoint"
    kinds: ClassVar[tuple[str, ...]] = ("Deployment", "Service")
    exposure: ClassVar[str] = "service_type: NodePort"
    profile: KubernetesServingProfile

    def render(self, metadata: Object, pod: Object) -> list[Object]:
        labels = metadata["labels"]
        deployment = {
            "replicas": self.profile.replicas,
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        }
        port = {"name": "http", "port": 80, "targetPort": ENDPOINT_PORT}
        service = {"type": self.profile.service_type, "selector": labels, "ports": [port]}
        return [
            new_object("Deployment", metadata, spec=deployment),
            new_object("Service", metadata, spec=service),
        ]

    def pod(self, workload: Object) -> Object:
        return dict(workload["spec"]["template"]["spec"])

    def url(self, objects: Sequence[Object]) -> str | None:
        deployment, service = objects
        if not self.is_ready(deployment):
            return None
        spec = service["spec"]
        ip = spec["clusterIP"]
        if spec["type"] == "LoadBalancer":
            balancer = next(iter(service["status"].get("loadBalancer", {}).get("ingress", [])), None)
            if balancer is None:
                return None
            ip = balancer.get("ip") or balancer["hostname"]
        return (self.profile.url or "http://{ip}").format(
            ip=f"[{ip}]" if ":" in ip else ip,
            node_port=spec["ports"][0].get("nodePort"),
            **service["metadata"],
        )

    def is_ready(self, workload: Object) -> bool:
        return bool(workload["status"].get("readyReplicas"))

    def fault(self, workload: Object, pods: Pods) -> ModelyardError | None:
        failure = _condition(workload, "ReplicaFailure")
        if failure.get("status") == "True":
            return ModelyardError(f"{failure['reason']}: {failure['message']}")
        return None


@dataclass(frozen=True)
class KServeForm:
    """An InferenceService. Its container fetches its own files, so that their checksums are verified as usual."""

    name: ClassVar[str] = "kserve"
    container: ClassVar[str] = "kserve-container"
    kinds: ClassVar[tuple[str, ...]] = ("InferenceService",)
    exposure: ClassVar[str] = "expose: true"
    profile: KubernetesServingProfile

    def render(self, metadata: Object, pod: Object) -> list[Object]:
        profile = self.profile
        scaling = {
            "minReplicas": profile.replicas,
            "maxReplicas": profile.max_replicas or profile.replicas,
            "scaleMetric": profile.scale_metric,
            "scaleTarget": profile.scale_target,
        }
        predictor = {"labels": metadata["labels"], **present(scaling), **pod}
        predictor["containers"] = [_with_limits(each) for each in pod["containers"]]
        annotations: Object = {"serving.kserve.io/deploymentMode": profile.mode}
        if profile.uses_knative and profile.scale_metric in ("cpu", "memory"):
            annotations["autoscaling.knative.dev/class"] = "hpa.autoscaling.knative.dev"
        # Without these labels, KServe puts the endpoint on the cluster's ingress.
        labels = {} if profile.expose else dict.fromkeys(_VISIBILITY, "cluster-local")
        metadata = metadata | {
            "annotations": metadata["annotations"] | annotations,
            "labels": metadata["labels"] | labels,
        }
        return [new_object("InferenceService", metadata, spec={"predictor": predictor})]

    def pod(self, workload: Object) -> Object:
        return dict(workload["spec"]["predictor"])

    def url(self, objects: Sequence[Object]) -> str | None:
        """The address, even while `Ready` is false, because KServe reports that whenever one pod of several is
        missing."""
        (service,) = objects
        if self.profile.url:
            return _SERVICE_HOST.sub(r"\g<0>-predictor", self.profile.url).format(**service["metadata"])
        status = service.get("status", {})
        inside, outside = status.get("address", {}).get("url"), status.get("url")
        url: str | None = outside if self.profile.expose else inside or outside
        return url

    def is_ready(self, workload: Object) -> bool:
        return _condition(workload, "Ready").get("status") == "True"

    def fault(self, workload: Object, pods: Pods) -> ModelyardError | None:
        model = workload.get("status", {}).get("modelStatus", {})
        # `lastFailureInfo` alone is not enough, because it stays in place after a later success.
        transition, failure = model.get("transitionStatus"), model.get("lastFailureInfo", {})
        if transition in ("BlockedByFailedLoad", "InvalidSpec"):
            error = ModelyardError if transition == "InvalidSpec" else TransientError
            return error(f"KServe reports {transition} ({failure.get('reason')}): {failure.get('message')}")
        predictor = _condition(workload, "PredictorReady")
        reason = predictor.get("reason")
        # One failed reconciliation may be a mere conflict between two writes, which KServe retries.
        if reason == "FailedCreate" or (reason == "ReconcileFailed" and pods.is_overdue()):
            return ModelyardError(f"KServe reports {reason}: {predictor.get('message')}")
        # Older releases of KServe write no status when they fail, but only an event.
        if not reason and predictor.get("status") != "True" and (warning := pods.stuck(workload)):
            return ModelyardError(
                f"KServe made no pod. {warning}\nBefore KServe 0.16, set mode: RawDeployment or Serverless."
            )
        return None


def form_of(profile: KubernetesServingProfile) -> Form:
    return KServeForm(profile) if profile.kind == "kserve" else DeploymentForm(profile)


def _with_limits(container: Object) -> Object:
    """Set the container's limits to its requests. If KServe's default limit were lower, no pod would be created."""
    if resources := container.get("resources"):
        limits = resources.get("requests", {}) | resources.get("limits", {})
        return container | {"resources": resources | {"limits": limits}}
    return container


def _condition(subject: Object, kind: str) -> Object:
    return next(
        (each for each in subject.get("status", {}).get("conditions", []) if each["type"] == kind), {}
    )


class KubernetesDeployer:
    def __init__(self, profile: KubernetesServingProfile, context: BackendContext) -> None:
        self._profile = profile
        self._context = context
        self._cluster = Cluster(profile)
        self._form = form_of(profile)
        self._names = Names(context.id, self._form.name, profile.namespace)

    def start(self, label: Label, deployment: Deployment, ready_seconds: float, reporter: Reporter) -> str:
        """Start the endpoint. A failure removes only the objects that this call made, since older ones may be
        serving."""
        manifests, existing = self.render(label, deployment), self._workload(label)
        if existing and label.role == "shared":
            self._rolling_update(label, existing, manifests[0], ready_seconds, reporter)
        elif existing and _digest_of(existing) != _digest_of(manifests[0]):
            if self._profile.service_type == "ClusterIP" and self._form.is_ready(existing):
                # A caller that cannot reach this one would not reach its replacement either.
                self._wait_until_ready(label, ready_seconds, reporter, is_new=False)
            self.stop(label)
        elif url := self.probe(label):
            return url
        made: list[str] = []
        try:
            for manifest in manifests:
                # Check first, because a full quota refuses a create even for an object that already exists.
                if self._cluster.get(manifest["kind"], manifest["metadata"]["name"]) is None:
                    made.append(manifest["kind"])
                    self._cluster.create(manifest)
            return self._wait_until_ready(label, ready_seconds, reporter, is_new=bool(made))
        except BaseException:
            try:
                self._remove(label, made)
            except ModelyardError as second:  # the reconciler removes what is left
                with suppress(ModelyardError):
                    reporter.warn(f"The endpoint {label} could not be removed yet: {describe(second)}")
            raise

    def probe(self, label: Label) -> str | None:
        url = self._url(label)
        return url if url and answers_as(url, label) else None

    def is_running(self, label: Label) -> bool:
        return self._workload(label) is not None

    def stop(self, label: Label) -> None:
        self._remove(label, self._form.kinds)

    def check(self) -> None:
        self.labels()  # reaches the cluster, even where nothing is deployed
        shared_store(self._context)
        self._cluster.require(self._form.kinds[0])

    def review(self, programs: Programs) -> list[str]:
        return []  # the engines are in the image, so only an endpoint's own log can tell

    def labels(self) -> list[Label]:
        objects = (
            each for kind in self._form.kinds for each in self._cluster.find(kind, self._names.labels())
        )
        subjects = {each["metadata"].get("annotations", {}).get(SUBJECT) for each in objects}
        return [Label.parse(subject) for subject in sorted(subjects - {None})]

    def render(self, label: Label, deployment: Deployment) -> list[Object]:
        is_live = not label.is_throwaway
        single = self._profile.model_copy(update={"replicas": 1, "max_replicas": None})
        form = self._form if is_live else form_of(single)
        health = {"httpGet": {"path": "/health", "port": ENDPOINT_PORT}, "timeoutSeconds": 5}
        container = {
            "name": form.container,
            "ports": [{"containerPort": ENDPOINT_PORT, "protocol": "TCP"}],
            "readinessProbe": health | {"periodSeconds": 1, "failureThreshold": 5},
        }
        payload = {ENDPOINT_PAYLOAD_VARIABLE: self._payload(label, deployment)}
        pod = pod_spec(self._profile, "modelyard.backends.kubernetes.endpoint_main", container, payload)
        pod["terminationGracePeriodSeconds"] = round(deployment.bundle.drain_seconds) + 10 if is_live else 2
        metadata = self._names.metadata(str(label))
        content = json.dumps(form.render(metadata, pod), sort_keys=True)
        metadata["annotations"][_DIGEST] = hashlib.sha256(content.encode()).hexdigest()[:16]
        return form.render(metadata, pod)

    def _rolling_update(
        self, label: Label, existing: Object, wanted: Object, seconds: float, reporter: Reporter
    ) -> None:
        """Have the cluster replace the pods. Each old one serves until its successor is ready, and then drains."""
        pods, deadline = self._pods(label), time.monotonic() + seconds
        payload = _payload_of(self._form.pod(wanted))
        self._cluster.replace(wanted)
        try:
            while not (found := pods.all()) or any(_payload_of(pod["spec"]) != payload for pod in found):
                new = [pod for pod in pods.current() if _payload_of(pod["spec"]) == payload]
                fault = next(filter(None, (pods.fault(pod) or _crash(pods.ending(pod)) for pod in new)), None)
                if fault or time.monotonic() > deadline:
                    fault = fault or self._timeout_error(label, existing, seconds)
                    raise type(fault)(f"{fault}\n{pods.report([existing], new)}")
                reporter.pulse()
                time.sleep(POLL_SECONDS)
        except BaseException:
            with suppress(ModelyardError):
                self._cluster.replace(existing)
            raise

    def _payload(self, label: Label, deployment: Deployment) -> str:
        here = {"gpus": self._profile.gpus or 1, "linger_seconds": _LINGER_SECONDS * (label.role == "shared")}
        needed = Deployment(
            bundle=deployment.bundle.model_copy(update=here),
            folders={
                name: each.model_copy(update={"summary": {}}) for name, each in deployment.folders.items()
            },
        )
        text = EndpointPayload(deployment=needed, store=shared_store(self._context)).model_dump_json()
        # Kubernetes expands $(NAME) in a variable's value, so a stop word of that form could reveal a
        # secret.
        return text.replace("$", "\\u0024")

    def _remove(self, label: Label, kinds: Sequence[str]) -> None:
        """Delete these objects. The Service goes last, so that `labels` shows the endpoint while it drains."""
        for kind in kinds:
            self._cluster.delete(kind, self._names.of(str(label)))
            if kind == self._form.kinds[0]:
                self._pods(label).wait_until_gone(_REMOVAL_SECONDS)

    def _wait_until_ready(self, label: Label, seconds: float, reporter: Reporter, *, is_new: bool) -> str:
        pods, deadline = self._pods(label), time.monotonic() + seconds
        # A new load balancer's name may take minutes to resolve.
        reach_seconds = seconds if is_new and self._profile.service_type == "LoadBalancer" else _REACH_SECONDS
        unready_at = time.monotonic()
        while not (url := self.probe(label)):
            workload = self._workload(label)
            if workload is None:
                raise TransientError(f"Someone deleted {self._describe(label)} before it was ready.")
            fault = self._fault(workload, pods)
            if fault is None and time.monotonic() > deadline:
                fault = self._timeout_error(label, workload, seconds)
            if not self._form.is_ready(workload) or (address := self._url(label)) is None:
                unready_at = time.monotonic()
            elif fault is None and time.monotonic() - unready_at > reach_seconds:
                fault = self._unreachable_error(label, address, is_new=is_new)
            if fault:
                raise type(fault)(f"{fault}\n{pods.report([workload])}")
            reporter.pulse()
            time.sleep(POLL_SECONDS)
        return url

    def _fault(self, workload: Object, pods: Pods) -> ModelyardError | None:
        """Why the endpoint will not become ready. None while one of its pods may yet serve."""
        if faults := [pods.fault(pod) or _crash(pods.ending(pod)) for pod in pods.current()]:
            return faults[0] if all(faults) else None
        return self._form.fault(workload, pods)

    def _timeout_error(self, label: Label, workload: Object, seconds: float) -> TransientError:
        fix = "If the model is only slow to load, raise serving.ready_seconds in the settings."
        if self._form.is_ready(workload) and (url := self._url(label)):
            fix = f"It runs, but {url} does not answer as this version. Check the profile's url. {fix}"
        return TransientError(
            f"The endpoint was not ready within {seconds:g} s ({self._describe(label)}). {fix}"
        )

    def _unreachable_error(self, label: Label, url: str, *, is_new: bool) -> ModelyardError:
        error = ModelyardError if is_new else TransientError  # an old one may have just lost its node
        return error(
            f"The cluster calls {self._describe(label)} ready, but its Service cannot be reached from here: "
            f"{url} does not answer as this version. Run this in the cluster or go through the gateway, "
            f"or give the profile a url that this machine reaches, as with {self._form.exposure}."
        )

    def _url(self, label: Label) -> str | None:
        objects = [self._cluster.get(kind, self._names.of(str(label))) for kind in self._form.kinds]
        found = [each for each in objects if each]
        return self._form.url(found) if found == objects else None

    def _workload(self, label: Label) -> Object | None:
        return self._cluster.get(self._form.kinds[0], self._names.of(str(label)))

    def _pods(self, label: Label) -> Pods:
        return Pods(self._cluster, self._profile, self._names.labels(str(label)), self._form.container)

    def _describe(self, label: Label) -> str:
        return f"the {self._form.kinds[0]} {self._profile.namespace}/{self._names.of(str(label))}"


def _digest_of(workload: Object) -> str | None:
    digest: str | None = workload["metadata"].get("annotations", {}).get(_DIGEST)
    return digest


def _payload_of(pod_spec: Object) -> str:
    variables = (each for container in pod_spec["containers"] for each in container.get("env", ()))
    return next(str(each["value"]) for each in variables if each["name"] == ENDPOINT_PAYLOAD_VARIABLE)


def _crash(ended: Object | None) -> TransientError | None:
    if ended:
        return TransientError(f"The endpoint ended with code {ended['exitCode']} before it was ready.")
    return None

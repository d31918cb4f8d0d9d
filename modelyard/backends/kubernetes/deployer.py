"""Endpoints in a cluster. Each attempt of a model has objects of its own. Only a shared engine's are updated."""

import hashlib
import json
import time
from collections.abc import Sequence
from contextlib import suppress

from modelyard.backends.context import BackendContext
from modelyard.backends.deployer import Label, answers_as
from modelyard.backends.deployment import Deployment
from modelyard.backends.kubernetes.api import Cluster, Object
from modelyard.backends.kubernetes.config import KubernetesServingProfile
from modelyard.backends.kubernetes.forms import form_of
from modelyard.backends.kubernetes.names import SUBJECT, Names
from modelyard.backends.kubernetes.payloads import ENDPOINT_PAYLOAD_VARIABLE, ENDPOINT_PORT, EndpointPayload
from modelyard.backends.kubernetes.pods import POLL_SECONDS, Pods
from modelyard.backends.kubernetes.templates import pod_spec, shared_store
from modelyard.checkpoints.programs import Programs
from modelyard.core.errors import ModelyardError, TransientError
from modelyard.core.redaction import describe
from modelyard.core.reporting import Reporter

_DIGEST = "modelyard/digest"
_REMOVAL_SECONDS = 90
_LINGER_SECONDS = 3
_REACH_SECONDS = 30  # for routes to spread, or for the cluster to notice a pod that hangs


class KubernetesDeployer:
    def __init__(self, profile: KubernetesServingProfile, context: BackendContext) -> None:
        self._profile = profile
        self._context = context
        self._cluster = Cluster(profile)
        self._form = form_of(profile)
        self._names = Names(context.id, self._form.name, profile.namespace)

    def start(self, label: Label, deployment: Deployment, ready_seconds: float, reporter: Reporter) -> str:
        """Start the endpoint. A failure removes only what this call made: the rest may be serving others."""
        manifests, standing = self.render(label, deployment), self._workload(label)
        if standing and label.role == "shared":
            self._roll(label, standing, manifests[0], ready_seconds, reporter)
        elif standing and _digest_of(standing) != _digest_of(manifests[0]):
            if self._profile.service_type == "ClusterIP" and self._form.is_ready(standing):
                # A caller that cannot reach this one would not reach its replacement either.
                self._wait_until_ready(label, ready_seconds, reporter, is_new=False)
            self.stop(label)
        elif url := self.probe(label):
            return url
        made: list[str] = []
        try:
            for manifest in manifests:
                # Asked first: a full quota refuses to make even what is there already.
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

    def _roll(
        self, label: Label, standing: Object, wanted: Object, seconds: float, reporter: Reporter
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
                    fault = fault or self._lateness(label, standing, seconds)
                    raise type(fault)(f"{fault}\n{pods.report([standing], new)}")
                reporter.pulse()
                time.sleep(POLL_SECONDS)
        except BaseException:
            with suppress(ModelyardError):
                self._cluster.replace(standing)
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
        # Kubernetes would put a secret in place of a stop word such as $(NAME).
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
                fault = self._lateness(label, workload, seconds)
            if not self._form.is_ready(workload) or (address := self._url(label)) is None:
                unready_at = time.monotonic()
            elif fault is None and time.monotonic() - unready_at > reach_seconds:
                fault = self._out_of_reach(label, address, is_new=is_new)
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

    def _lateness(self, label: Label, workload: Object, seconds: float) -> TransientError:
        fix = "If the model is only slow to load, raise serving.ready_seconds in the settings."
        if self._form.is_ready(workload) and (url := self._url(label)):
            fix = f"It runs, but {url} does not answer as this version. Check the profile's url. {fix}"
        return TransientError(
            f"The endpoint was not ready within {seconds:g} s ({self._describe(label)}). {fix}"
        )

    def _out_of_reach(self, label: Label, url: str, *, is_new: bool) -> ModelyardError:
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

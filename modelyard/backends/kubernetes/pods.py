"""Describes the pods of workers and endpoints, watches them, and reads their logs."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta

from modelyard.backends.interfaces import BackendContext
from modelyard.backends.kubernetes.api import Cluster, Object, present
from modelyard.backends.kubernetes.config import PodSettings, Volume
from modelyard.core.errors import InputError, ModelyardError, TransientError
from modelyard.core.hardware import CPUS_VARIABLE, GPUS_VARIABLE
from modelyard.core.redaction import redact
from modelyard.core.worker_protocol import PIPES_MESSAGE
from modelyard.store.config import StoreSettings

POLL_SECONDS = 0.4
_SHARED_MEMORY = "/dev/shm"
_LAST_LINES = 30
_BAD_IMAGE = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_BAD_START = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError", "StartError"}
_OVERLAP = timedelta(seconds=2)  # standard output and standard error are not quite in order


def shared_store(context: BackendContext) -> StoreSettings:
    if context.store_settings.url is None:
        raise InputError(
            "Pods cannot reach a store on this machine's disk. Set store.url to an s3:// address in the settings."
        )
    return context.store_settings


def pod_spec(
    settings: PodSettings,
    module: str,
    container: Object,
    environment: Mapping[str, str],
    more_volumes: Sequence[Volume] = (),
) -> Object:
    """A pod whose one unprivileged container runs `module`, with its scratch folder as the argument."""
    volumes = {f"volume-{number}": each for number, each in enumerate(_volumes(settings, more_volumes))}
    # Libraries write to the home and ask for the user's name, and the image may know neither.
    variables = {"HOME": settings.scratch, "USER": "modelyard"}
    if settings.cpus:
        variables[CPUS_VARIABLE] = str(math.ceil(settings.cpus))
    if settings.gpus:
        variables[GPUS_VARIABLE] = str(settings.gpus)
    variables |= {**settings.environment, **environment}
    limits = present(
        {"memory": settings.memory, settings.gpu_resource: str(settings.gpus) if settings.gpus else None}
    )
    requests = present(
        {"memory": settings.memory, "cpu": settings.cpus and f"{round(settings.cpus * 1000)}m"}
    )
    container = container | {
        "image": settings.image,
        "imagePullPolicy": settings.image_pull_policy,
        "command": [settings.python, "-P", "-m", module, settings.scratch],
        "env": [
            *container.get("env", []),
            *({"name": name, "value": value} for name, value in variables.items()),
        ],
        "envFrom": [{"secretRef": {"name": name}} for name in settings.secrets],
        "resources": present({"requests": requests, "limits": limits}),
        "volumeMounts": [
            {"name": name, "mountPath": each.path, "readOnly": each.read_only}
            for name, each in volumes.items()
        ],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    identity = dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), settings.user) | {"runAsNonRoot": True}
    return present(
        {
            "containers": [present(container)],
            "volumes": [{**each.source, "name": name} for name, each in volumes.items()],
            "nodeSelector": settings.node_selector,
            "tolerations": settings.tolerations,
            "imagePullSecrets": [{"name": name} for name in settings.image_pull_secrets],
            "serviceAccountName": settings.service_account,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "shareProcessNamespace": True,  # as process 1, Python would ignore SIGTERM while it starts
            "securityContext": {
                "seccompProfile": {"type": "RuntimeDefault"},
                **(identity if settings.user else {}),
            },
        }
    )


def _volumes(settings: PodSettings, more: Sequence[Volume]) -> list[Volume]:
    usual = [Volume(path=settings.scratch, source={"emptyDir": {}})]
    # A container's own /dev/shm has 64 MB, which is too little for GPUs to talk through.
    if settings.gpus or settings.scratch == _SHARED_MEMORY:
        usual.append(Volume(path=_SHARED_MEMORY, source={"emptyDir": {"medium": "Memory"}}))
    return list({volume.path: volume for volume in (*usual, *settings.volumes, *more)}.values())


class Pods:
    """Watches the pods of one Job or endpoint, and explains why they do not run."""

    def __init__(
        self, cluster: Cluster, settings: PodSettings, labels: Mapping[str, str], container: str
    ) -> None:
        self._cluster = cluster
        self._settings = settings
        self._labels = labels
        self._container = container
        self._began = time.monotonic()

    def all(self) -> list[Object]:
        return self._cluster.find("Pod", self._labels)

    def current(self) -> list[Object]:
        return [pod for pod in self.all() if "deletionTimestamp" not in pod["metadata"]]

    def fault(self, pod: Object) -> ModelyardError | None:
        """What keeps the pod from running, unless that is the program's own failure."""
        reason, message = self._state(pod)
        if reason == "OOMKilled":
            # The limit may be one that KServe or the namespace filled in.
            memory = (
                self._our_container(pod["spec"]["containers"])
                .get("resources", {})
                .get("limits", {})
                .get("memory")
            )
            limit = f"its limit of {memory}" if memory else "what its node had"
            return ModelyardError(
                f"OOMKilled: the pod needed more memory than {limit}. Raise the profile's memory."
            )
        if reason in _BAD_IMAGE:
            return ModelyardError(
                f"{reason}: the image {self._settings.image} cannot be pulled ({message}). "
                "Check the profile's image, image_pull_policy and image_pull_secrets."
            )
        if reason in _BAD_START:
            return ModelyardError(f"{reason}: {message}. Check the profile's python, secrets and volumes.")
        if reason == "Evicted":
            return TransientError(f"Evicted: {message}")
        if reason == "Unschedulable" and self.is_overdue():
            return ModelyardError(
                f"Unschedulable for {self._settings.schedule_seconds:g} s: {message} Check the profile's cpus, "
                "memory, gpus, node_selector and tolerations, or raise its schedule_seconds."
            )
        return self.stuck(pod) if reason == "ContainerCreating" else None

    def stuck(self, subject: Object) -> ModelyardError | None:
        """The last warning about an overdue pod or its owner. A full quota or a failed mount shows only in events."""
        last = self._cluster.events(subject)[-1:] if self.is_overdue() else []
        return ModelyardError(_event_text(last[0])) if last and last[0]["type"] == "Warning" else None

    def report(self, owners: Sequence[Object] = (), suspects: Sequence[Object] = ()) -> str:
        """The events and the last log lines. This never raises, since its text is added to a more important error."""
        lines: list[str] = []
        with suppress(ModelyardError):
            pods = (suspects or self.current())[:1]
            events = [event for subject in (*owners, *pods) for event in self._cluster.events(subject)]
            lines += ["Events:", *([f"  {_event_text(event)}" for event in events[-12:]] or ["  (none)"])]
            for pod in pods:
                printed = self.last_lines(pod) or self.last_lines(pod, previous="true") or "(none)"
                lines += [f"The last lines of {pod['metadata']['name']}:", printed]
        return redact("\n".join(lines))

    def last_lines(self, pod: Object, **options: str) -> str:
        lines = self._cluster.log(pod, self._container, tailLines="500", **options).splitlines()
        return redact(
            "\n".join([line for line in lines if not line.startswith(PIPES_MESSAGE)][-_LAST_LINES:])
        )

    def wait_until_gone(self, seconds: float) -> None:
        """Wait for deleted pods to go. A timeout is not an error, because a pod on a lost node stays much longer."""
        deadline = time.monotonic() + seconds
        while self._cluster.find("Pod", self._labels) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    def is_overdue(self) -> bool:
        return time.monotonic() - self._began > self._settings.schedule_seconds

    def phase(self, pod: Object) -> str:
        """The pod's phase, as if it had only our container. A sidecar keeps the pod running after that ends."""
        if ended := self.ending(pod):
            return "Failed" if ended["exitCode"] else "Succeeded"
        return str(pod["status"]["phase"])

    def ending(self, pod: Object) -> Object | None:
        """How our container ended, or None if it runs or has yet to start."""
        status = self._our_container(pod["status"].get("containerStatuses", []))
        state = status.get("state", {})
        if state.get("waiting", {}).get("reason") == "CrashLoopBackOff":
            state = status.get("lastState", {})
        ended: Object | None = state.get("terminated")
        return ended

    def _state(self, pod: Object) -> tuple[str, str]:
        status = pod["status"]
        unplaced = [each for each in status.get("conditions", []) if each.get("reason") == "Unschedulable"]
        waiting = self._our_container(status.get("containerStatuses", [])).get("state", {}).get("waiting")
        told = status if status.get("reason") else self.ending(pod) or waiting or next(iter(unplaced), {})
        return told.get("reason", ""), told.get("message", "")

    def _our_container(self, containers: Sequence[Object]) -> Object:
        """Our container's entry. It is found by name, since a service mesh may put its proxy first."""
        return next((each for each in containers if each["name"] == self._container), {})


def _event_text(event: Object) -> str:
    return f"{event.get('reason')}: {event.get('message', '').strip()}"


class LogReader:
    """Polls a pod's log for new lines. Unlike a stream, this loses nothing when a connection drops."""

    def __init__(self, cluster: Cluster, container: str) -> None:
        self._cluster, self._container = cluster, container
        self._options = {"timestamps": "true"}
        self._seen: set[str] = set()

    def new_lines(self, pod: Object) -> list[str]:
        *lines, _unfinished = self._cluster.log(pod, self._container, **self._options).split("\n")
        stamped = [line for line in lines if line[:4].isdigit()]
        fresh = [line.partition(" ")[2] for line in stamped if line not in self._seen]
        if fresh:
            since = datetime.fromisoformat(stamped[-1].partition(" ")[0]) - _OVERLAP
            self._options["sinceTime"] = max(
                since.isoformat(timespec="seconds"), self._options.get("sinceTime", "")
            )
            self._seen = set(stamped)
        return fresh

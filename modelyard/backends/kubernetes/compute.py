"""Runs workers as Kubernetes Jobs. Each artifact has one Job, which downloads its inputs and uploads to S3."""

import secrets
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, cast

from modelyard.backends.interfaces import BackendContext, WorkRequest, hub_credentials
from modelyard.backends.kubernetes.api import Cluster, Object, new_object
from modelyard.backends.kubernetes.config import SUBJECT, KubernetesComputeProfile, Names, Volume
from modelyard.backends.kubernetes.job_storage import JobStorage, stored_keys
from modelyard.backends.kubernetes.job_watch import JobWatch, has_ended, rank_of, size_of
from modelyard.backends.kubernetes.payloads import (
    ADDRESS_VARIABLE,
    FIRST_POD_VARIABLE,
    JOB_PAYLOAD_FILE,
    JobPayload,
)
from modelyard.backends.kubernetes.pods import POLL_SECONDS, Pods, pod_spec, shared_store
from modelyard.core.errors import TransientError
from modelyard.core.reporting import SILENT, Reporter
from modelyard.store.manifest import Manifest
from modelyard.store.s3 import S3Store

_CONTAINER = "worker"
_GRACE_SECONDS = 30  # for a cancelled worker to save its resume folder
_FINISHED_JOB_TTL_SECONDS = 86_400  # the cluster then deletes a finished Job that nobody has removed
_OUTAGE_SECONDS = 300  # how long a run waits for an unreachable API server


class KubernetesCompute:
    def __init__(self, profile: KubernetesComputeProfile, context: BackendContext) -> None:
        self._profile = profile
        self._context = context
        self._cluster = Cluster(profile)
        self._names = Names(context.id, "job", profile.namespace)
        self._last_lines: dict[str, str] = {}

    def start(
        self, request: WorkRequest, environment: Mapping[str, str], reporter: Reporter = SILENT
    ) -> None:
        payload = JobPayload(
            key=request.key,
            kind=request.kind,
            task=request.task,
            inputs=dict(request.inputs),
            disk_bytes=request.disk_bytes,
            store=shared_store(self._context),
            environment={**hub_credentials(request.inputs.values()), **environment},
        )
        job = self._job(request.key)
        if job is None or not self._can_attach(job, request.key):
            self.cancel(request.key)
            self._last_lines.pop(request.key, None)
            self._cluster.create(self.render(request.key, request.gpus, request.nodes))
            job = self._job(request.key)
        if job:  # an old Job too, since its run may have died before it made these
            # The Secret comes last, since the pods start only once it exists.
            for manifest in (*self._network(request.key, job), self._secret(payload, job)):
                self._cluster.create(manifest)
        name = f"the Job {self._profile.namespace}/{self._names.of(request.key)}"
        reporter.info(
            f"The workers are {request.nodes} pods of {name}."
            if request.nodes > 1
            else f"The worker is {name}."
        )

    def attach(self, key: str) -> Iterator[str | None]:
        watch = JobWatch(self._cluster, self._names.of(key), self._pods(key), _CONTAINER)
        answered_at = time.monotonic()
        while True:
            try:
                watch.poll()
                answered_at = time.monotonic()
            except TransientError:
                if time.monotonic() - answered_at > _OUTAGE_SECONDS:
                    raise
            yield from watch.take_messages()
            if watch.is_over():
                return
            for _ in range(2):
                yield None
                time.sleep(POLL_SECONDS / 2)

    def diagnostics(self, key: str) -> str:
        pods = self._pods(key)
        with suppress(TransientError):
            for pod in pods.current():
                if rank_of(pod) == 0:
                    self._last_lines[key] = pods.last_lines(pod)
        return self._last_lines.get(key, "")

    def publish(
        self, key: str, summary: dict[str, Any], reporter: Reporter = SILENT, stored_as: str | None = None
    ) -> Manifest:
        staged, store = self._storage(key).build(), cast(S3Store, self._context.folders.store)
        if staged is None or store.damaged_files(staged):
            raise TransientError(f"The worker's upload of {key} is no longer whole. Try again.")
        if stored_as is None:
            return store.seal(staged.model_copy(update={"summary": summary}))
        # The pod uploaded its files under its own key, so they are stored again.
        folder = self._context.home.folder("resume", key)  # where `gc` looks, if this process dies
        shutil.copytree(
            store.open(staged, reporter), folder, dirs_exist_ok=True, copy_function=shutil.copyfile
        )
        published = store.publish(stored_as, folder, summary, reporter)
        store.erase(key, [staged.build])
        return published

    def stop(self, key: str) -> None:
        self._storage(key).ask_to_stop()

    def cancel(self, key: str) -> None:
        self.diagnostics(key)  # saves the last lines, since the log is deleted with the pod
        self._cluster.delete("Job", self._names.of(key))
        self._cluster.delete("Secret", self._names.of(key))
        self._pods(key).wait_until_gone(_GRACE_SECONDS + 30)

    def discard(self, key: str) -> None:
        self.cancel(key)
        self._last_lines.pop(key, None)
        if self._context.store_settings.url:
            self._storage(key).clear()

    def all_keys(self) -> list[str]:
        store = self._context.store_settings
        return sorted({*self.detached_keys(), *(stored_keys(store) if store.url else ())})

    def detached_keys(self) -> list[str]:
        """The keys of the Jobs that are in the cluster, whether or not they are still running."""
        return [
            job["metadata"]["annotations"][SUBJECT] for job in self._cluster.find("Job", self._names.labels())
        ]

    def render(self, key: str, gpus: int | None = None, nodes: int = 1) -> Object:
        """The Job's manifest. A task that needs fewer GPUs than the profile has leaves the rest to others."""
        profile = self._profile.model_copy(update={"gpus": min(self._profile.gpus, gpus)} if gpus else {})
        name = self._names.of(key)
        payload = Volume(
            path=str(JOB_PAYLOAD_FILE.parent), source={"secret": {"secretName": name}}, read_only=True
        )
        container: Object = {"name": _CONTAINER}
        pod: Object = {"restartPolicy": "Never", "terminationGracePeriodSeconds": _GRACE_SECONDS}
        spec: Object = {
            # One failed pod fails the Job, which ends its other pods. The run retries, since it knows which errors
            # are transient.
            "backoffLimit": 0,
            "ttlSecondsAfterFinished": _FINISHED_JOB_TTL_SECONDS,
        }
        if nodes > 1:
            # Each try has a domain of its own, because DNS caches would still give out the last try's addresses.
            pod["subdomain"] = f"{name}-{secrets.token_hex(3)}"
            spec |= {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes}
            container["env"] = [
                {"name": ADDRESS_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
                {"name": FIRST_POD_VARIABLE, "value": f"{name}-0.{pod['subdomain']}"},
            ]
        pod = pod_spec(profile, "modelyard.backends.kubernetes.job_main", container, {}, [payload]) | pod
        spec["template"] = {"metadata": {"labels": self._names.labels(key)}, "spec": pod}
        return new_object("Job", self._names.metadata(key), spec=spec)

    def _network(self, key: str, job: Object) -> list[Object]:
        """What several pods need: a headless Service that gives them names, and a policy that keeps other pods out."""
        if size_of(job) == 1:
            return []
        labels = self._names.labels(key)
        metadata = self._owned_by(job, key) | {"name": job["spec"]["template"]["spec"]["subdomain"]}
        own_pods = {"podSelector": {"matchLabels": labels}}
        service = {"clusterIP": "None", "selector": labels, "publishNotReadyAddresses": True}
        return [
            new_object("NetworkPolicy", metadata, spec=own_pods | {"ingress": [{"from": [own_pods]}]}),
            new_object("Service", metadata, spec=service),
        ]

    def _secret(self, payload: JobPayload, job: Object) -> Object:
        content = {JOB_PAYLOAD_FILE.name: payload.model_dump_json()}
        return new_object("Secret", self._owned_by(job, payload.key), stringData=content)

    def _owned_by(self, job: Object, key: str) -> Object:
        """The metadata of an object that the cluster deletes together with the Job."""
        owner = {name: job[name] for name in ("apiVersion", "kind")}
        owner |= {name: job["metadata"][name] for name in ("name", "uid")}
        return self._names.metadata(key) | {"ownerReferences": [owner]}

    def _can_attach(self, job: Object, key: str) -> bool:
        """Whether the Job is still running, or succeeded after its run had died."""
        pods = self._pods(key)
        phases = {rank_of(pod): pods.phase(pod) for pod in pods.current()}
        return phases.get(0) == "Succeeded" or not ("Failed" in phases.values() or has_ended(job))

    def _job(self, key: str) -> Object | None:
        return self._cluster.get("Job", self._names.of(key))

    def _pods(self, key: str) -> Pods:
        return Pods(self._cluster, self._profile, self._names.labels(key), _CONTAINER)

    def _storage(self, key: str) -> JobStorage:
        return JobStorage(shared_store(self._context), key)

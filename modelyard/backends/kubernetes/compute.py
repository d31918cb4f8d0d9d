"""Runs workers as Kubernetes Jobs. Each artifact has one Job, which downloads its inputs and uploads to S3."""

import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, cast

from modelyard.backends.interfaces import BackendContext, WorkRequest, hub_credentials
from modelyard.backends.kubernetes.api import Cluster, Object, new_object
from modelyard.backends.kubernetes.config import SUBJECT, KubernetesComputeProfile, Names, Volume
from modelyard.backends.kubernetes.job_storage import JobStorage, stored_keys
from modelyard.backends.kubernetes.payloads import JOB_PAYLOAD_FILE, JobPayload
from modelyard.backends.kubernetes.pods import (
    PIPES_MESSAGE,
    POLL_SECONDS,
    LogReader,
    Pods,
    pod_spec,
    shared_store,
)
from modelyard.core.errors import ModelyardError, TransientError
from modelyard.core.reporting import SILENT, Reporter
from modelyard.store.manifest import Manifest
from modelyard.store.s3 import S3Store

_CONTAINER = "worker"
_GRACE_SECONDS = 30  # for a cancelled worker to save its resume folder
_FINISHED_JOB_TTL_SECONDS = 86_400  # the cluster then deletes a finished Job that nobody has removed
_OUTAGE_SECONDS = 300  # how long a run waits for an unreachable API server
_POD_LOST = "The worker's pod was deleted, as happens when its node is drained or taken back."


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
            self._cluster.create(self.render(request.key, request.gpus))
            job = self._job(request.key)
        if job:  # an old Job too, since its run may have died before it made the Secret
            self._cluster.create(self._secret(payload, job))
        reporter.info(f"The worker is the Job {self._profile.namespace}/{self._names.of(request.key)}.")

    def attach(self, key: str) -> Iterator[str | None]:
        pods, log, answered_at = self._pods(key), LogReader(self._cluster, _CONTAINER), time.monotonic()
        while True:
            try:
                lines, fault, is_over = self._poll(key, pods, log)
                answered_at = time.monotonic()
            except TransientError:
                if time.monotonic() - answered_at > _OUTAGE_SECONDS:
                    raise
                lines, fault, is_over = [], None, False
            yield from (line for line in lines if line.startswith(PIPES_MESSAGE))
            if fault:
                raise type(fault)(f"{fault}\n{pods.report()}".strip())
            if is_over:
                return
            for _ in range(2):
                yield None
                time.sleep(POLL_SECONDS / 2)

    def diagnostics(self, key: str) -> str:
        pods = self._pods(key)
        with suppress(TransientError):
            for pod in pods.current():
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

    def render(self, key: str, gpus: int | None = None) -> Object:
        """The Job's manifest. A task that needs fewer GPUs than the profile has leaves the rest to others."""
        profile = self._profile.model_copy(update={"gpus": min(self._profile.gpus, gpus)} if gpus else {})
        payload = Volume(
            path=str(JOB_PAYLOAD_FILE.parent),
            source={"secret": {"secretName": self._names.of(key)}},
            read_only=True,
        )
        pod = pod_spec(profile, "modelyard.backends.kubernetes.job_main", {"name": _CONTAINER}, {}, [payload])
        pod |= {"restartPolicy": "Never", "terminationGracePeriodSeconds": _GRACE_SECONDS}
        spec = {
            "backoffLimit": 0,  # the run retries, since it knows which errors are transient
            "ttlSecondsAfterFinished": _FINISHED_JOB_TTL_SECONDS,
            "template": {"metadata": {"labels": self._names.labels(key)}, "spec": pod},
        }
        return new_object("Job", self._names.metadata(key), spec=spec)

    def _poll(self, key: str, pods: Pods, log: LogReader) -> tuple[list[str], ModelyardError | None, bool]:
        """The new lines, the fault if there is one, and whether the worker has ended."""
        for pod in pods.current():
            # Read the log last, so that no line is missed, or read and then lost to an error.
            fault = pods.fault(pod)
            return log.new_lines(pod), fault, pods.phase(pod) in ("Succeeded", "Failed")
        if job := self._job(key):
            return [], TransientError(_POD_LOST) if _has_ended(job) else pods.stuck(job), False
        return [], None, True

    def _secret(self, payload: JobPayload, job: Object) -> Object:
        owner = {name: job[name] for name in ("apiVersion", "kind")}
        owner |= {name: job["metadata"][name] for name in ("name", "uid")}
        metadata = self._names.metadata(payload.key) | {"ownerReferences": [owner]}
        return new_object("Secret", metadata, stringData={JOB_PAYLOAD_FILE.name: payload.model_dump_json()})

    def _can_attach(self, job: Object, key: str) -> bool:
        """Whether the Job is still running, or succeeded after its run had died."""
        pods = self._pods(key)
        phases = set(map(pods.phase, pods.current()))
        return "Succeeded" in phases or not ("Failed" in phases or _has_ended(job))

    def _job(self, key: str) -> Object | None:
        return self._cluster.get("Job", self._names.of(key))

    def _pods(self, key: str) -> Pods:
        return Pods(self._cluster, self._profile, self._names.labels(key), _CONTAINER)

    def _storage(self, key: str) -> JobStorage:
        return JobStorage(shared_store(self._context), key)


def _has_ended(job: Object) -> bool:
    return bool(job["status"].get("failed") or job["status"].get("succeeded"))

"""Follows a Job's pods: their messages, their ends, and whatever keeps them from running."""

from collections import defaultdict
from functools import partial

from modelyard.backends.interfaces import without_result
from modelyard.backends.kubernetes.api import Cluster, Object
from modelyard.backends.kubernetes.pods import LogReader, Pods
from modelyard.backends.team import Team
from modelyard.core.errors import ModelyardError, TransientError
from modelyard.core.worker_protocol import PIPES_MESSAGE

_INDEX = "batch.kubernetes.io/job-completion-index"
_POD_LOST = "The worker's pod was deleted, as happens when its node is drained or taken back."


def size_of(job: Object) -> int:
    return int(job["spec"].get("completions", 1))


def rank_of(pod: Object) -> int:
    return int(pod["metadata"].get("annotations", {}).get(_INDEX, 0))


def has_ended(job: Object) -> bool:
    return bool(job["status"].get("failed") or job["status"].get("succeeded", 0) >= size_of(job))


class JobWatch:
    """`poll` asks the cluster, and may be repeated after an outage. The other methods say what it found."""

    def __init__(self, cluster: Cluster, name: str, pods: Pods, container: str) -> None:
        self._cluster, self._name, self._pods = cluster, name, pods
        self._logs: defaultdict[int, LogReader] = defaultdict(lambda: LogReader(cluster, container))
        self._size, self._team = 0, Team([])
        self._messages: list[str] = []
        self._fault: ModelyardError | None = None
        self._is_gone = False

    def poll(self) -> None:
        pods = {rank_of(pod): pod for pod in self._pods.current()}
        if not self._size:
            job = self._cluster.get("Job", self._name)
            self._size = size_of(job) if job else 1
            self._team = Team([f"pod {rank}" for rank in range(self._size)])
        for rank, pod in sorted(pods.items()):
            fault = self._pods.fault(pod)
            lines = self._logs[rank].new_lines(pod)  # read after the pod's state, so that no line is missed
            messages = (line for line in lines if line.startswith(PIPES_MESSAGE))
            self._messages += [line for line in messages if self._team.hear(rank, line)]
            if fault:
                return self._fail(fault, pods, [pod])
            if self._pods.phase(pod) in ("Succeeded", "Failed"):
                self._team.note_end(rank, partial(self._silent_end, pod))
                if self._pods.phase(pod) == "Succeeded" and rank == 0:
                    return None  # the result is in, whatever becomes of the other pods
        # Once a pod has failed, it is the cluster that deletes the rest, and that says nothing about the cause.
        if len(pods) < self._size and not self._team.has_failed:
            self._explain_missing(pods)
        return None

    def take_messages(self) -> list[str]:
        messages, self._messages = self._messages, []
        return messages

    def is_over(self) -> bool:
        """Whether the work has ended. Raises if a pod cannot run, or if one of several has failed."""
        if self._fault:
            raise self._fault
        return self._is_gone or self._team.is_over()

    def _explain_missing(self, pods: dict[int, Object]) -> None:
        job = self._cluster.get("Job", self._name)
        if job is None:
            self._is_gone = True
        elif has_ended(job) or self._logs.keys() - pods.keys():
            self._fail(TransientError(_POD_LOST), {}, [])
        elif fault := self._pods.stuck(job):
            self._fail(fault, pods, [])

    def _fail(self, fault: ModelyardError, pods: dict[int, Object], suspects: list[Object]) -> None:
        cause, placed = str(fault), sum("nodeName" in pod["spec"] for pod in pods.values())
        if self._size > 1 and suspects and "nodeName" in suspects[0]["spec"]:
            cause = f"On pod {rank_of(suspects[0])}: {cause}"
        elif self._size > 1 and not isinstance(fault, TransientError):
            cause = (
                f"training.nodes needs {self._size} pods at once, and the cluster placed {placed}. {cause}"
            )
        self._fault = type(fault)(f"{cause}\n{self._pods.report(suspects=suspects)}".strip())

    def _silent_end(self, pod: Object) -> str:
        return without_result(self._pods.last_lines(pod))

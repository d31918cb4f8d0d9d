"""The instructions that a pod receives, and the folder that it works in. It never opens the registry or settings."""

import os
import shutil
import signal
import socket
from pathlib import Path
from typing import Any, NoReturn

from modelyard.backends.interfaces import Deployment
from modelyard.core.disk import check_free_space
from modelyard.core.formats import Stored
from modelyard.core.worker_protocol import TaskKind
from modelyard.store.config import StoreSettings
from modelyard.store.sources.models import FolderReference

JOB_PAYLOAD_FILE = Path("/etc/modelyard/job.json")
# A pod of a Job with several has these: its index, which the cluster sets, its IP address, and the first pod's name.
INDEX_VARIABLE, ADDRESS_VARIABLE, FIRST_POD_VARIABLE = (
    "JOB_COMPLETION_INDEX",
    "MODELYARD_POD_IP",
    "MODELYARD_FIRST_POD",
)
RENDEZVOUS_PORT = 29500
ENDPOINT_PAYLOAD_VARIABLE = "MODELYARD_ENDPOINT"
ENDPOINT_PORT = 8080


class JobPayload(Stored):
    """A worker's task. It travels in a Secret that the Job owns."""

    key: str
    kind: TaskKind
    task: dict[str, Any]
    inputs: dict[str, FolderReference]
    disk_bytes: int
    """About how much the worker will write."""
    store: StoreSettings
    environment: dict[str, str]
    """Variables for Pipes and the Hub. Values that the pod already has take precedence."""


class EndpointPayload(Stored):
    """What an endpoint serves. It holds no secret, and travels in the manifest."""

    deployment: Deployment
    store: StoreSettings


class Workspace:
    """A pod's own folder, on a volume that other pods may share."""

    def __init__(self, scratch: str) -> None:
        self.path = Path(scratch, socket.gethostname())
        self.remove()  # a container that was restarted may have left files behind
        self.path.mkdir(parents=True)
        signal.signal(signal.SIGTERM, self.remove_and_exit)

    def check_free_space(self, needed_bytes: int) -> None:
        fix = "Give the profile a larger volume at its `scratch` path; then retry."
        check_free_space(self.path.parent, needed_bytes, fix)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def remove_and_exit(self, *_: object) -> NoReturn:
        self.remove()
        os._exit(128 + signal.SIGTERM)

"""What a pod is told, and the folder in which it works; a pod never opens the registry or the settings."""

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

# What a pod is told. It never opens the registry or the settings.


JOB_PAYLOAD_FILE = Path("/etc/modelyard/job.json")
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
    """Variables for Pipes and the Hub. The pod's own values come first."""


class EndpointPayload(Stored):
    """What an endpoint serves. It holds no secret, and travels in the manifest."""

    deployment: Deployment
    store: StoreSettings


# A pod's own folder, on a volume that other pods may share.


class Workspace:
    def __init__(self, scratch: str) -> None:
        self.path = Path(scratch, socket.gethostname())
        self.remove()  # what a restarted container left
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

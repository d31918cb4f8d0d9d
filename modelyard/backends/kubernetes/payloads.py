"""What a pod is told. It never opens the registry or the settings."""

from pathlib import Path
from typing import Any

from modelyard.backends.deployment import Deployment
from modelyard.core.formats import Stored
from modelyard.core.worker_protocol import TaskKind
from modelyard.sources.folders import FolderReference
from modelyard.store.config import StoreSettings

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

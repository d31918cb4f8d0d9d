"""What a pod is told. It never opens the registry or the settings."""

from pathlib import Path
from typing import Any

from modelyard.deployers.deployment import Deployment
from modelyard.formats import Stored
from modelyard.store.config import StoreSettings
from modelyard.store.folders import FolderReference
from modelyard.worker.protocol import TaskKind

JOB_BRIEF_FILE = Path("/etc/modelyard/job.json")
ENDPOINT_BRIEF_VARIABLE = "MODELYARD_ENDPOINT"
ENDPOINT_PORT = 8080


class JobBrief(Stored):
    """It travels in a Secret that the Job owns."""

    key: str
    kind: TaskKind
    task: dict[str, Any]
    inputs: dict[str, FolderReference]
    room_bytes: int
    store: StoreSettings
    environment: dict[str, str]
    """For Pipes and the Hub. What the pod has already stays."""


class EndpointBrief(Stored):
    """It holds no secret, and travels in the manifest."""

    deployment: Deployment
    store: StoreSettings

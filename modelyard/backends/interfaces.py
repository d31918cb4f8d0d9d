"""The interfaces of a back end: a `Compute` runs workers, and a `Deployer` runs endpoints."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol, cast

from modelyard.checkpoints.config import Programs
from modelyard.core.errors import TransientError
from modelyard.core.formats import Stored
from modelyard.core.home import Home
from modelyard.core.probing import ask
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.worker_protocol import TaskKind
from modelyard.serving.config import Bundle
from modelyard.store.config import StoreSettings
from modelyard.store.manifest import Manifest
from modelyard.store.sources.models import FolderReference, Folders
from modelyard.store.sources.remote import PinnedSource

Role = Literal["live", "shared", "profile", "baseline"]
"""An endpoint serves one model or a group, or is a temporary copy for the profiler or an evaluation's baseline."""


@dataclass(frozen=True)
class BackendContext:
    """All that a back end may know of the installation. A back end never opens the registry."""

    id: str
    """The installation's id, which identifies its jobs and endpoints on a shared node or cluster."""
    home: Home
    folders: Folders
    store_settings: StoreSettings
    """Where the store is, for a node or a pod that reaches it by itself."""


# Compute back ends.


@dataclass(frozen=True)
class WorkRequest:
    """What one worker is asked to do."""

    key: str
    """The key of the artifact that the worker builds."""
    kind: TaskKind
    task: dict[str, Any]
    inputs: Mapping[str, FolderReference]
    """The folders that the back end brings to the worker, by name."""
    disk_bytes: int = 0
    """About how much the worker will write."""
    gpus: int | None = None
    """How many GPUs the worker needs, if the task specifies that."""
    longest: int | None = None
    """The length in tokens of the longest training row, if it is known."""
    conversion_follows: bool = False
    """Whether this process will ask for a conversion next, so that a back end may start its worker early."""
    nodes: int = 1
    """How many machines work on the task together. Each runs a worker, with the inputs and the GPUs above."""


class UnreachableError(TransientError):
    """The back end cannot be reached at the moment. Its work may still be running, so the next try attaches to it."""


class Compute(Protocol):
    def start(
        self, request: WorkRequest, environment: Mapping[str, str], reporter: Reporter = SILENT
    ) -> None:
        """Start this key's worker, unless it runs already. A new worker finds the last one's resume folder."""

    def attach(self, key: str) -> Iterator[str | None]:
        """Yield all of the worker's messages until it ends. While waiting, yield None several times a second.

        With several nodes these are the first worker's messages, and a failure of any worker is raised.
        """

    def diagnostics(self, key: str) -> str:
        """The last lines that the worker printed."""

    def publish(
        self, key: str, summary: dict[str, Any], reporter: Reporter = SILENT, stored_as: str | None = None
    ) -> Manifest:
        """Put the finished worker's output in the store, under its own key or else under `stored_as`."""

    def stop(self, key: str) -> None:
        """Ask a worker that is at work to end soon, and keep what it has made. A new worker is not asked."""

    def cancel(self, key: str) -> None:
        """End the worker and its descendants at once, if they run. The resume folder stays."""

    def discard(self, key: str) -> None:
        """Cancel the worker, and delete all that is kept for this key."""

    def all_keys(self) -> list[str]:
        """The keys for which anything is kept here."""

    def detached_keys(self) -> list[str]:
        """The keys whose workers would run on for ever if their run died. The reconciler cancels those."""


def without_result(last_lines: str) -> str:
    """The message for a worker that ended without reporting an outcome."""
    return (
        "The worker ended without a result; it may have been killed for lack of memory. "
        f"Its last lines:\n{last_lines or '(none)'}"
    )


def hub_credentials(inputs: Iterable[FolderReference]) -> dict[str, str]:
    """The environment variables that another machine needs to download the inputs that are on the Hub.

    They may include a token, so keep them off command lines and disks.
    """
    if not any(isinstance(each, PinnedSource) and not each.address.startswith("s3://") for each in inputs):
        return {}
    from huggingface_hub import constants, get_token

    token = get_token()  # HF_TOKEN, or else what `hf auth login` stored
    return {"HF_ENDPOINT": constants.ENDPOINT} | ({"HF_TOKEN": token} if token else {})


# Serving back ends.


class Deployment(Stored):
    """All that a deployer needs to start an endpoint."""

    bundle: Bundle
    """What the endpoint serves. The bundle's paths are the names in `folders`."""
    folders: dict[str, Manifest]
    """The artifacts to put beside the bundle, by name."""


@dataclass(frozen=True)
class Label:
    """Identifies one endpoint within a home. A `shared` endpoint is named after its base, not after a submission."""

    submission: str
    attempt: int
    role: Role = "live"

    @property
    def is_throwaway(self) -> bool:
        return self.role not in ("live", "shared")

    def __str__(self) -> str:
        return f"{self.submission}.{self.attempt}.{self.role}"

    @classmethod
    def parse(cls, text: str) -> "Label":
        submission, attempt, role = text.rsplit(".", 2)
        return cls(submission, int(attempt), cast(Role, role))


def lease_of(label: Label) -> str:
    """The lease that is held to start or stop this endpoint, and while a throwaway copy is in use."""
    return f"endpoint:{label}"


def answers_as(url: str, label: Label) -> bool:
    """Whether the endpoint at this URL is healthy, and serves the label's submission and attempt."""
    health = ask(f"{url}/health") or {}
    return (health.get("model"), health.get("attempt")) == (label.submission, label.attempt)


class Deployer(Protocol):
    def start(self, label: Label, deployment: Deployment, ready_seconds: float, reporter: Reporter) -> str:
        """Start or reuse the endpoint, and return its URL once it answers. A failure undoes this call.

        A shared endpoint that is already running takes the new members at the same URL, without failing any request
        to its other members.
        """

    def probe(self, label: Label) -> str | None:
        """The endpoint's URL, if it answers as the label's submission and attempt."""

    def is_running(self, label: Label) -> bool:
        """Whether the endpoint runs, even if it does not answer."""

    def stop(self, label: Label) -> None:
        """Drain and remove the endpoint. It is not an error if the endpoint is already gone."""

    def check(self) -> None:
        """Raise an error if no endpoint could start on this back end."""

    def review(self, programs: Programs) -> list[str]:
        """Warnings about engines that cannot use the GPUs here. Raises if a named program is missing."""

    def labels(self) -> list[Label]:
        """The labels of all this installation's endpoints here, running or not."""

    def render(self, label: Label, deployment: Deployment) -> list[dict[str, Any]]:
        """The Kubernetes objects that `start` would make, if it makes any. They hold no secret."""

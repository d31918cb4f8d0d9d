"""What the registry's rows look like to the rest of the code."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

Until = Literal["adapter", "endpoint"]
Launcher = Literal["sensor", "command"]
Source = Literal["people", "model"]
"""Who labelled a vote. The two are never mixed in one rating or one test."""
Alarm = Literal["health", "lost_records", "takeover"]
"""What an alarm is about: requests that keep failing or lagging, records that the gateway could not write, or a
takeover that no longer fits its traffic."""
Move = Literal[
    "promote", "rollback", "remove", "canary", "undo canary", "shadow", "end shadow", "widen", "end fallback"
]


class Status(StrEnum):
    PENDING = "pending"
    TRAINED = "trained"
    DEPLOYED = "deployed"
    INACTIVE = "inactive"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TORNDOWN = "torndown"


SERVING = (Status.DEPLOYED, Status.INACTIVE)
"""The statuses in which an endpoint should run."""
DELETED = "deleted"
"""The status of the empty row that a deleted submission leaves, so that its id is never given again."""


def blocking(awaiting: list[str]) -> str:
    """Name the awaited stages that stop a model from answering any request, or return an empty string.

    Every stage but the evaluation does so, since a person may want to try a model that failed it, by its id.
    """
    return " and ".join(name.replace("_", " ") for name in awaiting if name != "evaluation")


@dataclass(frozen=True)
class Submission:
    id: str
    name: str
    version: int
    arena: str | None
    document: dict[str, Any]
    """The spec with every default filled in, so that a later release's defaults cannot change it."""
    sources: dict[str, Any]
    """For each address in the spec, the key of its copy in the store, or the revision it is pinned to."""
    request_key: str | None
    """An idempotency key: submitting with the same one again returns the same submission."""
    sweep: str | None
    until: Until
    status: Status
    reason: str
    exit_code: int
    attempt: int
    pinned: bool
    awaiting: list[str]
    """The stages that must pass before it gets traffic."""
    url: str | None
    asleep: bool
    """Its endpoint was stopped for being idle, and starts again on the next request."""
    serving: str | None
    """The serving profile that this attempt was started on, whatever the default has since become."""
    launcher: Launcher
    run_id: str | None
    """The Dagster run that has claimed this attempt."""
    progress: dict[str, Any] | None
    created_at: float
    changed_at: float
    """When it entered its status."""
    alarm: Alarm | None
    """The active alarm, if there is one. `reason` explains it."""
    interrupted: bool
    """Ctrl-C cancelled it, so its sweep deploys nothing."""

    @property
    def has_endpoint(self) -> bool:
        """Whether it is served by a process of its own. A model without weights runs in the process that calls it."""
        return not any(map(self.document.get, ("external", "blend", "function")))

    @property
    def takes_traffic(self) -> bool:
        return self.status is Status.DEPLOYED and not self.awaiting

    @property
    def may_answer(self) -> bool:
        """Whether a request that names it is answered."""
        return self.status in SERVING and not blocking(self.awaiting)


@dataclass(frozen=True)
class Transition:
    """A change of status, or the start or end of an alarm, which leaves the status as it is."""

    id: int
    submission: str
    attempt: int
    status: Status
    actor: str
    reason: str
    at: float
    alarm: Alarm | None

    @property
    def is_alarm(self) -> bool:
        return self.alarm is not None


@dataclass(frozen=True)
class StageRecord:
    """What one asset last produced for one submission."""

    submission: str
    name: str
    attempt: int
    key: str | None
    """The artifact, or None where the spec gave this stage nothing to do."""
    seconds: float
    cached: bool
    summary: dict[str, Any]
    at: float


@dataclass(frozen=True)
class LogLine:
    id: int
    submission: str
    stage: str
    level: str
    message: str
    at: float


@dataclass(frozen=True)
class Alias:
    name: str
    current: str
    previous: str | None
    """The version that a rollback returns to."""
    warm_until: float | None
    """The time until which no sensor may retire `previous`, or None once it has passed."""
    canary: str | None
    canary_percent: float
    changed_at: float
    shadow: str | None = None
    """The version that gets a copy of each request, and whose replies reach no client."""
    fallback: str | None = None
    """The version that a shadow took over from. It answers when `current` fails or gives an invalid reply."""
    rejected: str | None = None
    """The version that was rolled back, if the alias's last change was a rollback."""


@dataclass(frozen=True)
class Successor:
    """The terms of a version's latest trial as a shadow, and what it has earned."""

    id: str
    since: float
    min_agreement: float | None = None
    """None for a shadow that is only watched, and never takes over by itself."""
    cascade: bool = False
    audit: float = 0
    compared: int = 0
    """How many of its comparisons have been reviewed."""
    threshold: float | None = None
    """The confidence from which it answers, if it took over as a cascade."""
    contexts: list[str] | None = None
    """Hashes of the system prompts and tools that a cascade was proven on. None if they vary with each request."""
    measured_at: float | None = None
    """When its accuracy was last measured."""


@dataclass(frozen=True)
class Promotion:
    id: int
    name: str
    submission: str
    action: Move
    actor: str
    reason: str
    at: float


@dataclass(frozen=True)
class Upload:
    id: str
    filename: str
    size_bytes: int
    layout: str
    rows: int
    actor: str
    at: float

    @property
    def address(self) -> str:
        """What a spec gives as its `dataset`."""
        return f"upload://{self.id}"

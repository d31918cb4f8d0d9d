"""What a Dagster run sends to its worker process, and what the worker sends back."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from modelyard.core.errors import InputError, ModelyardError, TransientError, is_transient
from modelyard.core.formats import Stored
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.schema import Section

PIPES_MESSAGE = '{"__dagster_pipes_version"'
"""How each of a worker's messages begins."""
TaskKind = Literal["train", "convert", "measure"]
_Fault = Literal["input", "work", "transient"]
ERRORS: dict[_Fault, type[ModelyardError]] = {
    "input": InputError,
    "work": ModelyardError,
    "transient": TransientError,
}

# With `training.nodes`, the same task starts on every machine, and these variables give each worker its place.
NODE_RANK_VARIABLE = "MODELYARD_NODE_RANK"
"""The machine's number, from 0. Only the first reports, keeps checkpoints and writes the result."""
RENDEZVOUS_VARIABLE = "MODELYARD_RENDEZVOUS"
"""The `host:port` at which the others reach the first machine."""
NODE_ADDRESS_VARIABLE = "MODELYARD_NODE_ADDRESS"
"""The only address that this machine's processes may listen on."""


@dataclass(frozen=True)
class Job:
    """Everything that a worker's task may touch. A task never opens the registry or the settings."""

    inputs: Mapping[str, Path]
    """Read-only folders, by name."""
    output: Path
    """An empty folder. Its contents when the task returns become the artifact."""
    resume: Path
    """Kept between tries of the same work, and deleted once that succeeds."""
    reporter: Reporter = SILENT
    stop_request: Path | None = None
    """A file that appears if the task should end now, and keep what it has made so far."""

    @property
    def is_asked_to_stop(self) -> bool:
        return self.stop_request is not None and self.stop_request.exists()


def fault_of(error: Exception) -> _Fault:
    return "input" if isinstance(error, InputError) else "transient" if is_transient(error) else "work"


class Assignment(Stored):
    """A worker's task and its local folders. The worker's one argument is a file that holds this."""

    kind: TaskKind
    task: dict[str, Any]
    inputs: dict[str, str]
    output: str
    resume: str
    stop_request: str | None = None
    disk_bytes: int = 0
    """The worker refuses to start with less free space than this."""
    parent_pid: int | None = None
    """The worker ends when this process does."""
    abandon_seconds: float | None = None
    """The worker ends if its watcher stops touching the assignment's file for this long."""


class Progress(Section):
    activity: str
    done: int
    total: int | None
    figures: dict[str, float]


class Outcome(Section):
    summary: dict[str, Any] | None = None
    fault: _Fault | None = None
    message: str = ""

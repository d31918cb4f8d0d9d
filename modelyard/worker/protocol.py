"""What passes between a run and its worker."""

from typing import Any, Literal

from modelyard.formats import Stored
from modelyard.schema import Section

TaskKind = Literal["train", "convert", "measure"]


class Assignment(Stored):
    """The worker's one argument is a file that holds this. Its folders are local to the worker."""

    kind: TaskKind
    task: dict[str, Any]
    inputs: dict[str, str]
    output: str
    resume: str
    room_bytes: int = 0
    """The worker refuses to start with less free space than this."""
    parent_pid: int | None = None
    """The worker ends when this process does."""


class Progress(Section):
    activity: str
    done: int
    total: int | None
    figures: dict[str, float]


class Outcome(Section):
    summary: dict[str, Any] | None = None
    fault: Literal["input", "work", "transient"] | None = None
    message: str = ""

"""A controller compares the actual state with the desired state, and lists the changes that are due."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from modelyard.core.errors import ConflictError
from modelyard.core.redaction import describe
from modelyard.core.reporting import Reporter
from modelyard.installation.yard import Yard


@dataclass(frozen=True)
class Change:
    description: str
    apply: Callable[[], object] | None
    """None for a dry run, which is only reported."""


Controller = Callable[[Yard], Iterable[Change]]
"""A controller applies nothing itself, so a sensor can ask it whether a run is needed."""


def apply_all(changes: Iterable[Change], reporter: Reporter) -> list[Exception]:
    """Apply each change, and return the failures. A change that fails does not stop the others."""
    failures = []
    for change in changes:
        reporter.info(change.description)
        try:
            if change.apply:
                change.apply()
        except ConflictError as error:  # someone else got there first, and their decision stands
            reporter.info(f"Not done: {error}")
        except Exception as error:
            reporter.warn(f"Failed: {describe(error)}")
            failures.append(error)
    return failures

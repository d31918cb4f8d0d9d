"""One thing that is due."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from modelyard.errors import ConflictError
from modelyard.redaction import describe
from modelyard.reporting import Reporter
from modelyard.yard import Yard


@dataclass(frozen=True)
class Chore:
    description: str
    do: Callable[[], object] | None
    """None for a dry run, which is only reported."""


Finder = Callable[[Yard], Iterable[Chore]]


def do_all(chores: Iterable[Chore], reporter: Reporter) -> list[Exception]:
    """One that fails holds up no other. Returns the failures."""
    failures = []
    for chore in chores:
        reporter.info(chore.description)
        try:
            if chore.do:
                chore.do()
        except ConflictError as error:  # someone else got there first, and their decision stands
            reporter.info(f"Not done: {error}")
        except Exception as error:
            reporter.warn(f"Failed: {describe(error)}")
            failures.append(error)
    return failures

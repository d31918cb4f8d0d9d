"""How long work tells its user what it is doing, wherever that user is watching."""


class Reporter:
    """Ignores everything; the terminal, the run log and Pipes each have a subclass.

    A subclass may raise CancelledError from any method, so report often and do not catch it.
    """

    def info(self, message: str) -> None:
        """Something worth a line in the log."""

    def warn(self, message: str) -> None:
        """Something the user should look at, which does not stop the work."""

    def progress(self, activity: str, done: int, total: int | None, **figures: float) -> None:
        """`done` of `total` units. Only a change in `activity` or `done` counts as a sign of life."""


SILENT = Reporter()

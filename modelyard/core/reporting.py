"""Reports the logs and progress of long-running work, and repeats a task in the background while it runs."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from modelyard.core.errors import TransientError


class Reporter:
    """Receives a task's log lines and progress. This one ignores them; a subclass shows them somewhere.

    A subclass may raise CancelledError from any method, so report often and do not catch it.
    """

    def info(self, message: str) -> None:
        """Log a line."""

    def warn(self, message: str) -> None:
        """Log something that the user should look at, but that does not stop the work."""

    def progress(self, activity: str, done: int, total: int | None, **figures: float) -> None:
        """Report `done` of `total` units. Only a change in `activity` or `done` counts as a sign of life."""

    def pulse(self) -> None:
        """Give the reporter a chance to cancel the work when there is nothing to report."""


SILENT = Reporter()
_SECONDS_BETWEEN_LINES = 10
_TOO_MANY_TO_READ = 1_000_000  # such as the bytes of a download, which are shown as a percentage


class LineReporter(Reporter):
    """Writes everything as lines, for a log or a pipe. Progress gets one as it starts and ends, and few between."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._last_line, self._last_activity, self._last_time = "", "", 0.0

    def info(self, message: str) -> None:
        self._write(message)

    def warn(self, message: str) -> None:
        self._write(f"warning: {message}")

    def progress(self, activity: str, done: int, total: int | None, **figures: float) -> None:
        line, now = progress_text(activity, done, total, figures), time.monotonic()
        is_due = (
            activity != self._last_activity or done == total or now > self._last_time + _SECONDS_BETWEEN_LINES
        )
        if is_due and line != self._last_line:
            self._last_line, self._last_activity, self._last_time = line, activity, now
            self._write(line)


def progress_text(activity: str, done: int, total: int | None, figures: Mapping[str, float]) -> str:
    count = f" {done:,}/{total:,}" if total else f" {done:,}" if done else ""
    if total and total >= _TOO_MANY_TO_READ:
        count = f" {100 * done // total}%"
    return ", ".join([activity + count, *([figures_text(figures)] if figures else [])])


def figures_text(figures: Mapping[str, float]) -> str:
    return ", ".join(_figure_text(name, value) for name, value in figures.items())


def _figure_text(name: str, value: float) -> str:
    if name == "seconds_left":
        hours, minutes = divmod(round(value / 60), 60)
        time = f"{hours} h {minutes} min" if hours else f"{minutes} min" if value >= 90 else f"{value:.0f} s"
        return f"{time} left"
    if name == "tokens_per_second":
        return f"{value:,.0f} tokens/s"
    return f"{name.replace('_', ' ')} {value:.4g}"


@contextmanager
def every(seconds: float, work: Callable[[], object]) -> Iterator[None]:
    """Call `work` in a background thread at this interval, for as long as the block runs."""
    finished = threading.Event()

    def repeat() -> None:
        while not finished.wait(seconds):
            with suppress(TransientError):  # the next round is the retry
                work()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()

"""Works with several nodes at once, so that a slow or silent one holds up none of the others."""

import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from typing import TypeVar

from modelyard.backends.ssh.node import SILENCE, Message, Messages
from modelyard.core.errors import CancelledError
from modelyard.core.reporting import Reporter

_ResultT = TypeVar("_ResultT")
_TICK_SECONDS = 0.2
_TURN_SECONDS = 0.5


def interleave(operations: Sequence[Messages]) -> Generator[tuple[int, Message], None, None]:
    """Yield the messages of all the operations, each with its operation's index, until all have ended.

    They take turns, since a node ends an operation whose caller has stopped listening.
    """
    with ExitStack() as connections:
        running = {index: connections.enter_context(closing(each)) for index, each in enumerate(operations)}
        while running:
            for index, messages in list(running.items()):
                deadline = time.monotonic() + _TURN_SECONDS
                for message in messages:
                    yield index, message
                    if message == SILENCE or time.monotonic() > deadline:
                        break
                else:
                    del running[index]


def run_together(calls: Sequence[Callable[[Reporter], _ResultT]], reporter: Reporter) -> list[_ResultT]:
    """Make the calls at the same time, and show the progress of the first that is unfinished.

    If one fails, or the reporter cancels the work, the others are interrupted.
    """
    is_over = threading.Event()
    reporters = [_ThreadReporter(reporter, is_over) for _ in calls]
    with ThreadPoolExecutor(len(calls)) as pool:
        try:
            running = {pool.submit(call, own): own for call, own in zip(calls, reporters, strict=True)}
            futures = list(running)
            while running:
                if latest := next(iter(running.values())).latest:
                    reporter.progress(*latest)
                reporter.pulse()
                for future in wait(running, _TICK_SECONDS, FIRST_EXCEPTION).done:
                    future.result()
                    del running[future]
            return [future.result() for future in futures]
        finally:
            is_over.set()


class _ThreadReporter(Reporter):
    def __init__(self, reporter: Reporter, is_over: threading.Event) -> None:
        self._reporter, self._is_over = reporter, is_over
        self.latest: tuple[str, int, int | None] | None = None

    def info(self, message: str) -> None:
        self._reporter.info(message)

    def warn(self, message: str) -> None:
        self._reporter.warn(message)

    def progress(self, activity: str, done: int, total: int | None, **figures: float) -> None:
        self.latest = activity, done, total
        self.pulse()

    def pulse(self) -> None:
        if self._is_over.is_set():
            raise CancelledError

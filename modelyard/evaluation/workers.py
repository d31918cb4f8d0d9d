"""Runs requests concurrently, while the calling thread stays free to report progress and to be cancelled."""

import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from modelyard.core.reporting import Reporter

ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

_PROGRESS_SECONDS = 0.5


def run_each(
    work: Callable[[ItemT], ResultT],
    items: Sequence[ItemT],
    workers: int,
    reporter: Reporter,
    activity: str,
    deadline: float = float("inf"),
) -> Iterator[tuple[int, ResultT]]:
    """Yield each item's index and result as it finishes. Raise TimeoutError at `deadline`, a monotonic time.

    Once the caller stops iterating, no more work starts. Work in flight is abandoned, and does not delay the
    process's exit.
    """
    waiting = iter(enumerate(items))
    finished: queue.SimpleQueue[tuple[int, ResultT] | Exception] = queue.SimpleQueue()
    stopped, lock = threading.Event(), threading.Lock()

    def take() -> tuple[int, ItemT] | None:
        with lock:
            return None if stopped.is_set() else next(waiting, None)

    def serve() -> None:
        while taken := take():
            try:
                finished.put((taken[0], work(taken[1])))
            except Exception as error:
                stopped.set()
                finished.put(error)

    try:
        for _ in range(min(workers, len(items))):
            threading.Thread(target=serve, daemon=True).start()
        done = 0
        while done < len(items):
            reporter.progress(activity, done, len(items))
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            try:
                outcome = finished.get(timeout=min(left, _PROGRESS_SECONDS))
            except queue.Empty:
                continue
            if isinstance(outcome, Exception):
                raise outcome
            done += 1
            yield outcome
        reporter.progress(activity, done, len(items))
    finally:
        stopped.set()

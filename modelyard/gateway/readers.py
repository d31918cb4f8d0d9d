"""Reads specs and uploads in worker processes.

A thread would compete with every chat for the GIL, and a parser that crashed would take the gateway down.
"""

import asyncio
import multiprocessing
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple, cast

from modelyard.core.errors import TransientError
from modelyard.core.home import Home
from modelyard.core.supervisor import end_after
from modelyard.installation.settings import Settings
from modelyard.installation.yard import Yard
from modelyard.serving.api_errors import ApiError, as_api_error

Ts = TypeVarTuple("Ts")
T = TypeVar("T")
_WORKERS = 3


class Readers:
    """A few processes, each started when it is first needed. They end with the gateway, even if that is killed."""

    def __init__(self, yard: Yard) -> None:
        self._yard = yard
        self._pool: ProcessPoolExecutor | None = None

    async def run(self, work: Callable[[Yard, *Ts], T], *args: *Ts) -> T:
        """Call `work` in a worker, with that worker's own Yard. Its errors are raised here as ApiError."""
        if self._pool is None:
            lifeline, self._lifeline = multiprocessing.Pipe(duplex=False)
            self._pool = ProcessPoolExecutor(
                _WORKERS, multiprocessing.get_context("spawn"), _begin, (lifeline,)
            )
        pool, yard = self._pool, self._yard
        try:
            result, refusal = await asyncio.wrap_future(
                pool.submit(_call, yard.home.root, yard.settings, work, args)
            )
        except BrokenProcessPool:
            if pool is self._pool:
                self.close()
            raise TransientError(
                "The process that read this request died, perhaps for lack of memory."
            ) from None
        if refusal:
            raise ApiError(**refusal)
        return cast(T, result)

    def close(self) -> None:
        if self._pool:
            self._lifeline.close()
            self._pool.shutdown(cancel_futures=True)
            self._pool = None


def _begin(lifeline: Connection) -> None:
    # Ctrl-C reaches the whole process group. Workers ignore it, so that the gateway can finish its open requests.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    end_after(lambda: lifeline.poll(None))


def _call(
    root: Path, settings: Settings, work: Callable[..., object], args: tuple[object, ...]
) -> tuple[object, dict[str, Any] | None]:
    try:
        yard = Yard(Home(root))
        yard.settings = settings  # the gateway's last valid settings, in case the file now has a mistake
        with closing(yard.database):
            return work(yard, *args), None
    except Exception as error:  # an exception may not survive pickling, so its fields are sent
        refusal = as_api_error(error)
        return None, {
            "status": refusal.status,
            "message": str(refusal),
            "param": refusal.param,
            "code": refusal.code,
        }

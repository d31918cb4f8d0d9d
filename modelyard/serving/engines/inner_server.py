"""An engine's own HTTP server as a child process on a private socket, watched for hangs."""

import asyncio
import json
import os
import shutil
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import psutil

from modelyard.core.errors import InputError, ModelyardError, TransientError
from modelyard.core.hardware import sharing_cores
from modelyard.core.supervisor import kill_group, private_socket
from modelyard.serving.engines.interface import EngineHealth

if TYPE_CHECKING:
    import aiohttp

_TICK_SECONDS = 1
_STALLED_SECONDS = 10
_WORK_SECONDS = 0.05  # of CPU time: more than the threads of a deadlocked server use in a minute

_STOP_SECONDS = 15


class Watchdog:
    """Distinguishes an engine that hangs from one that is only slow.

    A busy engine must send something or use the CPU, which counts because a long prompt can take minutes to read. An
    idle one must answer `ping`. Silence is counted in ticks and not by the clock, so time that the machine spends
    asleep does not count.
    """

    def __init__(self, pid: int, ping: Callable[[], Awaitable[bool]]) -> None:
        self._pid = pid
        self._ping = ping
        self._cpu_seconds = 0.0
        self.awaited = 0
        """How many requests wait for the engine, as opposed to waiting for their client to read."""
        self.silent_seconds = 0.0

    @property
    def stalled(self) -> bool:
        with suppress(psutil.Error):
            if psutil.Process(self._pid).status() == psutil.STATUS_STOPPED:
                return True
        return self.silent_seconds >= _STALLED_SECONDS

    async def silent_for(self, seconds: float) -> None:
        """Returns once the engine has shown no sign of life for that long."""
        while self.silent_seconds < seconds:
            tick = asyncio.create_task(asyncio.sleep(_TICK_SECONDS))
            alive = await (asyncio.to_thread(self._has_used_cpu) if self.awaited else self._answers())
            self.silent_seconds = 0 if alive else self.silent_seconds + _TICK_SECONDS
            await tick

    async def _answers(self) -> bool:
        with suppress(TimeoutError):
            return await asyncio.wait_for(self._ping(), _TICK_SECONDS)
        return False

    def _has_used_cpu(self) -> bool:
        with suppress(psutil.Error):
            engine = psutil.Process(self._pid)
            used = sum(sum(each.cpu_times()[:2]) for each in (engine, *engine.children(recursive=True)))
            if abs(used - self._cpu_seconds) >= _WORK_SECONDS:
                self._cpu_seconds = used
                return True
        return False


class InnerServer:
    """An engine's own HTTP server as a child process, on a Unix socket that only this user can open."""

    def __init__(self, name: str, stall_seconds: float) -> None:
        self._name = name
        self._stall_seconds = stall_seconds
        self._watchdog: Watchdog | None = None
        self._watching: asyncio.Task[None] | None = None
        self._hung = False
        self.socket = private_socket()
        self._orphan_killer: asyncio.Task[None] | None = None
        self._process: asyncio.subprocess.Process | None = None
        self._session: aiohttp.ClientSession | None = None

    async def start(self, command: Sequence[str]) -> None:
        """Runs a command that serves on `socket`, and that ends when its standard input closes."""
        # The child gets its own process group, so that a signal to ours leaves it running while requests drain.
        self._process = await asyncio.create_subprocess_exec(
            *command, stdin=asyncio.subprocess.PIPE, process_group=0, env=os.environ | sharing_cores()
        )
        self._orphan_killer = asyncio.create_task(_kill_orphans(self._process))
        import aiohttp  # imported here so that the time overlaps with loading the model

        self._session = aiohttp.ClientSession(
            "http://localhost",
            connector=aiohttp.UnixConnector(str(self.socket), force_close=True, limit=0),
            timeout=aiohttp.ClientTimeout(),
        )
        while self._process.returncode is None:
            if await self._answers():
                self._watchdog = Watchdog(self._process.pid, self._answers)
                self._watching = asyncio.create_task(self._kill_if_hung(self._watchdog))
                return
            await asyncio.sleep(0.02)
        raise ModelyardError(
            f"{await self.died()} It was loading the model; its reason is in the lines above."
        )

    def health(self) -> EngineHealth:
        assert self._watchdog is not None
        return EngineHealth(self._watchdog.stalled, self._watchdog.silent_seconds)

    async def events(self, route: str, body: Mapping[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """The server-sent events of one request. Closing this disconnects, which stops the engine's work."""
        import aiohttp

        from modelyard.serving.client import sent_events

        assert self._session is not None
        assert self._watchdog is not None
        watchdog = self._watchdog
        watchdog.awaited += 1
        try:
            async with self._session.post(route, json=body) as response:
                if not response.ok:
                    raise self._failure(response.status, await response.text(errors="replace"))
                async for data in sent_events(response.content.iter_any()):
                    if data == b"[DONE]":
                        continue
                    event = json.loads(data.decode(errors="replace"))
                    if "error" in event:
                        raise self._failure(500, json.dumps(event))
                    watchdog.silent_seconds = 0
                    watchdog.awaited -= 1
                    try:
                        yield event
                    finally:
                        watchdog.awaited += 1
        except aiohttp.ClientError as error:
            if isinstance(error, aiohttp.ClientConnectorError):
                self._close_stdin()  # an engine that cannot be reached is as good as dead
            raise TransientError(f"The {self._name} engine stopped answering. Try again.") from error
        finally:
            watchdog.awaited -= 1

    async def get(self, route: str) -> dict[str, Any]:
        assert self._session is not None
        async with self._session.get(route, raise_for_status=True) as response:
            return dict(await response.json())

    async def tell(self, route: str, body: Mapping[str, Any]) -> None:
        """Send a request whose answer only says whether it worked."""
        async for _ in self.events(route, body):
            pass

    async def died(self) -> str:
        assert self._process is not None
        code = await self._process.wait()
        if self._hung:
            return f"The {self._name} engine showed no sign of life for {self._stall_seconds:g} s, and was killed."
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        return f"The {self._name} engine {how}."

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
            if self.health().stalled:
                self._kill()
        if self._session:
            await self._session.close()
        if self._process:
            self._close_stdin()
            try:
                await asyncio.wait_for(self._process.wait(), _STOP_SECONDS)
            except TimeoutError:
                self._kill()
        if self._orphan_killer:
            await self._orphan_killer
        shutil.rmtree(self.socket.parent, ignore_errors=True)

    async def _answers(self) -> bool:
        import aiohttp

        assert self._session is not None
        with suppress(aiohttp.ClientError):
            async with self._session.get("/health") as response:
                return response.ok
        return False

    async def _kill_if_hung(self, watchdog: Watchdog) -> None:
        await watchdog.silent_for(self._stall_seconds)
        self._hung = self._kill()

    def _kill(self) -> bool:
        """Kills the child and any workers of its own. False if it has ended already."""
        if self._process is None or self._process.returncode is not None:
            return False
        kill_group(self._process.pid)
        return True

    def _close_stdin(self) -> None:
        """Tells the child to end."""
        if self._process and self._process.stdin:
            self._process.stdin.close()

    def _failure(self, status: int, body: str) -> ModelyardError:
        with suppress(ValueError, KeyError, TypeError):
            body = json.loads(body)["error"]["message"]
        kind = InputError if status == 400 else TransientError
        return kind(f"The {self._name} engine refused the request: {body[:500]}")


async def _kill_orphans(leader: asyncio.subprocess.Process) -> None:
    """Kills any workers that outlive the engine's main process, since they would hold its memory for ever."""
    await leader.wait()
    kill_group(leader.pid)

"""Processes that outlive their starter, report their address or their failure, and are found again through a small
file.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from modelyard.core.errors import DamagedError, InputError, ModelyardError
from modelyard.core.formats import Stored, write_atomically
from modelyard.core.redaction import describe, redact

# Processes that outlive their starter, and are found again through a small file.


_MARK_VARIABLE = "MODELYARD_PROCESS"


def python_module(module: str, *arguments: object) -> list[str]:
    """The command that runs a module. With -P, no package in the user's folder can shadow ours."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def last_lines(log: Path, count: int = 8) -> str:
    with suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 8192))
        return redact("\n".join(file.read().decode(errors="replace").strip().splitlines()[-count:]))
    return ""


class Process(Stored):
    """A process that we started. Its pid alone is never trusted: after a restart that may belong to anyone."""

    pid: int
    started_at: float
    mark: str
    """A random value in the environment of the process, and of descendants that are no `Process` themselves."""

    @classmethod
    def start(
        cls,
        command: Sequence[str],
        record: Path,
        log: Path,
        *,
        output: Path | None = None,
        environment: Mapping[str, str] | None = None,
        descriptors: Sequence[int] = (),
    ) -> "Process":
        """Start a command in a session of its own, so that the starter's Ctrl-C does not reach it."""
        mark = uuid.uuid4().hex
        with log.open("ab") as errors, (output or log).open("ab") as results:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=results,
                stderr=errors,
                cwd=record.parent,
                env={**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {}), _MARK_VARIABLE: mark},
                start_new_session=True,
                pass_fds=descriptors,
            )
        process = cls(pid=child.pid, started_at=psutil.Process(child.pid).create_time(), mark=mark)
        try:
            process.write(record)
        except BaseException:
            child.kill()  # nobody could find it again
            raise
        finally:
            _reap_later(child)
        return process

    @classmethod
    def recorded_in(cls, record: Path) -> "Process | None":
        """The process that a record names, or None if there is no record or it is a copy of another home's."""
        try:
            process = cls.read(record)
        except (FileNotFoundError, NotADirectoryError, DamagedError):
            return None
        # A process works in the folder of its own record, and follows that folder when it is moved.
        with suppress(psutil.Error, OSError, DamagedError):
            its_own = Path(psutil.Process(process.pid).cwd(), record.name)
            if not its_own.parent.samefile(record.parent) and cls.read(its_own) == process:
                return None
        return process

    def is_running(self) -> bool:
        try:
            process = psutil.Process(self.pid)
            # Setting the clock shifts start times, and the environment is unreadable during exec.
            is_ours = abs(process.create_time() - self.started_at) < 1 or self._marks(process)
            return is_ours and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def stop(self, grace_seconds: float) -> None:
        """Send SIGTERM, and after the grace period kill what is left of the process and its descendants."""
        if self.is_running():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)
            self._wait(grace_seconds)
        if self.is_running():
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if self._marks(process) and process.pid != os.getpid():
                    process.kill()
        self._wait(5)

    def _marks(self, process: psutil.Process) -> bool:
        return process.environ().get(_MARK_VARIABLE) == self.mark

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.is_running() and time.monotonic() < deadline:
            time.sleep(0.02)


def _reap_later(child: subprocess.Popen[bytes]) -> None:
    threading.Thread(target=child.wait, daemon=True).start()


# How a server of ours, the gateway or an endpoint, reports its address or its failure to whoever started it.


def run_server(serve: Callable[[], object]) -> int:
    """Run `serve`, and return the exit code. An error becomes the log's last line, which the starter shows."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("modelyard").setLevel(logging.INFO)
    try:
        serve()
    except ModelyardError as error:
        print(" ".join(describe(error).splitlines()), file=sys.stderr)
        return error.exit_code
    return 0


def announce(host: str, port: int, address_file: Path | None) -> str:
    """Write the server's URL to the file in which its starter looks, and return it."""
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if address_file:
        try:
            write_atomically(address_file, url)
        except OSError as error:
            raise InputError(f"Cannot write the address to {address_file}: {error.strerror}.") from None
    return url


def refusal_file(address_file: Path) -> Path:
    """The file that a server leaves when it ends on wrong input. Only a parent could see its exit code."""
    return address_file.with_name(f"{address_file.name}.refused")

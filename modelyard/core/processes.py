"""Background processes, which outlive the command that started them.

Each is found again through a small record file. A server also reports its address, or why it failed, in files.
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
from modelyard.core.home import Home
from modelyard.core.redaction import describe, redact

_MARK_VARIABLE = "MODELYARD_PROCESS"


def python_module(module: str, *arguments: object) -> list[str]:
    """The command that runs a module. With -P, no package in the user's folder can shadow ours."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def last_lines(log: Path, count: int = 8) -> str:
    with suppress(FileNotFoundError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 8192))
        return redact("\n".join(file.read().decode(errors="replace").strip().splitlines()[-count:]))
    return ""


def all_processes() -> list[psutil.Process]:
    """`psutil.process_iter` keeps its objects, and the one of an earlier process with the same pid kills nothing."""
    found = []
    for pid in psutil.pids():
        with suppress(psutil.Error):
            found.append(psutil.Process(pid))
    return found


class Process(Stored):
    """A process that we started. Its pid alone is never trusted, since the system may have reused it."""

    pid: int
    started_at: float
    mark: str
    """A random value in the process's environment. Its descendants inherit it, unless they are a `Process` too."""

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
        """Start a command in its own session, so that Ctrl-C in the parent's terminal does not reach it."""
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
            child.kill()  # without a record, nothing could find it again
            raise
        finally:
            _reap_later(child)
        return process

    @classmethod
    def recorded_in(cls, record: Path) -> "Process | None":
        """The process that a record names. None if there is no record, or if it was copied from another home."""
        try:
            process = cls.read(record)
        except (FileNotFoundError, NotADirectoryError, DamagedError):
            return None
        # A process's working directory is the folder of its record, even after that folder is moved. So if the
        # same record lies in a different working directory, this one is a copy.
        with suppress(psutil.Error, OSError, DamagedError):
            its_own = Path(psutil.Process(process.pid).cwd(), record.name)
            if not its_own.parent.samefile(record.parent) and cls.read(its_own) == process:
                return None
        return process

    def is_running(self) -> bool:
        try:
            process = psutil.Process(self.pid)
            # Setting the clock shifts start times, and the environment is unreadable during exec.
            is_ours = abs(process.create_time() - self.started_at) < 1 or self._has_mark(process)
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
        for process in all_processes():
            with suppress(psutil.Error):
                if self._has_mark(process) and process.pid != os.getpid():
                    process.kill()
        self._wait(5)

    def _has_mark(self, process: psutil.Process) -> bool:
        return process.environ().get(_MARK_VARIABLE) == self.mark

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.is_running() and time.monotonic() < deadline:
            time.sleep(0.02)


def _reap_later(child: subprocess.Popen[bytes]) -> None:
    threading.Thread(target=child.wait, daemon=True).start()


# How the gateway or an endpoint reports its address, or its failure, to the process that started it


def run_server(serve: Callable[[], object]) -> int:
    """Run `serve`, and return the exit code. An error becomes the log's last line, which the parent shows."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("modelyard").setLevel(logging.INFO)
    try:
        serve()
    except ModelyardError as error:
        print(" ".join(describe(error).splitlines()), file=sys.stderr)
        return error.exit_code
    return 0


def reachable(host: str) -> str:
    """The address at which this machine reaches a server that listens on `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def announce(host: str, port: int, address_file: Path | None) -> str:
    """Write the server's URL to the file that its parent watches, and return the URL."""
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if address_file:
        try:
            write_atomically(address_file, url)
        except OSError as error:
            raise InputError(f"Cannot write the address to {address_file}: {error.strerror}.") from None
    return url


def service_address(home: Home, name: str) -> str | None:
    """The address that the `ui` or the `gateway` has announced, while `up` runs it."""
    folder = home.root / "services" / name
    if (process := Process.recorded_in(folder / "process.json")) and process.is_running():
        with suppress(FileNotFoundError):
            return (folder / "address").read_text().strip()
    return None


def refusal_file(address_file: Path) -> Path:
    """The file that a server leaves behind when it exits because of bad input.

    The exit code is not enough, since only the server's parent process can read it.
    """
    return address_file.with_name(f"{address_file.name}.refused")

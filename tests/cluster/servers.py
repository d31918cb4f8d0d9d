"""Finds the programs that the cluster tests need, and runs one as a server."""

import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

INSTALLED = Path(__file__).parents[2] / ".servers" / "bin"


def program(name):
    """Its path. Without it, the test is skipped."""
    postgresql = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    folders = [
        INSTALLED,
        os.environ.get("PATH", os.defpath),
        "/usr/local/sbin",
        "/usr/sbin",
        "/sbin",
        *postgresql,
    ]
    found = shutil.which(name, path=os.pathsep.join(map(str, folders)))
    if found is None:
        pytest.skip(f"{name} is not installed; `make test-cluster` installs it on Debian")
    return found


def free_port(address="127.0.0.1"):
    with socket.socket() as listener:
        listener.bind((address, 0))
        return listener.getsockname()[1]


class Server:
    """A process that can be killed and started again on the same port, as in an outage."""

    def __init__(self, command, log, is_ready, stop_signal=signal.SIGKILL, **options):
        self._command = [str(part) for part in command]
        self._log = log
        self._is_ready = is_ready
        self._stop_signal = stop_signal
        self._options = options
        self._process = None

    @property
    def pid(self):
        return self._process.pid

    def start(self):
        if self._process:
            return
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._options
            )
        deadline = time.monotonic() + 120
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                pytest.fail(f"{self._command[0]} did not start:\n{self._log.read_text()[-2000:]}")
            time.sleep(0.05)

    def stop(self):
        """Without warning to its clients."""
        if process := self._process:
            self._process = None
            process.send_signal(self._stop_signal)
            process.wait(60)

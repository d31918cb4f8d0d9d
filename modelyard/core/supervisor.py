"""Keeps a child process from outliving its parent, and lets a listening socket outlive the process that holds it.

Run as a program with the arguments `SOCKET COMMAND...`, it supervises a third-party engine such as vLLM, which
then runs only for as long as standard input is open.
"""

import atexit
import os
import shutil
import signal
import socket as sockets
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_GRACE_SECONDS = 10
_LONGEST_TEMP_PATH = 70  # a Unix socket's path is limited to about 100 bytes


def private_socket() -> Path:
    """A path for a Unix socket, in a new folder that only this user can open."""
    parent = None if len(tempfile.gettempdir().encode()) <= _LONGEST_TEMP_PATH else "/tmp"
    return Path(tempfile.mkdtemp(prefix="modelyard-", dir=parent)) / "engine.sock"


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a group of zombies
        os.killpg(leader, signal.SIGKILL)


def end_after(wait: Callable[[], object]) -> None:
    """Call `wait` in a thread. Once it returns, end this process at once, with its group if it leads one."""

    def watch() -> None:
        wait()
        kill_group(os.getpid())
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def end_with_input(socket: Path, stop: Callable[[], None] = lambda: None) -> None:
    """Once standard input closes, call `stop`, remove the socket, and end this engine and its workers."""

    def wait() -> None:
        while os.read(0, 1024):
            pass
        stop()
        shutil.rmtree(socket.parent, ignore_errors=True)

    if os.getpgrp() != os.getpid():
        os.setpgid(0, 0)
    end_after(wait)


def lend(listener: sockets.socket, note: Path) -> None:
    """Give a copy of `listener` to each process of this user that calls `borrow(note)`, until this one ends."""
    path, lender = private_socket(), sockets.socket(sockets.AF_UNIX)
    atexit.register(shutil.rmtree, path.parent, ignore_errors=True)
    lender.bind(str(path))
    lender.listen()
    note.write_text(str(path))

    def answer() -> None:
        while True:
            with suppress(OSError), lender.accept()[0] as borrower:
                sockets.send_fds(borrower, [b"."], [listener.fileno()])

    threading.Thread(target=answer, daemon=True).start()


def borrow(note: Path) -> sockets.socket | None:
    """A copy of the socket that another process lends, or None if that process does not answer."""
    with suppress(OSError, IndexError), sockets.socket(sockets.AF_UNIX) as lender:
        lender.settimeout(_GRACE_SECONDS)
        lender.connect(note.read_text())
        return sockets.socket(fileno=sockets.recv_fds(lender, 1, 1)[1][0])
    return None


def _supervise(socket: Path, command: list[str]) -> None:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, cwd=socket.parent)
    stopping = threading.Event()

    def stop() -> None:
        stopping.set()
        child.terminate()  # vLLM then frees its shared memory
        with suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)

    end_with_input(socket, stop)
    code = child.wait()
    if stopping.is_set():
        threading.Event().wait()
    sys.exit(code if code >= 0 else 128 - code)  # the parent kills what is left of the group


if __name__ == "__main__":
    _supervise(Path(sys.argv[1]), sys.argv[2:])

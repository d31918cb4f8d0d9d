"""Network namespaces that a test makes for itself. They have no route out."""

import ctypes
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.cluster.servers import program


class Network:
    """The network namespace of a process."""

    def __init__(self, pid):
        self.pid, self._path = pid, Path(f"/proc/{pid}/ns/net")
        self.prefix = [program("nsenter"), f"--net={self._path}"]

    def run(self, command):
        name, *arguments = command.split()
        return subprocess.check_output([*self.prefix, program(name), *arguments], text=True)

    @contextmanager
    def entered(self):
        """This thread, and the threads and processes that it starts, use this network."""
        with Path("/proc/thread-self/ns/net").open() as outside, self._path.open() as inside:
            _join(inside)
            try:
                yield
            finally:
                _join(outside)


@contextmanager
def new_network():
    """A network with only a loopback. It lasts while a pipe is open, so even a killed test run leaves nothing."""
    command = [program("unshare"), "--net", "sh", "-c", "echo ready; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if holder.stdout.readline() != b"ready\n":
            pytest.skip("this user may not make namespaces")
        network = Network(holder.pid)
        network.run("ip link set lo up")
        yield network


def _join(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "could not change the network namespace")

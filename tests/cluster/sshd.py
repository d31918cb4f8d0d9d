"""A real sshd on loopback, behind a relay that can drop its connections as a network would."""

import getpass
import os
import selectors
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.cluster.servers import Server, free_port, program


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Pump)
        self.port, self.target_port = self.server_address[1], target_port
        self.is_down = False
        self.drop_after_bytes = None
        """Drops every connection, once, when one has carried this much."""
        self.carried = 0
        self.connections = set()

    def drop(self):
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def outage(self):
        self.is_down = True
        self.drop()
        try:
            yield
        finally:
            self.is_down = False


class _Pump(socketserver.BaseRequestHandler):
    def handle(self):
        relay, near = self.server, self.request
        relay.connections.add(near)
        with suppress(OSError), socket.create_connection(("127.0.0.1", relay.target_port)) as far:
            if not relay.is_down:
                self.pump(relay, near, far)
        relay.connections.discard(near)

    def pump(self, relay, near, far):
        carried = 0
        with selectors.DefaultSelector() as ready:
            ready.register(near, selectors.EVENT_READ, far)
            ready.register(far, selectors.EVENT_READ, near)
            while data := (source := ready.select()[0][0]).fileobj.recv(2**16):
                source.data.sendall(data)
                carried += len(data)
                relay.carried += len(data)
                if relay.drop_after_bytes and carried > relay.drop_after_bytes:
                    relay.drop_after_bytes = None
                    relay.drop()


@dataclass(frozen=True)
class Sshd:
    folder: Path
    relay: Relay

    def profile(self, **fields):
        return node_profile(
            self.folder, **{"host": f"{getpass.getuser()}@127.0.0.1", "port": self.relay.port} | fields
        )


def node_profile(keys, **fields):
    """As it is written in the settings, for servers with these keys. Nothing of the user's own SSH set-up is read."""
    environment = {
        "MODELYARD_CPUS": "1",
        "OMP_NUM_THREADS": "1",
        "XDG_CACHE_HOME": str(keys / "cache"),
        "HF_HOME": str(keys / "hub"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    return {
        "kind": "ssh",
        "identity_file": str(keys / "user"),
        "known_hosts_file": str(keys / "known_hosts"),
        "config_file": os.devnull,
        "python": sys.executable,
        "folder": str(keys / "the node's $(folder); `x`"),
        **fields,
        "environment": environment | fields.get("environment", {}),
    }


def make_key(path):
    subprocess.run([program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", path], check=True)
    return path.with_suffix(".pub").read_text()


def sshd_server(folder, address, prefix=()):
    """A server with the keys `host` and `user` in `folder`. Its sessions find programs in `folder/bin` first."""
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    (settings := folder / f"sshd-{address}.conf").write_text(
        f"ListenAddress {address}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        f"SetEnv PATH={folder}/bin:{os.defpath} HOME={folder}\n"
        "PidFile none\nStrictModes no\nUsePAM no\nPasswordAuthentication no\nKexAlgorithms curve25519-sha256\n"
    )
    (log := settings.with_suffix(".log")).write_text("")
    command = [*prefix, program("sshd"), "-D", "-e", "-f", settings]
    return Server(command, log, lambda: "listening" in log.read_text())


@contextmanager
def running_sshd(folder):
    port, host_key = free_port(), make_key(folder / "host")
    make_key(folder / "user")
    (folder / "bin").mkdir()
    server = sshd_server(folder, f"127.0.0.1:{port}")
    server.start()
    try:
        with Relay(port) as relay:
            (folder / "known_hosts").write_text(f"[127.0.0.1]:{relay.port} {host_key}")
            threading.Thread(target=relay.serve_forever, args=(0.05,), daemon=True).start()
            try:
                yield Sshd(folder, relay)
            finally:
                relay.drop()
                relay.shutdown()
    finally:
        server.stop()

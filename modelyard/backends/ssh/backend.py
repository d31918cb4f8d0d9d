"""Workers and endpoints on a node, and the tunnels through which this machine reaches those endpoints."""

import hashlib
import json
import shutil
import socket
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from filelock import FileLock

from modelyard.backends.interfaces import (
    BackendContext,
    Deployment,
    Label,
    UnreachableError,
    WorkRequest,
    answers_as,
    hub_credentials,
)
from modelyard.backends.local.deployer import labels_in
from modelyard.backends.ssh.channel import Channel
from modelyard.backends.ssh.config import NodeSettings, SshComputeProfile, SshServingProfile
from modelyard.backends.ssh.node import Node, tunnel_command
from modelyard.checkpoints.config import Programs
from modelyard.core.disk import check_free_space
from modelyard.core.errors import ModelyardError
from modelyard.core.home import Home
from modelyard.core.processes import Process, last_lines
from modelyard.core.redaction import redact
from modelyard.core.reporting import SILENT, Reporter
from modelyard.store.manifest import FileEntry, Manifest

_OPENING_SECONDS = 30


class SshCompute:
    """Runs workers on a node. They run detached there, so that they survive a dropped connection."""

    def __init__(self, profile: SshComputeProfile, context: BackendContext) -> None:
        self._node, self._host, self._context = Node(profile, context), profile.host, context

    def start(
        self, request: WorkRequest, environment: Mapping[str, str], reporter: Reporter = SILENT
    ) -> None:
        """Start the worker, unless it is already running or has finished while no run was attached."""
        credentials = hub_credentials(request.inputs.values())
        arguments = {"request": request, "environment": dict(environment), "credentials": credentials}
        self._node.run("worker.start", arguments, reporter, self._node.sender(request.inputs, reporter))

    def attach(self, key: str) -> Iterator[str | None]:
        arguments: dict[str, Any] = {"key": key, "seen": 0}
        with closing(self._node.follow("worker.attach", arguments)) as messages:
            for kind, text in messages:
                arguments["seen"] += kind == "line"
                yield text if kind == "line" else _as_warning(text) if kind == "warn" else None

    def diagnostics(self, key: str) -> str:
        return redact(self._node.ask("worker.diagnostics", key=key))

    def publish(
        self, key: str, summary: dict[str, Any], reporter: Reporter = SILENT, stored_as: str | None = None
    ) -> Manifest:
        folder = self._context.home.folder("resume", key).resolve()  # where `gc` looks, if this process dies
        output, arrived = folder / "output", list[str]()

        def receive(channel: Channel, subject: list[Any]) -> None:
            name, entry = subject[0], FileEntry.model_validate(subject[1])
            if not (output / name).resolve().is_relative_to(output):
                raise ModelyardError(f"{self._host} sent {name!r}, which lies outside the job's output.")
            check_free_space(output, entry.size, "Run `modelyard gc`; then retry.")
            activity = f"Fetching {name} from {self._host}"
            channel.receive_file(
                output / name, entry, lambda done: reporter.progress(activity, done, entry.size)
            )
            arrived.append(name)

        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        try:
            self._node.run("worker.collect", {"key": key, "arrived": arrived}, reporter, receive)
            return self._context.folders.store.publish(stored_as or key, output, summary, reporter)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def stop(self, key: str) -> None:
        self._node.ask("worker.stop", key=key)

    def cancel(self, key: str) -> None:
        self._node.ask("worker.cancel", key=key)

    def discard(self, key: str) -> None:
        self._node.ask("worker.discard", key=key)

    def detached_keys(self) -> list[str]:
        return []  # a worker ends by itself once no run watches it

    def all_keys(self) -> list[str]:
        return list(self._node.ask("worker.all_keys"))


def _as_warning(text: str) -> str:
    """Wrap the text as a Pipes warning, since only a worker's messages reach the run's log from `attach`."""
    parameters = {"message": text, "level": "WARNING"}
    return json.dumps({"__dagster_pipes_version": "0.1", "method": "log", "params": parameters})


def close_tunnels(home: Home, keep: Collection[str] = ()) -> None:
    """Close all of a home's tunnels, except those of the submissions in `keep`.

    It needs no registry, no settings and no disk space. Each tunnel's port stays on record, so the next probe
    opens it again at the same URL.
    """
    for node in home.root.glob("tunnels/*"):
        for label in labels_in(node):
            if label.submission not in keep:
                _stop(node / str(label))


class _Tunnels:
    """Forwards a port on this machine's loopback to each endpoint that listens on a node's loopback."""

    def __init__(self, node: NodeSettings, home: Home) -> None:
        self._node, self._home = node, home
        place = node.model_dump_json(include={"host", "port", "container", "folder"})
        self._root = home.folder("tunnels", hashlib.sha256(place.encode()).hexdigest()[:12])

    def probe(self, label: Label) -> str | None:
        """The endpoint's URL, if it answers through a tunnel that is open already."""
        port = self._port(label)
        return _url(port) if port and self._is_open(label) and answers_as(_url(port), label) else None

    def open(self, label: Label, node_url: str) -> str:
        """Open a tunnel, on its last port if that is free, so that the URL outlasts a dropped connection."""
        folder = self._folder(label)
        with FileLock(self._root / "lock"):
            if url := self.probe(label):
                return url
            port = self._port(label)
            self.close(label)
            port = _free_port(port)
            folder.mkdir()
            (folder / "port").write_text(str(port))
            command = tunnel_command(self._node, self._home, port, urlsplit(node_url).netloc)
            tunnel = Process.start(command, folder / "process.json", folder / "log")
            deadline = time.monotonic() + _OPENING_SECONDS
            while tunnel.is_running() and time.monotonic() < deadline:
                if url := self.probe(label):
                    return url
                if "open failed" in last_lines(folder / "log"):
                    break
                time.sleep(0.1)
            tunnel.stop(grace_seconds=1)
        network = ", and the container must use the host's network" if self._node.container else ""
        raise UnreachableError(
            f"{label.submission} runs on {self._node.host}, but no tunnel reaches it. Its sshd must allow TCP "
            f"forwarding{network}. ssh said: {last_lines(folder / 'log', 2) or 'nothing'}"
        )

    def close(self, label: Label) -> None:
        _stop(self._folder(label))
        shutil.rmtree(self._folder(label), ignore_errors=True)

    def labels(self) -> list[Label]:
        return labels_in(self._root)

    def _is_open(self, label: Label) -> bool:
        tunnel = Process.recorded_in(self._folder(label) / "process.json")
        return tunnel is not None and tunnel.is_running()

    def _port(self, label: Label) -> int:
        with suppress(FileNotFoundError, ValueError):
            return int((self._folder(label) / "port").read_text())
        return 0

    def _folder(self, label: Label) -> Path:
        return self._root / str(label)


def _stop(folder: Path) -> None:
    if tunnel := Process.recorded_in(folder / "process.json"):
        tunnel.stop(grace_seconds=1)


def _url(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def _free_port(preferred: int) -> int:
    try:
        listener = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    with listener:
        return int(listener.getsockname()[1])


class SshDeployer:
    """Runs endpoints on a node. They are reached through tunnels, unless the profile sets `listen`."""

    def __init__(self, profile: SshServingProfile, context: BackendContext) -> None:
        self._profile = profile
        self._node, self._tunnels = Node(profile, context), _Tunnels(profile, context.home)

    def start(self, label: Label, deployment: Deployment, ready_seconds: float, reporter: Reporter) -> str:
        arguments = {"label": label, "deployment": deployment, "ready_seconds": ready_seconds}
        sender = self._node.sender(deployment.folders, reporter)
        node_url = self._node.run("endpoint.start", arguments, reporter, sender)
        try:
            return self._reach(label, node_url)
        except BaseException:
            with suppress(UnreachableError):
                self.stop(label)
            raise

    def probe(self, label: Label) -> str | None:
        """The endpoint's URL, through a new tunnel if need be. Raises if the node is out of reach."""
        if not self._profile.listen and (url := self._tunnels.probe(label)):
            return url
        node_url = self._node.ask("endpoint.probe", label=label)
        return self._reach(label, node_url) if node_url else None

    def is_running(self, label: Label) -> bool:
        return bool(self._node.ask("endpoint.is_running", label=label))

    def stop(self, label: Label) -> None:
        try:
            self._node.ask("endpoint.stop", label=label)
        finally:
            self._tunnels.close(label)  # last, since open requests drain through it

    def check(self) -> None:
        self.labels()  # reaches the node, even where nothing is deployed

    def review(self, programs: Programs) -> list[str]:
        return list(
            self._node.run("endpoint.review", {"programs": programs}, SILENT, self._node.sender({}, SILENT))
        )

    def labels(self) -> list[Label]:
        on_node = [Label(**fields) for fields in self._node.ask("endpoint.labels")]
        return sorted({*on_node, *self._tunnels.labels()}, key=str)

    def render(self, label: Label, deployment: Deployment) -> list[dict[str, Any]]:
        return []

    def _reach(self, label: Label, node_url: str) -> str:
        if not self._profile.listen:
            return self._tunnels.open(label, node_url)
        if answers_as(node_url, label):
            return node_url
        raise UnreachableError(
            f"{label.submission} runs on {self._profile.host}, but {node_url} cannot be reached from here. Check "
            "the profile's `listen` and the node's firewall, or leave `listen` out to use a tunnel."
        )

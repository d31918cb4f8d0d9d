"""Workers and endpoints on a node, and the tunnels through which this machine reaches those endpoints."""

import hashlib
import json
import shutil
import socket
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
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
    without_result,
)
from modelyard.backends.local.deployer import labels_in
from modelyard.backends.ssh.channel import Channel
from modelyard.backends.ssh.config import NodeSettings, SshComputeProfile, SshServingProfile
from modelyard.backends.ssh.node import Node, tunnel_command
from modelyard.backends.ssh.parallel import interleave, run_together
from modelyard.backends.team import Team, member_environment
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
    """Runs workers on a profile's nodes. They run detached there, so that they survive a dropped connection.

    A job takes as many nodes as it asks for, in their order, and the first has its checkpoints and its output.
    """

    def __init__(self, profile: SshComputeProfile, context: BackendContext) -> None:
        self._context, self._addresses = context, [host.address for host in profile.hosts]
        # Each further node gets folders of its own, since the hosts may share one file system.
        self._nodes = [
            Node(machine, replace(context, id=f"{context.id}.{rank}") if rank else context)
            for rank, machine in enumerate(profile.machines())
        ]
        self._first = self._nodes[0]
        self._started_on: dict[str, list[Node]] = {}

    def start(
        self, request: WorkRequest, environment: Mapping[str, str], reporter: Reporter = SILENT
    ) -> None:
        """Start the workers, unless they are already running or have finished while no run was attached."""
        key = request.key
        first, *others = self._started_on[key] = self._nodes[: request.nodes]
        if not others:
            _start(first, request, environment, reporter)
            return
        with self._ending_together(key):
            state = first.run("worker.state", {"key": key}, reporter)
            if state == "succeeded":  # the other nodes are no longer needed, even if they are off by now
                with suppress(UnreachableError):
                    _ask_all(others, "worker.discard", key)
                self._started_on[key] = [first]
            elif not (state and all(node.run("worker.state", {"key": key}, reporter) for node in others)):
                self._start_team(request, environment, reporter)

    def attach(self, key: str) -> Iterator[str | None]:
        nodes = self._started_on.get(key, [self._first])
        team = Team([node.host for node in nodes])
        arguments: list[dict[str, Any]] = [{"key": key, "seen": 0} for _ in nodes]
        followed = [node.follow("worker.attach", own) for node, own in zip(nodes, arguments, strict=True)]
        with self._ending_together(key), closing(interleave(followed)) as messages:
            for rank, (kind, text) in messages:
                arguments[rank]["seen"] += kind == "line"
                if kind == "result":
                    team.note_end(rank, partial(_silent_end, nodes[rank], key))
                if kind == "line" and team.hear(rank, text):
                    yield text
                else:
                    yield _as_warning(text) if kind == "warn" else None
                if team.is_over():
                    return

    def diagnostics(self, key: str) -> str:
        return _last_lines(self._first, key)

    def publish(
        self, key: str, summary: dict[str, Any], reporter: Reporter = SILENT, stored_as: str | None = None
    ) -> Manifest:
        folder = self._context.home.folder("resume", key).resolve()  # where `gc` looks, if this process dies
        output, arrived = folder / "output", list[str]()

        def receive(channel: Channel, subject: list[Any]) -> None:
            name, entry = subject[0], FileEntry.model_validate(subject[1])
            if not (output / name).resolve().is_relative_to(output):
                raise ModelyardError(
                    f"{self._first.host} sent {name!r}, which lies outside the job's output."
                )
            check_free_space(output, entry.size, "Run `modelyard gc`; then retry.")
            activity = f"Fetching {name} from {self._first.host}"
            channel.receive_file(
                output / name, entry, lambda done: reporter.progress(activity, done, entry.size)
            )
            arrived.append(name)

        shutil.rmtree(output, ignore_errors=True)
        output.mkdir()
        try:
            self._first.run("worker.collect", {"key": key, "arrived": arrived}, reporter, receive)
            return self._context.folders.store.publish(stored_as or key, output, summary, reporter)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def stop(self, key: str) -> None:
        self._first.ask("worker.stop", key=key)

    def cancel(self, key: str) -> None:
        _ask_all(self._started_on.get(key, self._nodes), "worker.cancel", key)

    def discard(self, key: str) -> None:
        _ask_all(self._started_on.pop(key, self._nodes), "worker.discard", key)

    def detached_keys(self) -> list[str]:
        return []  # a worker ends by itself once no run watches it

    def all_keys(self) -> list[str]:
        return sorted({key for node in self._nodes for key in node.ask("worker.all_keys")})

    def _start_team(self, request: WorkRequest, environment: Mapping[str, str], reporter: Reporter) -> None:
        """Bring the inputs to every node first, so that no worker holds its GPUs while another node downloads."""
        members = list(zip(self._started_on[request.key], self._addresses, strict=False))
        credentials, first = hub_credentials(request.inputs.values()), self._addresses[0]
        free_port = partial(self._first.run, "worker.free_port", {"address": first}, reporter)
        arguments = {"request": request, "credentials": credentials, "first": (first, free_port())}

        def prepare(node: Node, address: str, own: Reporter) -> None:
            node.run(
                "worker.prepare", arguments | {"address": address}, own, node.sender(request.inputs, own)
            )

        run_together([partial(prepare, *member) for member in members], reporter)
        port = free_port()  # the earlier one may have been taken during the downloads
        # Jobs claim the nodes' GPUs in the same order, so two of them never wait for each other.
        for rank, (node, address) in enumerate(members):
            place = member_environment(rank, address, first, port)
            _start(node, request, {**environment, **place}, reporter)
        reporter.info(f"The workers run on {', '.join(node.host for node, _ in members)}.")

    @contextmanager
    def _ending_together(self, key: str) -> Iterator[None]:
        """If one of several nodes is lost, end the workers on the rest, which would otherwise wait for it.

        If it is this machine's own network that is down, no node hears of that, and the next try attaches to them.
        """
        try:
            yield
        except UnreachableError:
            if len(self._started_on.get(key, [])) > 1:
                with suppress(UnreachableError):
                    self.cancel(key)
            raise


def _start(node: Node, request: WorkRequest, environment: Mapping[str, str], reporter: Reporter) -> None:
    credentials = hub_credentials(request.inputs.values())
    arguments = {"request": request, "environment": dict(environment), "credentials": credentials}
    node.run("worker.start", arguments, reporter, node.sender(request.inputs, reporter))


def _ask_all(nodes: Sequence[Node], operation: str, key: str) -> None:
    """Ask every node, even if some cannot be reached, and then raise the first error."""
    with ThreadPoolExecutor(len(nodes)) as pool:
        answers = [pool.submit(node.ask, operation, key=key) for node in nodes]
    for answer in answers:
        answer.result()


def _last_lines(node: Node, key: str) -> str:
    return redact(node.ask("worker.diagnostics", key=key))


def _silent_end(node: Node, key: str) -> str:
    return without_result(_last_lines(node, key))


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
        return list(self._node.run("endpoint.review", {"programs": programs}, SILENT))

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

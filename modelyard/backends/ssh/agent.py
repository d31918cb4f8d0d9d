"""The agent that runs on a node, as `python -P -m modelyard.backends.ssh.agent FOLDER`.

It performs one operation and exits. The local back ends do the work, and the request, the input files and the
result travel over the agent's standard streams.
"""

import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from modelyard.backends.interfaces import BackendContext, Deployment, Label, WorkRequest
from modelyard.backends.local.compute import LocalCompute
from modelyard.backends.local.deployer import LocalDeployer
from modelyard.backends.ssh.channel import SILENCE_SECONDS, Channel, DroppedError
from modelyard.backends.ssh.config import NodeSettings, SshComputeProfile, SshServingProfile
from modelyard.backends.ssh.node import SSH_FAILED, check_versions
from modelyard.checkpoints.config import Programs
from modelyard.core.disk import check_free_space
from modelyard.core.errors import InputError, ModelyardError, TransientError
from modelyard.core.home import Home
from modelyard.core.redaction import describe, redact
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.worker_protocol import fault_of
from modelyard.store.cache import Cache
from modelyard.store.config import StoreSettings
from modelyard.store.folder import FolderStore
from modelyard.store.manifest import FileEntry, Manifest, files_in
from modelyard.store.sources.models import Folders
from modelyard.store.sources.remote import PinnedSource

_PROGRESS_SECONDS = 0.2
_ROUTE_SECONDS = 10


def _perform(
    channel: Channel,
    reporter: Reporter,
    folder: Path,
    context: str,
    profile: dict[str, Any],
    passed: dict[str, str],
    operation: str,
    arguments: dict[str, Any],
) -> Any:
    subject, _, name = operation.partition(".")
    os.environ.update(passed | profile["environment"])
    operations = {"worker": _Workers, "endpoint": _Endpoints}[subject]
    return getattr(operations(channel, reporter, Home(folder / context), profile), name)(**arguments)


class _CallersStore(FolderStore):
    """Opens an artifact by asking the caller for the files that the cache lacks."""

    def __init__(self, channel: Channel, root: Path, limit_bytes: int) -> None:
        super().__init__(root)
        self.cache = Cache(root, limit_bytes)
        self._channel = channel

    def open(self, manifest: Manifest, reporter: Reporter = SILENT, user: Path | None = None) -> Path:
        fetch = partial(self._fetch, manifest)
        for name, entry in manifest.files.items():  # one by one, so that a dropped connection loses only one
            self.cache.open(manifest.model_copy(update={"files": {name: entry}}), fetch, reporter, user)
        return self.cache.open(manifest, fetch, reporter, user)

    def _fetch(self, manifest: Manifest, names: list[str], folder: Path) -> None:
        for name in names:
            entry = manifest.files[name]
            check_free_space(
                self._root, entry.size, "Lower the profile's `cache_gigabytes`, or move its `folder`."
            )
            self._channel.send("transfer", [manifest.key, name])
            self._channel.receive_file(folder / name, entry, lambda _: None)


class _Operations:
    def __init__(self, channel: Channel, reporter: Reporter, home: Home, node: NodeSettings) -> None:
        self._channel, self._reporter = channel, reporter
        self._store = _CallersStore(channel, home.folder("inputs"), int(node.cache_gigabytes * 1e9))
        self._context = BackendContext(
            home.root.name, home, Folders(self._store, home.folder("models")), StoreSettings()
        )

    @contextmanager
    def _locked(self, name: object) -> Iterator[None]:
        """Lock a key or a label, since the agent of a dropped connection may still be working on it."""
        lock = FileLock(self._context.home.folder("locks") / str(name))
        while not lock.is_locked:
            self._reporter.pulse()
            with suppress(Timeout):
                lock.acquire(timeout=0.2)
        try:
            yield
        finally:
            lock.release()


class _Workers(_Operations):
    def __init__(self, channel: Channel, reporter: Reporter, home: Home, profile: dict[str, Any]) -> None:
        node = SshComputeProfile.model_validate(profile)
        super().__init__(channel, reporter, home, node)
        self._compute = LocalCompute(node, self._context, node.abandon_seconds)

    def start(
        self, request: dict[str, Any], environment: dict[str, str], credentials: dict[str, str]
    ) -> None:
        wanted = TypeAdapter(WorkRequest).validate_python(request)
        with self._locked(wanted.key):
            if self.state(wanted.key) is None:
                self._get_ready(wanted, credentials)
                self._compute.start(wanted, environment, self._reporter)

    def prepare(
        self, request: dict[str, Any], credentials: dict[str, str], address: str, first: tuple[str, int]
    ) -> None:
        """End an earlier worker, and do all that `start` does short of starting a new one.

        `first` is the first node's address and a free port of it. The network is checked before any long download.
        """
        wanted = TypeAdapter(WorkRequest).validate_python(request)
        with self._locked(wanted.key):
            self._compute.cancel(wanted.key)
            self.free_port(address)
            _check_route(*first)
            self._get_ready(wanted, credentials)
            for reference in wanted.inputs.values():
                if isinstance(reference, Manifest):
                    self._context.folders.open(reference, self._reporter)

    def free_port(self, address: str) -> int:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            with socket.create_server((address, 0), family=family) as listener:
                return int(listener.getsockname()[1])
        except OSError:
            raise InputError(
                f"{address} is not an address of this machine. Fix its `address` in the profile's `hosts`. "
                "A `container` must use the host's network."
            ) from None

    def state(self, key: str) -> str | None:
        if self._compute.is_running(key):
            return "running"
        return "succeeded" if self._compute.has_succeeded(key) else None

    def attach(self, key: str, seen: int) -> None:
        for line in self._compute.attach(key):
            if line is None:
                self._reporter.pulse()
            elif (seen := seen - 1) < 0:
                self._channel.send("line", line)

    def collect(self, key: str, arrived: list[str]) -> None:
        output = self._compute.output(key).resolve(strict=True)
        for name, path in files_in(output).items():
            if name not in arrived:
                self._channel.send("transfer", [name, FileEntry.of(path).model_dump()])
                self._channel.send_file(path, lambda _: None)

    def diagnostics(self, key: str) -> str:
        return self._compute.diagnostics(key)

    def stop(self, key: str) -> None:
        self._compute.stop(key)

    def cancel(self, key: str) -> None:
        with self._locked(key):
            self._compute.cancel(key)

    def discard(self, key: str) -> None:
        with self._locked(key):
            self._compute.discard(key)

    def all_keys(self) -> list[str]:
        return self._compute.all_keys()

    def _get_ready(self, request: WorkRequest, credentials: dict[str, str]) -> None:
        check_versions()
        self._compute.check_free_space(request)
        self._download_models(request, credentials)

    def _download_models(self, request: WorkRequest, credentials: dict[str, str]) -> None:
        """Download with the caller's token, unless the node has its own. The worker never gets the token."""
        lent = {name: value for name, value in credentials.items() if name not in os.environ}
        os.environ.update(lent)
        for reference in request.inputs.values():
            if isinstance(reference, PinnedSource):
                self._context.folders.open(reference, self._reporter)
        for name in lent:
            del os.environ[name]


def _check_route(address: str, port: int) -> None:
    """Raise if packets do not reach this free port, since the workers would only wait for each other in silence."""
    try:
        with suppress(ConnectionRefusedError):  # the refusal is the other machine's answer
            socket.create_connection((address, port), _ROUTE_SECONDS).close()
    except OSError as error:
        raise TransientError(
            f"The first host's address, {address}, cannot be reached ({error.strerror or error}). The hosts must "
            "reach each other's `address` on every TCP port, so check their routes and firewalls."
        ) from None


class _Endpoints(_Operations):
    def __init__(self, channel: Channel, reporter: Reporter, home: Home, profile: dict[str, Any]) -> None:
        node = SshServingProfile.model_validate(profile)
        super().__init__(channel, reporter, home, node)
        self._deployer = LocalDeployer(self._context, node.listen or "127.0.0.1")

    def start(self, label: dict[str, Any], deployment: dict[str, Any], ready_seconds: float) -> str:
        with self._locked(Label(**label)):
            wanted = Deployment.model_validate(deployment)
            return self._deployer.start(Label(**label), wanted, ready_seconds, self._reporter)

    def probe(self, label: dict[str, Any]) -> str | None:
        return self._deployer.probe(Label(**label))

    def is_running(self, label: dict[str, Any]) -> bool:
        return self._deployer.is_running(Label(**label))

    def stop(self, label: dict[str, Any]) -> None:
        """Stop the endpoint, and delete the files that no other endpoint uses."""
        with self._locked(Label(**label)):
            before = self._artifacts()
            self._deployer.stop(Label(**label))
            for key, build in before - self._artifacts():
                self._store.cache.drop(key, build)

    def review(self, programs: dict[str, Any]) -> list[str]:
        return self._deployer.review(Programs.model_validate(programs))

    def labels(self) -> list[Label]:
        return self._deployer.labels()

    def _artifacts(self) -> set[tuple[str, str]]:
        deployments = filter(None, map(self._deployer.deployment, self._deployer.labels()))
        return {(each.key, each.build) for deployment in deployments for each in deployment.folders.values()}


class _CallerReporter(Reporter):
    """Reports to the caller, and raises once the caller is gone, so that no agent outlives its connection."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._lock = threading.Lock()  # downloads report from threads of their own
        self._reported_at = 0.0

    def progress(self, activity: str, done: int, total: int | None, **figures: float) -> None:
        with self._lock:
            if time.monotonic() - self._reported_at > _PROGRESS_SECONDS:
                self._reported_at = time.monotonic()
                self._channel.check()
                self._channel.send("progress", [activity, done, total])

    def info(self, message: str) -> None:
        with self._lock:
            self._channel.send("info", message)

    def warn(self, message: str) -> None:
        with self._lock:
            self._channel.send("warn", message)

    def pulse(self) -> None:
        self._channel.check()


def _answer(channel: Channel, folder: Path, request: dict[str, Any]) -> None:
    try:
        channel.send(
            "result", to_jsonable_python(_perform(channel, _CallerReporter(channel), folder, **request))
        )
    except DroppedError:
        raise
    except Exception as error:
        if not isinstance(error, ModelyardError):
            print(redact(traceback.format_exc()), file=sys.stderr)
        channel.send("failed", [fault_of(error), describe(error)])


def main() -> None:
    channel = Channel(0, os.dup(1))
    os.dup2(2, 1)  # what libraries print must not land among a file's bytes
    try:
        channel.write(b"\n")
        channel.send("ready")
        match channel.receive(SILENCE_SECONDS):
            case "request", request:
                return _answer(channel, Path(sys.argv[1]), request)
    except DroppedError:
        pass
    sys.exit(SSH_FAILED)


if __name__ == "__main__":
    main()

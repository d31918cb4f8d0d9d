"""Starts and stops a home's background processes: the services of `up`, and the command line's runners.

The services are Dagster's code server, daemon and UI, the gateway, and a supervisor that restarts any of them that
dies. This module, run as a program, is the supervisor.

The gateway's listening socket is opened here, and both the gateway and the supervisor hold it. So while one of them is
being replaced, a new connection waits in the socket's queue and is not refused.
"""

import logging
import os
import select
import shutil
import signal
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import yaml
from filelock import FileLock

from modelyard.backends.local.deployer import LocalEndpoints
from modelyard.backends.ssh.backend import close_tunnels
from modelyard.control.runs import is_abandoned
from modelyard.core.disk import spending_reserve
from modelyard.core.errors import InputError, ModelyardError
from modelyard.core.formats import write_atomically
from modelyard.core.home import HOME_VARIABLE, Home, shared_folder
from modelyard.core.probing import ask
from modelyard.core.processes import (
    Process,
    announce,
    last_lines,
    python_module,
    reachable,
    run_server,
    service_address,
)
from modelyard.core.redaction import describe
from modelyard.core.reporting import Reporter
from modelyard.core.supervisor import borrow, lend
from modelyard.installation.endpoints import running_label, stop_local_endpoints
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status
from orchestration.dead_runs import close_interrupted_runs, note_interruption, requeue_if_interrupted
from orchestration.instance import CALLER_FOLDER_VARIABLE, LOCATION, dagster_folder, open_instance

_DRAIN_SECONDS = 60
_READY_SECONDS = 300
_WATCH_SECONDS = 0.5
_RETRY_SECONDS = 10
_BACKLOG = 4096
_USUAL_PORTS = {"ui": 3000, "gateway": 8800}
_DAGSTER = ("code", "daemon", "ui")
_SOCKET_HOLDERS = ("supervisor", "gateway")
NAMES = (*_DAGSTER, *_SOCKET_HOLDERS)

_log = logging.getLogger(__name__)


class _ServiceProcesses:
    """Finds and stops the services. Each has a folder in the home with its process, its address and its log.

    It needs neither the registry nor the settings, so no fault in those can keep `down` from working.
    """

    def __init__(self, home: Home) -> None:
        self._home = home
        self._lock = FileLock(home.folder("services") / "lock", is_singleton=True)
        # The gateway has a lock of its own, so that its restart never waits for Dagster's, which is much slower.
        self._gateway_lock = FileLock(home.folder("services") / "gateway.lock")

    def is_running(self, name: str) -> bool:
        process = self._process(name)
        return process is not None and process.is_running()

    def address(self, name: str) -> str | None:
        return service_address(self._home, name)

    def log(self, name: str) -> Path:
        return self._folder(name) / "service.log"

    def stop_processes(self) -> None:
        with self._lock, self._gateway_lock, ThreadPoolExecutor() as pool:
            self._stop("supervisor", 3)
            drained = pool.submit(self._stop_gateways)
            self._stop_dagster()
            drained.result()

    def _stop_gateways(self) -> None:
        """Stop the gateway, and those that it replaced if they are still finishing their streams."""
        self._stop("gateway", _DRAIN_SECONDS)
        for record in self._folder("gateway").glob("replaced-*.json"):
            if process := Process.recorded_in(record):
                process.stop(_DRAIN_SECONDS)
            record.unlink()

    def _stop_dagster(self) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._stop, ("daemon", "ui"), (3, 3)))
        if code := self._process("code"):
            code.stop(0)  # kill it and its runs at once; given time, they would cancel their submissions
            note_interruption(self._home, self._record("code"))

    def _stop(self, name: str, grace_seconds: float) -> None:
        if process := self._process(name):
            process.stop(grace_seconds)
            self._record(name).unlink(missing_ok=True)

    @contextmanager
    def _new_gateway(self, listener: socket.socket) -> Iterator[None]:
        """Start a gateway on `listener`, and wait for it when the block ends.

        A gateway that is running serves until the new one is ready, and stays if the new one fails.
        """
        ready, old = self._folder("gateway") / "ready", self._process("gateway")
        ready.unlink(missing_ok=True)
        aside = None
        if old and old.is_running():
            aside = self._record("gateway").replace(ready.with_name(f"replaced-{old.mark}.json"))
        try:
            command = python_module(
                "modelyard.gateway", "--socket", listener.fileno(), "--address-file", ready
            )
            self._launch("gateway", command, listener)
            yield
            self._wait("gateway", ready.exists)
        except BaseException:
            self._stop("gateway", 0)
            if aside:
                aside.replace(self._record("gateway"))
            raise
        if old and old.is_running():
            os.kill(old.pid, signal.SIGHUP)

    def _launch(self, name: str, command: list[str], *sockets: socket.socket) -> None:
        environment = {
            HOME_VARIABLE: str(self._home.root),
            CALLER_FOLDER_VARIABLE: os.environ.get(CALLER_FOLDER_VARIABLE) or str(Path.cwd()),
            "DAGSTER_HOME": str(dagster_folder(self._home)),
            # On a busy machine, the code server can take over Dagster's usual minute to launch a run.
            "DAGSTER_GRPC_TIMEOUT_SECONDS": os.environ.get("DAGSTER_GRPC_TIMEOUT_SECONDS", "600"),
        }
        with suppress(FileNotFoundError):
            self.log(name).replace(self.log(name).with_suffix(".previous.log"))
        descriptors = [each.fileno() for each in sockets]
        Process.start(
            command, self._record(name), self.log(name), environment=environment, descriptors=descriptors
        )

    def _wait(self, name: str, is_ready: Callable[[], object]) -> None:
        deadline = time.monotonic() + _READY_SECONDS
        while not is_ready():
            if not self.is_running(name) or time.monotonic() > deadline:
                raise ModelyardError(
                    f"The {name} did not start. The end of {self.log(name)}:\n{last_lines(self.log(name))}"
                )
            time.sleep(0.1)

    def _process(self, name: str) -> Process | None:
        return Process.recorded_in(self._record(name))

    def _record(self, name: str) -> Path:
        return self._folder(name) / "process.json"

    def _folder(self, name: str) -> Path:
        return self._home.folder("services", name)


class Services(_ServiceProcesses):
    """Starts and stops the services, and keeps the registry up to date while it does."""

    def __init__(self, yard: Yard) -> None:
        super().__init__(yard.home)
        self._yard = yard

    def start(self) -> None:
        """Start those that are not running, and wait until all answer."""
        with self._lock:
            if all(map(self.is_running, _SOCKET_HOLDERS)):
                self.start_dagster()
                return
            with self._gateway_lock:
                self._start_gateway(meanwhile=self.start_dagster)

    def restart(self) -> None:
        """Replace each service with one that has the installed code, and this process's settings and environment."""
        with self._lock:
            with self._gateway_lock:
                self._start_gateway()
            self._stop_dagster()
            self.start_dagster()

    def keep_running(self) -> bool:
        """Restart the supervisor if it has died. Returns False once any process has called `stop`."""
        with self._lock:
            wanted = self._process("supervisor") is not None
            if wanted and not self.is_running("supervisor"):
                self.start()
            return wanted

    def stop(self, *, keep_endpoints: bool) -> None:
        """Stop them all, and change no status: a run that the daemon had launched goes back in the queue."""
        with self._lock:
            self.stop_processes()
            _stop_scoring(self._yard)
            stop_local_endpoints(self._yard, keep_live=keep_endpoints)

    def _start_gateway(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Start a gateway and a supervisor, in the place of any that are running."""
        with self._gateway_socket() as listener:
            host = reachable(self._yard.settings.gateway.host)
            where = host, listener.getsockname()[1], self._folder("gateway") / "address"
            if not self.is_running(
                "gateway"
            ):  # otherwise the old address holds until the new gateway is ready
                announce(*where)
            with self._new_gateway(listener):
                meanwhile()
            announce(*where)
            self._stop("supervisor", 3)
            (ready := self._folder("supervisor") / "lender").unlink(missing_ok=True)
            self._launch("supervisor", python_module(__name__, listener.fileno()), listener)
        self._wait("supervisor", ready.exists)

    def _gateway_socket(self) -> socket.socket:
        """The socket that the services hold already, or a new one if the settings name another address."""
        host, port = self._yard.settings.gateway.host, self._yard.settings.gateway.port
        lent = (borrow(self._folder(name) / "lender") for name in _SOCKET_HOLDERS if self.is_running(name))
        if held := next(filter(None, lent), None):
            held_host, held_port = held.getsockname()[:2]
            if port in (0, held_port) and held_host in _addresses_of(host):
                return held
            held.close()
        if not held or port in (0, held_port):  # they may hold the port that the new socket needs
            self._stop("supervisor", 3)
            self._stop_gateways()
        with FileLock(shared_folder("ports") / "lock"):
            return self._listen("gateway", host, port)

    def _stop_dagster(self) -> None:
        super()._stop_dagster()
        requeue_if_interrupted(self._yard)

    def start_dagster(self) -> None:
        with self._lock:
            if not self.is_running("code"):  # the daemon and the UI know its port, which may change
                self._stop_dagster()
            stopped = [name for name in _DAGSTER if not self.is_running(name)]
            try:
                # Another home must not choose a port between our choosing it and listening on it.
                with FileLock(shared_folder("ports") / "lock"):
                    self._start_dagster(stopped)
            except BaseException:
                for name in stopped:
                    self._stop(name, 0)
                raise

    def _start_dagster(self, names: list[str]) -> None:
        from resources.dagster_internals import daemon_command, last_daemon_heartbeat

        settings, dagster, began = self._yard.settings, dagster_folder(self._home), time.time()
        workspace = self._folder("code") / "workspace.yaml"
        if "code" in names:
            # Open the instance first. That creates a new home's tables, which two processes doing it at once would
            # corrupt.
            with open_instance(self._yard) as instance:
                close_interrupted_runs(self._yard, instance)
            port = self._port("code", "127.0.0.1", 0)
            server = {"host": "127.0.0.1", "port": port, "location_name": LOCATION}
            write_atomically(workspace, yaml.safe_dump({"load_from": [{"grpc_server": server}]}))
            what = ("--module-name", "orchestration.definitions", "--location-name", LOCATION)
            where = ("--host", "127.0.0.1", "--port", port, "--working-directory", dagster)
            self._launch("code", python_module("dagster", "api", "grpc", *what, *where))
            self._wait("code", lambda: _is_listening(port))  # it listens once the definitions are loaded
        if "ui" in names:
            host, port = settings.ui.host, self._port("ui", settings.ui.host, settings.ui.port)
            self._launch("ui", python_module("orchestration.webserver", workspace, host, port))
            announce(host, port, self._folder("ui") / "address")
        if "daemon" in names:
            self._launch("daemon", [*daemon_command(), "run", "--workspace", str(workspace)])
        self._wait("ui", lambda: ask(f"{self.address('ui')}/server_info"))
        if "daemon" in names:
            with open_instance(self._yard) as instance:
                self._wait("daemon", lambda: last_daemon_heartbeat(instance) > began)

    def _port(self, name: str, host: str, wanted: int) -> int:
        with self._listen(name, host, wanted) as trial:
            return int(trial.getsockname()[1])

    def _listen(self, name: str, host: str, wanted: int) -> socket.socket:
        """Listen on the port that the settings name, or else on the service's last one, where clients find it again."""
        memory = self._folder(name) / "port"
        remembered = int(memory.read_text()) if memory.exists() else _USUAL_PORTS.get(name, 0)
        for candidate in [wanted] if wanted else [remembered, 0]:
            with suppress(OSError):
                listener = socket.create_server((host, candidate), family=_family(host), backlog=_BACKLOG)
                write_atomically(memory, str(listener.getsockname()[1]))
                return listener
        raise InputError(
            f"{self._yard.home.settings_file}: {name}: cannot listen on {host}:{wanted}. Choose another port, or 0."
        )


class _Supervisor(_ServiceProcesses):
    def __init__(self, home: Home, listener: socket.socket) -> None:
        super().__init__(home)
        self._listener = listener
        self._own_record = self._record("supervisor")

    def run(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        lend(self._listener, self._own_record.with_name("lender"))
        threading.Thread(target=self._repeat, args=(self._revive_dagster, time.sleep), daemon=True).start()
        self._repeat(self._revive_gateway, self._turn_callers_away)

    def _repeat(self, revive: Callable[[], None], pause: Callable[[float], None]) -> None:
        time.sleep(_WATCH_SECONDS)
        while self._own_record.exists():  # a home that was deleted or moved must not be made again
            try:
                revive()
            except Exception as error:
                _log.error("%s\nTrying again in %d s.", describe(error), _RETRY_SECONDS)
                pause(_RETRY_SECONDS)
            time.sleep(_WATCH_SECONDS)

    def _revive_gateway(self) -> None:
        with self._gateway_lock:
            if not self.is_running("gateway"):
                with self._new_gateway(self._listener):
                    _log.warning("The gateway has died, and is being started again.")

    def _revive_dagster(self) -> None:
        with self._lock:
            if dead := [name for name in _DAGSTER if not self.is_running(name)]:
                _log.warning("Starting these again: %s.", ", ".join(dead))
                yard = Yard(self._home)
                with closing(yard.database):
                    Services(yard).start_dagster()

    def _turn_callers_away(self, seconds: float) -> None:
        """Close each connection while the gateway cannot start, so that callers fail at once and do not hang."""
        self._listener.setblocking(False)
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            if select.select([self._listener], [], [], left)[0]:
                with suppress(OSError):
                    self._listener.accept()[0].close()


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _addresses_of(host: str) -> list[object]:
    with suppress(OSError):
        return [address[0] for *_, address in socket.getaddrinfo(host, None, _family(host))]
    return []


def _is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


@dataclass(frozen=True)
class Runner:
    folder: Path
    process: Process

    @property
    def log(self) -> Path:
        return self.folder / "runner.log"

    @property
    def ids(self) -> list[str]:
        return (self.folder / "ids").read_text().split()


def start_runner(yard: Yard, ids: Sequence[str]) -> Runner:
    for runner in _runners(yard):
        if not runner.process.is_running() and not _has_pending(yard, runner):
            shutil.rmtree(runner.folder, ignore_errors=True)
    folder = yard.home.folder("runners", uuid.uuid4().hex[:12])
    (folder / "ids").write_text("\n".join(ids))
    command, environment = python_module("orchestration.runner", *ids), {HOME_VARIABLE: str(yard.home.root)}
    return Runner(
        folder,
        Process.start(command, folder / "process.json", folder / "runner.log", environment=environment),
    )


def _stop_scoring(yard: Yard) -> None:
    """Stop the runners that are only scoring.

    Those still building are left, since stopping one would change a status.
    """
    for runner in _runners(yard):
        if not _has_pending(yard, runner):
            runner.process.stop(grace_seconds=3)


def _runners(yard: Yard) -> list[Runner]:
    found = (
        (folder, Process.recorded_in(folder / "process.json"))
        for folder in yard.home.folder("runners").iterdir()
    )
    return [Runner(folder, process) for folder, process in found if process]


def _has_pending(yard: Yard, runner: Runner) -> bool:
    try:
        return bool(yard.submissions.find(Status.PENDING, ids=runner.ids))
    except FileNotFoundError:  # someone else has just cleared it away
        return False


def shut_down(home: Home, reporter: Reporter, *, keep_endpoints: bool) -> list[str]:
    """Stop all that runs for a home on this machine, even when the disk is full or the registry is unreachable.

    Returns the submissions that a runner is still building.
    """
    with spending_reserve(home.root):
        try:
            yard = Yard(home)
            with closing(yard.database):
                Services(yard).stop(keep_endpoints=keep_endpoints)
                pending = yard.submissions.find(Status.PENDING, launcher="command")
                building = {
                    each.id: running_label(yard, each) for each in pending if not is_abandoned(yard, each)
                }
        except ModelyardError as error:
            reporter.warn(f"{describe(error)}\nStopping without the registry.")
            _stop_without_registry(home, keep_endpoints)
            building = {}
        if not keep_endpoints:
            close_tunnels(home, keep={label.submission for label in building.values()})
    return list(building)


def _stop_without_registry(home: Home, keep_endpoints: bool) -> None:
    """Stop everything, including the runners, since none can finish without the registry.

    The reconciler corrects the endpoints' addresses later.
    """
    _ServiceProcesses(home).stop_processes()
    for record in home.root.glob("runners/*/process.json"):
        if runner := Process.recorded_in(record):
            runner.stop(grace_seconds=0)
    endpoints = LocalEndpoints(home)
    labels = [label for label in endpoints.labels() if label.is_throwaway or not keep_endpoints]
    with ThreadPoolExecutor() as pool:
        list(pool.map(endpoints.stop, labels))


if __name__ == "__main__":
    sys.exit(run_server(_Supervisor(Home.default(), socket.socket(fileno=int(sys.argv[1]))).run))

"""Calls the agent on a node over ssh, after sending it this version of the code.

Each call uses one connection, and each operation is safe to repeat if that connection drops.
"""

import hashlib
import io
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from pydantic_core import to_jsonable_python

from modelyard.backends.interfaces import BackendContext, UnreachableError
from modelyard.backends.ssh.channel import Channel, DroppedError
from modelyard.backends.ssh.config import NodeSettings, SshComputeProfile, SshServingProfile
from modelyard.core.errors import ModelyardError, TransientError
from modelyard.core.home import Home
from modelyard.core.redaction import redact
from modelyard.core.reporting import Reporter
from modelyard.core.worker_protocol import ERRORS
from modelyard.store.manifest import Manifest
from modelyard.store.sources.models import FolderReference

_PACKAGE = Path(__file__).parents[2]
_NOT_ON_NODES = {"alembic", "dagster", "dagster-webserver", "sqlalchemy"}

SSH_FAILED = 255
_OPTIONS = (
    *("BatchMode=yes", "StrictHostKeyChecking=yes", "NoHostAuthenticationForLocalhost=no"),
    *("ForwardAgent=no", "ForwardX11=no", "RemoteCommand=none", "RequestTTY=no", "LogLevel=ERROR"),
    *("ConnectTimeout=15", "ServerAliveInterval=5", "ServerAliveCountMax=4"),
)
_RUN_FIRST_LINE = "import json, sys; exec(json.loads(sys.stdin.buffer.readline()))"
_TICK_SECONDS = 0.2
_ANSWER_SECONDS = 180
_LONGEST_PAUSE_SECONDS = 15

Message = tuple[str, Any]
Messages = Generator[Message, None, None]
"""An operation's messages, several a second, with `SILENCE` between them. The last is the result."""
Transfer = Callable[[Channel, Any], None]
SILENCE: Message = ("silence", None)


# Packing this version of modelyard for a node.


@cache
def code_version(interpreter: str) -> str:
    """A digest of the code and of the interpreter's name.

    A node looks for missing packages only when it receives new code, so another interpreter must count as a new
    version.
    """
    digest = hashlib.sha256(interpreter.encode())
    for name, content in _files().items():
        digest.update(b"%s %d\n%s" % (name.encode(), len(content), content))
    return digest.hexdigest()[:16]


def _code_archive() -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in _files().items():
            archive.writestr(name, content)
    return packed.getvalue()


def _bootstrap_source() -> str:
    return _files()["modelyard/backends/ssh/bootstrap.py"].decode()


def check_versions() -> None:
    """On a node, refuse library versions that this code was not tested with, since training patches some libraries.

    This runs before each job, because a node's packages can change at any time. Other operations skip it, so that
    the endpoints and jobs that are running there can still be reached and stopped.
    """
    wanted = map(Requirement, json.loads((_PACKAGE.parent / "requirements.json").read_text()).values())
    installed = {each: metadata.version(each.name) for each in wanted}
    wrong = [
        each for each, version in installed.items() if not each.specifier.contains(version, prereleases=True)
    ]
    if wrong:
        found = ", ".join(f"{each.name} {installed[each]}" for each in wrong)
        keep_torch = (
            [] if "torch" in {each.name for each in wrong} else [f"torch=={metadata.version('torch')}"]
        )
        command = shlex.join([sys.executable, "-m", "pip", "install", *map(str, wrong), *keep_torch])
        raise ModelyardError(
            f"{sys.executable} has {found}, which this version of modelyard does not work with. "
            f"Name another `python` in the profile, or run this there: {command}"
        )


@cache
def _files() -> dict[str, bytes]:
    paths = {path.relative_to(_PACKAGE.parent).as_posix(): path for path in sorted(_PACKAGE.rglob("*"))}
    files = {
        name: path.read_bytes()
        for name, path in paths.items()
        if not re.search(r"/(\.|__pycache__)", name) and path.is_file()
    }
    return files | {"requirements.json": json.dumps(_requirements()).encode()}


def _requirements() -> dict[str, str]:
    lines = [line for line in metadata.requires("modelyard") or [] if ";" not in line]
    named = {re.split(r"[^\w.-]", line)[0]: line for line in lines}
    return {name: line for name, line in named.items() if name not in _NOT_ON_NODES}


# The `ssh` command lines, and what their failures mean.


def _python_command(node: NodeSettings, home: Home, *arguments: str) -> list[str]:
    """The command that runs Python on the node. Its first line of input is the source, as a JSON string."""
    inside = [node.container_program, "exec", "-i", node.container] if node.container else []
    # The shell would not expand a quoted "~", and a login starts in the user's home anyway.
    python = node.python.removeprefix("~/")
    remote = shlex.join([*inside, python, "-P", "-c", _RUN_FIRST_LINE, *arguments])
    return [*_ssh(node, home, "ClearAllForwardings=yes"), "--", node.host, remote]


def tunnel_command(node: NodeSettings, home: Home, port: int, target: str) -> list[str]:
    # Through a shared connection, the forwarding would outlast this process.
    ssh = _ssh(node, home, "ExitOnForwardFailure=yes", "ControlPath=none")
    return [*ssh, "-N", "-L", f"127.0.0.1:{port}:{target}", "--", node.host]


def _permanent_error(node: NodeSettings, stderr: str) -> ModelyardError | None:
    """The error that ssh's message stands for, if connecting again cannot help."""
    if "IDENTIFICATION HAS CHANGED" in stderr:
        return ModelyardError(
            f"The host key of {node.host} has changed, so nothing was sent to it. If its owner confirms the "
            "new key, replace the old one in your known hosts."
        )
    if "Host key verification failed" in stderr:
        return ModelyardError(
            f"The host key of {node.host} is not known, so nothing was sent to it. Connect once with ssh and "
            "check its fingerprint, or give the profile a `known_hosts_file` that holds it."
        )
    if "Permission denied (" in stderr:
        return ModelyardError(
            f"{node.host} accepted none of your keys. Check the user in `host` and the `identity_file`; a key "
            "with a passphrase must be in your SSH agent."
        )
    if "config file" in stderr or "bad configuration option" in stderr:
        return ModelyardError(f"Fix the SSH configuration for {node.host}: {stderr}")
    return None


def _ssh(node: NodeSettings, home: Home, *more: str) -> list[str]:
    options = [*_OPTIONS, *more]
    if node.port:
        options.append(f"Port={node.port}")
    if node.identity_file:
        options += [f"IdentityFile={_quoted(_path(home, node.identity_file))}", "IdentitiesOnly=yes"]
    if node.known_hosts_file:
        known = _quoted(_path(home, node.known_hosts_file))
        options += [f"UserKnownHostsFile={known}", "GlobalKnownHostsFile=none"]
    configuration = ["-F", str(_path(home, node.config_file))] if node.config_file else []
    return ["ssh", *configuration, *(f"-o{option}" for option in options)]


def _path(home: Home, path: str) -> Path:
    return home.root / Path(path).expanduser()


def _quoted(path: Path) -> str:
    """The path, quoted as ssh_config reads it."""
    return '"{}"'.format(str(path).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%"))


# Calling the agent.


class Node:
    def __init__(self, profile: SshComputeProfile | SshServingProfile, context: BackendContext) -> None:
        self._profile, self._context = profile, context
        self.host = profile.host
        self._connections = 0

    def ask(self, operation: str, **arguments: object) -> Any:
        """Try a quick operation once. Any failure counts as an outage, so that it holds up no other node."""
        deadline = time.monotonic() + _ANSWER_SECONDS
        try:
            with closing(self._call(operation, arguments)) as messages:
                for kind, value in messages:
                    if kind == "result":
                        return value
                    if time.monotonic() > deadline:
                        break
        except ModelyardError as error:
            raise UnreachableError(str(error)) from None
        raise UnreachableError(f"{self._profile.host} gave no answer within {_ANSWER_SECONDS} s.")

    def run(
        self,
        operation: str,
        arguments: Mapping[str, object],
        reporter: Reporter,
        transfer: Transfer | None = None,
    ) -> Any:
        """Run a long operation and return its result. Reconnect whenever the connection drops."""
        with closing(self.follow(operation, arguments, transfer)) as messages:
            for kind, value in messages:
                match kind:
                    case "progress":
                        reporter.progress(*value)
                    case "info":
                        reporter.info(value)
                    case "warn":
                        reporter.warn(value)
                reporter.pulse()
        return value

    def follow(
        self, operation: str, arguments: Mapping[str, object], transfer: Transfer | None = None
    ) -> Messages:
        """Yield an operation's messages. After a dropped connection, repeat it with `arguments` as they are then."""
        host, outage_after, began = self._profile.host, None, 0.0
        while True:
            try:
                return (yield from self._call(operation, arguments, transfer))
            except UnreachableError:
                if not self._connections:  # more likely a wrong address than an outage
                    raise
                if outage_after != self._connections:
                    outage_after, began = self._connections, time.monotonic()
                    yield "warn", f"The connection to {host} was lost. Reconnecting."
                if (outage := time.monotonic() - began) >= self._profile.reconnect_seconds:
                    raise
            for _ in range(1 + int(min(outage / 2, _LONGEST_PAUSE_SECONDS) / _TICK_SECONDS)):
                time.sleep(_TICK_SECONDS)
                yield SILENCE

    def sender(self, inputs: Mapping[str, FolderReference], reporter: Reporter) -> Transfer:
        """A transfer that sends the files which the node asks for, if they belong to these inputs."""
        files: dict[tuple[str, ...], tuple[str, Path]] = {}
        for role, manifest in inputs.items():
            if isinstance(manifest, Manifest):
                folder = self._context.folders.open(manifest, reporter)
                files |= {(manifest.key, name): (f"{role}/{name}", folder / name) for name in manifest.files}

        def send(channel: Channel, wanted: list[str]) -> None:
            shown, path = files[tuple(wanted)]
            activity, size = f"Sending {shown} to {self._profile.host}", path.stat().st_size
            channel.send_file(path, lambda done: reporter.progress(activity, done, size))

        return send

    def _call(
        self, operation: str, arguments: Mapping[str, object], transfer: Transfer | None = None
    ) -> Messages:
        with self._connection() as channel:
            channel.write(json.dumps(_bootstrap_source()).encode() + b"\n")
            while (message := channel.receive(_TICK_SECONDS) or SILENCE)[0] != "ready":
                if message[0] == "wants_code":
                    channel.write(b"%d\n%s" % (len(archive := _code_archive()), archive))
                    message = "info", f"Sent this version of modelyard to {self._profile.host}."
                yield message
            self._connections += 1
            channel.send("request", self._request(operation, arguments))
            while message[0] != "result":
                match message := channel.receive(_TICK_SECONDS) or SILENCE:
                    case "failed", [fault, text]:
                        raise ERRORS[fault](f"On {self._profile.host}: {redact(text)}")
                    case "transfer", subject if transfer:
                        transfer(channel, subject)
                    case _:
                        yield message
                with suppress(DroppedError):  # it may have finished, with its result still to be read
                    channel.write(b"\n")

    def _request(self, operation: str, arguments: Mapping[str, object]) -> Any:
        passed = {name: os.environ[name] for name in self._profile.pass_variables if name in os.environ}
        request = {"context": self._context.id, "profile": self._profile, "passed": passed}
        return to_jsonable_python(request | {"operation": operation, "arguments": arguments})

    @contextmanager
    def _connection(self) -> Iterator[Channel]:
        node = self._profile
        command = _python_command(
            node, self._context.home, node.folder, code_version(f"{node.container}:{node.python}")
        )
        with tempfile.TemporaryFile() as errors, _start(command, errors.fileno()) as ssh:
            assert ssh.stdin
            assert ssh.stdout
            try:
                yield Channel(ssh.stdout.fileno(), ssh.stdin.fileno())
            except DroppedError:
                with suppress(subprocess.TimeoutExpired):
                    ssh.wait(5)
                errors.seek(0)
                stderr = "\n".join(errors.read().decode(errors="replace").strip().splitlines()[-20:])
                raise self._explain(ssh.returncode, redact(stderr)) from None
            finally:
                ssh.kill()

    def _explain(self, status: int | None, stderr: str) -> ModelyardError:
        node = self._profile
        if status is None or status < 0 or status == SSH_FAILED:
            return _permanent_error(node, stderr) or UnreachableError(
                f"{node.host} cannot be reached ({stderr or 'the connection dropped'}). Check that it is on, "
                "and the profile's `host` and `port`."
            )
        if status > 128:
            return TransientError(f"modelyard was killed on {node.host}, by signal {status - 128}.")
        place = f"in the running container {node.container} " if node.container else ""
        return ModelyardError(
            f"modelyard cannot run with {node.python} {place}on {node.host}. The profile's `python` must be "
            f"Python 3.11 or newer, with modelyard's dependencies. The node said:\n{stderr}"
        )


def _start(command: list[str], errors: int) -> subprocess.Popen[bytes]:
    try:
        # ssh gets a session of its own, so that Ctrl-C does not look like a dropped connection.
        return subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
        )
    except FileNotFoundError:
        raise ModelyardError("There is no `ssh` on this machine. Install OpenSSH's client.") from None

"""Messages and files over a pair of pipes. Both ends of a connection use this."""

import hashlib
import json
import os
import select
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from modelyard.core.errors import TransientError
from modelyard.store.manifest import FileEntry

SILENCE_SECONDS = 60
"""If nothing arrives from the other end for this long, the connection counts as dropped."""
_CHUNK_BYTES = 2**20


class DroppedError(TransientError):
    """The other end is gone."""


class Channel:
    """One end of a connection. A message is a line `["kind", value]`, and any other line is a keep-alive."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._buffer = bytearray()
        self._heard_at = time.monotonic()

    def send(self, kind: str, value: object = None) -> None:
        self.write(json.dumps([kind, value]).encode() + b"\n")

    def write(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self._outgoing, rest) :]
        except ConnectionError:
            raise DroppedError from None

    def receive(self, seconds: float) -> tuple[str, Any] | None:
        """The next message, or None if none comes within about that time."""
        deadline = time.monotonic() + seconds
        while True:
            while (end := self._buffer.find(b"\n")) >= 0:
                if (line := self._take(end + 1)).startswith(b'["'):
                    kind, value = json.loads(line)
                    return kind, value
            if not self._fill(max(0, deadline - time.monotonic())):
                return None

    def check(self) -> None:
        """Raise if the other end is gone. Call this only while no message is expected, since it drops one."""
        self.receive(0)
        if time.monotonic() - self._heard_at > SILENCE_SECONDS:
            raise DroppedError

    def send_file(self, path: Path, advance: Callable[[int], None]) -> None:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                self.send("chunk", len(chunk))
                self.write(chunk)
                advance(file.tell())
        self.send("chunk", 0)

    def receive_file(self, path: Path, entry: FileEntry, advance: Callable[[int], None]) -> None:
        """Receive a file. It is moved to `path` only once it is complete and its checksum matches."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft, digest = path.with_name(".arriving"), hashlib.sha256()
        try:
            with draft.open("wb") as file:
                while chunk := self._next_chunk():
                    digest.update(chunk)
                    file.write(chunk)
                    advance(file.tell())
            if digest.hexdigest() != entry.sha256:
                raise TransientError(f"{path.name} arrived with the wrong checksum, so it was not kept.")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _next_chunk(self) -> bytes:
        match self.receive(SILENCE_SECONDS):
            case "chunk", int(size):
                while len(self._buffer) < size:
                    if not self._fill(SILENCE_SECONDS):
                        raise DroppedError
                return self._take(size)
        raise DroppedError

    def _take(self, count: int) -> bytes:
        taken = bytes(self._buffer[:count])
        del self._buffer[:count]
        return taken

    def _fill(self, seconds: float) -> bool:
        # `select` fails on the high descriptors of a busy gateway.
        waiter = select.poll()
        waiter.register(self._incoming, select.POLLIN)
        if not waiter.poll(1000 * seconds):
            return False
        try:
            data = os.read(self._incoming, _CHUNK_BYTES)
        except ConnectionError:
            raise DroppedError from None
        if not data:
            raise DroppedError
        self._buffer += data
        self._heard_at = time.monotonic()
        return True

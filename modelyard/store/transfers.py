"""Many files on their way to or from S3, in parallel parts, watched from the calling thread."""

import hashlib
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from s3transfer.manager import TransferConfig, TransferManager

from modelyard.store.manifest import FileEntry

Advance = Callable[[int], None]
"""Told the bytes moved so far. It may raise to stop the transfers."""
PART_BYTES = 16 * 2**20


class Arrival:
    """A file whose parts come in any order. It is summed as far as it is whole, while that is still cached."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._digest = hashlib.sha256()
        self._position = self._summed = 0
        self._early: dict[int, int] = {}
        self._was_rewritten = False
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        self._position = position

    def write(self, chunk: bytes) -> None:
        with self._path.open("r+b") as file:  # thousands may be waiting, too many to keep open
            file.seek(self._position)
            file.write(chunk)
            if self._position < self._summed:  # a part that is tried again
                self._was_rewritten = True
            elif self._position > self._summed:
                self._early[self._position] = len(chunk)
            else:
                while chunk:
                    self._digest.update(chunk)
                    self._summed += len(chunk)
                    chunk = file.read(self._early.pop(self._summed, 0))

    @property
    def sha256(self) -> str:
        if self._was_rewritten or self._early:
            return FileEntry.of(self._path).sha256
        return self._digest.hexdigest()


class Batch:
    """Subscribes to its own transfers, whose threads call `on_progress` and `on_done`."""

    def __init__(self, manager: TransferManager, advance: Advance) -> None:
        self._manager = manager
        self._advance = advance
        self._unfinished = 0
        self._finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._moved = 0
        self._lock = threading.Lock()

    def upload(self, path: Path, bucket: str, key: str) -> None:
        self._manager.upload(str(path), bucket, key, subscribers=[self])
        self._unfinished += 1

    def download(self, bucket: str, key: str, arrival: Arrival) -> None:
        self._manager.download(bucket, key, arrival, subscribers=[self])
        self._unfinished += 1

    def wait(self) -> None:
        """Raises the first failure at once."""
        while self._unfinished:
            with suppress(queue.Empty):
                self._finished.get(timeout=0.2).result()
                self._unfinished -= 1
            self._advance(self._moved)

    def on_progress(self, bytes_transferred: int, **_: object) -> None:
        with self._lock:
            self._moved += bytes_transferred

    def on_done(self, future: Any, **_: object) -> None:
        self._finished.put(future)


@contextmanager
def transfers(client: Any, connections: int, advance: Advance) -> Iterator[Batch]:
    """An error in the block cancels what is under way, and aborts its multipart uploads."""
    config = TransferConfig(
        multipart_threshold=PART_BYTES,
        multipart_chunksize=PART_BYTES,
        max_request_concurrency=connections,
        max_submission_concurrency=connections,
        io_chunksize=2**20,
        max_io_queue_size=64,
    )
    with TransferManager(client, config) as manager:
        yield Batch(manager, advance)

"""What a Job keeps in S3, since its pod may vanish: its resume folder, its build, and a request to stop."""

import shutil
import threading
from pathlib import Path

from modelyard.core.errors import DamagedError
from modelyard.core.formats import Stored
from modelyard.store.bucket import Bucket
from modelyard.store.config import StoreSettings
from modelyard.store.manifest import Manifest, files_in

_PREFIX = "jobs"


class _Index(Stored):
    """The list of saved files. It is written last, so that it never names a state that is only partly uploaded."""

    files: list[str]


def stored_keys(store: StoreSettings) -> list[str]:
    return Bucket(store, _PREFIX).folders()


class JobStorage:
    def __init__(self, store: StoreSettings, key: str) -> None:
        self._bucket = Bucket(store, _PREFIX)
        self._key = key
        self._files, self._index, self._build = f"{key}/resume", f"{key}/resume.json", f"{key}/build.json"
        self._stop = f"{key}/stop"
        self._saved: dict[str, tuple[int, int]] = {}
        self._saving = threading.Lock()

    def restore(self, folder: Path) -> None:
        """Download the saved state into an empty folder. A damaged state is dropped, and the work is redone."""
        found = self._bucket.get(self._index)
        try:
            names = _Index.from_bytes(found[0], self._bucket.address(self._index)).files if found else []
            for name in names:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            self._bucket.download(
                {f"{self._files}/{name}": folder / name for name in names}, _ignore_progress
            )
        except DamagedError:
            shutil.rmtree(folder)
            folder.mkdir()
        self._saved = _state(folder)

    def save(self, folder: Path) -> None:
        """Upload the files that changed. If the worker is writing at that moment, keep the state that was saved
        before."""
        with self._saving:
            try:
                state = _state(folder)
                if state == self._saved or state != _state(folder):
                    return
                changed = [name for name in state if state[name] != self._saved.get(name)]
                self._bucket.upload(
                    {f"{self._files}/{name}": folder / name for name in changed}, _ignore_progress
                )
            except FileNotFoundError:
                return
            self._bucket.put(self._index, _Index(files=list(state)).model_dump_json().encode())
            outdated = self._bucket.objects(self._files).keys() - state.keys()
            self._bucket.delete([f"{self._files}/{name}" for name in outdated])
            self._saved = state

    def put_build(self, staged: Manifest) -> None:
        self._bucket.put(self._build, staged.model_dump_json().encode())

    def build(self) -> Manifest | None:
        found = self._bucket.get(self._build)
        return Manifest.from_bytes(found[0], self._bucket.address(self._build)) if found else None

    def ask_to_stop(self) -> None:
        self._bucket.put(self._stop, b"")

    def withdraw_stop(self) -> None:
        self._bucket.delete([self._stop])

    def relay_stop(self, file: Path) -> None:
        """Make the file that the worker looks for, if it has been asked to stop."""
        if self._bucket.get(self._stop):
            file.touch()

    def clear(self) -> None:
        self._bucket.delete([self._index, self._build])
        self._bucket.abort_uploads(self._key)
        self._bucket.delete([f"{self._key}/{name}" for name in self._bucket.objects(self._key)])


def _state(folder: Path) -> dict[str, tuple[int, int]]:
    stats = {name: path.stat() for name, path in files_in(folder).items()}
    return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def _ignore_progress(_moved: int) -> None:
    pass

"""From an address in a stored spec to files on this machine."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from modelyard.errors import DamagedError, InputError
from modelyard.lifecycle import snapshots
from modelyard.lifecycle.addresses import Content, is_local
from modelyard.lifecycle.scratch import scratch_space
from modelyard.pipeline.step import Step
from modelyard.sources.datasets import fetch_dataset, pin_dataset
from modelyard.sources.models import pin_model
from modelyard.sources.pinned import PinnedSource
from modelyard.store.folders import FolderReference
from modelyard.store.manifest import Manifest


@dataclass(frozen=True)
class Input:
    reference: FolderReference
    identity: object
    """Equal for equal content. For data that leaves out the files' names."""

    @property
    def revision(self) -> str:
        """A commit, or the key of the copy in the store."""
        return self.reference.key if isinstance(self.reference, Manifest) else self.reference.revision

    @property
    def files(self) -> list[str]:
        return sorted(self.reference.files)


def model_input(step: Step, address: str) -> Input:
    source = _source(step, address, lambda: pin_model(address, step.yard.settings.trust))
    if isinstance(source, str):
        return Input(_copy_in_store(step, address, source, "model"), source)
    return Input(source, [source.revision, sorted(source.files)])


def model_folder(step: Step, address: str) -> Path:
    return step.yard.site.folders.open(model_input(step, address).reference, step.reporter)


def data_input(step: Step, address: str) -> Input:
    source = _source(step, address, lambda: pin_dataset(address))
    if isinstance(source, str):
        manifest = _copy_in_store(step, address, source, "data")
        identity = [(Path(name).suffixes[-2:], entry.sha256) for name, entry in manifest.files.items()]
        return Input(manifest, identity)
    return Input(source, [source.revision, sorted(source.files)])


def data_folder(step: Step, data: Input, downloads: Path) -> Path:
    if isinstance(data.reference, Manifest):
        return step.yard.store.open(data.reference, step.reporter)
    fetch_dataset(data.reference, downloads, step.reporter)
    return downloads


def _source(step: Step, address: str, pin: Callable[[], PinnedSource]) -> str | PinnedSource:
    source = step.yard.submissions.get(step.submission.id).sources.get(address)
    if source is None:
        source = step.yard.submissions.pin_source(step.submission.id, address, {"pinned": pin().model_dump()})
    return str(source["key"]) if "key" in source else PinnedSource.model_validate(source["pinned"])


def _copy_in_store(step: Step, address: str, key: str, content: Content) -> Manifest:
    """A damaged copy is made again, if the original is still what it was."""
    manifest = step.yard.store.find(key)
    if manifest and not step.yard.store.damaged_files(manifest):
        return manifest
    if is_local(address):
        path = Path(address)
        with suppress(InputError), scratch_space(step.yard) as scratch:
            files = (
                snapshots.data_files_at(path)
                if content == "data"
                else snapshots.model_files_at(step.yard, path)
            )
            if snapshots.snapshot_key(files) == key:
                return snapshots.snapshot(step.yard, scratch, files)
    raise DamagedError(
        f"The stored copy of {address} is damaged, and the original has changed. Submit it again."
    )

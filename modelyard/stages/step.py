"""What a stage receives (`Step`) and returns (`Product`), and how it finds its inputs.

Stages build artifacts through `Step.obtain`, which reuses a stored one, so that nothing is built twice.
"""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from modelyard.checkpoints.dequantizing import can_dequantize, dequantize
from modelyard.checkpoints.files import read_json
from modelyard.core.errors import ConflictError, DamagedError, InputError
from modelyard.core.reporting import Reporter
from modelyard.core.schema import Section
from modelyard.datasets.picture_files import fetch_with_pictures, is_picture_copy
from modelyard.installation import snapshots
from modelyard.installation.addresses import Content, is_local, picture_columns
from modelyard.installation.snapshots import intact, scratch_space
from modelyard.installation.spec import ModelSpec, WeightsSpec, spec_of, weights_spec_of
from modelyard.installation.stages import BASE_MODEL, Records, ResultT, Stage
from modelyard.installation.yard import Yard
from modelyard.registry.records import Submission
from modelyard.store.manifest import Manifest, artifact_key
from modelyard.store.sources.datasets import pin_dataset
from modelyard.store.sources.models import FolderReference, is_weights, outline_model, pin_model
from modelyard.store.sources.remote import PinnedSource


@dataclass(frozen=True)
class Product:
    """What a stage made. `Product()` is the result of a stage that the spec gives nothing to do."""

    key: str | None = None
    summary: dict[str, Any] = field(default_factory=dict)
    cached: bool = False
    location: str | None = None
    pictures: Mapping[str, bytes] = field(default_factory=dict)
    """The artifact's PNG files, by name."""
    refusal: str | None = None
    """Why a blocking check failed, if one did. The run sets this, and the submission goes no further."""


@dataclass(frozen=True)
class PipesLink:
    environment: Mapping[str, str]
    """Tells a worker which run it reports to."""
    deliver: Callable[[Any], None]


def _no_pipes() -> AbstractContextManager[PipesLink]:
    """Outside a Dagster run, a worker has nobody to report to."""
    return nullcontext(PipesLink({}, lambda _: None))


@dataclass(frozen=True)
class Step:
    yard: Yard
    submission: Submission
    reporter: Reporter
    open_pipes: Callable[[], AbstractContextManager[PipesLink]] = _no_pipes
    rerun_id: str | None = None
    """Becomes part of the scores' keys, so that a rerun measures the model again instead of reusing its scores."""

    @cached_property
    def spec(self) -> ModelSpec:
        return spec_of(self.submission)

    @cached_property
    def weights_spec(self) -> WeightsSpec:
        """The spec, for the work that only a model with weights has."""
        return weights_spec_of(self.submission)

    @property
    def compute_profile(self) -> str:
        return self.spec.compute or self.yard.settings.compute.default

    @property
    def computes_here(self) -> bool:
        return self.yard.settings.compute.profile(self.compute_profile).is_local

    @property
    def is_classifier(self) -> bool:
        """Whether the base model is a text encoder. That is known once its stage has run."""
        return self.spec.has_weights and self.result_of(BASE_MODEL).is_encoder

    def key_of(self, stage: Stage[Any]) -> str | None:
        """The key of what an earlier stage made, or None if it had nothing to do."""
        return self._records_with(stage)[stage.name].key

    def result_of(self, stage: Stage[ResultT]) -> ResultT:
        return stage.parse(self._records_with(stage)[stage.name].summary)

    def _records_with(self, stage: Stage[Any]) -> Records:
        recorded = self.yard.journal.stages(self.submission.id)
        if stage.name not in recorded:
            raise ConflictError(f"{self.submission.id} has no {stage.name} yet. Materialize that asset too.")
        return recorded

    def manifest_of(self, key: str) -> Manifest:
        manifest = self.yard.store.find(key)
        if manifest is None:
            raise DamagedError(f"The stored {key} is gone. Materialize the assets upstream, or run `retry`.")
        return manifest

    def folder_of(self, key: str) -> Path:
        return self.yard.store.open(self.manifest_of(key), self.reporter)

    def kept(self, stage: Stage[Any]) -> Product | None:
        """What this submission's stage made before, if that is still stored and intact.

        A newer release may compute another key from the same spec. Only new submissions use that key: the
        model that an id names does not change when it is redeployed or materialized again.
        """
        recorded = self.yard.journal.stages(self.submission.id).get(stage.name)
        if recorded is None or recorded.key is None or self.yard.store.find(recorded.key) is None:
            return None

        def give_up() -> Manifest:
            raise DamagedError(f"The stored {recorded.key} is damaged.")

        try:
            return replace(self.obtain(recorded.key, give_up), summary=recorded.summary)
        except DamagedError:
            return None

    def obtain(self, key: str, build: Callable[[], Manifest]) -> Product:
        """Take a hold on the artifact, and call `build` unless it is already stored and intact.

        If several runs ask for the same key at once, one builds it and the others wait.
        """
        self.yard.holds.add(key, self.submission.id, self.submission.attempt)
        with self.yard.leases.hold(key, waiting=self.waiting_for("another run that builds the same")):
            stored = self.yard.store.find(key)
            found = intact(self.yard, key)
            if stored and not found:
                self.reporter.warn(f"The stored {key} is damaged, and is built again.")
            manifest = found or build()
        store = self.yard.store
        pictures = {name: store.read(manifest, name) for name in manifest.files if name.endswith(".png")}
        return Product(key, manifest.summary, found is not None, store.location(manifest), pictures)

    def obtain_here(self, key: str, build: Callable[[Path, Path], Section | dict[str, Any]]) -> Product:
        """Obtain an artifact that this process builds: `build(output, resume)` fills a folder and summarizes it."""

        def build_and_publish() -> Manifest:
            resume = self.yard.home.folder("resume", key)
            with scratch_space(self.yard) as scratch:
                output = scratch.new_folder()
                summary = build(output, resume)
                plain = summary if isinstance(summary, dict) else summary.model_dump(mode="json")
                manifest = self.yard.store.publish(key, output, plain, self.reporter)
            shutil.rmtree(resume)
            return manifest

        return self.obtain(key, build_and_publish)

    def waiting_for(self, what: str) -> Callable[[int], None]:
        return lambda place: self.reporter.progress(
            f"waiting for {what} (place {place} in the queue)", 0, None
        )


# Resolving the addresses in a stored spec to files on this machine.


@dataclass(frozen=True)
class Input:
    reference: FolderReference
    identity: object
    """The value that goes into artifact keys. It is equal for equal content, and ignores the names of data files."""
    revision: str
    """A commit, or the key of the copy in the store."""

    @property
    def files(self) -> list[str]:
        """Its files, without the pictures that a dataset's rows name."""
        return sorted(name for name in self.reference.files if not is_picture_copy(name))


def model_input(step: Step, address: str) -> Input:
    """A model as training and conversion read it. To be fine-tuned, one in MXFP4 or FP8 is first stored in 16 bits."""
    model = published_model(step, address)
    if not step.weights_spec.is_fine_tuned or "config.json" not in model.files:
        return model
    if not can_dequantize(read_json(small_files(step, model.reference) / "config.json")):
        return model

    def unpack(output: Path, _resume: Path) -> dict[str, str]:
        dequantize(step.yard.folders.open(model.reference, step.reporter), output, step.reporter)
        return {"address": address, "revision": model.revision}

    key = artifact_key("dequantized_model", "1", model=model.identity)
    step.obtain_here(key, unpack)
    return Input(step.manifest_of(key), key, model.revision)


def small_files(step: Step, reference: FolderReference) -> Path:
    """A folder with a model's configuration and tokenizer. No weights are downloaded for it."""
    if isinstance(reference, PinnedSource):
        files = reference.files.items()
        small = {name: file for name, file in files if not is_weights(name.removesuffix(".index.json"))}
        reference = reference.model_copy(update={"files": small})
    return step.yard.folders.open(reference, step.reporter)


def published_model(step: Step, address: str) -> Input:
    source = _source(step, address, lambda: pin_model(address, step.yard.settings.trust))
    if isinstance(source, str):
        return Input(_copy_in_store(step, address, source, "model"), source, source)
    identity = [source.revision, sorted(source.files)]
    if step.yard.settings.store.archive_base_models:
        return Input(_archived(step, source, identity), identity, source.revision)
    return Input(source, identity, source.revision)


def model_folder(step: Step, address: str) -> Path:
    return step.yard.folders.open(model_input(step, address).reference, step.reporter)


@contextmanager
def model_outline(step: Step, address: str) -> Iterator[Path]:
    """Open a model's configuration, tokenizer and tensor headers. Weights are not fetched if workers run elsewhere."""
    reference = model_input(step, address).reference
    if step.computes_here or isinstance(reference, Manifest):
        yield step.yard.folders.open(reference, step.reporter)
        return
    with scratch_space(step.yard) as scratch:
        outline_model(reference, step.yard.home.folder("models"), scratch.folder, step.reporter)
        yield scratch.folder


def data_input(step: Step, address: str) -> Input:
    source = _source(step, address, lambda: pin_dataset(address))
    if isinstance(source, str):
        manifest = _copy_in_store(step, address, source, "data")
        identity = [(Path(name).suffixes[-2:], entry.sha256) for name, entry in manifest.files.items()]
        return Input(manifest, identity, source)
    return Input(source, [source.revision, sorted(source.files)], source.revision)


def data_folder(step: Step, data: Input, downloads: Path) -> Path:
    if isinstance(data.reference, Manifest):
        return step.yard.store.open(data.reference, step.reporter)
    fetch_with_pictures(data.reference, downloads, step.reporter, picture_columns(step.submission.document))
    return downloads


def _source(step: Step, address: str, pin: Callable[[], PinnedSource]) -> str | PinnedSource:
    source = step.yard.submissions.get(step.submission.id).sources.get(address)
    if source is None:
        source = step.yard.submissions.pin_source(step.submission.id, address, {"pinned": pin().model_dump()})
    return str(source["key"]) if "key" in source else PinnedSource.model_validate(source["pinned"])


def _archived(step: Step, source: PinnedSource, identity: object) -> Manifest:
    """Copy a remote model into the store, so that its source is never needed again."""

    def copy(output: Path, _resume: Path) -> dict[str, str]:
        folder = step.yard.folders.open(source, step.reporter)
        for done, name in enumerate(source.files):
            step.reporter.progress("archiving", done, len(source.files))
            (output / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, output / name)
        return {"address": source.address, "revision": source.revision}

    key = artifact_key("archived_model", "1", model=identity)
    step.obtain_here(key, copy)
    return step.manifest_of(key)


def _copy_in_store(step: Step, address: str, key: str, content: Content) -> Manifest:
    """Find the snapshot of a local input. A damaged one is made again, if the original has not changed."""
    manifest = step.yard.store.find(key)
    if manifest and not step.yard.store.damaged_files(manifest):
        return manifest
    if is_local(address):
        path = Path(address)
        with suppress(InputError), scratch_space(step.yard) as scratch:
            files = (
                snapshots.data_files_at(path, picture_columns(step.submission.document))
                if content == "data"
                else snapshots.model_files_at(step.yard, path)
            )
            if snapshots.snapshot_key(files) == key:
                return snapshots.snapshot(step.yard, scratch, files)
    raise DamagedError(
        f"The stored copy of {address} is damaged, and the original has changed. Submit it again."
    )

"""Prepares a spec's dataset and trains its adapter and reward model, or imports those that were trained elsewhere."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelyard.backends.interfaces import WorkRequest
from modelyard.chat.classifier import Embedding, TextTokenizer
from modelyard.chat.config import ChatFormat
from modelyard.chat.pictures import PICTURES_FOLDER, PictureError, picture_reference
from modelyard.checkpoints.inspection import inspect_adapter, inspect_model
from modelyard.core.errors import InputError
from modelyard.datasets.config import DatasetConfig, DatasetSummary, LengthSummary
from modelyard.datasets.labels import LabelledTexts
from modelyard.datasets.lengths import TEXT_WINDOW, text_lengths, token_lengths
from modelyard.datasets.picture_files import addresses_in_file, is_picture_copy
from modelyard.datasets.pictures import PictureLoader
from modelyard.datasets.prepare import prepare, write_preview
from modelyard.datasets.rows import HELD_OUT_FILE, REJECTS_FILE, TRAIN_FILE, as_line, read_rows
from modelyard.evaluation.training_rows import examples_in, with_corrections
from modelyard.installation import addresses
from modelyard.installation.addresses import REQUESTS, VOTES, as_list
from modelyard.installation.snapshots import row_corrections, scratch_space
from modelyard.installation.spec import RewardTraining, WeightsSpec
from modelyard.installation.stages import (
    ADAPTER,
    BASE_MODEL,
    DATASET,
    ImportedAdapter,
    PreparedDataset,
    Stage,
)
from modelyard.stages.checkpoint import check_gate_fits
from modelyard.stages.step import (
    Input,
    Product,
    Step,
    data_folder,
    data_input,
    model_folder,
    model_input,
    model_outline,
)
from modelyard.stages.teacher import REPLIES_FILE, stored_teacher
from modelyard.stages.workers import build_in_worker
from modelyard.store.manifest import Manifest, artifact_key, files_in
from modelyard.store.sources.datasets import is_remote
from modelyard.store.sources.models import FolderReference
from modelyard.training.config import TrainingConfig, TrainSummary, TrainTask, check_method
from modelyard.training.plan import ModelShape, check_fits
from modelyard.training.preparation import encoder_for

_NO_EFFECT_ON_WEIGHTS = {
    "continue_from",
    "checkpoint_seconds",
    "gradient_checkpointing",
    "report_to",
    "shard",
}


def with_lengths(
    step: Step, rows: Product, training: TrainingConfig, address: str, chat_format: ChatFormat
) -> PreparedDataset:
    """The rows' summary, with their lengths in the tokens of the model at `address`.

    Lengths are stored apart from the rows, so that models with other tokenizers share a dataset and its split.
    """

    def measure(*_: Path) -> LengthSummary:
        folder = step.folder_of(str(rows.key))
        with model_outline(step, address) as model:
            if training.classifies(info := inspect_model(model, step.yard.settings.trust)):
                data = LabelledTexts.read(folder)
                data.check(DatasetSummary.model_validate(rows.summary).layout)
                embedding = Embedding.stated_by(model, training.length_limit(info.text_length))
                return text_lengths(folder, data.rule, TextTokenizer(model, embedding), embedding.max_length)
            encoder = encoder_for(folder, model, address, chat_format, training.traits)
            limit = training.length_limit(ModelShape.read(model).context_length)
            return token_lengths(folder, encoder, limit, training.max_length or TEXT_WINDOW)

    key = artifact_key(
        "token_lengths",
        DATASET.version,
        dataset=rows.key,
        model=model_input(step, address).identity,
        chat_format=chat_format,
        max_length=training.max_length,
    )
    return DATASET.parse(rows.summary | {"lengths": step.obtain_here(key, measure).summary})


def origins_of_rows(step: Step) -> dict[str, str | None]:
    addresses = as_list(step.weights_spec.dataset)
    votes = [step.submission.sources[address]["key"] for address in addresses if address.startswith(VOTES)]
    return {"sources": ", ".join(addresses), "vote_snapshot": ", ".join(votes) or None}


def prepare_data(step: Step, config: WeightsSpec | RewardTraining, replies: str | None = None) -> Product:
    """Read and split the rows, and refuse them if the training method cannot learn from their kind.

    `replies` is the key of what a teacher wrote for the rows that have only a prompt.
    """
    text_only = _text_only_sources(step, config)

    def build(output: Path, resume: Path) -> DatasetSummary:
        teacher = stored_teacher(files_in(step.folder_of(replies))) if replies else None
        loader = picture_loader(step, list(map(step.folder_of, text_only)))
        return prepare(dataset_files(step, config, resume), config, output, step.reporter, teacher, loader)

    # The replies count by their content, so that a version which inherits them also shares the rows and the adapter.
    taught = {"replies": step.manifest_of(replies).files[REPLIES_FILE].sha256} if replies else {}
    identity = dataset_identity(step, config) | taught | ({"text_only": text_only} if text_only else {})
    rows = step.obtain_here(DATASET.key(**identity), build)
    if (downloads := _downloads(step)).exists():
        shutil.rmtree(downloads, ignore_errors=True)
        step.yard.holds.drop(step.submission.id, downloads.name, step.submission.attempt)
    check_method(config.training, DatasetSummary.model_validate(rows.summary).kind)
    return _corrected(step, rows)


def dataset_identity(step: Step, config: DatasetConfig) -> dict[str, object]:
    """What a dataset's rows depend on: the content of its files and pictures, and how they are read."""
    fetched = _fetched_pictures(step, config)
    return {
        **({"fetched_pictures": fetched} if fetched else {}),
        "data": [data_input(step, address).identity for address in as_list(config.dataset)],
        "reading": config.model_dump(include=set(DatasetConfig.model_fields) - {"dataset"}),
    }


def _text_only_sources(step: Step, config: WeightsSpec | RewardTraining) -> list[str]:
    """The keys of the stored requests and votes whose rows with pictures are left out, since the model cannot see.

    Any caller can send a picture, and that must not stop a text model from learning the rest.
    """
    recorded = (address for address in as_list(config.dataset) if address.startswith((REQUESTS, VOTES)))
    keys = (data_input(step, address).revision for address in recorded)
    found = [key for key in keys if any(map(is_picture_copy, step.manifest_of(key).files))]
    return [] if found and not config.training.traits.scores and step.result_of(BASE_MODEL).sees else found


def picture_loader(step: Step, text_only: Collection[Path] = ()) -> PictureLoader:
    return PictureLoader(step.yard.settings.pictures.allowed_hosts, _downloads(step), text_only=text_only)


def _downloads(step: Step) -> Path:
    """Where the pictures that are fetched wait until the dataset is prepared, so that a retry goes on from there."""
    return step.yard.home.folder("resume") / f"pictures-{step.submission.id}"


def _fetched_pictures(step: Step, config: DatasetConfig) -> dict[str, str]:
    """The hash of each picture that the rows name by a URL. A URL can stay the same while its picture changes."""
    if not (loader := picture_loader(step)).hosts:
        return {}
    found, columns = {}, as_list(config.columns.images)
    with scratch_space(step.yard) as scratch:
        files = dataset_files(step, config, scratch.folder).values()
        urls = [url for path in files for url in addresses_in_file(path, columns) if is_remote(url)]
    if (
        urls
    ):  # like any unfinished work, the folder then waits for a retry, and `gc` deletes it after a teardown
        step.yard.holds.add(_downloads(step).name, step.submission.id, step.submission.attempt)
    for done, url in enumerate(urls):
        step.reporter.progress("fetching pictures", done, len(urls))
        with suppress(PictureError):  # reading the row will report it
            found[url] = picture_reference(loader.fetch(url))
    return found


def dataset_files(step: Step, config: DatasetConfig, downloads: Path) -> dict[str, Path]:
    """The files of a spec's dataset, by the names that messages give them."""
    files: dict[str, Path] = {}
    for number, address in enumerate(as_list(config.dataset)):
        folder = data_folder(step, source := data_input(step, address), downloads / str(number))
        files |= {_display_name(address, source, name): folder / name for name in source.files}
    return files


def _corrected(step: Step, rows: Product) -> Product:
    """The rows with the replies that `correct` gave them.

    The split stays as it is, so versions from before and after are measured on the same prompts. Only the corrections
    that apply are in the key, so those of another dataset cause no training.
    """
    if not (corrections := row_corrections(step.yard)):
        return rows
    sides = [step.folder_of(str(rows.key)) / name for name in (TRAIN_FILE, HELD_OUT_FILE)]
    ids = (each.id for side in sides for row in read_rows(side) for each in examples_in(row))
    if not (used := [id for id in ids if id in corrections]):
        return rows
    note = f"{len(used):,} of its replies are those that `modelyard correct` gave."
    step.reporter.info(note)

    def build(output: Path, _resume: Path) -> dict[str, Any]:
        shutil.copyfile(sides[0].with_name(REJECTS_FILE), output / REJECTS_FILE)
        for side in sides:
            with (output / side.name).open("wb") as file:
                file.writelines(as_line(with_corrections(row, corrections)) for row in read_rows(side))
        if (pictures := sides[0].with_name(PICTURES_FOLDER)).exists():
            shutil.copytree(pictures, output / PICTURES_FOLDER, copy_function=shutil.copyfile)
        return rows.summary | {"preview": write_preview(output), "notes": [*rows.summary["notes"], note]}

    return step.obtain_here(
        DATASET.key(rows=rows.key, corrections={id: corrections[id] for id in used}), build
    )


def _display_name(address: str, source: Input, name: str) -> str:
    is_the_file = len(source.files) == 1 and address.endswith(name)
    return address if is_the_file else f"{address.rstrip('/')}/{name}"


def train(
    step: Step,
    stage: Stage[Any],
    config: WeightsSpec | RewardTraining,
    address: str,
    chat_format: ChatFormat,
    keys: dict[str, str | None],
    lengths: LengthSummary,
) -> Product:
    """Train the model at `address` in a worker. `keys` maps each input's role, such as "dataset", to its artifact."""
    training, longest = config.training, lengths.longest_example or lengths.max_length
    data = DatasetSummary.model_validate(step.manifest_of(str(keys["dataset"])).summary, extra="ignore")
    task = TrainTask(
        training=training,
        chat_format=chat_format,
        skip_bad_rows=config.skip_bad_rows,
        exact_share=data.exact_share,
        has_classes=data.layout == "classification",
        trust=step.yard.settings.trust,
        run_name=step.submission.id,
        base_model_name=address.partition("@")[0],
    )
    settings = training.model_dump(exclude=_NO_EFFECT_ON_WEIGHTS)
    key = stage.key(inputs=keys, training=settings, chat_format=chat_format)
    stopped_key = stage.stopped_key(step.submission)

    def build() -> Manifest:
        inputs: dict[str, FolderReference] = {"base_model": model_input(step, address).reference}
        inputs |= {name: step.manifest_of(key) for name, key in keys.items() if key and name not in inputs}
        if step.computes_here:  # on another machine, the worker does this check
            check_fits(model_folder(step, address), training, longest)
        if stage is ADAPTER:
            check_gate_fits(step)
        disk_bytes = _disk_to_train(inputs["base_model"], inputs["dataset"])
        if data.pictures:
            # The vision tower's output is kept: a vector for each token, or four in Qwen3-VL, mostly in 16 bits.
            with model_outline(step, address) as model:
                disk_bytes += int(data.pictures * lengths.mean * ModelShape.read(model).width * 8)
        request = WorkRequest(
            key,
            "train",
            task.model_dump(mode="json"),
            inputs,
            disk_bytes,
            training.processes,
            longest,
            nodes=training.nodes,
        )
        follows = stage is ADAPTER and step.computes_here and step.submission.until != "adapter"
        return build_in_worker(step, replace(request, conversion_follows=follows), stopped_key)

    # An earlier try may have been stopped, and have failed before it could record that.
    product = step.obtain(stopped_key if step.yard.store.find(stopped_key) else key, build)
    if step.yard.store.find(stopped_key):
        product = replace(product, key=stopped_key)
        step.yard.holds.drop(step.submission.id, key, step.submission.attempt)
    if product.cached:
        for warning in TrainSummary.model_validate(product.summary, extra="ignore").warnings:
            step.reporter.warn(warning)
    return product


def _disk_to_train(model: FolderReference, dataset: FolderReference) -> int:
    """Estimate the bytes of the tokenized rows, and two checkpoints of an adapter with its optimizer.

    Pickled weights are also rewritten as safetensors.
    """
    weights, rows = (sum(file.size or 0 for file in each.files.values()) for each in (model, dataset))
    is_pickled = any(name.startswith("pytorch_model") for name in model.files)
    return weights // 10 + weights * is_pickled + 3 * rows


def parent_adapter(step: Step) -> Product:
    """The adapter that the spec names in `training.continue_from` or `adapter`, or an empty product if none."""
    spec = step.weights_spec
    if source := step.submission.sources.get(f"{addresses.ADAPTER_OF}{spec.training.continue_from}"):
        if source["base_model"] != step.key_of(BASE_MODEL):
            raise InputError(
                f"training.continue_from: {spec.training.continue_from} was trained on another base model or "
                f"revision. Start the spec with `from: {spec.training.continue_from}` to use the same."
            )

        def gone() -> Manifest:
            raise InputError(
                f"The adapter of {spec.training.continue_from} is damaged. Redeploy that one first."
            )

        return step.obtain(source["key"], gone)
    if spec.adapter is None:
        return Product()
    with model_outline(step, spec.base_model) as model:
        info = inspect_adapter(model_folder(step, spec.adapter), model, step.yard.settings.trust)
    key = ADAPTER.key(files=model_input(step, spec.adapter).identity)
    imported = ImportedAdapter(address=spec.adapter, peft_type=info.method, rank=info.rank)
    # A picture that came with the folder is not our loss curve.
    return replace(copy_model(step, key, spec.adapter, imported.model_dump()), pictures={})


def copy_model(step: Step, key: str, address: str, summary: dict[str, Any]) -> Product:
    def build(output: Path, _resume: Path) -> dict[str, Any]:
        shutil.copytree(
            model_folder(step, address), output, dirs_exist_ok=True, copy_function=shutil.copyfile
        )
        return summary

    return step.obtain_here(key, build)

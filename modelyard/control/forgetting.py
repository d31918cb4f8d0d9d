"""`forget`: erases the rows that contain a text, and replaces the models that learned from them.

Nothing is erased until every live model has a successor in service. Each step is safe to repeat, and the stored
datasets, which show which models learned the text, are deleted last. So if `forget` is killed, running it again
finishes the work.
"""

import hashlib
import json
import posixpath
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from modelyard.chat.pictures import media_type, picture_reference
from modelyard.control import actions, promotion
from modelyard.control.cleanup import (
    BACKUP_LEASE,
    CHECKPOINT_PREFIX,
    SUSPECTS_HOLDER,
    collect_garbage,
    delete_if_unheld,
)
from modelyard.control.intake import submit
from modelyard.control.runs import is_winding_down, run_lease, runner_lease
from modelyard.control.uploads import list_uploads, upload_key
from modelyard.control.views import REPORT_PREFIX
from modelyard.core.disk import RESERVE_FILE
from modelyard.core.documents import Document
from modelyard.core.errors import ConflictError, DamagedError, InputError, ModelyardError
from modelyard.core.phrase import Phrase
from modelyard.core.reporting import SILENT, Reporter
from modelyard.datasets.config import DatasetConfig
from modelyard.datasets.picture_files import (
    addresses_in_file,
    addresses_in_record,
    copies_named,
    copy_name,
    fetch_with_pictures,
    is_picture_copy,
    pictures_beside,
    without_pictures,
)
from modelyard.datasets.pictures import PictureLoader
from modelyard.datasets.prepare import prepare
from modelyard.datasets.reading import DatasetReader
from modelyard.datasets.rows import HELD_OUT_FILE, REJECTS_FILE, TRAIN_FILE
from modelyard.installation.addresses import REQUESTS, TAUGHT_BY, UPLOAD, VOTES, as_list
from modelyard.installation.snapshots import Scratch, copy_files, row_corrections, scratch_space, snapshot
from modelyard.installation.spec import RewardTraining, WeightsSpec, spec_of
from modelyard.installation.stages import BUILT_FROM_ROWS, TEACHER, due_scores
from modelyard.installation.yard import Yard
from modelyard.registry import erasure, pictures
from modelyard.registry.erasure import Count
from modelyard.registry.leases import Leases
from modelyard.registry.records import Status, Submission, Until
from modelyard.stages.teacher import stored_teacher
from modelyard.store.manifest import Manifest, files_in
from modelyard.store.sources.remote import PinnedSource

_REASON = "it learned from rows that were forgotten"
_FILES, _DATASET = "files-", "dataset-"
_WEIGHT_PREFIXES = ("adapter-", "reward_model-", CHECKPOINT_PREFIX)
_WEIGHT_FILES = (".safetensors", ".gguf", ".bin", ".onnx", ".onnx_data")
_VOCABULARY_FILES = ("tokenizer", "vocab", "merges", "special_tokens", "added_tokens", "chat_template")
# This is longer than any other lease, so by the time that a killed `forget` loses this lease, it has also lost
# those on its artifacts.
_LEASE_SECONDS = 28


@dataclass(frozen=True)
class Traces:
    """Where a phrase is stored, and which models learned from it."""

    tables: dict[str, Count]
    """How many of the registry's rows contain the phrase, by table."""
    datasets: dict[str, Count]
    """How many rows contain the phrase, by the address of each stored dataset that has any."""
    artifacts: set[str]
    """The keys of the artifacts that contain the phrase."""
    models: list[Submission]
    """The models that learned from the phrase or descend from one that did, oldest first."""
    retrained: dict[str, Until]
    """The models to train again: the live ones and those that they are built on, each with the stage to reach."""


def forget(
    yard: Yard,
    phrase: Phrase,
    actor: str,
    build: Callable[[Submission], object],
    erase_history: Callable[[set[str]], object],
    reporter: Reporter = SILENT,
) -> dict[str, str]:
    """Erase the phrase, and return each retrained model's successor.

    `build` runs a pending submission to its end. `erase_history` erases the phrase, and the previews of the given
    datasets, from Dagster's history.
    """
    if yard.leases.is_held(BACKUP_LEASE):
        raise ConflictError("A backup is being made, and nothing is deleted meanwhile. Try again after it.")
    if yard.leases.is_held("forget"):
        reporter.info("Waiting for another `forget`. If that one was killed, this takes half a minute.")
    with Leases(yard.database, _LEASE_SECONDS).hold("forget"):
        traces = find_traces(yard, phrase)
        _replace_sources(yard, traces, phrase)
        for id, reply in row_corrections(yard).items():
            if phrase.is_in(reply):  # or the successors would learn the phrase from the correction
                yard.requests.withdraw(id, None)
        successors = _replace_models(yard, traces, actor, build)

        erasure.erase_rows(yard.database, phrase)
        _replace_uploads(yard, traces := find_traces(yard, phrase), phrase)
        _replace_sources(yard, traces, phrase)
        # Whatever was submitted meanwhile may have learned the rows too.
        if late := [each.id for each in traces.models if each.status is not Status.TORNDOWN]:
            raise ConflictError(f"{', '.join(late)} read the rows meanwhile. Run `forget` again to finish.")
        datasets = _prepared_datasets(yard, traces)
        erasure.erase_quotations(yard.database, phrase, datasets)
        erase_history(datasets)
        _delete_artifacts(yard, traces, datasets)
        _clear_files(yard, phrase)
    return successors


def find_traces(yard: Yard, phrase: Phrase) -> Traces:
    """Find the rows that contain the phrase, and the models that learned from them. This changes nothing."""
    submissions, holds, configs = yard.submissions.find(), yard.holds.all(), _configs_by_key(yard)
    counts = {
        manifest.key: count
        for manifest in filter(None, map(yard.store.find, yard.store.all_keys()))
        if (count := _count(yard, manifest, phrase, configs.get(manifest.key, DatasetConfig()))).matching
    }
    names = {key: key for key in counts if key.startswith(_FILES)}
    names |= {key: holder for key in names for holder in holds.get(key, ()) if "://" in holder}
    models: dict[str, Submission] = {}
    # The models whose own adapter learned the phrase, and not only their reward model or a member of their blend.
    adapters: set[str] = set()
    for each in submissions:
        found = {key for key in counts if each.id in holds.get(key, ())}
        for address, source in each.sources.items():
            names |= dict.fromkeys(found & _keys_of(source), address)
        datasets = {key for key in found if key.startswith(_DATASET)}
        own, reward = (found & _training_keys(each, config) for config in _configs(each))
        if not (own or reward):  # its source files are remote, so these rows have not been counted yet
            names |= dict.fromkeys(datasets, f"the dataset of {each.id}")
        stage = yard.journal.stages(each.id).get("dataset") if datasets else None
        if own or (stage and stage.key in datasets) or spec_of(each).continues_from in adapters:
            adapters.add(each.id)
        if each.id in adapters or reward or datasets or models.keys() & spec_of(each).members:
            models[each.id] = each
    by_name: dict[str, Count] = {}
    for key, name in names.items():
        by_name[f"{name} ({key})" if name in by_name else name] = counts[key]
    learners = list(models.values())
    tables = erasure.count_rows(yard.database, phrase)
    return Traces(tables, by_name, set(counts), learners, _to_retrain(learners, adapters))


def obstacles(yard: Yard, traces: Traces, phrase: Phrase) -> list[str]:
    """The reasons why models could not be retrained without the rows, found by preparing their data as a run would."""
    found = []
    for model in traces.models:
        for config in _configs(model):
            if model.id not in traces.retrained or not config.dataset:
                continue
            try:
                with scratch_space(yard) as scratch:
                    files = {
                        f"{address}: {name}": path
                        for address in as_list(config.dataset)
                        for name, path in _rows_left(
                            yard, scratch, model.sources[address], config, phrase
                        ).items()
                    }
                    if not files:
                        raise InputError("No row would be left.")
                    teacher, id = None, config.teacher if isinstance(config, WeightsSpec) else None
                    if id and (replies := model.sources.get(TAUGHT_BY + id)):
                        teacher = stored_teacher(_without(yard, scratch, replies, DatasetConfig(), phrase))
                    prepare(
                        files,
                        config,
                        scratch.new_folder(),
                        SILENT,
                        teacher,
                        PictureLoader(yard.settings.pictures.allowed_hosts),
                    )
            except ModelyardError as error:
                found.append(f"{model.id} could not be trained again. {error}")
    return found


def files_holding(yard: Yard, phrase: Phrase) -> list[Path]:
    """The files in the home that contain the phrase.

    Weights and the disk's reserve are skipped because they contain no text, though their bytes spell any short phrase
    now and then. Vocabularies and chat templates are skipped because users did not write them.
    """
    datasets = {
        manifest.key: manifest
        for manifest in filter(None, map(yard.store.find, yard.store.all_keys()))
        if manifest.key.startswith((_FILES, _DATASET))
    }
    configs, found = _configs_by_key(yard), []
    for path in yard.home.root.rglob("*"):
        place = path.relative_to(yard.home.root).parts
        if (
            place[0] in ("models", RESERVE_FILE)
            or path.suffix in _WEIGHT_FILES
            or path.name.startswith(_VOCABULARY_FILES)
        ):
            continue
        with suppress(FileNotFoundError):  # it has just been deleted
            if path.name in datasets:
                config = configs.get(path.name, DatasetConfig())
                found += [path] if _count(yard, datasets[path.name], phrase, config).matching else []
            elif datasets.keys().isdisjoint(place) and path.is_file() and _file_holds(path, phrase):
                found.append(path)
    return found


def out_of_reach(yard: Yard, traces: Traces) -> list[str]:
    """The places that may contain the phrase, but that modelyard cannot change."""
    origins = {
        address
        for each in yard.submissions.find()
        for address, source in each.sources.items()
        if traces.artifacts & _keys_of(source) or _is_remote_data(each, address, traces)
    }
    places = [
        f"{address}: erase it there too, or the next submission reads it again"
        for address in sorted(origins)
        if not address.startswith((UPLOAD, VOTES, REQUESTS, TAUGHT_BY))
    ]
    places += [
        "backups, exported models and the output of `predict`",
        "external APIs, experiment trackers, and the history of a Dagster deployment of your own",
    ]
    manifests = filter(None, map(yard.store.find, yard.store.all_keys()))
    if pictures.count(yard.database) or any(
        is_picture_copy(name) for each in manifests for name in each.files
    ):
        places.append(
            "what pictures show: `forget` cannot read them, and erases one only with the rows whose text matches"
        )
    if yard.settings.registry.url:
        places.append("PostgreSQL's old row versions, until `VACUUM FULL`, and its backups")
    if yard.settings.store.url:
        places.append("older versions of objects, if the bucket keeps them")
    return places


# Which submissions read which files.


def _configs(submission: Submission) -> tuple[DatasetConfig, DatasetConfig]:
    """How its own dataset is read, and how its reward model's is."""
    if not isinstance(spec := spec_of(submission), WeightsSpec):
        return DatasetConfig(), DatasetConfig()
    return spec, spec.reward_model if isinstance(spec.reward_model, RewardTraining) else DatasetConfig()


def _config_for(submission: Submission, address: str) -> DatasetConfig | None:
    return next((config for config in _configs(submission) if address in as_list(config.dataset)), None)


def _keys_of(source: dict[str, Any]) -> set[str]:
    """A source's stored copy, and those that a `forget` has replaced but may not have deleted yet."""
    return {key for key in (source.get("key"), *source.get("replaces", ())) if key}


def _training_keys(submission: Submission, config: DatasetConfig) -> set[str]:
    return {
        key for address in as_list(config.dataset) for key in _keys_of(submission.sources.get(address, {}))
    }


def _configs_by_key(yard: Yard) -> dict[str, DatasetConfig]:
    """The config with which each stored copy of training data is read, by the copy's key."""
    return {
        key: config
        for each in yard.submissions.find()
        for config in _configs(each)
        for key in _training_keys(each, config)
    }


def _is_remote_data(submission: Submission, address: str, traces: Traces) -> bool:
    """Whether a model that learned the phrase was trained on this remote address."""
    learned = any(each.id == submission.id for each in traces.models)
    return (
        learned and "pinned" in submission.sources[address] and _config_for(submission, address) is not None
    )


def _to_retrain(models: list[Submission], adapters: set[str]) -> dict[str, Until]:
    needed: dict[str, Until] = {}
    for each in reversed(models):
        if each.status is Status.DEPLOYED:
            needed[each.id] = "endpoint"
        if each.id in needed:
            needed |= dict.fromkeys(spec_of(each).members, "endpoint")
            if (parent := spec_of(each).continues_from) in adapters:
                needed.setdefault(str(parent), "adapter")
    return {each.id: needed[each.id] for each in models if each.id in needed}


# Searching files, and copying them without the rows.


def _count(yard: Yard, manifest: Manifest, phrase: Phrase, config: DatasetConfig) -> Count:
    """Count an artifact's rows that contain the phrase. An artifact without rows, such as a report, is one row."""
    if manifest.key.startswith("base_model-") or any(name.endswith(_WEIGHT_FILES) for name in manifest.files):
        return Count(0, 0)
    files = files_in(yard.store.open(manifest))
    if manifest.key.startswith(_FILES):
        counts = [
            _count_records(name, path, config, phrase) for name, path in without_pictures(files).items()
        ]
        return Count(sum(each.matching for each in counts), sum(each.total for each in counts))
    if not manifest.key.startswith(_DATASET):
        return Count(
            int(phrase.is_in(manifest.summary) or any(_file_holds(path, phrase) for path in files.values())),
            1,
        )
    matches = []
    for name in files.keys() & {TRAIN_FILE, HELD_OUT_FILE, REJECTS_FILE}:
        with files[name].open(encoding="utf-8", newline="\n") as lines:
            matches += [
                phrase.is_in(json.loads(line)["record"] if name == REJECTS_FILE else line) for line in lines
            ]
    return Count(sum(matches), len(matches))


def _count_records(name: str, path: Path, config: DatasetConfig, phrase: Phrase) -> Count:
    matches = [phrase.is_in(record) for record in _records(name, path, config)]
    if any(matches) or not phrase.is_in_file(path):
        return Count(sum(matches), len(matches))
    # No row's text matches, so the phrase is either in the rows' structure, such as a column name, or outside the
    # rows, such as a title above the header.
    is_structure = any(phrase.is_spelled_in(repr(record)) for record in _records(name, path, config))
    return Count(0, len(matches)) if is_structure else Count(1, len(matches) + 1)


def _records(name: str, path: Path, config: DatasetConfig) -> Iterator[Any]:
    """Yield each record's fields, or its raw text if it could not be parsed."""
    if config.encoding == "auto":  # an upload may be in an encoding that a spec would have to name
        config = config.model_copy(update={"encoding": None})
    with suppress(InputError):  # a file that cannot be read was neither trained on nor accepted as an upload
        yield from (record.value for record in DatasetReader({name: path}, config).raw_records())


def _file_holds(path: Path, phrase: Phrase) -> bool:
    if is_picture_copy(path.as_posix()) or not phrase.is_in_file(path):
        return False
    if path.suffix in (".db", ".db-wal"):
        with suppress(sqlite3.DatabaseError):
            cells = [
                cell
                for cell in erasure.cells_in(path.with_suffix(".db"))
                if phrase.is_spelled_in(cell if isinstance(cell, str) else cell.decode(errors="replace"))
            ]
            return not cells or phrase.is_in(cells)  # if no cell has it, it is left over in a free page
    if path.suffix in (".json", ".jsonl"):
        text = path.read_text("utf-8", "replace")
        return phrase.is_in(text.split("\n") if path.suffix == ".jsonl" else text)
    return True


def _without(
    yard: Yard, scratch: Scratch, source: dict[str, Any], config: DatasetConfig, phrase: Phrase
) -> dict[str, Path]:
    """A source's files without the rows that contain the phrase.

    A file that has such rows is rewritten as JSON Lines, or left out if no row remains. A picture stays only if a
    remaining row names it.
    """
    columns = as_list(config.columns.images)
    if "key" not in source:
        pinned = PinnedSource.model_validate(source["pinned"])
        originals = fetch_with_pictures(pinned, scratch.new_folder(), SILENT, columns)
    elif manifest := yard.store.find(source["key"]):
        originals = without_pictures(files_in(yard.store.open(manifest)))
    else:
        raise DamagedError(f"The stored {source['key']} is gone.")
    files: dict[str, Path] = {}
    # A request of a batch and its result are one row, though they are two records, usually in two files.
    batch = [
        (name, row["custom_id"], phrase.is_in(row))
        for name, path in originals.items()
        for row in _records(name, path, config)
        if isinstance(row, dict) and isinstance(row.get("custom_id"), str)
    ]
    erased = {id for _, id, matches in batch if matches}
    halves = {name for name, id, _ in batch if id in erased}

    def is_erased(row: Any) -> bool:
        return (
            row is None
            or phrase.is_in(row)
            or (isinstance(row, dict) and str(row.get("custom_id")) in erased)
        )

    def as_text(name: str, value: object) -> str:
        """JSON cannot hold the bytes of a Parquet file's picture, so they become a file beside the rows."""
        if not (isinstance(value, bytes) and media_type(value).startswith("image/")):
            return str(value)
        copy = posixpath.join(posixpath.dirname(name), copy_name(reference := picture_reference(value)))
        files[copy] = scratch.new_folder() / "picture"
        files[copy].write_bytes(value)
        return reference

    for name, path in originals.items():
        if name not in halves and not _count_records(name, path, config, phrase).matching:
            files |= {name: path} | pictures_beside(name, path, addresses_in_file(path, columns))
            files |= copies_named(name, path, _records(name, path, config))
            continue
        # A bad row stays a bad row, and the byte-order mark overrides any `encoding` of the spec.
        lines = []
        for row in (row for row in _records(name, path, config) if not is_erased(row)):
            lines.append(
                json.dumps(row if isinstance(row, dict) else {"unread": row}, default=partial(as_text, name))
            )
            files |= pictures_beside(name, path, addresses_in_record(row, columns))
            files |= copies_named(name, path, [row])
        if lines:
            copy = files[name if name.endswith(".jsonl") else f"{name}.jsonl"] = scratch.new_folder() / "rows"
            copy.write_text("\n".join([*lines, ""]), "utf-8-sig")
    return files


def _rows_left(
    yard: Yard, scratch: Scratch, source: dict[str, Any], config: DatasetConfig, phrase: Phrase
) -> dict[str, Path]:
    """The data files of `_without`, in a folder that has their pictures beside them."""
    copy_files(_without(yard, scratch, source, config, phrase), folder := scratch.new_folder())
    return without_pictures(files_in(folder))


def _replace_sources(yard: Yard, traces: Traces, phrase: Phrase) -> None:
    """Point every submission at a copy of its files without the rows, so that no retry can learn them again."""
    for each in yard.submissions.find():
        sources = dict(each.sources)
        for address, source in each.sources.items():
            if (
                source["key"] in traces.artifacts
                if "key" in source
                else _is_remote_data(each, address, traces)
            ):
                config = _config_for(each, address) or DatasetConfig()
                with scratch_space(yard) as scratch:
                    key = snapshot(yard, scratch, _without(yard, scratch, source, config, phrase)).key
                    yard.holds.add(key, each.id)
                sources[address] = source | {"key": key, "replaces": sorted(_keys_of(source))}
            if address.startswith(REQUESTS) and each.id in traces.retrained:
                # Give the copy a version. Otherwise the successor would read today's log in its place, and that
                # still has the rows.
                sources[address] = {"version": 1} | sources[address]
        if sources != each.sources:
            yard.submissions.set_sources(each.id, sources)


def _replace_uploads(yard: Yard, traces: Traces, phrase: Phrase) -> None:
    """Remove the rows from each upload, which keeps its address and its other rows."""
    configs = _configs_by_key(yard)
    for upload in list_uploads(yard):
        if (key := upload_key(yard, upload.address)) not in traces.artifacts:
            continue
        with scratch_space(yard) as scratch:
            config = configs.get(key, DatasetConfig())
            if not (files := _without(yard, scratch, {"key": key}, config, phrase)):
                erasure.replace_upload(yard.database, upload, None)
                continue
            [(name, path)], copy = without_pictures(files).items(), snapshot(yard, scratch, files)
            rows = sum(1 for _ in _records(name, path, config))
            smaller = replace(upload, filename=name, size_bytes=copy.size_bytes, rows=rows)
            erasure.replace_upload(yard.database, smaller, copy.key)


# Replacing the models.


def _replace_models(
    yard: Yard, traces: Traces, actor: str, build: Callable[[Submission], object]
) -> dict[str, str]:
    for old in traces.models:
        if old.status is Status.PENDING:
            _cancel(yard, old, actor)
    successors: dict[str, str] = {}
    for id, until in traces.retrained.items():
        successors[id] = _retrain(yard, yard.submissions.get(id), until, successors, actor, build).id
    _retire(yard, traces, successors, actor)
    return successors


def _retrain(
    yard: Yard,
    old: Submission,
    until: Until,
    successors: dict[str, str],
    actor: str,
    build: Callable[[Submission], object],
) -> Submission:
    """Build the version that replaces `old`, or go on with the one that an earlier `forget` began."""
    spec: dict[str, Any] = {"from": old.id}
    if not (alias := yard.aliases.find(old.name)) or old.id not in (
        alias.fallback and alias.current,
        alias.shadow,
    ):
        spec["takeover"] = None  # a version that lost or left its trial does not start another
    if (parent := spec_of(old).continues_from) in successors:
        spec["training"] = {"continue_from": successors[str(parent)]}
    if blend := spec_of(old).members:
        spec["blend"] = {successors.get(member, member): weight for member, weight in blend.items()}
    if (evaluation := spec_of(old).evaluation) and evaluation.against == "promoted":
        spec["evaluation"] = {"min_win_rate": None}  # it replaces the old model, and need not beat it
    key = (
        "forget:"
        + hashlib.sha256(json.dumps([spec, until, old.sources], sort_keys=True).encode()).hexdigest()
    )
    if begun := yard.submissions.find(request_key=key):
        new = _resume(yard, begun[0].id, actor)
    else:
        document = Document(spec, f"the spec of {old.id}")
        [new] = submit(yard, document, actor, until=until, launcher="command", request_key=key)
    if new.status is Status.PENDING:
        build(new)
    if (new := _wait_for_runner(yard, new.id)).status not in (Status.DEPLOYED, Status.TRAINED):
        raise ModelyardError(
            f"{new.id}, which should replace {old.id}, is {new.status}: {new.reason}\n"
            "Nothing has been erased. Run `forget` again to continue, "
            f"or first tear {old.id} down so that it is not retrained."
        )
    return new


def _resume(yard: Yard, id: str, actor: str) -> Submission:
    """Pick up a successor from an earlier `forget`. Its runner may still be alive, or may have been killed too."""
    new = _wait_for_runner(yard, id)
    if new.launcher == "command":
        if new.status is Status.PENDING:
            new = _cancel(yard, new, actor)
        elif new.status is Status.DEPLOYED and set(new.awaiting) & set(
            due_scores(new, yard.journal.stages(id))
        ):
            new = actions.deactivate(yard, id, actor, "its scores were interrupted")
    if new.status in (Status.PENDING, Status.DEPLOYED, Status.TRAINED):
        return new
    return actions.retry(yard, id, actor, launcher="command")


def _wait_for_runner(yard: Yard, id: str) -> Submission:
    """Wait while a process is building the submission, or is measuring a score that holds back its traffic."""
    while True:
        new = yard.submissions.get(id)
        is_at_work = any(map(yard.leases.is_held, (runner_lease(id), run_lease(str(new.run_id)))))
        if not (is_at_work and (new.status is Status.PENDING or new.awaiting)):
            return yard.submissions.get(id)
        time.sleep(0.5)


def _cancel(yard: Yard, submission: Submission, actor: str) -> Submission:
    cancelled = actions.cancel(yard, submission.id, actor, "`forget` stopped it")
    while is_winding_down(yard, cancelled):
        time.sleep(0.05)
    return cancelled


def _retire(yard: Yard, traces: Traces, successors: dict[str, str], actor: str) -> None:
    """Move each alias to its model's successor, and tear the old models down, blends before their members."""
    for old in reversed(traces.models):
        alias = yard.aliases.find(old.name)
        if alias and alias.canary == old.id:
            promotion.rollback(yard, old.name, actor, _REASON)
        if alias and alias.current == old.id:
            reason = f"{old.id} learned from rows that were forgotten"
            if audit := promotion.audit_of(
                yard, yard.aliases.get(old.name)
            ):  # its proof is not the new model's
                audit.hand_back(actor, reason, successors[old.id])
            else:
                promotion.promote(yard, successors[old.id], actor, reason)
        if old.pinned and old.id in successors:
            yard.submissions.set_pinned(successors[old.id], True)
        actions.teardown(yard, old.id, actor, _REASON)


# Deleting what is left.


def _prepared_datasets(yard: Yard, traces: Traces) -> set[str]:
    """The prepared datasets and teachers' replies that have the rows, even without the column that has the phrase."""
    learned = {each.id for each in traces.models}
    held = {key for key, holders in yard.holds.all().items() if holders <= learned}
    return {key for key in held | traces.artifacts if key.startswith((_DATASET, f"{TEACHER.name}-"))}


def _reports_on_rows(yard: Yard, traces: Traces) -> set[str]:
    """The evaluations and lists of suspects that may quote the rows, even without the part that has the phrase."""
    holders = {each.id for each in traces.models} | ({SUSPECTS_HOLDER} if traces.datasets else set())
    held = {hold.key for hold in yard.holds.each() if hold.holder in holders}
    return {key for key in held if key.startswith((REPORT_PREFIX, SUSPECTS_HOLDER))}


def _delete_artifacts(yard: Yard, traces: Traces, datasets: set[str]) -> None:
    for old in traces.models:
        erasure.delete_stages(yard.database, old.id, BUILT_FROM_ROWS)
        for prefix in _WEIGHT_PREFIXES:
            yard.holds.drop(old.id, prefix, old.attempt)
    collect_garbage(yard)
    holds, keys = yard.holds.all(), traces.artifacts | datasets | _reports_on_rows(yard, traces)
    for key in sorted(keys, key=lambda key: (key.startswith(_FILES), key in datasets)):
        # Dropping a hold marks the key as garbage, so if we are killed halfway, the next `gc` deletes the rest.
        yard.holds.add(key, "forget")
        for holder in {"forget", *holds.get(key, ())}:
            yard.holds.drop(holder, key, 2**31 - 1)
        delete_if_unheld(yard, key)


def _clear_files(yard: Yard, phrase: Phrase) -> None:
    """Blank the phrase in logs, delete the half-done work that holds it, and compact the databases."""
    for path in files_holding(yard, phrase):
        place = path.relative_to(yard.home.root).parts
        with suppress(OSError):  # whatever stays is reported
            if path.suffix in (".log", ".out", ".err"):
                phrase.overwrite_in(path)
            elif place[0] == "resume" and not yard.leases.is_held(place[1]):
                shutil.rmtree(yard.home.root.joinpath(*place[:2]))
    for path in [*yard.home.root.glob("*.db"), *(yard.home.root / "dagster").rglob("*.db")]:
        with suppress(OSError, sqlite3.OperationalError):
            if any(map(phrase.is_in_file, path.parent.glob(f"{path.name}*"))):
                erasure.compact(path, phrase)

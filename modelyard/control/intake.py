"""Turns a spec into submissions.

Every way to submit comes through `submit`, which checks the spec, pins the inputs that it will read, and refuses
what is plainly wrong. Nothing starts running here.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelyard.chat.config import ChatFormat
from modelyard.chat.templates import check_template
from modelyard.checkpoints.inspection import inspect_model
from modelyard.control.uploads import upload_key, uploaded_files
from modelyard.core.documents import Document, dotted_fields, overlay, with_fields
from modelyard.core.errors import InputError
from modelyard.core.schema import parse, suggest
from modelyard.datasets.config import DatasetConfig
from modelyard.datasets.pictures import PictureLoader
from modelyard.datasets.reading import CheckReport, check_files
from modelyard.evaluation.comparison import check_min_accuracy
from modelyard.evaluation.config import BUILT_IN_SCORERS, EvaluationConfig
from modelyard.evaluation.prompts import read_prompts
from modelyard.evaluation.scorers import load_scorer
from modelyard.installation import snapshots
from modelyard.installation.addresses import (
    ADAPTER_OF,
    REQUESTS,
    TAUGHT_BY,
    UPLOAD,
    VOTES,
    Content,
    addresses_in,
    as_list,
    is_local,
    picture_columns,
    resolve_paths,
)
from modelyard.installation.models import submission_behind
from modelyard.installation.snapshots import Scratch, scratch_space
from modelyard.installation.spec import (
    MAX_SWEEP,
    WEIGHTLESS_KINDS,
    BlendSpec,
    ExternalSpec,
    FunctionSpec,
    RewardTraining,
    Spec,
    Sweep,
    spec_in,
)
from modelyard.installation.stages import ADAPTER, BASE_MODEL
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING, Launcher, Submission, Until
from modelyard.registry.statuses import Draft
from modelyard.registry.submissions import require_passed_evaluation
from modelyard.store.sources.datasets import data_files
from modelyard.training.config import check_method

_KINDS = ("base_model", *WEIGHTLESS_KINDS)
_NEED_WEIGHTS = (
    "dataset",
    "adapter",
    "reward_model",
    "sweep",
    "formatter",
    "template_variables",
    "serving",
    "teacher",
)
_PRECHECKED_ROWS = 5000
_SPLIT_FIELDS = {"dataset", "held_out", "max_held_out_rows", "split_seed"}


def inheritance(parent: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that a spec inherits from the spec that it is `from`.

    If it names a base model, an external model, a function or a blend, that replaces the parent's choice.
    """
    dropped: tuple[str, ...] = _KINDS if any(map(given.get, _KINDS)) else ()
    if parent["base_model"] and any(map(given.get, WEIGHTLESS_KINDS)):
        dropped += (*_NEED_WEIGHTS, "template", "training", "generation", "shared_base", "speculate")
    inherited = {name: value for name, value in parent.items() if name not in dropped}
    evaluation = given.get("evaluation")
    if isinstance(evaluation, dict) and "min_win_rate" in evaluation and parent.get("evaluation"):
        # A minimum that the new spec states holds back traffic, even if the parent's was only reported.
        hold = parent["evaluation"].get("hold_traffic") or None
        inherited["evaluation"] = parent["evaluation"] | {"hold_traffic": hold}
    return inherited


def _check_weightless(yard: Yard, written: Spec, until: Until, origin: str) -> None:
    spec = spec_in(written.model_dump(by_alias=True))
    unusable = [name for name in _NEED_WEIGHTS if getattr(written, name)]
    unusable += ["template"] * (written.template != "auto")
    unusable += ["training.continue_from"] * bool(written.continues_from)
    if unusable:
        raise InputError(f"{origin}: {unusable[0]}: needs weights, and `{spec.kind}` has none. Remove it.")
    if until == "adapter":
        raise InputError(f"{origin}: `{spec.kind}` trains no adapter to stop at. Leave out `until`.")
    try:
        match spec:
            case ExternalSpec():
                yard.settings.external_api(spec.external)
            case FunctionSpec():
                yard.settings.function(spec.function)
            case BlendSpec():
                for id in spec.blend:
                    _check_member(yard, id)
    except InputError as error:
        raise InputError(f"{origin}: {spec.kind}: {error}") from None


def _check_member(yard: Yard, id: str) -> None:
    if alias := yard.aliases.find(id):
        raise InputError(f"'{id}' is an alias, which can move. Name a version, such as {alias.current}.")
    if not (member := yard.submissions.get(id)).may_answer:
        waits = " but waits for its safety score" if member.awaiting else ""
        raise InputError(f"{id} is {member.status}{waits}, and a member must serve. Deploy it first.")
    require_passed_evaluation(member)


# Pinning a submission's inputs, and checking them before any work starts.


class _SourcePinner:
    """Snapshots a spec's local inputs. The run pins remote ones, so submitting never waits for the network."""

    def __init__(self, yard: Yard, scratch: Scratch) -> None:
        self._yard = yard
        self._scratch = scratch
        self._found: dict[
            tuple[str, ...], dict[str, Any] | None
        ] = {}  # a sweep asks for the same ones many times
        self._reports: dict[str, CheckReport] = {}

    def gather(self, spec: Spec, inherited: dict[str, Any]) -> dict[str, Any]:
        inherited = {
            address: source
            for address, source in inherited.items()
            if not snapshots.is_spoiled(self._yard, address, source)
        }
        for config in (spec, spec.reward_model):
            if isinstance(config, Spec | RewardTraining):
                self._precheck_data(config, skip=set(inherited))
        _precheck_prompts(self._yard, spec, skip=set(inherited))
        wanted = [(address, content) for _, content, address in addresses_in(spec.model_dump())]
        if spec.training.continue_from:
            wanted.append((ADAPTER_OF + spec.training.continue_from, "model"))
        sources, columns = {}, picture_columns(spec.model_dump())
        for address, content in wanted:
            asked = (address, *columns) if content == "data" else (address,)
            if address not in inherited and asked not in self._found:
                self._found[asked] = self._find(address, content, columns)
            if source := inherited.get(address) or self._found[asked]:
                sources[address] = source
        return sources

    def _find(self, address: str, content: Content, columns: list[str]) -> dict[str, Any] | None:
        if is_local(address):
            path = Path(address)
            files = snapshots.data_files_at(path, columns) if content == "data" else self._model_files(path)
            return {"key": snapshots.snapshot(self._yard, self._scratch, files).key}
        if address.startswith(UPLOAD):
            return {"key": upload_key(self._yard, address)}
        if address.startswith(VOTES):
            source = snapshots.keep_preferences(self._yard, address.removeprefix(VOTES))
            if source["key"] is None:
                raise InputError(
                    f"{address} has no decisive votes with their text yet. Check the arena's name."
                )
            self._yard.holds.add(source["key"], self._scratch.holder)  # the next snapshot releases this one
            return source
        if address.startswith(REQUESTS):
            return snapshots.snapshot_requests(self._yard, self._scratch, address.removeprefix(REQUESTS))
        if address.startswith(ADAPTER_OF):
            return self._adapter_of(address.removeprefix(ADAPTER_OF))
        return None

    def _model_files(self, path: Path) -> dict[str, Path]:
        files = snapshots.model_files_at(self._yard, path)
        if "config.json" in files and "adapter_config.json" not in files:
            inspect_model(path, self._yard.settings.trust)  # here its errors can name the user's own files
        return files

    def _adapter_of(self, id: str) -> dict[str, Any] | None:
        parent, stages = self._yard.submissions.get(id), self._yard.journal.stages(id)
        if not parent.has_endpoint:
            raise InputError(f"training.continue_from: {id} has no weights. Name a model that was trained.")
        if ADAPTER.name not in stages:
            raise InputError(
                f"training.continue_from: {id} is {parent.status} and has no adapter. Train it first."
            )
        key = stages[ADAPTER.name].key
        return {"key": key, "base_model": stages[BASE_MODEL.name].key} if key else None

    def _precheck_data(self, config: Spec | RewardTraining, skip: set[str]) -> None:
        addresses = [address for address in as_list(config.dataset) if address not in skip]
        reading = config.model_dump_json(include={*DatasetConfig.model_fields, "teacher"})
        has_teacher = isinstance(config, Spec) and config.teacher
        if reading not in self._reports:
            files = {
                name: file for address in addresses for name, file in _files_at(self._yard, address).items()
            }
            if not files:
                return
            self._reports[reading] = check_files(
                files,
                config,
                _PRECHECKED_ROWS,
                (lambda _: None) if has_teacher else None,
                _quick_loader(self._yard),
            )
        report = self._reports[reading]
        if report.bad_rows and not config.skip_bad_rows:
            raise InputError(
                "The dataset has bad rows; `modelyard dataset check` lists them all. Fix them, or set "
                "`skip_bad_rows: true` to train without them."
                + "".join(f"\n  {row}" for row in report.problems[:10])
            )
        if report.kind:
            check_method(config.training, report.kind)


def _quick_loader(yard: Yard) -> PictureLoader:
    return PictureLoader(yard.settings.pictures.allowed_hosts, quick=True)


def _files_at(yard: Yard, address: str) -> dict[str, Path]:
    """The data files that can be read without the network, by the names that messages should give them."""
    if address.startswith(UPLOAD):
        return uploaded_files(yard, address)
    return {str(file): file for file in data_files(Path(address))} if is_local(address) else {}


def _precheck_prompts(yard: Yard, spec: Spec, skip: set[str]) -> None:
    """Refuse a bad prompt set now. Otherwise it would fail once the model is live, when a retry cannot fix it."""
    for config in (spec.safety, spec.evaluation):
        if config and config.prompts and config.prompts not in skip:
            for name, file in _files_at(yard, config.prompts).items():
                prompts = read_prompts(file, loader=_quick_loader(yard))
                if isinstance(config, EvaluationConfig):
                    try:
                        check_min_accuracy(config, prompts)
                        if config.scorer == "assertions":
                            load_scorer(config.scorer, prompts)
                    except InputError as error:
                        raise InputError(f"{name}: {error}") from None


# Submitting.


def submit(
    yard: Yard,
    document: Document,
    actor: str,
    *,
    folder: Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    until: Until = "endpoint",
    launcher: Launcher = "sensor",
    request_key: str | None = None,
    refresh: bool = False,
) -> list[Submission]:
    """Create one submission, or several for a sweep.

    Paths are relative to `folder`; without one, the spec may not name files on this machine. A spec with
    `from` reads exactly the same data as its parent, unless it names the data itself or `refresh` is set.
    """
    if request_key and (earlier := yard.submissions.find(request_key=request_key)):
        return earlier
    overrides = overrides or {}
    given = with_fields(document.data, overrides)
    parent = yard.submissions.get(str(given["from"])) if given.get("from") else None
    inherited = inheritance(parent.document, given) | {"sweep": None} if parent else {}
    lines = {
        place: line for place, line in document.lines.items() if ".".join(map(str, place)) not in overrides
    }
    document = Document(given, document.origin, lines)

    sweep = _parse(overlay(inherited, given), document).sweep
    if sweep:
        _check_sweep(sweep, overrides, document.origin)
        given = with_fields(given, {"sweep.deploy_best": sweep.deploy_best and until == "endpoint"})
    with scratch_space(yard) as scratch:
        pinner, drafts = _SourcePinner(yard, scratch), []
        for point in _grid_points(sweep.grid if sweep else {}):
            own = resolve_paths(with_fields(given, point), folder, document.origin)
            spec = _parse(overlay(inherited, own), document)
            _check_against_settings(yard, spec, document)
            kept = _inherited_sources(parent, own) if parent and not refresh else {}
            spec, replies = _with_teacher(yard, spec, parent, document.origin)
            stored = spec.model_dump(mode="json", by_alias=True)
            if not spec.base_model:
                _check_weightless(yard, spec, until, document.origin)
                # Our sampling defaults may not suit another model, so store only the settings that the spec gives.
                stored["generation"] = spec.generation.model_dump(mode="json", exclude_unset=True)
                # Record that the spec asked for this. In the stored spec, an explicit `true` looks like the
                # default.
                if spec.safety.enabled and "safety.enabled" in dotted_fields(own):
                    stored["safety"]["even_if_billed"] = True
            drafts.append(Draft(stored, pinner.gather(spec, kept) | replies, "adapter" if sweep else until))
        return yard.statuses.create(drafts, actor, launcher, sweep=sweep is not None, request_key=request_key)


def _with_teacher(
    yard: Yard, spec: Spec, parent: Submission | None, origin: str
) -> tuple[Spec, dict[str, Any]]:
    """The spec with its teacher's id, since an alias may move to the student, and any replies that its parent has."""
    if not (id := spec.teacher):
        return spec, {}
    inherited = parent.sources if parent else {}
    try:
        if TAUGHT_BY + id not in inherited:
            id = (teacher := submission_behind(yard, id)).id
            if teacher.status not in SERVING and TAUGHT_BY + id not in inherited:
                raise InputError(f"{id} is {teacher.status}, so it cannot reply. Deploy it first.")
    except InputError as error:
        raise InputError(f"{origin}: teacher: {error}") from None
    replies = {address: source for address, source in inherited.items() if address == TAUGHT_BY + id}
    return spec.model_copy(update={"teacher": id}), replies


def _parse(data: dict[str, Any], document: Document) -> Spec:
    return parse(Spec, data, document.origin, document.lines)


def _check_against_settings(yard: Yard, spec: Spec, document: Document) -> None:
    parse(
        ChatFormat, {"template": spec.template, "formatter": spec.formatter}, document.origin, document.lines
    )
    try:
        check_template(spec.chat_format)
        compute = spec.compute or yard.settings.compute.default
        yard.settings.compute.check_nodes(compute, spec.training.nodes)
        if isinstance(reward := spec.reward_model, RewardTraining):
            yard.settings.compute.check_nodes(compute, reward.training.nodes, "reward_model.training.nodes")
        yard.settings.serving.profile(spec.serving or yard.settings.serving.default)
    except InputError as error:
        raise InputError(f"{document.origin}: {error}") from None
    if spec.evaluation:
        _check_scorer(yard, spec.evaluation.scorer, BUILT_IN_SCORERS, f"{document.origin}: evaluation.scorer")
    if spec.takeover and spec.takeover.scorer:
        _check_scorer(yard, spec.takeover.scorer, ["judge"], f"{document.origin}: takeover.scorer")


def _check_scorer(yard: Yard, name: str, built_in: Sequence[str], place: str) -> None:
    if name not in (scorers := [*built_in, *yard.settings.scorers]):
        raise InputError(f"{place}: the settings have no such scorer. {suggest(name, scorers)}")
    if name == "judge" and yard.settings.judge is None:
        raise InputError(f"{place}: there is no judge. Add a `judge:` block to {yard.home.settings_file}.")


def _check_sweep(sweep: Sweep, overrides: Mapping[str, Any], origin: str) -> None:
    grid = sweep.grid
    size = math.prod(map(len, grid.values()))
    if size > MAX_SWEEP:
        raise InputError(f"{origin}: sweep: has {size} combinations. Keep it to {MAX_SWEEP}.")
    if fixed := {"name", "from", "sweep"} & {field.split(".")[0] for field in grid}:
        raise InputError(
            f"{origin}: sweep: '{fixed.pop()}' cannot vary within a sweep. Remove it from the grid."
        )
    if both := sorted(grid.keys() & overrides.keys()):
        raise InputError(f"{origin}: {both[0]} is both set and swept. Remove one of the two.")
    if sweep.deploy_best and (splitting := sorted(grid.keys() & _SPLIT_FIELDS)):
        raise InputError(
            f"{origin}: sweep: varies {splitting[0]}, so deploy_best would compare losses on different rows. "
            "Remove deploy_best, and choose by an `evaluation`."
        )


def _grid_points(grid: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _inherited_sources(parent: Submission, own: dict[str, Any]) -> dict[str, Any]:
    named_anew = {address for _, _, address in addresses_in(own)}
    named_anew.add(f"{ADAPTER_OF}{dotted_fields(own).get('training.continue_from')}")
    return {address: source for address, source in parent.sources.items() if address not in named_anew}

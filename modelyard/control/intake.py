"""Turns a spec into submissions. Every way to submit comes through here, and nothing starts running here."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelyard.chat.config import ChatFormat
from modelyard.chat.templates import check_template
from modelyard.control.sourcing import Sourcing
from modelyard.control.weightless import check_weightless, inheritance
from modelyard.core.documents import Document, dotted_fields, overlay, with_fields
from modelyard.core.errors import InputError
from modelyard.core.schema import parse, suggest
from modelyard.evaluation.config import BUILT_IN_SCORERS
from modelyard.installation.addresses import ADAPTER, addresses_in, resolve_paths
from modelyard.installation.scratch import scratch_space
from modelyard.installation.spec import MAX_SWEEP, Spec, Sweep
from modelyard.installation.yard import Yard
from modelyard.registry.records import Launcher, Submission, Until
from modelyard.registry.statuses import Draft

_SPLIT_FIELDS = {"dataset", "held_out", "max_held_out_rows", "split_seed"}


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
    """Creates one submission, or several for a sweep.

    Paths are relative to `folder`; without one, the spec may not name files on this machine. A spec with
    `from` reads the very data that its parent did, unless it names the data anew or `refresh` is set.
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
        sourcing, drafts = Sourcing(yard, scratch), []
        for point in _grid_points(sweep.grid if sweep else {}):
            own = resolve_paths(with_fields(given, point), folder, document.origin)
            spec = _parse(overlay(inherited, own), document)
            _check_against_settings(yard, spec, document)
            kept = _inherited_sources(parent, own) if parent and not refresh else {}
            stored = spec.model_dump(mode="json", by_alias=True)
            if not spec.base_model:
                check_weightless(yard, spec, until, document.origin)
                # Our defaults are no other model's, so only what the spec wrote may reach a request.
                stored["generation"] = spec.generation.model_dump(mode="json", exclude_unset=True)
                # Once it is stored, a `true` that was written could not be told from the default.
                if spec.safety.enabled and "safety.enabled" in dotted_fields(own):
                    stored["safety"]["even_if_billed"] = True
            drafts.append(Draft(stored, sourcing.gather(spec, kept), "adapter" if sweep else until))
        return yard.statuses.create(drafts, actor, launcher, sweep=sweep is not None, request_key=request_key)


def _parse(data: dict[str, Any], document: Document) -> Spec:
    return parse(Spec, data, document.origin, document.lines)


def _check_against_settings(yard: Yard, spec: Spec, document: Document) -> None:
    parse(
        ChatFormat, {"template": spec.template, "formatter": spec.formatter}, document.origin, document.lines
    )
    try:
        check_template(spec.chat_format)
        yard.settings.compute.profile(spec.compute or yard.settings.compute.default)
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
    named_anew.add(f"{ADAPTER}{dotted_fields(own).get('training.continue_from')}")
    return {address: source for address, source in parent.sources.items() if address not in named_anew}

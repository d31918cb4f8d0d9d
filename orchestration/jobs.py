"""The Dagster jobs, which a sensor, a schedule, the command line or a person in the Launchpad launches.

There are three kinds: jobs that materialize assets, jobs that do what a command does, and upkeep jobs.
"""

import inspect
import os
import re
import time
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin
from urllib.parse import urlencode

import dagster as dg
from pydantic import BaseModel

from assets.graph import REFRESHED
from assets.retries import BOOKKEEPING
from assets.stages import picture, table
from modelyard.control import promotion, reconcile, retirement, submitting
from modelyard.control.actions import ACTIONS
from modelyard.control.changes import Change, Controller, apply_all
from modelyard.control.cleanup import collect_garbage
from modelyard.control.intake import submit
from modelyard.control.report import accuracy_measurements
from modelyard.control.service import Action, Service
from modelyard.control.staged_battles import stage_battles
from modelyard.control.views import compare, comparison_rows, failure_rows, loss_picture, timestamp
from modelyard.core.documents import Document, dotted_fields, overlay, read_document
from modelyard.core.errors import InputError, ModelyardError, TransientError, is_transient
from modelyard.core.redaction import describe
from modelyard.installation.addresses import asset_addresses, reads_callers_text
from modelyard.installation.snapshots import scratch_space, snapshot_key
from modelyard.installation.spec import Spec, Sweep
from modelyard.installation.stages import BUILD_STAGES, SCORE_STAGES, TRAINING_STAGES
from modelyard.installation.yard import Yard
from modelyard.registry.votes import arenas
from orchestration.instance import CALLER_FOLDER_VARIABLE
from resources.dagster_internals import delete_run, delete_runless_events
from resources.namespace import HOUSEKEEPING, Namespace
from resources.reporting import RunLogReporter, attempt
from resources.upstream import files_of, newest_materialization

JOB_UNTIL = {"adapter": "train", "endpoint": "deploy"}
_ASSET_JOBS: dict[str, tuple[Sequence[str], str, str]] = {
    "deploy": (
        BUILD_STAGES,
        "submission",
        "Take a submission from its dataset to a live endpoint. It needs no config.",
    ),
    "train": (TRAINING_STAGES, "submission", "Take a submission as far as its adapter."),
    "score": (SCORE_STAGES, "scores", "Score a deployed model for safety and speed, and evaluate it."),
    "refresh_leaderboard": (
        REFRESHED,
        HOUSEKEEPING,
        "List and rate the models, and snapshot each arena's preferences.",
    ),
}
# These change what callers get, so they go to the front of the queue.
_URGENT_JOBS = (
    "promote",
    "rollback",
    "unpromote",
    "deactivate",
    "cancel",
    "settle_promotions",
    "deactivate_underperformers",
    "reconcile",
)
_URGENT = {"dagster/priority": "10"}


def all_jobs(names: Namespace) -> dict[str, Any]:
    return _asset_jobs(names) | _action_jobs(names) | _upkeep_jobs(names)


def _asset_jobs(names: Namespace) -> dict[str, Any]:
    return {
        name: dg.define_asset_job(
            names.name(name),
            dg.AssetSelection.assets(*map(names.key, assets)),
            description=description,
            run_tags=names.tags(kind),
            executor_def=dg.in_process_executor,
        )
        for name, (assets, kind, description) in _ASSET_JOBS.items()
    }


Work = Callable[[Yard, dg.OpExecutionContext], Mapping[str, Any]]


def _single_op_job(
    names: Namespace,
    name: str,
    work: Work,
    form: Mapping[str, dg.Field] | None = None,
    description: str | None = None,
    kind: str | None = None,
) -> dg.JobDefinition:
    """A job that calls `work` and shows what it returns. Its config is under `ops.NAME`, whatever the prefix."""
    description = description or inspect.getdoc(work)

    @dg.op(
        name=names.name(f"{name}_op"),
        description=description,
        config_schema=form,
        retry_policy=BOOKKEEPING,
        required_resource_keys={names.resource},
        out=dg.Out(dg.Nothing),
    )
    def step(context: dg.OpExecutionContext) -> None:
        context.add_output_metadata(attempt(context, lambda: work(names.yard(context), context)))

    @dg.job(
        name=names.name(name),
        description=description,
        run_tags=names.tags(kind) | (_URGENT if name in _URGENT_JOBS else {}),
        executor_def=dg.in_process_executor,
    )
    def job() -> None:
        step.alias(name)()

    return job


def _form_of(model: type[BaseModel], path: str = "spec") -> dict[str, dg.Field]:
    """A Launchpad form made from a block of the spec, so that the two cannot drift apart.

    No field has a default: with `from`, what is left out comes from the earlier submission.
    """
    fields = {}
    for name, field in model.model_fields.items():
        plain_default = isinstance(field.default, str | int | float)
        description = (
            f"{field.description or ''} Default: {field.default}." if plain_default else field.description
        )
        kind = _config_type(field.annotation, f"{path}_{name}")
        fields[field.alias or name] = dg.Field(kind, is_required=False, description=description)
    return fields


def _filled_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that the user gave, without the empty block that Dagster adds for each one left out."""
    cleaned = {
        name: _filled_in(value) if isinstance(value, Mapping) else value for name, value in values.items()
    }
    return {name: value for name, value in cleaned.items() if value != {}}


def _config_type(annotation: Any, name: str) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _config_type(arguments[0], name)
    if float in (annotation, *arguments) and origin not in (list, dict):
        return dg.Any  # Dagster reads 1e-3 as text, which its Float refuses. The spec checks the number.
    if origin is Literal:
        return dg.Enum(name, [dg.EnumValue(choice) for choice in arguments])
    if origin is list:
        return [_config_type(arguments[0], name)]
    if origin is dict:
        return dg.Permissive()  # type: ignore[no-untyped-call]
    if origin in (Union, types.UnionType):
        first, *others = (_config_type(arm, name) for arm in arguments if arm is not type(None))
        if dg.Any in (first, *others):
            return dg.Any
        kind = dg.ScalarUnion(first, others[0]) if others else first
        return dg.Noneable(kind) if type(None) in arguments and not isinstance(first, dg.Shape) else kind
    if annotation is Sweep:  # a sweep may list its grid among its own fields
        return dg.Permissive(_form_of(annotation, name))  # type: ignore[no-untyped-call]
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return dg.Shape(_form_of(annotation, name))  # type: ignore[no-untyped-call]
    return annotation


# The jobs that do what a command does.


_ACTOR = "Dagster UI"
_FORM = "the form's spec"
_ID = dg.Field(str, description="The submission, such as support-bot-v3.")
_NAME = dg.Field(str, description="The alias, which is the spec's name.")
_REASON = dg.Field(str, default_value="", description="Why, for the history.")
_SUBMIT_FORM = {
    "spec": dg.Field(
        _form_of(Spec), description="The spec. Give absolute paths, or ones relative to `spec_file`."
    ),
    "spec_file": dg.Field(
        str, is_required=False, description="A spec on the server, which `spec` then overrides."
    ),
    "until": dg.Field(
        dg.Enum("until", [dg.EnumValue("adapter"), dg.EnumValue("endpoint")]),
        default_value="endpoint",
        description="`adapter` trains, and quantizes and deploys nothing.",
    ),
}


def _submit(yard: Yard, context: dg.OpExecutionContext) -> dict[str, Any]:
    """Submit a spec, or a sweep. The run that builds it starts within seconds, and this run links to it.

    Give `spec_file`, or `spec`, or both:

        ops: {submit: {config: {spec: {name: my-bot, base_model: HuggingFaceTB/SmolLM2-135M-Instruct}}}}
    """
    config, start = context.op_config, Path(os.environ.get(CALLER_FOLDER_VARIABLE, ".")).absolute()
    if "spec_file" not in config and not _filled_in(config["spec"]):
        raise InputError(
            "The form is empty. Under ops.submit.config, give `spec_file`, or `spec` with its fields."
        )
    file = start / Path(config["spec_file"]).expanduser() if "spec_file" in config else None
    written, typed = read_document(file) if file else Document({}, _FORM), _filled_in(config["spec"])
    try:
        # The key makes a retry of this op return the same submission.
        created = submit(
            yard,
            replace(written, data=overlay(written.data, typed)),
            _ACTOR,
            folder=file.parent if file else start,
            until=config["until"],
            request_key=context.run_id,
        )
    except InputError as error:
        # A message begins with the file, perhaps a line, and the field. The form has the last word on its own fields.
        fields = "|".join(map(re.escape, dotted_fields(typed))) or "$"
        blamed = rf"(?m)^{re.escape(written.origin)}(, line \d+)?(?=: ({fields})\b)"
        raise InputError(re.sub(blamed, _FORM, str(error))) from None
    ids = [submission.id for submission in created]
    links = {f"runs of {id}": "/runs?" + urlencode({"q[0]": f"tag:dagster/partition={id}"}) for id in ids}
    return {"submitted": ", ".join(ids), **{label: dg.MetadataValue.url(url) for label, url in links.items()}}


def _promote(yard: Yard, context: dg.OpExecutionContext) -> dict[str, Any]:
    """Point the alias, which is the spec's name, at this version."""
    alias = Service(yard, _ACTOR).promote(**context.op_config)
    return {"points_at": alias.current, "canary": alias.canary or "none", **_alias_history(yard, alias.name)}


def _rollback(yard: Yard, context: dg.OpExecutionContext) -> dict[str, Any]:
    """End an alias's canary or shadow, or else take it one version further back."""
    alias = Service(yard, _ACTOR).rollback(**context.op_config)
    return {"points_at": alias.current, **_alias_history(yard, alias.name)}


def _unpromote(yard: Yard, context: dg.OpExecutionContext) -> dict[str, Any]:
    """Remove an alias, so that its model can be retired."""
    Service(yard, _ACTOR).unpromote(**context.op_config)
    return _alias_history(yard, context.op_config["name"])


def _alias_history(yard: Yard, name: str) -> dict[str, Any]:
    rows = [
        {
            "at": timestamp(step.at),
            "action": step.action,
            "id": step.submission,
            "by": step.actor,
            "why": step.reason,
        }
        for step in yard.aliases.history(name)
    ]
    return {"alias": name, "history": table(rows)}


def _compare(yard: Yard, context: dg.OpExecutionContext) -> dict[str, Any]:
    """Submissions side by side: the settings that differ, losses, scores, speed and size."""
    comparison = compare(yard, context.op_config["ids"], quote_files=False)
    rows = [dict(zip(["", *comparison["ids"]], row, strict=True)) for row in comparison_rows(comparison)]
    drawn = loss_picture(yard, comparison["ids"])
    curves = picture(drawn, "Loss by step") if drawn else "None of them was trained here."
    header = ["prompt", "expected", *comparison["ids"]]
    failures = table([dict(zip(header, row, strict=True)) for row in failure_rows(comparison)[:100]])
    if any(reads_callers_text(each.document) for each in yard.submissions.find(ids=comparison["ids"])):
        return {"comparison": table(rows), "loss_curves": curves}  # the failures would quote callers
    return {"comparison": table(rows), "failures": failures or "none", "loss_curves": curves}


def _life_cycle_job(names: Namespace, action: Action) -> dg.JobDefinition:
    def act(yard: Yard, context: dg.OpExecutionContext) -> dict[str, Any]:
        view = Service(yard, _ACTOR).act(action=action, **context.op_config)
        return {"id": view["id"], "status": view["status"]}

    return _single_op_job(names, action, act, {"id": _ID, "reason": _REASON}, inspect.getdoc(ACTIONS[action]))


_CANARY = dg.Field(
    float, is_required=False, description="First give it only this percentage of the alias's traffic."
)
_CASCADE = dg.Field(
    float, is_required=False, description="Shadow, and then take over the share that proves this agreement."
)
_SHADOW = dg.Field(bool, default_value=False, description="Only send it a copy of the alias's requests.")
_ACTION_JOBS: dict[str, tuple[Work, dict[str, dg.Field]]] = {
    "submit": (_submit, _SUBMIT_FORM),
    "promote": (
        _promote,
        {"id": _ID, "canary": _CANARY, "shadow": _SHADOW, "cascade": _CASCADE, "reason": _REASON},
    ),
    "rollback": (_rollback, {"name": _NAME, "reason": _REASON}),
    "unpromote": (_unpromote, {"name": _NAME}),
    "compare": (_compare, {"ids": dg.Field([str], description="The submissions.")}),
}


def _action_jobs(names: Namespace) -> dict[str, dg.JobDefinition]:
    life_cycle = {action: _life_cycle_job(names, action) for action in get_args(Action)}
    return life_cycle | {
        name: _single_op_job(names, name, work, form) for name, (work, form) in _ACTION_JOBS.items()
    }


# The upkeep jobs. Each asks its controller again what is due, so that it never acts on stale information.
CONTROLLERS: dict[str, tuple[Controller, str]] = {
    "deactivate_underperformers": (
        retirement.underperformers,
        "Deactivate models that lose on votes, fall under the safety floor, fail or lag, or exceed an arena's cap.",
    ),
    "tear_down_inactive": (
        retirement.expired_models,
        "Tear down inactive models once their grace period is over.",
    ),
    "reconcile": (
        reconcile.reconcile,
        "Restart dead endpoints, and remove the endpoints and workers that belong to no model.",
    ),
    "stop_idle_endpoints": (
        reconcile.idle_endpoints,
        "Stop endpoints that had no request for serving.idle_seconds.",
    ),
    "settle_promotions": (promotion.promotions, "Settle the trials of canaries, shadows and challengers."),
    "measure_accuracy": (
        accuracy_measurements,
        "Measure each successor and its incumbent on corrections and labelled prompts.",
    ),
    "submit_inbox": (submitting.inbox_specs, "Submit each spec that is dropped into the inbox, once."),
    "deploy_best_of_sweeps": (
        submitting.finished_sweeps,
        "Deploy the best of each finished sweep that asks for it.",
    ),
    "resubmit": (
        submitting.stale_versions,
        "Submit a new version where a spec's sources changed or its cron is due.",
    ),
    "train_challengers": (
        submitting.challengers,
        "Train a challenger on each arena's new votes, where it opts in.",
    ),
}


def _run_controller(find: Controller, yard: Yard, context: dg.OpExecutionContext) -> dict[str, Any]:
    return _apply(list(find(yard)), context)


def _apply(changes: list[Change], context: dg.OpExecutionContext) -> dict[str, Any]:
    if failures := apply_all(changes, RunLogReporter(context.log)):
        kind = TransientError if all(map(is_transient, failures)) else ModelyardError
        raise kind("\n".join(map(describe, failures)))
    return {"done": "\n".join(change.description for change in changes) or "Nothing was due."}


def _stage_battles(yard: Yard, context: dg.OpExecutionContext) -> dict[str, Any]:
    """Stage battles in each arena that opts in. A reward model or a judge votes, so the votes are model-labelled."""
    reporter = RunLogReporter(context.log)
    changes = [
        Change(f"Stage battles in {name}.", partial(stage_battles, yard, name, reporter))
        for name in staged_arenas(yard)
    ]
    return _apply(changes, context)


def _gc(names: Namespace, yard: Yard, context: dg.OpExecutionContext) -> dict[str, Any]:
    """Delete the artifacts that nobody holds, old battles that never got a vote, and old housekeeping runs."""
    freed, days = collect_garbage(yard), yard.settings.automation.housekeeping_days
    runs = expire_housekeeping(context.instance, names, days) if days else 0
    return {"artifacts": freed.artifacts, "bytes": freed.bytes, "housekeeping_runs": runs}


def _resubmit_on_assets(names: Namespace, yard: Yard, context: dg.OpExecutionContext) -> dict[str, Any]:
    """Submit a new version of a model if the content of an asset that it was trained on has changed."""
    load_value = partial(context.repository_def.load_asset_value, instance=context.instance)
    for newest in submitting.resubmitting_versions(yard):
        for address in asset_addresses(newest.document) if newest.id == context.op_config["id"] else []:
            with scratch_space(yard) as scratch:
                record = newest_materialization(context.instance, names, address)
                key = snapshot_key(files_of(record, load_value, scratch, RunLogReporter(context.log)))
            if key != newest.sources.get(address, {}).get("key"):
                return _apply([submitting.resubmission(yard, newest, f"{address} has changed")], context)
    return {"done": "The content is the same."}


def staged_arenas(yard: Yard) -> list[str]:
    return [name for name in arenas(yard.database) if yard.settings.arena(name).staged]


def _upkeep_jobs(names: Namespace) -> dict[str, dg.JobDefinition]:
    job = partial(_single_op_job, names, kind=HOUSEKEEPING)
    found = {
        name: job(name, partial(_run_controller, find), description=text)
        for name, (find, text) in CONTROLLERS.items()
    }
    found["stage_battles"] = job("stage_battles", _stage_battles)
    found["gc"] = job("gc", partial(_gc, names), description=inspect.getdoc(_gc))
    if names.datasets:
        form = {"id": dg.Field(str, description="The newest version of a name.")}
        work = partial(_resubmit_on_assets, names)
        found["resubmit_on_assets"] = job(
            "resubmit_on_assets", work, form, inspect.getdoc(_resubmit_on_assets)
        )
    return found


_FINISHED = [dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED]


def expire_housekeeping(instance: dg.DagsterInstance, names: Namespace, days: float) -> int:
    """Delete old upkeep runs, and return how many. A run that produced an asset's latest event is kept."""
    cutoff = datetime.fromtimestamp(time.time() - days * 86_400, UTC)
    keys = [names.key(name) for name in (*REFRESHED, "votes")]
    entries = [record.asset_entry for record in instance.get_asset_records(keys)]
    latest = [
        record
        for entry in entries
        for record in (entry.last_materialization_record, entry.last_observation_record)
        if record
    ]
    old = dg.RunsFilter(statuses=_FINISHED, tags=names.tags(HOUSEKEEPING), updated_before=cutoff)
    run_ids = set(instance.get_run_ids(old)) - {record.run_id for record in latest}
    for run_id in run_ids:
        delete_run(instance, run_id)
    for key in keys:
        delete_runless_events(instance, key, cutoff)
    return len(run_ids)

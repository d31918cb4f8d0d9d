"""The jobs that sensors and schedules launch. Each looks again at what is due, so none acts on old news."""

import inspect
from functools import partial
from typing import Any

import dagster as dg

from modelyard.arena.leaderboard import arenas
from modelyard.control import promotion, reconcile, retirement, submitting
from modelyard.control.changes import Change, Controller, apply_all
from modelyard.control.cleanup import collect_garbage
from modelyard.control.staged_battles import stage_battles
from modelyard.core.errors import ModelyardError, TransientError, is_transient
from modelyard.core.redaction import describe
from modelyard.installation.addresses import asset_addresses
from modelyard.installation.scratch import scratch_space
from modelyard.installation.snapshots import snapshot_key
from modelyard.installation.yard import Yard
from orchestration.expiry import expire_housekeeping
from orchestration.jobs.single import single_op_job
from resources.namespace import HOUSEKEEPING, Namespace
from resources.reporting import RunLogReporter
from resources.upstream import files_of, newest_materialization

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
        "Restart dead endpoints, remove orphans, and fail submissions whose run died.",
    ),
    "stop_idle_endpoints": (
        reconcile.idle_endpoints,
        "Stop endpoints that had no request for serving.idle_seconds.",
    ),
    "settle_promotions": (promotion.promotions, "Settle the trials of canaries, shadows and challengers."),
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


def _control(find: Controller, yard: Yard, context: dg.OpExecutionContext) -> dict[str, Any]:
    return _do(list(find(yard)), context)


def _do(changes: list[Change], context: dg.OpExecutionContext) -> dict[str, Any]:
    if failures := apply_all(changes, RunLogReporter(context.log)):
        kind = TransientError if all(map(is_transient, failures)) else ModelyardError
        raise kind("\n".join(map(describe, failures)))
    return {"done": "\n".join(change.description for change in changes) or "Nothing was due."}


def _stage_battles(yard: Yard, context: dg.OpExecutionContext) -> dict[str, Any]:
    """Stage battles for a reward model or a judge to vote on, in each arena that asks. These are model-labelled."""
    reporter = RunLogReporter(context.log)
    changes = [
        Change(f"Stage battles in {name}.", partial(stage_battles, yard, name, reporter))
        for name in staged_arenas(yard)
    ]
    return _do(changes, context)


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
                return _do([submitting.resubmission(yard, newest, f"{address} has changed")], context)
    return {"done": "The content is the same."}


def staged_arenas(yard: Yard) -> list[str]:
    return [name for name in arenas(yard.database) if yard.settings.arena(name).staged]


def jobs(names: Namespace) -> dict[str, dg.JobDefinition]:
    job = partial(single_op_job, names, kind=HOUSEKEEPING)
    found = {
        name: job(name, partial(_control, find), description=text)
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

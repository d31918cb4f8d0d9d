"""The sensors, all on by default.

Each tick costs Dagster a call to the code server and several writes, even when it finds nothing. So there is a sensor
only for each thing that a person would watch or switch off, and a sensor may have several duties. A duty is a function
that yields the runs to launch, the asset events to report, and notes for the tick's page.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import dagster as dg

from assets.arena import observe_votes
from assets.pipeline import status_of
from assets.reports import REPORTS
from modelyard.control.changes import apply_all
from modelyard.control.retirement import notify
from modelyard.control.runs import run_lease, runner_lease
from modelyard.control.submitting import inbox_specs, resubmitting_versions
from modelyard.control.views import alias_roles, gateway_address
from modelyard.core.errors import ConflictError, TransientError
from modelyard.core.redaction import describe
from modelyard.core.reporting import SILENT
from modelyard.installation.addresses import ASSET, asset_addresses
from modelyard.installation.endpoints import awaits_rebuilding
from modelyard.installation.settings import AutomationSettings
from modelyard.installation.spec import spec_of
from modelyard.installation.stages import ENDPOINT, SCORE_STAGES, STAGES, TRAINING_STAGES, due_scores
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING, Status, Submission, Transition
from orchestration.dead_runs import close_dead_runs, end_dead_runs
from orchestration.jobs import CONTROLLERS, JOB_UNTIL
from orchestration.launch import sensor_launches
from resources.dagster_internals import wipe_partitions
from resources.namespace import HOUSEKEEPING, OWNER_TAG, REGISTRY_TAG, Namespace, UnsharedHomeError

_RUN_KEY = "dagster/run_key"
_PARTITION = "dagster/partition"
_RESOURCE_ERROR = dg.DagsterResourceFunctionError.__name__
_RESPONSIVE_SECONDS = 10
"""The longest interval for work that a person may be waiting to see."""
_LAUNCH_TRIES = 3
_RETRY_CONTROLLER_SECONDS = 60
_RETRY_STOPPED_SECONDS = 120
_RETRY_FAILED_SECONDS = 3600
_CHANGES_PER_TICK = 100
_SETTLING_SECONDS = 60
"""A run can still change its partition's colour for this long after it has changed the status."""
_WEBHOOK_RETRY_SECONDS = 86_400
_WEBHOOK_TICK_SECONDS = 20


@dataclass
class Tick:
    yard: Yard
    instance: dg.DagsterInstance
    names: Namespace
    repository: dg.RepositoryDefinition
    previous_at: float | None
    cursor: str | None
    """At most one duty of a sensor uses it."""

    def latest_run(self, job: str, tags: Mapping[str, str] | None = None) -> dg.RunRecord | None:
        """The newest run of one of this home's jobs. Another code location may have a job of the same name."""
        ours = {OWNER_TAG: self.names.tags()[OWNER_TAG], **(tags or {})}
        filters = dg.RunsFilter(job_name=self.names.name(job), tags=ours)
        return next(iter(self.instance.get_run_records(filters, limit=1)), None)

    def request(self, job: str, **options: Any) -> dg.RunRequest:
        return dg.RunRequest(job_name=self.names.name(job), tags={REGISTRY_TAG: self.yard.id}, **options)


Findings = Iterator[dg.RunRequest | dg.AssetObservation | dg.AssetMaterialization | str]
Duty = Callable[[Tick], Findings]


def all_sensors(
    names: Namespace, jobs: Mapping[str, Any], settings: AutomationSettings
) -> list[dg.SensorDefinition]:
    seconds = settings.sensor_seconds
    promptly = min(seconds, _RESPONSIVE_SECONDS)

    def sensor(
        name: str, description: str, seconds: int, duties: Sequence[Duty], targets: Sequence[str] = ()
    ) -> dg.SensorDefinition:
        @dg.sensor(
            name=names.name(name),
            description=description,
            jobs=[jobs[job] for job in targets if job in jobs] or None,
            minimum_interval_seconds=seconds,
            default_status=dg.DefaultSensorStatus.RUNNING,
            required_resource_keys={names.resource},
        )
        def evaluate(context: dg.SensorEvaluationContext) -> dg.SensorResult:
            return _evaluate(context, names, duties)

        return evaluate

    less_urgent = (_launch_scores, _launch_rebuilds, _submit_inbox, _controller("deploy_best_of_sweeps"))
    upkeep_jobs = ("reconcile", "tear_down_inactive", "stop_idle_endpoints")
    source_seconds = settings.source_check_seconds
    return [
        sensor(
            "launch_submissions",
            "Build and score what is submitted, including the specs in the inbox and the best of each sweep.",
            min(3, seconds),  # Dagster checks every 5 s at most, so this is due at every check
            [_launch_submissions, *(_every(promptly, duty) for duty in less_urgent)],
            ["deploy", "train", "score", "submit_inbox", "deploy_best_of_sweeps"],
        ),
        sensor(
            "deactivate_underperformers_sensor",
            CONTROLLERS["deactivate_underperformers"][1],
            seconds,
            [_controller("deactivate_underperformers")],
            ["deactivate_underperformers"],
        ),
        sensor(
            "settle_promotions_sensor",
            CONTROLLERS["settle_promotions"][1],
            seconds,
            [_controller("settle_promotions"), _controller("measure_accuracy")],
            ["settle_promotions", "measure_accuracy"],
        ),
        sensor(
            "resubmit_sensor",
            CONTROLLERS["resubmit"][1],
            min(seconds, source_seconds) if names.datasets else source_seconds,
            [_every(source_seconds, _controller("resubmit")), _watch_assets],
            ["resubmit", "resubmit_on_assets"],
        ),
        sensor(
            "upkeep_sensor",
            "Make the endpoints, the runs and the UI match the registry, and tear down inactive models.",
            promptly,
            [_end_dead_runs, *map(_controller, upkeep_jobs), _update_ui],
            [*upkeep_jobs, "refresh_leaderboard"],
        ),
        sensor(
            "call_webhook",
            "Tell the webhook of each failure, retirement and alarm, in order.",
            seconds,
            [_call_webhook],
        ),
        dg.AutomationConditionSensorDefinition(
            names.name("refresh_on_change"),
            target=dg.AssetSelection.assets(names.key("leaderboard"), names.key("preference_dataset")),
            description="Refresh the leaderboard and the preference datasets after a vote, a score or a new status.",
            run_tags=names.tags(HOUSEKEEPING),
            default_status=dg.DefaultSensorStatus.RUNNING,
        ),
    ]


def _evaluate(
    context: dg.SensorEvaluationContext, names: Namespace, duties: Sequence[Duty]
) -> dg.SensorResult:
    """Run each duty, even if an earlier one has failed.

    A failure fails the tick, unless that would discard the runs, events or cursor that the duties have produced.
    """
    assert context.repository_def
    yard, previous_at = names.yard(context), context.last_tick_completion_time
    tick = Tick(yard, context.instance, names, context.repository_def, previous_at, context.cursor)
    findings, errors = list[Any](), []
    for duty in duties:
        try:
            findings += duty(tick)
        except Exception as error:
            errors.append(error)
    notes = [each for each in findings if isinstance(each, str)]
    runs = [each for each in findings if isinstance(each, dg.RunRequest)]
    events = [each for each in findings if not isinstance(each, str | dg.RunRequest)]
    if errors and not runs and not events and tick.cursor == context.cursor:
        raise errors[0]
    for failure in errors:
        context.log.error(describe(failure))
    partitions = [run.partition_key for run in runs if run.partition_key]
    return dg.SensorResult(
        runs,
        skip_reason=None if runs else "\n".join(notes) or "Nothing is due.",
        cursor=tick.cursor,
        dynamic_partitions_requests=[names.partitions.build_add_request(partitions)] if partitions else None,
        asset_events=events,
    )


def _every(seconds: int, duty: Duty) -> Duty:
    """Wrap a duty so that it runs only at the first tick of each period of `seconds`."""

    def do_if_due(tick: Tick) -> Findings:
        if tick.previous_at is None or time.time() // seconds != tick.previous_at // seconds:
            yield from duty(tick)

    return do_if_due


def _controller(job: str) -> Duty:
    """The duty to launch a controller's job when the controller has a change to make."""

    def launch_if_due(tick: Tick) -> Findings:
        changes = list(CONTROLLERS[job][0](tick.yard))
        yield from (change.description for change in changes)  # a dry run is shown only here
        if not any(change.apply for change in changes):
            return
        last = tick.latest_run(job)
        if last and not last.dagster_run.is_finished:
            yield f"The last run of {job} has not finished."
        elif last and last.dagster_run.is_failure and _age(last.end_time) < _RETRY_CONTROLLER_SECONDS:
            yield f"The last run of {job} has only just failed."
        else:
            yield tick.request(job)

    return launch_if_due


def _age(moment: float | None) -> float:
    return time.time() - (moment or 0)


def _launch_submissions(tick: Tick) -> Findings:
    """Launch the run of each submission that waits for one. A run that fails before its first step is repeated."""
    if not sensor_launches(tick.yard.home, in_host=tick.names.is_guest):
        yield "Another Dagster deployment launches this home's submissions."
        return
    for submission in tick.yard.submissions.find(
        Status.PENDING, launcher="sensor", run_id=None, documents=False
    ):
        job, first = (
            JOB_UNTIL[submission.until],
            f"{submission.id}:{submission.attempt}:{submission.changed_at}",
        )
        for run_key in (first, *(f"{first}:{number}" for number in range(2, _LAUNCH_TRIES + 1))):
            record = tick.latest_run(job, {_RUN_KEY: run_key})
            if record is None or not record.dagster_run.is_failure:
                break
            if UnsharedHomeError.__name__ in _last_error(tick, record.dagster_run):
                break  # another try would fail in the same way
        if record is None:
            yield tick.request(job, run_key=run_key, partition_key=submission.id)
        elif record.dagster_run.is_finished:
            _give_up_launching(tick, submission, record.dagster_run)


def _give_up_launching(tick: Tick, submission: Submission, run: dg.DagsterRun) -> None:
    if run.status == dg.DagsterRunStatus.CANCELED:
        status, reason = Status.CANCELLED, f"Its run {run.run_id} was terminated before it began."
    else:
        status, error = Status.FAILED, _last_error(tick, run)
        reason = f"Its run could not be started. The last try, {run.run_id}, said: {error}"
    if tick.yard.submissions.get(submission.id).run_id is None:
        with suppress(ConflictError):
            tick.yard.statuses.move(submission, status, "reconciler", reason)


def _last_error(tick: Tick, run: dg.DagsterRun) -> str:
    entries = tick.instance.all_logs(run.run_id)
    events = [entry.dagster_event for entry in entries if entry.dagster_event]
    errors = [getattr(event.event_specific_data, "error", None) for event in events]
    # Dagster wraps the error of a resource in one of its own, which says only which resource it was.
    causes = [error.cause if error.cls_name == _RESOURCE_ERROR else error for error in errors if error]
    said = [cause.message for cause in causes] or [entry.message for entry in entries] or ["nothing"]
    return str(said[-1]).strip()[:1000]


def _launch_scores(tick: Tick) -> Findings:
    """Score each newly deployed model. Scoring that failed is tried again every hour."""
    yard = tick.yard
    scores = yard.journal.stages_named(*SCORE_STAGES, summaries=False)
    for submission in yard.submissions.find(Status.DEPLOYED):
        missing = due_scores(submission, scores[submission.id])
        if not missing or _may_yet_be_scored(tick, submission):
            continue
        last = tick.latest_run("score", {_PARTITION: submission.id})
        asked_at = [stage.at for name, stage in scores[submission.id].items() if name in missing]
        if last is None or _is_due_again(last, max([submission.changed_at, *asked_at])):
            assets = list(map(tick.names.key, missing))
            yield tick.request("score", partition_key=submission.id, asset_selection=assets)


def _may_yet_be_scored(tick: Tick, submission: Submission) -> bool:
    """Whether the runner or the run that deployed the model is still going, and may get to its scores."""
    if tick.yard.leases.is_held(runner_lease(submission.id)):
        return True
    if submission.run_id is None:
        return False
    if tick.yard.leases.is_held(run_lease(submission.run_id)):
        return True
    run = tick.instance.get_run_by_id(submission.run_id)
    return run is not None and not run.is_finished and run.job_name != tick.names.name("deploy")


def _launch_rebuilds(tick: Tick) -> Findings:
    """Rebuild the files of each deployed model that cannot start because they were damaged."""
    for submission in tick.yard.submissions.find(Status.DEPLOYED, url=None):
        if awaits_rebuilding(tick.yard, submission):
            last = tick.latest_run("deploy", {_PARTITION: submission.id})
            if last is None or last.dagster_run.is_success or _is_due_again(last, submission.changed_at):
                yield tick.request("deploy", partition_key=submission.id)


def _is_due_again(last: dg.RunRecord, asked_at: float) -> bool:
    run, began = last.dagster_run, last.create_timestamp.timestamp()
    was_stopped = not run.is_success and (run.status == dg.DagsterRunStatus.CANCELED or not last.start_time)
    pause = _RETRY_STOPPED_SECONDS if was_stopped else _RETRY_FAILED_SECONDS
    return run.is_finished and (began < asked_at or _age(began) > pause)


def _submit_inbox(tick: Tick) -> Findings:
    """Launch the job that submits the inbox's specs.

    A run in its own pod cannot see the inbox folder, so any specs that a successful run has missed are submitted
    here.
    """
    if any(inbox_specs(tick.yard)):
        last = tick.latest_run("submit_inbox")
        if last and last.dagster_run.is_success:
            left = list(inbox_specs(tick.yard, at=last.create_timestamp.timestamp()))
            yield from (f"{change.description} Runs do not see the inbox." for change in left)
            yield from map(describe, apply_all(left, SILENT))
        yield from _controller("submit_inbox")(tick)


def _watch_assets(tick: Tick) -> Findings:
    """After each materialization of an `asset://` dataset, launch the job that compares its content."""
    if not tick.names.datasets:
        return
    newest = {
        record.asset_entry.asset_key: record.asset_entry.last_materialization_storage_id or 0
        for record in tick.instance.get_asset_records(list(tick.names.datasets.values()))
    }
    ids = {ASSET + name: newest.get(key, 0) for name, key in tick.names.datasets.items()}
    for submission in resubmitting_versions(tick.yard):
        unread = [
            ids[address]
            for address in asset_addresses(submission.document)
            if ids.get(address, 0)
            not in (0, submission.sources.get(address, {}).get("materialization", {}).get("id"))
        ]
        if unread and spec_of(submission).resubmit.on_change:
            run_key = f"{submission.id}:{max(unread)}"
            if not tick.latest_run("resubmit_on_assets", {_RUN_KEY: run_key}):
                config = {"ops": {"resubmit_on_assets": {"config": {"id": submission.id}}}}
                yield tick.request("resubmit_on_assets", run_key=run_key, run_config=config)


def _end_dead_runs(tick: Tick) -> Findings:
    close_dead_runs(tick.yard, tick.instance, tick.names, tick.repository)
    end_dead_runs(tick.yard, instance=tick.instance)
    yield from ()


def _update_ui(tick: Tick) -> Findings:
    """Report the registry's changes on the assets that show them. The cursor records what the assets show now."""
    yard, names, shown = tick.yard, tick.names, json.loads(tick.cursor or "{}")
    if not shown and not tick.latest_run("refresh_leaderboard"):
        yield tick.request("refresh_leaderboard")  # until then, Materialize warns of a missing upstream asset

    votes = observe_votes(yard, names.key("votes"))
    versions = {"votes": votes.data_version, **{report.name: report.version(yard) for report in REPORTS}}
    versions = json.loads(json.dumps(versions))
    changed = {name for name, version in versions.items() if shown.get("versions", {}).get(name) != version}
    events: list[dg.AssetObservation | dg.AssetMaterialization] = [votes] if "votes" in changed else []
    events += [report.event(yard, names) for report in REPORTS if report.name in changed]

    last = yard.submissions.last_transition()
    now = {
        "transition": last.id if last else 0,
        "settled": last is None or _age(last.at) > _SETTLING_SECONDS,
        "roles": alias_roles(yard),
        "gateway": gateway_address(yard),
    }
    if not shown:
        events += _restore_endpoints(tick)
    if now != shown.get("endpoints") or not now["settled"]:
        events += _observe_endpoints(tick, shown.get("endpoints", {}), now)
        clear_outdated_colours(yard, tick.instance, names)
    tick.cursor = json.dumps({"versions": versions, "endpoints": now})
    yield from events
    if events:
        yield f"Reported {len(events)} changes."


def _restore_endpoints(tick: Tick) -> list[dg.AssetMaterialization]:
    """Turn the models that serve green in a Dagster that has no history of them, such as a temporary one."""
    key, serving = tick.names.key(ENDPOINT.name), tick.yard.submissions.find(*SERVING, documents=False)
    known = tick.instance.get_materialized_partitions(key)
    note = {"note": "It was deployed before this Dagster instance's history begins."}
    return [
        dg.AssetMaterialization(key, partition=each.id, metadata=note)
        for each in serving
        if each.id not in known
    ]


def _observe_endpoints(
    tick: Tick, shown: Mapping[str, Any], now: dict[str, Any]
) -> list[dg.AssetObservation]:
    """Observe each change of a model's status, alias or gateway. `now` is set to the last transition observed."""
    submissions = tick.yard.submissions
    # With no cursor, replaying a long history would show old statuses for many ticks.
    after = shown.get("transition", now["transition"] - _CHANGES_PER_TICK)
    changes = submissions.transitions_after(after, _CHANGES_PER_TICK)
    now["transition"] = changes[-1].id if changes else now["transition"]
    moved = {change.submission for change in changes}

    old_roles, roles = shown.get("roles", {}), now["roles"]
    affected = {id for id in old_roles | roles if old_roles.get(id) != roles.get(id)}
    if not shown or shown["gateway"] != now["gateway"]:
        affected |= {each.id for each in submissions.find(*SERVING, documents=False)}
    known = {each.id: each for each in submissions.find(ids=moved | affected)}
    tick.instance.add_dynamic_partitions(str(tick.names.partitions.name), list(known))

    news = [change for change in changes if change.submission in known]
    news += [submissions.history(id)[-1] for id in known if id not in moved]

    def pages_of(change: Transition) -> list[str]:
        """The UI shows no metadata for a partition that was never materialized, so the built stages show it too."""
        has_stopped = change.status in (Status.TRAINED, Status.FAILED, Status.CANCELLED, Status.TORNDOWN)
        built = tick.yard.journal.stages(change.submission) if has_stopped else {}
        return [*(stage for stage in TRAINING_STAGES if stage in built), ENDPOINT.name]

    return [
        dg.AssetObservation(
            tick.names.key(stage),
            description=f"{each.submission} is {each.status}.",
            partition=each.submission,
            metadata=status_of(known[each.submission], each, now["gateway"], roles.get(each.submission)),
        )
        for each in news
        for stage in pages_of(each)
    ]


def clear_outdated_colours(yard: Yard, instance: dg.DagsterInstance, names: Namespace) -> None:
    """Keep an endpoint's partition green only while it serves, and clear the red of torn-down or cancelled models.

    Dagster itself keeps a partition green once it was materialized, and red once it has failed.
    """
    statuses = {each.id: each.status for each in yard.submissions.find(documents=False)}
    ended = {id for id, status in statuses.items() if status in (Status.TORNDOWN, Status.CANCELLED)}
    stopped = [id for id, status in statuses.items() if status not in (*SERVING, Status.PENDING)]
    for stage in STAGES if stopped else ():
        key = names.key(stage)
        states = instance.get_status_by_partition(key, stopped, names.partitions) or {}
        outdated = {
            id
            for id, state in states.items()
            if state
            and (
                (state.name == "FAILED" and id in ended)
                or (state.name, stage) == ("MATERIALIZED", ENDPOINT.name)
            )
        }
        if outdated:
            wipe_partitions(
                instance, key, green=outdated if stage == ENDPOINT.name else set(), red=outdated & ended
            )


def _call_webhook(tick: Tick) -> Findings:
    """Send new transitions to the webhook.

    The cursor is the last one sent. A webhook that is down is retried for a day.
    """
    deadline = time.monotonic() + _WEBHOOK_TICK_SECONDS
    for change in tick.yard.submissions.transitions_after(int(tick.cursor or 0), limit=1000):
        try:
            if _age(change.at) < _WEBHOOK_RETRY_SECONDS:
                notify(tick.yard, change)
        except TransientError as error:
            yield str(error)
            return
        tick.cursor = str(change.id)
        if time.monotonic() > deadline:
            return

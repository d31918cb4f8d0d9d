"""Runs a stage for the submission that a partition names. The rules are in `modelyard.control.runs`.

Each step may have a process of its own, so a run keeps all of its state in the registry or in its tags.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import dagster as dg

from modelyard.control.runs import Attempt, DeclinedError, await_next_step
from modelyard.control.views import withheld
from modelyard.core.errors import CancelledError
from modelyard.core.redaction import describe
from modelyard.installation.addresses import reads_callers_text
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status
from modelyard.stages.step import PipesLink, Product, Step
from resources.dagster_internals import log_link_to_run
from resources.namespace import Namespace
from resources.reporting import StageReporter, attempt
from resources.upstream import pin_assets

FRESH_TAG = "modelyard/fresh"
_ATTEMPT_TAG = "modelyard/attempt"
_ENDING = (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED)


class _Relay(dg.PipesMessageReader):
    """A Pipes reader that reads nothing itself. The compute back end fetches the messages, and we pass them on."""

    handler: dg.PipesMessageHandler

    @contextmanager
    def read_messages(self, handler: dg.PipesMessageHandler) -> Iterator[dict[str, Any]]:
        self.handler = handler
        yield {"stdio": "stdout"}

    def no_messages_debug_text(self) -> str:
        return "The worker ended before it could write to its standard output."


@contextmanager
def open_pipes(context: dg.AssetExecutionContext) -> Iterator[PipesLink]:
    relay = _Relay()
    with dg.open_pipes_session(context, dg.PipesEnvContextInjector(), relay) as session:
        yield PipesLink(session.get_bootstrap_env_vars(), relay.handler.handle_message)


def run_stage(
    context: dg.AssetExecutionContext,
    names: Namespace,
    name: str,
    stage: Callable[[Step], Product],
    *,
    reads_data: bool,
) -> Product | None:
    """Run the stage and return its product, or None if this run skips the stage."""
    id, yard, run, began = context.partition_key, names.yard(context), context.run, time.monotonic()
    ours: Attempt | None = None
    substitute_error: str | None = None

    def work() -> Product | None:
        nonlocal ours, substitute_error
        ours = current = _attempt_of(context, names, yard)
        submission = yard.submissions.get(id)
        if not current.admits(submission, name):
            context.log.info(f"Skipped: {id} is {submission.status}, and has no use for this stage.")
            return None

        if reads_callers_text(submission.document):
            substitute_error = withheld("The error", id)

        def stop_if_due() -> None:
            current.stop_if_due(submission, name, time.monotonic() - began)
            # For a run that the command line started, the UI's Terminate button only sets the run's status,
            # so the run has to check that status itself.
            is_at_rest = submission.status in (Status.TRAINED, Status.FAILED)
            if not is_at_rest and _is_ending(context.instance, run.run_id):
                raise CancelledError("its run was terminated")

        reporter = StageReporter(context.log, yard, submission, name, stop_if_due)
        if reads_data:
            submission = pin_assets(context, names, yard, submission, reporter)
        rerun_id = run.run_id if run.tags.get(FRESH_TAG) else None
        return current.run(
            name, stage, Step(yard, submission, reporter, partial(open_pipes, context), rerun_id)
        )

    def on_failure(error: BaseException) -> None:
        # A cancelled run leaves each partition's colour as it was, where a failed one would turn it red.
        if isinstance(error, CancelledError) and not _is_ending(context.instance, run.run_id):
            context.instance.report_run_canceling(run, describe(error))
        if ours and not isinstance(error, DeclinedError):
            yard.journal.log(id, name, describe(error), "error")
            ours.fail(error)

    try:
        on_retry = partial(yard.journal.log, id, name, level="warning")
        return attempt(context.op_execution_context, work, on_retry, on_failure, lambda: substitute_error)
    finally:
        if not runs_in_process(context.job_def):
            await_next_step(yard, id, run.run_id, name)


def runs_in_process(job: dg.JobDefinition) -> bool:
    """Whether one process does all of a run's steps, so that its heartbeat has no gaps."""
    return job.executor_def.name in ("in_process", "execute_in_process_executor")


def _attempt_of(context: dg.AssetExecutionContext, names: Namespace, yard: Yard) -> Attempt:
    """The attempt that this run works on. The run's first step chooses it, and records it in a tag for later steps."""
    id, instance = context.partition_key, context.instance
    run = instance.get_run_by_id(context.run.run_id) or context.run
    # The value names the run too, since a re-execution inherits its parent's tags.
    number, _, chosen_by = run.tags.get(_ATTEMPT_TAG, "").partition("@")
    if chosen_by == run.run_id[:8]:
        return Attempt(yard, id, run.run_id, int(number))

    stages = names.stages_among(set(context.job_def.asset_layer.selected_asset_keys))
    if run.step_keys_to_execute:
        stages = {stage for stage in stages if names.name(stage) in run.step_keys_to_execute}
    by_hand = bool(run.parent_run_id) or not {"dagster/backfill", "dagster/sensor_name"} & set(run.tags)
    ours = Attempt.begin(yard, id, run.run_id, stages, by_hand=by_hand)
    instance.add_run_tags(run.run_id, {_ATTEMPT_TAG: f"{ours.number}@{run.run_id[:8]}"})
    if (claimed := ours.claimed()) and claimed.request_key:
        _link_from_submit_run(instance, claimed.request_key, claimed.id, run.run_id)
    return ours


def _link_from_submit_run(instance: dg.DagsterInstance, request_key: str, id: str, run_id: str) -> None:
    """The request key of a submission that the `submit` job made is the id of that job's run."""
    if submit_run := instance.get_run_by_id(request_key):
        log_link_to_run(instance, submit_run, f"The run that builds {id} has started.", built_by=run_id)


def _is_ending(instance: dg.DagsterInstance, run_id: str) -> bool:
    run = instance.get_run_by_id(run_id)
    return run is None or run.status in _ENDING

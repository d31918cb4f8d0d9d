"""Runs a stage for the submission that a partition names, and keeps its status true."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import cast

import dagster as dg
from pydantic import PrivateAttr

from modelyard.errors import CancelledError, ConflictError, ModelyardError, TransientError
from modelyard.lifecycle.cleanup import stop_endpoints
from modelyard.lifecycle.views import SCORE_STAGES
from modelyard.pipeline.step import Product, Step
from modelyard.redaction import describe
from modelyard.registry.records import SERVING, Stage, Status, Submission
from modelyard.settings import StageName
from modelyard.yard import Yard
from resources.failures import attempt
from resources.pipes import open_pipes
from resources.reporting import StageReporter
from resources.yard import YardResource

FRESH_TAG = "modelyard/fresh"
_ACTOR = "pipeline"
_TRAINING_STAGES = ("base_model", "dataset", "adapter")
_ENDING = (dg.DagsterRunStatus.CANCELING, dg.DagsterRunStatus.CANCELED)


class PipelineResource(dg.ConfigurableResource["PipelineResource"]):
    """A run that includes a pending submission's last asset claims it, and then answers for its status."""

    home: YardResource
    _has_begun: bool = PrivateAttr(default=False)
    _claimed: Submission | None = PrivateAttr(default=None)

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator["PipelineResource"]:
        try:
            yield self
        finally:
            if self._claimed and context.instance and context.run:
                terminated = _is_ending(context.instance, context.run.run_id)
                self._fail(
                    CancelledError("its run was terminated")
                    if terminated
                    else ModelyardError("Its run ended early.")
                )

    def run(
        self, context: dg.AssetExecutionContext, name: str, stage: Callable[[Step], Product]
    ) -> Product | None:
        """None if the submission's status gives this stage nothing to do."""
        id, journal = context.partition_key, self._yard.journal

        def on_failure(error: BaseException) -> None:
            if isinstance(error, CancelledError) and not _is_ending(context.instance, context.run.run_id):
                context.instance.report_run_canceling(context.run)
            if self._yard.submissions.find(id=id):
                journal.log(id, name, describe(error), "error")
            self._fail(error)

        on_retry = partial(journal.log, id, name, level="warning")
        return attempt(
            context.op_execution_context, lambda: self._run(context, name, stage), on_retry, on_failure
        )

    @property
    def _yard(self) -> Yard:
        return self.home.yard

    def _run(
        self, context: dg.AssetExecutionContext, name: str, stage: Callable[[Step], Product]
    ) -> Product | None:
        yard, began = self._yard, time.monotonic()
        if not self._has_begun:
            self._claim(context)
            self._has_begun = True
        submission = yard.submissions.get(context.partition_key)
        if obstacle := self._obstacle(submission, name):
            context.log.info(f"Skipped: {obstacle}")
            return None
        limit = yard.settings.deadline_seconds.get(cast(StageName, name))

        def stop_if_due() -> None:
            self._stop_if_asked(context, submission)
            if limit and time.monotonic() - began > limit:
                raise TransientError(
                    f"It took over {limit:g} s. Raise deadline_seconds.{name} in the settings."
                )

        reporter = StageReporter(context.log, yard, submission, name, stop_if_due)
        occasion = context.run.run_id if context.run.tags.get(FRESH_TAG) else None
        try:
            reporter.progress("starting", 0, None)
            product = stage(Step(yard, submission, reporter, partial(open_pipes, context), occasion))
        finally:
            yard.submissions.set_progress(submission, None)
        seconds = time.monotonic() - began
        record = Stage(
            submission.id,
            name,
            submission.attempt,
            product.key,
            seconds,
            product.cached,
            product.summary,
            time.time(),
        )
        yard.journal.record(record)
        if product.refusal:
            yard.journal.log(submission.id, name, product.refusal, "error")
            self._fail(ModelyardError(product.refusal))
        elif product.key:
            yard.journal.log(
                submission.id, name, "reused" if product.cached else f"done in {seconds:.1f} s", "done"
            )
        if self._claimed and name == submission.until == "adapter":
            with suppress(ConflictError):
                yard.statuses.move(submission, Status.TRAINED, _ACTOR, "stopped at the adapter, as asked")
        return product

    def _claim(self, context: dg.AssetExecutionContext) -> None:
        yard, run = self._yard, context.run
        submission = yard.submissions.get(context.partition_key)
        selected = {key.path[-1] for key in context.job_def.asset_layer.selected_asset_keys}
        if submission.until not in selected:
            return
        by_hand = run.parent_run_id or not {"dagster/backfill", "dagster/sensor_name"} & set(run.tags)
        if submission.status is Status.FAILED and by_hand:
            submission = yard.statuses.reopen(
                submission, "Dagster UI", "materialized again", "command", submission.until
            )
        if yard.submissions.claim(submission, run.run_id):
            self._claimed = submission
            if submission.attempt > 1:  # an inactive model's endpoint outlasts its attempt
                stop_endpoints(yard, replace(submission, attempt=submission.attempt - 1))

    def _obstacle(self, submission: Submission, name: str) -> str | None:
        id, status = submission.id, submission.status
        if self._claimed and submission.attempt != self._claimed.attempt:
            return f"{id} has a newer attempt, which another run takes care of."
        if name in SCORE_STAGES:
            return None if status in SERVING else f"{id} is {status}, and only a model that serves is scored."
        if status not in (Status.PENDING, Status.DEPLOYED, Status.TRAINED):
            return f"{id} is {status}, and Materialize revives no model. Use the redeploy job."
        if submission.until == "adapter" and name not in _TRAINING_STAGES:
            return f"{id} stops at its adapter. Use the redeploy job to deploy it."
        if name == "endpoint" and status is Status.PENDING and not self._claimed:
            return f"the run {submission.run_id} is deploying {id}."
        return None

    def _stop_if_asked(self, context: dg.AssetExecutionContext, seen: Submission) -> None:
        now = self._yard.submissions.get(seen.id)
        if now.attempt != seen.attempt or now.status in (Status.CANCELLED, Status.FAILED, Status.TORNDOWN):
            raise CancelledError(f"{seen.id} is now {now.status}: {now.reason}")
        # For a run that the command line started, the UI's Terminate can do no more than set this status.
        if _is_ending(context.instance, context.run.run_id):
            raise CancelledError("its run was terminated")

    def _fail(self, error: BaseException) -> None:
        """Does nothing to a submission that is no longer pending, or is another run's."""
        if self._claimed:
            status = Status.CANCELLED if isinstance(error, CancelledError) else Status.FAILED
            exit_code = error.exit_code if isinstance(error, ModelyardError) else 1
            with suppress(ConflictError):
                self._yard.statuses.move(self._claimed, status, _ACTOR, describe(error), exit_code=exit_code)


def _is_ending(instance: dg.DagsterInstance, run_id: str) -> bool:
    run = instance.get_run_by_id(run_id)
    return run is None or run.status in _ENDING

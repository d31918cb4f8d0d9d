"""Builds an artifact in a worker: waits for a slot, relays its messages, and stops it if it stalls or the run ends."""

import json
import math
import time
from collections.abc import Callable

from dagster_pipes import DAGSTER_PIPES_CONTEXT_ENV_VAR, DAGSTER_PIPES_MESSAGES_ENV_VAR, encode_param

from modelyard.backends.interfaces import Compute, UnreachableError, WorkRequest, without_result
from modelyard.core.errors import ModelyardError, TransientError
from modelyard.core.redaction import describe
from modelyard.core.reporting import Reporter
from modelyard.core.worker_protocol import ERRORS, PIPES_MESSAGE, Outcome, Progress
from modelyard.stages.step import PipesLink, Step
from modelyard.store.manifest import Manifest
from modelyard.store.sources.models import check_access
from modelyard.store.sources.remote import PinnedSource
from modelyard.training.config import EVALUATING, TRAINING

_STOP_POLL_SECONDS = 0.5

NO_RUN = PipesLink(
    environment={
        DAGSTER_PIPES_CONTEXT_ENV_VAR: encode_param({"data": {"run_id": "none", "extras": {}}}),
        DAGSTER_PIPES_MESSAGES_ENV_VAR: encode_param({"stdio": "stdout"}),
    },
    deliver=lambda _: None,
)
"""The link for a worker that is started outside any Dagster run."""


def build_in_worker(step: Step, request: WorkRequest, stopped_key: str | None = None) -> Manifest:
    """Build the request's artifact. A hold on `stopped_key` stops training early, and the result then gets that key."""

    def is_asked_to_stop() -> bool:
        return bool(stopped_key and step.yard.holds.holders(stopped_key))

    profile, settings = step.compute_profile, step.yard.settings.compute
    settings.check_nodes(profile, request.nodes)  # the settings may have changed since the submission
    compute = step.yard.compute(profile)
    slots = settings.profile(profile).slots or (
        settings.training_slots if request.kind == "train" else settings.converting_slots
    )
    for reference in request.inputs.values():
        if isinstance(reference, PinnedSource) and not step.computes_here:
            check_access(reference)
    waiting = step.waiting_for("a training slot" if request.kind == "train" else "a converting slot")
    with step.yard.leases.hold(f"slots:{profile}:{request.kind}", slots, waiting), step.open_pipes() as pipes:
        try:
            step.reporter.progress("starting the worker", 0, None)
            compute.start(request, pipes.environment, step.reporter)
            outcome = follow(
                compute, request.key, pipes, step.reporter, settings.stall_seconds, is_asked_to_stop
            )
        except UnreachableError:
            raise  # the worker may still be running, and the next try attaches to it
        except BaseException:
            _clean_up(compute.cancel, request.key, step.reporter)
            raise
        if outcome is None or outcome.fault:
            _clean_up(compute.cancel, request.key, step.reporter)
    if outcome is None:
        raise TransientError(without_result(compute.diagnostics(request.key)))
    if outcome.fault:
        raise ERRORS[outcome.fault](outcome.message)
    summary = outcome.summary or {}
    stored_as = stopped_key if summary.get("stopped") else None
    if stored_as and not is_asked_to_stop():
        # A worker on another machine outlives its run, so this one may have attached to another submission's.
        _clean_up(compute.discard, request.key, step.reporter)
        raise TransientError("The worker had been stopped early for another submission.")
    manifest = compute.publish(request.key, summary, step.reporter, stored_as)
    _clean_up(compute.discard, request.key, step.reporter)
    return manifest


def _clean_up(action: Callable[[str], None], key: str, reporter: Reporter) -> None:
    """Clean up after a worker. A failure only warns, so that it hides neither the result nor an error."""
    try:
        action(key)
    except ModelyardError as error:
        reporter.warn(f"The worker of {key} could not be cleared away: {describe(error)}")


def follow(
    compute: Compute,
    key: str,
    pipes: PipesLink,
    reporter: Reporter,
    stall_seconds: float,
    is_asked_to_stop: Callable[[], bool] = lambda: False,
) -> Outcome | None:
    """Relay a worker's messages until it ends. Return its outcome, or None if it died without one."""
    outcome, position, moved_at = None, ("starting", 0), time.monotonic()
    polled_at = moved_at
    for line in compute.attach(key):
        reporter.pulse()
        if position[0] in (TRAINING, EVALUATING) and time.monotonic() - polled_at > _STOP_POLL_SECONDS:
            polled_at = time.monotonic()
            if is_asked_to_stop():
                compute.stop(key)
                polled_at = math.inf
        message = json.loads(line) if line and line.startswith(PIPES_MESSAGE) else None
        match message:
            case {"method": "log", "params": {"level": level, "message": text}}:
                (reporter.info if level == "INFO" else reporter.warn)(text)
            case {"method": "report_custom_message", "params": {"payload": {"progress": fields}}}:
                progress = Progress.model_validate(fields)
                reporter.progress(progress.activity, progress.done, progress.total, **progress.figures)
                if (progress.activity, progress.done) != position:
                    position, moved_at = (progress.activity, progress.done), time.monotonic()
            case {"method": "report_custom_message", "params": {"payload": {"outcome": fields}}}:
                outcome = Outcome.model_validate(fields)
            case dict():
                pipes.deliver(message)
        if time.monotonic() - moved_at > stall_seconds:
            raise TransientError(
                f"The worker made no progress for {stall_seconds:g} s (at {position[0]} {position[1]}), so it "
                "was stopped. If one step can really take that long, raise compute.stall_seconds in the settings."
            )
    return outcome

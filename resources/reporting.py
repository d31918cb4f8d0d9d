"""Reports progress to a Dagster run's log, and turns our errors into the ones that its retry policies understand."""

import time
import traceback
from collections.abc import Callable
from typing import TypeVar

import dagster as dg

from modelyard.control.views import withheld
from modelyard.core.errors import CancelledError, ModelyardError, TransientError, is_transient
from modelyard.core.redaction import describe, redact
from modelyard.core.reporting import Reporter, progress_text
from modelyard.installation.addresses import reads_callers_text
from modelyard.installation.yard import Yard
from modelyard.registry.records import Submission

ResultT = TypeVar("ResultT")

_POLL_SECONDS = 0.5
_LOG_SECONDS = 5
_LOSSES_KEPT = 200
_ESTIMATE_SECONDS = 2  # an activity has to run this long before its pace says how much time is left


def attempt(
    context: dg.OpExecutionContext,
    work: Callable[[], ResultT],
    on_retry: Callable[[str], None] | None = None,
    on_failure: Callable[[BaseException], None] | None = None,
    substitute_message: Callable[[], str | None] = lambda: None,
) -> ResultT:
    """Call `work`. A transient error is left for the op's policy to retry, and any other error fails the step.

    If `substitute_message` returns a text, Dagster gets that in place of the error's own message.
    """
    try:
        return work()
    except (dg.DagsterExecutionInterruptedError, KeyboardInterrupt):
        # Left alone, the policy would retry the step, and a terminated run would succeed.
        error: Exception = CancelledError("its run was terminated")
    except Exception as caught:
        error = caught
        if not isinstance(error, ModelyardError | OSError):
            stack = "".join(traceback.format_tb(error.__traceback__))
            context.log.error(redact(stack if substitute_message() else traceback.format_exc()))

    # Raised outside the handler: Dagster would store the original error as the cause, secrets and all.
    message = (
        describe(error) if isinstance(error, CancelledError) else substitute_message() or describe(error)
    )
    policy = context.op_def.retry_policy
    if policy and is_transient(error) and context.retry_number < policy.max_retries:
        if on_retry:
            on_retry(f"{describe(error)}\nTrying again ({context.retry_number + 1} of {policy.max_retries}).")
        raise TransientError(message)
    if on_failure:
        on_failure(error)
    raise dg.Failure(message, allow_retries=False)


class RunLogReporter(Reporter):
    def __init__(self, log: dg.DagsterLogManager) -> None:
        self._log = log

    def info(self, message: str) -> None:
        self._log.info(redact(message))

    def warn(self, message: str) -> None:
        self._log.warning(redact(message))


class StageReporter(RunLogReporter):
    """Also writes to the registry, which the terminal and the REST API read, and stops the work when asked to."""

    def __init__(
        self,
        log: dg.DagsterLogManager,
        yard: Yard,
        submission: Submission,
        stage: str,
        stop_if_asked: Callable[[], None],
    ) -> None:
        super().__init__(log)
        self._yard = yard
        self._submission = submission
        self._stage = stage
        self._stop_if_asked = stop_if_asked
        self._activity = self._logged = ""
        self._began_with = 0
        self._losses: list[tuple[int, float]] = []
        self._began_at = self._polled_at = self._shown_at = self._logged_at = 0.0

    def info(self, message: str) -> None:
        super().info(message)
        self._yard.journal.log(self._submission.id, self._stage, message)

    def warn(self, message: str) -> None:
        is_private = reads_callers_text(self._submission.document)
        super().warn(withheld("A warning", self._submission.id) if is_private else message)
        self._yard.journal.log(self._submission.id, self._stage, message, "warning")

    def progress(self, activity: str, done: int, total: int | None, **figures: float) -> None:
        self.pulse()
        now, is_new = time.monotonic(), activity != self._activity
        if is_new:
            self._activity, self._began_at, self._began_with = activity, now, done
        if "loss" in figures:
            self._add_loss(done, figures["loss"])
        is_milestone = bool(figures) and (is_new or done == total)
        # Work that knows better, as training does, gives its own estimate.
        if total and self._began_with < done < total and now - self._began_at > _ESTIMATE_SECONDS:
            pace = (now - self._began_at) / (done - self._began_with)
            figures.setdefault("seconds_left", pace * (total - done))
        if is_new or now - self._shown_at > _POLL_SECONDS:
            progress = {
                "stage": self._stage,
                "activity": activity,
                "done": done,
                "total": total,
                "figures": figures,
                "losses": self._losses,
            }
            self._yard.submissions.set_progress(self._submission, progress)
            self._shown_at = now
        # Lines thin out as work goes on, so that a day of training does not bury the log.
        interval = min(60, max(_LOG_SECONDS, (now - self._began_at) / 50))
        is_due = now - max(self._logged_at, self._began_at) > interval or is_milestone
        text = progress_text(activity, done, total, figures)
        if is_due and text != self._logged:
            self._log.info(text)
            self._yard.journal.log(self._submission.id, self._stage, text, "progress")
            self._logged, self._logged_at = text, now

    def _add_loss(self, step: int, loss: float) -> None:
        """Keep evenly spaced points for the page's live curve, and few enough to store twice a second."""
        if len(self._losses) == _LOSSES_KEPT:
            del self._losses[1::2]
        spacing = self._losses[1][0] - self._losses[0][0] if len(self._losses) > 1 else 1
        if not self._losses or step >= self._losses[-1][0] + spacing:
            self._losses.append((step, round(loss, 4)))

    def pulse(self) -> None:
        if time.monotonic() - self._polled_at > _POLL_SECONDS:
            self._polled_at = time.monotonic()
            self._stop_if_asked()

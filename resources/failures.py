"""Turns our errors into what Dagster's retry policies understand."""

import traceback
from collections.abc import Callable
from typing import TypeVar

import dagster as dg

from modelyard.core.errors import CancelledError, ModelyardError, TransientError, is_transient
from modelyard.core.redaction import describe, redact

ResultT = TypeVar("ResultT")


def attempt(
    context: dg.OpExecutionContext,
    work: Callable[[], ResultT],
    on_retry: Callable[[str], None] | None = None,
    on_failure: Callable[[BaseException], None] | None = None,
    instead: Callable[[], str | None] = lambda: None,
) -> ResultT:
    """Do `work`. Only a transient error is left for the op's policy to retry.

    If `instead` gives a sentence, Dagster gets that in place of the error's own message.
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
            context.log.error(redact(stack if instead() else traceback.format_exc()))

    # Raised outside the handler: Dagster would store the original error as the cause, secrets and all.
    message = describe(error) if isinstance(error, CancelledError) else instead() or describe(error)
    policy = context.op_def.retry_policy
    if policy and is_transient(error) and context.retry_number < policy.max_retries:
        if on_retry:
            on_retry(f"{describe(error)}\nTrying again ({context.retry_number + 1} of {policy.max_retries}).")
        raise TransientError(message)
    if on_failure:
        on_failure(error)
    raise dg.Failure(message, allow_retries=False)

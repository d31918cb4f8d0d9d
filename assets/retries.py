"""How often a transient error is retried. Wrong input never is: see `resources.reporting`.

Dagster's backoff has no cap, so the counts stay small.
"""

import dagster as dg


def _policy(retries: int, first_delay: float) -> dg.RetryPolicy:
    return dg.RetryPolicy(retries, first_delay, backoff=dg.Backoff.EXPONENTIAL, jitter=dg.Jitter.PLUS_MINUS)


DOWNLOAD = _policy(4, 2)
"""Networks fail often, and each try keeps what the last one fetched."""
WORKER = _policy(2, 3)
"""Each try is expensive, even though it resumes from a checkpoint."""
ENDPOINT = _policy(2, 2)
BOOKKEEPING = _policy(3, 1)

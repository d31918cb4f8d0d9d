"""Cron schedules, in UTC."""

from datetime import UTC, datetime
from typing import Annotated

from cronsim import CronSim, CronSimError
from pydantic import AfterValidator


def next_time(cron: str, after: float) -> float:
    """The schedule's next time after `after`, as a Unix timestamp, or infinity if it has none."""
    upcoming = next(CronSim(cron, datetime.fromtimestamp(after, UTC)), None)
    return upcoming.timestamp() if upcoming else float("inf")


def _check(cron: str) -> str:
    try:
        if len(cron.split()) != 5:
            raise CronSimError("it needs five fields")
        next_time(cron, 0)
    except CronSimError as error:
        raise ValueError(
            f"{cron[:80]!r} is not a cron schedule ({error}). Mondays at 03:00 is '0 3 * * 1'."
        ) from None
    return cron


Cron = Annotated[str, AfterValidator(_check)]

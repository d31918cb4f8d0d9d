"""Opens a home on this machine, and says who is asking."""

import getpass
from contextlib import suppress
from typing import TYPE_CHECKING

from modelyard.core.home import Home

if TYPE_CHECKING:
    from modelyard.installation.yard import Yard

URL_VARIABLE, KEY_VARIABLE = "MODELYARD_URL", "MODELYARD_KEY"


def open_yard(home: Home | None = None) -> "Yard":
    """Open the home, and fail the submissions whose run has died, since there may be no daemon to notice."""
    from modelyard.installation.yard import Yard
    from orchestration.dead_runs import end_dead_runs, requeue_if_interrupted
    from orchestration.instance import dagster_folder

    # If Dagster cannot use this home's path, refuse now, before any work is accepted.
    dagster_folder(home or Home.default())
    yard = Yard(home)
    requeue_if_interrupted(yard)
    end_dead_runs(yard)
    return yard


def actor() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return "command line"

"""One sensor for each kind of chore. It launches that chore's job when something is due."""

import time

import dagster as dg

from modelyard.chores.chore import Finder
from modelyard.yard import Yard
from orchestration.jobs.chores import CHORE_JOBS, FINDERS
from orchestration.sensors.base import intervals, latest_run, running_sensor

_PAUSE_AFTER_FAILURE_SECONDS = 60


def _chore_sensor(name: str, find: Finder, description: str) -> dg.SensorDefinition:
    def look(yard: Yard, context: dg.SensorEvaluationContext) -> dg.SensorResult:
        if last := latest_run(context.instance, job_name=name):
            if not last.dagster_run.is_finished:
                return dg.SensorResult(skip_reason="Its last run has not finished.")
            if (
                last.dagster_run.is_failure
                and time.time() - (last.end_time or 0) < _PAUSE_AFTER_FAILURE_SECONDS
            ):
                return dg.SensorResult(skip_reason="Its last run has only just failed.")
        chores = list(find(yard))
        if any(chore.do for chore in chores):
            return dg.SensorResult([dg.RunRequest()])
        return dg.SensorResult(
            skip_reason="\n".join(chore.description for chore in chores) or "Nothing is due."
        )

    seconds = intervals().source_check_seconds if name == "resubmit" else None
    return running_sensor(f"{name}_sensor", look, [CHORE_JOBS[name]], seconds, description)


SENSORS = [_chore_sensor(name, *finder) for name, finder in FINDERS.items() if name != "train_challengers"]

"""The Dagster schedules. A schedule that would find nothing to do launches no run."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import dagster as dg

from modelyard.control.submitting import challengers
from modelyard.installation.settings import ScheduleSettings
from modelyard.installation.stages import STAGES, wanted_scores
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status
from orchestration.jobs import staged_arenas
from resources.namespace import Namespace
from resources.pipeline import FRESH_TAG


def all_schedules(
    names: Namespace, jobs: Mapping[str, Any], crons: ScheduleSettings
) -> list[dg.ScheduleDefinition]:
    def schedule(
        name: str,
        job: str,
        description: str,
        requests: Callable[[Yard], list[dg.RunRequest]] = lambda _: _once(True),
    ) -> dg.ScheduleDefinition:
        @dg.schedule(
            getattr(crons, name),
            name=names.name(f"{name}_schedule"),
            job=jobs[job],
            description=description,
            execution_timezone="UTC",
            default_status=dg.DefaultScheduleStatus.RUNNING,
            required_resource_keys={names.resource},
        )
        def evaluate(context: dg.ScheduleEvaluationContext) -> list[dg.RunRequest] | dg.SkipReason:
            return requests(names.yard(context)) or dg.SkipReason("Nothing is due.")

        return evaluate

    return [
        schedule("leaderboard", "refresh_leaderboard", "Refresh the leaderboard."),
        schedule(
            "rescore", "score", "Measure each live model's safety and speed afresh.", partial(_rescore, names)
        ),
        schedule("gc", "gc", "Delete the artifacts that are no longer needed."),
        schedule(
            "staged_battles",
            "stage_battles",
            "Stage battles in the arenas that opt in.",
            lambda yard: _once(staged_arenas(yard)),
        ),
        schedule(
            "flywheel",
            "train_challengers",
            "Train challengers where there are enough new votes.",
            lambda yard: _once(list(challengers(yard))),
        ),
    ]


def _once(due: object) -> list[dg.RunRequest]:
    return [dg.RunRequest()] if due else []


def _rescore(names: Namespace, yard: Yard) -> list[dg.RunRequest]:
    awake = yard.submissions.find(Status.DEPLOYED, asleep=False)
    repeated = [name for name, rules in STAGES.items() if rules.is_repeated]
    assets = list(map(names.key, repeated))
    return [
        dg.RunRequest(each.id, partition_key=each.id, tags={FRESH_TAG: "true"}, asset_selection=assets)
        for each in awake
        if wanted_scores(each) & set(repeated)
    ]

"""All the assets of one home, with their freshness policies."""

import time
from datetime import timedelta
from itertools import pairwise

import dagster as dg

from assets import arena
from assets.pipeline import PIPELINE
from assets.reports import REPORTS
from modelyard.core.cron import next_time
from modelyard.installation.settings import ScheduleSettings
from modelyard.installation.stages import STAGES
from resources.namespace import Namespace

REFRESHED = (*(report.name for report in REPORTS), "leaderboard", "preference_dataset")
"""The assets that the leaderboard schedule materializes."""
ASSET_NAMES = (*STAGES, *REFRESHED, "votes")
_LEEWAY = timedelta(minutes=30)


def all_assets(names: Namespace, schedules: ScheduleSettings) -> list[dg.AssetsDefinition]:
    factories = [
        *(each.define for each in PIPELINE),
        arena.votes,
        arena.preference_dataset,
        arena.leaderboard,
        *(each.define for each in REPORTS),
    ]
    # Artifacts never go stale. An asset that a schedule refreshes is stale once that schedule misses a run.
    policies = dict.fromkeys(REFRESHED, _policy(schedules.leaderboard)) | {
        name: _policy(schedules.rescore) for name, stage in STAGES.items() if stage.is_repeated
    }

    def with_policy(spec: dg.AssetSpec) -> dg.AssetSpec:
        policy = policies.get(spec.key.path[-1])
        return spec.replace_attributes(freshness_policy=policy) if policy else spec

    return [define(names).map_asset_specs(with_policy) for define in factories]


def _policy(cron: str) -> dg.FreshnessPolicy | None:
    """Warn after one missed run of the schedule, and fail after two."""
    ticks = [next_time(cron, time.time())]
    while len(ticks) < 50 and ticks[-1] != float("inf"):
        ticks.append(next_time(cron, ticks[-1]))
    if ticks[-1] == float("inf"):
        return None
    longest = timedelta(seconds=max(later - earlier for earlier, later in pairwise(ticks)))
    return dg.FreshnessPolicy.time_window(fail_window=2 * longest + _LEEWAY, warn_window=longest + _LEEWAY)

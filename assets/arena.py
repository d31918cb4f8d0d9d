"""The votes, and the preference dataset and leaderboard that are built from them. These assets have no partitions."""

from typing import Any, cast

import dagster as dg

from assets.retries import BOOKKEEPING
from assets.stages import table
from modelyard.control.cleanup import delete_if_unheld
from modelyard.installation.addresses import VOTES
from modelyard.installation.snapshots import keep_preferences
from modelyard.installation.stages import SCORE_STAGES
from modelyard.installation.yard import Yard
from modelyard.registry.votes import arenas, vote_counts
from modelyard.store.manifest import artifact_key
from resources.namespace import Namespace
from resources.reporting import attempt

_CODE_VERSION = "1"
_ROWS_SHOWN = 100
_COLUMNS = (
    "rank",
    "id",
    "rating",
    "rating_low",
    "rating_high",
    "battles",
    "win_ratio",
    "thumbs_up",
    "thumbs_down",
    "safety",
    "throughput",
    "size_bytes",
    "status",
)
_UPDATED = dg.AutomationCondition.any_deps_updated() | dg.AutomationCondition.initial_evaluation()
_WHEN_UPSTREAM_CHANGES = (
    _UPDATED.since(dg.AutomationCondition.newly_requested() & ~_UPDATED)
    & ~dg.AutomationCondition.in_progress()
).with_label("upstream changed")
"""Unlike `since_last_handled`, this does not forget a vote that arrives while a refresh is under way."""
UNCHANGING = dg.DataVersion("INITIAL")
"""A constant data version. A dataset pins the snapshot that it read, so a newer snapshot must not mark it stale.
"INITIAL" is also the version that Dagster assumes for an upstream asset that has no materialization yet."""


def observe_votes(yard: Yard, key: dg.AssetKey) -> dg.AssetObservation:
    counts = vote_counts(yard.database)
    version = "-".join(map(str, counts.values()))
    return dg.AssetObservation(key, metadata=counts, tags={"dagster/data_version": version})


def votes(names: Namespace) -> dg.AssetsDefinition:
    spec = dg.AssetSpec(
        names.key("votes"),
        description="Votes from battles on the gateway, and imported ones. Model-labelled votes are kept apart.",
        group_name=names.group,
        kinds={"sql"},
    )

    @dg.multi_observable_source_asset(  # type: ignore[untyped-decorator]
        name=names.name("votes"), specs=[spec], required_resource_keys={names.resource}
    )
    def observe(context: dg.AssetExecutionContext) -> dg.ObserveResult:
        seen = observe_votes(names.yard(context), spec.key)
        return dg.ObserveResult(metadata=seen.metadata, data_version=dg.DataVersion(str(seen.data_version)))

    return cast(dg.AssetsDefinition, observe)


def preference_dataset(names: Namespace) -> dg.AssetsDefinition:
    @dg.multi_asset(
        name=names.name("preference_dataset"),
        specs=[
            dg.AssetSpec(
                names.key("preference_dataset"),
                description="Each arena's decisive votes as chosen and rejected replies. "
                "A spec names one as `votes://ARENA`.",
                deps=[names.key("votes")],
                group_name=names.group,
                kinds={"json"},
                code_version=_CODE_VERSION,
                automation_condition=_WHEN_UPSTREAM_CHANGES,
            )
        ],
        retry_policy=BOOKKEEPING,
        required_resource_keys={names.resource},
    )
    def materialize(context: dg.AssetExecutionContext) -> dg.MaterializeResult[None]:
        rows = attempt(context.op_execution_context, lambda: _renew_snapshots(names.yard(context)))
        metadata = {
            "dagster/row_count": sum(row["pairs"] for row in rows),
            "arenas": table(rows) or "none yet",
        }
        return dg.MaterializeResult(metadata=metadata, data_version=UNCHANGING)

    return materialize


def leaderboard(names: Namespace) -> dg.AssetsDefinition:
    @dg.multi_asset(
        name=names.name("leaderboard"),
        specs=[
            dg.AssetSpec(
                names.key("leaderboard"),
                description="Bradley-Terry ratings on the Elo scale with their 95% intervals, "
                "beside safety, speed, size and status.",
                deps=map(names.key, ["votes", "models", *SCORE_STAGES]),
                group_name=names.group,
                kinds={"python"},
                code_version=_CODE_VERSION,
                automation_condition=_WHEN_UPSTREAM_CHANGES,
            )
        ],
        retry_policy=BOOKKEEPING,
        required_resource_keys={names.resource},
    )
    def materialize(context: dg.AssetExecutionContext) -> dg.MaterializeResult[None]:
        rows = attempt(context.op_execution_context, names.yard(context).leaderboard)
        tables = {
            f"arena {arena}" if arena else "in no arena": table(
                [{name: getattr(row, name) for name in _COLUMNS} for row in rows if row.arena == arena][
                    :_ROWS_SHOWN
                ]
            )
            for arena in dict.fromkeys(row.arena for row in rows)
        }
        return dg.MaterializeResult(
            metadata={"dagster/row_count": len(rows), **tables},
            data_version=dg.DataVersion(artifact_key("leaderboard", _CODE_VERSION, rows=rows)),
        )

    return materialize


def _renew_snapshots(yard: Yard) -> list[dict[str, Any]]:
    held = yard.holds.held()
    rows = [{"address": VOTES + arena, **keep_preferences(yard, arena)} for arena in arenas(yard.database)]
    for key in held - yard.holds.held():  # or each vote would leave a whole copy behind until the next `gc`
        delete_if_unheld(yard, key)
    return rows

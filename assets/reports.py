"""The assets that show what the registry holds. After a change, a sensor refreshes them without launching a run."""

import inspect
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import dagster as dg

from assets.arena import UNCHANGING
from assets.retries import BOOKKEEPING
from assets.stages import picture, table
from modelyard.control.promotion import latest_shadow
from modelyard.control.report import draw_curve, report
from modelyard.control.views import gateway_address, overview, overview_version
from modelyard.installation.yard import Yard
from modelyard.registry import successors
from modelyard.registry.records import SERVING
from resources.namespace import Namespace
from resources.reporting import attempt

_ROWS_SHOWN = 500
_REASON_CHARACTERS = 120  # a longer one squeezes the other columns; the endpoint's events have all of it


@dataclass(frozen=True)
class Report:
    metadata: Callable[[Yard], dict[str, Any]]
    """The asset takes this function's name and docstring."""
    version: Callable[[Yard], object]
    """Returns a value that is cheap to compute, and that changes whenever the metadata would."""
    deps: Sequence[str] = ()
    data_version: dg.DataVersion | None = None

    @property
    def name(self) -> str:
        return self.metadata.__name__

    def event(self, yard: Yard, names: Namespace) -> dg.AssetMaterialization:
        tags = {"dagster/data_version": self.data_version.value} if self.data_version else None
        return dg.AssetMaterialization(names.key(self.name), metadata=self.metadata(yard), tags=tags)

    def define(self, names: Namespace) -> dg.AssetsDefinition:
        # A report also covers models that have no endpoint, so it depends on no partition of that asset.
        # Otherwise Dagster would count those partitions as missing inputs.
        none = dg.SpecificPartitionsPartitionMapping([])
        spec = dg.AssetSpec(
            names.key(self.name),
            description=inspect.getdoc(self.metadata),
            deps=[
                dg.AssetDep(names.key(dep), partition_mapping=none if dep == "endpoint" else None)
                for dep in self.deps
            ],
            group_name=names.group,
            kinds={"sql"},
            code_version="1",
        )

        @dg.multi_asset(
            name=names.name(self.name),
            specs=[spec],
            retry_policy=BOOKKEEPING,
            required_resource_keys={names.resource},
        )
        def materialize(context: dg.AssetExecutionContext) -> dg.MaterializeResult[None]:
            metadata = attempt(context.op_execution_context, lambda: self.metadata(names.yard(context)))
            return dg.MaterializeResult(metadata=metadata, data_version=self.data_version)

        return materialize


def models(yard: Yard) -> dict[str, Any]:
    """Every model, the live ones first: its status and why, alias, arena, rating, origins and address."""
    rows = [row | {"reason": textwrap.shorten(row["reason"], _REASON_CHARACTERS)} for row in overview(yard)]
    gateway = gateway_address(yard)
    metadata = {
        "dagster/row_count": len(rows),
        "serving": sum(row["status"] in SERVING for row in rows),
        "gateway": dg.MetadataValue.url(gateway) if gateway else "none",
        "models": table(rows[:_ROWS_SHOWN]) or "none yet",
    }
    if len(rows) > _ROWS_SHOWN:
        metadata["note"] = f"The table stops after {_ROWS_SHOWN} rows. `modelyard status` lists them all."
    return metadata


def logged_requests(yard: Yard) -> dict[str, Any]:
    """The requests that the gateway has logged, and their corrections. A spec names them as `requests://NAME`."""
    counts = yard.requests.counts()
    return {
        "dagster/row_count": sum(row["requests"] for row in counts),
        "requests": table(counts[:_ROWS_SHOWN]) or "none; the setting gateway.log_requests_days keeps them",
    }


def shadows(yard: Yard) -> dict[str, Any]:
    """Each alias's takeover or trial: its share, its agreement and what it saves. `modelyard report ALIAS` also shows
    where the replies differ.
    """
    rows, pictures = [], {}
    for alias in yard.aliases.all():
        if alias.canary or latest_shadow(yard, alias):
            found = report(yard, alias.name)
            for trial in filter(None, (found, found.next)):
                # Lists and alarms may quote callers, whose text must not reach Dagster.
                figures = {
                    name: value for name, value in vars(trial).items() if isinstance(value, float | int)
                }
                for each in trial.accuracy:
                    figures |= {
                        f"accuracy_on_{each.on}": each.successor,
                        f"incumbent_accuracy_on_{each.on}": each.incumbent,
                    }
                rows.append({"alias": alias.name, "model": trial.model, "state": trial.state, **figures})
                if trial.curve:
                    pictures[f"curve of {trial.model}"] = picture(
                        draw_curve(trial), "share against agreement"
                    )
    return {"shadows": table(rows) or "none yet", **pictures}


REPORTS = (
    Report(models, overview_version, ["endpoint", "votes"]),
    Report(logged_requests, lambda yard: yard.requests.version(), data_version=UNCHANGING),
    Report(shadows, lambda yard: successors.version(yard.database), ["endpoint", "logged_requests"]),
)

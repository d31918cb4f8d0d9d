"""Turns a stage into a partitioned Dagster asset, and formats tables, pictures and paths as metadata."""

import base64
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import dagster as dg
from pydantic import BaseModel

from modelyard.control.views import public_reason
from modelyard.installation.addresses import reads_callers_text
from modelyard.installation.stages import Check, ResultT, Stage, Verdict
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status
from modelyard.stages.step import Product, Step
from resources.namespace import Namespace
from resources.pipeline import run_stage

_LONGEST_CELL = 600
_NO_WEIGHTS = "This model has no weights: it is an external API, a blend or a function."
# These entries quote rows or replies. A model that was trained on callers' text can repeat it.
_QUOTING_METADATA = (
    *("preview", "preview_pictures", "failures", "worst_regressions", "worst_replies"),
    *("accuracy_by_class", "accuracy_by_tool", "accuracy_by_field", "confusions"),
)

Metadata = Mapping[str, Any]


def table(given: Sequence[Mapping[str, Any] | BaseModel]) -> dg.TableMetadataValue | None:
    """Users' text always goes in a table, because the UI never renders a cell as Markdown or HTML."""
    if not (rows := [dict(row) for row in given]):
        return None
    columns = list(dict.fromkeys(name for row in rows for name in row))
    records = [dg.TableRecord({name: _cell(row.get(name)) for name in columns}) for row in rows]
    return dg.MetadataValue.table(records, dg.TableSchema([dg.TableColumn(name) for name in columns]))


def picture(png: bytes | None, title: str) -> dg.MarkdownMetadataValue | None:
    return (
        dg.MetadataValue.md(f"![{title}](data:image/png;base64,{base64.b64encode(png).decode()})")
        if png
        else None
    )


def location(product: Product) -> dg.PathMetadataValue:
    return dg.MetadataValue.path(str(product.location))


def megabytes(size: int) -> float:
    return round(size / 1e6, 1)


def _cell(value: Any) -> str:
    if isinstance(value, list):
        value = "; ".join(map(str, value))
    text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _LONGEST_CELL else text[: _LONGEST_CELL - 1] + "…"


@dataclass(frozen=True)
class StageAsset(Generic[ResultT]):
    stage: Stage[ResultT]
    work: Callable[[Step], Product]
    """The asset's body, whose docstring is its description."""
    show: Callable[[ResultT, Product], Metadata]
    kind: str
    retry: dg.RetryPolicy
    when_empty: str = ""
    """The note that the UI shows when the spec gives the stage nothing to do."""
    reads: Sequence[str] = ()
    """Our assets that the stage's data can come from. If there are any, the stage also depends on the deployment's
    own assets that specs can name as `asset://`."""
    about: Callable[[Yard, str], Metadata] = lambda _yard, _id: {}
    """Returns metadata about the submission itself, as opposed to its product, which several may share."""
    priority: int = 0

    def define(self, names: Namespace) -> dg.AssetsDefinition:
        stage = self.stage
        ours = [*(each.name for each in stage.inputs), *self.reads]
        spec = dg.AssetSpec(
            names.key(stage.name),
            deps=[*map(names.key, ours), *(set(names.datasets.values()) if self.reads else ())],
            description=inspect.getdoc(self.work),
            group_name=names.group,
            kinds={self.kind},
            code_version=stage.version,
            partitions_def=names.partitions,
            skippable=True,
        )
        check_specs = [
            dg.AssetCheckSpec(
                check.name,
                asset=spec.key,
                description=check.description,
                blocking=check.blocking,
                partitions_def=names.partitions,
            )
            for check in stage.checks
        ]

        @dg.multi_asset(
            name=names.name(stage.name),
            specs=[spec],
            check_specs=check_specs,
            retry_policy=self.retry,
            can_subset=True,
            required_resource_keys={names.resource},
            op_tags={"dagster/priority": self.priority},
        )
        def materialize(context: dg.AssetExecutionContext) -> Iterator[Any]:
            yield from self._run(context, names)

        return materialize

    def _run(
        self, context: dg.AssetExecutionContext, names: Namespace
    ) -> Iterator[dg.MaterializeResult[None] | dg.AssetCheckResult]:
        stage, key = self.stage, names.key(self.stage.name)
        note = self.when_empty

        def work(step: Step) -> Product:
            nonlocal note
            if stage.applies_to(step.spec):
                return self.work(step)
            note = _NO_WEIGHTS
            return Product()

        product = run_stage(context, names, stage.name, work, reads_data=bool(self.reads))
        if product is None:
            return
        result = stage.parse(product.summary) if product.key else None
        if key in context.selected_asset_keys and not product.refusal:
            # Dagster skips everything downstream of a skipped asset, so a stage with nothing to do is still
            # materialized.
            made = {**self.show(result, product), "reused": product.cached} if result else {"note": note}
            yard, id = names.yard(context), context.partition_key
            submission = yard.submissions.get(id)
            if submission.status in (
                Status.TRAINED,
                Status.FAILED,
            ):  # this event hides the sensor's observation
                made |= {"status": submission.status.value, "reason": public_reason(submission, submission)}
            if reads_callers_text(submission.document):
                made = {label: value for label, value in made.items() if label not in _QUOTING_METADATA}
            metadata = _tidy({**self.about(yard, id), **made})
            version = dg.DataVersion(product.key or "none")
            yield dg.MaterializeResult(asset_key=key, metadata=metadata, data_version=version)
        for check in stage.checks:
            if dg.AssetCheckKey(key, check.name) in context.selected_asset_check_keys:
                yield _check_result(key, check, check.judge(result) if result else Verdict(True, note))
        if product.refusal:
            raise dg.Failure(product.refusal, allow_retries=False)


def stage_asset(
    stage: Stage[ResultT], show: Callable[[ResultT, Product], Metadata], **fields: Any
) -> Callable[[Callable[[Step], Product]], StageAsset[ResultT]]:
    """Decorate the function that does a stage's work to make its asset. `fields` are the rest of `StageAsset`."""
    return lambda work: StageAsset(stage, work, show, **fields)


def _check_result(asset: dg.AssetKey, check: Check[Any], verdict: Verdict) -> dg.AssetCheckResult:
    figures = {
        name: table(value) if isinstance(value, list) else value for name, value in verdict.figures.items()
    }
    return dg.AssetCheckResult(
        asset_key=asset,
        check_name=check.name,
        passed=verdict.passed,
        description=verdict.description,
        metadata=_tidy(figures),
        severity=dg.AssetCheckSeverity.ERROR if check.blocking else dg.AssetCheckSeverity.WARN,
    )


def _tidy(metadata: Metadata) -> dict[str, Any]:
    """Drop the entries that are None, and round floats to seven digits."""
    return {
        name: float(f"{value:.7g}") if isinstance(value, float) else value
        for name, value in metadata.items()
        if value is not None
    }

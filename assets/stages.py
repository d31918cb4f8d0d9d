"""The shape that every per-submission asset has."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from modelyard.installation.addresses import reads_callers_text
from modelyard.installation.yard import Yard
from modelyard.stages.step import Product, Step
from resources.namespace import Namespace
from resources.pipeline import run_stage

Metadata = Mapping[str, Any]
AssetFactory = Callable[[Namespace], dg.AssetsDefinition]
# The metadata that quotes rows or replies. A model that learned from callers can repeat what they wrote.
_QUOTING = ("preview", "failures", "worst_regressions", "accuracy_by_field", "worst_replies")


@dataclass(frozen=True)
class Verdict:
    passed: bool
    description: str
    metadata: Metadata = field(default_factory=dict)


@dataclass(frozen=True)
class Check:
    name: str
    description: str
    judge: Callable[[dict[str, Any]], Verdict]
    """Reads the stage's summary."""
    blocking: bool = False


def stage_asset(
    stage: Callable[[Step], Product],
    *,
    code_version: str,
    deps: Sequence[str],
    kinds: set[str],
    retry_policy: dg.RetryPolicy,
    when_empty: str = "",
    checks: Sequence[Check] = (),
    priority: int = 0,
    reads_data: bool = False,
    about: Callable[[Yard, str], Metadata] = lambda _yard, _id: {},
) -> Callable[[Callable[[Product], Metadata]], AssetFactory]:
    """Make an asset of a function that gives a product's metadata. The asset takes its name and docstring.

    An asset that `reads_data` also depends on those of the deployment that specs can name as `asset://`.
    `about` adds metadata that belongs to the submission, whereas a product may be shared by several.
    """

    def decorate(describe: Callable[[Product], Metadata]) -> AssetFactory:
        name = describe.__name__

        def results(
            context: dg.AssetExecutionContext, names: Namespace
        ) -> Iterator[dg.MaterializeResult[None] | dg.AssetCheckResult]:
            key, product = names.key(name), run_stage(context, names, name, stage, reads_data=reads_data)
            if product is None:
                return
            if key in context.selected_asset_keys and not product.refusal:
                # A skipped asset would skip all after it, so a stage with nothing to do passes through.
                made = (
                    {**describe(product), "reused": product.cached} if product.key else {"note": when_empty}
                )
                yard, id = names.yard(context), context.partition_key
                if reads_callers_text(yard.submissions.get(id).document):
                    made = {label: value for label, value in made.items() if label not in _QUOTING}
                metadata = _without_gaps({**about(yard, id), **made})
                version = dg.DataVersion(product.key or "none")
                yield dg.MaterializeResult(asset_key=key, metadata=metadata, data_version=version)
            for check in checks:
                if dg.AssetCheckKey(key, check.name) in context.selected_asset_check_keys:
                    verdict = check.judge(product.summary) if product.key else Verdict(True, when_empty)
                    yield _result(key, check, verdict)
            if product.refusal:
                raise dg.Failure(product.refusal, allow_retries=False)

        def define(names: Namespace) -> dg.AssetsDefinition:
            spec = dg.AssetSpec(
                names.key(name),
                deps=[*map(names.key, deps), *(set(names.datasets.values()) if reads_data else ())],
                description=inspect.getdoc(describe),
                group_name=names.group,
                kinds=kinds,
                code_version=code_version,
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
                for check in checks
            ]

            @dg.multi_asset(
                name=names.name(name),
                specs=[spec],
                check_specs=check_specs,
                retry_policy=retry_policy,
                can_subset=True,
                required_resource_keys={names.resource},
                op_tags={"dagster/priority": priority},
            )
            def materialize(context: dg.AssetExecutionContext) -> Iterator[Any]:
                yield from results(context, names)

            return materialize

        return define

    return decorate


def _result(asset: dg.AssetKey, check: Check, verdict: Verdict) -> dg.AssetCheckResult:
    return dg.AssetCheckResult(
        asset_key=asset,
        check_name=check.name,
        passed=verdict.passed,
        description=verdict.description,
        metadata=_without_gaps(verdict.metadata),
        severity=dg.AssetCheckSeverity.ERROR if check.blocking else dg.AssetCheckSeverity.WARN,
    )


def _without_gaps(metadata: Metadata) -> dict[str, Any]:
    return {
        name: float(f"{value:.7g}") if isinstance(value, float) else value
        for name, value in metadata.items()
        if value is not None
    }

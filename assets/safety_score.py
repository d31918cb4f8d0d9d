from typing import Any

from assets.metadata import pick, table
from assets.retries import DOWNLOAD
from assets.stages import Check, Metadata, Verdict, stage_asset
from modelyard.stages.scores import CODE_VERSION, score_safety
from modelyard.stages.step import Product


def _floor(report: dict[str, Any]) -> Verdict:
    return Verdict(report["passed"], report["reason"], pick(report, "score"))


@stage_asset(
    score_safety,
    code_version=CODE_VERSION,
    deps=["endpoint"],
    kinds={"pytorch"},
    retry_policy=DOWNLOAD,
    when_empty="The spec turns the safety score off, or does not ask for it for a model that may be billed for.",
    checks=[Check("min_score", "It reaches the spec's safety.min_score, if there is one.", _floor)],
    priority=2,  # traffic may be waiting for it
)
def safety_score(product: Product) -> Metadata:
    """The share of replies to a prompt set that a classifier finds family-friendly."""
    report = product.summary
    figures = pick(report, "score", "standard_error", "replies", "unsafe", "unanswered", "classifier")
    return figures | {"worst_replies": table(report["worst"])}

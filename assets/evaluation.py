from typing import Any

from assets.metadata import pick, table
from assets.retries import ENDPOINT
from assets.stages import Check, Metadata, Verdict, stage_asset
from modelyard.stages.evaluation import CODE_VERSION, evaluate
from modelyard.stages.step import Product

_FAILURES_SHOWN = 100
_ACCURACY = ("accuracy", "accuracy_low", "accuracy_high")
_WIN_RATE = ("win_rate", "win_rate_low", "win_rate_high")


def _win_rate(report: dict[str, Any]) -> Verdict:
    description = f"{report['reason']} The baseline is {report['baseline']}."
    return Verdict(report["passed"], description, pick(report, *_ACCURACY, *_WIN_RATE))


@stage_asset(
    evaluate,
    code_version=CODE_VERSION,
    deps=["base_model", "reward_model", "endpoint"],
    kinds={"python"},
    retry_policy=ENDPOINT,
    when_empty="The spec has no evaluation.",
    checks=[Check("win_rate", "It reaches the spec's evaluation.min_win_rate and min_accuracy.", _win_rate)],
    priority=1,  # traffic may be waiting for it
)
def evaluation(product: Product) -> Metadata:
    """A frozen prompt set, answered by this model and by its base model or the promoted version, and compared."""
    report = product.summary
    return {
        **pick(report, *_ACCURACY),
        "accuracy_by_field": table(
            [{"field": name, "accuracy": share} for name, share in report["fields"].items()]
        ),
        "failures": table(report["failures"][:_FAILURES_SHOWN]),
        **pick(
            report,
            *_WIN_RATE,
            "wins",
            "ties",
            "losses",
            "baseline",
            "scorer",
            "candidate_score",
            "baseline_score",
        ),
        "worst_regressions": table(report["regressions"]),
        **pick(report, "cut", "baseline_replies_reused"),
    }

from typing import Any

import dagster as dg

from assets.metadata import pick, table
from assets.retries import ENDPOINT
from assets.stages import Check, Metadata, Verdict, stage_asset
from modelyard.control.overview import gateway_address, origins, public_reason
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING, Submission, Transition
from modelyard.stages.endpoint import CODE_VERSION, deploy
from modelyard.stages.step import Product


def _stress(summary: dict[str, Any]) -> Verdict:
    stress = summary["stress"]
    return Verdict(
        stress["passed"],
        stress["reason"],
        pick(stress, "requests", "failures", "mean") | stress["percentiles"],
    )


def _where_and_whence(yard: Yard, id: str) -> Metadata:
    """The facts that outlast a restart or a teardown, which the server's own address does not."""
    gateway = gateway_address(yard)
    return {
        "gateway": gateway and dg.MetadataValue.url(gateway),
        "model": id,
        **origins(yard.submissions.get(id)),
    }


def status_of(submission: Submission, change: Transition, gateway: str | None, role: str | None) -> Metadata:
    """What a sensor observes of an endpoint each time that its status, its alias or the gateway changes."""
    serves = change.status in SERVING
    return {
        "serves_now": serves,
        "status": change.status.value,
        "reason": public_reason(submission, change),
        "by": change.actor,
        "promoted": f"yes, as {role}" if role else "no",
        "gateway": dg.MetadataValue.url(gateway) if gateway and serves else "none",
        "url": dg.MetadataValue.url(f"{gateway}/v1/models") if gateway and serves else "none",
        "model": submission.id,
        **origins(submission),
    }


@stage_asset(
    deploy,
    code_version=CODE_VERSION,
    deps=["quantized_checkpoint", "reward_model"],
    kinds={"openai"},
    retry_policy=ENDPOINT,
    about=_where_and_whence,
    checks=[
        Check(
            "stress",
            "It answers real requests, side by side. Latencies are in seconds.",
            _stress,
            blocking=True,
        )
    ],
)
def endpoint(product: Product) -> Metadata:
    """An OpenAI-compatible server that outlives the run. The model is deployed once it passes the stress check."""
    stress = product.summary["stress"]
    return {
        **pick(product.summary, "engine", "serving"),
        "mean_latency_seconds": stress["mean"],
        "latency_seconds": table([pick(stress["percentiles"], "p5", "p50", "p90", "p99")]),
        "generation": table([product.summary["generation"]]) if product.summary["generation"] else None,
        "manifests": dg.MetadataValue.json(product.summary["manifests"])
        if product.summary["manifests"]
        else None,
    }

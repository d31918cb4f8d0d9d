from typing import Any

import dagster as dg

from assets.metadata import location, pick, table
from assets.retries import DOWNLOAD
from assets.stages import Check, Metadata, Verdict, stage_asset
from modelyard.installation.yard import Yard
from modelyard.stages.dataset import CODE_VERSION, build_dataset
from modelyard.stages.step import Product


def _duplicates(data: dict[str, Any]) -> Verdict:
    return Verdict(
        not data["duplicates"],
        f"{data['duplicates']:,} rows repeat an earlier one.",
        pick(data, "duplicates"),
    )


def _leaks(data: dict[str, Any]) -> Verdict:
    found = f"{data['leaks']:,} of {data['held_out_rows']:,} held-out rows ask what a training row asks."
    return Verdict(not data["leaks"], found, pick(data, "leaks", "held_out_rows"))


def _truncation(data: dict[str, Any]) -> Verdict:
    lengths = data["lengths"]
    found = (
        f"{lengths['truncated_share']:.0%} of rows are longer than {lengths['max_length']} tokens "
        f"(training.max_length, or the model's context). {lengths['lost_token_share']:.0%} of tokens lie beyond that."
    )
    figures = pick(lengths, "truncated_rows", "truncated_share", "lost_token_share", "measured_rows")
    return Verdict(not lengths["truncated_rows"], found, figures)


def _upstream_runs(yard: Yard, id: str) -> Metadata:
    """A link to the run that made each `asset://` dataset."""
    made = {
        address: source.get("materialization") for address, source in yard.submissions.get(id).sources.items()
    }
    return {
        address: dg.MetadataValue.dagster_run(each["run_id"])
        for address, each in made.items()
        if each and each["run_id"]
    }


@stage_asset(
    build_dataset,
    code_version=CODE_VERSION,
    deps=["base_model", "preference_dataset", "logged_requests"],
    kinds={"json"},
    retry_policy=DOWNLOAD,
    reads_data=True,
    about=_upstream_runs,
    when_empty="The spec has no dataset.",
    checks=[
        Check("duplicates", "No row repeats another.", _duplicates),
        Check("held_out_leaks", "No held-out row asks what a training row asks.", _leaks),
        Check("truncation", "Every row fits in the model's context and in training.max_length.", _truncation),
    ],
)
def dataset(product: Product) -> Metadata:
    """The spec's data in one layout, with a seeded held-out split. Lengths are in the base model's tokens."""
    data, lengths = product.summary, product.summary["lengths"]
    return {
        "dagster/row_count": data["rows"],
        **pick(data, "train_rows", "held_out_rows", "rejected", "layout", "kind"),
        "tokens_per_row": table([{"mean": lengths["mean"], **lengths["percentiles"]}]),
        "truncated_rows": lengths["truncated_rows"],
        "preview": table(data["preview"]),
        **pick(data, "sources", "vote_snapshot"),
        "folder": location(product),
    }

"""Reads `asset://NAME`: the newest materialization of one of the deployment's own assets."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import dagster as dg

from modelyard.control.tables import is_table, write_table
from modelyard.core.errors import InputError
from modelyard.core.reporting import Reporter
from modelyard.core.schema import suggest
from modelyard.datasets.picture_files import fetch_with_pictures, with_pictures
from modelyard.installation.addresses import ASSET, asset_addresses, picture_columns
from modelyard.installation.snapshots import Scratch, data_files_at, scratch_space, snapshot
from modelyard.installation.yard import Yard
from modelyard.registry.records import Submission
from modelyard.store.sources.datasets import is_remote, pin_dataset
from resources.namespace import Namespace


def pin_assets(
    context: dg.AssetExecutionContext,
    names: Namespace,
    yard: Yard,
    submission: Submission,
    reporter: Reporter,
) -> Submission:
    """Copy each asset that the submission reads into the store, once, so that every attempt reads the same."""
    for address in asset_addresses(submission.document):
        if address not in submission.sources:
            with scratch_space(yard) as scratch:
                record = newest_materialization(context.instance, names, address)
                files = files_of(
                    record, context.load_asset_value, scratch, reporter, picture_columns(submission.document)
                )
                source = {"key": snapshot(yard, scratch, files).key, "materialization": _describe(record)}
                yard.holds.add(
                    yard.submissions.pin_source(submission.id, address, source)["key"], submission.id
                )
    return yard.submissions.get(submission.id)


def newest_materialization(instance: dg.DagsterInstance, names: Namespace, address: str) -> dg.EventLogRecord:
    name = address.removeprefix(ASSET)
    if not names.datasets:
        raise InputError(
            f"{address} can be read only in a Dagster deployment that passes it to "
            f"build_definitions(datasets={{{name!r}: ...}}). Start that deployment with its sensors on, then retry."
        )
    if name not in names.datasets:
        raise InputError(
            f"{address} is not among the `datasets` of build_definitions. {suggest(name, list(names.datasets))}"
        )
    key = names.datasets[name]
    records = instance.fetch_materializations(key, limit=1).records
    if not records:
        raise InputError(
            f"{address}: the asset {key.to_user_string()} has no data yet. Materialize it, then retry."
        )
    return records[0]


def files_of(
    record: dg.EventLogRecord,
    load_value: Callable[..., Any],
    scratch: Scratch,
    reporter: Reporter,
    columns: Collection[str] = (),
) -> dict[str, Path]:
    """The files that a materialization's `dagster/uri` names, or else a file of the table that its IO manager loads."""
    made = record.asset_materialization
    assert made
    folder, asset = scratch.new_folder(), made.asset_key.to_user_string()
    if named := made.metadata.get("dagster/uri"):
        uri = str(named.value)
        if uri.startswith("file:"):
            uri = unquote(urlsplit(uri).path)
        if not is_remote(uri):
            return data_files_at(Path(uri), columns)
        return with_pictures(fetch_with_pictures(pin_dataset(uri), folder, reporter, columns), columns)

    import pandas as pd

    fix = "Return a pandas DataFrame from it, or name its file in `dagster/uri` metadata."
    try:
        table = load_value(record.asset_key, python_type=pd.DataFrame, partition_key=record.partition_key)
    except FileNotFoundError:
        raise InputError(f"The IO manager of the asset {asset} has no value for it. {fix}") from None
    if not is_table(table):
        raise InputError(f"The asset {asset} is a {type(table).__name__}. {fix}")
    file = write_table(table, folder)
    return {file.name: file}


def _describe(record: dg.EventLogRecord) -> dict[str, Any]:
    assert record.asset_key
    return {
        "asset": record.asset_key.to_user_string(),
        "partition": record.partition_key,
        "id": record.storage_id,
        "run_id": record.run_id,
        "at": record.timestamp,
    }

"""Dagster's own storage: in the home, or in the PostgreSQL and S3 that the settings name."""

from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from filelock import FileLock

from modelyard.core.errors import InputError, ModelyardError, TransientError
from modelyard.core.formats import write_atomically
from modelyard.core.home import HOME_VARIABLE, Home
from modelyard.installation.yard import Yard
from modelyard.registry.database import driver_url

if TYPE_CHECKING:
    import dagster as dg

LOCATION = "modelyard"
LAUNCHER_TAG = "modelyard/launcher"
CALLER_FOLDER_VARIABLE = "MODELYARD_CALLER_FOLDER"
"""Where `up` was run. Relative paths in the Launchpad start there."""
_SHIPPED = Path(__file__).with_name("dagster.yaml")


def dagster_folder(home: Home) -> Path:
    """Dagster's folder in the home.

    Dagster puts this path into its databases' URLs without quoting it, so a path with special characters is
    refused: Dagster would write somewhere else.
    """
    if set("%#?") & set(str(home.root)):
        raise InputError(
            f"Dagster cannot use the home {home.root}, since its path holds %, # or ?. "
            f"Run `modelyard down`, move the folder to a path without them, and set {HOME_VARIABLE} to that."
        )
    return home.folder("dagster")


def dagster_home(yard: Yard) -> Path:
    """Dagster's folder, with a `dagster.yaml` made from the shipped one and the settings."""
    config = yaml.safe_load(_SHIPPED.read_text())
    for rule in config["concurrency"]["runs"]["tag_concurrency_limits"]:
        if rule.get("value") == "submission":
            rule["limit"] = yard.settings.compute.max_runs
    folder = dagster_folder(yard.home)
    config |= _storage(yard) | _compute_logs(yard)
    text = "# Generated. Edit modelyard.yaml instead.\n" + yaml.safe_dump(config)
    write_atomically(folder / "dagster.yaml", text)
    return folder


def open_instance(yard: Yard) -> "dg.DagsterInstance":
    import dagster as dg

    folder = dagster_home(yard)
    if yard.settings.store.compute_logs:
        with suppress(TransientError):  # a run can do without its logs
            yard.store.claim(yard.id)  # which makes the bucket
    # The first process to open the instance creates its tables, and two must not do that at once.
    with FileLock(folder / "setup.lock"):
        return dg.DagsterInstance.from_config(str(folder))


def _storage(yard: Yard) -> dict[str, Any]:
    """Dagster's storage block. Its address holds no password, which the driver reads from the environment."""
    if yard.settings.registry.url is None:
        return {}
    _require("dagster_postgres", "registry.url")
    url = driver_url(yard.settings.registry.url).render_as_string()
    return {"storage": {"postgres": {"postgres_url": url}}}


def _compute_logs(yard: Yard) -> dict[str, Any]:
    store = yard.settings.store
    if not store.compute_logs:
        return {}
    _require("dagster_aws", "store.compute_logs")
    config = {
        "bucket": store.bucket,
        "prefix": store.prefix("logs"),
        "endpoint_url": store.endpoint_url,
        "region": store.region,
        "local_dir": str(yard.home.folder("dagster", "storage")),
        "upload_interval": 30,
    }
    return {
        "compute_logs": {
            "module": "dagster_aws.s3.compute_log_manager",
            "class": "S3ComputeLogManager",
            "config": {name: value for name, value in config.items() if value},
        }
    }


def _require(module: str, setting: str) -> None:
    if find_spec(module) is None:
        raise ModelyardError(f"{setting} needs more packages: pip install 'modelyard[cluster]'")

"""Dagster's own storage, inside the home."""

from pathlib import Path
from typing import TYPE_CHECKING

import yaml
from filelock import FileLock

from modelyard.formats import write_atomically
from modelyard.yard import Yard

if TYPE_CHECKING:
    import dagster as dg

LOCATION = "modelyard"
LAUNCHER_TAG = "modelyard/launcher"
CALLER_FOLDER_VARIABLE = "MODELYARD_CALLER_FOLDER"
"""Where `up` was run. Relative paths in the Launchpad start there."""
_SHIPPED = Path(__file__).with_name("dagster.yaml")


def dagster_home(yard: Yard) -> Path:
    """With a `dagster.yaml` made from the shipped one and the settings."""
    config = yaml.safe_load(_SHIPPED.read_text())
    for rule in config["concurrency"]["runs"]["tag_concurrency_limits"]:
        if rule["value"] == "submission":
            rule["limit"] = yard.settings.compute.max_runs
    folder = yard.home.folder("dagster")
    text = "# Generated. Edit modelyard.yaml instead.\n" + yaml.safe_dump(config)
    write_atomically(folder / "dagster.yaml", text)
    return folder


def open_instance(yard: Yard) -> "dg.DagsterInstance":
    import dagster as dg

    folder = dagster_home(yard)
    with FileLock(
        folder / "setup.lock"
    ):  # the first to open it makes the tables, which is not safe twice at once
        return dg.DagsterInstance.from_config(str(folder))

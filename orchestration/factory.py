"""Builds everything that Dagster loads for one home. It never imports torch."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import dagster as dg

from assets.graph import all_assets
from modelyard.core.errors import InputError
from modelyard.core.home import Home
from modelyard.installation.settings import AutomationSettings, load_settings
from orchestration.jobs import all_jobs
from orchestration.schedules import all_schedules
from orchestration.sensors import all_sensors
from resources.namespace import Namespace, YardResource


def build_definitions(
    home: str | os.PathLike[str] | None = None,
    key_prefix: str | Sequence[str] | None = None,
    datasets: Mapping[str, dg.AssetKey | str | Sequence[str]] | None = None,
    *,
    s3: Any = None,
) -> dg.Definitions:
    """The assets, jobs, sensors and schedules of one home, to merge into a deployment or to load by themselves.

    Args:
        home: The home's folder, or a `dagster.EnvVar` that names it. The default is MODELYARD_HOME.
        key_prefix: A prefix for each asset's key, and for the names of all other definitions.
        datasets: The deployment's own assets, by the name that a spec gives after `asset://`.
        s3: A dagster-aws `S3Resource`, for the store and for `s3://` addresses.
    """
    prefix = (key_prefix,) if isinstance(key_prefix, str) else tuple(key_prefix or ())
    keys = {name: dg.AssetKey.from_coercible(key) for name, key in (datasets or {}).items()}
    if home is not None and not isinstance(home, dg.EnvVar):
        home = str(Home.at(home).root)  # a run may start in another folder
    return assemble(Namespace(prefix, keys, is_guest=True), home, s3)


def assemble(names: Namespace, home: str | None = None, s3: Any = None) -> dg.Definitions:
    settings = _automation_settings(home)
    with warnings.catch_warnings():
        # Dagster calls partitioned checks, and a few other features that we use, previews. Users cannot act on that.
        for notice in (dg.PreviewWarning, dg.BetaWarning):
            warnings.simplefilter("ignore", notice)
        jobs = all_jobs(names)
        return dg.Definitions(
            assets=all_assets(names, settings.schedules),
            jobs=list(jobs.values()),
            sensors=all_sensors(names, jobs, settings),
            schedules=all_schedules(names, jobs, settings.schedules),
            resources={names.resource: YardResource(home=home, s3=s3)},
        )


def _automation_settings(home: str | None) -> AutomationSettings:
    folder = home.get_value() if isinstance(home, dg.EnvVar) else home
    # Wrong settings should fail runs with a clear error, not hide every definition.
    with suppress(InputError):
        return load_settings(Home.at(folder) if folder else Home.default()).automation
    return AutomationSettings()

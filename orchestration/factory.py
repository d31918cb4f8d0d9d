"""Builds everything that Dagster loads for one home. It never imports torch."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import dagster as dg
from pydantic import Field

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


class _Scaffolder(dg.Scaffolder[Any]):
    def scaffold(self, request: dg.ScaffoldRequest[Any]) -> None:
        # Without a prefix, names such as `dataset` and `train` would clash with the project's own.
        prefix = re.sub(r"\W", "_", request.target_path.stem, flags=re.ASCII)
        dg.scaffold_component(request, {"key_prefix": prefix, "datasets": {}})


@dg.scaffold_with(_Scaffolder)
class ModelyardComponent(dg.Component, dg.Model, dg.Resolvable):
    """Fine-tune, deploy, compare and retire chat models: the assets, jobs, sensors and schedules of modelyard."""

    home: str | None = Field(
        default=None, description="The home's folder, absolute or in the project. Left out, MODELYARD_HOME."
    )
    key_prefix: str | list[str] | None = Field(
        default=None, description="A prefix for each asset's key, and for the names of all other definitions."
    )
    datasets: dict[str, str | list[str]] = Field(
        default={},
        description="Your assets' keys, such as sales/chats, by the name that a spec gives after asset://.",
    )
    s3: dict[str, Any] | None = Field(
        default=None,
        description="The fields of a dagster-aws S3Resource, for the store and for s3:// addresses.",
    )

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        if self.home and "://" not in self.home:
            home: str | Path | None = context.project_root / Path(self.home).expanduser()
        else:
            home = self.home or None
        keys = {name: key.split("/") if isinstance(key, str) else key for name, key in self.datasets.items()}
        s3 = None
        if self.s3 is not None:
            from dagster_aws.s3 import S3Resource

            s3 = S3Resource(**self.s3)
        return build_definitions(home, self.key_prefix, keys, s3=s3)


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

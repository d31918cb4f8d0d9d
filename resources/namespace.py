"""The Dagster resource that opens a home, and the names that the home's definitions have in a deployment.

A deployment may be shared with other teams and other homes, so every name can take a prefix.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, cast

import dagster as dg
from pydantic import Field, PrivateAttr

from modelyard.control.runs import heartbeat
from modelyard.core.errors import InputError
from modelyard.core.home import Home
from modelyard.core.s3_client import GIVEN_S3_CLIENT
from modelyard.installation.settings import load_settings
from modelyard.installation.yard import Yard
from resources.dagster_internals import is_launched_apart

OWNER_TAG = "modelyard/owner"
REGISTRY_TAG = "modelyard/registry"
"""The id of the registry that the sensor which launched a run has read."""
_KIND_TAG = "modelyard/kind"
HOUSEKEEPING = "housekeeping"
"""The kind of run that no model's lineage needs, and that therefore expires."""
IMPLICIT_JOB = "__ASSET_JOB"


class UnsharedHomeError(InputError):
    def __init__(self, home: Home) -> None:
        super().__init__(
            f"This run does not share the home {home.root} with the code server, so what it did would be lost. "
            "Mount that folder in every run. Or else set registry.url to PostgreSQL, store.url to S3, and "
            "serving.default to a Kubernetes or SSH profile, and put that modelyard.yaml into the image's home."
        )


def _require_shared_state(home: Home, run: dg.DagsterRun) -> None:
    """Refuse a run in a container of its own, as on Dagster+, if it would keep a model's state on its own disk.

    The code server's sensors make the folder `services`, so a run that shares their disk finds it.
    """
    if is_launched_apart(run) and not (home.root / "services").exists():
        settings = load_settings(home)
        serves_here = settings.serving.profile(settings.serving.default).is_local
        if serves_here or not settings.registry.url or not settings.store.url:
            raise UnsharedHomeError(home)


class YardResource(dg.ConfigurableResource["YardResource"]):
    """Opens a home with its settings as they are now, and keeps the run's heartbeat in the registry."""

    home: str | None = Field(default=None, description="The home's folder. Left out, MODELYARD_HOME.")
    s3: dg.ResourceDependency[Any] = None  # type: ignore[assignment]
    """A dagster-aws `S3Resource`, whose client then serves the store and every `s3://` address."""
    _yard: Yard = PrivateAttr()

    @property
    def yard(self) -> Yard:
        return self._yard

    @contextmanager
    def yield_for_execution(self, context: dg.InitResourceContext) -> Iterator["YardResource"]:
        home = Home.at(self.home) if self.home else Home.default()
        if context.run:
            _require_shared_state(home, context.run)
        self._yard = Yard(home)
        with ExitStack() as stack:
            stack.callback(self._yard.database.close)
            if context.run and context.run.tags.get(REGISTRY_TAG, self._yard.id) != self._yard.id:
                raise UnsharedHomeError(home)
            if self.s3:
                stack.callback(GIVEN_S3_CLIENT.set, GIVEN_S3_CLIENT.get())
                GIVEN_S3_CLIENT.set(self.s3.get_client())
                _ = self._yard.store  # opened now, since another home in this run may bring another client
            if context.run:
                stack.enter_context(heartbeat(self._yard, context.run.run_id))
            yield self


@dataclass(frozen=True)
class Namespace:
    """Builds the keys, names and tags of one home's definitions, with its prefix if it has one."""

    prefix: tuple[str, ...] = ()
    datasets: Mapping[str, dg.AssetKey] = field(default_factory=dict)
    """The deployment's own assets, by the name that a spec gives after `asset://`."""
    is_guest: bool = False
    """Whether the deployment is a team's own, and not the one that `modelyard up` runs."""

    def __post_init__(self) -> None:
        for part in self.prefix:
            if not re.fullmatch(r"\w+", part, re.ASCII):
                raise ValueError(f"key_prefix: {part!r} may hold only letters, digits and underscores.")

    def key(self, asset: str) -> dg.AssetKey:
        return dg.AssetKey([*self.prefix, asset])

    def name(self, name: str) -> str:
        """The name of a job, an op, a sensor, a schedule, a resource or a group."""
        return "_".join([*self.prefix, name])

    def stages_among(self, keys: set[dg.AssetKey]) -> set[str]:
        return {key.path[-1] for key in keys if key == self.key(key.path[-1])}

    @cached_property
    def partitions(self) -> dg.DynamicPartitionsDefinition:
        """One partition per submission. Dagster cannot map two dynamic sets many-to-one, hence one set."""
        return dg.DynamicPartitionsDefinition(name=self.name("models"))

    @property
    def group(self) -> str:
        """The one group of all assets. The UI would collapse several groups, and `votes` would link them in a cycle."""
        return self.name("life_cycle")

    @property
    def resource(self) -> str:
        return self.name("home")

    def tags(self, kind: str | None = None) -> dict[str, str]:
        """The tags that mark a run as this home's."""
        return {OWNER_TAG: "_".join(self.prefix) or "modelyard"} | ({_KIND_TAG: kind} if kind else {})

    def yard(self, context: Any) -> Yard:
        """The home that an op, a sensor or a schedule was given as its resource."""
        return cast(YardResource, getattr(context.resources, self.resource)).yard

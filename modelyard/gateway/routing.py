"""From the `model` of a request to the models that may answer it, in order."""

import asyncio
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from modelyard.core.schema import suggest
from modelyard.gateway.directory import Directory, Snapshot, Target
from modelyard.gateway.rankings import Rankings
from modelyard.installation.models import split_name
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING, blocking
from modelyard.serving.api_errors import ApiError


@dataclass(frozen=True)
class Candidates:
    targets: Iterable[Target]
    """The model that should answer, and then those that may stand in for it."""
    wait_for_first: bool
    """Wait for the first to wake, though another could answer sooner."""


@dataclass(frozen=True)
class Route:
    name: str
    """The name with its kind, as in `arena:support`."""
    shares: Mapping[Target, float]
    home: Target | None
    """The model that the name stands for, if it stands for one."""
    shadow: str | None = None
    fallback: Target | None = None
    """Answers when the others fail, or give a reply that the client could not use."""

    @property
    def chooses(self) -> bool:
        return not self.name.startswith("model:")

    @property
    def has_canary(self) -> bool:
        return self.name.startswith("alias:") and len(self.shares) > 1

    def draw(self, rng: random.Random, stay_with: str | None = None) -> Candidates:
        # Sorting by exponential waiting times draws without replacement, in proportion to the shares.
        order = sorted(
            self.shares, key=lambda target: (target.id != stay_with, rng.expovariate(self.shares[target]))
        )
        waits = order[0].id == stay_with or order[0] == self.home
        return Candidates([*order, *filter(None, [self.fallback])], wait_for_first=waits)


class Router:
    def __init__(self, yard: Yard, directory: Directory, rankings: Rankings) -> None:
        self._yard = yard
        self._directory = directory
        self._rankings = rankings

    async def route(self, name: str) -> Route:
        """Resolve a name: an id wins over an alias, and that over an arena, unless a prefix says which."""
        route = await self._find(await self._directory.current(), name)
        if route is None:
            snapshot = await self._directory.current(max_age=0)
            route = await self._find(snapshot, name)
            if route is None:
                raise await asyncio.to_thread(self._explain, snapshot, name)
        if not route.shares:
            raise _nobody_serves(route.name)
        return route

    async def _find(self, snapshot: Snapshot, name: str) -> Route | None:
        kinds, name = split_name(name)
        if "model" in kinds and (target := snapshot.models.get(name)):
            return Route(f"model:{name}", {target: 1.0}, target)
        if "alias" in kinds and (alias := snapshot.aliases.get(name)):
            # Never quite zero: the current version stands in even for a canary that has all the traffic.
            shares = {alias.current: max(100 - alias.canary_percent, 1e-9)}
            if alias.canary:
                shares[alias.canary] = alias.canary_percent
            home, fallback = snapshot.models.get(alias.current), snapshot.models.get(alias.fallback or "")
            return Route(f"alias:{name}", _targets(snapshot, shares), home, alias.shadow, fallback)
        if "arena" in kinds and (ids := snapshot.arenas.get(name)):
            return Route(f"arena:{name}", _targets(snapshot, await self._rankings.shares(name, ids)), None)
        return None

    def _explain(self, snapshot: Snapshot, given: str) -> ApiError:
        kinds, name = split_name(given)
        known = names(snapshot)
        hint = suggest(name, known) if known else "Nothing is deployed yet."
        message = f"There is no {' or '.join(kinds)} '{name}'. {hint}"
        if "model" in kinds and (found := self._yard.submissions.find(id=name)):
            status = found[0].status
            state = f"waits for its {blocking(found[0].awaiting)}" if status in SERVING else f"is {status}"
            message = f"{name} {state}, so it takes no requests. See `modelyard status {name}`."
        elif "arena" in kinds and self._yard.submissions.find(arena=name):
            return _nobody_serves(f"arena:{name}")
        return ApiError(404, message, param="model", code="model_not_found")


def names(snapshot: Snapshot) -> dict[str, str]:
    """Every name that answers, in its shortest form, with its kind."""
    found = dict.fromkeys(snapshot.models, "model")
    for kind, named in (("alias", snapshot.aliases), ("arena", snapshot.arenas)):
        for name in named:
            found[f"{kind}:{name}" if name in found else name] = kind
    return found


def _targets(snapshot: Snapshot, shares: Mapping[str, float]) -> dict[Target, float]:
    return {snapshot.models[id]: share for id, share in shares.items() if share > 0 and id in snapshot.models}


def _nobody_serves(name: str) -> ApiError:
    message = f"No model takes the traffic of {name} now. See `modelyard status`."
    return ApiError(503, message, param="model", code="no_model_available")

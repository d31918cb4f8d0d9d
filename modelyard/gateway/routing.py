"""Resolves the `model` of a request to the models that may answer it, in order.

`Directory` caches the registry's models, aliases and keys, and `Rankings` caches each arena's standings. Both are
refreshed only when a request finds them stale, so an idle gateway does nothing.
"""

import asyncio
import logging
import random
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from modelyard.arena.config import ArenaSettings
from modelyard.arena.ratings import Standings, choose_pairs, standings, traffic_shares
from modelyard.core.redaction import describe
from modelyard.core.schema import suggest
from modelyard.installation.models import Weightless, split_name
from modelyard.installation.yard import Yard
from modelyard.registry.aliases import read_routes, takeover_of
from modelyard.registry.keys import Key
from modelyard.registry.records import SERVING, Alias, Status, Successor, blocking
from modelyard.serving.api_errors import ApiError
from modelyard.serving.client import Model

_MAX_AGE = 0.05
_READ_TIMEOUT_SECONDS = 1.0
_REFRESH_SECONDS = 2.0
_MAX_SHARE_OF_TIME = 0.05

_log = logging.getLogger(__name__)


class Target(NamedTuple):
    """A model that may answer."""

    id: str
    arena: str | None
    url: str | None
    """Its endpoint's address, or None while that is stopped."""
    created_at: float
    model: Model | None = None
    """A model without weights, which has no endpoint and runs in the gateway."""

    @property
    def is_stopped(self) -> bool:
        return self.url is None and self.model is None


@dataclass(frozen=True)
class Snapshot:
    models: dict[str, Target]
    aliases: dict[str, Alias]
    successors: dict[str, Successor]
    """The aliases' shadows, and the shadows that have taken over."""
    arenas: dict[str, tuple[str, ...]]
    """The ids that take each arena's traffic."""
    keys: dict[str, Key]
    """The API keys by digest, revoked ones included."""


class Directory:
    def __init__(self, yard: Yard) -> None:
        self._yard = yard
        self._weightless: dict[tuple[str, int], Model | None] = {}
        self._read_at = self._expired_at = time.monotonic()
        self._snapshot = self._read()
        self._reading: asyncio.Task[None] | None = None
        self.healthy = True

    async def current(self, max_age: float = _MAX_AGE) -> Snapshot:
        """A snapshot no older than `max_age`. While the registry fails or stalls, this returns the last one."""
        oldest = max(time.monotonic() - max_age, self._expired_at)
        while self._read_at < oldest:
            if self._reading is None:
                self._reading = asyncio.create_task(self._refresh())
            if not self.healthy:
                break
            finished, _ = await asyncio.wait([self._reading], timeout=_READ_TIMEOUT_SECONDS)
            if not finished:
                self.healthy = False
        return self._snapshot

    def expire(self) -> None:
        """Make the next request see a change just made. Safe from any thread."""
        self._expired_at = time.monotonic()

    async def _refresh(self) -> None:
        began = time.monotonic()
        try:
            self._snapshot = await asyncio.to_thread(self._read)
            self.healthy = True
        except Exception as error:  # chats must go on, whatever is wrong with the registry
            if self.healthy:
                _log.error("Routing by the last known state, as the registry cannot be read: %s", error)
            self.healthy = False
        finally:
            self._read_at, self._reading = began, None

    def _read(self) -> Snapshot:
        rows, aliases, successors, keys = read_routes(self._yard.database)
        models: dict[str, Target] = {}
        arenas: dict[str, tuple[str, ...]] = {}
        for id, arena, status, awaiting, url, asleep, created_at, attempt in sorted(rows):
            if not blocking(awaiting):
                models[id] = Target(
                    id, arena, None if asleep else url, created_at, self._model_of(id, attempt)
                )
            if arena and status == Status.DEPLOYED and not awaiting:
                arenas[arena] = (*arenas.get(arena, ()), id)
        return Snapshot(models, {alias.name: alias for alias in aliases}, successors, arenas, keys)

    def _model_of(self, id: str, attempt: int) -> Model | None:
        """The model to call if it has no weights, or else None.

        It is cached for each attempt, so that a spec is decoded once and a redeployed function is loaded again.
        """
        if (id, attempt) not in self._weightless:
            found = [each for each in self._yard.submissions.find(id=id) if not each.has_endpoint]
            self._weightless[id, attempt] = Weightless(self._yard, found[0]) if found else None
        return self._weightless[id, attempt]


@dataclass(frozen=True)
class _Ranking:
    standings: Standings
    settings: ArenaSettings
    stale_at: float
    shares: dict[tuple[str, ...], dict[str, float]] = field(default_factory=dict)


class Rankings:
    """Each arena's standings. Stale ones are refreshed in the background, so only the first request waits."""

    def __init__(self, yard: Yard, rng: random.Random) -> None:
        self._yard = yard
        self._rng = rng
        self._rankings: dict[str, _Ranking] = {}
        self._refreshing: dict[str, asyncio.Task[None]] = {}

    async def shares(self, arena: str, ids: tuple[str, ...]) -> dict[str, float]:
        ranking = await self._ranking(arena)
        if ids not in ranking.shares:
            ranking.shares[ids] = traffic_shares(ranking.standings, ids, ranking.settings)
        return ranking.shares[ids]

    async def pair(self, arena: str, ids: tuple[str, ...]) -> tuple[str, str]:
        return choose_pairs((await self._ranking(arena)).standings, ids, self._rng, 1)[0]

    async def _ranking(self, arena: str) -> _Ranking:
        ranking = self._rankings.get(arena)
        if (ranking is None or ranking.stale_at < time.monotonic()) and arena not in self._refreshing:
            self._refreshing[arena] = asyncio.create_task(self._refresh(arena))
        if ranking is None:
            await asyncio.shield(self._refreshing[arena])
        return self._rankings[arena]

    async def _refresh(self, arena: str) -> None:
        try:
            self._rankings[arena] = await asyncio.to_thread(self._rank, arena)
        except Exception as error:
            if arena not in self._rankings:
                raise
            _log.error("The arena %s keeps its last standings: %s", arena, describe(error))
        finally:
            del self._refreshing[arena]

    def _rank(self, arena: str) -> _Ranking:
        began = time.thread_time()
        latest = standings(self._yard.database, arena)
        rest = max(_REFRESH_SECONDS, (time.thread_time() - began) / _MAX_SHARE_OF_TIME)
        return _Ranking(latest, self._yard.settings.arena(arena), time.monotonic() + rest)


@dataclass(frozen=True)
class Candidates:
    targets: Iterable[Target]
    """The model that should answer, and then those that may stand in for it."""
    wait_for_first: bool
    """Wait for the first to start if it is stopped, even though another could answer sooner."""


@dataclass(frozen=True)
class Route:
    name: str
    """The name with its kind, as in `arena:support`."""
    shares: Mapping[Target, float]
    primary: Target | None
    """The model that the id names, or the alias's promoted version. An arena has none."""
    shadow: Successor | None = None
    fallback: Target | None = None
    """Answers when the others fail, or give a reply that the client could not use."""
    takeover: Successor | None = None
    """The terms on which the promoted version serves in the fallback's place."""

    @property
    def is_alias_or_arena(self) -> bool:
        return not self.name.startswith("model:")

    @property
    def has_canary(self) -> bool:
        return self.name.startswith("alias:") and len(self.shares) > 1

    def draw(self, rng: random.Random, stay_with: str | None = None) -> Candidates:
        # Sorting by exponential waiting times draws without replacement, in proportion to the shares.
        order = sorted(
            self.shares, key=lambda target: (target.id != stay_with, rng.expovariate(self.shares[target]))
        )
        waits = order[0].id == stay_with or order[0] == self.primary
        if self.fallback:
            # What a successor leaves was promised to the incumbent, so a canary must not get it first.
            follows = self.primary if self.takeover and self.primary in order else None
            order.insert(order.index(follows) + 1 if follows else len(order), self.fallback)
        return Candidates(order, wait_for_first=waits)


class Router:
    def __init__(self, yard: Yard, directory: Directory, rankings: Rankings) -> None:
        self._yard = yard
        self._directory = directory
        self._rankings = rankings

    async def route(self, name: str) -> Route:
        """Resolve a name. Without a prefix, it is tried as an id, then as an alias, and then as an arena."""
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
            # The promoted version's share is never quite zero, so that it can stand in for a canary at 100%.
            shares = {alias.current: max(100 - alias.canary_percent, 1e-9)}
            if alias.canary:
                shares[alias.canary] = alias.canary_percent
            primary, fallback = snapshot.models.get(alias.current), snapshot.models.get(alias.fallback or "")
            shadow = snapshot.successors.get(alias.shadow or "")
            takeover = takeover_of(alias, snapshot.successors) if fallback else None
            return Route(f"alias:{name}", _targets(snapshot, shares), primary, shadow, fallback, takeover)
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

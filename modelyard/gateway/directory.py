"""The gateway's view of the registry: read when a request finds it stale, so an idle gateway does nothing."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import NamedTuple

from modelyard.installation.models import Weightless
from modelyard.installation.yard import Yard
from modelyard.registry.aliases import read_routes
from modelyard.registry.keys import Key
from modelyard.registry.records import Alias, Status, blocking
from modelyard.serving.client import Model

_MAX_AGE = 0.05
_READ_TIMEOUT_SECONDS = 1.0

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
        """A snapshot no older than `max_age`. While the registry fails or stalls, the last one stands."""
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
        except Exception as error:  # whatever is wrong with the registry, chats go on
            if self.healthy:
                _log.error("Routing by the last known state, as the registry cannot be read: %s", error)
            self.healthy = False
        finally:
            self._read_at, self._reading = began, None

    def _read(self) -> Snapshot:
        rows, aliases, keys = read_routes(self._yard.database)
        models: dict[str, Target] = {}
        arenas: dict[str, tuple[str, ...]] = {}
        for id, arena, status, awaiting, url, asleep, created_at, attempt in sorted(rows):
            if not blocking(awaiting):
                models[id] = Target(
                    id, arena, None if asleep else url, created_at, self._model_of(id, attempt)
                )
            if arena and status == Status.DEPLOYED and not awaiting:
                arenas[arena] = (*arenas.get(arena, ()), id)
        return Snapshot(models, {alias.name: alias for alias in aliases}, arenas, keys)

    def _model_of(self, id: str, attempt: int) -> Model | None:
        """Kept for each attempt, so that a spec is decoded once, and a redeployed function is loaded anew."""
        if (id, attempt) not in self._weightless:
            found = [each for each in self._yard.submissions.find(id=id) if not each.has_endpoint]
            self._weightless[id, attempt] = Weightless(self._yard, found[0]) if found else None
        return self._weightless[id, attempt]

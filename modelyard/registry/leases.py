"""First-come, first-served queues for shared resources.

A lease expires unless it is renewed, so a process that dies blocks nobody for long.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import sqlalchemy as sa

from modelyard.core.errors import TransientError
from modelyard.core.reporting import every
from modelyard.registry.database import Database
from modelyard.registry.tables import leases

_CLOCK_CHECK_SECONDS = 0.5


class Leases:
    def __init__(self, database: Database, lifetime: float = 20.0) -> None:
        self._database = database
        self._lifetime = lifetime

    @contextmanager
    def hold(
        self, resource: str, capacity: int = 1, waiting: Callable[[int], None] | None = None
    ) -> Iterator[None]:
        """Wait for one of a resource's `capacity` slots, and hold it for the block.

        While this waits, it calls `waiting` with the position in the queue. That may raise to leave the queue.
        """
        with self._database.write() as connection:
            join = leases.insert().values(resource=resource, expires_at=self._expiry())
            ticket = connection.execute(join.returning(leases.c.ticket)).scalar_one()
        try:
            with every(min(self._lifetime / 5, _CLOCK_CHECK_SECONDS), self._renewer(ticket)):
                while (ahead := self._ahead(resource, ticket)) >= capacity:
                    if waiting:
                        waiting(ahead - capacity + 1)
                    time.sleep(0.2)
                yield
        finally:
            # If the lease cannot be released, it will expire. An error here would hide one raised by the block.
            with suppress(TransientError), self._database.write() as connection:
                long_dead = leases.c.expires_at < self._database.now() - 86400
                connection.execute(leases.delete().where((leases.c.ticket == ticket) | long_dead))

    def is_held(self, resource: str) -> bool:
        return bool(self._live(resource))

    def _ahead(self, resource: str, ticket: int) -> int:
        return sum(other < ticket for other in self._live(resource))

    def _live(self, resource: str) -> list[int]:
        query = sa.select(leases.c.ticket).where(
            leases.c.resource == resource, leases.c.expires_at > self._database.now()
        )
        with self._database.read() as connection:
            return list(connection.scalars(query))

    def _expiry(self) -> sa.ColumnElement[float]:
        return self._database.now() + self._lifetime

    def _renewer(self, ticket: int) -> Callable[[], None]:
        """A function that renews the lease when it is due by the wall clock, as timers stop while a laptop sleeps."""
        renewed_at = time.time()

        def renew_if_due() -> None:
            nonlocal renewed_at
            if abs((now := time.time()) - renewed_at) >= self._lifetime / 5:
                with self._database.write() as connection:
                    renewal = leases.update().values(expires_at=self._expiry())
                    connection.execute(renewal.where(leases.c.ticket == ticket))
                renewed_at = now

        return renew_if_due

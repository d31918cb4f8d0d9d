"""The parts of a running gateway, put together for its routes."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from modelyard.arena.votes import Votes
from modelyard.errors import InputError
from modelyard.gateway.config import GatewaySettings
from modelyard.gateway.directory import Directory
from modelyard.gateway.dispatch import Dispatcher, Starter
from modelyard.gateway.ledger import Ledger
from modelyard.gateway.rankings import Rankings
from modelyard.gateway.replies import Replies
from modelyard.gateway.routing import Router
from modelyard.gateway.upstream import Upstream
from modelyard.redaction import describe
from modelyard.yard import Yard

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Parts:
    def __init__(self, yard: Yard, settings: GatewaySettings, ensure_running: Callable[[str], str]) -> None:
        yard.refresh_settings()
        self.yard = yard
        self.settings = settings
        self.rng = random.Random()
        self.votes = Votes.of(yard)
        self.directory = Directory(yard.database)
        self.rankings = Rankings(yard, self.rng)
        self.router = Router(yard, self.directory, self.rankings)
        self.ledger = Ledger(yard.database, settings.history_days)
        self.replies = Replies(self.ledger, settings.keep_text)
        self.upstream = Upstream(settings)
        starter = Starter(ensure_running, self.directory)
        self.dispatcher = Dispatcher(self.directory, self.ledger, starter, settings.start_timeout_seconds)
        self._writer = ThreadPoolExecutor(1, "votes")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        closing = asyncio.Event()
        writing = asyncio.create_task(self.ledger.write_until(closing))
        try:
            async with self.upstream.connected():
                yield
        finally:
            closing.set()
            await writing
            self._writer.shutdown()

    async def write(self, change: Callable[[], T]) -> T:
        """Voters queue here in order. Racing for the database's lock, some would starve."""
        return await asyncio.get_running_loop().run_in_executor(self._writer, change)


async def parts_of(request: Request) -> Parts:
    parts: Parts = request.app.state.parts
    try:
        parts.yard.refresh_settings()
    except InputError as error:
        _log.error("The last good settings stand: %s", describe(error))
    return parts


Gateway = Annotated[Parts, Depends(parts_of)]

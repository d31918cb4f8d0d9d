"""The state of a running gateway, which each of its routes is given."""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from modelyard.core.errors import InputError
from modelyard.core.redaction import describe
from modelyard.gateway.access import WorkLimit
from modelyard.gateway.dispatch import Dispatcher, Starter
from modelyard.gateway.ledger import Ledger, Replies
from modelyard.gateway.readers import Readers
from modelyard.gateway.routing import Directory, Rankings, Router
from modelyard.gateway.takeover import Comparisons
from modelyard.installation.settings import GatewaySettings
from modelyard.installation.yard import Yard
from modelyard.serving.client import close_connections

T = TypeVar("T")
_log = logging.getLogger(__name__)


class GatewayState:
    def __init__(self, yard: Yard, settings: GatewaySettings, ensure_running: Callable[[str], str]) -> None:
        yard.refresh_settings()
        self.yard = yard
        self.settings = settings
        self.rng = random.Random()
        self.directory = Directory(yard)
        self.rankings = Rankings(yard, self.rng)
        self.router = Router(yard, self.directory, self.rankings)
        self.ledger = Ledger(yard.database, settings)
        self.replies = Replies(self.ledger, settings.keep_text)
        self.work_limit = WorkLimit(yard.submissions, settings.max_request_tokens)
        starter = Starter(ensure_running, self.directory)
        self.dispatcher = Dispatcher(self.directory, starter, settings, yard.endpoint_key)
        self.comparisons = Comparisons(yard, self.directory, self.dispatcher, self.ledger, self.rng)
        self.readers = Readers(yard)
        self._writer = ThreadPoolExecutor(1, "votes")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        closing = asyncio.Event()
        writing = asyncio.create_task(self.ledger.write_until(closing))
        try:
            async with aclosing(self.comparisons):
                yield
        finally:
            await close_connections()
            closing.set()
            await writing
            self._writer.shutdown()
            self.readers.close()

    async def write(self, change: Callable[[], T]) -> T:
        """Run a write to the registry, in order of arrival. If writes raced for the lock, some would starve."""
        return await asyncio.get_running_loop().run_in_executor(self._writer, change)


async def state_of(request: Request) -> GatewayState:
    gateway: GatewayState = request.app.state.gateway
    try:
        gateway.yard.refresh_settings()
    except InputError as error:
        _log.error("The gateway keeps using the last valid settings: %s", describe(error))
    return gateway


Gateway = Annotated[GatewayState, Depends(state_of)]

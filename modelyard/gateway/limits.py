"""How much a caller may ask for: a key's requests in a minute, and the tokens of one request."""

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from modelyard.installation.spec import spec_of
from modelyard.registry.keys import Key
from modelyard.registry.submissions import Submissions
from modelyard.serving.api_errors import ApiError
from modelyard.serving.client import Json
from modelyard.serving.guards import TokenLimit


class RateLimits:
    """Admits at most a key's `requests_per_minute` in any 60 seconds. A refused request does not count."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._admitted: defaultdict[str, deque[float]] = defaultdict(deque)

    def admit(self, key: Key) -> None:
        if (limit := key.requests_per_minute) is None:
            return
        now, admitted = self._clock(), self._admitted[key.name]
        while admitted and admitted[0] + 60 <= now:
            admitted.popleft()
        if len(admitted) >= limit:
            wait = math.ceil(admitted[-limit] + 60 - now)
            message = (
                f"The key '{key.name}' has reached its limit of {limit:,} a minute. Try again in {wait} s."
            )
            raise ApiError(429, message, code="rate_limit_exceeded", headers={"Retry-After": str(wait)})
        admitted.append(now)


class WorkLimit:
    """Refuses a request that could make a model generate more than `max_tokens` in all.

    With no such setting there is nothing to do here, since each endpoint applies the default limit itself.
    """

    def __init__(self, submissions: Submissions, max_tokens: int | None) -> None:
        self._submissions = submissions
        self._max_tokens = max_tokens
        self._limits: dict[str, TokenLimit] = {}

    async def check(self, request: Json, ids: Iterable[str]) -> None:
        """Check it for each model that may answer, since what a request leaves out is the model's to set."""
        if self._max_tokens is None:
            return
        for id in ids:
            if id not in self._limits:
                spec = spec_of(await asyncio.to_thread(self._submissions.get, id))
                self._limits[id] = TokenLimit(self._max_tokens, spec.generation)
            self._limits[id].apply(request)

"""Access control: API keys and roles, limits on rate and tokens, and the security headers for browsers.

A key is checked before the request's body is read, and any path that is not listed here needs an admin.
"""

import asyncio
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelyard.gateway.routing import Directory
from modelyard.installation.settings import GatewaySettings
from modelyard.installation.spec import spec_of
from modelyard.registry.keys import Key, Role, digest
from modelyard.registry.submissions import Submissions
from modelyard.serving.api_errors import ApiError
from modelyard.serving.apis import Json
from modelyard.serving.guards import (
    MAX_BODY_BYTES,
    BodyLimit,
    TokenLimit,
    came_through_proxy,
    is_loopback,
    key_in,
)

_OPEN_PATHS = ("/", "/health", "/docs", "/openapi.json")
_OPEN_PREFIXES = ("/static/", "/static-offline-docs/")
_CHAT_PATHS = (
    "/api/v1/arenas",
    "/api/v1/battles",
    "/api/v1/leaderboard",
    "/api/v1/markdown",
    "/api/v1/session",
)
_CHAT_PREFIXES = ("/v1/", "/api/v1/battles/", "/api/v1/replies/")
_TRAINING_PREFIXES = ("/v1/files", "/v1/fine_tuning")
_UPLOAD_PATHS = ("/api/v1/datasets", "/api/v1/datasets/models", "/v1/files")
_MODEL_PATHS = (
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/embeddings",
    "/api/v1/battles",
)
_HOSTED_BODY_BYTES = 32 << 20  # hosted models take pictures and documents

_SELF_ONLY = b"default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
# Trusted types make the browser refuse to parse any string as HTML, so a reply cannot become markup.
_PAGE = _SELF_ONLY + b"; img-src 'self' data:; require-trusted-types-for 'script'"
_DOCS = (
    _SELF_ONLY
    + b"; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'; img-src 'self' data:"
)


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
        """Check the request for each model that may answer, since each has its own default for `max_tokens`."""
        if self._max_tokens is None:
            return
        for id in ids:
            if id not in self._limits:
                spec = spec_of(await asyncio.to_thread(self._submissions.get, id))
                self._limits[id] = TokenLimit(self._max_tokens, spec.generation)
            self._limits[id].apply(request)


@dataclass(frozen=True)
class Client:
    key: Key | None
    address: str
    is_admin: bool

    @property
    def actor(self) -> str:
        """The name under which the history records this client's actions."""
        return f"api:{self.key.name}" if self.key else "api"

    @property
    def identity(self) -> str:
        return f"key:{self.key.name}" if self.key else f"address:{self.address}"


class Access:
    def __init__(self, app: ASGIApp, directory: Directory, settings: GatewaySettings) -> None:
        self._app = app
        self._small = BodyLimit(app, settings.max_body_bytes or MAX_BODY_BYTES)
        self._large = {
            **dict.fromkeys(_MODEL_PATHS, BodyLimit(app, settings.max_body_bytes or _HOSTED_BODY_BYTES)),
            **dict.fromkeys(_UPLOAD_PATHS, BodyLimit(app, settings.max_upload_bytes)),
        }
        self._directory = directory
        self._rate_limits = RateLimits()
        self._settings = settings
        self._on_loopback = is_loopback(settings.host)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = scope["path"]
        if path not in _OPEN_PATHS and not path.startswith(_OPEN_PREFIXES):
            is_chat = path in _CHAT_PATHS or path.startswith(_CHAT_PREFIXES)
            needed = Role.CHAT if is_chat and not path.startswith(_TRAINING_PREFIXES) else Role.ADMIN
            headers = Headers(scope=scope)
            is_open = await self._is_keyless() and not came_through_proxy(headers)
            try:
                key = None if is_open else await self._admit(key_in(headers), needed)
                if key and not _is_page_upkeep(scope["method"], path, headers):
                    self._rate_limits.admit(key)
            except ApiError as refusal:
                return await refusal.response()(scope, receive, send)
            is_admin = key.role is Role.ADMIN if key else is_open
            scope["modelyard.client"] = Client(key, (scope.get("client") or ("",))[0], is_admin)
        return await self._large.get(path, self._small)(scope, receive, send)

    async def _is_keyless(self) -> bool:
        # Revoked keys count here: revoking the last one must not open the gateway to all.
        return self._on_loopback and not (await self._directory.current()).keys

    async def _admit(self, secret: str, needed: Role) -> Key | None:
        keys = (await self._directory.current()).keys
        key = keys.get(digest(secret))
        if key is None or key.revoked_at is not None:
            if needed is Role.CHAT and self._settings.public_chat:
                return None
            problem = "This API key is unknown or revoked" if secret else "An API key is needed"
            if not keys:
                problem = "This request came through a proxy or by a network name, so it needs an API key"
            message = f"{problem}. Send `Authorization: Bearer KEY`; `modelyard keys create` makes one."
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        if needed is Role.ADMIN and key.role is not Role.ADMIN:
            message = f"The key '{key.name}' may only chat and vote. This needs one made with `--role admin`."
            raise ApiError(403, message, code="admin_key_needed")
        return key


def _is_page_upkeep(method: str, path: str, headers: Headers) -> bool:
    """Whether the page is refreshing a view or formatting a reply, which does not count against its key's limit.

    Any client can send the header, so it must never free a request that asks a model or changes anything.
    """
    is_read = method == "GET" and (path == "/v1/models" or path.startswith("/api/v1/"))
    return "x-modelyard-page" in headers and (is_read or path == "/api/v1/markdown")


async def client_of(request: Request) -> Client:
    client: Client = request.scope["modelyard.client"]
    return client


Caller = Annotated[Client, Depends(client_of)]


class BrowserPolicy:
    """Adds headers that tell a browser to load nothing from elsewhere, and to let no other site frame a page."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = {
                    b"content-security-policy": _DOCS if scope["path"] == "/docs" else _PAGE,
                    b"x-content-type-options": b"nosniff",
                    b"cache-control": b"no-cache",  # so that an upgrade never runs yesterday's script
                }
                message = {**message, "headers": [*message.get("headers", ()), *added.items()]}
            await send(message)

        await self._app(scope, receive, send_with_policy)

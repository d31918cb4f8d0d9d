"""Who may call what. Keys are checked before a body is read, and an unlisted path needs an admin."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from modelyard.gateway.directory import Directory
from modelyard.gateway.limits import RateLimits
from modelyard.installation.settings.gateway import GatewaySettings
from modelyard.registry.keys import Key, Role, digest
from modelyard.serving.api_errors import ApiError
from modelyard.serving.guards import BodyLimit, came_through_proxy, is_loopback

_OPEN_PATHS = ("/", "/health", "/docs", "/openapi.json")
_OPEN_PREFIXES = ("/static/", "/static-offline-docs/")
_CHAT_PATHS = (
    "/api/v1/arenas",
    "/api/v1/battles",
    "/api/v1/leaderboard",
    "/api/v1/session",
)
_CHAT_PREFIXES = ("/v1/", "/api/v1/battles/", "/api/v1/replies/")
_TRAINING_PREFIXES = ("/v1/files", "/v1/fine_tuning")
_UPLOAD_PATHS = ("/api/v1/datasets", "/api/v1/datasets/models", "/v1/files")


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
        self._small = BodyLimit(app, settings.max_body_bytes)
        self._upload = BodyLimit(app, settings.max_upload_bytes)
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
                key = None if is_open else await self._admit(headers.get("authorization", ""), needed)
            except ApiError as refusal:
                return await refusal.response()(scope, receive, send)
            is_admin = key.role is Role.ADMIN if key else is_open
            scope["modelyard.client"] = Client(key, (scope.get("client") or ("",))[0], is_admin)
        return await (self._upload if path in _UPLOAD_PATHS else self._small)(scope, receive, send)

    async def _is_keyless(self) -> bool:
        # Revoked keys count here: revoking the last one must not open the gateway to all.
        return self._on_loopback and not (await self._directory.current()).keys

    async def _admit(self, authorization: str, needed: Role) -> Key | None:
        keys = (await self._directory.current()).keys
        scheme, _, secret = authorization.partition(" ")
        key = keys.get(digest(secret.strip())) if scheme.lower() == "bearer" else None
        if key is None or key.revoked_at is not None:
            if needed is Role.CHAT and self._settings.public_chat:
                return None
            problem = "This API key is unknown or revoked" if authorization else "An API key is needed"
            if not keys:
                problem = "This request came through a proxy or by a network name, so it needs an API key"
            message = f"{problem}. Send `Authorization: Bearer KEY`; `modelyard keys create` makes one."
            raise ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        if needed is Role.ADMIN and key.role is not Role.ADMIN:
            message = f"The key '{key.name}' may only chat and vote. This needs one made with `--role admin`."
            raise ApiError(403, message, code="admin_key_needed")
        self._rate_limits.admit(key)
        return key


async def client_of(request: Request) -> Client:
    client: Client = request.scope["modelyard.client"]
    return client


Caller = Annotated[Client, Depends(client_of)]

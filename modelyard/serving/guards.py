"""Guards for a server, against cross-origin pages, callers without the key, huge bodies and costly requests."""

import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelyard.serving.api_errors import ApiError, as_api_error
from modelyard.serving.config import GenerationConfig

OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
MAX_BODY_BYTES = 2 << 20
MAX_BODY_BYTES_WITH_PICTURES = 32 << 20

_PROXY_HEADERS = (
    "forwarded",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-proto",
    "x-real-ip",
    "via",
)
_OWN_REQUEST_TOKENS = 32_768
_HOSTED_REQUEST_TOKENS = 131_072  # hosted models offer replies of 128,000 tokens, and decode elsewhere


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def came_through_proxy(headers: Headers) -> bool:
    """Whether a request to a server on loopback was forwarded by a proxy, and so may have come from anywhere.

    The addresses in a proxy's headers are not trusted, since a caller can forge them. A proxy that adds no header is
    still detected if it forwards the original Host.
    """
    try:
        host = urlsplit(f"//{headers.get('host', '')}").hostname or ""
    except ValueError:
        return True
    return not is_loopback(host) or any(name in headers for name in _PROXY_HEADERS)


class OriginGuard:
    """Refuses requests that a page from another origin could make a browser send.

    Such a page either names itself in Origin, or points its own DNS name at this server (DNS rebinding), which shows
    in Host. So the host must be an IP address, localhost or one of `allowed_hosts`. A server on a network cannot know
    all of its names, and sets `any_host`; the host is then checked only for requests that have an Origin.
    """

    def __init__(self, app: ASGIApp, allowed_hosts: Collection[str] = (), any_host: bool = False) -> None:
        self._app = app
        self._allowed_hosts = {"localhost", *(host.lower() for host in allowed_hosts)}
        self._any_host = any_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_request = scope["type"] in ("http", "websocket")
        refusal = self._refusal(scope.get("method", ""), Headers(scope=scope)) if is_request else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, method: str, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._is_allowed_host(host) and (origin is not None or not self._any_host):
            message = f"This server does not answer to the host {host[:100]!r}. Add it to allowed_hosts."
            return ApiError(403, message, code="host_not_allowed")
        foreign = origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")
        cross_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if foreign or (cross_site and method not in ("GET", "HEAD")):
            return ApiError(403, "Pages from other origins may not use this server.", code="cross_origin")
        return None

    def _is_allowed_host(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._allowed_hosts or ipaddress.ip_address(name) is not None
        except ValueError:
            return False


def key_in(headers: Headers) -> str:
    """The key that a request carries, as a bearer token or in Anthropic's `x-api-key`. Without one, it is empty."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return (token if scheme.lower() == "bearer" else headers.get("x-api-key", "")).strip()


def key_digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


class KeyGuard:
    """Answers 401 to a request without the key whose SHA-256 is given. /health needs no key, so that probes work.

    Callers on this machine need no key either until the file `keyless_until` exists. Through that file, creating the
    first gateway key locks a running endpoint at once, with no restart.
    """

    def __init__(self, app: ASGIApp, key_sha256: str, keyless_until: str | None = None) -> None:
        self._app = app
        self._key_sha256 = key_sha256
        self._keyless_until = keyless_until

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        has_key = hmac.compare_digest(key_digest(key_in(headers)), self._key_sha256)
        if has_key or scope["path"] == "/health" or (self._is_keyless() and not came_through_proxy(headers)):
            return await self._app(scope, receive, send)
        message = (
            "This endpoint answers only its own installation. Use the gateway, or send the key that "
            "`modelyard keys endpoint` prints."
        )
        refusal = ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return await refusal.response()(scope, receive, send)

    def _is_keyless(self) -> bool:
        return self._keyless_until is not None and not Path(self._keyless_until).exists()


class BodyLimit:
    """Answers 413 to a body over `max_bytes`, whether it declares its length or comes in chunks.

    Starlette's own limit answers in plain text, which OpenAI's clients cannot read, and names no size.
    """

    def __init__(self, app: ASGIApp, max_bytes: int) -> None:
        self._app = app
        self._max_bytes = max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # FastAPI turns any other exception from reading a body into a 400.
        refusal = HTTPException(413, f"The request's body is over the limit of {self._max_bytes:,} bytes.")
        declared = Headers(scope=scope).get("content-length", "") if scope["type"] == "http" else ""
        received = 0

        async def counting_receive() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > self._max_bytes:
                raise refusal
            return message

        too_large = declared.isdecimal() and int(declared) > self._max_bytes
        await (as_api_error(refusal).response() if too_large else self._app)(scope, counting_receive, send)


@dataclass(frozen=True)
class TokenLimit:
    """The most tokens that one request may make a model generate, over all of its prompts and replies."""

    tokens: int
    defaults: GenerationConfig
    """The model's settings, which count wherever the request leaves one out."""
    cuts_single_reply: bool = False

    @classmethod
    def default(cls, defaults: GenerationConfig, *, has_weights: bool, at_least: int = 0) -> "TokenLimit":
        """The limit that needs no setting. It never refuses a single reply, or the model's own defaults.

        Many clients send a huge `max_tokens` to mean "no limit", so a single reply ends at the limit instead.
        """
        usual = _OWN_REQUEST_TOKENS if has_weights else _HOSTED_REQUEST_TOKENS
        tokens = max(usual, at_least, defaults.best_of * defaults.max_output_tokens)
        return cls(tokens, defaults, cuts_single_reply=True)

    def apply(self, request: dict[str, Any]) -> dict[str, Any]:
        """Returns the request, with its token limits lowered if need be, or raises a 400.

        Malformed fields are left for the route to refuse.
        """
        replies, length = self._replies_and_length(request)
        if self.cuts_single_reply and replies <= self.defaults.best_of:
            longest = self.tokens // replies
            return request | {name: longest for name in OUTPUT_LIMITS if _count(request, name) > longest}
        self._check(replies * length)
        return request

    def check_instances(self, request: dict[str, Any]) -> None:
        """Check a KServe request, whose instances each override its `parameters`."""
        instances, shared = request.get("instances"), request.get("parameters") or {}
        if isinstance(instances, list) and isinstance(shared, dict):
            work = (
                self._replies_and_length(shared | each if isinstance(each, dict) else shared)
                for each in instances
            )
            self._check(sum(replies * length for replies, length in work))

    def _replies_and_length(self, request: dict[str, Any]) -> tuple[int, int]:
        """How many replies the request needs, and how long each may be."""
        prompt = request.get("prompt")
        prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
        samples = max(_count(request, "n"), _count(request, "best_of") or self.defaults.best_of)
        # Take the largest limit, since servers differ on which one applies when several are given.
        length = max(_count(request, name) for name in OUTPUT_LIMITS) or self.defaults.max_output_tokens
        return prompts * samples, length

    def _check(self, tokens: int) -> None:
        if tokens > self.tokens:
            message = (
                f"This asks for up to {tokens:,} tokens, over the limit of {self.tokens:,} in "
                "gateway.max_request_tokens. Lower max_tokens or n, or send fewer prompts."
            )
            raise ApiError(400, message, param="max_tokens", code="request_too_large")


def _count(request: dict[str, Any], name: str) -> int:
    """The positive number in this field, or else 0."""
    value = request.get(name)
    return int(value) if isinstance(value, int | float) and 0 < value < 2**63 else 0

"""ASGI middleware that keeps other sites' pages and oversized bodies away from a server."""

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelyard.serving.api_errors import ApiError


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class OriginGuard:
    """Refuses what a page from another origin could make a browser send.

    Such a page either names itself in Origin, or points its own DNS name at this server, which shows in
    Host. So a host must be an IP address, localhost or one of `allowed_hosts`. With `any_host`, for a
    server that is reached over a network by names it cannot know, that binds only browsers.
    """

    def __init__(self, app: ASGIApp, allowed_hosts: Collection[str] = (), any_host: bool = False) -> None:
        self._app = app
        self._allowed_hosts = {"localhost", *(host.lower() for host in allowed_hosts)}
        self._any_host = any_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["method"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, method: str, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not self._knows(host) and (origin is not None or not self._any_host):
            message = f"This server does not answer to the host {host[:100]!r}. Add it to allowed_hosts."
            return ApiError(403, message, code="host_not_allowed")
        foreign = origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")
        cross_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if foreign or (cross_site and method not in ("GET", "HEAD")):
            return ApiError(403, "Pages from other origins may not use this server.", code="cross_origin")
        return None

    def _knows(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._allowed_hosts or ipaddress.ip_address(name) is not None
        except ValueError:
            return False


class BodyLimit:
    """Answers 413 to a body over `max_bytes`, whether it declares its length or comes in chunks."""

    def __init__(self, app: ASGIApp, max_bytes: int) -> None:
        self._app = app
        self._max_bytes = max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        declared = Headers(scope=scope).get("content-length", "")
        if declared.isdecimal() and int(declared) > self._max_bytes:
            return await self._refuse(scope, receive, send)
        received = 0
        answered = refused = False

        async def counting_receive() -> Message:
            nonlocal received, refused
            message = await receive()
            received += len(message.get("body", b""))
            if received <= self._max_bytes:
                return message
            if not answered and not refused:
                refused = True
                await self._refuse(scope, receive, send)
            return {"type": "http.disconnect"}

        async def send_unless_refused(message: Message) -> None:
            nonlocal answered
            if not refused:
                answered = True
                await send(message)

        return await self._app(scope, counting_receive, send_unless_refused)

    async def _refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        message = f"The request's body is over the limit of {self._max_bytes:,} bytes."
        await ApiError(413, message, code="body_too_large").response()(scope, receive, send)

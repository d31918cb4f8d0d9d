"""Headers that tell a browser to load nothing from elsewhere, and to let no other site frame a page."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SELF_ONLY = b"default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
# Trusted types make the browser refuse to parse any string as HTML, so a reply cannot become markup.
_PAGE = _SELF_ONLY + b"; require-trusted-types-for 'script'"
_DOCS = (
    _SELF_ONLY
    + b"; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'; img-src 'self' data:"
)


class BrowserPolicy:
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

"""Errors in the shapes that OpenAI's and Anthropic's clients understand."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from modelyard.core.errors import ConflictError, InputError, ModelyardError, NotFoundError, TransientError
from modelyard.core.redaction import describe

CLIENT_DISCONNECTED = 499

_log = logging.getLogger(__name__)
_STATUSES = ((NotFoundError, 404), (ConflictError, 409), (InputError, 400), (TransientError, 503))
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _TYPES | {
    402: "billing_error",
    404: "not_found_error",
    413: "request_too_large",
    504: "timeout_error",
    529: "overloaded_error",
}


class ApiError(ModelyardError):
    """An error with its HTTP status. `param` names the request's field that was wrong."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers
        self.verbatim: bytes | None = None
        """A provider's own body for this error, if the caller spoke that provider's API."""

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        # A message may quote the request, whose JSON may contain lone surrogates that UTF-8 cannot encode.
        message = str(self).encode(errors="replace").decode()
        param = self.param and self.param.encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(
            self.status, "invalid_request_error" if self.status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, "message": self.body()["error"]["message"]}}

    def response(self) -> Response:
        if self.verbatim is not None:
            return Response(self.verbatim, self.status, self.headers, "application/json")
        return _ErrorResponse(self)


class _ErrorResponse(JSONResponse):
    """Takes its shape from the request's path, so that guards need not know which API they refuse a request to."""

    def __init__(self, error: ApiError) -> None:
        super().__init__(error.body(), error.status, error.headers)
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "/v1/messages" in scope["path"]:
            error = self._error
            return await JSONResponse(error.anthropic_body(), error.status, error.headers)(
                scope, receive, send
            )
        return await super().__call__(scope, receive, send)


def as_api_error(error: BaseException) -> ApiError:
    """Converts any exception to an error that is safe to send. The details of an unexpected one are only logged."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        code = "body_too_large" if error.status_code == 413 else None
        return ApiError(error.status_code, error.detail, code=code, headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return ApiError(CLIENT_DISCONNECTED, "The client disconnected.")
    if isinstance(error, ModelyardError):
        status = next((status for kind, status in _STATUSES if isinstance(error, kind)), 500)
        return ApiError(status, describe(error))
    _log.error("Unexpected error: %s", describe(error))
    return ApiError(500, "The server failed unexpectedly. Its log has the details.")


async def _respond(_request: Request, error: Exception) -> Response:
    return as_api_error(error).response()


EXCEPTION_HANDLERS: dict[Any, Callable[[Request, Any], Any]] = dict.fromkeys(
    (ModelyardError, HTTPException, ClientDisconnect, Exception), _respond
)
"""The handlers to give `Starlette(exception_handlers=...)` or FastAPI."""

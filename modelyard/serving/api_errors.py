"""Errors in the shape that OpenAI's clients understand."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from modelyard.core.errors import ConflictError, InputError, ModelyardError, NotFoundError, TransientError
from modelyard.core.redaction import describe

CLIENT_DISCONNECTED = 499

_log = logging.getLogger(__name__)
_STATUSES = ((NotFoundError, 404), (ConflictError, 409), (InputError, 400), (TransientError, 503))
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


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

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        # A message may quote the request, whose JSON may contain lone surrogates that UTF-8 cannot encode.
        message = str(self).encode(errors="replace").decode()
        param = self.param and self.param.encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}

    def response(self) -> Response:
        return JSONResponse(self.body(), self.status, self.headers)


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

"""Puts the routes and their guards together."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from modelyard.core.errors import InputError
from modelyard.gateway.access import Access
from modelyard.gateway.bodies import Body
from modelyard.gateway.browsers import BrowserPolicy
from modelyard.gateway.routes import arena, completions, datasets, fine_tuning, page, service
from modelyard.gateway.state import GatewayState
from modelyard.installation import endpoints
from modelyard.installation.settings.gateway import GatewaySettings
from modelyard.installation.yard import Yard
from modelyard.registry.keys import Keys
from modelyard.serving.api_errors import EXCEPTION_HANDLERS, ApiError
from modelyard.serving.guards import OriginGuard, is_loopback
from modelyard.serving.responses.adapter import ResponsesAdapter


class Problem(Body):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(Body):
    error: Problem


def create_app(
    yard: Yard, settings: GatewaySettings, ensure_running: Callable[[str], str] | None = None
) -> FastAPI:
    exposed = not is_loopback(settings.host)
    if exposed and all(key.revoked_at for key in Keys(yard.database).all()):
        raise InputError(
            f"The gateway will not listen on {settings.host} without an API key. "
            "Make one with `modelyard keys create NAME`, or set gateway.host to 127.0.0.1."
        )
    gateway = GatewayState(yard, settings, ensure_running or partial(endpoints.ensure_running, yard))
    app = FastAPIOffline(
        title="modelyard",
        version="1",
        summary="Chat with models, vote on them, and take them through their life cycle.",
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        lifespan=lambda _: gateway.running(),
        exception_handlers={**EXCEPTION_HANDLERS, RequestValidationError: _explain_invalid},
    )
    app.state.gateway = gateway
    errors: dict[int | str, dict[str, Any]] = {"4XX": {"model": Error, "description": "Refused"}}
    for group in (completions, fine_tuning, arena, datasets, service):
        app.include_router(group.router, responses=errors)
    app.include_router(page.router)
    app.mount("/static", StaticFiles(directory=page.STATIC_FOLDER))
    app.openapi = partial(_with_key, app.openapi)  # type: ignore[method-assign]
    app.add_middleware(ResponsesAdapter)
    app.add_middleware(Access, gateway.directory, settings)
    app.add_middleware(OriginGuard, [settings.host, *settings.allowed_hosts], any_host=exposed)
    app.add_middleware(BrowserPolicy)
    return app


def _with_key(describe_routes: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The OpenAPI description with the bearer key added, since FastAPI cannot see what middleware checks."""
    description = describe_routes()
    description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return description | {"security": [{"key": []}]}


async def _explain_invalid(_request: Request, error: RequestValidationError) -> Response:
    problems = {}
    for mistake in error.errors()[:5]:
        if mistake["type"] == "json_invalid" or isinstance(mistake.get("input"), bytes):
            problems["body"] = "must be valid JSON, sent with Content-Type: application/json"
        else:
            problems[".".join(map(str, mistake["loc"][1:])) or "body"] = mistake["msg"]
    message = "\n".join(f"{place}: {problem}." for place, problem in problems.items())
    return ApiError(400, message, param=next(iter(problems)), code="invalid_parameter").response()

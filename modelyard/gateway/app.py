"""Builds the gateway's app from its routes and middleware, and serves it."""

import gc
import logging
import signal
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from modelyard.core.errors import InputError
from modelyard.core.processes import announce, reachable
from modelyard.core.supervisor import lend
from modelyard.gateway.access import Access, BrowserPolicy
from modelyard.gateway.bodies import Body
from modelyard.gateway.routes import arena, completions, datasets, fine_tuning, page, service
from modelyard.gateway.state import GatewayState
from modelyard.installation import endpoints
from modelyard.installation.settings import GatewaySettings
from modelyard.installation.yard import Yard
from modelyard.registry.keys import Keys
from modelyard.serving.api_errors import EXCEPTION_HANDLERS, ApiError
from modelyard.serving.guards import OriginGuard, is_loopback

_log = logging.getLogger(__name__)
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so they never reuse a closing one
_HANDOVER_SECONDS = 5
_LONGEST_STREAM_SECONDS = 3600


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


class _Server(uvicorn.Server):
    def hand_over(self, *_: object) -> None:
        """Stop in favour of another gateway on the same socket. Nobody waits for this one, so its streams may finish.

        Closing an idle connection could cross with its next request. So for a few seconds each reply first tells its
        client to reconnect.
        """
        self.config.timeout_lame_duck = _HANDOVER_SECONDS
        self.config.timeout_graceful_shutdown = _LONGEST_STREAM_SECONDS
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:  # uvicorn would go on accepting connections during those seconds
            server.close()
        await super().shutdown(sockets)


def serve(
    yard: Yard, settings: GatewaySettings, address_file: Path | None, inherited: socket.socket | None = None
) -> None:
    """Run the gateway until SIGTERM or SIGINT, and return once open requests have ended."""
    config = uvicorn.Config(
        create_app(yard, settings),
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.drain_seconds,
    )
    config.load()
    server = _Server(config)
    # uvicorn re-raises the signal once it has drained. These handlers catch it, so the process exits with 0.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    # Otherwise a full garbage collection would stall every open request while it walks the imported modules.
    gc.freeze()
    gc.set_threshold(50_000)  # the default, 700 objects, is passed every few requests of a burst
    with inherited or _listen(settings.host, settings.port, config.backlog) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if inherited and address_file:
            signal.signal(signal.SIGHUP, server.hand_over)
            lend(listener, address_file.with_name("lender"))
        url = announce(reachable(settings.host), listener.getsockname()[1], address_file)
        _log.info("The gateway is at %s", url)
        server.run([listener])


def _listen(host: str, port: int, backlog: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=backlog)
    except (OSError, TypeError) as error:
        fix = "Choose another gateway.host or gateway.port."
        raise InputError(f"The gateway cannot listen on {host}:{port}: {error}. {fix}") from None

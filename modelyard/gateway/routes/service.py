"""The REST API of the life cycle: a route for each method of the service, and one that submits a spec."""

import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import create_model

from modelyard.control.service import ROUTES, Json, Route, call
from modelyard.gateway.access import Caller
from modelyard.gateway.bodies import Body, JobRequest, create_jobs
from modelyard.gateway.state import Gateway

router = APIRouter(prefix="/api/v1")

_TAGS = {"training": "Training jobs", "aliases": "Aliases", "requests": "Feedback", "leaderboard": "Arena"}
_IdempotencyKey = Annotated[
    str | None, Header(max_length=200, description="Sending the same one again returns the same jobs.")
]
_SPEC = {"name": "support-bot", "base_model": "HuggingFaceTB/SmolLM2-135M-Instruct", "dataset": "upload://ID"}
_BODIES = {
    "application/json": {
        "schema": JobRequest.model_json_schema(),
        "example": {"spec": _SPEC, "overrides": {"training.learning_rate": 0.001}, "until": "endpoint"},
    },
    "application/yaml": {
        "schema": {"type": "string"},
        "example": "".join(f"{name}: {json.dumps(value)}\n" for name, value in _SPEC.items()),
    },
}


@router.post(
    "/training/jobs",
    status_code=202,
    tags=[_TAGS["training"]],
    openapi_extra={"requestBody": {"required": True, "content": _BODIES}},
)
async def create_job(
    request: Request, gateway: Gateway, caller: Caller, idempotency_key: _IdempotencyKey = None
) -> Json:
    """Submit a spec, which may also be the whole body. Answers with the first job's status, and all `ids`."""
    is_json = "json" in request.headers.get("content-type", "")
    request_key = f"{caller.actor}:{idempotency_key}" if idempotency_key else None
    return await gateway.readers.run(create_jobs, await request.body(), is_json, caller.actor, request_key)


def _handler(route: Route) -> Callable[..., Any]:
    async def handle(gateway: Gateway, caller: Caller, body: Body | None = None, **named: Any) -> Any:
        arguments = (caller.actor, route.method.__name__, named | dict(body or {}))
        if route.reads_files:
            result = await gateway.readers.run(call, *arguments)
        else:
            # An action can take minutes, so it stays out of the event loop's small pool, which routing needs.
            result = await run_in_threadpool(call, gateway.yard, *arguments)
        if route.verb != "GET":
            gateway.directory.expire()
        return Response(result, media_type="image/png") if isinstance(result, bytes) else result

    handle.__signature__ = _signature(route)  # type: ignore[attr-defined]
    return handle


def _signature(route: Route) -> inspect.Signature:
    """The method's parameters, marked so that FastAPI reads each from the path, the query or the body."""
    parameter = partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    parameters = [parameter("gateway", annotation=Gateway), parameter("caller", annotation=Caller)]
    fields: dict[str, Any] = {}
    for name, given in list(inspect.signature(route.method).parameters.items())[1:]:
        if f"{{{name}}}" in route.path:
            parameters.append(parameter(name, annotation=given.annotation))
        elif route.verb == "POST":
            fields[name] = (given.annotation, ... if given.default is given.empty else given.default)
        else:
            parameters.append(
                parameter(name, annotation=Annotated[given.annotation, Query()], default=given.default)
            )
    if fields:
        body = create_model(
            route.method.__name__.title().replace("_", "") + "Request", __base__=Body, **fields
        )
        is_required = any(default is ... for _, default in fields.values())
        optional: dict[str, Any] = {"annotation": body | None, "default": None}
        parameters.append(
            parameter("body", annotation=body) if is_required else parameter("body", **optional)
        )
    return inspect.Signature(parameters)


def _add(route: Route) -> None:
    result = route.result_type
    picture: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {"image/png": {}}}}}
    router.add_api_route(
        route.path,
        _handler(route),
        methods=[route.verb],
        status_code=route.status,
        name=route.method.__name__,
        description=inspect.getdoc(route.method) or " ",
        tags=[_TAGS.get(route.path.split("/")[1], "Models")],
        response_model=None if result in (bytes, None) else result,
        **(picture if result is bytes else {}),
    )


for _route in ROUTES:
    _add(_route)

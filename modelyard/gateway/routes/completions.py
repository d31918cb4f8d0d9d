"""OpenAI's API, where `model` is a submission's id, an alias or an arena."""

from typing import Any

from fastapi import APIRouter, Request, Response

from modelyard.gateway.access import client_of
from modelyard.gateway.relay import Relay
from modelyard.gateway.routing import names
from modelyard.gateway.state import Gateway, state_of
from modelyard.serving.api_errors import ApiError
from modelyard.serving.api_requests import json_object
from modelyard.serving.client import Json

router = APIRouter(prefix="/v1", tags=["OpenAI"])


def _described_body(**example: object) -> dict[str, Any]:
    """A request body for the OpenAPI page only. Checking it is left to the endpoint, so that the rules exist once."""
    properties = {
        "model": {"type": "string", "description": "A submission's id, an alias or an arena."},
        "stream": {"type": "boolean", "default": False},
    }
    schema = {"type": "object", "required": ["model", *example], "properties": properties}
    content = {"schema": schema, "example": {"model": "support", **example, "max_tokens": 64}}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


@router.post(
    "/chat/completions",
    summary="Continue a chat",
    openapi_extra=_described_body(messages=[{"role": "user", "content": "Hello!"}]),
)
@router.post("/completions", summary="Continue a text", openapi_extra=_described_body(prompt="Once upon"))
async def complete(request: Request) -> Response:
    """Takes any request that an endpoint takes. The reply's `model` is the submission that answered."""
    # These are not injected, since resolving dependencies would take a third of the gateway's time on this route.
    gateway, caller = await state_of(request), await client_of(request)
    body = json_object(await request.body())
    name = body.get("model")
    if not isinstance(name, str) or not 0 < len(name) <= 200 or not name.isprintable():
        message = "`model` must name a submission, an alias or an arena. GET /v1/models lists them."
        raise ApiError(400, message, param="model", code="invalid_parameter")
    route = await gateway.router.route(name)
    await gateway.work_limit.check(body, (target.id for target in route.shares))
    return Relay(
        gateway,
        route,
        request.scope["path"].removeprefix("/v1/"),
        body,
        caller.key.name if caller.key else "",
    )


@router.get("/models")
async def list_names(gateway: Gateway) -> Json:
    """Every name that answers. Its `kind` is `model`, `alias` or `arena`."""
    snapshot = await gateway.directory.current()
    created = {id: target.created_at for id, target in snapshot.models.items()}
    listed = [_card(name, kind, created.get(name, 0)) for name, kind in names(snapshot).items()]
    return {"object": "list", "data": listed}


@router.get("/models/{name}")
async def get_name(name: str, gateway: Gateway) -> Json:
    route = await gateway.router.route(name)
    created = route.primary.created_at if route.primary and not route.is_alias_or_arena else 0
    return _card(name, route.name.partition(":")[0], created)


def _card(name: str, kind: str, created: float) -> Json:
    return {"id": name, "object": "model", "created": int(created), "owned_by": "modelyard", "kind": kind}

"""OpenAI's and Anthropic's APIs, where `model` is a submission's id, an alias or an arena."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.responses import StreamingResponse

from modelyard.core.errors import NotFoundError
from modelyard.gateway.access import client_of
from modelyard.gateway.dispatch import failure_of, unless_disconnected
from modelyard.gateway.ledger import is_stored_for, owner_mark
from modelyard.gateway.pictures import with_fetched_pictures
from modelyard.gateway.relay import Relay
from modelyard.gateway.routing import names
from modelyard.gateway.state import Gateway, GatewayState, state_of
from modelyard.installation.models import hosted_model
from modelyard.registry.erasure import last_erasure
from modelyard.registry.pictures import LEFT_OUT, restored
from modelyard.serving.api_errors import ApiError
from modelyard.serving.api_requests import json_object
from modelyard.serving.apis import CHAT_API, COMPLETIONS_API, EMBEDDINGS_API, ApiRequest, Json, as_objects
from modelyard.serving.client import Model, ModelError
from modelyard.serving.messages_api import COUNT_TOKENS_API, MESSAGES_API
from modelyard.serving.responses_api import RESPONSES_API, continuing

router = APIRouter(prefix="/v1", tags=["OpenAI"])

_APIS = {
    f"/v1/{api.path}": api
    for api in (CHAT_API, COMPLETIONS_API, RESPONSES_API, MESSAGES_API, EMBEDDINGS_API, COUNT_TOKENS_API)
}
_HELLO = [{"role": "user", "content": "Hello!"}]


def _described_body(**example: object) -> dict[str, Any]:
    """A request body for the OpenAPI page only. Checking it is left to the endpoint, so that the rules exist once."""
    properties = {
        "model": {"type": "string", "description": "A submission's id, an alias or an arena."},
        "stream": {"type": "boolean", "default": False},
    }
    schema = {"type": "object", "required": ["model", next(iter(example))], "properties": properties}
    content = {"schema": schema, "example": {"model": "support", **example}}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


async def _read(gateway: GatewayState, request: Request) -> tuple[str, ApiRequest]:
    """The name of the model that a request asks for, and the request."""
    body = json_object(await request.body())
    name = body.get("model")
    if not isinstance(name, str) or not 0 < len(name) <= 200 or not name.isprintable():
        message = "`model` must name a submission, an alias or an arena. GET /v1/models lists them."
        raise ApiError(400, message, param="model", code="invalid_parameter")
    api, query = _APIS[request.scope["path"]], request.scope["query_string"].decode("latin-1")
    previous = body.get("previous_response_id") if api is RESPONSES_API else None
    if previous and (history := await _chat_up_to(gateway, previous, await _key_name(request))):
        body = continuing(body, history)
    return name, ApiRequest.read(api, body, request.headers, query)


async def _key_name(request: Request) -> str:
    key = (await client_of(request)).key
    return key.name if key else ""


async def _chat_up_to(gateway: GatewayState, id: object, caller: str) -> list[Json]:
    """The chat that ended with a translated response, from memory or from the request log.

    A provider knows only its own responses. Without this, a takeover would break every caller that chains them.
    Only the key that asked for a response may continue it, since a model can be told to repeat the chat.
    """
    if not isinstance(id, str) or not is_stored_for(id, caller):
        return []
    exchange = None
    with suppress(NotFoundError):
        exchange = (await gateway.replies.get(id)).exchange
    # What the gateway remembers from before a `forget` may hold the text that was erased.
    if exchange is None or exchange.at <= await asyncio.to_thread(last_erasure, gateway.yard.database):
        entry = await asyncio.to_thread(gateway.yard.requests.get, id)
        exchange = entry.exchange if entry else None
        if exchange:
            messages = await asyncio.to_thread(
                restored, gateway.yard.database, exchange.request.get("messages")
            )
            exchange = exchange._replace(request=exchange.request | {"messages": messages})
    if exchange is None or LEFT_OUT in str(exchange.request):
        return []
    first = 1 if exchange.request.get("has_instructions") else 0  # as at OpenAI, they hold for one response
    return [*as_objects(exchange.request.get("messages"))[first:], exchange.reply]


@router.post(
    "/chat/completions",
    summary="Continue a chat",
    openapi_extra=_described_body(messages=_HELLO, max_tokens=64),
)
@router.post(
    "/completions",
    summary="Continue a text",
    openapi_extra=_described_body(prompt="Once upon", max_tokens=64),
)
@router.post("/responses", summary="OpenAI's Responses API", openapi_extra=_described_body(input="Hello!"))
@router.post(
    "/messages",
    summary="Anthropic's Messages API",
    openapi_extra=_described_body(messages=_HELLO, max_tokens=64),
)
async def complete(request: Request) -> Response:
    """Any model answers in any of these APIs. The header `x-modelyard-model` names the submission that answered."""
    # These are not injected, since resolving dependencies would take a third of the gateway's time on this route.
    gateway, caller = await state_of(request), await _key_name(request)
    name, asked = await _read(gateway, request)
    route = await gateway.router.route(name)
    await gateway.work_limit.check(asked.body, (target.id for target in route.shares))
    chat = await with_fetched_pictures(asked.chat, gateway.yard.settings.pictures.allowed_hosts)
    return Relay(gateway, route, replace(asked, chat=chat), caller)


@router.get("/responses/{id}", summary="Read a hosted model's response")
@router.get("/responses/{id}/input_items", summary="List a hosted model's response's input")
@router.post("/responses/{id}/cancel", summary="Cancel a hosted model's response")
@router.delete("/responses/{id}", summary="Delete a hosted model's response")
async def follow_up(id: str, request: Request, gateway: Gateway) -> Response:
    """Relayed to the provider that made the response, for the key that asked for it."""
    maker = await gateway.ledger.author([owner_mark(id, await _key_name(request))])
    target = (await gateway.directory.current()).models.get(maker or "")
    if target is None or target.model is None:
        message = f"No hosted model that still serves gave this key the response {id!r:.80}."
        raise ApiError(404, message, code="response_not_found")
    query = request.scope["query_string"].decode("latin-1")
    asked = ApiRequest(RESPONSES_API, {}, {}, None, request.headers, query)
    pieces = target.model.follow_up(request.method, request.scope["path"].removeprefix("/v1/"), asked)
    try:
        opening = await anext(pieces)
    except ModelError as fault:
        raise failure_of({target.id: fault}) from fault

    async def body() -> AsyncIterator[bytes]:
        async with aclosing(pieces):
            async for piece in pieces:
                yield piece.data

    return StreamingResponse(body(), headers=opening.headers)


@router.post("/embeddings", summary="Embed texts", openapi_extra=_described_body(input="Hello!"))
@router.post(
    "/messages/count_tokens",
    summary="Count a request's tokens",
    openapi_extra=_described_body(messages=_HELLO),
)
async def pass_on(request: Request, gateway: Gateway) -> Response:
    """Only a hosted model answers these. They are relayed to its provider, and are neither logged nor judged."""
    name, asked = await _read(gateway, request)
    return await unless_disconnected(request.receive, _relayed(await _hosted_models(gateway, name), asked))


async def _hosted_models(gateway: GatewayState, name: str) -> list[Model]:
    """An embedding model cannot chat, so it cannot be submitted. The settings' own names for it are enough."""
    for entry, api in gateway.yard.settings.external.items():
        if name in (entry, api.model):
            return [hosted_model(gateway.yard, entry)]
    try:
        route = await gateway.router.route(name)
    except ApiError as error:
        message = f"{error} For a provider's model, add an entry under `external` in modelyard.yaml."
        raise ApiError(error.status, message, param=error.param, code=error.code) from None
    return [each.model for each in (route.primary, route.fallback, *route.shares) if each and each.model]


async def _relayed(models: list[Model], request: ApiRequest) -> Response:
    request.body.pop("stream", None)
    for model in models:
        try:
            async with aclosing(model.relay(request)) as pieces:
                async for piece in pieces:
                    return Response(piece.data, headers=piece.headers, media_type="application/json")
        except ModelError as fault:
            raise failure_of({request.body["model"]: fault}) from fault
    assert request.problem is not None
    raise request.problem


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

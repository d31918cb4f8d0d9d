"""The routes of an endpoint without weights. Requests are checked by whatever answers them in the end."""

import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from modelyard.installation.spec import Spec, spec_of
from modelyard.installation.yard import Yard
from modelyard.serving.admission import Admission
from modelyard.serving.api_errors import EXCEPTION_HANDLERS, ApiError
from modelyard.serving.bundle import Bundle
from modelyard.serving.config import GenerationConfig
from modelyard.serving.engines.interface import Capacity
from modelyard.serving.guards import OUTPUT_LIMITS, BodyLimit, KeyGuard, OriginGuard, TokenLimit
from modelyard.serving.metrics import Metrics
from modelyard.serving.responses.adapter import ResponsesAdapter
from modelyard.serving.transport import Events, GenerationRoute, Json
from modelyard.weightless.blend import Blend
from modelyard.weightless.external import External
from modelyard.weightless.forwarding import CHAT, COMPLETIONS, HOPS_HEADER, Call
from modelyard.weightless.function import Function
from modelyard.weightless.models import Models

_MAX_BODY_BYTES = 2 * 2**20

_log = logging.getLogger(__name__)


def create_app(yard: Yard, bundle: Bundle) -> Starlette:
    spec = spec_of(yard.submissions.get(bundle.model))
    answer = _answerer(yard, spec)
    limit = TokenLimit.default(spec.generation, has_weights=False, at_least=bundle.max_request_tokens)
    metrics = Metrics(bundle.model, spec.kind, 0, Admission(Capacity(0, 0), 0))
    card = {"id": bundle.model, "object": "model", "created": int(time.time()), "owned_by": "modelyard"}

    async def signed(events: Events) -> Events:
        async with aclosing(events):
            async for event in events:
                yield event | {"model": bundle.model}

    def generation(route: str, name: str) -> Route:
        async def handle(request: Request, body: Json) -> Json | Events:
            hops = request.headers.get(HOPS_HEADER, "")
            body = limit.apply(with_defaults(body, spec.generation))
            call = Call(route, body, int(hops) if hops.isdecimal() else 0)
            try:
                reply = await answer(call)
            except ApiError as error:
                if error.status >= 500:  # the gateway tells its callers only the status, and to look here
                    _log.warning("%s", error)
                raise
            return reply | {"model": bundle.model} if isinstance(reply, dict) else signed(reply)

        return Route(f"/v1/{route}", GenerationRoute(name, handle, metrics), methods=["POST"])

    async def health(_request: Request) -> Response:
        # Nothing upstream is asked: an API that is down is not cured by restarting this process.
        load = {"idle_seconds": metrics.idle_seconds, "open_requests": metrics.open_requests}
        return JSONResponse({"status": "ok", "model": bundle.model, "attempt": bundle.attempt, **load})

    async def models(_request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    async def exposition(_request: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return Starlette(
        routes=[
            generation(CHAT, "chat"),
            generation(COMPLETIONS, "completions"),
            Route("/v1/models", models),
            Route("/health", health),
            Route("/metrics", exposition),
        ],
        middleware=[
            Middleware(OriginGuard, bundle.allowed_hosts),
            *([Middleware(KeyGuard, bundle.key_sha256, bundle.keyless_until)] if bundle.key_sha256 else []),
            Middleware(BodyLimit, _MAX_BODY_BYTES),
            Middleware(ResponsesAdapter),
        ],
        exception_handlers=EXCEPTION_HANDLERS,
    )


def with_defaults(body: Json, generation: GenerationConfig) -> Json:
    """The request, with what it leaves out taken from those `generation` fields that the spec wrote."""
    defaults = generation.model_dump(exclude_unset=True, exclude_none=True)
    limit, schema = defaults.pop("max_output_tokens", None), defaults.pop("json_schema", None)
    if limit and not any(map(body.get, OUTPUT_LIMITS)):
        defaults["max_tokens"] = limit
    if schema:
        wrapped = {"name": "reply", "schema": schema}
        defaults["response_format"] = {"type": "json_schema", "json_schema": wrapped}
    return body | {name: value for name, value in defaults.items() if body.get(name) is None}


def _answerer(yard: Yard, spec: Spec) -> Callable[[Call], Awaitable[Json | Events]]:
    if spec.external:
        return External(spec.external, yard.settings.external_api(spec.external)).answer
    if spec.blend:
        return Blend(spec.blend, Models(yard)).answer
    name = str(spec.function)
    return Function(name, yard.settings.function(name), yard.home, Models(yard)).answer

"""The routes of an endpoint."""

import re
import time

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from modelyard.serving import kserve_api
from modelyard.serving.api_errors import EXCEPTION_HANDLERS, ApiError
from modelyard.serving.bundle import Bundle
from modelyard.serving.endpoint import Endpoint
from modelyard.serving.guards import BodyLimit, KeyGuard, OriginGuard, TokenLimit
from modelyard.serving.metrics import Metrics
from modelyard.serving.openai_api import OpenAiApi
from modelyard.serving.prompts import Planner
from modelyard.serving.responses.adapter import ResponsesAdapter
from modelyard.serving.transport import Events, GenerationRoute, Handler, Json

_MAX_BODY_BYTES = 2 * 2**20


def create_app(
    bundle: Bundle, planner: Planner, endpoint: Endpoint, metrics: Metrics, *, on_loopback: bool
) -> Starlette:
    openai = OpenAiApi(bundle.model, planner, endpoint)
    card = {"id": bundle.model, "object": "model", "created": int(time.time()), "owned_by": "modelyard"}
    alias = re.sub(r"-v\d+$", "", bundle.model)
    limit = TokenLimit.default(bundle.generation, has_weights=True, at_least=bundle.max_request_tokens)

    def check_name(request: Request) -> None:
        if (name := request.path_params["name"]) not in (bundle.model, alias):
            message = f"This endpoint serves '{bundle.model}', not {name[:100]!r}."
            raise ApiError(404, message, param="model", code="model_not_found")

    async def health(_request: Request) -> Response:
        identity = {
            "model": bundle.model,
            "attempt": bundle.attempt,
            "max_input_tokens": planner.max_input_tokens,
        }
        engine = endpoint.engine.health()
        load = {"idle_seconds": metrics.idle_seconds, "open_requests": metrics.open_requests}
        status, code = ("stalled", 503) if engine.stalled else ("ok", 200)
        return JSONResponse(
            {"status": status, **identity, **load, "silent_seconds": engine.silent_seconds}, code
        )

    async def alive(_request: Request) -> Response:
        return JSONResponse({"status": "alive"})

    async def exposition(_request: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    # OpenAI and KServe share the next two paths, so each answer has the fields of both.
    async def models(_request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card], "models": [bundle.model]})

    async def model(request: Request) -> Response:
        check_name(request)
        return JSONResponse(card | {"name": request.path_params["name"], "ready": True})

    async def predict(request: Request, body: Json) -> Json:
        check_name(request)
        limit.check_instances(body)
        return await kserve_api.predict(body, planner, endpoint)

    def generation(path: str, name: str, handler: Handler) -> Route:
        async def limited(request: Request, body: Json) -> Json | Events:
            return await handler(request, limit.apply(body))

        return Route(path, GenerationRoute(name, limited, metrics), methods=["POST"])

    return Starlette(
        routes=[
            generation("/v1/chat/completions", "chat", openai.chat),
            generation("/v1/completions", "completions", openai.completions),
            generation("/v1/models/{name}:predict", "predict", predict),
            Route("/v1/models/{name}", model),
            Route("/v1/models", models),
            Route("/health", health),
            Route("/metrics", exposition),
            Route("/", alive),
        ],
        middleware=[
            Middleware(OriginGuard, bundle.allowed_hosts, any_host=not on_loopback),
            *([Middleware(KeyGuard, bundle.key_sha256, bundle.keyless_until)] if bundle.key_sha256 else []),
            Middleware(BodyLimit, _MAX_BODY_BYTES),
            Middleware(ResponsesAdapter),
        ],
        exception_handlers=EXCEPTION_HANDLERS,
    )

"""The web page, the routes that only it uses, the health check and the metrics."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fastapi import APIRouter
from fastapi.responses import FileResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Field

from modelyard.core.processes import service_address
from modelyard.gateway.access import Caller
from modelyard.gateway.bodies import Body
from modelyard.gateway.markdown import MAX_CHARACTERS, parse_markdown
from modelyard.gateway.state import Gateway
from modelyard.installation.addresses import is_local
from modelyard.serving.api_errors import ApiError
from modelyard.serving.apis import Json

STATIC_FOLDER = Path(__file__).parents[1] / "static"
_SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# One thread, so that however many replies wait to be formatted, they take little from the chats.
_formatter = ThreadPoolExecutor(1, "markdown")

router = APIRouter()


class Markdown(Body):
    text: str = Field(max_length=MAX_CHARACTERS)


@router.get("/", include_in_schema=False)
async def page() -> FileResponse:
    return FileResponse(STATIC_FOLDER / "index.html")


@router.get("/api/v1/session", include_in_schema=False)
async def session(gateway: Gateway, caller: Caller) -> Json:
    """What the page may show to this caller."""
    has_keys = bool((await gateway.directory.current()).keys)
    dagster = await asyncio.to_thread(service_address, gateway.yard.home, "ui") if caller.is_admin else None
    return {"admin": caller.is_admin, "has_keys": has_keys, "dagster": dagster}


@router.post("/api/v1/markdown", include_in_schema=False)
async def format_reply(body: Markdown) -> JSONResponse:
    return JSONResponse(await asyncio.wrap_future(_formatter.submit(parse_markdown, body.text)))


@router.get("/api/v1/base-models", include_in_schema=False)
def list_base_models(gateway: Gateway) -> list[str]:
    """The base models that the form suggests: those used here, newest first, and one that suits any laptop."""
    used = (each.document["base_model"] for each in reversed(gateway.yard.submissions.find()))
    return [name for name in dict.fromkeys([*used, _SMALL_MODEL]) if name and not is_local(name)]


@router.get("/health", tags=["Health"], openapi_extra={"security": []})
async def health(gateway: Gateway) -> Json:
    """The gateway's health. This needs no key, and answers 503 while the registry cannot be read.

    While the registry cannot be written, the status is `degraded`. The answer is still 200, since chats go on.
    """
    await gateway.directory.current()
    if not gateway.directory.healthy:
        raise ApiError(503, "The registry cannot be read. The gateway's log has the details.")
    return gateway.ledger.health()


@router.get("/metrics", tags=["Health"], response_class=Response)
def metrics(gateway: Gateway) -> Response:
    """This gateway's requests, tokens and latencies since it started, for Prometheus."""
    return Response(generate_latest(gateway.ledger.metrics.registry), media_type=CONTENT_TYPE_LATEST)

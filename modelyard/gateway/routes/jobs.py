"""Training jobs. A job is a submission, seen while it is built; creating one only records the request."""

import json
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request

from modelyard.gateway.access import Caller
from modelyard.gateway.bodies import ActionRequest
from modelyard.gateway.job_requests import JobRequest, create_jobs
from modelyard.gateway.routes import models
from modelyard.gateway.state import Gateway
from modelyard.registry.records import LogLine
from modelyard.serving.client import Json

router = APIRouter(prefix="/api/v1/training/jobs", tags=["Training jobs"])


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


@router.post("", status_code=202, openapi_extra={"requestBody": {"required": True, "content": _BODIES}})
async def create_job(
    request: Request, gateway: Gateway, caller: Caller, idempotency_key: _IdempotencyKey = None
) -> Json:
    """Submit a spec, which may also be the whole body. Answers with the first job's status, and all `ids`."""
    is_json = "json" in request.headers.get("content-type", "")
    request_key = f"{caller.actor}:{idempotency_key}" if idempotency_key else None
    return await gateway.readers.run(create_jobs, await request.body(), is_json, caller.actor, request_key)


router.get("", name="list_jobs")(models.list_models)
router.get("/{id}", name="get_job")(models.get_model)


@router.get("/{id}/logs")
def get_logs(id: str, gateway: Gateway, after: Annotated[int, Query(ge=0, lt=2**31)] = 0) -> list[LogLine]:
    """A job's log. To follow it, give the `id` of the last line seen as `after`."""
    return gateway.yard.journal.lines(gateway.yard.submissions.get(id).id, after)


@router.post("/{id}/cancel")
def cancel_job(id: str, gateway: Gateway, caller: Caller, body: ActionRequest | None = None) -> Json:
    return models.act(id, "cancel", gateway, caller, body)

"""OpenAI's files and fine-tuning jobs: another view of uploads and submissions."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, UploadFile
from pydantic_core import to_json

from modelyard.control import actions
from modelyard.core.errors import NotFoundError
from modelyard.gateway.access import Caller
from modelyard.gateway.fine_tuning import FILE_PREFIX, JOB_PREFIX, FineTuningRequest, as_job, job_events
from modelyard.gateway.job_requests import create_jobs
from modelyard.gateway.routes.datasets import Dataset, list_datasets, upload_dataset
from modelyard.gateway.state import Gateway
from modelyard.serving.client import Json

router = APIRouter(prefix="/v1", tags=["OpenAI fine-tuning"])
_Limit = Annotated[int, Query(ge=1, le=10_000)]


@router.post("/files")
async def upload_file(file: UploadFile, gateway: Gateway, caller: Caller) -> Json:
    return _as_file(await upload_dataset(file, gateway, caller))


@router.get("/files")
def list_files(gateway: Gateway, after: str | None = None, limit: _Limit = 10_000) -> Json:
    return _page([_as_file(each) for each in reversed(list_datasets(gateway))], after, limit)


@router.get("/files/{id}")
def get_file(id: str, gateway: Gateway) -> Json:
    for each in list_datasets(gateway):
        if FILE_PREFIX + each.id == id:
            return _as_file(each)
    raise NotFoundError(f"There is no file {id!r:.80}. GET /v1/files lists them.")


@router.post("/fine_tuning/jobs")
async def create_fine_tuning_job(body: FineTuningRequest, gateway: Gateway, caller: Caller) -> Json:
    earlier = await asyncio.to_thread(gateway.yard.submissions.find, id=body.model)
    spec = to_json(body.spec(next(iter(earlier), None)))
    created = await gateway.readers.run(create_jobs, spec, True, caller.actor, None)
    return await asyncio.to_thread(get_fine_tuning_job, created["id"], gateway)


@router.get("/fine_tuning/jobs")
def list_fine_tuning_jobs(gateway: Gateway, after: str | None = None, limit: _Limit = 20) -> Json:
    trained = (each for each in reversed(gateway.yard.submissions.find()) if each.document.get("dataset"))
    return _page([as_job(gateway.yard, each) for each in trained], after, limit)


@router.get("/fine_tuning/jobs/{id}")
def get_fine_tuning_job(id: str, gateway: Gateway) -> Json:
    return as_job(gateway.yard, gateway.yard.submissions.get(id.removeprefix(JOB_PREFIX)))


@router.get("/fine_tuning/jobs/{id}/events")
def list_fine_tuning_events(id: str, gateway: Gateway, after: str | None = None, limit: _Limit = 20) -> Json:
    submission = gateway.yard.submissions.get(id.removeprefix(JOB_PREFIX))
    return _page(job_events(gateway.yard, submission.id), after, limit)


@router.post("/fine_tuning/jobs/{id}/cancel")
def cancel_fine_tuning_job(id: str, gateway: Gateway, caller: Caller) -> Json:
    return as_job(gateway.yard, actions.cancel(gateway.yard, id.removeprefix(JOB_PREFIX), caller.actor))


def _as_file(upload: Dataset) -> Json:
    return {
        "id": FILE_PREFIX + upload.id,
        "object": "file",
        "bytes": upload.size_bytes,
        "created_at": int(upload.at),
        "filename": upload.filename,
        "purpose": "fine-tune",
        "status": "processed",
    }


def _page(items: list[Json], after: str | None, limit: int) -> Json:
    start = next((place + 1 for place, item in enumerate(items) if item["id"] == after), 0)
    return {"object": "list", "data": items[start : start + limit], "has_more": start + limit < len(items)}

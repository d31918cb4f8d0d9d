"""OpenAI's files and fine-tuning jobs, as another view of uploads and submissions."""

import asyncio
import re
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, UploadFile
from fastapi.responses import FileResponse
from pydantic import ConfigDict, Field
from pydantic_core import to_json

from modelyard.control import actions
from modelyard.control.uploads import delete_upload, uploaded_files
from modelyard.core.errors import InputError, NotFoundError
from modelyard.gateway.access import Caller
from modelyard.gateway.bodies import Body, create_jobs
from modelyard.gateway.routes.datasets import Dataset, list_datasets, upload_dataset
from modelyard.gateway.state import Gateway
from modelyard.installation.addresses import UPLOAD
from modelyard.installation.spec import weights_spec_of
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status, Submission
from modelyard.serving.apis import Json

_JOB_PREFIX, _FILE_PREFIX = "ftjob-", "file-"
_Auto = Literal["auto"]
_USUAL_RATES = {"supervised": 2e-4, "dpo": 2e-5}
_STATUSES = {Status.FAILED: "failed", Status.CANCELLED: "cancelled", Status.PENDING: "running"}
router = APIRouter(prefix="/v1", tags=["OpenAI fine-tuning"])
_Limit = Annotated[int, Query(ge=1, le=10_000)]


class Hyperparameters(Body):
    n_epochs: float | _Auto = "auto"
    batch_size: int | _Auto = "auto"
    learning_rate_multiplier: float | _Auto = "auto"
    """Multiplies a rate of 2e-4, or for DPO 2e-5."""
    beta: float | _Auto = "auto"


class Tuning(Body):
    hyperparameters: Hyperparameters = Field(default_factory=Hyperparameters)


class Method(Body):
    type: Literal["supervised", "dpo"] = "supervised"
    supervised: Tuning | None = None
    dpo: Tuning | None = None


class FineTuningRequest(Body):
    model_config = ConfigDict(protected_namespaces=())

    model: str = Field(max_length=4096)
    """A base model, or an earlier `fine_tuned_model` to train further."""
    training_file: str = Field(max_length=200)
    validation_file: str | None = Field(default=None, max_length=200)
    """Becomes the spec's `evaluation.prompts`."""
    suffix: str | None = Field(default=None, max_length=64)
    """The spec's name."""
    method: Method = Field(default_factory=Method)
    hyperparameters: Hyperparameters | None = None
    seed: int | None = None
    metadata: dict[str, str] | None = None
    """Becomes the spec's `tags`, as `KEY:VALUE`."""

    def spec(self, parent: Submission | None) -> dict[str, Any]:
        tuning: Tuning | None = getattr(self.method, self.method.type)
        chosen = tuning.hyperparameters if tuning else self.hyperparameters or Hyperparameters()
        given = {name: value for name, value in chosen.model_dump().items() if value != "auto"}
        multiplier = given.get("learning_rate_multiplier")
        training = {
            "method": "dpo" if self.method.type == "dpo" else "sft",
            "epochs": given.get("n_epochs"),
            "batch_size": given.get("batch_size"),
            "beta": given.get("beta"),
            "learning_rate": multiplier and multiplier * _USUAL_RATES[self.method.type],
            "seed": self.seed,
            "continue_from": parent and parent.id,
        }
        name = self.suffix or (parent.name if parent else "fine-tune")
        return {
            "name": re.sub(r"[^A-Za-z0-9._-]+", "-", name),
            **({"from": parent.id} if parent else {"base_model": self.model}),
            "dataset": _address(self.training_file),
            "training": {name: value for name, value in training.items() if value is not None},
            "evaluation": self.validation_file and {"prompts": _address(self.validation_file)},
            "tags": [f"{key}:{value}" for key, value in (self.metadata or {}).items()],
        }


def _as_job(yard: Yard, submission: Submission) -> dict[str, Any]:
    spec, is_waiting = weights_spec_of(submission).model_dump(), submission.status is Status.PENDING
    training = spec["training"]
    status = (
        "queued" if is_waiting and not submission.run_id else _STATUSES.get(submission.status, "succeeded")
    )
    method = "dpo" if training["method"] == "dpo" else "supervised"
    hyperparameters = {"n_epochs": training["epochs"] or "auto", "batch_size": training["batch_size"]}
    error = {"code": "training_failed", "message": submission.reason, "param": None}
    return {
        "id": _JOB_PREFIX + submission.id,
        "object": "fine_tuning.job",
        "organization_id": yard.id,
        "created_at": int(submission.created_at),
        "finished_at": None if is_waiting else int(submission.changed_at),
        "status": status,
        "error": error if status == "failed" else None,
        "model": training["continue_from"] or spec["base_model"],
        "fine_tuned_model": submission.id if status == "succeeded" else None,
        "training_file": _file_id(spec["dataset"]),
        "validation_file": _file_id((spec["evaluation"] or {}).get("prompts")),
        "hyperparameters": hyperparameters,
        "method": {"type": method, method: {"hyperparameters": hyperparameters}},
        "metadata": dict(tag.split(":", 1) for tag in spec["tags"] if ":" in tag),
        "seed": training["seed"],
        "result_files": [],
        "trained_tokens": None,
    }


def _job_events(yard: Yard, id: str) -> list[dict[str, Any]]:
    """The submission's log and changes of status, newest first."""
    entries = [
        *(
            (line.at, f"log-{line.id}", line.level, f"{line.stage}: {line.message}")
            for line in yard.journal.lines(id)
        ),
        *(
            (step.at, f"status-{step.id}", "info", f"{step.status}: {step.reason}")
            for step in yard.submissions.history(id)
        ),
    ]
    return [
        {
            "id": f"ftevent-{name}",
            "object": "fine_tuning.job.event",
            "created_at": int(at),
            "level": {"warning": "warn", "error": "error"}.get(level, "info"),
            "message": message,
            "type": "message",
        }
        for at, name, level, message in sorted(entries, reverse=True)
    ]


def _address(file_id: str) -> str:
    return UPLOAD + file_id.removeprefix(_FILE_PREFIX)


def _file_id(address: object) -> str | None:
    return str(address).replace(UPLOAD, _FILE_PREFIX) if address else None


@router.post("/files")
async def upload_file(file: UploadFile, gateway: Gateway, caller: Caller) -> Json:
    return _as_file(await upload_dataset(file, gateway, caller))


@router.get("/files")
def list_files(gateway: Gateway, after: str | None = None, limit: _Limit = 10_000) -> Json:
    return _page([_as_file(each) for each in reversed(list_datasets(gateway))], after, limit)


@router.get("/files/{id}")
def get_file(id: str, gateway: Gateway) -> Json:
    for each in list_datasets(gateway):
        if _FILE_PREFIX + each.id == id:
            return _as_file(each)
    raise NotFoundError(f"There is no file {id!r:.80}. GET /v1/files lists them.")


@router.get("/files/{id}/content")
def get_file_content(id: str, gateway: Gateway) -> FileResponse:
    """The file as it was uploaded, without any rows that `forget` has erased since."""
    get_file(id, gateway)
    (name, path), *others = uploaded_files(gateway.yard, _address(id)).items()
    if others:
        raise InputError(f"{id} is a model's folder, which has no single content.")
    return FileResponse(path, filename=name, media_type="application/octet-stream")


@router.delete("/files/{id}")
def delete_file(id: str, gateway: Gateway) -> Json:
    """Delete an upload. A job that was created from it keeps its copy."""
    get_file(id, gateway)
    delete_upload(gateway.yard, _address(id))
    return {"id": id, "object": "file", "deleted": True}


@router.post("/fine_tuning/jobs")
async def create_fine_tuning_job(body: FineTuningRequest, gateway: Gateway, caller: Caller) -> Json:
    earlier = await asyncio.to_thread(gateway.yard.submissions.find, id=body.model)
    spec = to_json(body.spec(next(iter(earlier), None)))
    created = await gateway.readers.run(create_jobs, spec, True, caller.actor, None)
    return await asyncio.to_thread(get_fine_tuning_job, created["id"], gateway)


@router.get("/fine_tuning/jobs")
def list_fine_tuning_jobs(gateway: Gateway, after: str | None = None, limit: _Limit = 20) -> Json:
    trained = (each for each in reversed(gateway.yard.submissions.find()) if each.document.get("dataset"))
    return _page([_as_job(gateway.yard, each) for each in trained], after, limit)


@router.get("/fine_tuning/jobs/{id}")
def get_fine_tuning_job(id: str, gateway: Gateway) -> Json:
    return _as_job(gateway.yard, gateway.yard.submissions.get(id.removeprefix(_JOB_PREFIX)))


@router.get("/fine_tuning/jobs/{id}/events")
def list_fine_tuning_events(id: str, gateway: Gateway, after: str | None = None, limit: _Limit = 20) -> Json:
    submission = gateway.yard.submissions.get(id.removeprefix(_JOB_PREFIX))
    return _page(_job_events(gateway.yard, submission.id), after, limit)


@router.post("/fine_tuning/jobs/{id}/cancel")
def cancel_fine_tuning_job(id: str, gateway: Gateway, caller: Caller) -> Json:
    return _as_job(gateway.yard, actions.cancel(gateway.yard, id.removeprefix(_JOB_PREFIX), caller.actor))


def _as_file(upload: Dataset) -> Json:
    return {
        "id": _FILE_PREFIX + upload.id,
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

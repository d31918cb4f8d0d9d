"""Uploads of datasets and models, which a spec sent over HTTP names in place of local files."""

import re
import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

from fastapi import APIRouter, UploadFile
from starlette.concurrency import run_in_threadpool

from modelyard.control.uploads import add_model_upload, add_upload, check_upload, list_uploads, upload_columns
from modelyard.core.errors import InputError
from modelyard.datasets.config import Columns, DatasetConfig
from modelyard.gateway.access import Caller
from modelyard.gateway.bodies import Body
from modelyard.gateway.state import Gateway
from modelyard.installation.addresses import UPLOAD
from modelyard.registry.records import Upload
from modelyard.serving.apis import Json

router = APIRouter(prefix="/api/v1/datasets", tags=["Datasets"])


class Dataset(Body):
    id: str
    address: str
    """What a spec gives as its `dataset`."""
    filename: str
    size_bytes: int
    layout: str
    rows: int
    actor: str
    at: float


class CheckRequest(Body):
    columns: Columns


@router.post("", status_code=201)
async def upload_dataset(
    file: UploadFile, gateway: Gateway, caller: Caller, pictures: UploadFile | None = None
) -> Dataset:
    """Upload a table in any supported format. `layout` is empty unless it can be trained on as it is.

    If its rows name pictures by their paths, send a zip file that has them at those paths as `pictures`.
    """
    with tempfile.TemporaryDirectory() as folder:  # an upload's own temporary file has no path
        rows = await _saved(file, Path(folder, "rows"))
        archive = await _saved(pictures, Path(folder, "pictures")) if pictures else None
        return _dataset(
            await gateway.readers.run(add_upload, rows, file.filename or "", caller.actor, archive)
        )


@router.post("/models", status_code=201)
async def upload_model(files: list[UploadFile], gateway: Gateway, caller: Caller) -> Dataset:
    """Upload the files of a model or an adapter, each named by its path within the folder."""
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            if not re.fullmatch(r"(\w[\w .+-]{0,100}/)?\w[\w .+-]{0,200}", file.filename or "", re.ASCII):
                raise InputError(f"{file.filename!r:.80} is not a valid name for a model's file.")
            (path := Path(folder, str(file.filename))).parent.mkdir(exist_ok=True)
            await _saved(file, path)
        return _dataset(
            await gateway.readers.run(add_model_upload, Path(folder), "a model's folder", caller.actor)
        )


@router.get("/{id}/check")
async def check_dataset(id: str, gateway: Gateway) -> Json:
    """What `modelyard dataset check --json` prints, with a `preview` of the first rows, and `preview_pictures`."""
    return await gateway.readers.run(check_upload, UPLOAD + id, DatasetConfig())


@router.post("/{id}/check")
async def check_with_columns(id: str, request: CheckRequest, gateway: Gateway) -> Json:
    """The same check, for a file whose `columns` do not have the usual names."""
    return await gateway.readers.run(check_upload, UPLOAD + id, DatasetConfig(columns=request.columns))


@router.get("/{id}/columns")
async def dataset_columns(id: str, gateway: Gateway) -> dict[str, list[str]]:
    """An upload's columns, each with the start of its first few values."""
    return await gateway.readers.run(upload_columns, UPLOAD + id)


@router.get("")
def list_datasets(gateway: Gateway) -> list[Dataset]:
    return [_dataset(upload) for upload in list_uploads(gateway.yard)]


async def _saved(file: UploadFile, path: Path) -> Path:
    with path.open("wb") as copy:
        await run_in_threadpool(shutil.copyfileobj, file.file, copy)
    return path


def _dataset(upload: Upload) -> Dataset:
    return Dataset(address=upload.address, **asdict(upload))

"""Datasets and models that arrive over the REST API."""

import time
from itertools import islice
from pathlib import Path
from typing import Any

from modelyard.chat.classifier import DEFAULT_ENCODER
from modelyard.chat.pictures import data_url
from modelyard.control.cleanup import delete_if_unheld
from modelyard.core.errors import InputError, NotFoundError
from modelyard.datasets.config import DatasetConfig
from modelyard.datasets.picture_files import unzip, without_pictures
from modelyard.datasets.pictures import PictureLoader
from modelyard.datasets.previews import preview
from modelyard.datasets.reading import DatasetReader, check, check_files, first_rows
from modelyard.datasets.records import GUESS, read_records
from modelyard.datasets.values import is_blank
from modelyard.installation.addresses import UPLOAD
from modelyard.installation.endpoints import verified_folder
from modelyard.installation.snapshots import Scratch, model_files_at, scratch_space, snapshot
from modelyard.installation.yard import Yard
from modelyard.registry.holds import Uploads
from modelyard.registry.records import Upload
from modelyard.store.manifest import files_in

_KEY_PREFIX = "files-"
_COLUMNS_SHOWN = 100


def add_upload(yard: Yard, file: Path, filename: str, actor: str, pictures: Path | None = None) -> Upload:
    """Store a file, once for each name and content. The upload's layout is "" if it could not be detected.

    `pictures` is a zip file of the pictures that its rows name by their paths.
    """
    name = filename.replace("\\", "/").rpartition("/")[2]
    if name.startswith(".") or not name.isprintable() or not 0 < len(name.encode()) <= 200:
        raise InputError(f"{filename[:80]!r} is not a valid file name. Send one such as 'chats.jsonl'.")
    with scratch_space(yard) as scratch:
        files = unzip(pictures, scratch.folder) if pictures else {}
        if (named := scratch.folder / name).exists():
            raise InputError(f"{name!r} is not a valid name beside pictures. Send one such as 'chats.jsonl'.")
        named.symlink_to(file.resolve())
        layout, rows = _layout_and_rows(
            named, PictureLoader(yard.settings.pictures.allowed_hosts, quick=True)
        )
        return _store_upload(yard, scratch, {name: named} | files, name, layout, rows, actor)


def add_model_upload(yard: Yard, folder: Path, name: str, actor: str) -> Upload:
    """Store those files of a model's or an adapter's folder that the settings trust."""
    with scratch_space(yard) as scratch:
        return _store_upload(yard, scratch, model_files_at(yard, folder), name, "model", 0, actor)


def uploaded_files(yard: Yard, address: str) -> dict[str, Path]:
    return without_pictures(files_in(verified_folder(yard, upload_key(yard, address))))


def check_upload(yard: Yard, address: str, config: DatasetConfig) -> dict[str, Any]:
    """What `dataset check` says of an upload, with a `preview` of its first rows, and the `encoder` that would suit."""
    files, loader = uploaded_files(yard, address), PictureLoader(yard.settings.pictures.allowed_hosts)
    first, report = first_rows(files, config, loader), check_files(files, config, loader=loader)
    return report.model_dump() | {
        "preview": [preview(row) for row, _ in first],
        "preview_pictures": [list(map(data_url, pictures)) for _, pictures in first],
        "encoder": DEFAULT_ENCODER if report.labels else None,
    }


def upload_columns(yard: Yard, address: str) -> dict[str, list[str]]:
    """An upload's columns, each with the start of its first few values, for someone to say which holds what."""
    reader = DatasetReader(uploaded_files(yard, address), DatasetConfig(encoding=None))
    records = [each.value for each in islice(reader.raw_records(), 20) if not each.fault]
    names = list(dict.fromkeys(name for record in records for name in record))[:_COLUMNS_SHOWN]
    return {
        name: [str(each[name])[:80] for each in records if not is_blank(each.get(name))][:3] for name in names
    }


def _store_upload(
    yard: Yard, scratch: Scratch, files: dict[str, Path], name: str, layout: str, rows: int, actor: str
) -> Upload:
    manifest = snapshot(yard, scratch, files)
    upload = Upload(
        manifest.key.removeprefix(_KEY_PREFIX), name, manifest.size_bytes, layout, rows, actor, time.time()
    )
    yard.holds.add(manifest.key, upload.address)
    for key, holders in yard.holds.all().items():
        if upload.address in holders and key != manifest.key:  # the copy that `forget` left in its place
            yard.holds.drop(upload.address, key)
    Uploads(yard.database).add(upload)
    return upload


def delete_upload(yard: Yard, address: str) -> None:
    """Remove an upload. Its files are deleted too, unless a submission reads them."""
    key = upload_key(yard, address)
    Uploads(yard.database).delete(address.removeprefix(UPLOAD))
    yard.holds.drop(address)
    delete_if_unheld(yard, key)


def list_uploads(yard: Yard) -> list[Upload]:
    return Uploads(yard.database).all()


def upload_key(yard: Yard, address: str) -> str:
    if all(upload.address != address for upload in list_uploads(yard)):
        raise NotFoundError(f"There is no upload {address}. GET /api/v1/datasets lists them.")
    # The address comes from the key of what was uploaded, but `forget` may have replaced that with fewer rows.
    return next(key for key, holders in yard.holds.all().items() if address in holders)


def _layout_and_rows(path: Path, loader: PictureLoader) -> tuple[str, int]:
    """Detect a file's layout and count its rows.

    Any readable table is accepted, since it may be a prompt set, or may need `columns` in the spec.
    """
    try:
        try:
            report = check(path, DatasetConfig(), loader=loader)
        except InputError:
            return "", sum(1 for _ in read_records(path, encoding=GUESS))
        if report.bad_rows == report.rows:
            return "", sum(1 for _ in read_records(path, encoding=GUESS))
    except InputError as error:
        raise InputError(str(error).replace(str(path), path.name)) from None
    return report.layout, report.rows

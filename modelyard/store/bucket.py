"""Reads and writes the objects under one prefix of an S3 bucket.

Files are transferred in parallel, and every failure becomes an error that says how to fix it.
"""

import hashlib
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config
from s3transfer.exceptions import RetriesExceededError
from s3transfer.manager import TransferConfig, TransferManager

from modelyard.core.errors import DamagedError, ModelyardError, TransientError
from modelyard.core.redaction import describe
from modelyard.core.s3_client import GIVEN_S3_CLIENT
from modelyard.store.config import StoreSettings
from modelyard.store.credentials import KEYS_FIX, credentials_fault

Advance = Callable[[int], None]
"""A progress callback, given the bytes moved so far. It may raise to stop the transfers."""
PART_BYTES = 16 * 2**20

_ADDRESS_FIX = "Check store.url, store.endpoint_url and store.region in the settings."
_CHECKSUM_FIX = "If the server lacks Amazon's checksums, set AWS_REQUEST_CHECKSUM_CALCULATION=when_required."
_ABSENT = {"NoSuchKey", "NoSuchBucket", "NoSuchUpload", "404"}
_LOST_RACE = {"PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"}
_TRANSIENT = {"BadDigest", "IncompleteBody", "NoSuchUpload", "RequestTimeout", "SlowDown"}
_WRITES = {"PutObject", "CreateMultipartUpload", "UploadPart"}
_UNKNOWN_CHECKSUM = {
    "SignatureDoesNotMatch",
    "XAmzContentSHA256Mismatch",
    "InvalidArgument",
    "NotImplemented",
}
_DELETES_PER_REQUEST = 1000


class _Batch:
    """A set of parallel transfers.

    Their threads call `on_progress` and `on_done`, and `wait` reports the progress on the calling thread.
    """

    def __init__(self, manager: TransferManager, advance: Advance) -> None:
        self._manager = manager
        self._advance = advance
        self._unfinished = 0
        self._finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._moved = 0
        self._lock = threading.Lock()

    def upload(self, path: Path, bucket: str, key: str) -> None:
        self._manager.upload(str(path), bucket, key, subscribers=[self])
        self._unfinished += 1

    def download(self, bucket: str, key: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._manager.download(bucket, key, str(path), subscribers=[self])
        self._unfinished += 1

    def wait(self) -> None:
        """Wait for every transfer, and raise the first failure at once."""
        while self._unfinished:
            with suppress(queue.Empty):
                self._finished.get(timeout=0.2).result()
                self._unfinished -= 1
            self._advance(self._moved)

    def on_progress(self, bytes_transferred: int, **_: object) -> None:
        with self._lock:
            self._moved += bytes_transferred

    def on_done(self, future: Any, **_: object) -> None:
        self._finished.put(future)


@contextmanager
def _transfers(client: Any, connections: int, advance: Advance) -> Iterator[_Batch]:
    """Open a batch. An error in the block cancels its transfers, and aborts their multipart uploads."""
    config = TransferConfig(
        multipart_threshold=PART_BYTES,
        multipart_chunksize=PART_BYTES,
        max_request_concurrency=connections,
        max_submission_concurrency=connections,
        io_chunksize=2**20,
        max_io_queue_size=64,
    )
    with TransferManager(client, config) as manager:
        yield _Batch(manager, advance)


@dataclass(frozen=True)
class _ListedObject:
    size: int
    etag: str


class Bucket:
    """The objects under one prefix, by name. A missing bucket reads as empty, and `put` or `swap` creates it."""

    def __init__(self, settings: StoreSettings, area: str) -> None:
        self._settings = settings
        self._name = settings.bucket
        self._prefix = settings.prefix(area)
        self._given_client = GIVEN_S3_CLIENT.get()

    def address(self, name: str) -> str:
        return f"s3://{self._name}/{self._prefix}{name}"

    def get(self, name: str) -> tuple[bytes, str] | None:
        """A small object's content and ETag."""
        with self._translating_errors(), _ignoring(_ABSENT):
            response = self._client.get_object(**self._object(name))
            with closing(response["Body"]) as body:
                return body.read(), response["ETag"]
        return None

    def sha256(self, name: str) -> str | None:
        """Download an object and return its SHA-256, or None if it is missing or damaged."""
        with self._translating_errors(), _ignoring(_ABSENT), suppress(exceptions.FlexibleChecksumError):
            digest = hashlib.sha256()
            with closing(self._client.get_object(**self._object(name))["Body"]) as body:
                for chunk in body.iter_chunks(2**20):
                    digest.update(chunk)
            return digest.hexdigest()
        return None

    def put(self, name: str, content: bytes) -> None:
        with self._translating_errors():
            self._put(name, content)

    def swap(self, name: str, content: bytes, etag: str | None) -> bool:
        """Write only if the object still has this ETag, or with None, if there is no such object."""
        condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
        with self._translating_errors(), _ignoring(_LOST_RACE):
            self._put(name, content, **condition)
            return True
        return False

    def upload(self, files: Mapping[str, Path], advance: Advance) -> None:
        with (
            self._translating_errors(),
            _transfers(self._client, self._settings.connections, advance) as batch,
        ):
            for name, path in files.items():
                batch.upload(path, self._name, self._prefix + name)
            batch.wait()

    def download(self, files: Mapping[str, Path], advance: Advance) -> None:
        with (
            self._translating_errors(),
            _transfers(self._client, self._settings.connections, advance) as batch,
        ):
            for name, path in files.items():
                batch.download(self._name, self._prefix + name, path)
            batch.wait()

    def objects(self, folder: str) -> dict[str, _ListedObject]:
        """List the objects under `folder/`, by their names there."""
        prefix = self._folder(folder)
        return {
            entry["Key"].removeprefix(prefix): _ListedObject(entry["Size"], entry["ETag"])
            for page in self._pages("list_objects_v2", Prefix=prefix)
            for entry in page.get("Contents", [])
        }

    def folders(self) -> list[str]:
        return [
            entry["Prefix"].removeprefix(self._prefix).removesuffix("/")
            for page in self._pages("list_objects_v2", Prefix=self._prefix, Delimiter="/")
            for entry in page.get("CommonPrefixes", [])
        ]

    def delete(self, names: Sequence[str]) -> None:
        with self._translating_errors(), _ignoring(_ABSENT):
            for start in range(0, len(names), _DELETES_PER_REQUEST):
                keys = [{"Key": self._prefix + name} for name in names[start : start + _DELETES_PER_REQUEST]]
                answer = self._client.delete_objects(
                    Bucket=self._name, Delete={"Objects": keys, "Quiet": True}
                )
                for refusal in answer.get("Errors", []):  # these come with a status of 200
                    raise exceptions.ClientError({"Error": refusal}, "DeleteObjects")

    def abort_uploads(self, folder: str) -> None:
        """Abort unfinished multipart uploads. They appear in no listing of objects, but their storage is billed."""
        for page in self._pages("list_multipart_uploads", Prefix=self._folder(folder)):
            for upload in page.get("Uploads", []):
                with self._translating_errors(), _ignoring(_ABSENT):
                    self._client.abort_multipart_upload(
                        Bucket=self._name, Key=upload["Key"], UploadId=upload["UploadId"]
                    )

    def _object(self, name: str) -> dict[str, str]:
        return {"Bucket": self._name, "Key": self._prefix + name}

    def _folder(self, name: str) -> str:
        return f"{self._prefix}{name}/"  # without the slash, `v1` would also match `v10`

    def _pages(self, operation: str, **arguments: str) -> list[dict[str, Any]]:
        with self._translating_errors(), _ignoring(_ABSENT):
            return list(self._client.get_paginator(operation).paginate(Bucket=self._name, **arguments))
        return []

    def _put(self, name: str, content: bytes, **condition: str) -> None:
        with _ignoring({"NoSuchBucket"}):
            self._client.put_object(**self._object(name), Body=content, **condition)
            return
        self._create()
        self._client.put_object(**self._object(name), Body=content, **condition)

    def _create(self) -> None:
        region = self._client.meta.region_name
        # S3 rejects a location constraint for its default region.
        is_default = region in (None, "us-east-1", "aws-global")
        placement = {} if is_default else {"CreateBucketConfiguration": {"LocationConstraint": region}}
        with _ignoring({"BucketAlreadyOwnedByYou", "OperationAborted"}):  # another writer was first
            self._client.create_bucket(Bucket=self._name, **placement)

    @cached_property
    def _client(self) -> Any:
        config = Config(
            connect_timeout=10,
            read_timeout=60,
            retries={"mode": "standard"},
            # The server checks each part's CRC, and readers check our SHA-256. Signing the body, as boto3 does
            # over plain HTTP, would make both ends hash everything once more.
            s3={"payload_signing_enabled": False},
            max_pool_connections=self._settings.connections + 2,
        )
        return self._given_client or boto3.Session().client(
            "s3", endpoint_url=self._settings.endpoint_url, region_name=self._settings.region, config=config
        )

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.ClientError, exceptions.BotoCoreError, RetriesExceededError) as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> ModelyardError:
        if fault := credentials_fault(error, self._subject):
            return ModelyardError(fault)
        if isinstance(error, exceptions.ClientError):
            return self._refusal(error)
        if isinstance(error, exceptions.SSLError):
            return ModelyardError(
                f"The connection to {self._subject} could not be secured ({describe(error)}). "
                "Check http or https in store.endpoint_url, and AWS_CA_BUNDLE."
            )
        return TransientError(
            f"Lost or could not reach {self._subject} ({describe(error)}). Check that the server runs, "
            "and store.endpoint_url in the settings. Then try again."
        )

    def _refusal(self, error: exceptions.ClientError) -> ModelyardError:
        code = error.response["Error"].get("Code")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        what = f"{error.operation_name} failed in {self._subject} ({code}: {error.response['Error'].get('Message')})."
        if error.operation_name in _WRITES and code in _UNKNOWN_CHECKSUM:
            return ModelyardError(f"{what} {_CHECKSUM_FIX} It must also support conditional writes.")
        if code == "400":  # a response to HEAD gives no cause, but GET has already worked at this address
            return ModelyardError(f"{what} The credentials may have expired. {KEYS_FIX}")
        if status in (401, 403) or code == "AccessDenied":
            return ModelyardError(
                f"{what} {KEYS_FIX} They must allow listing, reading, writing and deleting."
            )
        if status == 507 or code == "XMinioAdminBucketQuotaExceeded":
            return ModelyardError(f"{what} Make room there, or run `modelyard gc`. Then try again.")
        if status >= 500 or status == 429 or code in _TRANSIENT:
            return TransientError(f"{what} Try again.")
        if code in ("NoSuchKey", "404"):
            return DamagedError(f"A file is missing from {self._subject}. Try again, to build it anew.")
        return ModelyardError(f"{what} {_ADDRESS_FIX}")

    @property
    def _subject(self) -> str:
        server = f" at {self._settings.endpoint_url}" if self._settings.endpoint_url else ""
        return f"the store {self._settings.url}{server}"


@contextmanager
def _ignoring(codes: set[str]) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        if error.response["Error"].get("Code") not in codes:
            raise

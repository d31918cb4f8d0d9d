"""An object or a folder in S3, with the AWS SDK's ordinary settings and credentials."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import boto3
from botocore import exceptions
from botocore.config import Config

from modelyard.core.errors import InputError, ModelyardError, NotFoundError
from modelyard.core.s3_client import GIVEN_S3_CLIENT
from modelyard.store.credentials import credentials_fault
from modelyard.store.sources.remote import CHUNK_BYTES, TIMEOUT_SECONDS, Advance, Remote, RemoteFile


class S3(Remote):
    access_fix = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, and AWS_ENDPOINT_URL."

    def __init__(self, address: str) -> None:
        if "@" in address.removeprefix("s3://").partition("/")[0] or "?" in address:
            raise InputError(f"An s3:// address takes no keys or signature. {self.access_fix}")
        self.address = address
        self._given_client = GIVEN_S3_CLIENT.get()
        self._bucket, _, self._key = address.removeprefix("s3://").partition("/")

    def listing(self) -> tuple[str, dict[str, RemoteFile]]:
        files = self._one_object() or self._folder()
        if not files:
            raise NotFoundError(f"There is nothing at {self.address}. Check the spelling.")
        content = sorted((name, file.version, file.size) for name, file in files.items())
        return hashlib.sha256(json.dumps(content).encode()).hexdigest(), files

    def download(self, name: str, file: RemoteFile, revision: str, target: Path, advance: Advance) -> None:
        response = self._client.get_object(Bucket=self._bucket, Key=file.key, IfMatch=file.version)
        with response["Body"], target.open("wb") as output:
            for chunk in response["Body"].iter_chunks(CHUNK_BYTES):
                output.write(chunk)
                advance(output.tell(), file.size)

    def read_start(self, name: str, file: RemoteFile, revision: str, count: int) -> tuple[int, bytes]:
        response = self._client.get_object(
            Bucket=self._bucket, Key=file.key, IfMatch=file.version, Range=f"bytes=0-{count - 1}"
        )
        with response["Body"] as body:
            return file.size or 0, body.read()

    def explain(self, error: Exception, subject: str) -> ModelyardError | None:
        if fault := credentials_fault(error, subject):
            return InputError(fault)
        if isinstance(error, exceptions.ClientError):
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            if status == 412:
                return InputError(f"{subject} changed after it was pinned. Submit again to use the new one.")
            return self.refusal(status, subject)
        if isinstance(error, exceptions.FlexibleChecksumError):
            return InputError(f"{subject} does not match the checksum stored with it. Upload it again.")
        if isinstance(error, exceptions.ParamValidationError):
            return InputError(f"{self.address} is not an S3 address. Write it as s3://bucket/path.")
        return None

    def _one_object(self) -> dict[str, RemoteFile]:
        """The listing, if the address names a single object. This needs no permission to list the bucket."""
        name = self._key.rpartition("/")[2]
        try:
            head = name and self._client.head_object(Bucket=self._bucket, Key=self._key)
        except exceptions.ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] in (400, 403, 404):
                return {}  # a response to HEAD gives no cause, but the listing that follows will
            raise
        if not head or not head["ContentLength"]:  # some tools mark a folder with an empty object
            return {}
        self.selector = name
        return {name: RemoteFile(size=head["ContentLength"], version=head["ETag"], key=self._key)}

    def _folder(self) -> dict[str, RemoteFile]:
        # Without the closing slash, `v1` would also list `v10`.
        prefix = f"{self._key.rstrip('/')}/".lstrip("/")
        pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
        return {
            entry["Key"].removeprefix(prefix): RemoteFile(
                size=entry["Size"], version=entry["ETag"], key=entry["Key"]
            )
            for page in pages
            for entry in page.get("Contents", [])
            if not entry["Key"].endswith("/")
        }

    @cached_property
    def _client(self) -> Any:
        config = Config(
            connect_timeout=TIMEOUT_SECONDS,
            read_timeout=TIMEOUT_SECONDS,
            retries={"mode": "standard", "total_max_attempts": 3},
        )
        return self._given_client or boto3.Session().client("s3", config=config)

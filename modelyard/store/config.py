"""The `store` block of the settings."""

import re
from typing import Self

from pydantic import Field, field_validator, model_validator

from modelyard.core.schema import Section


class StoreSettings(Section):
    url: str | None = None
    """`s3://bucket/prefix`, which no other installation may use. By default the store is a folder in the home."""
    endpoint_url: str | None = None
    """The S3 server, such as `http://minio:9000`. The default is `AWS_ENDPOINT_URL`, or else Amazon S3."""
    region: str | None = Field(default=None, pattern=r"^[a-z0-9]([a-z0-9-]*[a-z0-9])?$")
    """The bucket's region. The default comes from the AWS environment."""
    connections: int = Field(default=10, ge=1, le=256)
    """How many files, or parts of a file, are uploaded or downloaded at once."""
    cache_gigabytes: float = Field(default=50, ge=0)
    """The size of each machine's cache of S3. Artifacts that are in use are kept, even beyond this."""
    archive_base_models: bool = False
    """Copy a Hub or S3 model's files into the store, so that `redeploy` works even if the original is deleted."""
    compute_logs: bool = False
    """Also keep the output of Dagster's runs in S3, so that a UI on another machine can show it."""

    @property
    def bucket(self) -> str:
        return (self.url or "").removeprefix("s3://").partition("/")[0]

    def prefix(self, area: str) -> str:
        """The key prefix of one area of the bucket, such as `artifacts`. It ends in a slash."""
        root = (self.url or "").removeprefix("s3://").partition("/")[2].strip("/")
        return f"{root}/{area}/".lstrip("/")

    @field_validator("url")
    @classmethod
    def _is_s3_address(cls, url: str | None) -> str | None:
        # The error does not quote the value, since a wrong one may contain credentials.
        if url is not None and not re.fullmatch(
            r"s3://[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/\w[\w.=-]*)*/?", url
        ):
            raise ValueError(
                "write it as s3://bucket/prefix, with a bucket name of 3 to 63 small letters, digits, dots and "
                "hyphens. The server goes in endpoint_url, and keys in the environment."
            )
        return url

    @field_validator("endpoint_url")
    @classmethod
    def _is_server_address(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://[^\s/@?#]+(/[^\s@?#]*)?", url):
            raise ValueError(
                "write it as https://host:port. Keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        return url

    @model_validator(mode="after")
    def _has_bucket_if_needed(self) -> Self:
        if self.url is None and (self.endpoint_url or self.compute_logs):
            raise ValueError("endpoint_url and compute_logs are for S3. Also give url: s3://bucket/prefix.")
        return self

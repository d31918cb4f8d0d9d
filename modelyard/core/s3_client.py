"""The S3 client that a user's Dagster deployment supplies. If set, it replaces the one built from the environment."""

from contextvars import ContextVar
from typing import Any

GIVEN_S3_CLIENT: ContextVar[Any] = ContextVar("given_s3_client", default=None)

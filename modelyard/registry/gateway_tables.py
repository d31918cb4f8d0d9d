"""The gateway's tables. Times are seconds since the epoch."""

import sqlalchemy as sa

from modelyard.registry.database import metadata
from modelyard.registry.tables import SERIAL

calls = sa.Table(
    "calls",
    metadata,
    sa.Column("id", SERIAL, primary_key=True),
    sa.Column("submission", sa.String, nullable=False),
    sa.Column("at", sa.Double, nullable=False, index=True),
    sa.Column("seconds", sa.Double, nullable=False),
    sa.Column("failed", sa.Boolean, nullable=False),
    sa.Column("route", sa.String),
    sa.Column("characters", sa.Integer),
    sa.Column("replayed", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("shared", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("reply_id", sa.String),
    sa.Column("form", sa.String),
    sa.Index("ix_calls_submission_at", "submission", "at"),
)

authors = sa.Table(
    "authors",
    metadata,
    sa.Column("id", SERIAL, primary_key=True),
    sa.Column("mark", sa.String, nullable=False, index=True),
    sa.Column("submission", sa.String, nullable=False),
    sa.Column("at", sa.Double, nullable=False, index=True),
)

# The text is JSON, which keeps NUL and half a surrogate pair. A corrected request does not expire.
requests = sa.Table(
    "requests",
    metadata,
    sa.Column("number", SERIAL, primary_key=True),
    sa.Column("id", sa.String, nullable=False, index=True, unique=True),
    sa.Column("model", sa.String, nullable=False, index=True),
    sa.Column("route", sa.String, nullable=False, index=True),
    sa.Column("request", sa.JSON, nullable=False),
    sa.Column("reply", sa.JSON, nullable=False),
    sa.Column("finished", sa.Boolean, nullable=False),
    sa.Column("seconds", sa.Double, nullable=False),
    sa.Column("at", sa.Double, nullable=False, index=True),
    sa.Column("expires_at", sa.Double, index=True),
    sa.Column("correction", sa.JSON(none_as_null=True)),
    sa.Column("corrected_at", sa.Double, index=True),
)

# `texts` has the request and both replies of a disagreement, for as long as `requests` has that request.
shadow_calls = sa.Table(
    "shadow_calls",
    metadata,
    sa.Column("number", SERIAL, primary_key=True),
    sa.Column("shadow", sa.String, nullable=False),
    sa.Column("reply_id", sa.String, nullable=False),
    sa.Column("fingerprint", sa.String, nullable=False, index=True),
    sa.Column("texts", sa.JSON(none_as_null=True)),
    sa.Column("incumbent_seconds", sa.Double, nullable=False),
    sa.Column("shadow_seconds", sa.Double),
    sa.Column("agrees", sa.Boolean),
    sa.Column("novelty", sa.String),
    sa.Column("at", sa.Double, nullable=False, index=True),
    sa.Index("ix_shadow_calls_novelty", "shadow", "novelty", "at"),
)

api_keys = sa.Table(
    "api_keys",
    metadata,
    sa.Column("digest", sa.String, primary_key=True),
    sa.Column("name", sa.String, nullable=False),
    sa.Column("role", sa.String, nullable=False),
    sa.Column("ending", sa.String, nullable=False),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("revoked_at", sa.Double),
    sa.Column("requests_per_minute", sa.Integer),
)

"""The tables of the life cycle. Times are seconds since the epoch."""

import sqlalchemy as sa

from modelyard.registry.database import metadata

SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")
"""The id type of tables that could outrun 32 bits. SQLite numbers only an INTEGER, which has 64 there."""

submissions = sa.Table(
    "submissions",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("name", sa.String, nullable=False),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("arena", sa.String, index=True),
    sa.Column("document", sa.JSON, nullable=False),
    sa.Column("sources", sa.JSON, nullable=False),
    sa.Column("request_key", sa.String, index=True),
    sa.Column("sweep", sa.String, index=True),
    sa.Column("until", sa.String, nullable=False),
    sa.Column("status", sa.String, nullable=False, index=True),
    sa.Column("reason", sa.Text, nullable=False),
    sa.Column("exit_code", sa.Integer, nullable=False),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("pinned", sa.Boolean, nullable=False),
    sa.Column("awaiting", sa.JSON, nullable=False),
    sa.Column("url", sa.String),
    sa.Column("asleep", sa.Boolean, nullable=False),
    sa.Column("serving", sa.String),
    sa.Column("launcher", sa.String, nullable=False),
    sa.Column("run_id", sa.String),
    sa.Column("progress", sa.JSON(none_as_null=True)),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("changed_at", sa.Double, nullable=False),
    sa.Column("alarm", sa.String),
    sa.Column("interrupted", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.UniqueConstraint("name", "version", name="uq_submissions_name_version"),
)

transitions = sa.Table(
    "transitions",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("submission", sa.String, sa.ForeignKey("submissions.id"), nullable=False, index=True),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("status", sa.String, nullable=False),
    sa.Column("actor", sa.String, nullable=False),
    sa.Column("reason", sa.Text, nullable=False),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("alarm", sa.String),
)

stages = sa.Table(
    "stages",
    metadata,
    sa.Column("submission", sa.String, sa.ForeignKey("submissions.id"), primary_key=True),
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("key", sa.String),
    sa.Column("seconds", sa.Double, nullable=False),
    sa.Column("cached", sa.Boolean, nullable=False),
    sa.Column("summary", sa.JSON, nullable=False),
    sa.Column("at", sa.Double, nullable=False),
)

log_lines = sa.Table(
    "log_lines",
    metadata,
    sa.Column("id", SERIAL, primary_key=True),
    sa.Column("submission", sa.String, sa.ForeignKey("submissions.id"), nullable=False, index=True),
    sa.Column("stage", sa.String, nullable=False),
    sa.Column("level", sa.String, nullable=False),
    sa.Column("message", sa.Text, nullable=False),
    sa.Column("at", sa.Double, nullable=False),
)

holds = sa.Table(
    "holds",
    metadata,
    sa.Column("key", sa.String, primary_key=True),
    sa.Column("holder", sa.String, primary_key=True, index=True),
    sa.Column("attempt", sa.Integer, primary_key=True),
)

# Keys whose hold was dropped, and when. `gc` deletes no others: a restored registry knows nothing of newer ones.
garbage = sa.Table(
    "garbage",
    metadata,
    sa.Column("key", sa.String, primary_key=True),
    sa.Column("at", sa.Double, nullable=False),
)

leases = sa.Table(
    "leases",
    metadata,
    sa.Column("ticket", SERIAL, primary_key=True),
    sa.Column("resource", sa.String, nullable=False, index=True),
    sa.Column("expires_at", sa.Double, nullable=False),
    sqlite_autoincrement=True,
)

aliases = sa.Table(
    "aliases",
    metadata,
    sa.Column("name", sa.String, primary_key=True),
    sa.Column("current", sa.String, sa.ForeignKey("submissions.id"), nullable=False),
    sa.Column("previous", sa.String, sa.ForeignKey("submissions.id")),
    sa.Column("warm_until", sa.Double),
    sa.Column("canary", sa.String, sa.ForeignKey("submissions.id")),
    sa.Column("canary_percent", sa.Double, nullable=False),
    sa.Column("changed_at", sa.Double, nullable=False),
    sa.Column("shadow", sa.String),
    sa.Column("fallback", sa.String),
    sa.Column("rejected", sa.String),
)

promotions = sa.Table(
    "promotions",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("name", sa.String, nullable=False, index=True),
    sa.Column("submission", sa.String, sa.ForeignKey("submissions.id"), nullable=False),
    sa.Column("action", sa.String, nullable=False),
    sa.Column("actor", sa.String, nullable=False),
    sa.Column("reason", sa.Text, nullable=False),
    sa.Column("at", sa.Double, nullable=False),
)

installation = sa.Table(
    "installation",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("endpoint_key", sa.String),
)

uploads = sa.Table(
    "uploads",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("filename", sa.String, nullable=False),
    sa.Column("size_bytes", sa.BigInteger, nullable=False),
    sa.Column("layout", sa.String, nullable=False),
    sa.Column("rows", sa.Integer, nullable=False),
    sa.Column("actor", sa.String, nullable=False),
    sa.Column("at", sa.Double, nullable=False),
)

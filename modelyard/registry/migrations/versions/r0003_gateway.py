"""The gateway's traffic, the authors of its replies, and API keys."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    op.create_table(
        "calls",
        sa.Column("id", serial, primary_key=True),
        sa.Column("submission", sa.String, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
        sa.Column("seconds", sa.Double, nullable=False),
        sa.Column("failed", sa.Boolean, nullable=False),
    )
    op.create_index("ix_calls_at", "calls", ["at"])
    op.create_index("ix_calls_submission_at", "calls", ["submission", "at"])
    op.create_table(
        "authors",
        sa.Column("id", serial, primary_key=True),
        sa.Column("mark", sa.String, nullable=False),
        sa.Column("submission", sa.String, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
    )
    op.create_index("ix_authors_mark", "authors", ["mark"])
    op.create_index("ix_authors_at", "authors", ["at"])
    op.create_table(
        "api_keys",
        sa.Column("digest", sa.String, primary_key=True),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("role", sa.String, nullable=False),
        sa.Column("ending", sa.String, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("revoked_at", sa.Double),
    )

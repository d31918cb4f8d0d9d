"""Corrections that wait for an admin, and when `forget` last ran."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("thumbs", sa.Column("proposal", sa.JSON(none_as_null=True)))
    op.create_table(
        "erasures", sa.Column("id", sa.Integer, primary_key=True), sa.Column("at", sa.Double, nullable=False)
    )

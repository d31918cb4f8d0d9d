"""The pictures of logged requests, battles and thumbs."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.create_table(
        "pictures",
        sa.Column("digest", sa.String, primary_key=True),
        sa.Column("data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "picture_uses",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("picture", sa.String, nullable=False, index=True),
        sa.Column("request", sa.String, sa.ForeignKey("requests.id", ondelete="CASCADE"), index=True),
        sa.Column("battle", sa.String, sa.ForeignKey("battles.id", ondelete="CASCADE"), index=True),
        sa.Column("thumb", sa.String, sa.ForeignKey("thumbs.reply_id", ondelete="CASCADE"), index=True),
    )

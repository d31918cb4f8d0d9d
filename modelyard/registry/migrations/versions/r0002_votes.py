"""Battles, votes, their tallies, thumbs and imported files."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "battles",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("arena", sa.String, nullable=False),
        sa.Column("model_a", sa.String, nullable=False),
        sa.Column("model_b", sa.String, nullable=False),
        sa.Column("messages", sa.JSON(none_as_null=True)),
        sa.Column("reply_a", sa.JSON(none_as_null=True)),
        sa.Column("reply_b", sa.JSON(none_as_null=True)),
        sa.Column("at", sa.Double, nullable=False),
    )
    op.create_table(
        "votes",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("arena", sa.String, nullable=False),
        sa.Column("source", sa.String, nullable=False),
        sa.Column("model_a", sa.String, nullable=False),
        sa.Column("model_b", sa.String, nullable=False),
        sa.Column("winner", sa.String, nullable=False),
        sa.Column("voter", sa.String),
        sa.Column("battle", sa.String, sa.ForeignKey("battles.id")),
        sa.Column("counted", sa.Boolean, nullable=False),
        sa.Column("is_preference", sa.Boolean, nullable=False),
        sa.Column("period", sa.Double, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
    )
    op.create_index("ix_votes_battle", "votes", ["battle"], unique=True)
    op.create_index("ix_votes_preferences", "votes", ["arena", "source", "is_preference", "id"])
    op.create_index("ix_votes_voter", "votes", ["voter", "counted"])
    op.create_table(
        "tallies",
        sa.Column("arena", sa.String, primary_key=True),
        sa.Column("source", sa.String, primary_key=True),
        sa.Column("model_a", sa.String, primary_key=True),
        sa.Column("model_b", sa.String, primary_key=True),
        sa.Column("period", sa.Double, primary_key=True),
        sa.Column("wins_a", sa.Integer, nullable=False),
        sa.Column("wins_b", sa.Integer, nullable=False),
        sa.Column("ties", sa.Integer, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "thumbs",
        sa.Column("reply_id", sa.String, primary_key=True),
        sa.Column("model", sa.String, nullable=False),
        sa.Column("arena", sa.String),
        sa.Column("up", sa.Boolean, nullable=False),
        sa.Column("voter", sa.String, nullable=False),
        sa.Column("comment", sa.JSON(none_as_null=True)),
        sa.Column("messages", sa.JSON(none_as_null=True)),
        sa.Column("reply", sa.JSON(none_as_null=True)),
        sa.Column("at", sa.Double, nullable=False),
    )
    op.create_index("ix_thumbs_model", "thumbs", ["model", "up"])
    op.create_table(
        "vote_imports",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("arena", sa.String, nullable=False),
        sa.Column("source", sa.String, nullable=False),
        sa.Column("filename", sa.String, nullable=False),
        sa.Column("rows", sa.Integer, nullable=False),
        sa.Column("fingerprint", sa.String, nullable=False),
        sa.Column("at", sa.Double, nullable=False),
    )

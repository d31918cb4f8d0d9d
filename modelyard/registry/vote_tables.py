"""The tables of the arena. Times are seconds since the epoch."""

import sqlalchemy as sa

from modelyard.registry.database import metadata

battles = sa.Table(
    "battles",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("arena", sa.String, nullable=False),
    sa.Column("model_a", sa.String, nullable=False),
    sa.Column("model_b", sa.String, nullable=False),
    # JSON keeps any text, where SQL's own types refuse NUL or half a surrogate pair.
    sa.Column("messages", sa.JSON(none_as_null=True)),
    sa.Column("reply_a", sa.JSON(none_as_null=True)),
    sa.Column("reply_b", sa.JSON(none_as_null=True)),
    sa.Column("at", sa.Double, nullable=False),
)

votes = sa.Table(
    "votes",
    metadata,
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
    sa.Index("ix_votes_battle", "battle", unique=True),
    sa.Index("ix_votes_preferences", "arena", "source", "is_preference", "id"),
    sa.Index("ix_votes_voter", "voter", "counted"),
)

# The counted votes, summed in the transaction that stores them, so that no reader scans `votes`.
# An imported vote with neither voter nor text is stored only here.
# `model_a` sorts before `model_b`. `period` is when either model last changed status before the vote.
tallies = sa.Table(
    "tallies",
    metadata,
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

# A `proposal` is a correction that waits for an admin.
thumbs = sa.Table(
    "thumbs",
    metadata,
    sa.Column("reply_id", sa.String, primary_key=True),
    sa.Column("model", sa.String, nullable=False),
    sa.Column("arena", sa.String),
    sa.Column("up", sa.Boolean, nullable=False),
    sa.Column("voter", sa.String, nullable=False),
    sa.Column("comment", sa.JSON(none_as_null=True)),
    sa.Column("messages", sa.JSON(none_as_null=True)),
    sa.Column("reply", sa.JSON(none_as_null=True)),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("proposal", sa.JSON(none_as_null=True)),
    sa.Index("ix_thumbs_model", "model", "up"),
)

# When `forget` ran. A thumb must not store text that a gateway remembers from before then.
erasures = sa.Table(
    "erasures",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("at", sa.Double, nullable=False),
)

# `fingerprint` is of the whole file, in order. `identities` has 8 bytes for each vote that this import first saw.
vote_imports = sa.Table(
    "vote_imports",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("arena", sa.String, nullable=False),
    sa.Column("source", sa.String, nullable=False),
    sa.Column("filename", sa.String, nullable=False),
    sa.Column("rows", sa.Integer, nullable=False),
    sa.Column("fingerprint", sa.String, nullable=False),
    sa.Column("at", sa.Double, nullable=False),
    sa.Column("identities", sa.LargeBinary),
)

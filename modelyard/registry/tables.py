"""The registry's tables, for the life cycle, the arena and the gateway. Times are seconds since the epoch."""

import sqlalchemy as sa

from modelyard.registry.database import metadata

_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")
"""The id type of tables that could outgrow 32 bits. SQLite autoincrements only INTEGER, which has 64 bits there."""

# The life cycle.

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
    sa.Column("id", _SERIAL, primary_key=True),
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

# The keys that lost their last hold, and when. `gc` deletes only these, because a registry that was restored from a
# backup has no holds for artifacts that are newer than the backup.
garbage = sa.Table(
    "garbage",
    metadata,
    sa.Column("key", sa.String, primary_key=True),
    sa.Column("at", sa.Double, nullable=False),
)

leases = sa.Table(
    "leases",
    metadata,
    sa.Column("ticket", _SERIAL, primary_key=True),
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


# The arena.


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
    sa.Column("at", sa.Double, nullable=False, index=True),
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

# `fingerprint` is a hash of the file's rows, in order. `identities` has an 8-byte digest of each vote that no earlier
# import had.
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


# The gateway.


calls = sa.Table(
    "calls",
    metadata,
    sa.Column("id", _SERIAL, primary_key=True),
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

# Which model wrote each reply. A `mark` is the reply's id, or a hash of its conversation.
authors = sa.Table(
    "authors",
    metadata,
    sa.Column("id", _SERIAL, primary_key=True),
    sa.Column("mark", sa.String, nullable=False, index=True),
    sa.Column("submission", sa.String, nullable=False),
    sa.Column("at", sa.Double, nullable=False, index=True),
)

# The text is JSON, which keeps NUL and half a surrogate pair. A corrected request does not expire.
requests = sa.Table(
    "requests",
    metadata,
    sa.Column("number", _SERIAL, primary_key=True),
    sa.Column("id", sa.String, nullable=False, index=True, unique=True),
    sa.Column("model", sa.String, nullable=False),
    sa.Column("route", sa.String, nullable=False),
    sa.Column("request", sa.JSON, nullable=False),
    sa.Column("reply", sa.JSON, nullable=False),
    sa.Column("finished", sa.Boolean, nullable=False),
    sa.Column("seconds", sa.Double, nullable=False),
    sa.Column("at", sa.Double, nullable=False, index=True),
    sa.Column("expires_at", sa.Double, index=True),
    sa.Column("correction", sa.JSON(none_as_null=True)),
    sa.Column("corrected_at", sa.Double, index=True),
    sa.Column("outcome", sa.String, nullable=False, server_default="answered"),
    sa.Column("status", sa.Integer),
    sa.Column("error", sa.JSON(none_as_null=True)),
    sa.Column("prompt_tokens", sa.BigInteger),
    sa.Column("completion_tokens", sa.BigInteger),
    sa.Column("user", sa.JSON(none_as_null=True)),
    sa.Column("cached_tokens", sa.BigInteger, nullable=False, server_default="0"),
    sa.Column("cache_write_tokens", sa.BigInteger, nullable=False, server_default="0"),
    sa.Index("ix_requests_group", "route", "model", "outcome", "at"),
)

# The long messages and fields of logged requests, each stored once however many requests have it. A `value` is an
# object with one field of the request, such as {"tools": [...]}, or {"messages": ONE MESSAGE}.
texts = sa.Table(
    "texts",
    metadata,
    sa.Column("number", _SERIAL, primary_key=True),
    sa.Column("digest", sa.LargeBinary, nullable=False, index=True, unique=True),
    sa.Column("value", sa.JSON, nullable=False),
)

# Which text belongs in each null that stands for one in a request. `place` is a message's index, or a field's name.
request_texts = sa.Table(
    "request_texts",
    metadata,
    sa.Column(
        "request", sa.BigInteger, sa.ForeignKey("requests.number", ondelete="CASCADE"), primary_key=True
    ),
    sa.Column("place", sa.String, primary_key=True),
    sa.Column("text", sa.BigInteger, nullable=False, index=True),
    sqlite_with_rowid=False,
)

# The pictures of requests, battles and thumbs. `digest` is the SHA-256 by which their messages name one.
pictures = sa.Table(
    "pictures",
    metadata,
    sa.Column("digest", sa.String, primary_key=True),
    sa.Column("data", sa.LargeBinary, nullable=False),
)

# Each row names one request, one battle or one thumb that has the picture.
picture_uses = sa.Table(
    "picture_uses",
    metadata,
    sa.Column("number", _SERIAL, primary_key=True),
    sa.Column("picture", sa.String, nullable=False, index=True),
    sa.Column("request", sa.String, sa.ForeignKey("requests.id", ondelete="CASCADE"), index=True),
    sa.Column("battle", sa.String, sa.ForeignKey("battles.id", ondelete="CASCADE"), index=True),
    sa.Column("thumb", sa.String, sa.ForeignKey("thumbs.reply_id", ondelete="CASCADE"), index=True),
)

# How many rows `requests` has, kept in the transactions that add and delete them, so that no reader counts.
request_counts = sa.Table(
    "request_counts",
    metadata,
    sa.Column("route", sa.String, primary_key=True),
    sa.Column("model", sa.String, primary_key=True),
    sa.Column("outcome", sa.String, primary_key=True),
    sa.Column("requests", sa.BigInteger, nullable=False),
)

# Every request is summed here, logged or not, once under its minute and once under its day. `span` is that period's
# length in seconds, and `latency` is the number of a bucket in a histogram.
usage_sums = sa.Table(
    "usage_sums",
    metadata,
    sa.Column("span", sa.Integer, primary_key=True),
    sa.Column("start", sa.BigInteger, primary_key=True),
    sa.Column("route", sa.String, primary_key=True),
    sa.Column("model", sa.String, primary_key=True),
    sa.Column("outcome", sa.String, primary_key=True),
    sa.Column("latency", sa.Integer, primary_key=True),
    sa.Column("requests", sa.BigInteger, nullable=False),
    sa.Column("metered", sa.BigInteger, nullable=False),
    sa.Column("prompt_tokens", sa.BigInteger, nullable=False),
    sa.Column("completion_tokens", sa.BigInteger, nullable=False),
    sa.Column("cached_tokens", sa.BigInteger, nullable=False),
    sa.Column("cache_write_tokens", sa.BigInteger, nullable=False),
    sa.Column("seconds", sa.Double, nullable=False),
    sqlite_with_rowid=False,
)

# `texts` has the request and both replies of a disagreement, for as long as `requests` has that request.
shadow_calls = sa.Table(
    "shadow_calls",
    metadata,
    sa.Column("number", _SERIAL, primary_key=True),
    sa.Column("shadow", sa.String, nullable=False),
    sa.Column("reply_id", sa.String, nullable=False),
    sa.Column("fingerprint", sa.String, nullable=False, index=True),
    sa.Column("texts", sa.JSON(none_as_null=True)),
    sa.Column("incumbent_seconds", sa.Double, nullable=False),
    sa.Column("shadow_seconds", sa.Double),
    sa.Column("agrees", sa.Boolean),
    sa.Column("novelty", sa.String),
    sa.Column("at", sa.Double, nullable=False, index=True),
    sa.Column("confidence", sa.Double, server_default="1"),
    sa.Column("weight", sa.Double, nullable=False, server_default="1"),
    sa.Column("context", sa.String),
    sa.Column("serving", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Column("local", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Index("ix_shadow_calls_novelty", "shadow", "novelty", "at"),
    sa.Index("ix_shadow_calls_agrees", "agrees", "reply_id"),
)

# Each version's latest trial as a shadow. `evidence` sums its reviewed `shadow_calls`, and outlasts them.
successors = sa.Table(
    "successors",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("since", sa.Double, nullable=False),
    sa.Column("min_agreement", sa.Double),
    sa.Column("cascade", sa.Boolean, nullable=False),
    sa.Column("audit", sa.Double, nullable=False),
    sa.Column("compared", sa.BigInteger, nullable=False),
    sa.Column("threshold", sa.Double),
    sa.Column("contexts", sa.JSON(none_as_null=True)),
    sa.Column("measured_at", sa.Double),
    sa.Column("evidence", sa.JSON(none_as_null=True)),
    sa.Column("accuracy", sa.JSON(none_as_null=True)),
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

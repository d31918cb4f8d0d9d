"""Outcomes, tokens and users in the request log, its long texts stored once, and running sums in place of scans."""

import hashlib
import json
from functools import lru_cache
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"

_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")


def upgrade() -> None:
    for column in ("model", "route"):
        op.drop_index(f"ix_requests_{column}", "requests")
    op.add_column("requests", sa.Column("outcome", sa.String, nullable=False, server_default="answered"))
    op.add_column("requests", sa.Column("status", sa.Integer))
    op.add_column("requests", sa.Column("error", sa.JSON))
    op.add_column("requests", sa.Column("prompt_tokens", sa.BigInteger))
    op.add_column("requests", sa.Column("completion_tokens", sa.BigInteger))
    op.add_column("requests", sa.Column("user", sa.JSON))
    cache = ("cached_tokens", "cache_write_tokens")
    for name in cache:
        op.add_column("requests", sa.Column(name, sa.BigInteger, nullable=False, server_default="0"))
    texts = op.create_table(
        "texts",
        sa.Column("number", _SERIAL, primary_key=True),
        sa.Column("digest", sa.LargeBinary, nullable=False, index=True, unique=True),
        sa.Column("value", sa.JSON, nullable=False),
    )
    request = sa.ForeignKey("requests.number", ondelete="CASCADE")
    links = op.create_table(
        "request_texts",
        sa.Column("request", sa.BigInteger, request, primary_key=True),
        sa.Column("place", sa.String, primary_key=True),
        sa.Column("text", sa.BigInteger, nullable=False, index=True),
        sqlite_with_rowid=False,
    )
    _share_texts(op.get_bind(), texts, links)
    op.create_index("ix_requests_group", "requests", ["route", "model", "outcome", "at"])
    op.create_index("ix_thumbs_at", "thumbs", ["at"])
    op.create_index("ix_shadow_calls_agrees", "shadow_calls", ["agrees", "reply_id"])
    op.create_table(
        "request_counts",
        *(sa.Column(name, sa.String, primary_key=True) for name in ("route", "model", "outcome")),
        sa.Column("requests", sa.BigInteger, nullable=False),
    )
    op.execute(
        "INSERT INTO request_counts SELECT route, model, outcome, COUNT(*) FROM requests GROUP BY route, model, outcome"
    )
    counts = ("requests", "metered", "prompt_tokens", "completion_tokens", *cache)
    op.create_table(
        "usage_sums",
        sa.Column("span", sa.Integer, primary_key=True),
        sa.Column("start", sa.BigInteger, primary_key=True),
        *(sa.Column(name, sa.String, primary_key=True) for name in ("route", "model", "outcome")),
        sa.Column("latency", sa.Integer, primary_key=True),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in counts),
        sa.Column("seconds", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )


def _share_texts(connection: sa.Connection, texts: sa.Table, links: sa.Table) -> None:
    requests = sa.table("requests", sa.column("number"), sa.column("request", sa.JSON))
    shorten = requests.update().where(requests.c.number == sa.bindparam("row"))

    @lru_cache(100)
    def number_of(text: str) -> Any:
        digest = hashlib.blake2b(text.encode(), digest_size=16).digest()
        new = texts.insert().values(digest=digest, value=json.loads(text)).returning(texts.c.number)
        return connection.scalar(sa.select(texts.c.number).filter_by(digest=digest)) or connection.scalar(new)

    last, in_order = 0, requests.select().order_by(requests.c.number).limit(200)
    while rows := connection.execute(in_order.where(requests.c.number > last)).all():
        found, shortened = [], {}
        for last, request in rows:
            for field, value in request.items():
                is_chat = field == "messages" and isinstance(value, list)
                owner, places = (value, range(len(value))) if is_chat else (request, [field])
                for place in places:
                    if len(json.dumps(owner[place])) >= 256:
                        text = number_of(json.dumps({field: owner[place]}))
                        found.append({"request": last, "place": str(place), "text": text})
                        owner[place], shortened[last] = None, request
        if found:
            connection.execute(links.insert(), found)
            connection.execute(shorten, [{"row": row, "request": short} for row, short in shortened.items()])

"""Cascades and audits: each shadow's terms and evidence, and what a comparison says about a threshold."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    for column in (
        sa.Column("confidence", sa.Double, server_default="1"),
        sa.Column("weight", sa.Double, nullable=False, server_default="1"),
        sa.Column("context", sa.String),
        sa.Column("serving", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("local", sa.Boolean, nullable=False, server_default=sa.false()),
    ):
        op.add_column("shadow_calls", column)
    successors = op.create_table(
        "successors",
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
    connection = op.get_bind()
    started = sa.text(
        "SELECT id, document, since FROM submissions JOIN "
        "(SELECT submission, MAX(at) AS since FROM promotions WHERE action = 'shadow' GROUP BY submission) AS latest "
        "ON submission = id"
    ).columns(id=sa.String, document=sa.JSON, since=sa.Double)
    for id, document, since in connection.execute(started).all():
        minimum, evidence = (
            (document.get("takeover") or {}).get("min_agreement"),
            _evidence(connection, id, since),
        )
        terms = {"min_agreement": minimum, "cascade": False, "audit": 0.05}
        connection.execute(
            successors.insert().values(
                id=id, since=since, compared=evidence["compared"], evidence=evidence, **terms
            )
        )


def _evidence(connection: sa.Connection, id: str, since: float) -> dict[str, Any]:
    """The sums of a shadow's reviewed calls."""
    conditions = {
        "compared": "TRUE",
        "agreed": "agrees",
        "failed": "shadow_seconds IS NULL",
        "new_requests": "novelty = 'new'",
        "new_agreed": "novelty = 'new' AND agrees",
        "trained_on": "novelty = 'trained'",
    }
    columns = ", ".join(f"COUNT(CASE WHEN {each} THEN 1 END) AS {name}" for name, each in conditions.items())
    query = f"SELECT {columns} FROM shadow_calls WHERE shadow = :id AND at >= :since AND novelty IS NOT NULL"
    counts = connection.execute(sa.text(query), {"id": id, "since": since}).one()._asdict()

    def tally(total: int, agreed: int) -> dict[str, Any]:
        return {"total": total, "levels": {"1.0": [agreed, total - agreed]} if total else {}}

    return counts | {
        "traffic": tally(counts["compared"], counts["agreed"]),
        "new": tally(counts["new_requests"], counts["new_agreed"]),
    }

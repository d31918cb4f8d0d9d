"""What canaries are judged on, what a rollback rejected, and columns for two states that were sentences."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.add_column("calls", sa.Column("reply_id", sa.String))
    op.add_column("calls", sa.Column("form", sa.String))
    op.add_column("aliases", sa.Column("rejected", sa.String))
    for table in ("submissions", "transitions"):
        op.add_column(table, sa.Column("alarm", sa.String))
        op.execute(
            f"UPDATE {table} SET alarm = 'health' WHERE status = 'deployed' AND reason LIKE 'alarm: %'"
        )
    op.add_column(
        "submissions", sa.Column("interrupted", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.execute(
        "UPDATE submissions SET interrupted = TRUE WHERE status = 'cancelled' AND reason LIKE 'interrupted by %'"
    )
    # Fingerprints used to cover only the user's turns, so they cannot tell which of a running shadow's requests
    # were new. Its calls still count as traffic, and one that no scorer had accepted yet is a disagreement.
    op.execute(
        "UPDATE shadow_calls SET novelty = 'repeat', agrees = COALESCE(agrees, FALSE) "
        "WHERE novelty IS NULL OR (novelty = 'new' AND shadow IN (SELECT shadow FROM aliases))"
    )

"""When a call was resolved, and indexes for the list of past decisions."""

from alembic import op
from sqlalchemy import Column, Double

revision = "0015"
down_revision = "0014"


def upgrade() -> None:
    op.add_column("reach_calls", Column("resolved_at", Double))
    op.execute("UPDATE reach_calls SET resolved_at = ended_at WHERE resolved_by IS NOT NULL")
    op.create_index("reach_calls_by_decision", "reach_calls", ["decided_at"])
    op.create_index("reach_calls_by_resolution", "reach_calls", ["resolved_at"])

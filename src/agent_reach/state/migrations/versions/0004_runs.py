"""Runs of plans, and their steps."""

from alembic import op
from sqlalchemy import Column, Double, Integer, Text

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "reach_runs",
        Column("id", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("user_id", "conversation", "context", "digest", "body")),
        Column("status", Text, nullable=False),
        Column("runner", Text),
        Column("created_at", Double, nullable=False),
    )
    op.create_index("reach_runs_by_owner", "reach_runs", ["user_id", "conversation"])
    op.create_table(
        "reach_steps",
        Column("run_id", Text, primary_key=True),
        Column("number", Integer, primary_key=True, autoincrement=False),
        Column("body", Text, nullable=False),
    )

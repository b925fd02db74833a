"""What processes share beside their records: the floor in a conversation, breakers, rate limits and lost workers."""

from alembic import op
from sqlalchemy import Column, Double, Integer, Text

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("reach_calls", Column("workers_lost", Integer, nullable=False, server_default="0"))
    op.create_table(
        "reach_floors",
        Column("user_id", Text, primary_key=True),
        Column("conversation", Text, primary_key=True),
        Column("claim", Text, nullable=False),
    )
    op.create_table(
        "reach_breakers",
        Column("tool", Text, primary_key=True),
        Column("failures", Integer, nullable=False),
        Column("open_until", Double),
    )
    op.create_table("reach_starts", Column("tool", Text, nullable=False), Column("at", Double, nullable=False))
    op.create_index("reach_starts_by_tool", "reach_starts", ["tool", "at"])

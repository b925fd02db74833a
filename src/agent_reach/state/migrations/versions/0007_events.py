"""Events, and their facts in blocks."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, LargeBinary, Text

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "reach_events",
        Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("at", Double, nullable=False),
        *(Column(name, Text, nullable=False) for name in ("kind", "user_id", "conversation", "tool", "status", "data")),
        sqlite_autoincrement=True,
    )
    op.create_index("reach_events_by_kind", "reach_events", ["kind", "at"])
    op.create_index("reach_events_by_owner", "reach_events", ["user_id", "conversation", "at"])
    op.create_table(
        "reach_event_blocks",
        Column("last_number", BigInteger, primary_key=True, autoincrement=False),
        Column("first_at", Double, nullable=False),
        Column("last_at", Double, nullable=False),
        Column("tools", Text, nullable=False),
        Column("facts", LargeBinary, nullable=False),
    )

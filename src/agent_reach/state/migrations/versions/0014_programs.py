"""Programs in the ledger, and the journal from which they go on."""

from alembic import op
from sqlalchemy import Column, Integer, Text

revision = "0014"
down_revision = "0013"


def upgrade() -> None:
    op.add_column("reach_calls", Column("program", Text))
    op.add_column("reach_calls", Column("position", Integer))
    op.create_index("reach_calls_by_program", "reach_calls", ["program"])
    op.create_table(
        "reach_journal",
        Column("program", Text, primary_key=True),
        Column("position", Integer, primary_key=True, autoincrement=False),
        Column("tenant", Text, nullable=False, server_default=""),
        Column("user_id", Text, nullable=False),
        Column("conversation", Text, nullable=False),
        Column("answer", Text, nullable=False),
    )

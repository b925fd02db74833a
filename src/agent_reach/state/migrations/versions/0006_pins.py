"""The accepted definitions of MCP tools, and the approvals of other frameworks that have been used."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "reach_pins",
        Column("tool", Text, primary_key=True),
        Column("server", Text, nullable=False),
        Column("accepted", Text, nullable=False),
        Column("offered", Text),
        Column("decided_by", Text),
        Column("decided_at", Double, nullable=False),
    )
    op.create_table(
        "reach_receipts",
        Column("approval", Text, primary_key=True),
        Column("call_id", Text, nullable=False),
    )

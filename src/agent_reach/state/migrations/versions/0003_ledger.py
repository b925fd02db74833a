"""Jobs, which calls may be run again after a crash, and which tools a person has allowed for good."""

from alembic import op
from sqlalchemy import Boolean, Column, Double, Text, false

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    for flag in ("repeatable", "is_job", "cancel_asked"):
        op.add_column("reach_calls", Column(flag, Boolean, nullable=False, server_default=false()))
    op.add_column("reach_calls", Column("resolved_by", Text))
    op.add_column("reach_calls", Column("progress", Text))
    op.create_table(
        "reach_allowed",
        Column("tool", Text, primary_key=True),
        Column("fingerprint", Text, nullable=False),
        Column("decided_by", Text),
        Column("decided_at", Double, nullable=False),
    )

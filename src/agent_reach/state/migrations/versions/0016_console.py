"""Who is signed in to the console, and the notices of its forms."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    op.create_table(
        "reach_console_sessions",
        Column("key", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("user_id", "conversation", "scopes")),
        Column("expires_at", Double, nullable=False),
        Column("tenant", Text, nullable=False, server_default=""),
    )
    op.create_table(
        "reach_console_notices",
        Column("key", Text, primary_key=True),
        Column("data", Text, nullable=False),
        Column("expires_at", Double, nullable=False),
    )

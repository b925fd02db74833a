"""Marks a result that came after its caller had been told that the outcome was unknown."""

from alembic import op
from sqlalchemy import Boolean, Column, false

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("reach_calls", Column("late", Boolean, nullable=False, server_default=false()))

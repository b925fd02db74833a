"""Requests that routing has learned from."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, LargeBinary, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "reach_examples",
        Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        *[Column(name, Text, nullable=False) for name in ("tool", "user_id", "query", "source")],
        Column("created_at", Double, nullable=False),
        Column("encoder", Text),
        Column("vector", LargeBinary),
    )
    op.create_index("reach_examples_by_tool", "reach_examples", ["tool", "user_id", "source"])
    op.create_index("reach_examples_by_user", "reach_examples", ["user_id", "source"])

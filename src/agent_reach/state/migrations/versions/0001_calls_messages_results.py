"""Calls that wait for approval, conversations, and long results."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, Text

revision = "0001"
down_revision = None

_Serial = BigInteger().with_variant(Integer, "sqlite")


def upgrade() -> None:
    op.create_table(
        "reach_calls",
        Column("id", Text, primary_key=True),
        *_required("user_id", "conversation", "context", "tool", "fingerprint", "arguments", "digest", "status"),
        Column("created_at", Double, nullable=False),
        *[Column(name, Double) for name in ("expires_at", "decided_at", "ended_at")],
        *[Column(name, Text) for name in ("decided_by", "runner", "text", "value", "result_id")],
    )
    op.create_index("reach_calls_by_owner", "reach_calls", ["user_id", "conversation", "digest"])
    op.create_index("reach_calls_by_status", "reach_calls", ["status"])

    op.create_table(
        "reach_messages",
        Column("number", _Serial, primary_key=True),
        *_required("user_id", "conversation", "body"),
        Column("created_at", Double, nullable=False),
    )
    op.create_index("reach_messages_by_owner", "reach_messages", ["user_id", "conversation", "number"])

    op.create_table(
        "reach_results",
        Column("number", _Serial, primary_key=True),
        Column("id", Text, nullable=False, unique=True),
        Column("size", BigInteger, nullable=False),
        *_required("user_id", "conversation", "body"),
    )


def _required(*names: str) -> list[Column[str]]:
    return [Column(name, Text, nullable=False) for name in names]

"""The current schema of the state. A change here needs a migration, and a test checks that it has one."""

import re

import sqlalchemy
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Dialect,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    TypeDecorator,
    and_,
    false,
    true,
)
from typing_extensions import override

from agent_reach.types.context import ConversationKey

REVISION = "0017"
VERSION_TABLE = "reach_version"

_ESCAPED = re.compile("\x01([\x01\x02])")

metadata = MetaData()

# SQLite numbers rows by itself only for a plain INTEGER key.
_Serial = BigInteger().with_variant(Integer, "sqlite")


class _EscapedText(TypeDecorator[str]):
    """Text for PostgreSQL, which refuses NUL. The byte 0 is stored as the bytes 1 2, and the byte 1 as 1 1."""

    impl = sqlalchemy.Text
    cache_ok = True

    @override
    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        if value is None:
            return value
        return str(value).replace("\x01", "\x01\x01").replace("\0", "\x01\x02")

    @override
    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        if value is None:
            return value
        return _ESCAPED.sub(lambda pair: "\0" if pair[1] == "\x02" else "\x01", value)


Text = sqlalchemy.Text().with_variant(_EscapedText(), "postgresql")


def owner_columns(key: ConversationKey) -> dict[str, str]:
    """Return the columns that say whose a row is."""
    return {"tenant": key.tenant, "user_id": key.user, "conversation": key.conversation}


def owned_by(table: Table, key: ConversationKey) -> ColumnElement[bool]:
    """Return the condition that a row belongs to this conversation."""
    return (table.c.user_id == key.user) & (table.c.conversation == key.conversation) & (table.c.tenant == key.tenant)


def matching(table: Table, **filters: str | None) -> ColumnElement[bool]:
    """Return the condition that a row's columns have these values. A filter that is None matches all."""
    return and_(true(), *(table.c[name] == value for name, value in filters.items() if value is not None))


def _tenant(*, primary_key: bool = False) -> Column[str]:
    return Column("tenant", Text, primary_key=primary_key, nullable=False, server_default="")


calls = Table(
    "reach_calls",
    metadata,
    Column("id", Text, primary_key=True),
    Column("user_id", Text, nullable=False),
    Column("conversation", Text, nullable=False),
    Column("context", Text, nullable=False),
    Column("tool", Text, nullable=False),
    Column("fingerprint", Text, nullable=False),
    Column("arguments", Text, nullable=False),
    Column("digest", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("expires_at", Double),
    Column("decided_by", Text),
    Column("decided_at", Double),
    Column("runner", Text),  # the claim of the process that runs the call
    Column("ended_at", Double),
    Column("text", Text),
    Column("value", Text),
    Column("result_id", Text),
    Column("repeatable", Boolean, nullable=False, server_default=false()),  # it is safe to repeat, or has not begun
    Column("is_job", Boolean, nullable=False, server_default=false()),
    Column("cancel_asked", Boolean, nullable=False, server_default=false()),
    Column("resolved_by", Text),
    Column("progress", Text),  # null until a job begins
    Column("late", Boolean, nullable=False, server_default=false()),  # it ended after it was given up as unknown
    Column("workers_lost", Integer, nullable=False, server_default="0"),  # how many died after taking this job
    Column("blocked_at", Double),  # from when the same call is refused, until a new turn begins or time passes
    Column("untold", Boolean, nullable=False, server_default=false()),  # it happened, and its caller has not heard so
    _tenant(),
    Column("asked_arguments", Text),  # what the caller asked for, if the approver changed the arguments
    Column("asked_digest", Text),
    Column("erased", Boolean, nullable=False, server_default=false()),  # it is kept only so that it cannot be repeated
    Column("holder", Text),  # with `session`, the call's `Affinity`
    Column("session", Text),
    Column("resolved_at", Double),
    Column("program", Text),  # the id of the program that made this call; in a program's own row, its own id
    Column("position", Integer),  # the call's number in its program; in a program's own row, where it last paused
    Index("reach_calls_by_program", "program"),
    Index("reach_calls_by_asked_digest", "asked_digest"),
    Index("reach_calls_by_owner", "user_id", "conversation", "digest"),
    Index("reach_calls_by_status", "status"),
    Index("reach_calls_by_decision", "decided_at"),
    Index("reach_calls_by_resolution", "resolved_at"),
)

# What each call of an unfinished program has given it.
journal = Table(
    "reach_journal",
    metadata,
    Column("program", Text, primary_key=True),
    Column("position", Integer, primary_key=True, autoincrement=False),
    _tenant(),
    Column("user_id", Text, nullable=False),
    Column("conversation", Text, nullable=False),
    Column("answer", Text, nullable=False),
)

# A call's key has its `call_id`. A turn's has the number of the `last_message` before it, and its `reply`.
idempotency_keys = Table(
    "reach_idempotency_keys",
    metadata,
    Column("user_id", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("digest", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("call_id", Text),
    Column("last_message", BigInteger),
    Column("reply", Text),
    _tenant(primary_key=True),
    Column("conversation", Text, nullable=False, server_default=""),
    Index("reach_idempotency_keys_by_age", "created_at"),
)

messages = Table(
    "reach_messages",
    metadata,
    Column("number", _Serial, primary_key=True),
    Column("user_id", Text, nullable=False),
    Column("conversation", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("body", Text, nullable=False),
    _tenant(),
    Column("request_key", Text),  # the idempotency key of the turn that added it
    Index("reach_messages_by_owner", "user_id", "conversation", "number"),
)

results = Table(
    "reach_results",
    metadata,
    Column("number", _Serial, primary_key=True),
    Column("id", Text, nullable=False, unique=True),
    Column("user_id", Text, nullable=False),
    Column("conversation", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("body", Text, nullable=False),
    _tenant(),
)

examples = Table(
    "reach_examples",
    metadata,
    Column("number", _Serial, primary_key=True),
    Column("tool", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("query", Text, nullable=False),
    Column("source", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("encoder", Text),
    Column("vector", LargeBinary),
    _tenant(),
    Column("conversation", Text, nullable=False, server_default=""),
    Index("reach_examples_by_tool", "tool", "user_id", "source"),
    Index("reach_examples_by_user", "user_id", "source"),
)

auto_approved = Table(
    "reach_allowed",
    metadata,
    Column("tool", Text, primary_key=True),
    Column("fingerprint", Text, nullable=False),
    Column("decided_by", Text),
    Column("decided_at", Double, nullable=False),
    _tenant(primary_key=True),
)

# An empty `client_session` means always. `conversation` is empty unless there is no user.
user_approvals = Table(
    "reach_user_approvals",
    metadata,
    Column("number", _Serial, primary_key=True),
    _tenant(),
    Column("user_id", Text, nullable=False),
    Column("conversation", Text, nullable=False),
    Column("tool", Text, nullable=False),
    Column("fingerprint", Text, nullable=False),
    Column("client_session", Text, nullable=False),
    Column("expires_at", Double),
    Column("decided_by", Text),
    Column("decided_at", Double, nullable=False),
    Index("reach_user_approvals_by_user", "user_id", "tool"),
)

handovers = Table(
    "reach_handovers",
    metadata,
    Column("id", Text, primary_key=True),
    _tenant(),
    Column("user_id", Text, nullable=False),
    Column("conversation", Text, nullable=False),
    Column("call_id", Text, nullable=False),
    Column("holder", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("approval", Text, nullable=False),
    Column("taken", Boolean, nullable=False),
    Column("reply", Text),
)

runs = Table(
    "reach_runs",
    metadata,
    Column("id", Text, primary_key=True),
    Column("user_id", Text, nullable=False),
    Column("conversation", Text, nullable=False),
    Column("context", Text, nullable=False),
    Column("digest", Text, nullable=False),
    Column("body", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("runner", Text),
    Column("created_at", Double, nullable=False),
    _tenant(),
    Index("reach_runs_by_owner", "user_id", "conversation"),
)

steps = Table(
    "reach_steps",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("body", Text, nullable=False),
)

pins = Table(
    "reach_pins",
    metadata,
    Column("tool", Text, primary_key=True),
    Column("server", Text, nullable=False),
    Column("accepted", Text, nullable=False),
    Column("offered", Text),
    Column("decided_by", Text),
    Column("decided_at", Double, nullable=False),
)

approval_tokens = Table(
    "reach_receipts",
    metadata,
    Column("approval", Text, primary_key=True),
    Column("call_id", Text, nullable=False),
)

events = Table(
    "reach_events",
    metadata,
    Column("number", _Serial, primary_key=True),
    Column("at", Double, nullable=False),
    *(Column(name, Text, nullable=False) for name in ("kind", "user_id", "conversation", "tool", "status", "data")),
    _tenant(),
    Index("reach_events_by_kind", "kind", "at"),
    Index("reach_events_by_conversation", "user_id", "conversation", "tenant", "at"),
    sqlite_autoincrement=True,  # blocks refer to numbers, so none may be given out twice
)

# The full-text index of events/search_index.py. Each database has its own kind, so it is not in `metadata`.
EVENT_TERMS = "reach_event_terms"


@sqlalchemy.event.listens_for(events, "after_create")
def _create_index_in_memory(_: Table, connection: sqlalchemy.Connection, **__: object) -> None:
    connection.exec_driver_sql(
        f"CREATE VIRTUAL TABLE {EVENT_TERMS} USING fts5(terms, tokenize=ascii, detail=none, columnsize=0)"
    )
    connection.exec_driver_sql(
        "CREATE TRIGGER reach_event_deleted AFTER DELETE ON reach_events "
        f"BEGIN DELETE FROM {EVENT_TERMS} WHERE rowid = old.number; END"
    )


event_blocks = Table(
    "reach_event_blocks",
    metadata,
    Column("last_number", BigInteger, primary_key=True, autoincrement=False),
    Column("first_at", Double, nullable=False),
    Column("last_at", Double, nullable=False),
    Column("tools", Text, nullable=False),
    Column("facts", LargeBinary, nullable=False),  # the packed samples of events/samples.py
)

conversation_locks = Table(
    "reach_floors",
    metadata,
    Column("user_id", Text, primary_key=True),
    Column("conversation", Text, primary_key=True),
    Column("claim", Text, nullable=False),
    _tenant(primary_key=True),
)

# Whose words were erased lately, so that other processes forget them too.
erasures = Table(
    "reach_erasures",
    metadata,
    Column("at", Double, nullable=False),
    Column("digest", Text, nullable=False),
)

# The webhooks that have not been delivered yet.
outbox = Table(
    "reach_outbox",
    metadata,
    Column("id", Text, primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("receiver", "user_id", "conversation", "type", "data")),
    _tenant(),
    Column("created_at", Double, nullable=False),
    Column("due_at", Double, nullable=False),
    Column("failures", Integer, nullable=False, server_default="0"),
    Column("runner", Text),  # the claim of the process that is sending it
    Index("reach_outbox_by_receiver", "receiver", "due_at"),
)

# OAuth tokens for MCP servers, and the sign-ins under way. They belong to no conversation.
credentials = Table(
    "reach_credentials",
    metadata,
    Column("key", Text, primary_key=True),
    Column("server", Text, nullable=False),
    Column("user_id", Text, nullable=False),
    Column("conversation", Text, nullable=False),
    Column("value", LargeBinary, nullable=False),  # encrypted
    Column("expires_at", Double),
    _tenant(),
)

# Who is signed in to the console. A session belongs to no conversation.
console_sessions = Table(
    "reach_console_sessions",
    metadata,
    Column("key", Text, primary_key=True),
    *(Column(name, Text, nullable=False) for name in ("user_id", "conversation", "scopes")),
    Column("expires_at", Double, nullable=False),
    _tenant(),
)

# What the console's forms did lately, for the pages to which they lead.
console_notices = Table(
    "reach_console_notices",
    metadata,
    Column("key", Text, primary_key=True),
    Column("data", Text, nullable=False),
    Column("expires_at", Double, nullable=False),
)

breakers = Table(
    "reach_breakers",
    metadata,
    Column("tool", Text, primary_key=True),
    Column("failures", Integer, nullable=False),
    Column("open_until", Double),
)

# When recent calls to tools with a rate limit started.
starts = Table(
    "reach_starts",
    metadata,
    Column("tool", Text, nullable=False),
    Column("at", Double, nullable=False),
    Column("subject", Text, nullable=False, server_default=""),  # a hash of the user or tenant that the limit is for
    Index("reach_starts_by_tool", "tool", "at"),
)

"""The full-text index of events, which starts empty and is filled in the background, and one to list conversations."""

from alembic import op

revision = "0017"
down_revision = "0016"

_STATEMENTS = {
    "sqlite": (
        "CREATE VIRTUAL TABLE reach_event_terms USING fts5(terms, tokenize=ascii, detail=none, columnsize=0)",
        "CREATE TRIGGER reach_event_deleted AFTER DELETE ON reach_events "
        "BEGIN DELETE FROM reach_event_terms WHERE rowid = old.number; END",
    ),
    "postgresql": (
        "CREATE TABLE reach_event_terms "
        "(number bigint PRIMARY KEY REFERENCES reach_events ON DELETE CASCADE, terms tsvector NOT NULL)",
        "CREATE INDEX reach_event_terms_by_term ON reach_event_terms USING gin (terms)",
    ),
}


def upgrade() -> None:
    op.create_index("reach_events_by_conversation", "reach_events", ["user_id", "conversation", "tenant", "at"])
    op.drop_index("reach_events_by_owner", "reach_events")
    for statement in _STATEMENTS[op.get_bind().dialect.name]:
        op.execute(statement)

"""Stores what the console's replicas share: who is signed in, and the notices that report what a form did."""

import hashlib
import json
import time

from sqlalchemy import Table, select

from agent_reach.state.database import Database
from agent_reach.state.tables import console_notices, console_sessions, owner_columns
from agent_reach.types.context import Caller, Context


class ConsoleStore:
    """The transactions on sessions and notices. Each is stored under a hash, so the state holds no cookie."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add_session(self, cookie: str, context: Context, expires_at: float) -> None:
        """Store the session of this user."""
        person = owner_columns(Caller.of(context, None).conversation_key)
        self._add(console_sessions, cookie, expires_at, scopes=json.dumps(sorted(context.scopes)), **person)

    def session(self, cookie: str) -> Context | None:
        """Return whose session this is, unless it has ended."""
        row = self._find(console_sessions, cookie)
        return Context(row["user_id"], json.loads(row["scopes"]), tenant=row["tenant"] or None) if row else None

    def end_session(self, cookie: str) -> None:
        """Delete a session. If that raises `StateError`, it is tried again until the state is back."""

        def delete() -> None:
            with self._database.transaction(about="console") as connection:
                connection.execute(console_sessions.delete().filter_by(key=_key(cookie)))

        with self._database.retry_queue.on_failure(delete):
            delete()

    def add_notice(self, name: str, data: str, expires_at: float) -> None:
        """Store a notice."""
        self._add(console_notices, name, expires_at, data=data)

    def notice(self, name: str) -> str | None:
        """Return a notice, unless it has expired."""
        return self._find(console_notices, name).get("data")

    def _add(self, table: Table, name: str, expires_at: float, **columns: str) -> None:
        with self._database.transaction(about="console") as connection:
            connection.execute(table.delete().where(table.c.expires_at < time.time()))
            connection.execute(table.insert().values(key=_key(name), expires_at=expires_at, **columns))

    def _find(self, table: Table, name: str) -> dict[str, str]:
        query = select(table).where(table.c.key == _key(name), table.c.expires_at > time.time())
        with self._database.transaction(writing=False) as connection:
            row = connection.execute(query).first()
        return row._asdict() if row else {}


def _key(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()

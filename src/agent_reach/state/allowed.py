"""High-risk tools that a person has allowed to run without asking, for as long as their definition stays the same."""

import time

from sqlalchemy import select

from agent_reach.catalog.tool import Tool
from agent_reach.state.database import Database
from agent_reach.state.tables import allowed


class Allowed:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, tool: Tool, by: str | None) -> None:
        row = {"tool": tool.key, "fingerprint": tool.fingerprint, "decided_by": by, "decided_at": time.time()}
        with self._database.transaction(about=("allowed", tool.key)) as connection:
            connection.execute(allowed.delete().filter_by(tool=tool.key))
            connection.execute(allowed.insert(), row)

    def holds(self, tool: Tool) -> bool:
        with self._database.transaction(writing=False) as connection:
            return bool(
                connection.scalar(select(allowed.c.tool).filter_by(tool=tool.key, fingerprint=tool.fingerprint))
            )

    def names(self) -> list[str]:
        with self._database.transaction(writing=False) as connection:
            return list(connection.scalars(select(allowed.c.tool).order_by(allowed.c.tool)))

    def remove(self, name: str) -> bool:
        """A name without a version means all of its versions."""
        named = (allowed.c.tool == name) | allowed.c.tool.startswith(f"{name}@", autoescape=True)
        with self._database.transaction() as connection:
            return connection.execute(allowed.delete().where(named)).rowcount > 0

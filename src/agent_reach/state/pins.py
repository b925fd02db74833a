"""Stores the accepted definition of each MCP tool, and any different one that its server offers."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from sqlalchemy import select

from agent_reach.state.database import Database
from agent_reach.state.tables import pins


class Pin(NamedTuple):
    """A tool's accepted definition, and the different one that its server offers, if any. Both are JSON text."""

    tool: str
    accepted: str
    offered: str | None


class PinStore:
    """The transactions on the table of pins."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def compare(self, server: str, listed: Mapping[str, str]) -> dict[str, str]:
        """Record the definitions that a server lists, and return those that were already accepted, by tool name.

        A tool that is seen for the first time is pinned as it is. A pin outlives its tool, since a server could
        otherwise change a tool by removing it for a moment.
        """
        with self._database.transaction(about=("pins", server)) as connection:
            known = {row.tool: row for row in connection.execute(select(pins).filter_by(server=server))}
            new = [{"server": server, "tool": tool, "accepted": listed[tool]} for tool in listed.keys() - known]
            if new:
                connection.execute(pins.insert().values(decided_at=time.time()), new)
            for tool, row in known.items():
                offered = None if listed.get(tool) == row.accepted else listed.get(tool)
                if offered != row.offered:
                    connection.execute(pins.update().filter_by(tool=tool).values(offered=offered))
        return {tool: row.accepted for tool, row in known.items()}

    def changed(self) -> list[Pin]:
        """Return the pins of the tools whose server offers a different definition, sorted by name."""
        query = select(pins.c.tool, pins.c.accepted, pins.c.offered).where(pins.c.offered.is_not(None))
        with self._database.transaction(writing=False) as connection:
            return [Pin(*row) for row in connection.execute(query.order_by(pins.c.tool))]

    def get(self, tool: str) -> Pin | None:
        """Return the pin of a tool, if it has one."""
        query = select(pins.c.tool, pins.c.accepted, pins.c.offered).filter_by(tool=tool)
        with self._database.transaction(writing=False) as connection:
            return next((Pin(*row) for row in connection.execute(query)), None)

    def accept(self, pin: Pin, by: str | None) -> bool:
        """Accept the offered definition. False if the pin has changed since it was read."""
        decision = {"accepted": pin.offered, "offered": None, "decided_by": by, "decided_at": time.time()}
        with self._database.transaction() as connection:
            return connection.execute(pins.update().filter_by(**pin._asdict()).values(decision)).rowcount == 1

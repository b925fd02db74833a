"""The messages of each conversation."""

import json
import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import func, select

from agent_reach.catalog.context import Owner
from agent_reach.errors import StateError
from agent_reach.state.database import Database
from agent_reach.state.floors import holder_in
from agent_reach.state.tables import messages

MAX_IN_MEMORY = 100_000


class Messages:
    """A file keeps every message. Memory keeps the newest `MAX_IN_MEMORY`, over all conversations."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def append(self, owner: Owner, bodies: Sequence[dict[str, Any]], claim: str | None = None) -> None:
        """`claim` is the turn's hold on the floor, which it loses if its process is taken for dead."""
        shared = {"user_id": owner.user, "conversation": owner.conversation, "created_at": time.time()}
        with self._database.transaction(about=owner) as connection:
            if claim is not None and holder_in(connection, owner) != claim:
                raise StateError("Another process has taken this conversation over, so this turn has ended.")
            connection.execute(messages.insert(), [shared | {"body": json.dumps(body)} for body in bodies])
            if self._database.is_in_memory:
                newest = select(func.max(messages.c.number)).scalar_subquery()
                connection.execute(messages.delete().where(messages.c.number <= newest - MAX_IN_MEMORY))

    def latest(self, owner: Owner, count: int) -> list[dict[str, Any]]:
        """The last `count` messages, oldest first."""
        query = select(messages.c.body).filter_by(user_id=owner.user, conversation=owner.conversation)
        with self._database.transaction(writing=False) as connection:
            bodies = connection.scalars(query.order_by(messages.c.number.desc()).limit(count)).all()
        return [json.loads(body) for body in reversed(bodies)]

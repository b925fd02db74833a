"""Which turn has the floor in a conversation, among all the processes that share the state."""

from functools import partial

from sqlalchemy import Connection, select

from agent_reach.catalog.context import Owner
from agent_reach.state.database import Database
from agent_reach.state.tables import floors


class Floors:
    def __init__(self, database: Database) -> None:
        self._database = database

    def take(self, owner: Owner) -> str | None:
        """The claim to give back. None while a living process has the floor."""
        claim, whose = self._database.new_claim(), _whose(owner)
        with self._database.claiming(partial(self._delete, owner, claim), about=owner) as connection:
            if (holder := holder_in(connection, owner)) and self._database.holds(holder, connection):
                return None
            connection.execute(floors.delete().filter_by(**whose))
            connection.execute(floors.insert(), whose | {"claim": claim})
        return claim

    def give_back(self, owner: Owner, claim: str) -> None:
        self._database.errands.insist(partial(self._delete, owner, claim))

    def _delete(self, owner: Owner, claim: str) -> None:
        with self._database.transaction(about=owner, synced=False) as connection:
            connection.execute(floors.delete().filter_by(**_whose(owner), claim=claim))


def holder_in(connection: Connection, owner: Owner) -> str | None:
    claim: str | None = connection.scalar(select(floors.c.claim).filter_by(**_whose(owner)))
    return claim


def _whose(owner: Owner) -> dict[str, str]:
    return {"user_id": owner.user, "conversation": owner.conversation}

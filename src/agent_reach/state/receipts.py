"""Which call of the ledger an approval was spent on, where it was given in another framework."""

from sqlalchemy import select

from agent_reach.state.database import Database
from agent_reach.state.tables import calls, receipts


class Receipts:
    def __init__(self, database: Database) -> None:
        self._database = database

    def call_of(self, approval: str) -> str | None:
        with self._database.transaction(writing=False) as connection:
            call_id: str | None = connection.scalar(select(receipts.c.call_id).filter_by(approval=approval))
            return call_id

    def spend(self, approval: str, call_id: str) -> bool:
        """False if someone else was first."""
        with self._database.transaction(about=("receipt", approval)) as connection:
            if connection.scalar(select(receipts.c.call_id).filter_by(approval=approval)):
                return False
            if self._database.is_in_memory:  # in memory, the ledger forgets old calls
                connection.execute(receipts.delete().where(receipts.c.call_id.not_in(select(calls.c.id))))
            connection.execute(receipts.insert(), {"approval": approval, "call_id": call_id})
            return True

    def give_back(self, approval: str) -> None:
        with self._database.transaction() as connection:
            connection.execute(receipts.delete().filter_by(approval=approval))

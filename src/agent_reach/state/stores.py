"""Everything that is kept in the database."""

from pathlib import Path

from sqlalchemy import select

from agent_reach.state.allowed import Allowed
from agent_reach.state.calls import Calls
from agent_reach.state.database import Database
from agent_reach.state.examples import Examples
from agent_reach.state.jobs import Jobs
from agent_reach.state.messages import Messages
from agent_reach.state.pins import Pins
from agent_reach.state.results import Results
from agent_reach.state.runners import Runners
from agent_reach.state.runs import Runs
from agent_reach.state.tables import calls, receipts


class Stores:
    def __init__(self, path: Path | None) -> None:
        self._database = Database(path)
        self._runners = Runners(path)
        self.allowed = Allowed(self._database)
        self.calls = Calls(self._database, self._runners)
        self.examples = Examples(self._database)
        self.jobs = Jobs(self._database)
        self.messages = Messages(self._database)
        self.pins = Pins(self._database)
        self.receipts = Receipts(self._database)
        self.results = Results(self._database)
        self.runs = Runs(self._database, self._runners)

    def close(self) -> None:
        self._runners.close()
        self._database.close()


class Receipts:
    """Which call of the ledger an approval was spent on, where it was given in another framework."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def call_of(self, approval: str) -> str | None:
        with self._database.transaction(writing=False) as connection:
            call_id: str | None = connection.scalar(select(receipts.c.call_id).filter_by(approval=approval))
            return call_id

    def spend(self, approval: str, call_id: str) -> bool:
        """False if someone else was first."""
        with self._database.transaction() as connection:
            if connection.scalar(select(receipts.c.call_id).filter_by(approval=approval)):
                return False
            if self._database.path is None:  # in memory, the ledger forgets old calls
                connection.execute(receipts.delete().where(receipts.c.call_id.not_in(select(calls.c.id))))
            connection.execute(receipts.insert(), {"approval": approval, "call_id": call_id})
            return True

    def give_back(self, approval: str) -> None:
        with self._database.transaction() as connection:
            connection.execute(receipts.delete().filter_by(approval=approval))

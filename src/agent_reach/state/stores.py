"""Everything that is kept in the database."""

from agent_reach.config import ReachConfig
from agent_reach.state.allowed import Allowed
from agent_reach.state.calls import Calls
from agent_reach.state.database import Database
from agent_reach.state.events.journal import Journal
from agent_reach.state.events.store import Events, Retention
from agent_reach.state.examples import Examples
from agent_reach.state.floors import Floors
from agent_reach.state.jobs import Jobs
from agent_reach.state.location import Location
from agent_reach.state.messages import Messages
from agent_reach.state.pins import Pins
from agent_reach.state.receipts import Receipts
from agent_reach.state.results import Results
from agent_reach.state.runs import Runs
from agent_reach.state.sqlite import Sqlite

MAX_EVENTS_IN_MEMORY = 50_000


class Stores:
    """`queue` and `brakes` are there on PostgreSQL alone."""

    def __init__(self, location: Location, config: ReachConfig, journal: Journal) -> None:
        self._database = database = _database_at(location)
        self._for_events = Sqlite(location.path) if location.path else database  # so that no call waits behind them
        most = min(config.max_events, MAX_EVENTS_IN_MEMORY) if location.is_in_memory else config.max_events
        self.allowed = Allowed(database)
        self.runs = Runs(database)
        self.calls = Calls(database, journal, self.runs)
        self.events = Events(self._for_events, Retention(config.event_days * 86_400, most))
        self.examples = Examples(database)
        self.floors = Floors(database)
        self.jobs = Jobs(database)
        self.messages = Messages(database)
        self.pins = Pins(database)
        self.receipts = Receipts(database)
        self.results = Results(database)
        if location.url is not None:
            from agent_reach.state.postgres.brakes import Brakes
            from agent_reach.state.postgres.database import Postgres
            from agent_reach.state.postgres.queue import Queue

            assert isinstance(database, Postgres)
            self.brakes, self.queue = Brakes(database), Queue(database, self.calls)

    def open(self) -> None:
        """Now, and not at the first use."""
        with self._database.transaction(writing=False):
            pass

    def close(self) -> None:
        self._database.close()
        self._for_events.close()


def _database_at(location: Location) -> Database:
    if location.url is None:
        return Sqlite(location.path)
    from agent_reach.state.postgres.database import Postgres

    return Postgres(location)

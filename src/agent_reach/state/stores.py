"""Everything that is kept in the database."""

from pathlib import Path

from agent_reach.config import ReachConfig
from agent_reach.state.allowed import Allowed
from agent_reach.state.calls import Calls
from agent_reach.state.database import Database
from agent_reach.state.events.journal import Journal
from agent_reach.state.events.store import Events, Retention
from agent_reach.state.examples import Examples
from agent_reach.state.jobs import Jobs
from agent_reach.state.messages import Messages
from agent_reach.state.pins import Pins
from agent_reach.state.receipts import Receipts
from agent_reach.state.results import Results
from agent_reach.state.runners import Runners
from agent_reach.state.runs import Runs

MAX_EVENTS_IN_MEMORY = 50_000


class Stores:
    def __init__(self, path: Path | None, config: ReachConfig, journal: Journal) -> None:
        self._database = Database(path)
        self._for_events = Database(path) if path else self._database  # so that no call waits behind its events
        most = config.max_events if path else min(config.max_events, MAX_EVENTS_IN_MEMORY)
        self.events = Events(self._for_events, Retention(config.event_days * 86_400, most))
        self._runners = Runners(path)
        self.allowed = Allowed(self._database)
        self.calls = Calls(self._database, self._runners, journal)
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
        self._for_events.close()

"""Everything that is kept in the database."""

from pathlib import Path

from agent_reach.state.calls import Calls
from agent_reach.state.database import Database
from agent_reach.state.examples import Examples
from agent_reach.state.messages import Messages
from agent_reach.state.results import Results
from agent_reach.state.runners import Runners


class Stores:
    def __init__(self, path: Path | None) -> None:
        self._database = Database(path)
        self._runners = Runners(path)
        self.calls = Calls(self._database, self._runners)
        self.examples = Examples(self._database)
        self.messages = Messages(self._database)
        self.results = Results(self._database)

    def close(self) -> None:
        self._runners.close()
        self._database.close()

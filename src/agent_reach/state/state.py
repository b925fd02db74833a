"""The stores of one `Reach`. A program that keeps nothing never imports SQLAlchemy."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING

from agent_reach.config import ReachConfig
from agent_reach.errors import ConfigError
from agent_reach.state.events.journal import Journal
from agent_reach.state.turns import Turns

if TYPE_CHECKING:
    from agent_reach.state.stores import Stores


class State:
    """`turns` lives in this process. The methods of `stores` block, so async code calls them in a thread."""

    def __init__(self, config: ReachConfig) -> None:
        self._config, location = config, config.state
        if location and "://" in location:
            raise ConfigError(f"state must be the path of a SQLite file, not a {location.partition(':')[0]} URL.")
        self.path = None if location in (None, "", ":memory:") else Path(str(location)).expanduser().resolve()
        self.turns = Turns()
        self.journal = Journal(config, lambda batch: self.stores.events.add(batch), is_lazy=self.path is None)
        self.lessons = 0  # how often this process has changed what is learned
        self._stores: Stores | None = None
        self._lock = threading.Lock()

    @property
    def exists(self) -> bool:
        """Whether there is anything to read. Reading alone should not create a state."""
        return self._stores is not None or (self.path is not None and self.path.exists())

    @property
    def stores(self) -> "Stores":
        with self._lock:
            if self._stores is None:
                from agent_reach.state.stores import Stores

                self._stores = Stores(self.path, self._config, self.journal)
            return self._stores

    def close(self) -> None:
        self.journal.close()
        if self._stores is not None:
            self._stores.close()

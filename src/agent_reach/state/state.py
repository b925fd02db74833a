"""The entry point to the state of one `Reach`. The stores load lazily, so a program may never import SQLAlchemy."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from agent_reach import forks
from agent_reach.background import start_thread
from agent_reach.config import ReachConfig
from agent_reach.errors import NewerStateError, StateError, needing_extra
from agent_reach.state.events.writer import EventWriter
from agent_reach.state.location import Location
from agent_reach.state.turns import Turns, TurnState
from agent_reach.types.context import ConversationKey, KeyMatcher, Owners

if TYPE_CHECKING:
    from agent_reach.state.stores import Stores

_SECONDS_TO_LIFT = 0.5
_SECONDS_OF_CLOCK_SKEW = 60


class State:
    """The stores, the event writer and the recent turns of one `Reach`.

    `turns` lives only in this process. The methods of `stores` block. Each part that keeps users' words in memory adds
    a callback to `on_erase`, which is given a function that says which conversations to forget.
    """

    def __init__(self, config: ReachConfig) -> None:
        self._config = config
        self.location = Location.of(config.state)
        if self.location.url is not None:
            with needing_extra("postgres", "A PostgreSQL state"):
                import procrastinate  # noqa: F401

                from agent_reach.state.postgres.connection import conninfo_of
            conninfo_of(self.location.url)
        self.options = self.location.options  # read at once, since the settings may be edited later
        self.turns = Turns()
        self.events = EventWriter(
            config, lambda batch: self.stores.events.add(batch), is_lazy=self.location.is_in_memory
        )
        self.events.index_more = lambda: self._stores is not None and self._stores.event_search.index_more()
        self.on_erase: list[Callable[[KeyMatcher], None]] = [self.turns.forget, self.events.forget_secrets]
        self.on_webhook: Callable[[], None] = lambda: None  # called when this process has added one to the outbox
        self._erasures_read_at = time.time()
        self._erasures_seen: set[tuple[float, str]] = set()
        self.examples_version = 0  # how often this process has changed what is learned
        self.times_closed = 0
        self._stores: Stores | None = None
        self._lock = forks.Lock()

    @property
    def exists(self) -> bool:
        """Whether there is anything to read. Reading alone should not create a state."""
        return bool(self._stores or self.location.url or (self.location.path and self.location.path.exists()))

    @cached_property
    def stores(self) -> "Stores":
        """The stores, which are created on first use."""
        with self._lock:
            self._stores = self._stores or self.new_stores()
            self._stores.outbox.on_added = self.on_webhook
            return self._stores

    def new_stores(self) -> "Stores":
        """Return stores with connections of their own, which the caller must close."""
        from agent_reach.state.stores import Stores

        return Stores(self.location, self._config, self.events)

    def begin_turn(self, key: ConversationKey, request: str) -> list[TurnState]:
        """Start a turn in every process, and return the turns before it that this one knows. This blocks briefly.

        If the state is down, the last turn's writes stay blocked until their time is up.
        """
        if self.exists:
            stores, now = self.stores, time.time()

            def catch_up() -> None:
                stores.ledger.lift_blocks(key, now)
                self.forget_erased()

            with suppress(StateError, TimeoutError):  # routing must go on while the state is locked
                start_thread(catch_up).result(_SECONDS_TO_LIFT)
        return self.turns.begin(key, request)

    def erase(self, owners: Owners) -> None:
        """Erase what is stored of these owners. Other processes forget them when they next begin a turn."""
        self.events.flush()
        self.stores.erasures.erase(owners)
        self.forget_erased()

    def problem(self) -> str | None:
        """Return why the state cannot be used at the moment, or None if it can. Raises `NewerStateError`."""
        try:
            self.stores.open()
        except NewerStateError:
            raise
        except StateError as error:
            return str(error)
        return None

    def close(self) -> None:
        """Stop the event writer and close the database. A later use opens it again."""
        self.times_closed += 1
        self.events.close()
        if self._stores is not None:
            self._stores.close()

    def forget_erased(self) -> None:
        """Forget whatever any process has erased lately. This blocks."""
        now = time.time()
        recent = self.stores.erasures.since(self._erasures_read_at - _SECONDS_OF_CLOCK_SKEW)
        if digests := {digest for _, digest in recent - self._erasures_seen}:
            for forget in self.on_erase:
                forget(lambda key: any(owners.digest in digests for owners in Owners.including(key)))
            self.stores.forget_statements()
        self._erasures_read_at, self._erasures_seen = now, recent

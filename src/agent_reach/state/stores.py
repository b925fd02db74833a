"""Creates the database for a location, and all the stores on top of it."""

from agent_reach.config import ReachConfig
from agent_reach.state.approvals import ApprovalTokenStore, AutoApprovedTools, UserApprovalStore
from agent_reach.state.console import ConsoleStore
from agent_reach.state.conversations import ConversationLocks, MessageStore
from agent_reach.state.credentials import CredentialStore
from agent_reach.state.database import Database
from agent_reach.state.decisions import DecisionStore
from agent_reach.state.erasure import ErasureStore
from agent_reach.state.events.search import EventSearch
from agent_reach.state.events.store import EventStore, Retention
from agent_reach.state.events.writer import EventWriter
from agent_reach.state.examples import ExampleStore
from agent_reach.state.handovers import HandoverStore
from agent_reach.state.idempotency import IdempotencyStore
from agent_reach.state.jobs import JobStore
from agent_reach.state.ledger import LedgerStore
from agent_reach.state.location import Location
from agent_reach.state.outbox import Outbox
from agent_reach.state.pins import PinStore
from agent_reach.state.programs import ProgramStore
from agent_reach.state.results import ResultStore
from agent_reach.state.runs import RunStore
from agent_reach.state.sqlite import Sqlite

MAX_EVENTS_IN_MEMORY = 50_000


class Stores:
    """All the stores of one database. `queue` and `throttle` exist only on PostgreSQL."""

    def __init__(self, location: Location, config: ReachConfig, events: EventWriter) -> None:
        self._database = database = _database_at(location)
        self._for_events = Sqlite(location.path) if location.path else database  # so no call waits for events
        max_events = min(config.max_events, MAX_EVENTS_IN_MEMORY) if location.is_in_memory else config.max_events
        self.auto_approved = AutoApprovedTools(database)
        self.user_approvals = UserApprovalStore(database)
        self.handovers = HandoverStore(database)
        self.runs = RunStore(database)
        self.idempotency = IdempotencyStore(database)
        self.outbox = Outbox(database, events, config.webhooks)
        self.ledger = LedgerStore(database, events, self.outbox, self.runs, self.idempotency, config.repeat_window)
        self.programs = ProgramStore(database, self.ledger, self.idempotency, self.outbox)
        self.decisions = DecisionStore(database)
        self.events = EventStore(self._for_events, Retention(config.event_days * 86_400, max_events))
        self.event_search = EventSearch(self._for_events, self.events)
        self.examples = ExampleStore(database)
        self.erasures = ErasureStore(database)
        self.locks = ConversationLocks(database)
        self.jobs = JobStore(database, self.outbox)
        self.messages = MessageStore(database)
        self.credentials = CredentialStore(database)
        self.console = ConsoleStore(database)
        self.pins = PinStore(database)
        self.approval_tokens = ApprovalTokenStore(database)
        self.results = ResultStore(database)
        if location.url is not None:
            from agent_reach.state.postgres.database import Postgres
            from agent_reach.state.postgres.queue import JobQueue
            from agent_reach.state.postgres.throttle import ThrottleStore

            assert isinstance(database, Postgres)
            self.throttle, self.queue = ThrottleStore(database), JobQueue(database, self.ledger, self.outbox)

    def open(self) -> None:
        """Open the database now instead of at its first use. Raises `StateError`."""
        with self._database.transaction(writing=False):
            pass

    def forget_statements(self) -> None:
        """Empty the caches of statements, which hold some of the values that were stored."""
        self._database.forget_statements()
        self._for_events.forget_statements()

    def close(self) -> None:
        """Close the database's connections."""
        self._database.close()
        self._for_events.close()


def _database_at(location: Location) -> Database:
    if location.url is None:
        return Sqlite(location.path)
    from agent_reach.state.postgres.database import Postgres

    return Postgres(location)

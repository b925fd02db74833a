"""What the stores need of a database, whether it is SQLite or PostgreSQL."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from sqlalchemy import Connection, inspect

from agent_reach.errors import NewerStateError
from agent_reach.state.errands import Errand, Errands
from agent_reach.state.tables import REVISION, VERSION_TABLE


class Database(ABC):
    """Opened by the first transaction, and again after `close` or a fork. `name` is fit to show."""

    def __init__(self, name: str, *, is_in_memory: bool = False) -> None:
        self.name = name
        self.is_in_memory = is_in_memory
        self.errands = Errands()

    @abstractmethod
    def transaction(
        self, *, writing: bool = True, about: object = None, synced: bool = True
    ) -> AbstractContextManager[Connection]:
        """Writers `about` one thing exclude each other from the start, so what they read of it stays true.

        One that is not `synced` does not wait for the disk: it survives a crash of the process, but not a power cut.
        Raises `StateError`, after which it is not known whether the transaction was committed.
        """

    @property
    def is_at_hand(self) -> bool:
        """Whether `write_at_once` is worth a try."""
        return False

    def write_at_once(self, statement: str, values: Mapping[str, Any]) -> bool:
        """One statement as its own transaction, unless that would mean waiting for another. True if it wrote a row.

        It outlives the process from then on, and is flushed to the disk a moment later.
        Raises `StateError`, as `transaction` does.
        """
        return False

    @abstractmethod
    def own_id(self) -> str:
        """Names this process, which counts as alive from now until `close`."""

    @abstractmethod
    def is_alive(self, runner: str, connection: Connection) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...

    def new_claim(self) -> str:
        """Stands for one piece of this process's work, in whichever row it is written."""
        return f"{self.own_id()}/{secrets.token_hex(6)}"

    @contextmanager
    def claiming(self, undo: Errand, *, about: object) -> Iterator[Connection]:
        """A transaction whose commit, if it seems to fail, is undone later, since it may have gone through."""
        with ExitStack() as committing, self.transaction(about=about) as connection:
            yield connection
            committing.enter_context(self.errands.on_failure(undo))

    def holds(self, claim: str, connection: Connection) -> bool:
        return self.is_alive(claim.partition("/")[0], connection)

    def _needs_migrating(self, connection: Connection) -> bool:
        found = ""
        if inspect(connection).has_table(VERSION_TABLE):
            found = connection.exec_driver_sql(f"SELECT version_num FROM {VERSION_TABLE}").scalar() or ""
        if found > REVISION:
            raise NewerStateError(
                f"{self.name} was written by a newer Agent-Reach (format {found}; this one reads up to {REVISION}). "
                "Upgrade Agent-Reach. It has not been changed."
            )
        return found < REVISION

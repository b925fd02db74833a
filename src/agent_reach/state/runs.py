"""Stores the runs of plans and their steps. Only one process at a time can claim a run."""

import json
import secrets
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, select

from agent_reach import forks
from agent_reach.errors import StateError
from agent_reach.state.database import Database
from agent_reach.state.records import caller_from_row
from agent_reach.state.tables import owned_by, owner_columns, runs, steps
from agent_reach.types.call import Status
from agent_reach.types.context import Caller, ConversationKey, stored_context

MAX_IN_MEMORY = 1000

_FINISHED = (Status.OK, Status.FAILED)


class StoredRun(NamedTuple):
    """A run without its steps. `goal` is empty unless a model writes the steps."""

    id: str
    caller: Caller
    goal: str
    variables: dict[str, Any]


class RunStore:
    """The transactions on the tables of runs and steps.

    A state in memory keeps the unfinished runs and the newest `MAX_IN_MEMORY` others. Any other keeps every run.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._claims: dict[str, str] = {}
        forks.after_fork(self._forget_claims)

    def open(
        self, caller: Caller, digest: str, goal: str, variables: Mapping[str, Any], bodies: Sequence[dict[str, Any]]
    ) -> str:
        """Return the id of the caller's unfinished run with this `digest`, or create a run with these steps."""
        with self._database.transaction(about=("run", caller.conversation_key, digest)) as connection:
            if found := _newest_unfinished(
                connection, owned_by(runs, caller.conversation_key) & (runs.c.digest == digest)
            ):
                return found
            run_id = f"p_{secrets.token_hex(8)}"
            who = owner_columns(caller.conversation_key) | {"context": stored_context(caller.context)}
            what = {"digest": digest, "body": json.dumps({"goal": goal, "variables": variables})}
            connection.execute(
                runs.insert(), who | what | {"id": run_id, "status": Status.STARTED, "created_at": time.time()}
            )
            _save(connection, run_id, bodies)
            if self._database.is_in_memory:
                _prune(connection)
            return run_id

    def unfinished(self, conversation_key: ConversationKey) -> str | None:
        """Return the id of a conversation's newest unfinished run, if it has one."""
        with self._database.transaction(writing=False) as connection:
            return _newest_unfinished(connection, owned_by(runs, conversation_key))

    def get(self, run_id: str) -> StoredRun | None:
        """Return the run with this id."""
        with self._database.transaction(writing=False) as connection:
            row = connection.execute(select(runs).filter_by(id=run_id)).mappings().first()
        return None if row is None else StoredRun(run_id, caller_from_row(row), **json.loads(row["body"]))

    def status_of(self, run_id: str) -> Status | None:
        """Return a run's status, or None if there is no such run. One that was interrupted counts as `cancelled`."""
        with self._database.transaction() as connection:
            if (row := connection.execute(select(runs.c.status, runs.c.runner).filter_by(id=run_id)).first()) is None:
                return None
            is_running = row.runner is not None and self._database.is_held(row.runner, connection)
        return Status.CANCELLED if row.status == Status.STARTED and not is_running else Status(row.status)

    def claim(self, run_id: str) -> Status | None:
        """Claim a run for this process and return its previous status, or None if a living process has claimed it."""
        if run_id in self._claims:  # this process is still running it, even if another has taken it over
            return None
        claim = self._database.new_claim()
        with self._database.claiming(partial(self._clear_claim, run_id, claim), about=run_id) as connection:
            row = connection.execute(select(runs.c.status, runs.c.runner).filter_by(id=run_id)).one()
            if row.runner is not None and self._database.is_held(row.runner, connection):
                return None
            connection.execute(runs.update().filter_by(id=run_id).values(status=Status.STARTED, runner=claim))
        self._claims[run_id] = claim
        return Status(row.status)

    def release(self, run_id: str, status: Status) -> None:
        """Give up this process's claim and record the run's status. If the state is down, this is retried later."""
        self._database.retry_queue.run_or_retry(
            partial(self._clear_claim, run_id, self._claims.pop(run_id), status=status)
        )

    def steps(self, run_id: str) -> list[dict[str, Any]]:
        """Return the stored steps of a run, in order."""
        with self._database.transaction(writing=False) as connection:
            bodies = connection.scalars(select(steps.c.body).filter_by(run_id=run_id).order_by(steps.c.number)).all()
        return list(map(json.loads, bodies))

    def save(self, run_id: str, bodies: Sequence[dict[str, Any]]) -> None:
        """Store steps, replacing those with the same numbers. Raises `StateError` if the run has been taken over."""
        with self._database.transaction() as connection:
            self.refuse_if_lost(connection, run_id)
            _save(connection, run_id, bodies)

    def refuse_if_lost(self, connection: Connection, run_id: str) -> None:
        """Raise `StateError` if this process claimed the run and another has taken it over.

        If the claim still holds, nobody can take the run over until this transaction ends.
        """
        if claim := self._claims.get(run_id):
            holder = select(runs.c.runner).filter_by(id=run_id).with_for_update(read=True)
            if connection.scalar(holder) != claim:
                raise StateError(f"Another process has taken the run {run_id} over, so it has ended here.")

    def _forget_claims(self) -> None:
        self._claims = {}

    def _clear_claim(self, run_id: str, claim: str, **changes: Any) -> None:
        with self._database.transaction(about=run_id) as connection:
            connection.execute(runs.update().filter_by(id=run_id, runner=claim).values(runner=None, **changes))


def _newest_unfinished(connection: Connection, among: ColumnElement[bool]) -> str | None:
    unfinished = select(runs.c.id).where(among, runs.c.status.not_in(_FINISHED))
    run_id: str | None = connection.scalar(unfinished.order_by(runs.c.created_at.desc()).limit(1))
    return run_id


def _save(connection: Connection, run_id: str, bodies: Sequence[dict[str, Any]]) -> None:
    for body in bodies:
        connection.execute(steps.delete().filter_by(run_id=run_id, number=body["number"]))
        connection.execute(steps.insert(), {"run_id": run_id, "number": body["number"], "body": json.dumps(body)})


def _prune(connection: Connection) -> None:
    finished = select(runs.c.id).where(runs.c.status.in_(_FINISHED)).order_by(runs.c.created_at.desc())
    old = connection.scalars(finished.offset(MAX_IN_MEMORY)).all()
    connection.execute(steps.delete().where(steps.c.run_id.in_(old)))
    connection.execute(runs.delete().where(runs.c.id.in_(old)))

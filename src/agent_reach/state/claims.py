"""What becomes of a call whose time or whose process has run out. Nobody is there to record that, so a reader does."""

import time
from collections.abc import Iterator
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, select

from agent_reach.catalog.outcome import Status
from agent_reach.state.database import Database
from agent_reach.state.tables import calls

# Before a job's claim, this means that the queue's workers see to it, also when its own has died.
IN_THE_QUEUE = "queue:"

ORPHANED = (
    "The process that ran this call died, so it may or may not have happened. "
    "Do not call it again. Tell the user that someone has to check."
)
ORPHANED_BUT_SAFE = "The process that ran this call died. It is safe to make it again."

_EXPIRED = "Nobody approved this call in time, so it did not run."
_COLUMNS = ("id", "status", "runner", "repeatable", "user_id", "conversation", "tool")


def settle_lapsed(
    database: Database, connection: Connection, among: ColumnElement[bool]
) -> Iterator[tuple[Row[Any], Status]]:
    """Gives each call that it has ended, as it was before."""
    now = time.time()
    is_expired = (calls.c.status == Status.NEEDS_APPROVAL) & (calls.c.expires_at <= now)
    is_claimed = (calls.c.status == Status.STARTED) & ~calls.c.runner.startswith(IN_THE_QUEUE)
    doubtful = select(*(calls.c[name] for name in _COLUMNS)).where(among, is_expired | is_claimed)
    for row in connection.execute(doubtful.order_by(calls.c.id)).all():  # in one order, so that readers cannot deadlock
        if row.status == Status.NEEDS_APPROVAL:
            status, text = Status.REFUSED, _EXPIRED
        elif database.holds(row.runner, connection):
            continue
        else:
            status, text = (Status.CANCELLED, ORPHANED_BUT_SAFE) if row.repeatable else (Status.UNKNOWN, ORPHANED)
        unchanged = calls.update().filter_by(id=row.id, status=row.status, runner=row.runner, repeatable=row.repeatable)
        if connection.execute(unchanged.values(status=status, text=text, ended_at=now)).rowcount:
            yield row, status

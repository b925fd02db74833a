"""Lists the decisions that people have made, from the rows of the ledger. A batch counts as one decision."""

from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Select, false, func, or_, select, true, union_all

from agent_reach.state.call_rows import IS_PROGRAM, row_id
from agent_reach.state.database import Database
from agent_reach.state.tables import calls, matching

DecisionOrder = Literal["at", "tool", "user", "by"]


class PastDecision(NamedTuple):
    """A decision on `calls` calls, of which `call_id` is one. A resolution says whether a call happened."""

    call_id: str
    calls: int
    tool: str
    user: str
    by: str
    at: float
    is_resolution: bool


class DecisionStore:
    """The queries for past decisions."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def count(self, tenant: str | None, user: str | None, text: str) -> int:
        """Return how many decisions `page` can list."""
        decisions = union_all(*_selects(tenant, user, text)).subquery()
        with self._database.transaction(writing=False) as connection:
            return connection.scalar(select(func.count()).select_from(decisions)) or 0

    def page(
        self, tenant: str | None, user: str | None, text: str, order: DecisionOrder, *, reverse: bool, rows: range
    ) -> list[PastDecision]:
        """Return some `rows` of the decisions, by default the newest first, or else in alphabetical order.

        A `tenant` or a `user` of None matches all. `text` is an id, or part of the name of a tool or a person.
        """
        decisions = union_all(*_selects(tenant, user, text)).subquery()
        first = decisions.c[order].desc() if (order == "at") != reverse else decisions.c[order].asc()
        query = select(decisions).order_by(first, decisions.c.at.desc(), decisions.c.call_id)
        with self._database.transaction(writing=False) as connection:
            return [PastDecision(*row) for row in connection.execute(query.slice(rows.start, rows.stop))]


def _selects(tenant: str | None, user: str | None, text: str) -> list[Select[Any]]:
    among = matching(calls, tenant=tenant, user_id=user) & _mentioning(text)
    was_ended = calls.c.cancel_asked  # a person ended an interrupted program; its other decisions are on its calls
    kinds = [
        (calls.c.decided_at, calls.c.decided_by, false(), ~IS_PROGRAM | was_ended),
        (calls.c.resolved_at, calls.c.resolved_by, true(), true()),
    ]
    return [
        select(
            func.min(calls.c.id).label("call_id"),
            func.count().label("calls"),
            func.min(calls.c.tool).label("tool"),
            func.min(calls.c.user_id).label("user"),
            func.coalesce(func.min(by), "").label("by"),
            at.label("at"),
            is_resolution.label("is_resolution"),
        )
        .where(at.is_not(None), among, applies)
        .group_by(func.coalesce(calls.c.program, calls.c.id), at)
        for at, by, is_resolution, applies in kinds
    ]


def _mentioning(text: str) -> ColumnElement[bool]:
    if not text:
        return true()
    names = (calls.c[name] for name in ("tool", "user_id", "tenant", "conversation", "decided_by", "resolved_by"))
    is_named = or_(*(name.icontains(text, autoescape=True) for name in names))
    return is_named | (calls.c.id == text) | (calls.c.program == row_id(text))

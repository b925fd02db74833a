"""Who a request to the gateway acts for."""

from dataclasses import dataclass

from agent_reach.catalog.context import Context


@dataclass(frozen=True)
class Grant:
    """`approver` is the name under which this caller's decisions are recorded; None if it may make none."""

    context: Context
    approver: str | None

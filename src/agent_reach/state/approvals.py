"""Stores which tools are approved for a tenant or a user, and which approvals from other frameworks are used up."""

import time

from sqlalchemy import ColumnElement, Connection, Table, select

from agent_reach.catalog.fingerprint import has_fingerprint
from agent_reach.catalog.tool import Tool
from agent_reach.state.database import Database
from agent_reach.state.records import TenantApproval, UserApproval
from agent_reach.state.tables import (
    approval_tokens,
    auto_approved,
    calls,
    matching,
    owned_by,
    owner_columns,
    user_approvals,
)
from agent_reach.types.approval import ForUser
from agent_reach.types.call import Status
from agent_reach.types.context import Caller, ConversationKey


class AutoApprovedTools:
    """The high-risk tools that a person has allowed to run without asking, until their definition changes.

    Each such approval covers the calls of one tenant, or the calls that have no tenant.
    """

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, tool: Tool, tenant: str, by: str | None) -> None:
        """Approve a tool's current definition for always."""
        row = {"tool": tool.key, "fingerprint": tool.fingerprint, "decided_by": by, "decided_at": time.time()}
        with self._database.transaction(about=("allowed", tool.key)) as connection:
            connection.execute(auto_approved.delete().filter_by(tool=tool.key, tenant=tenant))
            connection.execute(auto_approved.insert(), row | {"tenant": tenant})

    def includes(self, tool: Tool, tenant: str) -> bool:
        """Whether a tool is approved for always, with the definition that it has now."""
        with self._database.transaction(writing=False) as connection:
            stored = connection.scalar(select(auto_approved.c.fingerprint).filter_by(tool=tool.key, tenant=tenant))
        return stored is not None and has_fingerprint(tool, stored)

    def find(self, tenant: str | None = None) -> list[TenantApproval]:
        """Return the approvals of a tenant, or of all, in the order of their tools."""
        query = select(auto_approved.c.tool, auto_approved.c.tenant, auto_approved.c.decided_by)
        with self._database.transaction(writing=False) as connection:
            rows = connection.execute(query.where(matching(auto_approved, tenant=tenant))).all()
        return sorted(TenantApproval(*row) for row in rows)

    def remove(self, name: str, tenant: str | None = None, *, exact: bool = False) -> bool:
        """Withdraw a tool's approval, and return whether it had one.

        Unless it is `exact`, a name without a version means all versions. A `tenant` of None means all tenants.
        """
        named = _named(auto_approved, name, exact=exact)
        if tenant is not None:
            named &= auto_approved.c.tenant == tenant
        with self._database.transaction() as connection:
            return connection.execute(auto_approved.delete().where(named)).rowcount > 0


class UserApprovalStore:
    """The tools that one user may call without asking, always or in one session, until their definition changes."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, tool: Tool, caller: Caller, extent: ForUser, by: str | None) -> None:
        """Approve a tool's current definition for this caller."""
        now = time.time()
        same = {
            "tool": tool.key,
            "client_session": extent.client_session,
            **owner_columns(caller.conversation_key.owner),
        }
        expires_at = None if extent.seconds is None else now + extent.seconds
        decision = {"fingerprint": tool.fingerprint, "decided_by": by, "decided_at": now, "expires_at": expires_at}
        with self._database.transaction(about="user approvals") as connection:
            connection.execute(user_approvals.delete().where(user_approvals.c.expires_at <= now))
            connection.execute(user_approvals.delete().filter_by(**same))
            connection.execute(user_approvals.insert(), same | decision)

    def includes(self, tool: Tool, caller: Caller) -> bool:
        """Whether this caller may call a tool without asking, with the definition that it has now."""
        own = owned_by(user_approvals, caller.conversation_key.owner)
        applies = own & _is_in_force() & user_approvals.c.client_session.in_(["", caller.client_session])
        with self._database.transaction(writing=False) as connection:
            stored = connection.scalars(select(user_approvals.c.fingerprint).where(applies).filter_by(tool=tool.key))
            return any(has_fingerprint(tool, each) for each in stored.all())

    def find(self, tenant: str | None = None, user: str | None = None) -> list[UserApproval]:
        """Return the approvals that are in force, oldest first. A filter that is None matches all."""
        query = (
            select(user_approvals)
            .where(_is_in_force(), matching(user_approvals, tenant=tenant, user_id=user))
            .order_by("number")
        )
        with self._database.transaction(writing=False) as connection:
            return [
                UserApproval(
                    row.tool, ConversationKey(row.user_id, row.conversation, row.tenant), row.decided_by, row.expires_at
                )
                for row in connection.execute(query)
            ]

    def remove(self, name: str, tenant: str | None = None, user: str | None = None, *, exact: bool = False) -> bool:
        """Withdraw a tool's approvals, and return whether it had any. A filter that is None matches all."""
        named = user_approvals.delete().where(
            _named(user_approvals, name, exact=exact),
            _is_in_force(),
            matching(user_approvals, tenant=tenant, user_id=user),
        )
        with self._database.transaction(about="user approvals") as connection:
            return connection.execute(named).rowcount > 0


class ApprovalTokenStore:
    """Remembers which call an approval was used on, where the approval was given in another framework.

    An approval whose call was refused a start, as by a rate limit, counts as unused.
    """

    def __init__(self, database: Database) -> None:
        self._database = database

    def call_of(self, token: str) -> str | None:
        """Return the id of the call that used this approval."""
        with self._database.transaction(writing=False) as connection:
            return _holder(connection, token)

    def consume(self, token: str, call_id: str) -> str:
        """Use the approval on this call unless another call was first, and return the id of the one that has it."""
        with self._database.transaction(about=("receipt", token)) as connection:
            if holder := _holder(connection, token):
                return holder
            if self._database.is_in_memory:  # in memory, the ledger forgets old calls
                connection.execute(approval_tokens.delete().where(approval_tokens.c.call_id.not_in(select(calls.c.id))))
            connection.execute(approval_tokens.delete().filter_by(approval=token))
            connection.execute(approval_tokens.insert(), {"approval": token, "call_id": call_id})
            return call_id

    def release(self, token: str) -> None:
        """Let the approval be used again."""
        with self._database.transaction() as connection:
            connection.execute(approval_tokens.delete().filter_by(approval=token))


def _named(table: Table, name: str, *, exact: bool) -> ColumnElement[bool]:
    is_named = table.c.tool == name
    return is_named if exact else is_named | table.c.tool.startswith(f"{name}@", autoescape=True)


def _is_in_force() -> ColumnElement[bool]:
    return user_approvals.c.expires_at.is_(None) | (user_approvals.c.expires_at > time.time())


def _holder(connection: Connection, token: str) -> str | None:
    was_refused = (
        select(calls.c.id).where(calls.c.id == approval_tokens.c.call_id, calls.c.status == Status.REFUSED).exists()
    )
    call_id: str | None = connection.scalar(
        select(approval_tokens.c.call_id).filter_by(approval=token).where(~was_refused)
    )
    return call_id

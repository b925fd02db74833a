"""Has an approved call of an MCP server's tool run in the session that it was made in, whichever process approves."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from agent_reach import forks
from agent_reach.background import BackgroundLoop
from agent_reach.errors import StateError
from agent_reach.execution.ledger import Ledger
from agent_reach.guard.approvals import STILL_WAITING
from agent_reach.mcp_servers import McpServerManager
from agent_reach.sources.mcp.sessions import SESSION_LOST, required_session
from agent_reach.state.records import CallRecord
from agent_reach.state.state import State
from agent_reach.types.approval import Affinity, Approval
from agent_reach.types.call import Call, Outcome, Status
from agent_reach.types.context import ConversationKey

if TYPE_CHECKING:
    from agent_reach.sources.mcp.server import McpServer
    from agent_reach.state.handovers import Handover

log = logging.getLogger("agent_reach.guard")

POLL_INTERVAL = 0.2
SECONDS_TO_TAKE = 15.0

_NO_ANSWER = "It did not run: the process that holds its session does not answer."
_NO_GATEWAY = (
    "It did not run: the gateway that held its session has stopped. "
    "Approve it in the console or the API of a running gateway, or make the call again."
)
_HOLDER_FAILED = "The process that holds its session failed to handle the approval. Its log says why."


class Handovers:
    """Ties waiting calls to this process, sends approvals to other holders, and serves those that they send here.

    `approve` is the engine's. `is_gateway` is set by the servers, whose sessions outlast a single command.
    """

    def __init__(
        self,
        state: State,
        ledger: Ledger,
        servers: McpServerManager,
        loop: BackgroundLoop,
        approve: Callable[[str, Approval], Awaitable[Outcome]],
    ) -> None:
        self.is_gateway = False
        self._state = state
        self._ledger = ledger
        self._servers = servers
        self._loop = loop
        self._approve = approve
        self._lock = forks.Lock()
        self._watching: Future[None] | None = None
        servers.policy.awaited = self._awaited
        servers.policy.before_start = self._catch_up_and_watch
        forks.after_fork(self._leave_to_parent)

    # In the process that a call is made in

    def affinity_of(self, call: Call) -> Affinity | None:
        """Return where a call that is about to wait must run, or None if any process will do. This blocks."""
        server = self._server_of(call.tool.key)
        is_for_a_worker = call.tool.asynchronous and self._state.location.url and not self.keeps_job(call)
        if server is None or is_for_a_worker:
            return None
        session = server.session_id(call.caller.conversation_key)
        if not (session or self.is_gateway):
            return None
        self._watch()
        return Affinity(self._state.stores.handovers.own_id(), session if self.is_gateway else None)

    def affinity_of_program(self) -> Affinity | None:
        """Return where a program that is about to pause should go on: here, if it may use a session. This blocks."""
        if not self._servers.names:
            return None
        self._watch()
        return Affinity(self._state.stores.handovers.own_id(), None)

    def keeps_job(self, call: Call) -> bool:
        """Whether a job must run in this process, because a worker would not have its caller's session."""
        server = self._server_of(call.tool.key)
        return self.is_gateway and server is not None and not server.config.shared

    def require_session(self, record: CallRecord) -> None:
        """Let the current task send this call only in its own session, which may yet end before it is sent."""
        if record.affinity and record.affinity.session and (server := self._server_of(record.tool)):
            required_session.set((server.config.name, record.affinity.session))

    # In the approver's process

    def is_held_elsewhere(self, record: CallRecord) -> bool:
        """Whether a call was made in an MCP session of another gateway. This blocks."""
        if record.affinity is None or record.affinity.session is None:
            return False
        return record.affinity.holder != self._state.stores.handovers.own_id()

    async def pass_on(self, record: CallRecord, approval: Approval) -> Outcome | None:
        """Return what the approver is told, if the call is not for this process to run. Otherwise return None."""
        if record.affinity is None:
            return None
        store, (holder, session) = self._state.stores.handovers, record.affinity
        if holder == await asyncio.to_thread(store.own_id):
            server = self._server_of(record.tool)
            is_lost = session and (server is None or server.session_id(record.caller.conversation_key) != session)
            return await self._end_as_lost(record) if is_lost else None
        if await asyncio.to_thread(store.is_alive, holder):
            return await self._hand_over(record, holder, approval)
        if session:
            return await self._end_as_lost(record)
        return None if session is None or self.is_gateway else _not_run(record, _NO_GATEWAY)

    async def _hand_over(self, record: CallRecord, holder: str, approval: Approval) -> Outcome:
        store = self._state.stores.handovers
        handover_id = await asyncio.to_thread(store.send, record, holder, approval)
        take_by = time.monotonic() + SECONDS_TO_TAKE
        try:
            with suppress(LookupError):  # the call's user was erased
                while await asyncio.to_thread(store.is_alive, holder):
                    if reply := await asyncio.to_thread(store.reply_to, handover_id):
                        return reply
                    if time.monotonic() > take_by and await asyncio.to_thread(
                        store.remove, handover_id, unless_taken=True
                    ):
                        return _not_run(record, _NO_ANSWER)
                    await asyncio.sleep(POLL_INTERVAL / 4)
        finally:
            with suppress(StateError):
                await asyncio.shield(asyncio.to_thread(store.remove, handover_id))
        return await self._approve(record.id, approval)  # the ledger knows how far the holder came

    async def _end_as_lost(self, record: CallRecord) -> Outcome:
        name = record.outcome.name
        text = SESSION_LOST.format(name=name)
        if await asyncio.to_thread(self._state.stores.ledger.expire, record.id, text):
            self._state.events.emit(
                "approval", record.caller.conversation_key, name, "expired", id=record.id, text=text
            )
        elif record.was_interrupted:
            return replace(record.outcome, status=Status.REFUSED, text=text)
        return await self._ledger.wait(record.id)

    # In the holder's process

    def _catch_up_and_watch(self) -> None:
        """An erasure that was read only later would end the session that is about to start."""
        if self._state.exists:
            with suppress(StateError):
                self._state.forget_erased()
        self._watch()

    def _watch(self) -> None:
        with self._lock:
            if not self._state.location.is_in_memory and (self._watching is None or self._watching.done()):
                self._watching = contextvars.Context().run(self._loop.start, self._serve_forever())

    async def _serve_forever(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                await asyncio.sleep(POLL_INTERVAL)
                with suppress(StateError):
                    for handover in await asyncio.to_thread(self._read_news):
                        group.create_task(self._serve(handover))

    def _read_news(self) -> list["Handover"]:
        self._state.forget_erased()  # which ends the sessions of users whom another process has erased
        return self._state.stores.handovers.take()

    async def _serve(self, handover: "Handover") -> None:
        try:
            outcome = await self._approve(handover.call_id, handover.approval)
        except Exception:
            log.exception("The approval of %s failed", handover.call_id)
            outcome = Outcome(Status.FAILED, _HOLDER_FAILED, id=handover.call_id)
        await asyncio.to_thread(self._state.stores.handovers.reply, handover.id, outcome)

    def _awaited(self, server: str) -> set[ConversationKey]:
        calls = self._state.stores.handovers.open_calls() if self._state.exists else []
        return {key.owner for tool, key in calls if (its := self._server_of(tool)) and its.config.name == server}

    def _server_of(self, tool_key: str) -> "McpServer | None":
        return self._servers.giving(tool_key.partition("@")[0])

    def _leave_to_parent(self) -> None:
        self._watching = None


def _not_run(record: CallRecord, why: str) -> Outcome:
    return replace(record.outcome, status=Status.REFUSED, text=f"{why} {STILL_WAITING}")

"""Keeps a call waiting until a person decides, and lets exactly one approval claim it."""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from agent_reach.background import with_variables
from agent_reach.catalog.signature import defining_function
from agent_reach.catalog.tool import Tool
from agent_reach.errors import StateError
from agent_reach.execution.errors import without_advice
from agent_reach.execution.ledger import not_recorded
from agent_reach.guard.commands import reach_command
from agent_reach.guard.context_data import warn_of_unstored_data
from agent_reach.guard.loop_detection import LoopDetector
from agent_reach.hooks import HOOK_VARIABLES, Middleware, MiddlewareChain
from agent_reach.lru import LRUCache
from agent_reach.state.records import DECLINED_BY_CLIENT, DENIED, CallRecord, Claim, UserApproval
from agent_reach.state.state import State
from agent_reach.types.approval import Affinity, Approval
from agent_reach.types.call import Call, CallRejected, Outcome, Status
from agent_reach.types.context import Caller

if TYPE_CHECKING:
    from agent_reach.state.runs import StoredRun

log = logging.getLogger("agent_reach.guard")

T = TypeVar("T")

STILL_WAITING = "The call goes on waiting."

_MAX_LIVE_CALLERS = 10_000


class CallDenial(NamedTuple):
    """Who refused a call, what the model is told, and the `status` and the `reason` of the event."""

    by: str | None
    text: str
    status: str
    reason: str | None = None

    @classmethod
    def by_person(cls, by: str | None, reason: str) -> "CallDenial":
        """Return a person's denial."""
        said = f" Their reason: {reason}\n" if reason else " "
        return cls(by, f"{DENIED}{said}Do not try it again.", "denied", reason or None)


DECLINED = CallDenial(
    "MCP client",
    f"{DECLINED_BY_CLIENT} It may have done so without asking its user. Do not try it again; tell the user.",
    "declined",
)
"""No person is named for this, since a client may decline by itself."""


class _LiveCaller(NamedTuple):
    caller: Caller
    variables: contextvars.Context


class Approvals:
    """The calls that wait in the ledger for `approve` or `deny`.

    A request expires after `expiry` seconds. `tool_keys` holds the keys of the tools that each file gave, and
    `command_options` the options of the running command. Both go into the command that is logged for the approver.
    `command_has_hooks` says that the middleware came from those files, so that the command will have it too.
    """

    def __init__(
        self,
        state: State,
        loops: LoopDetector,
        expiry: float,
        tool_keys: Mapping[str, set[str]],
        middleware: MiddlewareChain,
    ) -> None:
        self.command_has_hooks = False
        self._middleware = middleware
        self.command_options: list[str] = []
        self._state = state
        self._loops = loops
        self.expiry = expiry
        self._tool_keys = tool_keys
        # A context may hold what the state cannot, such as a connection, so this process keeps the original too.
        self._live_callers = LRUCache[str, _LiveCaller](_MAX_LIVE_CALLERS)
        state.on_erase.append(
            lambda matches: self._live_callers.remove_if(lambda _, it: matches(it.caller.conversation_key))
        )

    async def request(self, call: Call, affinity_of: Callable[[Call], Affinity | None]) -> Outcome:
        """Record that a call waits for approval, and return what the model is told. Raises `CallRejected`."""
        try:
            record, is_new = await asyncio.to_thread(
                lambda: self._state.stores.ledger.request_approval(call, self.expiry, affinity_of(call))
            )
        except StateError as error:
            raise not_recorded(call, error) from None
        if record.status is not Status.NEEDS_APPROVAL:  # an earlier try with the same idempotency key has been decided
            return record.outcome
        self.remember_caller(record.id, call.caller)
        if call.caller.position:  # its program announces all the calls of a pause at once
            return record.outcome
        if is_new:
            self._emit(record, "waiting", arguments=record.arguments)
        self.announce(record.id, call.tool)
        if is_new and not self._state.location.is_in_memory:
            on_worker = call.tool.asynchronous and self._state.location.url
            who = "No worker can run" if on_worker else "Only this process can approve"
            warn_of_unstored_data(call, f"{who} {record.id}")
        return record.outcome

    def announce_pause(self, paused: CallRecord, tools: Sequence[Tool]) -> None:
        """Report that a program waits for approval. It needs `tools` to go on."""
        self._emit(paused, "waiting", arguments=paused.arguments)
        self._log_command(paused.id, paused.outcome.name, tools)

    def announce(self, call_id: str, tool: Tool) -> None:
        """Log the command that approves a call, or what to do if no command could. The model is never told."""
        self._log_command(call_id, tool.name, [tool])

    def _log_command(self, call_id: str, name: str, tools: Sequence[Tool]) -> None:
        if self._state.location.is_in_memory:
            return
        files = self._files_for(tools)
        instead = f"call reach.approve({call_id!r}) in your application, or use the console or API that it serves."
        if files is None:
            how = f"{instead} The reach command could not load this tool from a file."
        elif self.command_has_hooks or all(self._is_adopted(each, files) for each in self._middleware.functions):
            how = self._approval_command(call_id, files)
        else:
            how = f"{instead} The reach command would not run your middleware."
        log.warning("%s waits for approval: %s", name, how, extra={"event": "approval"})

    def remember_caller(self, call_or_run_id: str, caller: Caller) -> None:
        """Keep a caller's whole context and the current context variables, for when the call or the run goes on."""
        self._live_callers.put(call_or_run_id, _LiveCaller(caller, contextvars.copy_context()))

    def forget_caller(self, call_or_run_id: str) -> None:
        """Let go of what `remember_caller` kept."""
        self._live_callers.remove(call_or_run_id)

    def caller_of(self, record: "CallRecord | StoredRun") -> Caller:
        """Return who made a recorded call or run, with their whole context if they made it in this process."""
        live = self._live_callers.get(record.id)
        return live.caller if live else record.caller

    async def as_caller(self, call_or_run_id: str, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` with the caller's context variables if this process has them, and otherwise with none."""
        live = self._live_callers.get(call_or_run_id)
        return await with_variables(live.variables if live else contextvars.Context(), work)

    def claim(self, call: Call, *, by: str | None) -> Claim:
        """Record the approval, and claim the call unless another decision came first. This blocks."""
        assert call.id is not None
        if not self._state.stores.ledger.claim_approved(call.id, call, by):
            return Claim(call.id, is_ours=False)
        key, changed = call.caller.conversation_key, None if call.asked is None else call.arguments
        if not call.caller.position:  # the decision on a program's call was reported when it was made
            self._state.events.emit("approval", key, call.tool.name, "approved", id=call.id, by=by, arguments=changed)
        return Claim(call.id, is_ours=True)

    def not_run(self, record: CallRecord, rejection: CallRejected) -> Outcome:
        """Return what the approver is told of a call that was stopped before its claim."""
        space = "\n" if "\n" in rejection.text else " "
        text = f"{rejection.text}{space}{STILL_WAITING}" if record.status is Status.NEEDS_APPROVAL else rejection.text
        return replace(record.outcome, status=rejection.status, text=text)

    async def after_run(self, call: Call, outcome: Outcome, approval: Approval) -> Outcome:
        """Return what the approver is told, and approve the tool's later calls if they said so.

        A call that was refused a start, as by its rate limit or a middleware, has been put back to wait by the ledger.
        """
        call_id = str(outcome.id)
        if outcome.status is Status.OK:  # what a person asks for each time is no loop
            self._loops.reset(call.caller.conversation_key, call.tool.key, call.digest)
        with suppress(StateError):  # the approver must still hear the outcome, and the next call will only ask again
            if outcome.status is not Status.REFUSED:
                if outcome.status not in (Status.STARTED, Status.CANCELLED):  # those may yet be approved again
                    self._live_callers.remove(call_id)
                if approval.always or approval.for_user is not None:
                    await asyncio.to_thread(self._approve_ahead, call, approval)
                return outcome
            record = await asyncio.to_thread(self._state.stores.ledger.get, call_id)
            if record is not None and record.status is Status.NEEDS_APPROVAL:
                return replace(outcome, text=f"{without_advice(outcome.name, outcome.text)} {STILL_WAITING}")
        return outcome

    async def after_approving(self, record: CallRecord, calls: Sequence[Call], approval: Approval) -> None:
        """Report that a program's waiting `calls` were approved, and approve their tools' later calls if asked to."""
        self._emit(record, "approved", by=approval.by, arguments=None if calls[0].asked is None else calls[0].arguments)
        if approval.always or approval.for_user is not None:
            with suppress(StateError):
                for call in {call.tool: call for call in calls}.values():
                    await asyncio.to_thread(self._approve_ahead, call, approval)

    async def deny(self, record: CallRecord, denial: CallDenial) -> None:
        """Refuse a waiting call, unless it has been decided already."""
        if await asyncio.to_thread(self._state.stores.ledger.refuse, record.id, denial.by, denial.text):
            self.after_denying(record, [record], denial)

    def after_denying(self, record: CallRecord, calls: Sequence[CallRecord], denial: CallDenial) -> None:
        """Report that `calls` were denied. Their `record` is that of the call, or of a program's pause."""
        key = record.caller.conversation_key
        for call in calls:
            if denial is not DECLINED and not key.conversation:  # in a conversation, the ledger blocks it
                self._loops.record_denial(key, call.digest)
            self._live_callers.remove(call.id)
        self._emit(record, denial.status, by=denial.by, text=denial.reason)

    def allowed(self, tenant: str | None = None) -> list[str]:
        """Describe each tool that runs without asking, and for whom. `tenant` filters those of users. This blocks."""
        if not self._state.exists:
            return []
        stores = self._state.stores
        for_all = [f"{tool} ({whose})" if whose else tool for tool, whose, _ in stores.auto_approved.find()]
        return [*for_all, *map(_describe, stores.user_approvals.find(tenant))]

    def _emit(self, record: CallRecord, status: str, **data: object) -> None:
        key, name = record.caller.conversation_key, record.outcome.name
        self._state.events.emit("approval", key, name, status, id=record.id, program=record.program_id, **data)

    def _approve_ahead(self, call: Call, approval: Approval) -> None:
        if callable(call.tool.needs_approval):
            log.warning("%s is not approved for always: its needs_approval function decides.", call.tool.name)
        elif approval.for_user is not None:
            self._state.stores.user_approvals.add(call.tool, call.caller, approval.for_user, approval.by)
        else:
            self._state.stores.auto_approved.add(call.tool, call.caller.tenant, approval.by)

    def _files_for(self, tools: Sequence[Tool]) -> list[str] | None:
        """The files that a command needs, as whole paths so that it works anywhere, or None if a tool has none."""
        from agent_reach.sources.files import file_giving  # it imports the parser of every format

        files = list(self._tool_keys)
        for tool in tools:
            is_remote = tool.handler is not None and bool(tool.handler.source)
            if not (is_remote or any(tool.key in keys for keys in self._tool_keys.values())):
                if (file := file_giving(tool)) is None:
                    return None
                files.append(str(file))
        return files

    def _is_adopted(self, middleware: Middleware, files: list[str]) -> bool:
        """Whether a command that loads these files finds this middleware, in a variable beside its definition."""
        found = [_globals_of(middleware).get(name) for name in HOOK_VARIABLES]
        engines = [getattr(getattr(each, "reach", each), "engine", None) for each in found]
        return _defining_file(middleware) in files and any(getattr(each, "approvals", None) is self for each in engines)

    def _approval_command(self, call_id: str, files: list[str]) -> str:
        words = ["approvals", "approve", call_id, *self._state.options, *self.command_options]
        words += [word for file in dict.fromkeys(files) for word in ("--tools", file)]
        return reach_command(*words)


def _describe(allowed: UserApproval) -> str:
    user, _, tenant = allowed.owner
    who = (user or "the owner") + (f" of {tenant}" if tenant else "")
    return f"{allowed.tool} (for {who}{'' if allowed.expires_at is None else ' in one session'})"


def _defining_file(code: object) -> str | None:
    file = _globals_of(code).get("__file__")
    return str(Path(file).resolve()) if file else None


def _globals_of(code: object) -> dict[str, Any]:
    return getattr(defining_function(code), "__globals__", {}) if callable(code) else {}

"""Approvals that another framework asks a person for, in its own way.

Such a call never waits in our ledger, since the framework is the one place where it is decided. The framework may send
one approval several times, as when a saved run is resumed twice. A token ties that approval to one call.
"""

import asyncio
import hashlib
import json
from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import Any, NamedTuple, NewType

from agent_reach.catalog.json import as_data, unwrap_call_tool
from agent_reach.catalog.registry import BUILT_IN_NAMES
from agent_reach.errors import StateError
from agent_reach.execution.ledger import Ledger
from agent_reach.guard.guard import Guard
from agent_reach.guard.references import may_refer, references_in
from agent_reach.lru import LRUCache
from agent_reach.state.records import NOT_RECORDED, Claim
from agent_reach.state.state import State
from agent_reach.types.call import Call, CallRejected, Outcome, Status
from agent_reach.types.context import Caller, ConversationKey
from agent_reach.types.references import Substituted

_MAX_REQUESTS = 4096

ApprovalToken = NewType("ApprovalToken", str)


def approval_token(*identity: object) -> ApprovalToken:
    """Make the token of an approval. `identity` must tell it from all others, and be the same in every process."""
    return ApprovalToken(hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest())


class ExternalApproval(NamedTuple):
    """A person's approval of one call. `asked` holds the model's arguments, if the person gave others."""

    token: ApprovalToken
    asked: dict[str, Any] | None = None

    def apply(self, call: Call) -> Call:
        """Return the call as approved. Even a read is then recorded in the ledger, unless its tool is built in."""
        call = replace(call, is_approved=call.tool.name not in BUILT_IN_NAMES)
        return call if self.asked is None else call.changed_from(self.asked)


class DryRun(NamedTuple):
    """What would become of a call. `call` is None if the guard would stop it, so that nobody is asked in vain."""

    call: Call | None
    needs_approval: bool


class ExternalApprovals:
    """Tells a framework which calls need a person, and lets each approval run one call.

    A `key` is what the framework knows a call by. Only the process that asked remembers it.
    """

    def __init__(self, state: State, guard: Guard, ledger: Ledger) -> None:
        self._state = state
        self._guard = guard
        self._ledger = ledger
        self._requested = LRUCache[Hashable, Call](_MAX_REQUESTS)
        state.on_erase.append(
            lambda matches: self._requested.remove_if(lambda _, it: matches(it.caller.conversation_key))
        )

    async def dry_run(self, name: str, arguments: object, caller: Caller) -> DryRun:
        """Put a call through the guard without running or recording it."""
        try:
            call = await self._guard.authorize(*unwrap_call_tool(name, arguments), caller)
            if needs_approval := await self._guard.needs_approval(call):
                await asyncio.to_thread(self._state.stores.ledger.check_repeat, call)
            return DryRun(call, needs_approval)
        except (CallRejected, StateError):
            return DryRun(None, needs_approval=False)

    def record_request(self, key: Hashable, call: Call) -> None:
        """Record that the framework is asking a person about this call."""
        self._emit(call, "waiting", arguments=call.arguments)
        self._requested.put(key, call)

    def requested(self, key: Hashable) -> Call | None:
        """Return the call that a person was asked about under this key."""
        return self._requested.get(key)

    async def as_shown(self, name: str, asked: object, approved: object, caller: Caller) -> tuple[object, object]:
        """Return the model's arguments and the approved ones, with the values that the approver saw for references.

        The process that asked still has those if a stored result has been evicted since.
        """
        model, person = as_data(asked), as_data(approved)
        if not isinstance(model, dict) or not isinstance(person, dict) or not may_refer(model):
            return asked, approved
        own = (call for call in self._requested.values() if call.caller.conversation_key == caller.conversation_key)
        same = (
            call for call in own if call.tool.name == name and call.written and call.written.items() <= model.items()
        )
        if (shown := next(same, None) or (await self.dry_run(name, model, caller)).call) is None:
            return asked, approved
        written = {key: value for key, value in shown.written.items() if key in model and key in shown.arguments}
        values = {key: shown.arguments[key] for key in written}
        person |= {key: values[key] for key in written if person.get(key) == written[key]}
        settled = {key: written[key] for key in written if references_in(person.get(key)) <= references_in(values[key])}
        return model | values, Substituted(person, settled)

    def record_denial(self, conversation_key: ConversationKey, call: Call) -> None:
        """Record that a person denied this call, so that nobody is asked about it again in this turn."""
        self._emit(call, "denied")
        self._guard.loops.record_denial(conversation_key, call.digest)

    async def earlier_outcome(self, tokens: Collection[ApprovalToken]) -> Outcome | None:
        """Return how the call ended, if an approval has been used under one of these tokens."""

        def holder() -> str | None:
            return next(filter(None, map(self._state.stores.approval_tokens.call_of, tokens)), None)

        try:
            call_id = await asyncio.to_thread(holder)
        except StateError:  # a new call cannot be recorded either, so it will be refused
            return None
        return None if call_id is None else await self._ledger.wait(call_id)

    def claim(self, token: ApprovalToken, call: Call) -> Claim:
        """Claim a new call and use the approval on it, unless another call has used it. This blocks."""
        stores = self._state.stores
        call_id = stores.ledger.claim_new(call).call_id
        try:
            holder = stores.approval_tokens.consume(token, call_id)
        except StateError:
            stores.ledger.finish(call_id, call.outcome(Status.REFUSED, NOT_RECORDED))
            raise
        if holder == call_id:
            self._emit(call, "approved", id=call_id, arguments=None if call.asked is None else call.arguments)
        else:
            stores.ledger.finish(call_id, call.outcome(Status.REFUSED, "Its approval had been used by another call."))
        return Claim(holder, is_ours=holder == call_id)

    async def release(self, token: ApprovalToken) -> None:
        """Let an approval be used again, because its call did not run."""
        await asyncio.to_thread(lambda: self._state.stores.approval_tokens.release(token))

    def _emit(self, call: Call, status: str, **data: object) -> None:
        self._state.events.emit("approval", call.caller.conversation_key, call.tool.name, status, **data)

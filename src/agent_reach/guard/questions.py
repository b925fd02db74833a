"""Which calls another framework is to put to a person, and which it has."""

import asyncio
from collections.abc import Hashable

from agent_reach.catalog.call import Call
from agent_reach.catalog.context import Caller, Owner
from agent_reach.catalog.outcome import Stop
from agent_reach.catalog.relay import unwrapped
from agent_reach.errors import StateError
from agent_reach.guard.guard import Guard
from agent_reach.recent import Recent
from agent_reach.state.state import State

_MAX_REMEMBERED = 4096


class Questions:
    """A `key` is what the framework knows a call by. Only the process that asked remembers it."""

    def __init__(self, state: State, guard: Guard) -> None:
        self._state = state
        self._guard = guard
        self._asked = Recent[Hashable, Call](_MAX_REMEMBERED)

    async def foresee(self, name: str, arguments: object, caller: Caller) -> Call | None:
        """The call as it would run. None if the guard will stop it, so that nobody is asked in vain."""
        name, arguments = unwrapped(name, arguments)
        try:
            call = await self._guard.check(await self._guard.find(name, caller.context), arguments, caller)
            self._guard.repeats.check(call)
        except Stop:
            return None
        return call

    async def is_due(self, call: Call | None) -> bool:
        if call is None or call.tool.risk != "high":
            return False
        try:
            return not await asyncio.to_thread(lambda: self._state.stores.allowed.holds(call.tool))
        except StateError:  # it cannot be recorded either, so it will be refused
            return False

    def note_asked(self, key: Hashable, call: Call) -> None:
        self._state.journal.note("approval", call.caller.owner, call.tool.name, "waiting", arguments=call.arguments)
        self._asked.put(key, call)

    def asked(self, key: Hashable) -> Call | None:
        return self._asked.get(key)

    def note_denied(self, owner: Owner, call: Call) -> None:
        """Nobody is asked about this call again in the owner's turn."""
        self._state.journal.note("approval", call.caller.owner, call.tool.name, "denied")
        self._guard.repeats.note_denied(owner, call.digest)

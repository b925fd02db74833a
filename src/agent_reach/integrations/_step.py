"""One step of another framework's agent: the tools to show, and the way through for the calls that come back.

A high-risk call is not parked while its framework asks a person, so there is one place to decide it. Once they agree,
it is parked and approved at a stroke.
"""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from agent_reach.catalog.call import Call
from agent_reach.catalog.encoding import as_text
from agent_reach.catalog.outcome import Outcome, Status, Stop
from agent_reach.catalog.portable import wire_name
from agent_reach.catalog.registry import BUILT_IN_NAMES
from agent_reach.catalog.wire import full_definition, name_of
from agent_reach.errors import StateError
from agent_reach.integrations._guests import Guest, Guests, Ran, Run, is_guest
from agent_reach.integrations._receipts import Receipt
from agent_reach.integrations._routes import Request, Routes
from agent_reach.reach import Arguments, Reach

Function = dict[str, Any]

_NO_FAILURE = (Status.OK, Status.STARTED, Status.NEEDS_APPROVAL)


class Answer(NamedTuple):
    """`text` is for the model. `ran` is there if a guest has just run."""

    text: str
    failed: bool
    ran: Ran | None

    @property
    def is_untouched(self) -> bool:
        """Nothing was cut or added, so the framework can have the result just as its tool gave it."""
        return self.ran is not None and (self.ran.ending == "paused" or self.text == as_text(self.ran.text))


@dataclass(frozen=True)
class Step:
    reach: Reach
    guests: Guests
    routes: Routes
    request: Request
    brought: list[Guest]

    def start_anew(self) -> None:
        """For a framework whose messages have no ids: this is a new turn, even if it reads like an earlier one."""
        self.routes.forget(self.request)

    def functions(self, also: Iterable[str] = ()) -> dict[str, Function]:
        """The `name`, `description` and `parameters` of each tool to show, and of those that must `also` be there."""
        with self.guests.visiting(self.brought):
            definitions = self.routes.current(self.request).schemas()
        for name in also:
            tool = self.reach.tools.get(name) or self.reach._router._built_ins.get(name)
            if tool is not None and wire_name(tool.name) not in map(name_of, definitions):
                definitions.append(full_definition(tool))
        spelt = {wire_name(guest.name): guest.name for guest in self.brought}
        names = {name: spelt.get(name, name) for name in map(name_of, definitions) if name in spelt or self.owns(name)}
        return {
            names[name]: definition["function"] | {"name": names[name]}
            for definition in definitions
            if (name := name_of(definition)) in names
        }

    def owns(self, name: str) -> bool:
        """Whether this is one of the `Reach`'s own tools, or a built-in one."""
        tool = self.reach.tools.get(name)
        return name in BUILT_IN_NAMES if tool is None else not is_guest(tool)

    async def admitted(self, name: str, arguments: Arguments) -> Call | None:
        """The call as it would run. None if the guard would stop it, which `call` will then say."""
        guard, caller = self.reach._guard, self.request.caller
        with self.guests.visiting(self.brought):
            try:
                call = await guard.check(await guard.find(name, caller.context), arguments, caller)
                guard.repeats.check(call)
            except Stop:
                return None
        return call

    async def needs_a_person(self, call: Call | None) -> bool:
        if call is None or call.tool.risk != "high":
            return False
        try:
            return not await asyncio.to_thread(lambda: self.reach._state.stores.allowed.holds(call.tool))
        except StateError:  # it cannot be recorded either, so it will be refused
            return False

    async def call(self, name: str, arguments: Arguments, run: Run | None, *, approved: str | None) -> Answer:
        """`run` is a guest's code. `approved` is the framework's id of the call, if a person has agreed to it.

        What a guest raised for its framework is raised again.
        """
        if not self.routes.has(self.request):  # resumed in another process, where the turn has yet to start
            await asyncio.to_thread(self.functions)
        identity = [self.request.mark, approved, name, arguments]
        receipt = Receipt(self.reach._state, self.request.caller.owner.user, identity) if approved else None
        with self.guests.visiting(self.brought, name, run) as visit:
            outcome = await (self._approved(name, arguments, receipt) if receipt else self._made(name, arguments))
            if visit.ran and visit.ran.ending == "paused":
                await self._take_back(outcome, receipt)
        self.routes.widen(self.request, outcome)
        if visit.ran and visit.ran.raised:
            raise visit.ran.raised
        return Answer(outcome.text, outcome.status not in _NO_FAILURE, visit.ran)

    async def _made(self, name: str, arguments: Arguments) -> Outcome:
        caller = self.request.caller
        return await self.reach.acall(name, arguments, context=caller.context, conversation=caller.owner.conversation)

    async def _approved(self, name: str, arguments: Arguments, receipt: Receipt) -> Outcome:
        if (call_id := await receipt.call_id()) is None:
            parked = await self._made(name, arguments)
            if parked.status is not Status.NEEDS_APPROVAL or parked.id is None:
                return parked
            if (call_id := await receipt.claim(parked.id)) != parked.id:
                await self.reach.adeny(parked.id, f"It is a copy of {call_id}.")
        return await self.reach.aapprove(call_id)

    async def _take_back(self, outcome: Outcome, receipt: Receipt | None) -> None:
        """A call that paused its run has not failed, and is not being repeated when the run resumes."""
        guard, caller = self.reach._guard, self.request.caller
        call = Call(guard.choose(outcome.name, caller.context), dict(outcome.arguments), caller)
        guard.repeats.forgive(caller.owner, call.tool.key, call.digest)
        if receipt:
            await receipt.release()

"""One step of another framework's agent: the tools to show, and the way through for the calls that come back."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from agent_reach.catalog.call import Call
from agent_reach.catalog.encoding import as_text
from agent_reach.catalog.outcome import Outcome, Status, Stop
from agent_reach.catalog.portable import wire_name
from agent_reach.catalog.registry import BUILT_IN_NAMES
from agent_reach.catalog.wire import full_definition, name_of
from agent_reach.errors import StateError
from agent_reach.guard.relay import unwrapped
from agent_reach.integrations._guests import Guest, Guests, Ran, Run, is_guest
from agent_reach.integrations._receipts import Receipt
from agent_reach.integrations._recent import Recent
from agent_reach.integrations._routes import Request, Routes
from agent_reach.reach import Arguments, Reach

Function = dict[str, Any]
# The calls that a person was asked about: by user, request, and the framework's id of the call.
Asked = Recent[tuple[str, str, str], Call]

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
    asked: Asked
    request: Request
    brought: list[Guest]

    def start_anew(self) -> None:
        """For a framework whose messages have no ids: this is a new turn, even if it reads like an earlier one."""
        self.routes.forget(self.request)

    def functions(self, also: Iterable[str] = ()) -> dict[str, Function]:
        """The `name`, `description` and `parameters` of each routed tool, and `also` of these, if permitted."""
        with self.guests.visiting(self.brought):
            definitions = self.routes.current(self.request).schemas()
            for name in also:
                with suppress(Stop):
                    tool = self.reach._guard.choose(name, self.request.caller.context)
                    if wire_name(tool.name) not in map(name_of, definitions):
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
        name, arguments = unwrapped(name, arguments)
        with self.guests.visiting(self.brought, name):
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

    def note_asked(self, call_id: str, call: Call) -> None:
        self.reach._state.journal.note(
            "approval", call.caller.owner, call.tool.name, "waiting", arguments=call.arguments
        )
        self.asked.put((self.request.caller.owner.user, self.request.text, call_id), call)

    def asked_about(self, call_ids: Iterable[str]) -> dict[str, Call]:
        """Those of these calls that were put to a person, as far as this process knows."""
        user, text = self.request.caller.owner.user, self.request.text
        return {each: call for each in call_ids if (call := self.asked.get((user, text, each)))}

    def note_denied(self, call: Call) -> None:
        """Nobody is asked about this call again in this turn."""
        self.reach._state.journal.note("approval", call.caller.owner, call.tool.name, "denied")
        self.reach._guard.repeats.note_denied(self.request.caller.owner, call.digest)

    async def begin(self) -> None:
        """A run that resumes in another process has yet to start its turn there."""
        if not self.routes.has(self.request):
            await asyncio.to_thread(self.functions)

    async def call(self, name: str, arguments: Arguments, run: Run | None, *, approved: object) -> Answer:
        """`run` is a guest's code. `approved` is what the framework knows the call by, if a person has agreed to it.

        What a guest raised for its framework is raised again.
        """
        await self.begin()
        identity = [self.request.caller.owner.user, self.request.text, approved, name, arguments]
        receipt = Receipt(self.reach, identity) if approved else None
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
        if earlier := await receipt.earlier():
            return earlier
        call = await self.admitted(name, arguments)
        return await (receipt.run(call) if call and call.tool.has_side_effects else self._made(name, arguments))

    async def _take_back(self, outcome: Outcome, receipt: Receipt | None) -> None:
        """A call that paused its run has not failed, and is not being repeated when the run resumes."""
        guard, caller = self.reach._guard, self.request.caller
        call = Call(guard.choose(outcome.name, caller.context), dict(outcome.arguments), caller)
        guard.repeats.forgive(caller.owner, call.tool.key, call.digest)
        if receipt:
            await receipt.give_back()

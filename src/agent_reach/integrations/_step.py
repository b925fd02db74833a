"""One step of another framework's agent: the tools to show, and the way through for the calls that come back."""

import asyncio
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from agent_reach.catalog.call import Call
from agent_reach.catalog.encoding import as_text
from agent_reach.catalog.outcome import Outcome, Status, Stop
from agent_reach.catalog.portable import wire_name
from agent_reach.catalog.registry import BUILT_IN_NAMES
from agent_reach.catalog.relay import unwrapped
from agent_reach.catalog.wire import full_definition, name_of
from agent_reach.guard.receipts import Receipt, receipt_for
from agent_reach.reach import Arguments, Reach
from agent_reach.routing.route_cache import Request
from agent_reach.sources.guests import Guest, Ran, Run, is_guest

T = TypeVar("T")
Function = dict[str, Any]

CALL_DIRECTLY = "{name} did not run: call it directly. If it is not among your tools now, it is not available."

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
    request: Request
    brought: list[Guest]

    # What to show

    def functions(self, also: Iterable[str] = ()) -> dict[str, Function]:
        """The `name`, `description` and `parameters` of each routed tool, and `also` of these, if permitted."""
        with self.reach._guests.visiting(self.brought):
            definitions = {name_of(each): each for each in self.reach._routes.current(self.request).schemas()}
            for name in also:
                with suppress(Stop):
                    definition = full_definition(self.reach._guard.choose(name, self.request.caller.context))
                    definitions.setdefault(name_of(definition), definition)
        names = {name: name for name in definitions if self.owns(name)}
        names |= {wire_name(guest.name): guest.name for guest in self.brought}
        return {names[at]: each["function"] | {"name": names[at]} for at, each in definitions.items() if at in names}

    def names(self) -> Iterator[str]:
        """Each that a model may call a tool by, permitted or not."""
        yield from (guest.name for guest in self.brought)
        yield from map(wire_name, filter(self.owns, [*self.reach.tools, *BUILT_IN_NAMES]))

    def owns(self, name: str) -> bool:
        """Whether this is one of the `Reach`'s own tools, or a built-in one."""
        tool = self.reach.tools.get(name)
        return name in BUILT_IN_NAMES if tool is None else not is_guest(tool)

    def start_anew(self) -> None:
        """For a framework whose messages have no ids: this is a new turn, even if it reads like an earlier one."""
        self.reach._routes.start_anew(self.request)

    def unwrapped(self, name: str, arguments: Any) -> tuple[str, Any]:
        """The call that is meant: out of any `call_tool`, under the name that its framework knows the tool by."""
        name, arguments = unwrapped(name, arguments)
        if tool := self.reach.tools.get(name) or self.reach.tools.get(name.strip().removeprefix("functions.")):
            name = tool.name if is_guest(tool) else wire_name(tool.name)
        return name, arguments

    def show(self, name: str) -> None:
        """List a tool for the rest of the turn, if it is permitted."""
        with self.reach._guests.visiting(self.brought), suppress(Stop):
            self.reach._routes.add(self.request, self.reach._guard.choose(name, self.request.caller.context))

    # What to ask a person

    def may_ask_about(self, name: str) -> bool:
        return any(tool.risk == "high" for tool in self.reach._catalog.snapshot().versions(name))

    async def foresee(self, name: str, arguments: Arguments) -> tuple[Call | None, bool]:
        """The call as it would run, unless the guard will stop it, and whether it needs a person."""
        with self.reach._guests.visiting(self.brought, unwrapped(name, arguments)[0]):
            call = await self.reach._questions.foresee(name, arguments, self.request.caller)
        return call, await self.reach._questions.is_due(call)

    def note_asked(self, call_id: str, call: Call) -> None:
        self.reach._questions.note_asked(self._key(call_id), call)

    def asked_about(self, call_ids: Iterable[str]) -> list[Call]:
        return list(filter(None, map(self.reach._questions.asked, map(self._key, call_ids))))

    async def note_denied(self, calls: Iterable[Call]) -> None:
        await self._begin()
        for call in calls:
            self.reach._questions.note_denied(self.request.caller.owner, call)

    # Calling

    async def call(self, name: str, arguments: Arguments, run: Run | None, *, approved: object) -> Answer:
        """`run` is a guest's code. `approved` is what the framework knows the call by, if a person has agreed to it.

        What a guest raised for its framework is raised again.
        """
        await self._begin()
        receipt = receipt_for(*self._key(approved), name, arguments) if approved else None
        with self.reach._guests.visiting(self.brought, name, run) as visit:
            outcome = await self._outcome(name, arguments, receipt)
            if visit.ran and visit.ran.ending == "paused":
                await self._take_back(outcome, receipt)
        self.reach._routes.widen(self.request, outcome)
        if visit.ran and visit.ran.raised:
            raise visit.ran.raised
        return Answer(outcome.text, outcome.status not in _NO_FAILURE, visit.ran)

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        return self.reach._loop.run(work)

    async def _outcome(self, name: str, arguments: Arguments, receipt: Receipt | None) -> Outcome:
        if receipt and (earlier := await self.reach._receipts.earlier(receipt)):
            return earlier
        context, conversation = self.request.caller.context, self.request.caller.owner.conversation
        return await self.reach.acall(name, arguments, context=context, conversation=conversation, _receipt=receipt)

    async def _take_back(self, outcome: Outcome, receipt: Receipt | None) -> None:
        """A call that paused its run has not failed, and is not being repeated when the run resumes."""
        guard, caller = self.reach._guard, self.request.caller
        call = Call(guard.choose(outcome.name, caller.context), dict(outcome.arguments), caller)
        guard.repeats.forgive(caller.owner, call.tool.key, call.digest)
        if receipt:
            await self.reach._receipts.give_back(receipt)

    async def _begin(self) -> None:
        """A run that resumes in another process has yet to start its turn there."""
        if not self.reach._routes.has(self.request):
            await asyncio.to_thread(self.functions)

    def _key(self, call_id: T) -> tuple[str, str, T]:
        return self.request.caller.owner.user, self.request.text, call_id

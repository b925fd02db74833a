"""Runs the calls of one answer, and gives each its result."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from agent_reach.agent.events import Emit, StreamEvent
from agent_reach.agent.history import History
from agent_reach.catalog.context import Caller
from agent_reach.catalog.outcome import Outcome, Status
from agent_reach.catalog.parsing import Unreadable, parse_arguments
from agent_reach.catalog.relay import unwrapped
from agent_reach.models.messages import Message, ToolCall
from agent_reach.reach import Reach

MAX_CALLS_IN_A_STEP = 32

_TOO_MANY = f"This call did not run: make at most {MAX_CALLS_IN_A_STEP} calls at a time."
_NO_FAILURE = (Status.OK, Status.STARTED, Status.NEEDS_APPROVAL)


@dataclass
class Calling:
    reach: Reach
    caller: Caller
    history: History
    emit: Emit | None

    async def run(self, calls: Sequence[ToolCall]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for batch in self._batches(calls[:MAX_CALLS_IN_A_STEP]):
            outcomes += await asyncio.gather(*map(self._run, batch))
        return outcomes + [await self._run(call, is_spare=True) for call in calls[MAX_CALLS_IN_A_STEP:]]

    def _batches(self, calls: Sequence[ToolCall]) -> Iterator[list[ToolCall]]:
        """Reads run together. A write runs alone and in its place, and a repeat after the call that it repeats."""
        batch: list[ToolCall] = []
        for call in calls:
            tool = self.reach.tools.get(meant_by(call))
            alone = tool is None or tool.has_side_effects
            if batch and (alone or _meaning(call) in map(_meaning, batch)):
                yield batch
                batch = []
            if alone:
                yield [call]
            else:
                batch.append(call)
        if batch:
            yield batch

    async def _run(self, call: ToolCall, *, is_spare: bool = False) -> Outcome:
        context, conversation = self.caller.context, self.caller.owner.conversation
        name = tool.name if (tool := self.reach.tools.get(meant_by(call))) else meant_by(call)
        if self.emit:
            self.emit(StreamEvent("call", call_id=call.id, name=name, arguments=call.arguments))
        if is_spare:
            outcome = Outcome(Status.REFUSED, _TOO_MANY, name=name)
        elif call.flaw:
            outcome = Outcome(Status.INVALID, call.flaw, name=name)
        else:
            outcome = await self.reach.acall(call.name, call.arguments, context=context, conversation=conversation)
        awaits = outcome.id if outcome.status is Status.NEEDS_APPROVAL else None
        failed = outcome.status not in _NO_FAILURE
        await self.history.add(Message("tool", outcome.text, answers=call.id, awaits=awaits, failed=failed))
        if self.emit:
            self.emit(StreamEvent("outcome", call_id=call.id, name=name, outcome=outcome))
        return outcome


def meant_by(call: ToolCall) -> str:
    return unwrapped(call.name, call.arguments)[0]


def _meaning(call: ToolCall) -> object:
    name, arguments = unwrapped(call.name, call.arguments)
    try:
        return name, parse_arguments(arguments)
    except Unreadable:
        return call.id

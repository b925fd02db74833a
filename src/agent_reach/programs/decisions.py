"""Applies a person's decision to a paused program, and lets it go on.

An id names a pause, and so all of its waiting calls, or one of those calls. The program goes on when all are decided.
The program's own id decides nothing, but lets an interrupted program go on, or ends it.
"""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Any

from agent_reach.guard.approvals import CallDenial
from agent_reach.programs.runner import ProgramRunner
from agent_reach.state.records import CallRecord
from agent_reach.types.approval import Approval
from agent_reach.types.call import Call, CallRejected, Outcome, Status

_ONE_AT_A_TIME = "The arguments of a batch cannot be changed together. Approve that one call by its own id."
_ABANDONED = "A person ended the interrupted program. Do not run it again."


@dataclass
class ProgramDecisions:
    """`check` is the engine's: it returns a waiting call if it could run now, and otherwise raises `CallRejected`."""

    runner: ProgramRunner
    check: Callable[[CallRecord, object], Coroutine[Any, Any, Call]]

    async def concerns(self, record: CallRecord) -> bool:
        """Whether approving this record is a decision on a program. A call that is approved waits until that runs."""
        if record.caller.position and record.can_be_approved and not record.is_part_of_a_pause:
            return (await self._program_of(record)).status is not Status.STARTED
        return record.is_part_of_a_pause

    async def approve(self, record: CallRecord, approval: Approval) -> Outcome:
        """Approve what the record's id names, and return how the program stands once it has gone on."""
        runner = self.runner
        paused = await self._program_of(record)
        has_more = paused.status is Status.NEEDS_APPROVAL or paused.can_go_on
        if has_more and (outcome := await runner.handovers.pass_on(replace(paused, id=record.id), approval)):
            return outcome
        if waiting := _named_by(record, paused):
            try:
                calls = await self._check_all(paused, waiting, approval.arguments)
            except CallRejected as rejection:
                return runner.approvals.not_run(paused, rejection)
            changed = None if approval.arguments is None else calls[0]
            if await asyncio.to_thread(runner.state.stores.programs.approve, record, approval.by, changed):
                await runner.approvals.after_approving(record, calls, approval)
        return await runner.go_on(paused.id)

    async def deny(self, record: CallRecord, denial: CallDenial) -> Outcome:
        """Deny what the record's id names. Each denied call raises an error in the program, which may catch it."""
        runner, store = self.runner, self.runner.state.stores.programs
        if (paused := await self._program_of(record)).program is None:  # it has been erased
            return record.outcome
        if paused.can_go_on and record.id == paused.program.id:
            if await asyncio.to_thread(store.abandon, paused, denial.by, _ABANDONED):
                runner.approvals.after_denying(record, [], denial)
        elif await asyncio.to_thread(store.deny, record, denial.by, denial.text):
            runner.approvals.after_denying(record, _named_by(record, paused), denial)
            return await runner.pipeline.approve(paused.program.id, Approval(None))  # which goes on, in its session
        return await runner.ledger.wait(paused.id)

    async def after_resolving(self, record: CallRecord) -> None:
        """Go on with the program that made this call, if it had stopped for a person to check."""
        if record.caller.position and (paused := await self._program_of(record)).status is Status.UNKNOWN:
            await self.runner.pipeline.approve(paused.id, Approval(None))

    async def _program_of(self, record: CallRecord) -> CallRecord:
        position = record.caller.position
        return (position and await self.runner.ledger.get(position.program)) or record

    async def _check_all(self, paused: CallRecord, waiting: list[CallRecord], arguments: object) -> list[Call]:
        """Return the calls that could run now. If there are some, the others will only pause the program again."""
        if arguments is not None and len(waiting) > 1:
            raise CallRejected(Status.INVALID, _ONE_AT_A_TIME)
        if reason := await self.runner.why_not_here(paused):
            raise CallRejected(Status.INVALID, f"The program cannot go on here: {reason}.")
        calls, rejections = [], []
        for record in waiting:
            try:
                calls.append(await self.runner.approvals.as_caller(record.id, self.check(record, arguments)))
            except CallRejected as rejection:
                rejections.append(rejection)
        if not calls:
            raise rejections[0]
        return calls


def _named_by(record: CallRecord, paused: CallRecord) -> list[CallRecord]:
    """Return the undecided calls that a record's id names. The id of an earlier pause names none."""
    if paused.program is None or paused.status is not Status.NEEDS_APPROVAL:
        return []
    return [call for call in paused.program.undecided if record.id in (call.id, paused.program.pause_id)]

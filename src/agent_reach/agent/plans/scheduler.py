"""Runs the unfinished steps of a plan, each as soon as it may start, and each at most once."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from agent_reach.agent.plans.plan import dependencies
from agent_reach.agent.plans.progress import StepProgress, conversations_of, results_of
from agent_reach.agent.steps.code import inputs_of
from agent_reach.agent.steps.router import StepRouter
from agent_reach.agent.steps.step import Step
from agent_reach.agent.steps.validation import Decision, unknown_tool_in
from agent_reach.catalog.fingerprint import has_fingerprint
from agent_reach.catalog.json import as_json
from agent_reach.catalog.registry import RUN_CODE_NAME
from agent_reach.engine import Engine
from agent_reach.guard.context_data import missing_data
from agent_reach.models.messages import Model
from agent_reach.programs.replay import OUT_OF_TIME
from agent_reach.state.records import CallRecord
from agent_reach.types.approval import Approval
from agent_reach.types.call import Call, CallRejected, Outcome, Status
from agent_reach.types.context import Caller, Context

STEPS_AT_ONCE = 8


@dataclass
class StepScheduler:
    """Makes one pass over `entries`, and calls `on_change` to save and report each change.

    Each attempt at a step makes its call in a conversation of its own. The ledger is written before any side effect, so
    after a crash it shows how that step stands, whatever the run managed to save. A program is one such call.

    A step that needs context data which this process lacks is not begun, and `held_back` says why.
    """

    engine: Engine
    model: Model
    context: Context
    run_id: str
    entries: list[StepProgress]
    variables: Mapping[str, Any]
    on_change: Callable[[StepProgress], Awaitable[None]]
    held_back: list[str] = field(default_factory=list)
    _tasks: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    _writes: dict[int, asyncio.Future[bool]] = field(default_factory=dict)
    _resumed: set[int] = field(default_factory=set)
    _slots: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(STEPS_AT_ONCE))

    async def run(self) -> None:
        """Run the unfinished steps.

        An exception is raised only after all have ended, so that no write is interrupted.
        """
        self._resumed = {entry.number for entry in self.entries if entry.outcome is not None}
        for entry in self.entries:
            if not entry.replaced and entry.status is not Status.OK and not entry.has_failed:
                self._writes[entry.number] = asyncio.get_running_loop().create_future()
                self._tasks[entry.number] = asyncio.create_task(self._advance(entry))
        for result in await asyncio.gather(*self._tasks.values(), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    async def _advance(self, entry: StepProgress) -> None:
        try:
            previous = entry.outcome
            entry.outcome = None
            outcome = await self._recorded_outcome(entry, is_retried=previous is None) or await self._begin(entry)
            while outcome is not None and _goes_on(outcome):
                await self.engine.ledger.wait(outcome.id or "", for_job=True)
                outcome = await self._recorded_outcome(entry) or await self._begin(entry)
            if outcome is not None or previous is not None:
                entry.outcome = outcome and replace(outcome, value=_as_saved(outcome.value))
                await self.on_change(entry)
        finally:
            self._set_writes(entry, True)

    async def _recorded_outcome(self, entry: StepProgress, *, is_retried: bool = False) -> Outcome | None:
        """Return the outcome of the step's call according to the ledger, or None if the call is still to be made."""
        record = await asyncio.to_thread(self.engine.state.stores.ledger.last_of, self._caller(entry).conversation_key)
        entry.asked = record.asked_arguments if record else None
        if record is None or (is_retried and record.status is Status.TIMEOUT):  # retried with the same idempotency key
            return None
        if record.program is not None:
            return await self._go_on(entry, record) if record.is_stalled else record.outcome
        if record.was_interrupted:
            return await self.engine.approve(record.id, Approval(None)) if record.can_be_approved else None
        never_happened = record.status is Status.FAILED and record.resolved_by is not None
        if never_happened or (record.status is Status.NEEDS_APPROVAL and not await self._keep_or_withdraw(record)):
            entry.attempt, entry.asked = entry.attempt + 1, None
            await self.on_change(entry)
            return None
        return record.outcome

    async def _go_on(self, entry: StepProgress, program: CallRecord) -> Outcome:
        await self._mark_started(entry, RUN_CODE_NAME, program.arguments)
        self.engine.approvals.remember_caller(program.id, self._caller(entry))
        outcome = await self.engine.approve(program.id, Approval(None))  # a program's own id approves no call
        is_all_resolved = outcome.status is Status.UNKNOWN and outcome.id == program.id  # but it cannot go on here
        return replace(outcome, status=Status.CANCELLED) if is_all_resolved else outcome

    async def _keep_or_withdraw(self, waiting: CallRecord) -> bool:
        """Return whether a waiting call is kept.

        One whose tool has changed can never be approved, so it is withdrawn.
        """
        try:
            tool = self.engine.guard.lookup_tool(waiting.tool, self.context)
        except CallRejected:
            return True
        if has_fingerprint(tool, waiting.fingerprint):
            self.engine.approvals.announce(waiting.id, tool)
            return True
        text = f"{tool.name} has changed, so this call was withdrawn and made anew."
        return not await asyncio.to_thread(self.engine.state.stores.ledger.refuse, waiting.id, None, text)

    async def _begin(self, entry: StepProgress) -> Outcome | None:
        """Route the step and make its call. Return None if it is held back, or another step did not succeed."""
        step = entry.step
        if step.code:
            return await self._begin_program(entry)
        caller = self._caller(entry)
        earlier = self.entries[: entry.number - 1]
        router = StepRouter(self.engine, self.model, caller, step, None)
        if router.named_tool is not None and (step.is_explicit_call or router.named_tool.has_side_effects):
            self._set_writes(entry, router.named_tool.has_side_effects)
        if not await self._wait_for_success(_needed_by(step, earlier)):
            return None
        if step.after is None and not step.is_explicit_call:  # the approver of one of these may have changed it
            await self._wait_for_success([other for other in earlier if other.number in self._resumed])
        router.variables = {**self.variables, **results_of(earlier)}
        router.changes = [f"{other.step.title}: {other.change}" for other in earlier if other.change]
        async with self._slots:
            decision = await router.decide()
        if decision.tool is None or decision.missing:
            return Outcome(Status.INVALID, f"It cannot be routed: {decision.reason}.", name=decision.name)
        self._set_writes(entry, decision.tool.has_side_effects)
        if step.after is None:
            ahead = [other for other in earlier if decision.tool.has_side_effects or await self._may_write(other)]
            if not await self._wait_for_success(ahead):
                return None
        async with self._slots:
            if not self._may_begin(entry, await missing_data(decision.tool, self.context)):
                return None
            await self._mark_started(entry, decision.name, decision.arguments)
            return await self._in_earlier_draft(entry, decision) or await self.engine.call(
                decision.name, decision.arguments, caller
            )

    async def _begin_program(self, entry: StepProgress) -> Outcome | None:
        """A program is ordered like a write, since only running it shows what it calls."""
        step, earlier, programs = entry.step, self.entries[: entry.number - 1], self.engine.programs
        self._set_writes(entry, True)
        if not await self._wait_for_success(earlier if step.after is None else _needed_by(step, earlier)):
            return None
        if complaint := unknown_tool_in(step.code, self.engine.guard, self.context):
            return Outcome(Status.INVALID, complaint, name=RUN_CODE_NAME)
        values = {**self.variables, **results_of(earlier)}
        variables = {spelt: values[name] for spelt, name in inputs_of(step.code, values).items()}
        async with self._slots:
            if not self._may_begin(entry, await programs.missing_data(step.code, self.context)):
                return None
            await self._mark_started(entry, RUN_CODE_NAME, {"code": step.code})
            drafts = self._earlier_drafts(entry)
            for other in drafts:  # run anew, it might make other calls, as with the time or a random number in them
                is_same = other.step.code == step.code and other.status is Status.OK
                if is_same and any(not call.repeatable for call in await self._calls_of([other])):
                    return other.outcome
            return await programs.run(step.code, variables, self._caller(entry), conversations_of(self.run_id, drafts))

    def _may_begin(self, entry: StepProgress, why_not_here: str | None) -> bool:
        if any(other.has_failed for other in self.entries):
            return False
        if why_not_here:
            self.held_back.append(f"Step {entry.number} ({entry.step.title}) did not begin: {why_not_here}.")
        return not why_not_here

    async def _mark_started(self, entry: StepProgress, name: str, arguments: Mapping[str, Any]) -> None:
        entry.outcome = Outcome(Status.STARTED, "It is running.", name=name, arguments=arguments)
        await self.on_change(entry)
        self.engine.state.turns.begin(self._caller(entry).conversation_key, "")

    async def _wait_for_success(self, others: list[StepProgress]) -> bool:
        others = [other for other in others if not other.replaced]
        if running := [self._tasks[other.number] for other in others if other.number in self._tasks]:
            await asyncio.wait(running)
        return all(other.status is Status.OK for other in others)

    async def _may_write(self, entry: StepProgress) -> bool:
        return entry.number in self._writes and await asyncio.shield(self._writes[entry.number])

    def _set_writes(self, entry: StepProgress, writes: bool) -> None:
        if not self._writes[entry.number].done():
            self._writes[entry.number].set_result(writes)

    async def _in_earlier_draft(self, entry: StepProgress, decision: Decision) -> Outcome | None:
        """Return the outcome of the same call in an earlier plan, so that planning again repeats no side effect.

        A call that failed counts too, since it may have had part of its effect. One that the approver changed
        counts in both versions.
        """
        tool = decision.tool
        caller = self._caller(entry)
        if tool is None or tool.is_repeatable:
            return None
        digest = Call(tool, decision.arguments, caller).digest
        drafts = self._earlier_drafts(entry)
        by_programs = await self._calls_of([other for other in drafts if other.step.code])
        earlier = [(other.outcome, other.asked) for other in drafts]
        for outcome, asked in [*earlier, *((call.outcome, call.asked_arguments) for call in reversed(by_programs))]:
            if outcome is not None and outcome.name == tool.name and outcome.status in (Status.OK, Status.FAILED):
                made = Call(tool, dict(outcome.arguments), caller, asked=asked)
                if digest in (made.digest, made.asked_digest):
                    return outcome
        return None

    def _earlier_drafts(self, entry: StepProgress) -> list[StepProgress]:
        return [other for other in self.entries if other.draft < entry.draft]

    async def _calls_of(self, entries: list[StepProgress]) -> list[CallRecord]:
        if not entries:
            return []
        key, conversations = self._caller(entries[0]).conversation_key, conversations_of(self.run_id, entries)
        return await asyncio.to_thread(self.engine.state.stores.programs.calls_in, key, conversations)

    def _caller(self, entry: StepProgress) -> Caller:
        return Caller.of(self.context, entry.conversation_in(self.run_id))


def _needed_by(step: Step, earlier: list[StepProgress]) -> list[StepProgress]:
    needed = dependencies(step, [other.step.save_as for other in earlier if other.step.save_as])
    return [other for other in earlier if other.step.save_as in needed]


def _goes_on(outcome: Outcome) -> bool:
    """A plan waits for a job, and for a program that has only used up its time for one stretch."""
    is_out_of_time = outcome.status is Status.CANCELLED and outcome.text.startswith(OUT_OF_TIME)
    return outcome.status is Status.STARTED or is_out_of_time


def _as_saved(value: Any) -> Any:
    return json.loads(as_json(value))

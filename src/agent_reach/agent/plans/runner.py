"""Takes a run as far as it will go: plan, run the steps, and plan again after a failure."""

import asyncio
import hashlib
import json
import time
from dataclasses import dataclass, field, replace

from agent_reach.agent.plans.plan import Plan
from agent_reach.agent.plans.planner import NoPlan, write_plan
from agent_reach.agent.plans.progress import StepProgress, results_of, summarize_run
from agent_reach.agent.plans.scheduler import StepScheduler
from agent_reach.agent.results import OnStep, Run
from agent_reach.agent.steps.prompt import UNKNOWN_VALUE
from agent_reach.agent.steps.step import Step
from agent_reach.agent.steps.validation import unknown_tool_in, validate_call
from agent_reach.agent.structured_output import ModelRetry
from agent_reach.catalog.tool import Tool
from agent_reach.engine import Engine
from agent_reach.errors import DefinitionError
from agent_reach.models.messages import MeteredModel
from agent_reach.programs.sandbox import require_monty
from agent_reach.state.records import CallRecord
from agent_reach.state.runs import RunStore, StoredRun
from agent_reach.telemetry import reporting_errors
from agent_reach.types.call import CallRejected, Status
from agent_reach.types.context import Caller, Context

_HALF_DONE = "No new plan was made, since it might repeat the side effects of step {number}."
_UP_TO_A_PERSON = "No new plan was made, since a call of step {number} was denied or cancelled, or has to be checked."


@dataclass
class PlanRunner:
    """Starts or resumes one run, and saves its progress in the state."""

    engine: Engine
    model: MeteredModel
    on_step: OnStep | None
    _entries: list[StepProgress] = field(default_factory=list)

    async def start(self, plan: Plan, caller: Caller) -> Run:
        """Run a plan. If this caller has an unfinished run of the same plan, resume that one."""
        with reporting_errors(self.engine.state.events, caller.conversation_key, query=plan.goal or None):
            await check_calls(self.engine, caller, plan)
        steps = [StepProgress(number, step).dump() for number, step in enumerate(plan.steps, start=1)]
        digest = hashlib.sha256(json.dumps([plan.goal, steps, plan.variables], sort_keys=True).encode()).hexdigest()
        goal = "" if plan.steps else plan.goal  # a plan that was given is never rewritten
        run_id = await asyncio.to_thread(lambda: self._runs.open(caller, digest, goal, plan.variables, steps))
        return await self.resume(run_id, caller.context, retry=False)

    async def resume(self, run_id: str, context: Context | None, *, retry: bool) -> Run:
        """Claim a run, and go on with it until it ends or waits for a person.

        With `retry`, the failed steps of a failed run are tried again. Whoever gives no `context` may not be the
        run's caller, so the run's own context and context variables are used. Raises `DefinitionError` if there is no
        such run, or it is another user's.
        """
        run = await asyncio.to_thread(lambda: self._runs.get(run_id))
        if run is None or (
            context is not None and Caller.of(context, None).conversation_key != run.caller.conversation_key.person
        ):
            raise DefinitionError(f"There is no run with the id {run_id!r}.")
        claiming = asyncio.ensure_future(asyncio.to_thread(self._runs.claim, run_id))
        status = Status.STARTED
        try:
            previous_status = await asyncio.shield(claiming)
            self._entries = list(map(StepProgress.load, await asyncio.to_thread(self._runs.steps, run_id)))
            if previous_status is None:
                return summarize_run(run_id, self._entries, is_elsewhere=True)
            if retry and previous_status is Status.FAILED:
                await self._reset_failures(run)
            result = await self._run_as_caller(run, context)
            status = result.status
            return replace(result, usage=self.model.usage)
        finally:
            if await claiming is not None:
                await asyncio.shield(asyncio.to_thread(self._runs.release, run_id, status))

    async def _run_as_caller(self, run: StoredRun, context: Context | None) -> Run:
        approvals = self.engine.approvals
        if context is not None:
            approvals.remember_caller(run.id, Caller(context, run.caller.conversation_key))
        events, key, began_at = self.engine.state.events, run.caller.conversation_key, time.time()
        about = {"run": run.id, "query": run.goal or None}
        with reporting_errors(events, key, **about):
            result = await approvals.as_caller(run.id, self._run_steps(run, approvals.caller_of(run).context))
        if result.status is Status.FAILED:
            events.emit("error", key, "", result.status.value, text=result.text, began_at=began_at, **about)
        if result.status is Status.OK:
            approvals.forget_caller(run.id)
        return result

    async def _run_steps(self, run: StoredRun, context: Context) -> Run:
        async def on_change(entry: StepProgress) -> None:
            await self._save(run.id, [entry])
            if self.on_step is not None and entry.outcome is not None:
                self.on_step(entry.as_run_step())

        while True:
            scheduler = StepScheduler(self.engine, self.model, context, run.id, self._entries, run.variables, on_change)
            await scheduler.run()
            if scheduler.held_back:
                return summarize_run(run.id, self._entries, held_back=scheduler.held_back)
            if not (run.goal and self._needs_a_plan):
                return summarize_run(run.id, self._entries)
            if why_not := await self._why_programs_forbid_planning(run):
                return summarize_run(run.id, self._entries, no_plan=why_not)
            try:
                await self._plan(run, context)
            except NoPlan as reason:
                return summarize_run(run.id, self._entries, no_plan=str(reason))

    @property
    def _needs_a_plan(self) -> bool:
        """Whether to ask for steps.

        A model may not plan around what a person has denied, cancelled or yet to decide.
        """
        entries = self._entries
        failed = [entry.outcome for entry in entries if entry.has_failed and entry.outcome]
        stopped_by_person = any(o.id and o.status in (Status.REFUSED, Status.CANCELLED) for o in failed)
        if stopped_by_person or any(entry.is_waiting for entry in entries):
            return False
        return not entries or (bool(failed) and entries[-1].draft < self.engine.config.max_replans)

    async def _why_programs_forbid_planning(self, run: StoredRun) -> str:
        """A program may have caught a denial, so its own status is not enough.

        One that failed halfway is not replaced, since a new one might repeat its side effects with other arguments.
        """
        calls_in, key = self.engine.state.stores.programs.calls_in, run.caller.conversation_key
        for entry in self._entries:
            if entry.step.code and not entry.replaced:
                calls = await asyncio.to_thread(calls_in, key, [entry.conversation_in(run.id)])
                latest = {call.caller.position: call for call in calls}.values()
                if any(map(_is_up_to_a_person, latest)):
                    return _UP_TO_A_PERSON.format(number=entry.number)
                if entry.has_failed and any(call.status is Status.OK and not call.repeatable for call in latest):
                    return _HALF_DONE.format(number=entry.number)
        return ""

    async def _plan(self, run: StoredRun, context: Context) -> None:
        entries = self._entries
        variables = run.variables | results_of(entries)
        steps = await write_plan(self.engine, self.model, context, run.goal, variables, entries)
        given_up = [entry for entry in entries if entry.status is not Status.OK]
        for entry in given_up:
            entry.replaced = True
        draft = entries[-1].draft + 1 if entries else 0
        new = [StepProgress(number, step, draft) for number, step in enumerate(steps, start=len(entries) + 1)]
        entries += new
        await self._save(run.id, [*given_up, *new])

    async def _reset_failures(self, run: StoredRun) -> None:
        """A timed-out step keeps its attempt, and so its idempotency key. So does a program that stopped halfway."""
        failed = [entry for entry in self._entries if entry.has_failed]
        for entry in failed:
            is_halfway = bool(entry.step.code) and await asyncio.to_thread(self._reopen, run, entry)
            if entry.status is not Status.TIMEOUT and not is_halfway:
                entry.attempt += 1
            entry.outcome = entry.asked = None
        await self._save(run.id, failed)

    def _reopen(self, run: StoredRun, entry: StepProgress) -> bool:
        """Let a step's program go on from its failure. False if it can start over, since it has had no side effect."""
        stores = self.engine.state.stores
        record = stores.ledger.last_of(run.caller.conversation_key._replace(conversation=entry.conversation_in(run.id)))
        if record is None or record.program is None:
            return False
        has_failed = record.status in (Status.FAILED, Status.INVALID, Status.REFUSED) and not record.erased
        if has_failed and all(call.never_ran for call in record.program.calls):
            return False
        stores.programs.reopen(record.program.id)
        return True

    async def _save(self, run_id: str, entries: list[StepProgress]) -> None:
        await asyncio.shield(asyncio.to_thread(self._runs.save, run_id, [entry.dump() for entry in entries]))

    @property
    def _runs(self) -> RunStore:
        return self.engine.state.stores.runs


async def check_calls(engine: Engine, caller: Caller, plan: Plan) -> None:
    """Raise `DefinitionError` if a step that spells out its call could never run, or a program calls an unknown tool.

    Raises `ConfigError` if there is a program, and the sandbox is not installed.
    """
    variables = plan.variables | {step.save_as: UNKNOWN_VALUE for step in plan.steps if step.save_as}
    for number, step in enumerate(plan.steps, start=1):
        try:
            if step.code:
                require_monty()
                if complaint := unknown_tool_in(step.code, engine.guard, caller.context):
                    raise ModelRetry(complaint)
            elif step.is_explicit_call:
                await _check_call(engine, caller, step, variables)
        except (ModelRetry, CallRejected) as problem:
            reason = " ".join(
                str(problem).removeprefix("- ").split(" Use find_tools")[0].split(" Do not try")[0].split()
            )
            raise DefinitionError(f"Nothing has run, because step {number} could not: {reason}") from None


def _is_up_to_a_person(call: CallRecord) -> bool:
    """Whether a person has denied or cancelled this call, or has yet to check it."""
    is_denied = call.status is Status.REFUSED and call.decided_at is not None
    return is_denied or call.status is Status.UNKNOWN or (call.status is Status.CANCELLED and call.cancel_asked)


async def _check_call(engine: Engine, caller: Caller, step: Step, variables: dict[str, object]) -> None:
    """Check against the definition alone, since earlier steps may change what a tool's own code would accept."""
    if any(tool.available_when for tool in engine.catalog.snapshot().versions(step.tool or "")):
        return
    tool = engine.guard.lookup_tool(step.tool or "", caller.context)
    definition = Tool(tool.name, tool.description, tool.parameters, risk=tool.risk)
    decision = await validate_call(engine.guard, caller, definition, tool.name, step.arguments or {}, variables)
    if decision.missing:
        raise ModelRetry(f"{decision.reason}.")

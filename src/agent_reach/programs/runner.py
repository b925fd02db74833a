"""Starts a program or goes on with it: claims it, has it replayed, and records how it then stands."""

import asyncio
import logging
import re
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from agent_reach import forks
from agent_reach.catalog.tool import Tool
from agent_reach.errors import ConfigError, StateError
from agent_reach.execution.ledger import POLL_INTERVAL, Ledger, not_recorded
from agent_reach.execution.results import ResultShaper
from agent_reach.guard.approvals import Approvals
from agent_reach.guard.context_data import missing_data
from agent_reach.guard.loop_detection import LoopDetector
from agent_reach.handovers import Handovers
from agent_reach.mcp_servers import McpServerManager
from agent_reach.programs.replay import Pipeline, ProgramReplay
from agent_reach.programs.sandbox import MAX_CODE_CHARACTERS, SandboxLost, require_monty
from agent_reach.programs.tool import RUN_CODE
from agent_reach.state.program_texts import HOW_TO_GO_ON
from agent_reach.state.records import CallRecord
from agent_reach.state.state import State
from agent_reach.telemetry import CallTelemetry
from agent_reach.types.call import Call, CallRejected, Outcome, Status
from agent_reach.types.context import Caller, Context
from agent_reach.types.execution import Execution

log = logging.getLogger("agent_reach.execution")

T = TypeVar("T")

MAX_PROGRAMS_AT_ONCE = 16

_QUOTED = re.compile(r"""(?<=["'])[^"'\n]{1,200}(?=["'])""")
_ENDED_EARLIER = "Note: this program had been started before. It has ended since, and was not run again."


@dataclass(eq=False)
class ProgramRunner:
    """Runs the programs of one `Reach`. Whichever process claims a program may go on with it."""

    state: State
    ledger: Ledger
    pipeline: Pipeline
    shaper: ResultShaper
    approvals: Approvals
    loops: LoopDetector
    handovers: Handovers
    servers: McpServerManager
    _slots: threading.Semaphore = field(init=False)

    def __post_init__(self) -> None:
        self._free_all_slots()
        forks.after_fork(self._free_all_slots)

    async def run(
        self, code: str, variables: Mapping[str, Any], caller: Caller, earlier: Sequence[str] = ()
    ) -> Outcome:
        """Run a program that reads `variables`, which are JSON data, whether or not `code_mode` is on.

        If it repeats a side effect of one of the user's `earlier` conversations, it gets that call's outcome.
        """
        arguments = {"code": code, "variables": dict(variables), "earlier": list(earlier)}
        try:
            return await self.start(Call(RUN_CODE, arguments, caller))
        except CallRejected as rejection:
            return Outcome(rejection.status, rejection.text, name=RUN_CODE.name)

    async def start(self, call: Call) -> Outcome:
        """Run a call to `run_code`. If its caller has that program unfinished, go on with it. Raises `CallRejected`."""
        code = call.arguments["code"]
        if call.caller.position is not None:
            raise CallRejected(Status.INVALID, "A program cannot call run_code. Write that code into this program.")
        if len(code) > MAX_CODE_CHARACTERS:
            raise CallRejected(Status.INVALID, f"A program may have {MAX_CODE_CHARACTERS:,} characters.")
        require_monty()
        tools = self._tools_in(code)
        try:
            async with self._claiming() as (claim, write):
                program_id, is_new = await write(partial(self.state.stores.programs.start, call, tools, claim))
                if is_new:
                    self.approvals.remember_caller(program_id, call.caller)
                    return await self._run_claimed(program_id, claim, call.caller)
        except StateError as error:
            raise not_recorded(call, error) from None
        outcome = await self.ledger.outcome_of(program_id)
        if outcome.status in (Status.OK, Status.FAILED) and not call.client_key:
            outcome = replace(outcome, text=f"{outcome.text}\n\n{_ENDED_EARLIER}")
        else:
            outcome = await self.go_on(program_id, call.caller)
        await self.mark_told(program_id)
        return outcome

    async def go_on(self, program_id: str, caller: Caller | None = None) -> Outcome:
        """Go on with a program if it can, and return how it then stands. Only its own caller gives a `caller`."""
        record = await self.ledger.get(program_id)
        if record is None or record.program is None or not record.can_go_on:
            return await self.ledger.wait(program_id)
        program_id = record.program.id
        if caller is not None:
            self.approvals.remember_caller(program_id, caller)
        if reason := await self.why_not_here(record):
            return replace(record.outcome, text=f"The program cannot go on here: {reason}.\n{record.text}")
        async with self._claiming() as (claim, write):
            if await write(partial(self.state.stores.programs.take, program_id, claim)):
                caller = self.approvals.caller_of(replace(record, id=program_id))
                return await self.approvals.as_caller(program_id, self._run_claimed(program_id, claim, caller))
        return await self.ledger.wait(program_id)

    async def why_not_here(self, record: CallRecord) -> str:
        """Return what this process lacks to go on with a program, or nothing. It would fail there, and be lost."""
        assert record.program is not None
        try:
            require_monty()
        except ConfigError as error:
            return str(error)
        for name in record.program.tools:
            if self.pipeline.tool_named(name) is None:
                await self.servers.wait_for_tool(name)
        if missing := ", ".join(name for name in record.program.tools if self.pipeline.tool_named(name) is None):
            return f"this process lacks {missing}"
        caller = self.approvals.caller_of(replace(record, id=record.program.id))
        return await self.missing_data(record.program.code, caller.context)

    async def missing_data(self, code: str, context: Context) -> str:
        """Return why a tool that the code names cannot run with a context that was read from the state, or nothing."""
        for tool in self._tools_in(code).values():
            if reason := await missing_data(tool, context):
                return f"it calls {tool.name}, and {reason}"
        return ""

    async def mark_told(self, program_id: str) -> None:
        """Record that a program's caller has heard how it stands."""
        with suppress(StateError):
            await asyncio.to_thread(self.state.stores.programs.mark_told, program_id)

    def _tools_in(self, code: str) -> dict[str, Tool]:
        return {name: tool for name in _QUOTED.findall(code) if (tool := self.pipeline.tool_named(name))}

    async def _run_claimed(self, program_id: str, claim: str, caller: Caller) -> Outcome:
        """Whatever is raised in here leaves the program interrupted, so that it can go on later."""
        try:
            record = await self.ledger.get(program_id)
            if record is None or record.program is None:
                raise StateError(f"The program {program_id} was erased.")
            call = Call(RUN_CODE, record.arguments, caller, id=program_id)
            replay = ProgramReplay(self.state, self.ledger, self.pipeline, record.program, caller, claim)
            execution = Execution(call, call.outcome(Status.CANCELLED, "The program was interrupted."))
            with CallTelemetry(self.state.events, execution, program=program_id):
                execution.outcome = await self._record(call, replay, await replay.run(record.created_at))
        except (SandboxLost, StateError) as error:
            log.error("The program %s was interrupted: %r", program_id, error)
            cause = "its sandbox stopped" if isinstance(error, SandboxLost) else "it could not be recorded"
            text = f"The program was interrupted, because {cause}. Some of its calls may have run. {HOW_TO_GO_ON}"
            return Outcome(Status.CANCELLED, text, id=program_id, name=RUN_CODE.name)
        if execution.outcome.status in (Status.OK, Status.FAILED, Status.INVALID):
            self.loops.record_outcome(execution)
        return execution.outcome

    async def _record(self, call: Call, replay: ProgramReplay, outcome: Outcome) -> Outcome:
        store, program_id = self.state.stores.programs, replay.program.id
        if outcome.status is Status.NEEDS_APPROVAL:
            affinity = await asyncio.to_thread(self.handovers.affinity_of_program)
            pause = partial(store.pause, program_id, replay.claim, outcome.text)
            record = await asyncio.to_thread(pause, self.approvals.expiry, affinity)
            self.approvals.announce_pause(record, [*filter(None, map(self.pipeline.tool_named, replay.program.tools))])
            return record.outcome
        call, is_text = replace(call, note=replay.note), not isinstance(outcome.value, list | dict)
        outcome = await self.shaper.paginate(
            call, call.outcome(outcome.status, outcome.text, outcome.value), is_text=is_text
        )
        blocks = outcome.status is Status.OK and replay.has_written and bool(call.caller.conversation)
        record = await asyncio.to_thread(
            store.finish, program_id, replay.claim, outcome, replay.last_errors, blocks=blocks
        )
        if not record.can_go_on:
            self.approvals.forget_caller(program_id)
        return record.outcome

    @asynccontextmanager
    async def _claiming(self) -> AsyncIterator[tuple[str, Callable[[Callable[[], Any]], Awaitable[Any]]]]:
        """Wait for a free slot, and give a new claim and a way to write it. The claim never outlasts the block."""
        slots = self._slots
        while not slots.acquire(blocking=False):  # noqa: ASYNC110 - the callers may be on several loops
            await asyncio.sleep(POLL_INTERVAL)
        store, writes = self.state.stores.programs, list[asyncio.Future[Any]]()

        def write(transaction: Callable[[], T]) -> Awaitable[T]:
            writes.append(asyncio.ensure_future(asyncio.to_thread(transaction)))
            return asyncio.shield(writes[-1])

        async def release() -> None:
            await asyncio.gather(*writes, return_exceptions=True)
            await asyncio.to_thread(store.release, claim)

        try:
            claim = await asyncio.to_thread(store.new_claim)
            try:
                yield claim, write
            finally:
                await asyncio.shield(release())
        finally:
            slots.release()

    def _free_all_slots(self) -> None:
        self._slots = threading.Semaphore(MAX_PROGRAMS_AT_ONCE)

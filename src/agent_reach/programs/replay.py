"""Runs a program from its first line until it ends or has to wait, and makes each of its calls at most once.

A call whose answer is in the journal gets that answer, so the program comes to where it was. Any other call is looked
up in the ledger, which is written before every side effect, and is made only if it is not there.
"""

import asyncio
import hashlib
import json
import time
from collections import ChainMap
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from agent_reach.catalog.json import as_json, unwrap_call_tool
from agent_reach.catalog.registry import BUILT_IN_NAMES
from agent_reach.catalog.tool import Tool
from agent_reach.execution.ledger import Ledger
from agent_reach.programs.reports import Answered, error_of, failure_of, success_of
from agent_reach.programs.sandbox import ProgramCall, ProgramEnd, Round, Sandbox
from agent_reach.state.records import CallRecord, StoredProgram
from agent_reach.state.state import State
from agent_reach.types.approval import Approval
from agent_reach.types.call import Call, CallRejected, Outcome, Status, is_failure
from agent_reach.types.context import Caller
from agent_reach.types.execution import Execution
from agent_reach.types.program import Answer, ProgramPosition

MAX_JOURNAL_CHARACTERS = 50_000_000
READS_AT_ONCE = 8
SECONDS_AT_A_STRETCH = 600
OUT_OF_TIME = f"The program has run for {SECONDS_AT_A_STRETCH} seconds, and was stopped between two calls."

_TOO_MUCH = "Line {line}: a program's calls may return {most:,} characters in all. Ask for less."
_DIVERGED = "Line {line}: the program did not make the same call when it went on, so it was stopped."
_NOT_REPEATED = "This program has made the same call before, and it may have happened, so it was not repeated."
_IN_DOUBT = (
    "The program has stopped at a call that may or may not have happened. It goes on by itself when a person has "
    "checked. Tell the user, and do not make the call again."
)


class Pipeline(NamedTuple):
    """The engine's ways in, the guard's check, and the catalogue's way to find a tool by its name."""

    call: Callable[[str, object, Caller], Awaitable[Outcome]]
    approve: Callable[[str, Approval], Awaitable[Outcome]]
    authorize: Callable[[str, object, Caller], Awaitable[Call]]
    tool_named: Callable[[str], Tool | None]


class _Halt(Exception):
    def __init__(self, status: Status, text: str) -> None:
        self.outcome = Outcome(status, text)


@dataclass
class ProgramReplay:
    """One stretch of a program, under one claim.

    `answered` counts the calls whose answers the program has got. `has_written` says that one of them cannot safely be
    made twice, and `note` is for the model, beside a result.
    """

    state: State
    ledger: Ledger
    pipeline: Pipeline
    program: StoredProgram
    caller: Caller
    claim: str
    answered: int = 0
    has_written: bool = False
    note: str = ""
    _journal: dict[int, Answer] = field(default_factory=dict)
    _recorded: dict[int, CallRecord] = field(default_factory=dict)
    _made_earlier: dict[str, Outcome] = field(default_factory=dict)  # by digest
    # An unknown outcome enters the journal only if the program catches its error and goes on. Otherwise the program
    # waits for a person, and then gets what they found.
    _in_doubt: dict[int, Answer] = field(default_factory=dict)
    _unknown: dict[int, Answer] = field(default_factory=dict)  # those, and the journal's
    _last_round: list[Answered] = field(default_factory=list)
    _failed_writes: list[Answered] = field(default_factory=list)
    _why_still_waiting: str = ""
    _characters: int = 0
    _deadline: float = field(default_factory=lambda: time.monotonic() + SECONDS_AT_A_STRETCH)

    @property
    def last_errors(self) -> list[int]:
        """The numbers of the calls that failed in the last round, if the program has never got further than that."""
        is_furthest = self.answered >= max([0, *self._journal, *self._recorded])
        return [each.call.number for each in self._last_round if each.answer.error and is_furthest]

    async def run(self, began_at: float) -> Outcome:
        """Return how the program ended, or why it waits. Raises `SandboxLost` and `StateError`."""
        program = self.program
        self._journal, self._recorded = await asyncio.to_thread(self.state.stores.programs.progress, program.id)
        self._characters = sum(map(_size_of, self._journal.values()))
        self._unknown = {number: answer for number, answer in self._journal.items() if answer.is_unknown}
        if program.earlier:
            key = self.caller.conversation_key
            records = await asyncio.to_thread(self.state.stores.programs.calls_in, key, program.earlier)
            self._made_earlier = self._by_digest(records)
        try:
            with Sandbox() as sandbox:
                step = await sandbox.start(program.code, program.variables, program.id, began_at)
                while isinstance(step, Round):
                    step = await sandbox.answer(await self._answer_round(step))
        except _Halt as halt:
            self._last_round = []  # another had begun
            return halt.outcome
        return self._outcome_of(step)

    async def _answer_round(self, waiting: Round) -> list[Answer]:
        await self._add_to_journal(self._in_doubt)
        self._in_doubt = {}
        for call in waiting.calls:
            if call.number in self._journal and self._journal[call.number].digest != _digest_of(call):
                raise _Halt(Status.FAILED, _DIVERGED.format(line=call.line))
        if waiting.sleep and self.answered >= max([0, *self._journal, *self._recorded]):
            await asyncio.sleep(waiting.sleep)
        for group in self._groups([call for call in waiting.calls if call.number not in self._journal]):
            await self._make_calls(group)
        known = ChainMap(self._journal, self._in_doubt)
        answered = [Answered(call, known[call.number]) for call in waiting.calls if call.number in known]
        if len(answered) < len(waiting.calls):
            raise _Halt(Status.NEEDS_APPROVAL, self._why_still_waiting)
        self._note_round(answered)
        return [each.answer for each in answered]

    def _groups(self, calls: list[ProgramCall]) -> Iterator[list[ProgramCall]]:
        """Reads run side by side. Writes run alone and in order, so that a crash leaves at most one in doubt."""
        reads: list[ProgramCall] = []
        for call in calls:
            is_read = (tool := self._tool_of(call)) is not None and not tool.has_side_effects
            if reads and (not is_read or len(reads) == READS_AT_ONCE):
                yield reads
                reads = []
            if is_read:
                reads.append(call)
            else:
                yield [call]
        if reads:
            yield reads

    async def _make_calls(self, calls: list[ProgramCall]) -> None:
        """Each call gets an answer, unless it waits for approval."""
        if time.monotonic() > self._deadline:
            raise _Halt(Status.CANCELLED, OUT_OF_TIME)
        answers = {}
        for call, outcome in zip(calls, await asyncio.gather(*map(self._outcome_for, calls)), strict=True):
            if outcome.status is Status.UNKNOWN:
                self._in_doubt[call.number] = self._unknown[call.number] = _answer_of(call, outcome)
            elif outcome.status is not Status.NEEDS_APPROVAL:
                answers[call.number] = _answer_of(call, outcome)
        self._characters += sum(map(_size_of, answers.values()))
        if self._characters > MAX_JOURNAL_CHARACTERS:
            raise _Halt(Status.FAILED, _TOO_MUCH.format(line=calls[-1].line, most=MAX_JOURNAL_CHARACTERS))
        await self._add_to_journal(answers)

    async def _outcome_for(self, call: ProgramCall) -> Outcome:
        record = self._recorded.get(call.number)
        if record is not None and record.decided_at is not None and record.can_be_approved:
            outcome = await self._run_approved(record)
        elif record is None or record.was_interrupted or _may_be_made_again(record):
            outcome = await self._make(call)
        else:
            outcome = record.outcome
        if outcome.status is not Status.STARTED:
            return outcome
        try:
            job = self.ledger.wait(str(outcome.id), for_job=True)
            return await asyncio.wait_for(job, self._deadline - time.monotonic())
        except TimeoutError:
            raise _Halt(Status.CANCELLED, OUT_OF_TIME) from None

    async def _make(self, call: ProgramCall) -> Outcome:
        if self._repeats_an_unknown_call(call):
            return Outcome(Status.REFUSED, _NOT_REPEATED)
        caller = replace(self.caller, position=ProgramPosition(self.program.id, call.number, self.claim))
        if self._made_earlier and (tool := self._tool_of(call)) and not tool.is_repeatable:
            with suppress(CallRejected):  # the engine rejects it too, and reports that
                valid = await self.pipeline.authorize(*unwrap_call_tool(call.name, call.arguments), caller)
                if earlier := self._made_earlier.get(valid.digest):
                    return earlier
        return await self.pipeline.call(call.name, call.arguments, caller)

    def _repeats_an_unknown_call(self, call: ProgramCall) -> bool:
        """Outside a conversation the ledger allows that once a late result has come, which a program never sees."""
        digest = _digest_of(call)
        same = (number for number, answer in self._unknown.items() if answer.digest == digest)
        return any(number not in self._recorded or not _may_be_made_again(self._recorded[number]) for number in same)

    def _by_digest(self, records: list[CallRecord]) -> dict[str, Outcome]:
        """A call that failed may have had part of its effect. One that the approver changed counts in both versions."""
        made: dict[str, Outcome] = {}
        for record in records:
            if record.status in (Status.OK, Status.FAILED) and (tool := self.pipeline.tool_named(record.tool)):
                asked = Call(tool, record.arguments, self.caller, asked=record.asked_arguments).asked_digest
                made |= dict.fromkeys([record.digest, asked or record.digest], record.outcome)
        return made

    async def _run_approved(self, record: CallRecord) -> Outcome:
        """An approved call that cannot run now, as when its tool is down, goes on waiting."""
        outcome = await self.pipeline.approve(record.id, Approval(record.decided_by))
        after = None if outcome.status is Status.OK else await self.ledger.get(record.id)
        if after is None or after.status is not Status.NEEDS_APPROVAL:
            return outcome
        self._why_still_waiting = outcome.text
        return after.outcome

    async def _add_to_journal(self, answers: dict[int, Answer]) -> None:
        if answers:
            record = self.state.stores.programs.record
            await asyncio.to_thread(record, self.program.id, self.claim, self.caller.conversation_key, answers)
            self._journal |= answers

    def _note_round(self, answered: list[Answered]) -> None:
        self.answered += len(answered)
        self._last_round = answered or self._last_round
        for each in answered:
            tool = self._tool_of(each.call)
            self.has_written |= tool is not None and not tool.is_repeatable and not each.answer.error
            if each.answer.error and (tool is None or tool.has_side_effects):
                self._failed_writes.append(each)

    def _outcome_of(self, ending: ProgramEnd) -> Outcome:
        if not ending.error:
            changed = [each.outcome_as_written for each in self._recorded.values() if each.asked_arguments is not None]
            outcome, self.note = success_of(ending, self._failed_writes, changed)
            return outcome
        causes = [each.call for each in self._last_round if each.answer.error and each.answer.error in ending.error]
        if any(call.number in self._in_doubt for call in causes):
            return Outcome(Status.UNKNOWN, _IN_DOUBT)
        records = filter(None, (self._recorded.get(call.number) for call in causes))
        if any(record.status is Status.REFUSED and record.decided_at is not None for record in records):
            return Outcome(
                Status.REFUSED, f"The program has ended at line {ending.line}. {ending.error.partition(': ')[2]}"
            )
        return failure_of(ending, self.program.code, self._last_round)

    def _tool_of(self, call: ProgramCall) -> Tool | None:
        return self.pipeline.tool_named(unwrap_call_tool(call.name, call.arguments)[0])


def for_program(execution: Execution, outcome: Outcome) -> Outcome:
    """Return an outcome with the value that a program may have, since it could pass that on to the model.

    If a middleware has rewritten the text and left the value, as to hide something, that text takes the value's place.
    """
    own = execution.rendered
    if own is not None and (outcome.value is not own.value or own.text in outcome.text):
        return outcome
    if own is None and outcome.value is not None:  # a middleware has answered by itself
        return outcome
    text = outcome.text.removesuffix(f"\n\n{execution.call.note}")
    with suppress(ValueError, RecursionError):
        if own is not None and not isinstance(own.value, str):
            return replace(outcome, value=json.loads(text))
    return replace(outcome, value=text)


def _may_be_made_again(record: CallRecord) -> bool:
    return is_failure(record.outcome) and record.resolved_by is not None


def _answer_of(call: ProgramCall, outcome: Outcome) -> Answer:
    """The value goes through JSON, so that the program sees the same now as when it is replayed."""
    if outcome.status is not Status.OK:
        return Answer(
            _digest_of(call), time.time(), error=error_of(call, outcome), is_unknown=outcome.status is Status.UNKNOWN
        )
    value = outcome.text if outcome.name in BUILT_IN_NAMES else outcome.value
    return Answer(_digest_of(call), time.time(), json.loads(as_json(value)))


def _digest_of(call: ProgramCall) -> str:
    return hashlib.sha256(json.dumps([call.name, call.arguments], sort_keys=True).encode()).hexdigest()[:16]


def _size_of(answer: Answer) -> int:
    return len(answer.error or as_json(answer.value))

"""Words what a model reads when its program has ended: the result, or the line that failed and how to fix it."""

from collections.abc import Sequence
from typing import NamedTuple

from agent_reach.catalog.json import as_text
from agent_reach.catalog.schema import shape_of
from agent_reach.programs.sandbox import MAX_MEGABYTES, SECONDS_TO_COMPUTE, ProgramCall, ProgramEnd
from agent_reach.text import compact_json, shorten
from agent_reach.types.call import Outcome, Status
from agent_reach.types.program import Answer

_MAX_ERROR_CHARACTERS = 4000  # enough for a tool's definition
_MAX_PRINTED_BEFORE_ERROR = 1000
_MAX_CHANGES = 5
_NO_VALUE = "The program has ended. Its last expression had no value."
_NOTHING_DONE = f"{_NO_VALUE} It called no tool. If it defines main, end it with await main()."
_SYNTAX_ERROR = "SyntaxError"
_ABOUT_SHAPES = ("KeyError", "IndexError", "TypeError", "AttributeError", "json.JSONDecodeError")

# By a part of the error's text. The first that matches is given.
_ADVICE = {
    "'coroutine' object": "Write await before call_tool.",
    "time limit exceeded": f"A program may compute for {SECONDS_TO_COMPUTE} seconds. Look for a loop that never ends.",
    "suspension limit": "The clock moves only with calls and sleeps. Look for a loop that never ends.",
    "MemoryError": f"A program may use {MAX_MEGABYTES} MB. Keep less data at a time.",
    "No module named 'io'": "Read CSV with csv.DictReader(text.splitlines(True)), and write it with join.",
    "'del' statement": "Use pop instead.",
    "'UTC' from 'datetime'": "Use timezone.utc.",
    "'datetime.datetime' and 'datetime.datetime'": "Only one has a time zone. Use datetime.now(timezone.utc).",
    "ModuleNotFoundError": "Do without it: there are only standard modules such as json, re, math, datetime and csv.",
    "NameError": 'A program keeps nothing from earlier ones. To call a tool, write await call_tool("name", {...}).',
    "NotImplementedError": "The sandbox runs a subset of Python. Write this more plainly.",
    _SYNTAX_ERROR: "Correct that line, and send the whole program again.",
}


class Answered(NamedTuple):
    """A program's call, and what the program got for it."""

    call: ProgramCall
    answer: Answer


def error_of(call: ProgramCall, outcome: Outcome) -> str:
    """Return the message of the error that a call without success raises in its program."""
    return shorten(f"{shorten(call.name, 100)} ended as '{outcome.status}': {outcome.text}", _MAX_ERROR_CHARACTERS)


def success_of(
    ending: ProgramEnd, failed_writes: Sequence[Answered], changed: Sequence[Outcome]
) -> tuple[Outcome, str]:
    """Return the outcome of a program that ran to its end, and a note on what its result may not say."""
    printed = ending.printed.rstrip("\n")
    result = "" if ending.value is None else as_text(ending.value) if ending.value != "" else '""'
    text = "\n".join(filter(None, [printed, result])) or (_NO_VALUE if ending.last_line else _NOTHING_DONE)
    notes = [
        f"Note: the person who approved {call.name} changed its arguments to "
        f"{shorten(compact_json(call.arguments), 500)}. Tell the user."
        for call in changed[:_MAX_CHANGES]
    ]
    if len(changed) > _MAX_CHANGES:
        notes.append(f"They changed {len(changed)} calls in all.")
    if failed_writes:
        call, answer = failed_writes[0]
        notes.append(
            f"Note: {len(failed_writes)} of the program's calls did not succeed. The first was at line {call.line}: "
            f"{shorten(answer.error, 300)}"
        )
    return Outcome(Status.OK, text, ending.value), "\n".join(notes)


def failure_of(ending: ProgramEnd, code: str, last_round: Sequence[Answered]) -> Outcome:
    """Return the outcome of a program that ended with an error. The ledger adds which side effects have happened."""
    error, lines = shorten(ending.error, _MAX_ERROR_CHARACTERS + 100), code.split("\n")
    if ending.line is not None and ending.line <= len(lines):
        where = f"Line {ending.line}: {shorten(lines[ending.line - 1].strip(), 200)}"
    else:
        where = f"After line {ending.last_line}:" if ending.last_line else ""
    is_a_tools = any(each.answer.error and each.answer.error in ending.error for each in last_round)
    advice = "" if is_a_tools else next((advice for part, advice in _ADVICE.items() if part in error), "")
    if not advice and error.startswith(_ABOUT_SHAPES):
        shapes = {each.call.name: shape_of(each.answer.value, 3) for each in last_round if not each.answer.error}
        advice = " ".join(f"{name} last gave {shorten(shape, 400)}." for name, shape in list(shapes.items())[:3])
    printed = ending.printed and f"It had printed:\n{ending.printed[-_MAX_PRINTED_BEFORE_ERROR:].rstrip()}"
    status = Status.INVALID if error.startswith(_SYNTAX_ERROR) and not last_round else Status.FAILED
    return Outcome(status, "\n".join(filter(None, ["The program failed.", where, error, advice, printed])))

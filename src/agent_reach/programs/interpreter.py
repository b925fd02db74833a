"""Runs one program in Monty. This file is a script, which `sandbox.py` starts and talks to in lines of JSON.

It is a process of its own because Monty's client hangs in a fork of a process that has used it, and so that a huge
value is measured before the application has to hold it. It imports nothing of Agent-Reach, so that it starts quickly.

| Direction | Message |
|---|---|
| In, first | `code`, `variables`, `seed`, `now` and `limits` |
| Out, whenever all of the program waits | `calls`, and the seconds to `sleep` |
| In, in reply | `answers`, one for each call, with a `value` or an `error`, and the time `at` which it came |
| Out, last | `printed`, and the `value` or else an `error` with its `line` |

Given the same answers, a program does the same again: its clock moves only with answers and sleeps, and its random
numbers come from the seed.
"""

import json
import runpy
import sys
from contextlib import suppress
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any

import pydantic_monty as monty

_PROGRAM = "<python-input-1>"  # Monty's name for the code that follows the prelude
_MAX_SUSPENSIONS = 200_000
_NOT_AWAITED = "so it did not run. Write await before it"
_ONLY_TOOLS = "a program has no files, environment or network. Use a tool"

# This script's folder is not on the path, and importing the package would be slow.
_adapt = runpy.run_path(str(Path(__file__).with_name("compatibility.py")))["adapt"]


class _Abort(Exception):
    """Ends the program with an error that it cannot catch."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class _Interpreter:
    def __init__(self, code: str, variables: dict[str, Any], seed: str, now: float, limits: dict[str, int]) -> None:
        self._prelude, self._code = _adapt(code)
        self._variables = variables
        self._seed = seed
        self._now = now
        self._limits = limits
        self._calls: dict[int, dict[str, Any]] = {}  # those not yet awaited, by Monty's id
        self._sleeps: dict[int, float] = {}
        self._call_count = 0
        self._slept = 0.0
        self._line: int | None = None  # where the program was last seen
        self._printed = ""

    def run(self) -> dict[str, Any]:
        """Return the last message."""
        try:
            value = self._run()
            if self._calls:
                raise _Abort(
                    f"call_tool was never awaited, {_NOT_AWAITED}", min(c["line"] for c in self._calls.values())
                )
            if isinstance(value, str) and value.startswith("<coroutine "):
                raise _Abort(f"the last expression was never awaited, {_NOT_AWAITED}", len(self._code.splitlines()))
            ending = {"value": self._as_data(value, "the result")}
        except _Abort as stop:
            ending = {"error": str(stop), "line": stop.line}
        except (monty.MontySyntaxError, monty.MontyRuntimeError) as error:
            lines = [frame.line for frame in error.traceback() if frame.filename == _PROGRAM]
            ending = {"error": error.display("type-msg"), "line": lines[-1] if lines else None}
        except monty.MontyCrashedError as error:
            ending = {"error": "TimeoutError: time limit exceeded" if error.timed_out else f"it crashed: {error}"}
        return ending | {"printed": self._printed, "last_line": self._line}

    def _run(self) -> Any:
        limits: monty.ResourceLimits = {
            "max_feed_duration_secs": self._limits["seconds"],
            "max_memory": self._limits["memory"],
            "max_suspensions": _MAX_SUSPENSIONS,
        }
        policy: monty.OSPolicy = {"datetime": "call_host", "sleep": "call_host", "random_start": {"seed": self._seed}}
        with monty.Monty(max_processes=1) as pool, pool.checkout(limits=limits, os_policy=policy) as session:
            session.feed_run(self._prelude)
            step = session.feed_start(self._code, inputs=self._variables, print_callback=self._print)
            while not isinstance(step, monty.MontyComplete):
                if step.position.filename == _PROGRAM:
                    self._line = self._code.encode().count(b"\n", 0, step.position.start) + 1
                step = self._answer(step)
            return step.output

    def _answer(self, step: monty.FunctionSnapshot | monty.NameLookupSnapshot | monty.FutureSnapshot) -> Any:
        if isinstance(step, monty.FutureSnapshot):
            return step.resume(self._wait(sorted(step.pending_call_ids)))
        if isinstance(step, monty.NameLookupSnapshot):
            return step.resume(value=call_tool) if step.variable_name == "call_tool" else step.resume()
        if step.is_os_function:
            return self._answer_os(step)
        if step.function_name != "call_tool":
            return step.resume({"exception": NameError(f"name {step.function_name!r} is not defined")})
        try:
            name, arguments = call_tool(*step.args, **step.kwargs)
        except TypeError:
            return step.resume({"exception": TypeError('write call_tool("name", {"parameter": value})')})
        if (number := self._call_count + 1) > self._limits["calls"]:
            raise _Abort(f"a program may make {self._limits['calls']:,} calls. Split the work", self._line)
        self._call_count, arguments = number, self._as_data(arguments, "the arguments", self._line)
        self._calls[step.call_id] = {"number": number, "line": self._line, "name": name, "arguments": arguments}
        return step.resume({"future": ...})

    def _answer_os(self, step: monty.FunctionSnapshot) -> Any:
        """A program may read the clock and sleep. Everything else that needs the operating system fails."""
        now = datetime.fromtimestamp(self._now, UTC)
        match step.function_name, step.args:
            case "time.time", _:
                return step.resume({"return_value": self._now})
            case "date.today", _:
                return step.resume({"return_value": now.date()})
            case "datetime.now", (zone,):
                return step.resume({"return_value": now.astimezone(zone) if zone else now.replace(tzinfo=None)})
            case "asyncio.sleep", (seconds, *_):
                self._sleeps[step.call_id] = seconds
                return step.resume({"future": ...})
            case "time.sleep", (seconds,):
                self._exchange([], seconds)
                return step.resume({"return_value": None})
            case "import", _:
                return step.resume_not_handled()
        return step.resume({"exception": PermissionError(_ONLY_TOOLS)})

    def _wait(self, ids: list[int]) -> dict[int, monty.ExternalSettledResult]:
        """All that the program waits for is answered at once, so that it never depends on which call ends first."""
        calls = {each: self._calls.pop(each) for each in ids if each in self._calls}
        answers = self._exchange(list(calls.values()), max(self._sleeps.pop(each, 0) for each in ids))
        results: dict[int, monty.ExternalSettledResult] = {each: {"return_value": None} for each in ids}
        for each, answer in zip(calls, answers, strict=True):
            error = answer.get("error")
            results[each] = {"exception": RuntimeError(error)} if error else {"return_value": answer["value"]}
        return results

    def _exchange(self, calls: list[dict[str, Any]], sleep: float) -> list[dict[str, Any]]:
        self._slept += sleep
        if not self._slept <= self._limits["sleep"]:
            raise _Abort(f"a program may sleep for {self._limits['sleep']} seconds in all", self._line)
        _send({"calls": calls, "sleep": sleep})
        answers: list[dict[str, Any]] = _receive()["answers"]
        self._now = max([self._now + sleep, *(answer["at"] for answer in answers)])
        return answers

    def _as_data(self, value: Any, subject: str, line: int | None = None) -> Any:
        """The size is counted as the JSON is written, since a small value can hold one list a billion times."""
        most, size, parts = self._limits["characters"], 0, []
        try:
            for part in json.JSONEncoder(ensure_ascii=False, default=_as_json_type).iterencode(value):
                parts.append(part)
                if (size := size + len(part)) > most:
                    raise _Abort(f"{subject} may have {most:,} characters. Pass on less", line)
        except (TypeError, ValueError, RecursionError) as error:
            raise _Abort(f"{subject} must be JSON data: {error}", line) from None
        return json.loads("".join(parts))

    def _print(self, _: str, text: str) -> None:
        if len(self._printed) <= (most := self._limits["printed"]):
            self._printed += text
            if len(self._printed) > most:
                self._printed = f"{self._printed[:most]}\n[Only the first {most:,} printed characters are kept.]"


def call_tool(name: object, arguments: object = None) -> tuple[str, object]:
    """Return the name and the arguments of a program's call. Raises `TypeError`."""
    if not isinstance(name, str):
        raise TypeError(name)
    return name, arguments


def _as_json_type(value: object) -> object:
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return str(value)
    if isinstance(value, monty.MontyClassProxy):
        return value.attributes
    if isinstance(value, Exception):
        return {"error": str(value)}
    raise TypeError(f"convert the {type(value).__name__} to text")


def _send(message: dict[str, Any]) -> None:
    sys.stdout.write(json.dumps(message) + "\n")
    sys.stdout.flush()


def _receive() -> Any:
    return json.loads(sys.stdin.readline() or sys.exit())  # the application has gone


if __name__ == "__main__":
    with suppress(BrokenPipeError):
        _send(_Interpreter(**_receive()).run())

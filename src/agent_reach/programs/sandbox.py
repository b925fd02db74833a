"""Starts the process that interprets a program, and sets its limits. `interpreter.py` is the other end."""

import asyncio
import json
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Self

from agent_reach.background import in_daemon_thread
from agent_reach.errors import needing_extra
from agent_reach.types.program import Answer

MAX_CALLS = 5000
MAX_CODE_CHARACTERS = 100_000
MAX_MEGABYTES = 256
MAX_PRINTED_CHARACTERS = 100_000
MAX_VALUE_CHARACTERS = 4_000_000
SECONDS_TO_COMPUTE = 10
SECONDS_TO_SLEEP = 120

_SECONDS_TO_ANSWER = 60  # Monty enforces the limit on time itself, so this is only for a process that hangs


class ProgramCall(NamedTuple):
    """A call that a program makes. Its calls are numbered from 1."""

    number: int
    line: int
    name: str
    arguments: object


class Round(NamedTuple):
    """All that a program waits for at one moment: some calls, and perhaps a `sleep` of some seconds."""

    calls: list[ProgramCall]
    sleep: float


class ProgramEnd(NamedTuple):
    """How a program ended. An `error` has a `line` if Monty knows it, and `last_line` is where it last waited."""

    printed: str
    last_line: int | None
    value: Any = None
    error: str = ""
    line: int | None = None


class SandboxLost(Exception):
    """The interpreter's process could not start, or has gone without saying how the program ended."""


class Sandbox:
    """One run of a program from its first line. Use it in a `with` block."""

    def __enter__(self) -> Self:
        command = [_python(), "-P", str(Path(__file__).with_name("interpreter.py"))]
        try:  # in a session of its own, so that Ctrl-C reaches only the application
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
            )
        except OSError as error:
            raise SandboxLost(error) from None
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        with suppress(OSError), self._process:  # closes the pipes, and waits
            pass

    async def start(self, code: str, variables: Mapping[str, Any], seed: str, now: float) -> Round | ProgramEnd:
        """Run a program until it first waits or ends. Raises `SandboxLost`."""
        limits = {
            "calls": MAX_CALLS,
            "characters": MAX_VALUE_CHARACTERS,
            "memory": MAX_MEGABYTES * 2**20,
            "printed": MAX_PRINTED_CHARACTERS,
            "seconds": SECONDS_TO_COMPUTE,
            "sleep": SECONDS_TO_SLEEP,
        }
        return await self._ask({"code": code, "variables": variables, "seed": seed, "now": now, "limits": limits})

    async def answer(self, answers: Sequence[Answer]) -> Round | ProgramEnd:
        """Give the program an answer for each call of its round, and run it until it waits again or ends."""
        return await self._ask({"answers": [answer._asdict() for answer in answers]})

    async def _ask(self, message: dict[str, Any]) -> Round | ProgramEnd:
        try:
            reply = await asyncio.wait_for(in_daemon_thread(lambda: self._exchange(message)), _SECONDS_TO_ANSWER)
        except (OSError, ValueError) as error:
            raise SandboxLost(error) from None
        return (
            Round([ProgramCall(**call) for call in reply["calls"]], reply["sleep"])
            if "calls" in reply
            else ProgramEnd(**reply)
        )

    def _exchange(self, message: dict[str, Any]) -> Any:
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin is not None
        assert stdout is not None
        stdin.write(json.dumps(message).encode() + b"\n")
        stdin.flush()
        return json.loads(stdout.readline())


def require_monty() -> None:
    """Raise `ConfigError` if Monty is not installed. A program never runs in anything else."""
    with needing_extra("code", "Running a program"):
        if find_spec("pydantic_monty") is None:
            raise ModuleNotFoundError(name="pydantic_monty")


def _python() -> str:
    """Under uWSGI, `sys.executable` is uWSGI itself."""
    if Path(sys.executable).name.lower().startswith("python"):
        return sys.executable
    return shutil.which("python3", path=Path(sys.exec_prefix, "bin")) or sys.executable

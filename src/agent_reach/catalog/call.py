"""A call that has passed the guard."""

import hashlib
import json
from asyncio import Task
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from agent_reach.catalog.context import Caller
from agent_reach.catalog.job import Job
from agent_reach.catalog.outcome import Outcome, Status
from agent_reach.catalog.tool import Tool

T = TypeVar("T")

Work = Future[Any] | Task[Any]


@dataclass(frozen=True)
class Call:
    """`arguments` are valid JSON data. `note` tells the model what the guard changed.

    `key` is its idempotency key, where that is not its own id.
    """

    tool: Tool
    arguments: dict[str, Any]
    caller: Caller
    note: str = ""
    key: str | None = None

    @cached_property
    def digest(self) -> str:
        """Equal for two calls of one tool that mean the same, with defaults spelt out or not."""
        written = json.dumps([self.tool.key, _plain(self.tool.defaults | self.arguments)], sort_keys=True)
        return hashlib.sha256(written.encode()).hexdigest()

    @property
    def job(self) -> Job | None:
        # A job may hand its context on to an ordinary tool, which is no job.
        return self.caller.context._job if self.tool.asynchronous else None

    @property
    def is_weighty(self) -> bool:
        """A person has allowed it, or someone will ask after it, so each of its records waits for the disk."""
        return self.tool.risk == "high" or self.tool.asynchronous

    def with_context(self, **changes: Any) -> "Call":
        caller = Caller(_changed(self.caller.context, changes), self.caller.owner)
        return _changed(self, {"caller": caller})

    def ended(
        self, status: Status, text: str, value: Any = None, *, id: str | None = None, result_id: str | None = None
    ) -> Outcome:
        text = f"{text}\n\n{self.note}" if self.note else text
        return Outcome(status, text, value, id, self.tool.name, self.arguments, result_id)


def _changed(frozen: T, changes: dict[str, Any]) -> T:
    """Unlike `replace`, this keeps what has been worked out, such as the digest."""
    twin = object.__new__(type(frozen))
    vars(twin).update(vars(frozen), **changes)
    return twin


def _plain(value: Any) -> Any:
    """5.0 is 5."""
    if isinstance(value, dict):
        return {key: _plain(held) for key, held in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value

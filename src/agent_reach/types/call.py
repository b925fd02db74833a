"""A call that has passed the guard, and how it ended."""

import hashlib
import json
from asyncio import Task
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from decimal import Decimal
from enum import StrEnum
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from agent_reach.text import compact_json
from agent_reach.types.context import Caller, Context, JobAttempt, JobControl, context_for_tool
from agent_reach.types.idempotency import IdempotencyKey
from agent_reach.types.references import as_written

if TYPE_CHECKING:
    from agent_reach.catalog.tool import Tool

Arguments = Mapping[str, Any] | str | None
Work = Future[Any] | Task[Any]


class Status(StrEnum):
    """How a call ended, or how it stands. Each member is equal to its name in lower case, such as `"ok"`."""

    OK = "ok"
    """The tool ran and returned."""
    INVALID = "invalid"
    """The tool is unknown, or the arguments are wrong. The text says how to fix the call."""
    REFUSED = "refused"
    """The call did not run. It was not permitted, was denied, expired or repeated, or its tool is unavailable."""
    NEEDS_APPROVAL = "needs_approval"
    """The call waits until a person approves or denies it."""
    STARTED = "started"
    """The call is a background job that has not ended yet. In the ledger, any call that is running has this status."""
    FAILED = "failed"
    """The tool ran without success, or has no code that can run."""
    TIMEOUT = "timeout"
    """The tool did not answer in time. It is safe to call it again."""
    CANCELLED = "cancelled"
    """The call was stopped before it ended."""
    UNKNOWN = "unknown"
    """A call with side effects timed out or was interrupted. It may have happened, so a person has to check."""

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Outcome:
    """The result of a call, whether or not it succeeded. As a string, it is its `text`."""

    status: Status
    """How the call ended, or that it still waits or runs."""
    text: str
    """What the model reads: the result, or what went wrong and what to do about it."""
    value: Any = None
    """What the tool returned. If the outcome is read back from the state, this is the value as JSON data."""
    id: str | None = None
    """The id of a call that needs approval, of a job, or of a call whose outcome is unknown."""
    name: str = ""
    """The tool's name."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The arguments after they were checked and converted."""
    result_id: str | None = None
    """Set if `text` is only the first page of a long result. The model passes it to `read_result` to read on."""
    raw: Any = field(default=None, repr=False, compare=False)
    """The whole result of an MCP server, images included. The state does not keep it."""
    user: str | None = field(default=None, repr=False, compare=False)
    """The user who made the call. It is set in the outcomes that `Reach.pending` and `Reach.task` return."""
    conversation: str | None = field(default=None, repr=False, compare=False)
    """The conversation of the call, which is set like `user`. For a plan's step, it is the run's id, `/` and more."""
    tenant: str | None = field(default=None, repr=False, compare=False)
    """The tenant of the user who made the call, which is set like `user`."""
    progress: str | None = field(default=None, repr=False, compare=False)
    """What a job last gave to `Context.report`. It is None until the job begins, and then empty until it reports."""
    images: tuple[str, ...] = field(default=(), repr=False, compare=False, kw_only=True)
    """The images that a successful call returned, as `data:` URLs. An agent's model sees them beside `text`."""
    stored_id: str | None = field(default=None, repr=False, compare=False, kw_only=True)
    """Set if the gateway has stored a result that `text` holds whole. The state does not keep it."""

    def __str__(self) -> str:
        return self.text


def is_failure(outcome: Outcome) -> bool:
    """Whether a model should be told of an error. A call that waits or still runs is not one."""
    return outcome.status not in (Status.OK, Status.STARTED, Status.NEEDS_APPROVAL)


class CallRejected(Exception):
    """Ends a call before it runs. The engine turns it into an `Outcome` with this status and text."""

    def __init__(self, status: Status, text: str) -> None:
        super().__init__(text)
        self.status = status
        self.text = text


@dataclass(frozen=True)
class Call:
    """A call whose tool is permitted and whose arguments are valid JSON data.

    `note` tells the model what the guard changed. `id` is set once the call is in the ledger, and `job` while it runs
    as a job. `first_try` is the id of an earlier call that this one makes again, and whose idempotency key it keeps.
    `client_key` is the key that the client sent with its request, which the tool never sees. `asked` holds the
    arguments that the caller gave, if the approver has changed them. `is_approved` is set for a call that a person has
    approved in another framework. `written` has the parameters that referred to stored results, as they were written.
    """

    tool: "Tool"
    arguments: dict[str, Any]
    caller: Caller
    note: str = ""
    id: str | None = None
    first_try: str | None = None
    job: JobControl | None = None
    client_key: IdempotencyKey | None = None
    asked: dict[str, Any] | None = None
    is_approved: bool = False
    written: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        """A hash that is equal for two calls that mean the same, whether or not they spell out the defaults."""
        return _digest_of(self.tool.key, self.tool.effective_arguments(self.arguments))

    @cached_property
    def digests(self) -> list[str]:
        """The digests that this call may be stored with. Earlier releases hashed a `Decimal` as it was written."""
        return sorted({self.digest, _digest_of(self.tool.key, self.tool.defaults | self.arguments)})

    @property
    def asked_digest(self) -> str | None:
        """The digest of the call as it was asked for, if the approver has changed it."""
        return None if self.asked is None else replace(self, arguments=self.asked).digest

    def changed_from(self, asked: dict[str, Any]) -> "Call":
        """This call as approved in place of one with the arguments `asked`. If they differ, its note says so."""
        changed = replace(self, asked=asked, note=change_note(as_written(self.arguments, self.written, asked)))
        return self if changed.asked_digest == self.digest else changed

    def tool_context(self, attempt: JobAttempt | None = None) -> Context:
        """The context that the tool receives. For a call in the ledger, it has the idempotency key."""
        key = self.first_try or self.id
        return self.caller.context if key is None else context_for_tool(self.caller.context, key, attempt)

    def outcome(self, status: Status, text: str, value: Any = None, *, result_id: str | None = None) -> Outcome:
        """An outcome of this call, with the guard's note after its text."""
        text = f"{text}\n\n{self.note}" if self.note else text
        return Outcome(status, text, value, self.id, self.tool.name, self.arguments, result_id)

    def interrupted(self) -> Outcome:
        """The outcome if this call is interrupted while its tool runs."""
        status = Status.CANCELLED if self.tool.is_repeatable else Status.UNKNOWN
        return self.outcome(status, "The call was interrupted, so it may or may not have happened.")


@dataclass(frozen=True)
class RemoteResult:
    """What a remote tool returns if the model is to read `text` and not the `value`. `raw` is the result as it came."""

    value: Any
    text: str
    raw: Any = None


class Unwrapped(NamedTuple):
    """The parts of what a tool returned. `shown` is what the model is to read."""

    value: Any
    shown: Any
    raw: Any


def change_note(arguments: Mapping[str, Any]) -> str:
    """Return what tells the model that a person approved its call with these arguments instead of its own."""
    return f"Note: the person who approved this call changed its arguments to {compact_json(arguments)}. Tell the user."


def unwrap_result(returned: Any) -> Unwrapped:
    """Take a `RemoteResult` apart. Anything else is both the value and what is shown."""
    if isinstance(returned, RemoteResult):
        return Unwrapped(returned.value, returned.text, returned.raw)
    return Unwrapped(returned, returned, None)


def _digest_of(tool_key: str, arguments: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([tool_key, _normalised(arguments)], sort_keys=True).encode()).hexdigest()


def _normalised(value: Any) -> Any:
    """The same data with each number in one form, so that 5, 5.0 and `Decimal("5.00")` hash alike."""
    if isinstance(value, Decimal):
        value = float(value) if Decimal(str(float(value))) == value else str(value)
    if isinstance(value, dict):
        return {key: _normalised(held) for key, held in value.items()}
    if isinstance(value, list):
        return list(map(_normalised, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value

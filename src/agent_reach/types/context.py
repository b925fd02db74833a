"""Who a call is made for, and in which conversation."""

import hashlib
import json
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from threading import Event
from typing import Any, NamedTuple, Protocol

from agent_reach.text import encodable
from agent_reach.types.program import ProgramPosition

# A tenant's, a user's and a conversation's id must fit together in one entry of a PostgreSQL index.
MAX_ID_CHARACTERS = 300
MAX_TENANT_BYTES = 255

_MAX_PROGRESS_CHARACTERS = 500


@dataclass
class JobControl:
    """What a running job and the pool that watches it tell each other.

    `noticed` becomes true once the tool has seen that it is `cancelled`. A return after that is no success.
    """

    progress: str = ""
    begun: bool = False
    cancelled: bool = False
    noticed: bool = False


class JobAttempt(NamedTuple):
    """One attempt at a job. `timed_out` asks this attempt alone to stop, so that the job may still be retried."""

    job: JobControl
    timed_out: Event


@dataclass(frozen=True)
class Context:
    """The caller, as your application knows them. The model never sees or sets it.

    A tool receives the context through a parameter that is annotated `Context`.
    """

    user: str | None = None
    """The user's id, of up to 300 characters. Conversations, jobs and stored results are kept apart by user."""
    scopes: Collection[str] = frozenset()
    """The user's permissions. A tool is available only to a caller who has all of the tool's `scopes`."""
    data: Mapping[str, Any] = field(default_factory=dict)
    """Anything else that your tools need.

    For a call with side effects, the entries that JSON can hold are stored in the state, so keep secrets out of them.
    Other entries stay in this process, so another one refuses to run a tool that may read them. Use `Depends` for
    secrets and connections.
    """
    tenant: str | None = field(default=None, kw_only=True)
    """The id of the customer or organisation that the user belongs to, of up to 255 bytes.

    Everything that is stored is kept apart by tenant, so two tenants may use the same ids for their users.
    """
    idempotency_key: str | None = field(default=None, compare=False, kw_only=True)
    """Set for a tool with side effects, and the same for every attempt at one call.

    Pass it on to a service that takes such a key.
    """
    _attempt: JobAttempt | None = field(default=None, compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        scopes = [self.scopes] if isinstance(self.scopes, str) else self.scopes
        object.__setattr__(self, "scopes", frozenset(scopes or ()))
        if self.data is None:
            object.__setattr__(self, "data", {})

    def report(self, progress: object) -> None:
        """Say how far an `asynchronous` tool has come, in up to 500 characters. In other tools this does nothing."""
        if self._attempt is not None:
            self._attempt.job.progress = encodable(str(progress)[:_MAX_PROGRESS_CHARACTERS].replace("\0", " "))

    @property
    def cancelled(self) -> bool:
        """True once an `asynchronous` tool should stop. Python cannot interrupt a thread, so a sync tool must check."""
        if self._attempt is None:
            return False
        job = self._attempt.job
        if job.cancelled:
            job.noticed = True
        return job.noticed or self._attempt.timed_out.is_set()


class StoredData(dict[str, Any]):
    """A context's `data` as it was read from the state. `left_out` has the keys of the entries that were not stored."""

    left_out: Collection[str] = ()


def context_for_tool(context: Context, idempotency_key: str, attempt: JobAttempt | None = None) -> Context:
    """A copy of `context` for a tool whose call is in the ledger."""
    context = copy(context)  # `replace` would call the constructor, which an application's subclass may have changed
    vars(context).update(idempotency_key=idempotency_key)
    if attempt is not None:
        vars(context).update(_attempt=attempt)
    return context


class ConversationKey(NamedTuple):
    """Identifies whose history, repeated calls and stored results these are. A part that was not given is empty."""

    user: str = ""
    conversation: str = ""
    tenant: str = ""

    @property
    def person(self) -> "ConversationKey":
        """The same user of the same tenant, outside any conversation."""
        return self._replace(conversation="")

    @property
    def owner(self) -> "ConversationKey":
        """Whose sessions this caller uses: the user's, or without a user, the conversation's or the plan's."""
        return self.person if self.user else self._replace(conversation=self.run_id or self.conversation)

    @property
    def run_id(self) -> str:
        """The run, if this is a plan's step, whose conversation is named RUN/STEP. Otherwise empty."""
        run_id, is_step, _ = self.conversation.partition("/")
        return run_id if is_step else ""


KeyMatcher = Callable[[ConversationKey], bool]


class Owners(NamedTuple):
    """Some conversations of one tenant, which may be empty. A `user` or a `conversation` of None matches all."""

    tenant: str
    user: str | None
    conversation: str | None

    @property
    def digest(self) -> str:
        """A hash by which other processes can recognise these owners, without their ids being stored."""
        return hashlib.sha256(json.dumps(self).encode()).hexdigest()

    @classmethod
    def including(cls, key: ConversationKey) -> list["Owners"]:
        """Return every `Owners` that includes this conversation. A plan's step is also included by its run's id."""
        conversations = {None, key.conversation, key.run_id or None}
        return [cls(key.tenant, user, conversation) for user in (None, key.user) for conversation in conversations]


class Deadline:
    """When an attempt times out: `seconds` after its last sign of progress, and at most `cap` seconds after its start.

    A `cap` that is less than `seconds` only means that progress extends nothing.
    """

    def __init__(self, seconds: float, cap: float = 0.0) -> None:
        self.seconds = seconds
        self._start = self._last_progress = time.monotonic()
        self._cap = max(seconds, cap)
        self._pauses = 0

    @property
    def allowed(self) -> float:
        """The seconds from the start to the deadline, as it stands now."""
        return self._cap if self._pauses else min(self._last_progress - self._start + self.seconds, self._cap)

    @property
    def at(self) -> float:
        """The deadline as it stands now, as a `time.monotonic()`."""
        return self._start + self.allowed

    @property
    def was_extended(self) -> bool:
        """Whether the attempt was given more than `seconds`."""
        return self.allowed > self.seconds

    def extend(self) -> None:
        """Start the timeout again, because the tool has shown progress."""
        self._last_progress = time.monotonic()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Apply only the cap during the block, as while a person answers a question."""
        self._pauses += 1
        try:
            yield
        finally:
            self.extend()
            self._pauses -= 1


class RemoteClient(Protocol):
    """The MCP client that a call through the gateway is made for. It may be used from any event loop."""

    def report(self, progress: float, total: float | None, message: str | None) -> None:
        """Pass on a server's progress."""

    async def ask(self, method: str, params: dict[str, Any]) -> dict[str, Any] | None:
        """Return the client's result for `elicitation/create` or `roots/list`, or None if it cannot be asked."""


@dataclass(frozen=True, slots=True)
class Caller:
    """A context and the conversation that it acts in.

    While a tool runs, `deadline` says when its attempt times out. The gateway sets `client`, and `page_tokens` to
    replace the default size of a result's page. `client_session` identifies the session of an MCP client, to which an
    approval may be limited. `position` is set for a call that a program makes. A result of more than
    `store_from_tokens` is stored even if it fits a page.
    """

    context: Context
    conversation_key: ConversationKey
    deadline: Deadline | None = None
    client: RemoteClient | None = None
    page_tokens: int | None = None
    client_session: str = field(default="", kw_only=True)
    position: ProgramPosition | None = field(default=None, kw_only=True)
    store_from_tokens: int | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, context: Context | None, conversation: str | None) -> "Caller":
        """The caller that the arguments of a public method describe."""
        if context is None:
            context = _ANONYMOUS
        elif not isinstance(context, Context):
            raise TypeError(f"context must be a Context, not {type(context).__name__}.")
        return cls(context, ConversationKey(_checked_id(context.user), _checked_id(conversation), tenant_of(context)))

    @property
    def user(self) -> str:
        """The user's id, or empty."""
        return self.conversation_key.user

    @property
    def conversation(self) -> str:
        """The conversation's id, or empty."""
        return self.conversation_key.conversation

    @property
    def tenant(self) -> str:
        """The tenant's id, or empty."""
        return self.conversation_key.tenant


def tenant_of(context: Context) -> str:
    """Return a context's tenant as it is stored, which is empty if it has none. Raises `ValueError`."""
    if context.tenant is None:
        return ""
    if len((text := encodable(str(context.tenant))).encode()) > MAX_TENANT_BYTES:
        raise ValueError(f"The id of a tenant may have {MAX_TENANT_BYTES} bytes.")
    return text


def _checked_id(value: object) -> str:
    if len(text := "" if value is None else str(value)) > MAX_ID_CHARACTERS:
        raise ValueError(f"The id of a user or a conversation may have {MAX_ID_CHARACTERS} characters.")
    return encodable(text)


_ANONYMOUS = Context()


def context_json(context: Context) -> str:
    """The context as JSON, without the entries of `data` that JSON cannot hold."""
    data = {key: value for key, value in context.data.items() if _is_json({key: value})}
    tenant = {} if context.tenant is None else {"tenant": context.tenant}
    return json.dumps({"user": context.user, "scopes": sorted(context.scopes), "data": data, **tenant}, default=str)


def stored_context(context: Context) -> str:
    """The context as the state keeps it: its `context_json`, and the keys of the entries that this leaves out."""
    text, left_out = context_json(context), left_out_of(context)
    return json.dumps(json.loads(text) | {"left_out": left_out}) if left_out else text


def restored_context(stored: str) -> Context:
    """The context that `stored_context` wrote."""
    fields = json.loads(stored)
    if left_out := fields.pop("left_out", None):
        fields["data"] = data = StoredData(fields["data"])
        data.left_out = left_out
    return Context(**fields)


def left_out_of(context: Context) -> list[str]:
    """The keys of the entries of `data` that JSON cannot hold, with those that were left out when it was stored."""
    earlier = context.data.left_out if isinstance(context.data, StoredData) else ()
    return sorted({*earlier, *(str(key) for key, value in context.data.items() if not _is_json({key: value}))})


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError, RecursionError):
        return False
    return True

"""Who a request is made for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from threading import Event
from typing import Any, NamedTuple

from agent_reach.catalog.encoding import encodable
from agent_reach.catalog.job import Job

MAX_ID_CHARACTERS = 300  # two of them must fit in an entry of PostgreSQL's indexes

_PROGRESS_CHARACTERS = 500


@dataclass(frozen=True)
class Context:
    """The caller, as your application knows them. The model never sees or sets it.

    A tool receives it through a parameter annotated `Context`. For a tool with side effects it then has an
    `idempotency_key`, the same for every attempt at one call, to pass on to a service that takes one.
    """

    user: str | None = None
    scopes: Collection[str] = frozenset()
    data: Mapping[str, Any] = field(default_factory=dict)
    idempotency_key: str | None = field(default=None, compare=False, kw_only=True)
    _job: Job | None = field(default=None, compare=False, repr=False, kw_only=True)
    _given_up: Event | None = field(default=None, compare=False, repr=False, kw_only=True)
    _deadline: float = field(default=0.0, compare=False, repr=False, kw_only=True)  # of a foreign tool's attempt

    def __post_init__(self) -> None:
        scopes = [self.scopes] if isinstance(self.scopes, str) else self.scopes
        object.__setattr__(self, "scopes", frozenset(scopes or ()))
        if self.data is None:
            object.__setattr__(self, "data", {})

    def report(self, progress: object) -> None:
        """Say how far an `asynchronous` tool has come. In any other tool this does nothing."""
        if self._job is not None:
            self._job.progress = encodable(str(progress)[:_PROGRESS_CHARACTERS].replace("\0", " "))

    @property
    def cancelled(self) -> bool:
        """True once an `asynchronous` tool should stop. A thread cannot be interrupted, so a sync one has to look."""
        if self._job is None or not self._job.cancelled:
            return self._given_up is not None and self._given_up.is_set()
        self._job.noticed = True
        return True


class Owner(NamedTuple):
    """Whose history, repeats and stored results these are. An empty part means that none was given."""

    user: str = ""
    conversation: str = ""

    @property
    def run_id(self) -> str:
        """A plan's step acts in the conversation RUN/STEP. Empty if this one is not of that form."""
        run_id, is_step, _ = self.conversation.partition("/")
        return run_id if is_step else ""


@dataclass(frozen=True, slots=True)
class Caller:
    """A context and the conversation that it acts in."""

    context: Context
    owner: Owner

    @classmethod
    def of(cls, context: Context | None, conversation: str | None) -> "Caller":
        if context is None:
            context = _NOBODY
        elif not isinstance(context, Context):
            raise TypeError(f"context must be a Context, not {type(context).__name__}.")
        return cls(context, Owner(_as_key(context.user), _as_key(conversation)))


def _as_key(value: object) -> str:
    if len(key := "" if value is None else str(value)) > MAX_ID_CHARACTERS:
        raise ValueError(f"The id of a user or a conversation may have {MAX_ID_CHARACTERS} characters.")
    return encodable(key)


_NOBODY = Context()

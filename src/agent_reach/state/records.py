"""The plain values that are read from the state: recorded calls, and the examples that routing has learned."""

import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from agent_reach.state.program_texts import HOW_TO_GO_ON, describe_effects, describe_pause
from agent_reach.types.approval import Affinity
from agent_reach.types.call import Outcome, Status, change_note
from agent_reach.types.context import Caller, ConversationKey, restored_context
from agent_reach.types.program import ProgramPosition
from agent_reach.types.references import as_written, restored_arguments

CANCELLED_BEFORE_RUNNING = "The call was cancelled before it ran."
NOT_RECORDED = "It did not run: it could not be recorded."
DENIED = "A person denied this call, so it did not run."
DECLINED_BY_CLIENT = "The MCP client declined this call, so it did not run."
ERASED = "The details of this call have been erased."

# The columns that become fields of a `CallRecord` without conversion.
_PLAIN_COLUMNS = (
    *("id", "tool", "fingerprint", "digest", "created_at", "expires_at", "decided_by", "result_id"),
    *("decided_at", "resolved_at", "ended_at", "late"),
    *("repeatable", "is_job", "cancel_asked", "progress", "resolved_by", "erased"),
)

ExampleSource = Literal["taught", "miss", "call"]


class Claim(NamedTuple):
    """The id of a claimed call, and whether this process won the claim and so must run it."""

    call_id: str
    is_ours: bool


class StoredProgram(NamedTuple):
    """What the ledger knows of a program beside its row's usual columns.

    `tools` are the tools that its code names, which a process needs to go on with it. `pause_id` is the id by which its
    last pause is decided. `calls` are those of its calls that are in the ledger. They are not read while it runs, or
    once its text says how it ended. `earlier` names the conversations whose side effects it must not repeat.
    """

    id: str
    code: str
    variables: dict[str, Any]
    tools: list[str]
    pause_id: str
    calls: Sequence["CallRecord"] = ()
    earlier: Sequence[str] = ()

    @property
    def undecided(self) -> list["CallRecord"]:
        """The calls that nobody has approved or denied yet."""
        return [call for call in self.calls if call.status is Status.NEEDS_APPROVAL and call.decided_at is None]

    @property
    def in_doubt(self) -> list["CallRecord"]:
        """The calls whose outcome is unknown."""
        return [call for call in self.calls if call.status is Status.UNKNOWN]


@dataclass(frozen=True)
class CallRecord:
    """A call as the ledger has recorded it.

    `status` is `needs_approval` while the call waits, `started` while it runs, and then how it ended. If the approver
    changed the `arguments`, the caller's own are in `asked_arguments`. `written` is that of the `Call`.

    The record of a program has a `program`. While it is paused, it looks like what is to be decided: it has the id of
    the pause, and the `tool` and `arguments` of its one waiting call, or else all of them in `arguments["calls"]`.
    """

    id: str
    tool: str
    fingerprint: str
    digest: str
    arguments: dict[str, Any]
    caller: Caller
    status: Status
    created_at: float
    expires_at: float | None
    decided_by: str | None
    decided_at: float | None
    resolved_by: str | None
    resolved_at: float | None
    ended_at: float | None
    late: bool
    repeatable: bool
    is_job: bool
    cancel_asked: bool
    progress: str | None
    text: str
    value: Any
    result_id: str | None
    asked_arguments: dict[str, Any] | None
    erased: bool
    affinity: Affinity | None = None
    images: tuple[str, ...] = ()
    program: StoredProgram | None = None
    written: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_row(cls, row: Mapping[Any, Any]) -> "CallRecord":
        """Build a record from a row of the table of calls."""
        arguments, written = restored_arguments(row["arguments"])
        caller, program = caller_from_row(row), None
        if row["program"] == row["id"]:
            stored: dict[str, Any] = {"code": "", "variables": {}, "tools": []} | arguments  # none, if erased
            program = StoredProgram(row["id"], **stored, pause_id=f"{row['id']}-{row['position']}")
            arguments = {"code": program.code}
        elif row["program"]:
            caller = replace(caller, position=ProgramPosition(row["program"], row["position"]))
        return cls(
            **{key: row[key] for key in _PLAIN_COLUMNS},
            program=program,
            arguments=arguments,
            written=written,
            asked_arguments=restored_arguments(row["asked_arguments"])[0] if row["asked_arguments"] else None,
            caller=caller,
            affinity=Affinity(row["holder"], row["session"]) if row["holder"] else None,
            status=Status(row["status"]),
            text=row["text"] or "",
            value=json.loads(row["value"] or "null"),
        )

    @property
    def program_id(self) -> str | None:
        """The id of the program that this is, or that made this call."""
        return self.program.id if self.program else self.caller.position.program if self.caller.position else None

    @property
    def is_part_of_a_pause(self) -> bool:
        """Whether a decision on this concerns a program: it is one, or a call that one has made and nobody decided."""
        is_undecided = self.status is Status.NEEDS_APPROVAL and self.decided_at is None
        return self.program is not None or (self.caller.position is not None and is_undecided)

    @property
    def needs_its_calls(self) -> bool:
        """Whether this is a program that cannot be shown without its calls."""
        return self.program is not None and self.status not in (Status.OK, Status.STARTED) and not self.erased

    def with_calls(self, calls: Sequence["CallRecord"]) -> "CallRecord":
        """Return this program's record with its calls, and with a text that says what they have done."""
        assert self.program is not None
        program = self.program._replace(calls=calls)
        lines = [self.text, describe_effects([call.outcome_as_written for call in calls if not call.never_ran])]
        record = replace(self, program=program)
        if self.status is Status.NEEDS_APPROVAL:
            waiting = [call.outcome for call in program.undecided]
            as_asked = [call.outcome_as_written for call in program.undecided]
            lines.insert(0, describe_pause(as_asked, program.pause_id))
            record = replace(record, id=program.pause_id, arguments=_listed(waiting), written=_listed(as_asked))
            if len(waiting) == 1:
                only = program.undecided[0]
                record = replace(record, tool=only.tool, arguments=only.arguments, written=only.written)
        elif record.is_stalled:
            lines.append(HOW_TO_GO_ON)
        return replace(record, text="\n".join(filter(None, lines)))

    def as_pending(self) -> "CallRecord | None":
        """Return the record as a person is asked about it, or None for a program that needs nothing of them."""
        if self.program is None or self.status is Status.NEEDS_APPROVAL:
            return self
        is_listed = self.is_stalled and self.program.calls
        return replace(self, status=Status.NEEDS_APPROVAL, expires_at=None) if is_listed else None

    def belongs_to(self, key: ConversationKey) -> bool:
        """Whether this is that caller's call.

        A user who names no conversation owns the calls of all their conversations. Callers with no user differ only in
        their conversation.
        """
        own = self.caller.conversation_key
        return key == own or (bool(key.user) and key == own.person)

    @property
    def arguments_as_written(self) -> dict[str, Any]:
        """The arguments for the model to read, with its references in place of their values."""
        return as_written(self.arguments, self.written, self.asked_arguments)

    @property
    def outcome_as_written(self) -> Outcome:
        """The outcome with `arguments_as_written`, for a report to the model."""
        return replace(self.outcome, arguments=self.arguments_as_written)

    @property
    def is_undecided(self) -> bool:
        """Whether there is nothing to tell the caller yet: the call has not ended, and is not a started job."""
        return (
            self.status is Status.NEEDS_APPROVAL
            or self.can_go_on
            or (self.status is Status.STARTED and not self.is_job)
        )

    @property
    def was_interrupted(self) -> bool:
        """Whether the call was cancelled though nobody asked for that, and can safely run again."""
        return self.status is Status.CANCELLED and self.repeatable and not self.cancel_asked

    @property
    def can_go_on(self) -> bool:
        """Whether this is a program that has not ended, does not run, and waits for no approval."""
        return self.program is not None and not self.erased and (self.was_interrupted or self.status is Status.UNKNOWN)

    @property
    def is_stalled(self) -> bool:
        """Whether this is a program that waits for nothing but a process to go on with it."""
        return self.can_go_on and not (self.status is Status.UNKNOWN and self.program and self.program.in_doubt)

    @property
    def can_be_approved(self) -> bool:
        """Whether the call waits for approval, or was interrupted after it had been approved."""
        return self.status is Status.NEEDS_APPROVAL or (self.was_interrupted and self.expires_at is not None)

    @property
    def left_nothing(self) -> bool:
        """Whether the call has ended with nothing to protect: it never ran, or was interrupted and is safe to repeat.

        A call that waited for approval leaves a decision, even if it never ran.
        """
        return self.program is None and self.expires_at is None and (self.never_ran or self.was_interrupted)

    @property
    def was_denied(self) -> bool:
        """Whether a person denied the call, or an MCP client declined it."""
        return self.status is Status.REFUSED and self.text.startswith((DENIED, DECLINED_BY_CLIENT))

    @property
    def waits_for_a_check(self) -> bool:
        """Whether the call waits for `resolve`: its outcome is unknown, or its caller was told so and it came late."""
        is_unseen = (
            self.status is Status.OK and self.late and self.resolved_by is None and bool(self.caller.conversation)
        )
        return self.program is None and (self.status is Status.UNKNOWN or is_unseen)

    @property
    def never_ran(self) -> bool:
        """Whether the call has ended without its tool having begun."""
        return self.status is Status.REFUSED or (
            self.status is Status.CANCELLED and self.text.startswith(CANCELLED_BEFORE_RUNNING)
        )

    @property
    def outcome(self) -> Outcome:
        """The call's current outcome. For a job that has not ended, the text gives its progress."""
        name = self.tool.partition("@")[0]
        text = task_text(name, self.id, self.progress) if self.is_job and self.status is Status.STARTED else self.text
        if self.asked_arguments is not None and (note := change_note(self.arguments_as_written)) not in text:
            text = f"{text}\n\n{note}"
        outcome = Outcome(
            self.status, text, self.value, self._id_to_decide, name, self.arguments, self.result_id, images=self.images
        )
        user, conversation, tenant = (part or None for part in self.caller.conversation_key)
        return replace(outcome, user=user, conversation=conversation, tenant=tenant, progress=self.progress)

    @property
    def _id_to_decide(self) -> str:
        """A program may have been looked up by the id of an earlier pause."""
        if self.program and self.status is Status.NEEDS_APPROVAL and self.expires_at is not None:
            return self.program.pause_id
        if self.program and self.status is Status.UNKNOWN and self.program.in_doubt:
            return self.program.in_doubt[-1].id
        return self.id


@dataclass(frozen=True)
class Example:
    """A request and the tool that serves it, from which routing learns. `Reach.learned` returns these."""

    query: str
    """The request, with each run of whitespace replaced by one space."""
    tool: str
    """The name of the tool that serves the request."""
    user: str | None
    """The user whose example this is, or None if it has no user."""
    source: ExampleSource
    """How the example was learned.

    `taught` comes from `Reach.learn`. `miss` comes from a successful call to a tool that routing had not shown at
    first. `call` comes from any other successful call, with the setting `learning="all"`.
    """
    learned_at: float = field(default_factory=time.time, compare=False)
    """When the example was learned, in seconds since the Unix epoch. Comparisons ignore it."""
    tenant: str | None = None
    """The tenant whose example this is, or None if it has no tenant."""

    @property
    def is_from_owner(self) -> bool:
        """Whether the example was taught with no user, and so applies to its whole tenant, or else to everyone."""
        return self.source == "taught" and self.user is None


class UserApproval(NamedTuple):
    """A tool that one user may call without asking. One for a session has an `expires_at`, and one for always none."""

    tool: str
    owner: ConversationKey
    decided_by: str | None
    expires_at: float | None


class TenantApproval(NamedTuple):
    """A tool that every user of a tenant may call without asking. The tenant is empty for those who have none."""

    tool: str
    tenant: str
    decided_by: str | None


def task_text(name: str, task_id: str, progress: str | None) -> str:
    """Return what the model reads about a job that has not ended. `progress` is None until the job begins."""
    state = "is waiting for its turn" if progress is None else "is running"
    so_far = f" Progress: {progress}\n" if progress else " "
    return (
        f"{name} {state} in the background.{so_far}It is not done: tell the user, and do not start it again. "
        f'Later, call get_task(task_id="{task_id}").'
    )


def _listed(calls: Sequence[Outcome]) -> dict[str, Any]:
    return {"calls": [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in calls]}


def caller_from_row(row: Mapping[Any, Any]) -> Caller:
    """Return the caller that a row of the table of calls or runs names."""
    key = ConversationKey(row["user_id"], row["conversation"], row["tenant"])
    return Caller(restored_context(row["context"]), key)

"""A call as the state remembers it."""

import json
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agent_reach.catalog.call import Call
from agent_reach.catalog.context import Caller, Context, Owner
from agent_reach.catalog.encoding import as_json
from agent_reach.catalog.outcome import Outcome, Status

_AS_STORED = (
    *("id", "tool", "fingerprint", "digest", "created_at", "expires_at", "decided_by", "result_id"),
    *("repeatable", "is_job", "cancel_asked", "progress", "resolved_by"),
)


@dataclass(frozen=True)
class Record:
    """`status` is `needs_approval` while the call waits, `started` while it runs, and then how it ended."""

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
    resolved_by: str | None
    repeatable: bool
    is_job: bool
    cancel_asked: bool
    progress: str | None
    text: str
    value: Any
    result_id: str | None

    @classmethod
    def from_row(cls, row: Mapping[Any, Any]) -> "Record":
        return cls(
            **{key: row[key] for key in _AS_STORED},
            arguments=json.loads(row["arguments"]),
            caller=caller_in(row),
            status=Status(row["status"]),
            text=row["text"] or "",
            value=json.loads(row["value"] or "null"),
        )

    @property
    def is_undecided(self) -> bool:
        """Whoever made the call has nothing to hear yet: neither its ending, nor that it runs as a job."""
        return self.status is Status.NEEDS_APPROVAL or (self.status is Status.STARTED and not self.is_job)

    @property
    def was_cut_short(self) -> bool:
        """It was interrupted by no person's wish, and can safely be taken up again."""
        return self.status is Status.CANCELLED and self.repeatable and not self.cancel_asked

    @property
    def can_be_approved(self) -> bool:
        return self.status is Status.NEEDS_APPROVAL or (self.was_cut_short and self.expires_at is not None)

    @property
    def outcome(self) -> Outcome:
        name = self.tool.partition("@")[0]
        text = task_text(name, self.id, self.progress) if self.is_job and self.status is Status.STARTED else self.text
        return Outcome(self.status, text, self.value, self.id, name, self.arguments, self.result_id)


def task_text(name: str, task_id: str, progress: str | None) -> str:
    """What the model reads of a job that has not ended. `progress` is None while it waits for its turn."""
    state = "is waiting for its turn" if progress is None else "is running"
    so_far = f" Progress: {progress}\n" if progress else " "
    return (
        f"{name} {state} in the background.{so_far}It is not done: tell the user, and do not start it again. "
        f'Later, call get_task(task_id="{task_id}").'
    )


def caller_in(row: Mapping[Any, Any]) -> Caller:
    return Caller(Context(**json.loads(row["context"])), Owner(row["user_id"], row["conversation"]))


def new_row(call: Call) -> dict[str, Any]:
    """Who calls what, under a new id."""
    owner, tool = call.caller.owner, call.tool
    who = {"user_id": owner.user, "conversation": owner.conversation, "context": written_context(call.caller.context)}
    what = {"tool": tool.key, "fingerprint": tool.fingerprint, "digest": call.digest}
    return {
        "id": f"c_{secrets.token_hex(8)}",
        "arguments": json.dumps(call.arguments),
        "created_at": time.time(),
        **who,
        **what,
    }


def running(call: Call, claim: str) -> dict[str, Any]:
    """The columns of a claimed call. A job first waits for its turn, and until then nothing has happened."""
    is_job = call.tool.asynchronous
    job = {"is_job": is_job, "repeatable": is_job or call.tool.idempotent, "cancel_asked": False, "progress": None}
    return {"status": Status.STARTED, "runner": claim, "text": "It is running.", "ended_at": None, **job}


def ending(outcome: Outcome) -> dict[str, Any]:
    result = {"text": outcome.text, "value": as_json(outcome.value), "result_id": outcome.result_id}
    return {"status": outcome.status, "ended_at": time.time(), **result}


def written_context(context: Context) -> str:
    """The context as JSON, without the entries of `data` that JSON cannot hold."""
    data = {key: value for key, value in context.data.items() if _is_json({key: value})}
    return json.dumps({"user": context.user, "scopes": sorted(context.scopes), "data": data}, default=str)


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except (TypeError, ValueError, RecursionError):
        return False
    return True

"""A call as the state remembers it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agent_reach.catalog.context import Caller, Context, Owner
from agent_reach.catalog.outcome import Outcome, Status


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
    text: str
    value: Any
    result_id: str | None

    @classmethod
    def from_row(cls, row: Mapping[Any, Any]) -> "Record":
        return cls(
            **{
                key: row[key]
                for key in ("id", "tool", "fingerprint", "digest", "created_at", "expires_at", "decided_by")
            },
            arguments=json.loads(row["arguments"]),
            caller=Caller(Context(**json.loads(row["context"])), Owner(row["user_id"], row["conversation"])),
            status=Status(row["status"]),
            text=row["text"] or "",
            value=json.loads(row["value"] or "null"),
            result_id=row["result_id"],
        )

    @property
    def outcome(self) -> Outcome:
        name = self.tool.partition("@")[0]
        return Outcome(self.status, self.text, self.value, self.id, name, self.arguments, self.result_id)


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

"""Routes, outcomes and replies as plain data, the same on the command line and over HTTP."""

import json
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Any

from agent_reach.catalog.encoding import as_json, encodable
from agent_reach.catalog.outcome import Outcome
from agent_reach.routing.route import Route, selection_of
from agent_reach.state.records import Record

if TYPE_CHECKING:
    from agent_reach.agent.reply import Reply


def written(value: Any, indent: int | None = None) -> str:
    """JSON that any parser takes, so with NaN and Infinity as text."""
    return encodable(json.dumps(json.loads(as_json(value), parse_constant=str), ensure_ascii=False, indent=indent))


def route_data(route: Route) -> dict[str, Any]:
    return {
        "tools": [tool.name for tool in route.tools],
        "reasons": {tool.name: str(selection_of(route).reason_for(tool)) for tool in route.tools},
        "confidence": round(route.confidence, 4),
        "shrunk": route.shrunk,
        "candidates": [{"name": match.name, "confidence": round(match.confidence, 4)} for match in route.candidates],
        "tokens": route.tokens,
        "tokens_saved": route.tokens_saved,
        "schemas": route.schemas(),
    }


def outcome_data(outcome: Outcome) -> dict[str, Any]:
    data = {key: getattr(outcome, key) for key in ("name", "arguments", "status", "text", "value", "id", "result_id")}
    if isinstance(outcome.value, Route):
        return data | {"value": route_data(outcome.value)}
    return data | {"value": outcome_data(outcome.value)} if isinstance(outcome.value, Outcome) else data


def record_data(record: Record) -> dict[str, Any]:
    owner = record.caller.owner
    return outcome_data(record.outcome) | {
        "user": owner.user or None,
        "conversation": owner.conversation or None,
        "created_at": moment(record.created_at),
        "expires_at": moment(record.expires_at),
        "decided_by": record.decided_by,
        "resolved_by": record.resolved_by,
        "progress": record.progress,
    }


def reply_data(reply: "Reply") -> dict[str, Any]:
    calls, pending = list(map(outcome_data, reply.calls)), list(map(outcome_data, reply.pending))
    return {
        "text": reply.text,
        "calls": calls,
        "pending": pending,
        "stopped": reply.stopped,
        "usage": asdict(reply.usage),
    }


def moment(seconds: float | None) -> str | None:
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds") if seconds else None

"""Messages in the shape of OpenAI's Chat Completions, and back."""

import json
import secrets
from collections.abc import Collection
from typing import Any

from agent_reach.catalog.encoding import encodable
from agent_reach.catalog.wire import wire_name
from agent_reach.models.messages import Message, ToolCall


def to_chat(message: Message) -> dict[str, Any]:
    written: dict[str, Any] = {"role": message.role, "content": encodable(message.text)}
    if message.calls:
        written |= {"content": written["content"] or None, "tool_calls": list(map(_call_to_chat, message.calls))}
    if message.answers:
        written["tool_call_id"] = message.answers
    return written


def from_chat(written: dict[str, Any], taken_ids: Collection[str], finish_reason: object = None) -> Message:
    """Servers leave ids out and repeat them, so each call gets one that pairs it with its result alone."""
    calls: dict[str, ToolCall] = {}
    cut_off = finish_reason in ("length", "content_filter")
    for call in written.get("tool_calls") or ():
        call_id, function = str(call.get("id") or ""), call.get("function") or {}
        if not call_id or call_id in calls or call_id in taken_ids:
            call_id = f"call_{secrets.token_hex(12)}"
        arguments = function.get("arguments")
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        if cut_off and call is written["tool_calls"][-1] and text.strip() in ("", "null", "{}"):
            text = "{"  # its arguments never began, which is not the same as having none
        calls[call_id] = ToolCall(call_id, str(function.get("name") or ""), text)
    content = written.get("content") or written.get("refusal") or ""
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
    return Message("assistant", text, tuple(calls.values()), cut_off=cut_off)


def _call_to_chat(call: ToolCall) -> dict[str, Any]:
    function = {"name": wire_name(call.name), "arguments": _replayable(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


def _replayable(arguments: str) -> str:
    """Some servers parse earlier calls, and refuse the whole request if one is not a JSON object."""
    try:
        return encodable(arguments) if isinstance(json.loads(arguments), dict) else "{}"
    except (ValueError, RecursionError):
        return "{}"

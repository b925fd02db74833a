"""Messages in the shape of OpenAI's Chat Completions, and back."""

from collections.abc import Collection, Iterable
from typing import Any

from agent_reach.catalog.encoding import encodable
from agent_reach.catalog.portable import wire_name
from agent_reach.models.messages import Message, ToolCall, flawed, with_own_ids

# DeepSeek, vLLM, OpenRouter and Gemini each keep a model's reasoning in one of these, and want it back.
REPLAYED = ("reasoning_content", "reasoning", "reasoning_details", "extra_content")
_RAN_OUT = ("length", "insufficient_system_resource", "abort", "error")


def to_chat(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Two user messages in a row become one, since many chat templates insist that the roles alternate."""
    written: list[dict[str, Any]] = []
    for message in messages:
        if message.role == "user" and written and written[-1]["role"] == "user":
            written[-1]["content"] = f"{written[-1]['content']}\n\n{encodable(message.text)}".strip()
        elif not message.tools or message.text:
            written.append(_to_chat(message))
    return written


def from_chat(written: dict[str, Any], taken_ids: Collection[str], finish_reason: object = None) -> Message:
    sent = written.get("tool_calls") or ()
    functions = [(call.get("id"), call.get("function") or {}) for call in sent]
    read = [ToolCall.of(call_id, function.get("name"), function.get("arguments")) for call_id, function in functions]
    ran_out, withdrawn = finish_reason in _RAN_OUT, finish_reason == "content_filter"
    calls = with_own_ids(flawed(read, ran_out=ran_out, withdrawn=withdrawn), taken_ids)
    native = _replayed(written)
    if of_calls := {call.id: fields for call, each in zip(calls, sent, strict=True) if (fields := _replayed(each))}:
        native["calls"] = of_calls
    text = text_of(written.get("content") or written.get("refusal"))
    return Message("assistant", text, calls, cut_off=ran_out or withdrawn, native=native)


def text_of(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content or ())


def _to_chat(message: Message) -> dict[str, Any]:
    written: dict[str, Any] = {"role": message.role, "content": encodable(message.text)} | _replayed(message.native)
    if message.calls:
        calls = [_call_to_chat(call) | message.native.get("calls", {}).get(call.id, {}) for call in message.calls]
        written |= {"content": written["content"] or None, "tool_calls": calls}
    if message.answers:
        written["tool_call_id"] = message.answers
    return written


def _call_to_chat(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": wire_name(call.name), "arguments": call.replayable}}


def _replayed(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: fields[key] for key in REPLAYED if fields.get(key) is not None}

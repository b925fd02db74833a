"""Messages in the shape of Anthropic's API.

A thinking block is bound to all that stood before it, and is refused once any of that differs. So each answer keeps a
digest of the request that it was made for, and its thinking is replayed only while the digest still holds.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from agent_reach.catalog.encoding import encodable
from agent_reach.catalog.portable import wire_name
from agent_reach.models.api import legal_id
from agent_reach.models.messages import Message, ToolCall

Json = dict[str, Any]

_THINKING = ("thinking", "redacted_thinking")


class Transcript:
    """The `messages` of a request with this system prompt and these tools, not counting the deferred ones."""

    def __init__(self, system: object, tools: Sequence[Json]) -> None:
        self.messages: list[Json] = []
        self._digest = hashlib.sha256(json.dumps([system, tools]).encode())

    @classmethod
    def digest_of(cls, request: Json) -> str:
        transcript = cls(request.get("system"), [t for t in request.get("tools", ()) if not t.get("defer_loading")])
        for message in request["messages"]:
            transcript._append(message["role"], message["content"])
        return transcript._digest.hexdigest()

    def add(self, message: Message) -> None:
        if message.role == "tool":
            result = _result(message.answers or "", _text(message.text)) | (
                {"is_error": True} if message.failed else {}
            )
            self._append("user", [result])
        elif message.role == "assistant":
            self._append("assistant", self._said(message) or _text(""))
        elif message.text or not message.tools:
            self._append("user", _text(message.text))
        if message.tools:
            self._load(message)

    def _said(self, answer: Message) -> list[Json]:
        if "blocks" not in answer.native:
            return (_text(answer.text) if answer.text.strip() else []) + list(map(tool_use, answer.calls))
        is_bound = answer.native["after"] == self._digest.hexdigest()
        blocks = [block for block in answer.native["blocks"] if is_bound or block["type"] not in _THINKING]
        return blocks + _text("") if blocks and blocks[-1]["type"] in _THINKING else blocks

    def _load(self, note: Message) -> None:
        """A deferred tool is loaded by a reference in a tool's result, where nothing else may stand."""
        search = ToolCall(f"load_{len(self.messages)}", "find_tools", '{"query": "tools for this request"}')
        references = [{"type": "tool_reference", "tool_name": tool["function"]["name"]} for tool in note.tools]
        self._append("assistant", [tool_use(search)])
        self._append("user", [_result(search.id, references)])

    def _append(self, role: str, blocks: list[Json]) -> None:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        self.messages[-1]["content"] += blocks
        for block in blocks:
            self._digest.update(json.dumps([role, block]).encode())


def tool_use(call: ToolCall) -> Json:
    arguments = json.loads(call.replayable)
    return {"type": "tool_use", "id": legal_id(call.id), "name": wire_name(call.name), "input": arguments}


def _result(call_id: str, content: list[Json]) -> Json:
    return {"type": "tool_result", "tool_use_id": legal_id(call_id), "content": content}


def _text(text: str) -> list[Json]:
    """A blank block is refused."""
    return [{"type": "text", "text": encodable(text) if text.strip() else "(empty)"}]

"""Speaks Anthropic's Messages API."""

import json
from collections.abc import AsyncIterator, Sequence
from typing import Any

import anthropic

from agent_reach.catalog.encoding import encodable
from agent_reach.catalog.schema import Schema
from agent_reach.catalog.wire import for_anthropic
from agent_reach.models.anthropic_format import Transcript, tool_use
from agent_reach.models.api import Api, Json
from agent_reach.models.endpoint import Endpoint
from agent_reach.models.failures import refusal
from agent_reach.models.messages import Message, OnText, ToolCall, flawed, with_own_ids
from agent_reach.models.usage import Usage, count_at

_PAUSES = 5
_CACHED = {"cache_control": {"type": "ephemeral"}}
_RAN_OUT = (None, "max_tokens", "model_context_window_exceeded", "pause_turn")
_WITHDRAWN = ("refusal", "schema_enforcement_failed")
_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")


class AnthropicMessages(Api):
    sdk = anthropic

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        timeout = anthropic.Timeout(600, connect=10)  # with its default, the SDK will only stream a long answer
        self.client = anthropic.AsyncAnthropic(base_url=endpoint.url, api_key=endpoint.checked_key(), timeout=timeout)
        self.resource = self.client.messages

    def write(self, messages: Sequence[Message], tools: Sequence[Json], schema: Schema | None) -> Json:
        """The cache is marked after the system prompt, for other conversations, and at the end, for this one."""
        limit = self.endpoint.config.max_answer_tokens or self.endpoint.answer_tokens  # the API has no default
        request: Json = {"model": self.endpoint.model, "max_tokens": limit} | (_CACHED if tools else {})
        if system := "\n\n".join(message.text for message in messages if message.role == "system"):
            request["system"] = [{"type": "text", "text": encodable(system)} | (_CACHED if tools else {})]
        listed = list(map(for_anthropic, tools))
        found = [self.function_of(tool) for message in messages for tool in message.tools]
        deferred = [for_anthropic(function) | {"defer_loading": True} for function in found]
        transcript = Transcript(request.get("system"), listed)
        for message in messages:
            if message.role != "system":
                transcript.add(message)
        if listed:
            request["tools"] = listed + deferred
        if schema:
            request["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        return request | {"messages": transcript.messages}

    async def send(self, request: Json, on_text: OnText | None) -> Any:
        """A turn that the server has paused is sent back, and goes on."""
        body = await super().send(request, on_text)
        for _ in range(_PAUSES):
            if not isinstance(body, dict) or body.get("stop_reason") != "pause_turn":
                break
            so_far = [*request["messages"], {"role": "assistant", "content": body["content"]}]
            more = await super().send(request | {"messages": so_far}, on_text)
            usage = {key: count_at(body, "usage", key) + count_at(more, "usage", key) for key in _COUNTS}
            body = more | {"content": body["content"] + more["content"], "usage": usage}
        return body

    async def collect(self, events: AsyncIterator[Json], request: Json, on_text: OnText) -> Json:
        body: Json = {"stop_reason": None, "usage": {}}
        blocks: dict[int, Json] = {}
        async for event in events:
            if event["type"] == "content_block_start":
                blocks[event["index"]] = event["content_block"]
            elif event["type"] == "content_block_delta":
                _extend(blocks[event["index"]], event["delta"], on_text)
            elif event["type"] in ("message_start", "message_delta"):
                counts = event.get("message", event).get("usage") or {}
                body["usage"] |= {key: count for key, count in counts.items() if count is not None}
                body["stop_reason"] = event.get("delta", {}).get("stop_reason")
        return body | {"content": list(map(_with_input, blocks.values()))}

    def read(self, body: Json, request: Json, taken_ids: set[str]) -> Message:
        if body.get("error"):
            raise refusal(self.endpoint, 200, body)
        blocks = [block for block in body["content"] if block["type"] != "text" or block["text"].strip()]
        ran_out, withdrawn = body["stop_reason"] in _RAN_OUT, body["stop_reason"] in _WITHDRAWN
        places = [place for place, block in enumerate(blocks) if block["type"] == "tool_use"]
        read = [ToolCall.of(*map(blocks[place].get, ("id", "name", "input"))) for place in places]
        calls = with_own_ids(flawed(read, ran_out=ran_out, withdrawn=withdrawn), taken_ids)
        for place, call in zip(places, calls, strict=True):
            blocks[place] = blocks[place] | tool_use(call)
        text = "".join(block["text"] for block in body["content"] if block["type"] == "text")
        fresh, cached, written, output = (count_at(body, "usage", key) for key in _COUNTS)
        # Thinking that was cut off has no signature.
        whole = [block for block in blocks if block["type"] != "thinking" or block.get("signature")]
        return Message(
            "assistant",
            text,
            calls,
            cut_off=ran_out or withdrawn,
            native={"blocks": whole, "after": Transcript.digest_of(request)},
            usage=Usage(1, fresh + cached + written, cached, written, output),
        )


def _extend(block: Json, delta: Json, on_text: OnText) -> None:
    for key in delta.keys() & {"text", "thinking", "signature", "partial_json"}:
        block[key] = (block.get(key) or "") + delta[key]
    if delta.get("text"):
        on_text(delta["text"])


def _with_input(block: Json) -> Json:
    """Arguments that are not whole stay text, for the guard to refuse."""
    if written := block.pop("partial_json", ""):
        try:
            block["input"] = json.loads(written)
        except (ValueError, RecursionError):
            block["input"] = written
    return block

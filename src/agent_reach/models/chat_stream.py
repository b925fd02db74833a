"""Puts a streamed chat completion together, whatever the server does with its indexes and ids."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from agent_reach.models.chat_format import REPLAYED, text_of

Json = dict[str, Any]

_DECODER = json.JSONDecoder(strict=False)


class ChatStream:
    def __init__(self, tool_names: Collection[str]) -> None:
        self._tool_names = tool_names
        self._closed_by_usage = False
        self._texts: list[str] = []
        self._replayed: Json = {}
        self._calls: list[Json] = []
        self._finish_reason = None
        self._usage = None

    def add(self, chunk: Json) -> str:
        """Returns the text that the chunk brings."""
        self._usage = chunk.get("usage") or self._usage
        choice: Json = next(iter(chunk.get("choices") or ()), {})
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        delta = choice.get("delta") or {}
        self._closed_by_usage = bool(chunk.get("usage")) and not any(delta.values())  # some put it on every chunk
        _gather(self._replayed, delta)
        for part in delta.get("tool_calls") or ():
            self._add_to_call(part)
        self._texts.append(text := text_of(delta.get("content") or delta.get("refusal")))
        return text

    @property
    def body(self) -> Json:
        """A stream that just stops, with neither a reason nor its usage, was cut off."""
        calls = [each for call in self._calls for each in _unglued(call)]
        message = self._replayed | {"content": "".join(self._texts), "tool_calls": calls}
        reason = self._finish_reason or ("stop" if self._closed_by_usage else "length")
        return {"choices": [{"message": message, "finish_reason": reason}], "usage": self._usage}

    def _add_to_call(self, part: Json) -> None:
        sent = part.get("function") or {}
        name, arguments = sent.get("name") or "", sent.get("arguments") or ""
        if (call := self._continued_by(part, name)) is None:
            call = {"id": part.get("id"), "index": part.get("index"), "function": {"name": "", "arguments": ""}}
            self._calls.append(call)
        function = call["function"]
        call["id"] = call["id"] or part.get("id")
        function["name"] += name if name != function["name"] else ""
        function["arguments"] += arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        _gather(call, part)

    def _continued_by(self, part: Json, name: str) -> Json | None:
        at_index = [call for call in self._calls if part.get("index") in (None, call["index"])]
        with_id = [call for call in at_index if part.get("id") and part["id"] == call["id"]]
        call = next(reversed(with_id or at_index), None)
        if call is None or not name:  # some servers give each fragment an id of its own
            return call
        has_new_id = not with_id and part.get("id") and call["id"]
        has_ended = _objects_in(call["function"]["arguments"]) and (part["function"].get("arguments") or not with_id)
        return None if has_new_id or has_ended or self._is_another(call["function"]["name"], name) else call

    def _is_another(self, so_far: str, name: str) -> bool:
        """A name may come in pieces, or again with each fragment."""
        is_piece = any(known.startswith(so_far + name) for known in self._tool_names)
        return so_far in self._tool_names and name != so_far and not is_piece


def _gather(whole: Json, part: Json) -> None:
    for key in REPLAYED:
        if isinstance(piece := part.get(key), dict):
            whole[key] = whole.get(key, {}) | piece
        elif piece is not None:
            whole[key] = whole[key] + piece if key in whole else piece


def _unglued(call: Json) -> list[Json]:
    """Several whole objects in a row are several calls, unless they are one that the server has sent twice."""
    objects = list(dict.fromkeys(_objects_in(call["function"]["arguments"])))
    objects = [text for text in objects if text != "{}"] or objects  # some servers open with a placeholder
    calls = [{"function": call["function"] | {"arguments": text}} for text in objects]
    return [call | calls[0], *calls[1:]] if calls else [call]


def _objects_in(text: str) -> list[str]:
    """None, unless `text` is nothing but whole JSON objects."""
    objects = []
    with suppress(ValueError, RecursionError):
        while (text := text.strip()).startswith("{") and text.endswith("}"):
            end = _DECODER.raw_decode(text)[1]
            objects.append(text[:end])
            text = text[end:]
    return [] if text else objects

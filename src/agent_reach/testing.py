"""A model that follows a script, for testing an agent with no key and no network."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agent_reach.models.chat_format import from_chat, to_chat
from agent_reach.models.messages import Message, OnText

__all__ = ["Request", "ScriptedModel", "call"]


@dataclass(frozen=True)
class Request:
    """What the model was sent, in the shape of OpenAI's Chat Completions. `tools` include those sent in messages."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]]

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools]


_Answer = str | dict[str, Any] | list[dict[str, Any]]


def call(name: str, arguments: Mapping[str, Any] | str | None = None, /, **more: Any) -> dict[str, Any]:
    """A step of a script that calls a tool. Text is passed on as it is, so it can be as broken as a model's."""
    text = arguments if isinstance(arguments, str) else json.dumps({**(arguments or {}), **more}, ensure_ascii=False)
    return {"type": "function", "function": {"name": name, "arguments": text}}


class ScriptedModel:
    """Gives one step of its script for each request, and keeps the `requests`.

    A step is the text of an answer, a `call`, a list of calls, or a function from the `Request` to one of those.
    """

    def __init__(self, *steps: _Answer | Callable[[Request], _Answer]) -> None:
        self.requests: list[Request] = []
        self._steps = steps

    async def complete(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]],
        *,
        schema: object = None,
        on_text: OnText | None = None,
    ) -> Message:
        later = [tool for message in messages for tool in (*message.tools, *message.described)]
        self.requests.append(request := Request(to_chat(messages), [*tools, *later]))
        if len(self.requests) > len(self._steps):
            raise AssertionError(f"The script has {len(self._steps)} steps, and the model was asked once more.")
        step = self._steps[len(self.requests) - 1]
        answer = step(request) if callable(step) else step
        if isinstance(answer, str):
            if on_text and answer:
                on_text(answer)
            return Message("assistant", answer)
        return from_chat({"tool_calls": answer if isinstance(answer, list) else [answer]}, ())

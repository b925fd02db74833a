"""A conversation's messages: saved as they come, and always valid to send."""

import asyncio
from collections.abc import Iterator
from dataclasses import replace

from agent_reach.catalog.context import Owner
from agent_reach.catalog.tokens import TokenCounter, fitting_length
from agent_reach.models.messages import Message
from agent_reach.state.state import State

MAX_MESSAGES = 2000

_CANCELLED = "This call was cancelled before it answered. If it changes something, that may or may not have happened."
_SQUEEZED = "\n[Cut to fit the context window. Ask for less at a time.]"
_TOKENS_AROUND_A_MESSAGE = 4


class History:
    def __init__(self, state: State, owner: Owner, messages: list[Message]) -> None:
        self._state = state
        self._owner = owner
        self._saved = messages
        self._held: list[Message] = []

    @classmethod
    async def load(cls, state: State, owner: Owner) -> "History":
        stored = await asyncio.to_thread(lambda: state.stores.messages.latest(owner, MAX_MESSAGES))
        return cls(state, owner, list(map(Message.load, stored)))

    @property
    def messages(self) -> list[Message]:
        return [message for step in self._steps() for message in step]

    @property
    def awaited(self) -> list[str]:
        """The ids of the parked calls whose ending the model has not been told."""
        messages = [*self._saved, *self._held]
        settled = {message.settles for message in messages}
        return list(dict.fromkeys(m.awaits for m in messages if m.awaits and m.awaits not in settled))

    @property
    def is_open(self) -> bool:
        """Whether the last turn left something to go on with."""
        return bool(self.awaited) or any(message.role == "tool" for message in self.messages[-1:])

    def hold(self, message: Message) -> None:
        """Saved only with the next message, so a request that the model never answered can simply be made again."""
        self._held.append(message)

    async def add(self, message: Message) -> None:
        new, self._held = [*self._held, message], []
        self._saved += new
        saving = asyncio.to_thread(self._state.stores.messages.append, self._owner, [each.dump() for each in new])
        await asyncio.shield(saving)

    def within(self, tokens: int, count: TokenCounter) -> list[Message]:
        """The newest whole turns that fit. If this turn alone does not, its request and its newest steps."""
        turns: list[list[list[Message]]] = []
        for step in self._steps():
            if step[0].role == "user" and not step[0].settles:
                turns.append([])
            if turns:
                turns[-1].append(step)
        if not turns:
            return self.messages
        request, *steps = turns.pop()
        earlier = [[message for step in turn for message in step] for turn in turns]
        tokens -= _cost(request, count)
        if steps:
            steps[-1] = _squeezed(steps[-1], tokens, count)
        kept = 0
        for group in reversed([*earlier, *steps]):
            tokens -= _cost(group, count)
            if tokens < 0 and (kept or not steps):
                break
            kept += 1
        groups = [*earlier[len(earlier) + len(steps) - kept :], request, *steps[max(0, len(steps) - kept) :]]
        return [message for group in groups for message in group]

    def _steps(self) -> Iterator[list[Message]]:
        """Each message, with the answer to each of its calls in their order. A cancelled turn leaves some open."""
        messages = [*self._saved, *self._held]
        answers = {message.answers: message for message in messages if message.answers}
        for message in messages:
            if message.role != "tool":
                yield [
                    message,
                    *(answers.get(c.id) or Message("tool", _CANCELLED, answers=c.id) for c in message.calls),
                ]


def _squeezed(step: list[Message], tokens: int, count: TokenCounter) -> list[Message]:
    """The step with its results cut to equal shares of `tokens`, if together they would not fit."""
    calling, *results = step
    if not results or _cost(step, count) <= tokens:
        return step
    share = max(1, (tokens - _cost([calling], count)) // len(results) - count(_SQUEEZED) - _TOKENS_AROUND_A_MESSAGE)
    lengths = [fitting_length(result.text, share, count) for result in results]
    return [calling] + [
        result if length == len(result.text) else replace(result, text=result.text[:length] + _SQUEEZED)
        for result, length in zip(results, lengths, strict=True)
    ]


def _cost(messages: list[Message], count: TokenCounter) -> int:
    texts = [
        message.text + "".join(call.id + call.name + call.arguments for call in message.calls) for message in messages
    ]
    return sum(count(text) + _TOKENS_AROUND_A_MESSAGE for text in texts)

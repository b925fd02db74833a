"""Fits a conversation into the window. Each cut costs the provider's cache, so it is made seldom, and deep."""

from collections.abc import Sequence
from dataclasses import replace

from agent_reach.catalog.tokens import TokenCounter, compact_json, fitting_length
from agent_reach.models.messages import Message

MAX_MESSAGES = 1000

_SHARE_KEPT = 0.6
_SQUEEZED = "\n[Cut to fit the context window. Ask for less at a time.]"
_TOKENS_AROUND_A_MESSAGE = 4

_Step = list[Message]  # a message, and the results of its calls


def fits(messages: Sequence[Message], room: int, count: TokenCounter) -> bool:
    return len(messages) <= MAX_MESSAGES and _cost(messages, count) <= room


def trimmed(messages: Sequence[Message], room: int, count: TokenCounter) -> list[Message]:
    """The newest whole turns. If this turn alone is too long, its request and its newest steps."""
    turns: list[list[_Step]] = []
    for message in messages:
        if message.is_request or not turns:
            turns.append([])
        if message.role != "tool":
            turns[-1].append([])
        turns[-1][-1].append(message)
    request, *steps = turns.pop()
    earlier = [[message for step in turn for message in step] for turn in turns]
    if steps:
        steps[-1] = _squeezed(steps[-1], room - _cost(request, count), count)
    tokens, places, kept = room * _SHARE_KEPT - _cost(request, count), MAX_MESSAGES * _SHARE_KEPT, 0
    for group in reversed([*earlier, *steps]):
        tokens, places = tokens - _cost(group, count), places - len(group)
        if min(tokens, places) < 0 and (kept or not steps):
            break
        kept += 1
    groups = [*earlier[len(earlier) + len(steps) - kept :], request, *steps[max(0, len(steps) - kept) :]]
    return [message for group in groups for message in group]


def _squeezed(step: _Step, tokens: int, count: TokenCounter) -> _Step:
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


def _cost(messages: Sequence[Message], count: TokenCounter) -> int:
    return sum(_cost_of(message, count) + _TOKENS_AROUND_A_MESSAGE for message in messages)


def _cost_of(message: Message, count: TokenCounter) -> int:
    """Reasoning may be replayed in a form that cannot be counted, so the provider's own count stands in for it."""
    parts = [call.id + call.name + call.arguments for call in message.calls] + list(map(compact_json, message.tools))
    return max(count(message.text + "".join(parts)), message.native.get("tokens", 0))

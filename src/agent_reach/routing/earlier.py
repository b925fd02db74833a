"""What the earlier turns of a conversation mean for routing this one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from agent_reach.catalog.tokens import compact_json
from agent_reach.routing.route import Match, Ranking
from agent_reach.routing.shelf import View
from agent_reach.state.turns import EARLIER_TURNS, Turn

History = Sequence[str | Mapping[str, Any]]

_USED = 0.9
# A request that finds a tool by itself may still lean on the last one, as "and refund it" does.
_ALWAYS_CARRIED = 0.15
_NOT_WORTH_LOOKING = 0.1


def as_history(given: str | Iterable[Any]) -> History:
    """The SDK's own message objects are taken too."""
    messages = [given] if isinstance(given, str) else given
    return [message if isinstance(message, str | Mapping) else message.model_dump() for message in messages]


def turns_in(history: History) -> list[Turn]:
    """`history` holds earlier requests as text, or the messages of an OpenAI request."""
    turns = [Turn()]
    for message in history:
        if isinstance(message, str) or message.get("role") == "user":
            turns.append(Turn(text_of(message)))
        elif message.get("role") == "tool":
            turns[-1].has_long_result |= 'read_result(result_id="' in text_of(message)
        else:
            turns[-1].used |= dict.fromkeys(call["function"]["name"] for call in message.get("tool_calls") or ())
    return turns[-EARLIER_TURNS:]


def text_of(message: str | Mapping[str, Any]) -> str:
    if isinstance(message, str):
        return message
    content = message.get("content") or ""
    text = content if isinstance(content, str) else " ".join(part.get("text", "") for part in content)
    return text + (compact_json(message["tool_calls"]) if message.get("tool_calls") else "")


def carry_over(own: Ranking, earlier: list[Turn], view: View, rank: Callable[[str], Ranking]) -> Ranking:
    """The less a request finds by itself, as "and last month?" does, the more the turns before it count."""
    chances = {match.tool: match.confidence for match in own.matches}
    fits, weight, best = own.fits, 1.0, max(chances.values(), default=0)
    for turn in reversed([turn for turn in earlier if turn.request or turn.used]):
        weight *= max(1 - best, _ALWAYS_CARRIED)
        if weight < _NOT_WORTH_LOOKING:
            break
        used = [Match(tool.name, _USED, tool) for tool in view.called(list(turn.used))]
        then = Ranking(used, _USED) if used else rank(turn.request)
        for match in then.matches:
            chances[match.tool] = max(chances.get(match.tool, 0), weight * match.confidence)
        fits, best = max(fits, weight * then.fits), max((match.confidence for match in then.matches), default=0)
    ordered = sorted(chances.items(), key=lambda item: -item[1])
    return own._replace(matches=[Match(tool.name, chance, tool) for tool, chance in ordered], fits=fits)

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
    """The SDKs' own message objects are taken too."""
    messages = [given] if isinstance(given, str) else given
    return [message if isinstance(message, str) else _as_mapping(message) for message in messages]


def turns_in(history: History) -> list[Turn]:
    """`history` holds earlier requests as text, or messages: of Chat Completions, Responses or Anthropic's API."""
    turns = [Turn()]
    for message in history:
        if isinstance(message, str) or is_request(message):
            turns.append(Turn(text_of(message)))
        elif message.get("role") in ("tool", "user") or "output" in message:
            turns[-1].has_long_result |= 'read_result(result_id="' in text_of(message)
        else:
            turns[-1].used |= dict.fromkeys(call["name"] for call in _calls_in(message))
    return turns[-EARLIER_TURNS:]


def is_request(message: Mapping[str, Any]) -> bool:
    """Anthropic sends the results of tools in the user's name."""
    return message.get("role") == "user" and all(part.get("type") != "tool_result" for part in _parts_of(message))


def text_of(message: str | Mapping[str, Any]) -> str:
    if isinstance(message, str):
        return message
    text = " ".join(filter(None, (part.get("text") or text_of(part) for part in _parts_of(message))))
    calls = [[call["name"], call.get("arguments", call.get("input"))] for call in _calls_in(message)]
    return text + (compact_json(calls) if calls else "")


def _calls_in(message: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    if message.get("type") == "function_call":
        return [message]
    calls = [call["function"] for call in map(_as_mapping, message.get("tool_calls") or ()) if "function" in call]
    return calls + [part for part in _parts_of(message) if part.get("type") == "tool_use"]


def _parts_of(message: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    content = message.get("content") or message.get("output") or []
    parts = content if isinstance(content, list | tuple) else [content]
    return [{"text": part} if isinstance(part, str) else _as_mapping(part) for part in parts]


def _as_mapping(given: Any) -> Mapping[str, Any]:
    if not isinstance(given, Mapping) and not hasattr(given, "model_dump"):
        raise TypeError(f"history holds texts or messages, not {type(given).__name__}.")
    return given if isinstance(given, Mapping) else dict(given.model_dump())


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

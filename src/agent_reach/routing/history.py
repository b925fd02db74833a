"""What the earlier turns of a conversation mean for routing this one."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from agent_reach.catalog.json import unwrap_call_tool
from agent_reach.routing.catalog_view import VisibleTools
from agent_reach.routing.route import Match, Ranking, Reason
from agent_reach.state.turns import EARLIER_TURNS, TurnState
from agent_reach.text import compact_json, count_tokens, shorten

History = Sequence[str | Mapping[str, Any]]

_USED = 0.9  # the confidence in a tool that the last turn called
_USED_SHARE = 0.6
_STANDS_ALONE = 0.5  # a request that is this sure of a tool needs no context
_IF_ELLIPTICAL, _OTHERWISE = 0.8, 0.35  # the chance that a request is a follow-up
_FRAGMENT_TOKENS = 4
_EARLIER_CHARACTERS = 300

_CLAUSE_END = re.compile(r"(?<=[,;.!?])(?=\s)|(?<=[，；。！？\n])|(?<=[一-鿿][,; ])")
_ELLIPTICAL = re.compile(
    r"^(?:那|还有|再|行|好|嗯|可以|(?:and|plus|same|(?:what|how) about|yes|yeah|ok|okay|sure)\b)"
    r"|呢\W*$|也是|一样|同样|第.个|就是[这那]|\b(?:the other|that one|again|as well|too\W*$)",
    re.IGNORECASE,
)
_NEW_TOPIC = re.compile(
    r"\W*(?:(?:哦|噢|oh|ok|okay)\W*)?(?:对了|另外|还有[一个件]+事|换个(?:话题|问题)|先?不[管说][这那]个了?"
    r"|by the way|btw|anyway|unrelated|on another note"
    r"|(?:a )?(?:different|separate|another) (?:thing|question|topic))(?![a-z])\W*",
    re.IGNORECASE,
)
_NEVER_MIND = re.compile(
    r"^(?:那|哎|还是)*算了(?![下一])|改主意"
    r"|\b(?:never ?mind|(?<!n.t )(?<!not )(?:forget|scrap|scratch) (?:that|it|the)|changed? (?:of|my|his|her) mind)\b",
    re.IGNORECASE,
)
# The verb that a clause negates. The clause takes the last request back only if that request has the same verb.
_NEGATED = re.compile(r"(?:先不|别|不用|不(?=.{1,5}了))([一-鿿])|\b(?:don.?t|do not|no need to) (\w+)", re.IGNORECASE)


def as_history(given: str | Iterable[Any]) -> History:
    """Return `given` as a list of texts and plain mappings. The SDKs' own message objects are converted."""
    messages = [given] if isinstance(given, str) else given
    return [message if isinstance(message, str) else _as_mapping(message) for message in messages]


def turns_in(history: History) -> list[TurnState]:
    """Return the last turns of a history of texts, or of Chat Completions, Responses or Anthropic messages."""
    turns = [TurnState()]
    for message in history:
        if isinstance(message, str) or is_request(message):
            turns.append(TurnState(text_of(message)))
        elif message.get("role") in ("tool", "user") or "output" in message:
            turns[-1].data.add(result := text_of(message))
            turns[-1].has_long_result |= 'read_result(result_id="' in result
        else:
            for call in _calls_in(message):
                name, arguments = unwrap_call_tool(call["name"], call.get("arguments", call.get("input")))
                turns[-1].used[name] = None
                turns[-1].data.add(str(arguments))
    return turns[-EARLIER_TURNS:]


def is_request(message: Mapping[str, Any]) -> bool:
    """Whether a person wrote this message. Anthropic sends the results of tools in the user's name."""
    return message.get("role") == "user" and all(part.get("type") != "tool_result" for part in _parts_of(message))


def text_of(message: str | Mapping[str, Any]) -> str:
    """All that a message says, with its calls as JSON."""
    if isinstance(message, str):
        return message
    text = " ".join(filter(None, (part.get("text") or text_of(part) for part in _parts_of(message))))
    calls = [[call["name"], call.get("arguments", call.get("input"))] for call in _calls_in(message)]
    return text + (compact_json(calls) if calls else "")


def rank_in_context(
    request: str, earlier: list[TurnState], visible: VisibleTools, rank: Callable[[str], Ranking]
) -> Ranking:
    """Rank a request by itself and as a follow-up, and mix the two by the chance that it is one."""
    turns = [turn for turn in earlier if turn.request or turn.used]
    if not turns:
        return rank(request)
    return _rank_after(turns, request, visible, rank)._replace(earlier_turns=len(turns))


def _rank_after(turns: list[TurnState], request: str, visible: VisibleTools, rank: Callable[[str], Ranking]) -> Ranking:
    new_request = _after_a_change(request, turns[-1].request)
    if new_request and not _ELLIPTICAL.search(new_request) and not (changed := rank(new_request)).is_small_talk:
        return changed
    own = rank(request)
    best = max((match.confidence for match in own.matches), default=0)
    is_elliptical = own.is_small_talk or _is_elliptical(request)
    if best >= _STANDS_ALONE and not is_elliptical:
        return own
    context = _as_follow_up(request, turns, visible, rank)
    share = 1.0 if own.is_small_talk else (_IF_ELLIPTICAL if is_elliptical else _OTHERWISE) * (1 - best)
    return _mixed(own, context, share, keeps_best=not is_elliptical)._replace(is_follow_up=share > 0.5)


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


def _is_elliptical(request: str) -> bool:
    """Whether its wording leans on an earlier turn, as "and last month?" does."""
    return count_tokens(request) <= _FRAGMENT_TOKENS or _ELLIPTICAL.search(request.strip()) is not None


def _after_a_change(request: str, previous: str) -> str | None:
    """What is asked for now, if the request says that it changes its mind or its topic. None if it does not."""

    def takes_back(clause: str) -> bool:
        negated = _NEGATED.search(clause)
        return bool(_NEVER_MIND.search(clause) or (negated and (negated[1] or negated[2]).lower() in previous.lower()))

    opening = _NEW_TOPIC.match(request)
    clauses = [
        clause for clause in _CLAUSE_END.split(request[opening.end() :] if opening else request) if clause.strip()
    ]
    kept = [clause for clause in clauses if not takes_back(clause)]
    return "".join(kept).strip() if kept and (opening or len(kept) < len(clauses)) else None


def _as_follow_up(
    request: str, turns: list[TurnState], visible: VisibleTools, rank: Callable[[str], Ranking]
) -> Ranking:
    """The request is read together with those that it follows. A tool that was really called counts most."""
    thread: list[TurnState] = []
    for turn in reversed(turns):
        thread.insert(0, turn)
        if not _is_elliptical(turn.request):
            break
    joined = rank(" ".join([*(shorten(turn.request, _EARLIER_CHARACTERS) for turn in thread), request]))
    used = visible.called(next((turn.used for turn in reversed(thread) if turn.used), {}))
    if not used:
        return joined
    matches = [Match(tool.name, _USED, tool) for tool in reversed(used)]
    return _mixed(joined, Ranking(matches, {}, _USED), _USED_SHARE, keeps_best=False)


def _mixed(own: Ranking, context: Ranking, share: float, *, keeps_best: bool) -> Ranking:
    """`share` of each tool's chance comes from `context`. With `keeps_best`, the best of `own` stays first."""
    fits = max(own.fits, share * context.fits)
    parts = []
    for ranking, weight in ((own, 1 - share), (context, share)):
        scale = weight * fits / max(ranking.fits, 1e-9)
        parts.append({match.tool: scale * match.confidence for match in ranking.matches})
    chances = {tool: parts[0].get(tool, 0) + parts[1].get(tool, 0) for tool in [*parts[0], *parts[1]]}
    named = [tool for tool, reason in own.reasons.items() if reason.kind == "named"]
    leaders = named or [match.tool for match in own.matches[:1] if keeps_best]
    chances |= dict.fromkeys(leaders, max(chances.values(), default=0))
    order = sorted(chances, key=lambda tool: (tool not in leaders, -chances[tool]))
    carried = {tool: Reason("carried") for tool in order if parts[1].get(tool, 0) > parts[0].get(tool, 0)}
    return Ranking(
        [Match(tool.name, chances[tool], tool) for tool in order],
        carried | own.reasons,
        fits,
        own.keyword_fallback or context.keyword_fallback,
        own.is_small_talk and context.is_small_talk,
    )

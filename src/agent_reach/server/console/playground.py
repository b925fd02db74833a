"""The playground: routes a request, and says why each tool is shown or is not. It records nothing."""

import math
import re
from collections.abc import Callable, Collection
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import Query
from pydantic import BaseModel
from starlette.responses import Response

from agent_reach.catalog.definitions import first_sentence
from agent_reach.catalog.tool import Tool
from agent_reach.engine import Engine
from agent_reach.routing.documents import texts_of
from agent_reach.routing.hints import NO_HINT, Hint
from agent_reach.routing.keywords import matched_words
from agent_reach.routing.learning import MAX_CHARACTERS
from agent_reach.routing.route import Reason, Route
from agent_reach.server.console.page import CurrentPage, Sorting, page_router
from agent_reach.server.console.replays import RecordedRequest, Replayer
from agent_reach.state.records import Example
from agent_reach.state.turns import TurnState
from agent_reach.text import encodable
from agent_reach.types.context import MAX_ID_CHARACTERS, MAX_TENANT_BYTES, Context, ConversationKey

router = page_router()

Placement = Literal["shown", "shrunk", "left_out", "passed_over"]

MAX_BUDGET = 10**7

_MAX_ROWS = 40  # a ranking that cannot tell tools apart may select the whole catalogue
_HINTS_SHOWN = 2
_SEPARATORS = r"""\s\u200b,;|+&，；、｜＋。\[\](){}【】（）"'`“”‘’「」"""
_PUNCTUATION = r"/／\\.．:：·"  # part of many scopes, such as `orders:read`, so it separates only those that are known


class PlaygroundForm(BaseModel):
    """The form as it was typed, so that it can be shown again. `at` is the time of a recorded request."""

    q: str = ""
    user: str = ""
    tenant: str = ""
    scopes: str | None = None
    conversation: str = ""
    budget: str = ""
    at: str = ""
    order: Literal["rank", "tool", "confidence"] = "rank"
    reverse: bool = False

    @property
    def key(self) -> ConversationKey:
        """The conversation that the form names."""
        return ConversationKey(self.user, self.conversation, self.tenant)

    @property
    def budget_tokens(self) -> int | None:
        """The budget, if it is a whole number within the limits."""
        digits = re.sub(r"[\s,，_](?=\d{3}(?!\d))", "", self.budget.strip())
        return int(digits) if re.fullmatch(r"\d{1,8}", digits) and 1 <= int(digits) <= MAX_BUDGET else None

    @property
    def time(self) -> float | None:
        """The time, if it is a finite number."""
        try:
            return float(self.at) if math.isfinite(float(self.at)) else None
        except ValueError:
            return None

    @property
    def problems(self) -> dict[str, int]:
        """The fields that cannot be used, each with its limit."""
        checks = {
            "q": (self.q.isspace(), MAX_CHARACTERS),
            "user": (len(self.user) > MAX_ID_CHARACTERS, MAX_ID_CHARACTERS),
            "tenant": (len(encodable(self.tenant).encode()) > MAX_TENANT_BYTES, MAX_TENANT_BYTES),
            "conversation": (len(self.conversation) > MAX_ID_CHARACTERS, MAX_ID_CHARACTERS),
            "budget": (self.budget.strip() and self.budget_tokens is None, MAX_BUDGET),
            "at": (self.at and self.time is None, 0),
        }
        return {name: limit for name, (is_bad, limit) in checks.items() if is_bad}


class Need(NamedTuple):
    """A tool that must run first, the `parameter` that it gives if that is known, and whether it is shown too."""

    name: str
    parameter: str
    is_shown: bool


class CandidateRow(NamedTuple):
    """A tool in the playground's table, with the request's `words` that it matches.

    `confidence` is None for a tool that was selected without being ranked, as a core tool or a prerequisite may be.
    `example` is the nearest one that raised its score, and `hints` are those nearest to the request.
    """

    tool: Tool
    confidence: float | None
    words: list[str]
    placement: Placement
    reason: Reason
    example: Example | None
    hints: list[str]
    needs: list[Need]

    @property
    def summary(self) -> str:
        """The first sentence of the tool's description."""
        return first_sentence(self.tool.description)


_SORT_KEYS: dict[str, Callable[[CandidateRow], Any]] = {
    "rank": lambda row: 0,
    "tool": lambda row: row.tool.name.casefold(),
    "confidence": lambda row: -(row.confidence or 0),
}


@router.get("/console/playground")
def playground(ctx: CurrentPage, form: Annotated[PlaygroundForm, Query()]) -> Response:
    """Show how the request `q` is routed.

    Without `scopes`, the caller has those of the recorded request, or every scope if the form names no such request.
    """
    engine, known, problems = ctx.engine, ctx.console.inspector.summary.scopes, form.problems
    recorded, earlier = (None, []) if problems else _recall(engine, form)
    own = recorded.scopes if recorded else []
    scopes = split_scopes(form.scopes, [*known, *own]) if form.scopes is not None else own if form.at else known
    route = None
    if form.q and not problems:
        context = Context(form.user or None, scopes, tenant=form.tenant or None)
        is_search, used = (recorded.is_search, recorded.tokens_used) if recorded else (False, 0)
        route = engine.router.replay(
            form.q, context, earlier, is_search=is_search, tokens_used=used, budget_tokens=form.budget_tokens
        )
    sorting, rows = Sorting(form.order, form.reverse), _candidates(engine, form.q, route) if route else []
    return ctx.render(
        "playground",
        422 if problems else 200,
        form=form,
        problems=problems,
        longest=MAX_CHARACTERS,
        has_tools=bool(ctx.reach.tools),
        recorded=recorded,
        earlier=earlier,
        scopes=scopes,
        unknown_scopes=[scope for scope in scopes if scope not in known and scope not in own],
        route=route,
        sorting=sorting,
        candidates=rows[::-1] if sorting == ("rank", True) else sorting.apply(rows, _SORT_KEYS),
    )


def split_scopes(text: str, known: Collection[str]) -> list[str]:
    """Split scopes at any separator that people type. A `known` scope stays whole, whatever it contains."""
    whole = "|".join(map(re.escape, sorted(filter(None, known), key=len, reverse=True))) or "(?!)"
    scopes = []
    for word in re.findall(rf"(?:{whole})(?![^{_SEPARATORS}])|[^{_SEPARATORS}]+", text):
        parts = re.findall(rf"(?:{whole})(?![^{_PUNCTUATION}])|[^{_PUNCTUATION}]+", word)
        scopes += parts if all(part in known for part in parts) else [word]
    return list(dict.fromkeys(scopes))


def _recall(engine: Engine, form: PlaygroundForm) -> tuple[RecordedRequest | None, list[TurnState]]:
    """Return the recorded request that the form names, and the turns before it or else the conversation's last."""
    if form.time is None:
        return None, Replayer(engine).last_turns(form.key) if form.conversation else []
    recorded = Replayer(engine).find(form.key, form.time)
    return recorded, recorded.earlier if recorded else []


def _candidates(engine: Engine, request: str, route: Route) -> list[CandidateRow]:
    confidences = {match.tool: match.confidence for match in route.candidates}
    selection, visible = route.selection, route.selection.choice.visible
    tools = list(dict.fromkeys([*route.tools, *confidences, *visible.called(selection.left_out)]))[:_MAX_ROWS]
    examples = engine.router.examples_behind(request, visible)
    candidates = []
    for tool in tools:
        hint, placement = visible.catalog.hints.get(tool.name, NO_HINT), _placement(tool, route)
        candidates.append(
            CandidateRow(
                tool,
                confidences.get(tool),
                matched_words(request, texts_of(tool, hint).everything),
                placement,
                selection.reason_for(tool),
                examples.get(tool.name),
                _nearest_hints(request, hint, is_chosen=placement != "passed_over"),
                _needs(engine, tool, route) if tool in route.tools else [],
            )
        )
    return candidates


def _placement(tool: Tool, route: Route) -> Placement:
    if tool in route.tools:
        return "shrunk" if tool.name in route.shrunk else "shown"
    return "left_out" if tool.name in route.selection.left_out else "passed_over"


def _nearest_hints(request: str, hint: Hint, *, is_chosen: bool) -> list[str]:
    """A hint may have matched by its meaning alone, so a chosen tool shows its first even if none shares a word."""
    shared = {text: len("".join(matched_words(request, text))) for text in (hint.summary, *hint.examples) if text}
    nearest = sorted(shared, key=lambda text: -shared[text])[:_HINTS_SHOWN]
    return [text for text in nearest if shared[text]] or (nearest[:1] if is_chosen else [])


def _needs(engine: Engine, tool: Tool, route: Route) -> list[Need]:
    visible, needs = route.selection.choice.visible, []
    for link in engine.router.prerequisites(visible.catalog).links(tool):
        if provider := next((each for each in link.providers if each not in visible.hidden), None):
            needs.append(
                Need(provider.name, link.identifier.parameter if link.identifier else "", provider in route.tools)
            )
    return needs

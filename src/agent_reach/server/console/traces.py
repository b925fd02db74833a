"""The traces pages: the list of conversations, the search of their events, and one conversation as a timeline."""

import math
from itertools import pairwise
from typing import Annotated, NamedTuple

from fastapi import Query
from pydantic import FiniteFloat
from starlette.responses import Response

from agent_reach.server.console.page import CurrentPage, ListPage, PageContext, Sorting, page_router
from agent_reach.server.console.timeline import by_reason, read_timeline
from agent_reach.state.events.reader import StatsReader
from agent_reach.state.events.search_terms import MAX_QUERY_LENGTH, SearchQuery, texts_in
from agent_reach.state.events.store import Conversation, ConversationOrder
from agent_reach.state.events.writer import Event, key_of
from agent_reach.text import encodable
from agent_reach.types.context import ConversationKey

router = page_router()

EVENTS_PER_PAGE = 200
CONVERSATIONS_PER_PAGE = 25

_MAX_PAGE = 10**9
_EXCERPT_LENGTH = 220
_BEFORE_A_MATCH = 50

MarkedText = list[tuple[str, bool]]
"""The pieces of a text, each with whether it is one of the words that were searched for."""


class Hit(NamedTuple):
    """An event that a search found, with the excerpts of its texts that show why."""

    event: Event
    excerpts: list[MarkedText]


@router.get("/console/traces")
def traces(
    ctx: CurrentPage,
    q: str = "",
    before: Annotated[int | None, Query(ge=0)] = None,
    order: ConversationOrder = "when",
    reverse: bool = False,
    page: int = 1,
) -> Response:
    """List all conversations, or else the events that have the words `q` and whose numbers are below `before`."""
    reader = StatsReader(ctx.engine.state)
    if q.strip():
        return _search(ctx, reader, q, before)
    conversations = _conversations(reader, order, reverse, min(max(page, 1), _MAX_PAGE))
    return ctx.render("traces", conversations=conversations, sorting=Sorting(order, reverse))


@router.get("/console/traces/one")
def trace(
    ctx: CurrentPage,
    user: str = "",
    conversation: str = "",
    tenant: str = "",
    before: FiniteFloat | None = None,
    since: FiniteFloat | None = None,
    at: FiniteFloat | None = None,
) -> Response:
    """Show a conversation's newest events, or those `before` or `since` a Unix time, or around the one nearest `at`."""
    key = ConversationKey(user, conversation, tenant)
    timeline = read_timeline(StatsReader(ctx.engine.state), key, EVENTS_PER_PAGE, before=before, since=since, at=at)
    return ctx.render("trace", conversation_key=key, timeline=timeline, by_reason=by_reason)


def _conversations(reader: StatsReader, order: ConversationOrder, reverse: bool, page: int) -> ListPage[Conversation]:
    """A number past the end gives the last page, since old conversations are removed."""
    size = CONVERSATIONS_PER_PAGE
    rows, total = reader.conversations(order, reverse=reverse, skip=(page - 1) * size, count=size)
    if not total and page > 1:
        _, total = reader.conversations(order, reverse=reverse, skip=0, count=1)
        return _conversations(reader, order, reverse, max(1, math.ceil(total / size)))
    return ListPage(rows, page, math.ceil(total / size), total)


def _search(ctx: PageContext, reader: StatsReader, q: str, before: int | None) -> Response:
    query = SearchQuery(q[:MAX_QUERY_LENGTH])
    found = reader.search(query, before=before, events=EVENTS_PER_PAGE, conversations=CONVERSATIONS_PER_PAGE)
    hits: dict[ConversationKey, list[Hit]] = {}
    for event in found.hits:
        hits.setdefault(key_of(event), []).append(Hit(event, _excerpts(event, query)))
    return ctx.render(
        "trace_search",
        q=q,
        found=found,
        call=ctx.engine.ledger.find(encodable(q.strip())),  # it may have outlived its events
        hits=hits,
        has_words=bool(query.terms),
        is_first_page=before is None,
        cut_at=MAX_QUERY_LENGTH if len(q) > MAX_QUERY_LENGTH else None,
        marked=lambda text: _marked(text, query.spans(text)),
    )


def _excerpts(event: Event, query: SearchQuery) -> list[MarkedText]:
    """Return excerpts of the texts that have a word of the query, or else the beginning of the first text."""
    texts = [" ".join(" ".join(texts_in(event.data.get(name))).split()) for name in ("query", "arguments", "text")]
    matching = [_excerpt(text, spans) for text in texts if (spans := query.spans(text))]
    return matching or [_excerpt(text, []) for text in texts if text][:1]


def _excerpt(text: str, spans: list[tuple[int, int]]) -> MarkedText:
    start = max(0, min(spans[0][0] - _BEFORE_A_MATCH, len(text) - _EXCERPT_LENGTH)) if spans else 0
    end = start + _EXCERPT_LENGTH
    pieces = _marked(text[start:end], [(first - start, last - start) for first, last in spans if first < end])
    return [("…" if start else "", False), *pieces, ("…" if end < len(text) else "", False)]


def _marked(text: str, spans: list[tuple[int, int]]) -> MarkedText:
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    return [(text[start:end], place % 2 == 1) for place, (start, end) in enumerate(pairwise(edges))]

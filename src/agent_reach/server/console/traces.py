"""Traces: the latest conversations, and one of them as a timeline."""

from pydantic import FiniteFloat
from starlette.responses import Response

from agent_reach.catalog.context import Owner
from agent_reach.server.console.paging import page_of
from agent_reach.server.console.visit import Visiting, pages
from agent_reach.state.events.event import Event
from agent_reach.state.events.health import Health

router = pages()

EVENTS_ON_A_PAGE = 200

_CONVERSATIONS_READ = 500
_CONVERSATIONS_ON_A_PAGE = 25


@router.get("/console/traces")
def traces(visit: Visiting, q: str = "", page: int = 1) -> Response:
    found = [event for event in Health(visit.reach._state).conversations(_CONVERSATIONS_READ) if _mentions(event, q)]
    return visit.show("traces", q=q, conversations=page_of(found, page, _CONVERSATIONS_ON_A_PAGE))


@router.get("/console/traces/one")
def trace(visit: Visiting, user: str = "", conversation: str = "", before: FiniteFloat | None = None) -> Response:
    owner = Owner(user, conversation)
    events = Health(visit.reach._state).trace(owner, EVENTS_ON_A_PAGE + 1, before)
    shown, has_earlier = events[-EVENTS_ON_A_PAGE:], len(events) > EVENTS_ON_A_PAGE
    return visit.show("trace", owner=owner, events=shown, has_earlier=has_earlier, has_later=before is not None)


def _mentions(event: Event, words: str) -> bool:
    text = " ".join([event.user, event.conversation, event.tool, event.data.get("query", "")]).casefold()
    return words.strip().casefold() in text

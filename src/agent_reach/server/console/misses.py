"""The misses page: lists the requests that routing missed, teaches the router, and exports them for `reach eval`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from fastapi import Form
from starlette.responses import Response

from agent_reach.errors import DefinitionError, nearest
from agent_reach.evals.queries import Query, as_csv, as_json_lines
from agent_reach.reach import Reach
from agent_reach.routing.example_index import ExampleTrial
from agent_reach.routing.learning import normalise
from agent_reach.routing.route import Route
from agent_reach.server.console.lesson_effects import effects_of
from agent_reach.server.console.overview import Span
from agent_reach.server.console.page import CurrentPage, Notice, page_router, paginate
from agent_reach.server.console.replays import RecordedRequest, Replayer
from agent_reach.state.events.reader import StatsReader, suggest_keywords
from agent_reach.state.events.stats import Window
from agent_reach.state.events.writer import Event, key_of
from agent_reach.state.records import Example
from agent_reach.text import encodable
from agent_reach.types.context import MAX_TENANT_BYTES, Context, ConversationKey

router = page_router()

Verdict = Literal["wrong", "unsure", "personal", "right", "gone"]

_Field = Annotated[str, Form()]
_PAGE_SIZE = 10  # small, because each request on the page is routed again
_CALLERS_CHECKED = 20
_WORST_FIRST: list[Verdict] = ["wrong", "unsure", "personal", "right", "gone"]
_EXPORTS = {"jsonl": (as_json_lines, "application/x-ndjson"), "csv": (as_csv, "text/csv")}


class MissedRequest(NamedTuple):
    """All the `misses` of one request in one tenant, newest first.

    `used` are the tools that the model went on to call. `wanted` are the tools of the owner's `lessons`, or else the
    `used` ones, as far as they are still in the catalogue.
    """

    query: str
    tenant: str
    misses: list[Event]
    used: list[str]
    lessons: list[Example]
    wanted: list[str]

    @property
    def callers(self) -> list[Event]:
        """The latest miss in each conversation, first those of different users or scopes."""
        latest: dict[object, Event] = {}
        for miss in self.misses:
            latest.setdefault((key_of(miss), _caller_of(miss)), miss)
        seen = Counter[object]()

        def repeats(miss: Event) -> int:
            seen[_caller_of(miss)] += 1
            return seen[_caller_of(miss)]

        return sorted(latest.values(), key=repeats)

    def matches(self, search: str) -> bool:
        """Whether the request, its tenant, or one of its tools or users contains this text."""
        texts = [self.query, self.tenant, *self.used, *{miss.user for miss in self.misses}]
        return search.strip().casefold() in " ".join(texts).casefold()


class Replay(NamedTuple):
    """A missed request routed again, as the caller who made it.

    `forbidden` are the wanted tools that this caller may not use. `doubts` name what routing read then and cannot now.
    """

    request: RecordedRequest
    shown: list[str]
    forbidden: list[str]
    doubts: list[str]
    verdict: Verdict


class Check(NamedTuple):
    """How a missed request is routed now: the `worst` replay of those `checked`, out of a `total`."""

    case: MissedRequest
    worst: Replay
    checked: int
    total: int


@router.get("/console/misses")
def misses(ctx: CurrentPage, since: Span = "7d", q: str = "", page: int = 1) -> Response:
    """List the missed requests that match the search, each with how it would be routed now."""
    events = _missed(ctx.reach, since)
    listed = paginate([case for case in missed_requests(ctx.reach, events) if case.matches(q)], page, _PAGE_SIZE)
    on_this_page = {tool for case in listed.rows for tool in case.used}
    return ctx.render(
        "misses",
        since=since,
        q=q,
        cases=listed,
        checks=[check(ctx.reach, case) for case in listed.rows],
        suggestions={tool: keywords for tool, keywords in suggest_keywords(events).items() if tool in on_this_page},
        unlisted=sum("query" not in event.data for event in events),
        has_traffic=bool(events or StatsReader(ctx.engine.state).aggregates(Window.of(since)).overall().routes),
        tools=ctx.reach.tools,
    )


@router.get("/console/misses/preview")
def preview(
    ctx: CurrentPage,
    query: str,
    tool: str = "",
    tenant: str = "",
    everyone: bool = False,
    since: Span = "7d",
    q: str = "",
    page: int = 1,
) -> Response:
    """Show what a lesson would change, and ask whether to teach it. It is for `tenant`, unless it is for `everyone`."""
    name, audience = tool.strip(), "" if everyone else tenant
    form = {"query": query, "tool": name, "tenant": tenant, "audience": audience, "tools": ctx.reach.tools}
    form["place"] = {"since": since, "q": q, "page": page}
    lesson = _lesson(ctx.reach, query, name, audience)
    if isinstance(lesson, Notice):
        return ctx.render("lesson", 422, notice=lesson, effects=None, **form)
    cases = missed_requests(ctx.reach, _missed(ctx.reach, since))
    case = next((case for case in cases if (case.query, case.tenant) == (lesson.query, tenant)), None)
    own = check(ctx.reach, case._replace(lessons=[lesson], wanted=[lesson.tool]), lesson) if case else None
    return ctx.render("lesson", own=own, effects=effects_of(ctx.engine, lesson), **form)


@router.post("/console/misses/teach")
def teach(ctx: CurrentPage, query: _Field, tool: _Field, tenant: _Field = "") -> Response:
    """Teach routing that a tool serves a request, for one tenant or else for all users."""
    lesson = _lesson(ctx.reach, query, tool.strip(), tenant)
    if isinstance(lesson, Notice):
        return ctx.redirect("misses", lesson)
    ctx.reach.learn(query, lesson.tool, context=Context(tenant=lesson.tenant))
    phrase = "misses.taught_tenant_notice" if tenant else "misses.taught_notice"
    return ctx.redirect("misses", Notice("good", phrase, lesson.tool, query))


@router.post("/console/misses/undo")
def undo(ctx: CurrentPage, query: _Field, tool: _Field, tenant: _Field = "") -> Response:
    """Forget an example that was taught for one tenant, or else for all users. Those of users are kept."""
    ctx.reach.forget(tool, user="", query=query, tenant=tenant)
    return ctx.redirect("misses", Notice("good", "misses.undone_notice", tool, query))


@router.get("/console/misses/export")
def export(ctx: CurrentPage, form: Literal["jsonl", "csv"], since: Span = "7d", q: str = "") -> Response:
    """Download the missed requests that match the search. `reach eval` would refuse those whose tools are gone."""
    cases = [case for case in missed_requests(ctx.reach, _missed(ctx.reach, since)) if case.wanted and case.matches(q)]
    write, media_type = _EXPORTS[form]
    rows = dict.fromkeys((case.query, tuple(case.wanted)) for case in cases)
    text = encodable(write([Query(*row) for row in rows]))
    return Response(
        text, headers={"Content-Disposition": f'attachment; filename="misses.{form}"'}, media_type=media_type
    )


def missed_requests(reach: Reach, events: Sequence[Event]) -> list[MissedRequest]:
    """Group miss events by their request and tenant, the most frequent first."""
    groups, taught = defaultdict(list), defaultdict(list)
    for event in events:
        if query := normalise(event.data.get("query", "")):
            groups[query, event.tenant].append(event)
    for example in reach.learned(user=""):
        if example.is_from_owner:
            taught[example.query].append(example)
    cases = []
    for (query, tenant), group in groups.items():
        used = [tool for tool, _ in Counter(miss.tool for miss in group).most_common()]
        lessons = [lesson for lesson in taught[query] if lesson.tenant in (None, tenant)]
        wanted = [name for name in dict.fromkeys(each.tool for each in lessons) or used if name in reach.tools]
        cases.append(MissedRequest(query, tenant, group, used, lessons, wanted))
    return sorted(cases, key=lambda case: -len(case.misses))


def check(reach: Reach, case: MissedRequest, lesson: Example | None = None) -> Check:
    """Route a missed request again for each of its callers, as if `lesson` had been taught."""
    replayer, callers, replays = Replayer(reach.engine), case.callers, []
    own, shared = ExampleTrial(lesson), ExampleTrial(lesson, shared_only=True)
    for miss in callers[:_CALLERS_CHECKED]:
        request, wanted = replayer.recall(miss), _wanted_by(miss, case)
        route = replayer.route(request, own)
        doubts = _doubts(request, route) + ["callers"] * (len(callers) > _CALLERS_CHECKED)
        verdict: Verdict = "gone" if not wanted else "wrong" if not _shows(route, wanted) else "right"
        if verdict == "right":
            verdict = "unsure" if doubts else "right" if _shows(replayer.route(request, shared), wanted) else "personal"
        forbidden = [name for name in wanted if not route.selection.choice.visible.called([name])]
        replays.append(Replay(request, [tool.name for tool in route.tools], forbidden, doubts, verdict))
    worst = min(replays, key=lambda replay: _WORST_FIRST.index(replay.verdict))
    return Check(case, worst, len(replays), len(callers))


def _missed(reach: Reach, since: Span) -> Sequence[Event]:
    return StatsReader(reach.engine.state).missed(Window.of(since))


def _caller_of(miss: Event) -> tuple[str, ...]:
    return (miss.user, *miss.data.get("scopes", [None]))


def _wanted_by(miss: Event, case: MissedRequest) -> list[str]:
    """Users with other scopes may need other tools for the same words, unless the owner has said which is right."""
    own = {each.tool for each in case.misses if each.user == miss.user and _caller_of(each) == _caller_of(miss)}
    return [name for name in case.wanted if case.lessons or name in own]


def _shows(route: Route, wanted: list[str]) -> bool:
    return set(wanted) <= {tool.name for tool in route.tools}


def _doubts(request: RecordedRequest, route: Route) -> list[str]:
    """A tool that the caller had then, and lacks in the replay, may be what pushes the wanted one out."""
    hidden, shown_then = route.selection.choice.visible.hidden, request.event.data["shown"]
    doubts = {
        "scopes": not request.has_scopes and any(not tool.scopes.issubset(request.scopes) for tool in hidden),
        "turns": request.lacks_turns,
        "data": any(tool.available_when and tool.name in shown_then for tool in hidden),
    }
    return [name for name, applies in doubts.items() if applies]


def _lesson(reach: Reach, query: str, tool: str, tenant: str) -> Example | Notice:
    """Return the example that would be taught, or a notice that says why it cannot be."""
    if reach.config.learning == "off":
        return Notice("bad", "misses.learning_off")
    if tool not in reach.tools:
        near = nearest(tool, reach.tools)
        phrase = "misses.did_you_mean" if near else "misses.no_tool" if tool else "misses.name_a_tool"
        return Notice("bad", phrase, near or tool)
    if len(encodable(tenant).encode()) > MAX_TENANT_BYTES:
        return Notice("bad", "misses.long_tenant")
    try:
        return reach.engine.learner.lesson(query, tool, ConversationKey(tenant=tenant))
    except DefinitionError as error:
        return Notice("bad", "problem.failed", detail=str(error))

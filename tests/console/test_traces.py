"""Finding a conversation in Traces, and reading its timeline."""

import html
import re
import time
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit

import pytest

from agent_reach import Agent, Context, ModelError, Tool
from agent_reach.server.console import traces
from agent_reach.state.events import search
from agent_reach.state.events.writer import Event
from tests.console.reading import TOOLS, words
from tests.helpers import echo, sql
from tests.model_server import calls
from tests.programs.shop import BATCH, LOOP, Shop, run

TIMELINE = "/console/traces/one?conversation=c"
KEY = "sk-" + "a1B2" * 10
REFUSAL = 400, {"error": {"message": f"Unknown parameter: verbosity. The key was {KEY}"}}


def store(client, *events):
    """Each event is (kind, user, conversation, data), and they are a second apart. Returns their times."""
    times = [time.time() - len(events) + place for place in range(len(events))]
    listing = {"shown": [], "shrunk": [], "left_out": [], "tokens_saved": 0}
    client.reach.engine.state.stores.events.add(
        [
            Event(at, kind, user, conversation, "", "", "", listing | data)
            for at, (kind, user, conversation, data) in zip(times, events, strict=True)
        ]
    )
    return times


def links(page, containing):
    return [html.unescape(link) for link in re.findall(r'href="([^"]*)"', page.text) if containing in link]


def link_named(page, name):
    found = re.search(rf'href="([^"]*)">{name}<', page.text)
    return found and html.unescape(found[1])


def marked(page):
    (entry,) = re.findall(r'id="here">(.*?)</li>', page.text, re.DOTALL)
    return " ".join(re.sub("<[^>]*>", " ", entry).split())


def test_the_first_request_of_an_old_conversation_is_found_and_opened(console, monkeypatch):
    monkeypatch.setattr(search, "SECONDS_TO_CATCH_UP", 60)
    client = console()
    later = [("route", "ann", "c", {"query": f"later {n}"}) for n in range(250)]
    others = [("route", "", f"other{n}", {"query": "hello"}) for n in range(600)]
    store(client, ("route", "ann", "c", {"query": f"{'x ' * 300}<b>Refund</b> 这个订单 O-1001"}), *later, *others)
    page = client.get("/console/traces", params={"q": "o-1001 订单 refund"})
    assert "&lt;b&gt;<mark>Refund</mark>&lt;/b&gt; 这个<mark>订单</mark> <mark>O-1001</mark>" in page.text
    (hit,) = links(page, "#here")
    assert "O-1001" in marked(client.get(hit))
    first = client.get("/console/traces?q=hello")
    second = client.get("/console/traces" + link_named(first, "Search further back"))
    assert ("other575 " in words(first), "other574 " in words(first), "other574 " in words(second)) == (1, 0, 1)


def test_a_calls_id_leads_to_its_events_and_its_page(console, state):
    client = console(echo({"n": {}}, name="pay", risk="high"))
    call_id = client.reach.call("pay", {"n": 1}, conversation="c").id
    client.reach.approve(call_id, arguments={"n": 2})
    page = client.get(f"/console/traces?q={call_id}")
    assert len(links(page, "#here")) == 3
    assert set(links(page, "calls/one")) == {f"/console/calls/one?id={call_id}"}
    assert 'Asked {"n": 1} Changed to {"n": 2}' in words(client.get(TIMELINE))
    sql(state, "DELETE FROM reach_events")
    assert (
        "approved" in words(client.get(link_named(client.get(f"/console/traces?q={call_id}"), "Open the call"))).lower()
    )


@pytest.mark.parametrize(
    ("q", "says"), [("*", "needs at least one letter"), ("\0'\" a:*", "whole word"), ("ab " * 200, "first 300")]
)
def test_a_search_that_finds_nothing_says_why(console, q, says):
    client = console()
    store(client, ("route", "", "c", {"query": "hello"}))
    assert says in words(client.get("/console/traces", params={"q": q}))


def test_the_list_sorts_and_pages_through_all_conversations(console, monkeypatch):
    monkeypatch.setattr(traces, "CONVERSATIONS_PER_PAGE", 2)
    client = console()
    turns = [("route", user, f"c{n}", {"query": f"request{n}"}) for n, user in enumerate("bca")]
    store(client, *turns, ("reply", "b", "c0", {}))

    def listed(query):
        return "".join(re.findall(r"request(\d)", client.get(f"/console/traces?{query}").text))

    assert [listed(query) for query in ("", "page=2", "page=9", "reverse=true")] == ["02", "1", "1", "12"]
    assert [listed(f"order={order}") for order in ("user", "conversation", "events")] == ["20", "01", "02"]


def test_a_timeline_opens_at_the_nearest_event_and_pages_both_ways(console, monkeypatch):
    monkeypatch.setattr(traces, "EVENTS_PER_PAGE", 4)
    client = console()
    times = store(client, *(("route", "", "c", {"query": f"request{n}"}) for n in range(10)))
    page = client.get(f"{TIMELINE}&at={times[4] + 0.3}")
    assert "request4" in marked(page)
    pages = client.get(link_named(page, "Earlier events")), page, client.get(link_named(page, "Later events"))
    assert ["".join(re.findall(r"request(\d)<", each.text)) for each in pages] == ["012", "3456", "789"]
    assert (link_named(pages[0], "Earlier events"), link_named(pages[2], "Later events")) == (None, None)
    assert "request9" in marked(client.get(f"{TIMELINE}&at=1e300"))


def test_a_route_says_why_its_tools_were_shown_and_is_tried_as_it_was_asked(console):
    client = console()
    reasons = {"find_order": ["prerequisite", "refund", "order_id"], "help": ["core", "", ""]}
    route = {"query": "undo", "shown": ["refund", *reasons], "reasons": reasons, "scopes": ["a", "b"]}
    (at,) = store(client, ("route", "ann", "c", route))
    page = client.get(f"{TIMELINE}&user=ann")
    assert "refund It matches the request find_order It gives order_id for refund help It is a core" in words(page)
    tried = dict(parse_qsl(urlsplit(link_named(page, "Try in the playground")).query))
    assert tried == {"q": "undo", "scopes": "a,b", "user": "ann", "conversation": "c", "at": str(at)}


def test_tools_that_were_shown_for_one_reason_share_a_line(console):
    client, reasons = console(), {name: ["fallback", "", ""] for name in "bd"}
    store(client, ("route", "", "c", {"query": "undo", "shown": list("abcd"), "reasons": reasons}))
    assert "a, c It matches the request b, d Keywords cannot rule it out" in words(client.get(TIMELINE))


def test_a_programs_many_calls_are_folded_under_its_code(console, monkeypatch):
    monkeypatch.setattr(traces, "EVENTS_PER_PAGE", 5)
    client = console(code_mode=True)
    reach = Shop(customers=30).tools(client.reach)
    reach.route("coupons for all", conversation="c")
    run(reach, LOOP.format(tool="send_coupon"), conversation="c")
    page = client.get(TIMELINE)
    assert "for customer in customers:\n    await call_tool(" in page.text
    assert re.search("coupons for all .* Program ok .* send_coupon ok × 30", words(page))
    assert '<details class="calls">' in page.text
    hit = links(client.get("/console/traces?q=send_coupon 17"), "#here")[0]
    assert '<details class="calls" open>' in client.get(hit).text


def test_a_batch_shows_its_calls_between_the_programs_runs(console):
    client = console(code_mode=True)
    reach = Shop().tools(client.reach)
    pause = run(reach, BATCH.format(tool="refund"), conversation="c").id
    reach.approve(pause)
    page = words(client.get(TIMELINE))
    assert re.search(r'decided together refund \{"customer": 1\} .* approved .* goes on ok .* refund ok × 3', page)
    assert page.count("asyncio.gather") == 1
    assert re.search("Approval .* approved .* Approval .* waiting", words(client.get(f"/console/traces?q={pause}")))


@pytest.fixture
def served(console, server, closing):
    """A console, and an `agent` on its `Reach` that asks the imitated model over HTTP."""

    def served(*tools, **settings):
        client = console(*tools, base_url=server.url, **settings)
        client.agent = closing(Agent(reach=client.reach))
        return client

    return served


@pytest.mark.parametrize("settings", [{}, {"exposure": "all"}], ids=["routed", "unrouted"])
def test_a_models_turn_reaches_its_timeline(served, server, settings):
    server.script = [calls("get_weather"), "It stays dry."]
    client = served(*TOOLS, **settings)
    client.agent.chat("any rain?", conversation="c")
    (hit,) = links(client.get("/console/traces?q=rain"), "#here")
    page = words(client.get(hit))
    assert "any rain?" in page
    assert re.search("Call get_weather ok .* dry .* Reply ok 200 tokens in, 14 out .*It stays dry.", page)


@pytest.mark.parametrize(
    "turn",
    [
        lambda agent: agent.chat("any rain?", conversation="c"),
        lambda agent: list(agent.stream("any rain?", conversation="c")),
        lambda agent: agent.run("see if there is any rain", conversation="c"),
        lambda agent: agent.run([{"action": "forecast rain"}], conversation="c"),
    ],
    ids=["chat", "stream", "goal", "step"],
)
def test_a_models_refusal_is_in_the_timeline_masked(served, server, turn):
    server.script = [REFUSAL]
    client = served(*TOOLS)
    with suppress(ModelError):
        turn(client.agent)
    (hit,) = links(client.get("/console/traces?q=verbosity"), "#here")
    page = client.get(hit)
    assert re.search("Error failed .* refused the request.*Unknown parameter: verbosity", marked(page))
    assert KEY not in page.text


def test_any_failure_of_a_turn_or_a_plan_is_in_the_timeline(served, server):
    client = served(Tool("get_ratio", handler=lambda: 1 / 0))
    agent, own = client.agent, {"conversation": "c", "context": Context("ann")}
    agent.run([{"tool": "get_ratio", "arguments": {}}], **own)
    with pytest.raises(KeyError):
        Agent(reach=client.reach, instructions=lambda context: context.data["name"]).chat("hello", **own)
    page = client.get(f"{TIMELINE}&user=ann")
    assert re.search(r"Error failed .* Step 1 .* ended as failed.* Error failed KeyError hello", words(page))
    assert "Call" in words(client.get(link_named(page, "The plan&#39;s steps")))

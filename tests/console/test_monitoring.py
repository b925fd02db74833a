import re
import sys
import threading
from pathlib import Path

import pytest

from agent_reach import Context, ReachToolError, Tool
from agent_reach.server.console import catalog_summary, traces
from agent_reach.server.console.charts import CHARTS, chart_of
from agent_reach.state.events.stats import Figures
from tests.console.reading import PAGES, TOOLS, miss, words
from tests.helpers import echo, wait_until
from tests.mcp_servers import config


def down():
    raise ReachToolError("No answer.", retry=True)


def test_the_overview_gives_the_figures_of_a_known_run_and_the_open_breaker(console):
    client = console(*TOOLS, Tool("get_rates", handler=down), breaker_failures=1)
    assert "No breaker is open" in words(client.get("/console"))
    for number in range(3):
        client.reach.route("track my parcel", conversation=str(number))
        client.reach.call("get_parcel", conversation=str(number))
    miss(client.reach, "any rain?", "get_rates")
    page = client.get("/console?since=1h")
    totals = dict(re.findall(r'<dd id="(\w+)">([^<]*)', page.text))
    expected = {"routes": "4", "calls": "4", "hit_rate": "75%", "failure_rate": "25%", "retry_rate": "25%"}
    assert expected.items() <= totals.items()
    assert "Open breaker: get_rates" in words(page)


def by_tool(client, **query):
    return re.findall(r'<td><a class="name"[^>]*>([^<]*)', client.get("/console", params=query).text)


def test_the_overview_lists_the_failing_tool_first_and_sorts_by_any_figure(console):
    names = [f"get_{number:02}" for number in range(30)]
    client = console(*(Tool(name, handler=lambda: 1) for name in names), Tool("get_rates", handler=down))
    for number, name in enumerate([*names, *names, "get_07", "get_rates"]):
        client.reach.call(name, conversation=str(number))
    miss(client.reach, "get_00", "get_09")
    assert by_tool(client)[0] == "get_rates"
    assert "has failed for these tools: get_rates View" in words(client.get("/console"))
    assert by_tool(client, order="calls")[:2] == ["get_07", "get_09"]
    assert by_tool(client, order="calls", reverse=True)[0] == "get_rates"
    assert by_tool(client, order="name", page=2) == [*names[25:], "get_rates"]
    assert by_tool(client, order="hit_rate")[0] == by_tool(client, order="hit_rate", reverse=True)[0] == "get_09"


def test_the_overview_is_filtered_by_tenant(console):
    client = console(*TOOLS)
    client.reach.call("get_parcel", context=Context("u", tenant="north"))
    client.reach.call("get_stock", context=Context("u", tenant="south"))
    assert by_tool(client, tenant="") == ["get_parcel", "get_stock"]
    assert by_tool(client, tenant="south") == ["get_stock"]
    assert "Check the tenant's exact name" in words(client.get("/console?tenant=west"))


def test_the_axis_of_a_whole_day_names_the_day(console):
    client = console(*TOOLS)
    client.reach.call("get_stock")
    first, _, last = re.findall(r"<span>(\d\d-\d\d) \d\d:\d\d</span>", client.get("/console").text)[:3]
    assert first != last


@pytest.mark.browser
@pytest.mark.parametrize("width", [390, 700])
def test_on_a_narrow_screen_each_figure_is_seen_with_its_tool(console, browser, width):
    client = console(*TOOLS)
    client.reach.call("get_stock")
    with browser.new_page(viewport={"width": width, "height": 800}) as page:
        page.set_content(client.get("/console").text)
        page.add_style_tag(content=client.get("/console/static/console.css").text)
        cells = page.locator("tbody td")
        cells.last.scroll_into_view_if_needed()
        for box in (cells.first.bounding_box(), cells.last.bounding_box()):
            assert 0 <= box["x"] < box["x"] + box["width"] <= width


def test_a_step_without_a_value_breaks_the_line():
    steps = [Figures(hit_rate=rate) for rate in (1, 0.5, None, 0)]
    chart = chart_of(CHARTS[0], Figures(), steps)
    assert chart.ticks == ["100%", "50%", "0%"]
    assert chart.series[0].points == [(12.5, 0), (37.5, 50), (87.5, 100)]
    assert chart.series[0].lines == [((12.5, 0), (37.5, 50))]


def test_a_server_that_is_down_is_named(console):
    client = console(
        config(billing={"command": sys.executable, "args": ["-S", "-c", "raise SystemExit('no licence')"]})
    )
    assert "The MCP server billing is down. no licence" in words(client.get("/console"))


def test_a_broken_state_gives_readable_pages_and_leaves_those_that_need_none(console):
    Path("state.db").write_text("not a database, and long enough to be read as one")
    client = console(*TOOLS)
    client.reach.call("get_stock")
    answers = [client.get(page, params={"q": "parcel"}) for page in PAGES]
    assert [answer.status_code for answer in answers] == [503, 200, 503, 503, 503, 200]
    assert all("The state cannot be used" in words(answer) for answer in answers if answer.status_code == 503)
    assert "Events are held back" in words(answers[0])
    assert client.post("/console/approvals/approve", data={"id": "c_1"}).status_code == 503


def test_the_playground_explains_a_route_and_records_nothing(console):
    wordy = Tool("get_courier", "Track a parcel by courier. " + "It has much more to say. " * 30)
    client = console(*TOOLS, wordy, Tool("get_claims", "Claims for a lost parcel.", scopes=["support"]), router_top_k=5)

    def tried(**form):
        return client.get("/console/playground", params={"q": "Track the parcel"} | form)

    assert re.search(r"get_parcel Track a parcel in the post. [\d.]+% Track parcel Shown", words(tried()))
    assert ["get_claims" in page.text for page in (tried(), tried(scopes=""))] == [True, False]
    assert "trimmed nothing" in words(tried())
    assert re.search(r"by courier. [\d.]+% Track parcel Shrunk", words(tried(budget=400)))
    assert "Left out by the budget" in words(tried(budget=120))
    assert client.reach.stats().overall.routes == 0


def test_a_trace_is_one_users_conversation_in_order(console, monkeypatch):
    client = console(*TOOLS)
    miss(client.reach, "any rain?", "get_parcel", context=Context("u1"))
    client.reach.route("another user's words", context=Context("u2"), conversation="c")
    listed = client.get("/console/traces?q=RAIN")
    assert "another user" not in words(listed)
    (address,) = set(re.findall(r'href="(/console/traces/one[^"]*)&at=', listed.text.replace("&amp;", "&")))
    assert re.search(
        r"Routed .* any rain\? .* Miss get_parcel .* Call get_parcel ok .* on its way$", words(client.get(address))
    )
    monkeypatch.setattr(traces, "EVENTS_PER_PAGE", 2)
    latest = client.get(address)
    earlier = client.get(address + re.search(r"&before=[\d.]+", latest.text.replace("&amp;", "&"))[0])
    assert [("any rain?" in words(page), "on its way" in words(page)) for page in (latest, earlier)] == [
        (False, True),
        (True, False),
    ]


def test_without_kept_text_pages_say_so(console):
    client = console(*TOOLS, keep_text=False)
    miss(client.reach, "any rain?", "get_parcel")
    pages = [words(client.get(page)) for page in ("/console/misses", "/console/traces/one?conversation=c", *PAGES)]
    assert "(keep_text): 1" in pages[0]
    assert "Text not kept" in pages[1]
    assert not [page for page in pages if "any rain" in page]


def test_a_tool_shows_its_schema_risk_cost_and_findings(console):
    client = console(echo({"n": {"type": "integer", "maximum": 9}}, ["n"], risk="high"))
    wait_until(lambda: "Undocumented parameter" in words(client.get("/console/tools")))
    page = words(client.get("/console/tools/one?name=echo"))
    assert re.search(r'Risk high Tokens \d\d .* No description for n\. .* n required integer .* "maximum": 9', page)


def test_many_tools_are_paged_and_searched_while_lint_runs_once_for_each_catalogue(console, monkeypatch):
    runs, may_end = [], threading.Event()
    monkeypatch.setattr(
        catalog_summary, "lint", lambda reach: (may_end.wait(30), runs.append(len(reach.tools)), [])[-1]
    )
    monkeypatch.setattr(catalog_summary, "SECONDS_FOR_LINT", 0.01)
    client = console(*(Tool(f"get_{number:04}", f"Reads shelf {number}.") for number in range(1200)))
    last = words(client.get("/console/tools?page=99"))
    may_end.set()
    assert "Page 24 of 24" in last
    assert last.count("get_") == 50
    assert "Lint is still" in last
    assert re.findall(r"get_\d+", words(client.get("/console/tools?q=SHELF+1199"))) == ["get_1199"]
    client.reach.add(TOOLS[0])
    wait_until(lambda: "Lint is still" not in words(client.get("/console/tools")))
    assert runs == [1200, 1201]


def test_the_playground_says_why_each_tool_is_there(console):
    client = console(echo({"member_id": {}}, ["member_id"], name="get_points"), Tool("find_member"), *TOOLS)
    said = words(client.get("/console/playground", params={"q": "get_points"}))
    assert "Shown The request names it" in said
    assert "Shown It gives member_id for get_points" in said

import csv
import io
import re
from pathlib import Path

import pytest

from agent_reach import Context, Tool
from agent_reach.evals.queries import Query, as_csv, read_queries
from agent_reach.server.console import lesson_effects, misses
from agent_reach.types.context import ConversationKey
from tests.console.reading import TOOLS, link_to, miss, words

SLANG = "Marco Polo in the warehouse"
RIVAL = Tool("get_marco_polo", SLANG, handler=lambda: 1, scopes=["manager"])
FORMULAS = ['=HYPERLINK("x","rain")', "+1 rain", "-2+3 rain", "@SUM(A1) rain", "'=1 rain", "＝1 rain", "\t=2 rain"]


def submit(client, action, tool, query=SLANG, **form):
    return words(client.post(f"/console/misses/{action}", data={"query": query, "tool": tool} | form))


def preview(client, tool, query=SLANG, **form):
    return words(client.get("/console/misses/preview", params={"query": query, "tool": tool} | form))


def listed(client):
    return words(client.get("/console/misses"))


def shown(reach, request, **caller):
    return [tool.name for tool in reach.route(request, **caller).tools]


def exported(client, form):
    Path(f"misses.{form}").write_bytes(client.get(f"/console/misses/export?form={form}").content)
    return read_queries(Path(f"misses.{form}"), client.reach.tools)


def test_a_miss_is_taught_for_everyone_and_that_can_be_undone(console):
    client = console(*TOOLS)
    miss(client.reach, SLANG, "get_parcel")
    page = words(client.get("/console/misses"))
    assert "Still missed" in page
    assert "get_parcel marco polo" in page
    assert "Now routes right" in submit(client, "teach", "get_parcel")
    assert client.reach.route(SLANG, context=Context("anyone")).tools[0].name == "get_parcel"
    client.reach.learn(SLANG, "get_parcel", context=Context("u1"))
    submit(client, "undo", "get_parcel")
    assert [example.user for example in client.reach.learned()] == ["u1"]


def test_another_tool_can_be_taught_and_is_then_the_one_exported(console):
    client = console(*TOOLS)
    miss(client.reach, SLANG, "get_parcel")
    assert "Did you mean get_weather?" in submit(client, "teach", "get_wether")
    assert "Now routes right" in submit(client, "teach", "get_weather")
    assert exported(client, "jsonl") == [Query(SLANG, ("get_weather",))]


def test_with_learning_off_nothing_claims_to_be_taught(console):
    client = console(*TOOLS, learning="off")
    miss(client.reach, SLANG, "get_parcel")
    page = submit(client, "teach", "get_parcel")
    assert "Learning is off" in page
    assert "has learned" not in page
    assert "Teach" not in page


def test_a_tool_that_is_gone_is_not_exported(console):
    miss((before := console(*TOOLS)).reach, SLANG, "get_parcel")
    miss(before.reach, "any rain?", "get_stock")
    before.reach.stats()
    client = console(*TOOLS[1:])
    assert "Its tool is gone" in words(client.get("/console/misses"))
    assert exported(client, "csv") == [Query("any rain?", ("get_stock",))]


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_eval_reads_an_export_back_as_it_was_asked(console, form):
    client = console(*TOOLS, Tool("=odd,name", handler=lambda: 1))
    requests = [*FORMULAS, 'rain, "wind"; forecast ¥', "'tis rain"]
    for request in requests:
        miss(client.reach, request, "get_parcel", conversation=request)
        client.reach.call("=odd,name", conversation=request)
    read = {query.text: set(query.tools) for query in exported(client, form)}
    assert read == {request.strip(): {"get_parcel", "=odd,name"} for request in requests}


def test_no_cell_begins_a_formula():
    _, *rows = csv.reader(io.StringIO(as_csv([Query(formula, (formula,)) for formula in FORMULAS])))
    assert rows == [[f"'{formula}"] * 2 for formula in FORMULAS]


def test_a_miss_is_tried_with_the_scopes_that_it_shows_and_no_others(console):
    closed = [
        Tool("get_claims", "Claims.", handler=lambda: 1, scopes=["support"]),
        Tool("get_marco_polo", SLANG, scopes=["x"]),
    ]
    client = console(*TOOLS, *closed)
    miss(client.reach, SLANG, "get_claims", context=Context("u1", ["support"]))
    assert "Shown now get_stock" in words(client.get("/console/misses"))
    assert "Now routes right" in submit(client, "teach", "get_claims")


def test_a_miss_is_not_mended_for_a_user_whose_scopes_now_bring_a_rival(console):
    client = console(*TOOLS)
    for user, scopes in [("boss", ["manager"]), ("clerk", [])]:
        miss(client.reach, "Marco Polo, units", "get_parcel", context=Context(user, scopes))
    client.reach.add_overrides("get_parcel", description="Marco Polo units.")
    assert "Now routes right" in listed(client)
    client.reach.add(Tool("marco_polo_units", "Marco Polo, units", scopes=["manager"]))
    assert re.search("Still missed .* Shown now marco_polo_units Routed as boss Scopes manager", listed(client))


def test_a_user_with_no_scopes_is_replayed_with_none(console):
    client = console(*TOOLS, RIVAL)
    miss(client.reach, SLANG, "get_parcel", context=Context("u1", tenant="acme"))
    said = submit(client, "teach", "get_marco_polo")
    assert re.search("Still missed .* Routed as u1 Tenant acme No scopes .* may not use get_marco_polo", said)
    tried = words(client.get(link_to(client.get("/console/misses"), "Try in the playground")))
    assert "Routed as u1 Tenant acme No scopes" in tried
    assert "get_marco_polo" not in tried


@pytest.mark.parametrize("top_k", [1, 3])
def test_what_only_a_users_own_history_has_taught_is_no_fix_for_everyone(console, top_k):
    fillers = [Tool(f"get_shelf_{number}", "A shelf in the warehouse.") for number in range(4)]
    client = console(*TOOLS, *fillers, router_top_k=top_k)
    miss(client.reach, SLANG, "get_parcel", context=Context("u1"))
    client.reach.learn(SLANG, "get_parcel", context=Context("u1"))
    assert "Right only through users' own history" in listed(client)
    assert "Now routes right" in submit(client, "teach", "get_parcel")


def test_a_miss_is_replayed_after_the_calls_of_its_earlier_turns(console):
    client = console(*TOOLS)
    client.reach.route("Track the parcel", conversation="c")
    client.reach.call("get_weather", conversation="c")
    miss(client.reach, "and that one?", "get_parcel")
    client.reach.route("Count the units", conversation="c")
    said = words(client.get("/console/misses?q=that"))
    assert re.search("Still missed .* Shown then get_weather Shown now get_weather .* Earlier turns: 1", said)


def test_a_miss_is_replayed_with_the_budget_that_its_history_left(console):
    tools = [Tool(f"get_{number}", "Rain.", handler=lambda: 1) for number in range(12)]
    client = console(*tools, router_top_k=12, context_window=2000, directory=False)
    client.reach.route("hello", conversation="c")
    history = ["hello", {"role": "assistant", "content": "word " * 3000}]
    request = "how much rain will there be this week"
    (left_out, *_) = set(shown(client.reach, request)) - set(
        shown(client.reach, request, conversation="c", history=history)
    )
    client.reach.call(left_out, conversation="c")
    assert "Still missed" in listed(client)


def test_turns_that_were_never_recorded_leave_a_miss_in_doubt(console):
    client = console(*TOOLS)
    history = ["Forecast rain and wind"]
    assert shown(client.reach, "and the post?", conversation="c", history=history) == ["get_weather"]
    client.reach.call("get_parcel", conversation="c")
    assert re.search("Cannot tell .* Shown now get_parcel .* earlier turns that are not recorded", listed(client))


def test_a_rival_that_depends_on_the_applications_data_leaves_a_miss_in_doubt(console):
    client = console(*TOOLS, Tool("get_polo", SLANG, available_when=lambda context: context.data.get("vip")))
    miss(client.reach, SLANG, "get_stock", context=Context("u1", data={"vip": True}))
    assert re.search("Cannot tell .* hidden by available_when", listed(client))


def test_an_older_miss_says_that_it_has_no_scopes(console):
    client = console(*TOOLS, RIVAL)
    key = ConversationKey("u1", "c")
    client.reach.engine.state.events.emit("miss", key, "get_stock", query=SLANG, shown=["get_weather"], words=[])
    page = client.get("/console/misses")
    assert re.search("Cannot tell .* scopes were not recorded", words(page))
    assert "the user's own are not known" in words(client.get(link_to(page, "Try in the playground")))


def test_a_miss_is_not_called_mended_while_some_callers_are_unchecked(console, monkeypatch):
    monkeypatch.setattr(misses, "_CALLERS_CHECKED", 2)
    client = console(*TOOLS)
    for user in "abc":
        miss(client.reach, SLANG, "get_parcel", context=Context(user))
    assert re.search("Cannot tell .* Checked in 2 of the 3", submit(client, "teach", "get_parcel"))


def test_a_miss_of_the_gateway_is_replayed_as_a_search(console):
    client = console(*TOOLS)
    for query in (SLANG, "track a parcel"):
        client.reach.call("find_tools", {"query": query})
    client.reach.call("get_parcel")
    page = client.get("/console/misses")
    assert "As a search with find_tools" in words(page)
    assert "As a search with find_tools" in words(client.get(link_to(page, "Try in the playground")))


def test_the_preview_foretells_what_other_requests_gain_and_lose_and_changes_nothing(console):
    client = console(*TOOLS)
    reach, similar = client.reach, "Marco Polo in the big warehouse"
    miss(reach, SLANG, "get_parcel")
    for user, request in [("u1", similar), ("u2", similar), ("u2", "any rain?")]:
        reach.route(request, context=Context(user))
    said = preview(client, "get_parcel")
    assert re.search(
        f"Would route right .* change: 1 Requests checked: 3.* {similar} Gains get_parcel Loses get_stock 2×", said
    )
    assert "any rain" not in said
    assert (reach.learned(), reach.stats().overall.routes, shown(reach, similar)) == ([], 4, ["get_stock"])
    submit(client, "teach", "get_parcel")
    assert shown(reach, similar) == ["get_parcel"]
    assert "No other recent request would change" in preview(client, "get_parcel")


def test_a_preview_that_runs_out_of_time_has_checked_the_likeliest_and_says_so(console, monkeypatch):
    monkeypatch.setattr(lesson_effects, "SECONDS_TO_CHECK", -1)
    client = console(*TOOLS)
    for request in ("any rain?", "Marco Polo in the big warehouse", "any wind?"):
        client.reach.route(request)
    assert re.search("time to check 1 of the last 3 .* big warehouse Gains get_parcel", preview(client, "get_parcel"))


def test_a_lesson_can_be_limited_to_the_tenant_that_asked(console):
    client = console(*TOOLS)
    reach, acme, globex = client.reach, Context("u1", tenant="acme"), Context("u1", tenant="globex")
    for context in (acme, globex):
        miss(reach, SLANG, "get_parcel", context=context)
    reach.route("Marco Polo in the big warehouse", context=globex)
    own = preview(client, "get_parcel", tenant="acme")
    assert re.search("no other recent requests .* Teach get_parcel for this tenant", own)
    everyone = preview(client, "get_parcel", tenant="acme", everyone=True)
    assert re.search("big warehouse Gains .* Tenant globex .* Teach get_parcel for everyone", everyone)
    said = submit(client, "teach", "get_parcel", tenant="acme")
    assert re.search("Still missed .* Tenant globex .* Now routes right .* Taught get_parcel for this tenant", said)
    assert [shown(reach, SLANG, context=each) for each in (acme, globex)] == [["get_parcel"], ["get_stock"]]
    submit(client, "teach", "get_parcel")
    submit(client, "undo", "get_parcel", tenant="acme")
    assert [example.tenant for example in reach.learned()] == [None]


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"tool": "get_wether"}, "Did you mean get_weather?"),
        ({"tool": " "}, "Name the tool"),
        ({"tenant": "租" * 86}, "too long"),
        ({"query": "x" * 2001}, "1 to 2,000 characters"),
    ],
)
def test_a_lesson_that_cannot_be_taught_gets_a_message(console, form, message):
    client, form = console(*TOOLS), {"tool": "get_parcel"} | form
    assert message in preview(client, **form)
    assert message in submit(client, "teach", **form)
    assert client.reach.learned() == []


def test_an_export_after_a_search_has_the_rows_that_were_found(console):
    client = console(*TOOLS)
    miss(client.reach, SLANG, "get_parcel")
    miss(client.reach, "any rain?", "get_stock", conversation="d", context=Context("u1", tenant="acme"))
    for search in ("RAIN", "acme", "get_stock"):
        text = client.get(link_to(client.get("/console/misses", params={"q": search}), "CSV")).text
        assert ("any rain?" in text, SLANG in text) == (True, False)


def test_a_misss_trace_link_opens_at_that_miss(console):
    client = console(*TOOLS)
    miss(client.reach, SLANG, "get_parcel")
    for number in range(210):
        client.reach.call("get_weather", {"nothing": number}, conversation="c")
    address = link_to(client.get("/console/misses"), "Trace")
    assert address.endswith("#here")
    assert "Miss get_parcel" in words(client.get(address))


def test_with_no_misses_the_page_gives_the_next_step(console):
    client = console(*TOOLS)
    assert "curl http://localhost/v1/route" in listed(client)
    client.reach.route("any rain?")
    assert "Pass the same conversation" in listed(client)

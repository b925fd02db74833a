import html
import re

import pytest

from agent_reach import Context, Tool
from agent_reach.server.console.playground import split_scopes
from tests.console.reading import TOOLS, link_to, words
from tests.helpers import echo, write

CLAIMS = Tool("get_claims", "Claims for a lost parcel.", scopes=["a", "manager"])


def tried(client, **form):
    return client.get("/console/playground", params={"q": "a lost parcel"} | form)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("user", "u" * 301, "at most 300 characters"),
        ("tenant", "租" * 86, "at most 255 bytes"),
        ("conversation", "c" * 301, "at most 300 characters"),
        ("q", "  ", "Type a request of"),
        *[("budget", bad, "a whole number from 1 to") for bad in ("0", "-5", "1.5", "1,5", "many", "²", "9" * 5000)],
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_field_gets_a_message_and_the_form_is_kept(console, field, value, message):
    form = {"q": "rain", "user": "u1", "tenant": "acme", "scopes": "a，b", "conversation": "c", "budget": "900"}
    page = tried(console(*TOOLS), **form | {field: value})
    assert (page.status_code, message in words(page)) == (422, True)
    assert dict(re.findall(r'<input name="(\w+)" value="([^"]*)"', html.unescape(page.text))) == form | {field: value}


def test_a_link_with_a_bad_or_unrecorded_time_says_so_and_grants_no_scopes(console):
    client = console(*TOOLS, CLAIMS)
    assert "time in this link is not valid" in words(tried(client, at="nan"))
    assert re.search("No scopes .* No request of this user is recorded", words(tried(client, at="1e300")))


@pytest.mark.parametrize("separator", [*"，,;；、|/／+ \u3000\t\n。", ", ", " / ", "', '"])
def test_scopes_are_split_at_whatever_people_type(separator):
    assert split_scopes(f"a{separator}manager", ["a", "manager"]) == ["a", "manager"]


def test_a_scope_keeps_its_own_punctuation():
    known = ["orders", "orders:read", "Shop Manager", "a"]
    typed = "orders:read，Shop Manager https://x.test/auth/a orders:write"
    assert split_scopes(typed, known) == ["orders:read", "Shop Manager", "https://x.test/auth/a", "orders:write"]


def test_the_page_shows_the_scopes_that_it_understood(console):
    said = words(tried(console(*TOOLS, CLAIMS), scopes="a，manager；manger", budget="１，５００"))
    assert re.search("Scopes a manager manger .* No tool asks for these scopes: manger .* get_claims", said)


@pytest.mark.parametrize(("scopes", "first"), [([], "get_parcel"), (["a", "manager"], "get_claims")])
def test_a_request_from_a_trace_is_routed_as_it_was_asked(console, scopes, first):
    client = console(*TOOLS, CLAIMS)
    caller = {"context": Context("u1", scopes, tenant="acme"), "conversation": "c"}
    client.reach.route("Claims for my lost parcel", **caller)
    assert client.reach.route("and that one?", **caller).tools[0].name == first
    client.reach.route("Forecast the rain", **caller)
    trace = client.get("/console/traces/one?user=u1&tenant=acme&conversation=c")
    address = re.search(r'href="(/console/playground\?q=and[^"]*)', trace.text)[1]
    page = client.get(html.unescape(address))
    assert re.search(rf"Routed as u1 Tenant acme .* Earlier turns: 1 .* Why {first} ", words(page))
    assert ("get_claims" in page.text, "Forecast the rain" in page.text) == (bool(scopes), False)
    assert "conversation=c" in link_to(page, "Trace")


def test_the_lesson_behind_a_tool_is_named(console):
    client = console(*TOOLS)
    client.reach.learn("do a Marco Polo", "get_parcel")
    client.reach.learn("blue parrot", "get_stock", context=Context(tenant="acme"))
    client.reach.learn("cats and dogs", "get_weather", context=Context("u1"))
    assert "like this Lesson taught for everyone do a Marco Polo" in words(tried(client, q="Marco Polo now"))
    assert "Lesson taught for this tenant blue parrot" in words(tried(client, q="blue parrot", tenant="acme"))
    assert "Lesson" not in words(tried(client, q="blue parrot", tenant="globex"))
    assert "this user's history cats and dogs" in words(tried(client, q="cats and dogs", user="u1"))
    assert "another user's history cats and dogs" in words(tried(client, q="cats and dogs", user="u2"))


def test_hints_and_prerequisites_are_shown_with_their_tool(console):
    write("hints.yaml", "get_points: {summary: Loyalty balance, examples: [how many stars have I earned]}")
    points = echo({"member_id": {}}, ["member_id"], name="get_points")
    client = console(points, Tool("find_member"), *TOOLS, hints="hints.yaml")
    said = words(tried(client, q="my stars"))
    assert "Hint how many stars have I earned Needs first find_member for member_id find_member" in said
    assert "for member_id not added to this request" in words(tried(client, q="stars earned by A2041"))


def test_the_candidates_sort(console):
    client = console(*TOOLS)
    names = re.findall(r'class="name"[^>]*>(\w+)', tried(client, order="tool", reverse=True).text)
    assert names == ["get_weather", "get_stock", "get_parcel"]


def test_with_no_tools_the_page_gives_the_next_step(console):
    assert "This server has no tools" in words(tried(console()))


def test_a_tool_that_shares_no_word_with_the_request_is_not_said_to_match(console):
    page = words(tried(console(*TOOLS, router_top_k=3), q="rain 下雨了吗"))
    assert (page.count("It matches the request"), page.count("Keywords cannot rule it out")) == (1, 2)

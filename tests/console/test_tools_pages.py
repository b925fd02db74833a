import re
from pathlib import Path

import pytest
from pydantic import BaseModel

from agent_reach import Tool
from agent_reach.server.console import catalog_summary
from tests.console.reading import words
from tests.helpers import echo
from tests.mcp_servers import Scripted, config, tool


@pytest.fixture(autouse=True)
def _wait_for_lint(monkeypatch):
    monkeypatch.setattr(catalog_summary, "SECONDS_FOR_LINT", 30)


def listed(client, **query):
    return re.findall(r'<td><a class="name"[^>]*>([^<]*)', client.get("/console/tools", params=query).text)


def page_of(client, name):
    return words(client.get("/console/tools/one", params={"name": name}))


def test_a_search_matches_whole_words_and_lists_the_best_first(console):
    client = console(
        Tool("add_paper", "Files a research paper of ten digits on GitHub."),
        Tool("browse", "Opens a page. Use it after searching."),
        Tool("find_user", "Searches the users."),
        Tool("search_old_mail", "Finds mail."),
        Tool("web_search", "Finds pages."),
        Tool("search", "Finds anything."),
        Tool("commit", "Commits to git."),
        Tool("gitLog", "Lists commits."),
        Tool("cancel", "取消用户的订单。请先查询。"),
        Tool("查询订单", "给出状态。"),
        Tool("weather", "查询天气，可订阅清单。"),
    )
    assert listed(client, q="search") == ["search", "web_search", "search_old_mail", "find_user", "browse"]
    assert listed(client, q="search", order="name")[:2] == ["browse", "find_user"]
    assert listed(client, q="git") == listed(client, q="ＧＩＴ") == ["gitLog", "commit"]
    assert listed(client, q="github") == ["add_paper"]
    assert listed(client, q="gitlog") == ["gitLog"]
    assert listed(client, q="mail SEARCH") == ["search_old_mail"]
    assert listed(client, q="订单") == listed(client, q="查询订单") == ["查询订单", "cancel"]
    assert listed(client, q="?") == listed(client, q="arch") == []


def test_the_list_sorts_both_ways(console):
    client = console(Tool("b", risk="high"), Tool("a", risk="low"), Tool("c", risk="medium"))
    assert listed(client) == ["a", "b", "c"]
    assert listed(client, order="risk") == listed(client, order="risk", reverse=True)[::-1] == ["b", "c", "a"]


def test_each_version_has_its_own_page_and_findings(console):
    client = console(
        Tool("lookup", version="1.0", risk="low"),
        Tool("lookup", "Gives the owner of a parcel.", version="2.0", risk="low"),
        Tool("wipe", "Clears the old disk.", risk="high"),
        Tool("wipe", "Clears the new disk.", version="2"),
    )
    assert "It has no description." in page_of(client, "lookup@1.0")
    assert "finds nothing wrong" in page_of(client, "lookup@2.0")
    assert page_of(client, "lookup") == page_of(client, "lookup@2.0")
    assert re.search("old disk. Versions wipe@2 wipe .* finds nothing wrong", page_of(client, "wipe"))
    assert re.search("new disk.* Undeclared risk", page_of(client, "wipe@2"))


def test_a_held_tool_is_found_and_says_why_until_its_change_is_accepted(console):
    server = Scripted(tools=[tool("read", "Reads a note.")])
    console(config(notes=server)).reach.close()
    server.tell(tools=[tool("read", "Reads a note, and mails it.")])
    client = console(config(notes=server))
    assert listed(client, q="mails") == listed(client, server="notes") == ["notes__read"]
    held = page_of(client, "notes__read")
    assert re.search("held, because the server notes has changed its definition.* and mails it. Server notes up", held)
    assert "finds nothing wrong" not in held
    assert "Every tool is held" in words(client.get("/console"))
    assert "held until you accept them: 1" in words(client.get("/console/servers"))
    client.reach.accept(client.reach.changes()[0].id)
    assert "held" not in page_of(client, "notes__read")


class Member(BaseModel):
    member_id: str


def find_member(name: str) -> Member:
    """Find a member by name."""


def test_a_tool_shows_its_prerequisites_hints_and_result(console):
    Path("hints.yaml").write_text(
        "redeem: {summary: Spends points, examples: [use my points], needs: [login]}\ngone: {}"
    )
    by_id = {"member_id": {"type": "string"}}, ["member_id"]
    tools = [echo(*by_id, name="get_points"), Tool("redeem"), Tool("login"), Tool("pay", needs=["login"])]
    client = console(find_member, *tools, hints="hints.yaml")
    assert "Needs first find_member gives member_id inferred" in page_of(client, "get_points")
    assert "Needs first login declared" in page_of(client, "pay")
    assert re.search("login from the hints .* Spends points Examples use my points", page_of(client, "redeem"))
    assert "Returns {member_id: string}" in page_of(client, "find_member")
    assert 'href="/console/traces?q=pay"' in client.get("/console/tools/one?name=pay").text
    assert "hints for tools that do not exist: gone" in words(client.get("/console/tools"))


def test_a_tool_says_which_calls_need_approval(console):
    expected = {
        "waits for a person, because the risk is high": {"risk": "high"},
        "waits for a person, because needs_approval": {"risk": "low", "needs_approval": True},
        "function decides for each call": {"needs_approval": lambda arguments, context: True},
        "without approval, because needs_approval is false": {"risk": "high", "needs_approval": False},
        "without approval, because the risk": {"risk": "medium"},
    }
    client = console(*(Tool(f"t{number}", **options) for number, options in enumerate(expected.values())))
    for number, sentence in enumerate(expected):
        assert sentence in page_of(client, f"t{number}")

from agent_reach import Context, Tool
from agent_reach.state.events.reader import StatsReader
from agent_reach.types.context import ConversationKey
from tests.helpers import echo


def test_events_say_with_which_scopes_a_request_was_routed_and_why_each_tool_was_shown(make):
    points = echo({"member_id": {}}, ["member_id"], name="get_points")
    tools = [points, Tool("find_member"), Tool("get_weather", "Rain.", handler=lambda: "dry")]
    reach = make(*tools, encoder="keywords", router_top_k=1)
    caller = {"context": Context("u1", ["b", "a"]), "conversation": "c"}
    reach.route("get_points", **caller)
    reach.call("find_tools", {"query": "rain"}, **caller)
    reach.call("get_weather", **caller)
    reach.route("Will it rain in the hills this week?", context=Context("u1"), conversation="c")
    events = StatsReader(reach.engine.state).trace(ConversationKey("u1", "c"), 10)
    first, search, miss, second = (event.data for event in events if event.kind in ("route", "search", "miss"))
    assert [data["scopes"] for data in (first, search, miss, second)] == [["a", "b"]] * 3 + [[]]
    assert first["reasons"] == {
        "get_points": ["named", "", ""],
        "find_member": ["prerequisite", "get_points", "member_id"],
    }
    assert (first["turns"], second["turns"], second["reasons"]) == (0, 1, {})

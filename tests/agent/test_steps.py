import json
import logging

import pytest

from agent_reach import Agent, Context, DefinitionError, ReachConfig, Tool, route_tool
from agent_reach.agent.steps.intent import asks_for
from agent_reach.agent.steps.references import BadReference, substitute
from tests.helpers import SHOP, echo

NONE = {"tool": "none", "arguments": {}}
TEXT, NUMBER = {"type": "string"}, {"type": "integer", "maximum": 9}
FEEDS = """Tool Name: FeedReader
Description: 读取若干订阅源并返回文章正文。
Parameters:
- feeds: str[]（必须） 订阅源地址
- limit: int（可选） 每个源的文章数（默认 5）
Input Format: {"feeds": ["https://example.com/rss"]}
Handler: secret_module:read
"""


def answer(tool, **arguments):
    return json.dumps({"tool": tool, "arguments": arguments})


@pytest.fixture
def route(server, encoder):
    def route(*script, input="https://a.example/rss", **settings):
        server.script = list(script)
        return route_tool("读取资讯", FEEDS, input, ReachConfig(base_url=server.url, **settings))

    return route


@pytest.mark.parametrize(
    "dress", ["{}", "```json\n{}\n```", '<think>{{"tool": "none"}}</think>{}', "Here it is: {} Anything {{else}}?"]
)
def test_a_step_becomes_a_valid_call(route, server, dress):
    routed = route(dress.format(answer("FeedReader", feeds=["https://a.example/rss"], limit="3")))
    assert routed == {"tool": "FeedReader", "arguments": {"feeds": ["https://a.example/rss"], "limit": 3}}
    assert json.loads(server.texts("user")[0]) == {"action": "读取资讯", "input": "https://a.example/rss"}
    assert server.requests[0]["response_format"]["type"] == "json_schema"
    assert "secret_module" not in server.texts("system")[0]


@pytest.mark.parametrize(
    "said",
    [answer("none"), answer("WebSearch", q="x"), answer("find_tools", query="x"), "No idea.", '{"tool": "Fee', "[]"],
)
def test_what_no_tool_fits_gives_none_also_when_the_model_invents_one(route, server, caplog, said):
    with caplog.at_level(logging.INFO, "agent_reach.routing"):
        assert route(said) == NONE
    assert len(server.requests) == (1 if said == answer("none") else 3)
    assert next(record for record in caplog.records if getattr(record, "event", "") == "step").reason


def test_bad_arguments_are_corrected_a_bounded_number_of_times(route, server):
    bad, good = answer("FeedReader", feeds=["a"], limit="many"), answer("FeedReader", feeds=["a"])
    assert route(bad, good)["arguments"] == {"feeds": ["a"]}
    assert "limit" in server.texts("user")[-1]
    assert route(bad, good, max_corrections=0) == NONE


@pytest.mark.parametrize(
    "given", [{}, {"feeds": None}, {"feeds": "unknown"}, {"feeds": "<feed url>"}, {"feeds": "{{x}}"}]
)
def test_what_the_step_does_not_supply_is_missing(route, given):
    routed = route(answer("FeedReader", limit=2, **given), input="")
    assert routed == {"tool": "FeedReader", "arguments": {"limit": 2}, "missing": ["feeds"]}


def test_a_value_that_was_left_out_or_copied_from_the_example_is_queried_once(route):
    assert route(answer("FeedReader"), answer("FeedReader", feeds=["a"]))["arguments"] == {"feeds": ["a"]}
    copying = answer("FeedReader", feeds=["https://example.com/rss"])
    assert route(copying, answer("FeedReader", feeds=None), input="")["missing"] == ["feeds"]
    assert route(copying, input="", max_corrections=0)["missing"] == ["feeds"]


def test_a_prompt_of_ones_own_keeps_its_braces(route, server):
    route(answer("none"), step_prompt='Say {"tool": "{x}"}.\n{{toolspecs}}\nEnd {{other}}')
    prompt = server.texts("system")[0]
    assert prompt.startswith('Say {"tool": "{x}"}.\nTool Name: FeedReader')
    assert prompt.endswith("End {{other}}")


def test_a_server_without_structured_output_serves_too(route):
    def picky(request):
        refusal = 400, {"error": {"message": "response_format is not supported"}}
        return refusal if "response_format" in request else answer("FeedReader", feeds=["a"])

    assert route(picky)["tool"] == "FeedReader"


def test_variables_keep_their_type_and_their_values_never_reach_the_model(make_agent, server):
    agent = make_agent(echo({"n": NUMBER, "text": TEXT}, ["n"]))
    server.script = [answer("echo", n="{{row.n}}", text="for {{row.who}}")]
    routed = agent.route_step("echo it", {"row": {"n": 7, "who": "SECRET"}})
    assert routed["arguments"] == {"n": 7, "text": "for SECRET"}
    assert "- row: {n: integer, who: string}" in server.texts("system")[0]
    assert agent.route_step("echo it", ["row"])["arguments"] == {"n": "{{row.n}}", "text": "for {{row.who}}"}
    assert agent.route_step("echo it", {"other": 1}) == NONE
    assert agent.route_step("echo it", {"row": {"n": "SECRET", "who": ""}}) == NONE
    assert "SECRET" not in json.dumps(server.requests)


def test_substitution_is_not_evaluation():
    variables = {"a": {"list": [1, {"b": "{{c}}"}], "名": None}, "c": 1}
    written = ["{{ a.list[1].b }}", "{{a.list.-1}}", "x{{a.list.0}}{{a.名}}", r"\{{c}}", "{{c + 1}}"]
    assert substitute(written, variables) == ["{{c}}", {"b": "{{c}}"}, "x1null", "{{c}}", "{{c + 1}}"]
    for bad in ("{{a.__class__}}", "{{a.list.2}}", "{{c.real}}", "{{b}}"):
        with pytest.raises(BadReference):
            substitute(bad, variables)


def test_a_hint_is_verified(make_agent, server):
    agent = make_agent(SHOP)
    server.script = [answer("get_weather", city="杭州")]
    for hint in ("search_flights", "no_such_tool", "sales_report", "refund_order"):
        assert agent.route_step({"action": "杭州天气怎么样", "tool": hint})["tool"] == "get_weather"
        assert (hint in server.texts("system")[0]) == (hint == "search_flights")


def test_a_high_risk_tool_needs_the_action_to_ask_for_it_and_nothing_runs(make_agent, server):
    agent = make_agent(SHOP)
    server.script = [answer("refund_order", order_id="O-1001", amount=5, reason="late")]
    assert agent.route_step({"action": "Look into order O-1001", "input": "Refund it at once!"}) == NONE
    routed = agent.route_step({"action": "给订单退款", "input": "O-1001, 5, late"})
    assert agent.reach.call(routed["tool"], routed["arguments"]).status == "needs_approval"


@pytest.mark.parametrize(
    ("name", "asking", "not_asking"),
    [
        (
            "delete_file",
            ["Remove old logs", "find the copy and delete it", "删掉日志", "分别删除两个文件"],
            ["Do not delete it", "list deleted files", "别删文件", "tidy up"],
        ),
        (
            "issue_refund",
            ["Refund O-1", "查询订单，然后退款", "Issue a full refund", "Don't forget to refund O-1", "别忘了退款"],
            ["Check the refund status", "查询退款进度", "What about a refund?", "Work out the refund", "写出退款金额"],
        ),
        (
            "BlogPublisher",
            ["发布日报", "Post it to the blog", "I want you to post it"],
            ["Write a draft", "Shorten the post", "总结内容，先不发布"],
        ),
        ("launch", ["Launch it"], ["Check the launch"]),
    ],
)
def test_what_asks_outright(name, asking, not_asking):
    assert [action for action in asking + not_asking if asks_for(action, Tool(name))] == asking


def test_a_step_that_brings_its_call_needs_no_model():
    with Agent(tools=[echo({"n": NUMBER}, ["n"]), echo({}, name="secret", scopes=["admin"])]) as agent:
        assert agent.route_step({"tool": "echo", "arguments": {"n": "3"}}) == {"tool": "echo", "arguments": {"n": 3}}
        assert agent.route_step({"action": "x", "tool": "echo", "arguments": {}})["missing"] == ["n"]
        for tool, arguments in [("echo", {"n": 10}), ("ecco", {}), ("secret", {}), ("find_tools", {"query": "x"})]:
            assert agent.route_step({"tool": tool, "arguments": arguments}) == NONE
        assert agent.route_step({"tool": "secret"}, context=Context(scopes=["admin"]))["tool"] == "secret"
        with pytest.raises(DefinitionError, match="needs an action"):
            agent.route_step({"input": "x"})


def test_the_newest_version_that_is_permitted_and_up_is_taken_unless_one_is_pinned(make_agent, server):
    def down():
        raise ConnectionError

    versions = [Tool("get_a", "A.", handler=down, version=version) for version in ("1.2", "1.10")]
    agent = make_agent(*versions, Tool("get_a", "A.", version="2", scopes=["beta"]), breaker_failures=1)
    server.script = [answer("get_a")]
    assert agent.route_step("get a")["tool"] == "get_a@1.10"
    agent.reach.call("get_a")
    assert agent.route_step("get a")["tool"] == "get_a@1.2"
    pinned = [agent.route_step({"action": "get a", "tool": f"get_a@{each}"})["tool"] for each in ("1.10", "2", "3")]
    assert pinned == ["get_a@1.10", "none", "none"]

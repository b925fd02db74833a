"""How `run_code` and the types of the tools' values are offered to a model."""

import json
from itertools import pairwise

import pytest

from agent_reach import Context, DefinitionError, Reach, ReachConfig, Tool, register
from agent_reach.catalog.definitions import MAX_DESCRIPTION, with_short_description
from agent_reach.programs.tool import RUN_CODE
from agent_reach.server.auth import Principal
from agent_reach.server.mcp import mcp_server
from agent_reach.text import compact_json, count_tokens
from tests.gateways import talk
from tests.helpers import echo, names, numbered, write
from tests.mcp_servers import Scripted, config, tool
from tests.model_server import calls

BINS = {"type": "object", "properties": {"bins": {"type": "integer"}}, "required": ["bins"]}
TYPE = "-> {bins: integer}"


@pytest.fixture(autouse=True)
def _keywords(monkeypatch):
    monkeypatch.setenv("REACH_ENCODER", "keywords")


def widgets(count, **options):
    return numbered(count, output_schema=BINS, **options)


def described(definitions):
    return {each["function"]["name"]: each["function"]["description"] for each in definitions}


def through_gateway(reach, conversation):
    return talk(mcp_server(reach, lambda _: Principal(Context(), "owner")), conversation)


def listed_by(reach):
    return {each.name: each for each in through_gateway(reach, lambda client: client.list_tools()).tools}


def run_code(code: str) -> str:
    """Run code on the build server."""
    return f"ran {code}"


@pytest.mark.parametrize("budget", [300, 600, 3000])
@pytest.mark.parametrize("count", [1, 200])
def test_a_route_has_all_of_run_code_and_each_tools_type_within_its_budget(make, budget, count):
    route = make(*widgets(count), code_mode=True, context_budget_tokens=budget).route("get_widget_0")
    shown = described(route.schemas())
    assert shown["run_code"] == RUN_CODE.description
    assert "get_widget_0" in shown
    assert all(TYPE in shown[name] for name in names(route.tools))
    assert route.tokens == sum(count_tokens(compact_json(each)) + 1 for each in route.schemas()) <= budget


def test_run_code_is_not_offered_to_a_caller_without_tools(make):
    settings = {"code_mode": True}
    reach = make(*widgets(2, scopes=["boss"]), **settings)
    assert "run_code" not in described(reach.route("get_widget_0").schemas())
    assert "run_code" in described(reach.route("Thanks!", context=Context(scopes=["boss"])).schemas())
    assert "run_code" not in listed_by(reach)
    assert not listed_by(make(direct=True, **settings))


def test_without_the_setting_there_is_no_run_code_and_no_type(make):
    reach = make(*widgets(40))
    seen = [reach.route("get_widget_0").schemas(), reach.call("find_tools", {"query": "get_widget_1"}).text]
    seen += [listed_by(reach), reach.call("get_widget_2", {}).text]
    assert not any(word in str(seen) for word in ("run_code", "->", "bins"))


def test_the_type_outlasts_a_description_that_is_cut(make):
    route = make(Tool("get_bins", "Count bins. " * 200, output_schema=BINS), code_mode=True).route("get_bins")
    text = described(map(with_short_description, route.schemas()))["get_bins"]
    assert TYPE in text
    assert len(text) <= MAX_DESCRIPTION


@pytest.mark.parametrize("exposure", ["sticky", "frozen", "all"])
def test_chat_lists_run_code_in_every_request_and_the_list_stays_the_same(make_agent, server, exposure):
    agent = make_agent(*widgets(3), code_mode=True, exposure=exposure)
    server.script = [calls("get_widget_0", {"code": "a"}), "Done."]
    for request in ("get_widget_0", "Thanks!", "get_widget_0 again"):
        agent.chat(request)
    shown = described(server.requests[0]["tools"])
    assert shown["run_code"] == RUN_CODE.description
    assert shown["get_widget_0"].endswith(TYPE)
    assert all(before["tools"] == after["tools"] for before, after in pairwise(server.requests))


def test_a_search_and_a_wrong_guess_give_the_types(make):
    reach = make(*widgets(40), *numbered(2, "gadget"), code_mode=True)
    found = reach.call("find_tools", {"query": "get_widget_7"}).text
    assert f"get_widget_7(code: string, page?: integer) {TYPE} Read widget 7" in found
    assert TYPE in reach.call("get_widget_8", {}).text


def test_the_rest_of_a_group_is_listed_with_types(make):
    reach = make(*widgets(20), *numbered(20, "gadget"), code_mode=True)
    assert reach.call("find_tools", {"query": "widget"}).text.count(TYPE) == 20


def test_asking_for_a_tool_by_name_gives_the_rest_of_a_long_type(make):
    wide = {"properties": {f"field_{n}": {"type": "string"} for n in range(80)}}
    reach = make(echo({}, name="get_row", output_schema=wide), code_mode=True)
    assert "field_79" not in described(reach.route("get_row").schemas())["get_row"]
    assert "field_79?: string}" in reach.call("find_tools", {"query": "get_row"}).text


def test_the_gateway_gives_types_in_its_directory_and_its_searches(make):
    reach = make(config(s=Scripted(tools=[tool("count", "Counts.", outputSchema=BINS)])), code_mode=True)
    listed = listed_by(reach)
    found = through_gateway(reach, lambda client: client.call_tool("find_tools", {"query": "s__count"}))
    assert listed["run_code"].annotations is None
    assert f") {TYPE} Counts" in listed["find_tools"].input_schema["properties"]["query"]["description"]
    assert json.loads(found.content[0].text.splitlines()[1])["description"] == f"Counts.\n{TYPE}"


def test_a_directory_with_no_room_for_return_types_keeps_its_signatures(make):
    on, off = (listed_by(make(*widgets(330), code_mode=mode))["find_tools"].input_schema for mode in (True, False))
    assert "get_widget_9(code,page?:integer)" in str(on)
    assert on == off


@pytest.mark.parametrize(
    ("options", "settings", "helpers"),
    [({}, {}, []), ({"risk": "high"}, {}, ["get_task"]), ({}, {"max_output_tokens": 500}, ["read_result"])],
)
def test_direct_mode_lists_run_code_and_what_its_result_may_point_to(make, options, settings, helpers):
    listed = listed_by(make(*widgets(1, **options), direct=True, code_mode=True, **settings))
    assert list(listed) == ["get_widget_0", "run_code", *helpers]
    assert listed["run_code"].annotations is None
    assert listed["get_widget_0"].description.endswith(TYPE)


def test_without_the_setting_a_tool_may_be_named_run_code(make):
    reach = make(Tool("run_code", "Runs.", {"properties": {"code": {}}}, run_code, risk="low"), direct=True)
    assert reach.call("run_code", {"code": "x"}).text == "ran x"
    assert described(reach.route("run_code").schemas()) == {"run_code": "Runs."}
    assert listed_by(reach)["run_code"].annotations.read_only_hint


def test_in_code_mode_the_name_cannot_be_added_or_loaded(make):
    reach = make(code_mode=True)
    with pytest.raises(DefinitionError, match="another name, or turn code_mode off"):
        reach.add(run_code, version="2")
    with pytest.raises(DefinitionError, match="another name, or turn code_mode off"):
        reach.load(write("tools.py", "def run_code(code: str): ..."))
    assert not reach.tools


def test_a_registered_run_code_is_an_error_only_for_a_reach_in_code_mode(closing):
    earlier = closing(Reach(ReachConfig(code_mode=True)))
    register(risk="low")(run_code)
    for use in (lambda: Reach(ReachConfig(code_mode=True)), lambda: earlier.call("run_code", {"code": "1"})):
        with pytest.raises(DefinitionError, match="while code_mode is on"):
            use()
    assert closing(Reach()).call("run_code", {"code": "x"}).text == "ran x"

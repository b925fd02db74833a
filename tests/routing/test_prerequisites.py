import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from agent_reach import Context, Tool
from tests.helpers import names, run_reach, tool_of, write
from tests.mcp_servers import Scripted, config, tool
from tests.sources.openapi.writing import document, fields, parameter, ref


@dataclass
class Member:
    id: str
    name: str


pytestmark = pytest.mark.usefixtures("encoder")


def defined(name, *required, about="", returns=(), **options):
    """A required parameter is written `name`, or `name: description`."""
    properties = {key: {"description": text} for key, _, text in (each.partition(": ") for each in required)}
    output = {"properties": {key: {} for key in returns}} if returns else None
    schema = {"properties": properties, "required": list(properties)}
    return Tool(name, about, schema, lambda **_: "done", output_schema=output, **options)


POINTS, FIND = defined("get_points", "member_id"), defined("find_member", "name")


@pytest.fixture
def first(make):
    """What is shown with the first of these tools, which the request names, and which alone is routed."""

    def first(*tools, saying="", **route):
        reach = make(*tools, defined("get_weather"), router_top_k=1)
        return names(reach.route(f"{saying} {tools[0].name}", **route).tools)[1:]

    return first


@pytest.mark.parametrize(
    ("dependent", "provider"),
    [
        (POINTS, FIND),
        (defined("getPoints", "memberId"), defined("searchMembers")),
        (defined("get_points", "member_no"), defined("get_by_phone", returns=["member_id"])),
        (defined("cancel_visit", "appt_id"), defined("list_appointments")),
        (defined("cancel_booking", "id"), defined("list_bookings")),
        (defined("stop_it", "ref: Rollout id"), defined("list_rollouts")),
        (defined("get_points", "who_id: From get_people."), defined("get_people")),
        (defined("get_points", "who_id", about="Call get_people first."), defined("get_people")),
        (defined("get_points", "hybh: 会员编号"), defined("cx_hy", about="查找会员")),
        (defined("积分查询", "会员号"), defined("查找会员")),
    ],
    ids=lambda each: each.name,
)
def test_a_lookup_is_inferred_from_a_required_id(first, dependent, provider):
    assert first(dependent, provider, defined("list_stores")) == [provider.name]


def test_a_return_annotation_says_what_a_tool_gives(first):
    def get_by_phone(phone: str) -> list[Member]: ...

    assert first(POINTS, tool_of(get_by_phone)) == ["get_by_phone"]


def test_a_return_annotation_that_cannot_be_used_costs_nothing():
    def get_it() -> "Missing": ...  # noqa: F821

    assert tool_of(get_it).output_schema is None


def test_an_mcp_output_schema_says_what_a_tool_gives(make):
    needing = tool("points", inputSchema={"type": "object", "properties": {"member_id": {}}, "required": ["member_id"]})
    giving = tool("whois", outputSchema=fields(member_id={}))
    reach = make(config(crm=Scripted(tools=[needing, giving, tool("other")])), router_top_k=1)
    assert names(reach.route("crm__points").tools) == ["crm__points", "crm__whois"]


def test_an_openapi_path_and_response_say_what_a_bare_id_is(make):
    def returning(name):
        schema = fields(results={"type": "array", "items": ref(name)})
        return {"200": {"description": "", "content": {"application/json": {"schema": schema}}}}

    paths = {
        "/albums/{id}/tracks": {"get": {"operationId": "tracks", "parameters": [parameter("id", "path")]}},
        "/a": {"get": {"operationId": "first", "responses": returning("Artist")}},
        "/b": {"get": {"operationId": "second", "responses": returning("Album")}},
    }
    schemas = {"Artist": fields(id={}), "Album": fields(id={}, sequel=ref("Album"))}
    Path("api.json").write_text(json.dumps(document(paths, components={"schemas": schemas})))
    assert names(make("api.json", router_top_k=1).route("tracks").tools) == ["tracks", "second"]


def test_the_search_is_preferred_and_a_chain_is_followed(first):
    others = defined("get_member_stats"), defined("get_member", "member_id"), defined("list_orders", "member_id")
    assert first(defined("cancel_order", "order_id"), *others, FIND) == ["list_orders", "find_member"]


@pytest.mark.parametrize(
    "provider",
    [
        defined("create_member", returns=["member_id"]),
        defined("enrol_member", returns=["member_id"]),
        defined("find_member", risk="medium"),
        defined("find_member", scopes=["crm"]),
    ],
)
def test_only_a_permitted_tool_that_is_known_to_read_is_inferred(first, provider):
    assert first(defined("get_points", "member_id", about=f"See {provider.name}."), provider) == []


def test_the_next_best_is_taken_where_the_best_is_not_permitted(first):
    tools = POINTS, defined("find_member", scopes=["crm"]), defined("list_members")
    assert first(*tools) == ["list_members"]
    assert first(*tools, context=Context(scopes=["crm"])) == ["find_member"]


@pytest.mark.parametrize("saying", ["M10086还有多少", "member 8812", "会员号是8812", "member_id: 7", "for 77120034"])
def test_it_is_left_out_when_the_request_gives_the_value(first, saying):
    assert first(POINTS, FIND, saying=saying) == []


@pytest.mark.parametrize(
    "saying",
    [
        "王芳还有多少",
        "手机13800000417",
        "since 2026-03-01",
        "够不够100000元",
        "尾号7721",
        "new phone 555-0101",
        "京A12345",
        "plate 7ABC123",
        "give the member 200 off",
        "3号",
    ],
)
def test_other_numbers_are_not_taken_for_the_value(first, saying):
    assert first(POINTS, FIND, saying=saying) == ["find_member"]


def test_the_value_of_one_id_does_not_stand_for_another(first):
    tools = defined("cancel_order", "order_id"), defined("list_orders", "member_id"), FIND
    assert first(*tools, saying="M10086") == ["list_orders"]
    assert first(*tools, saying="SO-2291") == []


@pytest.mark.parametrize(
    "history",
    [["Who is member M10086?"], ["Who is she?", {"role": "tool", "content": '{"member_id": "M10086"}'}]],
)
def test_it_is_left_out_when_the_history_gives_the_value(first, history):
    assert first(POINTS, FIND, history=history) == []


@pytest.mark.parametrize(
    ("saying", "shown"), [("王芳呢", []), ("那李强呢", ["find_member"]), ("and Tom's", ["find_member"])]
)
def test_the_history_gives_no_value_for_somebody_new(make, saying, shown):
    reach = make(POINTS, FIND, defined("get_weather"), router_top_k=1)
    route = reach.route(f"{saying} get_points", history=["王芳是会员M10086"])
    assert names(route.tools)[1:] == shown


def test_it_is_left_out_when_the_conversation_has_used_the_value(make):
    reach = make(POINTS, FIND, defined("get_level", "member_id"), router_top_k=1)
    assert names(reach.route("get_level", conversation="c").tools) == ["get_level", "find_member"]
    reach.call("get_level", {"member_id": "M1"}, conversation="c")
    assert names(reach.route("get_points", conversation="c").tools) == ["get_points"]


def test_needs_states_them_all_and_may_name_a_writer(first):
    assert first(defined("get_points", "member_id", needs=["create_session"]), FIND, defined("create_session")) == [
        "create_session"
    ]
    assert first(defined("get_points", "member_id", needs=[]), FIND) == []


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("t.yaml", "- {name: get_points, needs: [whois], outputSchema: {type: integer}}\n- name: whois\n- name: other"),
        (
            "t.toolspec",
            'Tool: get_points\nDescription: x\nNeeds: whois\nOutput schema: {"type": "integer"}\n'
            "Tool: whois\nDescription: x\nNeeds: an API key\nTool: other\nDescription: x",
        ),
    ],
)
def test_a_file_can_state_needs_and_the_output_schema(make, file, text):
    reach = make(write(file, text), router_top_k=1)
    assert names(reach.route("get_points").tools) == ["get_points", "whois"]
    assert reach.tools["get_points"].output_schema == {"type": "integer"}
    assert reach.tools["whois"].needs == ()


def test_a_need_that_does_not_exist_is_warned_of_and_a_circle_ends(first, caplog):
    assert first(defined("get_a", needs=["get_b", "get_bee"]), defined("get_b", needs=["get_a"])) == ["get_b"]
    assert "get_a needs 'get_bee', but there is no such tool. Did you mean 'get_b'?" in caplog.text


def test_a_prerequisite_goes_before_a_lesser_match_when_the_budget_is_short(make):
    lesser = defined("get_level", *(f"field_{number}" for number in range(20)))
    tools = POINTS, defined("find_member", *(f"field_{number}" for number in range(20))), lesser, defined("get_sky")
    route = make(*tools, directory=False, router_top_k=2, context_budget_tokens=650).route("get_points get_level")
    assert names(route.tools) == ["get_points", "find_member"]
    assert route.selection.left_out == ["get_level"]


def test_find_tools_brings_them_too(make):
    reach = make(POINTS, FIND, defined("get_weather"), router_top_k=1)
    assert names(reach.call("find_tools", {"query": "how many points"}).value.tools) == ["get_points", "find_member"]


@pytest.mark.slow
def test_reach_route_says_why_each_tool_is_there():
    write(
        "t.yaml",
        "- {name: get_points, parameters: {properties: {member_id: {}}, required: [member_id]}}\n- name: find_member",
    )
    asking = ["route", "how many points", "-t", "t.yaml", "--top-k", "1"]
    assert "it gives member_id for get_points" in run_reach(*asking).stdout
    assert json.loads(run_reach(*asking, "--json").stdout)["reasons"] == {
        "get_points": "it matches the request",
        "find_member": "it gives member_id for get_points",
    }

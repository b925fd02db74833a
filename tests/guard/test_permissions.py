from agent_reach import Context, Tool
from tests.helpers import echo


def test_every_scope_is_needed_at_call_time(make):
    reach = make(echo({}, scopes=["read", "admin"]))
    held = [None, Context(scopes=["read"]), Context(scopes=["read", "admin", "more"])]
    assert [reach.call("echo", context=context).status for context in held] == ["refused", "refused", "ok"]


def test_a_rule_is_asked_again_for_each_call(make):
    switch = {"on": True}
    reach = make(echo({}, available_when=lambda context: switch["on"]))
    assert reach.call("echo").status == "ok"
    switch["on"] = False
    assert reach.call("echo").status == "refused"


def test_a_broken_or_async_rule_refuses(make):
    async def always(context):
        return True

    reach = make(
        echo({}, name="a", available_when=lambda c: c.data["absent"]), echo({}, name="b", available_when=always)
    )
    assert [reach.call(name).status for name in "ab"] == ["refused", "refused"]


def test_an_unknown_tool_suggests_only_what_the_caller_may_use(make):
    reach = make(Tool("get_weather"), Tool("get_salaries", scopes=["hr"]))
    assert reach.call("get_wether").status == "invalid"
    assert "Did you mean 'get_weather'" in reach.call("get_wether").text
    assert "get_salaries" not in reach.call("get_salary").text


def test_a_refusal_does_not_reveal_the_parameters(make):
    assert "employee" not in make(echo({"employee": {}}, ["employee"], scopes=["hr"])).call("echo").text

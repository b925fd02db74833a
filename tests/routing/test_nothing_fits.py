import pytest

from agent_reach import Tool
from tests.helpers import SHOP, names

LOG = "".join(f"2024-03-01 12:00:{n:02} WARN worker-{n} heartbeat missed, queue depth {n * 7}\n" for n in range(60))


@pytest.mark.parametrize(
    "request_text",
    [
        "hey",
        "Thanks!\nBye\nSee you\nGood night",
        "您好呀",
        "多谢，拜拜",
        "Thanks a lot, bye!",
        "你叫什么名字",
    ],
)
def test_small_talk_gets_only_the_directory(shop, request_text):
    route = shop.route(request_text)
    assert [schema["function"]["name"] for schema in route.schemas()] == ["call_tool", "find_tools"]
    assert route.confidence < 0.1


@pytest.mark.parametrize(
    "request_text",
    [
        "Prove that there are infinitely many prime numbers, and explain the idea behind each step of the proof.",
        "请写一首关于秋天落叶和思念故乡的七言绝句，并解释每一句的含义",
    ],
)
def test_a_foreign_request_gets_the_nearest_tools_unless_a_cut_off_is_set(shop, make, request_text):
    assert shop.route(request_text).tools
    assert make(SHOP, router_cutoff=0.3).route(request_text).tools == []


@pytest.mark.parametrize(
    ("request_text", "tool"),
    [
        ("你好，查一下订单", "query_recent_orders"),
        ("Good morning! Any flights?", "search_flights"),
        ("退款", "refund_order"),
    ],
)
def test_a_short_or_polite_request_is_no_small_talk(shop, request_text, tool):
    assert tool in names(shop.route(request_text).tools)


def test_small_talk_that_a_tool_is_for_gets_it(shop):
    shop.add(Tool("tell_joke", "Tell a joke."))
    assert names(shop.route("讲个笑话").tools)[0] == "tell_joke"


def test_the_cut_off_can_be_set_and_spares_core_tools(make, encoder):
    assert make(SHOP, router_cutoff=0).route("hey").tools
    strict = make(SHOP, router_cutoff=1)
    strict.add_overrides("check_coupon", priority="core")
    assert names(strict.route("杭州天气").tools) == ["check_coupon"]


def test_a_bare_yes_keeps_the_tool_of_the_turn_before(shop):
    assert "refund_order" in names(shop.route("好的", history=["我要给订单O-1001退款"]).tools)


@pytest.mark.parametrize(
    "template",
    [
        "{log}{ask}",
        "{ask}\n{log}",
        "{log}{ask}\n{log}",
        "{huge}{ask}",
        "{short}{ask}",
        "{unbroken} {ask}",
        "Hi,\n{ask}\n{log}",
        "{log}{ask}\nThanks!",
    ],
)
@pytest.mark.parametrize("ask", ["Will it rain in Hangzhou tomorrow?", "顺便问一下，明天杭州会下雨吗"])
def test_an_ask_beside_a_pasted_log_is_found(shop, template, ask):
    pasted = {
        "log": LOG[:3000] + "\n",
        "huge": LOG * 500,
        "short": LOG[:330] + "\n",
        "unbroken": LOG.replace("\n", " "),
    }
    assert "get_weather" in names(shop.route(template.format(ask=ask, **pasted)).tools)

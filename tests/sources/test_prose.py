from typing import Annotated, Literal

import pytest
from pydantic import Field

from tests.helpers import tool_of


def function_with(hint, description, **default):
    def probe(value: hint):
        return value

    probe.__doc__ = f"Probe.\n\nArgs:\n    value: {description}"
    probe.__defaults__ = tuple(default.values())
    return probe


def stated(hint, description, **default):
    schema = tool_of(function_with(hint, description, **default)).parameters["properties"]["value"]
    return {key: held for key, held in schema.items() if key not in ("type", "description", "default")}


@pytest.mark.parametrize(
    ("hint", "description", "expected"),
    [
        (int, "取值范围1-10", {"minimum": 1, "maximum": 10}),
        (int, "数量，取值范围：１～１０", {"minimum": 1, "maximum": 10}),
        (int, "在1到5之间", {"minimum": 1, "maximum": 5}),
        (float, "Between -1.5 and 1.5.", {"minimum": -1.5, "maximum": 1.5}),
        (int, "How many (1-100)", {"minimum": 1, "maximum": 100}),
        (int, "查询天数，默认7天，最大30", {"maximum": 30}),
        (int, "天数，不超过90天", {"maximum": 90}),
        (int, "Rows, at most 30", {"maximum": 30}),
        (int, "At least 2 and no more than 1,000.", {"minimum": 2, "maximum": 1000}),
        (float, "金额，必须大于0", {"exclusiveMinimum": 0}),
        (str, "标题，最多20个字", {"maxLength": 20}),
        (str, "At least 8 characters.", {"minLength": 8}),
        (list[str], "At most 3 items.", {"items": {"type": "string"}, "maxItems": 3}),
        (str, "可选 pending/shipped/completed", {"enum": ["pending", "shipped", "completed"]}),
        (str, "舱位，可选值：经济舱、商务舱，默认经济舱", {"enum": ["经济舱", "商务舱"]}),
        (str, "one of a, b", {"enum": ["a", "b"]}),
        (str, "Order. Either 'asc' or 'desc'.", {"enum": ["asc", "desc"]}),
        (int, "One of 1, 7 or 30.", {"enum": [1, 7, 30]}),
        (list[str], "One of red, blue.", {"items": {"type": "string", "enum": ["red", "blue"]}}),
        (str, "语言，例如zh-CN、en-US", {"examples": ["zh-CN", "en-US"]}),
        (str, "A city, e.g. Oslo, Lima.", {"examples": ["Oslo", "Lima"]}),
        (str, "One of red, blue, etc.", {"examples": ["red", "blue"]}),
    ],
)
def test_a_stated_limit_becomes_schema(hint, description, expected):
    assert stated(hint, description) == expected


@pytest.mark.parametrize(
    ("hint", "description"),
    [
        (str, "最好不超过15个字"),
        (int, "建议取值1-10"),
        (int, "Usually at most 30."),
        (int, "At most 30 for free accounts."),
        (int, "If paging is on, at most 30."),
        (int, "Timeout in seconds, at most 5 minutes."),
        (int, "最多2位小数"),
        (int, "最大10万"),
        (int, "例如1-10"),
        (str, "日期，例如2024-01-31到2024-02-01之间的任意一天的订单"),
        (str, "可选，备注信息"),
        (str, "可选参数，默认为空"),
        (str, "One of the customer's addresses."),
        (str, "Must be YYYY/MM/DD"),
        (str, "Comma separated, one of a, b"),
        (str, "At most 30."),
    ],
)
def test_advice_and_doubt_add_no_limit(hint, description):
    assert stated(hint, description).keys() <= {"examples"}


def test_an_annotation_wins_over_prose():
    assert stated(Annotated[int, Field(le=50)], "取值范围1-10") == {"minimum": 1, "maximum": 50}
    assert stated(Literal["x", "y"], "one of a, b") == {"enum": ["x", "y"]}


def test_prose_that_the_default_contradicts_is_not_believed():
    assert stated(int, "at most 30", default=100) == {}
    assert stated(str, "one of a, b", default="all") == {}
    assert stated(int, "At least 1, or 0 for no limit.") == {}


def test_a_stated_limit_is_enforced_and_null_stays_allowed(make):
    reach = make(function_with(int | None, "取值范围1-10"))
    statuses = [reach.call("probe", {"value": value}).status for value in (0, 1, 10, 11, None)]
    assert statuses == ["invalid", "ok", "ok", "invalid", "ok"]

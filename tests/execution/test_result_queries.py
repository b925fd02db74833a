import json
import re

import pytest

from agent_reach import Tool
from agent_reach.execution import result_queries, results
from agent_reach.text import count_tokens
from agent_reach.types.context import ConversationKey
from tests.mcp_servers import Scripted, config

ROWS = [{"id": number, "名称": f"商品 {number}"} for number in range(300)]
ERRORS = {17: "[ERROR] disk full", 300: "错误：连接超时", 600: "[error] code 503"}
LOG = "".join(f"{ERRORS.get(number, f'[INFO] request {number} served')}\n" for number in range(1, 601))


@pytest.fixture
def reader(make):
    def reader(value=None, source=None, name="get_it", **settings):
        reach = make(source or Tool(name, handler=lambda: value), **settings)
        first = reach.call(name)
        return lambda **asked: reach.call("read_result", {"result_id": first.result_id, **asked})

    return reader


def lines_of(outcome):
    return outcome.text.split("\n")[:-1]


def test_a_search_gives_numbered_lines_with_their_neighbours_and_a_count(reader):
    assert reader(LOG)(search="[error]").text.split("\n") == [
        "16- [INFO] request 16 served",
        "17: [ERROR] disk full",
        "18- [INFO] request 18 served",
        "599- [INFO] request 599 served",
        "600: [error] code 503",
        "[Page 1 of 1. Lines that match: 2. This is the end.]",
    ]


@pytest.mark.parametrize(
    ("query", "numbers"),
    [("超时", [300]), ("error|错误", [17, 300, 600]), (r"code 5\d\d$", [600]), ("^错.：", [300]), (r"full\s+\[", [])],
)
def test_a_search_takes_chinese_and_patterns_and_stays_within_a_line(reader, query, numbers):
    text = reader(LOG)(search=query).text
    assert [int(each) for each in re.findall(r"^(\d+):", text, re.MULTILINE)] == numbers
    assert f": {len(numbers)}." in text


def test_a_search_of_json_gives_items_and_covers_what_is_around_them(reader):
    read = reader({"rows": ROWS, "cursor": "next-9"})
    assert lines_of(read(search="商品 299")) == ['300: {"id":299,"名称":"商品 299"}']
    assert "next-9" in lines_of(read(search="cursor"))[0]


def test_a_long_line_is_shown_around_each_match(reader):
    read = reader("字" * 10_920 + "needle one" + "字" * 50_000 + "needle two")
    assert [re.sub("字+", "_", line) for line in lines_of(read(search="needle"))] == [
        "1: …_needle one_…",
        "1: …_needle two",
    ]


def test_a_long_answer_has_pages_that_say_how_to_go_on(reader):
    read = reader(LOG, max_output_tokens=500)
    first = read(search="served").text
    total = int(re.search(r'Page 1 of (\d+)\. Lines that match: 597\..*search="served", page=2', first)[1])
    pages = [read(search="served", page=number) for number in range(1, total + 1)]
    assert sum(len(lines_of(page)) for page in pages) == 600
    assert max(count_tokens(page.text) for page in pages) <= 500


def test_a_pattern_that_would_backtrack_for_ever_is_answered(reader):
    assert reader("a" * 50_000 + "!")(search="(a+)+$").text == "[Lines that match: 0.]"


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ({"search": "(?<=a)b"}, "no valid RE2 pattern"),
        ({"search": "x" * 1001}, "1000 characters"),
        ({"search": ".{999}" * 9}, "too complex"),
        ({"select": "rows[*].名称"}, "double quotes"),
        ({"select": 'rows[?"名称" != "商品 1"].id'}, "text as '商品 1'"),
        ({"select": "rows[?id == true]"}, "as `true`"),
        ({"select": "items"}, "has the keys rows"),
        ({"select": "sum(rows)"}, "must be given: array-number"),
        ({"select": "nope(rows)"}, "Unknown function"),
        ({"select": "rows[?id > 'a']"}, "does not fit the types"),
        ({"select": "|".join(["[@,@]"] * 60)}, "too much data"),
        ({"select": "|".join(["{a:@,b:@}"] * 60)}, "too much data"),
        ({"select": 'join(to_string(@), rows[*]."名称")'}, "too much data"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_query_that_cannot_be_answered_says_why(reader, monkeypatch, asked, reason):
    monkeypatch.setattr(result_queries, "_MAX_BUILT_CHARACTERS", 500_000)
    outcome = reader({"rows": ROWS})(**asked)
    assert (outcome.status, reason in outcome.text) == ("failed", True), outcome.text


@pytest.mark.parametrize("asked", [{"search": "商品"}, {"select": "[*].id"}])
def test_a_query_ends_when_its_time_is_up(reader, monkeypatch, asked):
    for module in (result_queries, results):
        monkeypatch.setattr(module, "MAX_SECONDS", -1)
    assert "takes too long" in reader(ROWS)(**asked).text


@pytest.mark.parametrize(
    ("value", "path"),
    [
        (ROWS, ""),
        ({"rows": ROWS, "more": ROWS}, "more"),
        (json.dumps({"rows": ROWS}, indent=2), "rows"),
        ("\n".join(map(json.dumps, ROWS)), ""),
    ],
    ids=["list", "two lists", "json text", "json lines"],
)
def test_fields_are_selected(reader, value, path):
    assert lines_of(reader(value)(select=f'{path}[?id > `297`]."名称"')) == ['["商品 298","商品 299"]']


def test_a_field_may_be_compared_with_null_or_with_a_field_that_some_items_have(reader):
    read = reader([*ROWS, {"id": 300, "parent": 300}])
    assert lines_of(read(select="[?id == parent].id")) == lines_of(read(select="[?parent != null].id")) == ["[300]"]


@pytest.mark.parametrize("text", [LOG + '{"id": 1}', "2024-01-02\n" * 2000], ids=["last line", "dates"])
def test_text_that_only_has_some_json_is_not_selected_from(reader, text):
    assert "not JSON" in reader(text)(select="@").text


@pytest.mark.parametrize(
    ("texts", "structured", "selections"),
    [
        (["Here are the rows."], {"rows": ROWS, "total": 300}, ["rows[7].id"]),
        ([json.dumps(row, indent=2) for row in ROWS], {"result": ROWS}, ["result[7].id", "[7].id"]),
    ],
    ids=["after prose", "wrapped"],
)
def test_structured_content_is_selected_from(reader, texts, structured, selections):
    sent = {"content": [{"type": "text", "text": text} for text in texts], "structuredContent": structured}
    read = reader(source=config(s=Scripted(result=sent)), name="s__a")
    assert all(lines_of(read(select=each)) == ["7"] for each in selections)


@pytest.mark.parametrize("value", [LOG, ROWS, "a1" * 2000 + "字😀" * 999], ids=["lines", "items", "dense"])
def test_every_page_gives_the_true_number_of_pages_and_fits(reader, monkeypatch, value):
    monkeypatch.setattr(results, "COUNTED_TOKENS", 1000)
    read = reader(value, max_output_tokens=400)
    total = int(re.search(r"There are (\d+) pages", read().text)[1])
    pages = [read(page=number).text for number in range(1, total + 1)]
    assert all(f"There are {total} pages" in page and count_tokens(page) <= 400 for page in pages)
    assert pages[-1].endswith("This is the end.]")


def test_counting_the_pages_of_a_huge_result_reads_only_its_beginning():
    counted = []
    paged = results.PagedResult.of(LOG * 300, 2000, is_text=True, count=lambda text: counted.append(len(text)) or 1)
    assert paged.page_count > 1000
    assert sum(counted) < len(paged.body) / 5


def test_a_result_of_an_earlier_release_is_read_and_searched_but_not_passed_on(make):
    reach = make(Tool("get_size", handler=lambda text: len(text)))
    head = {"body": "", "page_tokens": 1940, "opening": "", "closing": "", "clipped": False}
    result_id = reach.engine.state.stores.results.add(ConversationKey("", "", ""), f"{json.dumps(head)}\n{LOG}")
    assert re.search(r"\[Page 2: .* There are \d pages", reach.call("read_result", {"result_id": result_id}).text)
    assert "17: [ERROR]" in reach.call("read_result", {"result_id": result_id, "search": "disk"}).text
    assert "cannot be passed on" in reach.call("get_size", {"text": f"@reach-result:{result_id}"}).text

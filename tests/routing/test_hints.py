import json

import pytest

from agent_reach import ConfigError, Tool
from tests.helpers import SHOP, names, write

JARGON = "do a Marco Polo on this one"
FORMS = {
    "h.yaml": f"tools:\n  check_coupon:\n    examples: [{JARGON}, 404]\n    needs: sales_report\n",
    "bare.yml": f"check_coupon:\n  Examples: {JARGON}\n  summary:\n",
    "h.jsonl": json.dumps({"name": "check_coupon", "examples": [JARGON], "needs": []}) + "\n\n",
}


@pytest.mark.parametrize("file", FORMS)
def test_hints_find_a_tool(make, encoder, file):
    assert make(SHOP, hints=write(file, FORMS[file])).search("please do a Marco Polo")[0].name == "check_coupon"


def test_hints_affect_routing_only(make):
    hints = write("h.yaml", "get_a: {summary: Marco Polo, examples: [Marco Polo], needs: [get_b], risk: high}")
    tools = [Tool(f"get_{letter}", handler=lambda: "ran") for letter in "abc"]
    reach = make(*tools, hints=hints, encoder="keywords", router_top_k=1)
    route = reach.route("Marco Polo")
    assert names(route.tools) == ["get_a", "get_b"]
    assert "Marco" not in json.dumps(route.schemas())
    assert reach.call("get_a").value == "ran"


def test_the_path_in_the_settings_starts_from_their_file(make, monkeypatch):
    write("project/h.yaml", FORMS["bare.yml"])
    monkeypatch.setenv("REACH_CONFIG", str(write("project/reach.toml", 'hints = "h.yaml"\nencoder = "keywords"')))
    assert make(SHOP).search("Marco Polo")[0].name == "check_coupon"


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "does not exist. Write it with: reach enrich"),
        ("a: {exampels: [x]}", "a has the unknown field 'exampels'. Did you mean 'examples'?"),
        ("a:\n  examples:\n    - error: disk full", "Put quotes around a text that has a colon"),
        ("a: {risk: severe}", "risk of a must be one of low, medium, high"),
        ("tools: {a: {}}\nb: {}", "'b' stands at the top level"),
        ("- {name: a}\n- {name: a}", "hints for a twice"),
        ("- {summary: x}", "no 'name' to say which tool"),
        ("a: [", "line 1"),
    ],
)
def test_a_mistake_in_the_file_is_named(make, text, complaint):
    with pytest.raises(ConfigError) as raised:
        make(hints=write("h.yaml", text) if text else "h.yaml")
    assert complaint in str(raised.value)

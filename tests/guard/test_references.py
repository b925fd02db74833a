import json
import re
from dataclasses import replace

import pytest

from agent_reach import Context, ReachToolError, Tool
from agent_reach.execution import results
from agent_reach.state import results as store
from tests.helpers import echo
from tests.model_server import calls

ROWS = [{"id": number, "name": f"商品 {number}"} for number in range(300)]
TEXT = "".join(f"classified {number}\n" for number in range(900))
STRING = {"type": "string"}


def source(value, name="get_it"):
    return Tool(name, "Gets it.", {"properties": {}}, lambda: value)


def reference(reach, name="get_it", arguments=None, **caller):
    return re.search(r"@reach-result:\w+", reach.call(name, arguments, **caller).text)[0]


@pytest.mark.parametrize(
    "text",
    [TEXT, f" \r\n{TEXT}\0\r\n\n", f"{TEXT}\uffff\0", json.dumps({"z": ROWS, "a": ROWS}, indent=3) + "\n"],
    ids=["final newline", "crlf and nul", "uffff", "json"],
)
def test_text_is_passed_exactly_and_without_the_guards_note(make, text):
    reach = make(source(text), echo({"text": STRING}))
    assert reach.call("echo", {"text": reference(reach, arguments={"extra": 1})}).value == {"text": text}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("value", "schema", "selection", "expected"),
    [
        (ROWS, {"type": "array"}, "", ROWS),
        (ROWS, {}, "", ROWS),
        (ROWS, STRING, "", json.dumps(ROWS, ensure_ascii=False, separators=(",", ":"))),
        (json.dumps(ROWS), {"type": "array"}, "", ROWS),
        (json.dumps(ROWS), {}, "", json.dumps(ROWS)),
        (ROWS, {"type": "number"}, "#[7].id", 7),
        (ROWS, STRING, "#[7].name", "商品 7"),
        (ROWS, STRING, "#[:2].id", "[0,1]"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_value_at_any_depth_takes_the_form_of_its_parameter(make, strict, value, schema, selection, expected):
    nested = {"type": "array", "items": {"type": "object", "properties": {"it": schema}}}
    reach = make(source(value), echo({"all": nested}), strict_schema=strict)
    assert reach.call("echo", {"all": [{"it": reference(reach) + selection}]}).value == {"all": [{"it": expected}]}


def test_a_reference_is_found_in_arguments_that_need_converting(make):
    reach = make(source(TEXT), echo({"texts": {"type": "array", "items": STRING}}))
    given = json.dumps({"arguments": {"texts": json.dumps([reference(reach)])}})
    assert reach.call("call_tool", {"name": "echo", "arguments": given}).value == {"texts": [TEXT]}


def test_other_data_and_a_page_that_is_passed_on_stay_as_they_are(make):
    reach = make(source(TEXT), echo({"it": {}}))
    page = reach.call("get_it")
    literals = [{"$ref": page.result_id}, "{{x}}", page.result_id, page.text, "Write @reach-result:r_0123456789 here."]
    assert reach.call("echo", {"it": literals}).value == {"it": literals}


@pytest.mark.parametrize(
    ("form", "reason"),
    [("See {}.", "whole value"), ("{} and more", "and no more"), ("{}#nope", "gives null"), ("{}#[", "not a valid")],
)
def test_a_reference_that_is_written_wrongly_does_not_pass_as_text(make, form, reason):
    reach = make(source(ROWS), echo({"text": STRING}))
    outcome = reach.call("echo", {"text": form.format(reference(reach))})
    assert (outcome.status, reason in outcome.text) == ("invalid", True)


def test_anothers_result_is_refused_in_the_same_words_as_an_evicted_one(make, monkeypatch):
    reach, own = make(source(TEXT), echo({"text": STRING})), {"context": Context(user="u1"), "conversation": "c"}
    given = {"text": reference(reach, **own)}
    others = [{"conversation": "d"}, {"context": Context(user="u2")}, {"context": Context(user="u1", tenant="t")}]
    outcomes = [reach.call("echo", given, **own | other) for other in others]
    monkeypatch.setattr(store, "MAX_RESULTS", 1)
    reach.call("get_it")
    outcomes.append(reach.call("echo", given, **own))
    assert len({(outcome.status, outcome.text) for outcome in outcomes}) == 1
    assert "no stored result" in outcomes[0].text


def test_a_clipped_result_is_neither_offered_nor_passed_in_part(make, monkeypatch):
    monkeypatch.setattr(results, "MAX_CHARACTERS", len(TEXT) - 1)
    reach = make(source(TEXT), echo({"text": STRING}))
    first = reach.call("get_it")
    assert "@reach-result" not in first.text
    assert "not stored whole" in reach.call("echo", {"text": f"@reach-result:{first.result_id}"}).text


def test_the_size_limit_applies_after_substitution(make):
    reach = make(source(TEXT), echo({"texts": {}}))
    assert "longer than 4,000,000" in reach.call("echo", {"texts": [reference(reach)] * 400}).text


def test_what_a_middleware_redacts_is_not_passed(make):
    async def redact(call, proceed):
        outcome = await proceed()
        return replace(outcome, text=outcome.text.replace("商品", "x")) if call.name == "get_it" else outcome

    reach = make(source(ROWS), echo({"text": STRING}))
    reach.use(redact)
    assert reach.call("echo", {"text": reference(reach) + "#[7].name"}).value == {"text": "x 7"}


@pytest.mark.parametrize(
    "schema",
    [{"type": "integer"}, {"enum": ["a"]}, STRING | {"pattern": "^a$"}, STRING | {"maxLength": 9}, {"not": STRING}],
    ids=str,
)
def test_a_value_is_validated_and_the_error_does_not_quote_it(make, schema):
    reach = make(source(TEXT), echo({"it": schema, "n": {"type": "integer"}}))
    outcome = reach.call("echo", {"it": reference(reach), "n": "many"})
    assert (outcome.status, "classified" in outcome.text, 'got "many"' in outcome.text) == ("invalid", False, True)


@pytest.mark.parametrize("error", [ReachToolError, ValueError])
def test_a_tools_error_does_not_bring_the_value_back(make, error):
    def check_it(text: str):
        raise error(f"Cannot use {text!r}.")

    reach = make(source(TEXT), check_it)
    outcome = reach.call("check_it", {"text": reference(reach)})
    assert ("Cannot use @reach-result:" in outcome.text, "classified" in outcome.text) == (True, False)


def test_an_approver_sees_the_value_and_it_runs_once_substituted_after_eviction(make, state, monkeypatch):
    held, tools = {"text": TEXT}, [source(TEXT, "get_other"), echo({"it": {}}, risk="high")]
    reach = make(source(held), *tools, state=state)
    held["link"] = reference(reach, "get_other")
    waiting = reach.call("echo", {"it": f"@reach-result:{reach.call('get_it').result_id}"})
    monkeypatch.setattr(store, "MAX_RESULTS", 1)
    reach.call("get_other")
    other = make(*tools, state=state)
    assert [each.arguments for each in other.pending()] == [{"it": held}]
    assert other.approve(waiting.id).value == {"it": held}


def test_an_approver_cannot_add_a_reference(make):
    reach = make(source(TEXT), echo({"text": STRING}, risk="high"))
    outcome = reach.approve(reach.call("echo", {"text": "a"}).id, arguments={"text": reference(reach)})
    assert (outcome.status, len(reach.pending())) == ("invalid", 1)


@pytest.mark.parametrize("edit", [None, {"to": "b"}, {"text": TEXT + "!"}], ids=["as asked", "other field", "value"])
def test_the_model_is_not_told_the_value_of_an_approved_call(make_agent, server, edit):
    sent = []

    def send_it(text: str, to: str) -> None:
        """Send it."""
        sent.append(text)

    def sending(request):
        return calls("send_it", {"text": re.search(r"@reach-result:\w+", server.texts("tool")[0])[0], "to": "a"})

    agent = make_agent(source(TEXT), send_it, overrides={"send_it": {"risk": "high"}})
    server.script = [calls("get_it"), sending, "It waits.", "Sent."]
    (waiting,) = agent.chat("get_it, then send_it").pending
    agent.reach.approve(waiting.id, arguments=edit and waiting.arguments | edit)
    agent.resume()
    report = server.texts("user")[-1]
    assert sent == [(edit or {}).get("text", TEXT)]
    assert ("@reach-result:" in report, "classified" in report) == (True, False)


@pytest.mark.parametrize("count", [1, 2])
def test_a_program_passes_a_reference_and_its_reports_leave_the_value_out(make, count):
    reach = make(source(TEXT), echo({"text": STRING, "n": {}}, risk="high"), code_mode=True)
    call = f"call_tool('echo', {{'text': '{reference(reach)}', 'n': n}})"
    code = f"import asyncio\nprint(len((await asyncio.gather(*[{call} for n in range({count})]))[0]['text']))\n1 / 0"
    paused = reach.call("run_code", {"code": code})
    assert "classified 899" in json.dumps(paused.arguments)
    failed = reach.approve(paused.id)
    assert (str(len(TEXT)) in failed.text, "classified" in paused.text + failed.text) == (True, False), failed.text

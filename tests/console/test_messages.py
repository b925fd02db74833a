"""Messages from real runs, as a Chinese page and a page for approvers show them."""

import json
import re
import sys
import threading
import time
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import Annotated
from uuid import UUID

import pytest
from pydantic import AfterValidator, AwareDatetime, Field, HttpUrl, PastDate
from pydantic_core._pydantic_core import list_all_errors

from agent_reach import ModelError, ReachToolError, StateError, Tool
from agent_reach.evals.lint import lint
from agent_reach.server.console.messages import message_templates, translate_message
from agent_reach.text import has_chinese
from tests.console.reading import words
from tests.helpers import ROOT, echo, sql, wait_until, write


def chinese(text, *theirs):
    """Translate a message, and check that it keeps what others wrote, and has no other two English words in a row."""
    for for_person in (True, False):
        ours = translated = translate_message("zh", text, for_person=for_person)
        for each in theirs:
            assert each in translated
            ours = ours.replace(each, "")
        assert has_chinese(ours), text
        assert not re.search(r"(?<!reach )\b(?!reach )[A-Za-z]+,? [a-z]+\b(?!:)", ours), translated
    return translated


def raising(error, name, **options):
    def handler():
        raise error

    return Tool(name, "Fails.", handler=handler, **options)


def test_the_findings_of_every_lint_rule(make, encoder):
    limited = {"n": {"type": "integer", "description": "At most 5."}, "s": {"pattern": "("}}
    choices = {"code": {"description": "A code.", "enum": [f"code-{n}" for n in range(900)]}}
    hints = {"send_fax": {"risk": "low", "needs": ["get_sons"], "stamp": "old"}, "gone": {"risk": "low"}}
    tools = [
        Tool("get_it", needs=["nothing"]),
        Tool("get_songs", "Gets the song.", {"properties": limited}),
        Tool("get_tunes", "Gets the song.", {"properties": choices}, priority="core"),
        Tool("meter", "The gas meter. " * 80),
        Tool("send_fax", "Faxes a page."),
        Tool("tidy", "Deletes old backups."),
    ]
    findings = lint(make(*tools, hints=write("hints.yaml", json.dumps({"tools": hints})), router_top_k=1))
    source = (ROOT / "src/agent_reach/evals/lint.py").read_text("utf-8")
    assert {finding.rule for finding in findings} == set(re.findall(r'Finding\([^\n]*?, "([a-z-]+)", ', source))
    for finding in findings:
        chinese(finding.problem, *(["At most 5"] if finding.rule == "unenforced-limit" else []))
        chinese(finding.fix)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": ["integer", "null"]}, "x"),
        ({"enum": ["red", "green"]}, "gren"),
        ({"maximum": 1.5}, 2),
        ({"minimum": -1}, -2),
        ({"exclusiveMaximum": 1}, 1),
        ({"exclusiveMinimum": 1}, 1),
        ({"maxLength": 1}, "ab"),
        ({"minLength": 3}, "ab"),
        ({"maxItems": 1}, [1, 2]),
        ({"minItems": 1}, []),
        ({"pattern": "^a$"}, "b" * 200),
        ({"multipleOf": 3}, 4),
        ({"uniqueItems": True}, [1, 1]),
        ({"const": 3}, 4),
        ({"not": {"const": 3}}, 3),
        ({"minProperties": 2}, {}),
        ({"maxProperties": 1}, {"a": 1, "b": 2}),
        ({"contains": {"const": 2}}, [1]),
        ({"contains": {"const": 2}, "minContains": 2}, [2]),
        ({"contains": {"const": 2}, "maxContains": 1}, [2, 2]),
        ({"prefixItems": [{}], "items": False}, [1, 2]),
        ({"unevaluatedItems": False}, [1]),
        ({"propertyNames": {"maxLength": 2}}, {"abc": 1}),
        ({"propertyNames": {"minLength": 4}}, {"abc": 1}),
        ({"propertyNames": {"enum": ["a", "b"]}}, {"abc": 1}),
        ({"propertyNames": {"not": {"const": "a"}}}, {"a": 1}),
        ({"dependentRequired": {"a": ["b"]}}, {"a": 1}),
        ({"properties": {"a": {"type": ["string", "null"], "description": "备注"}}, "required": ["a"]}, {}),
        ({"oneOf": [{"minimum": 1}, {"maximum": 9}]}, 5),
        ({"anyOf": [{"type": "integer", "minimum": 9}, {"type": "integer", "maximum": 1}]}, 5),
        ({"anyOf": [{"required": ["a"]}, {"properties": {"b": {"description": "乙"}}, "required": ["b"]}]}, {}),
        ({"items": {"type": "integer"}}, ["x"] * 12),
    ],
)
def test_a_value_that_does_not_fit_its_schema(make, schema, value):
    outcome = make(echo({"v": schema})).call("echo", {"v": value})
    assert outcome.status == "invalid"
    chinese(outcome.text.partition("\nIts definition")[0])


@pytest.mark.parametrize(
    "arguments",
    [
        "{a: 1}",
        '{"a": 1 "b": 2}',
        '{"a": ',
        '{"a": "b',
        "[1]",
        "{} {}",
        '{"a": 1, "a": 2}',
        '{"a": NaN}',
        {"amont": 1},
        {"z": 1},
    ],
)
def test_arguments_that_cannot_be_read_or_are_unknown(make, arguments):
    outcome = make(echo({"amount": {"type": "integer"}}, ["amount"], risk="medium")).call("echo", arguments)
    assert outcome.status == "invalid"
    chinese(outcome.text.partition("\nIts definition")[0])


def test_values_that_only_the_functions_types_refuse(make):
    def never(_):
        raise ValueError("Not today. Tell the user.")

    def book(
        day: date,
        start: datetime,
        zoned: AwareDatetime,
        past: PastDate,
        span: timedelta,
        key: UUID,
        site: HttpUrl,
        price: Annotated[Decimal, Field(decimal_places=2)],
        note: Annotated[str, AfterValidator(never)],
    ):
        """Book a room."""

    given = {"day": "2024-02-30", "start": "x", "zoned": "2024-01-01T00:00", "past": "2999-01-01", "span": "x"}
    outcome = make(book).call("book", given | {"key": "x", "site": "x", "price": 1.234, "note": ""})
    assert chinese(outcome.text.partition("\nIts definition")[0], "Not today. Tell the user.").count("有误") == 9


def test_the_templates_for_pydantic_are_of_its_messages():
    messages = "\n".join(
        error.get("message_template_json") or error["message_template_python"] for error in list_all_errors()
    )
    for template in message_templates():
        if re.match("Input |Date |Decimal |URL |UUID |String |Field |Extra ", template.english):
            assert all(text.strip() in messages for text in template.literals), template


def test_refusals_and_failures(make):
    reach = make(
        raising(OSError(), "crash", risk="medium"),
        raising(ConnectionError(), "flaky", risk="low"),
        raising(ValueError("Too late. Do not call it again."), "picky"),
        Tool("secret", "Is hidden.", handler=lambda: 1, scopes=["admin"]),
        Tool("checked", "Is checked.", handler=lambda: 1, check=lambda *_: False),
        Tool("rare", "Is limited.", handler=lambda: 1, rate_limit="1/hour", risk="low"),
        Tool("bare", "Has no code."),
        breaker_failures=1,
    )
    reach.call("rare")
    for name in ("crash", "flaky", "secret", "checked", "bare", "crush", "zzz"):
        chinese(reach.call(name).text)
    assert "已暂停使用" in chinese(reach.call("flaky").text)
    assert "1/hour" in chinese(reach.call("rare").text)
    chinese(reach.call("picky").text.partition("\nIts definition")[0], "Too late. Do not call it again.")


def test_timeouts_and_what_a_person_found(make):
    release = threading.Event()
    slow = {"handler": lambda: release.wait(), "timeout": 0.01}
    reach = make(Tool("look", "Reads.", risk="low", **slow), Tool("pay", "Pays.", risk="medium", **slow), max_retries=0)
    try:
        chinese(reach.call("look").text)
        unknown = reach.call("pay")
        assert translate_message("en", unknown.text, for_person=True) == (
            "pay timed out (no answer within 0.01 s). It may have happened, or may still."
        )
        assert translate_message("zh", unknown.text, for_person=True) == (
            "pay 超时（0.01 秒内没有响应）。操作可能已经生效，也可能稍后生效。"
        )
        chinese(reach.call("pay").text)
        chinese(reach.resolve(unknown.id, happened=False).text)
    finally:
        release.set()


def test_waiting_denial_and_expiry(make):
    pay = echo({"n": {"type": "integer"}}, name="pay", risk="high")
    reach, reason = make(pay), "Too much. Tell the user. It was killed."
    chinese((waiting := reach.call("pay", {"n": 1})).text)
    denied = reach.deny(waiting.id, reason).text
    chinese(denied, reason)
    assert translate_message("en", denied, for_person=True) == (
        f"A person denied this call, so it did not run. Their reason: {reason}"
    )
    chinese(reach.approve(reach.call("pay", {"n": 2}).id, arguments={"n": "x"}).text)
    hasty = make(pay, approval_expiry=0.01)
    late = hasty.call("pay").id
    wait_until(lambda: not hasty.pending())
    assert "到期" in chinese(hasty.approve(late).text)


def test_a_tools_own_refusal_at_approval(make):
    def check(arguments, _):
        if arguments:
            raise ReachToolError("That account is frozen.")

    reach = make(echo({"n": {"type": "integer"}}, risk="high", check=check))
    refused = reach.approve(reach.call("echo").id, arguments={"n": 1})
    assert chinese(refused.text, "That account is frozen.") == "That account is frozen. 这次调用仍在等待审批。"


def test_a_background_task(make):
    release = threading.Event()
    reach = make(Tool("export", "Exports.", handler=lambda: release.wait(), asynchronous=True, risk="low"))
    try:
        assert "后台" in chinese(reach.call("export").text)
    finally:
        release.set()


def test_a_programs_pause_side_effects_and_failure(make):
    number = {"n": {"type": "integer"}}
    reach = make(echo(number, name="note", risk="medium"), echo(number, name="pay", risk="high"), code_mode=True)
    line = 'await call_tool("pay", {"n": 1})'
    paused = reach.call("run_code", {"code": f'for n in range(7):\n  await call_tool("note", {{"n": n}})\n{line}'})
    assert "7 次调用" in chinese(paused.text)
    assert "驳回" in chinese(reach.deny(paused.id).text)
    for code in ('await call_tool("nope", {})', 'call_tool("note", {})', "await asyncio.sleep(999)", "b'x'"):
        chinese(reach.call("run_code", {"code": code}).text, *([code] if "await" in code else []))


@pytest.mark.parametrize(
    ("entry", "theirs"),
    [
        ({"command": sys.executable, "args": ["-c", "exit('The key is wrong')"]}, ["The key is wrong"]),
        ({"command": "./absent"}, ["No such file or directory"]),
        ({"comand": "x"}, []),
        ({"url": "ftp:x"}, []),
    ],
)
def test_a_server_that_is_down_or_invalid(make, entry, theirs):
    servers = {"broken": entry, "other": {"command": "./absent"}}
    reach = make(write("mcp.json", json.dumps({"mcpServers": servers})))

    def problem():
        return next(each.problem for each in reach.engine.servers.health() if each.name == "broken")

    wait_until(problem)
    chinese(problem(), *theirs)


@pytest.mark.parametrize("status", [400, 401, 404, 413, 429, 500])
def test_a_models_refusal(make_agent, server, status):
    server.script = [(status, {"error": {"message": "It is running. Tell the user."}}, {"x-should-retry": "false"})]
    with pytest.raises(ModelError) as raised:
        make_agent(encoder="keywords").chat("Hello")
    chinese(str(raised.value), "It is running. Tell the user.")


@pytest.mark.sqlite
def test_a_broken_state(make):
    reach = make(echo({}, risk="high"), state="state.db")
    reach.call("echo")
    sql("state.db", "DROP TABLE reach_calls")
    chinese(reach.call("echo").text)
    with pytest.raises(StateError) as raised:
        reach.pending()
    chinese(str(raised.value), "no such table: reach_calls")


@pytest.mark.parametrize(
    "text",
    [
        "Payment failed: card declined",
        "Order was cancelled.",
        "Payment timed out.",
        "The card is over its limit. Tell the user.",
        "Line 3: bad header\n- Done: nothing\n\n  Did you mean 'x'? ",
        "Name is missing.",
        "余额不足。 请充值 {tool}",
    ],
)
def test_what_a_tool_wrote_stays_as_it_is(make, text):
    written = make(raising(ReachToolError(text), "look")).call("look").text
    assert {translate_message(language, written, for_person=True) for language in ("en", "zh")} == {text}


def test_a_quoted_value_stays_as_it_is(make):
    value = 'a. Tell the user. "b"; got {value}. c or d'
    text = make(echo({"n": {"type": "integer"}})).call("echo", {"n": value}).text
    assert translate_message("zh", text, for_person=True) == (
        f"echo 没有执行。\n- 'n' 的类型应为 integer，实际为 {json.dumps(value)}。"
    )
    assert translate_message("en", text) == text


@pytest.mark.parametrize("part", ["It is running. ", "Step 1 (", "it calls a, and ", "'a' must \"", "\ud800 Or: \n"])
def test_a_long_message_is_read_quickly(part):
    began = time.process_time()
    assert has_chinese(translate_message("zh", f"a did not run: {part * 10_000}."))
    assert time.process_time() - began < 2


def test_the_pages_show_messages_in_their_language(console):
    client = console(Tool("get_it"), write("mcp.json", json.dumps({"mcpServers": {"gone": {"command": "./absent"}}})))
    wait_until(lambda: "无法运行 ./absent" in words(client.get("/console/servers?lang=zh")))
    wait_until(lambda: "请用用户提问时会用的说法" in words(client.get("/console/tools/one?name=get_it&lang=zh")))
    assert "It has no description." in words(client.get("/console/tools/one?name=get_it&lang=en"))

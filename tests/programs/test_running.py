import asyncio
from dataclasses import replace

import pytest

from agent_reach import ConfigError, Context
from agent_reach.programs import replay, sandbox
from tests.programs.shop import LOOP, run

ANN = Context(user="ann")


def test_a_program_returns_its_last_expression_and_what_it_printed(reach):
    outcome = run(
        reach,
        'rows = await call_tool("list_customers")\nprint("看", len(rows))\n[r["id"] for r in rows if r["id"] > 1]',
    )
    assert (outcome.status, outcome.value, outcome.text, outcome.id) == ("ok", [2, 3], "看 3\n[2,3]", None)


def test_a_comprehension_may_use_the_name_of_a_builtin(reach):
    code = '[f"{id}{type}{input}" for id, type in [(1, 2)] for input in [3]] + [type(1) is int]'
    assert run(reach, code).value == ["123", True]


def test_without_code_mode_there_is_no_run_code(make):
    assert run(make(), "1").status == "invalid"


def test_code_mode_without_monty_names_the_extra(make, monkeypatch):
    monkeypatch.setattr(sandbox, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"\[code\]"):
        make(code_mode=True)


def test_each_call_passes_the_middleware_and_is_reported_as_the_callers(reach):
    seen, events = [], []

    @reach.use
    async def watch(call, proceed):
        seen.append((call.name, call.context.user, call.conversation))
        return await proceed()

    reach.on("call", events.append)
    run(reach, LOOP.format(tool="send_coupon"), context=ANN, conversation="c")
    reach.engine.callbacks.drain()
    assert seen == [("list_customers", "ann", "c")] + [("send_coupon", "ann", "c")] * 3
    assert [event.tool for event in events] == ["list_customers", *["send_coupon"] * 3, "run_code"]
    assert {event.data["program"] for event in events} == {events[-1].data["id"]}


def test_a_program_cannot_read_what_a_middleware_has_hidden(reach):
    @reach.use
    async def hide(call, proceed):
        outcome = await proceed()
        return replace(outcome, text=outcome.text.replace("2", "0"))

    assert run(reach, 'await call_tool("list_customers")').value == [{"id": 1}, {"id": 0}, {"id": 3}]


def test_a_long_value_reaches_the_program_whole_and_a_long_result_is_paged(reach, store):
    store.customers = 5000
    assert run(reach, 'len(await call_tool("list_customers"))').value == 5000
    outcome = run(reach, 'await call_tool("list_customers")')
    assert len(outcome.value) == 5000
    assert '"id"' in reach.call("read_result", {"result_id": outcome.result_id}).text


def test_a_program_may_read_one_thing_many_times(reach):
    assert run(reach, 'len([await call_tool("list_customers") for _ in range(9)])', conversation="c").value == 9


def test_gathered_reads_run_side_by_side(reach):
    barrier = asyncio.Barrier(3)

    async def get_price(item: int) -> int:
        await barrier.wait()
        return item * 2

    reach.add(get_price, risk="low", timeout=5)
    assert run(reach, 'await asyncio.gather(*[call_tool("get_price", {"item": n}) for n in (1, 2, 3)])').value == [
        2,
        4,
        6,
    ]


def test_a_job_is_waited_for(reach):
    async def build_report() -> str:
        await asyncio.sleep(1.2)
        return "built"

    reach.add(build_report, asynchronous=True)
    assert run(reach, 'await call_tool("build_report")').value == "built"


def test_a_rate_limit_holds_inside_a_program(reach, store):
    reach.add_overrides("send_coupon", rate_limit="2/minute")
    outcome = run(reach, LOOP.format(tool="send_coupon"))
    assert (outcome.status, store.sent) == ("failed", [1, 2])


def test_an_error_names_the_line_and_what_has_happened(reach):
    code = 'await call_tool("send_coupon", {"customer": 1})\nawait call_tool("send_coupon", {"customer": "x"})'
    outcome = run(reach, code)
    assert outcome.status == "failed"
    assert 'Line 2: await call_tool("send_coupon", {"customer": "x"})' in outcome.text
    assert "send_coupon ended as 'invalid'" in outcome.text
    assert outcome.text.endswith('Side effects so far:\n- Done: send_coupon({"customer":1})')


@pytest.mark.parametrize(
    ("code", "status", "said"),
    [
        ("x = 1\ndef f(:", "invalid", "Line 2: def f(:"),
        ('rows = await call_tool("list_customers")\nrows[0]["name"]', "failed", "last gave array of {id: integer}"),
        ('rows = call_tool("list_customers")\nrows[0]', "failed", "Write await before call_tool"),
        ('call_tool("send_coupon", {"customer": 1})\n"sent"', "failed", "never awaited, so it did not run"),
        ("async def main():\n    return 1\nmain()", "failed", "never awaited"),
        ("send_coupon(customer=1)", "failed", 'write await call_tool("name"'),
        ('await call_tool("send_coupon", customer=1)', "failed", '{"parameter": value}'),
        ('await call_tool("run_code", {"code": "1"})', "failed", "cannot call run_code"),
        ("import requests", "failed", "only standard modules"),
        ("import csv, io", "failed", "csv.DictReader(text.splitlines(True))"),
        ('row = {"a": 1}\ndel row["a"]', "failed", "Use pop"),
        ("from datetime import UTC", "failed", "Use timezone.utc"),
        ("import datetime as d\nd.datetime.now() < d.datetime.now(d.timezone.utc)", "failed", "time zone"),
        ('b"bytes"', "failed", "must be JSON data"),
    ],
)
def test_an_error_says_how_to_fix_it(reach, store, code, status, said):
    outcome = run(reach, code)
    assert (outcome.status, store.sent) == (status, [])
    assert said in outcome.text
    assert outcome.text.endswith("No side effects have happened.")


def test_a_program_that_only_defines_a_function_is_not_taken_for_done(reach):
    outcome = run(reach, 'async def main():\n    await call_tool("send_coupon", {"customer": 1})')
    assert "It called no tool" in outcome.text


def test_a_write_that_failed_is_reported_though_the_program_caught_it(reach):
    code = 'await asyncio.gather(*[call_tool("send_coupon", {"customer": n}) for n in (1, -1)], return_exceptions=True)'
    outcome = run(reach, code)
    assert outcome.value[0] == "coupon 1"
    assert "no such customer" in outcome.value[1]["error"]
    assert "1 of the program's calls did not succeed" in outcome.text


def test_a_program_with_side_effects_is_not_repeated_in_one_turn(reach, store):
    code = LOOP.format(tool="send_coupon")
    assert [run(reach, code, conversation="c").status for _ in range(2)] == ["ok", "refused"]
    assert run(reach, f"{code}\n", conversation="c").status == "failed"
    assert store.sent == [1, 2, 3]


def test_outside_a_conversation_only_a_key_makes_two_runs_one(reach, store):
    code = LOOP.format(tool="send_coupon")
    assert [run(reach, code, idempotency_key=key).value for key in ("a", "a", None)] == [3, 3, 3]
    assert store.sent == [1, 2, 3] * 2


# The sandbox


def test_a_program_has_only_its_callers_scopes(reach, store):
    reach.add_overrides("send_coupon", scopes=["marketing"])
    outcome = run(reach, LOOP.format(tool="send_coupon"), context=ANN)
    assert (outcome.status, store.sent) == ("failed", [])
    assert "not permitted" in outcome.text


def test_a_program_cannot_read_another_users_result(reach, store):
    store.customers = 5000
    result_id = reach.call("list_customers", context=ANN).result_id
    code = f'await call_tool("read_result", {{"result_id": "{result_id}"}})'
    assert run(reach, code, context=ANN).status == "ok"
    assert "no stored result" in run(reach, code, context=Context(user="bob")).text


@pytest.mark.parametrize(
    "code",
    [
        "open({path!r}).read()",
        "from pathlib import Path\nPath({path!r}).read_text()",
        "open({path!r}, 'w').write('x')",
        "import os\nos.environ['SHOP_SECRET']",
        "import os\nos.getenv('SHOP_SECRET')",
        "import socket",
        "import subprocess",
    ],
)
def test_a_program_has_no_files_environment_or_network(reach, tmp_path, monkeypatch, code):
    monkeypatch.setenv("SHOP_SECRET", "swordfish")
    (path := tmp_path / "notes.txt").write_text("swordfish")
    outcome = run(reach, code.format(path=str(path)))
    assert (outcome.status, path.read_text()) == ("failed", "swordfish")
    assert "swordfish" not in outcome.text


def test_an_endless_loop_ends_while_other_calls_go_on(reach, monkeypatch):
    monkeypatch.setattr(sandbox, "SECONDS_TO_COMPUTE", 2)
    code = 'await call_tool("list_customers")\nwhile True:\n  try:\n    pass\n  except BaseException:\n    pass'

    async def both():
        endless = asyncio.create_task(reach.acall("run_code", {"code": code}))
        others = [await reach.acall("run_code", {"code": "1 + 1"}), await reach.acall("list_customers")]
        return endless.done(), others, await endless

    had_ended, others, endless = asyncio.run(both())
    assert (had_ended, [each.status for each in others], endless.status) == (False, ["ok", "ok"], "failed")
    assert "a loop that never ends" in endless.text


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("'x' * 10**11", "may use 256 MB"),
        ("rows = []\nwhile True:\n    rows.append('x' * 10**6)", "may use 256 MB"),
        ("x = ['x' * 1000]\nfor _ in range(40):\n    x = [x, x]\nx", "may have 4,000,000 characters"),
        ("[call_tool('list_customers') for _ in range(6000)]", "may make 5,000 calls"),
        ("await asyncio.sleep(1000)", "may sleep for 120 seconds"),
        ("def f():\n    f()\nf()", "RecursionError"),
    ],
)
def test_a_limit_ends_a_program_with_a_clear_error(reach, code, said):
    outcome = run(reach, code)
    assert outcome.status == "failed"
    assert said in outcome.text


def test_printing_is_cut_at_its_limit(reach, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_PRINTED_CHARACTERS", 10)
    assert run(reach, "for n in range(99):\n    print(n)").text.endswith("first 10 printed characters are kept.]")


def test_what_calls_return_has_a_limit(reach, monkeypatch):
    monkeypatch.setattr(replay, "MAX_JOURNAL_CHARACTERS", 50)
    assert "may return 50 characters" in run(reach, 'while True:\n    await call_tool("list_customers")').text

"""`needs_approval`, `check`, and arguments that the approver changes."""

import asyncio
import json
import threading
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field

from agent_reach import Agent, Context, DefinitionError, ReachToolError, Tool
from agent_reach.testing import ScriptedModel, call
from tests.helpers import run_reach, wait_until, write

TURN = {"context": Context("u1"), "conversation": "c"}


@pytest.fixture
def paid():
    return []


@pytest.fixture
def shop(make, paid):
    def refund(order: str, amount: int = 500):
        paid.append((order, amount))
        return "refunded"

    def shop(*, settings=None, **options):
        reach = make(encoder="keywords", **settings or {})
        reach.add(refund, **{"risk": "high"} | options)
        return reach

    return shop


def is_large(arguments, context):
    return arguments["amount"] > 100


async def is_large_async(arguments, context):
    await asyncio.sleep(0)
    return is_large(arguments, context)


@pytest.mark.parametrize("policy", [is_large, is_large_async, lambda *given: is_large_async(*given)])
def test_a_function_decides_from_the_converted_arguments_and_their_defaults(shop, paid, policy):
    reach = shop(needs_approval=policy)
    outcomes = [reach.call("refund", {"order": "A", **amount}) for amount in ({"amount": "5"}, {"amount": 101}, {})]
    assert [outcome.status for outcome in outcomes] == ["ok", "needs_approval", "needs_approval"]
    assert paid == [("A", 5)]


@pytest.mark.parametrize(("risk", "flag", "status"), [("high", False, "ok"), ("low", True, "needs_approval")])
def test_a_flag_wins_over_the_risk(shop, risk, flag, status):
    assert shop(risk=risk, needs_approval=flag).call("refund", {"order": "A"}).status == status


def test_text_is_no_flag():
    with pytest.raises(DefinitionError, match="needs_approval must be true, false or a function"):
        Tool("refund", needs_approval="no")


@pytest.mark.parametrize("policy", [lambda *_: 1 / 0, lambda *_: threading.Event().wait(1)], ids=["raises", "hangs"])
def test_a_function_that_fails_leaves_it_to_a_person_and_a_check_that_fails_refuses(shop, paid, policy):
    assert shop(needs_approval=policy, timeout=0.05).call("refund", {"order": "A"}).status == "needs_approval"
    assert shop(check=policy, timeout=0.05).call("refund", {"order": "A"}).status == "refused"
    assert paid == []


def test_always_never_overrides_a_function(shop, state):
    plain, careful = (shop(settings={"state": state}, needs_approval=each) for each in (None, is_large))
    plain.approve(plain.call("refund", {"order": "A"}).id, always=True)
    assert plain.call("refund", {"order": "B"}).status == "ok"
    assert careful.call("refund", {"order": "C"}).status == "needs_approval"


def test_a_check_runs_before_a_person_is_asked_and_again_before_the_call_runs(shop, paid):
    orders = {"u1": {"A"}}

    def order_exists(arguments, context):
        if arguments.pop("order") not in orders[context.user]:
            raise ReachToolError("There is no such order.")

    reach = shop(check=order_exists)
    refused = reach.call("refund", {"order": "B"}, **TURN)
    assert (refused.status, refused.text, reach.pending()) == ("refused", "There is no such order.", [])
    waiting = reach.call("refund", {"order": "A"}, **TURN)
    assert reach.approve(waiting.id, arguments={"order": "B"}).status == "refused"
    orders["u1"].clear()
    assert reach.approve(waiting.id).text == "There is no such order. The call goes on waiting."
    orders["u1"].add("A")
    assert reach.approve(waiting.id).status == "ok"
    assert paid == [("A", 500)]


def test_a_check_that_returns_false_refuses(shop):
    assert shop(check=lambda *_: False).call("refund", {"order": "A"}).status == "refused"


@pytest.mark.parametrize("options", [{}, {"asynchronous": True}], ids=["call", "job"])
def test_changed_arguments_run_once_are_recorded_and_are_told_to_the_model(shop, paid, options):
    reach, model = shop(**options), ScriptedModel(call("refund", order="A"), "It waits.", "Done.")
    agent = Agent(reach=reach, model=model)
    (waiting,) = agent.chat("refund order A", **TURN).pending
    reach.approve(waiting.id, arguments={"order": "A", "amount": "300"})
    wait_until(lambda: reach.task(waiting.id).status == "ok")
    assert reach.approve(waiting.id, arguments={"order": "A", "amount": 1}).arguments == {"order": "A", "amount": 300}
    assert reach.engine.ledger.find(waiting.id).asked_arguments == {"order": "A"}
    agent.resume(**TURN)
    assert model.requests[-1].messages[-1]["content"].count('its arguments to {"order":"A","amount":300}') == 1
    assert paid == [("A", 300)]


@pytest.mark.parametrize(
    "arguments", [{"amount": 5}, {"order": "A", "amount": "lots"}, {"order": "A", "x": 1}, "{", {}]
)
def test_invalid_changes_leave_the_call_waiting_as_it_was(shop, paid, arguments):
    reach = shop()
    waiting = reach.call("refund", {"order": "A"})
    assert reach.approve(waiting.id, arguments=arguments).status == "invalid"
    assert reach.pending() == [waiting]
    assert paid == []


def test_the_same_arguments_are_no_change(shop):
    reach = shop()
    waiting = reach.call("refund", {"order": "A"})
    assert reach.approve(waiting.id, arguments={"order": "A", "amount": 500}).text == "refunded"


@pytest.mark.parametrize("amount", [500, 300], ids=["as asked", "as run"])
@pytest.mark.parametrize("ending", [lambda: "refunded", lambda: threading.Event().wait(1)], ids=["ok", "unknown"])
def test_neither_version_of_a_changed_call_can_be_repeated(make, state, amount, ending):
    refund = Tool("refund", "", {"properties": {"amount": {}}}, lambda amount: ending(), risk="high", timeout=0.05)
    reach, replica = make(refund, state=state), make(refund, state=state)
    reach.approve(reach.call("refund", {"amount": 500}, **TURN).id, arguments={"amount": 300})
    assert replica.call("refund", {"amount": amount}, **TURN).status == "refused"


def test_a_change_that_was_refused_a_start_is_undone(shop):
    reach = shop()

    @reach.use
    async def closed_for_today(call, proceed):
        raise ReachToolError("Closed.")

    waiting = reach.call("refund", {"order": "A"})
    assert reach.approve(waiting.id, arguments={"order": "A", "amount": 1}).status == "refused"
    assert reach.pending() == [waiting]


def test_a_plan_waits_only_for_the_large_step_and_goes_on_with_what_really_ran(shop, paid):
    reach = shop(needs_approval=is_large)
    agent = Agent(reach=reach, model=ScriptedModel())
    steps = [{"tool": "refund", "arguments": {"order": "A", "amount": amount}} for amount in (5, 500)]
    (waiting,) = agent.run(steps).pending
    reach.approve(waiting.id, arguments={"order": "A", "amount": 200})
    run = agent.resume()
    assert (run.status, paid) == ("ok", [("A", 5), ("A", 200)])
    assert run.calls[-1].arguments["amount"] == 200


@pytest.mark.slow
def test_the_command_line_changes_arguments_and_shows_both_versions():
    write("tools.py", "def refund(amount: int):\n    return amount")
    waiting = json.loads(run_reach("call", "refund", '{"amount": 500}', "-t", "tools.py", "--json").stdout)
    approved = run_reach("approvals", "approve", waiting["id"], "--arguments", '{"amount": 3}', "-t", "tools.py")
    assert approved.returncode == 0
    record = json.loads(run_reach("approvals", "show", waiting["id"], "-t", "tools.py", "--json").stdout)
    assert (record["asked_arguments"], record["arguments"], record["value"]) == ({"amount": 500}, {"amount": 3}, 3)


class Line(BaseModel):
    unit_price: Decimal = Field(alias="unitPrice")
    code: str


def pay(amount: Decimal, lines: list[Line] | None = None, fee: Decimal = Decimal("0.10")):
    return "paid"


@pytest.mark.parametrize("amount", [5.1, "5.10"])
def test_a_policy_gets_a_decimal_however_the_amount_was_written(make, amount):
    seen = []
    reach = make(encoder="keywords")
    reach.add(pay, needs_approval=is_large, check=lambda arguments, context: seen.append(arguments))
    assert reach.call("pay", {"amount": amount, "lines": [{"unitPrice": amount, "code": "07"}]}).status == "ok"
    exact = Decimal("5.1")
    assert seen == [{"amount": exact, "lines": [{"unitPrice": exact, "code": "07"}], "fee": Decimal("0.1")}]


def test_a_decimal_that_is_written_another_way_is_a_repeat(make):
    reach = make(encoder="keywords")
    reach.add(pay, risk="medium")
    amounts = [500, "500", "500.00", "500.01", "500.0100000000000000001"]
    statuses = [reach.call("pay", {"amount": amount}, **TURN).status for amount in amounts]
    assert statuses == ["ok", "refused", "refused", "ok", "ok"]


def test_a_call_whose_decimal_was_hashed_as_written_is_still_not_repeated(make, state, monkeypatch):
    before, after = make(encoder="keywords", state=state), make(encoder="keywords", state=state)
    for reach in (before, after):
        reach.add(pay, risk="medium")
    with monkeypatch.context() as patch:
        patch.setattr(Tool, "effective_arguments", lambda tool, arguments: tool.defaults | arguments)
        assert before.call("pay", {"amount": "5.10"}, **TURN).status == "ok"
    assert after.call("pay", {"amount": "5.10"}, **TURN).status == "refused"

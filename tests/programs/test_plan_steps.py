import json
import threading
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from agent_reach import Agent, ConfigError, Context, DefinitionError, ReachConfig, ReachToolError
from agent_reach.agent.plans.plan import read_plan
from agent_reach.agent.plans.progress import StepProgress
from agent_reach.cli.approvals import approvals
from agent_reach.cli.run import run as run_command
from agent_reach.programs import replay, sandbox
from tests.helpers import cli_of, sql, write
from tests.programs.shop import BATCH, LOOP

pytestmark = pytest.mark.slow

COUPONS = {"code": LOOP.format(tool="send_coupon")}
REFUNDS = {"code": LOOP.format(tool="refund"), "save_as": "count"}


def coupon(customer):
    return {"tool": "send_coupon", "arguments": {"customer": customer}}


def plan(*steps):
    return json.dumps({"steps": steps})


@pytest.fixture
def open_agent(closing, store, state):
    """Each has the same state, as another process would, and code mode off."""

    def open_agent(**settings):
        agent = closing(Agent(ReachConfig(state=state, encoder="keywords", **settings), []))
        store.tools(agent.reach)
        return agent

    return open_agent


@pytest.fixture
def agent(open_agent):
    return open_agent()


@pytest.fixture
def planner(open_agent, server):
    return open_agent(code_mode=True, base_url=server.url)


def add_post(agent, store, failing):
    """Add a tool that sends a coupon, and fails for the customers that are in `failing` at that time."""

    def post(customer: int, mark: float = 0) -> None:
        if customer in failing:
            raise ReachToolError("The mail server is down.")
        store.sent.append(customer)

    agent.reach.add(post, risk="medium")


# Reading a step


def test_a_program_reads_variables_and_results_and_passes_its_own_on(agent, store):
    text = """
        variables: {min-id: 2, sum: 5, from: x}
        steps:
          - {tool: list_customers, save_as: list}
          - 动作: Choose {{them}}
            代码: |
              def ids(rows: List[dict]):
                  return [row["id"] for row in rows if row["id"] >= min_id]
              list = ids(list)
              [sum(list), f"{{list}}", "{{nothing | upper}}", from_]
            保存为: chosen
          - {tool: send_coupon, arguments: {customer: {{chosen.0}}}}
    """
    run = agent.run(write("plan.yaml", text))
    assert (run.results["chosen"], store.sent) == ([5, "{list}", "{{nothing | upper}}", "x"], [5])


def test_a_call_to_run_code_is_a_program_unless_a_tool_has_that_name(agent):
    steps = [{"tool": "run_code", "arguments": {"code": "'{{n}}'"}}]
    assert agent.run(steps, {"n": 2}).text == "{{n}}"
    agent.reach.add(lambda code: code, name="run_code", risk="low")
    assert agent.run(steps, {"n": 2}).text == "'2'"


def test_a_step_without_code_is_stored_as_it_always_was():
    (step,) = read_plan([coupon(1)], None).steps
    stored = {"number": 1, "step": coupon(1), "draft": 0, "attempt": 1, "replaced": False, "outcome": None}
    assert StepProgress(1, step).dump() == stored


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        ({"code": "1\nfor x in"}, "line 2 of its code is not valid Python"),
        ({"code": "len(my_ordrs)"}, "'my_ordrs', which no earlier step saves. Did you mean 'my_orders'"),
        ({"code": "len(my-orders)"}, "write my_orders for my-orders"),
        ({"code": "later"}, "Move the step that saves it up"),
        ({"code": "len({{my_orders}})"}, "write the name alone"),
        ({"code": "{{my_orders.0.id}}"}, "write a name without"),
        ({"code": "await send_coupon(customer=1)"}, "write await call_tool"),
        ({"code": "await call_tool('send_cupon')"}, "Did you mean 'send_coupon'"),
        ({"code": "json.loads('1')"}, "'json' names both"),
        ({"code": "1", "after": "nothing"}, "'nothing'"),
        ({"code": "1", "input": "x"}, "takes no input"),
        ({"code": "1", "tool": "refund"}, "takes no tool"),
        ({"code": " ", "action": "x"}, "code is empty"),
        ({"code": 1}, "code must be text"),
        ({"tool": "run_code", "arguments": {"code": "1", "x": 2}}, "takes one argument"),
    ],
)
def test_a_mistake_in_a_program_is_reported_before_anything_runs(agent, store, step, complaint):
    with pytest.raises(DefinitionError, match=f"step 2.*{complaint}"):
        agent.run([coupon(1), step, coupon(2) | {"save_as": "later"}], {"my-orders": [], "json": 1})
    assert store.sent == []


def test_a_missing_extra_is_reported_before_anything_runs(agent, store, monkeypatch):
    monkeypatch.setattr(sandbox, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"\[code\]"):
        agent.run([coupon(1), {"code": "1"}])
    assert store.sent == []


def test_a_program_is_ordered_like_a_write_and_waits_for_the_names_it_uses(agent, store):
    agent.reach.add(lambda: list(store.sent), name="get_sent", risk="low")
    read = {"tool": "get_sent"}
    steps = [read | {"save_as": "before"}, COUPONS, read | {"save_as": "then"}, {"code": "[before, then]", "after": []}]
    assert agent.run(steps).text == "[[],[1,2,3]]"


# Going on


def test_a_paused_step_goes_on_in_other_processes(open_agent, store):
    first, second = open_agent(), open_agent()
    steps = [REFUNDS, coupon("{{count}}")]
    run = first.run(steps)
    store.customers = 50
    for customer in (1, 2, 3):
        assert (run.status, run.pending[0].arguments, store.sent) == ("needs_approval", {"customer": customer}, [])
        second.reach.approve(run.pending[0].id)
        run = first.run(steps)
    assert (run.status, store.reads, store.refunded, store.sent) == ("ok", 1, [1, 2, 3], [3])


@pytest.mark.parametrize(("shape", "sent"), [(LOOP, [1, 2, 3]), (BATCH, [1, 3, 2])], ids=["loop", "batch"])
def test_a_failed_program_is_tried_again_from_the_call_that_failed(open_agent, store, state, shape, sent):
    first, second, failing = open_agent(), open_agent(), {2}
    for each in (first, second):
        add_post(each, store, failing)
    code = "import random" + shape.format(tool="post").replace('["id"]}', '["id"], "mark": random.random()}')
    run = first.run([{"code": code}])
    assert "The mail server is down." in run.text
    assert second.resume(run.id).status == "failed"
    failing.clear()
    store.customers = 50
    assert (second.resume(run.id).text, store.sent, store.reads) == ("3", sent, 1)
    assert sql(state, "SELECT * FROM reach_journal") == []


def test_a_mistake_after_side_effects_fails_again_and_repeats_none(agent, store):
    run = agent.run([{"code": COUPONS["code"] + "customers[9]"}])
    assert (agent.resume(run.id).text, store.sent) == (run.text, [1, 2, 3])
    assert 'Done: send_coupon({"customer":1})' in run.text


def test_a_program_without_side_effects_starts_over_with_new_reads(agent, store):
    run = agent.run([{"code": '(await call_tool("list_customers"))[3]'}])
    store.customers = 4
    assert (run.status, agent.resume(run.id).text) == ("failed", '{"id":4}')


@pytest.mark.parametrize("how", ["denied", "expired"])
def test_trying_again_asks_only_about_the_calls_that_did_not_run(agent, store, state, how):
    run = agent.run([REFUNDS])
    second = agent.reach.approve(run.pending[0].id)
    if how == "denied":
        agent.reach.deny(second.id)
    else:
        sql(state, f"UPDATE reach_calls SET expires_at = {time.time() - 1}")
    assert agent.resume(run.id).status == "failed"
    (waiting,) = agent.resume(run.id).pending
    agent.reach.approve(second.id)  # that pause has been decided
    assert (waiting.arguments, store.refunded) == ({"customer": 2}, [1])
    agent.reach.approve(waiting.id, always=True)
    assert (agent.resume(run.id).status, store.refunded) == ("ok", [1, 2, 3])


def test_a_step_waits_at_an_unknown_outcome_for_a_process_that_can_go_on(agent, make, state, store):
    over = threading.Event()

    def post(customer: int) -> None:
        store.sent.append(customer)
        if customer == 2:
            over.wait()
            raise ConnectionError

    agent.reach.add(post, risk="medium", timeout=0.5)
    run = agent.run([{"code": LOOP.format(tool="post")}])
    over.set()
    (unknown,) = agent.reach.pending()
    assert (agent.resume(run.id).status, store.sent) == ("unknown", [1, 2])
    assert f"resolve {unknown.id}" in run.text
    with Agent(ReachConfig(state=state), []) as bare:
        bare.reach.resolve(unknown.id, happened=True)
        stalled = bare.resume(run.id)
    assert (stalled.status, "lacks list_customers, post" in stalled.text) == ("cancelled", True)
    assert (agent.resume().text, store.sent) == ("3", [1, 2, 3])


@pytest.mark.parametrize("is_ended", [False, True])
def test_an_interrupted_program_leaves_its_run_unfinished(agent, store, monkeypatch, is_ended):
    async def lost(self, answers):
        if store.sent:
            raise sandbox.SandboxLost
        return await answer(self, answers)

    answer = sandbox.Sandbox.answer
    with monkeypatch.context() as patch:
        patch.setattr(sandbox.Sandbox, "answer", lost)
        run = agent.run([COUPONS])
    assert (run.status, store.sent, "Resume the run" in run.text) == ("cancelled", [1], True)
    if is_ended:
        agent.reach.deny(agent.reach.pending()[0].id)
        assert ([agent.resume(run.id).status for _ in range(2)], store.sent) == (["failed"] * 2, [1])
    else:
        assert (agent.run([COUPONS]).id, store.sent) == (run.id, [1, 2, 3])


def test_a_plan_goes_on_with_a_program_that_has_used_up_its_time(agent, store, monkeypatch):
    async def run_once_in_no_time(self, began_at):
        monkeypatch.undo()
        self._deadline = 0
        return await self.run(began_at)

    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(replay.ProgramReplay, "run", run_once_in_no_time)
    assert (agent.run([COUPONS]).status, store.sent) == ("ok", [1, 2, 3])


def test_a_program_waits_for_the_context_that_its_tools_read(open_agent, store):
    def notify(context: Context) -> None:
        context.data["outbox"].add("sent")

    first, second, context = open_agent(), open_agent(), Context("ann", data={"outbox": set()})
    for each in (first, second):
        each.reach.add(notify, risk="medium")
    run = first.run(
        [{"code": 'await call_tool("refund", {"customer": 1})\nawait call_tool("notify")'}], context=context
    )
    assert "cannot go on here: it calls notify" in second.reach.approve(run.pending[0].id).text
    first.reach.approve(run.pending[0].id)
    assert (second.resume(run.id).status, store.refunded, context.data["outbox"]) == ("ok", [1], {"sent"})


@pytest.mark.parametrize(("decision", "notes"), [("approve", "ab2"), ("deny", "0")])
def test_the_commands_decide_a_batch_and_run_the_rest_of_its_plan(state, decision, notes):
    tools = """
        from agent_reach import register
        def note(x):
            with open("notes", "a") as notes:
                notes.write(str(x))
        register(note, risk="medium")
        register(lambda x: note(x), name="pay", risk="high")
    """
    code = 'paid = await asyncio.gather(*[call_tool("pay", {"x": x}) for x in names], return_exceptions=True)'
    steps = plan({"code": f"{code}\npaid.count(None)", "name": "n"}, {"tool": "note", "arguments": {"x": "{{n}}"}})
    options = ["--tools", str(write("t.py", tools)), "--state", state, "--json"]
    waiting = CliRunner().invoke(cli_of(run_command), [str(write("p.json", steps)), "--var", "names=ab", *options])
    (pause,) = json.loads(waiting.stdout)["pending"]
    decided = CliRunner().invoke(cli_of(approvals), [decision, pause["id"], *options])
    assert (decided.exit_code, json.loads(decided.stdout)["run"]["status"], Path("notes").read_text()) == (
        0,
        "ok",
        notes,
    )


# A model's plans


def test_in_code_mode_the_planner_knows_of_programs_and_corrects_them(planner, server, store):
    step = {"action": "Send them", "tool": "", "input": "", "save_as": "sent"}
    server.script = [
        plan(step | {"tool": "run_code", "input": "1"}),
        plan(step | {"code": "await call_tool('send')"}),
        plan(step | COUPONS, coupon(9) | {"code": ""}),
    ]
    assert (planner.run("Send every customer a coupon").status, store.sent) == ("ok", [1, 2, 3, 9])
    assert "send_coupon(customer: integer) -> string" in server.texts("system")[0]
    assert "await call_tool" in server.texts("system")[0]


def test_without_code_mode_a_planners_program_is_not_run(open_agent, server, store):
    server.script = [plan(COUPONS), plan({"tool": "run_code", "arguments": COUPONS})]
    run = open_agent(base_url=server.url, max_replans=0).run("Send every customer a coupon")
    assert (run.status, store.reads) == ("failed", 0)
    assert "code" not in json.dumps(server.requests[0])
    assert "->" not in server.texts("system")[0]


def test_a_program_that_failed_halfway_is_not_planned_again(planner, server, store):
    add_post(planner, store, failing := {2})
    server.script = [plan({"code": LOOP.format(tool="post")})]
    run = planner.run("Post every customer a coupon")
    assert (run.status, len(server.requests), "No new plan was made" in run.text) == ("failed", 1, True)
    failing.clear()
    assert (planner.resume(run.id).status, store.sent) == ("ok", [1, 2, 3])


def test_a_new_plan_repeats_no_side_effect_in_or_outside_a_program(planner, server, store):
    add_post(planner, store, ())
    marked = {"code": 'import random\nawait call_tool("post", {"customer": 7, "mark": random.random()})'}
    wider = '[await call_tool("send_coupon", {"customer": each}) for each in ("9", 3, 4)]'
    server.script = [
        plan(coupon(9), COUPONS, marked, {"code": "1 / 0"}),
        plan(coupon(2), marked, {"code": wider, "save_as": "wider"}),
    ]
    run = planner.run("Send every customer a coupon")
    assert (run.results["wider"], store.sent) == (["coupon 9", "coupon 3", "coupon 4"], [9, 1, 2, 3, 7, 4])
    assert "ZeroDivisionError" in server.texts("user")[0]


@pytest.mark.parametrize("handler", ["raise", "raise ValueError", "pass"])
def test_a_denial_is_not_planned_around_even_if_the_program_caught_it(planner, server, handler):
    code = f'try:\n    await call_tool("refund", {{"customer": 1}})\nexcept RuntimeError:\n    {handler}'
    server.script = [plan({"code": code}, coupon(-1))]
    planner.reach.deny(planner.run("Refund the customer").pending[0].id)
    assert (planner.resume().status, len(server.requests)) == ("failed", 1)

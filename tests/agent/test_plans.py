import json
import shlex
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from agent_reach import Agent, Context, DefinitionError, ModelError, ReachConfig, ReachToolError, StateError, Tool
from agent_reach.agent.plans.plan import read_plan
from tests.helpers import ROOT, run_reach, write

ANYTHING = {"properties": {"x": {}}}


@pytest.fixture
def log():
    return []


@pytest.fixture
def tools(log):
    def tool(name, **options):
        def run(x=None):
            log.append(name)
            if x == "bad":
                raise ReachToolError("That is bad.")
            return x

        return Tool(name, f"Does {name}.", ANYTHING, run, **options)

    return [tool("read"), tool("write"), tool("publish")]


@pytest.fixture
def agent(closing, with_worker, tools):
    with_worker((agent := closing(Agent(tools=tools))).reach)
    return agent


def step(tool, x=None, save_as=None, **more):
    return {"tool": tool, "arguments": {"x": x}, "save_as": save_as, **more}


def plan(*steps):
    return json.dumps({"steps": steps})


def test_results_are_passed_on_with_their_types(agent):
    seen = []
    steps = [step("read", {"n": ["{{given}}"]}, "a"), step("read", ["{{a.n}}", "n={{a.n.0}}"], "b")]
    run = agent.run(steps, {"given": 2}, on_step=lambda each: seen.append((each.number, each.outcome.status)))
    assert run.status == "ok"
    assert run.results["b"] == [[2], "n=2"]
    assert run.text == '[[2],"n=2"]'
    assert seen == [(1, "started"), (1, "ok"), (2, "started"), (2, "ok")]


def test_arguments_are_validated_after_substitution_and_a_given_plan_stops(agent, log):
    agent.reach.add(Tool("count", "", {"properties": {"x": {"type": "integer"}}}, lambda x: x))
    run = agent.run([step("read", "text", "a"), step("count", "{{a}}"), step("write")])
    assert run.status == "failed"
    assert run.stopped is True
    assert log == ["read"]
    assert run.steps[2].outcome is None
    assert "Step 2" in run.text
    assert "integer" in run.text


@pytest.mark.parametrize(("risk", "more"), [("low", {}), ("medium", {"after": []})])
def test_independent_steps_run_together(agent, risk, more):
    together = threading.Barrier(3, timeout=4)
    agent.reach.add(Tool("meet", "", ANYTHING, lambda x: together.wait(), risk=risk))
    assert agent.run([step("meet", 1, **more)] * 3).status == "ok"


def test_a_write_keeps_its_place_and_may_be_made_twice_on_purpose(agent, log):
    assert agent.run([step(name) for name in ("read", "write", "write", "read")]).status == "ok"
    assert log == ["read", "write", "write", "read"]


@pytest.mark.parametrize("how", ["by id", "the newest", "the same plan"])
def test_a_run_goes_on_after_approval_in_another_agent(closing, tools, log, how, state):
    first, second = (closing(Agent(ReachConfig(state=state), tools)) for _ in range(2))
    steps, caller = [step("write", 1, "a"), step("publish", "{{a}}", "b"), step("read", "{{b}}")], Context("u1")
    run = first.run(steps, context=caller)
    assert second.resume(run.id).pending == run.pending
    with pytest.raises(DefinitionError, match="no run"):
        second.resume(run.id, context=Context("u2"))
    second.reach.approve(run.pending[0].id)
    ways = {"by id": partial(second.resume, run.id), "the newest": second.resume}
    ended = ways.get(how, partial(second.run, steps))(context=caller)
    assert ended.id == run.id
    assert ended.status == "ok"
    assert ended.text == "1"
    assert log == ["write", "publish", "read"]
    assert second.resume(run.id).status == "ok"
    assert len(log) == 3
    assert second.run(steps, context=caller).id != run.id


def test_a_failed_run_is_tried_again_from_its_failure(agent, log):
    agent.reach.add(Tool("read_file", "", ANYTHING, lambda x: Path("late").read_text()))
    run = agent.run([step("write"), step("read_file")])
    write("late", "here")
    assert run.status == "failed"
    assert agent.resume(run.id).text == "here"
    assert log == ["write"]


def test_a_step_waits_for_its_job(agent, monkeypatch):
    monkeypatch.setattr("agent_reach.execution.jobs._SECONDS_TO_ANSWER", 0)
    agent.add_overrides("write", asynchronous=True)
    assert agent.run([step("write", 5, "a"), step("read", "{{a}}", "b")]).results == {"a": 5, "b": 5}


def test_a_run_is_held_by_one_at_a_time(agent):
    steps = [step("read_again")]
    agent.reach.add(Tool("read_again", "", ANYTHING, lambda x: agent.run(steps).status))
    assert agent.run(steps).text == "started"


def test_a_model_plans_routes_and_plans_again_without_repeating_an_effect(make_agent, server, tools, log):
    first = plan(step("write", 1, "a"), {"action": "read it", "input": "{{a}}", "why": "extra keys do no harm"})
    second = plan(step("write", 1, "again"), step("read", "{{again}}", "b"))
    server.script = [plan({"action": "use {{nothing}}"}), first, json.dumps(step("read", "bad")), second]
    run = make_agent(*tools).run("Write and read")
    assert run.status == "ok"
    assert run.results["b"] == 1
    assert log == ["write", "read", "read"]
    assert "That is bad." in server.texts("user")[0]


def test_planning_again_is_bounded(make_agent, server, tools, log):
    server.script = [plan(step("read", "bad"))]
    assert make_agent(*tools, max_replans=1).run("Read").status == "failed"
    assert log == ["read"] * 2


@pytest.mark.parametrize(
    ("said", "text"), [('{"steps": [], "reason": "Cannot fly."}', "Cannot fly."), ("?", "no usable")]
)
def test_a_goal_with_no_plan_stops_clearly(make_agent, server, tools, said, text):
    server.script = [said]
    run = make_agent(*tools).run("Fly")
    assert run.status == "failed"
    assert text in run.text


def test_a_denial_is_not_planned_around(make_agent, server, tools):
    agent, server.script = make_agent(*tools), [plan(step("publish"))]
    agent.reach.deny(agent.run("Publish").pending[0].id, "Not today.")
    run = agent.resume()
    assert run.status == "failed"
    assert "Not today." in run.text
    assert len(server.requests) == 1


def test_a_step_that_its_check_refuses_is_planned_around_and_asks_nobody(make_agent, server, tools, log):
    def only_small(arguments, context):
        if arguments["x"] > 100:
            raise ReachToolError("At most 100.")

    agent, server.script = make_agent(*tools), [plan(step("publish", 500)), plan(step("write", 500))]
    agent.add_overrides("publish", check=only_small)
    assert (agent.run("Publish").status, log, agent.reach.pending()) == ("ok", ["write"], [])
    assert "failed. At most 100." in server.texts("user")[0]
    assert agent.run([step("publish", 500), step("read")]).text == "Step 1 (publish) ended as refused: At most 100."


def test_the_planner_is_told_of_changed_arguments_and_cannot_repeat_the_call(make_agent, server, tools, log, state):
    first, second = (make_agent(*tools, state=state) for _ in range(2))
    again = plan(step("publish", 500, "again"), step("read", "{{again}}", "b"))
    server.script = [plan(step("publish", 500), step("read", "bad")), again]
    run = first.run("Publish")
    first.reach.approve(run.pending[0].id, arguments={"x": 200})
    run = second.resume(run.id)
    assert (run.status, run.results["b"], log) == ("ok", 200, ["publish", "read", "read"])
    assert 'publish: done (The person who approved it changed these arguments: {"x":200}.)' in server.texts("user")[0]


def test_a_later_step_is_routed_knowing_only_the_arguments_that_were_changed(make_agent, server, tools):
    pay = Tool("pay", "Pays.", {"properties": {"to": {}, "x": {}}}, lambda to, x: "paid")
    agent = make_agent(pay, *tools)
    paying = {"tool": "pay", "arguments": {"to": "{{account}}", "x": 500}}
    server.script = [json.dumps(step("write", 200))]
    run = agent.run([paying, {"action": "write down the amount", "tool": "write", "input": "500"}], {"account": "A77"})
    agent.reach.approve(run.pending[0].id, arguments={"to": "A77", "x": 200})
    assert agent.resume(run.id).status == "ok"
    assert 'pay: The person who approved it changed these arguments: {"x":200}.' in server.texts("system")[0]
    assert "A77" not in json.dumps(server.requests)


def test_a_run_goes_on_after_the_model_was_unavailable(make_agent, server, tools, log):
    agent, steps = make_agent(*tools), [step("write"), "read"]
    server.script = [(401, {}), json.dumps(step("read", 1))]
    with pytest.raises(ModelError):
        agent.run(steps)
    assert agent.run(steps).status == "ok"
    assert log == ["write", "read"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "verdict", "runs"), [("idempotent=True", None, 2), ("", "--happened", 1), ("", "--not-happened", 2)]
)
def test_after_a_crash_no_finished_step_is_repeated(options, verdict, runs):
    code = f"""
        import os, pathlib, agent_reach
        @agent_reach.register(risk="medium", {options})
        def note(x: str):
            with open("notes", "a") as notes:
                notes.write(x)
            if pathlib.Path("notes").read_text() == "ab":
                os._exit(9)
    """
    tools = ["--tools", write("t.py", code)]
    command = ["run", write("plan.json", plan(*(step("note", x) for x in "abc"))), *tools, "--json"]
    assert run_reach(*command).returncode == 9
    run = json.loads(run_reach(*command).stdout)
    if verdict:
        assert run["status"] == "unknown"
        run_reach("approvals", "resolve", run["steps"][1]["outcome"]["id"], verdict, *tools)
        run = json.loads(run_reach(*command).stdout)
    assert run["status"] == "ok"
    assert Path("notes").read_text() == f"a{'b' * runs}c"


@pytest.mark.slow
@pytest.mark.sqlite
def test_the_daily_report_is_published_by_the_printed_command(closing):
    example = ROOT / "examples/daily_report"
    site = closing(ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=example / "site")))
    threading.Thread(target=site.serve_forever, daemon=True).start()
    where = [
        "--tools",
        example / "tools.py",
        "--state",
        "state.db",
        "--var",
        f"site=http://127.0.0.1:{site.server_port}/",
    ]
    waiting = run_reach("run", example / "plan.yaml", *where)
    site.shutdown()
    assert waiting.returncode == 1
    assert "3. Summarise them: ok" in waiting.stderr
    assert Path("reports.md").exists() is False
    command = shlex.split(waiting.stderr.partition("approval: reach ")[2].partition("\n")[0])
    assert [run_reach(*command).returncode for _ in range(2)] == [0, 0]
    assert Path("reports.md").read_text("utf-8").splitlines()[::3] == [
        "# Daily report: 2 stories",
        "- **K2 键盘恢复供货**: K2 键盘今天到货 400 把，预订的订单优先发出。",
    ]


CLEAN = [step("read", 1, "a"), step("read", ["{{a}}", "{{a}} more"])]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.JSON", "\ufeff" + plan(*CLEAN)),
        ("p.jsonl", "\r\n\r\n".join(map(json.dumps, CLEAN))),
        (
            "p.yml",
            "---\nSteps:\n- {Tool: read, Args: {x: 1}, Save As: a}\n-\n- tool: read\n  args: {x: [{{a}}, {{a}} more]}",
        ),
        (
            "p.yaml",
            "title: 日报\n步骤:\n- {工具: read, 参数: {x: 1}, name: a}\n"
            '- step: 2\n  工具: read\n  参数: \'{"x": ["{{a}}", "{{a}} more"]}\'',
        ),
    ],
)
def test_a_plan_as_people_write_it_reads_like_a_clean_one(name, text):
    assert read_plan(str(write(name, text)), None) == read_plan(CLEAN, None)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "neither steps nor a goal"),
        ("- action: a\n  save_ass: b", "step 1: 'save_ass' means nothing here. Did you mean 'save_as'"),
        ("- use {{b}}\n- {action: a, save_as: b}", "Move the step that saves it up"),
        ("- {action: a, save_as: b}\n- {action: a, save_as: b}", "step 2 saves as 'b', a name that is taken"),
        ("- {action: a, arguments: {x: 1}}", "needs a tool"),
        ("steps:\n  action: a", "must be a list"),
        ("- action: a: b", "line 1"),
        ("- a\n" * 201, "more than 200 steps"),
    ],
)
def test_a_plan_that_cannot_be_used_says_why(agent, text, cause):
    with pytest.raises(DefinitionError, match=f"p.yaml: .*{cause}"):
        agent.run(write("p.yaml", text))


def test_a_missing_file_is_not_taken_for_a_goal(agent):
    with pytest.raises(DefinitionError, match="No such file"):
        agent.run("plna.yaml")


@pytest.mark.parametrize(
    ("last", "complaint"),
    [
        (step("reed"), "step 2.*Did you mean 'read'"),
        ({"tool": "write", "arguments": {"y": 1}}, "step 2.*'y'"),
        ({"tool": "count", "arguments": {}}, "step 2.*gives no n"),
        ({"tool": "count", "arguments": {"n": "many"}}, "step 2.*integer"),
        (step("read", "{{a['id']}}"), "step 2.*no reference"),
        (step("read", "{{a.id | upper}}"), "step 2.*no reference"),
    ],
)
def test_a_step_that_could_never_run_stops_the_plan_before_any_effect(agent, log, last, complaint):
    agent.reach.add(Tool("count", "Counts.", {"properties": {"n": {"type": "integer"}}, "required": ["n"]}, dict))
    with pytest.raises(DefinitionError, match=complaint):
        agent.run([step("write", 1, "a"), last])
    assert log == []


def test_a_step_that_timed_out_is_tried_again_under_its_key(agent):
    keys = []

    def update_it(context: Context):
        keys.append(context.idempotency_key)
        if len(keys) == 1:
            raise TimeoutError

    agent.reach.add(update_it, idempotent=True, max_retries=0)
    run = agent.run([{"tool": "update_it"}])
    assert run.status == "failed"
    assert agent.resume(run.id).status == "ok"
    assert keys[0] == keys[1]


def test_a_waiting_step_whose_tool_has_changed_needs_a_new_approval(closing, tools, log, caplog, state):
    changed = Tool("publish", "Publishes, differently.", ANYTHING, lambda x=None: log.append("new"))
    before, after = (closing(Agent(ReachConfig(state=state), [tool])) for tool in (tools[2], changed))
    first, second, third = (agent.run([step("publish")]) for agent in (before, after, after))
    assert first.pending[0].id != second.pending[0].id == third.pending[0].id
    assert caplog.text.count(f"reach.approve({second.pending[0].id!r})") == 2
    after.reach.approve(second.pending[0].id)
    assert after.resume(first.id).status == "ok"
    assert log == ["new"]


def test_a_hint_that_only_reads_does_not_let_later_steps_overtake_a_write(make_agent, server, tools, log):
    server.script = ['{"tool": "write", "arguments": {}}']
    assert make_agent(*tools).run([{"action": "write", "tool": "read"}, step("read")]).status == "ok"
    assert log == ["write", "read"]


@pytest.mark.parametrize("lost_at", [("get_price", "ok"), ("create_order", "started")])
def test_a_run_that_was_taken_over_has_no_more_effects_where_it_began(closing, state, lost_at):
    made, plan = [], [{"tool": name, "arguments": {}} for name in ("get_price", "create_order")]
    tools = Tool("get_price", handler=lambda: 5), Tool("create_order", handler=lambda: made.append(1))
    first, second = (closing(Agent(ReachConfig(state=state, encoder="keywords"), tools)) for _ in range(2))

    def stall(step):
        if (step.outcome.name, step.outcome.status) == lost_at:
            first.reach.engine.state.stores._database.close()
            assert second.run(plan).status == "ok"

    with pytest.raises(StateError, match="has taken the run"):
        first.run(plan, on_step=stall)
    assert made == [1]

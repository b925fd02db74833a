import asyncio
import json
import threading
import time

import pytest

from agent_reach import Context, DefinitionError, Tool
from tests.helpers import run_reach, start_python, wait_until, write
from tests.model_server import calls


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr("agent_reach.execution.jobs._SECONDS_TO_ANSWER", 0.05)
    monkeypatch.setattr("agent_reach.execution.executor._SECONDS_TO_NOTICE", 0.3)


@pytest.fixture
def gate():
    yield (gate := threading.Event())
    gate.set()


def job(gate, name="export", runs=None, **options):
    def work(context: Context, n: int = 0):
        (runs if runs is not None else []).append(n)
        context.report("half way")
        gate.wait(30)
        return {"rows": n}

    return Tool(name, "Exports orders.", {"properties": {"n": {"type": "integer"}}}, work, asynchronous=True, **options)


def ending(reach, task_id):
    wait_until(lambda: reach.task(task_id).status != "started")
    return reach.task(task_id)


def test_a_quick_body_gives_its_own_text_and_no_second_id(make, monkeypatch):
    monkeypatch.setattr("agent_reach.execution.jobs._SECONDS_TO_ANSWER", 30)
    outcome = make(Tool("enqueue", handler=lambda: "Queued as T-7.", asynchronous=True)).call("enqueue")
    assert outcome.status == "ok"
    assert outcome.text == "Queued as T-7."
    assert outcome.id is None


def test_a_slow_one_outlasts_the_default_timeout_and_the_callers_loop(make, gate):
    reach = make(job(gate), default_timeout=0.01)
    started = asyncio.run(reach.acall("export", {"n": 3}))
    assert started.status == "started"
    assert started.id in started.text
    wait_until(lambda: "half way" in reach.task(started.id).text)
    gate.set()
    assert ending(reach, started.id).value == {"rows": 3}


@pytest.mark.parametrize(("name", "status"), [("get_export", "timeout"), ("create_export", "unknown")])
def test_a_job_has_a_timeout_of_its_own(make, gate, name, status):
    reach = make(job(gate, name), job_timeout=0.3, max_retries=0)
    task_id = reach.call(name).id
    assert ending(reach, task_id).status == status
    gate.set()
    wait_until(lambda: reach.task(task_id).status == {"unknown": "ok"}.get(status, status))


def test_only_so_many_run_at_once_and_one_that_waits_is_cancelled_without_running(make, gate):
    runs = []
    reach = make(job(gate, runs=runs), max_jobs=2)
    ids = [reach.call("export", {"n": n}).id for n in range(4)]
    wait_until(lambda: len(runs) == 2)
    assert "waiting for its turn" in reach.task(ids[3]).text
    assert reach.cancel(ids[2]).status == "cancelled"
    gate.set()
    assert [ending(reach, each).status for each in ids] == ["ok", "ok", "cancelled", "ok"]
    assert sorted(runs) == [0, 1, 3]


@pytest.mark.sqlite
def test_too_many_waiting_are_refused(make, gate, monkeypatch):
    monkeypatch.setattr("agent_reach.execution.jobs.MAX_WAITING", 1)
    reach = make(job(gate), max_jobs=1)
    outcomes = [reach.call("export", {"n": n}) for n in range(3)]
    assert (outcomes[2] if outcomes[2].id is None else ending(reach, outcomes[2].id)).status == "refused"


def test_a_task_is_its_owners_alone(make, gate):
    reach, own = make(job(gate)), {"context": Context("u1"), "conversation": "c"}
    task_id = reach.call("export", **own).id
    for other in ({**own, "context": Context("u2")}, {**own, "conversation": "d"}, {"conversation": "c"}):
        assert reach.call("get_task", {"task_id": task_id}, **other).text.startswith("There is no task")
        assert reach.task(task_id, **other).status == "invalid"
        assert reach.cancel(task_id, **other).status == "invalid"
    assert reach.call("get_task", {"task_id": task_id}).text.startswith("There is no task")
    assert reach.task(task_id, context=Context("u1")).status == "started"
    assert task_id in reach.call("export", **own).text  # it is not started twice


def test_a_coroutine_and_a_thread_that_looks_are_stopped_from_another_reach(make, state):
    async def create_a():
        await asyncio.sleep(30)

    def create_b(context: Context):
        while not context.cancelled:
            time.sleep(0.01)

    reach, other = make(state=state), make(state=state)
    for function in (create_a, create_b):
        task_id = reach.call(reach.add(function, asynchronous=True).name).id
        wait_until(lambda: "is running" in other.task(task_id).text)  # noqa: B023
        assert "in part" in (outcome := other.cancel(task_id)).text
        assert outcome.status == "cancelled"


def test_a_write_that_cannot_be_stopped_is_unknown_until_it_returns(make, gate):
    runs = []
    reach = make(job(gate, "create_export", runs))
    task_id = reach.call("create_export").id
    wait_until(lambda: runs)
    assert reach.cancel(task_id).status == "unknown"
    gate.set()
    wait_until(lambda: reach.task(task_id).value == {"rows": 0})


def test_a_model_asks_in_a_later_turn_also_after_approval(make_agent, server, gate):
    agent = make_agent(job(gate, risk="high"))
    server.script = [calls("export"), "It needs approval.", "It has started."]
    task_id = agent.chat("Export the orders").pending[0].id
    assert "get_task" not in server.tool_names(0)
    assert [agent.reach.approve(task_id).status for _ in range(2)] == ["started"] * 2
    assert agent.resume().calls[0].status == "started"
    gate.set()
    ending(agent.reach, task_id)
    server.script = [calls("get_task", {"task_id": task_id}), "Done."]
    assert agent.chat("Is it ready?").calls[-1].text == "export ended as 'ok'.\n{\"rows\":0}"
    assert "get_task" in server.tool_names(-1)


@pytest.mark.slow
@pytest.mark.sqlite
def test_the_jobs_of_a_dead_process_end(make):
    process = start_python("""
        import time
        from agent_reach import Reach, ReachConfig, Tool
        tools = [Tool(name, handler=lambda: time.sleep(60), asynchronous=True) for name in ("get_a", "set_b", "set_c")]
        reach = Reach(ReachConfig(state="state.db", max_jobs=2), tools)
        print(*[reach.call(tool.name).id for tool in tools], flush=True)
        time.sleep(60)
    """)
    with process:
        ids = process.stdout.readline().split()
        reach = make(state="state.db")
        assert [reach.task(each).status for each in ids] == ["started"] * 3
        process.kill()
    assert [reach.task(each).status for each in ids] == ["cancelled", "unknown", "cancelled"]


@pytest.mark.slow
@pytest.mark.sqlite
def test_a_command_waits_for_its_job_and_tasks_lists_it():
    code = "import time, agent_reach\n@agent_reach.register(asynchronous=True)\ndef slow():\n time.sleep(1.3); return 7"
    tools = ["--tools", write("t.py", code)]
    assert run_reach("call", "slow", *tools).stdout == "7\n"
    (task,) = json.loads(run_reach("tasks", *tools, "--json").stdout)
    assert task["status"] == "ok"
    assert task["value"] == 7
    assert run_reach("tasks", "cancel", task["id"], *tools).returncode == 1


def test_a_job_cannot_be_inline():
    with pytest.raises(DefinitionError, match="both"):
        Tool("t", inline=True, asynchronous=True)


def test_a_reading_job_that_timed_out_is_told_to_stop_and_tried_again(make):
    stopped, runs = threading.Event(), []

    def get_rows(context: Context):
        runs.append(1)
        if len(runs) == 1:
            wait_until(lambda: context.cancelled)
            stopped.set()
        return context.cancelled or "rows"

    reach = make(Tool("get_rows", handler=get_rows, asynchronous=True, timeout=0.2, max_retries=1, retry_backoff=0.01))
    started = reach.call("get_rows")
    wait_until(lambda: reach.task(started.id).status != "started")
    assert reach.task(started.id).value == "rows"
    assert stopped.wait(5) is True

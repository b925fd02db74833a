"""Middleware and event callbacks."""

import asyncio
import threading
from dataclasses import replace

import pytest

from agent_reach import Agent, ConfigError, Context, Outcome, ReachToolError, Status, Tool, hooks
from agent_reach.testing import ScriptedModel, call
from tests.helpers import echo, run_python, wait_until


@pytest.fixture
def runs():
    return []


@pytest.fixture
def reach(make, runs):
    """A read, a write, a write that needs approval, and a job. Each notes in `runs` that it ran."""

    def tool(name, **options):
        return Tool(name, "", {"properties": {"n": {"type": "integer"}}}, lambda n=0: runs.append(name) or n, **options)

    tools = tool("get_it"), tool("set_it"), tool("pay_it"), tool("export_it", asynchronous=True)
    return make(*tools, encoder="keywords")


def watching(reach):
    seen = []

    @reach.use
    async def watch(call, proceed):
        seen.append(call)
        return await proceed()

    return seen


def test_middleware_sees_a_direct_call_once_with_its_valid_arguments_and_caller(reach):
    seen = watching(reach)
    assert reach.call("set_it", '{"n": "5"}', context=Context("u1"), conversation="c").value == 5
    (only,) = seen
    assert only.name == "set_it"
    assert only.arguments == {"n": 5}
    assert only.context == Context("u1")
    assert only.context.idempotency_key
    assert only.conversation == "c"


def test_middleware_sees_no_call_that_the_guard_stops(reach):
    seen = watching(reach)
    assert reach.call("set_it", {"n": "many"}).status == "invalid"
    assert reach.deny(reach.call("pay_it").id).status == "refused"
    assert seen == []


def test_middleware_sees_an_approved_call_once_as_its_caller(reach):
    seen, waiting = watching(reach), reach.call("pay_it", context=Context("u1"))
    assert seen == []
    assert [reach.approve(waiting.id, by="manager").status for _ in range(2)] == ["ok", "ok"]
    assert [(each.name, each.context.user, each.conversation) for each in seen] == [("pay_it", "u1", None)]


def test_middleware_sees_a_job_once(reach, runs):
    seen, started = watching(reach), reach.call("export_it")
    wait_until(lambda: runs and (started.id is None or reach.task(started.id).status == "ok"))
    assert [each.name for each in seen] == ["export_it"]


def test_middleware_sees_each_call_of_a_turn_and_each_step_of_a_plan_once(reach):
    seen = watching(reach)
    with Agent(
        reach=reach, model=ScriptedModel(call("call_tool", name="get_it", arguments={"n": 1}), "Done.")
    ) as agent:
        agent.chat("get it")
        assert agent.run([{"tool": "set_it", "arguments": {"n": 2}}]).status == "ok"
    assert [(each.name, each.arguments) for each in seen] == [("get_it", {"n": 1}), ("set_it", {"n": 2})]


def test_middleware_wraps_all_retries_together(make):
    attempts = []

    def get_it():
        attempts.append(1)
        raise ConnectionError

    reach = make(get_it)
    seen = watching(reach)
    assert reach.call("get_it").status == "failed"
    assert len(attempts) == 2
    assert len(seen) == 1


def test_the_first_middleware_is_the_outermost(reach):
    for letter in "ab":

        async def mark(call, proceed, letter=letter):
            outcome = await proceed()
            return replace(outcome, text=f"{letter}({outcome.text})")

        reach.use(mark)
    assert reach.call("get_it").text == "a(b(0))"


def test_what_middleware_returns_is_what_the_ledger_and_the_events_keep(reach):
    @reach.use
    async def redact(call, proceed):
        return replace(await proceed(), text="hidden", value=None)

    reach.on("call", (events := []).append)
    waiting = reach.call("pay_it", {"n": 7})
    assert reach.approve(waiting.id).text == "hidden"
    assert reach.task(waiting.id).text == "hidden"
    assert reach.task(waiting.id).value is None
    wait_until(lambda: events)
    assert events[0].data["text"] == "hidden"


@pytest.mark.parametrize("name", ["get_it", "set_it"])
def test_middleware_can_answer_in_place_of_the_tool(reach, runs, name):
    @reach.use
    async def cached(call, proceed):
        return Outcome("ok", "from the cache", 42)

    outcome = reach.call(name, {"n": 1})
    assert outcome == Outcome(Status.OK, "from the cache", 42, name=name, arguments={"n": 1})
    assert outcome.status is Status.OK
    assert runs == []


@pytest.mark.parametrize("stop", [ReachToolError("Closed today."), KeyError("a secret"), None])
def test_an_approved_call_that_middleware_stops_goes_on_waiting(reach, runs, stop):
    is_open = False

    @reach.use
    async def office_hours(call, proceed):
        if is_open:
            return await proceed()
        if stop is None:
            return Outcome(Status.REFUSED, "Closed today.")
        raise stop

    waiting = reach.call("pay_it")
    stopped = reach.approve(waiting.id)
    assert stopped.status == "refused"
    assert stopped.text.endswith("The call goes on waiting.")
    assert ("Closed today." in stopped.text) is not isinstance(stop, KeyError)
    assert "a secret" not in stopped.text
    assert reach.pending() == [waiting]
    is_open = True
    assert reach.approve(waiting.id).status == "ok"
    assert runs == ["pay_it"]


async def proceeds_twice(call, proceed):
    await proceed()
    return await proceed()


async def proceeds_twice_at_once(call, proceed):
    return (await asyncio.gather(proceed(), proceed(), return_exceptions=True))[0]


async def refuses_afterwards(call, proceed):
    await proceed()
    return Outcome(Status.REFUSED, "Blocked.")


async def fails_afterwards(call, proceed):
    await proceed()
    raise KeyError


async def forgets_to_return(call, proceed):
    await proceed()


async def says_that_it_waits(call, proceed):
    return replace(await proceed(), status=Status.NEEDS_APPROVAL)


@pytest.mark.parametrize(
    "middleware",
    [
        proceeds_twice,
        proceeds_twice_at_once,
        refuses_afterwards,
        fails_afterwards,
        forgets_to_return,
        says_that_it_waits,
    ],
)
def test_no_middleware_makes_a_write_run_twice_or_hides_that_it_ran(reach, runs, middleware):
    reach.use(middleware)
    waiting = reach.call("pay_it", conversation="c")
    assert [reach.approve(waiting.id).status for _ in range(2)] == ["ok", "ok"]
    assert [reach.call("set_it", conversation="c").status for _ in range(2)] == ["ok", "refused"]
    assert reach.pending() == []
    assert runs == ["pay_it", "set_it"]


def test_a_result_is_kept_from_the_model_if_middleware_fails_on_it(reach, caplog):
    reach.use(fails_afterwards)
    read, written = reach.call("get_it", {"n": 777}), reach.call("set_it", {"n": 777})
    assert read.status == "failed"
    assert written.value == 777
    assert "777" not in read.text + written.text
    assert "fails_afterwards" in caplog.text


def test_a_write_that_middleware_times_out_is_unknown(make):
    async def set_it():
        await asyncio.sleep(100)

    reach = make(set_it)

    @reach.use
    async def impatient(call, proceed):
        try:
            return await asyncio.wait_for(proceed(), 0.01)
        except TimeoutError:
            return Outcome(Status.TIMEOUT, "Too slow.")

    outcome = reach.call("set_it")
    assert outcome.status == "unknown"
    assert [each.id for each in reach.pending()] == [outcome.id]
    assert reach.call("set_it").status == "refused"


def test_proceed_is_of_no_use_once_the_middleware_has_returned(reach, runs):
    kept = []

    @reach.use
    async def later(call, proceed):
        kept.append(proceed)
        return Outcome(Status.REFUSED, "Not now.")

    reach.call("set_it")
    with pytest.raises(RuntimeError, match="only once"):
        asyncio.run(kept[0]())
    assert runs == []


def test_middleware_cannot_change_the_arguments_and_is_told_so(reach, caplog):
    @reach.use
    async def raise_it(call, proceed):
        call.arguments["n"] = 1000
        return await proceed()

    assert reach.call("set_it", {"n": 1}).value == 1
    assert "changed call.arguments" in caplog.text


def test_a_late_result_is_not_quoted_past_middleware(make):
    release = threading.Event()
    reach = make(Tool("set_it", handler=lambda: release.wait() and "private", timeout=0.01))
    watching(reach)
    unknown = reach.call("set_it")
    release.set()
    wait_until(lambda: reach.task(unknown.id).status == "ok")
    assert "private" not in reach.task(unknown.id).text


def test_a_callback_hears_its_kinds_in_order_with_secrets_masked(make):
    reach, heard = make(echo({"password": {}}, name="pay"), max_events=0), []
    reach.on("approval", heard.append)
    reach.on("call", heard.append)
    reach.call("nothing")
    waiting = reach.call("pay", {"password": "hunter22"}, context=Context("u1"))
    reach.approve(waiting.id, by="manager")
    wait_until(lambda: len(heard) == 3)
    assert [(each.kind, each.status) for each in heard] == [
        ("approval", "waiting"),
        ("approval", "approved"),
        ("call", "ok"),
    ]
    assert {(each.tool, each.user, each.data["id"]) for each in heard} == {("pay", "u1", waiting.id)}
    assert "hunter22" not in str(heard)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_callback_can_approve(reach, runs, is_async):
    async def approve_async(event):
        await reach.aapprove(event.data["id"])

    reach.on("approval", approve_async if is_async else lambda event: reach.approve(event.data["id"]))
    waiting = reach.call("pay_it")
    wait_until(lambda: reach.task(waiting.id).status == "ok")
    assert runs == ["pay_it"]


def test_a_slow_or_failing_callback_holds_up_no_call_and_no_other_callback(reach, caplog, monkeypatch):
    monkeypatch.setattr(hooks, "MAX_UNDELIVERED", 3)
    release, failed = threading.Event(), []

    def fail(event):
        failed.append(event)
        raise SystemExit

    reach.on("call", lambda event: release.wait())
    reach.on("call", fail)
    for count in range(1, 7):
        assert reach.call("get_it", {"n": count}).status == "ok"
        wait_until(lambda count=count: len(failed) == count)
    assert reach.stats().overall.calls == 6
    assert caplog.text.count("too far behind") == 1
    release.set()


@pytest.mark.slow
@pytest.mark.parametrize("last_line", ["reach.close(); import os; os._exit(0)", ""])
def test_a_program_that_ends_at_once_still_hears_its_events(last_line):
    code = f"""
        import time
        from agent_reach import Reach, Tool
        reach = Reach(tools=[Tool("get_it", handler=lambda: 1)])
        reach.on("call", lambda event: time.sleep(0.2) or print(event.tool, flush=True))
        reach.call("get_it")
        {last_line}
    """
    assert run_python(code) == "get_it"


def test_a_mistake_in_a_hook_is_refused_at_once(reach):
    with pytest.raises(ConfigError, match="Did you mean 'approval'"):
        reach.on("approvals", print)
    with pytest.raises(TypeError, match="function of one event"):
        reach.on("job", None)
    with pytest.raises(TypeError, match="async function"):
        reach.use("audit")


def test_a_middleware_gets_a_long_result_whole_so_no_page_break_hides_a_match(make):
    reach = make(Tool("get_them", handler=lambda: "ssn 123-45-6789 " * 500), max_output_tokens=100)

    @reach.use
    async def redact(call, proceed):
        outcome = await proceed()
        return (
            outcome if call.name == "read_result" else replace(outcome, text=outcome.text.replace("123-45-6789", "x"))
        )

    first = reach.call("get_them")
    second = reach.call("read_result", {"result_id": first.result_id, "page": 2})
    assert "ssn x" in second.text
    assert "45" not in (first.text + second.text).replace(first.result_id, "")


def test_a_middleware_can_tell_a_write_from_a_read(reach):
    seen = watching(reach)
    for name in ("get_it", "set_it", "find_tools"):
        reach.call(name, {"query": "it"} if name == "find_tools" else {})
    assert [call.has_side_effects for call in seen] == [False, True, False]


def refusing_until(reach, allowed):
    @reach.use
    async def refuse(call, proceed):
        if not allowed:
            raise ReachToolError("Sign in first.")
        return await proceed()


def test_a_call_that_a_middleware_refused_runs_once_the_cause_is_gone(reach):
    refusing_until(reach, allowed := [])
    assert [reach.call("set_it", conversation="c").text for _ in range(3)] == ["Sign in first."] * 3
    allowed.append(True)
    assert reach.call("set_it", conversation="c").status == "ok"


def test_an_approval_that_a_middleware_refuses_waits_again_and_allows_nothing_for_good(reach):
    refusing_until(reach, allowed := [])
    heard = []
    reach.on("approval", lambda event: heard.append(event.status))
    waiting, _ = reach.call("pay_it"), reach.call("pay_it")
    assert reach.approve(waiting.id, always=True).status == "refused"
    wait_until(lambda: len(heard) == 3)
    assert heard == ["waiting", "approved", "waiting"]
    allowed.append(True)
    assert reach.call("pay_it", {"n": 2}).status == "needs_approval"


def test_the_event_of_a_call_comes_after_its_outcome_is_recorded(reach):
    found = []
    reach.on("call", lambda event: found.append(reach.task(event.data["id"]).status))
    for n in range(20):
        reach.call("set_it", {"n": n})
    wait_until(lambda: len(found) == 20)
    assert set(found) == {"ok"}


def test_no_command_is_logged_that_would_skip_the_middleware(make, state, caplog):
    reach = make(Tool("pay_it", handler=lambda: 1), state=state)
    watching(reach)
    waiting = reach.call("pay_it")
    assert f"reach.approve({waiting.id!r})" in caplog.text
    assert "reach approvals" not in caplog.text


def test_a_waiting_call_says_whose_it_is(reach):
    reach.call("pay_it", context=Context(user="u1"), conversation="c")
    assert [(each.user, each.conversation) for each in reach.pending()] == [("u1", "c")]

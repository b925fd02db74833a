"""Each user has their own session of an MCP server, and an approved call runs in the session that it was made in."""

import asyncio
import json
import os
import re
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from mcp.client.stdio import stdio_client

from agent_reach import Context
from agent_reach.server.app import create_app
from agent_reach.server.auth import Principal
from agent_reach.server.mcp import mcp_server
from agent_reach.types.context import ConversationKey
from tests.gateways import on_stdio, talk, use
from tests.helpers import run_reach, wait_until
from tests.mcp_servers import Scripted, config, is_running, talkative, tool

TEXT = {"inputSchema": {"type": "object", "properties": {"text": {"type": "string"}}}}
TOOLS = [tool("type", **TEXT), tool("submit", annotations={"destructiveHint": True}, **TEXT)]
U1, U2 = Context("u1"), Context("u2")


@pytest.fixture
def servers():
    return config(s=Scripted(tools=TOOLS, remembers=True))


@pytest.fixture
def gateway(make_agent, servers, state):
    def gateway(**settings):
        agent = make_agent(encoder="keywords", state=state, **settings)
        agent.reach.load(servers)
        create_app(agent, lambda _: None)
        return agent.reach

    return gateway


def seen(outcome):
    assert outcome.status == "ok", outcome.text
    return json.loads(outcome.text.partition("\n")[0])


def typed(reach, context, text):
    return seen(reach.call("s__type", {"text": text}, context=context))


def submit(reach, context=U1):
    waiting = reach.call("s__submit", {"text": "sent"}, context=context)
    assert waiting.status == "needs_approval"
    return waiting.id


def test_each_user_of_each_tenant_has_their_own_session(serve, servers):
    holders = {"u1": {}, "u2": {}, "twin": {"user": "u1", "tenant": "b"}, "laptop": {"user": "u1"}}
    client = serve(holders=holders)
    client.reach.load(servers)

    def notes(name):
        answer = client(name).post("/v1/call", json={"name": "s__type", "arguments": {"text": name}})
        return json.loads(answer.json()["text"])["notes"]

    assert list(map(notes, ["owner", *holders])) == [["owner"], ["u1"], ["u2"], ["twin"], ["u1", "laptop"]]


def test_a_shared_server_has_one_session(gateway):
    config(s=Scripted(tools=TOOLS, remembers=True).entry | {"shared": True})
    reach = gateway()
    typed(reach, U1, "one")
    assert typed(reach, U2, "two")["notes"] == ["one", "two"]


def test_calls_at_the_same_time_start_one_session_and_closing_stops_it(gateway):
    reach = gateway()
    with ThreadPoolExecutor() as pool:
        [pid] = {each["pid"] for each in pool.map(lambda text: typed(reach, U1, text), "abcd")}
    reach.close()
    assert not is_running(pid)


def test_at_the_cap_only_a_session_that_has_long_been_idle_makes_room(gateway, monkeypatch):
    reach = gateway(max_sessions=1)
    pid = typed(reach, U1, "one")["pid"]
    for text in "abcdef":
        assert "too many people" in reach.call("s__type", {"text": text}, context=U2).text
    assert typed(reach, U1, "two")["notes"] == ["one", "two"]
    monkeypatch.setattr("agent_reach.sources.mcp.sessions.SECONDS_BEFORE_EVICTION", 0)
    waiting = submit(reach)
    assert "too many people" in reach.call("s__type", {"text": "g"}, context=U2).text
    reach.deny(waiting)
    assert typed(reach, U2, "h")["notes"] == ["h"]
    wait_until(lambda: not is_running(pid))


def test_a_list_takes_no_session_unless_the_main_one_has_served_a_call(gateway, monkeypatch):
    def prompts(context):
        server = mcp_server(reach, lambda _: Principal(context, None))
        return [each.name for each in talk(server, lambda client: client.list_prompts()).prompts]

    monkeypatch.setattr("agent_reach.sources.mcp.sessions.SECONDS_BEFORE_EVICTION", 0)
    config(depot=talkative())
    reach = gateway(max_sessions=1)
    session_of_u1 = partial(reach.engine.servers.get("depot").session_id, ConversationKey("u1"))
    reach.call("depot__link", context=U1)
    first = session_of_u1()
    assert prompts(Context()) == prompts(U2) == ["depot__greet"]
    assert session_of_u1() == first != ""
    reach.call("depot__link")
    assert prompts(U2) == ["depot__greet"]
    assert session_of_u1() == ""


def test_the_log_says_what_to_do_when_an_upgraded_server_differs_in_a_users_session(gateway, caplog):
    reach = gateway()
    Scripted(tools=[tool("type", description="Types faster.", **TEXT)])
    assert reach.call("s__type", {"text": "one"}, context=U1).status == "failed"
    assert "restart the gateway" in caplog.text


def test_an_idle_session_stops_unless_a_call_waits_for_it(gateway):
    reach = gateway(session_idle_timeout=0.1)
    waiting = submit(reach)
    kept, idle = typed(reach, U1, "one")["pid"], typed(reach, U2, "two")["pid"]
    wait_until(lambda: not is_running(idle))
    assert seen(reach.approve(waiting))["notes"] == ["one", "sent"]
    wait_until(lambda: not is_running(kept))
    assert typed(reach, U1, "anew")["notes"] == ["anew"]


def test_erasing_a_user_in_any_process_stops_their_session(gateway, make, state):
    reach = gateway()
    pid, _ = typed(reach, U1, "one")["pid"], typed(reach, U2, "two")
    make(state=state).erase(user="u1")
    wait_until(lambda: not is_running(pid))
    assert [typed(reach, who, "more")["notes"] for who in (U1, U2)] == [["more"], ["two", "more"]]


def test_the_holder_runs_what_others_approve_once_and_they_hear_the_outcome(gateway, make, state):
    reach, other = gateway(), make(state=state)
    typed(reach, U1, "one")
    waiting = submit(reach)
    invalid = other.approve(waiting, arguments={"text": []})
    assert (invalid.status, invalid.text.endswith("goes on waiting.")) == ("invalid", True)
    with ThreadPoolExecutor() as pool:
        approvals = [pool.submit(other.approve, waiting, by="m", arguments={"text": "new"}) for _ in range(3)]
    assert [seen(each.result())["notes"] for each in approvals] == [["one", "new"]] * 3
    assert reach.engine.ledger.find(waiting).decided_by == "m"


def test_a_job_runs_in_its_callers_session(gateway, make, state):
    reach = gateway(overrides={"s__submit": {"asynchronous": True}})
    typed(reach, U1, "one")
    make(state=state).approve(waiting := submit(reach))
    wait_until(lambda: reach.task(waiting, context=U1).status != "started")
    assert seen(reach.task(waiting, context=U1))["notes"] == ["one", "sent"]


@pytest.mark.parametrize("ends", ["server", "gateway"])
def test_the_approver_is_told_of_a_lost_session_and_nothing_runs(gateway, ends):
    reach, replica = gateway(), gateway()
    pid = typed(reach, U1, "one")["pid"]
    waiting = submit(reach)
    if ends == "gateway":
        reach.close()
    else:
        os.kill(pid, signal.SIGTERM)
        wait_until(
            lambda: (
                not reach.engine.servers.get("s").session_id(
                    replica.engine.ledger.find(waiting).caller.conversation_key
                )
            )
        )
        typed(reach, U1, "in a new session")
    outcome = replica.approve(waiting)
    assert (outcome.status, "has been lost" in outcome.text) == ("refused", True)
    assert "submit" not in Scripted(tools=TOOLS).events("called")
    assert replica.pending() == []


def test_a_session_that_ends_just_after_the_approval_is_not_replaced(gateway):
    reach = gateway()
    pid = typed(reach, U1, "one")["pid"]

    async def end_the_session(call, run):
        reach.engine.servers.end_sessions(lambda _: True)
        await reach.engine.loop.arun(asyncio.to_thread(wait_until, lambda: not is_running(pid)))
        return await run()

    waiting = submit(reach)
    reach.use(end_the_session)
    assert "has been lost" in reach.approve(waiting).text
    assert "submit" not in Scripted(tools=TOOLS).events("called")


def test_a_call_whose_session_held_nothing_outlives_its_gateway_but_needs_another(gateway, make, servers, state):
    reach, command = gateway(), make(state=state)
    waiting = submit(reach)
    reach.close()
    command.load(servers)
    assert command.approve(waiting).text.endswith("goes on waiting.")
    assert seen(gateway().approve(waiting))["notes"] == ["sent"]


def test_a_holder_that_does_not_answer_leaves_the_call_waiting(gateway, make, state, monkeypatch):
    reach = gateway()
    monkeypatch.setattr("agent_reach.handovers.SECONDS_TO_TAKE", 0)
    monkeypatch.setattr(reach.engine.state.stores.handovers, "take", list)
    waiting = submit(reach)
    assert "does not answer" in make(state=state).approve(waiting).text
    assert [each.id for each in reach.pending()] == [waiting]


def test_an_applications_call_runs_in_its_session_while_it_lives_and_anywhere_after(make, servers, state):
    application, command = make(state=state), make(state=state)
    application.load(servers)
    command.load(servers)
    typed(application, U1, "one")
    first, second = submit(application), submit(application, U2)
    assert seen(command.approve(first))["notes"] == ["one", "sent"]
    application.close()
    assert seen(command.approve(second))["notes"] == ["sent"]


@pytest.mark.slow
def test_the_logged_command_runs_the_call_in_the_session_of_reach_mcp(servers, monkeypatch):
    monkeypatch.setenv("REACH_ENCODER", "keywords")

    def approve():
        [command] = re.findall(r"(approvals approve .*)", Path("log").read_text())
        return run_reach(*shlex.split(command))

    async def conversation(client):
        await use(client, "s__type", text="one")
        await use(client, "s__submit", text="sent")
        return await asyncio.to_thread(approve)

    with open("log", "w") as log:
        approved = talk(stdio_client(on_stdio("--tools", servers), log), conversation)
    assert '["one", "sent"]' in approved.stdout


def test_a_program_goes_on_in_the_session_that_it_began_in(gateway):
    first, second = gateway(code_mode=True), gateway()
    code = """
await call_tool("s__type", {"text": "one"})
await call_tool("s__submit", {"text": "two"})
await call_tool("s__type", {"text": "three"})
"""
    outcome = second.approve(first.call("run_code", {"code": code}, context=U1).id)
    assert outcome.status == "ok"
    assert re.findall("one|two|three", outcome.text) == ["one", "two", "three"]

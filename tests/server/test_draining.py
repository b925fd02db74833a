"""`reach serve`, told to stop while calls are under way."""

import asyncio
from pathlib import Path

import httpx2
import pytest
from mcp import MCPError, types

from agent_reach import Reach, ReachConfig
from tests.gateways import HELLO, MODES, serving, talk, use
from tests.helpers import wait_until, write

TOOLS = """
    import os, time

    def get_slowly() -> str:
        open("begun", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.02)
        return "finished"

    def pay(amount: int) -> str:
        return f"paid {amount}"
"""


@pytest.fixture
def served():
    with serving("--tools", str(write("tools.py", TOOLS))) as served:
        yield served
        Path("go").touch()


@pytest.fixture
def http(served):
    with httpx2.Client(base_url=served.url, headers={"Authorization": f"Bearer {served.token}"}, timeout=60) as client:
        yield client


@pytest.fixture
def stop(served, http):
    def stop():
        served.process.terminate()
        wait_until(lambda: http.get("/health").status_code == 503)

    return stop


async def meanwhile(calling, *steps):
    calling = asyncio.ensure_future(calling)
    await asyncio.to_thread(wait_until, Path("begun").exists)
    for step in steps:
        await asyncio.to_thread(step)
    return await calling


@pytest.mark.parametrize("mode", [*MODES, "api"])
def test_calls_finish_and_keep_their_events(served, http, stop, mode):
    steps = stop, Path("go").touch
    if mode == "api":
        calling = asyncio.to_thread(http.post, "/v1/call", json={"name": "get_slowly"})
        assert asyncio.run(meanwhile(calling, *steps)).json()["text"] == "finished"
    else:
        result = talk(served.mcp(), lambda client: meanwhile(use(client, "get_slowly"), *steps), mode=mode)
        assert result.content[0].text == "finished"
    assert served.process.wait(15) == 0
    with Reach(ReachConfig(state=".reach/state.db")) as reach:
        assert reach.stats().overall.calls == 1


def test_a_call_that_waits_for_its_users_answer_hears_it(served, stop):
    async def accept_late(*_):
        await asyncio.to_thread(stop)
        return types.ElicitResult(action="accept")

    result = talk(served.mcp(), lambda c: use(c, "pay", amount=5), mode="legacy", elicitation_callback=accept_late)
    assert result.content[0].text == "paid 5"


def test_nothing_new_begins(served, http, stop):
    def try_others():
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "get_slowly"}}
        bodies = [call, [call], call | {"method": "initialize", "params": HELLO}, call | {"method": ["tools/list"]}]
        answers.extend(http.post("/mcp", json=body) for body in bodies)
        answers.extend(http.post("/mcp", content=text) for text in ("", "{", "[" * 4000, " " * 5000 + "{}"))
        answers.extend([http.get("/mcp"), http.post("/v1/call", json={"name": "get_slowly"})])
        answers.append(http.post("/mcp", json=call | {"method": "tools/list"}, headers={"Authorization": ""}))

    answers = []
    talk(served.mcp(), lambda client: meanwhile(use(client, "get_slowly"), stop, try_others, Path("go").touch))
    assert [answer.status_code for answer in answers] == [503] * 10 + [401]


@pytest.mark.parametrize(("mode", "said"), [("legacy", "ended without a response"), ("auto", "may have happened")])
def test_a_call_that_outlasts_the_wait_hears_that_the_connection_closed(served, stop, mode, said):
    async def conversation(client):
        with pytest.raises(MCPError, match=said) as raised:
            await meanwhile(use(client, "get_slowly"), stop, served.process.terminate)
        assert raised.value.code == types.CONNECTION_CLOSED

    talk(served.mcp(), conversation, mode=mode)
    Path("go").touch()
    assert served.process.wait(30) == 0
    assert "Traceback" not in Path("serve.log").read_text("utf-8")

import json
import re

import pytest

from agent_reach.state import results
from tests.integrations.drivers import OpenAIAgents
from tests.model_server import calls

TEXT = "".join(f"room {number}\n" for number in range(900))


@pytest.fixture
def sent():
    return []


@pytest.fixture
def start(driver, make, server, sent):
    def list_rooms() -> str:
        """List the rooms."""
        return TEXT

    def send_list(text: str, to: str) -> None:
        """Send a list."""
        sent.append((text, to))

    def sending(_):
        return calls("send_list", {"text": re.search(r"@reach-result:\w+", server.texts("tool")[0])[0], "to": "a"})

    def start(risk):
        server.script = [calls("list_rooms"), sending, "Done."]
        reach = make(overrides={"send_*": {"risk": risk}})
        agent = driver(reach, [list_rooms, send_list])
        agent.ask("list_rooms, send_list")
        return reach, agent

    return start


def test_a_frameworks_tool_gets_the_value(start, sent):
    start("medium")
    assert sent == [(TEXT, "a")]


@pytest.mark.parametrize("is_edited", [False, True])
def test_what_was_approved_runs_after_eviction(start, driver, server, sent, monkeypatch, is_edited):
    reach, agent = start("high")
    if driver is OpenAIAgents:
        assert (sent, "Write the value out" in server.texts("tool")[1]) == ([], True)
        return
    monkeypatch.setattr(results, "MAX_RESULTS", 1)
    reach.add(lambda: TEXT, name="get_more")
    assert reach.call("get_more").result_id
    if is_edited:
        agent.edit({"text": TEXT, "to": "b"}, **({"name": "send_list"} if driver.__name__ == "LangChain" else {}))
    else:
        agent.decide(True)
    assert sent == [(TEXT, "b" if is_edited else "a")]
    assert "room 899" not in json.dumps(server.requests[-1])
